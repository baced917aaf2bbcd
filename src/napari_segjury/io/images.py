"""Listing and reading the images of a file in every supported format."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from .._utils.errors import ErrorMessage, InputError
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array
from ..image.image import RGB, Image, as_image, infer_axes, make_image_from_rgb
from ..options import ChannelAxis
from .files import (
    MAX_IMAGE_BYTES,
    ImageTooLargeError,
    check_image_size,
    list_files,
    logger,
    translate_read_errors,
)
from .formats import OPENSLIDE_SUFFIXES, RASTER_SUFFIXES, UNSUPPORTED_SUFFIXES, detect_raster_format
from .metadata import ImageEntry, ImageHeader, ImageReader, format_image_name


def read_image(
    path: str | PathLike[str], *, image: int | str | None = None, channel_axis: ChannelAxis = "auto"
) -> Image:
    """Read a TIFF, OME-TIFF, ImageJ hyperstack, OME-Zarr, CZI, ND2, LIF, PNG, JPEG, BMP or small slide.

    Parameters
    ----------
    path
        The file, or the directory of an OME-Zarr. Of a pyramid or a slide, the finest level is read.
    image
        For a file with several images: the index or name of one, as in `list_file_images`. By default,
        images of equal shape and calibration form a stack along a leading axis P; otherwise the first is
        read, with a warning.
    channel_axis
        For a file with missing or wrong axis metadata: the index of the channel axis in the stored array, or
        None if it has no channels.

    Returns
    -------
    Image
        Pixels as ``(..., Y, X)`` or ``(..., Y, X, C)``, with the channel names, the axis types and the pixel
        size in µm where the file stores them. Alpha is dropped, and RGB with equal components is greyscale.

    Raises
    ------
    ValueError
        If the file is missing, damaged, or larger than 250 megapixels per plane or 4 GiB in total.
    """
    path = Path(path)
    pixels, header, name = _read_named_pixels(path, image)
    try:
        if channel_axis == "auto":
            result, axes = _convert_to_image(pixels, header), header.image_axes
        else:
            result, axes = as_image(pixels, channel_axis=channel_axis), infer_axes(header.axes, channel_axis)
    except InputError as error:
        raise InputError(error.message.add_prefix(f"{path}: ")) from None
    return replace(
        result,
        spacing=header.spacing,
        name=name,
        axes=axes,
        exif_orientation=header.exif_orientation,
        offset=header.offset,
    )


def list_file_images(path: str | PathLike[str]) -> list[ImageEntry]:
    """Return the ``(index, name)`` of each image in the file ``path``, without reading pixels.

    An image is a series, scene, stage position, scanned region or field of a plate well. The label, macro and
    thumbnail images of a slide are excluded. Pass the index or the name to `read_image` as ``image``.
    """
    with open_reader(Path(path)) as reader:
        return reader.entries


def read_header(path: str | PathLike[str], image: int | str | None = None) -> ImageHeader:
    """Describe the array that `read_pixels` returns, without reading it."""
    with open_reader(Path(path)) as reader:
        entries, header = _select_entries(reader, image)
        return header if len(entries) == 1 else _add_position_axis(header, len(entries))


def read_pixels(
    path: Path, image: int | str | None = None, *, allow_unread_images: bool = True
) -> tuple[Array, ImageHeader]:
    """Return the stored array of ``image`` in ``path``, selected as by `read_image`, and its header.

    Without ``allow_unread_images``, a file whose images do not form a stack requires ``image``.
    """
    return _read_named_pixels(path, image, allow_unread_images)[:2]


def list_images(directory: str | PathLike[str]) -> list[Path]:
    """Return the image files in ``directory`` in natural sort order: one per slide, and no hidden files."""
    # Unsupported image formats are included, so that reading them reports the reason.
    paths = list_files(Path(directory), (*RASTER_SUFFIXES, *UNSUPPORTED_SUFFIXES))
    if any(path.suffix.lower() in OPENSLIDE_SUFFIXES for path in paths):
        from .scanner_formats import exclude_scanner_data_files

        return exclude_scanner_data_files(paths)
    return paths


@contextmanager
def open_reader(path: Path) -> Iterator[ImageReader]:
    """Open ``path`` for the duration of the block, in which decoding errors become `InputError`."""
    with translate_read_errors(path), closing(create_reader(path)) as reader:
        yield reader


def create_reader(path: Path) -> ImageReader:
    """Return the open reader for the format of ``path``. Each format's library is imported on demand."""
    match file_format := detect_raster_format(path):
        case "TIFF":
            from .tiff import TiffReader

            reader = TiffReader(path)
            if not reader.has_overlapping_tiles:
                return reader
            reader.close()
        case "Zarr":
            from .ome_zarr import ZarrReader

            return ZarrReader(path)
        case "CZI" | "ND2" | "LIF":
            from .vendor_formats import VENDOR_READERS

            return VENDOR_READERS[file_format](path)
        case "PNG" | "JPEG" | "BMP":
            from .png_jpeg_bmp import PngJpegBmpReader

            return PngJpegBmpReader(path, file_format)
    from .scanner_formats import OpenSlideReader

    return OpenSlideReader(path)


