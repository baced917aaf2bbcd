"""Comaniciu and Meer's mean-shift segmentation: filtering, mode merging and small-region removal."""

from typing import Any

import numpy as np

from ..._utils.jit import jit_inline, jit_kernel
from ..._utils.parallel import iter_chunk_bounds, map_parallel
from ..._utils.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    select_less_equal,
    store_vector,
    sum_lanes,
)
from ..._utils.types import Array
from .disjoint_sets import (
    DOWN,
    RIGHT,
    DisjointSetForest,
    compress_paths,
    find_set_root,
    make_singleton_sets,
    merge_sets,
    merge_small_regions,
    pack_edge,
)

CONVERGENCE_TOLERANCE = 0.1
"""A point has converged when its shift is below this fraction of the radii."""
MAX_ITERATIONS = 50

_TILE_SIZE = 16  # pixels per axis; a tile's windows stay in the L1 cache
_PADDING_COLOR = 1e6
_WINDOW_ROW_BATCH_SIZE = 400_000
_COPY_BATCH_SIZE = 1_000_000
_LANE_INDICES = np.arange(LANE_COUNT, dtype=np.float32)
_PIXEL_COUNT_LANE = 5  # follows the sums of row, column and three channels

_MERGE_RADIUS_FRACTION = 0.4  # of the range radius
_MERGE_BATCH_SIZE = 1_000_000
_EDGE_WEIGHT_SCALE = 2.0**20


