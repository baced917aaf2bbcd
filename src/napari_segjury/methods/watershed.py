"""Splitting touching objects with a watershed, and fitting its depth and minimum object size."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from .._utils.errors import InputError
from .._utils.jit import jit_inline, jit_kernel
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array, Mask, Spacing
from ..image.bitmask import find_boundary_bits, pack_mask
from ..image.components import compute_neighbor_offsets
from ..image.label_image import LabelImage
from ..image.label_runs import factorize_values
from ..metrics.distance_transform import compute_distance_transform
from ..metrics.partition import ContingencyTable, sum_by_group
from .stacks import get_independent_shape

_MIN_BASIN_DEPTH = 1.0  # pixels; the discretization of a boundary causes shallower basins
DEFAULT_WATERSHED_DEPTH = 0.1


def split_touching(
    mask: Mask,
    *,
    spacing: tuple[float, ...] | None = None,
    depth: float = DEFAULT_WATERSHED_DEPTH,
    min_diameter: float = 0.0,
) -> Array:
    """Return int32 instance labels, numbered in row-major order, that cover exactly the mask.

    Two objects are split where the neck between them is narrower than the smaller one by more than the
    fraction ``depth`` of its radius. Without a ``spacing`` for every axis, a volume is assumed isotropic.
    Objects smaller than a disc or a ball of ``min_diameter`` pixels are then removed.
    """
    basins = WatershedBasins(mask, spacing)
    return basins.label_objects(depth, convert_diameter_to_size(min_diameter, basins.labels.ndim, spacing))


class WatershedBasins:
    """The basins of the distance map of ``mask``, before any are merged. They serve every ``depth``."""

    def __init__(self, mask: Mask, spacing: tuple[float, ...] | None) -> None:
        mask = np.asarray(mask, dtype=bool)
        if mask.ndim not in (2, 3):
            raise InputError(
                f"Objects are split in a plane or a volume, not in shape {mask.shape}. Pass one."
            )
        padded = np.pad(_compute_background_distance(mask, spacing), 1)
        distances = padded.ravel()
        foreground_indices = np.flatnonzero(distances)
        # Positive floats sort like their bits, and integers sort several times faster than argsort runs.
        keys = (~distances[foreground_indices].view(np.uint32)).astype(np.uint64) << np.uint64(32)
        keys |= foreground_indices.view(np.uint64)
        keys.sort()
        keys &= np.uint64(0xFFFFFFFF)
        labels, self._peaks, saddles = _flood_basins(
            distances, keys.view(np.int64), compute_neighbor_offsets(padded.shape)
        )
        self._saddles = labels[saddles[:, 0]], saddles[:, 1].astype(np.int32), distances[saddles[:, 0]]
        self.labels: Array = labels.reshape(padded.shape)[(slice(1, -1),) * mask.ndim].copy()
        """The basin of each pixel, from 1, and 0 for the background."""

    @cached_property
    def sizes(self) -> Array:
        """The pixel count of each label."""
        return _count_labels(self.labels.ravel(), len(self._peaks))

    def merge_basins(self, depth: float) -> Array:
        """Return for each basin label the label of the basin that represents its object."""
        return _merge_shallow_basins(self._peaks, *self._saddles, float(depth))

    def label_objects(self, depth: float, min_size: float = 0) -> Array:
        """Return the result of `split_touching`, without the objects of fewer than ``min_size`` pixels."""
        roots = self.merge_basins(depth)
        if min_size:
            roots *= (np.bincount(roots, self.sizes) >= min_size)[roots]
        return _number_objects(self.labels.ravel(), roots).reshape(self.labels.shape)


def convert_diameter_to_size(diameter: float, ndim: int, spacing: tuple[float, ...] | None) -> float:
    """Return the pixel count of a disc, or the voxel count of a ball, that is ``diameter`` pixels wide."""
    if ndim == 2:
        return math.pi / 4 * diameter**2
    anisotropy = spacing[0] / math.sqrt(spacing[1] * spacing[2]) if spacing and len(spacing) == 3 else 1
    return math.pi / 6 * diameter**3 / anisotropy


def _compute_background_distance(mask: Mask, spacing: tuple[float, ...] | None) -> Array:
    relative_spacing = (
        np.divide(spacing, min(spacing)) if spacing and len(spacing) == mask.ndim else np.ones(mask.ndim)
    )
    if mask.all():
        return np.ones(mask.shape, np.float32)
    boundary_bits = find_boundary_bits(
        pack_mask(~mask), mask.ndim == 3
    )  # the nearest background pixel is always on it
    distances = compute_distance_transform(
        boundary_bits, mask.shape[-1], tuple(relative_spacing.tolist())
    ).reshape(mask.shape)
    return np.multiply(distances, mask, dtype=np.float32)


@jit_kernel
def _flood_basins(distances: Array, order: Array, neighbor_offsets: Array) -> tuple[Array, Array, Array]:
    """Give each pixel, by decreasing distance, the label of its highest neighbor, or else a new label.

    Return the labels, the peak distance of each label, and one row for each contact between two basins, in
    the same order: the index of a pixel of one, and the label of the other.
    """
    labels = np.zeros(distances.size, np.int32)
    peaks, last_neighbors = np.zeros(order.size + 1, np.float32), np.zeros(order.size + 1, np.int32)
    saddles = [np.uint32(0) for _ in range(0)]
    basin_count = 0
    for pixel in order:
        label, max_distance = 0, 0.0
        for offset in neighbor_offsets:
            if labels[pixel + offset] and distances[pixel + offset] > max_distance:
                label, max_distance = labels[pixel + offset], distances[pixel + offset]
        if label == 0:
            basin_count += 1
            label, peaks[basin_count] = basin_count, distances[pixel]
        labels[pixel] = label
        for offset in neighbor_offsets:
            neighbor = labels[pixel + offset]
            # Only the first contact of two basins can merge them, so most repetitions are skipped.
            if neighbor and neighbor != label and neighbor != last_neighbors[label]:
                last_neighbors[label] = neighbor
                if last_neighbors[neighbor] != label:
                    saddles.append(np.uint32(pixel))
                    saddles.append(np.uint32(neighbor))
    return labels, peaks[: basin_count + 1].copy(), np.array(saddles).reshape(-1, 2)


@jit_kernel
def _merge_shallow_basins(
    peaks: Array, first_labels: Array, second_labels: Array, saddle_distances: Array, depth: float
) -> Array:
    parents = np.arange(peaks.size, dtype=np.int32)
    for index, distance in enumerate(saddle_distances):
        root_a, root_b = find_root(parents, first_labels[index]), find_root(parents, second_labels[index])
        lower_root = max(root_a, root_b)  # basins are numbered from the highest peak down
        if peaks[lower_root] - distance <= max(_MIN_BASIN_DEPTH, depth * peaks[lower_root]):
            parents[lower_root] = min(root_a, root_b)
    for basin in range(peaks.size):
        parents[basin] = parents[parents[basin]]  # a parent has a lower index, so its entry is final
    return parents


@jit_kernel
def _count_labels(labels: Array, label_count: int) -> Array:
    """Return ``np.bincount(labels)``, without its 64-bit copy of ``labels``."""
    counts = np.zeros(label_count, np.int64)
    for label in labels:
        counts[label] += 1
    return counts


@jit_kernel
def _number_objects(basin_labels: Array, roots: Array) -> Array:
    labels, new_labels = np.zeros(basin_labels.size, np.int32), np.zeros(roots.size, np.int32)
    label_count = 0
    for pixel in range(basin_labels.size):
        root = roots[basin_labels[pixel]]
        if root != 0:
            if new_labels[root] == 0:
                label_count += 1
                new_labels[root] = label_count
            labels[pixel] = new_labels[root]
    return labels


@jit_inline
def find_root(parents: Array, node: int) -> int:
    """Return the root of ``node`` in a disjoint-set forest, with path halving."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


