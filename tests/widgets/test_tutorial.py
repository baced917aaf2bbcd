"""The three workflows of the tutorial, in a real window."""

import numpy as np
import pandas as pd
import tifffile
from PIL import Image as PillowImage
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest

import napari_segjury as sj
from napari_segjury.methods.registry import select_methods
from napari_segjury.widgets.docks import open_workbench
from tests.shared import compute_dice
from tests.widgets.helpers import SMALL_SHAPE, click_button, get_score, get_status_message, set_control


def add_workbench(window):
    workbench = window.window.add_plugin_dock_widget("napari-segjury", "Workbench")[1]
    workbench.session.wait_until_idle()
    return workbench


def test_nuclei_with_ground_truth(window, tmp_path):
    image, ground_truth = sj.make_sample("nuclei", shape=SMALL_SHAPE)
    tifffile.imwrite(tmp_path / "nuclei.tif", image.pixels)
    PillowImage.fromarray(ground_truth * np.uint8(255)).save(tmp_path / "nuclei_mask.png")
    window.open([tmp_path / "nuclei.tif", tmp_path / "nuclei_mask.png"], plugin="napari")
    workbench = add_workbench(window)
    click_button(workbench, workbench.try_all_button)
    store = workbench.session.store
    assert set(store.results) == set(select_methods("all", is_color=False))
    assert (
        compute_dice(window.layers[-1].data, ground_truth)
        == get_score(workbench, store.ranking.best_result.name)
        > 0.8
    )

    QTest.keyClick(workbench.gallery_view.list_view, Qt.Key.Key_Right)
    QTest.keyClick(workbench.parent(), Qt.Key.Key_Down)  # which napari hands to the viewer
    workbench.session.wait_until_idle()
    assert np.array_equal(window.layers[-1].data, workbench.gallery_view.gallery_model.groups[2][0].mask)
    click_button(workbench, workbench.selection_view.largest_error_button)
    click_button(workbench, workbench.selection_view.fuse_button)
    assert compute_dice(window.layers["VOTE"].data, ground_truth) == get_score(workbench, "VOTE") > 0.8

    for index in range(workbench.tabs.count()):
        workbench.tabs.setCurrentIndex(index)
        workbench.session.wait_until_idle()
        assert window.window.geometry()[2:] == (1366, 768)
    window.window.remove_dock_widget(workbench)
    assert not window.keymap


def test_stained_section_with_scribbles(window):
    image, ground_truth = sj.make_sample("tissue", shape=SMALL_SHAPE)
    window.add_image(image.pixels)
    workbench = add_workbench(window)
    click_button(workbench, workbench.try_all_button)
    store = workbench.session.store
    assert set(store.results) == set(select_methods("all", is_color=True))
    assert workbench.summary_view.summary_label.text().startswith("Best guess")

    rows = np.zeros(SMALL_SHAPE, bool)
    rows[8::16] = True
    click_button(workbench, workbench.annotation_view.object_brush_button)
    scribbles = window.layers["scribbles"]
    scribbles.data_setitem(np.nonzero(rows & ground_truth), scribbles.selected_label)
    workbench.session.wait_until_idle()
    assert workbench.summary_view.advice_label.text() == "Paint a scribble on the background too."
    click_button(workbench, workbench.annotation_view.background_brush_button)
    scribbles.data_setitem(np.nonzero(rows & ~ground_truth), scribbles.selected_label)
    workbench.session.wait_until_idle()
    assert "Scribbles have no boundary" in workbench.summary_view.advice_label.text()
    assert "HAUSD" not in workbench.table_view.table_model.columns
    assert compute_dice(store.ranking.best_result.mask, ground_truth) > 0.8

    click_button(workbench, workbench.train_view.button)
    trained_result = store.results["PIXEL"]
    held_out = sj.compare(ground_truth, {"a": trained_result.held_out.mask}, region=rows).loc["a", "AUC"]
    assert get_score(workbench, "PIXEL", "AUC") == held_out
    assert trained_result.notes[0]
    assert compute_dice(trained_result.mask, ground_truth) > 0.8


def test_directory_of_electron_micrographs(window, queue_dialog_paths, tmp_path):
    samples = [sj.make_sample("sem", shape=SMALL_SHAPE, seed=seed) for seed in range(3)]
    (tmp_path / "images").mkdir()
    for index, (image, _) in enumerate(samples):
        tifffile.imwrite(tmp_path / "images" / f"sem{index}.tif", image.pixels)
    workbench = open_workbench(window, *samples[0])
    workbench.session.wait_until_idle()
    best = workbench.session.store.ranking.best_result

    queue_dialog_paths(tmp_path / "recipe.json", tmp_path / "images", tmp_path / "out")
    click_button(workbench, workbench.recipe_view.save_button)
    click_button(workbench, workbench.recipe_view.apply_to_directory_button)
    assert get_status_message(workbench).startswith("Wrote 3 masks")
    assert np.array_equal(sj.read_labels(tmp_path / "out" / "sem0_mask.tif") != 0, best.mask)
    assert len(pd.read_csv(tmp_path / "out" / "measurements.csv")) == 3

    next_layer = window.add_image(samples[1][0].pixels, name="next")
    queue_dialog_paths(tmp_path / "recipe.json")
    click_button(workbench, workbench.recipe_view.load_button)
    set_control(workbench, workbench.recipe_view.layer_combo, next_layer)
    click_button(workbench, workbench.recipe_view.apply_to_layer_button)
    assert np.array_equal(
        window.layers["next mask"].data, sj.read_labels(tmp_path / "out" / "sem1_mask.tif") != 0
    )
