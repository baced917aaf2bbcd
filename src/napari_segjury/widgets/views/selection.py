"""The view of the selected result, and the window that shows it beside another."""

import html
from functools import partial
from typing import Any

from qtpy.QtCore import Qt, Signal
from qtpy.QtGui import QPainter, QPixmap, QResizeEvent, QWheelEvent
from qtpy.QtWidgets import QGraphicsScene, QGraphicsView, QLabel, QWidget

from ..._utils.errors import InputError
from ..._utils.types import Array
from ...evaluation.overlays import ERROR_NAMES, ErrorRegion, find_error_regions
from ...metrics.spec import format_score
from ...options import Choice
from ...workbench import messages
from ..forms import ComboBox, display_value
from ..layer_io.roi import zoom_to_error
from ..layouts import (
    LAYOUT_SPACING,
    ElidingLabel,
    TextLabel,
    format_tooltip,
    make_column,
    make_error_legend,
    make_row,
    to_pixmap,
)
from ..session import Session
from .base import SessionView

_MIN_RENDER_SIZE, _MAX_RENDER_SIZE = 1000, 2000
_WHEEL_ZOOM_FACTOR = 1.25

_MAX_LEGEND_CLASSES = 12
_PREVIEW_MODE_CHOICES = (
    Choice("outline", "Outline"),
    Choice("filled", "Filled"),
    Choice("errors", "Errors", "Where the result differs from the ground truth."),
    Choice("hidden", "Hidden"),
)


class ImagePane(QGraphicsView):
    """An image that is zoomed with the wheel and panned by dragging."""

    view_changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.setScene(QGraphicsScene(self))
        self.pixmap_item = self.scene().addPixmap(QPixmap())
        self.pixmap_item.setTransformationMode(Qt.TransformationMode.SmoothTransformation)
        self.is_fitted = True
        self.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
        self.setDragMode(QGraphicsView.DragMode.ScrollHandDrag)
        self.setTransformationAnchor(QGraphicsView.ViewportAnchor.AnchorUnderMouse)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        for scroll_bar in (self.horizontalScrollBar(), self.verticalScrollBar()):
            scroll_bar.valueChanged.connect(self.view_changed)

    def set_image(self, rgb: Array) -> None:
        self.pixmap_item.setPixmap(to_pixmap(rgb))
        self.setSceneRect(self.pixmap_item.boundingRect())
        self._fit_image()

    def sync_view(self, other: ImagePane) -> None:
        self.blockSignals(True)
        self.is_fitted = other.is_fitted
        self.setTransform(other.transform())
        self.horizontalScrollBar().setValue(other.horizontalScrollBar().value())
        self.verticalScrollBar().setValue(other.verticalScrollBar().value())
        self.blockSignals(False)

    def wheelEvent(self, event: QWheelEvent) -> None:
        factor = _WHEEL_ZOOM_FACTOR ** (event.angleDelta().y() / 120)
        self.is_fitted = False
        self.scale(factor, factor)
        self.view_changed.emit()

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit_image()

    def _fit_image(self) -> None:
        if self.is_fitted:
            self.fitInView(self.pixmap_item, Qt.AspectRatioMode.KeepAspectRatio)


class SideBySideView(SessionView):
    def __init__(self, session: Session, parent: QWidget) -> None:
        super().__init__(session)
        self.setParent(parent, Qt.WindowType.Window)
        self.setWindowTitle("Side by side")
        self.result_combos, self.panes = (ComboBox(), ComboBox()), (ImagePane(), ImagePane())
        self._render_keys: list[Any] = [None, None]
        for pane_index in (0, 1):
            self.result_combos[pane_index].changed.connect(self.update_controls)
            self.panes[pane_index].view_changed.connect(
                partial(self.panes[1 - pane_index].sync_view, self.panes[pane_index])
            )
        hint = TextLabel("Scroll to zoom and drag to move. The panel chooses between outlines and errors.")
        self.setLayout(make_column(make_row(*self.result_combos), make_row(*self.panes), hint))
        self.setContentsMargins(LAYOUT_SPACING, LAYOUT_SPACING, LAYOUT_SPACING, LAYOUT_SPACING)
        self.resize(1100, 560)

    def show_comparison(self) -> None:
        """Show the selected result beside the best result that is not a near-duplicate of it."""
        selected_result = self.store.selected_result
        other_results = [
            group[0] for group in self.store.get_near_duplicate_groups() if selected_result not in group
        ]
        self._update_result_choices()
        for combo, result in zip(self.result_combos, [selected_result, *other_results], strict=False):
            display_value(combo, result and result.name)
        self.show()
        self.raise_()
        self.update_controls()

    def update_controls(self) -> None:
        if not self.isHidden():
            self._update_result_choices()
            if not self.result_combos[0].choices:
                self.hide()
            for pane_index in (0, 1):
                self._render_pane(pane_index)

    def _update_result_choices(self) -> None:
        ranking = self.store.ranking
        scored_results = (
            (result, messages.format_primary_score(ranking, result.name))
            for result in self.store.sorted_results
            if result.packed_mask
        )
        choices = [
            Choice(result.name, f"{result.display_name}{score and ', '}{score}")
            for result, score in scored_results
        ]
        for combo in self.result_combos:
            combo.set_items(choices)

    def _render_pane(self, pane_index: int) -> None:
        source, result = self.store.source, self.store.results.get(self.result_combos[pane_index].value)
        reference = self.store.reference if self.settings.preview_mode == "errors" else None
        if (
            source is None
            or result is None
            or result.packed_mask is None
            or self._render_keys[pane_index] == (result, reference, self.store.converter)
        ):
            return
        converter = self.store.converter
        self._render_keys[pane_index] = result, reference, converter

        def render_image(_: object) -> Array:
            thumbnail = source.render_thumbnail(
                min(max(*source.spatial_shape[-2:], _MIN_RENDER_SIZE), _MAX_RENDER_SIZE)
            )
            return (
                thumbnail.draw_error_map(reference.compute_error_map(result))
                if reference
                else converter.draw_labels(thumbnail, converter.get_labels(result), width=3)
            )

        self.store.jobs.submit_function(
            f"show side {pane_index} {id(self)}",
            render_image,
            self.guard_callback(self.panes[pane_index].set_image),
        )


