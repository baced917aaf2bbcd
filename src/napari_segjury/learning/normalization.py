"""A model's input: the normalization of an image, and the plane that caches its feature maps."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .._utils.errors import InputError
from .._utils.frozen_model import FrozenModel
from .._utils.parallel import OnceCache
from .._utils.types import Array, Mask, Shape
from ..image.exposure import ValueRange
from ..image.image import Image
from ..image.preprocessed_image import PreprocessedImage
from ..image.preprocessing import select_channel
from ..image.tiling import PaddedTile, list_tiles
from ..options import Channel
from .array_ops import downsample_plane
from .serialization import make_corrupt_model_error

MAX_FEATURE_STRIDE = 16
"""The stride of the coarsest feature map, in working pixels. Tiles must start at its multiples."""
FEATURE_HALO = 256
"""The radius of the features' receptive field, in working pixels."""

_MAX_UNTILED_PIXELS = 3_000_000
_TILE_SIZE = 1280
_SAMPLE_SIZE = 256
_SAMPLES_PER_AXIS = 4

PlaneStatistics = dict[Hashable, Any]

ChannelLayout = Literal["grey", "colour", "channels"]

SCALE_STEP = 1 / 8
"""Working scales are multiples of this, so that `MAX_FEATURE_STRIDE` is an integer number of image pixels."""

_MAX_SAME_UNIT_RATIO = 4  # other units, such as 0–1 or 8 bits against 12, differ by a much larger factor
_MAX_CHANNELS = 128  # OpenCV's limit for one array
_MAX_NORMALIZED_VALUE = 1000.0  # keeps the squares of outliers finite


