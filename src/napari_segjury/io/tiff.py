"""Reading TIFF: plain, ImageJ, OME, Micro-Manager, and the variants of scanners and electron microscopes."""

import math
import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from .._utils.errors import InputError
from .._utils.types import Array
from ..image.image import parse_exif_orientation
from .formats import SOFTWARE_TAG, TIFF_CLASS_TABLE_TAG
from .metadata import ImageHeader, ImageReader, is_associated_image_name
from .tiff_metadata import (
    JPEG_COMPRESSIONS,
    SCANNER_SERIES_KINDS,
    add_color_metadata,
    check_color_space,
    convert_cmyk_to_rgb,
    convert_ycbcr_to_rgb,
    has_unspecified_sample,
    is_cmyk,
    is_decoded_as_ycbcr,
    list_ome_images,
    read_calibration,
    read_scn_offsets,
)

_MAX_UNNAMED_CHANNELS = 8
_MAX_THUMBNAIL_SIZE = 256
_MULTI_IMAGE_SERIES_KINDS = ("ome", "generic", "shaped")  # other kinds add only associated images
_POSITION_AXES_BY_SERIES_KIND = {"lsm": "MP", "mmstack": "R", "ndtiff": "R", "shaped": "P"}
_XMP_TAG, _ORIENTATION_TAG = 700, 274


@dataclass(frozen=True, eq=False)
class TiffImage:
    """The location of one image in a TIFF.

    Attributes
    ----------
    stack_series
        One series, or one per plane if planes were appended to the file.
    position
        The index along each position axis of the series, by axis number.
    """

    stack_series: Sequence[Any]
    name: str
    position: dict[int, int]
    offset: tuple[int, int] = (0, 0)

    @property
    def series(self) -> Any:
        return self.stack_series[0]


