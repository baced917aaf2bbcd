"""The working image: a part of a layer at some resolution, read on demand and off the UI thread."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from .._utils.errors import InputError
from .._utils.parallel import OnceCache
from .._utils.types import Array, Mask, Shape
from ..evaluation.overlays import Thumbnail
from ..image.image import Image
from ..image.label_image import LabelImage
from ..image.preprocessing import Preprocessing
from ..methods.segmenter import Segmenter
from ..methods.step import FeatureCache
from ..options import Channel

Point = Sequence[float] | Array

DEFAULT_WORKING_PIXELS = 4_000_000
"""The pixel count to which a pyramid is downsampled by default, so that all methods finish in seconds."""
_MAX_PLANE_PIXELS = 64_000_000  # the most expensive methods need about 100 bytes per pixel
_MAX_STACK_PIXELS = 500_000_000
_LEVEL_FACTOR_TOLERANCE = 1.02  # odd sizes make a level's factor deviate from its nominal value
_ROUNDING_TOLERANCE = 1e-6
_AFFINE_BATCH_PIXELS = 1_000_000
_RESIZABLE_DTYPES = (np.uint8, np.uint16, np.int16, np.float32, np.float64)

NO_IMAGE_MESSAGE = "There is no image. Open one, or try File ▸ Open Sample ▸ segjury."
GALLERY_THUMBNAIL_SIZE = 240


@dataclass(frozen=True)
class AxisRange:
    """``count`` working pixels along one axis, each ``step`` layer pixels long, from the edge ``start``.

    With ``is_fixed`` it selects a single plane, and is not an axis of the working image.
    """

    start: float
    step: float
    count: int
    is_fixed: bool = False

    @property
    def stop(self) -> float:
        return self.start + self.step * self.count

    @property
    def first_center(self) -> float:
        return self.start + (self.step - 1) / 2

    def get_nearest_indices(self) -> Array:
        """Return the index of the layer pixel at the center of each working pixel."""
        centers = self.start + (np.arange(self.count) + 0.5) * self.step
        return np.floor(centers + _ROUNDING_TOLERANCE).astype(np.intp)


@dataclass(frozen=True)
class SamplingGrid:
    """One `AxisRange` per axis of a layer, in the pixels of its finest pyramid level."""

    axis_ranges: tuple[AxisRange, ...]

    @classmethod
    def from_shape(cls, shape: Shape) -> SamplingGrid:
        return cls(tuple(AxisRange(0, 1, size) for size in shape))

    @property
    def axes(self) -> list[int]:
        """The layer axes that the working image has."""
        return [axis for axis, axis_range in enumerate(self.axis_ranges) if not axis_range.is_fixed]

    @property
    def spatial_shape(self) -> Shape:
        return tuple(self.axis_ranges[axis].count for axis in self.axes)

    @property
    def layer_shape(self) -> Shape:
        """The shape of a result as a layer, with length 1 along the fixed axes."""
        return tuple(axis_range.count for axis_range in self.axis_ranges)

    @property
    def downsample(self) -> float:
        return self.axis_ranges[self.axes[-1] if self.axes else -1].step

    def select_plane(self, axis: int, index: int) -> SamplingGrid:
        return self._replace_axis_range(axis, AxisRange(index, 1, 1, is_fixed=True))

    def crop_to_corners(self, low: Point, high: Point) -> SamplingGrid:
        """Crop the last two working axes to the box between the pixel centers ``low`` and ``high``."""
        cropped = self
        for axis in self.axes[-2:]:
            axis_range = self.axis_ranges[axis]
            start = max(math.floor(low[axis] + 0.5), round(axis_range.start))
            stop = min(math.ceil(high[axis] + 0.5), round(axis_range.stop))
            if stop <= start:
                raise InputError("The chosen area lies outside the image. Move it onto the image.")
            cropped = cropped._replace_axis_range(axis, AxisRange(start, 1, stop - start))
        return cropped

    def downsample_by(self, factor: float) -> SamplingGrid:
        """Return the same area with ``factor`` times fewer pixels along the last two working axes."""
        downsampled = self
        for axis in self.axes[-2:]:
            axis_range = self.axis_ranges[axis]
            count = max(round(axis_range.count / factor), 1)
            step = axis_range.step * axis_range.count / count
            downsampled = downsampled._replace_axis_range(axis, AxisRange(axis_range.start, step, count))
        return downsampled

    def choose_default_downsample(self, level_factors: Sequence[float]) -> float:
        """Return a factor that leaves at most `DEFAULT_WORKING_PIXELS`, preferring ``level_factors``."""
        min_factor = math.sqrt(math.prod(self.spatial_shape[-2:]) / DEFAULT_WORKING_PIXELS)
        level_factor = min((factor for factor in level_factors if factor >= min_factor), default=math.inf)
        # Scanners skip levels, and a much coarser level loses detail that an intermediate factor keeps.
        return level_factor if level_factor <= max(2 * min_factor, 1) else float(math.ceil(min_factor))

    def to_matrix(self) -> Array:
        """Return the affine matrix from the coordinates of a result layer to those of the sampled layer."""
        origin, steps = get_origin_and_steps(self.axis_ranges)
        matrix = np.diag([*steps, 1.0])
        matrix[:-1, -1] = origin
        return matrix

    def apply_transform(self, matrix: Array) -> SamplingGrid | AffineGrid:
        """Return the working pixels in the coordinates of another layer.

        The affine ``matrix`` maps pixel centers along the last axes of this grid to those of that layer. The
        other axes must be fixed.
        """
        linear, offsets = matrix[:-1, :-1], matrix[:-1, -1]
        axis_ranges, scales = self.axis_ranges[-len(linear) :], np.diag(linear)
        if np.allclose(linear, np.diag(scales), rtol=0, atol=1e-9):
            return SamplingGrid(
                tuple(
                    replace(
                        axis_range,
                        start=float((axis_range.start - 0.5) * scale + offset + 0.5),
                        step=float(axis_range.step * scale),
                    )
                    for axis_range, scale, offset in zip(axis_ranges, scales, offsets, strict=True)
                )
            )
        origin, steps = get_origin_and_steps(axis_ranges)
        step_vectors = (linear * steps).T[[not axis_range.is_fixed for axis_range in axis_ranges]]
        return AffineGrid(
            tuple(linear @ origin + offsets), tuple(map(tuple, step_vectors)), self.spatial_shape
        )

    def prepend_axes(self, count: int) -> SamplingGrid:
        """Return the grid for a layer with ``count`` more leading axes, each of length 1."""
        return SamplingGrid((AxisRange(0, 1, 1, is_fixed=True),) * count + self.axis_ranges)

    def overlaps_layer(self, layer_shape: Shape) -> bool:
        end_indices = (axis_range.get_nearest_indices()[[0, -1]] for axis_range in self.axis_ranges)
        return all(
            pair.min() < size and pair.max() >= 0 for pair, size in zip(end_indices, layer_shape, strict=True)
        )

    def check_size(self) -> None:
        if is_too_large(self.spatial_shape):
            shape_text = " × ".join(f"{size:,}" for size in self.spatial_shape)
            raise InputError(
                f"{shape_text} pixels are too many to compare methods on. Under Settings, "
                "choose a smaller area or a lower resolution. A recipe can then be applied to all of it."
            )

    def read_pixels(self, levels: Sequence[Any]) -> Array:
        """Return the working pixels, area-averaged from the coarsest of ``levels`` that is fine enough."""
        level, level_grid = self._select_pyramid_level(levels)
        block = np.asarray(level[tuple(map(_to_array_index, level_grid.axis_ranges))])
        ndim = len(self.axes)
        if block.shape[:ndim] == self.spatial_shape:
            return block
        planes = block.reshape(-1, *block.shape[ndim - 2 :])
        resized_planes = [_resize_plane(plane, self.spatial_shape[-2:]) for plane in planes]
        return np.stack(resized_planes).reshape(*self.spatial_shape, *block.shape[ndim:])

    def read_labels(self, levels: Sequence[Any]) -> tuple[Array, Mask | None]:
        """Return a nearest-neighbor copy, and the mask of working pixels inside the layer (None for all)."""
        level, level_grid = self._select_pyramid_level(levels)
        nearest_indices = [axis_range.get_nearest_indices() for axis_range in level_grid.axis_ranges]
        indices_and_sizes = list(zip(nearest_indices, level.shape, strict=False))
        in_bounds = [(indices >= 0) & (indices < size) for indices, size in indices_and_sizes]
        clipped_indices = [np.clip(indices, 0, size - 1) for indices, size in indices_and_sizes]
        bounding_box = tuple(slice(int(indices.min()), int(indices.max()) + 1) for indices in clipped_indices)
        block = np.array(level[bounding_box])
        for axis, indices in enumerate(clipped_indices):
            if not np.array_equal(indices - indices.min(), np.arange(block.shape[axis])):
                block = block.take(indices - indices.min(), axis=axis)
        block = block.reshape(*self.spatial_shape, *block.shape[len(self.axis_ranges) :])
        if all(axis_mask.all() for axis_mask in in_bounds):
            return block, None
        coverage_mask = np.zeros(self.layer_shape, bool)
        coverage_mask[np.ix_(*in_bounds)] = True
        return block, coverage_mask.reshape(self.spatial_shape)

    def _select_pyramid_level(self, levels: Sequence[Any]) -> tuple[Any, SamplingGrid]:
        """Return the coarsest of ``levels`` that is fine enough, and this grid in that level's pixels."""
        for level in reversed(levels):
            factors = [full_size / size for full_size, size in zip(levels[0].shape, level.shape, strict=True)]
            ranges_and_factors = list(zip(self.axis_ranges, factors, strict=False))
            if level is levels[0] or all(
                factor <= max(abs(axis_range.step), 1) * _LEVEL_FACTOR_TOLERANCE
                for axis_range, factor in ranges_and_factors
            ):
                break
        level_ranges = (
            replace(axis_range, start=axis_range.start / factor, step=axis_range.step / factor)
            for axis_range, factor in ranges_and_factors
        )
        return level, SamplingGrid(tuple(level_ranges))

    def _replace_axis_range(self, axis: int, axis_range: AxisRange) -> SamplingGrid:
        return SamplingGrid((*self.axis_ranges[:axis], axis_range, *self.axis_ranges[axis + 1 :]))


