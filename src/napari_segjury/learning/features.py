"""Per-pixel features of the classifiers, most of them normalized by statistics of the pixel's image.

Saved models refer to features by index, so their order and definitions are part of the recipe format.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from .._utils.frozen_model import FrozenModel
from .._utils.parallel import map_parallel, raise_if_cancelled
from .._utils.types import Array
from .array_ops import compute_quantiles, downsample_plane, resize_plane, subsample_plane
from .feature_maps import (
    DERIVATIVE_NAMES,
    DERIVATIVE_SIGMAS,
    INTENSITY_SIGMAS,
    STRIDE_BY_WINDOW_SIZE,
    FeatureMap,
    FeatureMaps,
    IntensityStatistics,
    apply_filter_bank,
    build_pyramid,
    compute_barrier_distance,
    compute_filter_medians,
    compute_intensity_statistics,
)
from .normalization import NormalizedPlane
from .serialization import ModelFloat, make_corrupt_model_error
from .training_set import TrainingSet, TrainingTile

PRIMARY_INTENSITY_MAP = "0 blur 1"
"""The name of the first projection's finest Gaussian map. Map names start with the projection's index."""

_BARRIER_MAP_NAMES = ("intensity barrier", "edge barrier")
_EPSILON = np.float32(0.02)
_DISCRIMINANT_SAMPLE_COUNT = 5000
_MAX_CHANNEL_PROJECTIONS = 16  # each adds 11 features, so memory use grows with their number
_MAX_CLASS_DISCRIMINANTS = 8
_COMPONENT_STRIDE = 4
_MIN_SAMPLES_PER_CHANNEL = 30


class ChannelProjection(FrozenModel):
    """A weighted sum of channels.

    Attributes
    ----------
    min_contrast
        The projection's minimum contrast over the training images.
    include_texture
        Whether it has texture features in addition to intensity features.
    """

    weights: tuple[ModelFloat, ...] = Field(alias="mix")
    min_contrast: ModelFloat = Field(default=0.0, ge=0, alias="least_contrast")
    include_texture: bool = Field(default=True, alias="detailed")

    def project_channels(self, plane: NormalizedPlane) -> Array:
        return np.einsum("yxc,c->yx", plane.values, np.array(self.weights, np.float32))


class FeatureExtractor(FrozenModel):
    """The features of each of `projections`, optionally followed by hue and barrier distance features."""

    projections: tuple[ChannelProjection, ...] = Field(min_length=1, alias="signals")
    with_hue: bool = False
    with_barrier: bool = False

    @model_validator(mode="after")
    def _validate_projections(self) -> Self:
        channel_counts = {len(projection.weights) for projection in self.projections}
        if len(channel_counts) > 1 or 0 in channel_counts:
            raise make_corrupt_model_error(f"its channel projections have {sorted(channel_counts)} weights")
        if self.with_hue and len(self.projections) < 3:
            raise make_corrupt_model_error(f"hue needs 3 channel projections, not {len(self.projections)}")
        if not self.projections[0].include_texture:
            raise make_corrupt_model_error("its first channel projection has no texture features")
        return self

    @classmethod
    def from_training_set(cls, training_set: TrainingSet) -> Self:
        """Return the extractor for the channel layout and the classes of `training_set`."""
        planes = [
            NormalizedPlane(tile.normalized.values[::2, ::2])
            for tile in training_set.tiles
            if tile.foreground.any()
        ]

        def calibrate_contrast(projection: ChannelProjection) -> ChannelProjection:
            contrasts = (
                compute_intensity_statistics(projection.project_channels(plane), 0).contrast
                for plane in planes
            )
            return projection.replace(min_contrast=min(contrasts))

        return cls(
            projections=tuple(map(calibrate_contrast, _build_projections(training_set))),
            with_hue=training_set.normalization.layout == "colour",
            with_barrier=training_set.is_fully_annotated,
        )

    @property
    def channel_count(self) -> int:
        return len(self.projections[0].weights)

    @property
    def feature_count(self) -> int:
        plane = NormalizedPlane(np.zeros((2, 2, self.channel_count), np.float32))
        extractor = self.model_copy(update={"with_barrier": False})  # avoids compiling the barrier kernel
        matrix = extractor.compute_matrix(plane, np.zeros(1), np.zeros(1))
        return len(matrix) + len(_BARRIER_MAP_NAMES) * self.with_barrier

    def get_maps(self, plane: NormalizedPlane) -> FeatureMaps:
        """Return the maps from which the features are derived, cached in `plane`."""
        return plane.get_or_compute(self, lambda: self._compute_maps(plane))

    def estimate_statistics(self, plane: NormalizedPlane) -> None:
        """If `plane` needs tiling, compute the statistics that its tiles share."""
        plane.estimate_statistic(("medians", 0), self.get_maps)

    def compute_matrix(self, plane: NormalizedPlane, rows: Array, columns: Array) -> Array:
        """Return the ``(features, pixels)`` matrix at `rows` and `columns`."""
        values = self.get_maps(plane).interpolate_at(rows, columns)
        return np.array(list(self.iter_features(plane, values)), np.float32)

    def iter_features(self, plane: NormalizedPlane, values: dict[str, Array]) -> Iterator[Array]:
        """Yield each feature, given the `values` of `get_maps` at some pixels."""
        for index, projection in enumerate(self.projections):
            prefix = f"{index} "
            responses = {
                name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)
            }
            statistics, medians = plane.statistics["intensity", index], plane.statistics["medians", index]
            yield from _iter_intensity_features(responses, statistics, medians)
            if projection.include_texture:
                yield from _iter_texture_features(responses, statistics, medians)
        if self.with_hue:
            yield from _iter_hue_features(
                values, [plane.statistics["intensity", index] for index in range(3)]
            )
        if self.with_barrier:
            yield from (values[name] for name in _BARRIER_MAP_NAMES)

    def perturb_contrast(self, plane: NormalizedPlane, factor: float) -> None:
        """Multiply the contrast estimate of `plane` by `factor`, to simulate outliers or dense objects."""
        for index, projection in enumerate(self.projections):
            statistics = compute_intensity_statistics(
                projection.project_channels(plane), projection.min_contrast
            )
            plane.statistics["intensity", index] = statistics._replace(contrast=statistics.contrast * factor)

    def _compute_maps(self, plane: NormalizedPlane) -> FeatureMaps:
        maps = FeatureMaps()
        for index in range(len(self.projections)):
            raise_if_cancelled()
            for name, feature_map in self._compute_projection_maps(plane, index).items():
                maps[f"{index} {name}"] = feature_map
        if self.with_barrier:
            maps.update(self._iter_barrier_maps(plane, maps))
        return maps

    def _compute_projection_maps(self, plane: NormalizedPlane, index: int) -> FeatureMaps:
        projection = self.projections[index]
        values = projection.project_channels(plane)
        statistics = plane.get_or_compute_statistic(
            ("intensity", index), lambda: compute_intensity_statistics(values, projection.min_contrast)
        )
        values -= statistics.median
        values /= statistics.contrast
        pyramid = build_pyramid(np.clip(values, -3, 3, out=values))
        maps = apply_filter_bank(pyramid, include_texture=projection.include_texture)
        plane.get_or_compute_statistic(("medians", index), lambda: compute_filter_medians(maps, pyramid))
        return maps

    def _iter_barrier_maps(
        self, plane: NormalizedPlane, maps: FeatureMaps
    ) -> Iterator[tuple[str, FeatureMap]]:
        intensities = [
            np.ascontiguousarray(downsample_plane(maps[f"{index} blur 1"].values, 2))
            for index in range(len(self.projections))
        ]
        edge_distance, *distances = map_parallel(
            compute_barrier_distance, [maps["0 edges 2"].values, *intensities]
        )
        intensity_distance = np.asarray(
            sum(
                distance * plane.statistics["intensity", index].contrast
                for index, distance in enumerate(distances)
            )
        )
        for name, distance in zip(_BARRIER_MAP_NAMES, (intensity_distance, edge_distance), strict=True):
            low, high = plane.get_or_compute_statistic(name, partial(_compute_distance_range, distance))
            yield name, FeatureMap(2, (distance - low) / (high - low + 0.02))


def get_feature_extractor(training_set: TrainingSet) -> FeatureExtractor:
    """Return the extractor of `training_set`, which the classifiers share together with its maps."""
    return training_set.cache.get_or_compute(
        FeatureExtractor, lambda: FeatureExtractor.from_training_set(training_set)
    )


def can_overfit_discriminant(training_set: TrainingSet) -> bool:
    """Return whether there are so many channels that their weights could memorize the ground truth."""
    channel_count = training_set.normalization.channel_count
    pixel_count = sum(int(np.count_nonzero(tile.fold_map >= 0)) for tile in training_set.tiles)
    independent_sample_count = pixel_count / training_set.thickness**2
    return channel_count > max(_MAX_CHANNEL_PROJECTIONS, independent_sample_count / _MIN_SAMPLES_PER_CHANNEL)


def _compute_distance_range(distance: Array) -> list[float]:
    return compute_quantiles(subsample_plane(distance), 0.25, 0.99)


def _iter_intensity_features(
    responses: dict[str, Array], statistics: IntensityStatistics, medians: dict[str, float]
) -> Iterator[Array]:
    intensity = responses["blur 1"]
    yield intensity * statistics.contrast + statistics.median
    yield intensity - statistics.otsu_threshold
    yield from (responses[f"blur {sigma}"] for sigma in INTENSITY_SIGMAS)
    yield intensity - responses["blur 16"]
    for sigma in (1, 4):
        residual = responses[f"blur {sigma}"] - responses["background"]
        yield residual * statistics.contrast if sigma == 4 else residual
        yield np.arcsinh(residual / medians["deviation"])


def _iter_texture_features(
    responses: dict[str, Array], statistics: IntensityStatistics, medians: dict[str, float]
) -> Iterator[Array]:
    intensity, background = responses["blur 1"], responses["background"]
    yield from (responses[name] for name in ("unfiltered", "blur 2", "blur 8", "blur 32"))
    yield intensity - statistics.midrange
    yield np.log(np.abs(intensity - background) / medians["deviation"] + 1)
    for fine_sigma, coarse_sigma in ((1, 2), (1, 4), (2, 8), (4, 16), (2, 32), (8, 32), (4, 64)):
        yield responses[f"blur {fine_sigma}"] - responses[f"blur {coarse_sigma}"]
    for sigma in DERIVATIVE_SIGMAS:
        yield from (responses[f"{name} {sigma}"] for name in DERIVATIVE_NAMES)
        yield responses[f"edges {2 * sigma}"] - medians["edges"]
    yield responses["edges 4"] - responses["edges 32"]
    black_offset = abs(statistics.median) / statistics.contrast + 0.05
    yield np.arcsinh((intensity - background) / (np.abs(background + black_offset) + 0.05))
    local_ranges = {
        size: np.abs(responses[f"dilation {size}"] - responses[f"erosion {size}"]) + _EPSILON
        for size in STRIDE_BY_WINDOW_SIZE
    }
    for sigma, local_range in zip((1, 2, 4), local_ranges.values(), strict=True):
        yield from (responses[f"{name} {sigma}"] / local_range for name in DERIVATIVE_NAMES)
    for size, local_range in local_ranges.items():
        opened, closed = responses[f"opening {size}"], responses[f"closing {size}"]
        yield np.log(local_range)
        yield (intensity - responses[f"erosion {size}"] + _EPSILON / 2) / local_range
        yield from (intensity - opened, closed - intensity, opened, closed)


def _iter_hue_features(values: dict[str, Array], statistics: list[IntensityStatistics]) -> Iterator[Array]:
    """Yield color distances from the background and chromaticities, from the first three projections."""
    for sigma in INTENSITY_SIGMAS:
        blurred = [values[f"{index} blur {sigma}"] for index in range(3)]
        residuals = [
            (blurred[index] - values[f"{index} background"]) * statistics[index].contrast
            for index in range(3)
        ]
        yield np.log(np.hypot(residuals[1], residuals[2]) + 0.005)
        yield np.log(np.sqrt(sum(residual * residual for residual in residuals)) + 0.005)
        if sigma < 16:
            luminance, *opponents = (
                blurred[index] * statistics[index].contrast + statistics[index].median for index in range(3)
            )
            yield from (
                chroma / (np.abs(luminance) + _EPSILON) for chroma in (*opponents, np.hypot(*opponents))
            )


def _compute_fisher_discriminant(tiles: list[TrainingTile], class_index: int = 0) -> tuple[float, ...]:
    """Return the channel weights that best separate the other classes from one, with unit L1 norm."""
    channel_count = tiles[0].normalized.values.shape[-1]
    scatter, mean_difference = np.zeros((channel_count, channel_count)), np.full(channel_count, 1e-9)
    for tile in tiles:
        binary_tile = replace(tile, labels=tile.labels != class_index)
        class_indices = binary_tile.find_class_pixels(tile.fold_map >= 0)
        if all(indices.size for indices in class_indices):
            pixels = tile.normalized.values.reshape(-1, channel_count)
            foreground, background = (
                pixels[indices[:: 1 + indices.size // _DISCRIMINANT_SAMPLE_COUNT]]
                for indices in class_indices
            )
            scatter += np.cov(foreground.T, bias=True) + np.cov(background.T, bias=True)
            mean_difference += foreground.mean(axis=0) - background.mean(axis=0)
    regularization = np.eye(channel_count) * (0.02 * np.trace(scatter) / channel_count + 1e-9)
    weights = np.linalg.solve(scatter + regularization, mean_difference)
    return tuple((weights / np.abs(weights).sum()).tolist())


def _compute_principal_components(tiles: list[TrainingTile]) -> Array:
    """Return the channel weights of the leading components. Downsampling suppresses channels of noise."""
    covariance: Array | float = 0.0
    variances: Array | float = 1e-12
    for tile in tiles:
        values = tile.normalized.values
        coarse_shape = tuple(math.ceil(size / _COMPONENT_STRIDE) for size in values.shape[:2])
        pixels = resize_plane(values, coarse_shape).reshape(-1, values.shape[-1])
        covariance = covariance + np.cov(pixels.T, bias=True)
        variances = variances + values[::_COMPONENT_STRIDE, ::_COMPONENT_STRIDE].var(axis=(0, 1))
    deviations = np.sqrt(variances)
    _, vectors = np.linalg.eigh(covariance / np.outer(deviations, deviations))
    weights = vectors.T[::-1][:_MAX_CHANNEL_PROJECTIONS] / deviations
    return weights / np.abs(weights).sum(axis=1, keepdims=True)


def _build_projections(training_set: TrainingSet) -> list[ChannelProjection]:
    """Return the projections for the channel layout. With several channels, they include a discriminant."""
    tiles, layout = training_set.tiles, training_set.normalization.layout
    channel_count = training_set.normalization.channel_count
    if layout == "grey":
        return [ChannelProjection(weights=(1.0,))]
    discriminant = _compute_fisher_discriminant(tiles)
    if layout == "colour":
        return [
            ChannelProjection(weights=(0.299, 0.587, 0.114)),
            ChannelProjection(weights=(1, -1, 0), include_texture=False),
            ChannelProjection(weights=(0.5, 0.5, -1), include_texture=False),
            ChannelProjection(weights=discriminant),
        ]
    if channel_count <= _MAX_CHANNEL_PROJECTIONS:
        weight_rows = np.eye(channel_count).tolist()
    else:
        weight_rows = _compute_principal_components(tiles).tolist() + [
            _compute_fisher_discriminant(tiles, class_index)
            for class_index in training_set.target_classes[1:][-_MAX_CLASS_DISCRIMINANTS:]
        ]
    return [
        ChannelProjection(weights=discriminant),
        *(ChannelProjection(weights=weights, include_texture=channel_count <= 3) for weights in weight_rows),
    ]
