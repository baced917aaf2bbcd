"""Exact Euclidean distances from probes to the nearest site. Both are the set pixels of a `BitMask`.

Rows are swept from top to bottom, while each column tracks its nearest site above and below. A row with few
probes, or with probes near a site, searches horizontally from each probe. Any other row builds the lower
envelope of its columns' parabolas (Maurer, Qi & Raghavan 2003), so no input costs more than a full transform.
"""

import math
from functools import lru_cache
from itertools import pairwise

import numpy as np

from .._utils.jit import jit_inline, jit_kernel
from .._utils.parallel import get_cpu_count, map_parallel
from .._utils.simd import count_trailing_zeros, popcount
from .._utils.types import Array
from ..image.bitmask import UINT64_ONE, BitMask, count_set_bits, pack_mask

_NO_ROW = 2**30
"""The sentinel row of a column without a site."""
_SEARCH_WINDOW_SIZE = 32
"""The number of columns searched together. A constant lets the loop compile to a few vector instructions."""
_PROBE_BATCH_SIZE = 16
"""The number of probes transformed along Z together, so that each cache line is fetched once."""
# The cost of one search and of one column of an envelope, in units of one searched column.
_SEARCH_COST = 32
_ENVELOPE_COST = 16
_MIN_CHUNK_PIXELS = 200_000
_NEIGHBORHOOD_RADIUS = 4
_NEIGHBORHOOD_VOXEL_COUNT = 123  # a ball of radius 3


