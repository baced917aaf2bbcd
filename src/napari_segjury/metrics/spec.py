"""The declaration of a metric, and the scores of one prediction."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

MetricGroup = Literal["overlap", "partition", "boundary", "objects"]

BENES_ZITOVA_2015 = "Beneš & Zitová 2015"
HAROUNI_BAGHMALEKI_2018 = "Harouni & Baghmaleki 2018"

MEAN_ROW_LABEL = "mean"
"""In a table with one row per class, the class of the row that holds the mean."""


@dataclass(frozen=True, kw_only=True)
class MetricSpec:
    """The declaration of one metric of agreement between a prediction and the ground truth.

    Attributes
    ----------
    low, high
        The range of its values.
    group
        Determines the argument of ``measure``: `ConfusionCounts` for "overlap", `ContingencyTable` for
        "partition", `BoundaryPair` for "boundary" and `ObjectMatching` for "objects".
    is_distance
        Whether it is a length, in the unit of the pixel spacing.
    """

    key: str
    title: str
    description: str
    citation: str
    group: MetricGroup
    measure: Callable[[Any], float]
    higher_is_better: bool
    low: float = 0.0
    high: float = 1.0
    is_distance: bool = False

    @property
    def best_value(self) -> float:
        return self.high if self.higher_is_better else self.low

    @property
    def arrow(self) -> str:
        return "↑" if self.higher_is_better else "↓"

    @property
    def direction(self) -> str:
        return "higher is better" if self.higher_is_better else "lower is better"


def safe_divide(numerator: float, denominator: float) -> float:
    """Divide without raising: for a ``denominator`` of 0, infinity if ``numerator`` is positive, else NaN."""
    if denominator:
        return numerator / denominator
    return math.inf if numerator > 0 else math.nan


@dataclass(frozen=True)
class Scores:
    """The scores of one prediction.

    Attributes
    ----------
    values
        The value of each metric, by key.
    reasons
        For each value that is NaN or infinite, a sentence that states the cause.
    is_informative
        False if the prediction is empty, full or no better than chance, although the ground truth has two
        classes.
    by_class
        In the mode "classes", the scores of each class, of which ``values`` is the mean.
    """

    values: dict[str, float]
    reasons: dict[str, str]
    is_informative: bool
    by_class: dict[int, Scores] = field(default_factory=dict)

    @classmethod
    def compute_mean(cls, terms: Sequence[Scores]) -> Scores:
        """Average ``terms``. NaN propagates, so an undefined score can never improve the mean."""
        if len(terms) == 1:
            return terms[0]
        values = {key: sum(term.values[key] for term in terms) / len(terms) for key in terms[0].values}
        reasons = {key: reason for term in terms for key, reason in term.reasons.items()}
        by_class = {
            label: cls.compute_mean([term.by_class[label] for term in terms if label in term.by_class])
            for label in sorted({label for term in terms for label in term.by_class})
        }
        return cls(values, reasons, any(term.is_informative for term in terms), by_class)


def format_score(value: float) -> str:
    """Format ``value`` with 3 decimals below 10, 1 below 1000 and otherwise none. NaN gives a dash."""
    if math.isnan(value):
        return "–"
    if math.isinf(value):
        return "∞" if value > 0 else "-∞"
    return f"{value:.3f}" if abs(value) < 10 else f"{value:,.1f}" if abs(value) < 1000 else f"{value:,.0f}"
