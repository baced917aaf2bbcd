"""Corrupt files, write errors and concurrent jobs."""

import errno
import threading

import numpy as np
import pytest
import tifffile
from qtpy.QtWidgets import QApplication

import napari_segjury as sj
from napari_segjury.batch import apply
from napari_segjury.widgets import dialogs
from napari_segjury.widgets.docks import SegmentDock
from tests.io.slides.generated import corrupt_tile, write_tiff
from tests.widgets.helpers import click_button, get_status_message, make_square


@pytest.fixture
def workbench(viewer, make_dock):
    viewer.add_image(make_square()[0], name="cells")
    dock = make_dock()
    click_button(dock, dock.parameter_view.run_button)
    return dock


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_file_is_reported_and_leaves_state_unchanged(
    viewer, workbench, queue_dialog_paths, tmp_path, kept_fraction
):
    tifffile.imwrite(tmp_path / "a.tif", make_square()[0])
    queue_dialog_paths(tmp_path / "a.json")
    click_button(workbench, workbench.recipe_view.save_button)
    layers, results = list(viewer.layers), dict(workbench.session.store.results)
    for name, buttons in (("a.tif", "open_image_button open_ground_truth_button"), ("a.json", "load_button")):
        content = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(content[: int(kept_fraction * len(content))])
        for button in buttons.split():
            queue_dialog_paths(tmp_path / name)
            click_button(
                workbench,
                getattr(workbench.recipe_view if button == "load_button" else workbench.input_view, button),
            )
            assert name in get_status_message(workbench)
            assert "damaged" in get_status_message(workbench) or "empty" in get_status_message(workbench)
    assert (list(viewer.layers), workbench.session.store.results) == (layers, results)


def test_slide_opens_unless_its_overview_is_corrupt(viewer, make_dock, queue_dialog_paths, tmp_path):
    workbench, path = make_dock(), tmp_path / "slide.tif"
    write_tiff(path, sj.make_sample("tissue", shape=(256, 384))[0].pixels)
    queue_dialog_paths(path, path)
    click_button(workbench, workbench.input_view.open_image_button)
    assert workbench.input_view.form["image"].value.multiscale
    viewer.layers.clear()
    corrupt_tile(path, 3, lambda tile: bytes(len(tile)))
    click_button(workbench, workbench.input_view.open_image_button)
    assert "corrupt tile" in get_status_message(workbench)
    assert not viewer.layers


def test_mask_is_saved_when_napari_settings_are_unwritable(
    workbench, queue_dialog_paths, tmp_path, monkeypatch
):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(dialogs, "update_open_history", raise_disk_full)
    (tmp_path / "file").touch()
    queue_dialog_paths(tmp_path / "mask.png", tmp_path / "file" / "mask.png")
    click_button(workbench, workbench.export_view.save_mask_button)
    assert np.array_equal(sj.read_labels(tmp_path / "mask.png") != 0, make_square()[1])
    click_button(workbench, workbench.export_view.save_mask_button)
    assert get_status_message(workbench).startswith("Cannot write")


def test_batch_job_runs_concurrently_with_layer_job(
    viewer, workbench, queue_dialog_paths, tmp_path, monkeypatch
):
    apply_recipe, resume_event = apply.apply_recipe, threading.Event()
    monkeypatch.setattr(
        apply, "apply_recipe", lambda *args, **kwargs: resume_event.wait(20) and apply_recipe(*args, **kwargs)
    )
    tifffile.imwrite(tmp_path / "a.tif", make_square()[0])
    queue_dialog_paths(tmp_path, tmp_path / "out", tmp_path, tmp_path / "out")
    workbench.recipe_view.apply_to_directory_button.click()
    workbench.recipe_view.apply_to_directory_button.click()
    assert "are being written" in get_status_message(workbench)
    workbench.recipe_view.apply_to_layer_button.click()
    while "cells mask" not in viewer.layers:
        QApplication.processEvents()
    resume_event.set()
    workbench.session.wait_until_idle()
    assert get_status_message(workbench).startswith("Wrote 1 mask ")


def test_each_dock_receives_its_histogram(viewer, make_dock):
    docks = make_dock(), make_dock(SegmentDock)
    docks[0].show_tab("Adjust")
    for dock in docks:
        dock.show()
    viewer.add_image(make_square()[0])
    docks[0].session.wait_until_idle()
    assert (
        docks[0].parameter_view.histogram_plot.points == docks[1].parameter_view.histogram_plot.points != []
    )


def test_failed_run_removes_preview_layer(viewer, make_dock):
    viewer.add_image(make_square()[0])
    workbench = make_dock()
    workbench.session.settings.methods = "no such family"
    click_button(workbench, workbench.try_all_button)
    assert "Unknown" in get_status_message(workbench)
    assert len(viewer.layers) == 1
