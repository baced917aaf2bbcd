"""Selection of the voters and the recipe: from all samples for use, and per fold for an unbiased estimate."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from .._utils.types import Array, Mask
from ..fusion.voter_selection import VoterSelection, select_diverse_voters
from ..methods.registry import TRAINED_SPECS
from ..ranking.oriented_scores import (
    OrientedScores,
    find_uninformative_masks,
    orient_scores,
    rank_by_medians,
    rank_resamples,
)
from ..ranking.significance import compute_group_means, find_not_significantly_worse
from .candidates import get_complexity, is_runnable
from .stages.scoring import ScoreArray

_VOTER_COUNT = 3
_MIN_MEAN_GAIN = 0.005
_MIN_GAIN_PER_GROUP = 0.05
_MIN_GROUPS_FOR_INTERVAL = 4  # Among 50 competitors, one has two or three equal gains by chance.
_EQUIVALENCE_TOLERANCE = 0.02


class ScoreEstimate(NamedTuple):
    """The recipe's expected ``value`` of the metric ``key`` on a new image, with a 95% interval."""

    key: str
    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class ModelSelector:
    """Selects candidates from ``score_array`` by their ranking on ``ranking_metrics``.

    Attributes
    ----------
    primary_metric
        The metric, with range 0 to 1, in which gains and the estimate are expressed.
    folds
        The fold index of each cross-validation unit.
    trained_keys
        The trained models, from the weakest to the strongest.
    """

    score_array: ScoreArray
    ranking_metrics: tuple[str, ...]
    primary_metric: str
    folds: Array
    trained_keys: tuple[str, ...] = tuple(TRAINED_SPECS)

    @cached_property
    def oriented_scores(self) -> OrientedScores:
        scores = np.stack([self.score_array.get_unit_scores(key) for key in self.ranking_metrics], axis=1)
        return orient_scores(scores, self._is_uninformative, self.ranking_metrics, self.folds)

    @cached_property
    def primary_scores(self) -> Array:
        """``(unit, method)`` values of the primary metric, with 0 for a failure."""
        return np.nan_to_num(self.score_array.get_unit_scores(self.primary_metric))

    @property
    def can_vote(self) -> bool:
        return len(self._filter_runnable(np.arange(len(self._methods)), self._has_scores)) >= _VOTER_COUNT

    def select_voters(self) -> VoterSelection:
        """Return the voters selected from all units."""
        return self._select_voters(
            rank_by_medians(self.oriented_scores).order, np.ones(len(self.folds), bool)
        )

    def select_held_out_voters(self) -> list[VoterSelection]:
        """Return for each fold the voters selected without it."""
        return [self._select_voters(*ranking) for ranking in self._iter_fold_rankings()]

    def select_candidate(self, ranked_names: Sequence[str]) -> str | None:
        """Return the candidate for the recipe, or None if no runnable candidate has scores."""
        order = np.array([self._methods.index(name) for name in ranked_names])
        index = self._select_candidate_index(order, np.ones(len(self.folds), bool))
        return None if index is None else self._methods[index]

    def estimate_score(self) -> ScoreEstimate:
        """Select the recipe without each fold in turn, and average its scores on the held-out folds."""
        scores = np.zeros(len(self.folds))
        for order, train_mask in self._iter_fold_rankings():
            if (index := self._select_candidate_index(order, train_mask)) is not None:
                scores[~train_mask] = self.primary_scores[~train_mask, index]
        fold_means = np.sort(compute_group_means(scores, self.folds))
        mean, margin = float(fold_means.mean()), _compute_margin_of_error(fold_means)
        return ScoreEstimate(self.primary_metric, mean, max(0.0, mean - margin), min(1.0, mean + margin))

    def find_simplest_equivalent(self, selected_name: str, voters: Sequence[str] = ()) -> str | None:
        """Return the simplest candidate that is close to ``selected_name`` and not significantly worse."""
        selected_index = self._methods.index(selected_name)
        means = compute_group_means(self.primary_scores, self.folds).mean(axis=0)
        is_equivalent = find_not_significantly_worse(self.oriented_scores, selected_index) & (
            means >= means[selected_index] - _EQUIVALENCE_TOLERANCE
        )
        order = rank_by_medians(self.oriented_scores).order
        names = [self._methods[index] for index in order if is_equivalent[index]]
        simplest = min(
            [selected_name, *filter(is_runnable, names)], key=lambda name: get_complexity(name, voters)
        )
        return None if simplest == selected_name else simplest

    @property
    def _methods(self) -> list[str]:
        return self.score_array.methods

    @cached_property
    def _is_uninformative(self) -> Mask:
        return find_uninformative_masks(
            {key: self.score_array.get_unit_scores(key) for key in self.score_array.metric_keys}
        )

    @cached_property
    def _has_scores(self) -> Mask:
        return np.asarray(~np.isnan(self.score_array.unit_scores).all(axis=1))

    def _iter_fold_rankings(self) -> Iterator[tuple[Array, Mask]]:
        """Yield for each fold the ranking computed without it, and the mask of the units that were used."""
        train_masks = self.folds[:, None] != np.arange(self.folds.max() + 1)
        rankings = rank_resamples(self.oriented_scores.compute_bootstrap_medians(train_masks))
        for ranking, train_mask in zip(rankings, train_masks.T, strict=True):
            yield ranking.order, train_mask

    def _filter_runnable(self, order: Array, is_usable: Mask) -> list[int]:
        """Return the method indices in ``order`` that are runnable and ``is_usable`` on any unit."""
        return [
            int(index) for index in order if is_usable[:, index].any() and is_runnable(self._methods[index])
        ]

    def _select_voters(self, order: Array, train_mask: Mask) -> VoterSelection:
        indices = self._filter_runnable(order, (self._has_scores & ~self._is_uninformative)[train_mask])
        if len(indices) < _VOTER_COUNT:
            indices = self._filter_runnable(order, self._has_scores)
        index_by_name = {self._methods[index]: index for index in indices}
        median_scores = np.median(self.primary_scores[train_mask], axis=0)
        return select_diverse_voters(
            list(index_by_name),
            lambda first, second: self.score_array.similarity[index_by_name[first], index_by_name[second]],
            {name: median_scores[index] for name, index in index_by_name.items()},
        )

    def _select_candidate_index(self, order: Array, train_mask: Mask) -> int | None:
        """Select the strongest trained method, unless an earlier one in ``order`` is significantly better.

        Without a trained method, select the first runnable one.
        """
        indices = self._filter_runnable(order, self._has_scores[train_mask])
        names = [self._methods[index] for index in indices]
        trained_ranks = [names.index(key) for key in self.trained_keys if key in names]
        if not trained_ranks:
            return indices[0] if indices else None
        baseline, competitors = indices[trained_ranks[-1]], indices[: trained_ranks[-1]]
        scores = self.primary_scores[train_mask]
        gains = compute_group_means(scores[:, competitors] - scores[:, [baseline]], self.folds[train_mask])
        return next(
            (index for index, gain in zip(competitors, gains.T, strict=True) if _is_significant_gain(gain)),
            baseline,
        )


def _is_significant_gain(gains: Array) -> bool:
    """Return whether the per-group ``gains`` exceed their margin of error, or are all large."""
    exceeds_margin = (
        len(gains) >= _MIN_GROUPS_FOR_INTERVAL
        and gains.mean() - _compute_margin_of_error(gains) > _MIN_MEAN_GAIN
    )
    return bool(exceeds_margin or gains.min() > _MIN_GAIN_PER_GROUP)


def _compute_margin_of_error(values: Array) -> float:
    """Return the half-width of Student's 95% confidence interval for the mean of ``values``."""
    if len(values) < 2:
        return np.inf
    return float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values)))
