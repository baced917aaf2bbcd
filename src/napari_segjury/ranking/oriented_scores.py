"""Scores oriented so that higher is better, and the votes and consensus ranks computed from them.

The votes and the consensus are algorithms 1 and 2 of Beneš & Zitová (2015).
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array, Mask
from ..metrics.registry import INDICES
from .aggregation import ConsensusRanking, compute_midranks, solve_consensus_ranking

WORST_SCORE = -1e300
"""Below every score but finite, so that the median of a score and a failure exceeds that of two failures."""
MIN_RELATIVE_DICE = 0.75
"""Masks below this fraction of the best Dice on their image rank after the others, by Dice alone."""
_MAJORITY_CLASS_METRICS = frozenset(("HD", "RI", "VI", "FMI"))
"""The metrics on which a nearly empty mask can beat one that finds the objects but oversegments."""
_COUNT_BATCH_SIZE = 100_000


@dataclass(frozen=True, eq=False)
class OrientedScores:
    """The scores of several methods on several images.

    Attributes
    ----------
    values
        ``(image, metric, method)``, higher is better. Failures, NaN and uninformative masks: `WORST_SCORE`.
    ranking_values
        ``values``, except that masks below `MIN_RELATIVE_DICE` are just above `WORST_SCORE`, in the order of
        their Dice. Ranks, votes and `medians` use these; tables of scores and paired tests use ``values``.
    is_defined
        ``(image, metric)``: False where the metric is NaN for every method, which excludes the image from it.
    groups
        The group index of each image, from 0. Only images of different groups are independent.
    """

    values: Array
    ranking_values: Array
    is_defined: Mask
    groups: Array
    metric_keys: tuple[str, ...]

    @cached_property
    def medians(self) -> Array:
        """``(metric, method)`` medians; `WORST_SCORE` for a metric that is defined on no image."""
        medians = np.full(self.values.shape[1:], WORST_SCORE)
        for metric in np.flatnonzero(self.is_defined.any(axis=0)):
            medians[metric] = np.median(self.ranking_values[self.is_defined[:, metric], metric], axis=0)
        return medians

    @cached_property
    def image_ranks(self) -> Array:
        """``(image, metric, method)`` mid-ranks."""
        return compute_midranks(self.ranking_values)

    def compute_bootstrap_medians(self, draw_counts: Array) -> Array:
        """Return ``(resample, metric, method)`` medians, given ``(image, resample)`` ``draw_counts``."""
        medians = np.full((draw_counts.shape[1], *self.values.shape[1:]), WORST_SCORE)
        for metric in np.flatnonzero(self.is_defined.any(axis=0)):
            is_defined = self.is_defined[:, metric]
            values, counts = self.ranking_values[is_defined, metric], draw_counts[is_defined]
            totals = counts.sum(axis=0, dtype=np.int32)
            batch_size = max(1, _COUNT_BATCH_SIZE // counts.size)
            for start in range(0, values.shape[1], batch_size):
                methods = slice(start, start + batch_size)
                order = np.argsort(values[:, methods], axis=0)
                ascending = np.take_along_axis(values[:, methods], order, axis=0)
                cumulative_counts = counts[order].cumsum(axis=0, dtype=np.int32)[:-1]
                lower, upper = (
                    np.take_along_axis(ascending, is_below.sum(axis=0, dtype=np.int32).T, axis=0)
                    for is_below in (cumulative_counts < (totals + 1) // 2, cumulative_counts <= totals // 2)
                )
                medians[:, metric, methods] = np.where(totals[:, None] > 0, (lower + upper) / 2, WORST_SCORE)
        return medians

    def select_images(self, selection: Array) -> Self:
        """Return the images that ``selection``, a mask or indices, selects, with renumbered groups."""
        groups = np.unique(self.groups[selection], return_inverse=True)[1]
        return replace(
            self,
            values=self.values[selection],
            ranking_values=self.ranking_values[selection],
            is_defined=self.is_defined[selection],
            groups=groups,
        )


def orient_scores(
    scores: Array,
    uninformative: Mask,
    metric_keys: tuple[str, ...],
    groups: Array,
    *,
    demotes_poor_masks: bool = True,
) -> OrientedScores:
    """Orient ``(image, metric, method)`` ``scores``. ``uninformative`` is ``(image, method)``.

    ``demotes_poor_masks`` applies `MIN_RELATIVE_DICE`, if ``metric_keys`` has DC and a metric that needs it.
    """
    signs = np.array([1.0 if INDICES[key].higher_is_better else -1.0 for key in metric_keys])
    is_nan = np.isnan(scores)
    values = np.clip(scores * signs[:, None], WORST_SCORE, -WORST_SCORE / 10)
    values[is_nan | uninformative[:, None]] = WORST_SCORE
    ranking_values = values
    if demotes_poor_masks and "DC" in metric_keys and not _MAJORITY_CLASS_METRICS.isdisjoint(metric_keys):
        ranking_values = _demote_poor_masks(values, values[:, [metric_keys.index("DC")]])
    return OrientedScores(values, ranking_values, np.asarray(~is_nan.all(axis=2)), groups, metric_keys)


def _demote_poor_masks(values: Array, dice: Array) -> Array:
    """Return `OrientedScores.ranking_values`, given the ``(image, 1, method)`` oriented ``dice``."""
    # Against an empty ground truth Dice is 0 or 1, and only the other metrics can order the masks.
    is_graded = ((dice > 0) & (dice < 1)).any(axis=2, keepdims=True)
    is_poor = is_graded & (dice < MIN_RELATIVE_DICE * dice.max(axis=2, keepdims=True))
    return np.where(is_poor & (values > WORST_SCORE), WORST_SCORE * (0.9 - 0.1 * dice.clip(0, 1)), values)


def convert_to_metric_units(oriented_values: Array, key: str) -> Array:
    """Undo the orientation for the metric ``key``. `WORST_SCORE` becomes the worst value in its range."""
    metric = INDICES[key]
    worst_value = metric.low if metric.higher_is_better else metric.high
    return np.select(
        [oriented_values < WORST_SCORE / 1e6, oriented_values > -WORST_SCORE / 1e6],
        [worst_value, metric.best_value],
        oriented_values if metric.higher_is_better else -oriented_values,
    )


def encode_groups(images: list[Any], groups: Mapping[Any, Hashable] | None) -> Array:
    """Return the group index of each of ``images``. Without ``groups``, each image is its own group."""
    if groups is None:
        return np.arange(len(images))
    if missing := [image for image in images if image not in groups]:
        raise InputError(f"groups has no entry for the image {missing[0]!r}. Give every image a group.")
    group_indices: dict[Hashable, int] = {}
    return np.array([group_indices.setdefault(groups[image], len(group_indices)) for image in images])


def find_uninformative_masks(scores: Mapping[Any, Array]) -> Mask:
    """Return which masks are empty, full or have MCC ≤ 0, from ``(image, method)`` ``scores`` by metric."""
    if "TPR" in scores and "TNR" in scores:
        # Youden's J has the sign of MCC, is 0 for an empty or full mask, and NaN for one true class.
        return np.asarray(scores["TPR"] + scores["TNR"] - 1 <= 1e-15)
    for key in ("MCC", "KAPPA", "DC", "JI"):
        if key in scores:
            # Against a one-class ground truth, these metrics are 0, 1 or NaN.
            has_two_classes = (scores[key] % 1 > 0).any(axis=-1, keepdims=True)
            return np.asarray(
                has_two_classes & ~(scores[key] > 0) & (~np.isnan(scores[key]) | (key == "MCC"))
            )
    return np.zeros(1, bool)


def count_votes(oriented_values: Array) -> Array:
    """Count the metrics that rank each method first, in ``(..., metric, method)`` ``oriented_values``.

    Each method in a tie for first gets a full vote; otherwise duplicates of one mask would split theirs.
    """
    ranks = compute_midranks(oriented_values)
    return ((ranks == ranks.min(axis=-1, keepdims=True)) & (oriented_values > WORST_SCORE)).sum(axis=-2)


def compute_win_fractions(scores: OrientedScores) -> Array:
    """Return ``(image, method)`` wins: 1 for the method with the most votes, divided equally in a tie."""
    vote_counts = count_votes(scores.ranking_values)
    is_winner = (vote_counts == vote_counts.max(axis=1, keepdims=True)) & (vote_counts > 0)
    return is_winner / np.maximum(is_winner.sum(axis=1, keepdims=True), 1)


def rank_by_medians(scores: OrientedScores) -> ConsensusRanking:
    """Return the consensus of the rankings by each metric's median over the images."""
    return rank_resamples(scores.medians[None])[0]


def rank_resamples(medians: Array) -> list[ConsensusRanking]:
    """Aggregate ``(resample, metric, method)`` ``medians``, ignoring metrics without any valid score."""
    has_scores = np.asarray((medians > WORST_SCORE).any(axis=2))
    return [
        solve_consensus_ranking(ranks[is_valid] if is_valid.any() else ranks)
        for ranks, is_valid in zip(compute_midranks(medians), has_scores, strict=True)
    ]
