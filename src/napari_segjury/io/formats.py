"""The supported file formats, and their detection from file content."""

from pathlib import Path
from typing import Literal

from .._utils.errors import InputError, look_up_name

SOFTWARE_TAG = "napari-segjury"
"""Identifies the masks that this package writes, whose values are exact labels."""
TIFF_CLASS_TABLE_TAG = 285
"""The TIFF tag (PageName) in which such a mask stores its class names."""
PNG_CLASS_TABLE_KEY = "segjury classes"

RasterFormat = Literal["TIFF", "PNG", "JPEG", "BMP", "Zarr", "CZI", "ND2", "LIF", "OpenSlide"]
_SIGNATURES: dict[RasterFormat, tuple[bytes, ...]] = {
    "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "PNG": (b"\x89PNG",),
    "JPEG": (b"\xff\xd8\xff",),
    "BMP": (b"BM",),
    "CZI": (b"ZISR",),
    "ND2": (b"\xda\xce\xbe\x0a",),
    "LIF": (b"\x70\0\0\0",),
}
_TIFF_SUFFIXES = (".tif", ".tiff", ".btf", ".tf8", ".lsm", ".stk", ".qptiff", ".svs", ".ndpi", ".scn", ".bif")
VENDOR_SUFFIXES = (".czi", ".nd2", ".lif")
OPENSLIDE_SUFFIXES = (".mrxs", ".dcm", ".vms", ".vmu", ".svslide")
RASTER_SUFFIXES = (
    *_TIFF_SUFFIXES,
    *VENDOR_SUFFIXES,
    *OPENSLIDE_SUFFIXES,
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".zarr",
)
ANNOTATION_SUFFIXES = (".geojson", ".json", ".gz", ".roi", ".zip")
_PREVIEW_ONLY_SUFFIXES = (".vsi", ".cr2", ".nef", ".dng")  # TIFF containers that yield only a preview
UNSUPPORTED_SUFFIXES = (*_PREVIEW_ONLY_SUFFIXES, ".oib", ".oir", ".ims", ".jp2", ".webp")
"""The suffixes of image formats that have no reader."""
MASK_FORMATS = {"tif": ".tif", "png": ".png", "geojson": ".geojson", "roi": ".zip"}
"""The file suffix of each output format for masks."""


def get_mask_suffix(name: str) -> str:
    """Return the suffix for ``name``, which is a key or a suffix of `MASK_FORMATS`."""
    suffix = "." + name.lower().removeprefix(".")
    return (
        suffix if suffix in MASK_FORMATS.values() else look_up_name("mask format", name.lower(), MASK_FORMATS)
    )


def is_annotation_file(path: Path) -> bool:
    return path.suffix.lower() in ANNOTATION_SUFFIXES


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def read_magic_bytes(path: Path) -> bytes:
    """Return the first four bytes of ``path``, which identify its format."""
    with path.open("rb") as file:
        magic_bytes = file.read(4)
    if not magic_bytes:
        raise InputError(f"{path} is empty. Copy or export it again.")
    return magic_bytes


def detect_raster_format(path: Path) -> RasterFormat:
    """Return the format of ``path`` from its content, or from its suffix if it has no unique signature."""
    if path.is_dir():
        if is_zarr(path):
            return "Zarr"
        raise InputError(f"{path} is a directory. Name a file in it.")
    magic_bytes, suffix = read_magic_bytes(path), path.suffix.lower()
    if suffix in OPENSLIDE_SUFFIXES:  # a MIRAX index file is a JPEG preview, and DICOM may be valid TIFF
        return "OpenSlide"
    for file_format, signatures in _SIGNATURES.items():
        if magic_bytes.startswith(signatures) and suffix not in _PREVIEW_ONLY_SUFFIXES:
            return file_format
    if suffix == ".nd2" and magic_bytes == b"\0\0\0\x0c":  # version 1 is a JPEG 2000 container
        return "ND2"
    if suffix in VENDOR_SUFFIXES:
        raise InputError(f"{path} has no valid {suffix[1:].upper()} signature. Copy or export it again.")
    raise InputError(
        f"{path} is not a TIFF, PNG, JPEG, BMP, OME-Zarr, CZI, ND2 or LIF image. Export it as one of these."
    )


def list_dependent_paths(path: Path) -> list[Path]:
    """Return the other files and directories that store pixels of the image file ``path``."""
    if path.suffix.lower() in OPENSLIDE_SUFFIXES:
        from .scanner_formats import list_scanner_data_paths

        return list_scanner_data_paths(path)
    return []