DEPTHS = (0.0, 0.05, DEFAULT_WATERSHED_DEPTH, 0.15, 0.2, 0.3, 0.45, 0.65, 1.0)
"""At 1, the objects are the connected components."""
MIN_DIAMETERS = (0.0, *(float(f"{2 ** (step / 4):.2g}") for step in range(4, 37)))
"""0, and from 2 to 510 pixels."""

# The gain in object F1 that justifies each step away from the default depth.
_DEPTH_PENALTIES = 0.001 * np.abs(np.arange(len(DEPTHS)) - DEPTHS.index(DEFAULT_WATERSHED_DEPTH))
_F1_TOLERANCE = 0.002
_DIAMETER_MARGIN_STEPS = 4  # a factor of 2


def count_object_matches(
    labels: LabelImage, true_instances: Array, regions: Sequence[Mask | None], *, as_volume: bool
) -> Array:
    """Return the terms of the object F1 at IoU 0.5 for every setting, from one watershed of ``labels``.

    The shape is ``(region, depth, diameter, 2)``, for `DEPTHS` and `MIN_DIAMETERS`. The last axis has twice
    the match count, and the number of true plus predicted objects. A region of None is the whole image.
    """
    terms = np.zeros((len(regions), len(DEPTHS), len(MIN_DIAMETERS), 2), np.int64)
    for index in np.ndindex(get_independent_shape(labels, as_volume=as_volume)):
        raise_if_cancelled()
        subimage = labels.get_subimage(index)
        subregions = [None if region is None else region[index] for region in regions]
        if any(region is None or region.any() for region in subregions):
            terms += _count_in_subimage(
                subimage.foreground, subimage.spacing, true_instances[index], subregions
            )
    return terms


