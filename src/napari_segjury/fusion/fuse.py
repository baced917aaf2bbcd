"""`fuse` and `agreement_map`: the consensus of several masks, and where they disagree."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from types import MappingProxyType
from typing import Any, Literal, Self

import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array
from ..image.image import LeadingIndex, has_frame_axis, iter_frame_indices
from ..image.label_image import LabelImage, format_labels, match_all_classes
from ..image.label_runs import find_unique_labels
from ..metrics.label_mapping import (
    MAX_CLASS_MASK_VALUES,
    MAX_CLASSES,
    as_label_image,
    find_label_set,
    is_binary,
    is_boolean_plane,
    is_class_mask,
    label_instances,
    lacks_background,
)
from ..options import FusionMethod, FusionModeOption, FusionOptions, LabelKind
from .instance_alignment import align_instance_labels, match_instances, restore_input_labels
from .majority import count_foreground_votes, count_matching_votes, fuse_binary_majority, fuse_label_majority
from .staple import fuse_binary_staple, fuse_label_staple

FusionMode = Literal["foreground", "classes", "objects"]

_MIN_MEAN_OBJECT_AREA = 4

PRESETS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "SEM": ("GC_RD", "GC_FH", "MS"),
        "UV": ("MS", "GC_FH", "MNC_GRAY"),
        "VIS": ("MS", "MNC_RGB", "KM_RGB"),
    }
)
"""The voters of Beneš & Zitová (2015) for paint cross-sections in electron, UV and light microscopy."""


def infer_fusion_mode(masks: Sequence[Array], axes: str) -> FusionMode:
    """Return "foreground" for binary ``masks``, "objects" if labels differ for one object, else "classes"."""
    if any(mask.dtype == bool for mask in masks):
        return "foreground"
    multilabel_masks = [mask for mask in masks if not is_binary(mask)]
    if not multilabel_masks:
        return "foreground"
    frames = list(iter_frame_indices(axes, masks[0].shape))
    label_sets = [find_label_set(mask) - {0} for mask in masks]
    multilabel_values = set().union(*(labels for labels in label_sets if len(labels) > 1))
    are_instances = all(_holds_in_most_frames(_is_instance_mask, mask, frames) for mask in multilabel_masks)
    for mask, labels in zip(masks, label_sets, strict=True):
        # A single value can be a class of the other masks, but not one object with many components.
        if len(labels) == 1 and (
            not labels <= multilabel_values
            or (are_instances and _holds_in_most_frames(is_class_mask, mask, frames))
        ):
            return "foreground"
    if are_instances and any(
        not np.array_equal(*match_instances(first[frame], second[frame]))
        for first, second in pairwise(multilabel_masks)
        for frame in frames
    ):
        return "objects"
    return "classes"


def _holds_in_most_frames(
    predicate: Callable[[Array], bool], mask: Array, frames: list[LeadingIndex]
) -> bool:
    """Return whether ``predicate`` is true for more than half of the non-empty ``frames`` of ``mask``."""
    results = [predicate(mask[frame]) for frame in frames if len(frames) == 1 or mask[frame].any()]
    return 2 * sum(results) > len(results)


def _is_instance_mask(labels: Array) -> bool:
    area, label_count = np.count_nonzero(labels), np.count_nonzero(find_unique_labels(labels))
    if area < _MIN_MEAN_OBJECT_AREA * label_count:
        return False
    return bool(label_count > MAX_CLASS_MASK_VALUES or (area < labels.size and not is_class_mask(labels)))


_LABEL_KINDS: Mapping[FusionMode, LabelKind] = {
    "foreground": "binary",
    "classes": "classes",
    "objects": "instances",
}


def fuse(masks: Any, *, method: FusionMethod = "majority", mode: FusionModeOption = "auto") -> Array:
    """Combine several masks into one.

    Parameters
    ----------
    masks
        A sequence or a mapping of masks of one shape.
    method
        "majority": a label needs more than half of the votes, and otherwise the pixel is background.
        "staple": each mask is weighted by its estimated reliability (Warfield et al. 2004).
    mode
        What is voted on. "foreground": whether a pixel is non-zero. "classes": its class, matched by name or
        color where the masks have those. "objects": its object, matched across the masks by overlap within
        each frame. "auto" selects "foreground" if any mask is binary, "objects" if the masks label the same
        objects differently, and otherwise "classes".

    Returns
    -------
    numpy.ndarray
        Booleans for the foreground, and otherwise labels. STAPLE of objects gives their foreground.

    Examples
    --------
    >>> fuse([[[1, 1, 0]], [[255, 0, 0]], [[0, 1, 1]]]).tolist()
    [[True, True, False]]
    """
    # Building a FusionInput takes a third as long as the vote of three 1024² masks.
    if method == "majority" and mode in ("auto", "foreground") and _are_equal_boolean_planes(masks):
        return fuse_binary_majority(masks)
    return compute_consensus(FusionInput.from_masks(masks, mode, method), method)


def agreement_map(masks: Any, *, mode: FusionModeOption = "auto") -> Array:
    """Return, for each pixel, the fraction of the masks that give its most frequent label.

    It is 1 where all agree, on the foreground or on the background, and 2/3 where one of three differs.
    ``masks`` and ``mode`` are as for `fuse`. The result is float32.
    """
    fusion_input = FusionInput.from_masks(masks, mode)
    return np.divide(compute_modal_count(fusion_input), len(fusion_input.masks), dtype=np.float32)


@dataclass(frozen=True)
class FusionInput:
    """Validated input masks.

    Attributes
    ----------
    masks
        Labels of one shape. Unless ``mode`` is "foreground", they also have one dtype.
    template
        The axes, spacing and class names of the result.
    """

    mode: FusionMode
    masks: list[Array]
    template: LabelImage

    @classmethod
    def from_masks(cls, masks: Any, mode: str = "auto", method: str = "majority") -> Self:
        """Validate the arguments of `fuse`, and resolve the ``mode`` "auto"."""
        options = _validate_options(str(mode), str(method))
        label_images = as_input_masks(masks, exact=mode == "objects")
        if mode in ("auto", "classes") and any(label_image.class_names for label_image in label_images):
            label_images = match_all_classes(label_images)
        axes = max((label_image.axes for label_image in label_images), key=has_frame_axis)
        arrays = [label_image.labels for label_image in label_images]

        resolved_mode = infer_fusion_mode(arrays, axes) if options.mode == "auto" else options.mode
        if method == "staple" and not _is_supported_by_staple(resolved_mode, arrays):
            if mode != "auto":
                raise InputError(
                    f"STAPLE fuses the foreground or up to {MAX_CLASSES} classes. Fuse objects by majority."
                )
            resolved_mode = "foreground"
        if resolved_mode == "foreground":
            _check_backgrounds(arrays)
        elif resolved_mode == "objects":
            arrays = _cast_to_common_dtype([label_instances(labels, "instances", axes) for labels in arrays])
        else:
            arrays = _cast_to_common_dtype(arrays)

        spacing = next((label_image.spacing for label_image in label_images if label_image.spacing), None)
        template = LabelImage(arrays[0], _LABEL_KINDS[resolved_mode], spacing=spacing, axes=axes)
        if resolved_mode == "classes":
            named = max(label_images, key=lambda label_image: len(label_image.class_names))
            template = replace(template, class_names=named.class_names, class_colors=named.class_colors)
        return cls(resolved_mode, arrays, template)

    def align_labels(self) -> list[Array]:
        """Return ``masks`` relabeled so that equal labels denote the same class or object."""
        return align_instance_labels(self.masks) if self.mode == "objects" else self.masks


def fuse_label_images(fusion_input: FusionInput, method: str = "majority") -> LabelImage:
    """Return the consensus of ``fusion_input``, which must have been validated for ``method``."""
    masks, mode = fusion_input.masks, fusion_input.mode
    if method == "staple":
        fused = fuse_label_staple(masks) if mode == "classes" else fuse_binary_staple(masks)
    elif mode == "foreground":
        fused = fuse_binary_majority(masks)
    else:
        fused = fuse_label_majority(fusion_input.align_labels())
    if mode == "objects":
        fused = restore_input_labels(fused, masks)
    return replace(fusion_input.template, labels=fused)


def compute_consensus(fusion_input: FusionInput, method: str) -> Array:
    """Return `fuse_label_images` as an array that keeps the class names and the time axis."""
    return fuse_label_images(fusion_input, method).to_array()


def compute_modal_count(fusion_input: FusionInput) -> Array:
    """Return the number of masks that give each pixel's most frequent label, keeping the time axis."""
    masks = fusion_input.align_labels()
    if fusion_input.mode == "foreground":
        votes = count_foreground_votes(masks)
        modal_count = np.maximum(votes, len(masks) - votes)
    else:
        modal_count = np.ones(masks[0].shape, np.min_scalar_type(len(masks)))
        for index, mask in enumerate(masks[:-1]):
            np.maximum(modal_count, count_matching_votes(mask, masks[index + 1 :]), out=modal_count)
    return LabelImage.from_image(modal_count, "classes", fusion_input.template).to_array()


