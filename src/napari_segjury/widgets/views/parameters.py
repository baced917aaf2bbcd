"""The parameter form of one method, with a live preview and a clickable plot."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt, Signal
from qtpy.QtGui import QColor, QMouseEvent, QPainter, QPaintEvent, QPen, QPolygonF, QShowEvent
from qtpy.QtWidgets import QWidget

from ...methods.registry import METHODS
from ...methods.settings import MethodSettings
from ...methods.spec import ParameterValue
from ...options import Choice
from ...workbench import messages, operations
from ...workbench.image_source import is_too_large
from ...workbench.results import CandidateResult
from ...workbench.store import PREVIEW_RESULT_NAME
from ..forms import ComboBox, Form, ParameterSlider, create_parameter_control, display_value
from ..layer_io.geometry import is_rgb
from ..layouts import (
    ElidingLabel,
    ThemeColors,
    format_tooltip,
    get_theme_colors,
    make_column,
    make_container,
    make_row,
)
from ..session import Session
from .base import SessionView

_LINE_COLOR, _MARKER_COLOR = QColor("#2E8FCB"), QColor("#D55E00")
_LEFT_MARGIN = 38

_DEFAULT_METHOD = "IMJ_OTSU"
_DEFAULT_SHAPE = (1024, 1024)


class PlotWidget(QWidget):
    """A curve, or a histogram if `filled`, with thin named `markers` and a bold one at `current_value`."""

    clicked = Signal(float)

    def __init__(self, get_colors: Callable[[], ThemeColors], *, filled: bool = False) -> None:
        super().__init__()
        self._get_colors, self._filled = get_colors, filled
        self.points: list[tuple[float, float]] = []
        self.markers: dict[str, float] = {}
        self.current_value: float | None = None
        self.title = ""
        self.setFixedHeight(90)
        self.setMouseTracking(True)
        self.setCursor(Qt.CursorShape.CrossCursor)

    def set_points(self, points: Sequence[tuple[float, float]], title: str) -> None:
        self.points, self.title = sorted(point for point in points if math.isfinite(point[1])), title
        self.update()

    def set_markers(self, current_value: float | None, markers: dict[str, float] | None = None) -> None:
        self.current_value, self.markers = current_value, markers or {}
        self.update()

    def map_to_widget(self, x: float, y: float = 0.0) -> QPointF:
        area, (left, right, bottom, top) = self._get_plot_area(), self._get_axis_limits()
        return QPointF(
            area.left() + area.width() * (x - left) / (right - left),
            area.bottom() - area.height() * (y - bottom) / (top - bottom),
        )

    def paintEvent(self, event: QPaintEvent) -> None:
        if not self.points:
            return
        painter, colors, area = QPainter(self), self._get_colors(), self._get_plot_area()
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        vertices = [self.map_to_widget(*point) for point in self.points]
        if self._filled:
            painter.setPen(Qt.PenStyle.NoPen)
            painter.setBrush(colors.secondary)
            painter.drawPolygon(QPolygonF([area.bottomLeft(), *vertices, area.bottomRight()]))
        else:
            painter.setPen(QPen(_LINE_COLOR, 2))
            painter.drawPolyline(QPolygonF(vertices))
            for point in vertices:
                painter.drawEllipse(point, 1.5, 1.5)
        markers = [(value, QPen(_LINE_COLOR, 1)) for value in self.markers.values()]
        for value, pen in [
            *markers,
            *([] if self.current_value is None else [(self.current_value, QPen(_MARKER_COLOR, 2))]),
        ]:
            x = min(max(self.map_to_widget(value).x(), area.left()), area.right())
            painter.setPen(pen)
            painter.drawLine(QPointF(x, area.top()), QPointF(x, area.bottom()))
        painter.setPen(colors.text)
        self._draw_axes(painter, area)

    def mousePressEvent(self, event: QMouseEvent) -> None:
        if self.points:
            self.clicked.emit(self._map_to_value(event.position().x()))

    def mouseMoveEvent(self, event: QMouseEvent) -> None:
        if self.points and event.buttons():
            self.mousePressEvent(event)
        elif self.points:
            x = event.position().x()
            nearby_markers = [
                f"{name}: {value:.5g}"
                for name, value in self.markers.items()
                if abs(self.map_to_widget(value).x() - x) < 4
            ]
            self.setToolTip(
                format_tooltip("\n".join(nearby_markers) or f"Click to use {self._map_to_value(x):.4g}.")
            )

    def _draw_axes(self, painter: QPainter, area: QRectF) -> None:
        (left, right, bottom, top), align = self._get_axis_limits(), Qt.AlignmentFlag
        painter.drawLine(area.bottomLeft(), area.bottomRight())
        x_label_rect = QRectF(area.left(), area.bottom(), area.width(), self.height() - area.bottom())
        painter.drawText(x_label_rect, align.AlignLeft, f"{left:.5g}")
        painter.drawText(x_label_rect, align.AlignRight, f"{right:.5g}")
        painter.drawText(x_label_rect, align.AlignHCenter, self.title)
        if not self._filled:
            y_label_rect = QRectF(0, 0, _LEFT_MARGIN - 4, area.bottom() + 4)
            painter.drawText(y_label_rect, align.AlignRight | align.AlignTop, f"{top:.3f}"[:5])
            painter.drawText(y_label_rect, align.AlignRight | align.AlignBottom, f"{bottom:.3f}"[:5])

    def _get_plot_area(self) -> QRectF:
        left = 4 if self._filled else _LEFT_MARGIN
        return QRectF(left, 4, self.width() - left - 6, self.height() - self.fontMetrics().height() - 6)

    def _get_axis_limits(self) -> tuple[float, float, float, float]:
        x_values, y_values = zip(*self.points, strict=True)
        bottom = 0.0 if self._filled else min(y_values)
        return (
            x_values[0],
            x_values[-1] if x_values[-1] > x_values[0] else x_values[0] + 1,
            bottom,
            max(max(y_values), bottom + 0.002),
        )

    def _map_to_value(self, x: float) -> float:
        area, (left, right, _, _) = self._get_plot_area(), self._get_axis_limits()
        return left + (right - left) * min(max((x - area.left()) / area.width(), 0), 1)


class ParameterView(SessionView):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.method_combo = ComboBox()
        self.method_combo.changed.connect(self._on_method_changed)
        self.summary_label = ElidingLabel(max_lines=3)
        self.form = Form()
        self._defaults: dict[str, ParameterValue] = {}
        self.run_button = self.make_action_button(
            "Add as layer", self._run_method, "Run this method and add its mask as a Labels layer."
        )
        self.plot_parameter_combo = ComboBox(tooltip="The parameter to vary.")
        self.plot_button = self.make_action_button(
            "Plot", self._plot_score_curve, "Run the method over a range of this parameter."
        )
        self.curve_plot = PlotWidget(partial(get_theme_colors, session.viewer))
        self.curve_plot.clicked.connect(self._apply_parameter_value)
        self.histogram_plot = PlotWidget(partial(get_theme_colors, session.viewer), filled=True)
        self.histogram_plot.clicked.connect(self._apply_threshold)
        self._plot_row = make_container(make_row(self.plot_parameter_combo, self.plot_button))
        self._form_key: Any = None
        self._synced_result: CandidateResult | None = None
        self._histogram_key: Any = None
        self._curve_parameter = ""
        self.setLayout(
            make_column(
                make_row(self.method_combo, self.run_button),
                self.summary_label,
                self.form,
                self._plot_row,
                self.curve_plot,
                self.histogram_plot,
            )
        )

    @property
    def parameters(self) -> dict[str, ParameterValue]:
        """The parameters that differ from their defaults."""
        return self.form.get_changed_values(self._defaults)

    def update_controls(self) -> None:
        self._update_method_choices()
        result = self.store.selected_result
        # A preview result comes from this form, and may arrive after the slider has moved again.
        is_own_preview = (
            result is not None
            and result.name == PREVIEW_RESULT_NAME
            and self.method_combo.value == (result.settings and result.settings.method)
        )
        settings = (
            result.settings if result and result is not self._synced_result and not is_own_preview else None
        )
        self._synced_result = result
        if settings:
            display_value(self.method_combo, settings.method)
        self._build_form()
        if settings:
            for name, control in self.form.controls.items():
                display_value(control, settings.parameters.get(name, self._defaults[name]))
        self._update_markers()
        if self.isVisible():
            self._request_histogram()

    def showEvent(self, event: QShowEvent) -> None:
        self._request_histogram()

    def _update_method_choices(self) -> None:
        image, channel = self.settings.image, self.session.get_segment_options().get("channel")
        is_color = isinstance(channel, tuple) or (image is not None and is_rgb(image) and channel is None)
        is_first_update = not self.method_combo.items
        self.method_combo.set_items(
            Choice(key, method.title, f"{key}: {method.summary} {method.usage_notes}\n{method.citation}")
            for key, method in METHODS.items()
            if method.supports_input(is_color=is_color) or key in self.store.results
        )
        if is_first_update:
            display_value(self.method_combo, _DEFAULT_METHOD)

    def _build_form(self) -> None:
        method, source = METHODS[self.method_combo.value], self.store.source
        form_key = method, source and source.key
        if form_key == self._form_key:
            return
        self._form_key = form_key
        self.summary_label.set_text(f"{method.summary} {method.usage_notes}".strip())
        shape = source.spatial_shape if source else _DEFAULT_SHAPE
        self._defaults = {parameter.name: parameter.get_default(shape) for parameter in method.parameters}
        self.form.clear_controls()
        for parameter in method.parameters:
            control = self.form.add_control(
                create_parameter_control(parameter, self._defaults[parameter.name])
            )
            control.changed.connect(self._preview_method)
        self.plot_parameter_combo.set_items(
            Choice(name, f"Score against {control.label.lower()}")
            for name, control in self.form.controls.items()
            if isinstance(control, ParameterSlider)
        )
        self._plot_row.setVisible(bool(self.plot_parameter_combo.items))
        self._curve_parameter = ""
        self.curve_plot.hide()
        self._update_threshold_slider()

    def _update_markers(self) -> None:
        if self._curve_parameter:
            self.curve_plot.set_markers(float(self.form[self._curve_parameter].value))
        result = self.store.selected_result
        channel = result.variant_options.get("channel") if result else None
        thresholds = {
            name: candidate.class_masks.threshold
            for name, candidate in self.store.results.items()
            if candidate.class_masks
            and candidate.class_masks.threshold is not None
            and candidate.variant_options.get("channel") == channel
        }
        self.histogram_plot.set_markers(thresholds.get(result.name) if result else None, thresholds)
        self.histogram_plot.setVisible(bool(self.histogram_plot.points))

    def _get_method_settings(self) -> MethodSettings:
        return self.session.build_method_settings(self.method_combo.value, self.parameters)

    def _request_histogram(self) -> None:
        source = self.store.source
        result = self.store.selected_result
        variant_options = result.variant_options if result else {}
        histogram_key = source and source.key, self.session.get_segment_options(), variant_options
        if histogram_key == self._histogram_key:
            return
        self._histogram_key = histogram_key
        self.histogram_plot.set_points([], "")
        if source and source.read_image and not is_too_large(source.spatial_shape):
            preprocessing = self._get_method_settings().preprocessing
            self.store.jobs.submit_function(
                f"show histogram {id(self)}",
                lambda _: operations.compute_plot_histogram(source, preprocessing),
                self.guard_callback(self._show_histogram),
            )

    def _show_histogram(self, histogram: operations.PlotHistogram) -> None:
        # The square root keeps small modes visible beside the background peak.
        points = zip(histogram.edges.tolist(), np.sqrt(histogram.counts).tolist(), strict=True)
        self.histogram_plot.set_points(list(points), "Grey values and thresholds")
        self._update_threshold_slider()
        self._update_markers()

    def _update_threshold_slider(self) -> None:
        if self.method_combo.value == "FIXED" and self.histogram_plot.points:
            self.form["level"].set_slider_values([edge for edge, _ in self.histogram_plot.points])

    def _on_method_changed(self, key: str) -> None:
        self._build_form()
        if key in self.store.results:
            self.store.select_result(key)
        elif self.settings.image is not None:
            self._preview_method()

    def _preview_method(self) -> None:
        self.session.run_action(lambda: self.session.preview_method(self.method_combo.value, self.parameters))

    def _run_method(self) -> None:
        self.session.run_method(self.method_combo.value, self.parameters)

    def _plot_score_curve(self) -> None:
        if not self.store.has_computed_results:
            self.session.layer_sync.update_roi()
        source, reference = self.store.source, self.store.reference
        settings, name = self._get_method_settings(), self.plot_parameter_combo.value
        assert source
        metric_title = (
            messages.get_short_metric_title(reference.primary_metric) if reference else "Foreground fraction"
        )
        self._curve_parameter = name
        self.curve_plot.set_points([], f"{metric_title} against {self.form[name].label.lower()}")
        self.curve_plot.show()
        self._update_markers()
        self.store.jobs.submit_generator(
            f"show curve {id(self)}",
            lambda progress: operations.compute_score_curve(source, reference, settings, name, progress),
            self.guard_callback(self._add_point),
            title="Plotting",
        )

    def _add_point(self, point: tuple[float, float]) -> None:
        self.curve_plot.set_points([*self.curve_plot.points, point], self.curve_plot.title)

    def _apply_parameter_value(self, value: float) -> None:
        display_value(self.form[self._curve_parameter], value)
        self._preview_method()

    def _apply_threshold(self, threshold: float) -> None:
        display_value(self.method_combo, "FIXED")
        self._build_form()
        display_value(self.form["level"], threshold)
        self._preview_method()
