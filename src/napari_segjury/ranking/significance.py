"""The uncertainty of a ranking: bootstrap intervals of ranks, and paired significance tests."""

from dataclasses import replace

import numpy as np
import pandas as pd

from .._utils.types import Array, Mask
from .aggregation import compute_midranks
from .oriented_scores import OrientedScores, rank_resamples

SIGNIFICANCE_LEVEL = 0.05
MIN_TEST_PAIRS = 6
"""With five pairs, even five positive differences have a two-sided p-value of 1/16."""

BOOTSTRAP_RESAMPLE_COUNT = 500
MAX_EXACT_TEST_PAIRS = 13


def compute_rank_intervals(scores: OrientedScores) -> Array:
    """Return ``(2, method)``: the 95% interval of each rank over bootstrap resamples of the groups."""
    scores = _sort_images_canonically(scores)
    group_count = scores.groups.max() + 1
    draws = np.random.default_rng(0).multinomial(
        group_count, np.full(group_count, 1 / group_count), BOOTSTRAP_RESAMPLE_COUNT
    )
    unique_draws, draw_indices = np.unique(draws, axis=0, return_inverse=True)
    medians = scores.compute_bootstrap_medians(np.ascontiguousarray(unique_draws.T[scores.groups], np.int32))
    ranks = np.array([ranking.ranks for ranking in rank_resamples(medians)])[draw_indices]
    return np.quantile(
        ranks, [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2], axis=0, method="inverted_cdf"
    )


def find_not_significantly_worse(scores: OrientedScores, best_method: int) -> Mask:
    """Return which methods are not significantly worse than the one at index ``best_method``.

    The statistic is the difference in mean rank over the metrics, per image. It is tested by a two-sided
    sign-flip permutation test across groups, with the Westfall-Young step-down correction for the number of
    methods.
    """
    scores = _sort_images_canonically(scores)
    mean_ranks = scores.image_ranks.mean(axis=1)
    differences = compute_group_means(mean_ranks - mean_ranks[:, [best_method]], scores.groups)
    differences /= np.maximum(np.sqrt(np.square(differences).sum(axis=0)), 1e-9)
    observed = differences.sum(axis=0)
    order = np.argsort(np.abs(observed))
    null_maxima = np.maximum.accumulate(np.abs(compute_sign_flip_sums(differences[:, order])), axis=1)
    p_values = (null_maxima >= np.abs(observed[order]) - 1e-9).mean(axis=0)
    corrected = np.empty_like(p_values)
    corrected[order] = np.maximum.accumulate(p_values[::-1])[::-1]
    return np.asarray((corrected >= SIGNIFICANCE_LEVEL) | (observed <= 0))


def compute_group_means(values: Array, groups: Array) -> Array:
    """Return the mean of the rows of ``values`` in each of the sorted unique ``groups``."""
    membership = np.unique(groups)[:, None] == groups
    return np.array([values[rows].mean(axis=0) for rows in membership])


def compute_sign_flip_sums(rows: Array) -> Array:
    """Sum ``rows`` under every combination of signs, or under a seeded sample and the identity."""
    if len(rows) <= MAX_EXACT_TEST_PAIRS:
        return (1.0 - 2 * (np.arange(2 ** len(rows))[:, None] >> np.arange(len(rows)) & 1)) @ rows
    rng, blocks = np.random.default_rng(0), np.array_split(rows, -(-len(rows) // 32))
    sampled_sums = sum(
        rng.choice([-1.0, 1.0], (2**MAX_EXACT_TEST_PAIRS, len(block))) @ block for block in blocks
    )
    return np.vstack([rows.sum(axis=0), sampled_sums])


def _sort_images_canonically(scores: OrientedScores) -> OrientedScores:
    """Sort images and groups by score, so that seeded draws are independent of names and input order."""
    values = scores.values.clip(-1e30, 1e30).astype(np.float32)  # insensitive to the rounding in a CSV file
    method_order = np.lexsort(np.sort(values, axis=0).reshape(-1, values.shape[2]))
    sort_keys = np.hstack(
        [array.reshape(len(values), -1) for array in (values[..., method_order], np.sort(values))]
    )
    sorted_scores = scores.select_images(np.lexsort(sort_keys.T))
    first_indices = np.unique(sorted_scores.groups, return_index=True)[1]
    groups = np.argsort(np.argsort(first_indices))[sorted_scores.groups]
    return replace(sorted_scores, groups=groups)


def run_paired_tests(scores: OrientedScores, method: int, competitor: int) -> pd.DataFrame:
    """Run a Wilcoxon signed-rank test of ``method`` against ``competitor`` for each metric.

    Each group of images is one pair. The columns are the number of ``pairs``, the uncorrected ``p``, Holm's
    ``p_corrected`` for the number of metrics, and a ``result`` by the uncorrected p-value: "better", "worse",
    "no difference shown" or "too few images".
    """
    rows = []
    for metric, is_defined in enumerate(scores.is_defined.T):
        differences = (
            scores.values[is_defined, metric, method] - scores.values[is_defined, metric, competitor]
        )
        differences = compute_group_means(differences, scores.groups[is_defined])
        p_value = compute_wilcoxon_p_value(differences)
        if len(differences) < MIN_TEST_PAIRS:
            result = "too few images"
        elif p_value >= SIGNIFICANCE_LEVEL:
            result = "no difference shown"
        else:
            result = "better" if _compute_signed_ranks(differences).sum() > 0 else "worse"
        rows.append({"pairs": len(differences), "p": p_value, "result": result})
    tests = pd.DataFrame(rows, index=pd.Index(scores.metric_keys, name="index"))
    tests.insert(2, "p_corrected", apply_holm_correction(tests["p"].to_numpy()))
    return tests


def compute_wilcoxon_p_value(differences: Array) -> float:
    """Return the two-sided p-value of `scipy.stats.wilcoxon`, which drops zeros; 1 if all are zero."""
    if not differences.any():
        return 1.0
    if len(differences) > MAX_EXACT_TEST_PAIRS:
        from scipy.stats import wilcoxon

        return float(wilcoxon(differences).pvalue)
    # With ties SciPy enumerates the same sign flips, but takes half a second.
    ranks = _compute_signed_ranks(differences)
    return float(np.mean(np.abs(compute_sign_flip_sums(ranks)) >= abs(ranks.sum())))


def apply_holm_correction(p_values: Array) -> Array:
    """Return ``p_values`` adjusted by the Holm-Bonferroni method."""
    order = np.argsort(p_values)
    corrected = np.empty(len(p_values))
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(p_values), 0, -1))
    return np.minimum(corrected, 1)


def _compute_signed_ranks(differences: Array) -> Array:
    differences = differences[differences != 0]
    # Ranking integer codes avoids the tolerance of compute_midranks, so ties are exact as in SciPy.
    magnitude_codes = np.unique(np.abs(differences), return_inverse=True)[1]
    return np.sign(differences) * compute_midranks(-magnitude_codes.astype(float))
