"""A content-addressed cache of byte records, which bounds memory use and lets a study resume.

A record's key is a hash of all its inputs, so a changed image, mask or setting gives a different key. The
records of one job form one file, whose first line is their index. Files are written atomically under unique
names and never modified, so concurrent studies can share a directory.
"""

import hashlib
import json
import math
import shutil
import tempfile
import time
import weakref
import zlib
from contextlib import suppress
from functools import cache
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from imagecodecs import zstd_decode, zstd_encode

from .._utils.atomic_write import atomic_write
from .._utils.errors import ErrorMessage, InputError
from .._utils.types import Array
from ..image.ground_truth import GroundTruth
from ..image.label_image import LabelImage

type Records = dict[str, bytes]

_NUMERICAL_LIBRARIES = {
    "NumPy": "numpy",
    "SciPy": "scipy",
    "scikit-image": "skimage",
    "numba": "numba",
    "OpenCV": "cv2",
}
"""The import names, by title, of the libraries whose version can change a mask or a score."""

_MAX_MEMORY_BYTES = 32_000_000
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def compute_key(*values: Any) -> str:
    """Return a 128-bit hexadecimal hash of ``values``, which are arrays or JSON values."""
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(json.dumps([value.dtype.str, value.shape]).encode())
            digest.update(_convert_to_bytes(value).data)
        else:
            digest.update(json.dumps(value, sort_keys=True).encode())
    return digest.hexdigest()[:32]


def encode_record(metadata: dict[str, Any], **arrays: Array | None) -> bytes:
    """Return one line of JSON with ``metadata``, followed by the compressed ``arrays`` that are not None."""
    stored_arrays = {name: array for name, array in arrays.items() if array is not None}
    layout = {name: (array.dtype.str, array.shape) for name, array in stored_arrays.items()}
    body = b"".join(_convert_to_bytes(array).data for array in stored_arrays.values())
    return json.dumps([metadata, layout]).encode() + b"\n" + bytes(zstd_encode(body, level=1))


def decode_metadata(record: bytes) -> dict[str, Any]:
    return json.loads(record[: record.index(b"\n")])[0]


