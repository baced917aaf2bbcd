"""Felzenszwalb and Huttenlocher's graph-based segmentation, on the 8-connected pixel grid."""

import cv2
import numpy as np

from ..._utils.jit import jit_kernel
from ..._utils.parallel import iter_chunk_bounds, raise_if_cancelled
from ..._utils.types import Array
from .disjoint_sets import (
    DOWN,
    RIGHT,
    compress_paths,
    find_set_root,
    iterate_edge_batches,
    make_singleton_sets,
    merge_sets,
    merge_small_regions,
    pack_edge,
    unpack_edge_endpoints,
)

_EDGE_WEIGHT_SCALE = 2.0**22  # the maximum RGB distance, 442, then fits 31 bits
_PIXELS_PER_BAND = 100_000
# Edges are sorted in batches of increasing weight, split at these quantiles. When a batch is processed, most
# of its edges already lie inside one region and are discarded before sorting.
_BATCH_QUANTILES = (0.15, 0.3, 0.5, 0.75)


def label_felzenszwalb_regions(pixels: Array, *, scale: float, sigma: float, min_size: int) -> Array:
    """Return region labels for uint8 ``(Y, X, C)`` pixels. The parameters are those of scikit-image."""
    forest = make_singleton_sets(pixels.shape[:2])
    pending_edges = _build_edges(pixels, sigma)
    fixed_point_scale = scale * _EDGE_WEIGHT_SCALE
    merge_thresholds = np.full(len(forest.parents), fixed_point_scale, np.float32)
    rejected_edges = []
    for limit in _compute_batch_limits(pending_edges):
        raise_if_cancelled()
        compress_paths(forest.parents)
        batch = np.empty(len(pending_edges), np.uint64)  # pages are allocated only when written
        batch_count, pending_count = _partition_edges(
            forest.parents, forest.neighbor_offsets, pending_edges, limit, batch
        )
        pending_edges, batch = pending_edges[:pending_count], batch[:batch_count]
        raise_if_cancelled()
        batch.sort()
        for chunk in iterate_edge_batches(batch):
            rejected_edges.append(
                chunk[: _merge_regions(*forest, merge_thresholds, chunk, fixed_point_scale, min_size)].copy()
            )
    return merge_small_regions(forest, rejected_edges, min_size).reshape(pixels.shape[:2])


def _build_edges(pixels: Array, sigma: float) -> Array:
    """Return the packed edges of ``pixels`` after Gaussian smoothing, computed in bands of rows."""
    height, width = pixels.shape[:2]
    kernel_radius = int(4 * sigma + 0.5)
    gaussian_kernel = cv2.getGaussianKernel(2 * kernel_radius + 1, sigma)
    edges, edge_count = np.empty(4 * height * width, np.uint64), 0
    for start, stop in iter_chunk_bounds(height, max(_PIXELS_PER_BAND // width, 4 * kernel_radius)):
        top = max(start - kernel_radius, 0)
        band = pixels[top : stop + 1 + kernel_radius].astype(np.float64)
        blurred = cv2.sepFilter2D(
            band, -1, gaussian_kernel, gaussian_kernel, borderType=cv2.BORDER_REFLECT
        ).reshape(band.shape)
        edge_count += _compute_band_edges(
            blurred[start - top : stop + 1 - top], start, stop - start, edges[edge_count:]
        )
    return edges[:edge_count]


def _compute_batch_limits(edges: Array) -> list[np.uint64]:
    sample = np.sort(edges[:: len(edges) // 4000 | 1])
    limits = [sample[int(quantile * len(sample))] for quantile in _BATCH_QUANTILES] if len(sample) else []
    return [*limits, np.uint64(np.iinfo(np.uint64).max)]


@jit_kernel
def _compute_band_edges(band: Array, first_row: int, row_count: int, edges: Array) -> int:
    """Write the edges that start in the first ``row_count`` rows of ``band``, and return their count."""
    height, width, channel_count = band.shape
    values = band.reshape(-1)
    edge_count = 0
    for row in range(row_count):
        for direction in range(4 if row + 1 < height else 1):
            dy, dx = (0, 1) if direction == RIGHT else (1, direction - DOWN)
            start, length = row * width + max(-dx, 0), width - abs(dx)
            source_values = values[start * channel_count :]
            target_values = values[(start + dy * width + dx) * channel_count :]
            output, pixel = edges[edge_count:], first_row * width + start
            if channel_count == 1:
                for i in range(length):
                    output[i] = pack_edge(
                        abs(source_values[i] - target_values[i]) * _EDGE_WEIGHT_SCALE, pixel + i, direction
                    )
            else:
                for i in range(length):
                    squared_distance = 0.0
                    for channel in range(3):
                        squared_distance += (
                            source_values[3 * i + channel] - target_values[3 * i + channel]
                        ) ** 2
                    output[i] = pack_edge(
                        np.sqrt(squared_distance) * _EDGE_WEIGHT_SCALE, pixel + i, direction
                    )
            edge_count += length
    return edge_count


@jit_kernel
def _partition_edges(
    roots: Array, neighbor_offsets: Array, edges: Array, limit: np.uint64, batch: Array
) -> tuple[int, int]:
    """Discard edges inside a region, move those below ``limit`` to ``batch``, and compact the others.

    Return the number of edges in ``batch`` and the number remaining in ``edges``.
    """
    batch_count = pending_count = np.uint64(0)
    for edge in edges:
        pixel, neighbor = unpack_edge_endpoints(edge, neighbor_offsets)
        is_between_regions, is_below_limit = roots[pixel] != roots[neighbor], edge < limit
        # Two writes cost less than a mispredicted branch.
        batch[batch_count] = edges[pending_count] = edge
        batch_count += np.uint64(is_between_regions & is_below_limit)
        pending_count += np.uint64(is_between_regions & (not is_below_limit))
    return int(batch_count), int(pending_count)


@jit_kernel
def _merge_regions(
    parents: Array,
    sizes: Array,
    neighbor_offsets: Array,
    merge_thresholds: Array,
    edges: Array,
    scale: float,
    min_size: int,
) -> int:
    """Merge regions along ``edges`` whose weight is below the merge threshold of both.

    Rejected edges of regions smaller than ``min_size`` move to the start of ``edges``. Return their count.
    """
    rejected_count = 0
    for edge in edges:
        pixel, neighbor = unpack_edge_endpoints(edge, neighbor_offsets)
        pixel_root, neighbor_root = find_set_root(parents, pixel), find_set_root(parents, neighbor)
        if pixel_root == neighbor_root:
            continue
        weight = np.float64(edge >> np.uint64(32))
        if weight < min(merge_thresholds[pixel_root], merge_thresholds[neighbor_root]):
            merged_root = merge_sets(parents, sizes, pixel_root, neighbor_root)
            merge_thresholds[merged_root] = weight + scale / sizes[merged_root]
        elif min(sizes[pixel_root], sizes[neighbor_root]) < min_size:
            edges[rejected_count] = edge
            rejected_count += 1
    return rejected_count
