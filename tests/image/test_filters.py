import numpy as np
import pytest
from scipy import ndimage

from napari_segjury.image.preprocessing import estimate_background


@pytest.mark.parametrize("shape", [(70, 90), (30, 40, 3), (1, 9), (2, 1, 3)])
@pytest.mark.parametrize("radius", [2, 5])
def test_small_radius_matches_scipy_median_filter(shape, radius):
    plane = np.random.default_rng(0).random(shape, np.float32)
    expected = ndimage.median_filter(plane, 2 * radius + 1, mode="nearest", axes=(0, 1))
    assert (estimate_background(plane, radius) == expected).all()
