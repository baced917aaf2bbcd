"""Cellpose as a method, if it is installed. Cellpose and torch are imported only when it runs."""

import hashlib
import os
import re
from dataclasses import replace
from functools import lru_cache, partial
from importlib.metadata import distributions, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .._utils.errors import InputError, MethodFailed
from .._utils.hub import DownloadError, block_conflicting_triton, download_file, find_cached_file
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array
from .spec import MethodSpec, Parameter

CELLPOSE_KEY = "CELLPOSE"

_MAJOR_VERSION = "4"
_REPOSITORY, _DEFAULT_MODEL_NAME = "mouseland/cellpose-sam", "cpsam_v2"
_INSTALL_HINT = 'pip install "napari-segjury[cellpose]"'
_MAX_CHANNELS = 3
_STITCH_IOU = 0.25  # from which objects in adjacent planes are one object
_DIGEST_CHUNK_COUNT, _DIGEST_CHUNK_BYTES = 64, 16384
_PARAMETERS = (
    Parameter(
        "diameter", "The typical object width. Images are resized to make it 30 px.", 30.0, 3.0, 3000.0, "px"
    ),
    Parameter("flow_threshold", "Objects with a higher flow error are removed. 0 keeps all.", 0.4, 0.0, 3.0),
    Parameter("cellprob_threshold", "Lower values give more and larger objects.", 0.0, -6.0, 6.0),
)


def list_cellpose_specs() -> list[MethodSpec]:
    """Return the specs of the default model and of the models in Cellpose's list, if it is installed."""
    if not _is_installed():
        return []
    list_path = _get_model_directory() / "gui_models.txt"
    names = list_path.read_text(errors="replace").splitlines() if list_path.is_file() else []
    paths = filter(Path.is_file, (list_path.parent / name.strip() for name in names))
    default_spec = _build_spec(None, CELLPOSE_KEY, _DEFAULT_MODEL_NAME)
    # A model takes minutes per image on a CPU, and those in the list may be for other samples.
    return [
        replace(default_spec, default_tasks=frozenset(("instances",))),
        *(replace(build_model_file_spec(path), default_tasks=frozenset()) for path in paths),
    ]


def has_default_weights() -> bool:
    """Return whether the default model runs without a download. Makes no network request."""
    if (_get_model_directory() / _DEFAULT_MODEL_NAME).is_file():
        return True
    return bool(find_spec("huggingface_hub") and find_cached_file(_REPOSITORY, _DEFAULT_MODEL_NAME))


def build_model_file_spec(path: Path) -> MethodSpec:
    """Return the spec of the Cellpose model in ``path``. Its version identifies the weights."""
    if not _is_installed():
        raise InputError(f"Cellpose is not installed: {_INSTALL_HINT}.")
    try:
        digest = _compute_sampled_digest(path)
    except OSError as error:
        raise InputError(f"Cannot read the Cellpose model {path}: {error.strerror}.") from None
    key = f"{CELLPOSE_KEY}_{re.sub(r'[^A-Za-z0-9_.-]+', '_', path.name)}"
    return replace(_build_spec(path.absolute(), key, digest), title=f"Cellpose, {path.name}")


def _build_spec(path: Path | None, key: str, model_version: str) -> MethodSpec:
    return MethodSpec(
        key=key,
        title="Cellpose",
        summary="Detects cells and nuclei with a pretrained network. Takes minutes per image without a GPU"
        + (", and downloads about 1.2 GB once." if path is None else "."),
        citation="Pachitariu, Rariden & Stringer (2025), Cellpose-SAM, bioRxiv 2025.04.28.651001",
        family="plugins",
        label_function=partial(_segment_pixels, path, model_version),
        prepare_function=partial(_find_model_file, path),
        takes_volume_flag=True,
        parameters=_PARAMETERS,
        output_task="instances",
        supports_3d=True,
        in_paper=False,
        needs_download=path is None,
        seconds_per_megapixel=100.0,
        version=f"{_MAJOR_VERSION}+{model_version}",
        code_digest=version("cellpose"),
    )


