"""Collects the results of a batch, and writes its tables and its contact sheet."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from .._utils.errors import ErrorMessage
from ..io.files import get_stem
from ..io.slide_writer import SpoolFile
from ..io.tables import write_csv
from .contact_sheet import ContactSheetEntry, write_contact_sheet
from .measurements import CLASS_AREA_PREFIX, MeasurementColumns
from .tasks import BatchTask

SUMMARY_FILE_NAMES = ("measurements.csv", "objects.csv", "planes.csv", "contact_sheet.html")
NO_SIGNAL_FLAG = "no objects above the noise"


@dataclass(frozen=True, eq=False)
class ImageResult:
    """The measurements, thumbnail and messages of an image.

    ``flags`` become its row's warnings. ``notes`` are reported only to the caller.
    """

    measurements: MeasurementColumns
    thumbnail: bytes
    flags: Sequence[str] = ()
    object_measurements: MeasurementColumns | None = None
    plane_measurements: Sequence[MeasurementColumns] = ()
    notes: Sequence[str] = ()

    def to_json(self) -> str:
        """Return one line from which `from_json` restores every value exactly."""
        encoded_fields: dict[str, Any] = {"thumbnail": base64.b64encode(self.thumbnail).decode()}
        if self.object_measurements is not None:
            encoded_fields["object_measurements"] = {
                name: (column.dtype.str, base64.b64encode(column.tobytes()).decode())
                for name, column in self.object_measurements.items()
            }
        return json.dumps(vars(self) | encoded_fields, default=lambda scalar: scalar.item())

    @classmethod
    def from_json(cls, line: bytes) -> Self:
        fields = json.loads(line)
        fields["thumbnail"] = base64.b64decode(fields["thumbnail"])
        for name, (dtype, data) in (fields["object_measurements"] or {}).items():
            fields["object_measurements"][name] = np.frombuffer(base64.b64decode(data), dtype)
        return cls(**fields)


@dataclass(eq=False)
class BatchResult:
    """The result of `apply_recipe`.

    Attributes
    ----------
    measurements
        One row for each image that has a result.
    failures
        The error message of each file with an image that has none.
    flagged
        The warnings of each image that has any, such as how it differs from the recipe's images.
    notes
        Other messages for the user, such as the resolution at which a slide was segmented.
    contact_sheet
        The path of the contact sheet; None if no image has a result.
    """

    measurements: pd.DataFrame = field(default_factory=pd.DataFrame)
    failures: dict[Path, str] = field(default_factory=dict)
    flagged: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    contact_sheet: Path | None = None


class BatchResultCollector:
    """Accepts outcomes in any order and reports them in task order. Thumbnails are stored in ``spool``."""

    def __init__(self, tasks: Sequence[BatchTask], spool: SpoolFile) -> None:
        self._tasks, self._spool = tasks, spool
        self._results: dict[BatchTask, ImageResult] = {}
        self._entries: dict[BatchTask, ContactSheetEntry] = {}
        self._failures: dict[BatchTask, ErrorMessage] = {}

    def add_result(self, task: BatchTask, outcome: ImageResult | ErrorMessage) -> None:
        if isinstance(outcome, ErrorMessage):
            self._failures[task] = outcome
            return
        caption = f"{outcome.measurements['area_fraction']:.1%} foreground"
        if (object_count := outcome.measurements["object_count"]) is not None:
            caption += f", {object_count:,} object{'s' * (object_count != 1)}"
        self._entries[task] = ContactSheetEntry(
            task.name, caption, outcome.flags, self._spool.store_bytes(outcome.thumbnail)
        )
        self._results[task] = replace(outcome, thumbnail=b"")

    def build_batch_result(
        self, input_paths: Sequence[Path], file_failures: Mapping[Path, ErrorMessage]
    ) -> BatchResult:
        """Return the result of the tasks, with the ``file_failures`` of the inputs that have no task."""
        results = self._get_ordered_results()
        flagged = {name: ", ".join(result.flags) for name, result in results.items() if result.flags}
        table = pd.DataFrame([{"image": name} | result.measurements for name, result in results.items()])
        if results:
            table = _fill_class_areas(table).assign(
                object_count=pd.to_numeric(table["object_count"]),
                warnings=[flagged.get(name, "") for name in results],
            )
        failures = dict(file_failures)
        for task in filter(self._failures.__contains__, self._tasks):
            message, previous = self._failures[task], failures.get(task.input_path)
            failures[task.input_path] = message.add_prefix(f"{previous.text} ") if previous else message
        ordered_failures: dict[Path, str] = {path: failures[path] for path in input_paths if path in failures}
        return BatchResult(table, ordered_failures, flagged, list(self._iter_notes()))

    def write_summary(self, batch: BatchResult, directory: Path, description: str, manifest: str) -> None:
        """Write those of `SUMMARY_FILE_NAMES` that have any rows to ``directory``."""
        measurements_path, objects_path, planes_path, sheet_path = map(directory.joinpath, SUMMARY_FILE_NAMES)
        results = self._get_ordered_results()
        _write_concatenated_table(
            {name: result.object_measurements for name, result in results.items()}, objects_path
        )
        _write_concatenated_table(
            {name: result.plane_measurements for name, result in results.items()}, planes_path
        )
        entries = [self._entries[task] for task in self._tasks if task in self._entries]
        write_contact_sheet(sheet_path, description, manifest, entries, batch.failures)
        # With a blank count the column is float, which would be written as 51.0.
        write_csv(batch.measurements.astype({"object_count": "Int64"}), measurements_path, index=False)

    def _get_ordered_results(self) -> dict[str, ImageResult]:
        return {task.name: self._results[task] for task in self._tasks if task in self._results}

    def _iter_notes(self) -> Iterator[str]:
        for task in filter(self._results.__contains__, self._tasks):
            yield from (f"{task.name}: {note}" for note in self._results[task].notes)
            if not task.image_name and task.name != get_stem(task.input_path):
                yield f"{task.source} has the name of another input, so its mask is {task.output_names[0]}."


def _fill_class_areas(table: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` with the area 0 for each class that is absent from a row's image."""
    columns = [name for name in table.columns if name.startswith(CLASS_AREA_PREFIX)]
    if not columns:
        return table
    return table.fillna(dict.fromkeys(columns, 0)).astype(dict.fromkeys(columns, "int64"))


def _write_concatenated_table(rows_by_image: dict[str, Any], path: Path) -> None:
    """Write the rows of all images as one table, unless no image has this table."""
    if tables := {name: pd.DataFrame(rows) for name, rows in rows_by_image.items() if rows}:
        write_csv(_fill_class_areas(pd.concat(tables, names=["image", None]).droplevel(1)), path)
