"""Run the tutorial's three workflows in a real window, and save the screenshots in docs/images.

Without a screen: ``xvfb-run -a -s "-screen 0 1600x1000x24" python docs/scripts/screenshots.py``
"""

import os
import tempfile
from pathlib import Path

IMAGE_DIRECTORY = Path(__file__).parents[1] / "images"
SETTINGS_DIRECTORY = tempfile.TemporaryDirectory()
os.environ["NAPARI_CONFIG"] = str(
    Path(SETTINGS_DIRECTORY.name, "settings.yaml")
)  # leave the user's settings alone

import napari  # noqa: E402
import numpy as np  # noqa: E402
from PIL import Image  # noqa: E402
from qtpy.QtTest import QTest  # noqa: E402
from qtpy.QtWidgets import QPushButton  # noqa: E402
from scipy import ndimage  # noqa: E402

import napari_segjury as sj  # noqa: E402
from napari_segjury.widgets.docks import Workbench, open_workbench  # noqa: E402


def click_button(workbench: Workbench, button: QPushButton) -> None:
    button.click()
    workbench.session.wait_until_idle()


def save_screenshot(viewer: napari.Viewer, workbench: Workbench, tab: str, name: str) -> None:
    workbench.session.wait_until_idle()
    workbench.show_tab(tab)
    workbench.session.wait_until_idle()
    QTest.qWait(200)  # for the layout
    screenshot = Image.fromarray(viewer.window.screenshot(canvas_only=False, flash=False)[..., :3])
    quantized = screenshot.quantize(256, method=Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    quantized.save(IMAGE_DIRECTORY / f"{name}.png", optimize=True)


def capture_nuclei(viewer: napari.Viewer) -> None:
    workbench = open_workbench(viewer, *sj.make_sample("nuclei"))
    workbench.session.wait_until_idle()
    viewer.reset_view()
    workbench.session.settings.preview_mode = "errors"
    save_screenshot(viewer, workbench, "Table", "tutorial-errors")
    workbench.session.settings.preview_mode = "outline"
    workbench.session.store.select_result("GC_FH")
    workbench.show_tab("Adjust")
    workbench.session.wait_until_idle()
    click_button(workbench, workbench.parameter_view.plot_button)
    save_screenshot(viewer, workbench, "Adjust", "tutorial-adjust")


def capture_scribbles(viewer: napari.Viewer) -> None:
    image, ground_truth = sj.make_sample("tissue")
    viewer.add_image(image.pixels, name="section")
    workbench = viewer.window.add_plugin_dock_widget("napari-segjury", "Workbench")[1]
    click_button(workbench, workbench.try_all_button)
    lines = np.zeros(ground_truth.shape, bool)
    for row in range(40, len(ground_truth), 75):
        lines[row : row + 5, 30:-30] = True
    for brush, class_mask in (
        (workbench.annotation_view.object_brush_button, ground_truth),
        (workbench.annotation_view.background_brush_button, ~ground_truth),
    ):
        click_button(workbench, brush)
        scribbles = viewer.layers["scribbles"]
        scribbles.data_setitem(
            np.nonzero(lines & ndimage.binary_erosion(class_mask, iterations=4)), scribbles.selected_label
        )
    workbench.session.wait_until_idle()
    click_button(workbench, workbench.train_view.button)
    viewer.theme = "light"
    save_screenshot(viewer, workbench, "Annotate", "tutorial-scribbles")
    viewer.theme = "dark"


def capture_recipe(viewer: napari.Viewer) -> None:
    workbench = viewer.window.add_plugin_dock_widget("napari-segjury", "Workbench")[1]
    workbench.segmentation_settings_view.form["descratch"].native.click()
    open_workbench(viewer, *sj.make_sample("sem")).session.wait_until_idle()
    click_button(workbench, workbench.selection_view.fuse_button)
    save_screenshot(viewer, workbench, "Apply", "tutorial-apply")
    workbench.segmentation_settings_view.form["descratch"].native.click()


def capture_gallery(viewer: napari.Viewer) -> None:
    workbench = open_workbench(viewer, *sj.make_sample("uv"))
    workbench.session.wait_until_idle()
    click_button(workbench, workbench.selection_view.fuse_button)
    viewer.layers["VOTE"].visible = False
    workbench.session.store.select_result(None)
    save_screenshot(viewer, workbench, "Gallery", "workbench")


if __name__ == "__main__":
    window = napari.Viewer()
    window.window.resize(1366, 768)
    window.window.add_plugin_dock_widget("napari-segjury", "Workbench")
    for capture in (capture_nuclei, capture_scribbles, capture_recipe, capture_gallery):
        capture(window)
        window.layers.clear()
        window.screenshot(flash=False)  # Mesa can crash unless the empty canvas is drawn once
    window.close()
