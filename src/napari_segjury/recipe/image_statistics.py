"""The statistics of a recipe's images, by which dissimilar images are flagged."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field

from .._utils.frozen_model import FrozenModel
from .._utils.types import Array, Mask
from ..image.image import Image
from ..learning.array_ops import compute_quantiles

ValueRange = tuple[float, float]

# Multiples of the golden ratio do not alias with any row length.
_SAMPLE_POSITIONS = np.sort(np.arange(4096) * 0.6180339887498949 % 1)
_FAR_PIXEL_OFFSET = 4
_GRAY_CHANNEL_FRACTION = (1 / 3, 1 / 3)


class _Tolerance(NamedTuple):
    """The flags of a statistic, and the ``factor`` or the ``offset`` by which it may exceed its range."""

    low_flag: str
    high_flag: str
    factor: float = 1.0
    offset: float = 0.0


class ImageStatistics(FrozenModel):
    """The minimum and maximum of each statistic over some images. None if it was not measured."""

    brightness: ValueRange | None = None
    """The median of the mean over channels, in the image's units."""
    contrast: ValueRange | None = None
    """The range of that mean, from percentile 0.5 to 99.5."""
    sharpness: ValueRange | None = None
    """The difference between neighbors over that between pixels four apart: 0.25 (blur) to 1 (noise)."""
    red_fraction: ValueRange | None = Field(default=None, alias="red_share")
    blue_fraction: ValueRange | None = Field(default=None, alias="blue_share")
    coverage: ValueRange | None = None
    """The fraction of the image that is foreground."""

    @classmethod
    def merge_ranges(cls, all_statistics: Iterable[Self]) -> Self:
        """Return the smallest ranges that contain those of ``all_statistics``."""
        limits: dict[str, list[float]] = {}
        for statistics in all_statistics:
            for name, value_range in statistics:
                limits.setdefault(name, []).extend(value_range or ())
        return cls(**{name: (min(values), max(values)) for name, values in limits.items() if values})

    def convert_to_rgb(self) -> Self:
        """Return the statistics of a gray image after its conversion to RGB."""
        return self.replace(red_fraction=_GRAY_CHANNEL_FRACTION, blue_fraction=_GRAY_CHANNEL_FRACTION)

    def describe_deviations(self, other: Self) -> list[str]:
        """Return a flag for each statistic of ``other`` that is far outside its range."""
        max_contrast = self.contrast[1] if self.contrast else 0.0
        tolerances = {
            "brightness": _Tolerance("darker", "brighter", offset=0.3 * max_contrast),
            "contrast": _Tolerance("less contrast", "more contrast", factor=2.0),
            "sharpness": _Tolerance("more blurred", "more grainy", factor=1.3),
            "red_fraction": _Tolerance("less red", "more red", offset=0.04),
            "blue_fraction": _Tolerance("less blue", "more blue", offset=0.04),
            "coverage": _Tolerance("less foreground", "more foreground", factor=3.0),
        }
        flags = []
        for name, tolerance in tolerances.items():
            if (expected := getattr(self, name)) and (actual := getattr(other, name)):
                margin = tolerance.offset + (expected[1] - expected[0]) / 4 if tolerance.offset else 0
                if actual[0] < expected[0] / tolerance.factor - margin:
                    flags.append(tolerance.low_flag)
                elif actual[1] > expected[1] * tolerance.factor + margin:
                    flags.append(tolerance.high_flag)
        return flags


def compute_image_statistics(image: Image, mask: Mask | None = None) -> ImageStatistics:
    """Return the statistics of ``image`` from a sample of 4,096 pixels, and the coverage of ``mask``."""
    values: dict[str, float] = {} if mask is None else {"coverage": np.count_nonzero(mask) / mask.size}
    pixels, neighbors, far_pixels = sample_pixels(image)
    if len(pixels):
        low, values["brightness"], high = compute_quantiles(pixels.mean(axis=1), 0.005, 0.5, 0.995)
        values["contrast"] = high - low
        if far_difference := np.abs(far_pixels - pixels).sum():
            values["sharpness"] = np.abs(neighbors - pixels).sum() / far_difference
        if image.is_rgb and (total := pixels.sum()) > 0:
            values["red_fraction"], _, values["blue_fraction"] = pixels.sum(axis=0) / total
    rounded = {name: float(f"{value:.5g}") for name, value in values.items() if math.isfinite(value)}
    return ImageStatistics(**{name: (value, value) for name, value in rounded.items()})


def compute_range_ratio(value: float, value_range: ValueRange) -> float | None:
    """Return the ratio of ``value`` to the nearest value in ``value_range``; None if either is not > 0."""
    nearest = min(max(value, value_range[0]), value_range[1])
    return value / nearest if value > 0 and nearest > 0 else None


def get_sample_indices(size: int) -> Array:
    """Return 4,096 evenly spread indices below ``size``."""
    return (_SAMPLE_POSITIONS * size).astype(np.intp)


def sample_pixels(image: Image) -> Array:
    """Return evenly spread finite pixels, and those 1 and `_FAR_PIXEL_OFFSET` later, as ``(3, N, C)``."""
    pixels = image.pixels.reshape(math.prod(image.spatial_shape), -1)
    indices = get_sample_indices(len(pixels)) + np.array([[0], [1], [_FAR_PIXEL_OFFSET]])
    samples = pixels.take(indices, axis=0, mode="clip").astype(np.float64)
    return samples[:, np.isfinite(samples).all(axis=(0, 2))] if image.dtype.kind == "f" else samples
