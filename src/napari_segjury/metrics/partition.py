"""Partition metrics, which are invariant to relabeling, and their sparse contingency table."""

import math
from functools import cached_property, partial

import numpy as np

from .._utils.types import Array
from ..image.label_runs import factorize_values, find_constant_runs
from .overlap import ConfusionCounts
from .spec import HAROUNI_BAGHMALEKI_2018, MetricSpec, safe_divide


class ContingencyTable:
    """The pixel count of each pair of a true and a predicted label.

    Only non-zero cells are stored, so memory is linear in the pixels, not quadratic in the labels. Cell ``i``
    holds ``counts[i]`` pixels of ``true_labels[rows[i]]`` and ``predicted_labels[columns[i]]``.
    """

    def __init__(
        self, true_axis: tuple[Array, Array], predicted_axis: tuple[Array, Array], counts: Array
    ) -> None:
        (self.true_labels, self.rows), (self.predicted_labels, self.columns) = true_axis, predicted_axis
        self.counts = counts
        self.total = int(counts.sum())
        self.true_sizes = sum_by_group(self.rows, counts)
        self.predicted_sizes = sum_by_group(self.columns, counts)
        self.true_fractions = counts / self.true_sizes[self.rows]
        self.predicted_fractions = counts / self.predicted_sizes[self.columns]

    @classmethod
    def from_labels(cls, ground_truth: Array, prediction: Array) -> ContingencyTable:
        ground_truth, prediction = ground_truth.ravel(), prediction.ravel()
        run_starts, run_lengths = find_constant_runs(ground_truth, prediction)
        true_labels, rows = factorize_values(ground_truth[run_starts])
        predicted_labels, columns = factorize_values(prediction[run_starts])
        cells, run_cells = factorize_values(rows * len(predicted_labels) + columns)
        rows, columns = np.divmod(cells, len(predicted_labels))
        return cls((true_labels, rows), (predicted_labels, columns), sum_by_group(run_cells, run_lengths))

    @classmethod
    def from_confusion_counts(cls, confusion: ConfusionCounts) -> ContingencyTable:
        tp, fp, fn, tn = confusion
        cells = [cell for cell in ((0, 0, tn), (0, 1, fp), (1, 0, fn), (1, 1, tp)) if cell[2]]
        rows, columns, counts = zip(*cells, strict=True)
        true_axis, predicted_axis = (
            (np.array(sorted(set(labels))), np.array([label - min(labels) for label in labels]))
            for labels in (rows, columns)
        )
        return cls(true_axis, predicted_axis, np.array(counts))

    @property
    def is_one_to_one(self) -> bool:
        """Whether the two partitions are equal up to relabeling."""
        return len(self.counts) == len(self.true_sizes) == len(self.predicted_sizes)

    @cached_property
    def pair_counts(self) -> tuple[int, int, int, int]:
        """The pixel pairs with equal labels in both, in the ground truth and in the prediction; all pairs.

        These are Python integers, since on a slide they overflow 64 bits.
        """
        joint_pairs, true_pairs, predicted_pairs = (
            sum(math.comb(size, 2) for size in sizes.tolist())
            for sizes in (self.counts, self.true_sizes, self.predicted_sizes)
        )
        return joint_pairs, true_pairs, predicted_pairs, math.comb(self.total, 2)

    def compute_weighted_mean(self, cell_values: Array) -> float:
        """Return the mean of ``cell_values`` over pixels. The sum is exact, so label order has no effect."""
        return math.fsum((self.counts * cell_values).tolist()) / self.total


def sum_by_group(groups: Array, counts: Array) -> Array:
    """Return the total of ``counts`` for each index in ``groups``."""
    return np.bincount(groups, counts).astype(np.int64)


def compute_rand_index(table: ContingencyTable) -> float:
    joint_pairs, true_pairs, predicted_pairs, all_pairs = table.pair_counts
    return safe_divide(all_pairs - true_pairs - predicted_pairs + 2 * joint_pairs, all_pairs)


def compute_adjusted_rand_index(table: ContingencyTable) -> float:
    joint_pairs, true_pairs, predicted_pairs, all_pairs = table.pair_counts
    return safe_divide(
        2 * (joint_pairs * all_pairs - true_pairs * predicted_pairs),
        (true_pairs + predicted_pairs) * all_pairs - 2 * true_pairs * predicted_pairs,
    )


def compute_fowlkes_mallows_index(table: ContingencyTable) -> float:
    joint_pairs, true_pairs, predicted_pairs, _ = table.pair_counts
    return math.sqrt(safe_divide(joint_pairs**2, true_pairs * predicted_pairs))


