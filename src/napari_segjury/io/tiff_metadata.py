"""The channel names, pixel size and color space of a TIFF, in each of its variants."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from .._utils.errors import InputError
from .._utils.types import Array, Spacing
from .metadata import (
    MAX_PLAUSIBLE_PIXEL_SIZE,
    ImageHeader,
    convert_resolution_to_spacing,
    convert_to_micrometers,
    is_associated_image_name,
    make_spacing,
)

TiffCalibration = tuple[list[str | None], Spacing | None]

JPEG_COMPRESSIONS = (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
SCANNER_SERIES_KINDS = ("svs", "ndpi", "scn", "bif", "philips", "huron", "mikroscan", "motic", "trestle")

_YCBCR_JPEG_2000_COMPRESSIONS = (
    tifffile.COMPRESSION.APERIO_JP2000_YCBC,
    tifffile.COMPRESSION.JPEG_2000_LOSSY,
)
_ALPHA_SAMPLE_TYPES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_RESOLUTION_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "µm"}
_MAX_IMPLICIT_ANISOTROPY = 1000
_ZEISS_DISPLAY_WIDTH = 1024  # `ap_pixel_size` refers to this width, whatever the stored width
# Bio-Formats' "c:1/2 - a.czi #1", "C1-a" from Split Channels, a file name, or MetaMorph's XML.
_GENERATED_SLICE_LABEL_PATTERN = re.compile(
    r"^[czt]:\d+(/\d+)?\b|^C\d+-|\.(tiff?|png|jpe?g|czi|nd2|lif|lsm|oi[bfr]|vsi)\b|^<", re.IGNORECASE
)


def read_calibration(tiff: Any, series: Any, header: ImageHeader, ome_image: Any) -> TiffCalibration:
    """Return the channel names and the spacing in µm of ``series``, whose OME element is ``ome_image``."""
    page = series.keyframe
    if ome_image is not None:
        names, spacing = _read_ome_calibration(ome_image)
    elif tiff.is_imagej:
        names, spacing = _read_imagej_channel_names(tiff, header), _read_imagej_spacing(tiff)
    else:
        names, spacing = _read_series_channel_names(series), None
    spacing = (
        spacing
        or _read_vendor_spacing(tiff, page)
        or _read_series_spacing(series)
        or convert_resolution_to_spacing(page.resolution, _RESOLUTION_UNITS.get(page.resolutionunit, ""))
    )
    return names, spacing[-2:] if spacing and header.get_size("Z") == 1 else spacing


def list_ome_images(tiff: Any) -> dict[int, Any]:
    """Return the OME-XML ``Image`` element of each series, by the ``id`` of the series."""
    if not tiff.is_ome:
        return {}
    elements = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image")
    if len(elements) == len(tiff.series) or len(elements) == 1:
        return dict(zip(map(id, tiff.series), elements, strict=False))
    # tifffile has skipped the images whose files are missing.
    elements_by_name = {element.get("Name"): element for element in reversed(elements)}
    return {
        id(series): elements_by_name.get(series.name, next(iter(elements), None)) for series in tiff.series
    }


def _read_ome_calibration(ome_image: Any) -> TiffCalibration:
    # Not `series.coords`, which replaces channel names with wavelengths or IDs.
    pixels = ome_image.find("{*}Pixels")
    if pixels is None:
        return [], None
    z, y, x = (
        convert_to_micrometers(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm"))
        for axis in "ZYX"
    )
    return [channel.get("Name") for channel in pixels.findall("{*}Channel")], make_spacing(z, y, x)


def _read_imagej_spacing(tiff: Any) -> Spacing | None:
    metadata, page = tiff.imagej_metadata, tiff.pages.first
    unit = metadata.get("unit")
    if unit == "inch":  # ImageJ converts any print resolution to inches
        return None
    x, y = (1 / value if value else None for value in page.resolution)
    # With unit "um", ImageJ takes a resolution per centimeter at face value. Other spellings of µm need the
    # same rule where the alternative is a pixel below 1 nm.
    is_per_centimeter = page.resolutionunit == tifffile.RESUNIT.CENTIMETER and (
        unit == "um" or (convert_to_micrometers(1, unit) == 1 and (x or 1) < 1e-3)
    )
    width = convert_to_micrometers(x, "cm" if is_per_centimeter else unit)
    height = convert_to_micrometers(y, "cm" if is_per_centimeter else metadata.get("yunit", unit))
    # ImageJ omits a `spacing` of 1, which is also its default after it imports a resolution in cm.
    depth = convert_to_micrometers(metadata.get("spacing", 1), metadata.get("zunit", unit))
    if "spacing" not in metadata and depth and width and depth > _MAX_IMPLICIT_ANISOTROPY * width:
        depth = None
    return make_spacing(depth, height, width)


def _read_imagej_channel_names(tiff: Any, header: ImageHeader) -> list[str | None]:
    """Return the slice labels if they repeat for every plane and do not name the source file."""
    labels, channel_count = tiff.imagej_metadata.get("Labels", []), header.get_size("C")
    if not isinstance(labels, list) or labels != labels[:channel_count] * (len(labels) // channel_count):
        return []
    names = [label.partition("\n")[0] for label in labels[:channel_count]]
    return [] if any(map(_GENERATED_SLICE_LABEL_PATTERN.search, names)) else names


def _read_series_channel_names(series: Any) -> list[str | None]:
    if "C" not in series.axes:
        return []
    if series.kind == "qpi":  # each channel's page has its own XML description
        roots = [_parse_qpi_description(page.aspage().description) for page in series]
        return [root.findtext("Biomarker") or root.findtext("Name") for root in roots]
    return [f"{name:g}" if isinstance(name, float) else str(name) for name in series.coords.get("C", ())]


def _parse_qpi_description(description: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(description)
    except ElementTree.ParseError:
        return ElementTree.Element("")


def _read_series_spacing(series: Any) -> Spacing | None:
    """Return the spacing that tifffile parses from the vendor's metadata."""
    if series.kind in ("generic", "uniform", "shaped", "imagej", "ome", "scn"):
        return None
    # Where the vendor's metadata has none, tifffile falls back to the resolution tags.
    units = {axis: unit for axis, unit in series.coord_units.items() if unit not in ("inch", "centimeter")}
    z, y, x = (convert_to_micrometers(series.coord_scales.get(axis), units.get(axis)) for axis in "ZYX")
    is_resolution_tag = series.kind in ("ndpi", "qpi", "indica")
    return None if is_resolution_tag and (x or 0) >= MAX_PLAUSIBLE_PIXEL_SIZE else make_spacing(z, y, x)


