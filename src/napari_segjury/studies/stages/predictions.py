"""References to a candidate's cached output on one sample, and assembly of the labels that are scored."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import NamedTuple, Self

import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.types import Array, Mask
from ...image.image import Image
from ...image.label_image import LabelImage
from ...learning.cross_validation import SpatialFold, join_fold_instances
from ...methods.polarity import BinarySplitResult
from ...methods.step import Step
from ...options import CleanupMode, Polarity, Task
from ...recipe.reference import ImageReference, crop_to_field, find_field_window
from ...recipe.tasks import InstanceSplitting, convert_to_task, get_default_splitting
from ...recipe.vote import Vote, fuse_for_task
from ..cache import compute_key, decode_arrays, decode_failure, decode_metadata, restore_labels


@dataclass(frozen=True, eq=False)
class Padding:
    """The ``field`` of pixels that are not padding, or None if all are, and its bounding box ``window``."""

    field: Mask | None = None
    window: tuple[EllipsisType | slice, ...] = (...,)

    @classmethod
    def from_field(cls, field: Mask) -> Self:
        return cls(field, find_field_window(field))

    def crop_labels(self, labels: LabelImage) -> LabelImage:
        return labels if self.field is None else replace(labels, labels=labels.labels[self.window])

    def pad_labels(self, labels: LabelImage) -> LabelImage:
        return labels if self.field is None else replace(labels, labels=self.pad_array(labels.labels))

    def pad_array(self, array: Array) -> Array:
        """Return the cropped ``array`` in the shape of the image, with 0 in the padding."""
        if self.field is None:
            return array
        padded = np.zeros(self.field.shape, array.dtype)
        padded[self.window] = array * self.field[self.window]
        return padded


def remove_padding(image: Image, reference: ImageReference) -> tuple[Image, Padding]:
    """Return the image that the step of a recipe with ``reference`` gets, and the removed padding."""
    if (field := reference.detect_field(image)) is None:
        return image, Padding()
    unpadded, window = crop_to_field(image, field)
    return unpadded, Padding(field, window)


class CachedMaskRef(NamedTuple):
    """The ``key`` of a record with labels, or with a binary split and the options that finalize it."""

    key: str
    foreground: Polarity = "auto"
    cleanup: CleanupMode = "none"


class TaskConversion(NamedTuple):
    """The arguments with which a recipe converts its step's output to the labels of its task."""

    task: Task
    splitting: InstanceSplitting | None
    as_volume: bool

    @classmethod
    def from_step(cls, step: Step, task: Task) -> Self:
        splitting = get_default_splitting(step, task)
        return cls(task, splitting, task == "instances" and step.as_volume)

    def convert_labels(self, labels: LabelImage) -> LabelImage:
        return convert_to_task(labels, self.task, splitting=self.splitting, as_volume=self.as_volume)


class FoldPrediction(NamedTuple):
    """The ``inputs`` that were selected without one spatial fold: one output, or those of three voters.

    ``conversion`` is None for an external tool, whose labels are scored unchanged. In a vote,
    ``voter_conversions`` apply to the ``inputs`` before they are fused.
    """

    inputs: tuple[CachedMaskRef, ...]
    conversion: TaskConversion | None
    voter_conversions: tuple[TaskConversion, ...] = ()

    @classmethod
    def from_vote(cls, vote: Vote, voter_predictions: Sequence[FoldPrediction], task: Task) -> Self:
        """Describe ``vote`` without its voters' models, which would otherwise travel with every job."""
        voter_conversions = tuple(
            prediction.conversion
            if vote.task == task and prediction.conversion
            else TaskConversion.from_step(voter, vote.task)
            for voter, prediction in zip(vote.voters, voter_predictions, strict=True)
        )
        inputs = tuple(prediction.inputs[0] for prediction in voter_predictions)
        return cls(inputs, TaskConversion.from_step(vote, task), voter_conversions)

    @property
    def is_split(self) -> bool:
        """Whether the watershed produces the objects."""
        return bool(self.conversion and self.conversion.splitting)

    def replace_inputs(self, replacements: Mapping[CachedMaskRef, CachedMaskRef]) -> Self:
        return self._replace(inputs=tuple(replacements.get(item, item) for item in self.inputs))

    def replace_splitting(self, splitting: InstanceSplitting) -> Self:
        assert self.conversion
        return self._replace(conversion=self.conversion._replace(splitting=splitting))


type MaskSpec = tuple[FoldPrediction, ...]
"""A candidate's prediction for each spatial fold of one sample."""


def get_record_keys(predictions: Iterable[FoldPrediction]) -> set[str]:
    return {reference.key for prediction in predictions for reference in prediction.inputs}


def compute_failure_key(key: str) -> str:
    """Return the key for a failure that may be transient. ``key`` stays absent, so the next run retries."""
    return compute_key(key, "failure")


def build_labels(spec: MaskSpec, records: Mapping[str, bytes], folds: list[SpatialFold]) -> LabelImage:
    """Return the labels that ``spec`` describes, or raise `MethodFailed` if one of its inputs failed."""
    outputs = {prediction: fuse_inputs(prediction, records) for prediction in dict.fromkeys(spec)}
    conversions = {prediction.conversion for prediction in spec}
    if len(conversions) == 1 and (
        len(outputs) == 1 or all(item.kind == "binary" for item in outputs.values())
    ):
        # Joining before the conversion keeps an object that crosses a fold's edge in one piece.
        return _convert_labels(_join_folds([outputs[prediction] for prediction in spec], folds), spec[0])
    outputs = {prediction: _convert_labels(labels, prediction) for prediction, labels in outputs.items()}
    return _join_folds([outputs[prediction] for prediction in spec], folds)


def fuse_inputs(prediction: FoldPrediction, records: Mapping[str, bytes]) -> LabelImage:
    """Return the labels of ``prediction`` before its ``conversion``."""
    inputs = [decode_labels(reference, records[reference.key]) for reference in prediction.inputs]
    if not (conversions := prediction.voter_conversions):
        return inputs[0]
    voter_labels = list(map(TaskConversion.convert_labels, conversions, inputs, strict=True))
    return fuse_for_task(voter_labels, conversions[0].task)


def _convert_labels(labels: LabelImage, prediction: FoldPrediction) -> LabelImage:
    return prediction.conversion.convert_labels(labels) if prediction.conversion else labels


def decode_labels(reference: CachedMaskRef, record: bytes) -> LabelImage:
    if failure := decode_failure(record):
        raise MethodFailed(failure)
    arrays, metadata = decode_arrays(record), decode_metadata(record)
    if "labels" in arrays:
        return restore_labels(arrays["labels"], metadata)
    split = BinarySplitResult(arrays["bright_mask"], arrays["auto_selects_bright"], arrays.get("valid_mask"))
    mask = split.compute_mask(reference.foreground, reference.cleanup, in_place=True)
    if "field" in arrays:
        mask = Padding.from_field(arrays["field"]).pad_array(mask)
    return restore_labels(mask, metadata)


def _join_folds(fold_labels: list[LabelImage], folds: list[SpatialFold]) -> LabelImage:
    """Return labels that equal ``fold_labels[i]`` inside ``folds[i]``."""
    first = fold_labels[0]
    if all(labels is first for labels in fold_labels):
        return first
    arrays = [labels.labels for labels in fold_labels]
    if first.kind == "instances":
        return replace(first, labels=join_fold_instances(arrays, folds))
    joined = np.empty(first.labels.shape, np.result_type(*arrays))
    for fold, array in zip(folds, arrays, strict=True):
        joined[fold] = array[fold]
    return replace(first, labels=joined)
