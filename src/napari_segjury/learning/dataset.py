"""Training examples, their annotated planes, and the validation of their ground truths."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from .._utils.errors import InputError
from .._utils.frozen_model import FrozenModel
from .._utils.types import Array, Mask
from ..fusion.instance_alignment import fuse_annotations
from ..image.ground_truth import GroundTruth
from ..image.image import Image, as_image
from ..image.label_array import Color
from ..image.label_image import LabelImage, format_labels, match_all_classes
from ..image.label_runs import find_unique_labels

MAX_TRAINING_EXAMPLES = 16
"""Further examples cost time and memory and gain little accuracy."""

_MAX_CLASSES = 64
_MIN_CLASS_PIXELS = 4
_MAX_CONFLICT_RATIO = 8  # of the pixels with opposite labels to those that are foreground in both


@dataclass(frozen=True, eq=False)
class TrainingExample:
    """An annotated plane or stack.

    Attributes
    ----------
    ground_truth
        The labels, with the spatial shape of `image`. Pixels outside its ``region`` are not trained on.
    group
        Examples of one group (a slide, an animal) are held out together. None is a group of one example.
    """

    image: Image
    ground_truth: LabelImage
    group: Hashable | None = None

    @classmethod
    def from_ground_truth(
        cls, image: Image, ground_truth: GroundTruth, group: Hashable | None = None
    ) -> Self:
        """Return the example with the annotators' consensus, within the region that all of them annotated."""
        return cls(image, fuse_annotations(ground_truth), group)


@dataclass(frozen=True, eq=False)
class AnnotatedPlane:
    """The plane at `plane_index` of the example at `example_index`.

    `foreground` lies within `region`, which is None if every pixel is annotated. In a class task,
    `class_indices` has each pixel's index into `ClassTable.values`, and `foreground` is where that is not 0.
    """

    image: Image
    foreground: Mask
    region: Mask | None
    group: Hashable
    example_index: int
    plane_index: tuple[int, ...]
    class_indices: Array | None = None

    @property
    def labels(self) -> Array:
        """The class index of each pixel, which is 0 outside `region`."""
        return self.foreground if self.class_indices is None else self.class_indices

    def get_class_mask(self, class_index: int) -> Mask:
        return self.labels == class_index if class_index else self.background

    @property
    def background(self) -> Mask:
        return ~self.foreground if self.region is None else self.region & ~self.foreground

    @property
    def name(self) -> str:
        return self.image.name or f"image {self.example_index + 1}"


class ClassTable(FrozenModel):
    """The label of each class index, and the names and colors by label."""

    values: tuple[Annotated[int, Field(ge=-(1 << 31), lt=1 << 32)], ...] = Field(
        min_length=2, max_length=_MAX_CLASSES
    )
    names: dict[int, str] = Field(default_factory=dict)
    colors: dict[int, Color] = Field(default_factory=dict)

    def convert_indices(self, class_indices: Array) -> Array:
        """Return the label of each of `class_indices`, in the smallest integer dtype."""
        return np.array(self.values, np.result_type(*map(np.min_scalar_type, self.values)))[class_indices]

    def describe_missing_classes(self) -> list[str]:
        """Return a note if there are named classes without annotated pixels."""
        if not (values := self.names.keys() - {0, *self.values}):
            return []
        return [f"It cannot predict {self._format_classes(values)}, which is not annotated."]

    def describe_single_fold_classes(
        self, class_indices: Sequence[Array], fold_maps: Sequence[Array]
    ) -> list[str]:
        """Return a note if cross-validation cannot score a class, given the arrays of every plane."""
        class_count = len(self.values)
        fold_classes = {
            pair_index
            for indices, fold_map in zip(class_indices, fold_maps, strict=True)
            for pair_index in find_unique_labels(fold_map.astype(np.int16) * class_count + indices).tolist()
        }
        fold_counts = Counter(pair_index % class_count for pair_index in fold_classes if pair_index >= 0)
        if not (values := [self.values[index] for index, count in fold_counts.items() if count == 1]):
            return []
        return [
            f"Only one fold has the class {self._format_classes(values)}: the recipe learns it, but the "
            "held-out scores count it as missed. Annotate it in another image."
        ]

    def _format_classes(self, values: Collection[int]) -> str:
        return format_labels(np.array(list(values)), self.names)


def make_group_key(group: Hashable) -> Hashable:
    """Return the `AnnotatedPlane.group` for `TrainingExample.group`, distinct from any example's own key."""
    return "group", group


def extract_annotated_planes(examples: Sequence[TrainingExample]) -> list[AnnotatedPlane]:
    """Return every plane of `examples` that has an annotated pixel."""
    planes = []
    for example_index, example in enumerate(examples):
        image, region = as_image(example.image), example.ground_truth.region
        foreground = _validate_mask_shape(example.ground_truth.foreground, image, "ground truth")
        if region is not None:
            region = _validate_mask_shape(region, image, "annotation region")
        group = ("example", example_index) if example.group is None else make_group_key(example.group)
        for index in np.ndindex(image.spatial_shape[:-2]):
            plane_region = None if region is None or region[index].all() else region[index]
            if plane_region is not None and not plane_region.any():
                continue
            plane_foreground = foreground[index] if plane_region is None else foreground[index] & plane_region
            planes.append(
                AnnotatedPlane(
                    image.get_subimage(index), plane_foreground, plane_region, group, example_index, index
                )
            )
    return planes


