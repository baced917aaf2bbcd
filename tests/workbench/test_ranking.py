import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from napari_segjury.image.bitmask import PackedMask
from napari_segjury.workbench.ranking import is_near_duplicate


@settings(deadline=None)
@given(st.integers(1, 60))
def test_large_masks_with_different_small_backgrounds_are_not_near_duplicates(background_size):
    first, second = np.ones((2, 100, 100), bool)
    first[0, :background_size] = second[1, :background_size] = False
    assert not is_near_duplicate(PackedMask.from_mask(first), PackedMask.from_mask(second))


def test_near_duplicates_differ_in_at_most_two_percent_of_the_smaller_class():
    masks = [PackedMask.from_mask(np.arange(1000).reshape(20, 50) < area) for area in (100, 100, 102, 103)]
    assert [is_near_duplicate(masks[0], mask) for mask in masks[1:]] == [True, True, False]
