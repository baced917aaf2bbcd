"""The sortable table of all scores, with the best value of each metric highlighted."""

import math
import textwrap
from typing import Any

from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt
from qtpy.QtGui import QColor, QFont, QShowEvent
from qtpy.QtWidgets import (
    QAbstractItemView,
    QHeaderView,
    QTableView,
)

from ...metrics.registry import INDICES
from ...metrics.spec import format_score
from ...workbench import messages
from ...workbench.messages import render_message
from ...workbench.results import CandidateResult
from ...workbench.store import ResultStore
from ..layouts import format_tooltip, make_column
from ..session import Session
from .base import SessionView

_RANK_COLUMN, _KEY_COLUMN, _FOREGROUND_COLUMN = "Rank", "Key", "Objects"
_BEST_SCORE_COLOR = QColor(86, 180, 233, 90)  # translucent, so that it suits both themes
_HEADER_WRAP_WIDTH = 12
_MAX_CAPTION_LENGTH = 22
_ItemRole = Qt.ItemDataRole


class ScoreTableModel(QAbstractTableModel):
    """One row per result and one column per metric."""

    def __init__(self, store: ResultStore) -> None:
        super().__init__()
        self._store = store
        self.rows: list[CandidateResult] = []
        self.columns: list[str] = []
        self._values: dict[str, dict[str, float]] = {}
        self._best_values: dict[str, float] = {}
        self._uninformative_names: set[str] = set()
        self._sort_order = (_RANK_COLUMN, False)
        self._state_key: Any = None

    def sync_with_store(self) -> None:
        ranking, rows = self._store.ranking, self._store.sorted_results
        if (ranking, rows, self._sort_order) == self._state_key:
            return
        self._state_key = ranking, rows, self._sort_order
        self.beginResetModel()
        scores, reference = ranking.scores, ranking.reference
        keys = (
            list(dict.fromkeys([reference.primary_metric, *reference.metric_keys]))
            if scores and reference
            else []
        )
        self.columns = [_RANK_COLUMN, *keys, _KEY_COLUMN, _FOREGROUND_COLUMN]
        self._values = {
            key: {name: result_scores.values[key] for name, result_scores in scores.items()} for key in keys
        }
        # Several metrics give an inverted or empty mask a perfect score.
        uninformative_names = {
            name for name, result_scores in scores.items() if not result_scores.is_informative
        }
        self._best_values = {
            key: (max if INDICES[key].higher_is_better else min)(
                (
                    value
                    for name, value in values.items()
                    if name not in uninformative_names and math.isfinite(value)
                ),
                default=math.nan,
            )
            for key, values in self._values.items()
        }
        self._uninformative_names = uninformative_names
        self.rows = self._sort_rows(rows)
        self.endResetModel()

    def sort(self, column: int, order: Qt.SortOrder = Qt.SortOrder.AscendingOrder) -> None:
        """Sort by `column`. Ascending `order` puts the best score first, whatever the direction of the
        metric.
        """
        if 0 <= column < len(self.columns):
            self._sort_order = self.columns[column], order == Qt.SortOrder.DescendingOrder
            self.sync_with_store()

    def rowCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.rows)

    def columnCount(self, parent: QModelIndex | None = None) -> int:
        return len(self.columns)

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = _ItemRole.DisplayRole) -> Any:
        if orientation == Qt.Orientation.Vertical:
            result = self.rows[section]
            if role == _ItemRole.ToolTipRole:
                return format_tooltip(
                    f"{result.display_name}\n{render_message(result.failure or result.summary)}"
                )
            caption = messages.get_result_caption(result)
            if len(caption) > _MAX_CAPTION_LENGTH:
                caption = f"{caption[: _MAX_CAPTION_LENGTH - 1]}…"
            return caption if role == _ItemRole.DisplayRole else None
        key, source = self.columns[section], self._store.source
        if key not in INDICES:
            is_unsupervised = key == _RANK_COLUMN and self._store.ranking.basis == "unsupervised"
            return ("Estimated\nrank" if is_unsupervised else key) if role == _ItemRole.DisplayRole else None
        metric = INDICES[key]
        if role == _ItemRole.ToolTipRole:
            return format_tooltip(f"{metric.title} ({key}): {metric.direction}.\n{metric.description}")
        title = f"{metric.title} ({source.unit})" if source and metric.is_distance else metric.title
        lines = textwrap.wrap(title, _HEADER_WRAP_WIDTH, break_long_words=False)
        return "\n".join([f"{key} {metric.arrow}", *lines]) if role == _ItemRole.DisplayRole else None

    def data(self, index: QModelIndex, role: int = _ItemRole.DisplayRole) -> Any:
        result, key = self.rows[index.row()], self.columns[index.column()]
        if role == _ItemRole.DisplayRole:
            return self._format_cell(result, key)
        if role == _ItemRole.ToolTipRole:
            return format_tooltip(self._get_cell_tooltip(result, key))
        if role == _ItemRole.TextAlignmentRole and key != _KEY_COLUMN:
            return Qt.AlignmentFlag.AlignCenter
        if role in (_ItemRole.BackgroundRole, _ItemRole.FontRole) and self.is_best(result, key):
            bold_font = QFont()
            bold_font.setBold(True)
            return _BEST_SCORE_COLOR if role == _ItemRole.BackgroundRole else bold_font
        return None

    def is_best(self, result: CandidateResult, key: str) -> bool:
        if key == _RANK_COLUMN:
            return self._store.ranking.ranks.get(result.name) == 1
        return result.name not in self._uninformative_names and self._get_value(
            result, key
        ) == self._best_values.get(key)

    def _get_value(self, result: CandidateResult, key: str) -> float:
        return self._values.get(key, {}).get(result.name, math.nan)

    def _format_cell(self, result: CandidateResult, key: str) -> str:
        if key == _RANK_COLUMN:
            return "failed" if result.failure else str(self._store.ranking.ranks.get(result.name, ""))
        if key in (_KEY_COLUMN, _FOREGROUND_COLUMN):
            return (
                (render_message(result.failure or "") or result.name)
                if key == _KEY_COLUMN
                else result.foreground or ""
            )
        return format_score(self._get_value(result, key)) if result.name in self._values[key] else ""

    def _get_cell_tooltip(self, result: CandidateResult, key: str) -> str:
        scores = self._store.ranking.scores.get(result.name)
        reasons = scores.reasons if scores and not math.isfinite(self._get_value(result, key)) else {}
        uninformative_note = (
            "Empty, full or no better than chance, so it is ranked last."
            if result.name in self._uninformative_names
            else ""
        )
        return render_message(result.failure or reasons.get(key) or uninformative_note or result.display_name)

    def _sort_rows(self, rows: list[CandidateResult]) -> list[CandidateResult]:
        key, reverse = self._sort_order
        if key in self._values:
            scored_rows = [row for row in rows if not math.isnan(self._get_value(row, key))]
            scored_rows.sort(
                key=lambda row: self._get_value(row, key), reverse=INDICES[key].higher_is_better != reverse
            )
            return scored_rows + [row for row in rows if row not in scored_rows]
        if key in (_KEY_COLUMN, _FOREGROUND_COLUMN):
            return sorted(rows, key=lambda row: self._format_cell(row, key).casefold(), reverse=reverse)
        return rows[::-1] if reverse else rows


