"""Cancellable downloads from Hugging Face that fail quickly without a connection."""

import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from threading import Thread

from .parallel import raise_if_cancelled

_TIMEOUT_SECONDS = 8


class DownloadError(Exception):
    """A failed request. The message is the type name of the hub's exception."""


def find_cached_file(repository: str, file_name: str, revision: str | None = None) -> Path | None:
    """Return the path of a file in the hub's local cache, or None. Makes no network request."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repository, file_name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def download_file(repository: str, file_name: str, revision: str | None = None, *, notice: str) -> Path:
    """Download a file into the hub's cache, or raise `DownloadError`. ``notice`` is printed to stderr."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    # Also covers hf_xet. The environment variable has no effect once huggingface_hub is imported.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    # hf_hub_download retries for minutes, so check connectivity first with one request that has a timeout.
    url = hf_hub_url(repository, file_name, revision=revision)
    _run_request(lambda: get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS))
    print(notice, file=sys.stderr)
    return Path(_run_request(lambda: hf_hub_download(repository, file_name, revision=revision)))


def _run_request[Response](send_request: Callable[[], Response]) -> Response:
    """Call ``send_request`` in a daemon thread, so that the wait for its response can be cancelled."""
    future: Future[Response] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(send_request())
        except Exception as error:  # the hub's exceptions have no common base class
            future.set_exception(error)

    Thread(target=resolve_future, daemon=True).start()
    while not wait([future], timeout=0.1).done:
        raise_if_cancelled()
    if error := future.exception():
        raise DownloadError(type(error).__name__) from error
    return future.result()


def block_conflicting_triton() -> None:
    """Make ``import triton`` fail if it would crash the process. Call this before torch or transformers runs.

    On Linux, Mesa's OpenGL drivers export the symbols of their LLVM, which triton's own LLVM then calls. With
    a napari window open, that is a segmentation fault. torch imports triton if it can, but does not need it.
    """
    if sys.platform == "linux" and hasattr(ctypes.CDLL(None), "LLVMContextCreate"):
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
