"""Instance studies on stacks whose file does not name the axis."""

import numpy as np
import pytest

import napari_segjury as sj
from tests.studies.datasets import make_disc_dataset


def make_ball_stack(seed):
    planes, rows, columns = np.indices((16, 32, 60))
    labels = np.zeros(planes.shape, np.uint8)
    for label, (plane, column) in enumerate([(5, 10), (10, 30), (7, 50)], start=1):
        labels[(planes - plane) ** 2 + (rows - 16) ** 2 + (columns - column) ** 2 < 25] = label
    return np.random.default_rng(seed).normal(50 + 120.0 * (labels > 0), 5).astype(np.uint8), labels


@pytest.mark.parametrize("is_binary", [False, True])
def test_objects_that_continue_across_planes_make_a_volume(is_binary, tmp_path):
    images, ground_truths = zip(*map(make_ball_stack, range(2)), strict=True)
    ground_truths = [labels > 0 if is_binary else labels for labels in ground_truths]
    study = sj.study(list(images), ground_truths, task="instances", methods="IMJ_OTSU")
    study.recipe.save(tmp_path / "recipe.json")
    recipe = sj.Recipe.load(tmp_path / "recipe.json")
    assert list(study.scores["OBJECT_F1"]) == [1, 1]
    assert (recipe.stack_axis, recipe.apply(make_ball_stack(5)[0]).max()) == ("Z", 3)
    assert any("volumes" in note for note in study.notes)


def test_objects_that_are_numbered_per_plane_make_a_series():
    images, ground_truths = make_disc_dataset(4, noise=5)
    stack = np.stack([np.where(labels, labels + 3 * index, 0) for index, labels in enumerate(ground_truths)])
    study = sj.study([np.stack(images)], [stack], task="instances", methods="IMJ_OTSU")
    assert study.scores["OBJECT_F1"].item() == 1
    assert (study.recipe.stack_axis, study.recipe.apply(np.stack(images)).max()) == ("T", 12)


def test_recipe_from_planes_leaves_axis_unknown():
    study = sj.study(*make_disc_dataset(2), task="instances", methods="IMJ_OTSU", volume=True)
    assert study.recipe.stack_axis is None