def decode_arrays(record: bytes) -> dict[str, Array]:
    header, _, compressed_body = record.partition(b"\n")
    layout = json.loads(header)[1]
    body = np.frombuffer(zstd_decode(compressed_body) if layout else b"", np.uint8)
    arrays = {}
    for name, (type_code, shape) in layout.items():
        dtype, count = np.dtype(type_code), math.prod(shape)
        chunk, body = np.split(body, [-(-count // 8) if dtype.kind == "b" else count * dtype.itemsize])
        values = np.unpackbits(chunk, count=count) if dtype.kind == "b" else chunk.copy()
        arrays[name] = values.view(dtype).reshape(shape)
    return arrays


def get_label_metadata(labels: LabelImage) -> dict[str, Any]:
    """Return the JSON values from which `restore_labels` rebuilds ``labels``, except region and notes."""
    return {
        "kind": labels.kind,
        "class_names": sorted(labels.class_names.items()),
        "class_colors": sorted(labels.class_colors.items()),
        "spacing": labels.spacing,
        "axes": labels.axes,
    }


def restore_labels(array: Array, metadata: dict[str, Any]) -> LabelImage:
    return LabelImage(
        array,
        metadata["kind"],
        class_names=dict(metadata["class_names"]),
        class_colors={label: tuple(color) for label, color in metadata["class_colors"]},
        spacing=metadata["spacing"] and tuple(metadata["spacing"]),
        axes=metadata["axes"],
    )


def encode_labels(labels: LabelImage) -> bytes:
    return encode_record(get_label_metadata(labels), labels=labels.labels)


def encode_ground_truth(ground_truth: GroundTruth) -> bytes:
    annotations = ground_truth.annotations
    return encode_record(
        {"annotations": [get_label_metadata(annotation) for annotation in annotations]},
        region=ground_truth.region,
        **{f"labels_{index}": annotation.labels for index, annotation in enumerate(annotations)},
    )


def decode_ground_truth(record: bytes) -> GroundTruth:
    arrays = decode_arrays(record)
    region = arrays.pop("region", None)
    annotations = map(restore_labels, arrays.values(), decode_metadata(record)["annotations"], strict=True)
    return GroundTruth(tuple(annotations), region)


def serialize_message(message: str) -> tuple[str, tuple[str, ...]]:
    """Return the arguments that rebuild ``message`` as an `ErrorMessage`. JSON would drop its parameters."""
    error_message = ErrorMessage(message)
    return error_message.text, error_message.parameters


def encode_failure(message: str, **metadata: Any) -> bytes:
    return encode_record({"failure": serialize_message(message), **metadata})


def decode_failure(record: bytes) -> ErrorMessage | None:
    """Return the message of a record from `encode_failure`, or None for any other record."""
    failure = decode_metadata(record).get("failure")
    return ErrorMessage(*failure) if failure else None


def _convert_to_bytes(array: Array) -> Array:
    """Return ``array`` as flat uint8, with eight elements per byte if it is boolean."""
    return np.packbits(array.ravel()) if array.dtype.kind == "b" else array.ravel().view(np.uint8)


class _RecordLocation(NamedTuple):
    path: Path
    offset: int
    size: int
    checksum: int


class RecordCache:
    """Records by key, stored in ``directory``. If that is None, they have the lifetime of this object.

    The first `_MAX_MEMORY_BYTES` are also kept in memory, so a small study needs no temporary file.
    """

    def __init__(self, directory: str | PathLike[str] | None) -> None:
        self._is_persistent = directory is not None
        self.directory = None if directory is None else Path(directory).absolute() / compute_code_key()
        self._memory_records: Records = {}
        self._free_bytes = _MAX_MEMORY_BYTES
        self._locations: dict[str, _RecordLocation] = {}
        # Oldest first, so that a recomputed record replaces a corrupt one with the same key.
        for path in sorted(self.directory.glob("[0-9]*.records")) if self.directory else ():
            with suppress(OSError, ValueError), path.open("rb") as stream:
                self._index_file(path, stream.readline())

    def get(self, key: str) -> bytes | None:
        """Return the record for ``key``, or None if it is missing or fails its checksum."""
        if key in self._memory_records or key not in self._locations:
            return self._memory_records.get(key)
        location = self._locations[key]
        with suppress(FileNotFoundError), location.path.open("rb") as stream:
            stream.seek(location.offset)
            if zlib.crc32(record := stream.read(location.size)) == location.checksum:
                self._try_store_in_memory(key, record)
                return record
        return None

    def __getitem__(self, key: str) -> bytes:
        if (record := self.get(key)) is None:
            raise InputError(
                f"The study's cache files in {self.directory} are missing or corrupt. Run the study again."
            )
        return record

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def update(self, records: Records) -> None:
        """Store the ``records`` whose keys are not cached yet."""
        new_records = {key: record for key, record in records.items() if key not in self}
        if records_to_write := {
            key: record
            for key, record in new_records.items()
            if not self._try_store_in_memory(key, record) or self._is_persistent
        }:
            self._write_records(records_to_write)

    def _try_store_in_memory(self, key: str, record: bytes) -> bool:
        if has_capacity := len(record) <= self._free_bytes:
            self._memory_records[key] = record
            self._free_bytes -= len(record)
        return has_capacity

    def _write_records(self, records: Records) -> None:
        if self.directory is None:
            self.directory = Path(tempfile.mkdtemp(prefix="segjury-study-"))
            weakref.finalize(self, shutil.rmtree, self.directory, ignore_errors=True)
        entries = [(key, len(record), zlib.crc32(record)) for key, record in records.items()]
        header = json.dumps(entries).encode() + b"\n"
        path = self.directory / f"{time.time_ns()}-{uuid4().hex[:8]}.records"
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(b"".join([header, *records.values()]))
        self._index_file(path, header)

    def _index_file(self, path: Path, header: bytes) -> None:
        offset = len(header)
        for key, size, checksum in json.loads(header):
            self._locations[key] = _RecordLocation(path, offset, size, checksum)
            offset += size


def get_library_versions() -> dict[str, str]:
    return {title: import_module(name).__version__ for title, name in _NUMERICAL_LIBRARIES.items()}


@cache
def compute_code_key() -> str:
    """Hash the package's source and library versions: two installs from Git can share a version number."""
    checksums = [zlib.crc32(path.read_bytes()) for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))]
    return compute_key(checksums, get_library_versions())[:12]
