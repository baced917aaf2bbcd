"""The masks that a study scores equal those of its recipes, also where a recipe's checks apply."""

import numpy as np
import pytest

import napari_segjury as sj
from tests.studies.datasets import make_disc_dataset

METHODS = ["IMJ_OTSU", "IMJ_MEAN", "IMJ_LI"]


def make_noise(seed, shape=(96, 128)):
    return np.clip(np.random.default_rng(seed).normal(70, 8, shape), 0, 255).astype(np.uint8)


def assert_recipes_repeat_masks(study, images):
    for method in study.steps:
        for name, image in zip(study.images, images, strict=True):
            np.testing.assert_array_equal(study.mask(name, method), study.recipe_for(method).apply(image))


@pytest.mark.parametrize("task", ["binary", "instances"])
def test_empty_control_is_scored_as_empty(task):
    images, ground_truths = make_disc_dataset(2, shape=(96, 128), noise=8)
    images.append(make_noise(0))
    ground_truths.append(np.zeros((96, 128), np.uint8))
    study = sj.study(images, ground_truths, task=task, methods=METHODS)
    assert list(study.scores["DC"]["image_3"]) == [1, 1, 1, 1]
    assert not study.recipe.apply(make_noise(1)).any()
    if task == "binary":
        assert_recipes_repeat_masks(study, images)


def test_empty_frame_of_series_is_scored_as_empty():
    images, ground_truths = make_disc_dataset(2, shape=(96, 128), noise=8)
    series = [sj.Image(np.stack([image, make_noise(0)]), axes="TYX") for image in images]
    study = sj.study(series, [np.stack([labels, 0 * labels]) for labels in ground_truths], methods="IMJ_OTSU")
    assert study.scores["DC"].min() > 0.95
    assert_recipes_repeat_masks(study, series)


def test_padding_affects_neither_threshold_nor_polarity():
    images, ground_truths = make_disc_dataset(2, shape=(96, 128), noise=8)
    padding = (0, 60), (40, 0)
    images = [np.pad(255 - image, padding) for image in images]
    study = sj.study(images, [np.pad(labels, padding) for labels in ground_truths], methods=METHODS)
    assert study.steps["IMJ_OTSU"].foreground == "dark"
    assert study.scores["DC"][:, "IMJ_OTSU"].min() > 0.95
    assert_recipes_repeat_masks(study, images)
