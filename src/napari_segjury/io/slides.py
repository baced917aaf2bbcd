"""Whole-slide images: pyramids that can be read in any window at any resolution."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._utils.errors import InputError
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array, Mask, Spacing
from ..image.image import Image
from ..image.tiling import PixelWindow
from .files import MAX_PLANE_PIXELS

_DOWNSAMPLE_TOLERANCE = 1.03  # scanners round the sizes of their levels
_SOURCE_TILE_SIZE = 2048
_DASK_CHUNK_SIZE = 512


class SlideLevel(Protocol):
    """One stored resolution."""

    @property
    def spatial_shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def may_have_padding(self) -> bool:
        """False if `read_padding_mask` finds no padding in any window."""

    def read_window(self, window: PixelWindow) -> Array:
        """Return ``(Y, X)`` or ``(Y, X, C)`` pixels."""

    def read_padding_mask(self, window: PixelWindow) -> Mask | None:
        """Return True for each pixel that the file omits or marks as transparent. None means all False."""


def make_corrupt_tile_error(path: Path, tile_name: str, cell: PixelWindow, cause: Exception) -> InputError:
    return InputError(
        f"{path} has a corrupt tile: tile {tile_name}, in row {cell.top // cell.spatial_shape[0]} and column "
        f"{cell.left // cell.spatial_shape[1]}, at y={cell.top}, x={cell.left} ({cause}). "
        "Copy or export it again."
    )


class SlideCrop(NamedTuple):
    """A region of a slide. The pixel corner ``p`` of ``image`` is at ``offset + scale * p`` in the slide."""

    image: Image
    offset: tuple[float, float]
    scale: tuple[float, float]


@dataclass(frozen=True, eq=False)
class Slide:
    """A large plane that is read from its file on demand.

    Attributes
    ----------
    levels
        The stored resolutions, finest first.
    channels, spacing, name
        As for an `Image` of the finest level.
    is_mask
        Whether the pixels are labels and not intensities.
    offset
        The (y, x) coordinates of the first pixel in QuPath, at full resolution.
    """

    levels: tuple[SlideLevel, ...]
    channels: tuple[str, ...] = ()
    spacing: Spacing | None = None
    name: str = ""
    is_mask: bool = False
    offset: tuple[int, int] = (0, 0)

    @property
    def spatial_shape(self) -> tuple[int, int]:
        return self.levels[0].spatial_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.levels[0].dtype

    @property
    def pixel_size(self) -> float | None:
        """µm per pixel at full resolution."""
        return math.sqrt(self.spacing[-2] * self.spacing[-1]) if self.spacing else None

    @property
    def downsamples(self) -> tuple[float, ...]:
        """Full-resolution pixels per pixel of each level."""
        return tuple(
            math.sqrt(math.prod(self.spatial_shape) / math.prod(level.spatial_shape)) for level in self.levels
        )

    def compute_downsample(self, pixel_size: float) -> float:
        """Return the downsample factor for ``pixel_size`` in µm, or 1 if the slide is coarser."""
        if self.pixel_size is None:
            raise InputError(f"{self.name or 'The slide'} records no pixel size. Choose a level instead.")
        return max(1.0, pixel_size / self.pixel_size)

    def choose_downsample(self, window: PixelWindow | None = None, max_pixels: float = 4e6) -> float:
        """Return a factor at which ``window`` has at most ``max_pixels``, preferring a stored level's."""
        min_downsample = max(
            1.0, math.sqrt((window or PixelWindow.from_shape(self.spatial_shape)).area / max_pixels)
        )
        return next(
            (
                level_downsample
                for level_downsample in self.downsamples
                if min_downsample <= level_downsample < 2 * min_downsample
            ),
            min_downsample,
        )

    def get_view(self, downsample: float) -> SlideLevelView:
        """Return the slide at ``downsample``: a stored level, or else an area average of a finer one."""
        if not 1 <= downsample * _DOWNSAMPLE_TOLERANCE < math.inf:
            raise InputError(f"The downsample must be at least 1, not {downsample}.")
        finer_downsamples = [
            factor for factor in self.downsamples if factor <= downsample * _DOWNSAMPLE_TOLERANCE
        ]
        level = self.levels[len(finer_downsamples) - 1]
        if downsample <= finer_downsamples[-1] * _DOWNSAMPLE_TOLERANCE:
            return SlideLevelView(self, level, level.spatial_shape)
        height, width = (max(1, round(size / downsample)) for size in self.spatial_shape)
        return SlideLevelView(self, level, (height, width))

    def read_region(self, window: PixelWindow | None = None, downsample: float = 1.0) -> SlideCrop:
        """Read ``window``, given at full resolution and clipped to the slide, at ``downsample``."""
        view = self.get_view(downsample)
        (scale_y, scale_x), requested = view.scale, window or PixelWindow.from_shape(self.spatial_shape)
        top, left = math.floor(requested.top / scale_y), math.floor(requested.left / scale_x)
        view_window = PixelWindow(
            top, left, math.ceil(requested.bottom / scale_y), math.ceil(requested.right / scale_x)
        )
        view_window = view_window.intersect(PixelWindow.from_shape(view.spatial_shape))
        if not view_window.area:
            raise InputError(f"The region lies outside {self.name or 'the slide'}. Choose one on the slide.")
        if view_window.area > MAX_PLANE_PIXELS:
            raise InputError(
                f"The region has {view_window.area / 1e6:,.0f} megapixels at this resolution. "
                "Choose a smaller region or a coarser resolution."
            )
        return SlideCrop(
            view.read_window(view_window), (view_window.top * scale_y, view_window.left * scale_x), view.scale
        )

    def to_dask_arrays(self) -> list[Any]:
        """Return one dask array per level. Only what is indexed is read."""
        import dask.array

        chunks = (_DASK_CHUNK_SIZE, _DASK_CHUNK_SIZE, -1) if self.channels else _DASK_CHUNK_SIZE
        return [
            dask.array.from_array(adapter, chunks, name=False, fancy=False, meta=np.empty(0, self.dtype))
            for adapter in (
                _DaskArrayAdapter(SlideLevelView(self, level, level.spatial_shape)) for level in self.levels
            )
        ]


