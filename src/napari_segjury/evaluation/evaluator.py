"""The evaluation of predictions against the ground truth of one image, with the metrics of a task."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from .._utils.errors import InputError
from .._utils.parallel import OnceCache
from .._utils.types import Array, Mask
from ..image.ground_truth import GroundTruth
from ..image.image import FRAME_AXES, Image, get_spatial_axes, has_frame_axis
from ..image.label_image import LabelImage
from ..metrics.label_mapping import label_instances
from ..metrics.partition import normalize_pri
from ..metrics.registry import (
    DEFAULT_RANKING_METRICS,
    INDICES,
    METRIC_GROUPS,
    OBJECT_RANKING_METRICS,
    resolve_ranking_metrics,
    select_metrics,
)
from ..metrics.scorer import LabelScorer, NamedPrediction, get_object_kind
from ..metrics.scoring_region import check_shape
from ..metrics.spec import MEAN_ROW_LABEL, Scores
from ..options import ScoringMode, ScoringOptions, Task

# The docks import this module when they open, long before they need pandas.
if TYPE_CHECKING:
    import pandas as pd

    from ..learning.dataset import TrainingExample
    from ..methods.polarity import BinarySplitResult


FOREGROUND_SCRIBBLE, BACKGROUND_SCRIBBLE = 1, 2


@dataclass(frozen=True)
class MetricSelection:
    """The keys of `INDICES` for one evaluation.

    Attributes
    ----------
    metric_keys
        The metrics to compute, in the order of `INDICES`.
    ranking_metrics
        The metrics by which candidates are ranked.
    primary_metric
        The metric, from 0 to 1, in which a study states gains and its estimate.
    """

    metric_keys: tuple[str, ...]
    ranking_metrics: tuple[str, ...]
    primary_metric: str

    @property
    def display_metric(self) -> str:
        """The ranking metric to show where there is room for only one."""
        preferred_keys = (key for key in (self.primary_metric, "DC") if key in self.ranking_metrics)
        return next(preferred_keys, self.ranking_metrics[0])


SCRIBBLE_METRICS = MetricSelection(("AUC", "MCC", "TPR", "TNR"), ("AUC", "MCC"), "AUC")
"""Scribbles define neither boundaries nor areas, so only per-class rates and correlation are meaningful."""


def infer_task(ranking_metrics: str | Iterable[str] | None) -> Task:
    """Return "instances" if ``ranking_metrics``, keys and groups, include an object metric, else "binary"."""
    keys = () if ranking_metrics is None else resolve_ranking_metrics(ranking_metrics)
    return "instances" if _has_object_metric(keys) else "binary"


def _has_object_metric(keys: Iterable[str]) -> bool:
    return any(INDICES[key].group == "objects" for key in keys)


def select_task_metrics(
    task: Task,
    ranking_metrics: str | Iterable[str] | None = None,
    *,
    mode: ScoringMode = "foreground",
    with_objects: bool = False,
) -> MetricSelection:
    """Return the metrics for ``task``.

    Parameters
    ----------
    ranking_metrics
        Keys and groups, as for the ``jury`` of `rank`. By default the object metrics for the task
        "instances", and otherwise those of Beneš & Zitová (2015).
    mode
        In the mode "regions", only the partition metrics among ``ranking_metrics`` are used, if any.
    with_objects
        Also compute the object metrics if the task and ``ranking_metrics`` do not need them.
    """
    default_keys = OBJECT_RANKING_METRICS if task == "instances" else DEFAULT_RANKING_METRICS
    ranking_keys = (
        default_keys if ranking_metrics is None else tuple(resolve_ranking_metrics(ranking_metrics))
    )
    if mode == "regions":
        ranking_keys = tuple(key for key in ranking_keys if INDICES[key].group == "partition") or ranking_keys
    needs_objects = _has_object_metric(ranking_keys) or (
        mode == "foreground" and (with_objects or task == "instances")
    )
    return MetricSelection(
        METRIC_GROUPS["all" if needs_objects else "pixels"],
        ranking_keys,
        "OBJECT_F1" if task == "instances" and needs_objects else "DC",
    )


def make_scribble_ground_truth(painted: GroundTruth) -> GroundTruth:
    """Return a binary ground truth whose region is the scribbles in the first annotation of ``painted``."""
    scribbles = painted.annotations[0]
    region = True if painted.region is None else painted.region
    foreground = (scribbles.labels == FOREGROUND_SCRIBBLE) & region
    background = (scribbles.labels == BACKGROUND_SCRIBBLE) & region
    match bool(foreground.any()), bool(background.any()):
        case False, False:
            raise InputError("Paint a scribble on an object, and one on the background.")
        case False, True:
            raise InputError("Paint a scribble on an object too.")
        case True, False:
            raise InputError("Paint a scribble on the background too.")
    return GroundTruth((LabelImage.from_image(foreground, "binary", scribbles),), foreground | background)


def add_metric_dependencies(metric_keys: Sequence[str]) -> list[str]:
    """Return the metrics to compute so that `build_score_table` can provide ``metric_keys``."""
    return [*metric_keys, "PRI"] if "NPR" in metric_keys and "PRI" not in metric_keys else list(metric_keys)


def build_score_table(scores_by_name: Mapping[Any, Scores], metric_keys: Sequence[str]) -> pd.DataFrame:
    """Return one row per name, or per name and class, with the ``attrs`` "uninformative" and "reasons"."""
    import pandas as pd

    rows: dict[Any, Scores]
    index: pd.Index
    if any(scores.by_class for scores in scores_by_name.values()):
        rows = {
            (name, label): class_scores
            for name, scores in scores_by_name.items()
            for label, class_scores in (*scores.by_class.items(), (MEAN_ROW_LABEL, scores))
        }
        index = pd.MultiIndex.from_tuples(list(rows), names=["method", "class"])
        row_classes = [label for _, label in rows]
    else:
        rows = dict(scores_by_name)
        index = pd.Index(list(rows), name="method", tupleize_cols=False)
        row_classes = [MEAN_ROW_LABEL] * len(rows)

    values = np.array([[row.values[key] for key in metric_keys] for row in rows.values()], float)
    values = values.reshape(len(rows), len(metric_keys))
    if "NPR" in metric_keys:
        pri = np.array([row.values["PRI"] for row in rows.values()])
        for label in set(row_classes):
            is_in_class = np.array([row_class == label for row_class in row_classes])
            values[is_in_class, metric_keys.index("NPR")] = normalize_pri(pri[is_in_class])

    reasons: dict[Hashable, dict[str, str]] = {}
    for (name, row), row_values in zip(rows.items(), values.tolist(), strict=True):
        for key, value in zip(metric_keys, row_values, strict=True):
            if not math.isfinite(value):
                reasons.setdefault(name, {})[key] = row.reasons[key]
    table = pd.DataFrame(
        values, index=index, columns=_get_column_index(tuple(metric_keys)).view(), copy=False
    )
    uninformative = [name for name, scores in scores_by_name.items() if not scores.is_informative]
    table.attrs = {"uninformative": uninformative, "reasons": reasons}
    return table


@lru_cache(maxsize=16)
def _get_column_index(metric_keys: tuple[str, ...]) -> pd.Index:
    """Return a cached index, as inferring its string dtype takes longer than scoring a small mask."""
    import pandas as pd

    return pd.Index(metric_keys)


class Evaluator:
    """Scores predictions of one image against its ground truth. Thread-safe.

    Parameters
    ----------
    ground_truth
        The annotations and the annotated region.
    options
        The options of `compare`. If ``options.metrics`` is None, ``task`` determines the metrics.
    task
        "classes" scores each class and averages, whatever ``options.mode`` is.
    ranking_metrics, with_objects
        As for `select_task_metrics`.
    is_scribbles
        Whether ``ground_truth`` comes from `make_scribble_ground_truth`. `SCRIBBLE_METRICS` then apply.
    image, example_mask
        Further sources of the time axis and the spacing. The order of precedence is ``options.spacing``,
        ``image``, ``ground_truth``, ``example_mask``.

    Attributes
    ----------
    metric_keys, ranking_metrics, primary_metric, display_metric
        As in `MetricSelection`.
    axes
        The axes of the ground truth, with the time axis of any source.
    unit
        The unit of distances: "px", "µm", or "" if they are in the unit of ``options.spacing``.
    notes
        Messages for the user about how the ground truth was interpreted.
    """

    def __init__(
        self,
        ground_truth: GroundTruth,
        options: ScoringOptions | None = None,
        *,
        task: Task = "binary",
        ranking_metrics: str | Iterable[str] | None = None,
        is_scribbles: bool = False,
        with_objects: bool = False,
        image: Image | LabelImage | None = None,
        example_mask: LabelImage | None = None,
    ) -> None:
        options = options or ScoringOptions()
        mode = "foreground" if is_scribbles else "classes" if task == "classes" else options.mode
        self.ground_truth, self.task, self.is_scribbles = ground_truth, task, is_scribbles
        self.options = options if mode == options.mode else options.model_copy(update={"mode": mode})

        selection = (
            SCRIBBLE_METRICS
            if is_scribbles
            else select_task_metrics(task, ranking_metrics, mode=mode, with_objects=with_objects)
        )
        self.metric_keys = (
            list(selection.metric_keys) if options.metrics is None else select_metrics(options.metrics)
        )
        self.ranking_metrics = selection.ranking_metrics
        self.primary_metric, self.display_metric = selection.primary_metric, selection.display_metric

        shape = ground_truth.shape
        if len(shape) < 2:
            raise InputError(f"The ground truth needs rows and columns of pixels, but has shape {shape}.")
        sources = [source for source in (image, ground_truth, example_mask) if source is not None]
        time_axes = (source.axes for source in sources if has_frame_axis(source.axes))
        self.axes = next((axes for axes in time_axes if len(axes) == len(shape)), ground_truth.axes)
        self.notes = [note for annotation in ground_truth.annotations for note in annotation.notes]
        self._spacing, self.unit = self._resolve_spacing(
            next((source.spacing for source in sources if source.spacing), None)
        )
        self._cache = OnceCache()
        self._get_scorer(self.axes)  # validates the region and the options

    def score_labels(self, prediction: LabelImage, *, name: str = "The mask") -> Scores:
        """Return `metric_keys` for ``prediction``, which ``name`` identifies in error messages.

        NPR depends on the other predictions, so it is NaN until `build_score_table`.
        """
        return self.score_predictions([(name, prediction)])[0]

    def score_predictions(
        self, predictions: Sequence[NamedPrediction], progress: Callable[[int, int], None] | None = None
    ) -> list[Scores]:
        """Like `score_labels` for several ``(name, prediction)`` pairs, which share the work on each class.

        In the mode "classes", ``progress`` is called with the number of scored classes and their total.
        """
        axes = max((self._get_axes(prediction) for _, prediction in predictions), key=has_frame_axis)
        scorer = self._get_scorer(axes)
        mapped = [(name, self._map_prediction(scorer, prediction, name)) for name, prediction in predictions]
        return scorer.score_predictions(mapped, add_metric_dependencies(self.metric_keys), progress)

    @property
    def inter_annotator_agreement(self) -> dict[str, float] | None:
        """The mean scores of the annotators against each other, or None for a single annotator."""
        if len(self.ground_truth.annotations) == 1:
            return None
        scorer = self._get_scorer(self.axes)
        return self._cache.get_or_compute(
            "agreement", lambda: scorer.compute_inter_annotator_agreement(self.metric_keys)
        )

    def build_score_table(self, scores_by_name: Mapping[Any, Scores]) -> pd.DataFrame:
        """Return the results of `score_labels` as the table of `compare`, with its ``attrs``."""
        table = build_score_table(scores_by_name, self.metric_keys)
        table.attrs |= {"unit": self.unit, "mode": self.options.mode, "notes": list(self.notes)}
        if self.options.mode == "classes" and self._class_reference.class_names:
            table.attrs["class_names"] = dict(self._class_reference.class_names)
        if agreement := self.inter_annotator_agreement:
            table.attrs["ceiling"] = agreement
        return table

    def restrict_to_region(self, region: Mask) -> Self:
        """Return an evaluator with the same settings for the annotated pixels within ``region``."""
        restricted = copy(self)
        if self.ground_truth.region is not None:
            region = region & self.ground_truth.region
        restricted.ground_truth = replace(self.ground_truth, region=region)
        restricted._cache = OnceCache()  # noqa: SLF001
        return restricted

    def fit_polarity(self, split: BinarySplitResult) -> Literal["bright", "dark"]:
        """Return the class of ``split`` that correlates with the foreground of the annotators' consensus."""
        from ..methods.polarity import fit_polarity

        return fit_polarity(split, self.ground_truth.consensus.foreground, self.ground_truth.region)

    def make_training_example(self, image: Image, group: Hashable | None = None) -> TrainingExample:
        """Return ``image`` with the annotators' consensus. A ``group`` is held out as a unit."""
        from ..learning.dataset import TrainingExample

        return TrainingExample.from_ground_truth(image, self.ground_truth, group)

    def compute_error_map(self, prediction: LabelImage) -> Array:
        """Return for each pixel 0 or a key of `ERROR_COLORS`, relative to the annotators' consensus."""
        from .overlays import classify_pixels, mark_class_errors, mark_object_errors

        prediction = self._match_classes(prediction, "The mask")
        consensus, axes = self.ground_truth.consensus, self._get_axes(prediction)
        error_map = classify_pixels(consensus.foreground, prediction.foreground, consensus.region)
        if not self.is_scribbles:
            true_instances = self._cache.get_or_compute(
                ("instances", axes), lambda: self._label_instances(consensus, axes)
            )
            predicted_instances = self._label_instances(prediction, axes)
            mark_object_errors(error_map, true_instances, predicted_instances, consensus.region)
        if self.options.mode == "classes" and bool not in (consensus.labels.dtype, prediction.labels.dtype):
            mark_class_errors(error_map, consensus.labels, prediction.labels)
        return error_map

    @property
    def _class_reference(self) -> LabelImage:
        """The annotation whose class names cover those of all annotators."""
        return max(self.ground_truth.annotations, key=lambda annotation: len(annotation.class_names))

    def _has_true_classes(self, prediction: LabelImage) -> bool:
        """Return whether, after `_match_classes`, equal labels are known to denote the same class."""
        if self.task == prediction.kind == "classes":
            return True
        # A single color, or a single class scored against a target, is just a foreground.
        min_class_count = 1 if self.options.mode == "classes" and not prediction.class_colors else 2
        return len(prediction.class_names) >= min_class_count and bool(self._class_reference.class_names)

    def _match_classes(self, prediction: LabelImage, name: str) -> LabelImage:
        """Check the shape of ``prediction`` and, if label values affect the scores, renumber its classes."""
        check_shape(prediction.labels, self.ground_truth.shape, name)
        if self.options.mode == "classes" or self.options.target is not None:
            return prediction.match_classes(self._class_reference)
        return prediction

    def _map_prediction(self, scorer: LabelScorer, prediction: LabelImage, name: str) -> LabelImage:
        return scorer.map_prediction(
            self._match_classes(prediction, name), name, has_true_classes=self._has_true_classes(prediction)
        )

    def _get_axes(self, prediction: LabelImage) -> str:
        is_only_time_series = has_frame_axis(prediction.axes) and not has_frame_axis(self.axes)
        return prediction.axes if is_only_time_series else self.axes

    def _label_instances(self, label_image: LabelImage, axes: str) -> Array:
        kind = get_object_kind(label_image, self.options.kind)
        return label_instances(label_image.labels, kind, axes)

    def _get_scorer(self, axes: str) -> LabelScorer:
        ground_truth, spacing = self.ground_truth, _drop_time_entry(self._spacing, axes)
        return self._cache.get_or_compute(
            ("scorer", axes),
            lambda: LabelScorer(ground_truth, self.options, spacing, axes),
        )

    def _resolve_spacing(self, file_spacing: tuple[float, ...] | None) -> tuple[tuple[float, ...], str]:
        """Return one distance per spatial axis, and their unit."""
        axis_count, requested = len(get_spatial_axes(self.axes)), self.options.spacing
        if requested is not None:
            spacing = requested if isinstance(requested, tuple) else (requested,) * axis_count
            spacing = _drop_time_entry(spacing, self.axes)
            if len(spacing) != axis_count or not all(0 < length < math.inf for length in spacing):
                raise InputError(
                    f"The pixel size must be one positive number, or one for each of the {axis_count} axes "
                    f"in space of a ground truth of shape {self.ground_truth.shape}, not {requested!r}.",
                    "spacing",
                )
            return spacing, ""
        if file_spacing and len(file_spacing) >= axis_count:
            return file_spacing[-axis_count:], "µm"
        if file_spacing:
            self.notes.append("The distance between planes is unknown, so distances are in pixels.")
        return (1.0,) * axis_count, "px"


def _drop_time_entry(spacing: tuple[float, ...], axes: str) -> tuple[float, ...]:
    """Return ``spacing`` without its entries for P and T, if it has one entry for each of ``axes``."""
    if len(spacing) != len(axes):
        return spacing
    return tuple(length for length, axis in zip(spacing, axes, strict=True) if axis not in FRAME_AXES)
