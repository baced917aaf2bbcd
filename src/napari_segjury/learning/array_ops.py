"""Resampling, blurring and quantiles of float planes."""

from collections.abc import Iterable

import cv2
import numpy as np

from .._utils.types import Array, Shape

_STATISTICS_SAMPLE_COUNT = 40_000


def downsample_plane(values: Array, scale: float) -> Array:
    """Return `values` as float32, with `scale` input pixels per output pixel along each axis.

    The output is aligned with the top left corner. The bottom and right edges are padded by replication.
    """
    values = values.astype(np.float32, copy=False)
    if scale == 1:
        return values
    height, width = (int(np.ceil(size / scale)) for size in values.shape[:2])
    bottom_padding = int(np.ceil(height * scale)) - values.shape[0]
    right_padding = int(np.ceil(width * scale)) - values.shape[1]
    if bottom_padding or right_padding:
        values = cv2.copyMakeBorder(values, 0, bottom_padding, 0, right_padding, cv2.BORDER_REPLICATE)
    interpolation = cv2.INTER_AREA if scale > 1 else cv2.INTER_LINEAR
    return cv2.resize(values, None, fx=1 / scale, fy=1 / scale, interpolation=interpolation)[:height, :width]


def upsample_plane(values: Array, scale: float, shape: Shape) -> Array:
    """Invert `downsample_plane` by bilinear interpolation, and crop the result to `shape`."""
    if scale != 1:
        values = cv2.resize(values, None, fx=scale, fy=scale, interpolation=cv2.INTER_LINEAR)
    return values[: shape[0], : shape[1]]


def upsample_labels(labels: Array, scale: float, shape: Shape) -> Array:
    """Repeat each label `scale` times along both axes and crop to `shape`. `scale` must be an integer."""
    return labels.repeat(int(scale), axis=0).repeat(int(scale), axis=1)[: shape[0], : shape[1]]


def find_likeliest_classes(probabilities: Iterable[Array], scale: float, shape: Shape) -> Array:
    """Return the index of the highest of `probabilities`, upsampling one at a time to limit memory."""
    indices, max_probabilities = np.zeros(shape, np.uint8), np.zeros(shape, np.float32)
    for index, probability in enumerate(probabilities):
        probability = upsample_plane(probability.astype(np.float32, copy=False), scale, shape)
        indices[probability > max_probabilities] = index
        np.maximum(max_probabilities, probability, out=max_probabilities)
    return indices


def resize_plane(values: Array, shape: Shape) -> Array:
    """Resize ``(Y, X)`` or ``(Y, X, C)`` float `values` to the spatial `shape`."""
    if values.ndim == 3:  # INTER_AREA supports at most four channels
        return np.stack([resize_plane(channel, shape) for channel in np.moveaxis(values, -1, 0)], axis=-1)
    interpolation = cv2.INTER_AREA if shape[0] < len(values) else cv2.INTER_CUBIC
    return cv2.resize(values, shape[::-1], interpolation=interpolation)


def subsample_plane(values: Array) -> Array:
    """Return a regular subsample of `values` that is large enough to estimate statistics."""
    stride = max(1, int(np.sqrt(values.size / _STATISTICS_SAMPLE_COUNT)))
    return np.ascontiguousarray(values[::stride, ::stride])


def apply_gaussian_blur(values: Array, sigma: float) -> Array:
    """Blur `values` with a Gaussian kernel of `sigma` pixels, truncated at 3 `sigma`."""
    kernel_size = 2 * int(np.ceil(3 * sigma)) + 1
    return cv2.GaussianBlur(values, (kernel_size, kernel_size), sigma, borderType=cv2.BORDER_REFLECT)


def compute_magnitude(x: Array, y: Array) -> Array:
    """Return the norm of ``(x, y)``. The rounding of ``cv2.magnitude`` depends on memory alignment."""
    return np.sqrt(x * x + y * y)


def compute_quantiles(values: Array, *fractions: float) -> list[float]:
    """Return ``np.quantile(values, fractions)``, by a vectorized sort, which is several times faster."""
    sorted_values = np.sort(values, axis=None)
    ranks = np.array(fractions) * (sorted_values.size - 1)
    low, high = sorted_values[np.floor(ranks).astype(int)], sorted_values[np.ceil(ranks).astype(int)]
    return (low + (high - low) * (ranks % 1)).tolist()
