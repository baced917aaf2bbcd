"""The `LabelImage` type, which every mask reader and every segmentation step returns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .._utils.errors import InputError, make_unknown_name_error
from .._utils.types import Array, Mask, Shape, Spacing
from ..options import ClassKey, LabelKind
from .image import (
    Image,
    LeadingIndex,
    apply_exif_orientation,
    as_image,
    get_subimage_axes,
    has_frame_axis,
    iter_frame_indices,
    resolve_axes,
    trim_spacing,
    undo_exif_orientation,
)
from .label_array import Color, LabelArray, complete_label_mapping, match_class_labels
from .label_runs import RunLengthLabels, find_unique_labels

_MAX_FORMATTED_LABELS = 8


@dataclass(frozen=True, eq=False)
class LabelImage:
    """Labels and their metadata. ``np.asarray(label_image)`` returns the labels.

    Attributes
    ----------
    labels
        Integers with 0 for the background, or booleans for a binary mask.
    kind
        What the labels represent: "binary", "instances", "classes" or "regions".
    region
        The pixels that are annotated and not ignored. None means all pixels.
    notes
        Messages for the user about how the stored values were converted.
    class_names
        The name of each label that has one.
    spacing
        The pixel size in µm, as in `Image`. None if unknown.
    axes
        The type of each axis, as in `Image`.
    class_colors
        The RGB color of each named label of a color-coded mask.
    """

    labels: Array
    kind: LabelKind
    region: Mask | None = None
    notes: tuple[str, ...] = ()
    class_names: Mapping[int, str] = field(default_factory=dict)
    spacing: Spacing | None = None
    axes: str = ""
    class_colors: Mapping[int, Color] = field(default_factory=dict, kw_only=True)

    def __post_init__(self) -> None:
        axes = resolve_axes(self.axes, np.ndim(self.labels), self.spacing)
        object.__setattr__(self, "axes", axes)
        object.__setattr__(self, "spacing", trim_spacing(self.spacing, axes))
        if self.class_colors:
            colors = {label: rgb for label, rgb in self.class_colors.items() if label in self.class_names}
            object.__setattr__(self, "class_colors", colors)

    @classmethod
    def from_image(
        cls,
        labels: Array,
        kind: LabelKind,
        image: Image | LabelImage,
        *,
        class_names: Mapping[int, str] | None = None,
    ) -> LabelImage:
        """Return ``labels`` with the axes and spacing of ``image``."""
        return cls(labels, kind, class_names=class_names or {}, spacing=image.spacing, axes=image.axes)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.labels, dtype=dtype, copy=copy)

    @cached_property
    def foreground(self) -> Mask:
        """The non-zero pixels. Boolean labels are returned without a copy."""
        return self.labels if self.labels.dtype == np.bool_ else self.labels != 0

    def to_array(self) -> Array:
        """Return ``labels``, as a `LabelArray` if there are class names or a time axis to keep."""
        if self.class_names or has_frame_axis(self.axes):
            return LabelArray(self.labels, self.kind, self.class_names, self.class_colors, self.axes)
        return self.labels

    def restore_metadata(self, source: Any) -> LabelImage:
        """Return this label image with the classes and axes of ``source``, if that is a `LabelArray`."""
        if not isinstance(source, LabelArray):
            return self
        axes = source.axes if len(source.axes) == self.labels.ndim else self.axes
        if not source.class_names:
            return replace(self, axes=axes)
        return replace(
            self,
            kind=source.kind,
            class_names=source.class_names,
            class_colors=source.class_colors,
            axes=axes,
        )

    def append_notes(self, *notes: str) -> LabelImage:
        return replace(self, notes=(*self.notes, *notes))

    def get_subimage(self, index: LeadingIndex) -> LabelImage:
        """Return a view of the plane or volume at ``index`` along the leading axes."""
        region = None if self.region is None else self.region[index]
        axes = get_subimage_axes(self.axes, index)
        return replace(self, labels=self.labels[index], region=region, axes=axes)

    def iter_frames(self) -> Iterator[LabelImage]:
        """Yield a view of each frame along T; without a T axis, the whole label image."""
        return map(self.get_subimage, iter_frame_indices(self.axes, self.labels.shape))

    def match_classes(self, reference: LabelImage) -> LabelImage:
        """Renumber the classes so that each has its label in ``reference``, matching by color or name.

        A class that ``reference`` lacks keeps its label if that is free. The result names the classes of both
        label images. If either has no class names, labels are unchanged, except that the gray classes of a
        color-coded mask match the values of a grayscale mask.
        """
        names, colors = self._get_classes(reference)
        reference_names, reference_colors = reference._get_classes(self)
        if not (names and reference_names) or self.labels.dtype == np.bool_:
            return self
        if (names, colors) == (reference_names, reference_colors):
            return self
        runs = RunLengthLabels(self.labels)
        values = runs.values.tolist()
        matches = match_class_labels(names, colors, reference_names, reference_colors)
        mapping = complete_label_mapping(matches, {*values, *names} - {0}, set(reference_names))
        new_values = [mapping.get(value, 0) for value in values]
        labels = self.labels
        if new_values != values:
            dtype = np.promote_types(labels.dtype, np.min_scalar_type(max(new_values)))
            labels = runs.map_values(np.array(new_values, dtype))
        merged_names = {mapping[label]: name for label, name in names.items()} | dict(reference_names)
        merged_colors = {mapping[label]: rgb for label, rgb in colors.items()} | dict(reference_colors)
        return replace(self, labels=labels, class_names=merged_names, class_colors=merged_colors)

    def _get_classes(self, other: LabelImage) -> tuple[Mapping[int, str], Mapping[int, Color]]:
        """Return the class names and colors to match against ``other``."""
        # A color-coded mask whose classes are all gray is decoded as grayscale, without names.
        gray_labels = [label for label, rgb in other.class_colors.items() if len(set(rgb)) == 1 and rgb[0]]
        if self.class_names or not gray_labels:
            return self.class_names, self.class_colors
        values = set(find_unique_labels(self.labels).tolist())
        other_labels = {
            other.class_colors[label][0]: label
            for label in gray_labels
            if other.class_colors[label][0] in values
        }
        return (
            {value: other.class_names[label] for value, label in other_labels.items()},
            {value: other.class_colors[label] for value, label in other_labels.items()},
        )


def match_all_classes(label_images: Iterable[LabelImage]) -> list[LabelImage]:
    """Renumber ``label_images`` so that each class has one label in all; the first keeps its labels."""
    matched: list[LabelImage] = []
    reference = None
    for label_image in label_images:
        matched.append(label_image if reference is None else label_image.match_classes(reference))
        if reference is None or matched[-1].class_names:
            reference = matched[-1]
    if reference is None:
        return matched
    return [
        replace(label_image, class_names=reference.class_names, class_colors=reference.class_colors)
        if label_image.class_names
        else label_image
        for label_image in matched
    ]


def format_labels(labels: Array, class_names: Mapping[int, str] | None = None) -> str:
    """Return the first unique ``labels`` for a message, by their ``class_names`` where they have one."""
    values = find_unique_labels(labels).tolist() if labels.size else []
    names = [(class_names or {}).get(value, str(int(value))) for value in values[:_MAX_FORMATTED_LABELS]]
    return (", ".join(names) or "none") + (", …" if len(values) > len(names) else "")


def as_class_keys(option: ClassKey | tuple[ClassKey, ...] | None) -> tuple[ClassKey, ...]:
    """Return the value of a class option, such as ``target``, as a tuple."""
    return () if option is None else option if isinstance(option, tuple) else (option,)


def find_class_label(key: ClassKey, class_names: Mapping[int, str]) -> int | None:
    """Return the label for a class name or value ``key``, or None for a name not in ``class_names``."""
    for label, class_name in class_names.items():
        if class_name.casefold() == str(key).casefold():
            return label
    return int(key) if str(key).removeprefix("-").isdecimal() else None


def require_class_label(key: ClassKey, class_names: Mapping[int, str], name: str) -> int:
    """Like `find_class_label`, but an unknown class raises an `InputError` about the mask ``name``."""
    label = find_class_label(key, class_names)
    if label is None:
        raise InputError(
            make_unknown_name_error("class", key, class_names.values()).message.add_prefix(f"{name}: ")
        )
    return label


def infer_spatial_shape(like: Any) -> Shape:
    """Return the shape of a mask for ``like``: an image, a label image, an array or a shape."""
    if isinstance(like, tuple):
        shape = tuple(int(size) for size in like)
        # A last axis of 3 or 4 holds colors, unless the other axes are short enough to be those of a stack.
        return shape[:-1] if len(shape) == 3 and shape[-1] in (3, 4) and min(shape[:2]) > 8 else shape
    if isinstance(like, Image):
        return like.spatial_shape
    if isinstance(like, LabelImage):
        return like.labels.shape
    if not hasattr(like, "shape"):
        return as_image(like).spatial_shape
    shape = tuple(like.shape)
    return shape[:-1] if len(shape) == 3 and shape[-1] in (1, 3, 4) and not get_axes(like) else shape


def get_axes(source: Any) -> str:
    """Return the axes of an `Image`, a `LabelImage` or a `LabelArray`, and "" for any other ``source``."""
    return source.axes if isinstance(source, Image | LabelImage | LabelArray) else ""


def fit_labels_to_image(label_image: LabelImage, like: Any, fit: str | None, name: str) -> LabelImage:
    """Like `fit_labels_to_shape`, and take the axes of ``like`` if it has any.

    Labels that fit an `Image` only in its EXIF orientation are rotated to the order of its pixels.
    """
    if isinstance(like, Image) and _has_upright_shape(label_image.labels.shape, like, fit):
        upright = fit_labels_to_shape(label_image, get_upright_shape(like), fit, name)
        labels, region = upright.labels, upright.region
        if region is not None:
            region = np.ascontiguousarray(undo_exif_orientation(region, like.exif_orientation))
        labels = np.ascontiguousarray(undo_exif_orientation(labels, like.exif_orientation))
        note = f"{name} fits only the upright image, so it was rotated to the stored pixel order."
        return replace(upright, labels=labels, region=region, spacing=None).append_notes(note)
    label_image = fit_labels_to_shape(label_image, infer_spatial_shape(like), fit, name)
    return replace(label_image, axes=get_axes(like) or label_image.axes)


def get_upright_shape(image: Image) -> Shape:
    """Return the shape of the plane ``image`` after its EXIF orientation is applied; a stack's own shape."""
    shape = image.spatial_shape
    if len(shape) != 2:
        return shape
    return apply_exif_orientation(image.pixels, image.exif_orientation).shape[:2]