def extract_class_planes(examples: Sequence[TrainingExample]) -> tuple[list[AnnotatedPlane], ClassTable]:
    """Return `extract_annotated_planes` with class indices. Classes are ordered by descending area."""
    planes = extract_annotated_planes(examples)
    if not planes:
        raise InputError("Nothing is annotated. Annotate at least two classes.")
    ground_truths = match_all_classes(example.ground_truth for example in examples)
    names = {value: name for labels in ground_truths for value, name in labels.class_names.items()}
    colors = {value: color for labels in ground_truths for value, color in labels.class_colors.items()}
    plane_labels = [ground_truths[plane.example_index].labels[plane.plane_index] for plane in planes]
    annotated_labels = [
        labels.ravel() if plane.region is None else labels[plane.region]
        for plane, labels in zip(planes, plane_labels, strict=True)
    ]
    values = np.unique(np.concatenate(list(map(find_unique_labels, annotated_labels)))).astype(np.int64)
    if len(values) < 2:
        raise InputError(
            f"The ground truths have only the class {format_labels(values, names)}. "
            "Annotate at least two classes."
        )
    if len(values) > _MAX_CLASSES:
        raise InputError(
            f"The ground truths have {len(values)} different labels, and a model learns at most "
            f"{_MAX_CLASSES} classes. If they are objects, choose the task 'instances'.",
            parameter="task",
        )
    areas = np.array(
        [sum(np.count_nonzero(labels == value) for labels in annotated_labels) for value in values.tolist()]
    )
    values = values[np.argsort(-areas, kind="stable")].tolist()

    def index_classes(plane: AnnotatedPlane, labels: Array) -> AnnotatedPlane:
        class_indices = np.zeros(labels.shape, np.uint8)
        for class_index, value in enumerate(values[1:], 1):
            class_indices[labels == value] = class_index
        if plane.region is not None:
            class_indices *= plane.region
        return replace(plane, foreground=class_indices != 0, class_indices=class_indices)

    class_table = ClassTable.from_fields(values=values, names=names, colors=colors)
    return list(map(index_classes, planes, plane_labels, strict=True)), class_table


def validate_ground_truths(planes: Sequence[AnnotatedPlane]) -> None:
    """Raise `InputError` if `planes` lack a class, or label identical images in opposite ways."""
    if not planes:
        raise InputError("Nothing is annotated. Annotate some foreground and some background.")
    if sum(np.count_nonzero(plane.foreground) for plane in planes) < _MIN_CLASS_PIXELS:
        raise InputError(
            f"The ground truths are empty: training needs at least {_MIN_CLASS_PIXELS} foreground pixels. "
            "Annotate some foreground."
        )
    if sum(np.count_nonzero(plane.background) for plane in planes) < _MIN_CLASS_PIXELS:
        raise InputError(
            f"The ground truths are all foreground: training needs at least {_MIN_CLASS_PIXELS} background "
            "pixels. Annotate some background."
        )
    for first, second in combinations(planes, 2):
        if first.plane_index == second.plane_index and _have_conflicting_labels(first, second):
            raise InputError(
                f"The ground truths contradict each other: {first.name} and {second.name} have identical "
                "pixels, but the foreground of one is mostly background in the other. "
                "Correct or remove one of them."
            )


def estimate_min_class_thickness(planes: Sequence[AnnotatedPlane], class_count: int = 2) -> float:
    """Return the thickness, in pixels, of the thinnest class: its lower quartile over `planes`.

    A scribble counts with its own width, because the size of the object under it is unknown.
    """
    thicknesses_by_class = (
        [_estimate_mask_thickness(plane.get_class_mask(class_index)) for plane in planes]
        for class_index in range(class_count)
    )
    return min(
        float(np.quantile([thickness for thickness in thicknesses if thickness], 0.25))
        for thicknesses in thicknesses_by_class
    )


def compute_log_thickness_std(planes: Sequence[AnnotatedPlane]) -> float:
    """Return the standard deviation, over `planes`, of the logarithm of the foreground's thickness."""
    masks = [plane.foreground for plane in planes if plane.foreground.any()]
    return float(np.std([np.log(_estimate_mask_thickness(mask)) for mask in masks]))


def _estimate_mask_thickness(mask: Mask) -> float:
    """Return the hydraulic diameter, 4 × area / perimeter, limited to the size of `mask`."""
    perimeter = np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1])
    return min(4 * int(np.count_nonzero(mask)) / max(int(perimeter), 1), max(mask.shape))


def _have_conflicting_labels(first: AnnotatedPlane, second: AnnotatedPlane) -> bool:
    # Comparing the first row rejects almost every pair without a full pass.
    for rows in (slice(1), slice(None)):
        if not np.array_equal(first.image.pixels[rows], second.image.pixels[rows], equal_nan=True):
            return False
    conflicts = (first.foreground & second.background) | (second.foreground & first.background)
    agreement_count = np.count_nonzero(first.foreground & second.foreground)
    return bool(np.count_nonzero(conflicts) > _MAX_CONFLICT_RATIO * agreement_count)


def _validate_mask_shape(mask: Array, image: Image, mask_name: str) -> Mask:
    if mask.shape != image.spatial_shape:
        raise InputError(
            f"The {mask_name} has shape {mask.shape}, but {image.name or 'its image'} has shape "
            f"{image.spatial_shape}. They must be the same size."
        )
    return np.asarray(mask, bool)