class NormalizedPlane(OnceCache):
    """``(Y, X, C)`` float32 `values`, roughly from 0 to 1, at the working scale.

    Every statistic of the entire plane must go through `get_or_compute_statistic`. The tiles of one slide
    share their `statistics`, so their predictions agree at the tile borders.
    """

    def __init__(self, values: Array, statistics: PlaneStatistics | None = None) -> None:
        super().__init__()
        self.values = values
        self.spatial_shape: Shape = values.shape[:2]
        self.statistics: PlaneStatistics = dict(statistics or {})
        self._tile_cache: dict[PaddedTile, NormalizedPlane] = {}

    @property
    def needs_tiling(self) -> bool:
        return self.spatial_shape[0] * self.spatial_shape[1] > _MAX_UNTILED_PIXELS

    def release_values(self) -> None:
        """Free `values`, which with many channels are larger than the cached feature maps."""
        del self.values

    def get_or_compute_statistic(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self.statistics:
            self.statistics[key] = compute()
        return self.statistics[key]

    def estimate_statistic(self, key: Hashable, compute: Callable[[NormalizedPlane], object]) -> None:
        """If the plane needs tiling and lacks `key`, call `compute` on a mosaic that shares `statistics`."""
        if self.needs_tiling and key not in self.statistics:
            mosaic = self.get_or_compute("mosaic", self._build_sample_mosaic)
            mosaic.statistics = self.statistics
            compute(mosaic)

    def list_tiles(self) -> list[PaddedTile]:
        """Return tiles with `FEATURE_HALO` in row-major order; a single one unless `needs_tiling`."""
        tile_size = _TILE_SIZE if self.needs_tiling else max(self.spatial_shape)
        return list_tiles(self.spatial_shape, tile_size, FEATURE_HALO)

    def get_tile(self, tile: PaddedTile, *, use_cache: bool = False) -> NormalizedPlane:
        """Return the padded `tile` as a plane. `use_cache` keeps it and its feature maps for later calls."""
        if not self.needs_tiling:
            return self
        tile_plane = self._tile_cache.get(tile) or NormalizedPlane(
            np.ascontiguousarray(self.values[tile.padded.slices])
        )
        tile_plane.statistics = self.statistics
        if use_cache:
            self._tile_cache[tile] = tile_plane
        return tile_plane

    def _build_sample_mosaic(self) -> NormalizedPlane:
        rows, columns = map(_compute_sample_indices, self.spatial_shape)
        return NormalizedPlane(self.values[np.ix_(rows, columns)])


def _compute_sample_indices(size: int) -> Array:
    """Return evenly spaced runs of `_SAMPLE_SIZE` indices along an axis of length `size`."""
    starts = np.linspace(0, max(size - _SAMPLE_SIZE, 0), _SAMPLES_PER_AXIS, dtype=int)
    indices = (np.unique(starts)[:, None] + np.arange(_SAMPLE_SIZE)).ravel()
    return indices[indices < size]


class InputNormalization(FrozenModel):
    """The channels, value ranges and working scale of a model.

    Attributes
    ----------
    ranges
        Per channel, the values that map to 0 and 1 in an image of type `dtype`. An image of another dtype
        whose values have another order of magnitude is in other units, and is normalized by its own range.
    scale
        Image pixels per working pixel, along each axis.
    """

    channel: Channel = None
    layout: ChannelLayout
    dtype: str
    ranges: tuple[ValueRange, ...] = Field(min_length=1, max_length=256)
    scale: float = Field(default=1.0, ge=SCALE_STEP, le=1024, multiple_of=SCALE_STEP)

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.channel_count != {"grey": 1, "colour": 3}.get(self.layout, self.channel_count):
            raise make_corrupt_model_error(f"layout {self.layout!r} has {self.channel_count} value ranges")
        for low, high in self.ranges:
            if low >= high:
                raise make_corrupt_model_error(f"the value range from {low:g} to {high:g} is empty")
            if max(-low, high) > float(np.finfo(np.float32).max):
                raise make_corrupt_model_error(f"the value range from {low:g} to {high:g} exceeds float32")
        return self

    @classmethod
    def from_planes(cls, planes: Sequence[Image], channel: Channel) -> Self:
        """Return a normalization that is valid for all `planes`, with `scale` 1."""
        layouts = [_detect_layout(plane, channel) for plane in planes]
        channel_counts = {len(plane.channels) for plane in planes}
        if "channels" in layouts and not isinstance(channel, tuple) and len(channel_counts) > 1:
            raise InputError(
                "The images differ in their number of channels. Select a channel.", parameter="channel"
            )
        layout = max(layouts, key=("grey", "colour", "channels").index)
        if (channel_count := len(_extract_channels(planes[0], channel, layout))) > _MAX_CHANNELS:
            raise InputError(
                f"A model takes at most {_MAX_CHANNELS} channels, not {channel_count}. Select a subset.",
                parameter="channel",
            )
        dtype, ranges = _compute_dtype_and_ranges(planes, channel, layout)
        return cls(channel=channel, layout=layout, dtype=dtype, ranges=ranges)

    @property
    def channel_count(self) -> int:
        return len(self.ranges)

    def adapt_ranges(self, planes: Sequence[Image]) -> Self:
        """Return a copy for the dtype of `planes`, so that all such planes are normalized identically."""
        if _extract_channels(planes[0], self.channel, self.layout)[0].dtype.name == self.dtype:
            return self
        dtype, ranges = _compute_dtype_and_ranges(planes, self.channel, self.layout)
        return self.replace(dtype=dtype, ranges=self._select_ranges(dtype, ranges))

    def normalize_plane(
        self, plane: Image, statistics: PlaneStatistics | None = None
    ) -> tuple[NormalizedPlane, Mask | None]:
        """Return `plane` normalized, and the mask of its finite pixels, which is None if all are finite."""
        channels = _extract_channels(plane, self.channel, self.layout)
        if len(channels) != self.channel_count:
            raise InputError(
                f"The model was trained on {self.channel_count} channels, but {plane.name or 'the image'} "
                f"has {len(channels)}. Train it on images with the same channels."
            )
        dtype = channels[0].dtype.name
        ranges = self.ranges
        if dtype != self.dtype:
            ranges = self._select_ranges(dtype, _compute_channel_ranges(channels, self.layout).tolist())
        images = [PreprocessedImage(channel) for channel in channels]
        values = [
            self._normalize_channel(image, *value_range)
            for image, value_range in zip(images, ranges, strict=True)
        ]
        valid_masks = [image.valid_mask for image in images if image.valid_mask is not None]
        valid_mask = np.logical_and.reduce(valid_masks) if valid_masks else None
        return NormalizedPlane(np.stack(values, axis=-1), statistics), valid_mask

    def _select_ranges(self, dtype: str, image_ranges: tuple[ValueRange, ...]) -> tuple[ValueRange, ...]:
        """Return `image_ranges`, unless the image was only cast to `dtype`, as by Fiji's 32-bit command."""
        ratio = np.ptp(image_ranges) / np.ptp(self.ranges)
        has_same_units = (
            "uint8" not in (dtype, self.dtype) and 1 / _MAX_SAME_UNIT_RATIO < ratio < _MAX_SAME_UNIT_RATIO
        )
        return self.ranges if has_same_units else image_ranges

    def _normalize_channel(self, image: PreprocessedImage, low: float, high: float) -> Array:
        values = image.fill_invalid_pixels()
        values -= low
        values /= high - low
        np.clip(values, -_MAX_NORMALIZED_VALUE, _MAX_NORMALIZED_VALUE, out=values)
        return downsample_plane(values, self.scale)


def _detect_layout(plane: Image, channel: Channel) -> ChannelLayout:
    if isinstance(channel, tuple):
        return "channels" if len(channel) > 1 else "grey"
    if channel is None and plane.channels:
        return "colour" if plane.is_rgb else "channels"
    return "colour" if channel == "colour" else "grey"


def _extract_channels(plane: Image, channel: Channel, layout: ChannelLayout) -> list[Array]:
    if isinstance(channel, tuple):
        return [select_channel(plane, key)[0] for key in channel or [()]]
    if layout == "grey":
        return [select_channel(plane, "grey" if channel is None else channel)[0]]
    pixels = select_channel(plane, "colour")[0] if layout == "colour" else np.atleast_3d(plane.pixels)
    return list(np.moveaxis(pixels, -1, 0))


def _compute_dtype_and_ranges(
    planes: Sequence[Image], channel: Channel, layout: ChannelLayout
) -> tuple[str, tuple[ValueRange, ...]]:
    """Return the most frequent dtype of `planes`, and per channel the range of all planes of that dtype."""
    ranges_by_dtype: dict[str, list[Array]] = {}
    for plane in planes:
        channels = _extract_channels(plane, channel, layout)
        ranges_by_dtype.setdefault(channels[0].dtype.name, []).append(
            _compute_channel_ranges(channels, layout)
        )
    dtype = max(sorted(ranges_by_dtype), key=lambda name: len(ranges_by_dtype[name]))
    lows, highs = np.moveaxis(np.array(ranges_by_dtype[dtype]), -1, 0)
    return dtype, tuple(zip(lows.min(axis=0).tolist(), highs.max(axis=0).tolist(), strict=True))


def _compute_channel_ranges(channels: list[Array], layout: ChannelLayout) -> Array:
    """Return the ``(C, 2)`` value ranges, extended down to 0 so that intensity ratios are preserved."""
    ranges = np.array([PreprocessedImage(channel).value_range for channel in channels])
    ranges[:, 0] = np.minimum(ranges[:, 0], 0)
    if layout == "colour":
        ranges[:] = ranges[:, 0].min(), ranges[:, 1].max()
    if channels[0].dtype.kind == "f":  # a maximum just below 1 indicates the range 0–1
        ranges[(ranges[:, 0] == 0) & (ranges[:, 1] > 0.5) & (ranges[:, 1] < 1), 1] = 1
    return ranges
