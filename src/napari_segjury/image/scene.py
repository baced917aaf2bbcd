"""A downsampled view of an image, and its scene type: what a guess without a ground truth can assume."""

import math
from functools import cached_property
from typing import Literal

import cv2
import numpy as np

from .._utils.types import Array, Mask
from ..options import Channel
from .color import DERIVED_CHANNELS
from .illumination import exclude_out_of_field
from .image import Image
from .preprocessed_image import PreprocessedImage
from .preprocessing import select_channel, smooth_pixels

SceneType = Literal["sparse", "packed", "stained"]
"""Objects on a smooth background; structure everywhere, also on the border; or tissue with stained nuclei."""

_MAX_PIXELS = 100_000
_MAX_PLANES = 5
_STAIN_CHANNELS = ("haematoxylin", "eosin", "DAB")

_MIN_PACKED_GRADIENT_RATIO = 0.14  # of the lower quartile to the 99th percentile
_MIN_PACKED_COARSE_GRADIENT_RATIO = 0.17  # of the median to the maximum
_COARSE_SIGMA = 2.5

_MAX_DATA_BAR_FRACTION = 0.25  # of the height
_MIN_DATA_BAR_STEP = 10  # gray levels, in 90% of the columns
_DATA_BAR_MARGIN = 3  # rows, which the bar's edge reaches after smoothing

_MIN_BRIGHTFIELD_MEDIAN = 100
_MIN_GREEN_DENSITY, _MAX_BLUE_DENSITY = 0.55, 0.56  # of a unit vector; 0.577 each is gray
_NUCLEUS_QUANTILE = 0.9
_GRID_SIZE = 8
_MIN_NUCLEUS_FRACTION = 0.02  # of a grid cell
_MIN_OCCUPIED_CELL_FRACTION = 0.65


