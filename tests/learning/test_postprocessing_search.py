import numpy as np
import pytest

from napari_segjury.learning.cross_validation import build_postprocessing_grid
from napari_segjury.learning.training_set import build_training_set
from napari_segjury.methods.postprocessing import Postprocessing
from tests.learning.datasets import make_examples, make_sample


def test_min_area_candidates_are_smaller_for_few_objects():
    small_sample_grid, large_sample_grid = (
        build_postprocessing_grid([np.full(count, 10_000)], is_fully_annotated=True, include_morphology=False)
        for count in (3, 300)
    )
    assert max(small_sample_grid["min_area"]) < 1000 < max(large_sample_grid["min_area"])


def test_grid_is_independent_of_the_held_out_fold():
    def build_grids(first_radius):
        samples = [make_sample(seed, radius=radius) for seed, radius in enumerate((first_radius, 12, 12))]
        training_set = build_training_set(make_examples(samples), None)
        return [training_set.get_postprocessing_grid(fold, include_morphology=True) for fold in (0, 1)]

    original, modified = build_grids(3), build_grids(9)
    assert original[0] == modified[0]
    assert original[1] != modified[1]


@pytest.mark.parametrize(
    ("postprocessing", "expected_area"),
    [
        (Postprocessing(), 97),
        (Postprocessing(max_hole_area=3), 97),
        (Postprocessing(max_hole_area=4), 101),
        (Postprocessing(min_area_fraction=1), 96),
    ],
)
def test_postprocessing_areas_are_pixel_counts(postprocessing, expected_area):
    mask = np.zeros((20, 20), bool)
    mask[2:12, 2:12], mask[5:7, 5:7], mask[17, 17] = True, False, True
    assert postprocessing.postprocess_mask(mask).sum() == expected_area
