"""The result, annotation, parameter and export views, and the lifetime of a session."""

import gc
import threading
import weakref

import numpy as np
import pytest
import tifffile
from napari.components import ViewerModel
from napari.layers._layer_actions import _duplicate_layer
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication, QWidget

import napari_segjury as sj
from napari_segjury._utils.parallel import raise_if_cancelled
from napari_segjury.evaluation.overlays import FALSE_NEGATIVE, FALSE_POSITIVE, TRUE_POSITIVE
from napari_segjury.methods.registry import select_methods
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.widgets.docks import Workbench
from napari_segjury.widgets.session import Session
from napari_segjury.workbench.results import CandidateResult
from napari_segjury.workbench.store import PREVIEW_RESULT_NAME
from tests.shared import compute_dice
from tests.widgets.helpers import (
    click_button,
    get_score,
    get_status_message,
    make_nuclei,
    make_square,
    run_thresholds,
    set_control,
)


@pytest.fixture
def workbench(viewer, make_dock):
    pixels, ground_truth = make_nuclei()
    viewer.add_image(pixels, name="cells")
    viewer.add_labels(ground_truth, name="truth")
    dock = make_dock()
    run_thresholds(dock)
    return dock


def test_gallery_groups_near_duplicates_and_arrow_keys_move_selection(viewer, workbench):
    store, groups = workbench.session.store, workbench.gallery_view.gallery_model.groups
    assert sorted(item.name for group in groups for item in group) == sorted(store.ranking.ranks)
    assert any(len(group) > 1 for group in groups)
    assert all(compute_dice(group[0].mask, item.mask) >= 0.989 for group in groups for item in group)
    ranks = [store.ranking.ranks[group[0].name] for group in groups]
    assert ranks == sorted(ranks)

    keys = {str(key): action for key, action in viewer.keymap.items()}
    for key, expected_row in (("Up", 0), ("Down", 1), ("Down", 2), ("Up", 1)):
        keys[key](viewer)
        workbench.session.wait_until_idle()
        assert workbench.gallery_view.list_view.currentIndex().row() == expected_row
        assert np.array_equal(viewer.layers[-1].data, groups[expected_row][0].mask)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_largest_error_button_zooms_to_errors_by_descending_area(viewer, make_dock, order):
    pixels, ground_truth = make_square((200, 300), np.s_[20:60, 20:60])
    ground_truth[150:170, 200:240] = True
    ground_truth[20:60, 50:60] = False
    viewer.add_image(pixels, scale=(2, 2))
    viewer.add_labels(ground_truth, name="truth", scale=(2, 2))
    viewer.dims.order = order
    workbench = make_dock()
    click_button(workbench, workbench.parameter_view.run_button)
    click_button(workbench, workbench.selection_view.largest_error_button)
    errors = viewer.layers["errors: IMJ_OTSU"].data
    assert (errors[160, 220], errors[30, 55], errors[30, 30], errors[0, 0]) == (
        FALSE_NEGATIVE,
        FALSE_POSITIVE,
        TRUE_POSITIVE,
        0,
    )
    assert viewer.scene.camera.center[1:] == tuple(np.take((319, 439), order))
    assert viewer.scene.camera.zoom == pytest.approx(min(viewer.canvas.size) / (2 * 120))
    assert "800 pixels missed" in get_status_message(workbench)
    click_button(workbench, workbench.selection_view.largest_error_button)
    assert viewer.scene.camera.center[1:] == tuple(np.take((79, 109), order))


def test_side_by_side_panes_share_pan_and_zoom(workbench):
    click_button(workbench, workbench.selection_view.side_by_side_button)
    side_by_side_view = workbench.selection_view.side_by_side_view
    assert [combo.value for combo in side_by_side_view.result_combos] == [
        group[0].name for group in workbench.gallery_view.gallery_model.groups[:2]
    ]
    left, right = side_by_side_view.panes
    assert left.pixmap_item.pixmap().toImage() != right.pixmap_item.pixmap().toImage()
    left.scale(4, 4)
    left.horizontalScrollBar().setValue(77)
    assert (right.transform(), right.horizontalScrollBar().value()) == (left.transform(), 77)


