"""The selection of voters from a ranking."""

import numpy as np
import pytest

import napari_segjury as sj


def make_interval_mask(start, stop):
    mask = np.zeros((1, 3000), bool)
    mask[0, start:stop] = True
    return mask


TRUTH = make_interval_mask(1000, 2000)
NEAR_DUPLICATES = {
    "best": make_interval_mask(1000, 2001),
    "copy": make_interval_mask(1000, 2002),
    "third copy": make_interval_mask(1000, 2003),
}


def select_voters(masks):
    return sj.choose_voters(masks, sj.rank(sj.compare(TRUTH, masks)))


def test_near_duplicates_are_skipped():
    voters = select_voters(
        {"wide": make_interval_mask(900, 2100), "left": make_interval_mask(950, 1950), **NEAR_DUPLICATES}
    )
    assert voters == ["best", "left", "wide"]
    assert "not near-duplicates" in voters.note


@pytest.mark.parametrize(
    "inaccurate",
    [make_interval_mask(1000, 1300), make_interval_mask(0, 0), make_interval_mask(0, 3000), ~TRUTH],
)
def test_inaccurate_mask_is_not_selected(inaccurate):
    masks = {"left": make_interval_mask(950, 1950), "inaccurate": inaccurate, **NEAR_DUPLICATES}
    voters = select_voters(masks)
    assert voters == list(NEAR_DUPLICATES)
    assert "are the top three" in voters.note


def test_a_ranking_may_be_a_list_of_names():
    masks = {
        "empty": make_interval_mask(0, 0),
        "left": make_interval_mask(950, 1950),
        "short": make_interval_mask(1000, 1300),
        **NEAR_DUPLICATES,
    }
    assert sj.choose_voters(masks, [*NEAR_DUPLICATES, "empty", "left", "short"]) == ["best", "left", "short"]


def test_two_masks_give_no_voters():
    voters = sj.choose_voters({"a": TRUTH, "b": ~TRUTH}, ["VOTE", "a", "b"])
    assert voters == []
    assert "fewer than three" in voters.note


def test_ranking_of_other_masks_raises_input_error():
    with pytest.raises(sj.InputError, match="none of these"):
        sj.choose_voters(NEAR_DUPLICATES, ["a", "b", "c"])
