"""Preprocessing an image for segmentation: channel selection, background flattening and smoothing."""

from typing import Self

import cv2
import numpy as np
from pydantic import Field, model_validator

from .._utils.errors import InputError, make_unknown_name_error
from .._utils.parallel import iter_chunk_bounds
from .._utils.types import Array, Shape
from ..options import Channel, PreprocessingOptions
from .color import DERIVED_CHANNELS
from .exposure import ValueRange, rescale_to_uint8
from .image import RGB, Image
from .preprocessed_image import PreprocessedImage
from .scratches import remove_scratches

_LAB_CHANNELS = {"lightness": 0, "green-red": 1, "blue-yellow": 2}
_COMPUTED_CHANNELS = (*DERIVED_CHANNELS, *_LAB_CHANNELS)
_TWO_CHANNEL_COLORS = ((1, 0, 1), (0, 1, 0))  # magenta and green have similar luminance
_MULTICHANNEL_COLORS = ((1, 0, 0), (0, 1, 0), (0, 0, 1), (1, 1, 0), (0, 1, 1), (1, 0, 1), (1, 1, 1))

THUMBNAIL_RADIUS = 5
"""The median radius in pixels after downsampling for `estimate_background`."""

_MEDIAN_BATCH_SIZE = 100_000


def list_channel_choices(image: Image) -> tuple[str, ...]:
    """Return the names of the single channels that can be selected in ``image``."""
    return ("grey", *RGB, *_COMPUTED_CHANNELS) if image.is_rgb else image.channels


def select_channel(
    image: Image, channel: Channel, ranges: tuple[ValueRange, ...] | None = None
) -> tuple[Array, bool]:
    """Return the pixels of ``channel``, and whether they are RGB.

    ``ranges`` defaults to the `compute_channel_ranges` of ``image``.
    """
    if isinstance(channel, tuple):
        if len(channel) == 1:
            return select_channel(image, channel[0], ranges)
        channels = [PreprocessedImage(_extract_channel(image, key)) for key in channel]
        return _make_composite(channels, ranges), True
    if image.channels and not image.is_rgb and channel in (None, "grey", "colour"):
        raise InputError(
            f"{image.name or 'The image'} has {len(image.channels)} channels ({', '.join(image.channels)}). "
            "Choose one or several by name or by number from 0.",
            parameter="channel",
        )
    if channel is None:
        return image.pixels, image.is_rgb
    return (
        (_as_rgb(image), True) if channel == "colour" else (_extract_channel(image, channel, ranges), False)
    )


def compute_channel_ranges(image: Image, channel: Channel) -> tuple[ValueRange, ...] | None:
    """Return the value ranges that `select_channel` uses for ``channel``, or None if it uses none."""
    keys = channel if isinstance(channel, tuple) else (channel,)
    if len(keys) > 1:
        return tuple(
            PreprocessedImage(_extract_channel(image, key)).value_range for key in keys if key is not None
        )
    is_computed = any(key in _COMPUTED_CHANNELS and key not in image.channels for key in keys)
    return (_compute_color_range(image),) if is_computed else None


def _extract_channel(image: Image, channel: int | str, ranges: tuple[ValueRange, ...] | None = None) -> Array:
    if channel in image.channels:
        channel = image.channels.index(channel)
    if isinstance(channel, int):
        channel_count = len(image.channels) or 1
        if not 0 <= channel < channel_count:
            raise InputError(
                f"There is no channel {channel}: the image has {channel_count}, numbered from 0."
            )
        return np.ascontiguousarray(image.pixels[..., channel]) if image.channels else image.pixels
    if image.channels and not image.is_rgb:
        raise make_unknown_name_error("channel", channel, image.channels)
    if channel == "grey" or channel in RGB:
        return PreprocessedImage(image.pixels, is_color=image.is_rgb).gray
    if channel not in _COMPUTED_CHANNELS:
        raise make_unknown_name_error("channel", channel, ("grey", *RGB, *_COMPUTED_CHANNELS))
    value_range = ranges[0] if ranges else _compute_color_range(image)
    return _compute_derived_channel(
        PreprocessedImage(_as_rgb(image), is_color=True, value_range=value_range), channel
    )


def _compute_color_range(image: Image) -> ValueRange:
    """Return a range from 0 to the image's upper limit: color conversion requires a true black level."""
    low, high = PreprocessedImage(image.pixels, is_color=image.is_rgb).value_range
    return (0.0, 1.0) if low >= 0 and 0.5 < high <= 1 else (min(low, 0.0), high)


def _compute_derived_channel(image: PreprocessedImage, name: str) -> Array:
    if name in _LAB_CHANNELS:
        values = image.to_color_space("LAB")[..., _LAB_CHANNELS[name]].copy()
    else:
        values = DERIVED_CHANNELS[name](image.rgb8)
    if image.valid_mask is not None:
        values[~image.valid_mask] = np.nan
    return values


def _as_rgb(image: Image) -> Array:
    return image.pixels if image.is_rgb else np.repeat(image.pixels[..., None], 3, axis=-1)


