import numpy as np
import pytest

from napari_segjury.image.label_image import LabelImage
from napari_segjury.learning.unet.volumes import PlaneJoining
from napari_segjury.methods.stacks import stack_labels
from tests.learning.unet.cells import compute_object_f1, make_cells


def join_planes(labels, z_spacing=1, **options):
    cross_sections = stack_labels(labels, labels.shape[:1], "instances")
    return PlaneJoining(**options).join_planes(cross_sections, (z_spacing, 1, 1), 1, typical_area=400)


@pytest.mark.parametrize("z_spacing", [1, 3])
def test_cross_sections_of_touching_balls_are_joined(z_spacing):
    labels = make_cells(0, (60, 64, 64))[1][::z_spacing]
    assert compute_object_f1(labels, join_planes(labels, z_spacing, min_volume=500)) > 0.9


@pytest.mark.parametrize(("z_spacing", "expected_count"), [(1, 1), (12, 2)])
def test_missing_plane_is_bridged_only_if_planes_are_close(z_spacing, expected_count):
    labels = np.ones((7, 20, 20), int)
    labels[3] = 0
    assert join_planes(labels, z_spacing).max() == expected_count


@pytest.mark.parametrize(("z_spacing", "expected_count"), [(1, 0), (5, 1)])
def test_minimum_volume_is_physical(z_spacing, expected_count):
    assert join_planes(np.ones((1, 20, 20), int), z_spacing, min_volume=1000).max() == expected_count


def test_balls_on_top_of_each_other_are_split():
    z, y, x = np.indices((50, 30, 30))
    labels = (np.minimum(abs(z - 13), abs(z - 35)) ** 2 + (y - 15) ** 2 + (x - 15) ** 2 < 13**2).astype(int)
    assert compute_object_f1(labels * (1 + (z > 24)), join_planes(labels)) == 1


@pytest.mark.parametrize("object_count", [1, 2])
def test_neck_ratio_follows_the_annotation(object_count):
    labels = np.zeros((30, 20, 20), int)
    labels[:12], labels[12:18, :10], labels[18:] = 1, 1, object_count
    joining = PlaneJoining().fit_neck_ratio([LabelImage(labels, "instances")], 1, typical_area=400)
    assert join_planes(labels, max_neck_ratio=joining.max_neck_ratio).max() == object_count
