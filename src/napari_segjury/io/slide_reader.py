"""Detecting and opening slides, and decoding the levels of a TIFF pyramid tile by tile."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, Protocol, runtime_checkable

import numpy as np
import tifffile

from .._utils.errors import InputError
from .._utils.types import Array, Mask
from ..image.tiling import PixelWindow
from .files import MAX_IMAGE_BYTES, MAX_PLANE_PIXELS, translate_read_errors
from .formats import detect_raster_format
from .images import open_reader, warn_about_unread_images
from .metadata import ImageEntry, ImageHeader, ImageReader, format_image_name
from .slides import Slide, SlideLevel, make_corrupt_tile_error
from .tiff import TiffReader, check_tile_count, has_ambiguous_alpha, is_data_sample
from .tiff_metadata import (
    check_color_space,
    convert_ycbcr_to_rgb,
    has_unspecified_sample,
    is_decoded_as_ycbcr,
)

_MAX_TILE_PIXELS = 64_000_000
_ALPHA_SAMPLE_SIZE = 2048
_JPEG_START_OF_SCAN, _JPEG_END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_JPEG_MARKER_PATTERN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # any but a stuffed byte or a restart


@runtime_checkable
class _PyramidReader(Protocol):
    def open_levels(self, index: int) -> tuple[SlideLevel, ...]:
        """Return the levels of image ``index``, finest first. They stay usable after the reader closes."""


def _open_tiff_levels(
    reader: TiffReader, index: int, header: ImageHeader
) -> tuple[tuple[TiffLevel, ...], ImageHeader]:
    """Return the levels, finest first, and ``header`` with a fourth sample that is data as a channel."""
    image = reader.images[index]
    if image.position:
        raise InputError(f"{reader.path} is not a slide: it has a position axis. Export one position.")

    def create_levels(level_header: ImageHeader) -> tuple[TiffLevel, ...]:
        return tuple(
            TiffLevel(reader.path.absolute(), index, level_index, series, level_header)
            for level_index, series in enumerate(image.series.levels)
        )

    if has_ambiguous_alpha(image.series.keyframe, header):
        data_header = replace(header, is_rgb=False, has_alpha=False)
        levels = create_levels(data_header)
        top, left = (max(0, size - _ALPHA_SAMPLE_SIZE) // 2 for size in levels[-1].spatial_shape)
        center = PixelWindow(
            top,
            left,
            *(size - margin for size, margin in zip(levels[-1].spatial_shape, (top, left), strict=True)),
        )
        if is_data_sample(levels[-1].read_window(center)[..., 3], image.series.keyframe):
            return levels, data_header
    return create_levels(header), header


def _reopen_tiff_level(path: Path, image_index: int, level_index: int) -> SlideLevel:
    return open_slide(path, image_index).levels[level_index]


class TiffLevel:
    """One resolution level: one page, or one page per channel, stored as tiles or strips."""

    def __init__(
        self, path: Path, image_index: int, level_index: int, series: Any, header: ImageHeader
    ) -> None:
        if any(page is None for page in series):
            raise InputError(f"{path} lacks some of its channels. Keep all files of a set in one directory.")
        self.path, self.image_index, self.level_index, self.header = path, image_index, level_index, header
        self.keyframe = keyframe = series.keyframe
        self.spatial_shape: tuple[int, int] = keyframe.imagelength, keyframe.imagewidth
        self.dtype = np.dtype(np.uint8 if keyframe.dtype == np.bool_ else keyframe.dtype).newbyteorder("=")
        self.tile_shape = (
            (keyframe.tilelength, keyframe.tilewidth)
            if keyframe.is_tiled
            else (keyframe.rowsperstrip, keyframe.imagewidth)
        )
        if math.prod(self.tile_shape) > _MAX_TILE_PIXELS and not keyframe.is_final:
            raise InputError(f"{path} is too large to load, and is not tiled. Save it as a tiled TIFF.")
        check_color_space(keyframe, path)
        check_tile_count(keyframe)
        if keyframe.is_final and keyframe.dataoffsets[0] + keyframe.nbytes > keyframe.parent.filehandle.size:
            raise ValueError("the pixel data is truncated")
        self._decode, self._is_ycbcr = keyframe.decode, is_decoded_as_ycbcr(keyframe)
        self._has_transparency = header.has_alpha and not has_unspecified_sample(keyframe)
        self._pages = list(series)
        self._page_paths = [Path(page.parent.filehandle.path) for page in self._pages]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen_tiff_level, (self.path, self.image_index, self.level_index)

    @cached_property
    def may_have_padding(self) -> bool:
        return self._has_transparency or bool(self._missing_tiles.any())

    def read_window(self, window: PixelWindow) -> Array:
        pixels = self._read_samples(window)
        if self._has_transparency:
            pixels[pixels[..., -1] == 0] = self.header.fill_value
        return pixels if self.header.channels else pixels[..., 0]

    def read_padding_mask(self, window: PixelWindow) -> Mask | None:
        rows = np.arange(window.top, window.bottom) // self.tile_shape[0]
        columns = np.arange(window.left, window.right) // self.tile_shape[1]
        has_missing_tile = self._missing_tiles[np.ix_(np.unique(rows), np.unique(columns))].any()
        mask = self._missing_tiles[rows][:, columns] if has_missing_tile else None
        if not self._has_transparency:
            return mask
        is_transparent = self._read_samples(window)[..., -1] == 0
        return is_transparent if mask is None else mask | is_transparent

    @cached_property
    def _grid_shape(self) -> tuple[int, int]:
        (height, width), (tile_height, tile_width) = self.spatial_shape, self.tile_shape
        return math.ceil(height / tile_height), math.ceil(width / tile_width)

    @cached_property
    def _missing_tiles(self) -> Mask:
        """True for each cell of the tile grid that no channel stores."""
        is_missing = np.full(self._grid_shape, not self.keyframe.is_contiguous)
        tile_count = self.keyframe.shaped[0] * is_missing.size
        for page in self._pages:
            if not is_missing.any():
                break
            is_stored = np.logical_and(page.dataoffsets[:tile_count], page.databytecounts[:tile_count])
            is_missing &= ~is_stored.reshape(-1, *self._grid_shape).any(axis=0)
        return is_missing

    def _read_samples(self, window: PixelWindow) -> Array:
        plane_count, _, _, _, sample_count = self.keyframe.shaped
        pixels = np.empty((*window.spatial_shape, len(self._pages), plane_count, sample_count), self.dtype)
        with translate_read_errors(self.path):
            for index, (page, path) in enumerate(zip(self._pages, self._page_paths, strict=True)):
                with path.open("rb") as file:
                    for plane in range(plane_count):
                        for overlap, values in self._iter_window_tiles(file, page, plane, window):
                            pixels[(*overlap.get_relative_slices(window), index, plane)] = values
        return pixels.reshape(*window.spatial_shape, -1)

    def _iter_window_tiles(
        self, file: BinaryIO, page: Any, plane: int, window: PixelWindow
    ) -> Iterator[tuple[PixelWindow, Any]]:
        if self.keyframe.is_final and page.is_contiguous:  # one uncompressed strip may be the whole slide
            stored_dtype = self.keyframe.dtype.newbyteorder(self.keyframe.parent.byteorder)
            pixels = np.memmap(file, stored_dtype, "r", page.dataoffsets[0], self.keyframe.shaped)
            yield window, pixels[plane, 0][window.slices]
            return
        row_count, column_count = self._grid_shape
        for cell in window.list_grid_cells(*self.tile_shape):
            index = (
                plane * row_count + cell.top // self.tile_shape[0]
            ) * column_count + cell.left // self.tile_shape[1]
            try:
                tile = self._read_tile(file, page, index)
            except (ValueError, RuntimeError, IndexError) as error:
                raise make_corrupt_tile_error(
                    self.path, f"{index} of level {self.level_index}", cell, error
                ) from error
            overlap = cell.intersect(window)
            yield (
                overlap,
                self.header.fill_value if tile is None else tile[0][overlap.get_relative_slices(cell)],
            )

    def _read_tile(self, file: BinaryIO, page: Any, index: int) -> Array | None:
        offset, size = page.dataoffsets[index], page.databytecounts[index]
        if not (offset and size):
            return None  # a sparse TIFF omits this tile
        file.seek(offset)
        encoded = file.read(size)
        if len(encoded) < size:
            raise ValueError("the file is truncated")
        if self.keyframe.compression == tifffile.COMPRESSION.JPEG and self.keyframe.jpegheader is None:
            _check_jpeg_complete(encoded)
        tile = self._decode(encoded, index, jpegtables=page.jpegtables, jpegheader=self.keyframe.jpegheader)[
            0
        ]
        return convert_ycbcr_to_rgb(tile) if self._is_ycbcr else tile


def _check_jpeg_complete(encoded: bytes) -> None:
    """Reject a truncated or overwritten JPEG scan, which the decoder would fill with gray."""
    marker = _JPEG_MARKER_PATTERN.search(encoded, encoded.rfind(_JPEG_START_OF_SCAN) + 2)
    if marker is None or marker[0] != _JPEG_END_OF_IMAGE:
        raise ValueError("its JPEG data is corrupt")


def is_slide(path: str | PathLike[str], image: int | str | None = None) -> bool:
    """Return whether ``image`` (by default the first) is one plane that is a pyramid, a scan or too large."""
    path = Path(path)
    with suppress(InputError), open_reader(path) as reader:
        return is_slide_image(path, reader, image or 0)
    return False


def is_slide_image(path: Path, reader: ImageReader, image: int | str) -> bool:
    """Return `is_slide` for ``path``, given its open ``reader``."""
    with suppress(InputError), translate_read_errors(path):
        if isinstance(reader, TiffReader):
            if _is_single_series_of_strips(reader.tiff):
                return False  # the common case, decided without parsing the full header
        elif detect_raster_format(path) in ("PNG", "JPEG", "BMP", "ND2", "LIF"):
            return False
        header = reader.read_header(reader.find_entry(image).index)
        return _is_single_plane(header) and (header.is_scan or _exceeds_size_limits(header))
    return False


def _is_single_series_of_strips(tiff: Any) -> bool:
    page = tiff.pages.first
    if page.is_tiled or page.subifds or tiff.is_ndpi or page.size > MAX_PLANE_PIXELS:
        return False
    if tiff.is_ome:  # a label image in strips may precede the scan
        return len(re.findall(r"<(?:\w+:)?Image\b", tiff.ome_metadata)) == 1
    return not (tiff.is_scn or tiff.is_bif)


def open_slide(path: str | PathLike[str], image: int | str | None = None) -> Slide:
    """Open one image of a TIFF, OME-Zarr, CZI or scanner file; by default the first, with a warning."""
    path = Path(path)
    with translate_read_errors(path):
        status = path.stat()
        if detect_raster_format(path) == "TIFF":
            slide, entries = _open_cached_slide(
                path.absolute(), image or 0, (status.st_mtime_ns, status.st_size)
            )
        else:
            slide, entries = _open_uncached_slide(path, image or 0)
    if image is None:
        warn_about_unread_images(path, entries)
    return slide


@lru_cache(maxsize=4)
def _open_cached_slide(
    path: Path, image: int | str, _file_version: tuple[int, int]
) -> tuple[Slide, list[ImageEntry]]:
    """Parse an unchanged TIFF only once, although each task of a worker process unpickles its levels."""
    return _open_uncached_slide(path, image)


def _open_uncached_slide(path: Path, image: int | str) -> tuple[Slide, list[ImageEntry]]:
    with open_reader(path) as reader:
        entry = reader.find_entry(image)
        levels, header = _open_levels(reader, entry.index)
        spacing, name = header.spacing and header.spacing[-2:], format_image_name(path, entry)
        return Slide(
            levels, header.channels, spacing, name, header.has_exact_labels, header.offset
        ), reader.entries


def _open_levels(reader: ImageReader, index: int) -> tuple[tuple[SlideLevel, ...], ImageHeader]:
    path = reader.path
    if not isinstance(reader, TiffReader | _PyramidReader):
        raise InputError(
            f"{path} is a {detect_raster_format(path)} image, not a slide. "
            "Export it as a tiled TIFF or OME-Zarr."
        )
    header = reader.read_header(index)
    if not _is_single_plane(header):
        raise InputError(f"{path} is not a slide: it has several planes or a colour table. Export one plane.")
    if isinstance(reader, TiffReader):
        return _open_tiff_levels(reader, index, header)
    return reader.open_levels(index), header


def _is_single_plane(header: ImageHeader) -> bool:
    has_direct_values = header.has_intensity_values or (
        header.palette is None and header.min_is_white_maximum is None
    )
    return has_direct_values and header.get_size("YXCS") == header.get_size(header.axes)


def _exceeds_size_limits(header: ImageHeader) -> bool:
    return header.get_size("YX") > MAX_PLANE_PIXELS or header.nbytes > MAX_IMAGE_BYTES
