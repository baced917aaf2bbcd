"""Rank aggregation, compared with reference values and brute force."""

import json
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata

from napari_segjury.ranking.aggregation import aggregate_ranks, compute_midranks, solve_consensus_ranking
from tests.shared import REFERENCE_VALUES

CASES = json.loads((REFERENCE_VALUES / "rank_aggregation.json").read_text(encoding="utf-8"))["cases"]

# Beneš and Zitová, table 3: the first five methods on SEM images for ranking of the ten metrics.
TABLE_3 = [
    "GC_RD GC_CV RG_15 RG_10 MS",
    "GC_RD GC_FH MS GC_CV IMJ_IME",
    "GC_RD GC_FH MS GC_CV IMJ_IME",
    "GC_RD GC_FH IMJ_IME GC_CV MS",
    "GC_FH GC_RD GC_CV IMJ_IME RG_10",
    "GC_FH GC_RD GC_CV MS IMJ_IME",
    "GC_RD GC_FH IMJ_IME MS RG_10",
    "GC_FH GC_RD MS IMJ_IME GC_CV",
    "GC_FH GC_RD MS IMJ_IME GC_CV",
    "GC_FH GC_RD MS GC_CV IMJ_IME",
]

small_score_tables = st.integers(1, 6).flatmap(
    lambda item_count: st.lists(
        st.lists(st.integers(0, 3), min_size=item_count, max_size=item_count), min_size=1, max_size=4
    )
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_distance_equals_reference_optimum(case):
    order = aggregate_ranks(case["lists"])
    distance = sum(
        abs(order.index(item) - position)
        for ranking in case["lists"]
        for position, item in enumerate(ranking)
    )
    assert distance == case["exact"]["summed_footrule"]
    assert order == case["exact"]["order"] or not case["exact"]["unique"]


def test_table_3_gives_first_rows_of_table_4():
    assert aggregate_ranks([row.split() for row in TABLE_3])[:5] == [
        "GC_RD",
        "GC_FH",
        "MS",
        "GC_CV",
        "IMJ_IME",
    ]


@given(small_score_tables)
def test_mid_ranks_equal_scipy(scores):
    scores = np.array(scores, float)
    np.testing.assert_array_equal(compute_midranks(scores), rankdata(-scores, axis=1))


@given(small_score_tables)
def test_order_and_shared_ranks_equal_brute_force(scores):
    ranks = rankdata(scores, axis=1)
    item_count = ranks.shape[1]
    costs = {}
    for order in permutations(range(item_count)):
        displacements = ranks[:, order] - np.arange(1, item_count + 1)
        costs[order] = (np.abs(displacements).sum(), np.square(displacements).sum())
    min_cost = min(costs.values())
    optimal_orders = [order for order, cost in costs.items() if cost == min_cost]
    stable_boundaries = [
        boundary
        for boundary in range(item_count)
        if len({frozenset(order[:boundary]) for order in optimal_orders}) == 1
    ]

    consensus = solve_consensus_ranking(ranks)

    assert tuple(consensus.order) in optimal_orders
    assert list(consensus.ranks[consensus.order]) == [
        1 + max(c for c in stable_boundaries if c <= position) for position in range(item_count)
    ]


def test_missing_items_come_last_and_list_order_is_irrelevant():
    lists = [["b"], ["b", "c"], ["a", "c", "b"], []]
    assert aggregate_ranks(lists)[0] == "b"
    assert {tuple(aggregate_ranks(shuffled)) for shuffled in permutations(lists)} == {
        tuple(aggregate_ranks(lists))
    }
    assert aggregate_ranks([]) == []


@pytest.mark.parametrize(("lists", "message"), [([["a", "a"]], "twice"), (["ab", "ba"], "list of items")])
def test_invalid_lists_raise_value_error(lists, message):
    with pytest.raises(ValueError, match=message):
        aggregate_ranks(lists)
