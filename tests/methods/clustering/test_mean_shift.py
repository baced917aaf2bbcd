import numpy as np
import pytest
from skimage.measure import label

from napari_segjury.methods.clustering.mean_shift import (
    CONVERGENCE_TOLERANCE,
    MAX_ITERATIONS,
    find_modes,
    label_mean_shift_regions,
)


def find_reference_modes(colors, spatial_radius, range_radius):
    """Run mean shift on one pixel at a time, as in the paper."""
    height, width, _ = colors.shape
    points = np.column_stack(
        [*np.indices((height, width)).reshape(2, -1), colors.reshape(height * width, -1)]
    )
    radii = np.array([spatial_radius] * 2 + [range_radius] * colors.shape[2])
    modes = []
    for point in points:
        for _ in range(MAX_ITERATIONS):
            in_spatial_radius = np.square(points[:, :2] - point[:2]).sum(axis=1) <= spatial_radius**2
            in_range_radius = np.square(points[:, 2:] - point[2:]).sum(axis=1) <= range_radius**2
            previous_point, point = point, points[in_spatial_radius & in_range_radius].mean(axis=0)
            if np.linalg.norm((point - previous_point) / radii) < CONVERGENCE_TOLERANCE:
                break
        modes.append(point)
    return np.reshape(modes, (height, width, -1))


def make_step_image(shape, noise):
    colors = np.random.default_rng(0).normal(40, noise, shape).astype(np.float32)
    colors[:, shape[1] // 2 :] += 20
    return colors


@pytest.mark.parametrize("shape", [(18, 26, 3), (18, 26, 1), (1, 40, 3), (40, 1, 1)])
@pytest.mark.parametrize("spatial_radius", [1.0, 2.7, 7.0, 11.3])
def test_modes_match_the_reference_implementation(shape, spatial_radius):
    colors = make_step_image(shape, noise=3)
    errors = np.abs(
        find_modes(colors, spatial_radius, 5.0) - find_reference_modes(colors, spatial_radius, 5.0)
    )
    # Rounding occasionally moves a pixel across a window's boundary.
    assert np.mean(errors.max(axis=-1) < 1e-3) >= 0.99


def test_noisy_step_gives_two_regions():
    labels = label_mean_shift_regions(
        make_step_image((40, 60, 3), 1.5), spatial_radius=7, range_radius=5, min_size=20
    )
    assert np.array_equal(labels != labels[0, 0], np.broadcast_to(np.arange(60) >= 30, (40, 60)))
    assert labels.max() == 1


@pytest.mark.parametrize("min_size", [1, 15])
def test_regions_are_connected_and_respect_min_size(min_size):
    labels = label_mean_shift_regions(
        make_step_image((50, 41, 3), 8), spatial_radius=3, range_radius=5, min_size=min_size
    )
    assert min_size <= np.bincount(labels.ravel()).min() < 2 * min_size
    assert label(labels + 1, connectivity=1).max() == labels.max() + 1


def test_small_region_merges_with_the_neighbor_nearest_in_color():
    colors = make_step_image((20, 20, 1), noise=0)
    colors[9:11, 8:11] = 70
    labels = label_mean_shift_regions(colors, spatial_radius=4, range_radius=5, min_size=10)
    assert labels[9, 8] == labels[0, -1] != labels[0, 0]


def test_region_does_not_leak_through_a_blurred_edge():
    gradient = np.interp(np.arange(120), [40, 80], [20, 50]).astype(np.float32)
    labels = label_mean_shift_regions(
        np.tile(gradient, (30, 1))[..., None], spatial_radius=7, range_radius=5, min_size=1
    )
    assert labels[15, 0] != labels[15, -1]
