"""Slide-sized masks: compressed blocks spooled to disk, and their export as a pyramidal OME-TIFF."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryFile
from threading import Lock
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile

from .._utils.parallel import get_cpu_count, map_parallel, raise_if_cancelled
from .._utils.types import Array, Shape
from ..image.bitmask import PackedMask
from ..image.label_image import compute_nearest_indices
from ..image.tiling import PixelWindow
from .formats import SOFTWARE_TAG
from .slides import Slide

_TILE_SIZE = 512
_TILE_BATCH_SIZE = 8
_LEVEL_DOWNSAMPLE = 4
_MAX_CLASSIC_TIFF_BYTES = 2**31


class CompressedBlock(NamedTuple):
    """A compressed block of a mask or of int32 labels. ``data`` is empty if all pixels are ``fill_value``."""

    spatial_shape: tuple[int, int]
    is_mask: bool
    data: bytes = b""
    fill_value: bool = False

    @classmethod
    def from_array(cls, block: Array) -> CompressedBlock:
        is_mask = block.dtype == np.bool_
        if not block.any() or (is_mask and block.all()):
            return cls(block.shape, is_mask, fill_value=bool(block[0, 0]))
        buffer = PackedMask.from_mask(block).to_bytes() if is_mask else np.asarray(block, np.int32).tobytes()
        return cls(block.shape, is_mask, bytes(imagecodecs.zstd_encode(buffer, 1)))

    def decompress(self, rows: Array | slice = slice(None)) -> Array:
        """Return the selected ``rows`` of the block."""
        height, width = self.spatial_shape
        if not self.data:
            return np.full((np.arange(height)[rows].size, width), self.fill_value, self.dtype)
        buffer = imagecodecs.zstd_decode(self.data)
        if self.is_mask:
            return PackedMask.from_bytes(buffer, self.spatial_shape).unpack_plane(rows=rows)
        return np.frombuffer(buffer, np.int32).reshape(height, width)[rows]

    @property
    def dtype(self) -> type[Any]:
        return np.bool_ if self.is_mask else np.int32


class SpoolFile:
    """A thread-safe store of byte strings in an anonymous temporary file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock = file, Lock()

    def store_bytes(self, data: bytes) -> Callable[[], bytes]:
        """Append ``data``, and return a function that loads it."""
        size = len(data)
        with self._lock:
            start = self._file.seek(0, 2)
            self._file.write(data)

        def load_bytes() -> bytes:
            with self._lock:
                self._file.seek(start)
                return self._file.read(size)

        return load_bytes if size else bytes


@contextmanager
def open_spool_file(directory: Path) -> Iterator[SpoolFile]:
    """Yield a spool file in ``directory``, since the system's temporary directory is often in memory."""
    with TemporaryFile(dir=directory, prefix=".segjury-") as file:
        yield SpoolFile(file)


@dataclass(frozen=True, eq=False)
class SpooledPlane:
    """A plane stored as spooled ``blocks``, keyed by (top, left).

    ``label_lookup_tables`` maps the local labels of each block to those of the plane.
    """

    spatial_shape: tuple[int, int]
    row_offsets: Array
    column_offsets: Array
    blocks: dict[tuple[int, int], tuple[CompressedBlock, Callable[[], bytes]]]
    label_lookup_tables: dict[tuple[int, int], Array] | None = None

    @classmethod
    def from_blocks(
        cls, spool: SpoolFile, blocks: Iterable[tuple[PixelWindow, CompressedBlock]]
    ) -> SpooledPlane:
        """Store ``blocks``, which tile the plane on a rectilinear grid, in any order."""
        stored_blocks = {
            (window.top, window.left): (block._replace(data=b""), spool.store_bytes(block.data))
            for window, block in blocks
        }
        tops, lefts = map(np.unique, zip(*stored_blocks, strict=True))
        height, width = stored_blocks[max(stored_blocks)][0].spatial_shape
        return cls((int(tops[-1]) + height, int(lefts[-1]) + width), tops, lefts, stored_blocks)

    @property
    def dtype(self) -> type[Any]:
        return self.blocks[0, 0][0].dtype

    def read_window(self, window: PixelWindow) -> Array:
        return self.take_pixels(np.arange(window.top, window.bottom), np.arange(window.left, window.right))

    def take_pixels(self, rows: Array, columns: Array) -> Array:
        """Return the pixels at ``rows`` and ``columns``, both strictly increasing."""
        pixels = np.empty((rows.size, columns.size), self.dtype)
        for top, row_slice, block_rows in _group_indices_by_block(self.row_offsets, rows):
            for left, column_slice, block_columns in _group_indices_by_block(self.column_offsets, columns):
                block, load_bytes = self.blocks[top, left]
                if not (data := load_bytes()):
                    pixels[row_slice, column_slice] = block.fill_value
                    continue
                values = block._replace(data=data).decompress(block_rows)[:, block_columns]
                pixels[row_slice, column_slice] = (
                    values
                    if self.label_lookup_tables is None
                    else self.label_lookup_tables[top, left][values]
                )
        return pixels

    def downsample(self, shape: Shape) -> Array:
        """Return the plane resized to ``shape`` by nearest-neighbor sampling."""
        return self.take_pixels(
            *(
                compute_nearest_indices(0, size, size, source_size)
                for size, source_size in zip(shape, self.spatial_shape, strict=True)
            )
        )