@dataclass(frozen=True, eq=False)
class SlideLevelView:
    """A slide at one resolution. A pixel has the same value whichever window it is read in."""

    slide: Slide
    level: SlideLevel
    spatial_shape: tuple[int, int]

    @property
    def scale(self) -> tuple[float, float]:
        """The number of full-resolution pixels per pixel, as (y, x)."""
        full_height, full_width = self.slide.spatial_shape
        return full_height / self.spatial_shape[0], full_width / self.spatial_shape[1]

    @property
    def spacing(self) -> tuple[float, float] | None:
        full_spacing = self.slide.spacing
        return (full_spacing[-2] * self.scale[0], full_spacing[-1] * self.scale[1]) if full_spacing else None

    @property
    def pixel_size(self) -> float | None:
        return math.sqrt(math.prod(self.spacing)) if self.spacing else None

    def read_window(self, window: PixelWindow | None = None) -> Image:
        """Return a window of this resolution's pixels, by default all."""
        window = window or PixelWindow.from_shape(self.spatial_shape)
        pixels = (
            self._read_level_pixels(window)
            if self.spatial_shape == self.level.spatial_shape
            else self._read_downsampled_pixels(window)
        )
        return Image(pixels, self.slide.channels, self.spacing, self.slide.name)

    def read_padding_mask(self, window: PixelWindow | None = None) -> Mask | None:
        """Return True for each pixel of ``window`` that overlaps unscanned area, or None if none does."""
        if not self.level.may_have_padding:
            return None
        window = window or PixelWindow.from_shape(self.spatial_shape)
        if self.spatial_shape == self.level.spatial_shape:
            mask = self.level.read_padding_mask(window)
            return mask if mask is not None and mask.any() else None
        mask = np.zeros(window.spatial_shape, bool)
        for tile, source_window, weights in self._iter_source_windows(window):
            if (source_mask := self.level.read_padding_mask(source_window)) is not None:
                mask[tile.get_relative_slices(window)] = _compute_area_means(source_mask, *weights) > 0
        return mask if mask.any() else None

    def _read_level_pixels(self, window: PixelWindow) -> Array:
        pixels = self.level.read_window(window)
        channel_count = len(self.slide.channels)
        return np.ascontiguousarray(pixels[..., :channel_count] if channel_count else pixels)

    def _read_downsampled_pixels(self, window: PixelWindow) -> Array:
        channel_count = len(self.slide.channels)
        pixels = np.empty(
            window.spatial_shape + ((channel_count,) if channel_count else ()), self.slide.dtype
        )
        for tile, source_window, weights in self._iter_source_windows(window):
            means = _compute_area_means(self._read_level_pixels(source_window), *weights)
            pixels[tile.get_relative_slices(window)] = means if pixels.dtype.kind == "f" else np.rint(means)
        return pixels

    def _iter_source_windows(
        self, window: PixelWindow
    ) -> Iterator[tuple[PixelWindow, PixelWindow, tuple[Any, Any]]]:
        """Yield each tile of ``window``, its window in the stored level, and its row and column weights."""
        scale_y, scale_x = (
            self.level.spatial_shape[0] / self.spatial_shape[0],
            self.level.spatial_shape[1] / self.spatial_shape[1],
        )
        for tile in window.split_into_tiles(max(1, int(_SOURCE_TILE_SIZE / scale_y))):
            raise_if_cancelled()
            top, row_weights = _compute_area_weights(
                tile.top, tile.bottom, scale_y, self.level.spatial_shape[0]
            )
            left, column_weights = _compute_area_weights(
                tile.left, tile.right, scale_x, self.level.spatial_shape[1]
            )
            source_window = PixelWindow(top, left, top + row_weights.shape[1], left + column_weights.shape[1])
            yield tile, source_window, (row_weights, column_weights)


