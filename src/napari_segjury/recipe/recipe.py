"""The recipe: everything that is needed to repeat a segmentation on a new image, and its JSON file."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat
from os import PathLike
from pathlib import Path
from statistics import median
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .._utils.atomic_write import atomic_write
from .._utils.errors import InputError, MethodFailed
from .._utils.frozen_model import FrozenModel, convert_validation_errors
from .._utils.types import Array
from ..image.image import Image
from ..image.label_image import LabelImage
from ..learning.models import TrainedModel
from ..methods.postprocessing import fill_holes
from ..methods.settings import MethodSettings
from ..methods.step import Step
from ..methods.watershed import convert_diameter_to_size
from ..options import ChannelAxis, StackAxis, Task
from .channels import ChannelNames, as_image_with_channels
from .checked_step import CheckedStep
from .image_statistics import ImageStatistics
from .reference import ImageProfile, ImageReference, derive_splitting, get_pixel_size
from .tasks import InstanceSplitting, convert_to_task, get_default_splitting
from .tissue import TissuePreset
from .vote import Vote

_MAX_FORMAT_VERSION = 2
_PIXEL_SIZE_TOLERANCE = 0.05  # relative difference up to which pixel sizes count as equal
_MAX_SCALE_FACTOR = 64


class Recipe(FrozenModel):
    """A segmentation step, with the metadata of the images that it was made for.

    Attributes
    ----------
    version
        The lowest file format version that can store this recipe.
    step
        A method with its settings, a trained model, the tissue preset, or a vote.
    channels
        The channels of those images: empty for grey. None accepts any channels unchanged.
    pixel_size
        Their µm per pixel. Lengths are rescaled for an image with another pixel size.
    downsample
        If they are regions of slides with an unknown pixel size: slide pixels per pixel.
    instances
        How touching objects are split. None if they are not.
    task
        The kind of labels to return, if ``step`` and ``instances`` do not imply it. See `output_task`.
    class_names
        The name of each class value that has one.
    stack_axis
        The type of a stack's axis if its file does not give one.
    appearance
        The ranges of the images' brightness, contrast and other statistics.
    reference
        What the checks for empty planes, padding, bit depth and channel order need. None disables them.
    """

    version: Literal[1, 2] = 1
    channels: ChannelNames | None = None
    pixel_size: float | None = Field(default=None, ge=1e-6, le=1e6)
    downsample: float = Field(default=1.0, ge=1, le=1e6)
    instances: InstanceSplitting | None = None
    task: Task | None = Field(default=None, exclude_if=lambda task: task is None)
    class_names: dict[int, str] = Field(default_factory=dict, exclude_if=lambda names: not names)
    stack_axis: StackAxis | None = Field(default=None, exclude_if=lambda axis: axis is None)
    appearance: ImageStatistics | None = None
    reference: ImageReference | None = Field(default=None, exclude_if=lambda reference: reference is None)
    step: Annotated[MethodSettings | TrainedModel | TissuePreset | Vote, Field(discriminator="kind")]

    @model_validator(mode="after")
    def _resolve_task_and_version(self) -> Self:
        implied_task = "instances" if self.instances else self.step.task
        task = None if self.task == implied_task else self.task
        if task and self.instances:
            raise InputError(f"A recipe that splits touching objects cannot have the task {task!r}.")
        if task == "classes":
            raise InputError(
                f"The task 'classes' needs class labels, but the step returns {implied_task} labels."
            )
        class_names = self.class_names if (task or implied_task) == "classes" else {}
        part_versions = (part.format_version for part in (self.step, self.instances) if part)
        version = max(*part_versions, 2 if task or class_names or self.stack_axis or self.reference else 1)
        vars(self).update(task=task, class_names=class_names, version=version)  # the model is frozen
        return self

    @classmethod
    def from_images(
        cls,
        step: Step,
        images: Iterable[Image | ImageProfile],
        ground_truths: Iterable[LabelImage | None] | None = None,
        **fields: Any,
    ) -> Self:
        """Return the recipe that repeats ``step`` as it ran on ``images``, and checks new images by them.

        Parameters
        ----------
        images
            Images, which are read one at a time, or their profiles.
        ground_truths
            One for each image. Where there is none, ``step`` runs and its labels take that role.
        **fields
            Override the inferred values. ``task`` also sets the default of ``instances``.
        """
        splitting = get_default_splitting(step, fields.get("task") or step.task)
        needs_diameters = splitting is not None and "instances" not in fields
        pairs = (
            zip(images, repeat(None), strict=False)
            if ground_truths is None
            else zip(images, ground_truths, strict=True)
        )
        profiles = [
            image
            if isinstance(image, ImageProfile)
            else _build_profile(step, image, ground_truth, with_objects=needs_diameters)
            for image, ground_truth in pairs
        ]
        if not profiles:
            raise InputError("A recipe needs at least one image.")
        if needs_diameters:
            splitting = derive_splitting(profiles)
        channel_names = {profile.channels for profile in profiles}
        channels = fields.get("channels", channel_names.pop() if len(channel_names) == 1 else None)
        inferred_fields = {
            "step": step.resolve_shared_defaults({profile.spatial_shape for profile in profiles}),
            "channels": channels,
            "pixel_size": get_common_pixel_size([profile.pixel_size for profile in profiles]),
            "instances": splitting,
            "appearance": ImageStatistics.merge_ranges(
                profile.statistics.convert_to_rgb()
                if channels and not profile.channels
                else profile.statistics
                for profile in profiles
            ),
            "reference": ImageReference.from_profiles(profiles, step.channel),
        }
        return cls.from_fields(**inferred_fields | fields)

    @property
    def output_task(self) -> Task:
        """The kind of the labels that the recipe returns: "binary", "instances" or "classes"."""
        return self.task or ("instances" if self.instances else self.step.task)

    def replace_task(self, task: Task) -> Self:
        """Return this recipe for ``task``, with the default splitting if it needs one and has none."""
        splitting = get_default_splitting(self.step, task)
        return self.replace(task=task, instances=splitting and (self.instances or splitting))

    def apply(self, image: Any, *, channel_axis: ChannelAxis = "auto") -> Array:
        """Segment an image or a stack.

        Parameters
        ----------
        image
            An `Image` or an array. Grey and RGB convert to each other.
        channel_axis
            The axis of an array's channels.

        Returns
        -------
        numpy.ndarray
            By `output_task`: the foreground as a bool array, one label per object, or class values.
        """
        return self.predict(image, channel_axis=channel_axis).to_array()

    def predict(self, image: Any, *, channel_axis: ChannelAxis = "auto") -> LabelImage:
        """Return the labels of `apply` with their kind, class names, axes and pixel size."""
        image = self.resolve_axes(as_image_with_channels(image, self.channels, channel_axis))
        return self.convert_labels(self.adapt_step(image).predict(image), image)

    def resolve_axes(self, image: Image) -> Image:
        """Return ``image`` with `stack_axis` as the type of its last unknown axis, if it lacks that type."""
        index, letter = image.axes.rfind("Q"), self.stack_axis or ""
        if index < 0 or letter in image.axes or (letter == "Z" and index != len(image.axes) - 3):
            return image
        return replace(image, axes=image.axes[:index] + letter + image.axes[index + 1 :])

    def convert_labels(self, labels: LabelImage, image: Image | None = None) -> LabelImage:
        """Return the recipe's labels, given those of its step on ``image``."""
        factor = self._compute_scale_factor(get_pixel_size(labels))
        splitting = self.instances and self.instances.rescale(factor)
        # The watershed would split an object at the holes that non-finite pixels leave in it.
        filled = _fill_non_finite_holes(labels, image) if splitting and image else labels
        converted = convert_to_task(
            filled, self.output_task, splitting=splitting, as_volume=self.step.as_volume
        )
        if filled is not labels:
            converted = replace(converted, labels=converted.labels * labels.foreground)
        return replace(converted, class_names=self.class_names) if self.class_names else converted

    def adapt_step(self, image: Image, pixel_size: float | None = None) -> Step:
        """Return the step to run on ``image``, or on the slide of which it is an overview.

        It is adapted to the channels, rescaled to ``pixel_size`` or else the image's, and checks its input
        against `reference`.
        """
        factor = self._compute_scale_factor(pixel_size or get_pixel_size(image))
        step = self._rescale_step(factor).adapt_to_channels(image)
        if not self.reference:
            return step
        reference = self.reference if factor == 1 else self.reference.rescale(factor)
        return CheckedStep(step=step, reference=reference, overview=image)

    def compute_min_counted_area(self, pixel_size: float | None) -> float:
        """Return the pixel count from which a component of a binary mask at ``pixel_size`` is an object."""
        diameter = self.reference.min_diameter if self.reference else 0
        return convert_diameter_to_size(diameter * self._compute_scale_factor(pixel_size), 2, None)

    def frozen(self, images: Iterable[Any]) -> Self:
        """Return this recipe with its threshold or cluster centres, and its polarity, fixed on ``images``.

        Treated and control images then get the same threshold. Only thresholds and k-means can be frozen.
        """
        examples = [as_image_with_channels(image, self.channels, "auto") for image in images]
        if not examples:
            raise InputError("Freezing needs at least one image.")
        pixel_size = get_pixel_size(examples[0])
        factor = self._compute_scale_factor(pixel_size)
        step = self._rescale_step(factor).adapt_to_channels(examples[0])
        reference = (self.reference or ImageReference()).rescale(factor)
        examples = reference.select_calibration_images(examples)
        step = step.calibrate(examples)
        profiles = [_build_profile(step, image, None, with_objects=False) for image in examples]
        return self.replace(
            step=step,
            instances=self.instances and self.instances.rescale(factor),
            pixel_size=self.pixel_size if factor == 1 else pixel_size,
            reference=ImageReference.from_profiles(profiles, step.channel).replace(
                min_diameter=reference.min_diameter
            ),
        )

    def _rescale_step(self, factor: float) -> Step:
        if factor == 1:
            return self.step
        step = self.step.rescale(factor)
        if max(factor, 1 / factor) > _MAX_SCALE_FACTOR and step != self.step.rescale(1):
            assert self.pixel_size
            raise InputError(
                f"The recipe was made at {self.pixel_size:.3g} µm per pixel, and its lengths cannot be "
                f"rescaled to {self.pixel_size / factor:.3g} µm per pixel. Check both pixel sizes."
            )
        # Version 1 defines the cleanup in pixels.
        return step if self.version == 1 else step.rescale_cleanup(factor)

    def _compute_scale_factor(self, pixel_size: float | None) -> float:
        factor = self.pixel_size / pixel_size if self.pixel_size and pixel_size else 1.0
        return 1.0 if max(factor, 1 / factor) <= 1 + _PIXEL_SIZE_TOLERANCE else factor

    def describe(self) -> str:
        """Return the recipe in one sentence."""
        clauses = [self.step.describe().rstrip(".")]
        if self.instances:
            clauses.append(self.instances.describe())
        elif self.task:
            clauses.append("foreground only" if self.task == "binary" else "connected components as objects")
        if self.pixel_size:
            clauses.append(f"made at {self.pixel_size:.3g} µm per pixel")
        return "; ".join(clauses) + "."

    def save(self, path: str | PathLike[str]) -> None:
        """Write the recipe as JSON."""
        with atomic_write(Path(path)) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8", newline="\n")

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a recipe, or return the preset named "tissue". Nothing in the file is imported or run."""
        if str(path) == "tissue" and not Path(path).is_file():
            return cls(step=TissuePreset())
        try:
            content = json.loads(Path(path).read_bytes(), object_pairs_hook=_reject_duplicate_keys)
        except OSError as error:
            raise InputError(f"Cannot read the recipe {path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not a recipe, or is damaged: {error}. Save it again.") from None
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, bool) or not isinstance(version, int | float):
            raise InputError(f"{path} is not a recipe: it has no version as a plain number. Save it again.")
        if version > _MAX_FORMAT_VERSION:
            raise InputError(
                f"{path} is a version {version} recipe, and this release reads up to version "
                f"{_MAX_FORMAT_VERSION}. Update napari-segjury."
            )
        if version > 1 and (unknown_keys := sorted(content.keys() - cls.model_fields.keys())):
            raise InputError(
                f"{path} is a version {version} recipe with the key {unknown_keys[0]!r}, which this release "
                "does not know. Update napari-segjury."
            )
        with convert_validation_errors(f"Cannot use the recipe {path}. "):
            return cls.model_validate(content)


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries and entries[key] != value:
            raise ValueError(f"the key {key!r} has two values")
        entries[key] = value
    return entries


def get_common_pixel_size(pixel_sizes: Sequence[float | None]) -> float | None:
    """Return the median of the known ``pixel_sizes``, or None if they differ.

    If they differ, the same lengths in pixels worked for all images, so the recipe must not rescale them.
    """
    known_sizes = [size for size in pixel_sizes if size]
    if not known_sizes or max(known_sizes) > min(known_sizes) * (1 + _PIXEL_SIZE_TOLERANCE):
        return None
    return median(known_sizes)


def _build_profile(
    step: Step, image: Image, ground_truth: LabelImage | None, *, with_objects: bool
) -> ImageProfile:
    labels = ground_truth
    if labels is None:
        try:
            labels = step.adapt_to_channels(image).predict(image)
        except MethodFailed:  # a flat image contributes its metadata, but no objects
            labels = LabelImage.from_image(np.zeros(image.spatial_shape, bool), "binary", image)
    return ImageProfile.from_image(
        image,
        labels,
        is_ground_truth=ground_truth is not None,
        channel=step.channel,
        as_volume=step.as_volume,
        with_objects=with_objects,
    )


def _fill_non_finite_holes(labels: LabelImage, image: Image) -> LabelImage:
    """Return the foreground with the non-finite pixels that it encloses; ``labels`` if there are none."""
    if image.dtype.kind != "f" or (is_finite := np.isfinite(image.pixels)).all():
        return labels
    is_invalid = ~is_finite.reshape(*image.spatial_shape, -1).all(axis=-1)
    foreground = labels.foreground.copy()
    for index in np.ndindex(foreground.shape[:-2]):
        foreground[index] |= fill_holes(foreground[index]) & is_invalid[index]
    return LabelImage.from_image(foreground, "binary", labels)
