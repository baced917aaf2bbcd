"""The task is preselected from the ground truth, and scores, models, votes, layers and recipes follow it."""

import numpy as np
import pytest
import tifffile
from qtpy.QtWidgets import QApplication
from scipy import ndimage

import napari_segjury as sj
from napari_segjury.image.label_array import LabelArray
from napari_segjury.learning import pretrained_weights
from napari_segjury.methods.registry import clear_plugins
from napari_segjury.widgets.study_dock import StudyDock
from tests.widgets.helpers import click_button, get_score, get_status_message, run_otsu, set_control

ROWS, COLUMNS = np.indices((64, 96))
DISC_CENTERS = [(16, 16), (16, 34), (46, 20), (46, 60), (46, 78), (16, 70)]
CLASS_NAMES = {1: "Stroma", 2: "<b>Tumor"}


def make_discs():
    """Return six discs, of which two pairs touch."""
    distances = np.array([np.hypot(ROWS - row, COLUMNS - column) for row, column in DISC_CENTERS])
    return ((distances.argmin(axis=0) + 1) * (distances.min(axis=0) < 10.5)).astype(np.uint8)


def make_classes():
    """Return the classes 0, 1 and 2 in repeated stripes."""
    return ((ROWS + COLUMNS) // 16 % 3).astype(np.uint8)


def render_labels(levels):
    return (np.random.default_rng(0).integers(20, 40, levels.shape) + levels).astype(np.uint8)


def save_recipe(workbench, queue_dialog_paths, tmp_path):
    queue_dialog_paths(tmp_path / "recipe.json")
    click_button(workbench, workbench.recipe_view.save_button)
    return sj.Recipe.load(tmp_path / "recipe.json")


def keep_as_layer(workbench):
    click_button(workbench, workbench.selection_view.keep_button)
    return workbench.session.viewer.layers.selection.active


@pytest.fixture
def class_methods():
    keys = []
    for offset in (0, 8, 48):
        keys.append(f"LEVELS_{offset}")
        sj.register_method(
            keys[-1], lambda pixels, o=offset: np.digitize(pixels, [70 + o, 150 + o]), task="classes"
        )
    yield keys
    clear_plugins()


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (make_discs() > 0, "binary"),
        (make_discs(), "instances"),
        (make_discs() * (make_discs() < 3), "instances"),
        (make_classes(), "classes"),
        (make_classes() + 1, "classes"),
        (np.array([0, 128, 255], np.uint8)[make_classes()], "classes"),
        (np.where(make_discs() == 3, 2, (ROWS % 30 < 3) | (COLUMNS < 3)), "classes"),
    ],
    ids=["mask", "objects", "two objects", "classes", "no zero", "gray levels", "connected network"],
)
def test_task_is_preselected_from_the_ground_truth(viewer, make_dock, labels, task):
    viewer.add_labels(labels, name="truth")
    workbench = make_dock()
    assert workbench.input_view.form["task"].value == workbench.session.store.reference.evaluator.task == task


@pytest.mark.parametrize(
    ("size", "class_names", "task"),
    [(4, "ABABA", "instances"), (15, "ABABA", "classes"), (15, "AAAAA", "instances"), (15, "AA", "binary")],
)
def test_task_is_preselected_from_shapes(viewer, make_dock, size, class_names, task):
    viewer.add_image(render_labels(make_discs()))
    boxes = [[[5, 18 * index], [5 + size, 18 * index + size]] for index in range(len(class_names))]
    viewer.add_shapes(boxes, shape_type="rectangle", name="truth", features={"class": list(class_names)})
    assert make_dock().input_view.form["task"].value == task