def compute_distance_transform(sites: BitMask, width: int, spacing: tuple[float, ...]) -> Array:
    """Return ``(planes, rows, width)`` distances to the nearest of ``sites``, which must not be empty."""
    plane_count, row_count, _ = sites.shape
    distances = np.empty((plane_count, row_count * width))

    def fill_rows(chunk: tuple[int, int]) -> None:
        top, bottom = chunk
        probes = np.zeros_like(sites[0])
        probes[top:bottom] = pack_mask(np.ones(width, bool))[0]
        _compute_distances_across_planes(sites, probes, spacing, distances[:, top * width : bottom * width])

    chunk_count = min(get_cpu_count(), row_count, 1 + distances.size // _MIN_CHUNK_PIXELS)
    map_parallel(fill_rows, pairwise(row_count * chunk // chunk_count for chunk in range(chunk_count + 1)))
    return distances.reshape(plane_count, row_count, width)


def compute_probe_distances(sites: BitMask, probes: BitMask, spacing: tuple[float, ...]) -> Array:
    """Return the distance from each of ``probes`` to the nearest of ``sites``, in unspecified order."""
    distances = np.empty(count_set_bits(probes))
    if len(sites) == 1:
        _compute_distances_across_planes(sites, probes[0], spacing, distances[None])
        return distances
    # A sweep evaluates a probe's (y, x) in every plane, so probes near a site are resolved locally first.
    far_probes = np.empty_like(probes)
    near_count = _search_neighborhood(sites, probes, *_compute_neighborhood(spacing), distances, far_probes)
    if near_count < len(distances):
        projection = np.bitwise_or.reduce(far_probes, keepdims=True)
        projected_distances = np.empty((len(sites), count_set_bits(projection)))
        _compute_distances_across_planes(sites, projection[0], spacing, projected_distances)
        _gather_probe_distances(projected_distances, projection[0], far_probes, distances[near_count:])
    return distances


def _compute_distances_across_planes(
    sites: BitMask, probes: Array, spacing: tuple[float, ...], out: Array
) -> None:
    """Fill ``out``, which is ``(planes, probes)``, with the distances at the 2D ``probes`` in each plane."""
    # Lengths are in column widths until the end, so squared distances are exact integers on square pixels.
    row_step, width = spacing[-2] / spacing[-1], 64 * sites.shape[2]
    nearest, occupied, scratch = (
        np.empty((2, width), np.int32),
        np.empty(width, np.uintp),
        np.empty((3, width)),
    )
    for z, plane in enumerate(sites):
        if site_count := count_set_bits(sites[z : z + 1]):
            columns = (nearest[0], nearest[1], np.empty(site_count, np.int32), occupied)
            _sweep_plane(plane, columns, probes, row_step, scratch, out[z])
        else:
            out[z] = np.inf
    if len(sites) > 1:
        _transform_along_z(
            out,
            np.arange(len(sites)) * (spacing[0] / spacing[-1]),
            np.empty((2 + _PROBE_BATCH_SIZE, len(sites))),
        )
    np.sqrt(out, out=out)
    if spacing[-1] != 1:
        out *= spacing[-1]


@jit_kernel
def _link_columns(sites: Array, first_rows: Array, next_rows: Array) -> None:
    """Store each column's top site row in ``first_rows``, and each site's successor row in ``next_rows``."""
    remaining = len(next_rows)
    for y in range(sites.shape[0] - 1, -1, -1):
        for w in range(sites.shape[1] - 1, -1, -1):
            word = sites[y, w]
            remaining -= popcount(word)
            site = np.uint64(remaining)
            while word:
                x = np.uint64(64 * w + count_trailing_zeros(word))
                next_rows[site], first_rows[x] = first_rows[x], y
                site += UINT64_ONE
                word &= word - UINT64_ONE


@jit_kernel
def _sweep_plane(
    sites: Array,
    columns: tuple[Array, Array, Array, Array],
    probes: Array,
    row_step: float,
    scratch: Array,
    squares: Array,
) -> None:
    """Fill ``squares`` with the squared distances within one plane."""
    above, below, next_rows, occupied = columns
    for column in range(len(above)):
        above[column], below[column] = -_NO_ROW, _NO_ROW
    _link_columns(sites, below, next_rows)
    occupied_count = 0
    for column in range(len(below)):
        occupied[occupied_count] = column
        occupied_count += below[column] != _NO_ROW
    positions, heights, probe_columns = scratch[0, :occupied_count], scratch[1, :occupied_count], scratch[2]
    budget = _ENVELOPE_COST * occupied_count
    site, output_index, mean_distance, mean_radius = np.uint64(0), 0, 0.0, 0.0
    for y in range(sites.shape[0]):
        for w in range(sites.shape[1]):
            word = sites[y, w]
            while word:
                x = np.uint64(64 * w + count_trailing_zeros(word))
                above[x], below[x] = y, next_rows[site]
                site += UINT64_ONE
                word &= word - UINT64_ONE
        row, searched_count = probe_columns[: _list_columns(probes[y], probe_columns)], 0
        row_squares = squares[output_index : output_index + len(row)]
        # Far from all sites, the minimum vertical distance lets the horizontal search stop earlier.
        lower_bound = (
            _compute_min_squared_row_distance(above, below, y, row_step)
            if len(row) and 2 * mean_distance > _SEARCH_WINDOW_SIZE
            else 0.0
        )
        if len(row) * (_SEARCH_COST + 2 * mean_radius) < budget:
            searched_count = _search_row(above, below, y, row_step, row, lower_bound, budget, row_squares)
        if searched_count < len(row):
            for i in range(occupied_count):
                x = occupied[i]
                positions[i], heights[i] = x, _compute_squared_row_distance(above[x], below[x], y, row_step)
            _evaluate_lower_envelope(positions, heights, row[searched_count:], row_squares[searched_count:])
        if len(row):
            # A moving average over recent rows predicts the search radius of the next row.
            sample = row_squares[y % len(row)]
            mean_distance += (math.sqrt(sample) - mean_distance) / 8
            mean_radius += (math.sqrt(sample - lower_bound) - mean_radius) / 8
        output_index += len(row)


@jit_kernel
def _list_columns(words: Array, columns: Array) -> np.int64:
    """Fill ``columns`` with the indices of the set bits in ``words``, and return their count."""
    column_count = np.uint64(0)
    for w in range(len(words)):
        word = words[w]
        while word:
            columns[column_count] = 64 * w + count_trailing_zeros(word)
            column_count += UINT64_ONE
            word &= word - UINT64_ONE
    return np.int64(column_count)


@jit_inline
def _compute_squared_row_distance(above: int, below: int, y: int, row_step: float) -> float:
    """Return the squared distance from row ``y`` to the nearer of ``above`` and ``below``."""
    gap = min(np.int32(y - above), np.int32(below - y)) * row_step
    return gap * gap


@jit_kernel
def _compute_min_squared_row_distance(above: Array, below: Array, y: int, row_step: float) -> float:
    minimum = np.int32(_NO_ROW)
    for column in range(len(above)):
        minimum = min(minimum, np.int32(y - above[column]), np.int32(below[column] - y))
    return (minimum * row_step) * (minimum * row_step)


@jit_kernel
def _search_window(above: Array, below: Array, start: int, x: int, y: int, row_step: float) -> float:
    """Return the minimum squared distance from ``(y, x)`` to the window at ``start``, clamped to the row."""
    start = max(0, min(start, len(above) - _SEARCH_WINDOW_SIZE))
    # Positive floats are ordered like their bit patterns, and an integer minimum vectorizes.
    minimum = np.int64(2**63 - 1)
    for step in range(_SEARCH_WINDOW_SIZE):
        column, dx = np.uint64(start + step), np.float64(np.int32(start + step - x))
        square = _compute_squared_row_distance(above[column], below[column], y, row_step) + dx * dx
        minimum = min(minimum, np.float64(square).view(np.int64))
    return np.int64(minimum).view(np.float64)


@jit_kernel
def _search_row(
    above: Array,
    below: Array,
    y: int,
    row_step: float,
    probe_columns: Array,
    lower_bound: float,
    budget: int,
    squares: Array,
) -> int:
    """Search horizontally from ``probe_columns`` until ``budget`` is spent; return the number finished."""
    width = len(above)
    for probe in range(len(probe_columns)):
        if budget < 0:
            return probe
        x = int(probe_columns[probe])
        best, radius = (
            _search_window(above, below, x - _SEARCH_WINDOW_SIZE // 2, x, y, row_step),
            _SEARCH_WINDOW_SIZE // 2,
        )
        while lower_bound + radius * radius < best and (radius < x or x + radius < width):
            left = _search_window(above, below, x - radius - _SEARCH_WINDOW_SIZE, x, y, row_step)
            best = min(best, left, _search_window(above, below, x + radius, x, y, row_step))
            radius += _SEARCH_WINDOW_SIZE
        squares[probe] = best
        budget -= 2 * radius
    return len(probe_columns)


@jit_kernel
def _evaluate_lower_envelope(positions: Array, heights: Array, probe_columns: Array, squares: Array) -> None:
    """Minimize ``heights + (x - positions)²`` for each ``x`` in ``probe_columns``. Both must be ascending."""
    last = np.uint64(0)
    for i in range(1, len(positions)):
        position, height = positions[i], heights[i]
        while last:
            a, b = positions[last] - positions[last - UINT64_ONE], position - positions[last]
            if (a + b) * (heights[last] - a * b) < b * heights[last - UINT64_ONE] + a * height:
                break
            last -= UINT64_ONE
        last += UINT64_ONE
        positions[last], heights[last] = position, height
    best_index = np.uint64(0)
    for i in range(len(probe_columns)):
        dx = probe_columns[i] - positions[best_index]
        best = heights[best_index] + dx * dx
        while best_index < last:
            dx = probe_columns[i] - positions[best_index + UINT64_ONE]
            square = heights[best_index + UINT64_ONE] + dx * dx
            if square >= best:
                break
            best = square
            best_index += UINT64_ONE
        squares[i] = best


@jit_kernel
def _transform_along_z(squares: Array, depths: Array, scratch: Array) -> None:
    """Convert ``squares``, ``(planes, probes)`` in-plane squared distances, to 3D ones in place."""
    positions, heights, block = scratch[0], scratch[1], scratch[2:]
    for first in range(0, squares.shape[1], _PROBE_BATCH_SIZE):
        size = min(_PROBE_BATCH_SIZE, squares.shape[1] - first)
        for z in range(len(depths)):
            for probe in range(size):
                block[probe, z] = squares[z, np.uint64(first + probe)]
        for probe in range(size):
            site_count = 0
            for z in range(len(depths)):
                positions[site_count], heights[site_count] = depths[z], block[probe, z]
                site_count += block[probe, z] < np.inf
            _evaluate_lower_envelope(positions[:site_count], heights[:site_count], depths, block[probe])
        for z in range(len(depths)):
            for probe in range(size):
                squares[z, np.uint64(first + probe)] = block[probe, z]


@lru_cache(maxsize=16)
def _compute_neighborhood(spacing: tuple[float, ...]) -> tuple[Array, Array]:
    """Return the nearest ``(dz, dy, dx)`` offsets and their lengths. No omitted offset is nearer."""
    steps = np.argwhere(np.ones([2 * _NEIGHBORHOOD_RADIUS + 1] * 3)) - _NEIGHBORHOOD_RADIUS
    lengths = np.sqrt(np.square(steps * np.divide(spacing, spacing[-1])).sum(axis=1)) * spacing[-1]
    nearest = np.argsort(lengths, kind="stable")[:_NEIGHBORHOOD_VOXEL_COUNT]
    nearest = nearest[lengths[nearest] <= (_NEIGHBORHOOD_RADIUS + 1) * min(spacing)]
    return np.ascontiguousarray(steps[nearest]), lengths[nearest]


@jit_kernel
def _search_neighborhood(
    sites: BitMask, probes: BitMask, offsets: Array, lengths: Array, distances: Array, far_probes: BitMask
) -> int:
    """Fill ``distances`` for the probes with a site at one of ``offsets``, and return their count.

    The other probes are written to ``far_probes``. Each step tests the 64 probes of one word.
    """
    plane_count, row_count, word_count = sites.shape
    output_index = 0
    for z in range(plane_count):
        for y in range(row_count):
            for w in range(word_count):
                pending, offset_index = probes[z, y, w], 0
                while pending and offset_index < len(lengths):
                    plane, row, dx = (
                        z + offsets[offset_index, 0],
                        y + offsets[offset_index, 1],
                        offsets[offset_index, 2],
                    )
                    if 0 <= plane < plane_count and 0 <= row < row_count:
                        hits = pending & _read_shifted_word(sites[np.uint64(plane), np.uint64(row)], w, dx)
                        pending ^= hits
                        for _ in range(popcount(hits)):
                            distances[output_index] = lengths[offset_index]
                            output_index += 1
                    offset_index += 1
                far_probes[z, y, w] = pending
    return output_index


@jit_kernel
def _read_shifted_word(row: Array, w: int, dx: int) -> np.uint64:
    """Return the 64 bits that start ``dx`` columns to the right of word ``w``."""
    first, shift = w + (dx >> 6), np.uint64(dx & 63)
    low = row[first] >> shift if first >= 0 else np.uint64(0)
    return low | row[first + 1] << (np.uint64(64) - shift) if shift and first + 1 < len(row) else low


@jit_kernel
def _gather_probe_distances(
    projected_distances: Array, projection: Array, probes: BitMask, out: Array
) -> None:
    """Fill ``out`` for ``probes`` from ``projected_distances``, which covers ``projection`` in each plane."""
    output_index = 0
    for z in range(probes.shape[0]):
        projection_offset = 0
        for y in range(probes.shape[1]):
            for w in range(probes.shape[2]):
                word = probes[z, y, w]
                while word:
                    lower_bits = (UINT64_ONE << np.uint64(count_trailing_zeros(word))) - UINT64_ONE
                    out[output_index] = projected_distances[
                        z, projection_offset + popcount(projection[y, w] & lower_bits)
                    ]
                    output_index += 1
                    word &= word - UINT64_ONE
                projection_offset += popcount(projection[y, w])
