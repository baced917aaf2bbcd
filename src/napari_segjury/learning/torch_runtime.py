"""The device and the threads that torch uses. Importing this module loads torch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from threading import RLock

import torch

from .._utils.errors import make_unknown_name_error
from .._utils.hub import block_conflicting_triton

DEVICE_VARIABLE = "SEGJURY_DEVICE"

_DEFAULT_THREAD_COUNT = torch.get_num_threads()

_accelerator_lock = RLock()  # the MPS backend is not thread-safe


def get_device() -> torch.device:
    """Return the device that `DEVICE_VARIABLE` names, or else CUDA, MPS or the CPU, in that order."""
    availability = {"cuda": torch.cuda.is_available(), "mps": torch.mps.is_available(), "cpu": True}
    available_names = [name for name, is_available in availability.items() if is_available]
    name = os.environ.get(DEVICE_VARIABLE) or available_names[0]
    if name not in available_names:
        raise make_unknown_name_error(DEVICE_VARIABLE, name, available_names)
    return torch.device(name)


@contextmanager
def torch_scope(thread_count: int = 1) -> Iterator[None]:
    """Limit the calling thread's torch operations to `thread_count` threads, and serialize accelerator use.

    Parallelism comes from the jobs of `map_parallel`, so torch does not compete with other jobs for cores.
    """
    block_conflicting_triton()
    torch.get_num_threads()  # a thread's first call would otherwise reset its limit to the process default
    torch.set_num_threads(thread_count)
    try:
        with nullcontext() if get_device().type == "cpu" else _accelerator_lock:
            yield
    finally:
        torch.set_num_threads(_DEFAULT_THREAD_COUNT)
