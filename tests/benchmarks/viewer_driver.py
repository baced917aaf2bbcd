"""A napari window for the dock benchmarks. It needs a display, or xvfb-run."""

import time
from statistics import median

import numpy as np

from napari_segjury.widgets.screen import diagnose_display

SHAPE = (1024, 1360)
MAX_STALL = 0.3


class ViewerDriver:
    """Drives napari through the Qt event loop, and records the loop's longest stall."""

    def __init__(self):
        if problem := diagnose_display():
            raise RuntimeError(f"This benchmark needs a window. {problem}")
        import napari
        from qtpy.QtCore import QTimer

        self.viewer = napari.Viewer()
        self.viewer.window.resize(1366, 768)
        self.dock = self.session = None
        self.longest_stall, self._last_tick = 0.0, time.perf_counter()
        self._timer = QTimer()
        self._timer.timeout.connect(self._record_tick)
        self._timer.start(2)
        self.measure_until_idle(lambda: None)

    def _record_tick(self):
        now = time.perf_counter()
        self.longest_stall, self._last_tick = max(self.longest_stall, now - self._last_tick), now

    def measure_until_idle(self, action, on_event=lambda: None):
        """Call ``action``, and return the seconds until the session is idle and the window is redrawn."""
        from qtpy.QtCore import QEventLoop
        from qtpy.QtWidgets import QApplication

        start = self._last_tick = time.perf_counter()
        action()
        while self.session and not self.session.is_idle:
            QApplication.processEvents(QEventLoop.ProcessEventsFlag.WaitForMoreEvents)
            on_event()
        QApplication.processEvents()
        self._record_tick()
        return time.perf_counter() - start

    def open_dock(self, name):
        """Replace the open dock by the dock ``name``, and return the seconds until it is displayed."""
        from qtpy.QtWidgets import QApplication

        if self.dock:
            self.viewer.window.remove_dock_widget(self.dock)
        start = time.perf_counter()
        self.dock = self.viewer.window.add_plugin_dock_widget("napari-segjury", name)[1]
        QApplication.processEvents()
        duration, self.session = time.perf_counter() - start, self.dock.session
        self.measure_until_idle(lambda: None)
        return duration

    def clear_layers(self):
        self.viewer.layers.clear()
        self.measure_until_idle(lambda: None)  # Mesa can crash unless the empty canvas is drawn once

    def show_image(self, pixels, ground_truth):
        self.clear_layers()
        self.viewer.add_image(pixels, name="image")
        self.viewer.add_labels(ground_truth, name="truth", visible=False)
        self.measure_until_idle(lambda: None)

    def run_all_methods(self):
        """Return the seconds until the first mask is displayed, and until the ranking is complete."""
        first_mask_times = []

        def record_first_mask():
            layer = self.session.preview.layer
            if not first_mask_times and layer is not None and layer.visible:
                first_mask_times.append(time.perf_counter() - start)

        self.longest_stall, start = 0.0, time.perf_counter()
        ranking_duration = self.measure_until_idle(self.dock.try_all_button.click, record_first_mask)
        assert self.session.store.ranking.best_result, self.dock.status_panel.message_label.text()
        return first_mask_times[0], ranking_duration

    def select_next_result(self):
        return self.measure_until_idle(lambda: self.session.store.move_selection(1))

    def browse_results(self):
        selection, tabs = self.dock.selection_view, self.dock.tabs
        self.select_next_result()
        for button in (
            selection.flip_button,
            selection.largest_error_button,
            selection.fuse_button,
            selection.keep_button,
        ):
            self.measure_until_idle(button.click)
        for tab in (*range(1, tabs.count()), 0):
            self.measure_until_idle(lambda tab=tab: tabs.setCurrentIndex(tab))
        self.measure_until_idle(lambda: setattr(self.session.settings, "preview_mode", "outline"))

    def measure_rescoring(self, labels):
        """Paint one scribble per value of ``labels``, and return the median seconds until scores update."""
        layer, durations = self.session.settings.ground_truth, []
        for index, label in enumerate(labels):
            with layer.block_history():
                for point in np.linspace((100 + 80 * index, 300), (130 + 80 * index, 600), 15):
                    layer.paint(point, label)
            durations.append(self.measure_until_idle(lambda: None))
        return median(durations[2:])
