"""The error map and its regions."""

import numpy as np
import pytest

from napari_segjury.evaluation.evaluator import Evaluator
from napari_segjury.evaluation.overlays import (
    CLASS_ERROR,
    FALSE_NEGATIVE,
    FALSE_POSITIVE,
    MERGE_ERROR,
    SPLIT_ERROR,
    TRUE_POSITIVE,
    ErrorRegion,
    find_error_regions,
)
from napari_segjury.image.ground_truth import GroundTruth
from napari_segjury.image.label_image import LabelImage


def compute_row_errors(truth, mask, kind="instances", region=None, **options):
    ground_truth = GroundTruth((LabelImage(np.array([truth]), kind),), region)
    return (
        Evaluator(ground_truth, **options).compute_error_map(LabelImage(np.array([mask]), kind))[0].tolist()
    )


def test_each_kind_of_error_is_marked():
    errors = compute_row_errors([1, 0, 2, 0, 0, 3, 3, 0, 4, 5], [1, 0, 0, 2, 0, 3, 4, 0, 5, 5])
    assert errors == [
        TRUE_POSITIVE,
        0,
        FALSE_NEGATIVE,
        FALSE_POSITIVE,
        0,
        *[SPLIT_ERROR] * 2,
        0,
        *[MERGE_ERROR] * 2,
    ]


def test_pixels_outside_the_region_are_unmarked():
    assert compute_row_errors([1, 1, 0], [1, 2, 3], region=np.array([[True, False, False]])) == [
        TRUE_POSITIVE,
        0,
        0,
    ]


@pytest.mark.parametrize(("task", "expected"), [("classes", CLASS_ERROR), ("binary", TRUE_POSITIVE)])
def test_wrong_class_is_an_error_only_if_classes_are_scored(task, expected):
    assert compute_row_errors([1, 0, 2], [1, 0, 1], "classes", task=task) == [TRUE_POSITIVE, 0, expected]


def test_objects_of_different_frames_are_not_a_split():
    truth = np.ones((2, 4, 4), bool)
    evaluator = Evaluator(GroundTruth((LabelImage(truth, "binary", axes="TYX"),)))
    error_map = evaluator.compute_error_map(LabelImage(truth * np.array([1, 2])[:, None, None], "instances"))
    assert (error_map == TRUE_POSITIVE).all()


def test_regions_are_sorted_by_area_and_stay_within_frames():
    error_map = np.zeros((3, 6, 6), np.uint8)
    error_map[0, 4:] = SPLIT_ERROR
    error_map[1, 0, :2] = error_map[2, 0, :3] = FALSE_NEGATIVE
    assert find_error_regions(error_map, "ZYX") == [
        ErrorRegion(FALSE_NEGATIVE, 5, np.s_[1:3, 0:1, 0:3], (2,)),
        ErrorRegion(SPLIT_ERROR, 12, np.s_[0:1, 4:6, 0:6], (0,)),
    ]
    regions = find_error_regions(error_map, "TYX")
    assert [(region.area, region.plane_index) for region in regions] == [(3, (2,)), (2, (1,)), (12, (0,))]