def _read_vendor_spacing(tiff: Any, page: Any) -> Spacing | None:
    """Return the spacing from vendor metadata that tifffile does not convert to coordinates."""
    if page.is_svs and (match := re.search(r"\|\s*MPP\s*=\s*([\d.,]+(e-?\d+)?)", page.description)):
        return make_spacing(None, None, convert_to_micrometers(match[1], "µm"))  # may have a decimal comma
    if tiff.is_fei:
        scan = tiff.fei_metadata.get("Scan", {})
        y, x = (convert_to_micrometers(scan.get(key), "m") for key in ("PixelHeight", "PixelWidth"))
        return make_spacing(None, y, x)
    if tiff.is_sem:
        size = _read_zeiss_length(tiff, "ap_image_pixel_size")
        if size is None and (display_size := _read_zeiss_length(tiff, "ap_pixel_size")):
            size = convert_to_micrometers(display_size * _ZEISS_DISPLAY_WIDTH / page.imagewidth, "µm")
        return make_spacing(None, None, size)
    if tiff.is_metaseries and (plane := tiff.metaseries_metadata["PlaneInfo"]).get(
        "spatial-calibration-state"
    ):
        unit = plane.get("spatial-calibration-units")
        y, x = (convert_to_micrometers(plane.get(f"spatial-calibration-{axis}"), unit) for axis in "yx")
        return make_spacing(None, y, x)
    return None


def _read_zeiss_length(tiff: Any, key: str) -> float | None:
    """Return the entry ``key`` in µm. tifffile does not split a value with a decimal comma from its unit."""
    size, _, unit = " ".join(map(str, tiff.sem_metadata.get(key, ())[1:])).partition(" ")
    return convert_to_micrometers(size, unit)


