"""The Workbench, Segment, Compare and Fuse docks, checked against the Python API."""

import csv

import numpy as np
import pytest
from napari.layers import Labels

import napari_segjury as sj
from napari_segjury.metrics.registry import DEFAULT_RANKING_METRICS
from napari_segjury.widgets.docks import CompareDock, FuseDock, SegmentDock
from tests.shared import compute_dice
from tests.widgets.helpers import (
    click_button,
    get_cell_text,
    get_score,
    get_status_message,
    make_nuclei,
    make_square,
    run_thresholds,
    set_control,
)


def test_run_all_matches_api_ranking_and_adds_one_preview(viewer, make_dock):
    pixels, ground_truth = make_nuclei()
    viewer.add_image(pixels)
    viewer.add_labels(ground_truth, name="truth")
    workbench = make_dock()
    run_thresholds(workbench)

    store = workbench.session.store
    polarity_parameters = {
        name: {"foreground": item.foreground} for name, item in store.results.items() if item.packed_mask
    }
    expected = sj.rank(
        sj.compare(ground_truth, sj.segment_all(pixels, methods="thresholds", parameters=polarity_parameters))
    )
    assert store.ranking.ranks == expected["rank"].to_dict()
    best = store.ranking.best_result
    assert best.title in workbench.summary_view.summary_label.text()
    assert len(viewer.layers) == 3
    assert np.array_equal(viewer.layers[-1].data, best.mask)
    assert viewer.layers.selection.active.name == "truth"
    assert set(workbench.table_view.table_model.columns[1:11]) == set(DEFAULT_RANKING_METRICS)

    click_button(workbench, workbench.selection_view.fuse_button)
    voters = [store.results[name].mask for name in store.results["VOTE"].voters]
    assert np.array_equal(viewer.layers["VOTE"].data, np.sum(voters, axis=0) >= 2)
    assert list(store.ranking.ranks).count("VOTE") == 1
    assert "VOTE (layer)" not in store.results
    assert viewer.layers[-1].name.startswith("preview")


def test_table_sorts_best_first_marks_the_best_and_previews_a_row(
    viewer, make_dock, queue_dialog_paths, tmp_path
):
    pixels, ground_truth = make_nuclei()
    viewer.add_image(pixels)
    viewer.add_labels(ground_truth, name="truth")
    viewer.add_labels(np.roll(ground_truth, 2, axis=0), name="=1+1")
    compare_dock = make_dock(CompareDock)
    run_thresholds(compare_dock)
    table, view = compare_dock.table_view.table_model, compare_dock.table_view.table

    view.horizontalHeader().setSortIndicator(
        table.columns.index("HAUSD"), view.horizontalHeader().sortIndicatorOrder()
    )
    distances = [get_score(compare_dock, row.name, "HAUSD") for row in table.rows if row.packed_mask]
    assert distances == sorted(distances)
    assert [row.name for row in table.rows if table.is_best(row, "HAUSD")] == ["=1+1"]
    assert get_cell_text(compare_dock, "=1+1", "HAUSD") == "2.000"

    view.selectRow(5)
    compare_dock.session.wait_until_idle()
    assert np.array_equal(viewer.layers[-1].data, table.rows[5].mask)

    queue_dialog_paths(tmp_path / "scores")
    click_button(compare_dock, compare_dock.export_view.save_table_button)
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text(encoding="utf-8").splitlines()))
    assert [int(row["rank"]) for row in rows] == list(compare_dock.session.store.ranking.ranks.values())
    assert float(next(row for row in rows if row["method"] == "'=1+1")["HAUSD"]) == 2


def test_polarity_is_estimated_then_fitted_and_invertible(viewer, make_dock):
    pixels, ground_truth = make_square()
    viewer.add_image(pixels)
    workbench = make_dock()
    run_thresholds(workbench)
    store = workbench.session.store
    store.select_result("IMJ_OTSU")
    workbench.session.wait_until_idle()
    assert "Bright objects, estimated" in workbench.selection_view.description_label.text()
    assert "guess" in workbench.summary_view.summary_label.text()

    viewer.add_labels(~ground_truth, name="truth")
    workbench.session.wait_until_idle()
    assert "Dark objects, fitted" in workbench.selection_view.description_label.text()
    assert get_score(workbench, "IMJ_OTSU") == 1

    click_button(workbench, workbench.selection_view.flip_button)
    assert "Bright objects, as you chose" in workbench.selection_view.description_label.text()
    assert get_score(workbench, "IMJ_OTSU") == 0