def find_modes(colors: Array, spatial_radius: float, range_radius: float) -> Array:
    """Return the mode of each pixel as a ``(Y, X, 2 + C)`` array of row, column and color.

    The kernel is the product of Epanechnikov kernels in space and in color, so each iteration moves a point
    to the unweighted mean of the pixels within both radii.
    """
    height, width, channel_count = colors.shape
    # An odd number of cache lines per row prevents cache set conflicts between a window's rows.
    planes = np.empty((height, channel_count, (width // LANE_COUNT + 2 | 1) * LANE_COUNT), np.float32)
    for start, stop in iter_chunk_bounds(height, _COPY_BATCH_SIZE // width):
        planes[start:stop, :, :width] = colors[start:stop].transpose(0, 2, 1)
        planes[start:stop, :, width:] = _PADDING_COLOR  # outside every window's range radius
    modes = np.empty((height, width, 2 + channel_count), np.float32)
    radii = np.float32(spatial_radius), np.float32(range_radius)

    def process_tiles(tile_range: tuple[int, int]) -> None:
        scratch = np.zeros((2, _TILE_SIZE**2, LANE_COUNT), np.float32)
        active_points = np.empty(_TILE_SIZE**2, np.uint32)
        _find_tile_modes(planes, tile_range, radii, scratch, active_points, modes)

    vectors_per_window = (2 * spatial_radius + 1) * (2 * spatial_radius // LANE_COUNT + 1)
    tile_count = -(-height // _TILE_SIZE) * -(-width // _TILE_SIZE)
    map_parallel(
        process_tiles,
        iter_chunk_bounds(tile_count, int(_WINDOW_ROW_BATCH_SIZE / vectors_per_window / _TILE_SIZE**2)),
    )
    return modes


@jit_kernel
def _find_tile_modes(
    planes: Array,
    tile_range: tuple[int, int],
    radii: tuple[np.float32, np.float32],
    scratch: Array,
    active_points: Array,
    modes: Array,
) -> None:
    """Write the modes of the pixels in ``tile_range`` to ``modes``.

    Iterations of different points are interleaved: they are independent, so the CPU can pipeline them.
    """
    height, width, dimension_count = modes.shape
    points, sums, tiles_per_row = scratch[0], scratch[1], (width + _TILE_SIZE - 1) // _TILE_SIZE
    for tile in range(tile_range[0], tile_range[1]):
        top, left = tile // tiles_per_row * _TILE_SIZE, tile % tiles_per_row * _TILE_SIZE
        rows, columns = range(top, min(top + _TILE_SIZE, height)), range(left, min(left + _TILE_SIZE, width))
        active_count = 0
        for row in rows:
            for column in columns:
                active_points[active_count] = active_count
                points[active_count, 0] = row
                points[active_count, 1] = column
                for axis in range(2, dimension_count):
                    points[active_count, axis] = planes[row, axis - 2, column]
                active_count += 1
        for _ in range(MAX_ITERATIONS):
            for active_index in range(active_count):
                store_vector(
                    sums,
                    active_index * LANE_COUNT,
                    _compute_window_sums(planes, width, points, active_points[active_index], radii),
                )
            next_active_count = 0
            for active_index in range(active_count):
                point = active_points[np.uint32(next_active_count)] = active_points[active_index]
                next_active_count += (
                    _shift_point(points, point, sums, active_index, radii) >= CONVERGENCE_TOLERANCE**2
                )
            active_count = next_active_count
        for row in rows:
            for column in columns:
                for axis in range(dimension_count):
                    modes[row, column, axis] = points[(row - top) * len(columns) + column - left, axis]


@jit_inline
def _compute_window_sums(
    planes: Array, width: int, points: Array, point: int, radii: tuple[np.float32, np.float32]
) -> Array:
    """Return the summed offsets from ``point`` to the pixels within both ``radii``, and their count."""
    height, channel_count, stride = planes.shape
    spatial_radius = radii[0]
    y, x = points[point, 0], points[point, 1]
    lightness = broadcast_scalar(points[point, 2])
    u = broadcast_scalar(points[point, 3])
    v = broadcast_scalar(points[point, 4])
    top, column = max(int(np.ceil(y - spatial_radius)), 0), max(int(np.ceil(x - spatial_radius)), 0)
    row_count = min(int(y + spatial_radius) + 1, height) - top
    column_stop = min(int(x + spatial_radius) + 1, width)
    one, squared_range_radius = broadcast_scalar(1), broadcast_scalar(radii[1] * radii[1])
    count = sum_y = sum_x = sum_l = sum_u = sum_v = broadcast_scalar(0)
    while column < column_stop:
        dx = load_vector(_LANE_INDICES, 0) + broadcast_scalar(np.float32(column) - x)
        dy = broadcast_scalar(np.float32(top) - y)
        max_squared_dy = broadcast_scalar(spatial_radius * spatial_radius) - dx * dx
        previous_count, offset = count, top * channel_count * stride + column
        if channel_count == 1:
            for _ in range(row_count):
                dl = load_vector(planes, offset) - lightness
                in_window = select_less_equal(
                    dl * dl, squared_range_radius, select_less_equal(dy * dy, max_squared_dy, one)
                )
                count, sum_y, sum_l = count + in_window, sum_y + in_window * dy, sum_l + in_window * dl
                offset, dy = offset + stride, dy + one
        else:
            for _ in range(row_count):
                dl = load_vector(planes, offset) - lightness
                du = load_vector(planes, offset + stride) - u
                dv = load_vector(planes, offset + 2 * stride) - v
                in_window = select_less_equal(
                    dl * dl + du * du + dv * dv,
                    squared_range_radius,
                    select_less_equal(dy * dy, max_squared_dy, one),
                )
                count, sum_y, sum_l = count + in_window, sum_y + in_window * dy, sum_l + in_window * dl
                sum_u, sum_v = sum_u + in_window * du, sum_v + in_window * dv
                offset, dy = offset + 3 * stride, dy + one
        sum_x += (count - previous_count) * dx
        column += LANE_COUNT
    return sum_lanes((sum_y, sum_x, sum_l, sum_u, sum_v, count))


@jit_inline
def _shift_point(
    points: Array, point: int, sums: Array, active_index: int, radii: tuple[np.float32, np.float32]
) -> float:
    """Move ``point`` to the mean of its window. Return the squared shift in units of ``radii``."""
    inverse_count = np.float32(1) / max(sums[active_index, _PIXEL_COUNT_LANE], np.float32(1))
    offset = np.int64(point) * LANE_COUNT
    store_vector(
        points,
        offset,
        load_vector(points, offset)
        + load_vector(sums, active_index * LANE_COUNT) * broadcast_scalar(inverse_count),
    )
    squared_spatial_shift = sums[active_index, 0] ** 2 + sums[active_index, 1] ** 2
    squared_color_shift = sums[active_index, 2] ** 2 + sums[active_index, 3] ** 2 + sums[active_index, 4] ** 2
    squared_shift = squared_spatial_shift / radii[0] ** 2 + squared_color_shift / radii[1] ** 2
    return squared_shift * inverse_count * inverse_count


def label_mean_shift_regions(
    colors: Array, *, spatial_radius: float, range_radius: float, min_size: int
) -> Array:
    """Return region labels for ``(Y, X, C)`` colors: L*u*v*, or L* only."""
    height, width = spatial_shape = colors.shape[:2]
    modes = find_modes(colors, spatial_radius, range_radius).reshape(height * width, -1)
    forest = make_singleton_sets(spatial_shape)
    radii = float(spatial_radius), _MERGE_RADIUS_FRACTION * range_radius
    for pixel_range in iter_chunk_bounds(len(modes), _MERGE_BATCH_SIZE):
        _merge_modes(forest, modes, pixel_range, radii)
    compress_paths(forest.parents)
    edges, edge_count = np.empty(2 * len(modes), np.uint64), 0
    for pixel_range in iter_chunk_bounds(len(modes), _MERGE_BATCH_SIZE):
        edge_count += _collect_small_region_edges(forest, modes, pixel_range, min_size, edges[edge_count:])
    edges = edges[:edge_count]
    edges.sort()
    return merge_small_regions(forest, [edges], min_size).reshape(spatial_shape)


@jit_inline
def _compute_squared_distance(modes: Array, first: Any, second: Any, start: int, stop: int) -> float:
    squared_distance = 0.0
    for axis in range(start, stop):
        squared_distance += (modes[first, axis] - modes[second, axis]) ** 2
    return squared_distance


@jit_kernel
def _merge_modes(
    forest: DisjointSetForest, modes: Array, pixel_range: tuple[int, int], radii: tuple[float, float]
) -> None:
    """Merge 4-connected pixels whose modes are within ``radii`` in space and color.

    A root stores its region's mean color. Comparing these means instead of the pixels' own modes prevents a
    region from leaking through a blurred edge.
    """
    parents, sizes, neighbor_offsets = forest
    width, dimension_count = np.int64(neighbor_offsets[DOWN]), modes.shape[1]
    for pixel in range(pixel_range[0], pixel_range[1]):
        for neighbor in (pixel - width, pixel - 1 if pixel % width else -1):
            if neighbor < 0 or _compute_squared_distance(modes, pixel, neighbor, 0, 2) > radii[0] ** 2:
                continue
            neighbor_root = find_set_root(parents, np.uint32(neighbor))
            pixel_root = find_set_root(parents, np.uint32(pixel))
            if neighbor_root == pixel_root:
                continue
            squared_distance = _compute_squared_distance(modes, neighbor_root, pixel_root, 2, dimension_count)
            if squared_distance < radii[1] ** 2:
                merged_size = sizes[neighbor_root] + sizes[pixel_root]
                size_fraction = np.float32(sizes[pixel_root]) / np.float32(merged_size)
                merged_root = merge_sets(parents, sizes, neighbor_root, pixel_root)
                for axis in range(2, dimension_count):
                    difference = modes[pixel_root, axis] - modes[neighbor_root, axis]
                    modes[merged_root, axis] = modes[neighbor_root, axis] + size_fraction * difference


@jit_kernel
def _collect_small_region_edges(
    forest: DisjointSetForest, modes: Array, pixel_range: tuple[int, int], min_size: int, edges: Array
) -> int:
    """Write and count the boundary edges of regions below ``min_size``, weighted by color distance."""
    roots, sizes, neighbor_offsets = forest
    edge_count = 0
    for pixel in range(pixel_range[0], pixel_range[1]):
        for direction in (RIGHT, DOWN):
            neighbor = pixel + neighbor_offsets[direction]
            if neighbor >= len(roots):
                continue
            pixel_root, neighbor_root = roots[pixel], roots[neighbor]
            if pixel_root == neighbor_root or min(sizes[pixel_root], sizes[neighbor_root]) >= min_size:
                continue
            # A RIGHT edge must not wrap around the end of a row.
            if direction == DOWN or np.uint32(neighbor) % neighbor_offsets[DOWN]:
                distance = np.sqrt(
                    _compute_squared_distance(modes, pixel_root, neighbor_root, 2, modes.shape[1])
                )
                edges[edge_count] = pack_edge(distance * _EDGE_WEIGHT_SCALE, pixel, direction)
                edge_count += 1
    return edge_count