class TiffReader(ImageReader):
    """Reads every TIFF variant whose tiles do not overlap."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with ExitStack() as cleanup:
            self.tiff = tiff = cleanup.enter_context(tifffile.TiffFile(path))
            is_mmstack = tiff.is_micromanager and tiff.is_mmstack
            if is_mmstack and tiff.micromanager_metadata["Summary"].get("Positions", 1) > 1:
                tiff.is_mmstack = False  # otherwise each position's file yields the positions of all files
            self.has_overlapping_tiles = _has_overlapping_tiles(tiff)
            cleanup.pop_all()

    def close(self) -> None:
        self.tiff.close()

    @cached_property
    def images(self) -> list[TiffImage]:
        """The images in the order of `entries`."""
        return _list_tiff_images(self.tiff)

    @cached_property
    def _ome_images(self) -> dict[Any, Any]:
        return list_ome_images(self.tiff)

    def list_stored_names(self) -> list[str]:
        tiff = self.tiff
        # These cases need only the first page. Otherwise tifffile parses every page.
        is_single_image = tiff.is_imagej or not (
            tiff.pages.is_multipage or '"P' in tiff.pages.first.description
        )
        return [""] if is_single_image and not tiff.is_ome else [image.name for image in self.images]

    def list_plane_sources(self, index: int) -> tuple[tuple[Path, int], ...]:
        if not self.tiff.is_ome or "FileName=" not in self.tiff.ome_metadata:
            return ()
        pages = [page for page in self.images[index].series if page is not None]
        if all(page.parent is self.tiff for page in pages):
            return ()
        return tuple((Path(page.parent.filehandle.path), page.offset) for page in pages)

    def read_header(self, index: int) -> ImageHeader:
        image = self.images[index]
        return _read_image_header(self.tiff, image, self._ome_images.get(id(image.series)))

    def read_pixels(self, index: int, header: ImageHeader) -> tuple[Array, ImageHeader]:
        image = self.images[index]
        page = image.series.keyframe
        check_color_space(page, self.path)
        _check_file_complete(self.tiff, image.series, self.path)
        pixels = _decode_image(image)
        if pixels.shape != header.shape or pixels.size == 0:
            raise ValueError("the pixels do not fit the header")
        if header.palette is not None:
            return _as_palette_indices(pixels, header.palette), header
        if is_cmyk(page):
            return convert_cmyk_to_rgb(pixels, header)
        if is_decoded_as_ycbcr(page):
            return convert_ycbcr_to_rgb(pixels), header
        if has_ambiguous_alpha(page, header) and is_data_sample(pixels.take(3, header.axes.index("S")), page):
            is_stack = not (header.axes.endswith("S") or has_unspecified_sample(page))
            axes = header.axes.replace("S", "Q" if is_stack else "C")
            return pixels, replace(header, axes=axes, is_rgb=False, has_alpha=False)
        return pixels, header


def _has_overlapping_tiles(tiff: Any) -> bool:
    """Return whether ``tiff`` is a Ventana or Trestle scan that requires stitching."""
    if tiff.is_bif:
        xmp = "".join(str(page.aspage().tags.valueof(_XMP_TAG, "")) for page in tiff.pages)
        if not re.search(r'Overlap[XY]="-?0*[1-9]', xmp):
            return False
        # OpenSlide averages the overlaps along each axis, and never returns if an axis has none.
        if not all(re.search(f'Direction="({names})"', xmp) for names in ("LEFT|RIGHT", "UP|DOWN")):
            raise InputError(
                f"{tiff.filehandle.path} has overlapping tiles in a single row or column, which OpenSlide "
                "cannot stitch. Export it as OME-TIFF."
            )
        return True
    return tiff.is_trestle and bool(re.search(r"OverlapsXY=[\s0]*[1-9]", tiff.pages.first.description))


def _list_tiff_images(tiff: Any) -> list[TiffImage]:
    all_series = list(tiff.series)
    if not all_series:
        raise ValueError("it holds no image")
    if all_series[0].kind == "scn":
        regions = zip(all_series, read_scn_offsets(tiff), strict=True)
        images = [TiffImage([series], series.name, {}, offset) for series, offset in regions if offset]
        return images or [TiffImage([max(all_series, key=lambda series: series.size)], "", {})]
    main_series = _select_main_series(tiff, all_series)
    first = main_series[0]
    if first.kind == "shaped" and first.axes in ("YX", "YXS") and not first.is_pyramidal:
        layouts = {(series.shape, series.dtype) for series in main_series}
        if len(layouts) == 1:
            return [TiffImage(main_series, "", {})]
    return [image for series in main_series for image in _split_positions(series)]


def _select_main_series(tiff: Any, all_series: list[Any]) -> list[Any]:
    """Return ``all_series`` without associated images, and without those stored in other files of a set."""
    if len(all_series) == 1:
        return all_series
    local_series = [
        series
        for series in all_series
        if not series.keyframe.is_reduced
        and (series.kind != "ome" or any(page is not None and page.parent is tiff for page in series))
    ] or all_series[:1]
    if local_series[0].kind not in _MULTI_IMAGE_SERIES_KINDS:
        return local_series[:1]
    named_series = [
        series
        for series in local_series
        if not is_associated_image_name(series.name or series.keyframe.description[:64])
    ] or local_series
    largest = max(named_series, key=lambda series: series.keyframe.size)
    return [series for series in named_series if not _is_unnamed_associated_image(series, largest)]


def _is_unnamed_associated_image(series: Any, largest: Any) -> bool:
    """Return whether ``series`` is an untiled 8-bit page beside the pyramid ``largest``, or a thumbnail."""
    page, largest_page = series.keyframe, largest.keyframe
    if series.kind == "ome" or series.is_pyramidal or series.dtype != np.uint8 or len(series) > 1:
        return False
    if largest.is_pyramidal and largest_page.is_tiled and not page.is_tiled:
        return True
    factor = largest_page.imagewidth / page.imagewidth
    has_equal_aspect_ratio = abs(largest_page.imagelength / factor - page.imagelength) <= 1
    is_small = max(page.imagewidth, page.imagelength) <= _MAX_THUMBNAIL_SIZE
    return series.kind == "generic" and factor > 4 and has_equal_aspect_ratio and is_small


def _split_positions(series: Any) -> list[TiffImage]:
    """Return one image per index along the stage position and mosaic axes of ``series``."""
    position_letters = _POSITION_AXES_BY_SERIES_KIND.get(series.kind, "")
    axes = [axis for axis, letter in enumerate(series.axes[:-2]) if letter in position_letters]
    name = "" if series.name == "Baseline" else series.name  # tifffile's name for an unnamed pyramid
    if not axes:
        return [TiffImage([series], name, {})]
    return [
        TiffImage([series], name, dict(zip(axes, indices, strict=True)))
        for indices in np.ndindex(*(series.shape[axis] for axis in axes))
    ]


def _read_image_header(tiff: Any, image: TiffImage, ome_image: Any) -> ImageHeader:
    series, page = image.series, image.series.keyframe
    shape = tuple(size for axis, size in enumerate(series.shape) if axis not in image.position)
    letters = "".join(letter for axis, letter in enumerate(series.axes) if axis not in image.position)
    axes, plane_count = _normalize_axis_codes(letters, shape), len(image.stack_series)
    header = ImageHeader(
        "Q" + axes if plane_count > 1 else axes,
        (plane_count, *shape) if plane_count > 1 else shape,
        np.dtype(series.dtype),
        has_intensity_values=tiff.is_imagej or tiff.is_ome,
        is_lossy=page.compression in JPEG_COMPRESSIONS,
        has_exact_labels=page.software == SOFTWARE_TAG,
        class_table=page.tags.valueof(TIFF_CLASS_TABLE_TAG, ""),
        is_scan=series.kind in SCANNER_SERIES_KINDS or series.is_pyramidal,
        exif_orientation=parse_exif_orientation(page.tags.valueof(_ORIENTATION_TAG)),
        offset=image.offset,
    )
    header = add_color_metadata(header, page)
    names, spacing = read_calibration(tiff, series, header, ome_image)
    return replace(header, stored_channel_names=names, spacing=spacing)


def _decode_image(image: TiffImage) -> Array:
    if len(image.stack_series) > 1:
        return np.stack([series.asarray() for series in image.stack_series])
    if not image.position:
        return image.series.asarray()
    import zarr

    with image.series.aszarr(level=0) as store:  # decodes only the pages of this position
        array: Any = zarr.open_array(store, mode="r")
        return array[tuple(image.position.get(axis, slice(None)) for axis in range(array.ndim))]


def check_tile_count(page: Any) -> None:
    """Reject a ``page`` with too few tiles or strips for its size, which tifffile would pad with zeros."""
    if len(page.dataoffsets) < math.prod(page.chunked) and not page.is_contiguous:
        raise ValueError("it has too few pixels for the size in its header")


def _normalize_axis_codes(stored_axes: str, shape: tuple[int, ...]) -> str:
    """Return the `ImageHeader.axes` for ``stored_axes``, in which tifffile allows arbitrary letters."""
    axes = stored_axes.upper().replace("P", "Q")  # positions are already split off; this is a phase axis
    if "Y" not in axes or "X" not in axes:
        axes = axes.replace("HW", "YX") if "HW" in axes else ("Q" * len(shape) + "YX")[2:]
    # Viewers display the first of the two axes as rows, and masks drawn in them must match.
    axes = axes.replace("XY", "YX")
    if axes.endswith("QYX") and shape[-1] <= _MAX_UNNAMED_CHANNELS < min(shape[-3:-1]):
        return axes[:-3] + "YXC"
    return axes


def _as_palette_indices(pixels: Array, palette: Array) -> Array:
    if pixels.dtype.kind not in "bu" or pixels.max() >= len(palette):
        raise ValueError("the pixels do not fit the palette")
    return pixels.astype(np.uint8) if pixels.dtype == np.bool_ else pixels


def has_ambiguous_alpha(page: Any, header: ImageHeader) -> bool:
    """Return whether the fourth sample of RGB may be data. tifffile writes any four planes as RGBA."""
    if not (header.is_rgb and header.has_alpha):
        return False
    is_uint8_rgba = header.dtype == np.uint8 and header.axes.endswith("S")
    return has_unspecified_sample(page) or (page.parent.is_shaped and not is_uint8_rgba)


def is_data_sample(values: Array, page: Any) -> bool:
    """Return whether ``values``, from the fourth sample of ``page``, are neither alpha nor a filler."""
    opaque = np.iinfo(values.dtype).max if values.dtype.kind in "ui" else 1
    opaque_count, zero_count = np.count_nonzero(values == opaque), np.count_nonzero(values == 0)
    if has_unspecified_sample(page):
        return values.size not in (opaque_count, zero_count)
    return bool(opaque_count <= values.size / 2)


def _check_file_complete(tiff: Any, series: Any, path: Path) -> None:
    """Reject a truncated file, which tifffile would read partially or zero-fill with only a log message."""
    handle = tiff.filehandle
    page = series.keyframe
    check_tile_count(page)
    if tiff.is_imagej and series.size // page.size < tiff.imagej_metadata.get("images", 1):
        raise ValueError("planes are missing")
    if tiff.is_ome and any(plane is None for plane in series):
        raise InputError(
            f"{path} lacks some of its planes. Keep all files of an OME-TIFF set in one directory."
        )
    last_page = tiff.pages[-1]
    if max(map(sum, zip(last_page.dataoffsets, last_page.databytecounts, strict=True))) > handle.size:
        raise ValueError("the pixel data is truncated")
    handle.seek(tiff.pages.next_page_offset)
    next_page_offset = int.from_bytes(
        handle.read(tiff.tiff.offsetsize), "little" if tiff.byteorder == "<" else "big"
    )
    if next_page_offset + tiff.tiff.tagnosize > handle.size and series.dataoffset is None:
        raise ValueError("planes are missing")