def select_watershed_parameters(terms: Array) -> tuple[float, float]:
    """Return the depth and minimum diameter for ``(depth, diameter, 2)`` sums of `count_object_matches`.

    Among the diameters that score about equally, half of the largest is chosen: it removes small false
    objects that the annotated images happen to lack, and keeps true ones smaller than any annotated.
    """
    scores = terms[..., 0] / np.maximum(terms[..., 1], 1)
    if not scores.any():
        return DEFAULT_WATERSHED_DEPTH, 0.0
    depth_index = int(np.argmax(scores.max(axis=1) - _DEPTH_PENALTIES))
    row = scores[depth_index]
    best_indices = np.flatnonzero(row >= row.max() * (1 - _F1_TOLERANCE))
    distances = np.abs(best_indices - (best_indices[-1] - _DIAMETER_MARGIN_STEPS))
    return DEPTHS[depth_index], MIN_DIAMETERS[best_indices[distances.argmin()]]


def _count_in_subimage(
    mask: Mask, spacing: Spacing | None, true_instances: Array, regions: Sequence[Mask | None]
) -> Array:
    basins = WatershedBasins(mask, spacing)
    tables = [
        ContingencyTable.from_labels(true_instances, basins.labels)
        if region is None
        else ContingencyTable.from_labels(true_instances * region, basins.labels * region)
        for region in regions
    ]
    min_sizes = [convert_diameter_to_size(diameter, mask.ndim, spacing) for diameter in MIN_DIAMETERS]
    terms = np.empty((len(regions), len(DEPTHS), len(MIN_DIAMETERS), 2), np.int64)
    for depth_index, depth in enumerate(DEPTHS):
        roots = basins.merge_basins(depth)
        object_sizes = sum_by_group(roots, basins.sizes)
        for table, region_terms in zip(tables, terms, strict=True):
            predicted, matched = _match_merged_basins(table, roots)
            true_count = np.count_nonzero(table.true_labels)
            region_terms[depth_index, :, 0] = 2 * _count_at_least(object_sizes[matched], min_sizes)
            region_terms[depth_index, :, 1] = true_count + _count_at_least(object_sizes[predicted], min_sizes)
    return terms


def _match_merged_basins(table: ContingencyTable, roots: Array) -> tuple[Array, Array]:
    """Merge the basins of ``table`` by ``roots``. Return the roots of all and of the matched objects."""
    cell_roots = roots[table.predicted_labels[table.columns]].astype(np.int64)
    sizes = sum_by_group(cell_roots, table.counts)
    predicted = np.flatnonzero(sizes[1:]) + 1
    is_overlap = (cell_roots != 0) & (table.true_labels[table.rows] != 0)
    if not is_overlap.any():
        return predicted, predicted[:0]
    pairs, pair_indices = factorize_values(table.rows[is_overlap] * len(roots) + cell_roots[is_overlap])
    rows, pair_roots = np.divmod(pairs, len(roots))
    intersections = sum_by_group(pair_indices, table.counts[is_overlap])
    # An IoU above 0.5, which makes the matches one to one.
    return predicted, pair_roots[3 * intersections > table.true_sizes[rows] + sizes[pair_roots]]


def _count_at_least(sizes: Array, min_sizes: Sequence[float]) -> Array:
    return len(sizes) - np.searchsorted(np.sort(sizes), min_sizes)
