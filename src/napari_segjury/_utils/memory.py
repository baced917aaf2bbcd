"""Allocator tuning. It changes process-wide state, so only the command line uses it."""

from functools import cache

import numpy as np


@cache
def reuse_freed_memory() -> None:
    """Make glibc reuse freed image buffers, which saves a third of a batch's time on Linux.

    glibc unmaps each large block on release until a larger one has been freed (M_MMAP_THRESHOLD in
    mallopt(3)). After this call, each thread may retain up to 62 MB.
    """
    np.empty(31 << 20, np.uint8)
