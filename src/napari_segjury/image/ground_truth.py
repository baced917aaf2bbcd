"""The annotations of one image, and their consensus."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array, Mask, Shape, Spacing
from .image import has_frame_axis
from .label_image import LabelImage, match_all_classes


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The ground truth of one image.

    Attributes
    ----------
    annotations
        One `LabelImage` per annotator. On construction their classes are matched by name or color, and all
        receive the same axes and spacing.
    region
        The pixels to evaluate, or None for all. On construction it is intersected with the region of every
        annotation.
    """

    annotations: tuple[LabelImage, ...]
    region: Mask | None = None

    def __post_init__(self) -> None:
        annotations = self.annotations
        if not annotations:
            raise InputError("The ground truth needs at least one annotation.")
        shapes = list(dict.fromkeys(annotation.labels.shape for annotation in annotations))
        if len(shapes) > 1:
            raise InputError(f"The ground truth annotations differ in shape: {shapes[0]} and {shapes[1]}.")
        if self.region is not None and self.region.shape != shapes[0]:
            raise InputError(
                f"The region has shape {self.region.shape}, but the ground truth has shape {shapes[0]}."
            )
        axes = max((annotation.axes for annotation in annotations), key=has_frame_axis)
        spacing = next((annotation.spacing for annotation in annotations if annotation.spacing), None)
        annotations = tuple(
            replace(annotation, axes=axes, spacing=spacing) for annotation in match_all_classes(annotations)
        )
        region = self.region
        for annotation in annotations:
            if annotation.region is not None and annotation.region is not region:
                region = annotation.region if region is None else region & annotation.region
        object.__setattr__(self, "annotations", annotations)
        object.__setattr__(self, "region", region)

    @property
    def shape(self) -> Shape:
        return self.annotations[0].labels.shape

    @property
    def axes(self) -> str:
        return self.annotations[0].axes

    @property
    def spacing(self) -> Spacing | None:
        return self.annotations[0].spacing

    @cached_property
    def consensus(self) -> LabelImage:
        """The labels used to fit polarity and to train, with ``region``.

        With one annotator this is the annotation. With several, a pixel is foreground if more than half mark
        it. For class masks it then has the class with the most votes; a tie goes to the earlier annotator.
        """
        first = self.annotations[0]
        if len(self.annotations) == 1:
            return replace(first, region=self.region)
        vote_counts = np.zeros(self.shape, np.min_scalar_type(len(self.annotations)))
        for annotation in self.annotations:
            vote_counts += annotation.labels != 0
        foreground = vote_counts > len(self.annotations) // 2
        if not self._has_classes:
            return LabelImage(foreground, "binary", self.region, spacing=self.spacing, axes=self.axes)
        labels = _find_modal_classes([annotation.labels for annotation in self.annotations]) * foreground
        named = max(self.annotations, key=lambda annotation: len(annotation.class_names))
        return replace(named, labels=labels, kind="classes", region=self.region, notes=())

    @property
    def _has_classes(self) -> bool:
        # An annotator who used a single class produces a mask of kind "binary".
        kinds = {annotation.kind for annotation in self.annotations}
        return "classes" in kinds and kinds <= {"classes", "binary"}


def _find_modal_classes(class_masks: list[Array]) -> Array:
    """Return the most frequent non-zero label at each pixel; a tie goes to the earlier mask."""
    modal_labels = np.zeros(class_masks[0].shape, np.result_type(*class_masks))
    max_counts = np.zeros(modal_labels.shape, np.min_scalar_type(len(class_masks)))
    for index, labels in enumerate(class_masks):
        counts = np.ones_like(max_counts)
        for later_labels in class_masks[index + 1 :]:
            counts += later_labels == labels
        is_better = (counts > max_counts) & (labels != 0)
        np.copyto(modal_labels, labels, where=is_better)
        np.copyto(max_counts, counts, where=is_better)
    return modal_labels
