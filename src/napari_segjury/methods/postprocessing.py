"""The postprocessing of masks: small-object removal, cleanup modes and fitted morphology.

A connected component has five pixels or more exactly if one of them, a core, reaches four others within two
steps, and then all of it lies within two steps of a core. That needs no search, only bit operations.
"""

from collections.abc import Iterator
from typing import Any, Self

import cv2
import numpy as np
from numba.extending import register_jitable
from pydantic import Field

from .._utils.frozen_model import FrozenModel
from .._utils.jit import as_read_only, jit_inline, jit_kernel
from .._utils.simd import pack_nonzero_bytes, unpack_bits
from .._utils.types import Array, Mask
from ..image.bitmask import as_uint8_mask
from ..image.components import compute_neighbor_offsets, label_components, select_components
from ..options import CleanupMode

MAX_SMALL_OBJECT_AREA = 4

Word = np.uint64
ShiftedWords = tuple[Word, Word, Word, Word, Word]
"""For the pixels of a word: those two and one to the left, themselves, and those one and two to the right."""
BitCounter = tuple[Word, Word, Word, Word]
"""The pixels whose count has reached one, two, three and four."""

_NO_BITS, _ALL_BITS = Word(0), ~Word(0)
_ONE, _TWO, _WORD_BITS = Word(1), Word(2), Word(64)
_MARGIN = 3  # rows and columns; one large background component, so nothing connected to it is a hole

_llvm_inlined = register_jitable(forceinline=True, no_cfunc_wrapper=True)
"""For functions with dozens of call sites, which LLVM inlines far faster than numba."""


def remove_small_objects_and_holes(mask: Mask, out: Mask, *, inverted: bool) -> None:
    """Filter the plane or volume ``mask``, or its inverse, into the contiguous array ``out``."""
    if mask.ndim == 2:
        _filter_planes(mask, out, inverted=inverted, full_connectivities=(True, False))
        return
    padded = np.pad(~mask if inverted else mask, 1)
    for full_connectivity in (True, False):
        # A component that is large in its plane is large in the volume, so few seed voxels remain.
        candidates = np.empty_like(padded)
        _filter_planes(padded, candidates, inverted=False, full_connectivities=(full_connectivity,))
        candidates &= padded
        neighbor_offsets = compute_neighbor_offsets(padded.shape, full_connectivity=full_connectivity)
        component = np.empty(MAX_SMALL_OBJECT_AREA + 1, np.int64)
        _remove_small_components_3d(padded.reshape(-1), candidates.reshape(-1), neighbor_offsets, component)
        np.invert(padded, out=padded)
    out[...] = padded[1:-1, 1:-1, 1:-1]


