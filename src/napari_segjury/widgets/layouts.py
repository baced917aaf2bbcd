"""Qt labels, buttons, layouts and theme colors that all docks share."""

import html
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from magicgui.widgets import Widget
from napari.components import ViewerModel
from napari.utils.theme import get_theme
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor, QImage, QPixmap
from qtpy.QtWidgets import (
    QBoxLayout,
    QFrame,
    QHBoxLayout,
    QLabel,
    QLayout,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)
from superqt import QCollapsible, QElidingLabel

from .._utils.types import Array
from ..evaluation.overlays import ERROR_COLORS, ERROR_NAMES

type LayoutItem = QWidget | QLayout | Widget

LAYOUT_SPACING = 4


def format_tooltip(text: str) -> str:
    """Return `text` as rich text, so that Qt wraps it, with any HTML in it escaped."""
    return f"<p>{html.escape(text)}</p>".replace("\n", "<br>") if text else ""


class TextLabel(QLabel):
    """A wrapped plain-text label that is hidden while it is empty."""

    def __init__(self, text: str = "", *, bold: bool = False) -> None:
        super().__init__()
        self.setTextFormat(Qt.TextFormat.PlainText)
        self.setWordWrap(True)
        self.setIndent(0)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        policy = QSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        policy.setHeightForWidth(True)
        self.setSizePolicy(policy)  # a long file name must not widen the dock
        if bold:
            self.setStyleSheet("font-weight: bold")
        self.set_text(text)

    def set_text(self, text: str) -> None:
        self.setText(text)
        # Showing a label that has no parent would open a window.
        if not text or self.parent() is not None:
            self.setVisible(bool(text))


class ElidingLabel(QElidingLabel, TextLabel):
    """A `TextLabel` that elides its text after `max_lines`. The tooltip has the full text."""

    def __init__(self, *, max_lines: int) -> None:
        self._max_lines = max_lines
        super().__init__()
        self.setStyleSheet("padding: 2px 0")  # superqt elides to the full width of the label

    def set_text(self, text: str) -> None:
        if text != self.text() or not text:
            super().set_text(text)
            self.setToolTip(format_tooltip(text))
            self.updateGeometry()

    def heightForWidth(self, width: int) -> int:
        """Measure the full text. Qt would measure the elided text, so that the label could never grow."""
        margins = self.contentsMargins()
        text_width = width - margins.left() - margins.right()
        line_count = min(len(self.wrapText(self.text(), text_width, self.font())), self._max_lines)
        text_height = self.fontMetrics().size(0, "\n".join("X" * line_count)).height()
        return text_height + margins.top() + margins.bottom()


def make_error_legend() -> QLabel:
    """Return a label that names each color of the error map."""
    entries = (
        f'<span style="color: {ERROR_COLORS[kind]}">■</span>&nbsp;{name}'
        for kind, name in ERROR_NAMES.items()
    )
    return QLabel(" &nbsp; ".join(entries), wordWrap=True)


def make_button(title: str, action: Callable[[], object], tooltip: str = "") -> QPushButton:
    button = QPushButton(title)
    button.setToolTip(format_tooltip(tooltip))
    button.clicked.connect(lambda: action())
    return button


def make_row(*items: LayoutItem) -> QHBoxLayout:
    return _populate_layout(QHBoxLayout(), items)


def make_column(*items: LayoutItem | None) -> QVBoxLayout:
    """Stack `items` vertically. None adds a stretch."""
    return _populate_layout(QVBoxLayout(), items)


def make_container(layout: QLayout) -> QWidget:
    widget = QWidget()
    widget.setLayout(layout)
    return widget


def make_scroll_area(content: QWidget) -> QScrollArea:
    """Wrap `content` in a vertical scroll area, so that it cannot make the window taller than the screen."""
    scroll_area = QScrollArea()
    scroll_area.setWidgetResizable(True)
    scroll_area.setFrameShape(QFrame.Shape.NoFrame)
    scroll_area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    content.layout().setContentsMargins(LAYOUT_SPACING, LAYOUT_SPACING, LAYOUT_SPACING, LAYOUT_SPACING)
    scroll_area.setWidget(content)
    return scroll_area


def make_collapsible(title: str, content: QWidget, *, expanded: bool = False) -> QCollapsible:
    section = QCollapsible(title, collapsedIcon="▶")
    section.layout().setContentsMargins(0, 0, 0, 0)
    section.addWidget(content)
    if expanded:
        section.expand(animate=False)
    return section


def _populate_layout(layout: QBoxLayout, items: Iterable[LayoutItem | None]) -> Any:
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(LAYOUT_SPACING)
    for item in items:
        if item is None:
            layout.addStretch(1)
        elif isinstance(item, QLayout):
            layout.addLayout(item)
        else:
            layout.addWidget(item.native if isinstance(item, Widget) else item)
    return layout


class ThemeColors(NamedTuple):
    text: QColor
    secondary: QColor
    accent: QColor


def get_theme_colors(viewer: ViewerModel) -> ThemeColors:
    return _load_theme_colors(viewer.theme)


@cache
def _load_theme_colors(theme_name: str) -> ThemeColors:
    theme = get_theme(theme_name)
    return ThemeColors(
        *(QColor(*color.as_rgb_tuple()[:3]) for color in (theme.text, theme.secondary, theme.current))
    )


def to_pixmap(rgb: Array) -> QPixmap:
    rgb = np.ascontiguousarray(rgb)
    height, width = rgb.shape[:2]
    return QPixmap.fromImage(QImage(rgb.data, width, height, 3 * width, QImage.Format.Format_RGB888).copy())
