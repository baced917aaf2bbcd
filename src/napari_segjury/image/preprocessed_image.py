"""The input of a segmentation method: a preprocessed plane or volume, and its palette of unique colors."""

from dataclasses import dataclass
from typing import Literal, Self

import cv2
import numpy as np

from .._utils.jit import as_read_only, jit_kernel
from .._utils.parallel import OnceCache
from .._utils.types import Array, Mask, Shape, Spacing
from .color import compute_luminance
from .components import apply_lookup_table
from .exposure import (
    Histogram,
    ValueRange,
    compute_native_histogram,
    compute_robust_range,
    compute_uint8_histogram,
    extend_range_to_spots,
    rescale_to_uint8,
)

ColorSpace = Literal["GRAY", "RGB", "LAB", "LAB_AB", "LAB_L", "LUV", "LUV_UV", "LUV_L"]

COLOR_SPACE_TITLES: dict[ColorSpace, str] = {
    "GRAY": "grey",
    "RGB": "RGB",
    "LAB": "Lab",
    "LAB_AB": "Lab colour only",
    "LAB_L": "Lab lightness",
    "LUV": "Luv",
    "LUV_UV": "Luv colour only",
    "LUV_L": "Luv lightness",
}

_CUBE_COUNT = 1 << 15


class PreprocessedImage(OnceCache):
    """A grayscale or RGB plane or volume. Threads share it, so its arrays must not be modified.

    Methods also cache their shared intermediate results here, through `get_or_compute`.
    """

    def __init__(
        self,
        pixels: Array,
        *,
        is_color: bool = False,
        spacing: Spacing | None = None,
        value_range: ValueRange | None = None,
        field_mask: Mask | None = None,
    ) -> None:
        super().__init__()
        self.pixels = pixels
        self.is_color = is_color
        self.spatial_shape: Shape = pixels.shape[:-1] if is_color else pixels.shape
        self.spacing = (
            spacing
            if spacing and len(spacing) == len(self.spatial_shape)
            else (1.0,) * len(self.spatial_shape)
        )
        self._value_range = value_range
        self._field_mask = field_mask

    @classmethod
    def from_channels(cls, values: Array, spacing: Spacing | None = None) -> Self:
        """Build from ``(..., 3)`` RGB or ``(..., 1)`` grayscale ``values``."""
        is_color = values.shape[-1] == 3
        return cls(values if is_color else values[..., 0], is_color=is_color, spacing=spacing)

    def restrict_to_field(self, field_mask: Mask) -> PreprocessedImage:
        """Return this image with the pixels outside ``field_mask`` marked as invalid."""
        return PreprocessedImage(
            self.pixels,
            is_color=self.is_color,
            spacing=self.spacing,
            value_range=self._value_range,
            field_mask=field_mask,
        )

    @property
    def valid_mask(self) -> Mask | None:
        """The finite pixels inside the field, or None for all pixels. Statistics exclude the others."""

        def compute_valid_mask() -> Mask | None:
            if self.pixels.dtype.kind != "f" or (is_finite := np.isfinite(self.pixels)).all():
                return self._field_mask
            is_finite = np.asarray(is_finite.all(axis=-1)) if self.is_color else is_finite
            return is_finite if self._field_mask is None else is_finite & self._field_mask

        return self.get_or_compute("valid", compute_valid_mask)

    def select_valid_values(self, values: Array) -> Array:
        """Return the entries of a per-pixel array at valid pixels, one row per pixel."""
        if self.valid_mask is None:
            return values.reshape(-1, *values.shape[len(self.spatial_shape) :])
        return values[self.valid_mask]

    def select_valid_indices(self, points: tuple[Array, ...]) -> tuple[Array, ...]:
        """Return the coordinates in ``points`` that are at valid pixels."""
        return points if self.valid_mask is None else tuple(axis[self.valid_mask[points]] for axis in points)

    def split_planes(self) -> list[PreprocessedImage]:
        planes = self.pixels.reshape(-1, *self.pixels.shape[len(self.spatial_shape) - 2 :])
        return [PreprocessedImage(plane, is_color=self.is_color) for plane in planes]

    def fill_invalid_pixels(self) -> Array:
        """Return a float copy for filtering, with the border's median at invalid pixels."""
        values = self.pixels.astype(np.float32 if self.pixels.itemsize <= 2 else np.float64)
        if self.valid_mask is not None:
            values[~self.valid_mask] = (
                np.median(self.select_border_values(values), axis=0) if self.valid_mask.any() else 0
            )
        return values

    @property
    def gray(self) -> Array:
        """The luminance, in the image's units."""
        return self.get_or_compute(
            "gray", lambda: compute_luminance(self.pixels) if self.is_color else self.pixels
        )

    @property
    def value_range(self) -> ValueRange:
        """The range that is rescaled to 0–255."""

        def compute_range() -> ValueRange:
            robust_range = compute_robust_range(self.select_valid_values(self.pixels))
            if self.valid_mask is not None:
                return robust_range
            return extend_range_to_spots(
                robust_range, self.pixels.reshape(-1, self.spatial_shape[-1], 3 if self.is_color else 1)
            )

        return self._value_range or self.get_or_compute("range", compute_range)

    @property
    def gray8(self) -> Array:
        """The luminance as uint8. Invalid pixels have the border's median, to resemble background."""
        return self.get_or_compute("gray8", lambda: self._to_uint8(self.gray))

    @property
    def rgb8(self) -> Array:
        """The ``(..., 3)`` uint8 colors; a grayscale image is repeated."""
        if not self.is_color:
            return self.get_or_compute("rgb8", lambda: np.repeat(self.gray8[..., None], 3, axis=-1))
        return self.get_or_compute("rgb8", lambda: self._to_uint8(self.pixels))

    @property
    def channels8(self) -> Array:
        """The image's channels as uint8: ``(..., 3)`` or ``(..., 1)``."""
        return self.rgb8 if self.is_color else self.gray8[..., None]

    @property
    def histogram8(self) -> Histogram:
        """The 256-level histogram of `gray8`."""
        return self.get_or_compute(
            "histogram8",
            lambda: compute_uint8_histogram(self.select_valid_values(self.gray8), self.value_range),
        )

    @property
    def histogram(self) -> Histogram:
        """One bin per integer for integer values that span at most 65,536 levels; otherwise `histogram8`."""
        if self.gray.dtype == np.uint8:
            return self.histogram8
        return self.get_or_compute(
            "histogram",
            lambda: compute_native_histogram(self.select_valid_values(self.gray)) or self.histogram8,
        )

    def to_color_space(self, name: ColorSpace) -> Array:
        """Return ``(..., C)`` values: uint8 for GRAY and RGB, float32 in CIE units (L* to 100) otherwise."""
        if name == "GRAY":
            return self.gray8[..., None]
        if name == "RGB":
            return self.rgb8
        color_model, _, components = name.partition("_")
        converted = self.get_or_compute(color_model, lambda: self._convert_color_model(color_model))
        return converted[..., {"": slice(None), "L": slice(1)}.get(components, slice(1, None))]

    @property
    def border_indices(self) -> tuple[Array, ...]:
        """Indices of the valid pixels on the image's outer rows and columns (of every plane of a volume)."""
        return self.get_or_compute("border", self._find_border_indices)

    def select_border_values(self, values: Array) -> Array:
        """Return the entries of a per-pixel array at the `border_indices`."""
        flat_indices = self.get_or_compute(
            "flat border", lambda: np.ravel_multi_index(self.border_indices, self.spatial_shape)
        )
        return values.reshape(-1, *values.shape[len(self.spatial_shape) :]).take(flat_indices, axis=0)

    def _find_border_indices(self) -> tuple[Array, ...]:
        if self.valid_mask is not None:
            # In a NaN-padded image, as after registration, the border is the edge of the valid region.
            planes = self.valid_mask.reshape(-1, *self.spatial_shape[-2:]).view(np.uint8)
            footprint = np.ones((3, 3), np.uint8)
            interior = np.stack([cv2.erode(_fill_holes(plane), footprint, borderValue=0) for plane in planes])
            return np.nonzero(self.valid_mask & (interior.reshape(self.spatial_shape) == 0))
        height, width = self.spatial_shape[-2:]
        side_columns = (np.arange(1, height - 1)[:, None] * width + sorted({0, width - 1})).ravel()
        last_row = np.arange(max(height - 1, 1) * width, height * width)
        border = np.concatenate([np.arange(width), side_columns, last_row])
        plane_offsets = np.arange(0, np.prod(self.spatial_shape), height * width)
        return np.unravel_index((plane_offsets[:, None] + border).ravel(), self.spatial_shape)

    def _to_uint8(self, values: Array) -> Array:
        rescaled = rescale_to_uint8(values, self.value_range)
        if self.valid_mask is not None and self.valid_mask.any():
            rescaled = rescaled.copy() if rescaled is values else rescaled
            rescaled[~self.valid_mask] = np.median(self.select_border_values(rescaled), axis=0)
        return rescaled

    def _convert_color_model(self, color_model: str) -> Array:
        normalized = np.multiply(
            self.rgb8.reshape(-1, self.spatial_shape[-1], 3), 1 / 255, dtype=np.float32, order="C"
        )
        code = {"LAB": cv2.COLOR_RGB2Lab, "LUV": cv2.COLOR_RGB2Luv}[color_model]
        return cv2.cvtColor(normalized, code, dst=normalized).reshape(*self.spatial_shape, 3)


