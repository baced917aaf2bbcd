"""Reading the files of ``segjury compare`` for an `Evaluator`, and printing the ranked scores."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import typer

from .._utils.errors import InputError
from .._utils.parallel import map_parallel
from ..evaluation.evaluator import Evaluator
from ..image.ground_truth import GroundTruth
from ..image.label_image import LabelImage, require_class_label
from ..io.formats import is_annotation_file
from ..io.images import read_image
from ..io.labels import read_label_images, read_truth, resolve_shared_background
from ..metrics.label_mapping import find_label_set, has_class_labels
from ..metrics.registry import DEFAULT_RANKING_METRICS, INDICES
from ..metrics.spec import MEAN_ROW_LABEL, Scores, format_score
from ..options import LabelOptions, ScoringOptions
from ..ranking.rank import rank
from .mask_files import read_first_raster_mask, read_masks
from .output import print_table

_MAX_COLUMNS = 10
_ANNOTATORS_LABEL = "(annotators)"


@dataclass(frozen=True)
class ComparisonPaths:
    ground_truths: list[Path]
    masks: dict[str, Path]
    image: Path | None
    region: Path | None

    def list_paths(self) -> list[Path]:
        return [path for path in (*self.ground_truths, *self.masks.values(), self.image, self.region) if path]


class _FileResult(NamedTuple):
    """The scores of the masks in one file by row name, or the ``error`` that prevented them."""

    scores: dict[str, Scores]
    notes: list[str]
    error: str | None = None


class MaskComparison:
    """Reads the ground truth on construction and the masks one at a time, so memory use is constant."""

    def __init__(
        self,
        paths: ComparisonPaths,
        scoring_options: ScoringOptions,
        label_options: LabelOptions,
        mask_options: LabelOptions,
    ) -> None:
        """``label_options`` apply to the ground truth, and ``mask_options`` to the scored masks."""
        mode = scoring_options.mode
        kind = label_options.kind or (None if mode == "foreground" else mode)
        # Unnamed classes are matched by value, so in that mode the background keeps its value.
        background = None if mode == "classes" else label_options.background
        self._paths = paths
        ground_truth_options = dict(label_options.replace(kind=kind, background=background))
        # With their own background option, the masks say nothing about the ground truth's.
        mask_paths = list(paths.masks.values())
        shared_paths = paths.ground_truths + (mask_paths if mask_options.background is None else [])
        self._ground_truth_options = LabelOptions(
            **resolve_shared_background(ground_truth_options, shared_paths)
        )
        mask_options = mask_options.replace(
            kind=None if kind in ("binary", "probability") else kind, fallback_background=background
        )
        self._mask_options = LabelOptions(**resolve_shared_background(dict(mask_options), mask_paths))

        image = read_image(paths.image) if paths.image else None
        example_mask = read_first_raster_mask(mask_paths, kind="regions", cutoff=mask_options.cutoff)
        needs_shape = label_options.fit or is_annotation_file(paths.ground_truths[0])
        annotations = self._read_annotations(image or (example_mask if needs_shape else None))
        self._like = image or annotations[0]
        region = read_truth(paths.region, like=self._like).foreground if paths.region else None
        ground_truth = GroundTruth(annotations, region)

        overrides: dict[str, Any] = {}
        if label_options.kind in ("instances", "classes"):
            overrides["kind"] = label_options.kind
        if mode == "classes" and label_options.background is not None:
            class_names = ground_truth.consensus.class_names
            overrides["background"] = require_class_label(
                label_options.background, class_names, "The ground truth"
            )
        self._evaluator = Evaluator(
            ground_truth, scoring_options.replace(**overrides), image=image, example_mask=example_mask
        )

    def score_masks(self, progress: Callable[[int, int], None] | None) -> tuple[pd.DataFrame, list[str]]:
        """Return the score table of the valid mask files, and the error message of each other one."""
        results = map_parallel(self._score_file, self._paths.masks, progress=progress)
        table = self._evaluator.build_score_table(
            {name: scores for result in results for name, scores in result.scores.items()}
        )
        table.attrs["unit"] = self._evaluator.unit or "µm"  # the unit of --pixel-size
        table.attrs["notes"] += [note for result in results for note in result.notes]
        return table, [result.error for result in results if result.error]

    def _read_annotations(self, like: Any) -> tuple[LabelImage, ...]:
        annotations: list[LabelImage] = []
        for path in self._paths.ground_truths:
            like = like or (annotations[0] if annotations else None)
            annotations += read_label_images(path, like=like, **dict(self._ground_truth_options))
        return tuple(annotations)

    def _score_file(self, name: str) -> _FileResult:
        path = self._paths.masks[name]
        try:
            masks = self._read_masks(path)
            scores = {
                name if len(masks) == 1 else f"{name} {number}": self._evaluator.score_labels(
                    mask, name=str(path)
                )
                for number, mask in enumerate(masks, start=1)
            }
        except InputError as error:
            return _FileResult({}, [], error.message)
        return _FileResult(scores, [note for mask in masks for note in mask.notes])

    def _read_masks(self, path: Path) -> list[LabelImage]:
        options = self._ground_truth_options
        if options.target is not None and self._is_class_mask(path):
            return read_masks(path, self._like, target=options.target)
        return read_masks(path, self._like, **dict(self._mask_options))

    def _is_class_mask(self, path: Path) -> bool:
        """Return whether the mask at ``path`` has the ground truth's classes, so that ``target`` applies."""
        try:
            mask = read_masks(path, self._like, kind="classes")[0]
        except InputError:
            return False
        return len(mask.class_names) > 1 or has_class_labels(mask.labels, self._true_class_labels)

    @cached_property
    def _true_class_labels(self) -> set[int]:
        """The labels of the first ground truth before ``target`` is applied."""
        path, fit = self._paths.ground_truths[0], self._ground_truth_options.fit
        return find_label_set(read_truth(path, like=self._like, kind="classes", fit=fit).labels)


