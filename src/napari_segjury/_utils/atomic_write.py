"""Atomic file writes, and the checks that protect inputs and earlier results."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from .errors import InputError


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path, which is renamed to ``path`` only if the block succeeds."""
    temporary_path = path.with_name(f".{uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error


def check_outputs(outputs: Iterable[Path], *, inputs: Iterable[Path], overwrite: bool) -> None:
    """Raise an `InputError` if an output is one of ``inputs``, is locked, or exists without ``overwrite``."""
    existing_paths = [path for path in outputs if path.exists()]
    input_ids = {_get_file_id(path) for path in inputs if path.exists()} if existing_paths else set()
    for path in existing_paths:
        if _get_file_id(path) in input_ids:
            raise InputError(f"{path} is an input and is never overwritten. Choose another output.")
    if existing_paths and not overwrite:
        raise InputError(
            f"{existing_paths[0]} already exists. Choose another output, or allow overwriting.",
            parameter="overwrite",
        )
    for path in filter(Path.is_file, existing_paths):
        try:
            path.open("r+b").close()
        except PermissionError as error:  # on Windows, a spreadsheet program locks the files that it has open
            raise InputError(
                f"Cannot replace {path}: {error.strerror}. If another program has it open, close it there."
            ) from error


def _get_file_id(path: Path) -> Hashable:
    status = path.stat()
    # Some network drives report inode 0 for every file.
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()
