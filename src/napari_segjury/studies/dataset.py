"""The samples of a study: annotated images, and the arrays or files that they are read from."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from .._utils.errors import InputError
from .._utils.types import Array, Mask, Shape
from ..fusion.instance_alignment import fuse_annotations
from ..image.ground_truth import GroundTruth
from ..image.image import Image, as_image, get_spatial_axes
from ..image.label_decoding import interpret_mask
from ..image.label_image import LabelImage
from ..io.images import read_image
from ..io.labels import read_label_images
from ..learning.cross_validation import SpatialFold, split_into_strips
from ..metrics.label_mapping import lacks_background
from ..options import ChannelAxis, StackAxis, Task
from .cache import compute_key, get_label_metadata
from .classes import ClassNumbering
from .pairing import MaskPart

type MaskReader = Callable[[Any, Mapping[str, Any]], list[LabelImage]]
"""Reads an array or a path with the given options of `read_labels`, and returns one item per annotator."""


@dataclass(frozen=True, eq=False)
class Sample:
    """An ``image`` with its ``ground_truth``, and the reader's ``notes`` about them."""

    image: Image
    ground_truth: GroundTruth
    notes: tuple[str, ...] = ()

    @cached_property
    def consensus(self) -> LabelImage:
        return fuse_annotations(self.ground_truth)

    @property
    def truth(self) -> Array:
        """The labels of the ground truth; with several annotators, their consensus."""
        return self.consensus.labels

    @property
    def region(self) -> Mask | None:
        """The annotated pixels, or None if all are annotated."""
        return self.ground_truth.region

    @cached_property
    def image_key(self) -> str:
        return compute_image_key(self.image)

    @cached_property
    def pixel_key(self) -> str:
        """A hash of the pixels and labels, which orders training samples independently of their names."""
        annotations = self.ground_truth.annotations
        kinds = [annotation.kind for annotation in annotations]
        return compute_key(self.image_key, self.region, kinds, *(item.labels for item in annotations))

    @cached_property
    def key(self) -> str:
        """A hash of everything in the sample that a result can depend on."""
        label_metadata = [get_label_metadata(annotation) for annotation in self.ground_truth.annotations]
        return compute_key(self.pixel_key, self.image.axes, label_metadata)


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleSource:
    """The arrays or paths of one sample. Each job reads them again, locally or on a cluster worker.

    Attributes
    ----------
    image_index
        The index of the image in a file that has several.
    ground_truths
        One array, path or `MaskPart` per annotator.
    external_masks
        The masks of external tools by tool name; None if a tool has no mask for this image.
    label_options
        The options of `read_labels` for ``ground_truths``.
    class_numbering
        The study's class values, to which every mask is converted. None keeps each mask's own.
    stack_axis
        The type of an image's only unknown axis. None leaves it unknown.
    """

    name: str
    image: Any
    image_index: int | None = None
    ground_truths: tuple[Any, ...]
    region: Any = None
    external_masks: Mapping[str, Any] = field(default_factory=dict)
    group: Hashable | None = None
    label_options: Mapping[str, Any] = field(default_factory=dict)
    channel_axis: ChannelAxis = "auto"
    task: Task = "binary"
    class_numbering: ClassNumbering | None = None
    stack_axis: StackAxis | None = None

    @property
    def paths(self) -> list[Path]:
        inputs = (self.image, *self.ground_truths, self.region, *self.external_masks.values())
        items = (item.mask if isinstance(item, MaskPart) else item for item in inputs)
        return [item for item in items if isinstance(item, Path)]

    def load_sample(self) -> Sample:
        return self.build_sample(*self.open_image())

    def load_image(self) -> Image:
        return self._resolve_axes(self.open_image()[0])

    def open_image(self) -> tuple[Image, MaskReader]:
        """Return the image, and a function that reads masks with its shape."""
        if isinstance(self.image, Path):
            image = read_image(self.image, image=self.image_index, channel_axis=self.channel_axis)
        else:
            image = replace(as_image(self.image, channel_axis=self.channel_axis), name=self.name)

        def read_mask(mask: Any, options: Mapping[str, Any]) -> list[LabelImage]:
            if not isinstance(mask, MaskPart):
                return self._read_labels(mask, image, options)
            if not mask.is_stack:
                return read_label_images(mask.mask, like=image, image=mask.index, **options)
            stacks = self._read_labels(mask.mask, (mask.count, *image.spatial_shape), options)
            return [stack.get_subimage((mask.index,)) for stack in stacks]

        return image, read_mask

    def build_sample(self, image: Image, read_mask: MaskReader) -> Sample:
        image = self._resolve_axes(image)
        if len(get_spatial_axes(image.axes)) > 3:
            raise InputError(
                f"It is a series of stacks of shape {image.spatial_shape} with no time axis. "
                "Save it with the axes TZYX, or save each stack as its own file."
            )
        options = self._add_task_kind(self.label_options)
        annotations = [
            self._align_labels(annotation, image)
            for mask in self.ground_truths
            for annotation in read_mask(mask, options)
        ]
        if self.task != "classes" and any(lacks_background(item.labels) for item in annotations):
            raise InputError("Its ground truth has no 0. Set the background value.", parameter="background")
        region = None if self.region is None else self._read_region(read_mask)
        ground_truth = GroundTruth(tuple(annotations), region)
        if ground_truth.region is not None and not ground_truth.region.any():
            raise InputError("Its annotated region is empty. Mark the pixels that were annotated.")
        return Sample(image, ground_truth, tuple(note for item in annotations for note in item.notes))

    def read_external_mask(self, tool: str, image: Image, read_mask: MaskReader) -> LabelImage:
        """Return the labels of ``tool``. Options that name the ground truth's classes do not apply."""
        if self.external_masks[tool] is None:
            raise InputError("It has no mask for this image.")
        options = self._add_task_kind(self._select_label_options("fit", "cutoff", "fallback_background"))
        if self.class_numbering and self.class_numbering.has_white_class:
            options = {**options, "background": 0}
        return self._align_labels(read_mask(self.external_masks[tool], options)[0], image)

    def _read_labels(self, mask: Any, like: Image | Shape, options: Mapping[str, Any]) -> list[LabelImage]:
        if isinstance(mask, Path):
            return read_label_images(mask, like=like, **options)
        return [interpret_mask(mask, like=like, name=f"The mask of {self.name}", **options)]

    def _read_region(self, read_mask: MaskReader) -> Mask:
        labels = read_mask(self.region, self._select_label_options("fit"))[0]
        # Polygons of QuPath's region class are read as a region that contains no objects.
        return labels.foreground if labels.region is None or labels.labels.any() else labels.region

    def _align_labels(self, labels: LabelImage, image: Image) -> LabelImage:
        """Give ``labels`` the spacing and axes of ``image`` and the class numbering of the study."""
        labels = replace(labels, spacing=image.spacing, axes=self._resolve_axes(image).axes)
        return self.class_numbering.convert_labels(labels) if self.class_numbering else labels

    def _resolve_axes(self, image: Image) -> Image:
        return (
            replace(image, axes=f"{self.stack_axis}YX") if self.stack_axis and image.axes == "QYX" else image
        )

    def _add_task_kind(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"kind": "classes", **options} if self.task == "classes" else options

    def _select_label_options(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.label_options.items() if name in names}


def compute_image_key(image: Image) -> str:
    """Return a hash of the content of ``image``, independent of its file name."""
    return compute_key(image.pixels, image.channels, image.spacing)


def make_spatial_folds(ground_truth: GroundTruth, *, is_single_image: bool) -> list[SpatialFold]:
    """Return strips with equal foreground area if ``is_single_image``, and otherwise the entire image."""
    if not is_single_image:
        return [(slice(None),)]
    return split_into_strips(ground_truth.consensus.foreground, ground_truth.region)


def select_annotated_pixels(array: Array, region: Mask | None) -> Array:
    """Return the elements of ``array`` inside ``region`` (all if it is None) as a flat array."""
    return array.ravel() if region is None else array[region]
