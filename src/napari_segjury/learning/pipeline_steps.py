"""The filters and threshold rules of a tuned pipeline. Each has an equivalent in Fiji."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import cv2
import numpy as np
from pydantic import Field, model_validator

from .._utils.errors import MethodFailed
from .._utils.frozen_model import FrozenModel
from .._utils.types import Array
from ..image.exposure import ValueRange, compute_robust_range, count_levels
from ..image.image import RGB, Image
from ..image.preprocessed_image import PreprocessedImage
from ..image.preprocessing import estimate_background, select_channel, smooth_pixels
from ..image.tiling import pad_to_alignment
from ..methods.registry import METHODS
from .array_ops import compute_magnitude, subsample_plane
from .normalization import MAX_FEATURE_STRIDE, InputNormalization, NormalizedPlane
from .serialization import make_corrupt_model_error

NOISE_DEVIATIONS = 6
"""A threshold this many standard deviations from the median is outside the background noise."""

FilterName = Literal["none", "flatten", "distance", "white top-hat", "black top-hat", "edges"]

_DERIVED_CHANNEL_DESCRIPTIONS = {
    "grey": "the weighted grey value (8-bit)",
    "saturation": "the saturation (HSB Stack)",
    "green-red": "a* (Lab Stack)",
    "blue-yellow": "b* (Lab Stack)",
    "haematoxylin": "the haematoxylin density (Colour Deconvolution, H&E; more stain is brighter)",
    "DAB": "the DAB density (Colour Deconvolution, H DAB; more stain is brighter)",
}


class ThresholdRule(FrozenModel):
    """How to compute a threshold from a plane.

    Attributes
    ----------
    method, amount
        ``"fixed"``: the threshold is `amount`. ``"range"``: it lies at the fraction `amount` of the value
        range. ``"spread"``: it lies `amount` median absolute deviations above the median. The key of a
        threshold method: that method's distance from the median is multiplied by `amount`.
    above
        Whether the foreground is above the threshold.
    """

    method: str = Field(alias="rule")
    amount: float = 1.0
    above: bool = True

    @model_validator(mode="after")
    def _validate_method(self) -> Self:
        if self.method not in ("range", "spread", "fixed"):
            spec = METHODS.get(self.method)
            if spec is None or spec.family != "thresholds" or not spec.in_paper:
                raise make_corrupt_model_error(f"{self.method!r} is not a supported threshold method")
        return self

    @property
    def sign(self) -> int:
        return 1 if self.above else -1

    def describe(self) -> str:
        match self.method:
            case "fixed":
                threshold = f"{self.amount:g}"
            case "range":
                threshold = f"{self.amount:.0%} of the way from the least value to the greatest"
            case "spread":
                operator = "plus" if self.amount > 0 else "minus"
                threshold = f"the median {operator} {abs(self.amount):g} × the median absolute deviation"
            case _:
                threshold = f"the {METHODS[self.method].title.removesuffix(' (Fiji)')} threshold"
                if self.amount != 1:
                    threshold = f"{self.amount:.0%} of the way from the median to {threshold}"
        return f"keep what is {'above' if self.above else 'below'} {threshold}"


@dataclass(frozen=True, eq=False)
class QuantizedPlane:
    """A subsample of a plane, quantized to 256 bins over `value_range`."""

    value_range: ValueRange
    image: PreprocessedImage

    @classmethod
    def from_values(cls, values: Array) -> Self:
        sample = subsample_plane(values)
        value_range = compute_robust_range(sample)
        return cls(value_range, PreprocessedImage(quantize_to_uint8(sample, value_range)))

    @property
    def value_span(self) -> float:
        return self.value_range[1] - self.value_range[0]

    @property
    def bin_width(self) -> float:
        return self.value_span / 255

    @cached_property
    def median_bin(self) -> int:
        return _find_quantile_bin(self.image.histogram8.counts, 0.5)

    def compute_thresholds(self, method: str, amounts: Array) -> Array:
        """Return the threshold of the `ThresholdRule` with `method` for each of `amounts`."""
        if method == "fixed":
            return amounts
        origin, unit = self._compute_origin_and_unit(method)
        return self.value_range[0] + (origin + amounts * unit) * self.bin_width

    def compute_margin(self, rule: ThresholdRule) -> float:
        """Return the distance from the median to the threshold of `rule`, positive towards the foreground."""
        (threshold,) = self.compute_thresholds(rule.method, np.array([rule.amount])).tolist()
        return (threshold - self.value_range[0] - self.median_bin * self.bin_width) * rule.sign

    def compute_threshold(self, rule: ThresholdRule, min_margin: float) -> float:
        """Return the threshold of `rule`, with a margin of at least ``min(min_margin, noise amplitude)``."""
        margin = self.compute_margin(rule)
        if min_margin:
            # The half of the histogram opposite the foreground gives the noise's standard deviation.
            noise_bin = _find_quantile_bin(self.image.histogram8.counts, 0.5 - 0.34 * rule.sign)
            noise_amplitude = NOISE_DEVIATIONS * max(abs(self.median_bin - noise_bin), 1) * self.bin_width
            margin = max(margin, min(min_margin, noise_amplitude))
        return self.value_range[0] + self.median_bin * self.bin_width + margin * rule.sign

    def _compute_origin_and_unit(self, method: str) -> tuple[float, float]:
        """Return, in bins, the threshold for an amount of 0 and its increase per unit of amount."""
        median = self.median_bin
        if method == "range":
            return 0, 255
        if method == "spread":
            deviation_counts = np.bincount(np.abs(np.arange(256) - median), self.image.histogram8.counts)
            return median, max(_find_quantile_bin(deviation_counts, 0.5), 1)
        compute_threshold = METHODS[method].threshold_function
        assert compute_threshold
        try:
            return median, compute_threshold(self.image) + 0.5 - median
        except MethodFailed:
            return median, 255 - median


def quantize_to_uint8(values: Array, value_range: ValueRange) -> Array:
    """Map `value_range` linearly to 0–255, with rounding and saturation."""
    gain = 255 / (value_range[1] - value_range[0])
    return cv2.addWeighted(values, gain, values, 0, -value_range[0] * gain, dtype=cv2.CV_8U)


def compute_quantized_histogram(values: Array, value_range: ValueRange) -> Array:
    """Return the 256 counts of `quantize_to_uint8` for flat, possibly empty `values`."""
    if not values.size:
        return np.zeros(256, np.int64)
    return count_levels(quantize_to_uint8(values[None], value_range)[0], 256)


def _find_quantile_bin(counts: Array, fraction: float) -> int:
    return int(np.searchsorted(counts.cumsum(), counts.sum() * fraction))


class Enhancement(FrozenModel):
    """Channel selection, a Gaussian blur and a filter. `sigma` and `radius` are in working pixels.

    `source` is a channel index or the name of a channel derived from RGB.
    """

    source: int | str = 0
    sigma: float = Field(default=1.0, ge=0, le=32)
    filter: FilterName = "none"
    radius: int = Field(default=1, ge=1, le=100)

    def enhance_plane(self, plane: NormalizedPlane, normalization: InputNormalization) -> Array:
        """Return the filtered channel. Intermediate results are cached in `plane`."""
        values = plane.get_or_compute(
            (self.source, self.sigma), lambda: self._blur_source(plane, normalization)
        )
        match self.filter:
            case "none":
                return values
            case "flatten" | "distance":
                residuals = plane.get_or_compute(
                    (self.source, self.sigma, self.radius),
                    lambda: values - _estimate_aligned_background(values, self.radius),
                )
                return residuals if self.filter == "flatten" else np.abs(residuals)
            case "edges":
                gradient = compute_magnitude(cv2.Sobel(values, -1, 1, 0), cv2.Sobel(values, -1, 0, 1))
                return smooth_pixels(gradient, self.radius)
            case "white top-hat" | "black top-hat":
                operation = cv2.MORPH_TOPHAT if self.filter == "white top-hat" else cv2.MORPH_BLACKHAT
                return cv2.morphologyEx(values, operation, np.ones((2 * self.radius + 1,) * 2, np.uint8))

    def describe_steps(self, normalization: InputNormalization) -> Iterator[str]:
        """Yield a description of each step, in terms of Fiji's commands."""
        if normalization.channel_count > 1:
            yield f"take {self._describe_source(normalization)}"
        elif normalization.channel not in (None, "grey", "colour"):
            yield f"take channel {normalization.channel!r}"
        if self.sigma:
            yield f"Gaussian Blur, σ {self.sigma:g} px"
        subtraction = f"subtract a copy filtered by Median, radius {self.radius} px, in 32-bit"
        match self.filter:
            case "flatten":
                yield subtraction
            case "distance":
                yield f"{subtraction}, and take the absolute value"
            case "edges":
                yield f"Find Edges in 32-bit, and Gaussian Blur, σ {self.radius} px"
            case "white top-hat" | "black top-hat":
                yield f"{self.filter} with a square of radius {self.radius} px (MorphoLibJ)"

    def _blur_source(self, plane: NormalizedPlane, normalization: InputNormalization) -> Array:
        values = plane.get_or_compute(
            ("source", self.source), lambda: _extract_source_channel(plane, normalization, self.source)
        )
        return smooth_pixels(values, self.sigma) if self.sigma else values

    def _describe_source(self, normalization: InputNormalization) -> str:
        if isinstance(self.source, str):
            return _DERIVED_CHANNEL_DESCRIPTIONS[self.source]
        if normalization.layout == "colour":
            return f"the {RGB[self.source]} channel"
        key = normalization.channel[self.source] if isinstance(normalization.channel, tuple) else self.source
        return f"channel {key!r}" if isinstance(key, str) else f"channel {key} (C{key + 1} in Fiji)"


