"""Bit-packed masks, with 64 pixels per word, for compact storage and fast counting."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from itertools import combinations_with_replacement

import numpy as np
from numpy.typing import NDArray

from .._utils.jit import as_read_only, jit_kernel, jit_with_gil
from .._utils.simd import count_trailing_zeros, pack_word, popcount
from .._utils.types import Array, Mask, Shape

BitMask = NDArray[np.uint64]
"""``(planes, rows, words)``. Bit ``b`` of word ``w`` is column ``64 w + b``; padding bits are zero."""

UINT64_ONE = np.uint64(1)
_HIGHEST_BIT_INDEX = np.uint64(63)


@dataclass(frozen=True, eq=False)
class PackedMask:
    """A mask of ``spatial_shape`` stored at one bit per pixel in ``words``."""

    words: BitMask
    spatial_shape: Shape

    @classmethod
    def from_mask(cls, mask: Array) -> PackedMask:
        """Pack the non-zero pixels of ``mask``."""
        return cls(pack_mask(mask), mask.shape)

    @classmethod
    def from_bytes(cls, buffer: bytes | bytearray | memoryview, spatial_shape: Shape) -> PackedMask:
        """Invert `to_bytes`."""
        words = np.frombuffer(buffer, np.uint64).reshape(_get_packed_shape(spatial_shape))
        return cls(words.copy(), tuple(spatial_shape))

    def to_bytes(self) -> bytes:
        return self.words.tobytes()

    @property
    def size(self) -> int:
        """The number of pixels."""
        return math.prod(self.spatial_shape)

    @cached_property
    def area(self) -> int:
        """The number of foreground pixels."""
        return count_set_bits(self.words)

    @cached_property
    def digest(self) -> bytes:
        """A hash of the pixels, which identifies equal masks of one shape."""
        return blake2b(self.words.data).digest()

    def unpack(self) -> Mask:
        """Return the mask as a new array."""
        return self._unpack_words(self.words).reshape(self.spatial_shape)

    def unpack_plane(self, index: tuple[int, ...] = (), rows: Array | slice = slice(None)) -> Mask:
        """Return the selected ``rows`` of the plane at ``index`` along the leading axes."""
        planes = self.words.reshape(*self.spatial_shape[:-2], *self.words.shape[1:])
        return self._unpack_words(planes[index][rows])

    def count_differences(self, other: PackedMask) -> int:
        """Return the number of pixels in which this mask differs from ``other``."""
        return self.area + other.area - 2 * count_intersection(self.words, other.words)

    def compute_dice(self, other: PackedMask) -> float:
        """Return the Dice coefficient with ``other``, which is 1 if both masks are empty."""
        total_area = self.area + other.area
        return 2 * count_intersection(self.words, other.words) / total_area if total_area else 1.0

    def _unpack_words(self, words: BitMask) -> Mask:
        width = self.spatial_shape[-1]
        return np.unpackbits(words.view(np.uint8), axis=-1, count=width, bitorder="little").view(bool)


def compute_pairwise_dice(masks: Sequence[PackedMask | None]) -> Array:
    """Return the square matrix of Dice coefficients, with NaN where a mask is None.

    An object that occurs several times in ``masks`` is compared only once.
    """
    unique_masks = [mask for mask in dict.fromkeys(masks) if mask is not None]
    dice = np.full((len(unique_masks) + 1,) * 2, np.nan)
    for (row, first), (column, second) in combinations_with_replacement(enumerate(unique_masks), 2):
        dice[row, column] = dice[column, row] = first.compute_dice(second)
    indices = np.array([-1 if mask is None else unique_masks.index(mask) for mask in masks], np.intp)
    return dice[np.ix_(indices, indices)]


def pack_mask(mask: Array) -> BitMask:
    """Return the non-zero pixels of ``mask`` as bits."""
    bits = np.empty(_get_packed_shape(mask.shape), np.uint64)
    _pack_planes(as_uint8_mask(mask).reshape(*bits.shape[:2], mask.shape[-1]), bits)
    return bits


def _get_packed_shape(shape: Shape) -> tuple[int, int, int]:
    return math.prod(shape[:-2]), math.prod(shape[-2:-1]), -(-shape[-1] // 64)


def as_uint8_mask(mask: Array) -> Array:
    """Return contiguous bytes that are non-zero where ``mask`` is; a one-byte dtype is not copied."""
    return as_read_only(mask if mask.itemsize == 1 else mask != 0).view(np.uint8)


@jit_kernel
def _pack_planes(planes: Array, bits: BitMask) -> None:
    for z in range(planes.shape[0]):
        for y in range(planes.shape[1]):
            row = planes[z, y]
            for word_index in range(bits.shape[2]):
                bits[z, y, word_index] = pack_word(row, word_index)


def count_set_bits(bits: BitMask) -> int:
    """Return the number of set pixels."""
    return count_intersection(bits, bits)


@jit_with_gil
def count_intersection(first: BitMask, second: BitMask) -> int:
    """Return the number of pixels that are set in both ``first`` and ``second``."""
    first_words, second_words = first.ravel(), second.ravel()
    count = 0
    for index in range(len(first_words)):
        count += popcount(first_words[index] & second_words[index])
    return count


@jit_kernel
def find_boundary_bits(bits: BitMask, is_volume: bool) -> BitMask:
    """Return the foreground pixels with a background face neighbor; outside the image is background."""
    plane_count, row_count, word_count = bits.shape
    boundary = bits.copy()
    for z in range(int(is_volume), plane_count - int(is_volume)):
        for y in range(1, row_count - 1):
            for word_index in range(word_count):
                word = bits[z, y, word_index]
                if not word:
                    continue
                left, right = word << UINT64_ONE, word >> UINT64_ONE
                if word_index > 0:
                    left |= bits[z, y, word_index - 1] >> _HIGHEST_BIT_INDEX
                if word_index < word_count - 1:
                    right |= bits[z, y, word_index + 1] << _HIGHEST_BIT_INDEX
                interior = left & right & bits[z, y - 1, word_index] & bits[z, y + 1, word_index]
                if is_volume:
                    interior &= bits[z - 1, y, word_index] & bits[z + 1, y, word_index]
                boundary[z, y, word_index] = word & ~interior
    return boundary


@jit_kernel
def gather_masked_values(bits: BitMask, values: Array, out: Array) -> None:
    """Fill ``out`` with ``values`` at the set pixels, in row-major order."""
    output_index = np.uint64(0)
    for z in range(bits.shape[0]):
        for y in range(bits.shape[1]):
            for word_index in range(bits.shape[2]):
                word = bits[z, y, word_index]
                while word:
                    out[output_index] = values[z, y, np.uint64(64 * word_index + count_trailing_zeros(word))]
                    output_index += UINT64_ONE
                    word &= word - UINT64_ONE


@jit_kernel
def sum_masked_values(bits: BitMask, values: Array, word_totals: Array) -> float:
    """Sum ``values`` over the set pixels. ``word_totals`` is the sum over all 64 pixels of each word."""
    total = 0.0
    for z in range(bits.shape[0]):
        for y in range(bits.shape[1]):
            for word_index in range(bits.shape[2]):
                word = bits[z, y, word_index]
                if not ~word:
                    total += word_totals[z, y, word_index]
                    continue
                word_total = 0.0
                while word:
                    word_total += values[z, y, np.uint64(64 * word_index + count_trailing_zeros(word))]
                    word &= word - UINT64_ONE
                total += word_total
    return total
