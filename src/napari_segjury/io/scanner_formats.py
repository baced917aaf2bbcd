"""Scanner formats that need OpenSlide to stitch tiles: MIRAX, DICOM, Hamamatsu VMS, Ventana and others."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.errors import InputError
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array, Mask
from ..image.tiling import PixelWindow
from .files import import_reader_library, list_files, translate_read_errors
from .metadata import ImageHeader, ImageReader, convert_to_micrometers, make_spacing

_READ_CELL_SIZE = 512


class OpenSlideReader(ImageReader):
    """Reads the bounding box of the scanned area, as QuPath does."""

    def list_stored_names(self) -> list[str]:
        _get_openslide_handle(self.path)
        return [""]

    def read_header(self, index: int) -> ImageHeader:
        handle = _get_openslide_handle(self.path)
        y, x = (convert_to_micrometers(handle.properties.get(f"openslide.mpp-{axis}"), "µm") for axis in "yx")
        return ImageHeader(
            "YXS",
            (*_read_bounds(handle).spatial_shape, 3),
            np.dtype(np.uint8),
            is_rgb=True,
            spacing=make_spacing(None, y, x),
            is_scan=True,
        )

    def read_pixels(self, index: int, header: ImageHeader) -> tuple[Array, ImageHeader]:
        level = OpenSlideLevel(self.path, 0)
        return level.read_window(PixelWindow.from_shape(level.spatial_shape)), header

    def open_levels(self, index: int) -> tuple[OpenSlideLevel, ...]:
        """Return the slide levels, finest first."""
        level_count = _get_openslide_handle(self.path).level_count
        return tuple(OpenSlideLevel(self.path, level_index) for level_index in range(level_count))


class OpenSlideLevel:
    """One resolution level, cropped to the scanned area. It holds no handle, so it can be pickled."""

    dtype = np.dtype(np.uint8)
    may_have_padding = True

    def __init__(self, path: Path, level_index: int) -> None:
        handle = _get_openslide_handle(path)
        self.path, self.level_index = path.absolute(), level_index
        self._bounds, self._downsample = _read_bounds(handle), float(handle.level_downsamples[level_index])
        height, width = (max(1, round(size / self._downsample)) for size in self._bounds.spatial_shape)
        self.spatial_shape = height, width

    def read_window(self, window: PixelWindow) -> Array:
        rgba = self._read_rgba(window)
        rgba[rgba[..., 3] == 0] = 255
        return np.ascontiguousarray(rgba[..., :3])

    def read_padding_mask(self, window: PixelWindow) -> Mask:
        return self._read_rgba(window)[..., 3] == 0

    def _read_rgba(self, window: PixelWindow) -> Array:
        rgba = np.empty((*window.spatial_shape, 4), np.uint8)
        with translate_read_errors(self.path):
            handle = _get_openslide_handle(self.path)
            for cell in window.list_grid_cells(_READ_CELL_SIZE, _READ_CELL_SIZE):
                raise_if_cancelled()
                overlap = cell.intersect(window)
                # OpenSlide interpolates at fractional positions; a fixed grid keeps each pixel's value fixed.
                source = overlap if self._downsample.is_integer() else cell
                left = self._bounds.left + round(source.left * self._downsample)
                top = self._bounds.top + round(source.top * self._downsample)
                values = np.asarray(
                    handle.read_region((left, top), self.level_index, source.spatial_shape[::-1])
                )
                rgba[overlap.get_relative_slices(window)] = values[overlap.get_relative_slices(source)]
        return rgba


def _get_openslide_handle(path: Path) -> Any:
    status = path.stat()
    return _open_openslide_handle(path.absolute(), (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=4)
def _open_openslide_handle(path: Path, _file_version: tuple[int, int]) -> Any:
    """Return a thread-safe handle, which closes when it leaves the cache."""
    openslide = import_reader_library("openslide", "slides", path)
    if path.suffix.lower() == ".mrxs" and not path.with_suffix("").is_dir():
        raise InputError(f"{path} lacks its data directory {path.stem}. Keep both in one directory.")
    # The generic driver would return overlapping tiles unstitched.
    if openslide.OpenSlide.detect_format(path) in (None, "generic-tiff"):
        raise InputError(
            f"{path} is not a whole-slide image whose tiles OpenSlide can stitch. Export it as OME-TIFF."
        )
    try:
        return openslide.OpenSlide(path)
    except openslide.OpenSlideError as error:
        raise InputError(f"OpenSlide cannot open {path} ({error}). Export it as OME-TIFF.") from error


def _read_bounds(handle: Any) -> PixelWindow:
    defaults = dict(zip(("x", "y", "width", "height"), (0, 0, *handle.dimensions), strict=True))
    left, top, width, height = (
        int(handle.properties.get(f"openslide.bounds-{key}", default)) for key, default in defaults.items()
    )
    return PixelWindow(top, left, top + height, left + width)


def list_scanner_data_paths(path: Path) -> list[Path]:
    """Return the other files and directories of the MIRAX, DICOM or Hamamatsu slide ``path``."""
    match path.suffix.lower():
        case ".mrxs":
            return [path.with_suffix("")]
        case ".dcm" if series_uid := _read_dicom_series_uid(path):
            siblings = list_files(path.parent, (".dcm",))
            return [
                other for other in siblings if other != path and _read_dicom_series_uid(other) == series_uid
            ]
        case ".vms" | ".vmu":
            with suppress(OSError):  # reported when the slide is opened
                names = re.findall(
                    r"^\w*(?:File|Image)[\d(),]*=(.+?)\s*$", path.read_text("latin-1"), re.MULTILINE
                )
                return [path.parent / name for name in names]
    return []


def exclude_scanner_data_files(paths: list[Path]) -> list[Path]:
    """Return ``paths`` with one file per slide: the first of a DICOM series, and a Hamamatsu index file."""
    data_paths: set[Path] = set()
    for path in paths:
        if path not in data_paths:
            data_paths.update(list_scanner_data_paths(path))
    return [path for path in paths if path not in data_paths]


def _read_dicom_series_uid(path: Path) -> str | None:
    """Return the series of ``path``, or None if it is unreadable, which opening it then reports."""
    with suppress(InputError), translate_read_errors(path):
        status = path.stat()
        return _parse_dicom_series_uid(path, (status.st_mtime_ns, status.st_size))
    return None


@lru_cache(maxsize=2**16)
def _parse_dicom_series_uid(path: Path, _file_version: tuple[int, int]) -> str:
    pydicom = import_reader_library("pydicom", "slides", path)
    return str(
        pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"]).SeriesInstanceUID
    )
