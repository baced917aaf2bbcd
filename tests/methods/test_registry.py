"""Registration, selection and execution of plugin methods."""

import json
import pickle
import time

import numpy as np
import pandas as pd
import pytest
import tifffile
from skimage import measure

import napari_segjury as sj
from napari_segjury.methods.registry import METHOD_SPECS, clear_plugins, select_methods
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.vote import Vote

pytestmark = pytest.mark.usefixtures("plugin_registry")

PIXELS = np.full((40, 60), 10, np.uint8)
PIXELS[5:20, 5:20], PIXELS[5:20, 20:35], PIXELS[30, 50] = 100, 200, 250


def threshold_at_50(pixels):
    return pixels > 50


def label_by_value(pixels):
    return np.where(pixels > 50, pixels, 0)


def make_recipe(key, **fields):
    return sj.Recipe.from_images(MethodSettings(method=key), [sj.Image(PIXELS)], **fields)


def test_registered_method_is_listed_and_selected_by_task():
    sj.register_method("MASK", threshold_at_50, title="Mine")
    sj.register_method("CLASSES", label_by_value, task="classes")
    assert sj.METHODS["MASK"].title == "Mine"
    assert "PIXEL" in METHOD_SPECS.keys() - sj.METHODS.keys()
    selected = select_methods("all", is_color=False, task="instances", include_trained=True)
    assert selected == [*select_methods("paper", is_color=False), "TUNED", "PIXEL", "DINO", "UNET", "MASK"]
    assert select_methods("all", task="classes", include_trained=True) == ["PIXEL", "DINO", "UNET", "CLASSES"]
    with pytest.raises(sj.InputError, match="cannot compete in the task 'classes'"):
        select_methods("MASK", task="classes")


@pytest.mark.parametrize("key", ["IMJ_OTSU", "imj_otsu", "PIXEL", "paper", "VOTE", "VOTE_UV", "a/b", "", 3])
def test_reserved_or_malformed_key_is_rejected(key):
    with pytest.raises(sj.InputError, match="key"):
        sj.register_method(key, threshold_at_50)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "objects"}, "instances"),
        ({"halo": -1}, "halo"),
        ({"parameters": [sj.Parameter("smooth", "", True)]}, "already in use"),
        ({"parameters": [sj.Parameter("size", "", 3)]}, "low and high"),
        ({"parameters": [sj.Parameter("size", "", 30, 1, 9)]}, "from 1 to 9"),
    ],
)
def test_invalid_declaration_is_rejected(options, message):
    with pytest.raises(sj.InputError, match=message):
        sj.register_method("MINE", threshold_at_50, **options)
    assert "MINE" not in sj.METHODS


def test_registering_again_replaces_function_and_cache_key():
    sj.register_method("MINE", threshold_at_50)
    cache_key = sj.METHODS["MINE"].cache_key
    sj.register_method("MINE", lambda pixels: pixels > 150)
    assert sj.METHODS["MINE"].cache_key != cache_key
    np.testing.assert_array_equal(sj.segment(PIXELS, "MINE"), PIXELS > 150)


def test_labels_are_postprocessed_only_on_request():
    sj.register_method("DARK", lambda pixels: pixels < 50)
    np.testing.assert_array_equal(sj.segment(PIXELS, "DARK"), PIXELS < 50)
    mask = sj.segment(PIXELS, "DARK", foreground="bright", cleanup="light")
    np.testing.assert_array_equal(mask, np.isin(PIXELS, [100, 200]))
    assert MethodSettings(method="DARK", cleanup="light").to_options() == {"cleanup": "light"}


def test_parameters_are_validated_and_rescaled():
    calls = []
    parameters = [
        sj.Parameter("size", "", 1.5, 0, 9, "px"),
        sj.Parameter("model", "", "a", choices=("a", "b")),
    ]
    sj.register_method("MINE", lambda pixels, **values: calls.append(values) or pixels, parameters=parameters)
    recipe = sj.Recipe(step=MethodSettings.from_options("MINE", model="b"), pixel_size=1)
    recipe.apply(sj.Image(PIXELS, spacing=(0.5, 0.5)))
    assert calls == [{"size": 3.0, "model": "b"}]
    with pytest.raises(sj.InputError, match="'a' or 'b'"):
        sj.segment(PIXELS, "MINE", model="c")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda pixels: 1 / 0, "ZeroDivisionError"),
        (lambda pixels: pixels[1:], r"shape (39, 60)"),
        (lambda pixels: pixels / 2, "float64"),
        (lambda pixels: None, "object"),
        (lambda pixels: -pixels.astype(int), "negative"),
    ],
)
def test_failure_is_recorded_and_other_methods_run(function, message):
    sj.register_method("BROKEN", function)
    masks = sj.segment_all(PIXELS, methods=["BROKEN", "IMJ_OTSU"])
    assert list(masks) == ["IMJ_OTSU"]
    assert message in masks.failures["BROKEN"]


