"""The multiscale affinity graph of Cour, Bénézit and Shi: coarser grids have longer edges."""

from typing import NamedTuple

import cv2
import numpy as np

from ..._utils.jit import jit_kernel
from ..._utils.parallel import iter_chunk_bounds
from ..._utils.types import Array, Shape

SCALE_FACTOR = 3
"""The downsampling factor per axis between consecutive scales."""
COLOR_SIGMA = 0.25
"""σ of the intensity affinity, in standard deviations of the image."""
CONTOUR_WEIGHT = 0.03
"""α in the paper's affinity, √(intensity × contour) + α × contour."""
MIN_AFFINITY = 0.02
"""Added to the affinity of 4-connected pixels, so that the graph stays connected."""

_MAX_COARSEST_SIZE = 20
_EDGE_BATCH_SIZE = 1_000_000
_FINEST_RADIUS, _MIDDLE_RADIUS, _COARSEST_RADIUS = 1.5, 2.3, 5.0
_WEIGHT_GROWTH = 2.5
_SIGMA_INCREMENT = 0.6
_MAX_EXPONENT = 30.0  # larger exponents give slow, subnormal float32 affinities


class GraphScale(NamedTuple):
    """One scale: nodes ``spacing`` pixels apart, connected within ``radius`` nodes.

    Affinities are multiplied by ``weight``, and contours are detected with a Gaussian of σ ``sigma``.
    """

    spatial_shape: Shape
    spacing: int
    radius: float
    weight: float
    sigma: float


class AffinityGraph(NamedTuple):
    """The nodes of all scales, finest first, with their affinities in compressed sparse row format.

    ``parents`` holds each node's index at the next coarser scale, and omits the coarsest scale.
    """

    row_offsets: Array
    neighbors: Array
    weights: Array
    parents: Array


