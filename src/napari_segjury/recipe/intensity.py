"""Recognizes an image whose values are in other units, or whose channels are in another order."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean, median
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

from .._utils.errors import InputError
from .._utils.frozen_model import FrozenModel
from .._utils.types import Array
from ..image.image import Image
from .image_statistics import ValueRange, compute_range_ratio, sample_pixels

DtypeName = Annotated[str, Field(pattern=r"^(u?int(8|16|32|64)|float(32|64))$")]
ChannelFeatureRanges = tuple[ValueRange, ValueRange, ValueRange, ValueRange]

_MIN_BIT_DEPTH_RATIO = 3.0  # bit depths differ by at least two bits
_MAX_CAST_RATIO = 2.0
_MAX_LEVEL_MISMATCH = 1.25  # after a conversion by a power of two
_MIN_RANGE_DEVIATIONS = 6  # a smaller range of values can be noise alone
_FULL_SCALES = {"uint8": 255, "uint16": 65535, "float32": 1, "float64": 1}

# The difference in each channel feature that counts as 1: three logarithms and a skewness.
_FEATURE_UNITS = np.array([0.3, 0.3, 0.3, 0.4])
_RGB_FEATURE_UNITS = np.array([0.03, 0.3, 0.3, 0.4])
_MIN_SWAP_DISTANCE = 2.5
_MAX_SWAPPED_DISTANCE_FRACTION = 0.3
_MAX_SWAPPED_RGB_DISTANCE = 1.5


class IntensityProfile(NamedTuple):
    """The values of one image, from a sample of its pixels.

    Attributes
    ----------
    low, high, noise
        Of the mean over channels: the 10th percentile, the maximum without hot pixels, and the noise.
    channel_features
        One row per channel: the logarithms of the mean, the standard deviation and the relative difference of
        adjacent pixels, and the compressed skewness.
    """

    dtype: str
    low: float
    high: float
    noise: float
    channel_features: Array

    @classmethod
    def from_image(cls, image: Image, dtype: str) -> Self | None:
        """Return the profile of ``image``, which was stored as ``dtype``; None without finite pixels."""
        pixels, neighbors, _ = sample_pixels(image)
        if not len(pixels):
            return None
        values, neighbor_values = pixels.mean(axis=1), neighbors.mean(axis=1)
        return cls(
            dtype,
            low=float(np.sort(values)[len(values) // 10]),
            high=float(np.minimum(values, neighbor_values).max()),
            noise=float(np.sort(np.abs(values - neighbor_values))[len(values) * 3 // 4] / 1.627),
            channel_features=_compute_channel_features(pixels.T, neighbors.T)
            if image.channels
            else np.empty((0, len(_FEATURE_UNITS))),
        )


class IntensityReference(FrozenModel):
    """The ranges of the `IntensityProfile` of a recipe's images. ``dtype`` is None if theirs differ."""

    dtype: DtypeName | None
    low: ValueRange
    high: ValueRange
    noise: ValueRange
    channel_features: tuple[ChannelFeatureRanges, ...] = ()

    @classmethod
    def from_profiles(cls, profiles: Sequence[IntensityProfile], *, is_rgb: bool) -> Self:
        dtypes = {profile.dtype for profile in profiles}
        features = [_center_features(profile.channel_features, is_rgb=is_rgb) for profile in profiles]
        is_comparable = len({len(item) for item in features}) == 1
        values = {name: [getattr(profile, name) for profile in profiles] for name in ("low", "high", "noise")}
        return cls.from_fields(
            dtype=dtypes.pop() if len(dtypes) == 1 else None,
            channel_features=np.stack([np.min(features, 0), np.max(features, 0)], -1).round(3).tolist()
            if is_comparable
            else (),
            **{name: (min(items), max(items)) for name, items in values.items()},
        )

    def has_other_units(self, profile: IntensityProfile) -> bool:
        """Return whether the image of ``profile`` has another bit depth, and was not merely cast."""
        if self.dtype is None or profile.dtype == self.dtype == "uint8":
            return False
        low, noise, high = self._compute_ratios(profile)
        if profile.dtype == self.dtype:
            # The sample determines the highest value, but not the level and the noise of the background.
            ratios = [ratio for ratio in (low, noise) if ratio]
            if len(ratios) < 2:
                ratios.append(high or 1.0)
            return min(ratios) > _MIN_BIT_DEPTH_RATIO or max(ratios) < 1 / _MIN_BIT_DEPTH_RATIO
        if "uint8" in (profile.dtype, self.dtype) and max(profile.high, self.high[1]) > 255:
            return True
        return not _is_near_one(_combine_ratios((low, noise, high)), _MAX_CAST_RATIO)

    def convert_units(self, image: Image, profile: IntensityProfile) -> Image:
        """Return ``image`` with the units and, if all its pixels are finite, the dtype of the reference."""
        if self.dtype is None:
            return image
        gain, offset = self._fit_conversion(image, profile) if self.has_other_units(profile) else (1.0, 0.0)
        if gain == 1 and not offset and profile.dtype == self.dtype:
            return image
        dtype = np.dtype(self.dtype)
        values = np.multiply(image.pixels, gain, dtype=np.result_type(image.dtype, dtype, np.float32))
        values += offset
        is_finite = np.isfinite(values)
        if dtype.kind != "f":
            limits = np.iinfo(dtype)
            np.clip(np.rint(values, out=values), limits.min, limits.max, out=values, where=is_finite)
        return replace(image, pixels=values.astype(dtype) if is_finite.all() else values)

    def describe_unit_mismatch(self, image: Image, profile: IntensityProfile) -> str:
        return (
            f"{image.name or 'The image'} appears to have another bit depth: it has {profile.dtype} values "
            f"from {profile.low:.4g} to {profile.high:.4g}, but the recipe was made for {self.dtype} values "
            f"from {self.low[0]:.4g} to {self.high[1]:.4g}."
        )

    def find_channel_order(self, profile: IntensityProfile, *, is_rgb: bool) -> Array | None:
        """Return the reference channel that each channel resembles, if that order fits far better."""
        if not self.channel_features or len(profile.channel_features) != len(self.channel_features):
            return None
        features = _center_features(profile.channel_features, is_rgb=is_rgb)
        if not is_rgb and self.has_other_units(profile):
            features = features - math.log(_combine_ratios(self._compute_ratios(profile))) * np.array(
                [1, 1, 0, 0]
            )
        lows, highs = np.moveaxis(np.array(self.channel_features), -1, 0)
        excesses = np.abs(features[:, None] - np.clip(features[:, None], lows, highs)) / (
            _RGB_FEATURE_UNITS if is_rgb else _FEATURE_UNITS
        )
        distances = excesses.sum(axis=-1)  # by image channel and reference channel
        order = distances.argmin(axis=1)
        # A channel that resembles a different one only a little more stays where it is.
        indices = np.arange(len(order))
        is_moved = distances[indices, order] < _MAX_SWAPPED_DISTANCE_FRACTION * distances.diagonal()
        order = np.where(is_moved, order, indices)
        if not is_moved.any() or len(set(order.tolist())) < len(order):
            return None
        if is_rgb and distances[indices, order].max() > _MAX_SWAPPED_RGB_DISTANCE:
            return None  # another stain, not a mirror image of the usual colors
        return order if distances.diagonal()[is_moved].mean() > _MIN_SWAP_DISTANCE else None

    def _compute_ratios(self, profile: IntensityProfile, gain: float = 1.0) -> list[float | None]:
        return [
            compute_range_ratio(gain * getattr(profile, name), getattr(self, name))
            for name in ("low", "noise", "high")
        ]

    def _fit_conversion(self, image: Image, profile: IntensityProfile) -> tuple[float, float]:
        """Return the gain and the offset: those of a usual conversion if one fits, else of a stretch."""
        if profile.dtype in _FULL_SCALES and self.dtype in _FULL_SCALES:
            gain = _FULL_SCALES[self.dtype] / _FULL_SCALES[profile.dtype]
            if _is_near_one(_combine_ratios(self._compute_ratios(profile, gain)), _MAX_CAST_RATIO):
                return gain, 0.0
        low, high = median(self.low), median(self.high)
        pairs = (low, profile.low), (median(self.noise), profile.noise), (high, profile.high)
        estimate = _combine_ratios([expected / actual for expected, actual in pairs if expected * actual > 0])
        gain = 2.0 ** round(math.log2(estimate))
        if _is_near_one(self._compute_ratios(profile, gain)[0] or math.inf, _MAX_LEVEL_MISMATCH):
            return gain, 0.0
        if high <= low or profile.high - profile.low <= _MIN_RANGE_DEVIATIONS * profile.noise:
            raise InputError(
                f"{self.describe_unit_mismatch(image, profile)} Make a recipe from images like this one."
            )
        gain = (high - low) / (profile.high - profile.low)
        return gain, low - gain * profile.low


