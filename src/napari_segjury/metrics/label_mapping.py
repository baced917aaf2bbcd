"""The interpretation of masks and their values as background, foreground, classes or objects."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._utils.errors import InputError
from .._utils.jit import as_read_only, jit_kernel
from .._utils.types import Array
from ..image.components import label_components
from ..image.image import Image, has_frame_axis, iter_frame_indices
from ..image.label_array import LabelArray
from ..image.label_decoding import decode_labels
from ..image.label_image import LabelImage, format_labels
from ..image.label_runs import RunLengthLabels, find_unique_labels
from ..options import LabelOptions, ObjectKind, ScoringOptions
from .partition import ContingencyTable

MAX_CLASSES = 100
MAX_CLASS_MASK_VALUES = 16
"""A mask of unknown kind with more non-zero values than this is an instance mask."""
_MIN_COMPONENT_FRACTION = 0.8
"""A label counts as one object if a single connected component holds this fraction of its pixels."""


class LabelMapping:
    """Applies ``options.background`` and ``options.target``, so that 0 is the background of all labels."""

    def __init__(self, annotations: Sequence[Array], options: ScoringOptions) -> None:
        mode, target = options.mode, options.target
        self._is_class_mode, self._background = mode == "classes", options.background
        self._targets = () if target is None else target if isinstance(target, tuple) else (target,)
        if self._targets and mode != "foreground":
            raise InputError(f"The mode {mode!r} has no foreground, so it takes no target class.", "target")
        self._true_values: set[int] = set()
        if self._is_class_mode or self._targets or self._background is not None:
            self._true_values.update(*map(find_label_set, annotations))
        if self._targets and self._true_values.isdisjoint(self._targets):
            raise InputError(
                f"The ground truth has no pixel of the target {target!r}; it holds "
                f"{format_labels(annotations[0])}.",
                "target",
            )

    def map_ground_truth(self, labels: Array) -> Array:
        if self._targets:
            return np.isin(labels, self._targets)
        return labels if self._is_class_mode else _swap_with_zero(labels, self._background)

    def map_prediction(self, labels: Array, name: str, *, has_true_classes: bool) -> Array:
        """Return ``labels`` in the values of `map_ground_truth`. ``name`` is for error messages.

        ``has_true_classes`` states that ``labels`` use the ground truth's class values. Otherwise that is
        inferred from the values.
        """
        if self._is_class_mode:
            return labels if has_true_classes else self._map_to_true_classes(labels, name)
        if self._targets and (has_true_classes or has_class_labels(labels, self._true_values)):
            return np.isin(labels, self._targets)
        if self._background is None or labels.dtype == bool:
            return labels
        # If the ground truth is numbered from 1, a prediction that has zeros uses them as its background.
        has_same_background = {0, self._background} <= self._true_values or labels.all()
        return _swap_with_zero(labels, self._background) if has_same_background else labels

    def find_classes(self, labels: Array, name: str) -> set[int]:
        """Return the values of ``labels`` other than ``options.background``."""
        classes = find_label_set(labels) - {self._background}
        if len(classes) > MAX_CLASSES:
            raise InputError(
                f"{name} has {len(classes)} values, too many for classes. If they are objects, choose the "
                "metric group 'objects'; if they are regions, the mode 'regions'."
            )
        return classes

    def _map_to_true_classes(self, labels: Array, name: str) -> Array:
        """Relabel a binary prediction of a binary ground truth, and reject mismatched class values."""
        predicted_values = find_label_set(labels)
        true_classes, predicted_classes = self._true_values - {0}, predicted_values - {0}
        if true_classes and 0 in self._true_values and predicted_values == {v + 1 for v in self._true_values}:
            raise InputError(
                f"{name} numbers its classes from 1, and the ground truth from 0. Subtract 1 from the mask."
            )
        if len(true_classes) == len(predicted_classes) == 1 and 0 in self._true_values:
            return (labels != 0) * np.array(true_classes.pop())
        if true_classes and predicted_classes and true_classes.isdisjoint(predicted_classes):
            raise InputError(
                f"{name} holds {format_labels(labels)}, and the ground truth's classes are "
                f"{', '.join(map(str, sorted(self._true_values)))}. Give them the same values in both, "
                "or score one class as the target.",
                "target",
            )
        return labels


def _swap_with_zero(labels: Array, value: int | None) -> Array:
    """Return ``labels`` with ``value`` and 0 exchanged, or unchanged if they do not contain ``value``."""
    if not value or not (has_value := labels == value).any():
        return labels
    swapped = np.where(labels == 0, labels.dtype.type(value), labels)
    swapped[has_value] = 0
    return swapped


def find_label_set(labels: Array) -> set[int]:
    return set(map(int, find_unique_labels(labels).tolist()))


def is_binary(labels: Array) -> bool:
    """Return whether ``labels`` has at most one non-zero value."""
    if labels.dtype == bool:
        return True
    if labels.dtype == np.uint8:
        return _is_binary_uint8(as_read_only(labels).ravel())
    value = labels.max() or labels.min()
    return bool(not value or np.count_nonzero(labels == value) == np.count_nonzero(labels))


@jit_kernel
def _is_binary_uint8(values: Array) -> bool:
    # Subtracting 1 wraps 0 to 255, so one pass finds the minimum and the maximum of the non-zero values.
    minimum, maximum = np.uint8(255), np.uint8(0)
    for i in range(len(values)):
        minimum, maximum = min(minimum, np.uint8(values[i] - 1)), max(maximum, values[i])
    return bool(minimum + 1 >= maximum)


def lacks_background(labels: Array) -> bool:
    """Return whether ``labels`` has several values, none of which is 0."""
    return bool(labels.dtype != bool and labels.flat[0] and labels.all() and labels.min() != labels.max())


def is_class_mask(labels: Array) -> bool:
    """Return whether ``labels`` has few values, of which at least half have several connected components."""
    # For almost any instance mask, every eighth row is enough to exceed the limit.
    sampled_rows = np.atleast_2d(labels)[..., ::8, :]
    for pixels in (sampled_rows, labels):
        if np.count_nonzero(find_unique_labels(pixels)) > MAX_CLASS_MASK_VALUES:
            return False
    table = ContingencyTable.from_labels(labels, _label_class_components(labels))
    is_foreground = table.true_labels[table.rows] != 0
    connected_count = np.count_nonzero(table.true_fractions[is_foreground] >= _MIN_COMPONENT_FRACTION)
    return bool(2 * connected_count <= np.count_nonzero(table.true_labels))


def has_class_labels(labels: Array, true_values: set[int]) -> bool:
    """Return whether ``labels`` holds classes like ``true_values``, not a foreground or instances."""
    if is_binary(labels):
        return False
    values = find_label_set(labels) - {0}
    if values <= true_values:
        return True
    is_sequential = values == set(range(1, len(values) + 1))
    return is_class_mask(labels) or (not is_sequential and 2 * len(values & true_values) >= len(values))


def label_instances(labels: Array, kind: ObjectKind | None = None, axes: str = "") -> Array:
    """Return one label per object: an instance mask unchanged, or the connected components of each class.

    A ``kind`` of None is inferred by `is_class_mask`. If ``axes`` has a T, each frame is labeled separately
    and the labels are sequential across frames, so a tracked label gives one object per frame.
    """
    if has_frame_axis(axes):
        return _label_frame_instances(labels, kind, axes)
    if is_binary(labels):
        return label_components(labels != 0)[0]
    if kind == "instances" or (kind is None and not is_class_mask(labels)):
        return labels
    return _label_class_components(labels)


def _label_frame_instances(labels: Array, kind: ObjectKind | None, axes: str) -> Array:
    instances, object_count = np.empty(labels.shape, np.int32), 0
    for index in iter_frame_indices(axes, labels.shape):
        runs = RunLengthLabels(label_instances(labels[index], kind))
        is_object = runs.values != 0
        instances[index] = runs.map_values(((object_count + is_object.cumsum()) * is_object).astype(np.int32))
        object_count += int(is_object.sum())
    return instances


def _label_class_components(labels: Array) -> Array:
    components, total_count = np.zeros(labels.shape, np.int32), 0
    for value in find_unique_labels(labels):
        if value:
            class_mask = labels == value
            class_components, count = label_components(class_mask)
            np.add(class_components, total_count, out=components, where=class_mask)
            total_count += count
    return components


def as_label_image(source: Any, name: str, *, exact: bool = False, is_volume: bool = False) -> LabelImage:
    """Return ``source``, an array-like or an `Image`, decoded like a mask file.

    Integers of more than 8 bits are used as they are, and with ``exact`` so is uint8. With ``is_volume``, a
    last axis of length 1, 3 or 4 is spatial, not channels. ``name`` is for error messages.
    """
    if isinstance(source, LabelImage):
        return source
    if is_boolean_plane(source):
        return LabelImage(source, "instances")
    values = _as_numeric_array(source, name)
    if isinstance(source, LabelArray):  # already decoded by a reader
        exact, is_volume = exact or bool(source.class_names), is_volume or bool(source.axes)
    if isinstance(source, Image):
        if len(source.channels) > 1 and not source.is_rgb:
            raise InputError(f"{name} has {len(source.channels)} channels, and a mask has one. Select one.")
        values = values if source.is_rgb else values.reshape(source.spatial_shape)
        labels = _decode_values(values, name, is_color=source.is_rgb, exact=exact)
        return replace(labels, spacing=source.spacing, axes=source.axes)
    if values.ndim > 3 and values.shape[-1] == 1 and not is_volume:  # ilastik's TZYXC, with one channel
        values = values.reshape(*(size for size in values.shape[:-3] if size > 1), *values.shape[-3:-1])
        is_volume = True
    channel_count = values.shape[-1] if values.ndim == 3 and not is_volume else 0
    if channel_count == 1:
        values = values[..., 0]
    is_color = channel_count in (3, 4) and not _is_binary_volume(values)
    return _decode_values(values, name, is_color=is_color, exact=exact).restore_metadata(source)


def is_boolean_plane(source: Any) -> bool:
    """Return whether ``source`` is a 2D boolean array without metadata, which needs no decoding."""
    return type(source) is np.ndarray and source.dtype == bool and source.ndim == 2 and source.size > 0


def _decode_values(values: Array, name: str, *, is_color: bool, exact: bool) -> LabelImage:
    may_be_blended = values.dtype == np.uint8 and not exact and not is_color and not is_binary(values)
    if not (is_color or may_be_blended or values.dtype.kind == "f"):
        return LabelImage(values, "instances")
    options = LabelOptions(kind="instances" if exact else None)
    try:
        decoded = decode_labels(np.atleast_2d(values), options, name, is_color=is_color)
    except InputError as error:
        raise InputError(f"{error.message.text} For an array, apply a threshold, as in mask > 0.5.") from None
    shape = values.shape[:-1] if is_color else values.shape
    return replace(decoded, labels=decoded.labels.reshape(shape), axes="")


def _is_binary_volume(values: Array) -> bool:
    """Return whether ``values`` are integers up to 1 that are not one mask repeated in three channels."""
    if values.dtype == bool:
        return True
    return values.dtype.kind != "f" and values.max() == 1 and not (values[..., :3] == values[..., :1]).all()


def _as_numeric_array(source: Any, name: str) -> Array:
    try:
        values = np.asarray(source)
    except ValueError:
        raise InputError(f"{name} is not one array: its elements differ in shape.") from None
    if values.dtype.kind not in "buif":
        raise InputError(
            f"{name} must be an array of numbers, not {type(source).__name__}. Open a file with read_labels."
        )
    if not values.ndim or not values.size:
        raise InputError(f"{name} needs rows and columns of pixels, but has shape {values.shape}.")
    return values.astype(values.dtype.newbyteorder("="), copy=False)
