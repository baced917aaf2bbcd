"""Released model recipes. Never edit the version_1 files: users have saved files like them."""

import json
from pathlib import Path

import pytest

import napari_segjury as sj
from tests.learning.datasets import require_weights


@pytest.mark.parametrize(("kind", "expected_dice"), [("tuned", 0.876), ("pixel", 0.979), ("dino", 0.975)])
def test_stored_model_reproduces_its_dice(kind, expected_dice):
    recipe = sj.Recipe.load(Path(__file__).parent / f"version_1_{kind}.json")
    if kind == "dino":
        require_weights()
    image, ground_truth = sj.make_sample("nuclei", shape=(128, 160), seed=9)
    assert sj.compare(ground_truth, recipe.apply(image))["DC"].item() == pytest.approx(
        expected_dice, abs=0.003
    )


@pytest.mark.parametrize("field", [{"mix": [1e308]}, {"least_contrast": 1e308}, {"ranges": [[-1e308, 255]]}])
def test_parameter_beyond_float32_is_refused(tmp_path, field):
    content = json.loads(Path(__file__).with_name("version_1_pixel.json").read_bytes())
    step = content["step"]
    (step["reading"] if "ranges" in field else step["features"]["signals"][0]).update(field)
    (tmp_path / "recipe.json").write_text(json.dumps(content))
    with pytest.raises(sj.InputError, match="Cannot use the recipe"):
        sj.Recipe.load(tmp_path / "recipe.json")