class SelectionView(SessionView):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.description_label = ElidingLabel(max_lines=3)
        self.legend_label = make_error_legend()
        self.class_legend_label = QLabel(wordWrap=True, textFormat=Qt.TextFormat.RichText)
        self.preview_mode_combo = self.bind_control(
            ComboBox(
                _PREVIEW_MODE_CHOICES, "How the selected result is shown. ↑ and ↓ step through the results."
            ),
            "preview_mode",
        )
        self.flip_button = self.make_action_button(
            "Flip",
            self.store.invert_selected_polarity,
            "Invert the polarity: swap foreground and background.",
        )
        self.largest_error_button = self.make_action_button(
            "Largest error", self._zoom_to_largest_error, "Zoom to it. Press again for the next one."
        )
        self.side_by_side_button = self.make_action_button(
            "Side by side", self._open_side_by_side, "Two results, panned and zoomed together."
        )
        self.keep_button = self.make_action_button(
            "Keep as layer",
            lambda: session.add_as_layer(session.get_selection()[0]),
            "Add it as a Labels layer.",
        )
        self.fuse_button = self.make_action_button(
            "Add vote layer",
            session.fuse_results,
            "The majority vote of the best three results that are not near-duplicates.",
        )
        self.side_by_side_view: SideBySideView | None = None
        self._error_regions_key: Any = None
        self._error_regions: list[ErrorRegion] = []
        self._visited_count = 0
        buttons = make_row(
            self.preview_mode_combo, self.flip_button, self.largest_error_button, self.side_by_side_button
        )
        self.setLayout(
            make_column(
                self.description_label,
                self.class_legend_label,
                self.legend_label,
                buttons,
                make_row(self.keep_button, self.fuse_button),
            )
        )

    def update_controls(self) -> None:
        result, reference = self.store.selected_result, self.store.reference
        has_mask = result is not None and result.packed_mask is not None
        self.description_label.set_text(messages.describe_result(self.store, result) if result else "")
        if result:
            self.description_label.setToolTip(
                format_tooltip(f"{messages.describe_result(self.store, result)}\n{result.summary}")
            )
        self.legend_label.setVisible(
            has_mask and reference is not None and self.settings.preview_mode == "errors"
        )
        self.class_legend_label.setText(self._format_class_legend())
        self.class_legend_label.setVisible(bool(self.class_legend_label.text()))
        self.flip_button.setEnabled(result is not None and result.class_masks is not None)
        self.largest_error_button.setEnabled(has_mask and reference is not None)
        self.preview_mode_combo.enabled = has_mask
        self.keep_button.setEnabled(has_mask)
        self.side_by_side_button.setEnabled(len(self.store.ranking.results) > 1)
        self.fuse_button.setEnabled(len(self.store.ranking.ranks) > 2)

    def _format_class_legend(self) -> str:
        """Return rich text with the color, name and Dice of each class of the selected result."""
        result, ranking = self.store.selected_result, self.store.ranking
        if not (result and result.kind == "classes" and ranking.reference and result.name in ranking.scores):
            return ""
        styles, entries = ranking.reference.converter.class_styles, []
        for value, scores in list(ranking.scores[result.name].by_class.items())[:_MAX_LEGEND_CLASSES]:
            name, color = styles.get(value, (str(value), None))
            is_colored = color and self.settings.preview_mode != "errors"
            marker = f'<span style="color: rgb{color}">■</span>' if is_colored else "□"
            entries.append(f"{marker}&nbsp;{html.escape(name)}:&nbsp;{format_score(scores.values['DC'])}")
        return " &nbsp; ".join(["Dice of", *entries]) if entries else ""

    def _open_side_by_side(self) -> None:
        self.session.get_selection()
        self.side_by_side_view = self.side_by_side_view or SideBySideView(self.session, self)
        self.side_by_side_view.show_comparison()

    def _zoom_to_largest_error(self) -> None:
        (result, _, roi), reference = self.session.get_selection(), self.store.reference
        if reference is None:
            raise InputError("The error map needs a ground truth. Select one, or create one under Annotate.")
        self.settings.preview_mode = "errors"
        if self._error_regions_key == (result.digest, reference):
            self._zoom_to_next_error()
            return

        def on_regions_found(error_regions: list[ErrorRegion]) -> None:
            self._error_regions_key = result.digest, reference
            self._error_regions, self._visited_count = error_regions, 0
            self._zoom_to_next_error()

        self.store.jobs.submit_function(
            "show errors",
            lambda _: find_error_regions(reference.compute_error_map(result), roi.axes),
            on_regions_found,
        )

    def _zoom_to_next_error(self) -> None:
        roi, viewer = self.session.layer_sync.roi, self.session.viewer
        if not self._error_regions or roi is None:
            self.session.message_posted.emit("This result has no errors.")
            return
        region_index = self._visited_count % len(self._error_regions)
        self._visited_count += 1
        error_region = self._error_regions[region_index]
        zoom_to_error(viewer, roi, error_region)
        error_name = ERROR_NAMES[error_region.kind]
        self.session.message_posted.emit(
            f"Error {region_index + 1} by size: {error_region.area:,} pixels {error_name}."
        )
