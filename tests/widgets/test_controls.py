"""The magicgui controls, and the forms that are generated from the options models."""

import numpy as np
from qtpy.QtCore import Qt
from qtpy.QtTest import QTest

import napari_segjury as sj
from napari_segjury.options import Choice, ExecutionOptions, StudyOptions, get_option_specs
from napari_segjury.widgets.forms import CheckList, ComboBox, display_value
from napari_segjury.widgets.study_dock import StudyDock
from tests.widgets.helpers import enter_text, get_status_message, make_square, run_otsu, set_control


def test_combo_box_emits_none_and_keeps_value_when_items_change():
    combo, emitted = ComboBox([Choice(None, "none"), Choice(1, "one")]), []
    combo.changed.connect(emitted.append)
    combo.value = 1
    combo.set_items([Choice(2, "same"), Choice(1, "same"), Choice(None, "none")])
    assert (combo.choices, combo.value) == ((2, 1, None), 1)
    combo.value = None
    assert emitted == [1, None]


def test_check_list_toggles_on_click_and_keeps_item_order():
    check_list = CheckList(Choice(name, name) for name in "abc")
    view = check_list.native
    for row in (2, 0, 1, 1):
        position = view.visualItemRect(view.item(row)).center()
        QTest.mouseClick(view.viewport(), Qt.MouseButton.LeftButton, pos=position)
    assert check_list.value == ("a", "c")
    display_value(check_list, ["b", "unknown"])
    assert [view.item(row).checkState() == Qt.CheckState.Checked for row in range(3)] == [False, True, False]


def test_study_form_has_every_option_and_returns_only_edited_values(make_dock):
    dock = make_dock(StudyDock)
    form = dock.study_form
    for name in get_option_specs(StudyOptions).keys() - get_option_specs(ExecutionOptions).keys():
        assert form[name].label == get_option_specs(StudyOptions)[name].title
    assert form.get_study_options() == {}
    for name, value in {"task": "instances", "descratch": False, "resolution": 0.5}.items():
        set_control(dock, form[name], value)
    enter_text(dock, form["channel"], " 0, 2")
    expected = {"task": "instances", "descratch": False, "resolution": 0.5, "channel": (0, 2)}
    assert form.get_study_options() == expected


def test_label_option_errors_name_the_control(viewer, make_dock):
    pixels, mask = make_square()
    viewer.add_image(pixels)
    probabilities = np.where(mask, 0.6, 0.0) + np.random.default_rng(0).uniform(0, 0.4, mask.shape)
    layer = viewer.add_image(probabilities, name="probabilities")
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["image"], viewer.layers[0])
    set_control(workbench, workbench.input_view.form["ground_truth"], layer)
    cutoff_field = workbench.scoring_settings_view.form["cutoff"]
    hint = workbench.summary_view.advice_label.text()
    assert cutoff_field.label in hint
    assert "cutoff=" not in hint

    enter_text(workbench, cutoff_field, "half")
    assert cutoff_field.label in get_status_message(workbench)
    enter_text(workbench, cutoff_field, "0.5")
    assert np.array_equal(workbench.session.store.reference.foreground, mask)
    assert np.array_equal(run_otsu(workbench).data, sj.segment(pixels, "IMJ_OTSU"))