def test_calls_get_private_pixels_and_never_overlap():
    active_calls = []

    def overwrite_pixels(pixels):
        active_calls.append(None)
        time.sleep(0.005)
        assert len(active_calls) == 1
        mask, pixels[...] = pixels > 50, 0
        active_calls.pop()
        return mask

    for index in range(4):
        sj.register_method(f"M{index}", overwrite_pixels)
    masks = sj.segment_all(PIXELS.copy(), methods="plugins", workers=4)
    assert [mask.sum() for mask in masks.values()] == [451] * 4


@pytest.mark.parametrize(
    ("axes", "spacing", "object_count"), [("TYX", None, 4), ("QYX", None, 4), ("ZYX", (1, 1, 1), 2)]
)
def test_instances_are_distinct_between_planes_unless_volume(axes, spacing, object_count):
    sj.register_method("MINE", lambda pixels: measure.label(pixels > 50), task="instances")
    labels = sj.segment(sj.Image(np.stack([PIXELS] * 2), spacing=spacing, axes=axes), "MINE")
    assert np.unique(labels).tolist() == list(range(object_count + 1))


def test_recipe_converts_labels_to_its_task():
    sj.register_method("MASK", threshold_at_50)
    sj.register_method("OBJECTS", label_by_value, task="instances")
    np.testing.assert_array_equal(make_recipe("OBJECTS").apply(PIXELS), label_by_value(PIXELS))
    np.testing.assert_array_equal(
        make_recipe("OBJECTS", task="binary").apply(PIXELS), PIXELS > 50, strict=True
    )
    np.testing.assert_array_equal(
        make_recipe("MASK", task="instances").apply(PIXELS), measure.label(PIXELS > 50)
    )


@pytest.mark.parametrize("task", ["instances", "classes"])
def test_vote_keeps_touching_labels_distinct(tmp_path, task):
    sj.register_method("A", label_by_value, task=task)
    sj.register_method(
        "B", lambda pixels: label_by_value(pixels) // (50 if task == "instances" else 1), task=task
    )
    sj.register_method("EMPTY", np.zeros_like, task=task)
    vote = Vote.from_steps([MethodSettings(method=key) for key in ("A", "B", "EMPTY")], task)
    sj.Recipe(step=vote).save(tmp_path / "recipe.json")
    labels, expected = sj.Recipe.load(tmp_path / "recipe.json").apply(PIXELS), label_by_value(PIXELS)
    np.testing.assert_array_equal(measure.label(labels), measure.label(expected))
    assert task == "instances" or np.array_equal(labels, expected)


def test_recipe_requires_registered_key_and_version(tmp_path):
    path = tmp_path / "recipe.json"
    sj.register_method("MINE", threshold_at_50, version="1.2")
    make_recipe("MINE").save(path)
    assert json.loads(path.read_bytes())["version"] == 2
    pickled = pickle.dumps(sj.Recipe.load(path))  # as it reaches a cluster worker
    sj.register_method("MINE", threshold_at_50, version="2.0")
    for use_recipe in (lambda: sj.Recipe.load(path), lambda: pickle.loads(pickled).apply(PIXELS)):
        with pytest.raises(sj.InputError, match=r"version 1\.2, but version 2\.0"):
            use_recipe()
    clear_plugins()
    for use_recipe in (lambda: sj.Recipe.load(path), lambda: pickle.loads(pickled).apply(PIXELS)):
        with pytest.raises(sj.InputError, match=r"'MINE' \(version 1\.2\) is not registered"):
            use_recipe()


def test_batch_measures_labels_with_gaps_and_classes(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS)
    tifffile.imwrite(tmp_path / "b.tif", PIXELS[:25])
    for task in ("instances", "classes"):
        sj.register_method(task.upper(), label_by_value, task=task)
        batch = sj.apply_recipe(make_recipe(task.upper()), tmp_path, tmp_path / task)
        assert batch.measurements.object_count.tolist() == [3, 2]
        np.testing.assert_array_equal(tifffile.imread(tmp_path / task / "a_mask.tif"), label_by_value(PIXELS))
    assert batch.measurements.area_px_class_250.tolist() == [1, 0]
    objects = pd.read_csv(tmp_path / "instances/objects.csv").query("image == 'a'")
    assert objects[["label", "area_px"]].to_numpy().tolist() == [[100, 225], [200, 225], [250, 1]]
