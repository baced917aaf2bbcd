"""The two stages of the classifiers: the second stage's features, and nested training of both.

A head predicts the probability of one class. Its ensemble is trained on out-of-fold predictions of the coarse
stage. When a fold is held out, those come from coarse stages that exclude that fold too.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import batched, product
from typing import ClassVar, NamedTuple, Self

import cv2
import numpy as np
from pydantic import Field

from .._utils.frozen_model import FrozenModel
from .._utils.parallel import map_parallel, raise_if_cancelled
from .._utils.types import Array, Mask, Shape
from .array_ops import (
    apply_gaussian_blur,
    compute_quantiles,
    downsample_plane,
    resize_plane,
    subsample_plane,
    upsample_plane,
)
from .boosting import Ensemble, fit_ensemble
from .feature_maps import FeatureMap, FeatureMaps
from .features import PRIMARY_INTENSITY_MAP, FeatureExtractor, get_feature_extractor
from .linear import fit_ridge_regression
from .normalization import InputNormalization, NormalizedPlane
from .pixel_sampling import AugmentedSample, PixelBatch, get_pixel_batches
from .serialization import decode_floats, make_corrupt_model_error
from .training_set import TrainingSet, TrainingTile

_RIDGE_PENALTY = 0.01
_RIDGE_SAMPLE_COUNT = 8192
_VARIANCE_EPSILON = 0.002
_RELATIVE_SIGMAS = (0.5, 1.5, 4.0)
"""The Gaussian σ of each neighborhood, in units of the coarse stage's radius."""

REFINEMENT_FEATURE_COUNT = 4 + 6 * len(_RELATIVE_SIGMAS)
"""The length of `iter_refinement_features`."""

_PIXEL_BATCH_SIZE = 30_000  # smaller batches make the threads contend for the GIL
_STAGE_BATCH_SIZE = 4  # the stages of a batch share one feature matrix, and their maps are in memory together
_CONFIDENCE_MARGIN = 0.08
_SMOOTHING_SIGMA = 1.0
_MIN_PROBABILITY_RANGE = 0.4

PixelFunction = Callable[[Array, Array], Array]
"""Maps rows and columns, as `FeatureMaps.interpolate_at` takes them, to an ``(outputs, pixels)`` array."""

ExcludedFolds = frozenset[int]
"""The folds that a coarse stage is not trained on."""


def compute_refinement_maps(
    plane: NormalizedPlane,
    image_maps: FeatureMaps,
    coarse_probability: Array,
    radius: float,
    statistics_key: Hashable,
) -> FeatureMaps:
    """Return the maps for `iter_refinement_features`.

    Parameters
    ----------
    image_maps
        The first-stage maps of `plane`.
    coarse_probability
        Approximately 1 in the foreground and 0 in the background, blurred over `radius` working pixels.
    statistics_key
        Identifies the source of `coarse_probability` in ``plane.statistics``.
    """
    target = np.clip(2.5 * (coarse_probability - 0.5) + 0.5, 0, 1)
    weights, offset = plane.get_or_compute_statistic(
        ("regression", statistics_key), lambda: _fit_image_regression(image_maps, target)
    )
    regression = image_maps.compute_weighted_sum(weights, plane.spatial_shape) + offset
    background_mean, foreground_mean = plane.get_or_compute_statistic(
        ("class means", statistics_key), lambda: _compute_class_means(regression, target)
    )
    contrast = max(foreground_mean - background_mean, 0) + 0.05
    maps = FeatureMaps(
        coarse=FeatureMap(1, coarse_probability),
        regression=FeatureMap(1, regression),
        normalized=FeatureMap(1, np.clip((regression - background_mean) / contrast, -1, 2)),
    )
    stride = 2 if radius < 8 else 4
    guides = {"regression": regression, "intensity": image_maps[PRIMARY_INTENSITY_MAP].values}
    moments_by_guide = {name: _compute_guide_moments(guide, target, stride) for name, guide in guides.items()}
    for relative_sigma in _RELATIVE_SIGMAS:
        sigma = relative_sigma * radius / stride
        factor = 2 ** max(0, int(np.log2(sigma / 2)))
        for guide_name, moments in moments_by_guide.items():
            local_moments = cv2.split(apply_gaussian_blur(downsample_plane(moments, factor), sigma / factor))
            maps[f"fraction {relative_sigma}"] = FeatureMap(stride * factor, local_moments[0])
            for name, values in _fit_guided_filter(*local_moments).items():
                maps[f"{guide_name} {name} {relative_sigma}"] = FeatureMap(stride * factor, values)
    return maps


