"""Finding and reading the mask files named on a command line."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.errors import InputError
from ..image.label_image import LabelImage
from ..io.files import get_stem, list_files
from ..io.formats import RASTER_SUFFIXES, is_annotation_file, is_zarr
from ..io.labels import read_label_images, read_truth

_MAX_OVERLAP_RATIO = 1.25
"""The upper limit of the summed area of one mask's objects, relative to the area of their union."""


def collect_mask_paths(paths: Sequence[Path]) -> dict[str, Path]:
    """Return each mask file by a unique name: its stem, else its directory and stem, else its path."""
    files_by_real_path: dict[Path, Path] = {}
    for path in paths:
        for file in expand_mask_path(path):
            files_by_real_path.setdefault(file.resolve(), file)
    names = {file: get_stem(file) for file in files_by_real_path.values()}
    for get_longer_name in (lambda file: f"{file.parent.name}/{get_stem(file)}", Path.as_posix):
        name_counts = Counter(names.values())
        names = {
            file: name if name_counts[name] == 1 else get_longer_name(file) for file, name in names.items()
        }
    return {name: file for file, name in names.items()}


def expand_mask_path(path: Path) -> list[Path]:
    """Return the files of the directory ``path``, unless they are the separate objects of one mask."""
    if not path.is_dir() or is_zarr(path):
        return [path]
    files = list_files(path, (*RASTER_SUFFIXES, ".geojson", ".gz", ".roi", ".zip"))
    if not files:
        return [path]
    try:
        union = read_truth(files[0]).foreground
        total_area = np.count_nonzero(union)
        for file in files[1:]:
            mask = read_truth(file).foreground
            union, total_area = union | mask, total_area + np.count_nonzero(mask)
            if total_area >= _MAX_OVERLAP_RATIO * union.size:
                return files
    except ValueError:
        return files  # each file is reported separately when it is read
    return [path] if len(files) > 1 and total_area < _MAX_OVERLAP_RATIO * np.count_nonzero(union) else files


def read_masks(path: Path, like: Any, **label_options: Any) -> list[LabelImage]:
    """Read the masks in one file. Polygons are rasterized on ``like``."""
    return read_label_images(path, like=like if is_annotation_file(path) else None, **label_options)


def read_first_raster_mask(paths: Sequence[Path], **label_options: Any) -> LabelImage | None:
    """Return the first readable mask that is not a polygon file, and therefore has its own shape."""
    for path in paths:
        if not is_annotation_file(path):
            with suppress(InputError):  # reported when the file is read for its own sake
                return read_masks(path, None, **label_options)[0]
    return None
