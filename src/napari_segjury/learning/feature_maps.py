"""Feature maps at reduced resolutions, and the multiscale filter bank that computes them."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import cv2
import numpy as np

from .._utils.jit import jit_kernel
from .._utils.types import Array, Shape
from .array_ops import (
    apply_gaussian_blur,
    compute_quantiles,
    downsample_plane,
    subsample_plane,
    upsample_plane,
)
from .normalization import MAX_FEATURE_STRIDE

INTENSITY_SIGMAS = (1, 4, 16)
DERIVATIVE_SIGMAS = (1, 2, 4, 8, 16)
DERIVATIVE_NAMES = ("gradient", "max eigenvalue", "min eigenvalue")
STRIDE_BY_WINDOW_SIZE = {7: 1, 21: 2, 61: 4}

_STRIDE_BY_SIGMA = {1: 1, 2: 1, 4: 2, 8: 4, 16: 8, 32: 16, 64: 16}
_BACKGROUND_KERNEL_SIZE = 25
_NOISE_CONTRAST_FACTOR = 20
_RASTER_SCAN_PAIRS = 2


class FeatureMap(NamedTuple):
    """`values` with `stride` working pixels per element along each axis."""

    stride: int
    values: Array


class FeatureMaps(dict[str, FeatureMap]):
    """The feature maps of one plane, by name."""

    def interpolate_at(self, rows: Array, columns: Array) -> dict[str, Array]:
        """Return each map's values at the working-pixel coordinates `rows` and `columns`, as a flat array.

        ``(n, 1)`` `rows` and ``(1, m)`` `columns` select their Cartesian product, which is faster.
        """
        rows, columns = rows.astype(np.float32, copy=False), columns.astype(np.float32, copy=False)
        shapes = {stride: values.shape for stride, values in self.values()}
        is_grid = rows.ndim == 2
        compute_coordinates = _compute_grid_coordinates if is_grid else _compute_bilinear_coordinates
        interpolate: Callable[..., Array] = _interpolate_grid if is_grid else _interpolate_points
        coordinates = {
            stride: compute_coordinates(rows, columns, stride, *shape) for stride, shape in shapes.items()
        }
        return {
            name: interpolate(np.ascontiguousarray(values), *coordinates[stride])
            for name, (stride, values) in self.items()
        }

    def compute_weighted_sum(self, weights: Mapping[str, float], shape: Shape) -> Array:
        """Return the sum of the maps named in `weights`, upsampled to the plane's `shape`."""
        sums: dict[int, Array] = {}
        for name, weight in weights.items():
            stride, values = self[name]
            sums[stride] = cv2.scaleAdd(values, weight, sums[stride]) if stride in sums else values * weight
        total = np.zeros(shape, np.float32)
        for stride, values in sums.items():
            total += upsample_plane(values, stride, shape)
        return total


def _compute_grid_coordinates(
    rows: Array, columns: Array, stride: int, height: int, width: int
) -> tuple[Array, Array, Array, Array]:
    """Return `_compute_bilinear_coordinates` for `rows` and for `columns` separately."""
    rows, columns = rows.ravel(), columns.ravel()
    tops, row_fractions, _ = _compute_bilinear_coordinates(rows, rows, stride, height, 1)
    lefts, _, column_fractions = _compute_bilinear_coordinates(columns, columns, stride, 1, width)
    return tops, row_fractions, lefts, column_fractions


@jit_kernel
def _compute_bilinear_coordinates(
    rows: Array, columns: Array, stride: int, height: int, width: int
) -> tuple[Array, Array, Array]:
    """Return the flat index of each point's top left neighbor in a map, and the point's offsets from it."""
    corners = np.empty(rows.size, np.uint32)
    row_fractions, column_fractions = np.empty(rows.size, np.float32), np.empty(rows.size, np.float32)
    for point in range(rows.size):
        row = min(max((rows[point] + 0.5) / stride - 0.5, 0), height - 1)
        column = min(max((columns[point] + 0.5) / stride - 0.5, 0), width - 1)
        top, left = min(int(row), max(height - 2, 0)), min(int(column), max(width - 2, 0))
        corners[point] = top * width + left
        row_fractions[point], column_fractions[point] = row - top, column - left
    return corners, row_fractions, column_fractions


@jit_kernel
def _interpolate_grid(
    values: Array, tops: Array, row_fractions: Array, lefts: Array, column_fractions: Array
) -> Array:
    """Interpolate `values` on a grid, reading each of its rows only once."""
    height, width = values.shape
    result = np.empty((tops.size, lefts.size), np.float32)
    # The most recent even row and odd row of `values`, interpolated horizontally.
    buffers, buffered_rows = np.empty((2, lefts.size), np.float32), np.full(2, -1)
    for row in range(tops.size):
        top = np.int64(tops[row])
        bottom = min(top + 1, height - 1)
        for source_row in (top, bottom):
            if buffered_rows[source_row % 2] != source_row:
                buffered_rows[source_row % 2] = source_row
                buffer = buffers[source_row % 2]
                left, right = values[source_row], values[source_row, int(width > 1) :]
                for column in range(lefts.size):
                    index = lefts[column]
                    buffer[column] = left[index] + column_fractions[column] * (right[index] - left[index])
        upper, lower = buffers[top % 2], buffers[bottom % 2]
        fraction, result_row = row_fractions[row], result[row]
        for column in range(lefts.size):
            result_row[column] = upper[column] + fraction * (lower[column] - upper[column])
    return result.ravel()