def test_corrected_ground_truth_is_rescored_after_paint_and_undo(viewer, workbench):
    best = workbench.session.store.ranking.best_result
    click_button(workbench, workbench.annotation_view.correct_button)
    layer = workbench.input_view.form["ground_truth"].value
    assert get_score(workbench, best.name) == 1
    assert f"corrected from {best.name}" in workbench.summary_view.advice_label.text()
    layer.brush_size = 30
    layer.paint((40, 40), 1)
    workbench.session.wait_until_idle()
    assert get_score(workbench, best.name) == pytest.approx(compute_dice(layer.data, best.mask))
    assert get_score(workbench, best.name) < 1

    painted_labels = layer.data.copy()
    click_button(workbench, workbench.annotation_view.correct_button)
    run_thresholds(workbench)
    assert np.array_equal(layer.data, painted_labels)
    set_control(workbench, workbench.input_view.form["ground_truth"], layer)
    layer.undo()
    workbench.session.wait_until_idle()
    assert get_score(workbench, best.name) == 1


def test_painted_preview_is_detached(viewer, workbench):
    preview = viewer.layers[-1]
    preview.paint((40, 40), 1)
    preview.paint((10, 10), 1)
    painted_labels = preview.data.copy()
    workbench.session.store.move_selection(1)
    workbench.session.wait_until_idle()
    assert np.array_equal(preview.data, painted_labels)
    assert preview.name.endswith("(edited)")
    assert viewer.layers[-1] is not preview
    assert preview.name in workbench.session.store.results


def test_only_annotation_region_is_scored(viewer, workbench):
    ground_truth = viewer.layers["truth"].data
    click_button(workbench, workbench.annotation_view.add_region_button)
    assert "marks no object" in workbench.summary_view.advice_label.text()
    corners = viewer.layers["annotated region"].data[0] + 0.5
    box = tuple(
        slice(int(low), int(high)) for low, high in zip(corners.min(axis=0), corners.max(axis=0), strict=True)
    )
    viewer.layers["painted ground truth"].data_setitem(np.nonzero(ground_truth), 1)
    workbench.session.wait_until_idle()
    mask = workbench.session.store.results["IMJ_OTSU"].mask
    expected = sj.compare(ground_truth[box], {"a": mask[box]}).loc["a"]
    assert [get_score(workbench, "IMJ_OTSU", key) for key in ("DC", "HAUSD")] == pytest.approx(
        expected[["DC", "HAUSD"]].tolist()
    )


def test_parameters_preview_live_and_the_plots_set_them(viewer, workbench):
    pixels, ground_truth = make_nuclei()
    parameter_view, store = workbench.parameter_view, workbench.session.store
    workbench.show()
    workbench.show_tab("Adjust")
    workbench.session.wait_until_idle()
    assert parameter_view.histogram_plot.markers["IMJ_LI"] == sj.threshold(pixels, "IMJ_LI")
    threshold = float(np.median(pixels[ground_truth]))
    parameter_view.histogram_plot.clicked.emit(threshold)
    workbench.session.wait_until_idle()
    assert np.array_equal(
        viewer.layers[-1].data, sj.segment(pixels, "FIXED", level=threshold, foreground="bright")
    )

    parameter_view.form["level"].slider.value = 30
    workbench.session.wait_until_idle()
    assert (
        store.results[PREVIEW_RESULT_NAME].settings.parameters
        == {"level": parameter_view.form["level"].value}
        != {"level": threshold}
    )

    click_button(workbench, parameter_view.plot_button)
    value, best = max(parameter_view.curve_plot.points, key=lambda point: point[1])
    assert best == pytest.approx(
        compute_dice(ground_truth, sj.segment(pixels, "FIXED", level=value, foreground="bright"))
    )
    parameter_view.curve_plot.clicked.emit(value)
    workbench.session.wait_until_idle()
    assert get_score(workbench, PREVIEW_RESULT_NAME) == pytest.approx(best, abs=1e-3)

    workbench.segmentation_settings_view.form["smooth"].native.setValue(2)
    workbench.session.wait_until_idle()
    assert store.selected_result.settings.preprocessing.smooth == 2


