"""Metrics of the confusion matrix. Its counts are Python integers, so their products are exact."""

import math
from functools import partial
from typing import NamedTuple

from .spec import BENES_ZITOVA_2015, HAROUNI_BAGHMALEKI_2018, MetricSpec, safe_divide


class ConfusionCounts(NamedTuple):
    """The pixel counts of true positives, false positives, false negatives and true negatives."""

    tp: int
    fp: int
    fn: int
    tn: int

    @property
    def total(self) -> int:
        return sum(self)

    @property
    def error_count(self) -> int:
        return self.fp + self.fn

    @property
    def true_area(self) -> int:
        return self.tp + self.fn

    @property
    def predicted_area(self) -> int:
        return self.tp + self.fp

    @property
    def covariance(self) -> int:
        """The numerator of MCC: positive above chance, and zero for an empty or full prediction."""
        return self.tp * self.tn - self.fp * self.fn


def compute_dice(counts: ConfusionCounts) -> float:
    return safe_divide(2 * counts.tp, 2 * counts.tp + counts.error_count)


def compute_accuracy(counts: ConfusionCounts) -> float:
    return (counts.tp + counts.tn) / counts.total


def compute_error_fraction(counts: ConfusionCounts) -> float:
    return counts.error_count / counts.total


def compute_sensitivity(counts: ConfusionCounts) -> float:
    return safe_divide(counts.tp, counts.true_area)


def compute_specificity(counts: ConfusionCounts) -> float:
    return safe_divide(counts.tn, counts.tn + counts.fp)


def compute_false_positive_rate(counts: ConfusionCounts) -> float:
    return safe_divide(counts.fp, counts.tn + counts.fp)


def compute_false_negative_rate(counts: ConfusionCounts) -> float:
    return safe_divide(counts.fn, counts.true_area)


def compute_volumetric_distance(counts: ConfusionCounts) -> float:
    return safe_divide(abs(counts.fn - counts.fp), counts.true_area + counts.predicted_area)


