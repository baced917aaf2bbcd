"""The docks, `sj.study` and ``segjury compare`` must give equal scores and train on equal labels."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile

import napari_segjury as sj
from napari_segjury.learning.dataset import TrainingExample
from napari_segjury.methods.registry import clear_plugins
from tests.widgets.helpers import (
    click_button,
    get_score,
    make_nuclei,
    make_square,
    run_otsu,
    set_control,
)

METRIC_KEYS = ["DC", "HAUSD", "OBJECT_F1"]


def make_class_coded_sample():
    """Return three separate squares, of which two share a class."""
    classes = np.zeros((40, 60), np.uint8)
    classes[5:15, 5:15] = classes[25:35, 5:15] = 128
    classes[10:30, 35:50] = 255
    noise = np.random.default_rng(0).integers(20, 40, classes.shape)
    return (noise + 150 * (classes > 0)).astype(np.uint8), classes


def make_time_series():
    """Return three frames with two moving objects, and their labels.

    In the last frame the image has an extra square, far from that frame's objects but not from the others'.
    """
    labels = np.zeros((3, 40, 60), np.uint8)
    for frame, left in enumerate((30, 25, 5)):
        labels[frame, 5:15, left : left + 10] = 1
        labels[frame, 25:35, left : left + 10] = 2
    foreground = labels > 0
    foreground[2, 5:15, 35:45] = True
    noise = np.random.default_rng(0).integers(20, 40, labels.shape)
    return (noise + 150 * foreground).astype(np.uint8), labels


def write_tiff(path, values):
    path.parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, values, imagej=True, metadata={"axes": "TYX"[-values.ndim :]})
    return path


@pytest.mark.parametrize(
    ("make_sample", "expected"),
    [(make_class_coded_sample, [1, 0, 1]), (make_time_series, [1200 / 1300, 30, 12 / 13])],
)
def test_dock_study_and_command_give_equal_scores(
    make_dock, queue_dialog_paths, tmp_path, make_sample, expected
):
    pixels, labels = make_sample()
    image_path = write_tiff(tmp_path / "images/a.tif", pixels)
    ground_truth_path = write_tiff(tmp_path / "masks/a.tif", labels)
    mask_path, table_path = tmp_path / "otsu.tif", tmp_path / "scores.csv"
    workbench = make_dock()
    queue_dialog_paths(image_path, ground_truth_path, mask_path)
    click_button(workbench, workbench.input_view.open_image_button)
    click_button(workbench, workbench.input_view.open_ground_truth_button)
    set_control(workbench, workbench.input_view.form["stack_mode"], "planes")
    set_control(workbench, workbench.scoring_settings_view.form["ranking_metrics"], "objects")
    run_otsu(workbench)
    assert [get_score(workbench, "IMJ_OTSU", key) for key in METRIC_KEYS] == pytest.approx(expected)

    click_button(workbench, workbench.export_view.save_mask_button)
    with tifffile.TiffFile(mask_path) as tiff:
        assert tiff.series[0].axes == "TYX"[-pixels.ndim :]
    arguments = ["compare", ground_truth_path, mask_path, "-i", "all", "-o", table_path]
    subprocess.run([sys.executable, "-m", "napari_segjury", *arguments], check=True, capture_output=True)
    assert pd.read_csv(table_path).loc[0, METRIC_KEYS].tolist() == pytest.approx(expected)

    study = sj.study([image_path], [ground_truth_path], methods=["IMJ_OTSU"], task="instances")
    assert study.scores.xs("IMJ_OTSU", level="method").iloc[0][METRIC_KEYS].tolist() == pytest.approx(
        expected
    )


@pytest.mark.parametrize("source", ["file header", "axis labels", "units", "ground truth"])
def test_time_axis_is_inferred_from_layers(viewer, make_dock, tmp_path, source):
    pixels, labels = make_time_series()
    units = {"units": ("s", "pixel", "pixel")} if source == "units" else {}
    axis_labels = {"axis_labels": ("time", "y", "x")}
    if source == "file header":
        viewer.open(write_tiff(tmp_path / "a.tif", pixels), plugin="napari")
    else:
        viewer.add_image(pixels, **units, **(axis_labels if source == "axis labels" else {}))
    viewer.add_labels(labels, name="truth", **units, **(axis_labels if source == "ground truth" else {}))
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["stack_mode"], "planes")
    run_otsu(workbench)
    assert "all 3 frames" in workbench.input_view.roi_label.text()
    assert get_score(workbench, "IMJ_OTSU", "HAUSD") == 30


def test_dock_and_study_train_on_majority_of_three_annotators(viewer, make_dock, monkeypatch):
    pixels, mask = make_nuclei()
    annotations = [np.roll(mask, shift, axis=1) for shift in (3, 0, -1)]
    training_labels, from_ground_truth = [], TrainingExample.from_ground_truth

    def record_example(*args, **kwargs):
        example = from_ground_truth(*args, **kwargs)
        training_labels.append(example.ground_truth.foreground)
        return example

    monkeypatch.setattr(TrainingExample, "from_ground_truth", record_example)
    viewer.add_image(pixels)
    layers = [
        viewer.add_labels(labels, name=f"annotator {index}") for index, labels in enumerate(annotations)
    ]
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["ground_truth"], layers[0])
    set_control(workbench, workbench.region_view.form["extra_ground_truths"], layers[1:])
    set_control(workbench, workbench.training_settings_view.form["models"], ["TUNED"])
    click_button(workbench, workbench.train_view.button)
    dock_example_count = len(training_labels)
    sj.study([pixels], [annotations], methods=["TUNED"])
    assert 0 < dock_example_count < len(training_labels)
    assert all(np.array_equal(labels, np.sum(annotations, axis=0) >= 2) for labels in training_labels)


@pytest.fixture
def registered_method():
    """Register a method that labels the pixels above a level, one label per half of the image."""

    def label_halves(pixels, level=100, side="both"):
        halves = 1 + (np.arange(pixels.shape[1]) >= pixels.shape[1] // 2)
        return (pixels > level) * (halves if side == "both" else halves == 1)

    parameters = (
        sj.Parameter("level", "The threshold.", 100, 0, 255),
        sj.Parameter("side", "The halves to label.", "both", choices=("both", "left")),
    )
    sj.register_method("HALVES", label_halves, task="instances", title="Halves", parameters=parameters)
    yield label_halves
    clear_plugins()


def test_registered_method_is_ranked_adjusted_and_saved(
    viewer, make_dock, queue_dialog_paths, tmp_path, registered_method
):
    pixels, _ = make_square()
    viewer.add_image(pixels)
    viewer.add_labels(registered_method(pixels), name="truth")
    workbench = make_dock()
    set_control(workbench, workbench.scoring_settings_view.form["ranking_metrics"], "objects")
    click_button(workbench, workbench.try_all_button)
    assert workbench.session.store.ranking.best_result.name == "HALVES"
    assert get_score(workbench, "HALVES", "OBJECT_F1") == 1 > get_score(workbench, "IMJ_OTSU", "OBJECT_F1")

    set_control(workbench, workbench.parameter_view.form["side"], "left")
    queue_dialog_paths(tmp_path / "recipe.json")
    click_button(workbench, workbench.recipe_view.save_button)
    labels = sj.Recipe.load(tmp_path / "recipe.json").apply(pixels)
    assert np.array_equal(labels, registered_method(pixels, side="left"))