@pytest.mark.parametrize(
    "transform_kwargs",
    [
        {"scale": (0.5, 2), "translate": (100, 30), "units": "µm"},
        {"scale": (0.5, 2), "rotate": 20, "affine": [[1, 0.3, 5], [0, 2, -7], [0, 0, 1]]},
    ],
)
def test_result_layer_has_transform_of_image(viewer, make_dock, transform_kwargs):
    pixels, ground_truth = make_square()
    image = viewer.add_image(pixels.astype(np.uint16) * 16, **transform_kwargs)
    segment_dock = make_dock(SegmentDock)
    for _ in range(2):  # the second run must not take the first result for its image
        click_button(segment_dock, segment_dock.parameter_view.run_button)
    layer = viewer.layers["IMJ_OTSU [1]"]
    assert isinstance(layer, Labels)
    assert np.array_equal(layer.data, ground_truth)
    assert np.allclose(layer.data_to_world((7, 11)), image.data_to_world((7, 11)))
    assert layer.units == image.units
    assert sum(item.visible for item in viewer.layers) == 3


def test_docks_share_results_and_settings(viewer, make_dock):
    pixels, ground_truth = make_nuclei()
    viewer.add_image(pixels)
    viewer.add_labels(ground_truth, name="truth")
    segment_dock, compare_dock, fuse_dock = (
        make_dock(SegmentDock),
        make_dock(CompareDock),
        make_dock(FuseDock),
    )
    segment_dock.segmentation_settings_view.form["descratch"].native.click()
    segment_dock.segmentation_settings_view.form["flatten"].native.click()
    run_thresholds(segment_dock)
    expected = sj.segment(pixels, "IMJ_LI", descratch=True, flatten=True)
    assert get_cell_text(compare_dock, "IMJ_LI", "DC") == f"{compute_dice(ground_truth, expected):.3f}"

    set_control(fuse_dock, fuse_dock.fusion_view.voter_list, ["IMJ_LI", "IMJ_OTSU", viewer.layers["truth"]])
    set_control(fuse_dock, fuse_dock.fusion_view.method_combo, "staple")
    click_button(fuse_dock, fuse_dock.fusion_view.fuse_button)
    masks = [expected, sj.segment(pixels, "IMJ_OTSU", descratch=True, flatten=True), ground_truth]
    assert np.array_equal(viewer.layers["STAPLE"].data, sj.fuse(masks, method="staple"))
    click_button(fuse_dock, fuse_dock.fusion_view.agreement_button)
    assert np.array_equal(viewer.layers[-1].data > 0, np.ptp(np.array(masks, int), axis=0) > 0)


def test_layers_are_compared_and_fused_without_any_image(viewer, make_dock):
    _, ground_truth = make_square()
    masks = {"a": ground_truth, "b": np.roll(ground_truth, 2, axis=0), "c": np.roll(ground_truth, 4, axis=1)}
    for name, mask in masks.items():
        viewer.add_labels(mask * np.uint8(255), name=name)
    compare_dock, fuse_dock = make_dock(CompareDock), make_dock(FuseDock)
    set_control(compare_dock, compare_dock.input_view.form["ground_truth"], viewer.layers["b"])
    assert get_score(compare_dock, "a") == pytest.approx(0.9)
    set_control(compare_dock, compare_dock.candidate_view.layer_list, [viewer.layers["c"]])
    assert list(compare_dock.session.store.results) == ["c"]

    click_button(fuse_dock, fuse_dock.fusion_view.fuse_button)
    assert np.array_equal(viewer.layers["VOTE"].data, sj.fuse(masks))


def test_preset_fuses_without_ground_truth(viewer, make_dock):
    pixels, _ = make_square()
    viewer.add_image(pixels)
    fuse_dock = make_dock(FuseDock)
    click_button(fuse_dock, fuse_dock.preset_view.buttons["SEM"])
    expected = sj.fuse([sj.segment(pixels, key) for key in ("GC_RD", "GC_FH", "MS")])
    assert np.array_equal(viewer.layers["VOTE_SEM"].data, expected)
    click_button(fuse_dock, fuse_dock.preset_view.buttons["VIS"])
    assert "needs a colour image" in get_status_message(fuse_dock)


def test_invalid_input_shows_error_message(viewer, make_dock):
    workbench = make_dock()
    click_button(workbench, workbench.try_all_button)
    assert get_status_message(workbench).startswith("There is no image")
    click_button(workbench, workbench.fusion_view.fuse_button)
    assert "nothing to fuse" in get_status_message(workbench)

    viewer.add_image(np.full((40, 50), 7, np.uint8), name="<b>flat")
    run_thresholds(workbench)
    assert (
        workbench.summary_view.advice_label.text()
        == "No method gave a mask. The image is flat: every pixel has the same value."
    )
    assert get_cell_text(workbench, "IMJ_OTSU", "Rank") == "failed"
    click_button(workbench, workbench.parameter_view.run_button)
    assert "flat" in get_status_message(workbench)

    viewer.add_labels(np.ones((41, 50), np.uint8), name="truth")
    workbench.session.wait_until_idle()
    assert "truth is 41 × 50 pixels, but <b>flat is 40 × 50" in workbench.summary_view.advice_label.text()
