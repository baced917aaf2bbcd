"""The output directory of a batch: publishing results, resuming an interrupted run, and overwriting.

Each run has a hidden run directory, which it locks until its process ends. Outputs are written there,
recorded in the run's journal, and only then renamed into the output directory. Every visible file of an
interrupted run is therefore complete and has a record. A finished run deletes its run directory, and
leaves the list of its masks in the contact sheet.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import IO
from uuid import uuid4

from filelock import FileLock

from .._utils.atomic_write import check_outputs
from .._utils.cluster import ClusterError, get_release
from .._utils.errors import InputError
from ..options import ApplyOptions
from ..recipe.recipe import Recipe
from .contact_sheet import read_manifest
from .results import SUMMARY_FILE_NAMES, ImageResult
from .tasks import BatchTask

FROZEN_RECIPE_NAME = "frozen_recipe.json"

_RUN_DIRECTORY_NAME = ".segjury-{}.partial"
_DIRECTORY_LOCK_NAME = ".segjury.lock"
_RUN_LOCK_NAME = "run.lock"
_JOURNAL_NAME = "journal.jsonl"
_CONTACT_SHEET_PATTERN = re.compile(r"contact_sheet(?:_(\d+))?\.html")


@dataclass(frozen=True)
class _OutputRecord:
    """The files that a run published for the task with this ``source``, or for no single task.

    ``files`` maps file names to their SHA-256. ``run_key`` covers the recipe, the options and the release.
    ``result_position`` is the journal and the byte offset of the task's `ImageResult`.
    """

    recipe_digest: str
    files: dict[str, str]
    run_key: str = ""
    source: str = ""
    fingerprint: str = ""
    result_position: tuple[Path, int] | None = field(default=None, compare=False)


class OutputStore:
    """One run's access to ``directory``. Tasks write their files to ``staging_directory``."""

    def __init__(self, directory: Path, recipe: Recipe, options: ApplyOptions) -> None:
        self.directory = directory
        self._run_directory = directory / _RUN_DIRECTORY_NAME.format(uuid4().hex[:12])
        self.staging_directory = self._run_directory / "new"
        self._backup_directory = self._run_directory / "replaced"
        self._overwrite = options.overwrite
        self._recipe_digest = _compute_recipe_digest(recipe)
        settings = self._recipe_digest, sorted(set(options.formats)), options.stack_axis, get_release()
        self._run_key = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        self._directory_lock = FileLock(directory / _DIRECTORY_LOCK_NAME)
        self._resources = ExitStack()
        self._journal: IO[bytes]
        self._interrupted_runs: dict[Path, list[_OutputRecord]] = {}
        self._superseded_runs: list[Path] = []
        self._finished_records: dict[BatchTask, _OutputRecord] = {}
        self._mask_digests: dict[str, str] = {}
        self._published_names: list[str] = []

    @contextmanager
    def start_run(self) -> Iterator[None]:
        """Lock the run directory and those of interrupted runs. After an exception, keep what can resume."""
        self.directory.mkdir(parents=True, exist_ok=True)
        obsolete_directories = [self._run_directory]
        try:
            with self._directory_lock:
                self._lock_interrupted_runs()
                self.staging_directory.mkdir(parents=True)
                self._backup_directory.mkdir()
                self._resources.enter_context(FileLock(self._run_directory / _RUN_LOCK_NAME))
                self._journal = self._resources.enter_context(
                    (self._run_directory / _JOURNAL_NAME).open("wb")
                )
            yield
            obsolete_directories += self._superseded_runs
        except BaseException as error:
            backups = list(self._backup_directory.glob("*"))
            is_write_error = isinstance(error, OSError | InputError) and not isinstance(error, ClusterError)
            if backups and is_write_error and self._overwrite:
                self._restore_backups(backups)
            elif backups or self._published_names:
                obsolete_directories = [self.staging_directory]
            raise
        finally:
            self._remove_directories(obsolete_directories)

    def exclude_own_outputs(self, input_paths: Sequence[Path]) -> list[Path]:
        """Return ``input_paths`` without the masks that an interrupted run wrote among its own inputs."""
        records = list(self._iter_own_records())
        names = {name for record in records for name in record.files}
        return [
            path for path in input_paths if not (path.name in names and path.parent.samefile(self.directory))
        ]

    def claim_outputs(self, tasks: Sequence[BatchTask], input_paths: Sequence[Path]) -> None:
        """Find the tasks that are finished, and move the outputs that this run replaces to its backups.

        Raises `InputError` if any other output exists without ``overwrite``, or is an input.
        """
        with self._directory_lock:
            existing_names = {path.name for path in self.directory.iterdir()}

            @cache
            def get_digest(name: str) -> str | None:
                path = self.directory / name
                return _compute_file_digest(path) if name in existing_names and path.is_file() else None

            tasks_by_source = {task.source: task for task in tasks}
            own_names: set[str] = set()
            for record in self._iter_own_records():
                intact = {name: digest for name, digest in record.files.items() if get_digest(name) == digest}
                self._mask_digests |= intact
                own_names |= intact.keys() & SUMMARY_FILE_NAMES
                if task := tasks_by_source.get(record.source):
                    own_names |= intact.keys()
                    is_unchanged = record.fingerprint == task.fingerprint and intact == record.files
                    if is_unchanged and task.output_names[0] in intact:
                        self._finished_records[task] = record
            output_names = [*SUMMARY_FILE_NAMES, *(name for task in tasks for name in task.output_names)]
            self._check_conflicts([name for name in output_names if name not in own_names], input_paths)
            if not tasks:  # a mistyped input must not delete the earlier results
                return
            obsolete_names = {*output_names, *own_names}
            if self._overwrite:
                task_stems = {f"{task.name}_mask" for task in tasks}
                for record in self._list_earlier_records(existing_names, obsolete_names):
                    for name, digest in record.files.items():
                        if record.recipe_digest == self._recipe_digest and Path(name).stem not in task_stems:
                            self._mask_digests[name] = digest
                        elif name not in obsolete_names and get_digest(name) == digest:
                            obsolete_names.add(name)
            obsolete_names -= {name for record in self._finished_records.values() for name in record.files}
            obsolete_names -= {
                path.name
                for path in input_paths
                if path.name in obsolete_names and path.parent.resolve() == self.directory.resolve()
            }
            self._mask_digests = {
                name: digest
                for name, digest in self._mask_digests.items()
                if name in existing_names and name not in obsolete_names
            }
            self._append_record(self._mask_digests)
            # The table is first, because its presence marks a finished run.
            for name in sorted(obsolete_names, key=lambda name: name != SUMMARY_FILE_NAMES[0]):
                self._move_to_backups(name)
            self._superseded_runs = [
                run_directory
                for run_directory, records in self._interrupted_runs.items()
                if self._overwrite or all(record.run_key == self._run_key for record in records)
            ]

    def load_result(self, task: BatchTask) -> ImageResult | None:
        """Return the result that an interrupted run recorded for ``task``, if it is still valid."""
        record = self._finished_records.get(task)
        if record is None or record.result_position is None:
            return None
        journal_path, offset = record.result_position
        with journal_path.open("rb") as journal:
            journal.seek(offset)
            return ImageResult.from_json(journal.readline())

    def publish_result(self, task: BatchTask, result: ImageResult) -> None:
        """Record ``result``, and move the staged masks of ``task`` to the output directory."""
        # The TIFF is last, so an image that has one has all of its formats.
        digests = self._compute_staged_digests(reversed(task.output_names))
        with self._directory_lock:
            for name in digests:
                path = self.directory / name
                if path.is_dir():
                    raise InputError(f"Cannot write {path}: it is a directory.")
                if not self._overwrite and path.exists():
                    raise InputError(
                        f"Another run wrote {path}. Choose another output, or overwrite it.", "overwrite"
                    )
            self._append_record(digests, task, result)
            for name in digests:
                self._publish_file(name, name)
        self._mask_digests |= digests

    def build_manifest(self) -> str:
        """Return JSON with the recipe and the masks of this run, by which a later run identifies them."""
        return json.dumps({"recipe_digest": self._recipe_digest, "files": self._mask_digests}, sort_keys=True)

    def publish_summary(self) -> list[Path]:
        """Publish the staged `SUMMARY_FILE_NAMES`, with a number if another run has used those names."""
        digests = self._compute_staged_digests(reversed(SUMMARY_FILE_NAMES))
        with self._directory_lock:
            for run_number in count(1):
                names = _get_summary_names(run_number)
                if self._overwrite or not any((self.directory / name).exists() for name in names.values()):
                    break
            self._append_record({names[name]: digest for name, digest in digests.items()})
            for name in digests:
                self._publish_file(name, names[name])
        return [self.directory / name for name in names.values()]

    def _lock_interrupted_runs(self) -> None:
        for run_directory in self.directory.glob(_RUN_DIRECTORY_NAME.format("*")):
            with suppress(OSError):  # the lock times out while its process is alive
                self._resources.enter_context(FileLock(run_directory / _RUN_LOCK_NAME, timeout=0))
                self._interrupted_runs[run_directory] = list(_read_journal(run_directory / _JOURNAL_NAME))

    def _iter_interrupted_records(self) -> Iterator[_OutputRecord]:
        return (record for records in self._interrupted_runs.values() for record in records)

    def _iter_own_records(self) -> Iterator[_OutputRecord]:
        return (record for record in self._iter_interrupted_records() if record.run_key == self._run_key)

    def _check_conflicts(self, names: Sequence[str], input_paths: Sequence[Path]) -> None:
        if not self._overwrite:
            run_keys = {
                name: record.run_key for record in self._iter_interrupted_records() for name in record.files
            }
            for name in names:
                if run_keys.get(name, self._run_key) != self._run_key and (self.directory / name).exists():
                    raise InputError(
                        f"{self.directory / name} already exists, from an interrupted run with another "
                        "recipe, other options or another release. Repeat that command to resume it, choose "
                        "another output, or allow overwriting.",
                        "overwrite",
                    )
        check_outputs(
            (self.directory / name for name in names), inputs=input_paths, overwrite=self._overwrite
        )

    def _list_earlier_records(
        self, existing_names: set[str], obsolete_names: set[str]
    ) -> list[_OutputRecord]:
        """Return the records of all earlier runs, and add their summary files to ``obsolete_names``."""
        records = list(self._iter_interrupted_records())
        for match in filter(None, map(_CONTACT_SHEET_PATTERN.fullmatch, existing_names)):
            with suppress(OSError, ValueError, TypeError):  # not a contact sheet with a manifest
                records.append(_OutputRecord(**json.loads(read_manifest(self.directory / match[0]))))
                obsolete_names.update(_get_summary_names(int(match[1] or 1)).values())
        if FROZEN_RECIPE_NAME in existing_names:
            with suppress(InputError):
                digest = _compute_recipe_digest(Recipe.load(self.directory / FROZEN_RECIPE_NAME))
                if digest != self._recipe_digest and any(
                    record.recipe_digest == digest for record in records
                ):
                    obsolete_names.add(FROZEN_RECIPE_NAME)
        return records

    def _append_record(
        self, files: dict[str, str], task: BatchTask | None = None, result: ImageResult | None = None
    ) -> None:
        """Append two lines to the journal: the fields of an `_OutputRecord`, and ``result``."""
        fields = {"recipe_digest": self._recipe_digest, "files": files, "run_key": self._run_key}
        if task:
            fields |= {"source": task.source, "fingerprint": task.fingerprint}
        self._journal.write(f"{json.dumps(fields)}\n{result.to_json() if result else ''}\n".encode())
        self._journal.flush()

    def _compute_staged_digests(self, names: Iterable[str]) -> dict[str, str]:
        paths = (self.staging_directory / name for name in names)
        return {path.name: _compute_file_digest(path) for path in paths if path.exists()}

    def _publish_file(self, staged_name: str, name: str) -> None:
        self._published_names.append(name)
        (self.staging_directory / staged_name).replace(self.directory / name)

    def _move_to_backups(self, name: str) -> None:
        if (path := self.directory / name).is_file():
            path.rename(self._backup_directory / name)

    def _restore_backups(self, backups: Iterable[Path]) -> None:
        for name in self._published_names:
            (self.directory / name).unlink(missing_ok=True)
        for path in backups:
            path.rename(self.directory / path.name)

    def _remove_directories(self, directories: Iterable[Path]) -> None:
        """Release this run's locks, and delete ``directories`` and the lock file of the output directory."""
        with suppress(OSError), self._resources, self._directory_lock:
            self._resources.close()  # Windows cannot delete an open file
            for directory in directories:
                shutil.rmtree(directory, ignore_errors=True)
            # A waiting process detects the unlinked lock file. On Windows, the release deletes it.
            (self.directory / _DIRECTORY_LOCK_NAME).unlink()


def _read_journal(path: Path) -> Iterator[_OutputRecord]:
    """Yield the records in ``path``, up to the first that a kill or a power failure left incomplete."""
    with suppress(FileNotFoundError, ValueError, TypeError), path.open("rb") as journal:
        while line := journal.readline():
            offset = journal.tell()
            if journal.readline().endswith(b"\n"):
                yield _OutputRecord(**json.loads(line), result_position=(path, offset))


def _get_summary_names(run_number: int) -> dict[str, str]:
    return {
        name: name.replace(".", f"_{run_number}.") if run_number > 1 else name for name in SUMMARY_FILE_NAMES
    }


def _compute_recipe_digest(recipe: Recipe) -> str:
    return hashlib.sha256(recipe.model_dump_json().encode()).hexdigest()


def _compute_file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    # hashlib.file_digest first clears a large buffer, which takes longer than hashing a typical mask.
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(2**16):
            digest.update(chunk)
    return digest.hexdigest()