def read_scn_offsets(tiff: Any) -> list[tuple[int, int] | None]:
    """Return the (y, x) pixel offset in QuPath of each series of a Leica SCN, or None for a macro image.

    QuPath shows brightfield regions on one canvas, cropped to their bounding box, and others separately.
    """
    origins: list[tuple[int, int] | None] = []
    images = (
        (collection, image)
        for collection in ElementTree.fromstring(tiff.scn_metadata).findall("{*}collection")
        for image in collection.findall("{*}image")
        if image.find("{*}pixels/{*}dimension") is not None
    )
    for (collection, image), series in zip(images, tiff.series, strict=True):
        view = next(iter(image.findall("{*}view")), ElementTree.Element(""))
        top, left, width = (int(view.get(key, 0)) for key in ("offsetY", "offsetX", "sizeX"))  # nm
        covers_slide = width and all(view.get(key) == collection.get(key) for key in ("sizeX", "sizeY"))
        if is_associated_image_name(series.name) or (covers_slide and top == left == 0):
            origins.append(None)
        elif width and "S" in series.axes:
            pixel_count = series.keyframe.imagewidth
            origins.append((top * pixel_count // width, left * pixel_count // width))
        else:
            origins.append((0, 0))
    min_top, min_left = (min((origin[axis] for origin in origins if origin), default=0) for axis in (0, 1))
    return [origin and (origin[0] - min_top, origin[1] - min_left) for origin in origins]


def add_color_metadata(header: ImageHeader, page: Any) -> ImageHeader:
    """Return ``header`` with the RGB, alpha, inversion and palette fields of ``page``."""
    if "S" in header.axes:
        is_rgb = page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
        header = replace(header, is_rgb=is_rgb, has_alpha=_has_alpha(page, is_rgb))
    # tifffile writes every boolean array as MINISWHITE, although True is the foreground.
    is_boolean_array = header.dtype == np.bool_ and page.software == "tifffile.py"
    if (
        page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        and header.dtype.kind in "ub"
        and not is_boolean_array
    ):
        return replace(header, min_is_white_maximum=2**page.bitspersample - 1)
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None and not header.channels:
        colors = page.colormap.T
        palette = (colors >> 8 if colors.max() > 255 else colors).astype(np.uint8)
        # A lookup table for intensities changes gradually, unlike the palette of an indexed image.
        is_gradual = np.abs(np.diff(palette.astype(int), axis=0)).max(axis=1).mean() < 8
        return replace(
            header, palette=palette, has_intensity_values=header.has_intensity_values and bool(is_gradual)
        )
    return header


def _has_alpha(page: Any, is_rgb: bool) -> bool:
    if page.samplesperpixel != (4 if is_rgb else 2):
        return False
    return is_rgb or (len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHA_SAMPLE_TYPES)


def has_unspecified_sample(page: Any) -> bool:
    """Return whether ``page`` declares that its one extra sample is not alpha."""
    return tuple(page.extrasamples) == (tifffile.EXTRASAMPLE.UNSPECIFIED,)


def check_color_space(page: Any, path: Path) -> None:
    color_space = tifffile.PHOTOMETRIC(page.photometric).name
    is_decoded = is_cmyk(page) or (
        color_space == "YCBCR" and page.compression in (*JPEG_COMPRESSIONS, *_YCBCR_JPEG_2000_COMPRESSIONS)
    )
    if color_space not in ("MINISBLACK", "MINISWHITE", "RGB", "PALETTE") and not is_decoded:
        raise InputError(f"{path} is stored in the colour space {color_space}. Save it as RGB or grey.")


def is_cmyk(page: Any) -> bool:
    return page.photometric == tifffile.PHOTOMETRIC.SEPARATED and page.samplesperpixel == 4


def convert_cmyk_to_rgb(cmyk: Array, header: ImageHeader) -> tuple[Array, ImageHeader]:
    axis, full_scale = header.axes.index("S"), np.iinfo(cmyk.dtype).max
    inverted_cmy, inverted_key = np.split(full_scale - cmyk, [3], axis=axis)
    rgb = np.rint(inverted_cmy * (inverted_key / np.float32(full_scale))).astype(cmyk.dtype)
    return rgb, replace(header, shape=rgb.shape, is_rgb=True)


def is_decoded_as_ycbcr(page: Any) -> bool:
    """Return whether ``page`` is JPEG 2000 that decodes to YCbCr, as from Aperio or libvips."""
    tiff = page.parent
    if page.compression not in _YCBCR_JPEG_2000_COMPRESSIONS or page.shaped[-1] != 3:
        return False
    if tiff.is_ome or tiff.pages.first.software.startswith(("OME", "tifffile")):
        return False  # Bio-Formats and tifffile use the same codes for RGB
    tiff.filehandle.seek(max(page.dataoffsets))
    # The SIZ marker holds each component's bit depth and subsampling. Subsampled ones decode to RGB.
    return tiff.filehandle.read(51)[42:] == b"\7\1\1" * 3


def convert_ycbcr_to_rgb(pixels: Array) -> Array:
    import cv2

    rows = pixels.reshape(-1, *pixels.shape[-2:]).take([0, 2, 1], axis=-1)
    return cv2.cvtColor(rows, cv2.COLOR_YCrCb2RGB).reshape(pixels.shape)