def _combine_ratios(ratios: Sequence[float | None]) -> float:
    """Return the median of the known ``ratios`` on a logarithmic scale, or 1 if there are none."""
    known = [ratio for ratio in ratios if ratio] or [1.0]
    return geometric_mean(known) if len(known) == 2 else median(known)


def _is_near_one(ratio: float, max_ratio: float) -> bool:
    return 1 / max_ratio <= ratio <= max_ratio


def _compute_channel_features(values: Array, neighbors: Array) -> Array:
    """Return the features of ``(C, N)`` pixel values and their adjacent pixels."""
    denoised = np.minimum(values, neighbors, order="C")  # without hot pixels
    means = denoised.mean(axis=1)
    residuals = denoised - means[:, None]
    epsilon = 1e-3 * np.abs(denoised).mean() or 1.0
    deviations = residuals.std(axis=1) + epsilon
    differences = np.abs(values - neighbors).mean(axis=1) + epsilon
    scores = residuals / deviations[:, None]
    skewness = (scores * scores * scores).mean(axis=1)
    logarithms = np.log([np.abs(means) + epsilon, deviations, differences / deviations])
    return np.column_stack([*logarithms, np.arcsinh(skewness)])


def _center_features(features: Array, *, is_rgb: bool) -> Array:
    """Return RGB ``features`` relative to their mean, because exposure and staining change all three."""
    return features - features.mean(axis=0) if is_rgb and len(features) else features
