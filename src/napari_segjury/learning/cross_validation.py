"""Cross-validation: assigning pixels to folds, and selecting postprocessing from held-out masks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .._utils.types import Array, Mask
from ..image.ground_truth import GroundTruth
from ..methods.postprocessing import UNLIMITED_HOLE_AREA, Postprocessing
from ..methods.stacks import relabel_sequential

_MAX_FOLDS = 4
_MIN_PLANES_FOR_SLABS = 8
_MAX_QUADRANT_FRACTION = 0.9
_COORDINATE_SAMPLE_COUNT = 100_000

SpatialFold = tuple[slice, ...]
"""The index of one fold within an image."""

MIN_DICE_GAIN = 0.002
"""The Dice that an additional step must gain. On a few images, smaller gains are mostly sampling noise."""

_OBJECT_COUNT_PRIOR = 20

PostprocessingGrid = dict[str, tuple[float, ...]]
"""The candidate values for each field of `Postprocessing`."""


@dataclass(frozen=True, eq=False)
class FoldAssignment:
    """The folds of a set of planes.

    Attributes
    ----------
    fold_maps
        Per plane, the fold of each pixel, or -1 where the pixel is not annotated.
    note
        A sentence for the user that states what was held out.
    fold_by_group
        The fold of each group. Empty unless entire groups are held out.
    """

    fold_maps: list[Array]
    fold_count: int
    note: str
    fold_by_group: dict[Hashable, int]


def assign_folds(
    labels: Sequence[Array],
    regions: Sequence[Mask],
    groups: Sequence[Hashable],
    image_indices: Sequence[int],
) -> FoldAssignment:
    """Assign planes to folds by the largest unit that leaves foreground and background to train on.

    The units are groups, images, slabs of a deep stack and quadrants, in that order. Each argument has one
    entry per plane. `labels` are masks, or class indices in descending order of area, and are 0 outside
    `regions`. The units that have a rare class are spread over the folds.
    """
    foregrounds = [values.astype(bool, copy=False) for values in labels]
    minor_classes = range(max(int(values.max()) for values in labels), 1, -1)
    class_presence = [
        (
            foreground.any(),
            (region & ~foreground).any(),
            *((values == index).any() for index in minor_classes),
        )
        for values, foreground, region in zip(labels, foregrounds, regions, strict=True)
    ]
    plane_count = len(foregrounds)
    slab_count = _MAX_FOLDS if plane_count >= _MIN_PLANES_FOR_SLABS else 1
    slabs = [slab_count * index // plane_count for index in range(plane_count)]
    for units in (groups, image_indices, slabs):
        if not (fold_by_unit := _assign_unit_folds(units, class_presence)):
            continue
        fold_maps = [
            _make_fold_map(region, fold_by_unit[unit]) for region, unit in zip(regions, units, strict=True)
        ]
        fold_count = max(fold_by_unit.values()) + 1
        if units is groups:
            unit_name = "images" if len(fold_by_unit) == len(set(image_indices)) else "groups"
            note = f"Scored on {unit_name} held out of training, in {fold_count} folds."
            return FoldAssignment(fold_maps, fold_count, note, fold_by_unit)
        unit_name = "images of the same group" if units is image_indices else "parts of the annotated stack"
        note = f"Scored on held-out {unit_name}, so new samples may score lower."
        return FoldAssignment(fold_maps, fold_count, note, {})
    fold_maps = _assign_quadrant_folds(foregrounds, regions)
    note = "Scored on held-out parts of the annotated image, so new images may score lower."
    return FoldAssignment(fold_maps, max(int(fold_map.max()) for fold_map in fold_maps) + 1, note, {})


def split_into_strips(foreground: Mask, region: Mask | None) -> list[SpatialFold]:
    """Split one image into two to four strips with equal `foreground` area, along `region`'s longest axis.

    Strips are array indices, so metrics can be computed on each. The folds of `assign_folds` need not be.
    """
    annotated = np.ones_like(foreground) if region is None else region
    extents = [np.flatnonzero(_count_pixels_per_slice(annotated, axis)) for axis in range(foreground.ndim)]
    axis = max(range(foreground.ndim), key=lambda axis: np.ptp(extents[axis]))
    cumulative_area = np.cumsum(_count_pixels_per_slice(foreground & annotated, axis))
    split_areas = cumulative_area[-1] * np.arange(1, _MAX_FOLDS) / _MAX_FOLDS
    split_indices = np.searchsorted(cumulative_area, split_areas, side="right")
    inner_edges = np.unique(split_indices.clip(extents[axis][1], extents[axis][-1])).tolist()
    edges = [0, *inner_edges, len(cumulative_area)]
    return [(*[slice(None)] * axis, slice(start, stop)) for start, stop in pairwise(edges)]


def make_fold_mask(ground_truth: GroundTruth, fold: SpatialFold) -> Mask | None:
    """Return the annotated pixels in `fold`, or None if that is the entire image."""
    if fold == (slice(None),):
        return ground_truth.region
    mask = np.zeros(ground_truth.shape, bool)
    mask[fold] = True if ground_truth.region is None else ground_truth.region[fold]
    return mask


def join_fold_instances(arrays: Sequence[Array], folds: Sequence[SpatialFold]) -> Array:
    """Copy from `arrays[i]` each object whose largest part is in `folds[i]`, and renumber them."""
    joined, object_count = np.zeros(arrays[0].shape, np.int32), 0
    for fold_index, array in enumerate(arrays):
        labels, values = relabel_sequential(array)
        areas = [np.bincount(labels[fold].ravel(), minlength=len(values) + 1) for fold in folds]
        is_selected = np.argmax(areas, axis=0) == fold_index
        is_selected[0] = False
        selected = ((object_count + np.cumsum(is_selected)) * is_selected).astype(np.int32).take(labels)
        np.copyto(joined, selected, where=selected != 0)
        object_count += int(np.count_nonzero(is_selected))
    return joined


def _count_pixels_per_slice(mask: Mask, axis: int) -> Array:
    return np.count_nonzero(mask, axis=tuple(other for other in range(mask.ndim) if other != axis))


def _assign_unit_folds(
    units: Sequence[Hashable], class_presence: Sequence[tuple[np.bool_, ...]]
) -> dict[Hashable, int]:
    """Return the fold of each unit, or an empty dict if one fold has all foreground or background."""
    has_class = {unit: np.zeros(len(class_presence[0]), bool) for unit in units}
    for unit, presence in zip(units, class_presence, strict=True):
        has_class[unit] |= presence
    sorted_units = sorted(has_class, key=lambda unit: (~has_class[unit]).tolist())
    fold_by_unit = {unit: index % _MAX_FOLDS for index, unit in enumerate(sorted_units)}
    fold_counts = (
        len({fold for unit, fold in fold_by_unit.items() if has_class[unit][class_index]})
        for class_index in (0, 1)
    )
    return fold_by_unit if min(fold_counts) > 1 else {}


def _assign_quadrant_folds(foregrounds: Sequence[Mask], regions: Sequence[Mask]) -> list[Array]:
    """Return fold maps of four quadrants with equal foreground area.

    All planes use the same quadrants, because neighboring planes are correlated.
    """
    backgrounds = [region & ~foreground for foreground, region in zip(foregrounds, regions, strict=True)]
    foreground_points, background_points = _sample_coordinates(foregrounds), _sample_coordinates(backgrounds)
    # Background scribbles that lie almost entirely in one quadrant get their own quadrants.
    background_counts = np.bincount(_assign_quadrants(foreground_points, *background_points))
    if background_counts.max() <= _MAX_QUADRANT_FRACTION * background_points.shape[1]:
        background_points = foreground_points
    fold_maps = []
    for foreground, background in zip(foregrounds, backgrounds, strict=True):
        rows, columns = np.ogrid[: foreground.shape[0], : foreground.shape[1]]
        fold_map = _make_fold_map(background, _assign_quadrants(background_points, rows, columns))
        fold_maps.append(np.where(foreground, _assign_quadrants(foreground_points, rows, columns), fold_map))
    return fold_maps


def _sample_coordinates(masks: Sequence[Mask]) -> Array:
    """Return the ``(2, n)`` coordinates of a regular subsample of the set pixels of `masks`."""
    points = np.concatenate([np.nonzero(mask) for mask in masks], axis=1)
    return points[:, :: max(1, points.shape[1] // _COORDINATE_SAMPLE_COUNT)]


def _assign_quadrants(points: Array, rows: Array, columns: Array) -> Array:
    """Return the leaf, 0 to 3, of each ``(row, column)`` in a two-level k-d tree of `points`."""
    point_halves = _split_at_median(points, *points)
    quarters = [_split_at_median(points[:, point_halves == half], rows, columns) for half in (False, True)]
    halves = _split_at_median(points, rows, columns)
    return (2 * halves + np.where(halves, quarters[1], quarters[0])).astype(np.int8)


def _split_at_median(points: Array, rows: Array, columns: Array) -> Mask:
    """Return whether each ``(row, column)`` exceeds the median of `points` along their longer extent."""
    rows, columns = np.broadcast_arrays(rows, columns)
    if not points.size:
        return np.zeros(rows.shape, bool)
    axis = int(np.ptp(points, axis=1).argmax())
    median = min(np.median(points[axis]), points[axis].max() - 0.5)
    return (rows, columns)[axis] > median


def _make_fold_map(region: Mask, fold: int | Array) -> Array:
    return np.where(region, fold, np.int8(-1)).astype(np.int8)


def compute_mean_dice(dice_terms: Array) -> Array:
    """Average Dice over the first axis of ``(n, ..., 2)`` numerators and denominators, with 0 / 0 as 1."""
    numerators, denominators = dice_terms[..., 0], dice_terms[..., 1]
    return np.where(denominators > 0, numerators / np.maximum(denominators, 1), 1.0).mean(axis=0)


def select_postprocessing(
    compute_score: Callable[[Postprocessing], float], grid: PostprocessingGrid
) -> Postprocessing:
    """For each field of `grid` in turn, adopt the best value if it raises the score by `MIN_DICE_GAIN`."""
    best = Postprocessing()
    for field, values in grid.items():
        candidate = max((best.replace(**{field: value}) for value in values), key=compute_score, default=best)
        if compute_score(candidate) > compute_score(best) + MIN_DICE_GAIN:
            best = candidate
    return best


def build_postprocessing_grid(
    object_areas: list[Array], *, is_fully_annotated: bool, include_morphology: bool
) -> PostprocessingGrid:
    """Return the candidate values, given the `object_areas` of each ground truth plane.

    `include_morphology` adds closing and opening, which a threshold needs and a classifier does not.
    """
    areas = np.concatenate(object_areas)
    # A small sample of objects overestimates the minimum area, so the estimate is shrunk towards 0.
    min_object_area = (
        float(np.quantile(areas, 0.1)) * areas.size / (areas.size + _OBJECT_COUNT_PRIOR) if areas.size else 0
    )
    has_single_objects = (
        is_fully_annotated and len(object_areas) > 2 and all(map(_is_single_object, object_areas))
    )
    return {
        "closing": (2, 5) if include_morphology else (),
        "max_hole_area": (_round_area(min_object_area), UNLIMITED_HOLE_AREA),
        "opening": (2, 4) if include_morphology else (),
        "min_area": tuple(sorted({_round_area(min_object_area * fraction) for fraction in (0.1, 0.4)})),
        "min_area_fraction": (0.2, 1.0) if has_single_objects else (),
    }


def _is_single_object(areas: Array) -> bool:
    return bool(areas.max(initial=0) >= 0.95 * areas.sum())


def _round_area(area: float) -> int:
    """Round `area` to one significant digit, and to at least 1."""
    return int(float(f"{max(area, 1):.1g}"))