def iter_refinement_features(values: dict[str, Array], intensity: Array) -> Iterator[Array]:
    """Yield each feature from the maps' `values` and the `PRIMARY_INTENSITY_MAP` at the same pixels."""
    coarse, regression, normalized = values["coarse"], values["regression"], values["normalized"]
    yield from (coarse, regression, normalized, normalized + coarse)
    for relative_sigma in _RELATIVE_SIGMAS:
        foreground_fraction = values[f"fraction {relative_sigma}"]
        yield foreground_fraction
        yield coarse - foreground_fraction
        for guide_name, guide in (("regression", regression), ("intensity", intensity)):
            slope, offset, midpoint, contrast = (
                values[f"{guide_name} {name} {relative_sigma}"]
                for name in ("slope", "offset", "midpoint", "contrast")
            )
            yield slope * guide + offset
            yield np.clip((guide - midpoint) * contrast / (contrast * contrast + _VARIANCE_EPSILON), -2, 2)


def _fit_image_regression(image_maps: FeatureMaps, target: Array) -> tuple[dict[str, float], float]:
    """Return the weights and offset that fit `image_maps` to `target`, for this stain and illumination."""
    indices = np.sort(np.random.default_rng(0).integers(target.size, size=_RIDGE_SAMPLE_COUNT))
    values = image_maps.interpolate_at(*np.divmod(indices, target.shape[1]))
    model = fit_ridge_regression(np.array(list(values.values())), target.take(indices), _RIDGE_PENALTY)
    return dict(zip(values, decode_floats(model.weights).tolist(), strict=True)), model.offset


def _compute_class_means(values: Array, target: Array) -> tuple[float, float]:
    """Return the background mean and the foreground mean of `values`, weighted by the soft mask `target`."""
    values, target = values[::2, ::2], target[::2, ::2]
    background_mean, foreground_mean = (
        float((values * weights).sum() / (weights.sum() + 1)) for weights in (1 - target, target)
    )
    return background_mean, foreground_mean


def _compute_guide_moments(guide: Array, target: Array, stride: int) -> Array:
    """Return the four arguments of `_fit_guided_filter` as channels, downsampled by `stride`."""
    moments = target, guide, guide * target, guide * guide
    return cv2.merge([downsample_plane(moment, stride) for moment in moments])


def _fit_guided_filter(
    target_mean: Array, guide_mean: Array, product_mean: Array, square_mean: Array
) -> dict[str, Array]:
    """Return guided filter coefficients (He et al. 2013), and the class means' midpoint and contrast."""
    covariance = product_mean - guide_mean * target_mean
    slope = covariance / (np.maximum(square_mean - guide_mean * guide_mean, 0) + _VARIANCE_EPSILON)
    contrast = covariance / (target_mean * (1 - target_mean) + _VARIANCE_EPSILON)
    return {
        "slope": slope,
        "offset": target_mean - slope * guide_mean,
        "midpoint": guide_mean + contrast * (0.5 - target_mean),
        "contrast": contrast,
    }


class CoarseStage(FrozenModel):
    """The first stage, which locates one class with a resolution of `radius` working pixels."""

    key: ClassVar[str]
    """The key of the classifier's spec in the method registry."""

    radius: float = Field(ge=1, le=1024, alias="reach")

    @classmethod
    @abstractmethod
    def fit_stages(
        cls, training_set: TrainingSet, exclusions: Sequence[ExcludedFolds]
    ) -> Mapping[tuple[ExcludedFolds, int], Self]:
        """Fit one stage for each of `exclusions` and each of ``training_set.target_classes``."""

    @classmethod
    @abstractmethod
    def predict_raw_probabilities(
        cls, stages: Sequence[Self], plane: NormalizedPlane, features: FeatureExtractor
    ) -> list[Array]:
        """Return for each of `stages` a map that is approximately 1 in its class and 0 elsewhere."""

    @abstractmethod
    def validate_input_size(self, channel_count: int, feature_count: int) -> None:
        """Raise `InputError` unless the stage accepts these numbers of channels and filter features."""


