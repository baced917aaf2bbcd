"""The fitted watershed of an instance study."""

import numpy as np
import pytest
from skimage import draw

import napari_segjury as sj
from napari_segjury.recipe.tasks import InstanceSplitting
from tests.studies.datasets import make_lobed_sample


def make_dataset(count, **options):
    return map(list, zip(*(make_lobed_sample(seed, **options) for seed in range(count)), strict=True))


@pytest.mark.parametrize("are_lobes_separate", [True, False])
def test_watershed_follows_annotation_and_recipe_repeats_scored_labels(are_lobes_separate, tmp_path):
    images, ground_truths = make_dataset(3, are_lobes_separate=are_lobes_separate)
    methods = ["IMJ_OTSU", "IMJ_LI", "IMJ_ISO"]
    study = sj.study(images, ground_truths, task="instances", methods=methods)

    assert list(study.scores["OBJECT_F1"]) == [1] * 12
    image, ground_truth = make_lobed_sample(9, are_lobes_separate=are_lobes_separate)
    for method in (*methods, "VOTE"):
        study.recipe_for(method).save(tmp_path / "recipe.json")
        recipe = sj.Recipe.load(tmp_path / "recipe.json")
        assert recipe.apply(image).max() == ground_truth.max()
        assert recipe.replace(instances=InstanceSplitting()).apply(image).max() > ground_truth.max()
        np.testing.assert_array_equal(recipe.apply(images[0]), study.mask("image_1", method))


@pytest.mark.parametrize("method", ["IMJ_OTSU", "TUNED"])
def test_held_out_labels_do_not_depend_on_their_own_ground_truth(method):
    images, ground_truths = make_dataset(2, are_lobes_separate=True)
    merged = make_lobed_sample(0, are_lobes_separate=False)[1]
    studies = [
        sj.study(images, [first, ground_truths[1]], task="instances", methods=method)
        for first in (ground_truths[0], merged)
    ]
    np.testing.assert_array_equal(*(study.mask("image_1", method) for study in studies))
    assert studies[0].mask("image_2", method).max() > studies[1].mask("image_2", method).max()


def test_single_image_fits_watershed_on_other_strips():
    image, ground_truth = make_lobed_sample(0, are_lobes_separate=False)
    study = sj.study(image, ground_truth, task="instances", methods="IMJ_OTSU")
    assert study.scores["OBJECT_F1"].item() == 1


def test_vote_with_instance_method_uses_each_voters_watershed(plugin_registry):
    images, ground_truths = make_dataset(2, are_lobes_separate=False)
    sj.register_method("WHOLE", lambda pixels: pixels > 120, task="instances")
    study = sj.study(images, ground_truths, task="instances", methods=["WHOLE", "IMJ_OTSU", "IMJ_LI"])
    recipe = sj.Recipe.model_validate_json(study.recipe_for("VOTE").model_dump_json())
    assert study.scores["OBJECT_F1"]["image_1", "VOTE"] == 1 > study.scores["OBJECT_F1"]["image_1", "WHOLE"]
    np.testing.assert_array_equal(recipe.apply(images[0]), study.mask("image_1", "VOTE"))


def test_annotators_consensus_keeps_touching_objects_apart():
    images, ground_truths = make_dataset(2, are_lobes_separate=True)
    annotations = []
    for seed, labels in enumerate(ground_truths):
        renumbered = np.where(labels > 0, 20 - labels, 0)
        renumbered[draw.disk((5, 5), 3)] = 30
        annotations.append([make_lobed_sample(seed, are_lobes_separate=False)[1], labels, renumbered])
    study = sj.study(images, annotations, task="instances", methods="IMJ_OTSU")
    assert len(np.unique(study.open("image_1").truth)) == len(np.unique(ground_truths[0]))
    assert study.recipe.apply(images[0]).max() == ground_truths[0].max()
