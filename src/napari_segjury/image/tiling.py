"""Rectangular windows of a plane, and tiles with a halo."""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from .._utils.types import Array, Shape

PlaneSlices = tuple[slice, slice]


class PixelWindow(NamedTuple):
    """The half-open ranges of rows ``[top, bottom)`` and columns ``[left, right)``."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_shape(cls, shape: Shape) -> PixelWindow:
        """Return the window that covers a plane of ``shape``."""
        return cls(0, 0, shape[0], shape[1])

    @property
    def spatial_shape(self) -> tuple[int, int]:
        return max(0, self.bottom - self.top), max(0, self.right - self.left)

    @property
    def area(self) -> int:
        height, width = self.spatial_shape
        return height * width

    @property
    def slices(self) -> PlaneSlices:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def get_relative_slices(self, outer: PixelWindow) -> PlaneSlices:
        """Return the slices that select this window from an array that holds the window ``outer``."""
        return self.translate(-outer.top, -outer.left).slices

    def translate(self, row_offset: int, column_offset: int) -> PixelWindow:
        top, left, bottom, right = self
        return PixelWindow(top + row_offset, left + column_offset, bottom + row_offset, right + column_offset)

    def scale(self, factor: int) -> PixelWindow:
        """Return this window with every coordinate multiplied by ``factor``."""
        return PixelWindow(*(coordinate * factor for coordinate in self))

    def intersect(self, other: PixelWindow) -> PixelWindow:
        top, left = max(self.top, other.top), max(self.left, other.left)
        return PixelWindow(top, left, min(self.bottom, other.bottom), min(self.right, other.right))

    def expand(self, margin: int, shape: Shape) -> PixelWindow:
        """Return this window extended by ``margin`` pixels on each side, clipped to a plane of ``shape``."""
        top, left, bottom, right = self
        expanded = PixelWindow(top - margin, left - margin, bottom + margin, right + margin)
        return expanded.intersect(PixelWindow.from_shape(shape))

    def list_grid_cells(self, height: int, width: int) -> list[PixelWindow]:
        """Return, in row-major order, the intersected cells of a grid with its origin at (0, 0)."""
        return [
            PixelWindow(top, left, top + height, left + width)
            for top in range(self.top // height * height, self.bottom, height)
            for left in range(self.left // width * width, self.right, width)
        ]

    def split_into_tiles(self, tile_size: int, shift: int = 0) -> list[PixelWindow]:
        """Partition this window along a square grid with its origin at ``(-shift, -shift)``."""
        return [
            cell.translate(-shift, -shift).intersect(self)
            for cell in self.translate(shift, shift).list_grid_cells(tile_size, tile_size)
        ]


class PaddedTile(NamedTuple):
    """A tile whose result in ``core`` is computed from the pixels in ``padded``, which adds a halo."""

    core: PixelWindow
    padded: PixelWindow

    @classmethod
    def from_core(cls, core: PixelWindow, halo: int, shape: Shape, alignment: int = 1) -> PaddedTile:
        """Add ``halo`` pixels within ``shape``; ``padded`` starts at a multiple of ``alignment``."""
        top, left, bottom, right = core.expand(halo, shape)
        return cls(core, PixelWindow(top - top % alignment, left - left % alignment, bottom, right))

    @property
    def inner_slices(self) -> PlaneSlices:
        """The slices that select ``core`` from an array that holds ``padded``."""
        return self.core.get_relative_slices(self.padded)


def list_tiles(
    shape: Shape, tile_size: int, halo: int, *, alignment: int = 1, shift: int = 0
) -> list[PaddedTile]:
    """Return the tiles of a plane of ``shape`` whose cores are those of `PixelWindow.split_into_tiles`."""
    cores = PixelWindow.from_shape(shape).split_into_tiles(tile_size, shift)
    return [PaddedTile.from_core(core, halo, shape, alignment) for core in cores]


def list_balanced_tiles(shape: Shape, max_tile_size: int, halo: int) -> list[PaddedTile]:
    """Return the fewest tiles of nearly equal size, at most ``max_tile_size``, that partition ``shape``."""
    row_bounds, column_bounds = (
        pairwise(np.linspace(0, size, -(-size // max_tile_size) + 1).round().astype(int).tolist())
        for size in shape[:2]
    )
    return [
        PaddedTile.from_core(PixelWindow(top, left, bottom, right), halo, shape)
        for (top, bottom), (left, right) in product(row_bounds, column_bounds)
    ]


def pad_to_alignment(pixels: Array, alignment: int) -> Array:
    """Repeat the last row and column of ``(Y, X, ...)`` pixels up to a multiple of ``alignment``."""
    padding = [(0, -size % alignment) for size in pixels.shape[:2]]
    return np.pad(pixels, padding + [(0, 0)] * (pixels.ndim - 2), "edge") if np.any(padding) else pixels