class Head(NamedTuple):
    """Both stages for one class."""

    coarse_stage: CoarseStage
    ensemble: Ensemble


class HeadSpec(NamedTuple):
    """The head for `class_index` whose stages are not trained on `held_out_fold`.

    Unless `is_nested`, the ensemble's inputs come from coarse stages that were trained on `held_out_fold`.
    Such a head needs no further coarse stages, and serves to tune the final model, but never to score.
    """

    held_out_fold: int | None
    class_index: int = 1
    is_nested: bool = True


class StackedHeads:
    """The heads of `specs`, which share their coarse stages and refinement features."""

    def __init__(
        self, stage_class: type[CoarseStage], training_set: TrainingSet, specs: Sequence[HeadSpec]
    ) -> None:
        self._features, self._batches = get_feature_extractor(training_set), get_pixel_batches(training_set)
        self._specs = specs
        self._classes_by_fold: dict[int, set[int]] = {}
        for batch in self._batches:
            self._classes_by_fold.setdefault(batch.fold, set()).update(np.unique(batch.labels).tolist())
        exclusions = {
            self._choose_excluded_folds(spec, fold)
            for spec in specs
            for fold in (None, *self._classes_by_fold)
        }
        self._stages = stage_class.fit_stages(training_set, sorted(exclusions, key=sorted))
        self._refinement_matrices: dict[tuple[PixelBatch, CoarseStage], Array] = {}
        for matrices in map_parallel(self._compute_refinement_matrices, training_set.tiles):
            self._refinement_matrices.update(matrices)
        self._ensembles = dict(zip(specs, map_parallel(self._fit_ensemble, specs), strict=True))
        self._refinement_matrices.clear()

    def get_head(self, spec: HeadSpec, inner_fold: int | None = None) -> Head:
        """Return the head of `spec`, with a coarse stage that excludes `inner_fold` if that is possible."""
        return Head(self._get_stage(spec, inner_fold), self._ensembles[spec])

    def _get_stage(self, spec: HeadSpec, inner_fold: int | None) -> CoarseStage:
        return self._stages[self._choose_excluded_folds(spec, inner_fold), spec.class_index]

    def _choose_excluded_folds(self, spec: HeadSpec, inner_fold: int | None) -> ExcludedFolds:
        """Exclude `inner_fold` only if the remaining folds have both the class and another."""
        held_out_fold = spec.held_out_fold if spec.is_nested or inner_fold is None else None
        remaining_classes = {
            index
            for fold, classes in self._classes_by_fold.items()
            if fold not in (held_out_fold, inner_fold)
            for index in classes
        }
        if spec.class_index not in remaining_classes or len(remaining_classes) < 2:
            inner_fold = None
        return frozenset(fold for fold in (held_out_fold, inner_fold) if fold is not None)

    def _compute_refinement_matrices(self, tile: TrainingTile) -> dict[tuple[PixelBatch, CoarseStage], Array]:
        """Return the refinement features of the batches of `tile`, for each stage that trains an ensemble."""
        batches_by_stage: dict[CoarseStage, dict[PixelBatch, None]] = {}
        for spec, batch in product(self._specs, self._batches):
            if batch.tile is tile and batch.fold != spec.held_out_fold:
                batches_by_stage.setdefault(self._get_stage(spec, batch.fold), {})[batch] = None

        def compute_matrices(stages: Sequence[CoarseStage]) -> dict[tuple[PixelBatch, CoarseStage], Array]:
            _estimate_statistics(stages, tile.parent_plane, self._features)
            probabilities = _predict_coarse_probabilities(stages, tile.normalized, self._features)
            return {
                (batch, stage): _compute_refinement_matrix(batch, self._features, stage, probability)
                for stage, probability in zip(stages, probabilities, strict=True)
                for batch in batches_by_stage[stage]
            }

        results = map_parallel(compute_matrices, batched(batches_by_stage, _STAGE_BATCH_SIZE, strict=False))
        return {key: matrix for matrices in results for key, matrix in matrices.items()}

    def _fit_ensemble(self, spec: HeadSpec) -> Ensemble:
        batches = [batch for batch in self._batches if batch.fold != spec.held_out_fold]
        refinement_matrices = [
            self._refinement_matrices[batch, self._get_stage(spec, batch.fold)] for batch in batches
        ]
        matrix = np.block([[batch.feature_matrix for batch in batches], refinement_matrices])
        targets = np.concatenate([batch.labels == spec.class_index for batch in batches]).astype(np.float32)
        return fit_ensemble(matrix, targets, subset_feature_count=REFINEMENT_FEATURE_COUNT)


