"""Divides a stack into the planes or volumes that are labeled independently, and combines their labels."""

import math
from collections.abc import Iterable

import numpy as np

from .._utils.types import Array, Shape
from ..image.image import Image, has_depth_axis
from ..image.label_image import LabelImage
from ..image.label_runs import RunLengthLabels
from ..options import Task

_MAX_LABEL = np.iinfo(np.int32).max


def is_volume(image: Image | LabelImage, *, as_volume: bool) -> bool:
    """Return whether objects extend across planes: along Z always, along T never.

    Along an unknown axis they do if it has a spacing, or with ``as_volume``.
    """
    axes = image.axes[-3:]
    return has_depth_axis(axes) and (axes[0] == "Z" or as_volume or len(image.spacing or ()) == 3)


def get_independent_shape(image: Image | LabelImage, *, as_volume: bool) -> Shape:
    """Return the shape of the leading axes, those that are not part of one plane or volume."""
    shape = image.spatial_shape if isinstance(image, Image) else image.labels.shape
    return shape[: -3 if is_volume(image, as_volume=as_volume) else -2]


def stack_labels(parts: Iterable[Array], leading_shape: Shape, task: Task) -> Array:
    """Stack the labels of planes or volumes. Instance labels are offset, so that no two parts share one."""
    arrays = list(parts)
    if not leading_shape:
        return arrays[0]
    shape = (*leading_shape, *arrays[0].shape)
    if task != "instances":
        return np.stack(arrays).reshape(shape)
    if sum(int(array.max()) for array in arrays) > _MAX_LABEL:
        arrays = [relabel_sequential(array)[0] for array in arrays]
    stacked, offset = np.empty((math.prod(leading_shape), *arrays[0].shape), np.int32), 0
    for labels, array in zip(stacked, arrays, strict=True):
        labels[...] = array
        np.add(labels, offset, out=labels, where=array != 0)
        offset += int(array.max())
    return stacked.reshape(shape)


def relabel_sequential(labels: Array) -> tuple[Array, Array]:
    """Return int32 labels from 1 without gaps, and the original value of each.

    This works on runs of equal values, whereas scikit-image's function of this name sorts all pixels.
    """
    runs = RunLengthLabels(labels)
    is_object = runs.values != 0
    return runs.map_values(np.cumsum(is_object, dtype=np.int32)), runs.values[is_object]
