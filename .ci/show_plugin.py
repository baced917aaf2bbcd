"""Open every dock of the installed plugin in napari, and rank all methods on one of its samples."""

import platform
import time

import napari
import numpy
import qtpy
from npe2 import PluginManifest
from qtpy.QtWidgets import QApplication

PLUGIN = "napari-segjury"

viewer = napari.Viewer()
viewer.open_sample(PLUGIN, "nuclei")
names = [widget.display_name for widget in PluginManifest.from_distribution(PLUGIN).contributions.widgets]
docks = {name: viewer.window.add_plugin_dock_widget(PLUGIN, name)[1] for name in names}
docks["Workbench"].try_all_button.click()

store, deadline = docks["Workbench"].session.store, time.monotonic() + 300
while store.jobs.is_running("run") or store.ranking.best_result is None:
    assert time.monotonic() < deadline, "No ranking came."
    QApplication.processEvents()
    time.sleep(0.01)
print(
    f"{len(docks)} docks and {len(store.results)} results with Python {platform.python_version()}, "
    f"{qtpy.API_NAME} and NumPy {numpy.__version__}"
)
viewer.close()