def validate_heads(
    heads: Sequence[Head], features: FeatureExtractor, normalization: InputNormalization
) -> None:
    """Raise `InputError` unless the sizes of the parts of a saved classifier match."""
    if features.channel_count != normalization.channel_count:
        raise make_corrupt_model_error(
            f"its features take {features.channel_count} channels, "
            f"but its input has {normalization.channel_count}"
        )
    feature_count = features.feature_count
    for head in heads:
        head.ensemble.validate_feature_count(feature_count + REFINEMENT_FEATURE_COUNT)
        head.coarse_stage.validate_input_size(features.channel_count, feature_count)


def predict_probabilities(
    heads: Sequence[Head],
    plane: NormalizedPlane,
    features: FeatureExtractor,
    region: Mask | None = None,
    dtype: type[np.floating] = np.float32,
) -> Array:
    """Return the ``(heads, Y, X)`` probabilities of `plane`. Tiles outside `region` are skipped."""
    _estimate_statistics([head.coarse_stage for head in heads], plane, features)
    probabilities = np.zeros((len(heads), *plane.spatial_shape), dtype)
    for tile in plane.list_tiles():
        if region is None or region[tile.core.slices].any():
            for index, probability in enumerate(
                iter_tile_probabilities(heads, plane.get_tile(tile), features)
            ):
                probabilities[index, *tile.core.slices] = probability[tile.inner_slices]
    return probabilities


def iter_tile_probabilities(
    heads: Sequence[Head],
    plane: NormalizedPlane,
    features: FeatureExtractor,
    *,
    stride: int = 2,
    region: Mask | None = None,
) -> Iterator[Array]:
    """Classify every `stride`-th pixel, then each pixel in `region` whose interpolated value is uncertain."""
    for head_batch in batched(heads, _STAGE_BATCH_SIZE, strict=False):
        refinement_maps = _compute_stage_maps([head.coarse_stage for head in head_batch], plane, features)
        ensembles = [head.ensemble for head in head_batch]
        predict_pixels = partial(_predict_pixels, plane, features, ensembles, refinement_maps)
        probabilities = list(
            map(np.ascontiguousarray, evaluate_with_stride(predict_pixels, plane.spatial_shape, stride))
        )
        uncertain_masks = [
            (probability > _CONFIDENCE_MARGIN) & (probability < 1 - _CONFIDENCE_MARGIN)
            for probability in probabilities
        ]
        uncertain_mask = reduce(np.logical_or, uncertain_masks)
        indices = np.flatnonzero(uncertain_mask if region is None else uncertain_mask & region)
        values = _evaluate_in_batches(
            predict_pixels, len(ensembles), *np.divmod(indices, plane.spatial_shape[1])
        )
        for probability, mask, head_values in zip(probabilities, uncertain_masks, values, strict=True):
            is_uncertain = mask.take(indices)
            probability.put(indices[is_uncertain], head_values[is_uncertain])
            yield apply_gaussian_blur(probability, _SMOOTHING_SIGMA)


def evaluate_with_stride(evaluate: PixelFunction, shape: Shape, stride: int) -> list[Array]:
    """Call `evaluate` at the center of each `stride` × `stride` block, and interpolate each output."""
    rows, columns = (
        np.arange(math.ceil(size / stride), dtype=np.float32) * stride + (stride - 1) / 2 for size in shape
    )
    batch_count = min(math.ceil(rows.size * columns.size / _PIXEL_BATCH_SIZE), rows.size)
    results = map_parallel(
        lambda batch_rows: evaluate(batch_rows[:, None], columns[None]), np.array_split(rows, batch_count)
    )
    return [
        upsample_plane(values.reshape(rows.size, columns.size), stride, shape)
        for values in np.concatenate(results, axis=1)
    ]


def _evaluate_in_batches(evaluate: PixelFunction, output_count: int, rows: Array, columns: Array) -> Array:
    results = np.empty((output_count, rows.size), np.float32)

    def evaluate_batch(start: int) -> None:
        batch = slice(start, start + _PIXEL_BATCH_SIZE)
        results[:, batch] = evaluate(rows[batch], columns[batch])

    map_parallel(evaluate_batch, range(0, rows.size, _PIXEL_BATCH_SIZE))
    return results