def list_sources(normalization: InputNormalization) -> list[int | str]:
    """Return the valid values of `Enhancement.source` for the channel layout of `normalization`."""
    derived_channels = _DERIVED_CHANNEL_DESCRIPTIONS if normalization.layout == "colour" else ()
    return [*derived_channels, *range(normalization.channel_count)]


def _extract_source_channel(
    plane: NormalizedPlane, normalization: InputNormalization, source: int | str
) -> Array:
    """Return the channel `source` of `plane`, in the units of the training images."""
    low, high = normalization.ranges[source if isinstance(source, int) else 0]
    if isinstance(source, int):
        return plane.values[..., source] * np.float32(high - low) + np.float32(low)
    if source == "grey":
        rgb = Image(plane.values * np.float32(high - low) + np.float32(low), RGB)
    else:
        rgb = plane.get_or_compute("uint8", lambda: Image(quantize_to_uint8(plane.values, (0, 1)), RGB))
    return select_channel(rgb, source)[0].astype(np.float32)


def _estimate_aligned_background(values: Array, radius: int) -> Array:
    """Pad `values` to a multiple of `MAX_FEATURE_STRIDE` first, so that all tiles are downsampled alike."""
    height, width = values.shape
    return estimate_background(pad_to_alignment(values, MAX_FEATURE_STRIDE), radius)[:height, :width]