def test_selected_task_lasts_until_another_ground_truth_is_chosen(viewer, make_dock):
    discs = make_discs()
    viewer.add_image(render_labels(150 * (discs > 0)))
    viewer.add_labels(discs, name="truth")
    other = viewer.add_labels(make_classes(), name="other")
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["task"], "binary")
    assert run_otsu(workbench).data.max() == get_score(workbench, "IMJ_OTSU") == 1
    assert "objects of the ground truth are merged" in workbench.summary_view.advice_label.text()
    set_control(workbench, workbench.input_view.form["ground_truth"], other)
    assert workbench.input_view.form["task"].value == "classes"


@pytest.mark.parametrize("has_ground_truth", [True, False])
def test_objects_are_split_without_specks_in_scores_layers_and_recipes(
    viewer, make_dock, queue_dialog_paths, tmp_path, has_ground_truth
):
    discs = make_discs()
    foreground = discs > 0
    foreground[30:33, 45:48] = foreground[58:61, 40:43] = True
    pixels = render_labels(150 * foreground)
    viewer.add_image(pixels)
    if has_ground_truth:
        viewer.add_labels(discs, name="truth")
    workbench = make_dock()
    if not has_ground_truth:
        set_control(workbench, workbench.input_view.form["task"], "instances")
    labels = run_otsu(workbench).data
    assert sj.compare(discs, {"a": labels}, indices=["OBJECT_F1"]).loc["a", "OBJECT_F1"] == 1
    assert "6 objects" in workbench.selection_view.description_label.text()
    assert not has_ground_truth or "Object F1 1.000" in workbench.summary_view.summary_label.text()
    recipe = save_recipe(workbench, queue_dialog_paths, tmp_path)
    assert np.array_equal(recipe.apply(pixels), labels)
    assert not recipe.apply(render_labels(0 * discs)).any()


def test_correcting_a_result_keeps_its_objects_and_the_task(viewer, make_dock):
    viewer.add_image(render_labels(150 * (make_discs() > 0)))
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["task"], "instances")
    run_otsu(workbench)
    click_button(workbench, workbench.annotation_view.correct_button)
    assert workbench.session.settings.ground_truth.data.max() == 6
    assert get_score(workbench, "IMJ_OTSU", "OBJECT_F1") == 1


@pytest.mark.parametrize(("axis_type", "object_count"), [("Z", 6), ("T", 18)])
def test_unknown_stack_axis_is_asked_for_before_counting(
    viewer, make_dock, queue_dialog_paths, tmp_path, axis_type, object_count
):
    mask = ndimage.binary_erosion(make_discs() > 0, iterations=6)
    pixels = render_labels(np.stack([150 * mask] * 3))
    viewer.add_image(pixels, rgb=False)
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["stack_mode"], "planes")
    set_control(workbench, workbench.input_view.form["task"], "instances")
    click_button(workbench, workbench.try_all_button)
    assert "Planes are" in get_status_message(workbench)
    assert not workbench.session.store.results
    set_control(workbench, workbench.input_view.form["stack_axis"], axis_type)
    assert run_otsu(workbench).data.max() == object_count
    assert save_recipe(workbench, queue_dialog_paths, tmp_path).apply(pixels).max() == object_count


def test_classes_are_ranked_fused_named_and_saved(
    viewer, make_dock, queue_dialog_paths, tmp_path, class_methods
):
    classes = make_classes()
    pixels = render_labels(80 * classes)
    viewer.add_image(pixels)
    viewer.add_labels(LabelArray(classes, "classes", CLASS_NAMES, {}, "YX"), name="truth")
    viewer.add_labels(np.where(classes == 2, 2, 0), name="mine")
    workbench = make_dock()
    set_control(workbench, workbench.training_settings_view.form["models"], [])
    click_button(workbench, workbench.try_all_button)
    store = workbench.session.store
    assert store.ranking.ranks.keys() == {*class_methods, "mine"}
    assert get_score(workbench, "LEVELS_0") == 1 > get_score(workbench, "LEVELS_48")
    assert store.ranking.scores["mine"].by_class[2].values["DC"] == 1
    assert "&lt;b&gt;Tumor:&nbsp;1.000" in workbench.selection_view.class_legend_label.text()

    keep_as_layer(workbench)
    store.select_result("LEVELS_48")
    workbench.session.wait_until_idle()
    assert workbench.session.preview.layer.visible

    workbench.session.fuse_results(class_methods)
    workbench.session.wait_until_idle()
    layer = viewer.layers["VOTE"]
    assert np.array_equal(layer.data, classes)
    assert layer.features["class"].tolist() == ["0", *CLASS_NAMES.values()]
    recipe = save_recipe(workbench, queue_dialog_paths, tmp_path)
    assert np.array_equal(recipe.apply(pixels), classes)
    assert recipe.class_names == CLASS_NAMES