def _group_indices_by_block(
    block_offsets: Array, indices: Array
) -> Iterator[tuple[int, slice, Array | slice]]:
    """Yield each block's offset on one axis, its slice of ``indices``, and those indices within the block."""
    bounds = np.append(np.searchsorted(indices, block_offsets), indices.size)
    for block in np.flatnonzero(np.diff(bounds)):
        selection = slice(bounds[block], bounds[block + 1])
        local_indices = indices[selection] - block_offsets[block]
        is_contiguous = local_indices[-1] - local_indices[0] == len(local_indices) - 1
        yield (
            int(block_offsets[block]),
            selection,
            slice(local_indices[0], local_indices[-1] + 1) if is_contiguous else local_indices,
        )


def write_pyramid(
    plane: SpooledPlane, slide: Slide, path: Path, *, object_count: int, workers: int | None = None
) -> None:
    """Write a mask as 0 and 255, or ``object_count`` labels, upsampled to the size of ``slide``."""
    dtype = np.dtype(np.uint8) if plane.dtype == np.bool_ else np.min_scalar_type(max(object_count, 256))
    level_shapes = [slide.spatial_shape]
    while max(level_shapes[-1]) > 2 * _TILE_SIZE:
        level_shapes.append(
            (
                math.ceil(level_shapes[-1][0] / _LEVEL_DOWNSAMPLE),
                math.ceil(level_shapes[-1][1] / _LEVEL_DOWNSAMPLE),
            )
        )
    metadata: dict[str, Any] = {"axes": "YX"}
    if slide.spacing:
        metadata |= {"PhysicalSizeY": slide.spacing[-2], "PhysicalSizeX": slide.spacing[-1]}
    is_bigtiff = math.prod(slide.spatial_shape) * dtype.itemsize > _MAX_CLASSIC_TIFF_BYTES
    with tifffile.TiffWriter(path, ome=True, bigtiff=is_bigtiff) as writer:
        for shape in level_shapes:
            base_level_options = {"subifds": len(level_shapes) - 1, "metadata": metadata}
            writer.write(
                _iter_encoded_tiles(plane, shape, dtype, workers or get_cpu_count()),
                shape=shape,
                dtype=dtype,
                tile=(_TILE_SIZE, _TILE_SIZE),
                compression="zlib",
                photometric="minisblack",
                software=SOFTWARE_TAG,
                **(
                    base_level_options
                    if shape == slide.spatial_shape
                    else {"subfiletype": 1, "metadata": None}
                ),
                **_get_resolution_tags(slide, shape),
            )


def _get_resolution_tags(slide: Slide, shape: tuple[int, int]) -> dict[str, Any]:
    if not slide.spacing:
        return {}
    resolution = [1e4 * shape[axis] / slide.spatial_shape[axis] / slide.spacing[axis] for axis in (-1, -2)]
    return {"resolution": resolution, "resolutionunit": "centimeter"}


def _iter_encoded_tiles(
    plane: SpooledPlane, shape: tuple[int, int], dtype: np.dtype[Any], workers: int
) -> Iterator[bytes]:
    full_window = PixelWindow.from_shape(shape)
    strips = [
        cell.intersect(full_window)
        for cell in full_window.list_grid_cells(_TILE_SIZE, _TILE_BATCH_SIZE * _TILE_SIZE)
    ]
    batch_size = 32 * workers
    for start in range(0, len(strips), batch_size):
        raise_if_cancelled()
        for tiles in map_parallel(
            partial(_encode_strip, plane, shape, dtype), strips[start : start + batch_size], workers=workers
        ):
            yield from tiles


def _encode_strip(
    plane: SpooledPlane, shape: tuple[int, int], dtype: np.dtype[Any], strip: PixelWindow
) -> list[bytes]:
    rows, row_repeats = np.unique(
        compute_nearest_indices(strip.top, strip.bottom, shape[0], plane.spatial_shape[0]), return_counts=True
    )
    columns, column_indices = np.unique(
        compute_nearest_indices(strip.left, strip.right, shape[1], plane.spatial_shape[1]),
        return_inverse=True,
    )
    pixels = plane.take_pixels(rows, columns)
    if pixels.dtype == np.bool_:
        pixels = np.negative(pixels.view(np.uint8))  # 1 becomes 255
    tiles = []
    for start in range(0, column_indices.size, _TILE_SIZE):
        tile_columns = column_indices[start : start + _TILE_SIZE]
        values = pixels[:, tile_columns[0] : tile_columns[-1] + 1]
        if (minimum := values.min()) == values.max():
            tiles.append(_encode_uniform_tile(int(minimum), dtype))
            continue
        if values.shape != (strip.spatial_shape[0], tile_columns.size):
            values = pixels[:, tile_columns].repeat(row_repeats, axis=0)
        tiles.append(_encode_tile(values, dtype))
    return tiles


@cache
def _encode_uniform_tile(value: int, dtype: np.dtype[Any]) -> bytes:
    return _encode_tile(np.full((_TILE_SIZE, _TILE_SIZE), value), dtype)


def _encode_tile(values: Array, dtype: np.dtype[Any]) -> bytes:
    tile = np.zeros((_TILE_SIZE, _TILE_SIZE), dtype)
    tile[: values.shape[0], : values.shape[1]] = values
    return bytes(imagecodecs.zlibng_encode(tile.tobytes(), 2))  # on masks, far faster than tifffile's codec
