"""PNG, JPEG and BMP. Pillow parses the header, and the fastest exact decoder reads the pixels."""

import struct
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from pathlib import Path
from threading import Lock
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, ImageFile, ImageMode, JpegImagePlugin, PngImagePlugin

from .._utils.types import Array
from ..image.image import parse_exif_orientation
from .formats import PNG_CLASS_TABLE_KEY, SOFTWARE_TAG
from .metadata import ImageHeader, ImageReader, convert_resolution_to_spacing

_PILLOW_CLASSES: dict[str, type[ImageFile.ImageFile]] = {
    "PNG": PngImagePlugin.PngImageFile,
    "JPEG": JpegImagePlugin.JpegImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
}
_JPEG_END_MARKER = b"\xff\xd9"
_PNG_BIT_DEPTH_OFFSET = 24  # bytes from the start of the file
_size_limit_lock = Lock()


class PngJpegBmpReader(ImageReader):
    """Reads pixels in stored order; for a palette image, the indices. An animated PNG has several images."""

    has_stackable_images = False

    def __init__(self, path: Path, file_format: str) -> None:
        super().__init__(path)
        with path.open("rb") as file:
            self._image = _open_without_size_limit(_PILLOW_CLASSES[file_format], file)
            self._header_end = file.tell()

    def list_stored_names(self) -> list[str]:
        frame_count = getattr(self._image, "n_frames", 1)
        if frame_count > 1 and frame_count > self.path.stat().st_size:
            raise ValueError("it has too few pixels for the frame count in its header")
        return [""] * frame_count

    def read_header(self, index: int) -> ImageHeader:
        image = self._image
        sample_count = 3 if image.mode == "CMYK" else len(image.getbands())
        return ImageHeader(
            "YXS" if sample_count > 1 else "YX",
            (image.height, image.width, sample_count)[: 3 if sample_count > 1 else 2],
            np.dtype(ImageMode.getmode(image.mode).typestr),
            is_rgb=sample_count >= 3,
            has_alpha=sample_count in (2, 4),
            spacing=convert_resolution_to_spacing(image.info.get("dpi", (0, 0)), "inch"),
            palette=_read_palette(image) if image.mode == "P" else None,
            is_lossy=image.format == "JPEG",
            has_exact_labels=image.info.get("Software") == SOFTWARE_TAG,
            class_table=image.info.get(PNG_CLASS_TABLE_KEY, ""),
            exif_orientation=_read_exif_orientation(image),
        )

    def read_pixels(self, index: int, header: ImageHeader) -> tuple[Array, ImageHeader]:
        content = self.path.read_bytes()
        if index:
            animation = _open_without_size_limit(type(self._image), BytesIO(content))
            animation.seek(index)
            pixels = np.array(animation)
        else:
            pixels = _decode_pixels(self._image, content, self._header_end)
        if (pixels.shape, pixels.dtype) == (header.shape, header.dtype):
            return pixels, header
        # Pillow's mode understates the bit depth of 16-bit color, and ignores a transparent color.
        sample_count = pixels.shape[2] if pixels.ndim == 3 else 1
        return pixels, replace(
            header,
            axes="YXS"[: pixels.ndim],
            shape=pixels.shape,
            dtype=pixels.dtype,
            is_rgb=sample_count >= 3,
            has_alpha=sample_count in (2, 4),
        )


def _open_without_size_limit(image_class: type[ImageFile.ImageFile], file: BinaryIO) -> ImageFile.ImageFile:
    """Parse the header of ``file`` without Pillow's size limit; `check_image_size` has a higher one."""
    with _size_limit_lock:  # Pillow has only a process-wide setting
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return image_class(file)
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _decode_pixels(image: ImageFile.ImageFile, content: bytes, header_end: int) -> Array:
    if image.format == "JPEG" and image.mode != "CMYK":
        if content.find(_JPEG_END_MARKER, header_end) < 0:  # libjpeg would fill the rest with gray
            raise ValueError("the pixel data is truncated")
        if 8 * len(content) < image.height * image.width / 64:  # an 8×8 block takes at least one bit
            raise ValueError("it has too few pixels for the size in its header")
        return imagecodecs.jpeg8_decode(content)
    if image.format == "PNG" and image.mode in ("L", "RGB", "RGBA") and content[_PNG_BIT_DEPTH_OFFSET] == 8:
        return imagecodecs.spng_decode(content)
    if image.format == "PNG" and content[_PNG_BIT_DEPTH_OFFSET] == 16:  # Pillow keeps only 8 bits of color
        return imagecodecs.png_decode(content)
    decoded = _open_without_size_limit(type(image), BytesIO(content))
    return np.array(decoded.convert("RGB") if decoded.mode == "CMYK" else decoded)


def _read_exif_orientation(image: ImageFile.ImageFile) -> int:
    if "exif" not in image.info:
        return 1
    exif = Image.Exif()
    with suppress(SyntaxError, struct.error):  # viewers ignore invalid EXIF data too
        exif.load(image.info["exif"])
    return parse_exif_orientation(exif.get(ExifTags.Base.Orientation))


def _read_palette(image: ImageFile.ImageFile) -> Array:
    """Return the RGBA color of each index, by converting a strip of all 256 indices with Pillow."""
    assert image.palette is not None
    strip = Image.frombytes("P", (256, 1), bytes(range(256)))
    strip.putpalette(image.palette)
    strip.info = image.info
    return np.array(strip.convert("RGBA"))[0]
