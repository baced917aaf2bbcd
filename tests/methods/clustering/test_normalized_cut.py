import itertools

import numpy as np
import pytest
from scipy import linalg, sparse
from sklearn.metrics import adjusted_rand_score

from napari_segjury.methods.clustering import affinity_graph
from napari_segjury.methods.clustering.normalized_cut import (
    compute_leading_eigenvectors,
    discretize_eigenvectors,
    label_normalized_cut_segments,
    label_segment_components,
)

EDGE_TOLERANCE = 0.15


def make_three_region_image(shape, channel_count):
    y, x = np.indices(shape)
    region_labels = (np.hypot(y - 0.4 * shape[0], x - 0.3 * shape[1]) < 0.3 * shape[0]) + 2 * (
        x > 0.7 * shape[1]
    )
    colors = np.array([[40, 60, 50], [200, 90, 60], [120, 160, 220]])[region_labels, :channel_count]
    return np.random.default_rng(0).normal(colors, 4).astype(np.float32), region_labels


def compute_reference_affinities(values, scale):
    energy, laplacian = affinity_graph.compute_contour_features(values, scale.sigma, EDGE_TOLERANCE)
    sigma = affinity_graph.COLOR_SIGMA * np.sqrt(values.var(axis=(0, 1)).sum())
    nodes = list(np.ndindex(scale.spatial_shape))
    starts = np.array(nodes) * scale.spacing
    centers = (starts + np.minimum(starts + scale.spacing, values.shape[:2]) - 1) // 2
    matrix = np.zeros((len(nodes), len(nodes)))
    for i, j in zip(
        *np.nonzero(np.triu(np.linalg.norm(np.array(nodes)[:, None] - nodes, axis=-1) <= scale.radius, 1)),
        strict=True,
    ):
        offset = centers[i] - centers[j]
        step_count = np.abs(offset).max()
        line = [
            tuple((centers[j] + offset * step / step_count + 0.5).astype(int))
            for step in range(step_count + 1)
        ]
        crossing_energies = [
            (energy[start_pixel] + energy[end_pixel]) / 2
            for start_pixel, end_pixel in itertools.pairwise(line)
            if laplacian[start_pixel] @ laplacian[end_pixel] <= 0
        ]
        contour = np.exp(-max(crossing_energies, default=0))
        intensity = np.exp(-np.square(values[line[0]] - values[line[-1]]).sum() / sigma**2)
        matrix[i, j] = np.sqrt(intensity * contour) + affinity_graph.CONTOUR_WEIGHT * contour
        matrix[i, j] += affinity_graph.MIN_AFFINITY * (scale.spacing == 1 and np.abs(offset).sum() == 1)
    return scale.weight * (matrix + matrix.T)


def build_constraint_matrix(scales):
    """Return C such that Cx = 0 constrains each node to the mean of its children."""
    starts = np.cumsum([0, *(np.prod(scale.spatial_shape) for scale in scales)])
    rows = []
    for level, (fine, coarse) in enumerate(itertools.pairwise(scales)):
        node_indices = starts[level] + np.arange(np.prod(fine.spatial_shape)).reshape(fine.spatial_shape)
        for node, (y, x) in enumerate(np.ndindex(coarse.spatial_shape)):
            children = node_indices[3 * y : 3 * y + 3, 3 * x : 3 * x + 3].ravel()
            rows.append(np.zeros(starts[-1]))
            rows[-1][children], rows[-1][starts[level + 1] + node] = 1 / len(children), -1
    return np.array(rows)


def solve_dense_eigenproblem(matrix, constraint, eigenvector_count):
    """Solve as in the paper: the eigenvectors of QPQ, where Q projects onto the constraint."""
    scaling = matrix.sum(axis=1) ** -0.5
    scaled = constraint * scaling
    projection = np.eye(len(matrix)) - scaled.T @ linalg.solve(scaled @ scaled.T, scaled)
    eigenvalues, vectors = linalg.eigh(projection @ (scaling[:, None] * matrix * scaling) @ projection)
    return eigenvalues[::-1][:eigenvector_count], scaling[:, None] * vectors[:, ::-1][:, :eigenvector_count]


