"""Docks on a viewer model need Qt but no display. Those in a real window need both, and OpenGL."""

import logging
import os
import subprocess
import sys
from functools import cache

import pytest

from napari_segjury.widgets.screen import QT_LIBRARIES, diagnose_display

_QT_PROBE_SCRIPT = "from qtpy.QtWidgets import QApplication; QApplication(['', '-platform', 'offscreen'])"


@cache
def _diagnose_window():
    problem = diagnose_display()
    return f"{problem} On Linux without a screen, install xvfb and run: xvfb-run -a pytest" if problem else ""


@cache
def _diagnose_qt():
    if not _diagnose_window():
        return ""
    if subprocess.run([sys.executable, "-c", _QT_PROBE_SCRIPT], capture_output=True, check=False).returncode:
        return f'Qt does not start. Run pip install ".[qt]" and, on Debian: apt-get install {QT_LIBRARIES}'
    return ""


def _skip_or_fail(problem):
    if problem and os.environ.get("SEGJURY_REQUIRE_WINDOW") == "1":
        pytest.fail(problem, pytrace=False)
    if problem:
        pytest.skip(problem, allow_module_level=True)


class _QtModule(pytest.Module):
    def collect(self):
        _skip_or_fail(_diagnose_qt())  # before the module imports Qt
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _QtModule.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def application():
    if _diagnose_window():
        os.environ["QT_QPA_PLATFORM"] = "offscreen"
    from napari.qt import get_qapp
    from npe2 import PluginManager

    PluginManager.instance().discover()
    return get_qapp()


@pytest.fixture(autouse=True)
def fail_on_unhandled_errors(application, monkeypatch, caplog):
    """Fail the test on an exception in a Qt slot or a background job, which no caller would receive."""
    errors = []
    monkeypatch.setattr(sys, "excepthook", lambda kind, error, trace: errors.append(error))
    yield
    application.processEvents()
    error_records = [record for record in caplog.get_records("call") if record.levelno >= logging.ERROR]
    errors += [record.exc_info[1] for record in error_records if record.exc_info]
    if errors:
        raise errors[0]


@pytest.fixture
def viewer():
    from napari.components import ViewerModel

    return ViewerModel()


@pytest.fixture
def window():
    """A real viewer, the size of a small laptop's screen."""
    _skip_or_fail(_diagnose_window())
    import napari

    viewer = napari.Viewer()
    viewer.window.resize(1366, 768)
    yield viewer
    viewer.close()


@pytest.fixture
def make_dock(viewer):
    """Return a factory of docks on `viewer`. The default class is `Workbench`."""
    from napari_segjury.widgets.docks import Workbench

    docks = []

    def create_dock(dock_class=Workbench):
        docks.append(dock_class(viewer))
        docks[-1].session.wait_until_idle()
        return docks[-1]

    yield create_dock
    for dock in docks:
        dock.close()


@pytest.fixture
def queue_dialog_paths(monkeypatch):
    """Return a function that queues the paths that the next file dialogs return."""
    from qtpy.QtWidgets import QFileDialog

    paths = []
    for name in ("getOpenFileName", "getSaveFileName"):
        monkeypatch.setattr(QFileDialog, name, lambda *_: (str(paths.pop(0)), ""))
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(paths.pop(0)))
    return lambda *new_paths: paths.extend(new_paths)
