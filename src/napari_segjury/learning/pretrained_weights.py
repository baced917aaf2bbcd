"""Locating the encoders' weights: in a user-specified directory, in the cache, or on Hugging Face."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Literal

from .._utils.errors import InputError
from .._utils.hub import DownloadError, download_file, find_cached_file

EncoderName = Literal["dinov2", "sam2"]

FILE_NAME = "model.safetensors"
WEIGHTS_DIRECTORY_VARIABLE = "SEGJURY_WEIGHTS"

_REQUIRED_PACKAGES = ("huggingface_hub", "safetensors", "torch", "transformers")

_download_lock = Lock()


@dataclass(frozen=True)
class Checkpoint:
    """The weights of one encoder. In a weights directory they are at `relative_path`."""

    title: str
    repository: str
    revision: str
    sha256: str
    megabytes: int
    relative_path: str

    @property
    def download_notice(self) -> str:
        return (
            f"Downloading the {self.title} weights once "
            f"({self.repository} from Hugging Face, {self.megabytes} MB, Apache-2.0)."
        )

    @property
    def manual_download_hint(self) -> str:
        return (
            f"get {FILE_NAME} from https://huggingface.co/{self.repository}/tree/{self.revision} and save it "
            f"as {self.relative_path} in the directory that the environment variable "
            f"{WEIGHTS_DIRECTORY_VARIABLE} names"
        )


CHECKPOINTS: Mapping[EncoderName, Checkpoint] = {
    "dinov2": Checkpoint(
        title="DINOv2",
        repository="facebook/dinov2-small",
        revision="ed25f3a31f01632728cabb09d1542f84ab7b0056",
        sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        megabytes=88,
        relative_path=FILE_NAME,
    ),
    "sam2": Checkpoint(
        title="SAM 2.1",
        repository="facebook/sam2.1-hiera-tiny",
        revision="de431c4043854a71d8101e17995dfe596bf101a5",
        sha256="48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
        megabytes=156,
        relative_path=f"sam2/{FILE_NAME}",
    ),
}

DOWNLOAD_NOTICE = "Downloading pretrained weights once from Hugging Face: {} (Apache-2.0).".format(
    " and ".join(f"{checkpoint.title}, {checkpoint.megabytes} MB" for checkpoint in CHECKPOINTS.values())
)


def require_deep_extra(title: str) -> None:
    """Raise `InputError` unless the packages that the model named `title` needs are installed."""
    if not all(find_spec(package) for package in _REQUIRED_PACKAGES):
        raise InputError(f'{title} needs the deep extra: pip install "napari-segjury[deep]".')


def set_weights_directory(directory: str | Path) -> None:
    """Load the weights from `directory`, in this process and in its future child processes."""
    path = _find_weights_in_directory(CHECKPOINTS["dinov2"], Path(directory))
    os.environ[WEIGHTS_DIRECTORY_VARIABLE] = str(path.parent.resolve())


def has_local_weights() -> bool:
    """Return whether training would start no download. Makes no network request."""
    return bool(
        os.environ.get(WEIGHTS_DIRECTORY_VARIABLE)
        or (find_spec("huggingface_hub") and all(map(_find_cached_weights, CHECKPOINTS.values())))
    )


def fetch_weights_file(checkpoint: Checkpoint) -> Path:
    """Return the path of the weights, downloading them if necessary. An `InputError` names the remedy."""
    require_deep_extra(checkpoint.title)
    if directory := os.environ.get(WEIGHTS_DIRECTORY_VARIABLE):
        return _find_weights_in_directory(checkpoint, Path(directory))
    with _download_lock:
        return _find_cached_weights(checkpoint) or _download_weights(checkpoint)


def read_verified_weights(checkpoint: Checkpoint, path: Path) -> bytes:
    """Return the content of `path` if its checksum matches. Other weights would change a recipe's masks."""
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != checkpoint.sha256:
        raise InputError(
            f"{path} has the wrong checksum: it is corrupt or contains another model. "
            f"Delete it, or {checkpoint.manual_download_hint}."
        )
    return content


def _find_weights_in_directory(checkpoint: Checkpoint, directory: Path) -> Path:
    path = directory.expanduser() / checkpoint.relative_path
    if not path.is_file():
        raise InputError(
            f"There are no {checkpoint.title} weights in {directory}: {checkpoint.manual_download_hint}."
        )
    return path


def _find_cached_weights(checkpoint: Checkpoint) -> Path | None:
    return find_cached_file(checkpoint.repository, FILE_NAME, checkpoint.revision)


def _download_weights(checkpoint: Checkpoint) -> Path:
    try:
        return download_file(
            checkpoint.repository, FILE_NAME, checkpoint.revision, notice=checkpoint.download_notice
        )
    except DownloadError as error:
        raise InputError(
            f"The {checkpoint.title} weights could not be downloaded ({error}). "
            f"Connect to the internet once, or {checkpoint.manual_download_hint}."
        ) from error