def _has_upright_shape(shape: Shape, image: Image, fit: str | None) -> bool:
    """Return whether a mask of ``shape`` fits ``image`` when that is upright, and not as it is stored."""
    upright_shape = get_upright_shape(image)
    if upright_shape == image.spatial_shape or len(shape) != 2:
        return False
    is_same_format = (shape[0] - shape[1]) * (
        upright_shape[0] - upright_shape[1]
    ) > 0  # portrait or landscape
    return shape == upright_shape or (fit is not None and is_same_format)


def match_singleton_axes(label_image: LabelImage, shape: Shape) -> LabelImage:
    """Return ``label_image`` with ``shape`` if it differs only by extra or missing axes of length 1."""
    labels, region = label_image.labels, label_image.region
    if labels.ndim == len(shape) or labels.squeeze().shape != tuple(size for size in shape if size != 1):
        return label_image
    region = None if region is None else region.reshape(shape)
    return replace(label_image, labels=labels.reshape(shape), region=region, axes="")


def fit_labels_to_shape(label_image: LabelImage, shape: Shape, fit: str | None, name: str) -> LabelImage:
    """Return ``label_image`` with ``shape``. ``fit`` is "crop", "resize", or None to reject a mismatch."""
    label_image = match_singleton_axes(label_image, shape)
    labels, region = label_image.labels, label_image.region
    if labels.shape == shape:
        return label_image
    if fit is None or labels.ndim != len(shape):
        raise _make_shape_mismatch_error(name, labels.shape, shape)
    change = f"from {_format_shape(labels.shape)} to {_format_shape(shape)}"
    if fit == "resize":
        sizes = zip(shape, labels.shape, strict=True)
        indices = np.ix_(
            *(compute_nearest_indices(0, size, size, source_size) for size, source_size in sizes)
        )
        labels, region = labels[indices], None if region is None else region[indices]
        note = f"{name} was resized {change}."
    else:
        # Padded pixels are not annotated, so they must not count as background.
        region = _crop_or_pad(np.ones(labels.shape, bool) if region is None else region, shape)
        labels, region = _crop_or_pad(labels, shape), None if region.all() else region
        note = f"{name} was cropped {change}, keeping its top left corner."
    return replace(label_image, labels=labels, region=region, spacing=None).append_notes(note)


def compute_nearest_indices(start: int, stop: int, size: int, source_size: int) -> Array:
    """Return the nearest source index of pixels ``start:stop`` on an axis resized to ``size``."""
    return (2 * np.arange(start, stop, dtype=np.int64) + 1) * source_size // (2 * size)


def _crop_or_pad(values: Array, shape: Shape) -> Array:
    overlap = tuple(map(slice, map(min, values.shape, shape, strict=True)))
    result = np.zeros(shape, values.dtype)
    result[overlap] = values[overlap]
    return result


def _make_shape_mismatch_error(name: str, shape: Shape, image_shape: Shape) -> InputError:
    mismatch = f"{name} is {_format_shape(shape)} but its image is {_format_shape(image_shape)}."
    if len(shape) != len(image_shape):
        return InputError(f"{mismatch} Give one mask plane for each plane of the image.")
    if shape == image_shape[::-1]:
        return InputError(f"{mismatch} One of them is rotated by 90°: save both in the same orientation.")
    return InputError(f'{mismatch} If they belong together, choose "crop" or "resize".', parameter="fit")


def _format_shape(shape: Shape) -> str:
    return "×".join(map(str, shape))