def _compute_area_means(source: Array, row_weights: Any, column_weights: Any) -> Array:
    return _apply_weights(column_weights, _apply_weights(row_weights, source).swapaxes(0, 1)).swapaxes(0, 1)


def _compute_area_weights(start: int, stop: int, factor: float, size: int) -> tuple[int, Any]:
    """Return the first source index under pixels ``start:stop``, and the sparse area-averaging matrix."""
    from scipy.sparse import csr_array

    edges = np.minimum(np.arange(start, stop + 1) * factor, size)[:, None]
    source_indices = np.floor(edges[:-1]).astype(np.intp) + np.arange(math.ceil(factor) + 1)
    weights = (np.minimum(edges[1:], source_indices + 1) - np.maximum(edges[:-1], source_indices)) / factor
    is_nonzero, first_index = weights > 1e-9, int(source_indices[0, 0])
    return first_index, csr_array(
        (
            weights[is_nonzero].astype(np.float32),
            (is_nonzero.nonzero()[0], source_indices[is_nonzero] - first_index),
        )
    )


def _apply_weights(weights: Any, values: Array) -> Array:
    return (weights @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])


class _DaskArrayAdapter:
    """The array interface that ``dask.array.from_array`` requires, for one level."""

    def __init__(self, view: SlideLevelView) -> None:
        channel_count = len(view.slide.channels)
        self.view, self.dtype = view, view.slide.dtype
        self.shape = view.spatial_shape + ((channel_count,) if channel_count else ())
        self.ndim = len(self.shape)

    def __getitem__(self, index: tuple[slice | int, ...]) -> Array:
        # dask fuses the caller's steps and integer indices into ``index``.
        rows, columns = (
            np.arange(size)[key] for size, key in zip(self.view.spatial_shape, index, strict=False)
        )
        if not (rows.size and columns.size):
            return np.broadcast_to(np.zeros((), self.dtype), self.shape)[index]
        window = PixelWindow(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)
        local_index = (slice(None, None, key.step) if isinstance(key, slice) else 0 for key in index[:2])
        return self.view.read_window(window).pixels[(*local_index, *index[2:])]