def as_input_masks(masks: Any, *, exact: bool = False) -> list[LabelImage]:
    """Convert a sequence or a mapping of ``masks`` with `as_label_image`, and check their shapes."""
    if isinstance(masks, Mapping):
        named_masks = [(f"The mask {name!r}", mask) for name, mask in masks.items()]
    elif isinstance(masks, Iterable) and not isinstance(masks, str) and getattr(masks, "ndim", 3) > 2:
        named_masks = [(f"Mask {number}", mask) for number, mask in enumerate(masks, start=1)]
    else:
        raise InputError("Pass the masks together, as in fuse([mask_a, mask_b, mask_c]).")
    if not named_masks:
        raise InputError("There is no mask to fuse. Pass a list of masks.")
    label_images = [as_label_image(mask, name, exact=exact) for name, mask in named_masks]
    expected_shape = label_images[0].labels.shape
    for (name, _), label_image in zip(named_masks, label_images, strict=True):
        if label_image.labels.shape != expected_shape:
            raise InputError(
                f"{name} has shape {label_image.labels.shape}, but the first has shape {expected_shape}. "
                "All masks must be of the same image."
            )
    return label_images


def _are_equal_boolean_planes(masks: Any) -> bool:
    """Return whether ``masks`` is a non-empty list or tuple of boolean planes with one shape."""
    return (
        isinstance(masks, list | tuple)
        and all(map(is_boolean_plane, masks))
        and len({mask.shape for mask in masks}) == 1
    )


@cache
def _validate_options(mode: str, method: str) -> FusionOptions:
    return FusionOptions.from_fields(mode=mode, method=method)


def _is_supported_by_staple(mode: FusionMode, masks: Sequence[Array]) -> bool:
    if mode == "classes":
        return all(len(find_unique_labels(labels)) <= MAX_CLASSES for labels in masks)
    return mode == "foreground"


def _check_backgrounds(masks: Sequence[Array]) -> None:
    for number, labels in enumerate(masks, start=1):
        if lacks_background(labels):
            raise InputError(
                f"Mask {number} has no 0, so its background is unknown: it holds {format_labels(labels)}. "
                "Choose the mode 'classes', or specify the background value when the mask is read.",
                "background",
            )


def _cast_to_common_dtype(masks: Sequence[Array]) -> list[Array]:
    dtype = np.result_type(*{labels.dtype for labels in masks})
    # NumPy promotes int64 with uint64 to a float.
    return [labels.astype(np.uint64 if dtype.kind == "f" else dtype, copy=False) for labels in masks]
