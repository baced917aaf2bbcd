"""Decorators that compile inner loops with numba."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numba
import numpy as np

from .types import Array


def jit_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile ``function`` on first use, cache it on disk, and run it without the GIL."""
    return _compile_function(function, nogil=True)


def jit_reduction[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_kernel`, but allow reassociation of sums so that they vectorize."""
    return _compile_function(function, nogil=True, fastmath={"reassoc", "contract", "nsz"})


def jit_with_gil[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_kernel`, but hold the GIL, for calls that take less time than reacquiring it."""
    return _compile_function(function)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline ``function`` into each kernel that calls it."""
    return _compile_function(function, nogil=True, inline="always")


def _compile_function[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    # Never parallel=True: numba aborts the process when such a kernel is entered from several threads.
    compiler = partial(numba.njit, function, error_model="numpy", **options)
    try:
        return cast(Function, compiler(cache=True))
    except RuntimeError:  # no cache directory is writable, as in many cluster containers
        return cast(Function, compiler())


def as_read_only(array: Array) -> Array:
    """Return a contiguous read-only view, so that numba compiles one signature for all arrays."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
