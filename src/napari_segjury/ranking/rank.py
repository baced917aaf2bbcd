"""`rank`, the public function that orders methods by a table of scores, and the parsing of that table."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._utils.errors import InputError
from .._utils.types import Array, Mask
from ..metrics.registry import (
    DEFAULT_RANKING_METRICS,
    INDICES,
    OBJECT_RANKING_METRICS,
    resolve_ranking_metrics,
)
from ..metrics.spec import MEAN_ROW_LABEL
from .aggregation import compute_midranks
from .oriented_scores import (
    OrientedScores,
    compute_win_fractions,
    convert_to_metric_units,
    count_votes,
    encode_groups,
    find_uninformative_masks,
    orient_scores,
    rank_by_medians,
)
from .significance import compute_rank_intervals, find_not_significantly_worse


@dataclass(frozen=True, eq=False)
class ScoreTable:
    """A validated table of scores.

    Attributes
    ----------
    columns
        An ``(image, method)`` array for each metric key.
    uninformative
        ``(image, method)``: whether the mask is empty, full or no better than chance.
    describes_masks
        Whether the scores are known to come from masks with a foreground. Other tables are ranked as given.
    """

    columns: Mapping[str, Array]
    images: list[Hashable]
    methods: list[Hashable]
    uninformative: Mask
    describes_masks: bool

    def to_oriented_scores(
        self, metric_keys: Iterable[str], groups: Mapping[Any, Hashable] | None = None
    ) -> OrientedScores:
        metric_keys = tuple(metric_keys)
        scores = np.stack([self.columns[key] for key in metric_keys], axis=1)
        group_indices = encode_groups(self.images, groups)
        return orient_scores(
            scores, self.uninformative, metric_keys, group_indices, demotes_poor_masks=self.describes_masks
        )


def parse_score_table(scores: pd.DataFrame) -> ScoreTable:
    """Validate ``scores``, which may come from `compare`, a study, a CSV file or the user's own code."""
    if not isinstance(scores, pd.DataFrame):
        raise InputError(f"scores must be a table as from compare, not {type(scores).__name__}.")
    frame = _index_by_image_and_method(scores)
    images, methods = list(frame.index.unique(0)), sorted(frame.index.unique(1), key=str)
    rows = pd.MultiIndex.from_product([images, methods], names=["image", "method"])
    metric_keys = [key for key in frame.columns if key in INDICES]
    try:
        values = frame[metric_keys].astype(float).reindex(rows).to_numpy()
    except (TypeError, ValueError) as error:
        raise InputError(f"Scores must be numbers: {error}.") from None
    shape = len(images), len(methods)
    columns = {key: column.reshape(shape) for key, column in zip(metric_keys, values.T, strict=True)}
    uninformative = np.zeros(shape, bool)
    is_foreground_mode = scores.attrs.get("mode", "foreground") == "foreground"
    has_rates = {"TPR", "TNR"} <= columns.keys()
    if is_foreground_mode:
        uninformative |= find_uninformative_masks(columns)
    # Prefer the columns where they suffice, because attrs["uninformative"] is stale once rows are renamed.
    if not (is_foreground_mode and has_rates):
        flagged_methods = set(scores.attrs.get("uninformative", ()))
        uninformative |= np.array([method in flagged_methods for method in methods])
    describes_masks = scores.attrs["mode"] != "regions" if "mode" in scores.attrs else has_rates
    return ScoreTable(columns, images, methods, uninformative, describes_masks)


def _index_by_image_and_method(scores: pd.DataFrame) -> pd.DataFrame:
    frame = scores.copy(deep=False)
    frame.attrs = {}
    if "method" in frame.columns:  # as read from a CSV file
        frame = frame.set_index([name for name in ("image", "method", "class") if name in frame.columns])
    elif "method" not in frame.index.names and "image" in frame.columns:
        raise InputError("The table has an 'image' column but no 'method' column. Add one.")
    if "class" in frame.index.names:
        frame = frame[frame.index.get_level_values("class") == MEAN_ROW_LABEL].droplevel("class")
    if frame.index.nlevels > 2 or not len(frame):
        raise InputError("There is nothing to rank: give one row per method, or per (image, method).")
    if frame.index.has_duplicates:
        duplicate = frame.index[frame.index.duplicated()][0]
        raise InputError(f"The table has two rows for {duplicate!r}. Rename one.")
    if frame.index.nlevels == 1:
        return pd.concat({"": frame})
    return frame.swaplevel() if frame.index.names[0] == "method" else frame


