import numpy as np
import pytest
import tifffile
from qtpy.QtWidgets import QMessageBox

import napari_segjury as sj
from napari_segjury.widgets.study_dock import StudyDock
from tests.shared import compute_dice
from tests.widgets.helpers import click_button, get_status_message, make_nuclei, set_control


@pytest.fixture
def study_dock(make_dock, queue_dialog_paths, tmp_path):
    (tmp_path / "images").mkdir()
    for seed in range(3):
        pixels, ground_truth = make_nuclei(seed)
        tifffile.imwrite(tmp_path / f"images/well & {seed}.tif", pixels)
        sj.write_mask(ground_truth, tmp_path / f"masks/well & {seed}_mask.png")
    dock = make_dock(StudyDock)
    queue_dialog_paths(tmp_path / "images", tmp_path / "masks")
    click_button(dock, dock.study_form["images"].choose_btn.native)
    click_button(dock, dock.study_form["truths"].choose_btn.native)
    set_control(dock, dock.study_form["methods"], "thresholds")
    return dock


def select_row(dock, keyed_list, row):
    keyed_list.setCurrentItem(keyed_list.topLevelItem(row))
    dock.session.wait_until_idle()


def test_selecting_candidate_or_image_shows_scored_mask(study_dock, viewer, tmp_path):
    click_button(study_dock, study_dock.run_button)
    assert (tmp_path / "images study/report.html").exists()
    results_view, study = study_dock.results_view, study_dock.study
    assert study.verdict[0] in study_dock.summary_label.text()
    assert results_view.candidate_list.current_key == study.chosen
    layers = list(viewer.layers)
    for keyed_list, row in (
        (results_view.candidate_list, 12),
        (results_view.image_list, 2),
        (results_view.image_list, 0),
    ):
        select_row(study_dock, keyed_list, row)
        image, method = results_view.image_list.current_key, results_view.candidate_list.current_key
        pixels, ground_truth = make_nuclei(int(image[-1]))
        assert list(viewer.layers) == layers
        assert layers[0].name == image
        assert np.array_equal(viewer.layers[0].data, pixels)
        assert compute_dice(viewer.layers[-1].data, ground_truth) == pytest.approx(
            study.scores.loc[(image, method), "DC"]
        )
    viewer.layers.clear()
    select_row(study_dock, results_view.candidate_list, 0)
    assert len(viewer.layers) == 3


def test_selected_recipe_is_saved_and_applied(study_dock, queue_dialog_paths, tmp_path):
    click_button(study_dock, study_dock.run_button)
    select_row(study_dock, study_dock.results_view.candidate_list, 9)
    queue_dialog_paths(tmp_path / "mine.json", tmp_path / "images", tmp_path / "out")
    click_button(study_dock, study_dock.save_recipe_button)
    click_button(study_dock, study_dock.apply_button)
    recipe = sj.Recipe.load(tmp_path / "mine.json")
    assert recipe == study_dock.study.recipe_for(study_dock.results_view.candidate_list.current_key)
    assert np.array_equal(
        sj.read_labels(tmp_path / "out/well & 1_mask.tif") > 0, recipe.apply(make_nuclei(1)[0])
    )


def test_existing_study_is_overwritten_only_after_confirmation(study_dock, monkeypatch, tmp_path):
    report = tmp_path / "images study/report.html"
    report.parent.mkdir()
    report.write_bytes(b"earlier")
    for reply, is_kept in ((QMessageBox.StandardButton.No, True), (QMessageBox.StandardButton.Yes, False)):
        monkeypatch.setattr(QMessageBox, "exec", lambda _, reply=reply: reply)
        click_button(study_dock, study_dock.run_button)
        assert (report.read_bytes() == b"earlier") == is_kept


def test_missing_or_unpaired_directories_show_error(study_dock, tmp_path):
    sj.write_mask(make_nuclei()[1], tmp_path / "other/something.png")
    study_dock.study_form["truths"].line_edit.native.setText(str(tmp_path / "other"))
    click_button(study_dock, study_dock.run_button)
    assert "something.png" in get_status_message(study_dock)
    study_dock.study_form["truths"].line_edit.native.clear()
    click_button(study_dock, study_dock.run_button)
    assert "Choose the folder" in get_status_message(study_dock)


def test_closing_dock_cancels_study(study_dock):
    study_dock.run_button.click()
    study_dock.close()
    assert not study_dock.session.jobs.is_busy
    assert study_dock.study is None