class Scene:
    """Up to five planes of ``channel`` in ``image``, each downsampled to about 100,000 pixels.

    Attributes
    ----------
    pixels
        ``(plane, y, x, channel)`` float32 values from 0 to 255.
    field_mask
        ``(plane, y, x)``: False for padding, the outside of a well, a microscope's data bar and NaN.
    """

    def __init__(self, image: Image, channel: Channel = None) -> None:
        self.spatial_shape = image.spatial_shape
        height, width = self.spatial_shape[-2:]
        self._stride = min(height, width, max(1, round(math.sqrt(height * width / _MAX_PIXELS))))
        indices = list(np.ndindex(self.spatial_shape[:-2]))
        positions = (np.arange(_MAX_PLANES) + 0.5) * len(indices) / _MAX_PLANES
        self._plane_indices = np.unique(positions.astype(int))
        self._is_stain_channel = image.is_rgb and channel in _STAIN_CHANNELS
        self._is_true_color = image.is_rgb and channel in (None, "colour")
        if channel is None and image.channels and not image.is_rgb:
            channel = tuple(range(len(image.channels)))
        planes = (image.get_subimage(indices[index]) for index in self._plane_indices)
        pixels, field_masks = zip(*(self._downsample_plane(plane, channel) for plane in planes), strict=True)
        self.pixels, self.field_mask = np.array(pixels), np.array(field_masks)
        if not self.field_mask.any():
            self.field_mask[:] = True

    def subsample_labels(self, labels: Array) -> Mask:
        """Return the foreground of ``labels``, which have `spatial_shape`, at the positions of `pixels`."""
        planes = self._subsample(labels.reshape(-1, *self.spatial_shape[-2:]))
        selected = planes if len(planes) == len(self._plane_indices) else planes[self._plane_indices]
        return np.ascontiguousarray(selected, bool)

    @cached_property
    def gradient(self) -> Array:
        """The gradient magnitude relative to its 99th percentile. Outside the field it is the median."""
        return self._compute_gradient(self.pixels)

    @cached_property
    def local_gradient(self) -> Array:
        """The mean of `gradient` around each pixel."""
        return _average_locally(self.gradient)

    @cached_property
    def stain(self) -> Array:
        """The selected stain channel, or else the haematoxylin of an RGB image."""
        if self._is_stain_channel:
            return self.pixels[..., 0]
        return DERIVED_CHANNELS["haematoxylin"](self.pixels.astype(np.uint8))

    @cached_property
    def scene_type(self) -> SceneType:
        is_packed = self._lacks_smooth_background()
        if self._is_stain_channel or (self._is_true_color and self._has_stained_nuclei(is_packed=is_packed)):
            return "stained"
        return "packed" if is_packed else "sparse"

    def _subsample(self, planes: Array) -> Array:
        """Return the central pixel of each complete block of the last two axes."""
        stride = self._stride
        rows, columns = (slice(stride // 2, size // stride * stride, stride) for size in planes.shape[-2:])
        return planes[..., rows, columns]

    def _downsample_plane(self, plane: Image, channel: Channel) -> tuple[Array, Mask]:
        pixels, is_color = select_channel(plane, channel)
        preprocessed = PreprocessedImage(pixels, is_color=is_color)
        values = preprocessed.channels8
        # Padding is recognized by its exact value, which averaging would blur at its edge.
        samples = np.moveaxis(self._subsample(np.moveaxis(values, -1, 0)), 0, -1)
        field_mask = exclude_out_of_field(PreprocessedImage.from_channels(samples.copy())).valid_mask
        height, width = samples.shape[:2]
        if field_mask is None:
            field_mask = np.ones((height, width), bool)
        field_mask = field_mask & (np.arange(height) < _find_data_bar(samples[..., 0]))[:, None]
        if preprocessed.valid_mask is not None:
            field_mask = field_mask & self._subsample(preprocessed.valid_mask)
        blocks = values[: height * self._stride, : width * self._stride]
        means = cv2.resize(blocks, (width, height), interpolation=cv2.INTER_AREA)
        return np.atleast_3d(smooth_pixels(means.astype(np.float32), 0.7)), field_mask

    def _compute_gradient(self, pixels: Array) -> Array:
        def compute_magnitude(plane: Array) -> Array:
            squares = cv2.Sobel(plane, -1, 1, 0) ** 2 + cv2.Sobel(plane, -1, 0, 1) ** 2
            return np.sqrt(np.einsum("yxc->yx", np.atleast_3d(squares)))

        gradient = np.array([compute_magnitude(plane) for plane in pixels])
        median, maximum = np.quantile(gradient[self.field_mask], [0.5, 0.99]).tolist()
        return np.where(self.field_mask, gradient, median) / max(maximum, 0.1)

    def _lacks_smooth_background(self) -> bool:
        """Return whether less than a quarter of the field is smooth."""
        if np.quantile(self.local_gradient[self.field_mask], 0.25) < _MIN_PACKED_GRADIENT_RATIO:
            return False
        # At a coarser scale, even a single object stands out from noise, but nothing does from tissue.
        coarse_pixels = np.array([smooth_pixels(plane, _COARSE_SIGMA) for plane in self.pixels])
        coarse_gradient = _average_locally(self._compute_gradient(coarse_pixels))[self.field_mask]
        return bool(np.median(coarse_gradient) > _MIN_PACKED_COARSE_GRADIENT_RATIO * coarse_gradient.max())

    def _has_stained_nuclei(self, *, is_packed: bool) -> bool:
        """Return whether this is brightfield, with blue or purple structures throughout the field."""
        if np.median(self.pixels[:, ::4, ::4].max(axis=-1)) < _MIN_BRIGHTFIELD_MEDIAN:
            return False
        is_nucleus = self.stain > np.quantile(self.stain[self.field_mask], _NUCLEUS_QUANTILE)
        is_nucleus &= self.field_mask
        if not is_nucleus.any():
            return False
        density = -np.log10(np.maximum(self.pixels[is_nucleus], 1) / 256).mean(axis=0)
        _, green_density, blue_density = density / np.linalg.norm(density)
        if green_density < _MIN_GREEN_DENSITY or blue_density > _MAX_BLUE_DENSITY:
            return False
        cell_fractions = cv2.resize(
            is_nucleus.mean(axis=0), (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA
        )
        return is_packed or bool(
            (cell_fractions > _MIN_NUCLEUS_FRACTION).mean() > _MIN_OCCUPIED_CELL_FRACTION
        )


def _find_data_bar(plane: Array) -> int:
    """Return the first row of a black or white bar across the bottom of uint8 ``plane``, or its height."""
    height = len(plane)
    first_row = height - int(_MAX_DATA_BAR_FRACTION * height)
    rows = plane[first_row:].astype(np.int16)
    has_step = (np.abs(rows[2:] - rows[:-2]) > _MIN_DATA_BAR_STEP).mean(axis=1) > 0.9
    for row in np.flatnonzero(has_step):
        bar = rows[row + 2 :]
        if (np.minimum(bar, 255 - bar) < 3 * _MIN_DATA_BAR_STEP).mean() > 0.6:
            return int(first_row + row) - _DATA_BAR_MARGIN
    return height


def _average_locally(planes: Array) -> Array:
    return np.array([smooth_pixels(plane, 3) for plane in planes])