def warn_about_unread_images(path: Path, entries: list[ImageEntry]) -> None:
    """Log that only the first of ``entries`` is used, if there are several."""
    if len(entries) > 1:
        text = f"{path} holds {len(entries)} images, and only the first ({entries[0].name}) was read."
        logger.warning(ErrorMessage(f"{text} Select one by index or name.", "image"))


def _read_named_pixels(
    path: Path, image: int | str | None, allow_unread_images: bool = True
) -> tuple[Array, ImageHeader, str]:
    with open_reader(path) as reader:
        entries, header = _select_entries(reader, image)
        check_image_size(path, header.get_size("Y"), header.get_size("X"), header.nbytes)
        if len(entries) > 1:
            return *_read_position_stack(reader, header), path.name
        if image is None and len(reader.entries) > 1 and not allow_unread_images:
            raise InputError(
                f"{path} holds {len(reader.entries)} images. Select one by index or name.", "image"
            )
        if image is None:
            warn_about_unread_images(path, reader.entries)
        return *reader.read_pixels(entries[0].index, header), format_image_name(path, entries[0])


def _select_entries(reader: ImageReader, image: int | str | None) -> tuple[list[ImageEntry], ImageHeader]:
    """Return the entries that ``image`` selects, and the header of the first."""
    entry = reader.find_entry(0 if image is None else image)
    header = reader.read_header(entry.index)
    if image is None and reader.has_stackable_images and not header.is_scan:
        other_headers = (reader.read_header(other.index) for other in reader.entries[1:])
        with suppress(InputError):  # another image is unreadable
            if all(_has_equal_layout(header, other) for other in other_headers):
                return reader.entries, header
    return [entry], header


def _has_equal_layout(first: ImageHeader, second: ImageHeader) -> bool:
    fields = ("axes", "shape", "dtype", "channels", "spacing", "is_scan")
    return all(getattr(first, field) == getattr(second, field) for field in fields)


def _add_position_axis(header: ImageHeader, position_count: int) -> ImageHeader:
    return replace(header, axes="P" + header.axes, shape=(position_count, *header.shape))


def _read_position_stack(reader: ImageReader, header: ImageHeader) -> tuple[Array, ImageHeader]:
    position_count = len(reader.entries)
    if position_count * header.nbytes > MAX_IMAGE_BYTES:
        raise ImageTooLargeError(
            f"The {position_count} images of {reader.path} exceed {MAX_IMAGE_BYTES // 2**30} GiB in total. "
            "Select one by index or name.",
            parameter="image",
        )
    first_pixels, decoded_header = reader.read_pixels(0, header)
    stack = np.empty((position_count, *first_pixels.shape), first_pixels.dtype)
    stack[0] = first_pixels
    for index in range(1, position_count):
        raise_if_cancelled()
        stack[index] = reader.read_pixels(index, header)[0]
    return stack, _add_position_axis(decoded_header, position_count)


def _convert_to_image(stored_pixels: Array, header: ImageHeader) -> Image:
    pixels, channels = header.normalize_axes(stored_pixels), header.channels
    if header.palette is not None and not header.has_intensity_values:
        pixels, channels = header.palette[:, :3].take(pixels, axis=0), RGB
    elif header.min_is_white_maximum is not None and not header.has_intensity_values:
        pixels = ~pixels if pixels.dtype == np.bool_ else header.min_is_white_maximum - pixels
    return make_image_from_rgb(pixels) if channels == RGB else as_image(Image(pixels, channels))
