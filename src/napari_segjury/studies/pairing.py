"""Pairing images with masks by file name, also for files that hold several images."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._utils.errors import InputError
from ..io.files import get_stem, list_directory
from ..io.formats import ANNOTATION_SUFFIXES, RASTER_SUFFIXES, is_annotation_file
from ..io.images import list_file_images, list_images, read_header
from ..io.metadata import ImageEntry, ImageHeader

_MASK_SUFFIXES = (*RASTER_SUFFIXES, *ANNOTATION_SUFFIXES, ".mat")
_MASK_KEYWORD_PATTERN = re.compile(r"mask|label|lbl|seg|truth|gt|annot|roi|binary|manual")
_IMAGE_KEYWORD_PATTERN = re.compile(r"[\W_]*(img|image|raw|input|original)s?[\W_]*")
# Stems are split only between complete numbers and words, so that "img1" is never a prefix of "img10".
_TOKEN_PATTERN = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_MIN_NUMERIC_AFFIX_FRACTION = 0.75

type _PathPairs = list[tuple[Path, Path]]
"""``(image, mask)`` candidates. A path may occur in several."""


class MaskPart(NamedTuple):
    """The mask of the image at ``index`` among ``count``, in the file or array ``mask`` that has all.

    It is a position along the first axis if ``is_stack``, and otherwise an image of that file.
    """

    mask: Any
    index: int  # type: ignore[assignment]  # shadows tuple.index
    count: int  # type: ignore[assignment]  # shadows tuple.count
    is_stack: bool


@dataclass(frozen=True, eq=False)
class MultiImageFile:
    """The file ``path``, which has at least two ``entries``."""

    path: Path
    entries: Sequence[ImageEntry]

    def select_mask(self, mask: Any, index: int) -> Any:
        """Return what belongs to the image ``index`` in ``mask``, which was given for the entire file.

        That is ``mask``, a `MaskPart` or None. Raise `InputError` if it cannot be determined.
        """
        count = len(self.entries)
        if isinstance(mask, Path) and (mask.suffix.lower() == ".mat" or is_annotation_file(mask)):
            if len({header.offset for header in self._headers}) == count:
                return mask  # the regions of a slide share one coordinate system
            raise self._make_ambiguity_error()
        if isinstance(mask, Path) and len(mask_entries := list_file_images(mask)) > 1:
            if len(mask_entries) != count:
                raise self._make_ambiguity_error()
            index_by_name = {entry.name: entry.index for entry in mask_entries}
            if index_by_name.keys() == {entry.name for entry in self.entries}:
                index = index_by_name[self.entries[index].name]
            return MaskPart(mask, index, count, is_stack=False)
        shape = _get_spatial_shape(read_header(mask)) if isinstance(mask, Path) else np.shape(mask)
        shapes = list(map(_get_spatial_shape, self._headers))
        if shapes.count(shape) == 1:
            return mask if shapes[index] == shape else None
        if shape not in shapes and len(set(shapes)) == 1:
            return MaskPart(mask, index, count, is_stack=True)
        raise self._make_ambiguity_error()

    @cached_property
    def _headers(self) -> list[ImageHeader]:
        return [read_header(self.path, entry.index) for entry in self.entries]

    def _make_ambiguity_error(self) -> InputError:
        return InputError(
            f"{self.path.name} has {len(self.entries)} images, and it is unclear to which its mask belongs. "
            "Save one mask per image, and add the image's name to the file name, as in "
            f"“{get_stem(self.path)}_{'_'.join(_split_words(self.entries[0].name))}”."
        )


def open_multi_image_file(image: Any) -> MultiImageFile | None:
    """Return None unless ``image`` is the path of a readable file with several images."""
    try:
        entries = list_file_images(image) if isinstance(image, Path) else []
    except InputError:  # Reading the sample reports it.
        return None
    return MultiImageFile(image, entries) if len(entries) > 1 else None


def format_sample_name(file_name: str, entry: ImageEntry) -> str:
    return f"{file_name} [{entry.name}]"


def find_image_stem(file_stem: str, entry: ImageEntry, mask_stems: Iterable[str]) -> str | None:
    """Return ``file_stem`` and the name of ``entry`` as they are joined in any of ``mask_stems``, or None."""
    words = map(re.escape, [file_stem, *(_split_words(entry.name) or [str(entry.index)])])
    pattern = re.compile(r"[\W_]+".join(words) + r"(?![^\W_])", re.IGNORECASE)
    return next((match[0] for stem in mask_stems if (match := pattern.search(stem))), None)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)


def _get_spatial_shape(header: ImageHeader) -> tuple[int, ...]:
    sizes = zip(header.axes, header.shape, strict=True)
    leading_shape = [size for axis, size in sizes if axis not in "YXCS" and size > 1]
    return *leading_shape, header.get_size("Y"), header.get_size("X")


class _Affix(NamedTuple):
    prefix: str = ""
    suffix: str = ""

    @property
    def text(self) -> str:
        return self.prefix + self.suffix

    def is_extension_of(self, other: _Affix) -> bool:
        return self != other and self.prefix.startswith(other.prefix) and self.suffix.endswith(other.suffix)


@dataclass(frozen=True)
class ImageMaskPair:
    """The paths of an image and its mask.

    ``name`` is the image's stem, or its `format_sample_name` if the mask is for one of the file's images.
    """

    name: str
    image: Path
    mask: Path


@dataclass(frozen=True)
class PairingResult:
    pairs: tuple[ImageMaskPair, ...]
    unpaired_images: tuple[Path, ...]
    unpaired_masks: tuple[Path, ...]


def pair_directories(
    image_directory: str | PathLike[str], mask_directory: str | PathLike[str], *, match: str | None = None
) -> PairingResult:
    """Pair each image in ``image_directory`` with its mask in ``mask_directory``, which may be the same.

    Stems are compared case-insensitively, ignoring a prefix or suffix that is common in a directory. If
    ``match``, a regular expression, is given, they are compared by its captured groups instead.
    """
    image_directory, mask_directory = Path(image_directory), Path(mask_directory)
    images, masks = list_images(image_directory), _list_masks(mask_directory, image_directory)
    if is_same_directory := image_directory.samefile(mask_directory):
        images, masks = _separate_images_and_masks(
            [image_directory / path.name for path in masks], images, match
        )
    images, aliases = _expand_multi_image_files(images, masks)
    pairs = _match_by_name(images, masks) if match is None else _match_by_pattern(images, masks, match)
    if not pairs:
        masks = masks or (images if is_same_directory else [])
        raise InputError(
            f"No image in {image_directory} ({_format_file_names(images)}) pairs with a mask "
            f"in {mask_directory} ({_format_file_names(masks)}). "
            "Give them the same names, or set a regular expression that captures their common part.",
            parameter="match",
        )
    _check_unique_matches(pairs, "masks")
    _check_unique_matches([(mask, image) for image, mask in pairs], "images")
    mask_by_image, paired_masks = dict(pairs), {mask for _, mask in pairs}
    return PairingResult(
        tuple(
            ImageMaskPair(*aliases.get(image, (get_stem(image), image)), mask_by_image[image])
            for image in images
            if image in mask_by_image
        ),
        tuple(image for image in images if image not in mask_by_image and image not in aliases),
        tuple(mask for mask in masks if mask not in paired_masks),
    )


def _expand_multi_image_files(
    images: list[Path], masks: list[Path]
) -> tuple[list[Path], dict[Path, tuple[str, Path]]]:
    """Replace each file whose images have their own ``masks`` with one fictitious path per such image.

    Also return the sample name and the real path for each fictitious path.
    """
    paths: list[Path] = []
    aliases: dict[Path, tuple[str, Path]] = {}
    mask_stems = list(map(_normalize_stem, masks))
    for path in images:
        file = open_multi_image_file(path)
        file_aliases = {
            path.with_name(f"{stem}.tif"): (format_sample_name(get_stem(path), entry), path)
            for entry in (file.entries if file else ())
            if (stem := find_image_stem(_normalize_stem(path), entry, mask_stems))
        }
        # A file of its own with such a name has the better claim to the mask.
        file_aliases = {
            alias: value
            for alias, value in file_aliases.items()
            if all(_normalize_stem(alias) != _normalize_stem(other) for other in images)
        }
        paths += file_aliases or [path]
        aliases |= file_aliases
    return paths, aliases


def _list_masks(mask_directory: Path, image_directory: Path) -> list[Path]:
    """List the mask files in ``mask_directory``, and subdirectories that may hold one file per object."""
    return [
        path
        for path in list_directory(mask_directory)
        if path.suffix.lower() in _MASK_SUFFIXES
        or (path.is_dir() and not path.samefile(image_directory) and list_images(path))
    ]


def _separate_images_and_masks(
    mask_candidates: list[Path], raster_files: list[Path], match: str | None
) -> tuple[list[Path], list[Path]]:
    """Partition the files of one directory into ``(images, masks)``."""
    stems = {path: _normalize_stem(path) for path in raster_files}
    # A keyword such as "seg" identifies a mask only if it is additional to those in every stem.
    keyword_counts = {path: len(_MASK_KEYWORD_PATTERN.findall(stem)) for path, stem in stems.items()}
    min_keyword_count = min(keyword_counts.values(), default=0)
    masks = {path for path in raster_files if keyword_counts[path] > min_keyword_count}
    if not masks and match is None:
        stem_counts = Counter(stems.values())
        masks = {
            path for path in raster_files if stem_counts[stems[path]] > 1 and path.suffix.lower() == ".png"
        } or {
            path
            for _, core, path in _iter_affix_splits(raster_files)
            if core in stem_counts and core != stems[path]
        }
    # A raster file that has a mask of its own is an image, even if its stem has a mask keyword.
    stems_with_mask = {
        _normalize_stem(path)
        for path in mask_candidates
        if path not in stems and path.suffix.lower() in ANNOTATION_SUFFIXES
    } | {
        core
        for affix, core, _ in _iter_affix_splits(mask_candidates)
        if _MASK_KEYWORD_PATTERN.search(affix.text)
    }
    masks = {path for path in masks if stems[path] not in stems_with_mask}
    return (
        [path for path in raster_files if path not in masks],
        [path for path in mask_candidates if path in masks or path not in stems],
    )


def _match_by_name(images: list[Path], masks: list[Path]) -> _PathPairs:
    masks_by_core: dict[str, list[tuple[_Affix, Path]]] = defaultdict(list)
    for affix, core, mask in _iter_affix_splits(masks):
        masks_by_core[core].append((affix, mask))
    pairs_by_affix: dict[_Affix, _PathPairs] = defaultdict(list)
    for image in images:
        for affix, mask in masks_by_core.get(_normalize_stem(image), ()):
            pairs_by_affix[affix].append((image, mask))
    if pairs_by_affix:
        return _match_full_image_names(pairs_by_affix)
    return _match_stripped_image_names(images, masks_by_core, len(masks))


def _match_full_image_names(pairs_by_affix: dict[_Affix, _PathPairs]) -> _PathPairs:
    """Select among the affixes that turn an image's stem into a mask's stem, the most frequent first."""
    pair_counts = {affix: len(pairs) for affix, pairs in pairs_by_affix.items()}
    affixes = [affix for affix in pair_counts if _is_mask_affix(affix)] or list(pair_counts)
    matches_by_mask: dict[Path, tuple[_Affix, list[Path]]] = {}
    for affix in sorted(affixes, key=lambda affix: (-pair_counts[affix], len(affix.text))):
        # Among many "*_mask" files, "a_b_mask" belongs to a missing image "a_b", not to "a".
        if any(
            other.text and affix.is_extension_of(other) and pair_counts[other] > pair_counts[affix]
            for other in affixes
        ):
            continue
        for image, mask in pairs_by_affix[affix]:
            first_affix, images = matches_by_mask.setdefault(mask, (affix, []))
            if first_affix == affix:
                images.append(image)
    return [(image, mask) for mask, (_, images) in matches_by_mask.items() for image in images]


def _match_stripped_image_names(
    images: list[Path], masks_by_core: dict[str, list[tuple[_Affix, Path]]], mask_count: int
) -> _PathPairs:
    """Pair stems that both have an affix, such as ``img_7`` and ``mask_7``."""
    splits = list(_iter_affix_splits(images))
    affix_counts = Counter(affix for affix, _, _ in splits)
    pairs_by_affixes: dict[tuple[_Affix, _Affix], _PathPairs] = defaultdict(list)
    for affix, core, image in splits:
        if affix_counts[affix] > max(1, len(images) / 2) or _IMAGE_KEYWORD_PATTERN.fullmatch(affix.text):
            for mask_affix, mask in masks_by_core.get(core, ()):
                if not any(map(_have_different_numbers, affix, mask_affix, strict=True)):
                    pairs_by_affixes[affix, mask_affix].append((image, mask))
    plausible_pairings = [
        pairs
        for (_, mask_affix), pairs in pairs_by_affixes.items()
        if _is_mask_affix(mask_affix) or len(pairs) > max(1, mask_count / 2)
    ]
    max_pair_count = max(map(len, plausible_pairings), default=0)
    return list(
        dict.fromkeys(pair for pairs in plausible_pairings if len(pairs) == max_pair_count for pair in pairs)
    )


def _is_mask_affix(affix: _Affix) -> bool:
    return not affix.text or bool(_MASK_KEYWORD_PATTERN.search(affix.text))


def _have_different_numbers(first: str, second: str) -> bool:
    numbers = [re.findall(r"\d+", text) for text in (first, second)]
    return all(numbers) and numbers[0] != numbers[1]


def _iter_affix_splits(paths: list[Path]) -> Iterator[tuple[_Affix, str, Path]]:
    """Yield ``(affix, core, path)`` for each split of a stem into a plausible affix and a core."""
    tokens = {path: _TOKEN_PATTERN.findall(_normalize_stem(path)) for path in paths}
    prefixes = {path: ["".join(parts[:i]) for i in range(len(parts))] for path, parts in tokens.items()}
    suffixes = {path: ["".join(parts[i + 1 :]) for i in range(len(parts))] for path, parts in tokens.items()}
    prefix_counts = Counter(prefix for path in prefixes for prefix in prefixes[path])
    suffix_counts = Counter(suffix for path in suffixes for suffix in suffixes[path])
    for path in paths:
        stem = _normalize_stem(path)
        valid_suffixes = [text for text in suffixes[path] if _is_affix(text, suffix_counts[text], len(paths))]
        for prefix in prefixes[path]:
            if _is_affix(prefix, prefix_counts[prefix], len(paths)):
                for suffix in valid_suffixes:
                    core = stem[len(prefix) : len(stem) - len(suffix)]
                    if core == stem or any(map(str.isalnum, core)):
                        yield _Affix(prefix, suffix), core, path


def _is_affix(text: str, occurrence_count: int, file_count: int) -> bool:
    if any(map(str.isdigit, text)):  # A number identifies the sample, unless nearly every stem has it.
        return occurrence_count > max(1, _MIN_NUMERIC_AFFIX_FRACTION * file_count)
    return (
        not text
        or occurrence_count >= min(2, file_count)
        or bool(_MASK_KEYWORD_PATTERN.search(text) or _IMAGE_KEYWORD_PATTERN.fullmatch(text))
    )


def _match_by_pattern(images: list[Path], masks: list[Path], match: str) -> _PathPairs:
    try:
        pattern = re.compile(unicodedata.normalize("NFC", match))
    except re.error as error:
        raise InputError(f"{match!r} is not a regular expression: {error}.", parameter="match") from None
    masks_by_key: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for mask in masks:
        if key := _extract_match_key(pattern, mask):
            masks_by_key[key].append(mask)
    if not masks_by_key:  # The pattern matches only images, so compare its capture with the masks' stems.
        for core, mask in dict.fromkeys((core, mask) for _, core, mask in _iter_affix_splits(masks)):
            masks_by_key[core,].append(mask)
    return [
        (image, mask) for image in images for mask in masks_by_key.get(_extract_match_key(pattern, image), ())
    ]


def _extract_match_key(pattern: re.Pattern[str], path: Path) -> tuple[str, ...]:
    for name in (get_stem(path), path.name):
        if match := pattern.search(unicodedata.normalize("NFC", name)):
            return tuple(group.casefold() for group in match.groups() or (match[0],) if group)
    return ()


def _check_unique_matches(pairs: _PathPairs, plural_noun: str) -> None:
    """Raise `InputError` if the first path of a pair occurs with two different second paths."""
    first_matches: dict[Path, Path] = {}
    for path, matched_path in pairs:
        if first_matches.setdefault(path, matched_path) != matched_path:
            raise InputError(
                f"{path.name} matches two {plural_noun}, {first_matches[path].name} and {matched_path.name}. "
                "Remove one, or set a regular expression that matches only the intended files.",
                parameter="match",
            )


def _normalize_stem(path: Path) -> str:
    # macOS stores file names in decomposed form (NFD), and other systems in composed form (NFC).
    return unicodedata.normalize("NFC", get_stem(path)).casefold()


def _format_file_names(paths: list[Path]) -> str:
    return ", ".join([path.name for path in paths[:3]] + ["…"] * (len(paths) > 3)) or "none found"
