"""The selection of three accurate and diverse masks for a vote."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Any

import pandas as pd

from .._utils.errors import InputError
from ..image.bitmask import PackedMask
from .fuse import as_input_masks

NEAR_DUPLICATE_DICE = 0.99
"""Two masks with a Dice coefficient above this are near-duplicates."""
MIN_FRACTION_OF_BEST_DICE = 0.8
"""A voter needs this fraction of the best mask's Dice coefficient with the ground truth."""


class VoterSelection(list[Any]):
    """The names of the voters, best first. ``note`` is a sentence on how they were selected."""

    def __init__(self, names: Iterable[Any] = (), note: str = "") -> None:
        super().__init__(names)
        self.note = note


def choose_voters(masks: Mapping[Any, Any], ranking: Any) -> VoterSelection:
    """Return the names of the best three masks that are not near-duplicates.

    No two of them have a Dice above 0.99 with each other, and each has at least 80% of the best mask's Dice
    with the ground truth. If no three qualify, the result is the top three; with fewer masks it is empty.

    Parameters
    ----------
    masks
        A mapping from names to masks.
    ranking
        The table from `rank`, or the names, best first. Names without a mask are skipped.

    Returns
    -------
    list
        With an attribute ``note`` that states how the voters were selected.
    """
    if not isinstance(masks, Mapping):
        raise InputError("choose_voters needs a mapping from names to masks, as segment_all returns.")
    ranked_names = ranking.index if isinstance(ranking, pd.DataFrame | pd.Series) else ranking
    names = [name for name in dict.fromkeys(ranked_names) if name in masks]
    if masks and not names:
        raise InputError("The ranking names none of these masks. Pass the result of rank(compare(...)).")
    label_images = as_input_masks({name: masks[name] for name in names}) if names else []

    @cache
    def get_packed_mask(name: Any) -> PackedMask:
        return PackedMask.from_mask(label_images[names.index(name)].foreground)

    def compute_similarity(first: Any, second: Any) -> float:
        return get_packed_mask(first).compute_dice(get_packed_mask(second))

    metadata = getattr(ranking, "attrs", {})
    dice_scores = metadata.get("dice")
    if dice_scores is None and isinstance(ranking, pd.DataFrame) and "DC" in ranking:
        dice_scores = ranking["DC"].to_dict()
    if dice_scores is None:
        # Without scores, only empty and full masks can be excluded.
        dice_scores = {
            name: 1.0 for name in names if 0 < get_packed_mask(name).area < get_packed_mask(name).size
        }
    uninformative = dict.fromkeys(metadata.get("uninformative", ()), math.nan)
    return select_diverse_voters(names, compute_similarity, {**dice_scores, **uninformative})


def select_diverse_voters(
    names: Sequence[Any], compute_similarity: Callable[[Any, Any], float], dice_scores: Mapping[Any, float]
) -> VoterSelection:
    """Select three of ``names``, which are sorted best first, as `choose_voters` does.

    ``compute_similarity`` returns the Dice of two masks; ``dice_scores`` are those with the ground truth.
    """
    if len(names) < 3:
        return VoterSelection(note="There are fewer than three masks, so there is no automatic vote.")
    min_dice = MIN_FRACTION_OF_BEST_DICE * dice_scores.get(names[0], math.nan)
    eligible_names = [name for name in names if dice_scores.get(name, math.nan) >= min_dice]

    @cache
    def are_distinct(first: Any, second: Any) -> bool:
        return compute_similarity(first, second) <= NEAR_DUPLICATE_DICE

    for voters in combinations(eligible_names, 3):
        if all(are_distinct(*pair) for pair in combinations(voters, 2)):
            return VoterSelection(voters, "The voters are the best three masks that are not near-duplicates.")
    return VoterSelection(
        names[:3], "No three accurate masks are distinct enough, so the voters are the top three."
    )