def compute_matthews_correlation(counts: ConfusionCounts) -> float:
    tp, fp, fn, tn = counts
    squared = safe_divide(counts.covariance**2, (tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
    return math.copysign(math.sqrt(squared), counts.covariance)


def compute_cohen_kappa(counts: ConfusionCounts) -> float:
    tp, fp, fn, tn = counts
    return safe_divide(2 * counts.covariance, (tp + fp) * (fp + tn) + (tp + fn) * (fn + tn))


_declare_score = partial(
    MetricSpec, group="overlap", higher_is_better=True, citation=f"{HAROUNI_BAGHMALEKI_2018}, table 1"
)
_declare_error = partial(_declare_score, higher_is_better=False)
_ERROR_FRACTION_DESCRIPTION = "The fraction of all pixels that are incorrect."

OVERLAP_METRICS = (
    _declare_score(
        key="HD",
        title="Pixel accuracy (Hamming)",
        description="The fraction of pixels that are correct. Not the Hausdorff distance, which is HAUSD.",
        measure=compute_accuracy,
        citation=BENES_ZITOVA_2015,
    ),
    _declare_score(
        key="DC",
        title="Dice coefficient",
        description="Twice the overlap over the summed areas of mask and ground truth.",
        measure=compute_dice,
        citation="Dice 1945",
    ),
    _declare_score(
        key="JI",
        title="Jaccard index (IoU)",
        description="The overlap of mask and ground truth over their union.",
        measure=lambda counts: safe_divide(counts.tp, counts.tp + counts.error_count),
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 2",
    ),
    _declare_score(
        key="TPR",
        title="True positive rate (sensitivity, recall)",
        description="The fraction of the true foreground that is detected.",
        measure=compute_sensitivity,
    ),
    _declare_score(
        key="TNR",
        title="True negative rate (specificity)",
        description="The fraction of the true background that is predicted as background.",
        measure=compute_specificity,
    ),
    _declare_score(
        key="P",
        title="Precision",
        description="The fraction of the mask that is true foreground.",
        measure=lambda counts: safe_divide(counts.tp, counts.predicted_area),
    ),
    _declare_score(
        key="F",
        title="F-measure",
        description="The harmonic mean of precision and recall, which equals the Dice coefficient.",
        measure=compute_dice,
    ),
    _declare_score(
        key="FMI_OVERLAP",
        title="Fowlkes–Mallows overlap",
        description="The geometric mean of precision and recall.",
        measure=lambda counts: math.sqrt(safe_divide(counts.tp**2, counts.true_area * counts.predicted_area)),
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 5",
    ),
    _declare_score(
        key="MCC",
        title="Matthews correlation coefficient",
        description="The correlation of mask and ground truth: 0 is chance, and an inverted mask gets -1.",
        measure=compute_matthews_correlation,
        low=-1.0,
        citation="Matthews 1975",
    ),
    _declare_score(
        key="KAPPA",
        title="Cohen's kappa",
        description="The agreement corrected for chance, given the areas of both masks.",
        measure=compute_cohen_kappa,
        low=-1.0,
        citation="Cohen 1960",
    ),
    _declare_score(
        key="AC",
        title="Accuracy",
        description="The fraction of all pixels that are correct.",
        measure=compute_accuracy,
    ),
    _declare_score(
        key="AUC",
        title="Balanced accuracy",
        description="The mean of sensitivity and specificity, which is the area under the ROC curve.",
        measure=lambda counts: (compute_sensitivity(counts) + compute_specificity(counts)) / 2,
    ),
    _declare_score(
        key="VS",
        title="Volumetric similarity",
        description="The similarity of the two areas, regardless of their location.",
        measure=lambda counts: 1 - compute_volumetric_distance(counts),
    ),
    _declare_score(
        key="PLR",
        title="Positive likelihood ratio",
        description="Sensitivity over the false positive rate.",
        measure=lambda counts: safe_divide(compute_sensitivity(counts), compute_false_positive_rate(counts)),
        high=math.inf,
    ),
    _declare_error(
        key="NLR",
        title="Negative likelihood ratio",
        description="The false negative rate over specificity.",
        measure=lambda counts: safe_divide(compute_false_negative_rate(counts), compute_specificity(counts)),
        high=math.inf,
    ),
    _declare_error(
        key="FPR",
        title="False positive rate",
        description="The fraction of the true background that is predicted as foreground.",
        measure=compute_false_positive_rate,
    ),
    _declare_error(
        key="FNR",
        title="False negative rate",
        description="The fraction of the true foreground that is missed.",
        measure=compute_false_negative_rate,
    ),
    _declare_error(
        key="XOR",
        title="Exclusive-or error",
        description="Incorrect pixels over the area of the true foreground.",
        measure=lambda counts: safe_divide(counts.error_count, counts.true_area),
        high=math.inf,
    ),
    _declare_error(
        key="VD",
        title="Volumetric distance",
        description="The difference of the two areas over their sum.",
        measure=compute_volumetric_distance,
    ),
    _declare_error(
        key="EP",
        title="Error probability",
        description=_ERROR_FRACTION_DESCRIPTION,
        measure=compute_error_fraction,
    ),
    _declare_error(
        key="HD_ERROR",
        title="Hamming error",
        description=_ERROR_FRACTION_DESCRIPTION,
        measure=compute_error_fraction,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 28",
    ),
    _declare_error(
        key="MCE",
        title="Misclassification error",
        description=_ERROR_FRACTION_DESCRIPTION,
        measure=compute_error_fraction,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 11",
    ),
    _declare_error(
        key="ER",
        title="Error rate",
        description="The percentage of all pixels that are incorrect.",
        measure=lambda counts: 100 * counts.error_count / counts.total,
        high=100.0,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 12",
    ),
)