def _predict_pixels(
    plane: NormalizedPlane,
    features: FeatureExtractor,
    ensembles: Sequence[Ensemble],
    refinement_maps: Sequence[FeatureMaps],
    rows: Array,
    columns: Array,
) -> Array:
    """Return the probabilities from each of `ensembles`, which share the filter features of one matrix."""
    values = features.get_maps(plane).interpolate_at(rows, columns)
    intensity, filter_features = values[PRIMARY_INTENSITY_MAP], list(features.iter_features(plane, values))
    matrix = np.empty((len(filter_features) + REFINEMENT_FEATURE_COUNT, intensity.size), np.float32)
    np.stack(filter_features, out=matrix[:-REFINEMENT_FEATURE_COUNT])
    probabilities = []
    for ensemble, maps in zip(ensembles, refinement_maps, strict=True):
        refinement_features = list(iter_refinement_features(maps.interpolate_at(rows, columns), intensity))
        np.stack(refinement_features, out=matrix[-REFINEMENT_FEATURE_COUNT:])
        probabilities.append(ensemble.predict_probability(matrix))
    return np.array(probabilities)


def _predict_coarse_probabilities(
    stages: Sequence[CoarseStage], plane: NormalizedPlane, features: FeatureExtractor
) -> list[Array]:
    """Rescale each probability to 0–1, because its range shrinks on images unlike the training set."""

    def rescale_probability(stage: CoarseStage, probability: Array) -> Array:
        low, high = plane.get_or_compute_statistic(
            ("probability range", stage), lambda: compute_quantiles(subsample_plane(probability), 0.1, 0.998)
        )
        low = min(max(low, -0.3), 0.3)
        return (probability - low) / min(max(high - low, _MIN_PROBABILITY_RANGE), 1)

    features.get_maps(plane)
    probabilities = stages[0].predict_raw_probabilities(stages, plane, features)
    return list(map(rescale_probability, stages, probabilities, strict=True))


def _compute_stage_maps(
    stages: Sequence[CoarseStage], plane: NormalizedPlane, features: FeatureExtractor
) -> list[FeatureMaps]:
    """Return the refinement maps of each of `stages`, computed once for equal stages."""
    unique_stages = list(dict.fromkeys(stages))
    probabilities = _predict_coarse_probabilities(unique_stages, plane, features)
    maps_by_stage = {
        stage: _refine_probability(stage, probability, plane, features)
        for stage, probability in zip(unique_stages, probabilities, strict=True)
    }
    return [maps_by_stage[stage] for stage in stages]


def _refine_probability(
    stage: CoarseStage, probability: Array, plane: NormalizedPlane, features: FeatureExtractor
) -> FeatureMaps:
    raise_if_cancelled()
    return compute_refinement_maps(plane, features.get_maps(plane), probability, stage.radius, stage)


def _estimate_statistics(
    stages: Sequence[CoarseStage], plane: NormalizedPlane, features: FeatureExtractor
) -> None:
    """If `plane` needs tiling, compute the statistics that its tiles share, once per stage."""
    for stage in stages:
        key, compute_maps = ("class means", stage), partial(_compute_stage_maps, [stage], features=features)
        plane.get_or_compute(key, partial(plane.estimate_statistic, key, compute_maps))


def _compute_refinement_matrix(
    batch: PixelBatch, features: FeatureExtractor, stage: CoarseStage, tile_probability: Array
) -> Array:
    """Return the refinement features of `batch`, given the coarse probability of its tile."""
    plane = batch.plane.normalized
    if not isinstance(batch.plane, AugmentedSample):
        probability = tile_probability
    elif batch.plane.source_slices:  # it contains the tile's objects, so the tile's probability is reused
        probability = resize_plane(tile_probability[batch.plane.source_slices], plane.spatial_shape)
    else:
        (probability,) = _predict_coarse_probabilities([stage], plane, features)
    values = _refine_probability(stage, probability, plane, features).interpolate_at(
        batch.rows, batch.columns
    )
    intensity = features.get_maps(plane)[PRIMARY_INTENSITY_MAP].values[batch.rows, batch.columns]
    return np.array(list(iter_refinement_features(values, intensity)), np.float32)
