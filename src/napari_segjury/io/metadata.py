"""The format-independent header and reader interface, and the conversion of pixel sizes to µm."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._utils.errors import InputError, make_unknown_name_error
from .._utils.types import Array, Spacing
from ..image.image import RGB, infer_axes, make_channel_names

_MICROMETERS_PER_UNIT = {
    **dict.fromkeys(("µm", "μm", "um", "\\u00b5m", "\\u03bcm", "micron", "micrometer", "micrometre"), 1.0),
    **dict.fromkeys(("pm", "picometer"), 1e-6),
    **dict.fromkeys(("å", "\\u00c5", "\\u212b", "angstrom"), 1e-4),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-3),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e3),
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e4),
    **dict.fromkeys(("m", "meter", "metre"), 1e6),
    **dict.fromkeys(("in", "inch"), 25400.0),
}
_PRINT_DPI = (72, 96, 150, 300, 600, 1200)
MAX_PLAUSIBLE_PIXEL_SIZE = 40.0  # µm; a resolution tag below about 640 dpi describes a screen or a printer
# Converters keep the scanner's name, alone ("macro image") or after the file name ("a.vsi - label").
_ASSOCIATED_IMAGE_PATTERN = re.compile(
    r"(.*( - | \[|\.\w+ ))?(slide ?)?(label|macro|overview|thumbnail|preview)([ _]?image)?\]?( #?\d+)?",
    re.IGNORECASE,
)


class ImageEntry(NamedTuple):
    """One image of a file. ``name`` is unique in the file, and empty if the file has one image."""

    index: int  # type: ignore[assignment]  # shadows tuple.index
    name: str


@dataclass(frozen=True, eq=False)
class ImageHeader:
    """The metadata of a stored array.

    Attributes
    ----------
    axes
        One letter per stored axis: Y, X, Z, T, P for positions, C for channels, S for the samples of a pixel,
        or any other letter for an unknown axis.
    stored_channel_names
        The channel names in the file, if any.
    is_rgb, has_alpha
        Whether the samples are red, green and blue, and whether the last sample is alpha.
    spacing
        The pixel size in µm: ``(y, x)`` or ``(z, y, x)``.
    palette
        The 8-bit RGB or RGBA color of each stored value.
    min_is_white_maximum
        For an image that displays 0 as white, the value that it displays as black.
    has_intensity_values
        Whether the palette or the inversion is only a lookup table for displaying intensities.
    is_lossy
        Whether the values were JPEG-compressed.
    has_exact_labels
        Whether the values are labels that need no decoding, as in the masks that this package writes.
    class_table
        The JSON class names that `write_mask` stores with such labels, or "".
    is_scan
        Whether the image is a pyramid or comes from a slide scanner.
    exif_orientation, offset
        As for an `Image`.
    """

    axes: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    stored_channel_names: Sequence[str | None] = ()
    is_rgb: bool = False
    has_alpha: bool = False
    spacing: Spacing | None = None
    palette: Array | None = None
    min_is_white_maximum: int | None = None
    has_intensity_values: bool = False
    is_lossy: bool = False
    has_exact_labels: bool = False
    class_table: str = ""
    is_scan: bool = False
    exif_orientation: int = 1
    offset: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if len(self.axes) != len(self.shape) or self.axes.count("Y") != 1 or self.axes.count("X") != 1:
            raise ValueError(f"its axes {self.axes} of shape {self.shape} are not those of an image")

    def get_size(self, axes: str) -> int:
        """Return the product of the sizes of the stored axes whose letters are in ``axes``."""
        return math.prod(size for axis, size in zip(self.axes, self.shape, strict=True) if axis in axes)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def fill_value(self) -> int:
        """The value of unscanned pixels: white, like empty glass, for uint8 RGB, and otherwise 0."""
        return 255 if self.is_rgb and self.dtype == np.uint8 else 0

    @property
    def channels(self) -> tuple[str, ...]:
        """A unique name for each channel after `normalize_axes`; empty for a grayscale image."""
        channel_count = self.get_size("C") * (self.get_size("S") - self.has_alpha)
        if channel_count == 1:
            return ()
        if self.is_rgb and channel_count == 3:
            return RGB
        default_names = make_channel_names(channel_count)
        if len(self.stored_channel_names) != channel_count:
            return default_names
        names = [
            name or default for name, default in zip(self.stored_channel_names, default_names, strict=True)
        ]
        if tuple(name.lower() for name in names) == RGB:
            return RGB
        return tuple(f"{name} {index}" if names.count(name) > 1 else name for index, name in enumerate(names))

    @property
    def image_axes(self) -> str:
        """The `Image.axes` of the array that `normalize_axes` returns."""
        leading_axes = self._axis_order[: self._axis_order.index(self.axes.index("Y"))]
        return infer_axes("".join(self.axes[axis] for axis in leading_axes if self.shape[axis] > 1) + "YX")

    def normalize_axes(self, pixels: Any, *, keep_alpha: bool = False) -> Any:
        """Reorder NumPy or dask ``pixels`` to ``(..., Z, Y, X)`` or ``(..., Z, Y, X, C)``.

        Axes of size 1 other than Y and X are removed.
        """
        pixels = pixels.transpose(self._axis_order)
        if self.has_alpha and not keep_alpha:
            pixels = pixels[..., :-1]
        row_axis = self._axis_order.index(self.axes.index("Y"))
        leading_shape = tuple(size for size in pixels.shape[:row_axis] if size > 1)
        plane_shape = pixels.shape[row_axis : row_axis + 2]
        channel_count = math.prod(pixels.shape[row_axis + 2 :])
        return pixels.reshape(leading_shape + plane_shape + ((channel_count,) if channel_count > 1 else ()))

    @property
    def _axis_order(self) -> list[int]:
        return sorted(range(len(self.axes)), key=lambda axis: "ZYXCS".find(self.axes[axis]))


class ImageReader(ABC):
    """An open file with one or more images. The caller translates its exceptions and closes it."""

    has_stackable_images = True
    """Whether images with equal headers are stage positions."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def list_stored_names(self) -> Sequence[str]:
        """Return the stored name of each image, which may be empty or repeated."""

    @abstractmethod
    def read_header(self, index: int) -> ImageHeader:
        """Describe image ``index`` without reading its pixels."""

    @abstractmethod
    def read_pixels(self, index: int, header: ImageHeader) -> tuple[Array, ImageHeader]:
        """Return the finest level of image ``index`` in stored axis order, and its final ``header``."""

    def list_plane_sources(self, index: int) -> tuple[tuple[Path, int], ...]:
        """Return the file and byte offset of each plane of image ``index``, if it spans several files."""
        return ()

    def close(self) -> None:  # noqa: B027
        """Release the file handle, if there is one."""

    @cached_property
    def entries(self) -> list[ImageEntry]:
        """The images of the file. An empty or repeated name gets the suffix ``#<index>``."""
        names = [name.strip() for name in self.list_stored_names()]
        if not names:
            raise ValueError("it holds no image")
        if len(names) == 1:
            return [ImageEntry(0, "")]
        while True:  # a suffixed name can collide with a stored one
            counts = Counter(names)
            if len(counts) == len(names) and "" not in counts:
                return [ImageEntry(*entry) for entry in enumerate(names)]
            names = [
                name if name and counts[name] == 1 else f"{name} #{index}".lstrip()
                for index, name in enumerate(names)
            ]

    def find_entry(self, image: int | str) -> ImageEntry:
        """Return the entry whose index or name is ``image``."""
        if isinstance(image, str):
            entries_by_name = {entry.name: entry for entry in self.entries if entry.name}
            if image not in entries_by_name:
                error = make_unknown_name_error("image", image, entries_by_name, "image")
                raise InputError(error.message.add_prefix(f"{self.path}: "))
            return entries_by_name[image]
        if isinstance(image, bool) or not isinstance(image, Integral) or not 0 <= image < len(self.entries):
            raise InputError(
                f"{self.path} has no image {image!r}. Give a name, or an index from 0 to "
                f"{len(self.entries) - 1}.",
                parameter="image",
            )
        return self.entries[image]


