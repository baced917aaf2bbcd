"""The ranking summary and the gallery of result thumbnails."""

from typing import Any

from qtpy.QtCore import QAbstractListModel, QModelIndex, QRect, QSize, Qt
from qtpy.QtGui import QFontMetrics, QPainter, QPixmap
from qtpy.QtWidgets import (
    QListView,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
)

from ...workbench import messages
from ...workbench.ranking import Ranking
from ...workbench.results import CandidateResult
from ...workbench.store import ResultStore
from ..layouts import TextLabel, format_tooltip, get_theme_colors, make_column, to_pixmap
from ..session import Session
from .base import SessionView

_TILE_WIDTH = 118
_TILE_MARGIN = 3
_CAPTION_LINE_COUNT = 3


class SummaryView(SessionView):
    """The best result, and a warning or a hint for the next step."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.summary_label, self.advice_label = TextLabel(bold=True), TextLabel()
        self.setLayout(make_column(self.summary_label, self.advice_label))

    def update_controls(self) -> None:
        self.summary_label.set_text(messages.describe_best_result(self.store))
        self.advice_label.set_text(
            "" if self.session.layer_sync.error_message else messages.get_status_hint(self.store)
        )


class GalleryModel(QAbstractListModel):
    """One row per group of near-duplicate results, best first."""

    def __init__(self, store: ResultStore) -> None:
        super().__init__()
        self._store = store
        self.groups: list[list[CandidateResult]] = []
        self._thumbnails: dict[bytes, QPixmap] = {}
        self._ranking = Ranking()

    def sync_with_store(self) -> bool:
        """Reload the groups from the store and return whether they changed."""
        ranking, groups = self._store.ranking, self._store.get_near_duplicate_groups()
        if (ranking, groups) == (self._ranking, self.groups):
            return False
        self.beginResetModel()
        has_same_thumbnail = ranking.thumbnail is self._ranking.thumbnail
        visible_digests = {
            group[0].packed_mask.digest for group in groups if group[0].packed_mask and has_same_thumbnail
        }
        self._thumbnails = {
            digest: pixmap for digest, pixmap in self._thumbnails.items() if digest in visible_digests
        }
        self.groups, self._ranking = groups, ranking
        self.endResetModel()
        return True

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.groups)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        result, *near_duplicates = self.groups[index.row()]
        ranking = self._ranking
        if role == Qt.ItemDataRole.DisplayRole:
            rank, score_text = (
                ranking.ranks.get(result.name),
                messages.format_primary_score(ranking, result.name),
            )
            details = filter(
                None,
                (
                    # With the metric's title too, a tile would elide the score.
                    score_text.rpartition(" ")[2] if near_duplicates else score_text,
                    f"+{len(near_duplicates)} similar" if near_duplicates else "",
                ),
            )
            return f"{f'{rank}. ' if rank else ''}{messages.get_result_caption(result)}\n{'  '.join(details)}"
        if role == Qt.ItemDataRole.ToolTipRole:
            duplicates_text = (
                f"\nNear-duplicates: {', '.join(duplicate.name for duplicate in near_duplicates)}."
                if near_duplicates
                else ""
            )
            return format_tooltip(f"{result.display_name}\n{result.summary}{duplicates_text}")
        return self._get_thumbnail(result) if role == Qt.ItemDataRole.DecorationRole else None

    def _get_thumbnail(self, result: CandidateResult) -> QPixmap | None:
        thumbnail = self._ranking.thumbnail
        if result.packed_mask is None or thumbnail is None:
            return None
        if summary := self._ranking.summaries.get(result.name):
            return to_pixmap(summary.thumbnail)
        if result.packed_mask.digest not in self._thumbnails:
            self._thumbnails[result.packed_mask.digest] = to_pixmap(result.draw_foreground(thumbnail))
        return self._thumbnails[result.packed_mask.digest]


class GalleryDelegate(QStyledItemDelegate):
    """Paints a thumbnail above a title of up to two lines and a line with the score."""

    def __init__(self, session: Session, view: QListView) -> None:
        super().__init__(view)
        self._session, self._view = session, view

    def sizeHint(self, option: QStyleOptionViewItem | None, index: QModelIndex | None) -> QSize:
        available_width = self._view.width() - self._view.verticalScrollBar().sizeHint().width() - 6
        width = available_width // max(available_width // _TILE_WIDTH, 1)
        source = self._session.store.source
        aspect_ratio = source.spatial_shape[-2] / source.spatial_shape[-1] if source else 1
        return QSize(
            width,
            int(width * min(max(aspect_ratio, 0.3), 1.2))
            + _CAPTION_LINE_COUNT * self._view.fontMetrics().height()
            + _TILE_MARGIN,
        )

    def paint(self, painter: QPainter, option: QStyleOptionViewItem, index: QModelIndex) -> None:
        colors, font_metrics = get_theme_colors(self._session.viewer), self._view.fontMetrics()
        if option.state & QStyle.StateFlag.State_Selected:
            painter.fillRect(option.rect, colors.accent)
        content_rect = option.rect.adjusted(_TILE_MARGIN, _TILE_MARGIN, -_TILE_MARGIN, -_TILE_MARGIN)
        thumbnail_rect = content_rect.adjusted(0, 0, 0, -_CAPTION_LINE_COUNT * font_metrics.height())
        if pixmap := index.data(Qt.ItemDataRole.DecorationRole):
            target_rect = QRect(
                thumbnail_rect.topLeft(),
                pixmap.size().scaled(thumbnail_rect.size(), Qt.AspectRatioMode.KeepAspectRatio),
            )
            target_rect.moveCenter(thumbnail_rect.center())
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
            painter.drawPixmap(target_rect, pixmap)
        painter.setPen(colors.text)
        title, _, details = index.data().rpartition("\n")
        for line_index, line in enumerate([*_wrap_title(title, font_metrics, content_rect.width()), details]):
            line_rect = QRect(
                content_rect.left(),
                thumbnail_rect.bottom() + 2 + line_index * font_metrics.height(),
                content_rect.width(),
                font_metrics.height(),
            )
            painter.drawText(
                line_rect,
                Qt.AlignmentFlag.AlignLeft,
                font_metrics.elidedText(line, Qt.TextElideMode.ElideMiddle, line_rect.width()),
            )


def _wrap_title(title: str, font_metrics: QFontMetrics, width: int) -> list[str]:
    words = title.split()
    fitting_counts = (
        word_count
        for word_count in range(len(words), 1, -1)
        if font_metrics.horizontalAdvance(" ".join(words[:word_count])) <= width
    )
    first_line_count = next(fitting_counts, 2)  # the first line has at least the rank and one word
    return [line for line in (" ".join(words[:first_line_count]), " ".join(words[first_line_count:])) if line]


class GalleryView(SessionView):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.gallery_model = GalleryModel(self.store)
        self.list_view = QListView()
        self.list_view.setModel(self.gallery_model)
        self.list_view.setItemDelegate(GalleryDelegate(session, self.list_view))
        self.list_view.setViewMode(QListView.ViewMode.IconMode)
        self.list_view.setMovement(QListView.Movement.Static)
        self.list_view.setResizeMode(QListView.ResizeMode.Adjust)
        self.list_view.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOn)
        self.list_view.setStyleSheet("QListView { background: transparent; font-size: 8pt }")
        self.list_view.selectionModel().currentChanged.connect(self._select_result)
        self.list_view.clicked.connect(self._select_result)
        self.setFocusProxy(self.list_view)
        self.footnote_label = TextLabel()
        self._is_syncing = False
        self.setLayout(make_column(self.list_view, self.footnote_label))

    def update_controls(self) -> None:
        scroll_position = self.list_view.verticalScrollBar().value()
        self._is_syncing = True
        has_changed = self.gallery_model.sync_with_store()
        selected_result = self.store.selected_result
        selected_row = next(
            (row for row, group in enumerate(self.gallery_model.groups) if selected_result in group), -1
        )
        if selected_row != self.list_view.currentIndex().row():
            self.list_view.setCurrentIndex(self.gallery_model.index(selected_row))
        if has_changed and self.store.is_running_methods:
            self.list_view.verticalScrollBar().setValue(scroll_position)
        self._is_syncing = False
        failure_count = sum(result.packed_mask is None for result in self.store.results.values())
        self.footnote_label.set_text(
            f"{failure_count} failed. The table gives the reasons."
            if failure_count and self.gallery_model.groups
            else ""
        )

    def _select_result(self, index: QModelIndex) -> None:
        if index.isValid() and not self._is_syncing:
            self.store.select_result(self.gallery_model.groups[index.row()][0].name)
