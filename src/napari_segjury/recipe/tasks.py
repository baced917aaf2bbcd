"""Converts a step's labels to those of a task: a foreground, instances or classes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import Field

from .._utils.errors import InputError
from .._utils.frozen_model import FrozenModel
from .._utils.types import Array, Shape
from ..image.components import label_components
from ..image.label_image import LabelImage
from ..image.label_runs import RunLengthLabels
from ..methods.stacks import get_independent_shape, stack_labels
from ..methods.step import Step
from ..methods.watershed import (
    DEFAULT_WATERSHED_DEPTH,
    WatershedBasins,
    convert_diameter_to_size,
    select_watershed_parameters,
)
from ..options import Task

_MIN_DIAMETER_FRACTION = 0.3  # of the typical diameter, which is 9% of the area
MAX_DIAMETER = 1e6
_PIXEL_DIAMETER = 1.2  # of a disc or a ball of about one pixel


class InstanceSplitting(FrozenModel):
    """Splits touching objects where a neck is narrower than the smaller one by the fraction ``depth``.

    It then removes the objects that are smaller than a disc or a ball of ``min_diameter`` pixels.
    """

    depth: float = Field(default=DEFAULT_WATERSHED_DEPTH, ge=0, le=1)
    min_diameter: float = Field(default=0.0, ge=0, le=MAX_DIAMETER, exclude_if=lambda diameter: not diameter)

    @classmethod
    def from_prediction(cls, labels: LabelImage, *, as_volume: bool = False) -> Self:
        """Return the splitting that removes objects far smaller than the dominant ones of ``labels``."""
        diameters = measure_diameters(cls().label_instances(labels, as_volume=as_volume), as_volume=as_volume)
        return cls.from_diameters(diameters, is_ground_truth=False)

    @classmethod
    def from_diameters(cls, diameters: Array, *, is_ground_truth: bool) -> Self:
        """Return the splitting for annotated or predicted objects with these ``diameters``."""
        if not diameters.size:
            return cls()
        if is_ground_truth:
            # The percentile protects a population of small objects, but ignores a few stray pixels.
            min_diameter = min(_MIN_DIAMETER_FRACTION * np.median(diameters), np.percentile(diameters, 5))
        else:
            # Weighted by diameter: by count specks dominate, and by area one large artifact does.
            typical_diameter = np.quantile(diameters, 0.5, weights=diameters, method="inverted_cdf")
            min_diameter = _MIN_DIAMETER_FRACTION * typical_diameter
        return cls(min_diameter=math.floor(10 * min_diameter) / 10 if min_diameter > _PIXEL_DIAMETER else 0)

    @classmethod
    def from_match_counts(cls, terms: Array) -> Self:
        """Return the splitting with the best object F1, given sums of `count_object_matches`."""
        depth, min_diameter = select_watershed_parameters(terms)
        return cls(depth=depth, min_diameter=min_diameter)

    @property
    def format_version(self) -> int:
        """The lowest recipe format version that can store this splitting."""
        return 2 if self.min_diameter else 1

    def rescale(self, factor: float) -> Self:
        """Return the splitting for objects that are ``factor`` times as many pixels wide."""
        return self.replace(min_diameter=min(self.min_diameter * factor, MAX_DIAMETER))

    def describe(self) -> str:
        text = "touching objects split"
        if self.depth != DEFAULT_WATERSHED_DEPTH:
            text = "touching objects not split" if self.depth == 1 else f"{text} at depth {self.depth:g}"
        if self.min_diameter:
            text += f", objects under {self.min_diameter:.3g} px across removed"
        return text

    def label_instances(self, labels: LabelImage, *, as_volume: bool = False) -> LabelImage:
        """Return the watershed of the foreground, numbered consecutively through all planes or volumes."""
        return apply_splittings(labels, [self], as_volume=as_volume)[0]


def apply_splittings(
    labels: LabelImage, splittings: Sequence[InstanceSplitting], *, as_volume: bool = False
) -> list[LabelImage]:
    """Return `InstanceSplitting.label_instances` for each of ``splittings``, from one watershed."""
    leading_shape = get_independent_shape(labels, as_volume=as_volume)
    parts: list[list[Array]] = [[] for _ in splittings]
    for index in np.ndindex(leading_shape):
        subimage = labels.get_subimage(index)
        basins = WatershedBasins(subimage.foreground, subimage.spacing)
        for splitting, arrays in zip(splittings, parts, strict=True):
            min_size = convert_diameter_to_size(splitting.min_diameter, basins.labels.ndim, subimage.spacing)
            arrays.append(basins.label_objects(splitting.depth, min_size))
    return [_stack_instances(labels, arrays, leading_shape) for arrays in parts]


def measure_diameters(labels: LabelImage, *, as_volume: bool = False) -> Array:
    """Return the equivalent diameter in pixels of each instance, or else of each connected component."""
    instances = convert_to_task(labels, "instances", as_volume=as_volume)
    diameters = []
    for index in np.ndindex(get_independent_shape(instances, as_volume=as_volume)):
        part = instances.get_subimage(index)
        runs = RunLengthLabels(part.labels if part.region is None else part.labels * part.region)
        unit_size = convert_diameter_to_size(1, part.labels.ndim, part.spacing)
        diameters.append((runs.counts[runs.values != 0] / unit_size) ** (1 / part.labels.ndim))
    return np.concatenate(diameters)


def get_default_splitting(step: Step, task: Task) -> InstanceSplitting | None:
    """Return the splitting that follows ``step`` in ``task`` unless the user sets one."""
    return InstanceSplitting() if task == "instances" and step.needs_splitting else None


def convert_to_task(
    labels: LabelImage, task: Task, *, splitting: InstanceSplitting | None = None, as_volume: bool = False
) -> LabelImage:
    """Return ``labels`` as labels of the kind ``task``.

    For "instances", ``splitting`` is applied to the foreground if it is not None. Otherwise instance labels
    are unchanged, and the objects of a foreground are its connected components.
    """
    if task == "instances" and splitting:
        return splitting.label_instances(labels, as_volume=as_volume)
    if labels.kind == task:
        return labels
    if task == "binary":
        return replace(labels, labels=labels.foreground, kind="binary", class_names={})
    if task == "classes":
        raise InputError(f"The task 'classes' needs class labels, not {labels.kind} labels.")
    leading_shape = get_independent_shape(labels, as_volume=as_volume)
    parts = (label_components(labels.foreground[index])[0] for index in np.ndindex(leading_shape))
    return _stack_instances(labels, parts, leading_shape)


def _stack_instances(labels: LabelImage, parts: Iterable[Array], leading_shape: Shape) -> LabelImage:
    instances = stack_labels(parts, leading_shape, "instances")
    return replace(labels, labels=instances, kind="instances", class_names={})
