"""Paired significance tests and their corrections."""

import numpy as np
import pytest
from scipy.stats import wilcoxon

from napari_segjury.metrics.registry import DEFAULT_RANKING_METRICS
from napari_segjury.ranking.oriented_scores import rank_by_medians
from napari_segjury.ranking.rank import parse_score_table
from napari_segjury.ranking.significance import (
    apply_holm_correction,
    compute_wilcoxon_p_value,
    find_not_significantly_worse,
    run_paired_tests,
)
from tests.ranking.tables import make_noisy_table


@pytest.mark.parametrize(
    ("pair_count", "has_ties"),
    [(3, True), (6, False), (6, True), (9, True), (13, False), (14, True), (60, True)],
)
def test_wilcoxon_equals_scipy_with_ties_and_zeros(pair_count, has_ties):
    differences = np.random.default_rng(pair_count).normal(0.6, 1.2, pair_count)
    if has_ties:
        differences = np.append(differences[2:].round(), [0, 1])
    assert compute_wilcoxon_p_value(differences) == pytest.approx(wilcoxon(differences).pvalue, rel=1e-12)


def test_holm_correction_equals_known_values():
    assert apply_holm_correction(np.array([0.01, 0.04, 0.03, 0.6])) == pytest.approx([0.04, 0.09, 0.09, 0.6])


@pytest.mark.parametrize(
    ("image_count", "method", "competitor", "result"),
    [
        (5, 0, 1, "too few images"),
        (6, 0, 1, "better"),
        (20, 1, 0, "worse"),
        (20, 0, 0, "no difference shown"),
    ],
)
def test_result_column_describes_the_outcome(image_count, method, competitor, result):
    tests = run_paired_tests(
        parse_score_table(make_noisy_table([0.9, 0.5], image_count)).to_oriented_scores(
            DEFAULT_RANKING_METRICS
        ),
        method,
        competitor,
    )
    assert set(tests["result"]) == {result}
    assert (tests["p_corrected"] >= tests["p"]).all()


def test_a_failure_counts_as_the_worst_value():
    scores = make_noisy_table([0.9, 0.5], 8)
    scores.loc[(slice(None), "m0"), :] = np.nan
    assert set(
        run_paired_tests(parse_score_table(scores).to_oriented_scores(DEFAULT_RANKING_METRICS), 0, 1)[
            "result"
        ]
    ) == {"worse"}


@pytest.mark.parametrize("method_count", [2, 10])
def test_false_positive_rate_is_controlled_for_equal_methods(method_count):
    false_positive_count = 0
    for seed in range(60):
        oriented = parse_score_table(make_noisy_table([0.8] * method_count, 10, seed)).to_oriented_scores(
            DEFAULT_RANKING_METRICS
        )
        false_positive_count += (
            find_not_significantly_worse(oriented, rank_by_medians(oriented).order[0]).sum() == 1
        )
    assert false_positive_count <= 6  # 5% of 60, and two standard deviations
