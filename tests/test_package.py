import subprocess
import sys


def list_imported_packages(code):
    """Run ``code`` in a new interpreter and return the top-level packages in its ``sys.modules``."""
    script = f"{code}\nimport sys; print(*sys.modules, file=sys.stderr)"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in process.stderr.split()}


def test_api_imports_neither_napari_nor_qt_nor_torch():
    packages = list_imported_packages("from napari_segjury import *; import napari_segjury.cli")
    assert "numba" in packages
    assert not packages & {"napari", "qtpy", "PyQt6", "PySide6", "magicgui", "torch", "transformers"}


def test_help_imports_no_numerical_library():
    packages = list_imported_packages(
        "from napari_segjury.cli.app import app; app(['--help'], standalone_mode=False)"
    )
    assert "typer" in packages
    assert not packages & {"numpy", "numba", "pandas", "pydantic", "cv2", "napari", "torch"}