@dataclass(frozen=True)
class AffineGrid:
    """The working pixels in a layer that is rotated or sheared relative to the image.

    ``origin`` is the center of the first working pixel, and ``step_vectors`` has the displacement per pixel
    along each axis of ``spatial_shape``. Both are in the pixels of the layer's finest pyramid level.
    """

    origin: tuple[float, ...]
    step_vectors: tuple[tuple[float, ...], ...]
    spatial_shape: Shape

    def prepend_axes(self, count: int) -> AffineGrid:
        """Return the grid for a layer with ``count`` more leading axes, each of length 1."""
        origin, *step_vectors = ((0.0,) * count + vector for vector in (self.origin, *self.step_vectors))
        return AffineGrid(origin, tuple(step_vectors), self.spatial_shape)

    def overlaps_layer(self, layer_shape: Shape) -> bool:
        """Return whether the bounding box of the grid intersects the layer."""
        low, high = self._compute_bounds()
        return bool((low < layer_shape).all() and (high >= 0).all())

    def read_labels(self, levels: Sequence[Any]) -> tuple[Array, Mask | None]:
        """Like `SamplingGrid.read_labels`. Only the bounding box of the grid is read."""
        ndim, step_vectors = len(self.origin), np.array(self.step_vectors)
        max_factor = max(np.linalg.norm(step_vectors[-2:], axis=1).min(), 1) * _LEVEL_FACTOR_TOLERANCE
        level, factors = next(
            (level, factors)
            for level in reversed(levels)
            if (factors := np.divide(levels[0].shape, level.shape)[:ndim]).max() <= max_factor
        )
        sizes = np.array(level.shape[:ndim])
        low, high = (
            np.clip(bound // factors, 0, sizes - 1).astype(np.intp) for bound in self._compute_bounds()
        )
        block = np.asarray(level[tuple(map(slice, low, high + 1, strict=True))])
        values = np.empty(self.spatial_shape + block.shape[ndim:], block.dtype)
        coverage_mask = np.empty(self.spatial_shape, bool)
        height, width = self.spatial_shape[-2:]
        row_count = max(_AFFINE_BATCH_PIXELS // width, 1)
        for index, top in product(np.ndindex(self.spatial_shape[:-2]), range(0, height, row_count)):
            rows, columns = np.ogrid[top : min(top + row_count, height), :width]
            plane_origin = self._edge_origin + np.array(index) @ step_vectors[:-2]
            indices = [
                np.floor((start + rows * row_step + columns * column_step) / factor).astype(np.intp)
                for start, row_step, column_step, factor in zip(
                    plane_origin, *step_vectors[-2:], factors, strict=True
                )
            ]
            batch = (*index, slice(top, top + row_count))
            coverage_mask[batch] = np.logical_and.reduce(
                [(indices[axis] >= 0) & (indices[axis] < sizes[axis]) for axis in range(ndim)]
            )
            values[batch] = block[
                tuple(np.clip(indices[axis], low[axis], high[axis]) - low[axis] for axis in range(ndim))
            ]
        return values, None if coverage_mask.all() else coverage_mask

    @property
    def _edge_origin(self) -> Array:
        """``origin`` in coordinates whose floor is the index of the nearest pixel."""
        return np.array(self.origin) + 0.5 + _ROUNDING_TOLERANCE

    def _compute_bounds(self) -> tuple[Array, Array]:
        extents = np.array(self.step_vectors) * (np.array(self.spatial_shape)[:, None] - 1)
        return (
            self._edge_origin + np.minimum(extents, 0).sum(axis=0),
            self._edge_origin + np.maximum(extents, 0).sum(axis=0),
        )


def is_too_large(shape: Shape) -> bool:
    return math.prod(shape[-2:]) > _MAX_PLANE_PIXELS or math.prod(shape) > _MAX_STACK_PIXELS


def get_origin_and_steps(axis_ranges: Sequence[AxisRange]) -> Array:
    """Return two rows: the layer coordinates of the first working pixel's center, and the step per axis."""
    return np.array([[axis_range.first_center, axis_range.step] for axis_range in axis_ranges]).T


def _to_array_index(axis_range: AxisRange) -> int | slice:
    start = math.floor(axis_range.start + 0.5)
    return start if axis_range.is_fixed else slice(start, max(math.floor(axis_range.stop + 0.5), start + 1))


def _resize_plane(plane: Array, shape: Shape) -> Array:
    values = plane if plane.dtype in _RESIZABLE_DTYPES else plane.astype(np.float64)
    return cv2.resize(np.ascontiguousarray(values), shape[::-1], interpolation=cv2.INTER_AREA)


@dataclass(eq=False, kw_only=True)
class WorkingImage:
    """The part of a layer that is segmented and scored.

    Attributes
    ----------
    key
        Equal for equal pixels and axes.
    read_image
        None if there is no image, and only masks are compared.
    channel
        The selected channels of a multichannel image that is not RGB.
    axes
        The type of each axis of ``spatial_shape``, as in `Image`.
    spacing, unit
        The pixel size for distance metrics, along each axis but time, and its unit.
    spacing_um
        The pixel size in µm along the last axes, or None if unknown.
    downsample
        The number of pixels of the layer's finest level per working pixel.
    """

    name: str
    key: Hashable
    spatial_shape: Shape
    read_image: Callable[[], Image] | None
    channel: Channel = None
    axes: str | None = None
    spacing: tuple[float, ...] | None = None
    unit: str = "px"
    spacing_um: tuple[float, ...] | None = None
    downsample: float = 1.0
    path: Path | None = None
    _cache: OnceCache = field(default_factory=OnceCache, init=False)
    _latest_feature_cache: tuple[Preprocessing, FeatureCache] | None = field(default=None, init=False)

    @property
    def image(self) -> Image:
        if self.read_image is None:
            raise InputError(NO_IMAGE_MESSAGE)
        return self._cache.get_or_compute("image", self.read_image)

    @property
    def thumbnail(self) -> Thumbnail:
        """The background of the gallery's outlines."""
        return self._cache.get_or_compute("thumbnail", lambda: self.render_thumbnail(GALLERY_THUMBNAIL_SIZE))

    def render_thumbnail(self, size: int) -> Thumbnail:
        image = self.image if self.read_image else None
        return Thumbnail.from_image(image, self.spatial_shape, size, self.channel)

    def attach_geometry(self, label_image: LabelImage) -> LabelImage:
        """Return ``label_image`` with the axes and the µm spacing of this image."""
        return replace(label_image, spacing=self.spacing_um, axes=self.axes or label_image.axes)

    def get_feature_cache(self, preprocessing: Preprocessing) -> FeatureCache:
        """Return the cache for ``preprocessing``. Only the latest is kept, or a slider would fill memory."""
        entry = self._latest_feature_cache
        if entry is None or entry[0] != preprocessing:
            entry = self._latest_feature_cache = preprocessing, FeatureCache()
        return entry[1]

    def get_segmenter(self, preprocessing: Preprocessing) -> Segmenter:
        return Segmenter(self.image, self.get_feature_cache(preprocessing))
