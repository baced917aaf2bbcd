"""The report's charts, as SVG."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...evaluation.candidates import format_candidate_name
from ...metrics.registry import INDICES
from ..base_study import BaseStudy

MAX_DOTS = 100
_MAX_ROWS = 20
_HIGHLIGHT_COLOR, _DEFAULT_COLOR = "#0b6bcb", "#8a94a0"
_FIGURE_WIDTH, _ROW_HEIGHT, _TOP_MARGIN, _BOTTOM_MARGIN = 8.5, 0.23, 0.1, 0.55  # inches
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "segjury",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
}


def draw_figures(study: BaseStudy) -> dict[str, str]:
    """Return the SVG source of each chart by name."""
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        # The SVG stores text, not glyph outlines, so the browser's fonts render any script.
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        return {"ranking": _plot_ranking(study), "wins": _plot_wins(study), "scores": _plot_scores(study)}


def _plot_ranking(study: BaseStudy) -> str:
    ranking = study.ranking.head(_MAX_ROWS)
    axes, colors = _create_row_axes(ranking.index), _get_row_colors(study, ranking.index)
    rows = np.arange(len(ranking))
    if has_intervals := "rank_low" in ranking:
        axes.hlines(rows, ranking["rank_low"], ranking["rank_high"], colors, linewidth=2.5, alpha=0.45)
    axes.scatter(ranking["rank"], rows, c=colors, s=28, zorder=3)
    axes.set_xlim(0.5, ranking.get("rank_high", ranking["rank"]).max() + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return _render_svg(axes, "Rank (1 is best)" + ", with its 95% interval" * has_intervals)


def _plot_wins(study: BaseStudy) -> str:
    wins = study.tables.wins.sum().sort_values(ascending=False, kind="stable")
    wins = wins.head(int(np.clip((wins > 0).sum(), 1, _MAX_ROWS)))
    axes = _create_row_axes(wins.index)
    axes.barh(np.arange(len(wins)), wins, color=_get_row_colors(study, wins.index), height=0.7)
    axes.set_xlim(0, np.ceil(max(wins.max(), 1)))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _render_svg(axes, f"Images won, of {len(study.images)}")


def _plot_scores(study: BaseStudy) -> str:
    metric = INDICES[study.estimate.key]
    scores = study.tables.get_scores_by_image(metric.key).iloc[:, :_MAX_ROWS]
    axes, colors = _create_row_axes(scores.columns), _get_row_colors(study, scores.columns)
    rows = np.arange(scores.shape[1])
    lower, median, upper = np.quantile(scores, [0.25, 0.5, 0.75], axis=0)
    axes.barh(rows, upper - lower, left=lower, height=0.7, color=colors, alpha=0.25)
    axes.vlines(median, rows - 0.35, rows + 0.35, "black", linewidth=1.5, zorder=4)
    for row, (_, values), color in zip(rows, scores.items(), colors, strict=True):
        quantiles = np.quantile(values, np.linspace(0, 1, min(len(values), MAX_DOTS)), method="nearest")
        axes.plot(quantiles, np.full(len(quantiles), row), ".", color=color, alpha=0.7, clip_on=False)
    axes.set_xlim(min(0.9, np.floor(scores.to_numpy().min() * 10) / 10), 1)
    return _render_svg(axes, f"{metric.title} ({metric.direction})")


def _create_row_axes(names: Sequence[str]) -> Any:
    """Return axes with one labeled row per item of ``names``, the first at the top."""
    height = _TOP_MARGIN + _BOTTOM_MARGIN + _ROW_HEIGHT * len(names)
    axes = Figure(figsize=(_FIGURE_WIDTH, height)).add_axes(
        (0.4, _BOTTOM_MARGIN / height, 0.57, _ROW_HEIGHT * len(names) / height)
    )
    axes.set_yticks(range(len(names)), [_format_tick_label(format_candidate_name(name)) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(axis="x", color="#e6e9ed")
    return axes


def _format_tick_label(text: str) -> str:
    label = "".join(character if character.isprintable() else " " for character in text)
    return label if len(label) <= 52 else f"{label[:30]}…{label[-21:]}"


def _get_row_colors(study: BaseStudy, names: Sequence[str]) -> list[str]:
    highlighted_names = {study.winner, *study.rivals}
    return [_HIGHLIGHT_COLOR if name in highlighted_names else _DEFAULT_COLOR for name in names]


def _render_svg(axes: Any, x_label: str) -> str:
    axes.set_xlabel(x_label)
    buffer = io.StringIO()
    axes.figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return buffer.getvalue()