def print_scores(scores: pd.DataFrame, *, show_all_columns: bool, max_rows: int | None = None) -> None:
    """Print the default ranking metrics; all metrics with ``show_all_columns``, or for a single mask."""
    rank_labels = dict(islice(_compute_rank_labels(scores).items(), max_rows))
    keys = list(scores.columns if show_all_columns or len(scores) == 1 else DEFAULT_RANKING_METRICS)
    if len(scores) == 1:
        _print_single_mask_scores(scores)
    else:
        _print_ranked_scores(scores, rank_labels, keys)
        typer.echo()
        legend = [(key, _describe_metric(key, scores)) for key in keys]
        print_table(("Key", "Metric"), legend, text_column_count=2)
        if not show_all_columns and max_rows is None:
            typer.echo(f"{len(scores.columns) - len(keys)} more metrics are written by -o, and shown by -i.")
    _print_warnings(scores, rank_labels, keys)


def _compute_rank_labels(scores: pd.DataFrame) -> dict[Any, str]:
    """Return each mask's rank, best first. The labels are empty if no metric has a value to rank by."""
    try:
        return {name: str(mask_rank) for name, mask_rank in rank(scores)["rank"].items()}
    except InputError:
        return dict.fromkeys(scores.index.get_level_values(0), "")


def _print_single_mask_scores(scores: pd.DataFrame) -> None:
    columns = {str(scores.index[0]): scores.iloc[0].to_dict()}
    if agreement := scores.attrs.get("ceiling"):
        columns[_ANNOTATORS_LABEL] = agreement
    rows = [
        (key, _describe_metric(key, scores), *(format_score(values[key]) for values in columns.values()))
        for key in scores.columns
    ]
    print_table(("Key", "Metric", *columns), rows, text_column_count=2)


def _print_ranked_scores(scores: pd.DataFrame, rank_labels: dict[Any, str], keys: Sequence[str]) -> None:
    has_classes = scores.index.nlevels > 1
    values_by_row = scores.to_dict("index")
    rows: list[tuple[tuple[str, ...], dict[Any, Any]]] = []
    for name, rank_label in rank_labels.items():
        if has_classes:
            rows += [
                (
                    (rank_label if label == MEAN_ROW_LABEL else "", name, _get_class_name(label, scores)),
                    values,
                )
                for (mask_name, label), values in values_by_row.items()
                if mask_name == name
            ]
        else:
            rows.append(((rank_label, name), values_by_row[name]))
    if agreement := scores.attrs.get("ceiling"):
        rows.append((("", _ANNOTATORS_LABEL, *[MEAN_ROW_LABEL] * has_classes), agreement))
    header = ("Rank", "Mask", *["Class"] * has_classes)
    for index, table_keys in enumerate(batched(keys, _MAX_COLUMNS, strict=False)):
        if index:
            typer.echo()
        print_table(
            (*header, *(f"{key} {INDICES[key].arrow}" for key in table_keys)),
            [(*cells, *(format_score(values[key]) for key in table_keys)) for cells, values in rows],
            text_column_count=len(header),
        )


def _print_warnings(scores: pd.DataFrame, printed_names: Collection[Any], keys: Sequence[str]) -> None:
    if scores.attrs.get("ceiling"):
        typer.echo(
            f"{_ANNOTATORS_LABEL} is the inter-annotator agreement, which no mask is expected to exceed."
        )
    if uninformative_names := [name for name in scores.attrs["uninformative"] if name in printed_names]:
        typer.echo(f"Blank, full or no better than chance: {', '.join(uninformative_names)}.")
    names_by_cause: dict[tuple[str, str], list[str]] = {}
    for row, reasons in scores.attrs["reasons"].items():
        if (row[0] if isinstance(row, tuple) else row) not in printed_names:
            continue
        name = f"{row[0]} ({_get_class_name(row[1], scores)})" if isinstance(row, tuple) else row
        for reason in dict.fromkeys(reasons.values()):
            if affected_keys := ", ".join(key for key in keys if reasons.get(key) == reason):
                names_by_cause.setdefault((affected_keys, reason), []).append(name)
    for (affected_keys, reason), names in names_by_cause.items():
        typer.echo(f"{affected_keys} of {', '.join(names)}: {reason}")


def _get_class_name(label: Any, scores: pd.DataFrame) -> str:
    return str(scores.attrs.get("class_names", {}).get(label, label))


def _describe_metric(key: str, scores: pd.DataFrame) -> str:
    metric = INDICES[key]
    unit = f" in {scores.attrs['unit']}" if metric.is_distance else ""
    return f"{metric.title}{unit}, {metric.direction}"
