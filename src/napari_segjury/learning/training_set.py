"""Examples preprocessed for training: planes at the working scale, assigned to folds and split into tiles."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from .._utils.errors import InputError
from .._utils.parallel import OnceCache, map_parallel
from .._utils.types import Array, Mask, Shape
from ..image.bitmask import as_uint8_mask
from ..image.label_runs import find_unique_labels
from ..image.tiling import PaddedTile
from ..options import Channel, Task
from .array_ops import downsample_plane
from .cross_validation import PostprocessingGrid, assign_folds, build_postprocessing_grid
from .dataset import (
    AnnotatedPlane,
    ClassTable,
    TrainingExample,
    compute_log_thickness_std,
    estimate_min_class_thickness,
    extract_annotated_planes,
    extract_class_planes,
    validate_ground_truths,
)
from .normalization import InputNormalization, NormalizedPlane

_MAX_TRAINING_TILES = 32
_MAX_TRAINING_PIXELS = 12_000_000
_MAX_TRAINING_VALUES = 60_000_000  # pixels × channels
_TARGET_THICKNESS = 20
_MIN_WORKING_AREA = 120_000
_MIN_OBJECT_AREA_FRACTION = 0.001  # of the largest object; smaller components are annotation errors


@dataclass(frozen=True, eq=False)
class LabeledPlane:
    """A normalized plane with its ground truth.

    `labels` is a mask, or in a class task each pixel's class index. `fold_map` is -1 where a pixel is not
    annotated.
    """

    normalized: NormalizedPlane
    labels: Array
    fold_map: Array

    @cached_property
    def foreground(self) -> Mask:
        return self.labels.astype(bool, copy=False)

    @cached_property
    def fold_indices(self) -> list[int]:
        """The folds that have a pixel in this plane."""
        return [fold for fold in range(self.fold_map.max() + 1) if self.get_fold_mask(fold).any()]

    def get_fold_mask(self, fold: int) -> Mask:
        return self.fold_map == fold

    def find_class_pixels(self, region: Mask) -> list[Array]:
        """Return the flat indices of each class's pixels in `region`, the background last."""
        if self.labels.dtype == np.bool_:
            return [np.flatnonzero(region & class_mask) for class_mask in (self.labels, ~self.labels)]
        return [np.flatnonzero(region & (self.labels == index)) for index in range(self.labels.max(), -1, -1)]

    def list_classes(self, region: Mask) -> list[int]:
        """Return the class indices that occur in `region`, in ascending order."""
        return list(map(int, find_unique_labels(self.labels[region])))

    def compute_dice_terms(self, prediction: Mask, fold: int) -> tuple[int, int]:
        """Return the numerator and the denominator of the Dice of `prediction` within `fold`."""
        region = self.get_fold_mask(fold)
        prediction, foreground = prediction & region, self.foreground & region
        return (
            2 * int(np.count_nonzero(prediction & foreground)),
            int(np.count_nonzero(prediction)) + int(np.count_nonzero(foreground)),
        )


@dataclass(frozen=True, eq=False)
class TrainingTile(LabeledPlane):
    """A plane, or one tile of a large plane, whose feature maps stay in memory during training."""

    parent_plane: NormalizedPlane


@dataclass(frozen=True, eq=False)
class TrainingPlane(LabeledPlane):
    """`source` at the working scale.

    `annotated_mask` marks the annotated, finite pixels at full resolution. It is None if all pixels are.
    """

    source: AnnotatedPlane
    annotated_mask: Mask | None

    @property
    def source_shape(self) -> Shape:
        return self.source.image.spatial_shape

    def measure_object_areas(self, held_out_fold: int | None) -> Array:
        """Return the areas, in working pixels, of the foreground's components outside `held_out_fold`."""

        def measure_areas() -> Array:
            mask = self.foreground if fold is None else self.foreground & ~self.get_fold_mask(fold)
            _, labels = cv2.connectedComponents(as_uint8_mask(mask))
            areas = np.bincount(labels[mask])[1:]
            return areas[areas >= _MIN_OBJECT_AREA_FRACTION * areas.max(initial=0)]

        fold = held_out_fold if held_out_fold in self.fold_indices else None
        return self.normalized.get_or_compute(("object areas", fold), measure_areas)


