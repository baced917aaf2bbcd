"""Conversion of the directories, sequences or mappings passed to `study` into one source per sample."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.errors import InputError
from ..image.image import Image
from ..io.files import get_stem
from ..io.formats import is_zarr
from ..io.labels import resolve_shared_background
from ..options import ChannelAxis, StackAxis, Task
from .dataset import SampleSource
from .pairing import MultiImageFile, format_sample_name, open_multi_image_file, pair_directories

_NO_MASK_MESSAGE = "It has no mask."
_NO_IMAGE_MESSAGE = "It has no image."
_NO_REGION_MESSAGE = "It has no region file. Add one, so that unannotated pixels do not count as background."


@dataclass
class SourceCollection:
    """The usable ``sources``, and the reason for each name that is ``unusable`` or ``unpaired``."""

    sources: list[SampleSource] = field(default_factory=list)
    unusable: dict[str, str] = field(default_factory=dict)
    unpaired: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class _ImageItem:
    """An array or a file named ``file_name``, or the image at ``index`` in a multi-image ``file``."""

    file_name: str
    image: Any
    file: MultiImageFile | None = None
    index: int | None = None

    @property
    def name(self) -> str:
        if self.file is None or self.index is None:
            return self.file_name
        return format_sample_name(self.file_name, self.file.entries[self.index])

    def select_masks(self, masks_by_name: Mapping[str, Any]) -> tuple[Any, ...]:
        """Return one mask per annotator: those for this image, or else its part of those for its file."""
        value = masks_by_name.get(self.name, masks_by_name.get(self.file_name))
        masks = [] if value is None else list(map(_make_path_absolute, _list_annotator_masks(value)))
        if self.file is not None and self.index is not None and self.name not in masks_by_name:
            masks = [self.file.select_mask(mask, self.index) for mask in masks]
        return tuple(mask for mask in masks if mask is not None)

    def select_mask(self, masks_by_name: Mapping[str, Any]) -> Any:
        return next(iter(self.select_masks(masks_by_name)), None)


@dataclass(frozen=True, kw_only=True)
class StudyInputs:
    """The arguments of `study` that specify its input data."""

    images: Any
    ground_truths: Any
    regions: Any
    groups: Any
    external_masks: Mapping[str, Any]
    match: str | None
    channel_axis: ChannelAxis

    def collect_sources(
        self, task: Task, label_options: Mapping[str, Any], stack_axis: StackAxis | None
    ) -> SourceCollection:
        """Align all inputs by image. The arguments become fields of every source."""
        collection = SourceCollection()
        if _is_directory(self.images):
            images, ground_truths, collection.unpaired = self._pair_files()
        else:
            images = _assign_image_names(self.images, is_single_image=self._is_single_pair)
            ground_truths = self._align_with_images(images, self.ground_truths, "ground truths")
        regions = self._align_with_images(images, self.regions, "regions")
        external_masks = {
            tool: self._align_with_images(images, masks, f"masks of {tool}")
            for tool, masks in self.external_masks.items()
        }
        items = [item for name, image in images.items() for item in _list_image_items(name, image)]
        groups = _resolve_groups(items, self.groups)
        # Classes are matched by value, so in that task other tools' masks do not decide the background.
        compared_masks = [ground_truths, *([] if task == "classes" else external_masks.values())]
        label_options = resolve_shared_background(
            label_options,
            (
                mask
                for masks in compared_masks
                for item in masks.values()
                for mask in _list_annotator_masks(item)
            ),
        )
        for item in items:
            try:
                masks, region = item.select_masks(ground_truths), item.select_mask(regions)
                tool_masks = {tool: item.select_mask(masks) for tool, masks in external_masks.items()}
            except InputError as error:
                collection.unusable[item.file_name] = error.message
                continue
            if not masks:
                collection.unpaired[item.name] = _NO_MASK_MESSAGE
            elif _is_directory(self.regions) and region is None:
                collection.unusable[item.name] = _NO_REGION_MESSAGE
            else:
                source = SampleSource(
                    name=item.name,
                    image=item.image,
                    image_index=item.index,
                    ground_truths=masks,
                    region=region,
                    external_masks=tool_masks,
                    group=groups.get(item.name),
                    label_options=label_options,
                    channel_axis=self.channel_axis,
                    stack_axis=stack_axis,
                    task=task,
                )
                collection.sources.append(source)
        return collection

    @property
    def _is_single_pair(self) -> bool:
        if isinstance(self.images, Image | str | PathLike):
            return True
        ground_truth_ndim = getattr(self.ground_truths, "ndim", None)
        return hasattr(self.images, "ndim") and 2 in (self.images.ndim, ground_truth_ndim)

    def _pair_files(self) -> tuple[dict[str, Path], dict[str, Path], dict[str, str]]:
        """Return the image paths and mask paths by sample name, and the reason for each unpaired file."""
        if not _is_path(self.ground_truths):
            raise InputError("The images are a directory, so the ground truths must be a directory too.")
        pairing = pair_directories(self.images, self.ground_truths, match=self.match)
        return (
            {get_stem(pair.image): pair.image for pair in pairing.pairs},
            {pair.name: pair.mask for pair in pairing.pairs},
            {path.name: _NO_MASK_MESSAGE for path in pairing.unpaired_images}
            | {path.name: _NO_IMAGE_MESSAGE for path in pairing.unpaired_masks},
        )

    def _align_with_images(self, images: dict[str, Any], argument: Any, plural_noun: str) -> dict[str, Any]:
        """Return the item of ``argument`` for each image, matched by key, file name or position."""
        if argument is None:
            return {}
        if isinstance(argument, Mapping):
            return {str(name): item for name, item in argument.items()}
        if _is_path(argument) and _is_directory(self.images):
            pairs = pair_directories(self.images, argument, match=self.match).pairs
            return {pair.name: pair.mask for pair in pairs}
        if self._is_single_pair and not _is_directory(self.images):
            return dict.fromkeys(images, argument)
        if _is_path(argument):
            raise InputError(
                f"The images are a sequence, so the {plural_noun} must be a sequence too, not {argument}."
            )
        return dict(zip(images, _as_checked_list(argument, len(images), plural_noun), strict=True))


def _assign_image_names(images: Any, *, is_single_image: bool) -> dict[str, Any]:
    """Return ``images`` by unique name: the mapping key, else the file stem, else a sequence number."""
    if isinstance(images, Mapping):
        names, items = [str(name) for name in images], list(images.values())
    else:
        if _is_path(images) and not Path(images).exists():
            raise InputError(f"There is no directory or file {images}. Check the path.")
        items = [images] if is_single_image else _as_checked_list(images, None, "images")
        digit_count = len(str(len(items)))
        names = [
            _get_image_name(item) or f"image_{number:0{digit_count}}" for number, item in enumerate(items, 1)
        ]
    if not items:
        raise InputError("There are no images. Pass a directory, or a sequence of arrays or paths.")
    name_counts = Counter(names)
    unique_names = [
        name if name_counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)
    ]
    return dict(zip(unique_names, items, strict=True))


def _list_image_items(name: str, image: Any) -> list[_ImageItem]:
    image = _make_path_absolute(image)
    if file := open_multi_image_file(image):
        return [_ImageItem(name, image, file, entry.index) for entry in file.entries]
    return [_ImageItem(name, image)]


def _get_image_name(image: Any) -> str:
    if _is_path(image):
        return get_stem(Path(image))
    return image.name if isinstance(image, Image) else ""


def _resolve_groups(items: list[_ImageItem], groups: Any) -> dict[str, Hashable]:
    """Return the group of each item's name, from a regular expression, a mapping or a sequence."""
    if groups is None:
        return {}
    names, file_names = [item.name for item in items], list(dict.fromkeys(item.file_name for item in items))
    group_by_name: dict[str, Hashable]
    if isinstance(groups, str):
        try:
            matches = {name: re.search(groups, name) for name in names}
        except re.error as error:
            raise InputError(
                f"{groups!r} is not a regular expression: {error}.", parameter="groups"
            ) from None
        group_by_name = {name: match.groups() or match[0] for name, match in matches.items() if match}
    elif isinstance(groups, Mapping):
        group_by_name = {str(name): group for name, group in groups.items()}
    else:
        group_by_name = dict(
            zip(file_names, _as_checked_list(groups, len(file_names), "groups"), strict=True)
        )
    inherited_groups = {
        item.name: group_by_name[item.file_name] for item in items if item.file_name in group_by_name
    }
    group_by_name = inherited_groups | group_by_name
    if ungrouped_names := [name for name in names if name not in group_by_name]:
        raise InputError(
            f"There is no group for the image {ungrouped_names[0]!r}. Every image needs one.",
            parameter="groups",
        )
    return group_by_name


def _as_checked_list(argument: Any, image_count: int | None, plural_noun: str) -> list[Any]:
    """Return ``argument`` as a list, whose length must equal ``image_count`` unless that is None."""
    if not isinstance(argument, Iterable):
        raise InputError(
            f"The {plural_noun} must be a directory or a sequence, not {type(argument).__name__}."
        )
    items = list(argument)
    if image_count not in (None, len(items)):
        raise InputError(
            f"There are {image_count} images but {len(items)} {plural_noun}. Pass one per image."
        )
    return items


def _list_annotator_masks(ground_truth: Any) -> list[Any]:
    has_several_annotators = (
        isinstance(ground_truth, list | tuple)
        and ground_truth
        and (_is_path(ground_truth[0]) or np.ndim(ground_truth[0]) >= 2)
    )
    return list(ground_truth) if has_several_annotators else [ground_truth]


def _make_path_absolute(item: Any) -> Any:
    return Path(item).absolute() if _is_path(item) else item


def _is_path(item: Any) -> bool:
    return isinstance(item, str | PathLike)


def _is_directory(item: Any) -> bool:
    return _is_path(item) and Path(item).is_dir() and not is_zarr(Path(item))
