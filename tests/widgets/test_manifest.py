import subprocess
import sys
from pathlib import Path

import pytest
from npe2 import PluginManifest

from napari_segjury.samples.synthetic import SAMPLES

MANIFEST = PluginManifest.from_file(Path(__file__).parents[2] / "napari.yaml")


def test_commands_import_and_menu_ids_are_valid():
    MANIFEST.validate_imports()
    contributions = MANIFEST.contributions
    assert set(contributions.menus) <= {"napari/layers/segment", "napari/layers/measure"}
    in_menus = {item.command for items in contributions.menus.values() for item in items}
    assert in_menus <= {widget.command for widget in contributions.widgets}


def test_sample_menu_has_every_sample():
    titles = {each.key: each.display_name for each in MANIFEST.contributions.sample_data}
    assert titles == {key: sample.title for key, sample in SAMPLES.items()}


@pytest.mark.parametrize("key", ["nuclei", "uv"])
def test_sample_opens_with_ground_truth_selected(viewer, make_dock, key):
    image, ground_truth = viewer.open_sample("napari-segjury", key)
    workbench = make_dock()
    assert (workbench.input_view.form["image"].value, workbench.input_view.form["ground_truth"].value) == (
        image,
        ground_truth,
    )
    assert workbench.session.store.reference.labels.any()


def test_opening_the_docks_imports_neither_pandas_nor_torch_nor_the_models():
    script = """
import sys
from napari.components import ViewerModel
from qtpy.QtWidgets import QApplication

application, viewer = QApplication(["", "-platform", "offscreen"]), ViewerModel()
from napari_segjury.widgets.docks import Workbench
from napari_segjury.widgets.study_dock import StudyDock

for dock_class in (Workbench, StudyDock):
    dock_class(viewer).session.wait_until_idle()
print(*sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    modules = set(process.stdout.split())
    assert not modules & {"pandas", "torch", "transformers", "scipy.linalg"}
    learning_modules = {name for name in modules if name.startswith("napari_segjury.learning.")}
    assert learning_modules <= {"napari_segjury.learning.pretrained_weights"}


def test_torch_optimizer_runs_beside_opengl(window):
    """The optimizer imports triton, whose LLVM crashes beside that of Mesa."""
    pytest.importorskip("torch")
    script = """
from qtpy.QtGui import QOffscreenSurface, QOpenGLContext
from qtpy.QtWidgets import QApplication

application, surface, context = QApplication([]), QOffscreenSurface(), QOpenGLContext()
surface.create()
assert context.create() and context.makeCurrent(surface)
import torch
from napari_segjury.learning.torch_runtime import torch_scope

with torch_scope():
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)]).step()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