def _make_composite(channels: list[PreprocessedImage], ranges: tuple[ValueRange, ...] | None) -> Array:
    """Combine ``channels`` into RGB, each rescaled to 0–255 so that none dominates."""
    if not channels:
        raise InputError("No channel was chosen. Name at least one.")
    if ranges and len(ranges) != len(channels):
        raise InputError(f"There are {len(ranges)} channel ranges for {len(channels)} channels.")
    colors = np.array(_TWO_CHANNEL_COLORS if len(channels) == 2 else _MULTICHANNEL_COLORS, np.uint8)
    composite = np.zeros((*channels[0].spatial_shape, 3), np.uint8)
    for index, channel in enumerate(channels):
        rescaled = rescale_to_uint8(channel.pixels, ranges[index] if ranges else channel.value_range)
        np.maximum(composite, rescaled[..., None] * colors[index % len(colors)], out=composite)
    for channel in channels:
        if channel.valid_mask is not None:
            composite = np.where(channel.valid_mask[..., None], composite, np.float32(np.nan))
    return composite


def compute_default_flatten_radius(shape: Shape) -> float:
    """Return the radius in pixels that ``flatten=True`` uses for an image of ``shape``."""
    return max(8.0, round(float(np.sqrt(shape[-2] * shape[-1])) / 14))


def estimate_background(plane: Array, radius: float) -> Array:
    """Return the local median within ``radius``, which follows a well's edge but not small objects."""
    height, width = plane.shape[:2]
    scale = min(1.0, THUMBNAIL_RADIUS / radius)
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    thumbnail = cv2.resize(plane, size, interpolation=cv2.INTER_AREA)
    thumbnail = _apply_median_filter(thumbnail, round(radius * scale))
    return cv2.resize(thumbnail, (width, height), interpolation=cv2.INTER_LINEAR)


def _apply_median_filter(plane: Array, radius: int) -> Array:
    """Sort each square window: SciPy is several times slower, and OpenCV has large ones only for uint8."""
    window_size = 2 * radius + 1
    padded = np.pad(plane, [(radius, radius)] * 2 + [(0, 0)] * (plane.ndim - 2), mode="edge")
    windows = np.lib.stride_tricks.sliding_window_view(padded, (window_size, window_size), axis=(0, 1))
    medians = np.empty_like(plane)
    for start, stop in iter_chunk_bounds(len(plane), _MEDIAN_BATCH_SIZE // windows[0].size):
        values = windows[start:stop].copy().reshape(*medians[start:stop].shape, -1)
        values.sort()
        medians[start:stop] = values[..., window_size**2 // 2]
    return medians


def flatten_background(plane: Array, radius: float, level: tuple[float, ...] | None = None) -> Array:
    """Replace the estimated background by ``level`` (default: its mean), which preserves the units."""
    background = estimate_background(plane, radius)
    target_level = np.resize(level or background.mean(axis=(0, 1), dtype=np.float64), plane.shape[2:])
    return plane - background + target_level.astype(plane.dtype)


def smooth_pixels(plane: Array, sigma: float) -> Array:
    """Return ``plane`` blurred by a Gaussian of ``sigma`` pixels."""
    return cv2.GaussianBlur(plane, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)


class Preprocessing(PreprocessingOptions):
    """The user's preprocessing options, and the calibrated values that replace per-image statistics."""

    value_range: ValueRange | None = Field(
        default=None,
        title="Value range",
        description="The range that is rescaled to 0–255. By default each image's own robust range.",
    )
    channel_ranges: tuple[ValueRange, ...] | None = Field(
        default=None,
        title="Channel ranges",
        description="Each channel's range before it is combined or unmixed. By default the image's own.",
    )
    background_level: tuple[float, ...] | None = Field(
        default=None,
        title="Background level",
        description="The level of the flattened background, per channel. By default its own mean.",
    )

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        for low, high in filter(None, (self.value_range, *(self.channel_ranges or ()))):
            if low >= high:
                raise InputError(f"A range must be (low, high) with low below high, not ({low}, {high}).")
        return self

    def resolve_defaults(self, shape: Shape) -> Self:
        """Return a copy in which ``flatten=True`` is replaced by the default radius for ``shape``."""
        return self.replace(flatten=compute_default_flatten_radius(shape)) if self.flatten is True else self


def preprocess_image(image: Image, preprocessing: Preprocessing | None = None) -> PreprocessedImage:
    """Preprocess one plane or volume. Filters run per plane and preserve the dtype and the units."""
    settings = (preprocessing or Preprocessing()).resolve_defaults(image.spatial_shape)
    pixels, is_color = select_channel(image, settings.channel, settings.channel_ranges)
    if settings.descratch or settings.flatten or settings.smooth:
        planes = PreprocessedImage(pixels, is_color=is_color).split_planes()
        pixels = np.stack([_filter_plane(plane, settings) for plane in planes]).reshape(pixels.shape)
    value_range = None if pixels.dtype == np.uint8 else settings.value_range
    return PreprocessedImage(pixels, is_color=is_color, spacing=image.spacing, value_range=value_range)


def _filter_plane(plane: PreprocessedImage, settings: Preprocessing) -> Array:
    values = plane.fill_invalid_pixels()
    if settings.descratch:
        values = remove_scratches(values)
    if settings.flatten:
        values = flatten_background(values, settings.flatten, settings.background_level)
    if settings.smooth:
        values = smooth_pixels(values, settings.smooth)
    if plane.valid_mask is not None:
        values[~plane.valid_mask] = np.nan
    if plane.pixels.dtype.kind != "f":
        limits = np.iinfo(plane.pixels.dtype)
        values = np.clip(np.rint(values), limits.min, limits.max)
    return values.astype(plane.pixels.dtype)
