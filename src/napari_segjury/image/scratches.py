"""Removal of parallel grinding scratches, which occupy a thin wedge of the Fourier spectrum.

Angles are those of the wedge, perpendicular to the scratches. Frequencies are in cycles per pixel.
"""

import functools

import cv2
import numpy as np

from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array

_TILES_PER_AXIS = 4
_MAX_TILE_SIZE, _MIN_TILE_SIZE = 192, 20
_MAX_FREQUENCY = 0.4
_MIN_POWER = 1e-3  # a floor above the rounding errors of noiseless images
_COARSE_ANGLES_DEGREES = np.arange(180)
_MIN_PROMINENCE = 3.0  # the wedge's power over that of other directions
_TILE_POWER_QUANTILE = 0.3  # scratches cross most of the image; a straight edge or a scale bar does not

_ANGLE_OFFSETS = np.radians(np.linspace(-8, 8, 321))
_LINE_SIGMA = 60  # σ, in pixels, of the longest average along a line
_MEDIAN_WINDOW_SIZE = 31
_ITERATION_COUNT = 4


def has_scratches(plane: Array) -> bool:
    """Return whether `remove_scratches` would change ``plane``."""
    return _estimate_angle(np.atleast_3d(plane)) is not None


def remove_scratches(plane: Array) -> Array:
    """Return a float plane, ``(Y, X)`` or ``(Y, X, C)``, without its dominant family of parallel lines.

    A plane without such lines is returned as an unchanged copy.
    """
    from scipy import fft

    cleaned = np.atleast_3d(plane.copy())
    angle = _estimate_angle(cleaned)
    if angle is not None:
        padded_shape = tuple(fft.next_fast_len(size + 2 * _LINE_SIGMA, real=True) for size in plane.shape[:2])
        wedge_filter = _make_wedge_filter(padded_shape, *_refine_angle(cleaned, angle))
        for channel in np.moveaxis(cleaned, -1, 0):
            channel -= _extract_scratches(channel, wedge_filter, padded_shape)
    return cleaned.reshape(plane.shape)