def rank(
    scores: pd.DataFrame,
    *,
    jury: str | Iterable[str] | None = None,
    groups: Mapping[Any, Hashable] | None = None,
) -> pd.DataFrame:
    """Rank methods by the consensus of several metrics.

    Each metric sorts the methods by their score, or by their median over images. The result is the order with
    the minimum total footrule distance to those lists. Failures, NaN, and masks that are empty, full or no
    better than chance rank last on every metric. Just before them, in the order of their Dice, come the masks
    with less than 75% of the best Dice on their image, because several metrics favor a nearly empty mask.

    Parameters
    ----------
    scores
        One row per method, as from `compare`, or per ``(image, method)``, as from `study`.
    jury
        The ranking metrics: keys, or "objects". By default the ten of Beneš & Zitová (2015). A table with
        fewer than half of those is ranked by its object metrics, or else by all of its metrics.
    groups
        A mapping from image names to groups, for dependent images such as sections of one animal.

    Returns
    -------
    pandas.DataFrame
        Indexed by method, best first. ``rank`` counts from 1 and is shared by ties, ``votes`` is the number
        of metrics that rank the method first, and ``mean_rank`` is its mean rank over the metrics. Several
        images add ``rank_low`` and ``rank_high`` (a 95% bootstrap interval), ``tied_with_best`` (not
        significantly worse than the first row) and ``wins`` (images on which it is best). The scores of the
        ranking metrics, or their medians, follow.

    Examples
    --------
    >>> rank(pd.DataFrame({"DC": [0.7, 0.9], "HAUSD": [12.0, 3.0]}, index=["a", "b"]))["rank"].to_dict()
    {'b': 1, 'a': 2}
    """
    table = parse_score_table(scores)
    if jury is None and set(scores.attrs.get("jury", [None])) <= set(table.columns):
        jury = scores.attrs["jury"]
    metric_keys = _select_ranking_metrics(table.columns, jury)
    oriented = table.to_oriented_scores(metric_keys, scores.attrs.get("groups") if groups is None else groups)
    order, ranks = rank_by_medians(oriented)
    columns = {
        "rank": ranks,
        **(_compute_uncertainty_columns(oriented, order[0], ranks) if len(table.images) > 1 else {}),
        "votes": count_votes(oriented.medians),
        "mean_rank": compute_midranks(oriented.medians).mean(axis=0),
        **{key: _compute_median_scores(table, key) for key in metric_keys},
    }
    names = pd.Index(table.methods, name="method", tupleize_cols=False)
    ranking = pd.DataFrame(columns, index=names).iloc[order]
    ranking.attrs = {"jury": metric_keys, "uninformative": list(names[table.uninformative.all(axis=0)])}
    if "DC" in table.columns:
        ranking.attrs["dice"] = dict(zip(names, _compute_median_scores(table, "DC").tolist(), strict=True))
    return ranking


def _select_ranking_metrics(columns: Collection[str], requested: str | Iterable[str] | None) -> list[str]:
    """Return the ``requested`` metrics, else a default set that ``columns`` half covers, else ``columns``."""
    if requested is not None:
        keys = resolve_ranking_metrics(requested)
        if missing := [key for key in keys if key not in columns]:
            raise InputError(f"The table has no column {missing[0]}. Request it from compare.", "indices")
        return keys
    if not columns:
        raise InputError("The table has no column named after a metric, such as DC. Create it with compare.")
    for default_keys in (DEFAULT_RANKING_METRICS, OBJECT_RANKING_METRICS):
        available_keys = [key for key in default_keys if key in columns]
        if 2 * len(available_keys) >= len(default_keys):
            return available_keys
    return [key for key in INDICES if key in columns]


def _compute_median_scores(table: ScoreTable, key: str) -> Array:
    """Return each method's score for the metric ``key``: for several images, the median that ranks it."""
    if len(table.images) == 1:
        return table.columns[key][0]
    oriented = table.to_oriented_scores([key])
    if not oriented.is_defined.any():
        return np.full(len(table.methods), np.nan)
    return convert_to_metric_units(oriented.medians[0], key)


def _compute_uncertainty_columns(scores: OrientedScores, best_method: int, ranks: Array) -> dict[str, Array]:
    method_count = len(ranks)
    if scores.groups.max() == 0:  # a single group cannot be resampled, so any rank is possible
        low, high = np.repeat([[1], [method_count]], method_count, axis=1)
    else:
        low, high = compute_rank_intervals(scores)
    return {
        "rank_low": np.minimum(low, ranks),
        "rank_high": np.maximum(high, ranks),
        "tied_with_best": find_not_significantly_worse(scores, best_method) | (ranks == 1),
        # Sorting makes the floating-point sum independent of the order of the images.
        "wins": np.sort(compute_win_fractions(scores), axis=0).sum(axis=0),
    }
