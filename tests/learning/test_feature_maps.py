import numpy as np
import pytest
from scipy import ndimage

from napari_segjury.learning.feature_maps import FeatureMap, FeatureMaps


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (6, 1), (9, 13)])
@pytest.mark.parametrize("stride", [1, 4])
def test_point_and_grid_interpolation_match_scipy(shape, stride):
    rng = np.random.default_rng(0)
    values = rng.random(shape, np.float32)
    points = rng.random((2, 200)) * stride * np.c_[list(shape)] - 0.5
    maps = FeatureMaps(noise=FeatureMap(stride, values))
    expected = ndimage.map_coordinates(values, (points + 0.5) / stride - 0.5, order=1, mode="nearest")
    np.testing.assert_allclose(maps.interpolate_at(*points)["noise"], expected, atol=1e-5)

    grid = np.ix_(np.sort(points[0, :30]), points[1, :9])
    pointwise = maps.interpolate_at(*(axis.ravel() for axis in np.broadcast_arrays(*grid)))
    np.testing.assert_array_equal(maps.interpolate_at(*grid)["noise"], pointwise["noise"])
