"""Reading a slide in blocks without its unscanned area, and running a job on each block.

Clipped background is constant too, so stored pixels count as padding only if their boundary consists of
straight rows and columns, and the remaining area is more than flat objects.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np

from ..._utils.cluster import WorkerPool
from ..._utils.parallel import map_unordered
from ..._utils.types import Array, Mask, Shape
from ...image.components import label_components
from ...image.illumination import is_rectilinear
from ...image.image import Image
from ...image.label_image import compute_nearest_indices
from ...image.tiling import PixelWindow
from ...io.slide_writer import CompressedBlock, SpooledPlane, SpoolFile
from ...io.slides import SlideLevelView
from ...methods.step import Step
from ...recipe.channels import ChannelNames, convert_channels

_OPENING_RADIUS = 2  # removes background pixels that equal the padding by chance
_COARSE_MARGIN = 4  # overview pixels
_JPEG_BLOCK_SIZE = 16
_MAX_JPEG_ERROR = 40  # gray levels
_MIN_UINT8_CONTRAST = 4  # between padding and background
_MIN_INTERIOR_AREA_FRACTION = 0.002
_MAX_FRACTION_BESIDE_NOISE = 0.6
_MIN_VARIANCE_RATIO = 1.5  # of the total variance to that between neighbors, which is 1 for white noise
_BOUNDARY_WINDOW_SIZE = 128
_BOUNDARY_WINDOW_COUNT = 12

BLOCK_SIZE = 2048
MAX_UNTILED_PIXELS = 16_000_000
"""A slide of up to this many pixels at the working resolution is a single block."""


class _StoredPadding(NamedTuple):
    """The pixel value of padding in all channels, and the deviation that lossy compression causes."""

    value: float
    tolerance: float = 0

    def match_pixels(self, pixels: Array) -> Mask:
        channels = np.moveaxis(pixels.reshape(*pixels.shape[:2], -1), -1, 0)
        if self.value:
            is_equal = np.logical_and.reduce(channels >= self.value - self.tolerance)
        else:
            is_equal = np.logical_and.reduce(channels <= self.tolerance if self.tolerance else channels == 0)
        return _dilate_mask(~_dilate_mask(~is_equal, _OPENING_RADIUS), _OPENING_RADIUS)


@dataclass(frozen=True, eq=False)
class SlidePadding:
    """The padding of a slide, at any resolution. Picklable.

    Attributes
    ----------
    coarse_mask
        The pixels of an overview that are in or near padding.
    stored_paddings
        The pixel values that are padding within ``coarse_mask``.
    background
        The median pixel along the boundary of the scanned area.
    """

    coarse_mask: CompressedBlock
    stored_paddings: tuple[_StoredPadding, ...]
    background: Array

    def compute_mask(self, view: SlideLevelView, window: PixelWindow, pixels: Array) -> Mask | None:
        """Return the padding among the ``pixels`` of ``window`` in ``view``, or None if there is none."""
        (height, width), (coarse_height, coarse_width) = view.spatial_shape, self.coarse_mask.spatial_shape
        rows = compute_nearest_indices(window.top, window.bottom, height, coarse_height)
        columns = compute_nearest_indices(window.left, window.right, width, coarse_width)
        coarse_rows = self.coarse_mask.decompress(slice(rows[0], rows[-1] + 1))
        if not coarse_rows[:, columns[0] : columns[-1] + 1].any():
            return None
        mask = np.zeros(window.spatial_shape, bool)
        for stored_padding in self.stored_paddings:
            mask |= stored_padding.match_pixels(pixels)
        mask &= coarse_rows.take(columns, axis=1)[rows - rows[0]]
        if (declared_mask := view.read_padding_mask(window)) is not None:
            mask |= declared_mask
        if not mask.any():
            return None
        # A downsampled pixel at the boundary is a mixture of padding and background.
        return mask if view.spatial_shape == view.slide.spatial_shape else _dilate_mask(mask, 1)

    def sample_boundary_windows(self, shape: Shape, size: int, count: int) -> list[PixelWindow]:
        """Return up to ``count`` windows along the boundary of the scanned area, in a view of ``shape``."""
        return _sample_mask_windows(_find_boundary(~self.coarse_mask.decompress()), shape, size, count)


def detect_padding(overview_view: SlideLevelView, overview: Image) -> SlidePadding | None:
    """Return the padding of a slide, or None if it has none. ``overview`` is all of ``overview_view``."""
    pixels = overview.pixels
    mask, stored_paddings = overview_view.read_padding_mask(), []
    for value in (0, np.iinfo(pixels.dtype).max) if pixels.dtype.kind == "u" else (0,):
        region = _find_constant_region(pixels, value)
        if region is not None and (
            stored_padding := _verify_stored_padding(overview_view, pixels, region, value)
        ):
            stored_paddings.append(stored_padding)
            mask = region if mask is None else mask | region
    if mask is None:
        return None
    mask = _dilate_mask(mask, _compute_margin(overview_view))
    scanned_pixels = pixels[~mask]
    # A sparse file also omits tiles of true background, around objects that may be all that it stores.
    if not scanned_pixels.size or (scanned_pixels == scanned_pixels[0]).all():
        return None
    background = _compute_median_pixel(pixels[_find_boundary(~mask)]).astype(pixels.dtype)
    return SlidePadding(CompressedBlock.from_array(mask), tuple(stored_paddings), background)


def _compute_margin(overview_view: SlideLevelView) -> int:
    """Return the distance in overview pixels by which padding may extend beyond its exactly constant part."""
    level_pixel_size = overview_view.spatial_shape[0] / overview_view.level.spatial_shape[0]
    return _COARSE_MARGIN + math.ceil(_JPEG_BLOCK_SIZE * level_pixel_size)


def _find_constant_region(pixels: Array, value: float) -> Mask | None:
    """Return the patches of ``value`` that touch the border, and for 0 also the large interior ones."""
    stride = 2 * _OPENING_RADIUS + 1
    if not (pixels[::stride, ::stride] == value).any():
        return None
    if not (is_equal := _StoredPadding(value).match_pixels(pixels)).any():
        return None
    labels, label_count = label_components(is_equal)
    is_selected = np.zeros(label_count + 1, bool)
    if not value:  # a white interior patch is a saturated object
        is_selected = np.bincount(labels.ravel()) >= _MIN_INTERIOR_AREA_FRACTION * labels.size
    is_selected[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = True
    is_selected[0] = False
    return is_selected[labels] if is_selected.any() else None


def _verify_stored_padding(
    overview_view: SlideLevelView, pixels: Array, region: Mask, value: float
) -> _StoredPadding | None:
    """Return the padding of ``value``, or None if ``region`` of the overview ``pixels`` is background."""
    margin = _compute_margin(overview_view)
    field = ~_dilate_mask(region, margin)
    if not field.any():
        return None
    padding = _StoredPadding(value)
    if pixels.dtype == np.uint8:
        adjacent_pixels = pixels[field & _dilate_mask(~field, 1)]
        contrast = float(np.abs(_compute_median_pixel(adjacent_pixels) - value).max())
        if contrast < _MIN_UINT8_CONTRAST:
            return None
        padding = _StoredPadding(value, min(int(contrast) // 2, _MAX_JPEG_ERROR))
    view = overview_view.slide.get_view(1)
    size = _BOUNDARY_WINDOW_SIZE + 2 * math.ceil(overview_view.scale[0])
    boundary = _dilate_mask(region, 1) & ~region
    windows = _sample_mask_windows(boundary, view.spatial_shape, size, _BOUNDARY_WINDOW_COUNT)
    straight_count = sum(
        is_rectilinear(padding.match_pixels(view.read_window(window).pixels)) for window in windows
    )
    if 2 * straight_count <= len(windows):
        return None
    total_variance, noise_variance = _compute_field_variances(pixels, field)
    has_structure = total_variance > _MIN_VARIANCE_RATIO * noise_variance > 0
    is_empty_scan = noise_variance > 0 and region.mean() <= _MAX_FRACTION_BESIDE_NOISE
    return padding if has_structure or is_empty_scan else None


def _compute_field_variances(pixels: Array, field: Mask) -> tuple[float, float]:
    """Return the variance within the components of ``field``, and half of that between adjacent pixels."""
    gray = np.nan_to_num(pixels.reshape(*field.shape, -1).sum(axis=-1, dtype=np.float64), posinf=0, neginf=0)
    labels, values = label_components(field)[0][field] - 1, gray[field]
    means = np.bincount(labels, values) / np.bincount(labels)
    differences = np.diff(gray)[field[:, 1:] & field[:, :-1]]
    return float(np.var(values - means[labels])), float(differences @ differences) / max(
        2 * differences.size, 1
    )


def _compute_median_pixel(pixels: Array) -> Array:
    return np.median(np.nan_to_num(pixels), axis=0)


def _dilate_mask(mask: Mask, radius: int) -> Mask:
    footprint = np.ones((2 * radius + 1,) * 2, np.uint8)
    return cv2.dilate(np.ascontiguousarray(mask).view(np.uint8), footprint).view(bool)


def _find_boundary(mask: Mask) -> Mask:
    """Return the pixels of ``mask`` that are adjacent to its exterior or to the border of the array."""
    return mask & _dilate_mask(~np.pad(mask, 1), 1)[1:-1, 1:-1]


def _sample_mask_windows(coarse_mask: Mask, shape: Shape, size: int, count: int) -> list[PixelWindow]:
    """Return up to ``count`` windows of a plane of ``shape``, centered on pixels of ``coarse_mask``."""
    points = np.argwhere(coarse_mask)
    points = points[np.unique(((np.arange(count) + 0.5) * len(points) / count).astype(int))]
    centers = ((points + 0.5) * np.divide(shape, coarse_mask.shape)).astype(int)
    return [PixelWindow(y, x, y + 1, x + 1).expand(size // 2, shape) for y, x in centers.tolist()]


@dataclass(frozen=True, eq=False)
class BlockReader:
    """A slide at the working resolution, with its ``padding`` replaced by background. Picklable."""

    view: SlideLevelView
    channels: ChannelNames | None
    padding: SlidePadding | None = None

    def read_window(self, window: PixelWindow | None = None) -> Image:
        """Return ``window`` in the recipe's ``channels``."""
        return convert_channels(self.read_with_padding_mask(window)[0], self.channels)

    def read_with_padding_mask(self, window: PixelWindow | None = None) -> tuple[Image, Mask | None]:
        """Return ``window`` in the file's channels, and the mask of its padding if it has any."""
        window = window or PixelWindow.from_shape(self.view.spatial_shape)
        image = self.view.read_window(window)
        if not self.padding or (mask := self.padding.compute_mask(self.view, window, image.pixels)) is None:
            return image, None
        pixels = np.where(mask[..., None] if image.channels else mask, self.padding.background, image.pixels)
        return replace(image, pixels=pixels), mask

    def predict_scanned_area(self, step: Step, image: Image, padding_mask: Mask | None) -> Array:
        """Run ``step`` on the bounding box of the scanned pixels in a result of `read_with_padding_mask`."""
        image = convert_channels(image, self.channels)
        if padding_mask is None:
            return step.predict(image).labels
        slices = find_scanned_window(padding_mask).slices
        cropped = step.predict(replace(image, pixels=np.ascontiguousarray(image.pixels[slices]))).labels
        labels = np.zeros(image.spatial_shape, cropped.dtype)
        labels[slices] = cropped * ~padding_mask[slices]
        return labels


