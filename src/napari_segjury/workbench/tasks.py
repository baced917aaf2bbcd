"""The task of the docks: inferring it from a ground truth, and converting results to its labels."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._utils.errors import InputError
from .._utils.parallel import OnceCache, raise_if_cancelled
from .._utils.types import Array
from ..evaluation.overlays import RgbColor, Thumbnail, parse_hex_color
from ..image.label_image import LabelImage
from ..image.label_runs import RunLengthLabels, find_unique_labels
from ..metrics.label_mapping import MAX_CLASS_MASK_VALUES, is_class_mask, label_instances
from ..metrics.scorer import get_object_kind
from ..options import Task
from ..recipe.tasks import InstanceSplitting, apply_splittings, convert_to_task
from .image_source import WorkingImage
from .results import CandidateResult

LABEL_PALETTE = ("#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#F0E442", "#0072B2", "#D55E00")
_MIN_CLASSES_WITHOUT_BACKGROUND = 3  # two values without a 0 are an object and a background of unknown order
_MAX_SAMPLED_MASKS = 8
_MIN_CLASS_EXTENT = 0.9  # the fraction of the height and the width that only a compartment spans
_MIN_COMPARTMENT_FRACTION = 0.02  # of the image; classified polygons below it are cells, not tissue
_MIN_POLYGON_OBJECTS = 5  # each polygon has its own label, so a few of them do not imply counting


class ClassStyle(NamedTuple):
    """How a class is displayed. The class 0 has no ``color``, since napari leaves it transparent."""

    name: str
    color: RgbColor | None


ClassStyles = Mapping[int, ClassStyle]


class ResultSummary(NamedTuple):
    """A result's labels on the gallery's thumbnail and, if they are objects, their number."""

    thumbnail: Array
    object_count: int | None


class SplittingFit(NamedTuple):
    """The ``splitting`` for a recipe and, for each of ``folds``, the one fitted to the other folds."""

    splitting: InstanceSplitting
    folds: Sequence[tuple[slice, ...]] = ()
    fold_splittings: Sequence[InstanceSplitting] = ()


def read_annotations_with_task(
    read_annotations: Callable[..., Sequence[LabelImage]], *, is_vector: bool = False
) -> tuple[Sequence[LabelImage], Task]:
    """Return the annotations and the task that they imply. Classes are read again with ``kind="classes"``."""
    read_as_classes = partial(read_annotations, kind="classes")
    try:
        annotations = read_annotations()
    except InputError as error:
        if "background" not in error.message.parameters:
            raise
        annotations = read_as_classes()
        if not _MIN_CLASSES_WITHOUT_BACKGROUND <= _count_labels(annotations[0]) <= MAX_CLASS_MASK_VALUES:
            raise
        return annotations, "classes"
    first = annotations[0]
    if first.kind == "instances" and is_vector:
        as_classes = read_as_classes() if _has_compartment(first) else annotations
        if as_classes[0].kind == "classes" and len(as_classes[0].class_names) > 1:
            return as_classes, "classes"
        return annotations, "instances" if _count_labels(first) >= _MIN_POLYGON_OBJECTS else "binary"
    if first.kind == "instances" and _has_class_layout(first):
        annotations = read_as_classes()
    return annotations, get_annotation_task(annotations)


def infer_dataset_task(
    image_directory: Path, mask_directory: Path, match: str | None, label_options: Mapping[str, Any]
) -> Task | None:
    """Return the most frequent task among a few masks of a study, or None if none can be read.

    A mask with a single label counts only if all have one, since an image may show one object or class.
    """
    from ..io.formats import is_annotation_file
    from ..io.images import read_header
    from ..io.labels import read_label_images
    from ..io.slide_reader import is_slide
    from ..studies.pairing import pair_directories

    tasks: list[Task] = []
    with suppress(InputError):  # the study reports the cause
        pairs = pair_directories(image_directory, mask_directory, match=match).pairs
        for pair in pairs[:: math.ceil(len(pairs) / _MAX_SAMPLED_MASKS)]:
            raise_if_cancelled()
            if is_slide(pair.image):  # its labels would not fit in memory
                continue
            with suppress(InputError):
                is_vector, like = is_annotation_file(pair.mask), None
                if is_vector:
                    header = read_header(pair.image, 0)
                    like = tuple(header.get_size(axis) for axis in header.image_axes)
                read_masks = partial(read_label_images, pair.mask, like=like, **label_options)
                tasks.append(
                    get_annotation_task(read_masks())
                    if "kind" in label_options
                    else read_annotations_with_task(read_masks, is_vector=is_vector)[1]
                )
    multilabel_tasks = [task for task in tasks if task != "binary"]
    return statistics.mode(multilabel_tasks or tasks) if tasks else None


def get_annotation_task(annotations: Sequence[LabelImage]) -> Task:
    """Return the task for the kind of ``annotations``. An annotator who used one label decides nothing."""
    kinds = {annotation.kind for annotation in annotations}
    return "classes" if "classes" in kinds else "instances" if "instances" in kinds else "binary"


def list_class_styles(label_image: LabelImage) -> ClassStyles:
    """Return the name and color of each class of ``label_image`` by value. Empty for other kinds."""
    if label_image.kind != "classes":
        return {}
    values = sorted({*map(int, find_unique_labels(label_image.labels)), *label_image.class_names})
    palette = cycle(map(parse_hex_color, LABEL_PALETTE))
    return {
        value: ClassStyle(
            label_image.class_names.get(value, str(value)),
            (label_image.class_colors.get(value) or next(palette)) if value else None,
        )
        for value in values
    }


def check_stack_axis(task: Task | None, axes: str | None) -> None:
    """Raise `InputError` if objects would be counted in a stack whose axis type is unknown."""
    if task == "instances" and axes and axes.endswith("QYX"):
        raise InputError(
            "Objects are counted once in a volume, but in every frame of a time series, and this stack "
            "does not state which it is. Choose one under “Planes are”."
        )


def _count_labels(label_image: LabelImage) -> int:
    return int(np.count_nonzero(find_unique_labels(label_image.labels)))


def _count_objects(label_image: LabelImage) -> int:
    instances = label_instances(label_image.labels, get_object_kind(label_image, None), label_image.axes)
    return int(np.count_nonzero(find_unique_labels(instances)))


def _has_compartment(label_image: LabelImage) -> bool:
    runs = RunLengthLabels(label_image.labels)
    area = label_image.labels.size if label_image.region is None else np.count_nonzero(label_image.region)
    return bool(runs.counts[runs.values != 0].max(initial=0) >= _MIN_COMPARTMENT_FRACTION * area)


def _has_class_layout(label_image: LabelImage) -> bool:
    """Return whether a few small values are classes: most form several patches, or one spans the image."""
    labels = max((frame.labels for frame in label_image.iter_frames()), key=np.count_nonzero)
    values = find_unique_labels(labels)
    if not 2 <= np.count_nonzero(values) <= MAX_CLASS_MASK_VALUES:
        return False
    return is_class_mask(labels) or any(_spans_plane(labels == value) for value in values if value)


def _spans_plane(mask: Array) -> bool:
    plane = mask.any(axis=tuple(range(mask.ndim - 2)))
    return all(plane.any(axis=axis).mean() >= _MIN_CLASS_EXTENT for axis in (0, 1))


@dataclass(frozen=True, eq=False)
class TaskConverter:
    """Turns results into the labels that are shown, scored and saved, as their recipes would. Thread-safe.

    Attributes
    ----------
    task
        None leaves each result as its step returned it.
    split_instances
        Whether, for the task "instances", the watershed splits the foreground of a step that needs it.
    fit_splitting
        Fits the splitting to the ground truth, given a foreground, ``as_volume`` and ``cross_validate``.
        None without a ground truth that has objects.
    ground_truth
        Its classes name and color those of the results.
    """

    source: WorkingImage
    task: Task | None = None
    split_instances: bool = True
    fit_splitting: Callable[[LabelImage, bool, bool], SplittingFit] | None = None
    ground_truth: LabelImage | None = None
    _cache: OnceCache = field(default_factory=OnceCache, init=False, repr=False)

    @cached_property
    def class_styles(self) -> ClassStyles:
        return list_class_styles(self.ground_truth) if self.ground_truth else {}

    def get_output_task(self, result: CandidateResult) -> Task | None:
        """Return the kind of `get_labels`, or None if ``result`` is not converted."""
        if result.origin == "layer":
            return None
        return "binary" if self.task == "classes" and result.kind != "classes" else self.task

    def get_splitting(self, result: CandidateResult) -> InstanceSplitting | None:
        """Return the splitting of the recipe of ``result``."""
        fit = self._get_splitting_fit(result)
        return fit and fit.splitting

    def get_labels(self, result: CandidateResult) -> LabelImage:
        """Return the labels of ``result`` for the task, with the axes and spacing of ``source``."""
        labels = self._convert_labels(result, result.get_labels(self.source))
        if self.task == "instances":
            self._summarize_labels(result, lambda: labels)  # spares the gallery a second watershed
        return labels

    def get_scored_labels(self, result: CandidateResult) -> LabelImage:
        """Return `get_labels`, or for a trained result its held-out labels.

        In each of their folds, neither the model nor the watershed was fitted to that fold.
        """
        if result.held_out is None:
            return self.get_labels(result)
        labels, fit = result.get_labels(self.source, use_held_out=True), self._get_splitting_fit(result)
        if fit is None or not fit.folds:
            return self._convert_labels(result, labels)
        from ..learning.cross_validation import join_fold_instances

        fold_labels = apply_splittings(labels, fit.fold_splittings, as_volume=result.as_volume)
        arrays = [label_image.labels for label_image in fold_labels]
        return replace(fold_labels[0], labels=join_fold_instances(arrays, fit.folds))

    def summarize_result(self, result: CandidateResult) -> ResultSummary | None:
        """Return the summary of ``result``, or None if its packed mask is all that there is to show."""
        if self.task != "instances" and result.kind == "binary":
            return None
        return self._summarize_labels(
            result, lambda: self._convert_labels(result, result.get_labels(self.source))
        )

    def get_class_styles(self, labels: LabelImage) -> ClassStyles:
        """Return the styles of the classes in ``labels``, as in the ground truth wherever the names agree."""
        styles = dict(list_class_styles(labels))
        for value, style in self.class_styles.items() if styles else ():
            if labels.class_names.get(value, style.name) == style.name:
                styles[value] = style
        return dict(sorted(styles.items()))

    def draw_labels(self, thumbnail: Thumbnail, labels: LabelImage, width: int = 2) -> Array:
        """Return ``thumbnail`` with each object outlined, or each class in its color."""
        styles = self.get_class_styles(labels)
        if not styles:
            return thumbnail.draw_outlines(labels.labels, width=width)
        colors = {value: style.color for value, style in styles.items() if style.color}
        return thumbnail.draw_classes(labels.labels, colors)

    def _get_splitting_fit(self, result: CandidateResult) -> SplittingFit | None:
        if not (self.task == "instances" and self.split_instances and result.needs_splitting):
            return None

        def fit_splitting() -> SplittingFit:
            labels = result.get_labels(self.source, use_held_out=True)
            if self.fit_splitting:
                return self.fit_splitting(labels, result.as_volume, result.held_out is not None)
            return SplittingFit(InstanceSplitting.from_prediction(labels, as_volume=result.as_volume))

        return self._cache.get_or_compute(("splitting", result.digest), fit_splitting)

    def _convert_labels(self, result: CandidateResult, labels: LabelImage) -> LabelImage:
        task = self.get_output_task(result)
        if task is None:
            return labels
        if task == "classes" and self.ground_truth and not labels.class_names:
            names, colors = self.ground_truth.class_names, self.ground_truth.class_colors
            labels = replace(labels, class_names=names, class_colors=colors)
        return convert_to_task(labels, task, splitting=self.get_splitting(result), as_volume=result.as_volume)

    def _summarize_labels(
        self, result: CandidateResult, get_labels: Callable[[], LabelImage]
    ) -> ResultSummary:
        def compute_summary() -> ResultSummary:
            labels = get_labels()
            has_objects = labels.kind == "instances" or self.task == "instances"
            return ResultSummary(
                self.draw_labels(self.source.thumbnail, labels),
                _count_objects(labels) if has_objects else None,
            )

        return self._cache.get_or_compute(("summary", result.digest), compute_summary)