PlaneFold = tuple[TrainingPlane, int]
"""A plane and one of its folds."""


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The input of every model's ``fit``.

    Attributes
    ----------
    tiles
        The subset of `planes` that is trained on, limited by memory.
    fold_count, fold_by_group, note
        As in `FoldAssignment`.
    class_table
        None unless the task is "classes".
    thickness
        Of the thinnest class, in working pixels.
    log_thickness_std
        The standard deviation, over planes, of the logarithm of the foreground's thickness.
    is_fully_annotated
        Whether every plane is annotated completely and needs no tiling.
    cross_validate
        Whether held-out predictions are requested. If not, ``fit`` skips all work that the final model does
        not depend on, and returns only that model.
    cache
        Intermediate results that several models share.
    """

    normalization: InputNormalization
    planes: list[TrainingPlane]
    tiles: list[TrainingTile]
    fold_count: int
    fold_by_group: dict[Hashable, int]
    note: str
    class_table: ClassTable | None
    thickness: float
    log_thickness_std: float
    is_fully_annotated: bool
    cross_validate: bool = True
    cache: OnceCache = field(default_factory=OnceCache)

    @property
    def target_classes(self) -> Sequence[int]:
        """The class indices that need a classifier. Of two classes, one is the complement of the other."""
        class_count = len(self.class_table.values) if self.class_table else 2
        return range(class_count) if class_count > 2 else [1]

    @property
    def held_out_folds(self) -> list[int | None]:
        """The fold that each fit excludes: every fold in turn, then None for the final model."""
        return [*range(self.fold_count), None]

    @property
    def plane_folds(self) -> list[PlaneFold]:
        return [(plane, fold) for plane in self.planes for fold in plane.fold_indices]

    def fit_per_fold[Result](self, fit: Callable[[int | None], Result]) -> dict[int | None, Result]:
        """Call `fit` in parallel with each of `held_out_folds`."""
        return dict(zip(self.held_out_folds, map_parallel(fit, self.held_out_folds), strict=True))

    def predict_per_fold(self, predict: Callable[[TrainingPlane, int], Array]) -> dict[PlaneFold, Array]:
        """Call `predict` in parallel with each of `plane_folds`."""
        predictions = map_parallel(lambda plane_fold: predict(*plane_fold), self.plane_folds)
        return dict(zip(self.plane_folds, predictions, strict=True))

    def get_postprocessing_grid(
        self, held_out_fold: int | None, *, include_morphology: bool
    ) -> PostprocessingGrid:
        """Return the post-processing candidates, which do not depend on `held_out_fold`."""
        areas = [
            plane.measure_object_areas(held_out_fold)
            for plane in self.planes
            if plane.fold_indices != [held_out_fold]
        ]
        return build_postprocessing_grid(
            areas, is_fully_annotated=self.is_fully_annotated, include_morphology=include_morphology
        )

    def get_prediction_input(self, plane: TrainingPlane) -> NormalizedPlane:
        """Return ``plane.normalized`` if it is trained on, and else a copy that releases its feature maps."""
        return plane.normalized if self.has_tiles_from(plane) else NormalizedPlane(plane.normalized.values)

    def has_tiles_from(self, plane: TrainingPlane) -> bool:
        return any(tile.parent_plane is plane.normalized for tile in self.tiles)


def build_training_set(
    examples: Sequence[TrainingExample],
    channel: Channel,
    task: Task = "binary",
    *,
    cross_validate: bool = True,
) -> TrainingSet:
    """Preprocess `examples`, or raise `InputError` with the reason why they cannot be trained on."""
    sources, class_table = (
        extract_class_planes(examples) if task == "classes" else (extract_annotated_planes(examples), None)
    )
    validate_ground_truths(sources)
    images = [source.image for source in sources]
    thickness = estimate_min_class_thickness(sources, len(class_table.values) if class_table else 2)
    median_area = float(np.median([np.prod(image.spatial_shape) for image in images]))
    scale = _choose_working_scale(thickness, median_area)
    normalization = InputNormalization.from_planes(images, channel).replace(scale=scale)
    annotated_masks, normalized_planes, labels, regions = zip(
        *map_parallel(lambda source: _normalize_annotated_plane(source, normalization), sources), strict=True
    )
    if not any(values.any() for values in labels):
        raise InputError("The ground truths have foreground only where the images have no finite value.")
    folds = assign_folds(
        labels,
        regions,
        [source.group for source in sources],
        [source.example_index for source in sources],
    )
    planes = list(
        map(
            TrainingPlane,
            normalized_planes,
            labels,
            folds.fold_maps,
            sources,
            annotated_masks,
            strict=True,
        )
    )
    notes = [folds.note] * cross_validate
    if class_table:
        notes += class_table.describe_missing_classes()
        notes += class_table.describe_single_fold_classes(labels, folds.fold_maps) if cross_validate else []
    return TrainingSet(
        normalization=normalization,
        planes=planes,
        tiles=_select_training_tiles(planes),
        fold_count=folds.fold_count,
        fold_by_group=folds.fold_by_group,
        note=" ".join(notes),
        class_table=class_table,
        thickness=thickness / scale,
        log_thickness_std=compute_log_thickness_std(sources),
        is_fully_annotated=all(
            plane.source.region is None and not plane.normalized.needs_tiling for plane in planes
        ),
        cross_validate=cross_validate,
    )


def _choose_working_scale(thickness: float, area: float) -> int:
    """Return the largest downsampling factor that preserves `_TARGET_THICKNESS` and `_MIN_WORKING_AREA`."""
    return max(1, min(int(thickness / _TARGET_THICKNESS), int(np.sqrt(area / _MIN_WORKING_AREA))))


def _normalize_annotated_plane(
    source: AnnotatedPlane, normalization: InputNormalization
) -> tuple[Mask | None, NormalizedPlane, Array, Mask]:
    """Return `TrainingPlane.annotated_mask`, then the plane, labels and region at the working scale."""
    normalized, valid_mask = normalization.normalize_plane(source.image)
    region = np.ones(source.foreground.shape, bool) if source.region is None else source.region
    if valid_mask is not None:
        region = region & valid_mask
    if source.class_indices is not None:
        labels, working_region = _downsample_classes(source.class_indices, region, normalization.scale)
        return None if region.all() else region, normalized, labels, working_region
    if region.all():
        foreground = downsample_plane(source.foreground, normalization.scale) > 0.5
        return None, normalized, foreground, np.ones_like(foreground)
    annotated_fraction = downsample_plane(region, normalization.scale)
    foreground_fraction = downsample_plane(source.foreground & region, normalization.scale)
    return region, normalized, foreground_fraction > annotated_fraction / 2, annotated_fraction > 0


def _downsample_classes(class_indices: Array, region: Mask, scale: float) -> tuple[Array, Mask]:
    """Return each working pixel's most frequent annotated class, and whether it has an annotated pixel."""
    if scale == 1:
        return class_indices * region, region
    max_fractions = downsample_plane(region & (class_indices == 0), scale)
    labels = np.zeros(max_fractions.shape, np.uint8)
    for class_index in range(1, class_indices.max() + 1):
        fractions = downsample_plane(region & (class_indices == class_index), scale)
        labels[fractions > max_fractions] = class_index
        np.maximum(max_fractions, fractions, out=max_fractions)
    return labels, max_fractions > 0


