import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_segjury._utils.errors import InputError
from napari_segjury.workbench.image_source import AxisRange, SamplingGrid


class CountingArray:
    """An array that counts the values read from it."""

    def __init__(self, array):
        self.array, self.shape, self.read_count = array, array.shape, 0

    def __getitem__(self, index):
        self.read_count += self.array[index].size
        return self.array[index]


@given(
    st.integers(0, 2), st.integers(0, 10), st.integers(0, 10), st.integers(1, 6), st.sampled_from([1, 2, 3])
)
def test_pixels_are_block_means_and_labels_are_block_centers(plane_index, top, left, size, factor):
    values = np.arange(3 * 30 * 32, dtype=np.float64).reshape(3, 30, 32) ** 1.5
    crop_size = size * factor
    grid = SamplingGrid.from_shape(values.shape).select_plane(0, plane_index)
    grid = grid.crop_to_corners((0, top, left), (0, top + crop_size - 1, left + crop_size - 1))
    grid = grid.downsample_by(factor)
    crop = values[plane_index, top : top + crop_size, left : left + crop_size]
    assert np.allclose(grid.read_pixels([values]), crop.reshape(size, factor, size, factor).mean(axis=(1, 3)))
    labels, coverage_mask = grid.read_labels([values])
    assert coverage_mask is None
    assert np.array_equal(labels, crop[factor // 2 :: factor, factor // 2 :: factor])


def test_only_the_crop_of_the_coarsest_sufficient_level_is_read():
    levels = [CountingArray(np.zeros((size, size, 3), np.uint8)) for size in (801, 200, 50)]
    grid = SamplingGrid.from_shape((801, 801)).crop_to_corners((0, 0), (399, 399)).downsample_by(8)
    assert grid.read_pixels(levels).shape == (50, 50, 3)
    assert [level.read_count for level in levels] == [0, 100 * 100 * 3, 0]


def test_coverage_mask_excludes_pixels_outside_the_layer():
    grid = SamplingGrid((AxisRange(-1, 1, 4), AxisRange(0, 1, 2)))
    labels, coverage_mask = grid.read_labels([np.array([[1, 2], [3, 4]])])
    assert coverage_mask[:, 0].tolist() == [False, True, True, False]
    assert labels[coverage_mask].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("size", "level_factors", "expected"),
    [(1000, [1, 4], 1), (40_000, [1, 4, 16, 32], 32), (5000, [1, 32], 3), (40_000, [1, 4], 20)],
)
def test_default_downsample_uses_a_level_unless_it_is_too_coarse(size, level_factors, expected):
    assert SamplingGrid.from_shape((size, size)).choose_default_downsample(level_factors) == expected


def test_crop_outside_the_image_is_rejected():
    with pytest.raises(InputError, match="outside the image"):
        SamplingGrid.from_shape((10, 10)).crop_to_corners((20, 0), (30, 5))
