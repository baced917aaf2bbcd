"""The base classes of the docks and their views, which bind controls to the session's settings."""

import time
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.compat import isalive
from qtpy.QtCore import QEvent, QSize, Qt
from qtpy.QtGui import QShowEvent
from qtpy.QtWidgets import (
    QLayout,
    QProgressBar,
    QPushButton,
    QSizePolicy,
    QWidget,
)

from ..._utils.errors import InputError
from ...options import Choice
from ...workbench.messages import render_message
from ..forms import Control, Form, TextField, display_value
from ..layouts import LAYOUT_SPACING, ElidingLabel, make_button, make_column, make_container, make_row
from ..session import Session

_PROGRESS_DELAY_SECONDS = 0.25  # for shorter jobs, the bar would only shift the layout
_ERROR_STYLE = "border-left: 3px solid #E69F00; padding-left: 4px"
_DOCK_SIZE_HINT, _MIN_DOCK_WIDTH = QSize(410, 600), 380


class StatusPanel(QWidget):
    """The progress of the running jobs, a Cancel button and the latest message."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._jobs = session.jobs
        self.progress_bar = QProgressBar()
        self.progress_bar.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.cancel_button = make_button("Cancel", self._cancel_jobs, "Stop, and keep the finished results.")
        self.message_label = ElidingLabel(max_lines=12)
        self._progress_row = make_container(make_row(self.progress_bar, self.cancel_button))
        self.setLayout(make_column(self._progress_row, self.message_label))
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        session.jobs.qt_signals.changed.connect(self._show_progress)
        session.jobs.qt_signals.failed.connect(self.show_error)
        session.message_posted.connect(self.show_message)
        session.error_posted.connect(self.show_error)
        self._show_progress()

    def show_message(self, text: str) -> None:
        self.message_label.setStyleSheet("")
        self.message_label.set_text(text)

    def show_error(self, text: str) -> None:
        self.message_label.setStyleSheet(_ERROR_STYLE)
        self.message_label.set_text(render_message(text))

    def _cancel_jobs(self) -> None:
        self._jobs.cancel(*(job.key for job in self._jobs.visible_jobs))
        self.show_message("Cancelled. Finished results are kept.")

    def _show_progress(self) -> None:
        visible_jobs = self._jobs.visible_jobs
        self._progress_row.setVisible(
            any(time.monotonic() - job.start_time > _PROGRESS_DELAY_SECONDS for job in visible_jobs)
        )
        if visible_jobs:
            job = visible_jobs[0]
            self.progress_bar.setRange(0, max(job.total_count, 1))  # an indeterminate bar shows no text
            self.progress_bar.setValue(job.completed_count)
            self.progress_bar.setFormat(f"{job.title}: %v of %m" if job.total_count else f"{job.title}…")


class SessionDock(QWidget):
    """A dock that is attached to the viewer's session while it is open."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        self.session = Session.from_viewer(napari_viewer)
        self.status_panel = StatusPanel(self.session)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Expanding)
        self.setContentsMargins(LAYOUT_SPACING, 0, LAYOUT_SPACING, LAYOUT_SPACING)
        self.setMinimumWidth(_MIN_DOCK_WIDTH)

    def arrange_widgets(self, *widgets: QWidget | QLayout) -> None:
        """Stack `widgets` above the status panel and attach the dock to the session."""
        self.setLayout(make_column(*widgets, self.status_panel))
        self.destroyed.connect(partial(self.session.detach_dock, id(self)))
        self.session.attach_dock(id(self))

    def on_closed(self) -> None:
        """Detach the dock from the session. Idempotent."""
        self.session.detach_dock(id(self))

    def event(self, event: QEvent) -> bool:
        """Detect closing: napari removes the parent of a dock and sends no close event."""
        is_reparented = event.type() == QEvent.Type.ParentChange
        if is_reparented and self.parent() is not None:
            self.session.attach_dock(id(self))
        elif is_reparented or event.type() in (QEvent.Type.Close, QEvent.Type.DeferredDelete):
            self.on_closed()
        return super().event(event)

    def sizeHint(self) -> QSize:
        return _DOCK_SIZE_HINT


class SessionView(QWidget):
    """A section of a dock, updated whenever the session changes."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.session, self.store, self.settings = session, session.store, session.settings
        self._bound_controls: dict[str, Control] = {}
        session.state_changed.connect(self._on_state_changed)

    def update_controls(self) -> None:
        """Display the state of the session. Called often, so it must be fast when nothing has changed."""

    def make_action_button(self, title: str, action: Callable[[], object], tooltip: str = "") -> QPushButton:
        """Return a button that calls `action` and posts an `InputError` to the status panel."""
        return make_button(title, lambda: self.session.run_action(action), tooltip)

    def guard_callback(self, callback: Callable[[Any], None]) -> Callable[[Any], None]:
        """Wrap a job's `callback` so that it is skipped once Qt has deleted this view."""
        return lambda value: callback(value) if isalive(self) else None

    def bind_control[T: Control](self, control: T, path: str) -> T:
        """Make `control` display and edit the setting at `path`."""
        self._bound_controls[path] = control
        control.changed.connect(partial(_store_setting, self.session, path, control))
        return control

    def add_setting[T: Control](
        self, form: Form, path: str, control: T, *buttons: QWidget, label: str = ""
    ) -> T:
        """Bind `control` to the setting at `path` and add it to `form`, named by the last part of `path`."""
        self.bind_control(control, path)
        return form.add_control(control, *buttons, name=path.rpartition(".")[2], label=label)

    def _on_state_changed(self) -> None:
        self.update_controls()
        for path, control in self._bound_controls.items():
            if not (isinstance(control, TextField) and control.native.hasFocus()):
                display_value(control, self.settings.get_value(path))


class LazyView[View: SessionView](QWidget):
    """A placeholder that builds `view` when it is first shown, so that its dock opens faster."""

    def __init__(self, view_class: type[View], session: Session) -> None:
        super().__init__()
        self._view_class, self._session = view_class, session
        self.setLayout(make_column())

    @cached_property
    def view(self) -> View:
        view = self._view_class(self._session)
        self.layout().addWidget(view)
        self._session.state_changed.emit()
        return view

    def showEvent(self, event: QShowEvent) -> None:
        self.view.show()


def make_layer_choices(layers: Iterable[Layer], none_label: str = "") -> list[Choice]:
    """Return `layers` as choices, topmost first, preceded by None if `none_label` is given."""
    choices = [Choice(layer, layer.name, layer.name) for layer in reversed(list(layers))]
    return [Choice(None, none_label), *choices] if none_label else choices


def _store_setting(session: Session, path: str, control: Control, _value: object) -> None:
    try:
        session.settings.set_value(path, control.value)
    except InputError as error:
        session.error_posted.emit(error.message)