def _select_training_tiles(planes: Sequence[LabeledPlane]) -> list[TrainingTile]:
    """Sample annotated tiles round-robin from strata, up to the memory limits.

    The strata are each fold with and without foreground and, in a class task, each class. Every stratum gets
    at least one tile.
    """
    strata: dict[tuple[int | None, int], list[tuple[LabeledPlane, PaddedTile]]] = {}
    for plane in planes:
        for tile in plane.normalized.list_tiles():
            core = LabeledPlane(
                plane.normalized, plane.labels[tile.core.slices], plane.fold_map[tile.core.slices]
            )
            for fold in core.fold_indices:
                has_foreground = bool(core.foreground[core.get_fold_mask(fold)].any())
                strata.setdefault((fold, has_foreground), []).append((plane, tile))
            if core.fold_indices and core.labels.dtype != np.bool_:
                for class_index in core.list_classes(core.fold_map >= 0):
                    strata.setdefault((None, class_index), []).append((plane, tile))
    max_pixel_count = min(_MAX_TRAINING_PIXELS, _MAX_TRAINING_VALUES // planes[0].normalized.values.shape[-1])
    rng = np.random.default_rng(0)
    ranked_tiles = [
        ranked_tile
        for stratum in strata.values()
        for ranked_tile in zip(rng.permutation(len(stratum)), stratum, strict=True)
    ]
    selected_areas: dict[tuple[LabeledPlane, PaddedTile], int] = {}
    for rank, (plane, tile) in sorted(ranked_tiles, key=lambda ranked_tile: ranked_tile[0]):
        has_capacity = (
            len(selected_areas) < _MAX_TRAINING_TILES and sum(selected_areas.values()) < max_pixel_count
        )
        if rank == 0 or has_capacity:
            selected_areas[plane, tile] = plane.labels[tile.padded.slices].size
    return [
        _make_training_tile(plane, tile)
        for plane in planes
        for tile in plane.normalized.list_tiles()
        if (plane, tile) in selected_areas
    ]


def _make_training_tile(plane: LabeledPlane, tile: PaddedTile) -> TrainingTile:
    """Crop `plane` to the padded `tile`, whose halo is marked as not annotated."""
    fold_map = np.full_like(plane.fold_map[tile.padded.slices], -1)
    fold_map[tile.inner_slices] = plane.fold_map[tile.core.slices]
    return TrainingTile(
        plane.normalized.get_tile(tile, use_cache=True),
        plane.labels[tile.padded.slices],
        fold_map,
        plane.normalized,
    )
