"""User actions on a dock, and small test images."""

import numpy as np

from napari_segjury.samples.synthetic import make_sample

SMALL_SHAPE = (96, 128)


def click_button(dock, button):
    assert button.isEnabled()
    button.click()
    dock.session.wait_until_idle()


def set_control(dock, control, value):
    """Edit a magicgui control as the user does, so that it emits ``changed``."""
    control.value = value
    dock.session.wait_until_idle()


def enter_text(dock, control, text):
    control.native.setText(text)
    control.native.editingFinished.emit()
    dock.session.wait_until_idle()


def run_thresholds(dock):
    dock.session.settings.methods = "thresholds"
    click_button(dock, dock.try_all_button)


def run_otsu(dock):
    """Run the parameter view's default method and return the layer that it adds."""
    click_button(dock, dock.parameter_view.run_button)
    return dock.session.viewer.layers.selection.active


def get_status_message(dock):
    return dock.status_panel.message_label.text()


def get_cell_text(dock, name, column):
    model = dock.table_view.table_model
    row = [result.name for result in model.rows].index(name)
    return model.data(model.index(row, model.columns.index(column)))


def get_score(dock, name, key="DC"):
    return dock.session.store.ranking.scores[name].values[key]


def make_nuclei(seed=0):
    image, ground_truth = make_sample("nuclei", shape=SMALL_SHAPE, seed=seed)
    return image.pixels, ground_truth


def make_square(shape=(40, 50), box=np.s_[10:30, 15:35], seed=0):
    """Return a noisy image with a bright `box` that any threshold segments exactly, and its mask."""
    mask = np.zeros(shape, bool)
    mask[box] = True
    return (np.random.default_rng(seed).integers(20, 40, shape) + 150 * mask).astype(np.uint8), mask
