"""Exact rank aggregation under the Spearman footrule distance."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array, Mask

_RELATIVE_TOLERANCE = 1e-12


class ConsensusRanking(NamedTuple):
    """One optimal ``order`` of the items, and their ``ranks`` from 1, tied where optimal orders differ."""

    order: Array
    ranks: Array


def aggregate_ranks[Item: Hashable](lists: Iterable[Iterable[Item]]) -> list[Item]:
    """Return the order with the minimum total Spearman footrule distance to several rankings.

    The result is exact. Among the optimal orders it has the minimum squared rank distance.

    Parameters
    ----------
    lists
        The rankings, each best first. An item that is missing from a list ranks after all items in it.

    Examples
    --------
    >>> aggregate_ranks([["a", "b", "c"], ["b", "a", "c"], ["b", "c"]])
    ['b', 'a', 'c']
    """
    rankings = [_validate_ranking(ranking) for ranking in lists]
    items = sorted({item for ranking in rankings for item in ranking}, key=repr)
    if not items:
        return []
    item_indices = {item: index for index, item in enumerate(items)}
    scores = np.zeros((len(rankings), len(items)))
    for row, ranking in zip(scores, rankings, strict=True):
        row[[item_indices[item] for item in ranking]] = np.arange(len(ranking), 0, -1)
    return [items[index] for index in solve_consensus_ranking(compute_midranks(scores)).order]


def compute_midranks(values: Array) -> Array:
    """Rank finite ``values`` along the last axis, highest first. Ties get the mean of their ranks."""
    order = np.argsort(-values, axis=-1)
    descending = np.take_along_axis(values, order, axis=-1)
    is_tie_start = np.ones(values.shape, bool)
    is_tie_start[..., 1:] = -np.diff(descending) > _RELATIVE_TOLERANCE * np.abs(descending[..., 1:])
    positions = np.arange(1, values.shape[-1] + 1)
    min_ranks = np.maximum.accumulate(np.where(is_tie_start, positions, 0), axis=-1)
    tie_ends = np.where(np.roll(is_tie_start, -1, axis=-1), positions, positions[-1])
    max_ranks = np.minimum.accumulate(tie_ends[..., ::-1], axis=-1)[..., ::-1]
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, (min_ranks + max_ranks) / 2, axis=-1)
    return ranks


def solve_consensus_ranking(ranks: Array) -> ConsensusRanking:
    """Aggregate ``(list, item)`` mid-ranks. Items with identical ``ranks`` keep their input order."""
    # Sorting by the ranks makes the solver's tie-breaking independent of the input order.
    canonical_order = np.lexsort([*ranks, ranks.sum(axis=0)])
    positions = np.arange(1, len(canonical_order) + 1)
    displacements = ranks[:, canonical_order, None] - positions
    _, is_footrule_optimal = _solve_assignment(np.abs(displacements).sum(axis=0))
    assigned_items, is_optimal = _solve_assignment(
        np.where(is_footrule_optimal, np.square(displacements).sum(axis=0), np.inf)
    )
    position_ranks = _compute_tied_ranks(is_optimal[assigned_items])
    duplicate_groups = np.diff(ranks[:, canonical_order], prepend=0).any(axis=0).cumsum()
    order = np.empty_like(canonical_order)
    order[np.argsort(duplicate_groups[assigned_items], kind="stable")] = canonical_order
    item_ranks = np.empty_like(position_ranks)
    item_ranks[order] = position_ranks
    return ConsensusRanking(order, item_ranks)


def _solve_assignment(cost: Array) -> tuple[Array, Mask]:
    """Return the item at each position in one optimal assignment, and the pairs with zero reduced cost.

    The optimal assignments are exactly those that consist of such pairs. The ``(item, position)`` entries of
    ``cost`` are multiples of 1/4, so their sums are exact.
    """
    from scipy.optimize import linear_sum_assignment  # takes 1/6 s, which `apply` must not pay

    assigned_items = np.argsort(linear_sum_assignment(cost)[1])
    move_costs = cost[assigned_items] - cost[assigned_items, np.arange(len(cost))][:, None]
    potentials = np.zeros(len(cost))
    while ((relaxed := (potentials[:, None] + move_costs).min(axis=0)) < potentials).any():  # Bellman-Ford
        potentials = relaxed
    is_tight = np.empty(cost.shape, bool)
    is_tight[assigned_items] = potentials[:, None] + move_costs == potentials
    return assigned_items, is_tight


def _compute_tied_ranks(adjacency: Mask) -> Array:
    """Return a rank per position, tied across each cycle of zero-cost moves in ``adjacency``."""
    reachability = adjacency.astype(np.float32)
    for _ in range(len(reachability).bit_length()):
        reachability = np.minimum(reachability @ reachability, 1)
    positions = np.arange(len(reachability))
    first_in_cycle = (reachability * reachability.T).argmax(axis=1)
    is_tie_start = np.minimum.accumulate(first_in_cycle[::-1])[::-1] == positions
    return np.maximum.accumulate(np.where(is_tie_start, positions, 0)) + 1


def _validate_ranking[Item: Hashable](ranking: Iterable[Item]) -> list[Item]:
    if isinstance(ranking, str) or not isinstance(ranking, Iterable):
        raise InputError(f"Each ranking must be a list of items, best first, not {ranking!r}.")
    items = list(ranking)
    if len(set(items)) < len(items):
        duplicate = next(item for item in items if items.count(item) > 1)
        raise InputError(f"A ranking names {duplicate!r} twice. List each item once.")
    return items