def _fill_holes(valid_mask: Array) -> Array:
    """Return the uint8 plane ``valid_mask`` with its enclosed invalid regions filled."""
    padded = np.pad(valid_mask, 1)
    cv2.floodFill(padded, None, (0, 0), 2)
    return (padded[1:-1, 1:-1] != 2).view(np.uint8)


@dataclass(frozen=True, eq=False)
class Palette:
    """The unique colors of an image.

    Attributes
    ----------
    entries
        The colors, as an image with one row.
    counts
        The number of valid pixels of each entry.
    slots, pixel_slots
        The index of each entry, and of each pixel's color, in a sparse color table.
    """

    entries: PreprocessedImage
    counts: Array
    slots: Array
    pixel_slots: Array

    def get_coordinates(self, space: ColorSpace) -> Array:
        """Return the ``(channels, entries)`` float32 coordinates in the color space ``space``."""
        return np.array(self.entries.to_color_space(space)[0].T, np.float32, order="C")

    def map_to_pixels(self, entry_values: Array) -> Array:
        """Return the image in which each pixel has the uint8 ``entry_values`` of its entry."""
        slot_values = np.zeros(self.slots[-1] + 1, np.uint8)
        slot_values[self.slots] = entry_values
        return apply_lookup_table(slot_values, self.pixel_slots)