@jit_kernel
def _interpolate_points(
    values: Array, corners: Array, row_fractions: Array, column_fractions: Array
) -> Array:
    """Interpolate `values` at points. ``cv2.remap`` is limited to 32,766 pixels along each axis."""
    height, width = values.shape
    row_offset, column_offset = width * (height > 1), int(width > 1)
    upper_left = values.ravel()
    upper_right, lower_left = upper_left[column_offset:], upper_left[row_offset:]
    lower_right = upper_left[row_offset + column_offset :]
    result = np.empty(corners.size, np.float32)
    for point in range(corners.size):
        corner = corners[point]
        upper = upper_left[corner] + column_fractions[point] * (upper_right[corner] - upper_left[corner])
        lower = lower_left[corner] + column_fractions[point] * (lower_right[corner] - lower_left[corner])
        result[point] = upper + row_fractions[point] * (lower - upper)
    return result


class IntensityStatistics(NamedTuple):
    """Statistics of a plane. `midrange` and `otsu_threshold` are standardized by `median` and `contrast`."""

    median: float
    contrast: float
    midrange: float
    otsu_threshold: float


def compute_intensity_statistics(values: Array, min_contrast: float) -> IntensityStatistics:
    """Return robust statistics of `values`. `min_contrast` is the minimum over the training images."""
    sample = subsample_plane(values)
    minimum, low, median, high, maximum = compute_quantiles(sample, 0.003, 0.03, 0.5, 0.97, 0.997)
    # The inner quantiles limit the influence of bright outliers.
    robust_range = min(max(1.3 * (high - low), 0.4 * (maximum - minimum)), maximum - minimum)
    differences = np.diff(values[:: max(1, len(values) // 64)], append=np.float32(0))
    (noise,) = compute_quantiles(np.abs(differences), 0.5)
    # The range of an empty control is only noise, which must not be amplified to the contrast of objects.
    contrast = max(robust_range, min(min_contrast, _NOISE_CONTRAST_FACTOR * noise), min_contrast / 10, 1e-4)
    quantized = np.clip((sample - minimum) * (170 / contrast), 0, 255).astype(np.uint8)
    threshold = minimum + (cv2.threshold(quantized, 0, 1, cv2.THRESH_OTSU)[0] + 1) * contrast / 170
    return IntensityStatistics(
        median, contrast, ((low + high) / 2 - median) / contrast, (threshold - median) / contrast
    )


def apply_filter_bank(pyramid: dict[int, Array], *, include_texture: bool) -> FeatureMaps:
    """Return the background and Gaussian maps, and if `include_texture` the derivative and morphology maps.

    `pyramid` is the result of `build_pyramid` for values from -3 to 3.
    """
    background = _estimate_background(pyramid[MAX_FEATURE_STRIDE])
    maps = FeatureMaps(background=FeatureMap(MAX_FEATURE_STRIDE, background))
    for sigma, stride in _STRIDE_BY_SIGMA.items():
        if include_texture or sigma in INTENSITY_SIGMAS:
            maps[f"blur {sigma}"] = FeatureMap(stride, apply_gaussian_blur(pyramid[stride], sigma / stride))
    if include_texture:
        maps["unfiltered"] = FeatureMap(1, pyramid[1])
        maps.update(_iter_derivative_maps(maps))
        maps.update(_iter_morphology_maps(maps["blur 1"].values))
    return maps


def build_pyramid(values: Array) -> dict[int, Array]:
    """Return `values` downsampled by each power of two up to `MAX_FEATURE_STRIDE`, keyed by that stride."""
    pyramid = {1: values}
    while (stride := max(pyramid)) < MAX_FEATURE_STRIDE:
        pyramid[2 * stride] = downsample_plane(pyramid[stride], 2)
    return pyramid


def compute_filter_medians(maps: FeatureMaps, pyramid: dict[int, Array]) -> dict[str, float]:
    """Return the median absolute deviation from the background and, if `maps` has it, median edge energy."""
    residuals = pyramid[4] - cv2.resize(maps["background"].values, pyramid[4].shape[::-1])
    medians = {"deviation": compute_quantiles(np.abs(subsample_plane(residuals)), 0.5)[0] + 0.005}
    if "edges 4" in maps:
        medians["edges"] = compute_quantiles(subsample_plane(maps["edges 4"].values), 0.5)[0]
    return medians


@jit_kernel
def compute_barrier_distance(values: Array) -> Array:
    """Return the minimum range of `values` on any path from the border, by raster scans (Zhang et al. 2015).

    It is high inside a specimen of either polarity.
    """
    height, width = values.shape
    path_minima, path_maxima = values.copy(), values.copy()
    distance = np.zeros_like(values)
    distance[1:-1, 1:-1] = np.inf
    for scan in range(2 * _RASTER_SCAN_PAIRS):
        direction = 1 - 2 * (scan % 2)
        for row_offset in range(1, height - 1):
            row = row_offset if direction > 0 else height - 1 - row_offset
            for column_offset in range(1, width - 1):
                column = column_offset if direction > 0 else width - 1 - column_offset
                for neighbor in ((row - direction, column), (row, column - direction)):
                    low = min(path_minima[neighbor], values[row, column])
                    high = max(path_maxima[neighbor], values[row, column])
                    if high - low < distance[row, column]:
                        distance[row, column] = high - low
                        path_minima[row, column], path_maxima[row, column] = low, high
    return distance


def _estimate_background(values: Array) -> Array:
    """Median-filter `values`. OpenCV's fast filter needs uint8, so they are companded by a square root."""
    companded = np.rint(127.5 + 127.5 * np.sign(values) * np.sqrt(np.abs(values) / 3)).astype(np.uint8)
    radius = _BACKGROUND_KERNEL_SIZE // 2
    padded = cv2.copyMakeBorder(companded, *[radius] * 4, cv2.BORDER_REFLECT)
    filtered = cv2.medianBlur(padded, _BACKGROUND_KERNEL_SIZE)[radius:-radius, radius:-radius]
    median = filtered / np.float32(127.5) - 1
    return 3 * median * np.abs(median)


def _iter_derivative_maps(maps: FeatureMaps) -> Iterator[tuple[str, FeatureMap]]:
    """Yield the gradient magnitude and Hessian eigenvalues of the Gaussian `maps`, and the edge energy."""
    for sigma in DERIVATIVE_SIGMAS:
        stride, blurred = maps[f"blur {sigma}"]
        padded = cv2.copyMakeBorder(blurred, 1, 1, 1, 1, cv2.BORDER_REFLECT)
        derivatives = _compute_gradient_and_hessian(padded, np.float32(sigma / stride))
        for name, values in zip(DERIVATIVE_NAMES, derivatives, strict=True):
            yield f"{name} {sigma}", FeatureMap(stride, values)
        if sigma == 1:
            yield from _iter_edge_energy_maps(derivatives[0])


def _iter_edge_energy_maps(gradient_magnitude: Array) -> Iterator[tuple[str, FeatureMap]]:
    pyramid = build_pyramid(gradient_magnitude)
    for sigma in (2, 4, 8, 16, 32):
        stride = max(2, sigma // 2)
        energy = apply_gaussian_blur(pyramid[stride], sigma / stride)
        yield f"edges {sigma}", FeatureMap(stride, np.log(energy + 0.001))


@jit_kernel
def _compute_gradient_and_hessian(padded: Array, sigma: np.float32) -> Array:
    """Return the `DERIVATIVE_NAMES` of a plane that is padded by one pixel, scale-normalized by `sigma`."""
    height, width = padded.shape[0] - 2, padded.shape[1] - 2
    result = np.empty((3, height, width), np.float32)
    gradient_scale, hessian_scale = sigma / np.float32(2), sigma * sigma / np.float32(2)
    for row in range(height):
        above, center, below = padded[row], padded[row + 1], padded[row + 2]
        gradient, max_eigenvalue, min_eigenvalue = result[0, row], result[1, row], result[2, row]
        for x in range(width):
            dx, dy = center[x + 2] - center[x], below[x + 1] - above[x + 1]
            gradient[x] = gradient_scale * np.sqrt(dx * dx + dy * dy)
        for x in range(width):
            doubled = center[x + 1] + center[x + 1]
            dxx, dyy = center[x] + center[x + 2] - doubled, above[x + 1] + below[x + 1] - doubled
            doubled_dxy = np.float32(0.5) * (below[x + 2] - below[x] - above[x + 2] + above[x])
            eigengap = np.sqrt((dxx - dyy) * (dxx - dyy) + doubled_dxy * doubled_dxy)
            max_eigenvalue[x] = hessian_scale * (dxx + dyy + eigengap)
            min_eigenvalue[x] = hessian_scale * (dxx + dyy - eigengap)
    return result


def _iter_morphology_maps(blurred: Array) -> Iterator[tuple[str, FeatureMap]]:
    """Yield the erosion, dilation, opening and closing of `blurred` for each window size."""
    for window_size, stride in STRIDE_BY_WINDOW_SIZE.items():
        footprint = np.ones((window_size // stride | 1,) * 2, np.uint8)
        values = downsample_plane(blurred, stride)
        eroded, dilated = cv2.erode(values, footprint), cv2.dilate(values, footprint)
        yield f"erosion {window_size}", FeatureMap(stride, eroded)
        yield f"dilation {window_size}", FeatureMap(stride, dilated)
        yield f"opening {window_size}", FeatureMap(stride, cv2.dilate(eroded, footprint))
        yield f"closing {window_size}", FeatureMap(stride, cv2.erode(dilated, footprint))
