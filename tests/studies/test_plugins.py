"""Registered methods in a study."""

import numpy as np
import pytest
from scipy import ndimage

import napari_segjury as sj
from tests.studies.datasets import make_disc_dataset

pytestmark = pytest.mark.usefixtures("isolated_registry")

IMAGES, GROUND_TRUTHS = make_disc_dataset(3)


def label_bright_objects(pixels, threshold=115):
    return ndimage.label(ndimage.gaussian_filter(pixels, 1) > threshold)[0]


@pytest.mark.parametrize("task", ["binary", "instances"])
def test_plugin_labels_are_scored_unchanged(task):
    sj.register_method("DARK", lambda pixels: pixels < 115)
    sj.register_method("OBJECTS", label_bright_objects, task="instances")
    study = sj.study(IMAGES, GROUND_TRUTHS, methods="plugins", task=task)
    objects, dark_mask = label_bright_objects(IMAGES[0]), IMAGES[0] < 115
    np.testing.assert_array_equal(
        study.mask("image_1", "OBJECTS"), objects if task == "instances" else objects > 0
    )
    np.testing.assert_array_equal(study.mask("image_1", "DARK") > 0, dark_mask)
    assert study.chosen == "OBJECTS"


@pytest.mark.parametrize("task", ["binary", "instances"])
def test_vote_with_plugin_matches_its_recipe(task, tmp_path):
    sj.register_method("MINE", label_bright_objects, task="instances", title="My method", version="2.1")
    study = sj.study(IMAGES, GROUND_TRUTHS, methods=["MINE", "IMJ_OTSU", "IMJ_LI"], task=task)
    study.recipe_for("VOTE").save(tmp_path / "vote.json")
    recipe = sj.Recipe.load(tmp_path / "vote.json")
    for name, image in zip(study.images, IMAGES, strict=True):
        np.testing.assert_array_equal(study.mask(name, "VOTE"), recipe.apply(image))
    html = study.save(tmp_path / "results").read_text(encoding="utf-8")
    assert "My method [MINE]" in html
    assert "MINE 2.1" in html


def test_plugin_results_are_cached_but_failures_are_retried(tmp_path):
    calls = []

    def fail_on_first_call(pixels):
        calls.append(pixels.shape)
        if len(calls) == 1:
            raise MemoryError("Out of memory")
        return pixels > 115

    sj.register_method("FLAKY", fail_on_first_call)
    studies = [sj.study(IMAGES, GROUND_TRUTHS, methods="FLAKY", cache=tmp_path) for _ in range(3)]
    assert [len(study.failures) for study in studies] == [1, 0, 0]
    assert "Out of memory" in next(iter(studies[0].failures.values()))
    assert len(calls) == len(IMAGES) + 1

    sj.register_method("FLAKY", lambda pixels: pixels < 115)
    assert sj.study(IMAGES, GROUND_TRUTHS, methods="FLAKY", cache=tmp_path).scores["DC"].max() < 0.1


def test_broken_plugin_is_listed_as_missing(tmp_path, monkeypatch):
    metadata = tmp_path / "broken-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1.0\n", encoding="utf-8")
    (metadata / "entry_points.txt").write_text(
        "[napari_segjury.methods]\nbroken = absent_module\n", encoding="utf-8"
    )
    monkeypatch.syspath_prepend(tmp_path)
    study = sj.study(IMAGES, GROUND_TRUTHS, methods=["plugins", "IMJ_OTSU"])
    assert "absent_module" in study.missing["broken"]
    assert study.chosen == "IMJ_OTSU"
