from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import napari_segjury as sj
from napari_segjury._utils.errors import InputError
from napari_segjury.learning import dino_classifier, fitting
from napari_segjury.learning.tuned_pipeline import TunedPipeline
from napari_segjury.studies.classes import ClassInventory
from napari_segjury.studies.stages import training
from tests.shared import compute_dice
from tests.studies.datasets import make_disc_dataset, make_disc_sample

IMAGES, GROUND_TRUTHS = make_disc_dataset(5)


def test_untrainable_model_is_missing_and_next_strongest_is_chosen(monkeypatch):
    def raise_missing_weights():
        raise InputError("The weights are not here.")

    monkeypatch.setattr(dino_classifier, "load_encoder", raise_missing_weights)
    study = sj.study(IMAGES[:3], GROUND_TRUTHS[:3], methods=["IMJ_MEAN", "TUNED", "DINO"])
    assert study.missing == {"DINO": "The weights are not here."}
    assert set(study.ranking.index) == {"IMJ_MEAN", "TUNED"}
    assert study.chosen == "TUNED"
    image, ground_truth = make_disc_sample(99)
    assert compute_dice(ground_truth > 0, study.recipe.apply(image)) == pytest.approx(
        study.estimate.value, abs=0.03
    )


def test_samples_outside_training_set_use_held_out_model(monkeypatch, tmp_path):
    fit_calls = []

    def record_fit(examples, keys, **options):
        fit_calls.append((examples, fitting.fit_learners(examples, keys, **options)))
        return fit_calls[-1][1]

    monkeypatch.setattr(training, "MAX_TRAINING_EXAMPLES", 2)
    monkeypatch.setattr(training, "fit_learners", record_fit)
    images = [*IMAGES[:2], *(255 - image for image in IMAGES[2:4])]
    options = {"methods": "TUNED", "groups": list("aabb"), "cache": tmp_path}
    study = sj.study(images, GROUND_TRUTHS[:4], **options)

    [(examples, results)] = fit_calls
    assert [example.group for example in examples] == [0, 1]
    for example in examples:
        is_dark = np.median(example.image.pixels) < 128
        for name, image in zip(study.images, images, strict=True):
            if (np.median(image) < 128) == is_dark and not np.array_equal(image, example.image.pixels):
                held_out_model = results["TUNED"].get_held_out_model(example.group)
                np.testing.assert_array_equal(
                    study.mask(name, "TUNED"), held_out_model.predict(sj.Image(image)).labels
                )

    resumed_study = sj.study(images[::-1], GROUND_TRUTHS[:4][::-1], **options | {"groups": list("xxyy")})
    assert len(fit_calls) == 1
    assert (
        resumed_study.recipe
        == study.recipe
        == sj.Recipe.from_fields(**dict(study.recipe) | {"step": results["TUNED"].model})
    )
    pd.testing.assert_frame_equal(resumed_study.ranking, study.ranking)


def test_failed_prediction_is_retried(monkeypatch, tmp_path):
    def raise_missing_weights(*_):
        raise InputError("The weights are not here.")

    monkeypatch.setattr(training, "MAX_TRAINING_EXAMPLES", 2)
    with monkeypatch.context() as offline:
        offline.setattr(TunedPipeline, "predict", raise_missing_weights)
        failed_study = sj.study(IMAGES[:3], GROUND_TRUTHS[:3], methods="TUNED", cache=tmp_path)
    assert list(failed_study.failures.values()) == ["The weights are not here."]
    assert sj.study(IMAGES[:3], GROUND_TRUTHS[:3], methods="TUNED", cache=tmp_path).scores["DC"].gt(0.9).all()


def test_training_samples_are_bounded_and_balanced_over_groups():
    def make_samples(size, rare_index=None, channel_count=0):
        return [
            SimpleNamespace(
                pixel_key=f"{index:03}",
                foreground_fraction=0.1 * (index > 2),
                spatial_shape=(size, size),
                profile=SimpleNamespace(channels=("channel",) * channel_count),
                classes=ClassInventory(frozenset({0, 1 + (index == rare_index)})),
            )
            for index in range(100)
        ]

    folds = [max(0, index - 96) for index in range(100)]
    assert training.select_training_samples(make_samples(100), folds) == [3, 97, 98, 99, *range(4, 16)]
    assert 50 in training.select_training_samples(make_samples(100, rare_index=50), folds)
    assert training.select_training_samples(make_samples(10_000), folds) == [3, 97]
    assert training.select_training_samples(make_samples(2000, channel_count=60), folds) == [3, 97]