def format_image_name(path: Path, entry: ImageEntry) -> str:
    """Return the `Image.name` of ``entry`` in the file ``path``."""
    return f"{path.name} [{entry.name}]" if entry.name else path.name


def is_associated_image_name(name: str) -> bool:
    """Return whether ``name`` denotes the label, macro, overview or thumbnail image of a slide."""
    return _ASSOCIATED_IMAGE_PATTERN.fullmatch(name.strip()) is not None


def convert_to_micrometers(size: float | str | None, unit: str | None) -> float | None:
    """Return ``size`` in µm, or None if it is missing, has an unknown ``unit`` or is a print resolution."""
    factor = _MICROMETERS_PER_UNIT.get(str(unit).strip().lower().removesuffix("s"))
    try:
        magnitude = abs(float(str(size).replace(",", ".")))  # the writer's locale may use a decimal comma
    except ValueError:
        return None
    if factor is None or not 0 < magnitude < math.inf:
        return None
    # A stack acquired top-down has a negative step. Rounding gives 0.4, not 0.39999999999999974.
    length = float(f"{magnitude * factor:.12g}")
    return None if any(math.isclose(length, 25400 / dpi, rel_tol=3e-4) for dpi in _PRINT_DPI) else length


def convert_resolution_to_spacing(resolution: tuple[float, float], unit: str) -> Spacing | None:
    """Return the spacing for an (x, y) ``resolution`` in pixels per ``unit``, or None if implausible."""
    x, y = (convert_to_micrometers(1 / value, unit) if value else None for value in resolution)
    return (y, x) if x and y and max(x, y) < MAX_PLAUSIBLE_PIXEL_SIZE else None


def make_spacing(z: float | None, y: float | None, x: float | None) -> Spacing | None:
    """Return ``(z, y, x)``, ``(y, x)`` or None, depending on which are known. ``y`` defaults to ``x``."""
    y = y or x
    if not x or not y:
        return None
    return (z, y, x) if z else (y, x)