def _estimate_angle(plane: Array) -> float | None:
    """Return the angle in radians of a prominent peak in the spectra of most tiles, or None."""
    from scipy import fft

    # The tiles do not overlap, so that the two sides of a long straight object cross no more than half.
    size = min(_MAX_TILE_SIZE, min(plane.shape[:2]) // _TILES_PER_AXIS)
    if size < _MIN_TILE_SIZE:
        return None
    size = fft.prev_fast_len(size, real=True)
    tops, lefts = (np.linspace(0, extent - size, _TILES_PER_AXIS).astype(int) for extent in plane.shape[:2])
    tiles = np.stack(
        [_sum_channels(plane[top : top + size, left : left + size]) for top in tops for left in lefts]
    )
    spectra = _compute_polar_spectra(tiles, np.radians(_COARSE_ANGLES_DEGREES))
    median_power = (
        np.median(spectra[:, ::4], axis=1, keepdims=True) + _MIN_POWER
    )  # weights all frequencies equally
    power = np.quantile((spectra / median_power).mean(axis=2), _TILE_POWER_QUANTILE, axis=0)
    peak = int(np.argmax(power))
    # JPEG blocks and pixel grids produce two perpendicular peaks; aligned cells produce a broad one.
    competitor_powers = power[(peak + np.array([-15, 15, 90])) % 180]
    return float(np.radians(peak)) if power[peak] > _MIN_PROMINENCE * max(*competitor_powers, 1) else None


def _refine_angle(plane: Array, coarse_angle: float) -> tuple[float, float]:
    """Return the mean and the standard deviation of the scratch angles near ``coarse_angle``."""
    top, left = (max(extent // 2 - 512, 0) for extent in plane.shape[:2])
    spectra = _compute_polar_spectra(
        _sum_channels(plane[top : top + 1024, left : left + 1024])[None], coarse_angle + _ANGLE_OFFSETS
    )[0]
    power = (spectra / (np.median(spectra, axis=0) + _MIN_POWER)).mean(axis=1)
    excess = np.maximum(power - np.quantile(power, 0.1) - 0.2 * np.ptp(power), 1e-20)
    offset = np.average(_ANGLE_OFFSETS, weights=excess)
    return coarse_angle + offset, np.sqrt(np.average((_ANGLE_OFFSETS - offset) ** 2, weights=excess))


def _sum_channels(patch: Array) -> Array:
    return functools.reduce(np.add, np.moveaxis(patch, -1, 0))  # far faster than patch.sum(axis=-1)


def _compute_polar_spectra(tiles: Array, angles: Array) -> Array:
    """Return each tile's power along rays from the spectrum's origin, as ``(tile, angle, frequency)``.

    The unit is the power of white noise with the tiles' variance.
    """
    from scipy import fft

    _, height, width = tiles.shape
    centered = tiles - tiles.mean(axis=(1, 2), keepdims=True)
    window = np.outer(np.hanning(height), np.hanning(width))
    window /= np.sqrt(np.square(window).sum()) * (centered.std(dtype=np.float64) or 1)
    for ramp in (np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width)):  # ramps leak along a ray
        centered -= (centered * ramp).mean(axis=(1, 2), keepdims=True) / np.square(ramp).mean() * ramp
    transforms = fft.rfft2(np.multiply(centered, window, dtype=np.float32))
    min_size = min(height, width)
    frequencies = np.arange(max(4 / min_size, 0.02), _MAX_FREQUENCY, 1 / min_size)
    angles = (angles + np.pi / 2) % np.pi - np.pi / 2  # the half of the spectrum that rfft2 keeps
    rows = np.rint(np.outer(np.sin(angles), frequencies * height)).astype(int)
    columns = np.rint(np.outer(np.cos(angles), frequencies * width)).astype(int)
    return np.abs(transforms[:, rows, columns]) ** 2


def _make_wedge_filter(shape: tuple[int, ...], angle: float, angle_deviation: float) -> Array:
    """Return the frequency response, in ``rfft2`` layout, that passes only scratches near ``angle``."""
    frequency_y, frequency_x = (
        np.fft.fftfreq(shape[0]).astype(np.float32)[:, None],
        np.fft.rfftfreq(shape[1]).astype(np.float32),
    )
    sine, cosine = np.float32(np.sin(angle)), np.float32(np.cos(angle))
    across, along = frequency_y * sine + frequency_x * cosine, frequency_y * cosine - frequency_x * sine
    squared_width = (across * np.float32(2 * angle_deviation)) ** 2 + (2 * np.pi * _LINE_SIGMA) ** -2
    return np.exp(-0.5 * (along**2 / squared_width) ** 2)


def _extract_scratches(channel: Array, wedge_filter: Array, padded_shape: tuple[int, ...]) -> Array:
    """Return the scratch component of ``channel``.

    The wedge also contains part of every object, so removing it directly would smear objects into streaks.
    Instead, the residual of a median filter is filtered iteratively, with outliers clipped.
    """
    from scipy import fft

    image_slices = np.s_[: channel.shape[0], : channel.shape[1]]
    scratches = np.zeros(padded_shape, np.float32)
    for iteration in range(_ITERATION_COUNT):
        raise_if_cancelled()
        residual = _subtract_local_median(channel - scratches[image_slices])
        if iteration:
            limit = 3 * np.median(np.abs(residual[::3, ::3]))
            np.clip(residual, -limit, limit, out=residual)
        scratches[image_slices] += residual
        scratches = fft.irfft2(fft.rfft2(scratches) * wedge_filter, padded_shape)
    return scratches[image_slices]


def _subtract_local_median(channel: Array) -> Array:
    """Return ``channel`` minus its local median, computed in uint8, for which OpenCV is fast."""
    low, high = np.quantile(channel[::3, ::3], (0.001, 0.999)).tolist()
    step = (high - low) / 255 or 1.0
    scaled = (channel - low) / step
    quantized = np.clip(np.rint(scaled), 0, 255).astype(np.uint8)
    raise_if_cancelled()
    median = cv2.medianBlur(quantized, _MEDIAN_WINDOW_SIZE)
    raise_if_cancelled()
    return (scaled - median) * step
