"""The scores of a prediction against each annotation of an image, and their mean."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._utils.errors import InputError
from .._utils.parallel import OnceCache, map_parallel
from .._utils.types import Array
from ..image.bitmask import count_intersection, count_set_bits, pack_mask
from ..image.ground_truth import GroundTruth
from ..image.label_image import LabelImage, format_labels
from ..image.label_runs import find_unique_labels
from ..options import ObjectKind, ScoringOptions
from ..options import ScoringMode as ScoringMode
from .boundary import BoundaryGeometry, BoundaryPair, GroundTruthBoundary, build_frame_boundaries
from .label_mapping import MAX_CLASS_MASK_VALUES, LabelMapping, label_instances, lacks_background
from .objects import ObjectMatching
from .overlap import ConfusionCounts
from .partition import ContingencyTable, compute_adjusted_rand_index
from .registry import INDICES
from .scoring_region import ScoringRegion
from .spec import MetricGroup, MetricSpec, Scores

NamedPrediction = tuple[str, LabelImage]
"""The name that identifies a prediction in error messages, and its labels."""

_MAX_CACHED_CLASSES = 4
"""The number of classes whose distance maps, about 10 bytes per pixel each, are kept between calls."""


@dataclass(frozen=True)
class ScoringContext:
    """The settings that all label pairs of one image share."""

    region: ScoringRegion
    geometry: BoundaryGeometry
    iou_threshold: float
    labels_are_regions: bool


@dataclass(frozen=True)
class CroppedLabels:
    """Labels from `ScoringRegion.crop_labels`. ``kind`` is None if it is to be inferred from the values."""

    labels: Array
    has_background: bool = True
    kind: ObjectKind | None = None

    def label_objects(self, region: ScoringRegion) -> Array:
        return label_instances(self.labels, self.kind, region.cropped_axes)


class GroundTruthCache:
    """One cropped annotation, with the intermediate results that all predictions share. Thread-safe."""

    def __init__(self, cropped: CroppedLabels, context: ScoringContext) -> None:
        self._cropped, self._cache = cropped, OnceCache()
        self.context = context
        self.labels, self.has_background = cropped.labels, cropped.has_background
        self.bits = pack_mask(self.labels)
        self.area = count_set_bits(self.bits)
        self.is_partition = context.labels_are_regions or not self.has_background
        if self.is_partition:
            frames = context.region.select_frame_pixels(self.labels)
            self.has_one_class = all(frame.min() == frame.max() for frame in frames)
        else:
            self.has_one_class = self.area in (0, context.region.pixel_count)

    @property
    def frame_boundaries(self) -> list[GroundTruthBoundary]:
        region, geometry = self.context.region, self.context.geometry
        if len(geometry.spacing) > 3:
            raise InputError(
                f"Boundary metrics need 2 or 3 spatial axes, not shape {region.spatial_shape}. Score one "
                "time point at a time, or choose the metric groups 'overlap' and 'partition'."
            )
        return self._cache.get_or_compute(
            "boundaries", lambda: build_frame_boundaries(self.bits, geometry, region)
        )

    @property
    def instance_labels(self) -> Array:
        return self._cache.get_or_compute(
            "instances", lambda: self._cropped.label_objects(self.context.region)
        )


class LabelPair:
    """A prediction and an annotation. The input of each metric group is computed on first use."""

    def __init__(self, ground_truth: GroundTruthCache, prediction: CroppedLabels) -> None:
        self._ground_truth, self._prediction, self._context = ground_truth, prediction, ground_truth.context
        self._has_background = prediction.has_background and ground_truth.has_background
        self._is_partition = ground_truth.is_partition or not prediction.has_background
        self._bits = pack_mask(prediction.labels)
        tp = count_intersection(self._bits, ground_truth.bits)
        fp, fn = count_set_bits(self._bits) - tp, ground_truth.area - tp
        self._counts = ConfusionCounts(tp, fp, fn, self._context.region.pixel_count - tp - fp - fn)
        self._metric_inputs: dict[MetricGroup, Any] = {"overlap": self._counts}

    def compute_scores(self, metric_keys: Sequence[str]) -> Scores:
        values = {key: self._compute_metric(INDICES[key]) for key in metric_keys}
        reasons = {
            key: self._explain_nonfinite_value(INDICES[key])
            for key, value in values.items()
            if not math.isfinite(value)
        }
        if self._is_partition:
            tables = self._get_metric_input("partition")
            is_above_chance = any(compute_adjusted_rand_index(table) > 0 for table in tables)
        else:
            is_above_chance = self._counts.covariance > 0
        return Scores(values, reasons, is_above_chance or self._ground_truth.has_one_class)

    def _compute_metric(self, metric: MetricSpec) -> float:
        # NPR is relative to the other predictions, so even a perfect one has no fixed value.
        has_best_value = math.isfinite(metric.best_value) and metric.key != "NPR"
        if has_best_value and self._is_perfect(metric.group):
            return metric.best_value
        if self._lacks_required_background(metric):
            return math.nan
        metric_input = self._get_metric_input(metric.group)
        if metric.group != "partition":
            return metric.measure(metric_input)
        if len(metric_input) == 1:
            return metric.measure(metric_input[0])
        frame_values = (
            metric.best_value if has_best_value and table.is_one_to_one else metric.measure(table)
            for table in metric_input
        )
        return sum(frame_values) / len(metric_input)

    def _is_perfect(self, group: MetricGroup) -> bool:
        if self._counts.error_count:
            return False
        if group == "objects":
            return not self._counts.tp
        compares_labels = self._is_partition and (group == "partition" or not self._has_background)
        return not compares_labels or all(
            table.is_one_to_one for table in self._get_metric_input("partition")
        )

    def _lacks_required_background(self, metric: MetricSpec) -> bool:
        return not self._has_background and metric.group in ("overlap", "boundary")

    def _get_metric_input(self, group: MetricGroup) -> Any:
        if group not in self._metric_inputs:
            builders = {
                "partition": self._build_contingency_tables,
                "boundary": self._build_boundary_pair,
                "objects": self._match_objects,
            }
            self._metric_inputs[group] = builders[group]()
        return self._metric_inputs[group]

    def _build_contingency_tables(self) -> list[ContingencyTable]:
        """Return one table of the pooled foreground, or one per frame, as regions are numbered per frame."""
        if not self._is_partition:
            return [ContingencyTable.from_confusion_counts(self._counts)]
        true_frames = self._context.region.select_frame_pixels(self._ground_truth.labels)
        predicted_frames = self._context.region.select_frame_pixels(self._prediction.labels)
        return list(map(ContingencyTable.from_labels, true_frames, predicted_frames, strict=True))

    def _build_boundary_pair(self) -> BoundaryPair:
        return BoundaryPair(self._ground_truth.frame_boundaries, self._bits)

    def _match_objects(self) -> ObjectMatching:
        table = ContingencyTable.from_labels(
            self._ground_truth.instance_labels, self._prediction.label_objects(self._context.region)
        )
        return ObjectMatching(table, self._context.iou_threshold)

    def _explain_nonfinite_value(self, metric: MetricSpec) -> str:
        if metric.key == "NPR":
            return "It needs several results that differ in PRI."
        if self._lacks_required_background(metric):
            return "It needs a foreground and a background, and these labels have no background."
        if metric.group == "partition" and self._is_partition:
            return "The mask or the ground truth is a single region, or has a region for every pixel."
        tp, fp, fn, tn = self._counts
        causes = {
            "The ground truth is empty.": not tp + fn,
            "The mask is empty.": not tp + fp,
            "A frame is empty in either the mask or the ground truth, but not in both.": metric.is_distance,
            "The ground truth has no background.": not tn + fp and metric.group != "boundary",
            "The mask has no background.": not tn + fn and metric.group != "boundary",
            "The mask has no false positive to divide by.": metric.key == "PLR",
            "The mask has no true negative to divide by.": metric.key == "NLR",
            "All foreground lies on the boundary of the ground truth.": metric.key == "NSD",
        }
        return next((cause for cause, applies in causes.items() if applies), "There are too few pixels.")


class LabelScorer:
    """Computes metrics from any thread, and caches the work that depends only on the ground truth.

    Parameters
    ----------
    ground_truth
        The annotations and the annotated region.
    options
        The scoring options. ``options.spacing`` and ``options.metrics`` are not read.
    spacing
        The distance between pixels along each spatial axis.
    axes
        The axes of all labels. Frames along T are measured separately and then pooled.
    """

    def __init__(
        self, ground_truth: GroundTruth, options: ScoringOptions, spacing: tuple[float, ...], axes: str
    ) -> None:
        annotations = ground_truth.annotations
        self._options, self._cache = options, OnceCache()
        self._region = ScoringRegion(ground_truth.shape, ground_truth.region, axes)
        geometry = BoundaryGeometry.from_spacing(
            self._region.cropped_shape[-1], spacing, options.band, options.tolerance
        )
        self._context = ScoringContext(self._region, geometry, options.iou, options.mode == "regions")
        self._label_mapping = LabelMapping([annotation.labels for annotation in annotations], options)
        self._annotations = {
            name: _replace_labels(annotation, self._label_mapping.map_ground_truth(annotation.labels))
            for name, annotation in zip(name_annotations(len(annotations)), annotations, strict=True)
        }

    def map_prediction(self, prediction: LabelImage, name: str, *, has_true_classes: bool) -> LabelImage:
        """Return ``prediction`` in the ground truth's values, as `LabelMapping.map_prediction` does."""
        labels = self._label_mapping.map_prediction(
            prediction.labels, name, has_true_classes=has_true_classes
        )
        return _replace_labels(prediction, labels)

    def score_predictions(
        self,
        predictions: Sequence[NamedPrediction],
        metric_keys: Sequence[str],
        progress: Callable[[int, int], None] | None = None,
    ) -> list[Scores]:
        """Return the mean scores over the annotators for each of ``predictions``, from `map_prediction`.

        NPR depends on other predictions, so it is NaN here. ``progress`` counts the classes.
        """
        scores_by_annotator = [
            self._score_against(annotator, predictions, metric_keys, progress)
            for annotator in self._annotations
        ]
        return [Scores.compute_mean(terms) for terms in zip(*scores_by_annotator, strict=True)]

    def compute_inter_annotator_agreement(self, metric_keys: Sequence[str]) -> dict[str, float]:
        """Return the mean scores over all ordered pairs of annotators, of which there must be several."""
        pair_scores = []
        for annotator in self._annotations:
            others = [(name, labels) for name, labels in self._annotations.items() if name != annotator]
            pair_scores += self._score_against(annotator, others, metric_keys)
        return Scores.compute_mean(pair_scores).values

    def _score_against(
        self,
        annotator: str,
        predictions: Sequence[NamedPrediction],
        metric_keys: Sequence[str],
        progress: Callable[[int, int], None] | None = None,
    ) -> list[Scores]:
        if self._options.mode == "classes":
            return self._score_classes(annotator, predictions, metric_keys, progress)
        return [self._score_pair(annotator, labels, metric_keys, name) for name, labels in predictions]

    def _score_pair(
        self, annotator: str, prediction: LabelImage, metric_keys: Sequence[str], name: str
    ) -> Scores:
        ground_truth, cropped = self._get_ground_truth_cache(annotator), self._crop_labels(prediction)
        if not ground_truth.has_background:
            self._check_missing_background(self._annotations[annotator].labels, annotator, metric_keys)
        if not cropped.has_background:
            self._check_missing_background(prediction.labels, name, metric_keys)
        return LabelPair(ground_truth, cropped).compute_scores(metric_keys)

    def _score_classes(
        self,
        annotator: str,
        predictions: Sequence[NamedPrediction],
        metric_keys: Sequence[str],
        progress: Callable[[int, int], None] | None,
    ) -> list[Scores]:
        """Score all ``predictions`` on one class at a time, so that only its distance map is in memory."""
        true_labels = self._annotations[annotator].labels
        true_classes = self._cache.get_or_compute(
            (annotator, "classes"), lambda: self._find_classes(true_labels, annotator)
        )
        class_sets = [
            true_classes | self._find_classes(prediction.labels, name) or {0}
            for name, prediction in predictions
        ]
        class_scores: list[dict[int, Scores]] = [{} for _ in predictions]
        cached_classes = sorted(true_classes)[:_MAX_CACHED_CLASSES]

        def score_class(label: int) -> None:
            def build_ground_truth() -> GroundTruthCache:
                return GroundTruthCache(self._crop_class(true_labels, label), self._context)

            ground_truth = (
                self._cache.get_or_compute((annotator, label), build_ground_truth)
                if label in cached_classes
                else build_ground_truth()
            )

            def score_prediction(index: int) -> None:
                pair = LabelPair(ground_truth, self._crop_class(predictions[index][1].labels, label))
                class_scores[index][label] = pair.compute_scores(metric_keys)

            map_parallel(score_prediction, [i for i, classes in enumerate(class_sets) if label in classes])

        all_classes = sorted(set().union(*class_sets))
        for class_count, label in enumerate(all_classes, start=1):
            score_class(label)
            if progress:
                progress(class_count, len(all_classes))
        return [
            replace(
                Scores.compute_mean(list(by_class.values())),
                is_informative=not true_classes
                or any(by_class[label].is_informative for label in true_classes),
                by_class=by_class,
            )
            for by_class in class_scores
        ]

    def _check_missing_background(self, labels: Array, name: str, metric_keys: Sequence[str]) -> None:
        """Raise an `InputError` for ``labels`` without 0, unless they are regions or instances."""
        if self._options.mode == "regions" or self._options.kind == "instances":
            return
        has_only_object_metrics = all(INDICES[key].group == "objects" for key in metric_keys)
        if has_only_object_metrics and len(find_unique_labels(labels)) > MAX_CLASS_MASK_VALUES:
            return
        raise InputError(
            f"{name} has no 0, so its background is unknown: it holds {format_labels(labels)}. Choose the "
            "mode 'regions' or 'classes' or the kind 'instances', or specify the background value.",
            "background",
        )

    def _find_classes(self, labels: Array, name: str) -> set[int]:
        annotated = self._region.select_pixels(self._region.crop_labels(labels))
        return self._label_mapping.find_classes(annotated, name)

    def _crop_labels(self, label_image: LabelImage) -> CroppedLabels:
        labels, kind = label_image.labels, get_object_kind(label_image, self._options.kind)
        return CroppedLabels(self._region.crop_labels(labels), not lacks_background(labels), kind)

    def _crop_class(self, labels: Array, label: int) -> CroppedLabels:
        return CroppedLabels(self._region.crop_labels(labels == label))

    def _get_ground_truth_cache(self, annotator: str) -> GroundTruthCache:
        annotation = self._annotations[annotator]
        return self._cache.get_or_compute(
            annotator, lambda: GroundTruthCache(self._crop_labels(annotation), self._context)
        )


def _replace_labels(label_image: LabelImage, labels: Array) -> LabelImage:
    return label_image if labels is label_image.labels else replace(label_image, labels=labels)


def get_object_kind(label_image: LabelImage, requested_kind: ObjectKind | None) -> ObjectKind | None:
    """Return the ``kind`` with which `label_instances` finds the objects of ``label_image``."""
    # Readers report any small integers as "instances", so only their "classes" is reliable.
    return requested_kind or ("classes" if label_image.kind == "classes" else None)


def name_annotations(annotation_count: int) -> list[str]:
    """Return the name of each annotator's ground truth in error messages."""
    if annotation_count == 1:
        return ["The ground truth"]
    return [f"Ground truth {number}" for number in range(1, annotation_count + 1)]
