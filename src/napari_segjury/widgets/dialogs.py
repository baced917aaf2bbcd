"""Modal dialogs. File dialogs start in napari's most recent directory and return None on Cancel."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from napari.utils.history import get_open_history, update_open_history
from qtpy.QtCore import Qt, QUrl
from qtpy.QtGui import QDesktopServices
from qtpy.QtWidgets import QFileDialog, QInputDialog, QMessageBox, QWidget


def ask_open_path(parent: QWidget, title: str, name_filter: str = "") -> Path | None:
    return _record_in_history(
        QFileDialog.getOpenFileName(parent, title, _get_initial_directory(), name_filter)[0]
    )


def ask_directory(parent: QWidget, title: str) -> Path | None:
    return _record_in_history(QFileDialog.getExistingDirectory(parent, title, _get_initial_directory()))


def ask_save_path(parent: QWidget, title: str, stem: str, formats: dict[str, str]) -> Path | None:
    """Ask for an output path. `formats` maps suffixes to titles; a missing suffix is appended."""
    filters = {f"{name} (*{suffix})": suffix for suffix, name in formats.items()}
    default_path = Path(
        _get_initial_directory(),
        "".join(character if character.isalnum() or character in "-_" else "_" for character in stem),
    )
    name, selected_filter = QFileDialog.getSaveFileName(
        parent, title, f"{default_path}{next(iter(formats))}", ";;".join(filters)
    )
    path = _record_in_history(name)
    if path is None or path.suffix.lower() in formats:
        return path
    path = path.with_name(path.name + filters.get(selected_filter, next(iter(formats))))
    # The dialog confirmed overwriting only for the name without the suffix.
    return path if not path.exists() or ask_confirmation(parent, f"{path.name} exists. Replace it?") else None


def ask_confirmation(parent: QWidget, question: str) -> bool:
    buttons = QMessageBox.StandardButton
    box = QMessageBox(QMessageBox.Icon.Question, "segjury", question, buttons.Yes | buttons.No, parent)
    box.setTextFormat(Qt.TextFormat.PlainText)
    return box.exec() == buttons.Yes


def ask_choice(parent: QWidget, question: str, labels: Sequence[str]) -> int | None:
    """Return the index of the one of `labels`, which must be unique, that the user selects."""
    label, is_accepted = QInputDialog.getItem(parent, "segjury", question, labels, editable=False)
    return labels.index(label) if is_accepted else None


def open_in_default_application(path: Path) -> None:
    QDesktopServices.openUrl(QUrl.fromLocalFile(str(path.resolve())))


def _get_initial_directory() -> str:
    return next(iter(get_open_history()), "")


def _record_in_history(name: str) -> Path | None:
    if not name:
        return None
    with suppress(OSError):  # napari writes its settings file, which fails on a full disk
        update_open_history(name)
    return Path(name)