def _filter_planes(mask: Mask, out: Mask, *, inverted: bool, full_connectivities: tuple[bool, ...]) -> None:
    """For each of ``full_connectivities``, remove the small components and then invert the mask."""
    row_count, width = mask.size // mask.shape[-1], mask.shape[-1]
    words = np.zeros((3, (row_count + 2 * _MARGIN) * -(-(width + _MARGIN) // 64)), Word)
    diagonal_masks = np.array([_ALL_BITS if is_full else _NO_BITS for is_full in full_connectivities])
    is_under_one_word = mask.size < 64  # the kernel reads and writes 64 pixels at once
    source, target = (
        (np.resize(mask, 64), np.empty(64, bool)) if is_under_one_word else (mask, out.reshape(-1))
    )
    pixels, inversion_mask = (
        as_read_only(source).reshape(-1).view(np.uint8),
        _ALL_BITS if inverted else _NO_BITS,
    )
    _filter_packed_words(
        pixels, (row_count, width), inversion_mask, diagonal_masks, words, target.view(np.uint8)
    )
    if is_under_one_word:
        out[...] = target[: out.size].reshape(out.shape)


@jit_kernel
def _filter_packed_words(
    pixels: Array,
    size: tuple[int, int],
    inversion_mask: Word,
    diagonal_masks: Array,
    buffers: Array,
    out: Array,
) -> None:
    (row_count, width), last_start = size, len(pixels) - 64
    words, cores, dilated = buffers[0], buffers[1], buffers[2]
    stride = (width + _MARGIN + 63) // 64
    first, last = Word(_MARGIN * stride), Word(len(words) - _MARGIN * stride)
    for row in range(row_count):
        for word in range((width + 63) // 64):
            start, remaining = row * width + 64 * word, width - 64 * word
            overlap = start - last_start if start > last_start else 0  # so as not to read past the end
            bits = pack_nonzero_bytes(pixels, start - overlap) >> Word(overlap) ^ inversion_mask
            words[(row + _MARGIN) * stride + word] = (
                bits if remaining >= 64 else bits & (_ONE << Word(remaining)) - _ONE
            )
    for diagonal_mask in diagonal_masks:
        for index in range(first, last):
            cores[index] = _find_core_pixels(words, index, Word(stride), diagonal_mask)
        for source, target in ((cores, dilated), (dilated, cores)):
            for index in range(first, last):
                target[index] = words[index] & _dilate_word(source, index, Word(stride), diagonal_mask)
        for word in range(len(words)):
            words[word] = ~cores[word]
    for row in range(row_count):
        for word in range((width + 63) // 64):  # the next row overwrites bits past the end of this one
            start, bits = row * width + 64 * word, words[(row + _MARGIN) * stride + word]
            if start > last_start:
                kept_bit_count = Word(start - last_start)
                start, bits = (
                    last_start,
                    bits << kept_bit_count
                    | pack_nonzero_bytes(out, last_start) & (_ONE << kept_bit_count) - _ONE,
                )
            unpack_bits(bits, out, start)


@jit_inline
def _find_core_pixels(words: Array, index: Any, stride: Word, diagonal_mask: Word) -> Word:
    above, center, below = (
        _shift_word(words, index - stride),
        _shift_word(words, index),
        _shift_word(words, index + stride),
    )
    counter = center[1] | center[3], center[1] & center[3], _NO_BITS, _NO_BITS
    counter = _increment_counter(counter, center[0] & (center[1] | diagonal_mask & (above[1] | below[1])))
    counter = _increment_counter(counter, center[4] & (center[3] | diagonal_mask & (above[3] | below[3])))
    counter = _count_reachable_pixels(
        counter, center, above, _shift_word(words, index - stride - stride), diagonal_mask
    )
    counter = _count_reachable_pixels(
        counter, center, below, _shift_word(words, index + stride + stride), diagonal_mask
    )
    return center[2] & counter[3]


@_llvm_inlined
def _count_reachable_pixels(
    counter: BitCounter, center: ShiftedWords, near: ShiftedWords, far: ShiftedWords, diagonal_mask: Word
) -> BitCounter:
    """Count the pixels within two steps in the two rows above, or in the two below."""
    left, straight, right = near[1] & diagonal_mask, near[2], near[3] & diagonal_mask
    counter = _increment_counter(counter, near[0] & diagonal_mask & (left | center[1]))
    counter = _increment_counter(counter, near[1] & (diagonal_mask | straight | center[1]))
    counter = _increment_counter(counter, straight)
    counter = _increment_counter(counter, near[3] & (diagonal_mask | straight | center[3]))
    counter = _increment_counter(counter, near[4] & diagonal_mask & (right | center[3]))
    counter = _increment_counter(counter, far[0] & left)
    counter = _increment_counter(counter, far[1] & diagonal_mask & (left | straight))
    counter = _increment_counter(counter, far[2] & (left | straight | right))
    counter = _increment_counter(counter, far[3] & diagonal_mask & (right | straight))
    return _increment_counter(counter, far[4] & right)


@_llvm_inlined
def _increment_counter(counter: BitCounter, pixels: Word) -> BitCounter:
    one, two, three, four = counter
    return one | pixels, two | one & pixels, three | two & pixels, four | three & pixels


@jit_inline
def _dilate_word(words: Array, index: Any, stride: Word, diagonal_mask: Word) -> Word:
    above, center, below = (
        _shift_word(words, index - stride),
        _shift_word(words, index),
        _shift_word(words, index + stride),
    )
    corners = above[1] | above[3] | below[1] | below[3]
    return center[1] | center[2] | center[3] | above[2] | below[2] | diagonal_mask & corners


@_llvm_inlined
def _shift_word(words: Array, index: Word) -> ShiftedWords:
    previous_word, word, next_word = words[index - _ONE], words[index], words[index + _ONE]
    return (
        word << _TWO | previous_word >> _WORD_BITS - _TWO,
        word << _ONE | previous_word >> _WORD_BITS - _ONE,
        word,
        word >> _ONE | next_word << _WORD_BITS - _ONE,
        word >> _TWO | next_word << _WORD_BITS - _TWO,
    )


@jit_kernel
def _remove_small_components_3d(
    voxels: Mask, candidates: Mask, neighbor_offsets: Array, component: Array
) -> None:
    """Search from each of ``candidates``, and remove its component unless that is large."""
    for seed in range(len(voxels)):
        if not candidates[seed]:
            continue
        component[0], size, visited_count, is_large = seed, 1, 0, False
        voxels[seed] = False
        while visited_count < size and not is_large:
            for offset in neighbor_offsets:
                neighbor = Word(component[visited_count] + offset)
                if voxels[neighbor]:
                    is_large = size == MAX_SMALL_OBJECT_AREA or not candidates[neighbor]
                    if is_large:
                        break
                    component[size], voxels[neighbor] = neighbor, False
                    size += 1
            visited_count += 1
        for member in range(size):
            voxels[component[member]], candidates[component[member]] = is_large, False


LIGHT_CLEANUP_HALO = 2 * MAX_SMALL_OBJECT_AREA + 2
"""The distance in pixels beyond which the mask does not affect a pixel's "light" cleanup."""
BOUNDARY_SMOOTHING_RADIUS = 6
SPECIMEN_MIN_AREA_FRACTION = 0.05  # of the largest component's area
UNLIMITED_HOLE_AREA = 1 << 30
MAX_CLEANUP_SCALE = 16.0

_MAX_AREA = 1 << 40
_MAX_TILE_LOCAL_AREA = 64 * 64


def apply_cleanup(
    mask: Mask, cleanup: CleanupMode, scale: float = 1.0, *, inverted: bool = False, out: Mask | None = None
) -> Mask:
    """Return a plane or volume, or its inverse, after ``cleanup`` with its lengths multiplied by ``scale``.

    ``out`` must be contiguous, and may be ``mask`` itself.
    """
    out = np.empty(mask.shape, bool) if out is None else out
    max_area = compute_small_object_area(scale)
    if cleanup == "light" and max_area == MAX_SMALL_OBJECT_AREA:
        remove_small_objects_and_holes(mask, out, inverted=inverted)
        return out
    np.not_equal(mask, inverted, out=out)
    if cleanup == "light" and max_area:
        out[...] = fill_holes(remove_small_objects(out, max_area + 1), max_area)
    elif cleanup == "specimen":
        filled = fill_holes(smooth_boundary(out, scale))
        out[...] = remove_small_objects(filled, 1, min_area_fraction=SPECIMEN_MIN_AREA_FRACTION)
    return out


def compute_small_object_area(scale: float) -> int:
    """Return the largest area that the "light" cleanup removes or fills at ``scale``."""
    return round(MAX_SMALL_OBJECT_AREA * scale**2)


def remove_small_objects(mask: Mask, min_area: float, *, min_area_fraction: float = 0.0) -> Mask:
    """Remove components of under ``min_area`` pixels, or under ``min_area_fraction`` of the largest area."""
    labels, component_count = label_components(mask)
    areas = np.bincount(labels[mask], minlength=component_count + 1)
    is_kept = select_large_areas(areas, min_area, min_area_fraction)
    return select_components(labels, component_count, np.flatnonzero(is_kept))


def select_large_areas(areas: Array, min_area: float, min_area_fraction: float) -> Mask:
    """Return which of the component ``areas`` `remove_small_objects` keeps."""
    return areas >= max(min_area, min_area_fraction * areas.max())


def fill_holes(mask: Mask, max_area: float = np.inf) -> Mask:
    """Fill background components of up to ``max_area`` pixels that do not touch the image border."""
    background = np.pad(~mask, 1, constant_values=True)
    labels, component_count = label_components(background, full_connectivity=False)
    is_hole = np.arange(component_count + 1) != labels.flat[0]
    if max_area < np.inf:
        is_hole &= np.bincount(labels.ravel(), minlength=component_count + 1) <= max_area
    unpadded_labels = labels[(slice(1, -1),) * mask.ndim]
    return mask | select_components(unpadded_labels, component_count, np.flatnonzero(is_hole))


def smooth_boundary(mask: Mask, scale: float = 1.0) -> Mask:
    """Blur each plane within ``scale`` times `BOUNDARY_SMOOTHING_RADIUS`, and threshold it at one half."""
    radius = BOUNDARY_SMOOTHING_RADIUS * scale
    planes = mask.reshape(-1, *mask.shape[-2:]).view(np.uint8) * np.uint8(255)
    kernel_size, sigma = (2 * round(radius) + 1,) * 2, radius / 3
    return np.stack([cv2.GaussianBlur(plane, kernel_size, sigma) > 127 for plane in planes]).reshape(
        mask.shape
    )


class Postprocessing(FrozenModel):
    """Operations in the order in which they run. Radii and areas are in working pixels; 0 skips one."""

    closing: int = Field(default=0, ge=0, le=64)
    max_hole_area: int = Field(default=0, ge=0, le=_MAX_AREA, alias="largest_hole")
    opening: int = Field(default=0, ge=0, le=64)
    min_area: int = Field(default=0, ge=0, le=_MAX_AREA, alias="least_area")
    min_area_fraction: float = Field(default=0.0, ge=0, le=1, alias="least_share")
    """Relative to the largest object's area."""

    def postprocess_mask(self, mask: Mask) -> Mask:
        if self.closing:
            mask = _apply_disk_morphology(mask, cv2.MORPH_CLOSE, self.closing)
        if self.max_hole_area:
            mask = fill_holes(
                mask, np.inf if self.max_hole_area >= UNLIMITED_HOLE_AREA else self.max_hole_area
            )
        if self.opening:
            mask = _apply_disk_morphology(mask, cv2.MORPH_OPEN, self.opening)
        if self.min_area or self.min_area_fraction:
            mask = remove_small_objects(mask, self.min_area, min_area_fraction=self.min_area_fraction)
        return mask

    def restrict_to_tile(self) -> Self:
        """Return the operations limited to areas that a tile can measure without the whole image."""
        return self.replace(
            max_hole_area=min(self.max_hole_area, _MAX_TILE_LOCAL_AREA),
            min_area=min(self.min_area, _MAX_TILE_LOCAL_AREA),
            min_area_fraction=0.0,
        )

    def describe_steps(self) -> Iterator[str]:
        """Yield a description of each operation, with the names of Fiji's commands."""
        if self.closing:
            yield f"close gaps (Maximum, then Minimum, radius {self.closing} px)"
        if self.max_hole_area >= UNLIMITED_HOLE_AREA:
            yield "fill holes"
        elif self.max_hole_area:
            yield f"fill holes of up to {self.max_hole_area} px²"
        if self.opening:
            yield f"open (Minimum, then Maximum, radius {self.opening} px)"
        if self.min_area:
            yield f"drop objects under {self.min_area} px² (Analyze Particles)"
        if self.min_area_fraction == 1:
            yield "keep the largest object"
        elif self.min_area_fraction:
            yield f"drop objects under {self.min_area_fraction:.0%} of the largest"


def _apply_disk_morphology(mask: Mask, operation: int, radius: int) -> Mask:
    """Apply an OpenCV morphology ``operation`` with the footprint of Fiji's rank filters."""
    rows, columns = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    footprint = (rows**2 + columns**2 <= radius**2 + 1).astype(np.uint8)
    return cv2.morphologyEx(as_uint8_mask(mask), operation, footprint).view(bool)