def find_scanned_window(padding_mask: Mask) -> PixelWindow:
    """Return the bounding box of the pixels outside ``padding_mask``."""
    left, top, width, height = cv2.boundingRect((~padding_mask).view(np.uint8))
    return PixelWindow(top, left, top + height, left + width)


@dataclass(frozen=True, eq=False)
class BlockRunner:
    """Runs jobs over the blocks of a slide, and stores their results in ``spool``."""

    reader: BlockReader
    pool: WorkerPool
    spool: SpoolFile

    @property
    def block_size(self) -> int:
        return BLOCK_SIZE

    @property
    def max_pixel_count(self) -> int:
        return MAX_UNTILED_PIXELS

    @property
    def full_window(self) -> PixelWindow:
        return PixelWindow.from_shape(self.reader.view.spatial_shape)

    @property
    def is_single_block(self) -> bool:
        return self.full_window.area <= self.max_pixel_count

    @property
    def blocks(self) -> list[PixelWindow]:
        return (
            [self.full_window] if self.is_single_block else self.full_window.split_into_tiles(self.block_size)
        )

    def map_on_pool[Item, Result](
        self, job: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Run jobs that read the slide or are expensive, on the cluster if there is one."""
        with closing(self.pool.map_unordered(job, items)) as results:
            yield from results

    def map_locally[Item, Result](
        self, job: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Run jobs that read the spool, which only this process can."""
        with closing(map_unordered(job, items, workers=self.pool.local_thread_count)) as results:
            yield from results

    def build_plane(self, compute_block: Callable[[PixelWindow], Array]) -> SpooledPlane:
        """Return the plane whose blocks ``compute_block`` returns."""
        blocks = self.map_locally(
            lambda block: (block, CompressedBlock.from_array(compute_block(block))), self.blocks
        )
        return SpooledPlane.from_blocks(self.spool, blocks)
