"""Display diagnostics that do not import Qt, which aborts the process if it cannot open a window."""

import os
import subprocess
import sys
from importlib.util import find_spec

QT_LIBRARIES = (
    "libgl1 libgl1-mesa-dri libegl1 libopengl0 libglib2.0-0 libdbus-1-3 libfontconfig1 libxkbcommon-x11-0 "
    "libxcb-cursor0 libxcb-icccm4 libxcb-keysyms1 libxcb-shape0"
)
_OPENGL_PROBE_SCRIPT = (
    "from qtpy import QtGui; app = QtGui.QGuiApplication([]); assert QtGui.QOpenGLContext().create()"
)


def diagnose_display() -> str:
    """Return the missing requirement of a napari window with its remedy, or "" if there is none."""
    if not (find_spec("PyQt6") or find_spec("PySide6")):
        return 'Qt is not installed. In the project directory, run: pip install ".[qt]"'
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if not has_display or os.environ.get("QT_QPA_PLATFORM") in ("offscreen", "minimal"):
        return "There is no display."
    if subprocess.run(
        [sys.executable, "-c", _OPENGL_PROBE_SCRIPT], capture_output=True, check=False
    ).returncode:
        return (
            f"Qt cannot open a window with OpenGL. On Debian or Ubuntu: sudo apt-get install {QT_LIBRARIES}"
        )
    return ""