class ScoreTableView(SessionView):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.table_model = ScoreTableModel(self.store)
        self.table = QTableView()
        self.table.setModel(self.table_model)
        self.table.setSelectionBehavior(QAbstractItemView.SelectionBehavior.SelectRows)
        self.table.setSelectionMode(QAbstractItemView.SelectionMode.SingleSelection)
        self.table.setHorizontalScrollMode(QAbstractItemView.ScrollMode.ScrollPerPixel)
        self.table.setWordWrap(False)
        self.table.setCornerButtonEnabled(False)
        self.table.verticalHeader().setSectionResizeMode(QHeaderView.ResizeMode.Fixed)
        self.table.verticalHeader().setDefaultSectionSize(self.fontMetrics().height() + 6)
        self.table.horizontalHeader().setSortIndicator(0, Qt.SortOrder.AscendingOrder)
        self.table.horizontalHeader().setStyleSheet(
            "QHeaderView { font-size: 8pt } QHeaderView::section { padding: 0 }"
        )
        self.table.horizontalHeader().setHighlightSections(False)
        self.table.setSortingEnabled(True)
        self.table.horizontalHeader().setSortIndicatorShown(
            False
        )  # it would be confused with a metric's arrow
        self.table.selectionModel().currentRowChanged.connect(self._select_result)
        self.table.clicked.connect(self._select_result)
        self.table.horizontalHeader().sortIndicatorChanged.connect(self.update_controls)
        self._is_syncing = False
        self.setFocusProxy(self.table)
        self._sized_columns: list[str] = []
        self.setLayout(make_column(self.table))

    def update_controls(self) -> None:
        self._is_syncing = True
        self.table_model.sync_with_store()
        header = self.table.horizontalHeader()
        if self._sized_columns != self.table_model.columns:
            self._sized_columns = self.table_model.columns
            for column, key in enumerate(self._sized_columns):
                header.resizeSection(
                    column, 230 if key == _KEY_COLUMN else self._compute_column_width(column)
                )
        selected_result = self.store.selected_result
        if (
            selected_result in self.table_model.rows
            and self.table.currentIndex().row() != self.table_model.rows.index(selected_result)
        ):
            self.table.selectRow(self.table_model.rows.index(selected_result))
        self._is_syncing = False

    def showEvent(self, event: QShowEvent) -> None:
        self.table.scrollToTop()
        self.table.scrollTo(self.table.currentIndex().siblingAtColumn(0))

    def _compute_column_width(self, column: int) -> int:
        lines = self.table_model.headerData(column, Qt.Orientation.Horizontal).split("\n")
        font_metrics = self.table.horizontalHeader().fontMetrics()
        return max(*(font_metrics.horizontalAdvance(line) + 10 for line in lines), 50)

    def _select_result(self, index: QModelIndex) -> None:
        if index.isValid() and not self._is_syncing:
            self.store.select_result(self.table_model.rows[index.row()].name)