def compute_graph_scales(spatial_shape: Shape) -> list[GraphScale]:
    """Return at least two scales, ending with the first whose axes have at most 20 nodes."""
    shapes = [spatial_shape]
    while len(shapes) < 2 or max(shapes[-1]) > _MAX_COARSEST_SIZE:
        shapes.append(tuple(-(-size // SCALE_FACTOR) for size in shapes[-1]))
    radii = [_FINEST_RADIUS, *[_MIDDLE_RADIUS] * (len(shapes) - 2), _COARSEST_RADIUS]
    return [
        GraphScale(shape, SCALE_FACTOR**level, radius, _WEIGHT_GROWTH**level, _SIGMA_INCREMENT * (1 + level))
        for level, (shape, radius) in enumerate(zip(shapes, radii, strict=True))
    ]


def build_multiscale_graph(values: Array, edge_tolerance: float) -> AffinityGraph:
    """Return the graph of float32 ``(Y, X, C)`` values."""
    scales = compute_graph_scales(values.shape[:2])
    scale_offsets = np.cumsum([0, *(scale.spatial_shape[0] * scale.spatial_shape[1] for scale in scales)])
    features = values / np.float32(COLOR_SIGMA * np.sqrt(values.var(axis=(0, 1)).sum()) or 1)
    edge_counts, neighbors, weights = [], [], []
    for scale, scale_offset in zip(scales, scale_offsets, strict=False):
        offsets = _get_offsets_within_radius(scale.radius)
        affinities = _build_affinity_table(
            features, compute_contour_features(values, scale.sigma, edge_tolerance), scale, offsets
        )
        is_connected = affinities > 0
        node_indices = np.arange(scale_offset, scale_offset + len(affinities), dtype=np.int32)[:, None]
        edge_counts.append(np.count_nonzero(is_connected, axis=1))
        neighbors.append(
            (node_indices + (offsets[:, 0] * scale.spatial_shape[1] + offsets[:, 1]).astype(np.int32))[
                is_connected
            ]
        )
        weights.append(affinities[is_connected] * np.float32(scale.weight))
    parents = [
        scale_offset + _compute_parent_indices(scale.spatial_shape)
        for scale, scale_offset in zip(scales[:-1], scale_offsets[1:], strict=False)
    ]
    return AffinityGraph(
        np.concatenate([[0], *edge_counts]).cumsum().astype(np.uint64),
        np.concatenate(neighbors).view(np.uint32),
        np.concatenate(weights),
        np.concatenate(parents).astype(np.uint32),
    )


def compute_contour_features(values: Array, sigma: float, tolerance: float) -> tuple[Array, Array]:
    """Return the squared gradient magnitude and the per-channel Laplacian after smoothing by ``sigma``.

    The magnitude is in units of ``tolerance`` times its maximum. The Laplacian crosses zero at contours.
    """
    smoothed = cv2.GaussianBlur(values, (0, 0), sigma, borderType=cv2.BORDER_REPLICATE)
    gradients = (
        cv2.Sobel(smoothed, -1, *order, ksize=1, borderType=cv2.BORDER_REPLICATE)
        for order in ((0, 1), (1, 0))
    )
    energy = np.einsum("yxc->yx", np.atleast_3d(sum(gradient * gradient for gradient in gradients)))
    laplacian = cv2.Laplacian(smoothed, -1, borderType=cv2.BORDER_REPLICATE).reshape(values.shape)
    return energy / np.float32(tolerance**2 * energy.max() or 1), laplacian


def _get_offsets_within_radius(radius: float) -> Array:
    """Return the ``(dy, dx)`` neighbor offsets, ordered so that reversing the array negates them."""
    offsets = np.mgrid[-int(radius) : int(radius) + 1, -int(radius) : int(radius) + 1].reshape(2, -1).T
    lengths = np.hypot(*offsets.T)
    return np.ascontiguousarray(offsets[(lengths > 0) & (lengths <= radius)])


def _compute_node_centers(length: int, spacing: int) -> Array:
    """Return each node's center pixel on an axis of ``length`` pixels. The last node may be smaller."""
    starts = np.arange(0, length, spacing)
    return (starts + np.minimum(starts + spacing, length) - 1) // 2


def _compute_parent_indices(spatial_shape: Shape) -> Array:
    rows, columns = (np.arange(size) // SCALE_FACTOR for size in spatial_shape)
    return (rows[:, None] * (columns[-1] + 1) + columns).ravel()


def _build_affinity_table(
    features: Array, contour_features: tuple[Array, Array], scale: GraphScale, offsets: Array
) -> Array:
    """Return ``(node, offset)`` affinities, with 0 where the neighbor is out of bounds."""
    rows, columns = (_compute_node_centers(length, scale.spacing) for length in features.shape[:2])
    affinities: Array = np.zeros((len(rows), len(columns), len(offsets)), np.float32)
    for row_range in iter_chunk_bounds(len(rows), _EDGE_BATCH_SIZE // affinities[0].size):
        _compute_affinities(features, *contour_features, (rows, columns), offsets, row_range, affinities)
    affinities = affinities.reshape(-1, len(offsets))
    if scale.spacing == 1:
        affinities += (affinities > 0) * (np.abs(offsets).sum(axis=1) == 1) * np.float32(MIN_AFFINITY)
    return affinities


@jit_kernel
def _compute_affinities(
    features: Array,
    energy: Array,
    laplacian: Array,
    node_centers: tuple[Array, Array],
    offsets: Array,
    row_range: tuple[int, int],
    affinities: Array,
) -> None:
    """Fill ``affinities`` for the nodes in ``row_range``, writing both directions of each edge."""
    rows, columns = node_centers
    for row in range(row_range[0], row_range[1]):
        for column in range(len(columns)):
            for offset_index in range(len(offsets) // 2):
                other_row, other_column = row + offsets[offset_index, 0], column + offsets[offset_index, 1]
                if other_row < 0 or not 0 <= other_column < len(columns):
                    continue
                y, x, end_y, end_x = rows[row], columns[column], rows[other_row], columns[other_column]
                squared_distance = 0.0
                for channel in range(features.shape[2]):
                    squared_distance += (features[y, x, channel] - features[end_y, end_x, channel]) ** 2
                contour_energy = _find_max_contour_energy(energy, laplacian, y, x, end_y - y, end_x - x)
                contour_term = np.exp(np.float32(-0.5 * min(contour_energy, _MAX_EXPONENT)))
                intensity_term = np.exp(np.float32(-0.5 * min(squared_distance, _MAX_EXPONENT)))
                affinity = contour_term * (intensity_term + CONTOUR_WEIGHT * contour_term)
                affinities[row, column, offset_index] = affinities[
                    other_row, other_column, len(offsets) - 1 - offset_index
                ] = affinity


@jit_kernel
def _find_max_contour_energy(energy: Array, laplacian: Array, y: int, x: int, dy: int, dx: int) -> float:
    """Return the maximum ``energy`` at zero crossings of ``laplacian`` from (y, x) to (y + dy, x + dx)."""
    step_count = max(abs(dy), abs(dx))
    max_energy, previous_y, previous_x = 0.0, y, x
    for step in range(1, step_count + 1):
        next_y, next_x = int(y + dy * step / step_count + 0.5), int(x + dx * step / step_count + 0.5)
        dot_product = 0.0
        for channel in range(laplacian.shape[2]):
            dot_product += laplacian[previous_y, previous_x, channel] * laplacian[next_y, next_x, channel]
        if dot_product <= 0:
            max_energy = max(max_energy, 0.5 * (energy[previous_y, previous_x] + energy[next_y, next_x]))
        previous_y, previous_x = next_y, next_x
    return max_energy
