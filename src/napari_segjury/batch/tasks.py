"""The inputs of a batch: one task per image of each file, with a unique output name."""

import hashlib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from .._utils.errors import ErrorMessage, InputError
from .._utils.parallel import raise_if_cancelled
from ..io.files import get_stem
from ..io.formats import is_zarr, list_dependent_paths
from ..io.images import list_images, open_reader
from ..io.slide_reader import is_slide_image

SLIDE_SUFFIXES = (".tif", ".geojson")

_MAX_IMAGE_NAME_LENGTH = 60


@dataclass(frozen=True)
class BatchTask:
    """One image of an input file.

    Attributes
    ----------
    image_name
        The name of the image within its file, or "" if the file has only one.
    name
        The unique name of the image in tables and in the names of its masks.
    requested_suffixes
        The suffixes of the requested mask formats, ".tif" first.
    fingerprint
        A digest that changes whenever the input file is modified.
    """

    input_path: Path
    image_index: int
    image_name: str
    name: str
    is_slide: bool
    requested_suffixes: tuple[str, ...]
    fingerprint: str

    @property
    def source(self) -> str:
        """The file and the image, for messages and as the identity of the input."""
        return f"{self.input_path} [{self.image_name}]" if self.image_name else str(self.input_path)

    @property
    def output_names(self) -> list[str]:
        """The file names of the masks, the TIFF first."""
        suffixes = SLIDE_SUFFIXES if self.is_slide else self.requested_suffixes
        return [f"{self.name}_mask{suffix}" for suffix in suffixes]


def find_input_files(paths: Iterable[Path]) -> list[Path]:
    """Return each file in ``paths`` or in the directories among them, without duplicates."""
    files_by_key: dict[tuple[Path, str], Path] = {}
    for path in paths:
        is_directory = path.is_dir() and not is_zarr(path)
        files = list_images(path) if is_directory else [path]
        if not files:
            raise InputError(
                f"{path} contains no images. Specify a directory with TIFF, PNG, JPEG or slide files in it."
            )
        directory = (path if is_directory else path.parent).resolve()
        for file in files:
            files_by_key.setdefault((directory, file.name), file.absolute())
    if not files_by_key:
        raise InputError("There is nothing to apply the recipe to. Specify an image or a directory.")
    return list(files_by_key.values())


def create_tasks(
    input_paths: Sequence[Path], suffixes: tuple[str, ...]
) -> tuple[list[BatchTask], dict[Path, ErrorMessage]]:
    """Return a task for each image in ``input_paths``, and the error of each file that cannot be listed."""
    tasks, failures, listed_sources = [], {}, set()
    stems = make_unique_stems(input_paths)
    used_keys = set(map(_get_name_key, stems))
    for path, stem in zip(input_paths, stems, strict=True):
        raise_if_cancelled()
        try:
            with open_reader(path) as reader:
                entries = reader.entries
                plane_sources = [reader.list_plane_sources(entry.index) for entry in entries]
                linked_paths = sorted({file for sources in plane_sources for file, _ in sources})
                fingerprint = _compute_fingerprint(path, linked_paths)
                slide_flags = [is_slide_image(path, reader, entry.index) for entry in entries]
        except InputError as error:
            failures[path] = error.message
            continue
        for entry, is_slide, sources in zip(entries, slide_flags, plane_sources, strict=True):
            if sources and sources in listed_sources:
                continue  # an earlier file of the same OME-TIFF set has a task for this image
            listed_sources.add(sources)
            image_name = entry.name if len(entries) > 1 else ""
            name = _reserve_name(f"{stem}_{_sanitize_name(image_name)}", used_keys) if image_name else stem
            tasks.append(BatchTask(path, entry.index, image_name, name, is_slide, suffixes, fingerprint))
    return tasks, failures


def make_unique_stems(paths: Sequence[Path]) -> list[str]:
    """Return the stem of each of ``paths``. Duplicates get their directory's name, extension or index."""
    stems = [get_stem(path) for path in paths]
    naming_rules: tuple[Callable[[int], str], ...] = (
        lambda index: f"{paths[index].parent.name}_{stems[index]}",
        lambda index: paths[index].name.replace(".", "_"),
        lambda index: f"{stems[index]}_{index + 1}",
    )
    indices_by_key = defaultdict(list)
    for index, stem in enumerate(stems):
        indices_by_key[_get_name_key(stem)].append(index)
    used_keys = set(indices_by_key)
    for indices in (indices for indices in indices_by_key.values() if len(indices) > 1):
        for make_name in naming_rules:
            names = [make_name(index) for index in indices]
            if len(set(map(_get_name_key, names)) - used_keys) == len(indices):
                break
        for index, name in zip(indices, names, strict=True):
            stems[index] = _reserve_name(name, used_keys)
    return stems


def _get_name_key(name: str) -> str:
    """Return a key that is equal for names that Windows or macOS treats as one file name."""
    return unicodedata.normalize("NFD", name).casefold()


def _reserve_name(name: str, used_keys: set[str]) -> str:
    """Return ``name``, with a number if its key is in ``used_keys``, and add the key of the result."""
    candidates = (name if number == 1 else f"{name}_{number}" for number in count(1))
    name = next(candidate for candidate in candidates if _get_name_key(candidate) not in used_keys)
    used_keys.add(_get_name_key(name))
    return name


def _sanitize_name(image_name: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", image_name)[-_MAX_IMAGE_NAME_LENGTH:].strip("_") or "image"


def _compute_fingerprint(path: Path, linked_paths: Sequence[Path]) -> str:
    """Return a digest of the size and the timestamps of every file that holds pixels of ``path``."""
    digest = hashlib.sha256()
    for root in (path, *linked_paths, *list_dependent_paths(path)):
        for file in sorted(filter(Path.is_file, root.rglob("*"))) if root.is_dir() else [root]:
            status = file.stat()
            # The change time also reveals a replaced file whose modification time was preserved.
            digest.update(ascii((file.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
    return digest.hexdigest()
