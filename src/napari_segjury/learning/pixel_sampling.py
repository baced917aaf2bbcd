"""Sampling the classifiers' training pixels from the training tiles and augmented copies of them."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from .._utils.parallel import map_parallel
from .._utils.types import Array, Mask
from ..image.bitmask import as_uint8_mask
from ..image.tiling import PlaneSlices
from .array_ops import apply_gaussian_blur, resize_plane
from .features import FeatureExtractor, get_feature_extractor
from .normalization import NormalizedPlane
from .training_set import LabeledPlane, TrainingSet, TrainingTile

_GAIN_STD = 0.2
_GAMMA_STD = 0.25
_STAIN_STD = 0.12
_DENSITY_OFFSET = np.float32(0.02)  # keeps the optical density of black finite
_BLUR_PROBABILITY = 0.3
_CROP_SIZE = 256
_NEGATIVE_CROP_SIZE = 384  # the statistics of a smaller crop differ too much from those of an empty image
_MAX_LOG_ZOOM_STD = 0.5
_MAX_REMOVED_FRACTION = 0.4
_MIN_POLARITY_EFFECT_SIZE = 0.5

_PIXEL_SAMPLE_COUNT = 48_000
_AUGMENTATION_COUNT = 16
_AUGMENTED_FRACTION = 0.5
_NEGATIVE_SAMPLE_COUNT = 4
_NEGATIVE_SAMPLE_FRACTION = 0.03
_LOG_CONTRAST_STD = 0.35


@dataclass(frozen=True, eq=False)
class AugmentedSample(LabeledPlane):
    """A modified crop of a training tile. `source_slices` is the crop, or None if it has no objects."""

    source_slices: PlaneSlices | None


class Augmenter:
    """Always varies color, but varies scale and polarity only as much as `training_set` does."""

    def __init__(self, training_set: TrainingSet) -> None:
        self._thickness = training_set.thickness
        self._log_zoom_std = min(training_set.log_thickness_std, _MAX_LOG_ZOOM_STD)
        self._can_invert = all(
            _has_mixed_polarity(training_set.tiles, index) for index in training_set.target_classes
        )

    def augment_tile(self, tile: TrainingTile, rng: np.random.Generator) -> AugmentedSample:
        """Return a random crop of `tile` with random zoom, polarity and color."""
        zoom = np.exp(np.clip(rng.normal(), -1.5, 1.5) * self._log_zoom_std)
        crop = _choose_random_crop(tile, round(_CROP_SIZE / zoom), rng)
        indices = np.ix_(*(_compute_zoom_indices(size, zoom) for size in tile.labels[crop].shape))
        labels = tile.labels[crop][indices]
        values = resize_plane(tile.normalized.values[crop], labels.shape)
        if self._can_invert and rng.random() < 0.5:
            values = 1 - values
        plane = NormalizedPlane(_jitter_color(values, rng))
        return AugmentedSample(plane, labels, tile.fold_map[crop][indices], crop)

    def make_negative_sample(self, tile: TrainingTile, rng: np.random.Generator) -> AugmentedSample | None:
        """Return a random crop of `tile` without objects, or None if too little of it is background."""
        crop = _choose_random_crop(tile, _NEGATIVE_CROP_SIZE, rng)
        removed_mask = tile.foreground[crop] | (tile.fold_map[crop] < 0)
        if removed_mask.mean() > _MAX_REMOVED_FRACTION:
            return None
        values = _remove_objects(tile.normalized.values[crop], removed_mask, self._thickness, rng)
        return AugmentedSample(
            NormalizedPlane(values), np.zeros_like(removed_mask), tile.fold_map[crop], None
        )


def _jitter_color(values: Array, rng: np.random.Generator) -> Array:
    """Randomly scale, mix and shift the optical densities of ``(Y, X, C)`` `values`, and sometimes blur."""
    channel_count = values.shape[-1]
    density = -np.log(np.maximum(values, 0) + _DENSITY_OFFSET)
    mixing = np.diag(np.exp(rng.normal(0, _GAMMA_STD) + rng.normal(0, _STAIN_STD, channel_count)))
    if channel_count == 3:
        crosstalk = rng.normal(0, _STAIN_STD, (channel_count, channel_count))
        mixing += crosstalk - crosstalk.mean(axis=0)  # zero column sums preserve gray
    shift = rng.normal(0, _STAIN_STD / 3, size=(channel_count,)) + rng.normal(0, _GAIN_STD)
    jittered = np.exp(
        np.einsum("yxc,cd->yxd", density, -mixing.astype(np.float32), optimize=True)
        + shift.astype(np.float32)
    )
    jittered += np.minimum(values, 0) - _DENSITY_OFFSET
    if rng.random() < _BLUR_PROBABILITY:
        jittered = apply_gaussian_blur(jittered, rng.uniform(0.5, 1.2)).reshape(values.shape)
    return jittered


def _remove_objects(values: Array, object_mask: Mask, thickness: float, rng: np.random.Generator) -> Array:
    """Inpaint the dilated `object_mask` with interpolated background plus copied background noise."""
    footprint = np.ones((2 * round(min(thickness / 4, 12)) + 5,) * 2, np.uint8)
    background_mask = cv2.dilate(as_uint8_mask(object_mask), footprint) == 0
    shape, weights = background_mask.shape, background_mask[..., None].astype(np.float32)
    background = (values * weights).sum(axis=(0, 1)) / (weights.sum() + 1)
    for cell_size in (128, 48, 16):  # normalized convolution, coarse to fine
        coarse_shape = tuple(math.ceil(size / cell_size) for size in shape)
        local_weights, local_residuals = (
            resize_plane(resize_plane(plane, coarse_shape), shape)
            for plane in (weights, (values - background) * weights)
        )
        background = background + local_residuals / np.maximum(local_weights, 0.1)
    noise, filled_mask = (values - background) * weights, background_mask.copy()
    for shift in rng.integers(shape, size=(4, 2)).tolist():
        destination_mask = np.roll(background_mask, shift, axis=(0, 1)) & ~filled_mask
        noise[destination_mask] = np.roll(noise, shift, axis=(0, 1))[destination_mask]
        filled_mask |= destination_mask
    return background + noise


def _has_mixed_polarity(tiles: list[TrainingTile], class_index: int) -> bool:
    """Return whether the class is clearly bright in some `tiles` and clearly dark in others."""
    effect_sizes = [0.0]
    for tile in tiles:
        intensity = tile.normalized.values[::2, ::2].mean(axis=-1)
        annotated_mask, foreground_mask = tile.fold_map[::2, ::2] >= 0, tile.labels[::2, ::2] == class_index
        foreground = intensity[annotated_mask & foreground_mask]
        background = intensity[annotated_mask & ~foreground_mask]
        if foreground.size and background.size:
            deviation = np.hypot(foreground.std(), background.std()) + 1e-6
            effect_sizes.append((foreground.mean() - background.mean()) / deviation)
    return min(max(effect_sizes), -min(effect_sizes)) > _MIN_POLARITY_EFFECT_SIZE


def _choose_random_crop(tile: TrainingTile, size: int, rng: np.random.Generator) -> PlaneSlices:
    """Return a square of `size` pixels around a random annotated pixel, of a foreground class if possible."""
    annotated_mask = tile.fold_map >= 0
    foreground = tile.foreground & annotated_mask
    if tile.labels.dtype != np.bool_ and foreground.any():
        foreground &= tile.labels == rng.choice(tile.list_classes(foreground))
    indices = np.flatnonzero(foreground if foreground.any() else annotated_mask)
    center = np.array(np.unravel_index(rng.choice(indices), annotated_mask.shape))
    top, left = np.maximum(np.minimum(center - size // 2, np.subtract(annotated_mask.shape, size)), 0)
    return np.s_[top : top + size, left : left + size]


def _compute_zoom_indices(size: int, zoom: float) -> Array:
    """Return the nearest source index for each pixel of an axis of length `size` scaled by `zoom`."""
    zoomed_size = max(1, round(size * zoom))
    return ((np.arange(zoomed_size) + 0.5) * size / zoomed_size).astype(int)


@dataclass(frozen=True, eq=False)
class PixelBatch:
    """Pixels from one `fold` of `plane`, which is `tile` or an augmentation of it."""

    tile: TrainingTile
    plane: TrainingTile | AugmentedSample
    fold: int
    rows: Array
    columns: Array
    labels: Array
    feature_matrix: Array


def get_pixel_batches(training_set: TrainingSet) -> list[PixelBatch]:
    """Return the training pixels of `training_set`, which the classifiers share."""
    return training_set.cache.get_or_compute(PixelBatch, lambda: _sample_pixel_batches(training_set))


def concatenate_batches(batches: list[PixelBatch], *, stride: int = 1) -> tuple[Array, Array]:
    """Return the feature matrix and the labels of every `stride`-th pixel of `batches`."""
    return (
        np.concatenate([batch.feature_matrix[:, ::stride] for batch in batches], axis=1),
        np.concatenate([batch.labels[::stride] for batch in batches]),
    )


def _sample_pixel_batches(training_set: TrainingSet) -> list[PixelBatch]:
    tiles, features = training_set.tiles, get_feature_extractor(training_set)
    augmenter = Augmenter(training_set)
    for tile in tiles:
        features.estimate_statistics(tile.parent_plane)
    augmentations_per_tile = max(1, round(_AUGMENTATION_COUNT / len(tiles)))
    pixels_per_tile = round((1 - _AUGMENTED_FRACTION) * _PIXEL_SAMPLE_COUNT / len(tiles))
    pixels_per_augmentation = round(
        _AUGMENTED_FRACTION * _PIXEL_SAMPLE_COUNT / len(tiles) / augmentations_per_tile
    )
    pixels_per_negative = round(_NEGATIVE_SAMPLE_FRACTION * _PIXEL_SAMPLE_COUNT)

    def sample_variant(indices: tuple[int, ...]) -> list[PixelBatch]:
        tile_index, variant_index = indices
        tile, rng = tiles[tile_index], np.random.default_rng(indices)
        if variant_index == 0:
            return _sample_plane(tile, tile, features, pixels_per_tile, rng)
        augmented = augmenter.augment_tile(tile, rng)
        features.perturb_contrast(augmented.normalized, rng.lognormal(0, _LOG_CONTRAST_STD))
        batches = _sample_plane(tile, augmented, features, pixels_per_augmentation, rng)
        augmented.normalized.release_values()
        return batches

    def sample_negative(tile: TrainingTile) -> list[PixelBatch]:
        rng = np.random.default_rng(0)
        negative = augmenter.make_negative_sample(tile, rng)
        return _sample_plane(tile, negative, features, pixels_per_negative, rng) if negative else []

    batch_lists = map_parallel(sample_variant, np.ndindex(len(tiles), 1 + augmentations_per_tile))
    batch_lists += map_parallel(sample_negative, tiles[:_NEGATIVE_SAMPLE_COUNT])
    return [batch for batches in batch_lists for batch in batches]


def _sample_plane(
    tile: TrainingTile,
    plane: TrainingTile | AugmentedSample,
    features: FeatureExtractor,
    pixel_count: int,
    rng: np.random.Generator,
) -> list[PixelBatch]:
    """Return about `pixel_count` pixels of `plane`, in one batch per fold."""
    coordinates = _sample_pixel_coordinates(plane, pixel_count, rng)
    folds, labels = plane.fold_map[coordinates], plane.labels[coordinates]
    batches = []
    for fold in np.unique(folds).tolist():
        rows, columns = (indices[folds == fold] for indices in coordinates)
        matrix = features.compute_matrix(plane.normalized, rows, columns)
        batches.append(PixelBatch(tile, plane, fold, rows, columns, labels[folds == fold], matrix))
    return batches


def _sample_pixel_coordinates(
    plane: LabeledPlane, pixel_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Sample each class in proportion to the square root of its area, which oversamples small objects."""
    class_indices = plane.find_class_pixels(plane.fold_map >= 0)
    weights = np.sqrt([indices.size for indices in class_indices])
    counts = np.ceil(pixel_count * weights / max(weights.sum(), 1)).astype(int)
    samples = [rng.choice(indices, count) for indices, count in zip(class_indices, counts, strict=True)]
    return np.divmod(np.sort(np.concatenate(samples)), plane.labels.shape[1])
