import numpy as np
import pytest

from napari_segjury.image.bitmask import PackedMask, compute_pairwise_dice
from tests.shared import compute_dice


@pytest.mark.parametrize("shape", [(7,), (1, 1), (5, 64), (9, 131), (2, 3, 4, 65)])
def test_packed_mask_matches_numpy(shape):
    first, second = np.random.default_rng(0).random((2, *shape)) < 0.4
    packed = PackedMask.from_bytes(PackedMask.from_mask(first * 300).to_bytes(), shape)
    assert np.array_equal(packed.unpack(), first)
    assert (packed.area, packed.size) == (first.sum(), first.size)
    assert packed.count_differences(PackedMask.from_mask(second)) == (first != second).sum()
    assert packed.digest == PackedMask.from_mask(first).digest != PackedMask.from_mask(~first).digest


def test_unpack_plane_selects_a_plane_and_rows():
    mask = np.random.default_rng(0).random((2, 3, 6, 70)) < 0.5
    rows = np.array([1, 4])
    assert np.array_equal(PackedMask.from_mask(mask).unpack_plane((1, 2), rows), mask[1, 2, rows])


def test_pairwise_dice_handles_empty_repeated_and_missing_masks():
    masks = [*(np.random.default_rng(0).random((2, 9, 70)) < 0.5), np.zeros((9, 70), bool)]
    packed = list(map(PackedMask.from_mask, masks))
    dice = compute_pairwise_dice([*packed, packed[0], None])
    masks.append(masks[0])
    assert dice[:4, :4].tolist() == [[compute_dice(first, second) for second in masks] for first in masks]
    assert np.isnan([dice[4], dice[:, 4]]).all()
