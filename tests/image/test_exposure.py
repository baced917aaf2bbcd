import numpy as np
import pytest

from napari_segjury.image.exposure import compute_robust_range, rescale_to_uint8


@pytest.mark.parametrize("size", [500, 300_000])
@pytest.mark.parametrize("zero_fraction", [0, 0.9])
def test_robust_range_trims_one_value_in_ten_thousand(size, zero_fraction):
    rng = np.random.default_rng(0)
    values = rng.exponential(1, size) * (rng.random(size) >= zero_fraction)
    sorted_values, outlier_count = np.sort(values), max(size // 10_000, 1)
    assert compute_robust_range(values) == (sorted_values[outlier_count], sorted_values[-1 - outlier_count])


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_rescale_rounds_to_nearest_for_every_dtype(dtype):
    values = np.random.default_rng(0).integers(4096, size=(400, 400))
    expected = np.clip(np.rint((values - 100) * 255 / 3001), 0, 255)
    assert (rescale_to_uint8(values.astype(dtype), (100, 3101)) == expected).all()
