import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import napari_segjury as sj
from napari_segjury._utils.errors import InputError
from napari_segjury.image.image import Image, as_image
from napari_segjury.learning.unet import model as model_module
from tests.learning.unet.cells import compute_object_f1, get_instance_result, make_cells

PIXELS, LABELS = make_cells(10)


def predict_labels(pixels):
    return get_instance_result().model.predict(as_image(pixels)).labels


@pytest.fixture
def recipe_path(tmp_path):
    sj.Recipe(step=get_instance_result().model).save(tmp_path / "recipe.json")
    return tmp_path / "recipe.json"


def test_recipe_has_version_2_and_repeats_the_prediction(recipe_path):
    recipe = sj.Recipe.load(recipe_path)
    assert (recipe.version, recipe.output_task) == (2, "instances")
    np.testing.assert_array_equal(recipe.apply(PIXELS), predict_labels(PIXELS))


@pytest.mark.parametrize(
    "changes",
    [
        {"weights": "not base64"},
        {"weights": "AAAA"},
        {"decoder_count": 1},
        {"decoding": None},
        {"class_gains": [1]},
        {"encoders": {"sam2": "main"}},
    ],
)
def test_corrupt_recipe_is_rejected(recipe_path, changes):
    content = json.loads(recipe_path.read_text())
    content["step"] |= changes
    recipe_path.write_text(json.dumps(content))
    with pytest.raises(InputError, match="corrupt"):
        sj.Recipe.load(recipe_path).apply(PIXELS)


@pytest.mark.parametrize("converted", [PIXELS.astype(np.uint16) * 257, PIXELS / 255, PIXELS // 6])
def test_prediction_is_invariant_to_dtype_and_exposure(converted):
    assert compute_object_f1(predict_labels(PIXELS), predict_labels(converted)) > 0.9


@pytest.mark.parametrize("noise", [0, 1, 4])
@pytest.mark.parametrize("shape", [(1, 1), (70, 130)])
def test_empty_image_stays_empty(noise, shape):
    labels = predict_labels(np.random.default_rng(0).normal(30, noise, shape).astype(np.uint8))
    assert labels.shape == shape
    assert not labels.any()


def test_single_cell_in_a_large_field_is_found():
    pixels = np.random.default_rng(0).normal(30, 4, (500, 500))
    radii = np.hypot(*np.indices(pixels.shape) - 200)
    labels = predict_labels((pixels + (radii < 13) * (180 - 7 * radii)).astype(np.uint8))
    assert compute_object_f1(radii < 13, labels) == 1


def test_non_finite_pixels_are_background():
    pixels = PIXELS.astype(np.float32)
    pixels[:20] = np.nan
    labels = predict_labels(pixels)
    assert not labels[:20].any()
    assert np.mean((labels > 0)[24:] == (LABELS > 0)[24:]) > 0.9


def test_tiles_leave_no_seams(monkeypatch):
    pixels = make_cells(11, (150, 210))[0]
    expected = predict_labels(pixels)
    monkeypatch.setattr(model_module, "_MAX_TILE_SIZE", 2)
    assert compute_object_f1(expected, predict_labels(pixels)) > 0.95


def test_tiling_plan_stretches_all_tiles_alike():
    samples = SimpleNamespace(tile_size=2048, read_windows=lambda size, count: [as_image(PIXELS)])
    plan = pickle.loads(pickle.dumps(get_instance_result().model.plan_tiling(samples)))
    assert plan.tile_size % plan.alignment == plan.halo % plan.alignment == 0
    np.testing.assert_array_equal(plan.step.predict(as_image(PIXELS)).labels, predict_labels(PIXELS))
    assert predict_labels(PIXELS // 6).any()
    assert not plan.step.predict(as_image(PIXELS // 6)).labels.any()


@pytest.mark.parametrize(("axes", "copy_count"), [("ZYX", 1), ("TYX", 3)])
def test_objects_are_joined_along_z_but_not_along_t(axes, copy_count):
    image = Image(np.stack([PIXELS] * 3), spacing=(2, 1, 1), axes=axes)
    assert predict_labels(image).max() == copy_count * predict_labels(PIXELS).max()