def test_parameter_forms_start_at_defaults(make_dock):
    workbench = make_dock()
    for choice in workbench.parameter_view.method_combo.items:
        set_control(workbench, workbench.parameter_view.method_combo, choice.value)
        assert list(workbench.parameter_view.form.controls) == [
            item.name for item in sj.METHODS[choice.value].parameters
        ]
        assert workbench.parameter_view.parameters == {}


@pytest.mark.parametrize("from_files", [True, False])
def test_copied_script_reproduces_ranking_and_vote(
    viewer, make_dock, queue_dialog_paths, tmp_path, from_files
):
    pixels, ground_truth = make_nuclei()
    workbench = make_dock()
    if from_files:
        tifffile.imwrite(tmp_path / "it's.tif", pixels)
        tifffile.imwrite(tmp_path / "mask.tif", (~ground_truth).astype(np.uint8))
        queue_dialog_paths(tmp_path / "it's.tif", tmp_path / "mask.tif")
        click_button(workbench, workbench.input_view.open_image_button)
        click_button(workbench, workbench.input_view.open_ground_truth_button)
    else:
        viewer.add_image(pixels, scale=(1, 3))
        viewer.add_labels(ground_truth, name="truth")
        viewer.add_labels(np.roll(ground_truth, 1, axis=0), name="mine")
    workbench.segmentation_settings_view.form["flatten"].native.click()
    run_thresholds(workbench)
    ranks = dict(workbench.session.store.ranking.ranks)
    click_button(workbench, workbench.selection_view.fuse_button)
    click_button(workbench, workbench.export_view.copy_python_button)
    namespace = {} if from_files else {"viewer": viewer}
    exec(QApplication.clipboard().text(), namespace)
    assert namespace["ranking"]["rank"].to_dict() == ranks
    assert np.array_equal(namespace["mask"], viewer.layers["VOTE"].data)

    if from_files:
        queue_dialog_paths(tmp_path / "mask.tif")
        click_button(workbench, workbench.export_view.save_mask_button)
        assert "never overwritten" in get_status_message(workbench)


def test_figure_names_best_result(workbench, queue_dialog_paths, tmp_path):
    queue_dialog_paths(tmp_path / "figure.svg")
    click_button(workbench, workbench.export_view.save_figure_button)
    best = workbench.session.store.ranking.best_result
    assert f"{best.name}: rank 1, Dice {get_score(workbench, best.name):.3f}" in (
        tmp_path / "figure.svg"
    ).read_text(encoding="utf-8")


@pytest.fixture
def blocked_workbench(viewer, make_dock, monkeypatch):
    """A workbench during a run: four methods have finished, and the others block until they are cancelled."""
    predict_with_split, started_methods = MethodSettings.predict_with_split, []

    def run_or_block(settings, *args):
        started_methods.append(settings.method)
        while len(started_methods) > 4:
            raise_if_cancelled()
            threading.Event().wait(0.005)
        return predict_with_split(settings, *args)

    monkeypatch.setattr(MethodSettings, "predict_with_split", run_or_block)
    viewer.add_image(make_nuclei()[0], name="cells")
    workbench = make_dock()
    workbench.parent_widget = QWidget()
    workbench.setParent(workbench.parent_widget)
    workbench.try_all_button.click()
    while not workbench.session.store.results:
        QApplication.processEvents()
    return workbench