def get_palette(image: PreprocessedImage, space: ColorSpace) -> Palette:
    """Return the cached palette whose entries determine the coordinates of ``image`` in ``space``."""
    if space == "GRAY":
        levels = np.arange(256)
        return Palette(
            PreprocessedImage(levels.astype(np.uint8)[None]), image.histogram8.counts, levels, image.gray8
        )
    return image.get_or_compute("palette", lambda: _build_color_palette(image))


def _build_color_palette(image: PreprocessedImage) -> Palette:
    """Divide RGB space into 32³ cubes of 8³ colors, and allocate slots only for the cubes in use."""
    pixel_slots, is_cube_used = np.empty(image.spatial_shape, np.int32), np.zeros(_CUBE_COUNT, bool)
    codes = pixel_slots.reshape(-1).view(np.uint32)
    _encode_colors(as_read_only(image.rgb8).reshape(-1), codes, is_cube_used)
    cubes = np.flatnonzero(is_cube_used).astype(np.uint32)
    slot_offsets = np.zeros(_CUBE_COUNT, np.uint32)
    slot_offsets[cubes] = np.arange(len(cubes)) << 9
    counts = np.zeros(len(cubes) << 9, np.uint32)
    _count_slots(codes, slot_offsets, counts)
    slots = np.flatnonzero(counts != 0)
    colors = np.empty((3, 1, len(slots)), np.uint8)
    _decode_slots(slots, cubes, colors[:, 0])
    if image.valid_mask is not None:
        counts[:] = np.bincount(pixel_slots[image.valid_mask], minlength=len(counts))
    return Palette(
        PreprocessedImage(np.moveaxis(colors, 0, -1), is_color=True),
        counts.take(slots),
        slots,
        pixel_slots,
    )


@jit_kernel
def _encode_colors(rgb: Array, codes: Array, is_cube_used: Array) -> None:
    """Write each pixel's code: its cube index, followed by nine bits for its offset in the cube."""
    for pixel in range(len(codes)):
        red, green, blue = rgb[3 * pixel], rgb[3 * pixel + 1], rgb[3 * pixel + 2]
        cube = (red >> 3) << 10 | (green >> 3) << 5 | blue >> 3
        codes[pixel] = cube << 9 | (red & 7) << 6 | (green & 7) << 3 | blue & 7
    for pixel in range(len(codes)):  # a separate loop, so that the first one vectorizes
        is_cube_used[codes[pixel] >> np.uint32(9)] = True


@jit_kernel
def _count_slots(codes: Array, slot_offsets: Array, counts: Array) -> None:
    """Replace each of ``codes`` by its slot, and increment that slot in ``counts``."""
    for pixel in range(len(codes)):
        slot = codes[pixel] = slot_offsets[codes[pixel] >> np.uint32(9)] | codes[pixel] & np.uint32(511)
        counts[slot] += 1


@jit_kernel
def _decode_slots(slots: Array, cubes: Array, colors: Array) -> None:
    for entry in range(len(slots)):
        slot = slots[entry]
        cube = cubes[np.uint32(slot >> 9)]
        for channel in range(3):
            shift = 2 - channel
            colors[channel, entry] = (cube >> 5 * shift & 31) << 3 | slot >> 3 * shift & 7
