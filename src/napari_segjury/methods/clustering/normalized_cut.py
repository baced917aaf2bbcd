"""Multiscale normalized cut: the constrained eigensolver, and the spectral segmentation that uses it.

They maximize xᵀWx / xᵀDx subject to every node being the mean of its children. These are the eigenvectors of
one random-walk step, D⁻¹W, followed by the projection onto that constraint. Chebyshev-filtered subspace
iteration computes 16 at a time. Long sums avoid BLAS, whose rounding depends on its thread count.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ..._utils.jit import jit_kernel
from ..._utils.parallel import iter_chunk_bounds, raise_if_cancelled
from ..._utils.simd import LANE_COUNT, broadcast_scalar, load_vector, store_vector
from ..._utils.types import Array, Mask
from ...image.components import label_components
from ...image.preprocessed_image import ColorSpace, PreprocessedImage
from .affinity_graph import AffinityGraph, build_multiscale_graph

MAX_EIGENVECTORS = 12  # the other SIMD lanes accelerate convergence

_MAX_FLOAT32_TERMS = 64  # longer sums continue in float64
_MAX_ITERATIONS = 60
_MIN_EIGENVALUE = -1.0
_RESIDUAL_TOLERANCE = 1e-3
# In natural log units. A higher gain loses the trailing vectors to float32 rounding.
_LOG_GAIN_PER_ITERATION = 5

_MAX_ROTATIONS = 30

_LOCAL_WINDOW_SHAPE = (5, 5)
_PIXEL_BATCH_SIZE = 500_000


class _CrossScaleConstraint(NamedTuple):
    """Coefficients of the projection onto the constraint: least squares on a tree, in two passes.

    Upward, a node's estimate is ``node_weights`` times its row of Wx plus ``child_weights`` times the sum of
    its children's estimates. Downward, it adds ``correction_weights`` times the difference between its parent
    and the mean of that parent's children (``inverse_child_counts`` times their sum).
    """

    parents: Array
    node_weights: Array
    child_weights: Array
    correction_weights: Array
    inverse_child_counts: Array


def compute_leading_eigenvectors(graph: AffinityGraph, eigenvector_count: int) -> tuple[Array, Array]:
    """Return the ``eigenvector_count`` largest eigenvalues, and their eigenvectors as columns."""
    degrees = _compute_degrees(graph)
    constraint = _build_constraint(graph.parents, degrees)
    scratch = np.empty((2, len(degrees), LANE_COUNT), np.float32)

    def apply_step(vectors: Array, previous: Array, coefficients: tuple[float, float, float]) -> Array:
        raise_if_cancelled()
        _apply_chebyshev_step(graph, constraint, scratch, vectors, previous, coefficients)
        return previous

    noise = np.random.default_rng(0).random((len(degrees), LANE_COUNT), np.float32) - np.float32(0.5)
    noise[:, 0] = 1
    vectors, cutoff = apply_step(noise, np.zeros_like(noise), (1.0, 0.0, 0.0)), 0.8
    previous = noise
    for _ in range(_MAX_ITERATIONS):
        # The Chebyshev recurrence damps eigenvalues below `cutoff` and amplifies those above it.
        center, half_width = (cutoff + _MIN_EIGENVALUE) / 2, (cutoff - _MIN_EIGENVALUE) / 2
        coefficients = (1 / half_width, -center / half_width, 0.0)
        previous, vectors = vectors, apply_step(vectors, previous, coefficients)
        polynomial_degree = int(
            np.clip(_LOG_GAIN_PER_ITERATION / np.arccosh((1 - center) / half_width), 2, 40)
        )
        coefficients = (2 / half_width, -2 * center / half_width, -1.0)
        for _ in range(polynomial_degree - 1):
            previous, vectors = vectors, apply_step(vectors, previous, coefficients)
        propagated = apply_step(vectors, previous, (1.0, 0.0, 0.0))
        eigenvalues, rotation = _solve_rayleigh_ritz(
            compute_inner_products(vectors, vectors, degrees),
            compute_inner_products(vectors, propagated, degrees),
        )
        multiply_matrices(vectors, rotation, vectors)
        multiply_matrices(propagated, rotation, propagated)
        multiply_matrices(vectors, np.diag(eigenvalues).astype(np.float32), scratch[0])
        residuals = np.subtract(propagated, scratch[0], out=propagated)
        squared_residuals = compute_inner_products(residuals, residuals, degrees).diagonal()
        if squared_residuals[:eigenvector_count].max() < _RESIDUAL_TOLERANCE**2:
            break
        cutoff = float(np.clip(eigenvalues[-1], 0, 0.9999))
    return eigenvalues[:eigenvector_count], vectors[:, :eigenvector_count]


def _compute_degrees(graph: AffinityGraph) -> Array:
    row_offsets = graph.row_offsets.astype(np.intp)
    row_sums = np.add.reduceat(np.append(graph.weights, np.float32(0)), row_offsets[:-1])
    # reduceat returns an element instead of 0 for an empty row.
    return np.maximum(row_sums * (row_offsets[1:] > row_offsets[:-1]), np.float32(1e-6))


def _solve_rayleigh_ritz(gram: Array, projected: Array) -> tuple[Array, Array]:
    """Solve ``projected @ x = λ · gram @ x``. Return λ in descending order, and each x as a column."""
    gram_eigenvalues, gram_eigenvectors = np.linalg.eigh(gram)
    is_independent = gram_eigenvalues > 1e-7 * gram_eigenvalues[-1]
    basis = gram_eigenvectors[:, is_independent] / np.sqrt(gram_eigenvalues[is_independent])
    ritz_values, ritz_vectors = np.linalg.eigh(basis.T @ (projected + projected.T) @ basis / 2)
    eigenvalues = np.full(LANE_COUNT, ritz_values[0])
    rotation = np.zeros((LANE_COUNT, LANE_COUNT), np.float32)
    eigenvalues[: len(ritz_values)] = ritz_values[::-1]
    rotation[:, : len(ritz_values)] = (basis @ ritz_vectors)[:, ::-1]
    return eigenvalues, rotation


def _build_constraint(parents: Array, degrees: Array) -> _CrossScaleConstraint:
    child_counts = np.bincount(parents, minlength=len(degrees))
    variances = 1 / degrees.astype(np.float64)
    child_precisions = np.zeros(len(degrees))  # inverse variance of the children's mean
    start, stop = 0, int(parents[0])
    while start < len(parents):
        parent_slice = np.s_[stop : int(parents[stop - 1]) + 1]
        child_precisions[parent_slice] = child_counts[parent_slice] ** 2 / np.bincount(
            parents[start:stop] - stop, variances[start:stop]
        )
        variances[parent_slice] = 1 / (degrees[parent_slice] + child_precisions[parent_slice])
        start, stop = stop, parent_slice.stop
    inverse_child_counts = 1 / np.maximum(child_counts, 1)
    child_gains = child_precisions * inverse_child_counts
    correction_weights = np.zeros(len(degrees))
    correction_weights[: len(parents)] = child_gains[parents] * variances[: len(parents)]
    return _CrossScaleConstraint(
        parents,
        *np.array([variances, child_gains * variances, correction_weights, inverse_child_counts], np.float32),
    )


@jit_kernel
def _apply_chebyshev_step(
    graph: AffinityGraph,
    constraint: _CrossScaleConstraint,
    scratch: Array,
    vectors: Array,
    previous: Array,
    coefficients: tuple[float, ...],
) -> None:
    """Overwrite ``previous`` with ``a · P(vectors) + b · vectors + c · previous``.

    ``coefficients`` is (a, b, c), and P is one random-walk step followed by the constraint projection.
    """
    row_offsets, neighbors, weights, parents = graph
    _, node_weights, child_weights, correction_weights, inverse_child_counts = constraint
    estimates, child_sums, first_parent = scratch[0], scratch[1], np.int64(parents[0])
    for node in range(first_parent, len(node_weights)):
        store_vector(child_sums, node * LANE_COUNT, broadcast_scalar(0))
    for node in range(len(node_weights)):
        propagated = broadcast_scalar(0)
        for edge in range(row_offsets[node], row_offsets[node + 1]):
            propagated += broadcast_scalar(weights[edge]) * load_vector(vectors, neighbors[edge] * LANE_COUNT)
        estimate = broadcast_scalar(node_weights[node]) * propagated
        if node >= first_parent:
            estimate += broadcast_scalar(child_weights[node]) * load_vector(child_sums, node * LANE_COUNT)
        if node < len(parents):
            store_vector(
                child_sums,
                parents[node] * LANE_COUNT,
                load_vector(child_sums, parents[node] * LANE_COUNT) + estimate,
            )
        store_vector(estimates, node * LANE_COUNT, estimate)
    corrections = child_sums
    for node in range(len(node_weights) - 1, -1, -1):
        offset = node * LANE_COUNT
        propagated = load_vector(estimates, offset)
        if node < len(parents):
            propagated += broadcast_scalar(correction_weights[node]) * load_vector(
                corrections, parents[node] * LANE_COUNT
            )
        if node >= first_parent:
            store_vector(
                corrections,
                offset,
                propagated - broadcast_scalar(inverse_child_counts[node]) * load_vector(child_sums, offset),
            )
        vector_term = broadcast_scalar(coefficients[1]) * load_vector(vectors, offset)
        previous_term = broadcast_scalar(coefficients[2]) * load_vector(previous, offset)
        recurrence_terms = vector_term + previous_term
        store_vector(previous, offset, broadcast_scalar(coefficients[0]) * propagated + recurrence_terms)


def compute_inner_products(left: Array, right: Array, weights: Array) -> Array:
    """Return ``left.T @ diag(weights) @ right`` for ``(row_count, LANE_COUNT)`` arrays."""
    partial_sums = np.empty((-(-len(left) // _MAX_FLOAT32_TERMS), LANE_COUNT, LANE_COUNT), np.float32)
    _compute_partial_products(left, right, weights, partial_sums)
    return partial_sums.sum(axis=0, dtype=np.float64)


@jit_kernel
def _compute_partial_products(left: Array, right: Array, weights: Array, partial_sums: Array) -> None:
    for block in range(len(partial_sums)):
        # Four independent accumulators hide the latency of the addition.
        for lane in range(0, LANE_COUNT, 4):
            sum0 = sum1 = sum2 = sum3 = broadcast_scalar(0)
            for row in range(block * _MAX_FLOAT32_TERMS, min((block + 1) * _MAX_FLOAT32_TERMS, len(left))):
                row_index, lane_index = np.uint64(row), np.uint32(lane)
                weighted_row = broadcast_scalar(weights[row_index]) * load_vector(right, row * LANE_COUNT)
                sum0 += broadcast_scalar(left[row_index, lane_index]) * weighted_row
                sum1 += broadcast_scalar(left[row_index, lane_index + 1]) * weighted_row
                sum2 += broadcast_scalar(left[row_index, lane_index + 2]) * weighted_row
                sum3 += broadcast_scalar(left[row_index, lane_index + 3]) * weighted_row
            for offset, lane_sum in enumerate((sum0, sum1, sum2, sum3)):
                store_vector(partial_sums, (block * LANE_COUNT + lane + offset) * LANE_COUNT, lane_sum)


@jit_kernel
def multiply_matrices(vectors: Array, matrix: Array, result: Array) -> None:
    """Write ``vectors @ matrix`` to ``result``, which may be ``vectors``. All have `LANE_COUNT` columns."""
    for row in range(len(vectors)):
        row_sum = broadcast_scalar(0)
        for lane in range(LANE_COUNT):
            row_sum += broadcast_scalar(vectors[row, lane]) * load_vector(matrix, lane * LANE_COUNT)
        store_vector(result, row * LANE_COUNT, row_sum)


def label_normalized_cut_segments(values: Array, segment_count: int, edge_tolerance: float) -> Array:
    """Return a segment label for each pixel of ``(Y, X, C)`` values."""
    height, width = values.shape[:2]
    if height * width <= segment_count:
        return np.arange(height * width).reshape(height, width)
    graph = build_multiscale_graph(values.astype(np.float32), edge_tolerance)
    _, vectors = compute_leading_eigenvectors(graph, segment_count)
    return discretize_eigenvectors(vectors[: height * width]).reshape(height, width)


def label_segment_components(segment_labels: Array) -> Array:
    """Label the connected components of each segment, since one segment can span an object's boundary."""
    component_labels, label_offset = np.empty(segment_labels.shape, np.int32), 0
    for segment in range(int(segment_labels.max()) + 1):
        segment_mask = segment_labels == segment
        labels, component_count = label_components(segment_mask, full_connectivity=False)
        component_labels[segment_mask] = labels[segment_mask] + (label_offset - 1)
        label_offset += component_count
    return component_labels


