import numpy as np
import pytest

from napari_segjury._utils.jit import jit_kernel
from napari_segjury.image.bitmask import count_intersection


def test_kernel_compiles_without_a_cache_directory():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # code without a source file has no cache directory
    assert jit_kernel(namespace["double"])(21) == 42


def test_kernels_check_bounds_and_use_a_separate_cache():
    with pytest.raises(IndexError):
        count_intersection(np.ones((1, 1, 2), np.uint64), np.ones((1, 1, 1), np.uint64))
    assert ".numba_cache" in count_intersection.stats.cache_path
