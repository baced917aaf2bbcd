"""The network's input: the contrast stretch of each image, and the three channels that the encoders see."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from ..._utils.frozen_model import FrozenModel
from ..._utils.types import Array, Mask
from ...image.image import Image
from ...image.tiling import PixelWindow
from ..normalization import InputNormalization
from ..serialization import make_corrupt_model_error

PADDING_VALUE = 0.45
"""The input outside the image, which is about the encoders' mean."""

_VALUE_LIMITS = -0.2, 1.5
_SAMPLE_PIXEL_COUNT = 200_000
_MAX_SAMPLED_PLANES = 16
_QUANTILES = 0.005, 0.5, 0.997, 0.9999
_MIN_SPAN = 1e-6
# Fractions of the smallest span in training, for an image with much noise and for one with little.
_NOISY_SPAN_FRACTION, _CLEAN_SPAN_FRACTION = 1 / 3, 1 / 20
_MAX_NOISE_RATIO = 2  # to the noisiest training image
_SHARED_WEIGHT_FRACTION = 0.2

Span = Annotated[float, Field(gt=0)]


class ChannelContrast(FrozenModel):
    """The contrast of one channel in the training images. A span is from percentile 0.5 to 99.7.

    Attributes
    ----------
    median_level
        The typical median of an image, as a fraction of its span.
    max_noise_fraction
        The largest ratio of the noise to the span.
    """

    min_span: Span
    typical_span: Span
    median_level: float
    max_noise_fraction: Span

    @classmethod
    def from_statistics(cls, statistics: Array) -> Self:
        """Summarize the ``(images, 5)`` output of `_measure_channels` for one channel."""
        low, median, high, peak, noise = statistics.T
        spans = np.maximum(np.maximum(high - low, (peak - low) / 2), _MIN_SPAN)
        typical_span = float(np.median(spans))
        return cls(
            min_span=max(float(spans.min()), typical_span / 2),  # some images may be empty
            typical_span=typical_span,
            median_level=float(np.median((median - low) / spans)),
            max_noise_fraction=max(float((noise / spans).max()), _MIN_SPAN),
        )

    def choose_range(self, statistics: Array) -> tuple[float, float]:
        """Return the values that map to 0 and 1, without amplifying the noise of a sparse or empty image."""
        low, _, high, peak, noise = statistics.tolist()
        min_span = np.clip(
            noise / (_MAX_NOISE_RATIO * self.max_noise_fraction),
            _CLEAN_SPAN_FRACTION * self.min_span,
            _NOISY_SPAN_FRACTION * self.min_span,
        )
        span = max(high - low, min(peak - low, self.typical_span), float(min_span))
        low -= self.median_level * (span - (high - low))
        return low, low + span


class NetworkInput(FrozenModel):
    """How an image becomes the network's input.

    Attributes
    ----------
    contrasts
        One entry per channel, in the units of `normalization`.
    rgb_weights
        The channel weights of the encoders' red, green and blue input.
    """

    normalization: InputNormalization
    contrasts: tuple[ChannelContrast, ...]
    rgb_weights: tuple[tuple[float, ...], tuple[float, ...], tuple[float, ...]]

    @model_validator(mode="after")
    def _validate_channel_counts(self) -> Self:
        channel_count = self.normalization.channel_count
        if any(len(values) != channel_count for values in (self.contrasts, *self.rgb_weights)):
            raise make_corrupt_model_error(f"its input does not match its {channel_count} channels")
        return self

    @classmethod
    def from_images(cls, images: Sequence[Sequence[Image]], normalization: InputNormalization) -> Self:
        """Measure `images`, each given as its planes. No ground truth is used."""
        statistics, covariance = [], np.zeros((normalization.channel_count,) * 2)
        for planes in images:
            samples = _sample_planes(planes, normalization)[1]
            statistics.append(_measure_channels(samples, normalization))
            covariance += sum(map(_compute_neighbor_covariance, samples)) / len(samples)
        return cls(
            normalization=normalization,
            contrasts=tuple(map(ChannelContrast.from_statistics, np.stack(statistics, axis=1))),
            rgb_weights=_choose_rgb_weights(covariance).tolist(),
        )

    def measure_stretch(self, planes: Sequence[Image]) -> InputNormalization:
        """Return the normalization that stretches the contrast of `planes`, all in the same way."""
        normalization, samples = _sample_planes(planes, self.normalization)
        statistics = _measure_channels(samples, normalization)
        ranges = [
            tuple(low + (high - low) * value for value in contrast.choose_range(channel_statistics))
            for contrast, channel_statistics, (low, high) in zip(
                self.contrasts, statistics, normalization.ranges, strict=True
            )
        ]
        return normalization.replace(ranges=ranges, scale=self.normalization.scale)

    def convert_to_rgb(self, values: Array) -> Array:
        return values.astype(np.float32, copy=False) @ np.array(self.rgb_weights, np.float32).T