def discretize_eigenvectors(vectors: Array) -> Array:
    """Return the partition nearest to some rotation of the eigenvectors (Yu and Shi 2003)."""
    segment_count = vectors.shape[1]
    points = np.zeros((len(vectors), LANE_COUNT), np.float32)
    norms = np.sqrt(np.einsum("pk,pk->p", vectors, vectors))
    np.divide(vectors, np.maximum(norms, 1e-30)[:, None], out=points[:, :segment_count])
    rotation, overlap = np.zeros((LANE_COUNT, LANE_COUNT), np.float32), np.zeros(len(points), np.float32)
    for axis in range(segment_count):  # initialize with nearly orthogonal points
        rotation[:, axis] = seed_point = points[np.argmin(overlap)]
        overlap += np.abs(np.einsum("pk,k->p", points, seed_point))
    objective, scores, labels = 0.0, np.empty_like(points), np.empty(len(points), np.uint8)
    for _ in range(_MAX_ROTATIONS):
        raise_if_cancelled()
        multiply_matrices(points, rotation, scores)
        sums = np.zeros((segment_count, LANE_COUNT))
        _accumulate_by_argmax(points, scores, labels, sums)
        left_vectors, singular_values, right_vectors = np.linalg.svd(sums[:, :segment_count])
        if singular_values.sum() < objective * (1 + 1e-5):
            break
        rotation[:segment_count, :segment_count] = (left_vectors @ right_vectors).T
        objective = singular_values.sum()
    return labels