@pytest.mark.parametrize("task", ["instances", "classes"])
def test_unet_is_trained_for_the_task(viewer, make_dock, queue_dialog_paths, tmp_path, monkeypatch, task):
    monkeypatch.setattr(pretrained_weights, "has_local_weights", lambda: True)
    ground_truth = make_discs() if task == "instances" else np.array([0, 100, 200], np.uint8)[make_classes()]
    pixels = render_labels(150 * (ground_truth > 0) if task == "instances" else ground_truth)
    viewer.add_image(pixels)
    viewer.add_labels(ground_truth, name="truth")
    workbench = make_dock()
    assert "UNET" in workbench.training_settings_view.form["models"].value
    workbench.session.settings.models = ("UNET",)
    click_button(workbench, workbench.try_all_button if task == "classes" else workbench.train_view.button)
    assert list(workbench.session.store.results) == ["UNET"]
    assert get_score(workbench, "UNET") > 0.7
    labels, recipe = keep_as_layer(workbench).data, save_recipe(workbench, queue_dialog_paths, tmp_path)
    assert recipe.output_task == task
    assert task != "classes" or np.unique(labels).tolist() == [0, 100, 200]
    assert np.array_equal(recipe.apply(pixels), labels)


def test_try_all_methods_starts_no_download(viewer, make_dock, monkeypatch):
    monkeypatch.setattr(pretrained_weights, "has_local_weights", lambda: False)
    viewer.add_image(render_labels(80 * make_classes()))
    viewer.add_labels(make_classes(), name="truth")
    workbench = make_dock()
    workbench.session.settings.models = ("UNET",)
    click_button(workbench, workbench.try_all_button)
    assert not workbench.session.store.results
    assert "download the weights for U-Net" in get_status_message(workbench)


def test_script_reproduces_the_class_scores(viewer, make_dock, class_methods):
    viewer.add_image(render_labels(80 * make_classes()))
    viewer.add_labels(make_classes(), name="truth")
    workbench = make_dock()
    set_control(workbench, workbench.training_settings_view.form["models"], [])
    click_button(workbench, workbench.try_all_button)
    click_button(workbench, workbench.export_view.copy_python_button)
    namespace = {"viewer": viewer}
    exec(QApplication.clipboard().text(), namespace)
    expected = workbench.session.store.ranking.score_table["DC"]
    assert namespace["scores"].loc[expected.index, "DC"].tolist() == expected.tolist()


def test_study_dock_preselects_the_task_and_lists_its_metric(make_dock, tmp_path):
    for index in range(2):
        discs = np.roll(make_discs(), index, axis=0)
        for directory, values in {"images": render_labels(150 * (discs > 0)), "masks": discs}.items():
            (tmp_path / directory).mkdir(exist_ok=True)
            tifffile.imwrite(tmp_path / directory / f"{index}.tif", values)
    dock = make_dock(StudyDock)
    set_control(dock, dock.study_form["images"], tmp_path / "images")
    set_control(dock, dock.study_form["truths"], tmp_path / "masks")
    set_control(dock, dock.study_form["methods"], "thresholds")
    assert dock.study_form["task"].value == "instances"
    click_button(dock, dock.run_button)
    assert dock.study.task == "instances"
    assert dock.results_view.candidate_list.headerItem().text(2) == "Median Object F1"