@pytest.fixture(
    scope="module", params=[((16, 20), 3, 2), ((7, 64), 1, 3)], ids=["two scales", "three scales"]
)
def dense_problem(request):
    shape, channel_count, scale_count = request.param
    values, _ = make_three_region_image(shape, channel_count)
    scales = affinity_graph.compute_graph_scales(shape)
    assert len(scales) == scale_count
    matrix = linalg.block_diag(*(compute_reference_affinities(values, scale) for scale in scales))
    return values, matrix, build_constraint_matrix(scales)


def test_affinities_match_the_reference_implementation(dense_problem):
    values, matrix, _ = dense_problem
    graph = affinity_graph.build_multiscale_graph(values, EDGE_TOLERANCE)
    actual = sparse.csr_array((graph.weights, graph.neighbors.astype(int), graph.row_offsets.astype(int)))
    np.testing.assert_allclose(actual.toarray(), matrix, rtol=1e-3, atol=1e-5)


def test_eigenvectors_match_a_dense_solver(dense_problem):
    values, matrix, constraint = dense_problem
    expected_values, expected_vectors = solve_dense_eigenproblem(matrix, constraint, 5)
    eigenvalues, eigenvectors = compute_leading_eigenvectors(
        affinity_graph.build_multiscale_graph(values, EDGE_TOLERANCE), 5
    )
    np.testing.assert_allclose(eigenvalues, expected_values, atol=1e-4)
    assert linalg.subspace_angles(eigenvectors.astype(float), expected_vectors).max() < 0.02
    assert np.abs(constraint @ eigenvectors).max() < 1e-4 * np.abs(eigenvectors).max()


def test_segments_match_a_dense_solver(dense_problem):
    values, matrix, constraint = dense_problem
    expected = discretize_eigenvectors(
        solve_dense_eigenproblem(matrix, constraint, 4)[1][: values[..., 0].size]
    )
    assert (
        adjusted_rand_score(expected, label_normalized_cut_segments(values, 4, EDGE_TOLERANCE).ravel()) > 0.99
    )


def test_three_regions_are_recovered():
    values, region_labels = make_three_region_image((60, 80), 3)
    assert (
        adjusted_rand_score(
            region_labels.ravel(), label_normalized_cut_segments(values, 3, EDGE_TOLERANCE).ravel()
        )
        > 0.97
    )


def test_thin_line_separates_regions_of_equal_intensity():
    values = np.random.default_rng(0).normal(150, 2, (50, 70, 1)).astype(np.float32)
    values[:, 22:24] = 30
    labels = label_normalized_cut_segments(values, 3, EDGE_TOLERANCE)
    assert not set(labels[:, :20].flat) & set(labels[:, 26:].flat)


def test_contour_energy_peaks_at_the_laplacian_zero_crossing():
    values = np.tile(np.float32([0] * 6 + [100] * 6), (5, 1))[..., None]
    energy, laplacian = affinity_graph.compute_contour_features(values, 1.0, 0.1)
    assert energy[2, 5] == pytest.approx(100) == energy[2, 6]
    assert laplacian[2, 5, 0] > 0 > laplacian[2, 6, 0]


def test_segments_are_split_into_connected_components():
    component_labels = label_segment_components(np.array([[0, 2, 0], [0, 2, 2], [2, 0, 0]]))
    assert adjusted_rand_score(component_labels.ravel(), [0, 1, 2, 0, 1, 1, 3, 4, 4]) == 1
    assert set(component_labels.flat) == set(range(5))


def test_discretization_inverts_a_rotation():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 5, 400)
    rotation = np.linalg.qr(rng.normal(size=(5, 5)))[0]
    vectors = (np.eye(5)[labels] + rng.normal(0, 0.1, (400, 5))) @ rotation
    assert adjusted_rand_score(labels, discretize_eigenvectors(vectors)) == 1