def read_window(plane: Image, window: PixelWindow, stretch: InputNormalization) -> tuple[Array, Mask | None]:
    """Return the ``(Y, X, C)`` input for `window` at the scale of `stretch`, and its finite pixels."""
    normalized, valid_mask = stretch.normalize_plane(replace(plane, pixels=plane.pixels[window.slices]))
    return normalized.values.clip(*_VALUE_LIMITS), valid_mask


def _sample_planes(
    planes: Sequence[Image], normalization: InputNormalization
) -> tuple[InputNormalization, list[Array]]:
    """Return `normalization` adapted to the dtype of `planes`, and normalized subsamples of them."""
    planes = planes[:: math.ceil(len(planes) / _MAX_SAMPLED_PLANES)]
    pixel_count = sum(math.prod(plane.spatial_shape) for plane in planes)
    stride = max(1, math.isqrt(pixel_count // _SAMPLE_PIXEL_COUNT))
    planes = [replace(plane, pixels=plane.pixels[::stride, ::stride].copy()) for plane in planes]
    normalization = normalization.replace(scale=1)
    normalization.normalize_plane(replace(planes[0], pixels=planes[0].pixels[:8, :8]))  # checks the channels
    normalization = normalization.adapt_ranges(planes)
    return normalization, [normalization.normalize_plane(plane)[0].values for plane in planes]


def _measure_channels(samples: list[Array], normalization: InputNormalization) -> Array:
    """Return per channel the `_QUANTILES`, and the noise as the mean difference between neighbors."""
    is_color = normalization.layout == "colour"
    values = np.concatenate([sample.reshape(-1, 1 if is_color else sample.shape[-1]) for sample in samples])
    values.sort(axis=0)
    quantiles = values[(np.array(_QUANTILES) * (len(values) - 1)).round().astype(int)]
    rows = np.concatenate([sample[::4].reshape(-1, sample.shape[-1]) for sample in samples])
    noise = np.abs(rows - np.roll(rows, 1, axis=0)).mean(axis=0)
    if is_color:  # one gain and no offset, which preserves hues and optical densities
        quantiles[:2] = 0
        noise = noise.mean(keepdims=True)
    return np.vstack([quantiles, noise]).T.repeat(3 if is_color else 1, axis=0).astype(np.float64)


def _compute_neighbor_covariance(values: Array) -> Array:
    """Return the channels' correlation between adjacent pixels, to which independent noise adds nothing."""
    pixels = values.reshape(-1, values.shape[-1])
    standardized = (pixels - pixels.mean(axis=0)) / (pixels.std(axis=0) + _MIN_SPAN)
    covariance = standardized[1:].T @ standardized[:-1] / len(pixels)
    return (covariance + covariance.T) / 2


def _choose_rgb_weights(covariance: Array) -> Array:
    """Use up to three channels unchanged. Of more, mix those that load on each principal component."""
    channel_count = len(covariance)
    if channel_count <= 3:
        return np.eye(channel_count)[np.resize(np.arange(channel_count), 3)]
    variances, components = np.linalg.eigh(covariance)
    loadings = (np.maximum(variances, _MIN_SPAN) * components**2).T[:-4:-1]
    weights = loadings + _SHARED_WEIGHT_FRACTION * loadings.mean(axis=0)
    return (weights / weights.sum(axis=1, keepdims=True)).round(4)
