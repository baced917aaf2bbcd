"""Converts an image to the channels that a recipe expects."""

from dataclasses import replace
from typing import Any

import numpy as np

from .._utils.errors import InputError
from ..image.color import compute_luminance
from ..image.image import RGB, Image, as_image, make_channel_names
from ..options import ChannelAxis

ChannelNames = tuple[str, ...]


def as_image_with_channels(source: Any, expected: ChannelNames | None, channel_axis: ChannelAxis) -> Image:
    """Return ``source`` as an `Image` with the ``expected`` channels. An array's are matched by position."""
    if isinstance(source, Image) or not expected or expected == RGB or channel_axis is None:
        return convert_channels(as_image(source, channel_axis=channel_axis), expected)
    pixels = as_image(source, channel_axis=None).pixels
    axes = [axis for axis, size in enumerate(pixels.shape) if size == len(expected) and pixels.ndim > 2]
    if channel_axis != "auto":
        axes = [axis for axis in axes if channel_axis in (axis, axis - pixels.ndim)]
    if len(axes) != 1:
        raise InputError(
            f"The recipe was made for {_describe_channels(expected)}, but the array has shape "
            f"{pixels.shape}. If it has those channels, specify their axis.",
            "channel_axis",
        )
    return as_image(Image(np.moveaxis(pixels, axes[0], -1), expected))


def convert_channels(image: Image, expected: ChannelNames | None) -> Image:
    """Convert between gray and RGB, or reorder named channels. Any other mismatch is an error."""
    actual = image.channels
    if expected is None or actual == expected:
        return image
    if actual == RGB and not expected:
        return replace(image, pixels=compute_luminance(image.pixels), channels=())
    if not actual and expected == RGB:
        return replace(image, pixels=np.repeat(image.pixels[..., None], 3, axis=-1), channels=RGB)
    if sorted(actual) == sorted(expected) and len(set(actual)) == len(actual):
        indices = [actual.index(name) for name in expected]
        return replace(image, pixels=image.pixels.take(indices, axis=-1), channels=expected)
    if len(actual) == len(expected) and make_channel_names(len(actual)) in (actual, expected):
        return replace(image, channels=expected)
    raise InputError(
        f"The recipe was made for {_describe_channels(expected)}, but {image.name or 'the image'} has "
        f"{_describe_channels(actual)}. Make a recipe from images like this one."
    )


def _describe_channels(channels: ChannelNames) -> str:
    if channels in ((), RGB):
        return "RGB colour" if channels else "one grey channel"
    return f"{len(channels)} channels ({', '.join(channels)})"
