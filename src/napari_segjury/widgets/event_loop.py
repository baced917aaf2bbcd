"""Integration with Qt's event loop: delivery of job results, and debounced calls."""

from collections.abc import Callable

from qtpy.QtCore import QCoreApplication, QObject, QTimer, Signal
from superqt.utils import QSignalThrottler

from ..workbench.jobs import JobManager

_POLL_INTERVAL_MS = 15


class _JobSignals(QObject):
    changed = Signal()
    failed = Signal(object)  # str would discard the parameters of an ErrorMessage


class QtJobs(JobManager):
    """A job manager that is polled by a Qt timer and cancels its jobs when the application quits.

    Widgets connect to `qt_signals`, because Qt disconnects a widget when it is deleted.
    """

    def __init__(self) -> None:
        super().__init__()
        self._timer = QTimer()
        self._timer.setInterval(_POLL_INTERVAL_MS)
        self._timer.timeout.connect(self.process_events)
        self.qt_signals = _JobSignals()
        self.changed.connect(self._update_poll_timer)
        self.failed.connect(self._forward_failure)
        QCoreApplication.instance().aboutToQuit.connect(self.cancel_all)

    def _forward_failure(self, message: str) -> None:
        self.qt_signals.failed.emit(message)

    def _update_poll_timer(self) -> None:
        self.qt_signals.changed.emit()
        if not self.is_busy:
            self._timer.stop()
        elif not self._timer.isActive():
            self._timer.start()


class Debouncer(QSignalThrottler):
    """Calls `callback` once, `delay_ms` after the first of any number of requests."""

    def __init__(self, callback: Callable[[], object], delay_ms: int = 0) -> None:
        super().__init__(QSignalThrottler.EmissionPolicy.Trailing)
        self.is_pending = False
        self._callback = callback
        self.setTimeout(delay_ms)
        self.triggered.connect(self._invoke_callback)

    def schedule_call(self, *_: object) -> None:
        self.is_pending = True
        self.throttle()

    def disable_callback(self) -> None:
        """Drop all future calls. Thread-safe, since it does not touch the timer."""
        self._callback = lambda: None

    def _invoke_callback(self) -> None:
        self.is_pending = False
        self._callback()
