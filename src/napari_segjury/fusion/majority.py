"""The majority vote: a label needs more than half of the votes, and otherwise the pixel is background."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._utils.jit import jit_kernel
from .._utils.types import Array, Mask
from ..image.bitmask import as_uint8_mask


def count_foreground_votes(masks: Sequence[Array]) -> Array:
    """Return the number of ``masks`` that are non-zero at each pixel."""
    return _accumulate_votes(masks, np.min_scalar_type(len(masks)), 1)


def encode_vote_patterns(masks: Sequence[Array]) -> Array:
    """Return for each pixel an integer with one bit per mask; the last mask has the lowest bit."""
    return _accumulate_votes(masks, np.min_scalar_type(2 ** len(masks) - 1), 2)


def _accumulate_votes(masks: Sequence[Array], dtype: np.dtype[Any], base: int) -> Array:
    """Return for each pixel the integer whose digits in ``base`` are the votes; base 1 gives their sum."""
    totals = np.zeros(masks[0].size, dtype)
    for mask in masks:
        _add_votes(totals, as_uint8_mask(mask).ravel(), dtype.type(base))
    return totals.reshape(masks[0].shape)


@jit_kernel
def _add_votes(totals: Array, votes: Array, base: Any) -> None:
    for pixel in range(len(totals)):
        totals[pixel] = totals[pixel] * base + (votes[pixel] != 0)


def fuse_binary_majority(masks: Sequence[Array]) -> Mask:
    """Return the pixels that are non-zero in more than half of ``masks``."""
    if len(masks) != 3:
        return count_foreground_votes(masks) > len(masks) // 2
    fused = np.empty(masks[0].shape, bool)
    first, second, third = (as_uint8_mask(mask).ravel() for mask in masks)
    _compute_majority_of_three(first, second, third, fused.ravel())
    return fused


@jit_kernel
def _compute_majority_of_three(first: Array, second: Array, third: Array, fused: Mask) -> None:
    for pixel in range(len(fused)):
        a, b, c = first[pixel] != 0, second[pixel] != 0, third[pixel] != 0
        fused[pixel] = (a & b) | (c & (a | b))


def fuse_label_majority(masks: Sequence[Array]) -> Array:
    """Return the label that more than half of ``masks`` give, or 0. They must have one dtype."""
    fused = np.zeros_like(masks[0])
    majority_count = len(masks) // 2 + 1
    # The first mask with the majority label is followed by at least majority_count - 1 masks.
    for index, mask in enumerate(masks[: len(masks) - majority_count + 1]):
        fused |= mask * (count_matching_votes(mask, masks[index + 1 :]) >= majority_count)
    return fused


def count_matching_votes(mask: Array, other_masks: Sequence[Array]) -> Array:
    """Return for each pixel 1 plus the number of ``other_masks`` that equal ``mask``."""
    votes = np.ones(mask.shape, np.min_scalar_type(len(other_masks) + 1))
    for other in other_masks:
        votes += (other == mask).view(np.uint8)
    return votes
