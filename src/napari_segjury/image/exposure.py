"""Histograms, and the linear rescaling of any dtype to uint8."""

from dataclasses import dataclass

import cv2
import numpy as np

from .._utils.types import Array, Mask
from .components import apply_lookup_table

ValueRange = tuple[float, float]
UINT8_RANGE: ValueRange = (0.0, 255.0)

_MAX_NATIVE_LEVELS = 65_536
_OUTLIER_FRACTION = 1e-4  # a tenth of the area fraction of the smallest objects to preserve
_MIN_UNSCALED_RANGE = 32
_NOISE_SAMPLE_ROWS = 16
_NOISE_RANGE_FACTOR = 8  # in mean absolute differences of neighbors; 6.6 for Gaussian noise
_MAX_EXACT_FLOAT32_COUNT = 2**24
_BLOCK_SIZE = 1 << 16  # values per block, to fit the CPU cache
_SAMPLING_STEP = 61


@dataclass(frozen=True, eq=False)
class Histogram:
    """Pixel counts per bin. The upper edge of bin ``i`` is ``first_edge + i * bin_width``."""

    counts: Array
    first_edge: float = 0.0
    bin_width: float = 1.0

    def get_upper_edge(self, index: int) -> float:
        """Return the upper edge of bin ``index``, in the image's units."""
        return self.first_edge + index * self.bin_width


def compute_robust_range(values: Array) -> ValueRange:
    """Return the range to rescale to 0–255: the extremes after trimming 0.01% of ``values`` at each end."""
    if values.dtype == np.uint8 or values.size == 0:
        return UINT8_RANGE
    values = values.ravel()
    outlier_count = max(int(values.size * _OUTLIER_FRACTION), 1 if values.size > 100 else 0)
    if histogram := compute_native_histogram(values):
        ranks = [outlier_count, values.size - 1 - outlier_count]
        low, high = map(
            histogram.get_upper_edge, np.searchsorted(histogram.counts.cumsum(), ranks, side="right").tolist()
        )
    else:
        low, high = _compute_trimmed_range(values, outlier_count)
    if low == high:
        low, high = float(values.min()), float(values.max())
    if histogram and low >= 0 and high <= 255 and high - low >= _MIN_UNSCALED_RANGE:
        return UINT8_RANGE  # 8-bit data in a wider type
    return (low, high) if low < high else (low, low + max(255.0, abs(low)))


def extend_range_to_spots(value_range: ValueRange, rows: Array) -> ValueRange:
    """Widen a ``value_range`` that spans only noise, so that a small object in an empty field is not clipped.

    ``rows`` is ``(Y, X, C)``. A spot has at least 3×3 pixels, which excludes hot pixels.
    """
    low, high = value_range
    if value_range == UINT8_RANGE or min(rows.shape[:2]) < 3:
        return value_range
    differences = np.diff(rows[:: 1 + len(rows) // _NOISE_SAMPLE_ROWS].astype(np.float64), axis=1)
    if high - low > _NOISE_RANGE_FACTOR * np.abs(differences).mean():
        return value_range

    def filter_3x3(reduction: np.ufunc) -> Array:
        vertical = reduction(reduction(rows[:-2], rows[1:-1]), rows[2:])
        return reduction(reduction(vertical[:, :-2], vertical[:, 1:-1]), vertical[:, 2:])

    return min(low, float(filter_3x3(np.maximum).min())), max(high, float(filter_3x3(np.minimum).max()))


def _compute_trimmed_range(values: Array, outlier_count: int) -> ValueRange:
    """Return the extremes without ``outlier_count`` values at each end. A sample avoids a full sort."""
    sample = np.sort(values[:: _SAMPLING_STEP if values.size > _BLOCK_SIZE else 1])
    low, high = sample[outlier_count], sample[-1 - outlier_count]
    below, above = np.sort(values[values < low]), np.sort(values[values > high])
    return (
        float(below[outlier_count] if below.size > outlier_count else low),
        float(above[-1 - outlier_count] if above.size > outlier_count else high),
    )


def rescale_to_uint8(values: Array, value_range: ValueRange) -> Array:
    """Map ``value_range`` linearly to 0–255 and clip. Halves are rounded down, and NaN becomes 0."""
    if values.dtype == np.uint8 and value_range == UINT8_RANGE:
        return values
    if values.dtype == np.uint16 and values.size > 2 * _MAX_NATIVE_LEVELS:
        return apply_lookup_table(rescale_to_uint8(np.arange(_MAX_NATIVE_LEVELS), value_range), values)
    low, high = value_range
    flat_values, rescaled = values.reshape(-1), np.empty(values.size, np.uint8)
    for start in range(0, values.size, _BLOCK_SIZE):
        block = np.subtract(flat_values[start : start + _BLOCK_SIZE], low, dtype=np.float64)
        block *= 255 / (high - low)
        block -= 0.5
        np.fmin(np.fmax(np.ceil(block, out=block), 0, out=block), 255, out=block)  # fmax turns NaN into 0
        rescaled[start : start + _BLOCK_SIZE] = block
    return rescaled.reshape(values.shape)


def compute_uint8_histogram(values: Array, value_range: ValueRange) -> Histogram:
    """Return the histogram of uint8 ``values`` that were rescaled from ``value_range``."""
    counts = count_levels(values, 256)
    if value_range == UINT8_RANGE:
        return Histogram(counts)
    bin_width = (value_range[1] - value_range[0]) / 255
    return Histogram(counts, value_range[0] + bin_width / 2, bin_width)


def compute_native_histogram(values: Array) -> Histogram | None:
    """Return one bin per integer; None if ``values`` are fractional or span more than 65,536 levels."""
    values = values.ravel()
    if values.dtype == np.uint16:
        return Histogram(count_levels(values, _MAX_NATIVE_LEVELS))
    if values.size == 0 or not (is_integer_valued(values[::101]) and is_integer_valued(values)):
        return None
    low, high = int(values.min()), int(values.max())
    if high - low >= _MAX_NATIVE_LEVELS:
        return None
    # Integers may wrap in the subtraction, but the true difference fits 16 bits and is exact after the cast.
    shifted = values - np.float64(low) if values.dtype.kind == "f" else values - values.dtype.type(low)
    if shifted.dtype == np.int8:
        shifted = shifted.view(np.uint8)
    return Histogram(count_levels(shifted.astype(np.uint16), high - low + 1), float(low))


def is_integer_valued(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((np.rint(values) == values).all())


def count_levels(values: Array, bin_count: int, *, where: Mask | None = None) -> Array:
    """Return the counts of a flat uint8 or uint16 array, restricted to the mask ``where``."""
    counts = np.zeros(bin_count, np.int64)
    for start in range(0, values.size, _MAX_EXACT_FLOAT32_COUNT):  # OpenCV returns its counts as float32
        block = np.s_[None, start : start + _MAX_EXACT_FLOAT32_COUNT]
        block_mask = None if where is None else where[block].view(np.uint8)
        counts += (
            cv2.calcHist([values[block]], [0], block_mask, [bin_count], [0, bin_count])
            .ravel()
            .astype(np.int64)
        )
    return counts
