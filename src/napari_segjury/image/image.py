"""The `Image` type, its axis types and EXIF orientation, and the conversion of any array to it.

An axes string has one letter for each axis other than the channel axis: ``"YX"``, ``"ZYX"``, ``"TYX"`` or
``"TZYX"``, with ``Q`` for an axis of unknown type and a leading ``P`` for stage positions. Q is treated like
Z. P and T are frame axes, which are never spatial.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array, Shape, Spacing
from ..options import ChannelAxis

LeadingIndex = tuple[int | slice, ...]
"""An index into the leading axes of an array."""

_AXES_PATTERN = re.compile(r"P?Q*T?Q*Z?YX|X")
FRAME_AXES = "PT"

# For each EXIF orientation: whether to transpose, then the steps along rows and columns.
_EXIF_TRANSFORMS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}

RGB = ("red", "green", "blue")


def resolve_axes(axes: str, ndim: int, spacing: Spacing | None) -> str:
    """Validate ``axes`` for ``ndim`` dimensions, or return the default if it is empty.

    By default the axis before Y is Z if ``spacing`` has three entries; other leading axes are Q.
    """
    if not axes:
        return ("ZYX" if spacing and len(spacing) == 3 else "YX").rjust(ndim, "Q")[-ndim:]
    if len(axes) != ndim or not _AXES_PATTERN.fullmatch(axes):
        raise InputError(
            f"The axes {axes!r} are invalid for {ndim} dimensions. Give one letter per axis, without "
            "channels, in the order TZYX, and Q for an unknown axis."
        )
    return axes


def infer_axes(stored_axes: str, channel_axis: int | None = None) -> str:
    """Return valid axes for the arbitrary axis letters of a file, without the one at ``channel_axis``."""
    letters = list(stored_axes)
    if channel_axis is not None:
        del letters[channel_axis]
    leading_letters = letters[:-2]
    axes = ["Q"] * len(leading_letters)
    if "T" in leading_letters:
        axes[leading_letters.index("T")] = "T"
    if leading_letters[:1] == ["P"]:
        axes[0] = "P"
    if leading_letters[-1:] == ["Z"]:
        axes[-1] = "Z"
    return "".join(axes) + "YX"


def trim_spacing(spacing: Spacing | None, axes: str) -> Spacing | None:
    """Return the trailing entries of ``spacing`` that belong to the spatial axes in ``axes``."""
    return spacing[-len(axes.removeprefix("P").rpartition("T")[2]) :] if spacing else None


def has_time_axis(axes: str) -> bool:
    """Return whether ``axes`` describes a time series."""
    return "T" in axes


def has_frame_axis(axes: str) -> bool:
    """Return whether ``axes`` has a P or T axis, across which objects and distances never extend."""
    return "T" in axes or "P" in axes


def get_spatial_axes(axes: str) -> str:
    """Return ``axes`` without P and T."""
    return axes.replace("P", "").replace("T", "")


def has_depth_axis(axes: str) -> bool:
    """Return whether objects extend across planes, that is, whether there is a Z or Q axis."""
    return "Z" in axes or "Q" in axes


def iter_frame_indices(axes: str, shape: Shape) -> Iterator[LeadingIndex]:
    """Return the index of each frame of an array of ``shape``; without P and T, the single index ``()``."""
    leading_axes = axes.rstrip("QZYX")
    keys_by_axis: list[Iterable[int | slice]] = [
        range(size) if axis in FRAME_AXES else [slice(None)]
        for axis, size in zip(leading_axes, shape, strict=False)
    ]
    return itertools.product(*keys_by_axis)


def get_subimage_axes(axes: str, index: LeadingIndex) -> str:
    """Return the axes that remain after indexing with ``index``."""
    sliced_axes = (axis for axis, key in zip(axes, index, strict=False) if isinstance(key, slice))
    return "".join(sliced_axes) + axes[len(index) :]


def parse_exif_orientation(tag_value: object) -> int:
    """Return ``tag_value`` as an orientation from 1 to 8; viewers treat an invalid value as 1."""
    return int(tag_value) if isinstance(tag_value, int) and tag_value in _EXIF_TRANSFORMS else 1


def apply_exif_orientation(array: Array, orientation: int) -> Array:
    """Return an upright view of the ``(Y, X, ...)`` ``array``, which is in stored order."""
    is_transposed, row_step, column_step = _EXIF_TRANSFORMS[orientation]
    return (array.swapaxes(0, 1) if is_transposed else array)[::row_step, ::column_step]


def undo_exif_orientation(array: Array, orientation: int) -> Array:
    """Return a view in stored order of the upright ``(Y, X, ...)`` ``array``."""
    is_transposed, row_step, column_step = _EXIF_TRANSFORMS[orientation]
    flipped = array[::row_step, ::column_step]
    return flipped.swapaxes(0, 1) if is_transposed else flipped


@dataclass(frozen=True, eq=False)
class Image:
    """Pixels and their metadata. ``np.asarray(image)`` returns the pixels.

    Attributes
    ----------
    pixels
        ``(..., Y, X)``, or ``(..., Y, X, C)`` if there are channels.
    channels
        The name of each channel; empty for a grayscale image.
    spacing
        The pixel size in µm along the trailing spatial axes: ``(y, x)`` or ``(z, y, x)``. None if unknown.
    name
        The source of the image, for messages.
    axes
        The type of each axis other than the channel axis: "YX", "ZYX", "TYX" or "TZYX", with "Q" for an
        unknown type and a leading "P" for stage positions. By default the axis before Y is Z if ``spacing``
        has three entries, and otherwise Q.
    exif_orientation
        The file's EXIF orientation, from 1 (upright) to 8. It is not applied to ``pixels``.
    offset
        The (y, x) coordinates of the first pixel in QuPath; non-zero for a region of a Leica SCN slide.
    """

    pixels: Array
    channels: tuple[str, ...] = ()
    spacing: Spacing | None = None
    name: str = ""
    axes: str = ""
    exif_orientation: int = 1
    offset: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        axes = resolve_axes(self.axes, np.ndim(self.pixels) - bool(self.channels), self.spacing)
        object.__setattr__(self, "axes", axes)
        object.__setattr__(self, "spacing", trim_spacing(self.spacing, axes))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.pixels, dtype=dtype, copy=copy)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.pixels.dtype

    @property
    def spatial_shape(self) -> Shape:
        """The shape without the channel axis, which is the shape of a mask for this image."""
        return self.shape[:-1] if self.channels else self.shape

    @property
    def is_rgb(self) -> bool:
        return self.channels == RGB

    def get_subimage(self, index: LeadingIndex) -> Image:
        """Return a view of the plane or volume at ``index`` along the leading axes."""
        return replace(self, pixels=self.pixels[index], axes=get_subimage_axes(self.axes, index))

    def iter_frames(self) -> Iterator[Image]:
        """Yield a view of each frame along P and T; without these axes, the whole image."""
        return map(self.get_subimage, iter_frame_indices(self.axes, self.shape))


def as_image(source: Any, *, channel_axis: ChannelAxis = "auto") -> Image:
    """Convert ``source`` to an `Image` with contiguous pixels in native byte order.

    By default ``(Y, X, 3)`` and ``(Y, X, 4)`` are RGB, alpha is dropped, and RGB with equal components is
    grayscale. ``channel_axis`` is the index of the channel axis, or None if there are no channels.
    """
    if isinstance(source, Image):
        if channel_axis == "auto":
            return replace(source, pixels=_as_pixel_array(source.pixels))
        image = as_image(source.pixels, channel_axis=channel_axis)
        axes = infer_axes(source.axes + "C" * bool(source.channels), channel_axis)
        return replace(source, pixels=image.pixels, channels=image.channels, axes=axes)
    pixels = _as_pixel_array(source)
    if channel_axis == "auto":
        if pixels.ndim == 3 and pixels.shape[-1] in (3, 4):
            return make_image_from_rgb(pixels)
        channel_axis = -1 if pixels.ndim == 3 and pixels.shape[-1] == 1 else None
    if channel_axis is None:
        return Image(pixels)
    if pixels.ndim < 3 or channel_axis not in range(-pixels.ndim, pixels.ndim):
        raise InputError(
            f"An image of shape {pixels.shape} cannot have its channels on axis {channel_axis!r}.",
            parameter="channel_axis",
        )
    pixels = _as_pixel_array(np.moveaxis(pixels, channel_axis, -1))
    channel_count = pixels.shape[-1]
    if channel_count == 1:
        return Image(pixels[..., 0])
    if channel_count == 3:
        return make_image_from_rgb(pixels)
    return Image(pixels, make_channel_names(channel_count))


def make_image_from_rgb(pixels: Array) -> Image:
    """Return channels-last RGB or RGBA ``pixels`` as RGB, or as grayscale if the components are equal."""
    # Every 16th row identifies almost any color image without a full pass.
    if _is_grayscale(pixels[..., ::16, :, :]) and _is_grayscale(pixels):
        return Image(_as_pixel_array(pixels[..., 0]))
    return Image(_as_pixel_array(pixels[..., :3]), RGB)


def make_channel_names(count: int) -> tuple[str, ...]:
    """Return default names for ``count`` channels, numbered from 0 like the ``channel`` option."""
    return tuple(f"channel {index}" for index in range(count))


def _is_grayscale(pixels: Array) -> bool:
    is_float = pixels.dtype.kind == "f"
    return all(np.array_equal(pixels[..., 0], pixels[..., channel], equal_nan=is_float) for channel in (1, 2))


def _as_pixel_array(source: Any) -> Array:
    pixels = np.asarray(source)
    if pixels.dtype.kind not in "buif":
        raise InputError(
            f"An image must be an array of real numbers, not {type(source).__name__} of {pixels.dtype}. "
            "Open a file with read_image."
        )
    if pixels.ndim < 2 or pixels.size == 0:
        raise InputError(f"An image needs rows and columns of pixels, but this has shape {pixels.shape}.")
    if pixels.dtype == bool:
        return np.ascontiguousarray(pixels, dtype=np.uint8) * np.uint8(255)
    dtype = pixels.dtype.newbyteorder("=")
    return np.ascontiguousarray(pixels, dtype=np.float32 if dtype == np.float16 else dtype)