def _segment_pixels(
    path: Path | None, model_version: str, pixels: Array, *, is_volume: bool, **parameters: float
) -> Array:
    """Return the instances of one plane, or those of a volume's planes, joined by their overlap."""
    spatial_shape = pixels.shape[: 3 if is_volume else 2]
    pixels = pixels.reshape(*spatial_shape, -1)
    if pixels.shape[-1] > _MAX_CHANNELS:  # Cellpose would silently drop the others
        raise MethodFailed(
            f"Cellpose takes up to {_MAX_CHANNELS} channels, not {pixels.shape[-1]}. Select the channels.",
            parameter="channel",
        )
    try:
        model = _load_model(_find_model_file(path), model_version)
    except InputError as error:
        raise MethodFailed(error.message) from None
    stitching = {"z_axis": 0, "stitch_threshold": _STITCH_IOU} if is_volume else {}
    labels = model.eval(pixels, channel_axis=pixels.ndim - 1, **stitching, **parameters)[0]
    return labels.reshape(spatial_shape)


@lru_cache(maxsize=1)
def _load_model(path: Path, model_version: str) -> Any:
    """Return the model in ``path``. ``model_version`` only keys the cache, since the file can be replaced."""
    block_conflicting_triton()
    from cellpose.core import assign_device
    from cellpose.models import CellposeModel

    device, has_gpu = assign_device(gpu=True)
    # Most CPUs emulate bfloat16, which is several times slower than float32.
    model = CellposeModel(pretrained_model=str(path), device=device, use_bfloat16=has_gpu)
    for module in model.net.modules():
        module.register_forward_pre_hook(lambda *_: raise_if_cancelled())
    return model


def _find_model_file(path: Path | None) -> Path:
    """Return ``path``, or if it is None the default model, which is downloaded if necessary."""
    if (installed_version := version("cellpose")).partition(".")[0] != _MAJOR_VERSION:
        raise InputError(f"Cellpose {_MAJOR_VERSION} is needed, not {installed_version}: {_INSTALL_HINT}.")
    if path is not None:
        if not path.is_file():  # Cellpose would silently use its default model
            raise InputError(f"The Cellpose model {path} no longer exists.")
        return path
    default_path = _get_model_directory() / _DEFAULT_MODEL_NAME
    if default_path.is_file():
        return default_path
    remedy = f"save {_DEFAULT_MODEL_NAME} from https://huggingface.co/{_REPOSITORY} in {default_path.parent}"
    if find_spec("huggingface_hub") is None:
        raise InputError(f"Cellpose has no weights. Run {_INSTALL_HINT}, or {remedy}.")
    # Cellpose's own download has no timeout, and turns off certificate checks for the entire process.
    notice = f"Downloading the Cellpose weights once ({_REPOSITORY} from Hugging Face, about 1.2 GB)."
    try:
        return find_cached_file(_REPOSITORY, _DEFAULT_MODEL_NAME) or download_file(
            _REPOSITORY, _DEFAULT_MODEL_NAME, notice=notice
        )
    except DownloadError as error:
        raise InputError(
            f"The Cellpose weights could not be downloaded ({error}). "
            f"Connect to the internet once, or {remedy}."
        ) from None


def _is_installed() -> bool:
    # `find_spec` alone would also find any directory named "cellpose" in the working directory.
    return bool(find_spec("cellpose") and any(distributions(name="cellpose")))


def _get_model_directory() -> Path:
    """Return ``cellpose.models.MODEL_DIR`` without importing torch."""
    return Path(os.environ.get("CELLPOSE_LOCAL_MODELS_PATH") or Path.home() / ".cellpose" / "models")


def _compute_sampled_digest(path: Path) -> str:
    """Hash evenly spaced chunks of ``path``. Training changes all weights, and a model has over 1 GB."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as stream:
        for index in range(_DIGEST_CHUNK_COUNT):
            stream.seek(index * size // _DIGEST_CHUNK_COUNT)
            digest.update(stream.read(_DIGEST_CHUNK_BYTES))
    return digest.hexdigest()[:12]