@jit_kernel
def _accumulate_by_argmax(points: Array, scores: Array, labels: Array, sums: Array) -> None:
    """Write each point's argmax of ``scores`` to ``labels``, and add the point to that row of ``sums``."""
    for point in range(len(points)):
        best_label, best_score = 0, scores[point, 0]
        for label in range(1, len(sums)):
            if scores[point, label] > best_score:
                best_label, best_score = label, scores[point, label]
        labels[point] = best_label
        for lane in range(LANE_COUNT):
            sums[best_label, lane] += points[point, lane]


class BlockDownsampler:
    """An image averaged over blocks of ``factor`` × ``factor`` pixels, with edge-aware mask upsampling."""

    def __init__(self, image: PreprocessedImage, factor: int) -> None:
        self._spatial_shape = height, width = image.spatial_shape
        self._block_shape = min(factor, height), min(factor, width)
        block_height, block_width = self._block_shape
        pixels = image.rgb8 if image.is_color else image.gray8
        padded = cv2.copyMakeBorder(
            pixels, 0, -height % block_height, 0, -width % block_width, cv2.BORDER_REPLICATE
        )
        downsampled_size = padded.shape[1] // block_width, padded.shape[0] // block_height
        self.downsampled_image = PreprocessedImage(
            cv2.resize(padded, downsampled_size, interpolation=cv2.INTER_AREA), is_color=image.is_color
        )
        self._smoothed_pixels = cv2.blur(padded, (3, 3)) if factor > 2 else padded

    def upsample_mask(self, mask: Mask, color_space: ColorSpace) -> Mask:
        """Upsample ``mask`` from the downsampled image to full resolution.

        In blocks on the boundary, each pixel is assigned to the class with the nearer local mean color.
        """
        block_height, block_width = self._block_shape
        upsampled_mask = mask.repeat(block_width, axis=1).repeat(block_height, axis=0)
        rows, columns = np.nonzero(cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_GRADIENT, None))
        foreground_means, background_means = (
            self._compute_local_mean(class_mask, color_space)[rows, columns] for class_mask in (mask, ~mask)
        )
        directions = foreground_means - background_means
        midpoints = np.einsum("nc,nc->n", directions, foreground_means + background_means) / 2
        for start, stop in iter_chunk_bounds(len(rows), _PIXEL_BATCH_SIZE // (block_height * block_width)):
            block_indices = rows[start:stop], columns[start:stop]
            pixels = self._view_as_blocks(self._smoothed_pixels)[block_indices]
            block_image = PreprocessedImage(
                pixels.reshape(len(pixels), -1, *pixels.shape[3:]), is_color=self.downsampled_image.is_color
            )
            projections = np.einsum(
                "npc,nc->np", block_image.to_color_space(color_space), directions[start:stop]
            )
            self._view_as_blocks(upsampled_mask)[block_indices] = (
                projections > midpoints[start:stop, None]
            ).reshape(-1, block_height, block_width)
        return np.ascontiguousarray(upsampled_mask[: self._spatial_shape[0], : self._spatial_shape[1]])

    def _view_as_blocks(self, values: Array) -> Array:
        """Return a view with the axes (block row, block column, row in block, column in block, ...)."""
        (rows, columns), (block_height, block_width) = self.downsampled_image.spatial_shape, self._block_shape
        return values.reshape(rows, block_height, columns, block_width, *values.shape[2:]).swapaxes(1, 2)

    def _compute_local_mean(self, class_mask: Mask, color_space: ColorSpace) -> Array:
        weights = class_mask[..., None].astype(np.float32)
        sums, counts = (
            np.atleast_3d(cv2.blur(array, _LOCAL_WINDOW_SHAPE))
            for array in (self.downsampled_image.to_color_space(color_space) * weights, weights)
        )
        return sums / np.maximum(counts, 1e-6)
