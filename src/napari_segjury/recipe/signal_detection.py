"""Detects whether a plane contains anything but noise, whatever the step that segments it.

The plane is median filtered against hot pixels, binned to about half the objects' radius, detrended against
vignetting, and band-pass filtered. The response is compared with the plane's own noise, so that the noise
level does not matter, and with the response of the objects that the recipe was made for.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from statistics import median
from typing import NamedTuple, Self

import cv2
import numpy as np
from pydantic import Field

from .._utils.frozen_model import FrozenModel
from .._utils.types import Array, Mask, Shape
from ..image.bitmask import as_uint8_mask
from .image_statistics import ValueRange, compute_range_ratio

_BIN_SIZES = (2, 4, 8)
_MIN_BIN_COUNT = 12  # along each axis; a smaller plane has too few bins to estimate the noise
_MAX_POINT_OBJECT_RADIUS = 1.4  # pixels; the median filter would erase such objects
_TREND_TERM_COUNT = 5  # per axis: a polynomial of degree 4
_BAND_PASS_GAIN = 0.2  # the standard deviation of the response to white noise of standard deviation 1
_NOISE_SAMPLE_ROW_COUNT = 32
_QUANTIZATION_NOISE = 0.3

_MIN_PEAK_DEVIATIONS = 8.0  # noise reaches 5.5 in a million bins, and more where it is not uniform
_MIN_CORRELATED_PEAK_DEVIATIONS = 6.0
_ISOLATED_PEAK_DEVIATIONS = 12.0  # of the measured response, where noise is under the rounding floor
_ISOLATED_PEAK_FRACTION = 0.5  # of the amplitude of the faintest reference objects
_FAINT_PEAK_DEVIATIONS = 4.5
_MIN_PEAK_FRACTION = 0.07  # of the amplitude of the faintest reference objects
_DISTINCT_PEAK_DEVIATIONS = 20.0
_DISTINCT_PEAK_FRACTION = 0.02  # suffices instead for a peak that is this far above the noise
_MIN_TEXTURE_FRACTION = 0.15  # of that amplitude
_MIN_PACKED_TEXTURE_FRACTION = 0.07  # if texture is the only evidence even in a reference image
_MIN_TEXTURE_SNR_FRACTION = 0.08  # of their signal-to-noise ratio
_MIN_TEXTURE_DEVIATIONS = 2.0  # relative to the response to white noise
_DISTINCT_TEXTURE_DEVIATIONS = 6.0
_DISTINCT_TEXTURE_FRACTION = 0.01  # suffices instead for texture that is this far above white noise
_MAX_BIN_KURTOSIS = 0.5
_MAX_DIFFERENCE_KURTOSIS = 0.3
_MIN_BIMODALITY = 0.75  # Sarle's coefficient: 1/3 for Gaussian noise, 0.7 if clipped, 1 for two values
_MIN_TWO_LEVEL_DEVIATION = 0.5  # of the pixel noise
_JPEG_BLOCK_SIZE = 8
_MAX_JPEG_STEP = 8  # gray levels between flat blocks, at a quality of 12
_MIN_BLOCK_EDGE_FRACTION = 0.3  # of the absolute differences; 1/8 without compression
_SPARSE_COVERAGE_FRACTION = 0.5  # of the lowest coverage among the reference images
_PEAK_MARGIN = 3  # bins


@dataclass(frozen=True, eq=False)
class BandPassResponse:
    """The band-pass response of a plane, one value per bin of ``bin_size`` pixels squared.

    Attributes
    ----------
    magnitudes, residuals
        The absolute response, and the detrended bins from which it was computed.
    pixel_differences
        A sample of the differences between adjacent pixels.
    level, pixel_noise
        The median, and the standard deviation of the noise between adjacent pixels.
    white_noise, response_noise
        The standard deviation of the response to the noise: if it is uncorrelated, and as measured on bins.
    gray_level
        The size of rounding artifacts: 1 for integers, more for flat JPEG blocks, and 0 for floats.
    """

    magnitudes: Array
    residuals: Array
    pixel_differences: Array
    bin_size: int
    level: float
    pixel_noise: float
    white_noise: float
    response_noise: float
    gray_level: float

    def compute_noise_response(self, blur_sigma: float) -> float:
        """Return the root mean square response to noise that is blurred by ``blur_sigma`` pixels."""
        return self.response_noise * (1 + 2.5 * blur_sigma / self.bin_size)

    def has_two_levels(self) -> bool:
        """Return whether the bins form two classes that stand out from the pixel noise, as objects do."""
        if self.pixel_noise <= self.gray_level / 2:
            return False  # rounding and JPEG compression turn weak noise into two levels
        skewness, kurtosis = _compute_shape_moments(self.residuals)
        return bool(
            (skewness**2 + 1) / (kurtosis + 3) > _MIN_BIMODALITY
            and np.nanstd(self.residuals) > _MIN_TWO_LEVEL_DEVIATION * self.pixel_noise
        )

    def has_gaussian_values(self) -> bool:
        """Return whether both the bins and the pixel differences are distributed like those of noise."""
        skewness, kurtosis = _compute_shape_moments(self.residuals)
        return (
            max(2 * abs(skewness), abs(kurtosis)) < _MAX_BIN_KURTOSIS
            and _compute_shape_moments(self.pixel_differences)[1] < _MAX_DIFFERENCE_KURTOSIS
        )


class PlaneFilter:
    """Filters one channel of a plane. Unless it ``has_point_objects``, hot pixels are removed."""

    def __init__(self, pixels: Array, *, has_point_objects: bool = False) -> None:
        rows = pixels[:: 1 + len(pixels) // _NOISE_SAMPLE_ROW_COUNT].astype(np.float32)
        with np.errstate(invalid="ignore"):  # infinite pixels
            self._pixel_differences = rows[:, 1:] - rows[:, :-1]
        self._min_noise = 0.0 if pixels.dtype.kind == "f" else _QUANTIZATION_NOISE
        # The 75th percentile of the absolute difference of two standard normal values is 1.627.
        noise = _compute_quantile(np.abs(self._pixel_differences), 0.75) / 1.627
        self._pixel_noise = max(noise, self._min_noise)
        if pixels.dtype == np.uint8 and noise < 1:
            self._min_noise *= max(1.0, 2 * _estimate_jpeg_step(self._pixel_differences))
        self._valid_mask: Mask | None = None
        if pixels.dtype.kind == "f" and not (is_finite := np.isfinite(pixels)).all():
            self._valid_mask = is_finite
            finite_values = pixels[is_finite]
            fill_value = _compute_quantile(finite_values[:: 1 + finite_values.size // 4096], 0.5)
            pixels = np.where(is_finite, pixels, fill_value)
        is_supported = pixels.dtype in (np.uint8, np.uint16, np.float32)
        self._pixels = pixels if is_supported else pixels.astype(np.float32)
        self._has_point_objects = has_point_objects

    def compute_response(self, bin_size: int) -> BandPassResponse | None:
        """Return the response for bins of at most ``bin_size``, or None if the plane is too small."""
        bin_size = _limit_bin_size(bin_size, self._pixels.shape)
        if not bin_size:
            return None
        # Halving first makes the median filter four times faster.
        pixels = _bin_plane(self._pixels, 2) if bin_size > 2 else self._pixels
        pixels = pixels if self._has_point_objects else cv2.medianBlur(pixels, 3)
        binned = _bin_plane(
            pixels.astype(np.float32, copy=False), bin_size // 2 if bin_size > 2 else bin_size
        )
        rows, columns = (slice(None, None, 1 + size // _NOISE_SAMPLE_ROW_COUNT) for size in binned.shape)
        level = _compute_quantile(binned[rows], 0.5)
        residuals = _remove_trend(binned - np.float32(level))
        magnitudes = _compute_band_pass_magnitudes(residuals)
        if self._valid_mask is not None:
            residuals[_bin_mask(self._valid_mask, bin_size) < 0.5] = np.nan
        # Bins two apart have nearly independent noise, even after compression or interpolation.
        differences = (
            residuals[rows, 2:] - residuals[rows, :-2],
            residuals[2:, columns] - residuals[:-2, columns],
        )
        # The 40th percentile of the absolute difference of two standard normal values is 0.742.
        bin_noise = max(_compute_quantile(np.abs(values), 0.4) for values in differences) / 0.742
        white_noise = max(self._pixel_noise / bin_size, self._min_noise / 2)  # rounding leaves contour bands
        return BandPassResponse(
            magnitudes,
            residuals,
            self._pixel_differences,
            bin_size,
            level,
            self._pixel_noise,
            _BAND_PASS_GAIN * white_noise,
            _BAND_PASS_GAIN * max(bin_noise, white_noise),
            self._min_noise / _QUANTIZATION_NOISE,
        )


@dataclass(frozen=True, eq=False)
class Signal:
    """The parts of a plane that are not noise.

    Attributes
    ----------
    peak_bins
        The bins with a significant response. None if signal covers too much of the plane to locate it.
    faint_bins
        The bins whose response is probably not noise, however weak it is compared with the reference.
    """

    peak_bins: Mask | None = None
    bin_size: int = 1
    faint_bins: Mask | None = None

    @property
    def is_empty(self) -> bool:
        return self.peak_bins is not None and not self.peak_bins.any()

    @cached_property
    def object_bins(self) -> Mask:
        """The bins around the peaks, which contain the objects' boundaries."""
        assert self.peak_bins is not None
        return _add_margin(self.peak_bins)

    def is_noise_segmented(self, labels: Array) -> bool:
        """Return whether most boundaries in ``labels`` are away from even the faintest signal."""
        if self.faint_bins is None:
            return False
        coverage = _bin_mask(labels != 0, self.bin_size)
        is_boundary = cv2.morphologyEx(coverage, cv2.MORPH_GRADIENT, None) > 0
        return bool(
            2 * np.count_nonzero(is_boundary & _add_margin(self.faint_bins)) < np.count_nonzero(is_boundary)
        )

    def upsample_bins(self, bins: Array, shape: Shape) -> Array:
        """Return the value of each pixel's bin. Pixels beyond the last bin belong to it."""
        rows, columns = (
            np.minimum(np.arange(size) // self.bin_size, bin_count - 1)
            for size, bin_count in zip(shape, bins.shape, strict=True)
        )
        return bins[rows].take(columns, axis=1)


class SignalReference(FrozenModel):
    """The objects in one channel of a recipe's images.

    Attributes
    ----------
    radius
        Their typical radius in pixels.
    amplitude, snr
        Their response in the image where it is lowest, and the lowest ratio of that to the pixel noise.
    min_texture
        The root mean square response from which a plane without peaks is not empty.
    coverage
        The lowest fraction of an image that has a significant response.
    level, noise
        The ranges of the images' medians and pixel noise, from which another gain is recognized.
    """

    channel: int | str
    radius: float = Field(gt=0)
    amplitude: float = Field(ge=0)
    snr: float = Field(ge=0)
    min_texture: float = Field(ge=0)
    coverage: float = Field(ge=0, le=1)
    level: ValueRange
    noise: ValueRange

    def detect_signal(self, pixels: Array) -> Signal:
        """Return the signal in one channel of a plane."""
        plane = PlaneFilter(pixels, has_point_objects=self.radius <= _MAX_POINT_OBJECT_RADIUS)
        response = plane.compute_response(choose_bin_size(self.radius))
        return Signal() if response is None else self.classify_response(response)

    def classify_response(self, response: BandPassResponse) -> Signal:
        magnitudes = response.magnitudes
        # A dim sample has the usual background. With another gain, its level and its noise both change.
        ratios = (
            compute_range_ratio(response.level, self.level),
            compute_range_ratio(response.pixel_noise, self.noise),
        )
        gain = median([1.0, *(1.0 if ratio is None else ratio for ratio in ratios)])
        amplitude = gain * self.amplitude
        distinct_peak = max(
            _DISTINCT_PEAK_DEVIATIONS * response.response_noise, _DISTINCT_PEAK_FRACTION * amplitude
        )
        # The median of the absolute value of a standard normal value is 0.6745.
        deviation = (
            _compute_quantile(magnitudes[:: 1 + len(magnitudes) // _NOISE_SAMPLE_ROW_COUNT], 0.5) / 0.6745
        )
        correlated_noise = min(deviation, response.compute_noise_response(2))
        isolated_peak = max(
            _FAINT_PEAK_DEVIATIONS * response.response_noise,
            _ISOLATED_PEAK_DEVIATIONS * deviation,
            _ISOLATED_PEAK_FRACTION * amplitude,
        )
        peak_bins = magnitudes > max(
            min(_MIN_PEAK_DEVIATIONS * response.response_noise, isolated_peak),
            _MIN_CORRELATED_PEAK_DEVIATIONS * correlated_noise,
            min(_MIN_PEAK_FRACTION * amplitude, distinct_peak),
        )
        peak_count = np.count_nonzero(peak_bins)
        if peak_count and peak_count >= _SPARSE_COVERAGE_FRACTION * self.coverage * peak_bins.size:
            return Signal()
        faint_bins = magnitudes > _FAINT_PEAK_DEVIATIONS * max(response.response_noise, correlated_noise)
        signal = Signal(peak_bins, response.bin_size, faint_bins | peak_bins)
        remainder = magnitudes[~signal.object_bins] if peak_count else magnitudes
        # Packed tissue has no background to estimate the noise on, but varies far more than its pixels do.
        min_texture = max(
            gain * self.min_texture,
            _MIN_TEXTURE_SNR_FRACTION * self.snr * response.pixel_noise,
            _MIN_TEXTURE_DEVIATIONS * response.white_noise,
        )
        texture = cv2.norm(remainder) / math.sqrt(remainder.size) if remainder.size else math.inf
        distinct_texture = max(
            _DISTINCT_TEXTURE_DEVIATIONS * response.white_noise,
            _DISTINCT_TEXTURE_FRACTION * amplitude,
            response.gray_level,
        )
        if texture <= min(min_texture, distinct_texture):
            return Signal() if not peak_count and response.has_two_levels() else signal
        may_be_noise = texture <= min_texture or texture < response.compute_noise_response(3.2)
        return signal if may_be_noise and response.has_gaussian_values() else Signal()

    @classmethod
    def merge_references(cls, references: Sequence[Self], radius: float) -> Self:
        """Return the reference that accepts every plane that one of ``references`` accepts."""
        levels, noises = (
            [value for reference in references for value in getattr(reference, name)]
            for name in ("level", "noise")
        )
        return references[0].replace(
            radius=radius,
            amplitude=min(reference.amplitude for reference in references),
            snr=min(reference.snr for reference in references),
            min_texture=min(reference.min_texture for reference in references),
            coverage=min(reference.coverage for reference in references),
            level=(min(levels), max(levels)),
            noise=(min(noises), max(noises)),
        )


class SignalMeasurement(NamedTuple):
    """One channel of one labeled plane, for each bin size. None where its objects look like noise."""

    radius: float
    references: dict[int, SignalReference | None]

    def get_reference(self, bin_size: int) -> SignalReference | None:
        return self.references[max(bin_size, min(self.references))]


def measure_signals(
    channels: Mapping[int | str, Array], foreground: Mask, region: Mask | None
) -> dict[int | str, SignalMeasurement]:
    """Measure the objects of ``foreground``, which is annotated within ``region``, in each channel."""
    radius = _estimate_radius(foreground)
    filters = {
        channel: PlaneFilter(pixels, has_point_objects=radius <= _MAX_POINT_OBJECT_RADIUS)
        for channel, pixels in channels.items()
    }
    references: dict[int | str, dict[int, SignalReference | None]] = {channel: {} for channel in channels}
    # Other images decide the bin size too, but hardly ever one that is far too fine for this image.
    for bin_size in (size for size in _BIN_SIZES if size >= min(radius / 8, _BIN_SIZES[-1])):
        boundary_bins = None
        for channel, plane_filter in filters.items():
            references[channel][bin_size] = None
            if response := plane_filter.compute_response(bin_size):
                if boundary_bins is None:
                    boundary_bins = _find_boundary_bins(foreground, region, response.bin_size)
                references[channel][bin_size] = _build_reference(response, channel, radius, boundary_bins)
    return {channel: SignalMeasurement(radius, items) for channel, items in references.items()}


def _find_boundary_bins(foreground: Mask, region: Mask | None, bin_size: int) -> Mask:
    """Return the bins in which the objects of ``foreground`` cause a strong response."""
    coverage = _bin_mask(foreground, bin_size)
    expected = _compute_band_pass_magnitudes(coverage - coverage.mean())
    if region is not None:
        expected *= _bin_mask(region, bin_size)
    return expected >= expected.max() / 2


def _build_reference(
    response: BandPassResponse, channel: int | str, radius: float, boundary_bins: Mask
) -> SignalReference | None:
    amplitude = _compute_quantile(response.magnitudes[boundary_bins], 0.75)
    reference = SignalReference(
        channel=channel,
        radius=radius,
        amplitude=amplitude,
        snr=amplitude / response.pixel_noise if response.pixel_noise else 0,
        min_texture=_MIN_TEXTURE_FRACTION * amplitude,
        coverage=1,
        level=(response.level,) * 2,
        noise=(response.pixel_noise,) * 2,
    )
    signal = reference.classify_response(response)
    if signal.peak_bins is not None and not signal.is_empty:
        return reference.replace(coverage=signal.peak_bins.mean())
    reference = reference.replace(min_texture=_MIN_PACKED_TEXTURE_FRACTION * amplitude)
    return None if reference.classify_response(response).is_empty else reference


def choose_bin_size(radius: float) -> int:
    """Return the bin size at which objects of ``radius`` pixels have the best signal-to-noise ratio."""
    return min(_BIN_SIZES, key=lambda size: abs(math.log(2 * size / radius)))


def _estimate_radius(foreground: Mask) -> float:
    """Return the radius of discs with the ratio of area to perimeter of the smaller class."""
    area = np.count_nonzero(foreground)
    edge_count = np.count_nonzero(foreground[1:] != foreground[:-1]) + np.count_nonzero(
        foreground[:, 1:] != foreground[:, :-1]
    )
    return (
        8 / math.pi * min(area, foreground.size - area) / edge_count if edge_count else 2.0 * _BIN_SIZES[-1]
    )


def _estimate_jpeg_step(pixel_differences: Array) -> float:
    """Return the step between adjacent blocks if JPEG compression has flattened the noise, and else 0."""
    magnitudes = np.abs(pixel_differences)
    edges = magnitudes[:, _JPEG_BLOCK_SIZE - 1 :: _JPEG_BLOCK_SIZE]
    if edges.sum() <= _MIN_BLOCK_EDGE_FRACTION * magnitudes.sum():
        return 0.0
    step = _compute_quantile(edges[edges > 0], 0.5)
    return step if step <= _MAX_JPEG_STEP else 0.0


def _limit_bin_size(bin_size: int, shape: Shape) -> int:
    """Return the largest power of two up to ``bin_size`` that leaves enough bins, or 0."""
    max_size = min(bin_size, min(shape) // _MIN_BIN_COUNT)
    return 1 << max_size.bit_length() >> 1


def _compute_shape_moments(values: Array) -> tuple[float, float]:
    """Return the skewness and the excess kurtosis of the finite ``values``."""
    scores = values[np.isfinite(values)].astype(np.float64)
    if not scores.size or not (deviation := scores.std()):
        return 0.0, 0.0
    scores = (scores - scores.mean()) / deviation
    squares = scores * scores
    return float(np.mean(squares * scores)), float(np.mean(squares * squares) - 3)


def _compute_quantile(values: Array, fraction: float) -> float:
    """Return a quantile of the finite ``values``, or 0 if there are none."""
    finite_values = np.sort(values[np.isfinite(values)])
    return float(finite_values[int(fraction * finite_values.size)]) if finite_values.size else 0.0


def _add_margin(bins: Mask) -> Mask:
    return cv2.dilate(bins.view(np.uint8), np.ones((2 * _PEAK_MARGIN + 1,) * 2, np.uint8)).view(bool)


def _bin_mask(mask: Mask, bin_size: int) -> Array:
    """Return the fraction of each bin that ``mask`` covers."""
    return _bin_plane(as_uint8_mask(mask) * np.uint8(255), bin_size) / np.float32(255)


def _bin_plane(values: Array, bin_size: int) -> Array:
    """Return the mean of each complete bin, for a power of two. OpenCV is fastest at halving."""
    height, width = values.shape[0] // bin_size, values.shape[1] // bin_size
    values = values[: height * bin_size, : width * bin_size]
    while bin_size > 1:
        bin_size //= 2
        values = cv2.resize(values, (width * bin_size, height * bin_size), interpolation=cv2.INTER_AREA)
    return values


def _compute_band_pass_magnitudes(values: Array) -> Array:
    """Return the absolute difference of Gaussians of ``values``, which continue as 0 beyond the border."""
    center, surround = (
        cv2.GaussianBlur(values, (size, size), sigma, borderType=cv2.BORDER_CONSTANT)
        for size, sigma in ((5, 1.0), (13, 2.5))
    )
    return cv2.absdiff(center, surround)


def _remove_trend(values: Array) -> Array:
    row_basis, column_basis = map(_build_polynomial_basis, values.shape)
    return values - row_basis @ (row_basis.T @ values @ column_basis) @ column_basis.T


@lru_cache(maxsize=16)
def _build_polynomial_basis(size: int) -> Array:
    """Return orthonormal polynomials on ``size`` points, as columns."""
    term_count = min(_TREND_TERM_COUNT, size // 4)
    return np.linalg.qr(np.vander(np.linspace(-1, 1, size), term_count))[0].astype(np.float32)
