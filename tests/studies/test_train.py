import numpy as np
import pytest
from typer.testing import CliRunner

import napari_segjury as sj
from napari_segjury.cli.app import app
from napari_segjury.learning.fitting import FitResult
from napari_segjury.studies import api
from tests.shared import compute_dice
from tests.studies.datasets import make_disc_dataset, make_disc_sample, make_lobed_sample, write_disc_dataset


@pytest.mark.parametrize("method", ["TUNED", "PIXEL"])
def test_recipe_equals_that_of_study(method):
    images, ground_truths = make_disc_dataset(3)
    progress = []
    recipe = sj.train_model(
        images, ground_truths, method=method, progress=lambda *call: progress.append(call)
    )
    assert recipe == sj.study(images, ground_truths, methods=method).recipe
    assert progress == sorted(progress)
    assert progress[-1] == (100, 100)


@pytest.mark.parametrize("are_lobes_separate", [True, False])
def test_binary_model_gets_fitted_watershed(are_lobes_separate):
    image, ground_truth = make_lobed_sample(0, are_lobes_separate=are_lobes_separate)
    recipe = sj.train_model([image], [ground_truth], task="instances", method="TUNED")
    assert recipe.apply(make_lobed_sample(1, are_lobes_separate=True)[0]).max() == ground_truth.max()


def test_only_annotated_region_is_trained_on():
    image, ground_truth = make_disc_sample(0)
    region = np.zeros(image.shape, bool)
    region[:, :42] = True
    mislabeled = np.where(region, ground_truth, ground_truth == 0)
    recipe = sj.train_model([image], [mislabeled], regions=[region], method="TUNED")
    assert compute_dice(ground_truth > 0, recipe.apply(image)) > 0.9


def test_default_is_strongest_model_whose_weights_are_available(monkeypatch, caplog):
    fit_learners, requested_keys = api.fit_learners, []

    def fit_without_downloads(examples, keys, **options):
        requested_keys.extend(keys)
        if api.TRAINED_SPECS[keys[0]].needs_download:
            return {keys[0]: FitResult(None, failure="No connection.")}
        return fit_learners(examples, keys, **options)

    monkeypatch.setattr(api, "fit_learners", fit_without_downloads)
    assert sj.train_model(*make_disc_dataset(2)).step.kind == "pixel"
    assert requested_keys[-2:] == ["DINO", "PIXEL"]
    assert "was skipped. No connection." in caplog.text
    with pytest.raises(ValueError, match="No connection"):
        sj.train_model(*make_disc_dataset(2), method="DINO")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "IMJ_OTSU"}, "not trainable"),
        ({"method": "PIXLE"}, "PIXEL"),
        ({"method": "TUNED", "task": "classes"}, "task 'classes'"),
        ({"cleanup": "none"}, "cleanup"),
    ],
)
def test_invalid_arguments_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        sj.train_model(*make_disc_dataset(1), **options)


def test_command_writes_recipe_and_reports_unusable_file(tmp_path):
    images, masks = write_disc_dataset(tmp_path, 3)
    arguments = ["train", str(images), str(masks), "-m", "TUNED", "--task", "instances", "-o"]
    assert CliRunner().invoke(app, [*arguments, str(tmp_path / "model.json")]).exit_code == 0
    assert sj.Recipe.load(tmp_path / "model.json").apply(make_disc_sample(7)[0]).max() == 3
    assert "--overwrite" in CliRunner().invoke(app, [*arguments, str(tmp_path / "model.json")]).stderr

    (images / "s0.tif").write_bytes(b"damaged")
    result = CliRunner().invoke(app, [*arguments, str(tmp_path / "output")])
    assert (result.exit_code, "Error: s0 was left out" in result.stderr) == (1, True)
    assert (tmp_path / "output" / "recipe.json").is_file()