def compute_mutual_information(table: ContingencyTable) -> float:
    true_probabilities = table.true_sizes[table.rows] / table.total
    return max(table.compute_weighted_mean(np.log2(table.predicted_fractions / true_probabilities)), 0.0)


def compute_normalized_mutual_information(table: ContingencyTable) -> float:
    if len(table.true_sizes) == 1 or len(table.predicted_sizes) == 1:
        return math.nan
    entropies = _compute_entropy(table.true_sizes / table.total) * _compute_entropy(
        table.predicted_sizes / table.total
    )
    return min(compute_mutual_information(table) / math.sqrt(entropies), 1.0)


def compute_variation_of_information(table: ContingencyTable) -> float:
    # Summed as two conditional entropies, it is exactly 0 for equal partitions.
    return abs(table.compute_weighted_mean(np.log2(table.true_fractions * table.predicted_fractions)))


def compute_local_consistency_error(table: ContingencyTable) -> float:
    return table.compute_weighted_mean(1 - np.maximum(table.true_fractions, table.predicted_fractions))


def compute_global_consistency_error(table: ContingencyTable) -> float:
    return min(
        table.compute_weighted_mean(1 - table.true_fractions),
        table.compute_weighted_mean(1 - table.predicted_fractions),
    )


def compute_bidirectional_consistency_error(table: ContingencyTable) -> float:
    return table.compute_weighted_mean(1 - np.minimum(table.true_fractions, table.predicted_fractions))


def normalize_pri(values: Array) -> Array:
    """Return NPR for a set of PRI values: 1 for the best, 0 at their mean, and NaN if all are equal."""
    values = np.asarray(values, float)
    valid_values = values[~np.isnan(values)]
    if not len(valid_values) or valid_values.min() == valid_values.max():
        return np.full(len(values), np.nan)
    return 1 - (valid_values.max() - values) / np.mean(valid_values.max() - valid_values)


def _compute_entropy(probabilities: Array) -> float:
    return -math.fsum((probabilities * np.log2(probabilities)).tolist())


_declare_score = partial(MetricSpec, group="partition", higher_is_better=True)
_declare_error = partial(_declare_score, higher_is_better=False)

PARTITION_METRICS = (
    _declare_score(
        key="RI",
        title="Rand index",
        description="The fraction of pixel pairs that are joined in both labelings or separated in both.",
        measure=compute_rand_index,
        citation="Rand 1971",
    ),
    _declare_score(
        key="ARI",
        title="Adjusted Rand index",
        description="The Rand index corrected for chance, which scores 0.",
        measure=compute_adjusted_rand_index,
        low=-1.0,
        citation="Hubert & Arabie 1985",
    ),
    _declare_score(
        key="FMI",
        title="Fowlkes–Mallows index",
        description="The geometric mean of precision and recall over pairs of pixels.",
        measure=compute_fowlkes_mallows_index,
        citation="Fowlkes & Mallows 1983",
    ),
    _declare_score(
        key="NMI",
        title="Normalised mutual information",
        description="The mutual information over the geometric mean of the two entropies.",
        measure=compute_normalized_mutual_information,
        citation="Strehl & Ghosh 2003",
    ),
    _declare_error(
        key="VI",
        title="Variation of information",
        description="The information, in bits, that mask and ground truth do not share.",
        measure=compute_variation_of_information,
        high=math.inf,
        citation="Meilă 2007",
    ),
    _declare_score(
        key="MI",
        title="Mutual information",
        description="The information, in bits, that the mask gives about the ground truth.",
        measure=compute_mutual_information,
        high=math.inf,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 13",
    ),
    _declare_error(
        key="LCE",
        title="Local consistency error",
        description="The remaining disagreement if, at each pixel, either may subdivide the other.",
        measure=compute_local_consistency_error,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 17",
    ),
    _declare_error(
        key="GCE",
        title="Global consistency error",
        description="The remaining disagreement if one of the two may subdivide the other.",
        measure=compute_global_consistency_error,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 18",
    ),
    _declare_error(
        key="BCE",
        title="Bidirectional consistency error",
        description="The disagreement if neither may subdivide the other.",
        measure=compute_bidirectional_consistency_error,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 19",
    ),
    _declare_score(
        key="PRI",
        title="Probabilistic Rand index",
        description="The mean Rand index over the annotations of one image.",
        measure=compute_rand_index,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 8",
    ),
    _declare_score(
        key="NPR",
        title="Normalised probabilistic Rand index",
        description="PRI relative to the other masks: 1 for the best, 0 at their mean.",
        measure=lambda _table: math.nan,
        low=-math.inf,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 9",
    ),
)