@pytest.mark.parametrize(
    ("interrupt", "keeps_results"),
    [
        (lambda workbench: workbench.status_panel.cancel_button.click(), True),
        (lambda workbench: workbench.session.viewer.layers.remove("cells"), False),
        (lambda workbench: workbench.setParent(None), True),  # as napari's close button does
        (
            lambda workbench: (
                QApplication.instance().metaObject().invokeMethod(QApplication.instance(), "aboutToQuit")
            ),
            True,
        ),
    ],
    ids=["cancel", "delete", "close", "quit"],
)
def test_interrupting_a_run_stops_its_threads(blocked_workbench, interrupt, keeps_results):
    assert blocked_workbench.status_panel.progress_bar.maximum() == len(select_methods("all", is_color=False))
    interrupt(blocked_workbench)
    blocked_workbench.session.wait_until_idle()
    for thread in [item for item in threading.enumerate() if item.name.startswith("segjury ")]:
        thread.join(10)
        assert not thread.is_alive()
    assert bool(blocked_workbench.session.store.results) == keeps_results
    assert "so far" not in blocked_workbench.summary_view.summary_label.text()
    assert ("run was stopped" in blocked_workbench.summary_view.advice_label.text()) == keeps_results


def test_repeated_runs_do_not_leak_results(viewer, workbench):
    def count_live_results():
        gc.collect()
        return sum(type(item) is CandidateResult for item in gc.get_objects())

    before = count_live_results()
    for smoothing in range(1, 6):
        workbench.session.settings.set_value("segmentation_options.smooth", smoothing)
        run_thresholds(workbench)
    assert count_live_results() <= before + 3
    assert len(viewer.layers) == 3


def test_results_outlive_dock_but_not_viewer():
    viewer = ViewerModel()
    viewer.add_image(
        make_square()[0], name="a"
    )  # without a name, napari would keep a copy of the local variables
    workbench = Workbench(viewer)
    run_thresholds(workbench)
    workbench.close()
    workbench.deleteLater()  # as napari does
    workbench = Workbench(viewer)
    workbench.session.wait_until_idle()
    assert len(workbench.table_view.table_model.rows) == 28
    workbench.close()
    workbench.deleteLater()
    store = weakref.ref(workbench.session.store)
    del workbench, viewer
    for _ in range(10):  # Qt releases its connections in the event loop
        if store() is None:
            break
        gc.collect()
        QApplication.processEvents()
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    assert store() is None


def test_pending_update_is_dropped_when_viewer_is_deleted():
    viewer = ViewerModel()
    session = Session.from_viewer(viewer)
    session.layer_sync.set_enabled(True)
    viewer.add_image(make_square()[0], name="a")
    assert session.layer_sync.debouncer.is_pending
    viewer_reference = weakref.ref(viewer)
    del viewer
    gc.collect()
    assert viewer_reference() is None
    session.wait_until_idle()


def test_only_large_preview_is_multiscale(viewer, make_dock):
    workbench = make_dock()
    for shape, is_pyramid in (((2100, 2100), True), ((40, 50), False)):
        pixels, ground_truth = make_square(shape, np.s_[10 : shape[0] // 2, 15:-15])
        workbench.session.settings.image = viewer.add_image(pixels)
        for method in ("IMJ_OTSU", "IMJ_ISO"):
            workbench.session.run_action(lambda method=method: workbench.session.preview_method(method, {}))
            workbench.session.wait_until_idle()
            layer = workbench.session.preview.layer
            assert (layer.multiscale, layer.visible) == (is_pyramid, True)
            assert np.array_equal(layer.data[0] if is_pyramid else layer.data, ground_truth)


def test_duplicated_preview_is_selectable_as_input(viewer, workbench):
    viewer.layers.selection.active = workbench.session.preview.layer
    _duplicate_layer(viewer.layers)  # what napari's menu calls
    workbench.session.wait_until_idle()
    assert viewer.layers[-1] in workbench.input_view.form["ground_truth"].choices
