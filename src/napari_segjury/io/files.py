"""Read errors, size limits and directory listings, shared by all readers."""

import importlib
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._utils.errors import InputError
from .._utils.parallel import Cancelled

MAX_PLANE_PIXELS = 250_000_000
MAX_IMAGE_BYTES = 4 * 2**30
"""The limit for all planes and channels together."""

logger = logging.getLogger("napari_segjury")

# Without a handler, these libraries would print their own warnings about a damaged file to stderr.
for _library in ("tifffile", "imagecodecs", "roifile", "czifile", "liffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


class ImageTooLargeError(InputError):
    """An image that is too large to load into memory."""


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception raised while decoding ``path`` to a one-line `InputError` that names it."""
    try:
        yield
    except InputError, Cancelled:
        raise
    except MemoryError:
        raise ImageTooLargeError(f"{path} does not fit in memory. Crop it, or treat it as a slide.") from None
    except ImportError as error:
        raise InputError(f"{path} needs a decoder that is missing ({error}). Save it another way.") from error
    except Exception as error:  # decoders raise almost any exception type on damaged data
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        cause = " ".join(str(error).split())[:120] or type(error).__name__
        raise InputError(f"{path} is truncated or damaged ({cause}). Copy or export it again.") from error


def import_reader_library(module_name: str, extra: str, path: Path) -> Any:
    """Import ``module_name``, or raise an `InputError` that names the ``extra`` that ``path`` requires."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"{path} requires the package {module_name} ({' '.join(str(error).split())[:80]}). "
            f'Install it with: pip install "napari-segjury[{extra}]"'
        ) from error


def check_image_size(path: Path, height: int, width: int, size_in_bytes: int) -> None:
    """Raise `ImageTooLargeError` if the sizes from the header of ``path`` exceed the limits."""
    if height * width > MAX_PLANE_PIXELS:
        raise ImageTooLargeError(
            f"{path} is too large to load: {height}×{width} pixels, and the limit is "
            f"{MAX_PLANE_PIXELS // 10**6} megapixels. Treat it as a slide: run `segjury apply` on it as a "
            "tiled TIFF or OME-Zarr, or work on a region of it in napari."
        )
    if size_in_bytes > MAX_IMAGE_BYTES:
        raise ImageTooLargeError(
            f"{path} is too large to load: {size_in_bytes / 2**30:.1f} GiB, and the limit is "
            f"{MAX_IMAGE_BYTES // 2**30} GiB. Split the stack, or treat a single plane as a slide."
        )


def list_directory(directory: Path) -> list[Path]:
    """Return the entries of ``directory`` in natural sort order, without hidden and ``__MACOSX`` ones."""
    with translate_read_errors(directory):
        entries = [path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    return sorted(entries, key=_get_natural_sort_key)


def list_files(directory: Path, suffixes: Collection[str]) -> list[Path]:
    """Return the entries of `list_directory` whose lowercase suffix is in ``suffixes``."""
    return [path for path in list_directory(directory) if path.suffix.lower() in suffixes]


def get_stem(path: Path) -> str:
    """Return the name of ``path`` without its suffix, including an inner ``.ome`` or ``.geojson``."""
    name = path.name if path.is_dir() and path.suffix.lower() != ".zarr" else path.stem
    return re.sub(r"\.(ome|(geo)?json)$", "", name, flags=re.IGNORECASE)


def _get_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    parts = re.split(r"(\d+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name
