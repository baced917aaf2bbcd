"""The ground truth that the docks score against, and the ranking of results with or without it."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from .._utils.errors import InputError
from .._utils.parallel import OnceCache, map_parallel, raise_if_cancelled
from .._utils.types import Array, Mask
from ..evaluation.evaluator import Evaluator, infer_task, make_scribble_ground_truth
from ..evaluation.overlays import Thumbnail
from ..image.bitmask import PackedMask
from ..image.ground_truth import GroundTruth
from ..image.label_image import LabelImage
from ..image.label_runs import find_unique_labels
from ..methods.registry import METHODS
from ..methods.watershed import count_object_matches
from ..metrics.label_mapping import label_instances
from ..metrics.scorer import get_object_kind
from ..metrics.spec import MEAN_ROW_LABEL, Scores
from ..options import Channel, ScoringMode, ScoringOptions, Task
from ..recipe.tasks import InstanceSplitting
from .image_source import WorkingImage
from .results import CandidateResult
from .tasks import ResultSummary, SplittingFit, TaskConverter, check_stack_axis

if TYPE_CHECKING:
    import pandas as pd


NO_CLASSES_MESSAGE = (
    "The built-in methods return no classes. Press “Train”, or choose a target class or the task "
    "“foreground”."
)
_MAX_UNNAMED_CLASSES = 8

RankingBasis = Literal["none", "unsupervised", "scribbles", "ground_truth"]

_NEAR_DUPLICATE_TOLERANCE = 0.02  # a fraction of the smaller class, which corresponds to Dice 0.99
_MIN_UNSUPERVISED_RESULTS = 3


@dataclass(frozen=True)
class EvaluationOptions:
    """The scoring settings of the docks.

    Attributes
    ----------
    ranking_metrics
        Keys and groups, as for the ``jury`` of `rank`. None selects the default.
    task
        The task that the user selected. None infers it from the other settings and the ground truth.
    split_instances
        As in `TaskConverter`.
    """

    ranking_metrics: str | tuple[str, ...] | None = None
    mode: ScoringMode = "foreground"
    task: Task | None = None
    split_instances: bool = True

    @property
    def requested_task(self) -> Task | None:
        """The task that these settings imply, or None if it depends on the ground truth."""
        if self.task or self.mode != "foreground":
            return self.task or "binary"
        return "instances" if infer_task(self.ranking_metrics) == "instances" else None

    @property
    def scoring_mode(self) -> ScoringMode:
        """``mode``, which applies only to the task "binary"."""
        return self.mode if self.requested_task == "binary" else "foreground"


@dataclass(frozen=True, eq=False, kw_only=True)
class Reference:
    """Applies an `Evaluator` to candidate results, and caches the scores and fitted polarities.

    Attributes
    ----------
    ground_truth
        The annotations, in the shape of ``source``.
    inferred_task
        The task that the annotations imply, which applies unless ``options`` request another.
    is_scribbles
        Whether the annotated region consists of scribbles.
    corrected_from
        The name of the result of which the ground truth is an edited copy, if any.
    """

    name: str
    ground_truth: GroundTruth
    source: WorkingImage
    inferred_task: Task = "binary"
    is_scribbles: bool = False
    corrected_from: str = ""
    options: EvaluationOptions = EvaluationOptions()
    _cache: OnceCache = field(default_factory=OnceCache, init=False, repr=False)

    @property
    def evaluator(self) -> Evaluator:
        return self._cache.get_or_compute("evaluator", self._create_evaluator)

    @property
    def labels(self) -> Array:
        """The labels of the annotators' consensus."""
        return self.ground_truth.consensus.labels

    @property
    def foreground(self) -> Mask:
        return self.ground_truth.consensus.foreground

    @property
    def region(self) -> Mask | None:
        return self.ground_truth.region

    @cached_property
    def task(self) -> Task:
        """Scribbles have two classes, so their task is never "classes"."""
        task = self.options.requested_task or self.inferred_task
        return "binary" if self.is_scribbles and task == "classes" else task

    @property
    def converter(self) -> TaskConverter:
        return self._cache.get_or_compute("converter", self._create_converter)

    @property
    def metric_keys(self) -> list[str]:
        return self.evaluator.metric_keys

    @property
    def ranking_metrics(self) -> tuple[str, ...]:
        return self.evaluator.ranking_metrics

    @property
    def primary_metric(self) -> str:
        """The metric to show where there is room for only one."""
        return self.evaluator.display_metric

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        """The choices for ``target``. A few unnamed labels count, since they can be classes or instances."""
        annotation = self.ground_truth.annotations[0]
        labels = [int(label) for label in find_unique_labels(annotation.labels) if label]
        if len(labels) > _MAX_UNNAMED_CLASSES and not annotation.class_names:
            return ()
        return tuple(annotation.class_names.get(label, str(label)) for label in labels)

    def validate(self) -> None:
        """Raise `InputError` if nothing can be scored, and precompute what the UI thread reads."""
        if self.region is not None and not self.region.any():
            raise InputError("The annotated region is empty. Draw one, or choose none.")
        is_annotated = True if self.region is None else self.region
        check_stack_axis(self.task, self.source.axes)
        if self.options.scoring_mode == "foreground" and not any(
            (annotation.foreground & is_annotated).any() for annotation in self.ground_truth.annotations
        ):
            location = "" if self.region is None else " inside the annotated region"
            raise InputError(
                f"{self.name} marks no object{location} yet. Paint some, or choose another ground truth."
            )
        _ = (
            self.evaluator.inter_annotator_agreement,
            self.class_names,
            self.converter.class_styles,
            self.foreground,
        )

    def is_equivalent(self, other: Reference | None) -> bool:
        """Return whether ``other`` gives the same scores and messages, so that its cache can be kept."""
        if other is None or _get_metadata(self) != _get_metadata(other):
            return False
        annotation_pairs = zip(self.ground_truth.annotations, other.ground_truth.annotations, strict=True)
        return np.array_equal(self.region, other.region) and all(  # type: ignore[arg-type]
            np.array_equal(first.labels, second.labels) for first, second in annotation_pairs
        )

    def fit_polarity(self, result: CandidateResult) -> CandidateResult:
        """Return ``result`` with the polarity that matches the ground truth, unless the user chose one."""
        class_masks = result.class_masks
        if class_masks is None or result.polarity_source in ("chosen", "variant"):
            return result
        polarity = self._cache.get_or_compute(
            ("polarity", class_masks.digest), lambda: self.evaluator.fit_polarity(class_masks.binary_split)
        )
        return result.replace_polarity(polarity, "fitted")

    def get_scored_labels(self, result: CandidateResult) -> LabelImage:
        """Return the labels of ``result`` that are compared with the ground truth."""
        return self.converter.get_scored_labels(result)

    def can_score(self, result: CandidateResult) -> bool:
        """Return whether ``result`` has labels for the task. A foreground says nothing about classes."""
        return result.packed_mask is not None and (self.task != "classes" or result.kind == "classes")

    def score_result(self, result: CandidateResult) -> Scores:
        if not self.can_score(result):
            raise InputError(NO_CLASSES_MESSAGE)
        return self._cache.get_or_compute(
            ("scores", result.digest),
            lambda: self.evaluator.score_labels(self.get_scored_labels(result), name=result.name),
        )

    def compute_error_map(self, result: CandidateResult) -> Array:
        return self.evaluator.compute_error_map(self.get_scored_labels(result))

    def _create_converter(self) -> TaskConverter:
        task = self.task if self.options.scoring_mode == "foreground" else None
        fit_splitting = None if self.is_scribbles else self._fit_splitting
        consensus = self.ground_truth.consensus
        return TaskConverter(self.source, task, self.options.split_instances, fit_splitting, consensus)

    def _fit_splitting(self, labels: LabelImage, as_volume: bool, cross_validate: bool) -> SplittingFit:
        """Fit the watershed of ``labels`` to the ground truth and, if ``cross_validate``, to its folds."""
        from ..learning.cross_validation import make_fold_mask, split_into_strips

        true_instances = self._cache.get_or_compute("instances", self._label_true_instances)
        folds = split_into_strips(self.foreground, self.region) if cross_validate else []
        regions = [make_fold_mask(self.ground_truth, fold) for fold in folds] or [self.region]
        terms = count_object_matches(labels, true_instances, regions, as_volume=as_volume)
        total = terms.sum(axis=0)
        fold_splittings = [
            InstanceSplitting.from_match_counts(total - terms[index]) for index in range(len(folds))
        ]
        return SplittingFit(InstanceSplitting.from_match_counts(total), folds, fold_splittings)

    def _label_true_instances(self) -> Array:
        from ..fusion.instance_alignment import fuse_annotations

        consensus = fuse_annotations(self.ground_truth)
        return label_instances(consensus.labels, get_object_kind(consensus, None), self.evaluator.axes)

    def _create_evaluator(self) -> Evaluator:
        annotation = self.ground_truth.annotations[0]
        return Evaluator(
            self.ground_truth,
            ScoringOptions.from_fields(spacing=self.source.spacing, mode=self.options.scoring_mode),
            task=self.task,
            ranking_metrics=self.options.ranking_metrics,
            is_scribbles=self.is_scribbles,
            with_objects=annotation.kind == "instances",
            image=self.source.attach_geometry(annotation),
        )


def create_scribble_reference(painted: Reference) -> Reference:
    """Return the reference that the foreground and background scribbles in ``painted`` define."""
    return replace(painted, ground_truth=make_scribble_ground_truth(painted.ground_truth), is_scribbles=True)


def _get_metadata(reference: Reference) -> tuple[object, ...]:
    source = reference.source
    return (
        (reference.name, reference.inferred_task, reference.is_scribbles, reference.options),
        (source.spacing, source.spacing_um, source.axes),
        [
            (annotation.kind, annotation.class_names, annotation.notes)
            for annotation in reference.ground_truth.annotations
        ],
    )


class UnsupervisedRanking(NamedTuple):
    """A ranking without a ground truth, with the ``digests`` of the ranked masks as its cache key."""

    digests: Mapping[str, bytes] = {}
    rank_table: pd.DataFrame | None = None


@dataclass(frozen=True, eq=False)
class Ranking:
    """An immutable snapshot of the ranked results.

    Attributes
    ----------
    results
        Best first and failures last, each with the polarity in which it was ranked.
    ranks
        The rank of each result that has a mask. Ties share a rank.
    near_duplicates
        For the best result of each group, the lower-ranked results with nearly the same mask.
    score_table
        As from `compare`. None without a ground truth.
    scores
        The values of ``score_table`` by name, for fast look-up. With classes, their mean.
    summaries
        For each result whose labels are objects or classes.
    """

    basis: RankingBasis = "none"
    results: Mapping[str, CandidateResult] = field(default_factory=dict)
    ranks: Mapping[str, int] = field(default_factory=dict)
    near_duplicates: Mapping[str, list[str]] = field(default_factory=dict)
    rank_table: pd.DataFrame | None = None
    score_table: pd.DataFrame | None = None
    scores: Mapping[str, Scores] = field(default_factory=dict)
    reference: Reference | None = None
    unsupervised_ranking: UnsupervisedRanking = field(default_factory=UnsupervisedRanking)
    thumbnail: Thumbnail | None = None
    summaries: Mapping[str, ResultSummary] = field(default_factory=dict)

    @property
    def best_result(self) -> CandidateResult | None:
        return self.results[next(iter(self.ranks))] if self.ranks else None

    def get_primary_score(self, name: str) -> float | None:
        if self.reference is None or name not in self.scores:
            return None
        return self.scores[name].values[self.reference.primary_metric]


class LazyMaskMapping(Mapping[str, Mask]):
    """The masks of the results that have one, each unpacked on access."""

    def __init__(self, results: Mapping[str, CandidateResult]) -> None:
        self._results = {name: result for name, result in results.items() if result.packed_mask}

    def __getitem__(self, name: str) -> Mask:
        return self._results[name].mask

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)


def rank_results(
    converter: TaskConverter,
    results: Mapping[str, CandidateResult],
    reference: Reference | None,
    previous_ranking: Ranking,
) -> Ranking:
    """Rank ``results``, reusing the unsupervised order of ``previous_ranking`` if the masks are unchanged."""
    if reference is None:
        results = {name: _reset_fitted_polarity(result) for name, result in results.items()}
    else:
        fitted_results = map_parallel(partial(_fit_and_score, reference), results.values())
        results = dict(zip(results, fitted_results, strict=True))
    successes = {name: result for name, result in results.items() if result.packed_mask}
    unsupervised = UnsupervisedRanking()
    if reference is None or reference.is_scribbles:
        unsupervised = _rank_unsupervised(converter.source, successes, previous_ranking.unsupervised_ranking)
    summaries = zip(successes, map_parallel(converter.summarize_result, successes.values()), strict=True)
    ranking = Ranking(
        results=successes | results,
        reference=reference,
        unsupervised_ranking=unsupervised,
        thumbnail=converter.source.thumbnail,
        summaries={name: summary for name, summary in summaries if summary},
    )
    scorable = {
        name: result for name, result in successes.items() if reference and reference.can_score(result)
    }
    if reference is None or not scorable:
        if unsupervised.rank_table is None:
            return ranking
        return _apply_rank_table(ranking, "unsupervised", unsupervised.rank_table)

    from ..ranking.rank import rank

    scores = {name: reference.score_result(result) for name, result in scorable.items()}
    score_table = reference.evaluator.build_score_table(scores)
    raise_if_cancelled()
    rank_table = _break_ties(rank(score_table, jury=reference.ranking_metrics), unsupervised.rank_table)
    ranking = _apply_rank_table(
        ranking, "scribbles" if reference.is_scribbles else "ground_truth", rank_table
    )
    return replace(ranking, score_table=score_table, scores=_copy_table_values(scores, score_table))


def get_run_channel(results: Mapping[str, CandidateResult]) -> Channel:
    """Return the channel that most of ``results`` segment."""
    return statistics.mode([result.step.channel for result in results.values() if result.step] or [None])


def is_near_duplicate(mask: PackedMask, other_mask: PackedMask) -> bool:
    """Return whether the masks differ in at most 2% of the smaller class of ``mask``."""
    max_difference = _NEAR_DUPLICATE_TOLERANCE * min(mask.area, mask.size - mask.area)
    if abs(mask.area - other_mask.area) > max_difference:
        return False
    return mask.digest == other_mask.digest or mask.count_differences(other_mask) <= max_difference


def _reset_fitted_polarity(result: CandidateResult) -> CandidateResult:
    return result.replace_polarity("auto", "estimated") if result.polarity_source == "fitted" else result


def _fit_and_score(reference: Reference, result: CandidateResult) -> CandidateResult:
    """Return ``result`` with its polarity fitted. Its scores are left in the cache of ``reference``."""
    if not result.packed_mask:
        return result
    result = reference.fit_polarity(result)
    if not reference.can_score(result):
        return result
    try:
        reference.score_result(result)
    except InputError as error:  # a layer whose values do not suit the scoring mode
        return replace(result, packed_mask=None, failure=error.message)
    return result


def _rank_unsupervised(
    source: WorkingImage, results: Mapping[str, CandidateResult], previous: UnsupervisedRanking
) -> UnsupervisedRanking:
    if source.read_image is None or len(results) < _MIN_UNSUPERVISED_RESULTS:
        return UnsupervisedRanking()
    from ..ranking.unsupervised import rank_without_truth

    digests = {name: result.packed_mask.digest for name, result in results.items() if result.packed_mask}
    if digests == previous.digests:
        return previous
    rank_table = rank_without_truth(source.image, LazyMaskMapping(results), channel=get_run_channel(results))
    return UnsupervisedRanking(digests, rank_table)


def _break_ties(rank_table: pd.DataFrame, unsupervised_table: pd.DataFrame | None) -> pd.DataFrame:
    """Order tied rows as in ``unsupervised_table``: many masks classify a few scribbles perfectly."""
    if unsupervised_table is None:
        return rank_table
    ranks = rank_table["rank"].to_dict()
    return rank_table.loc[sorted(unsupervised_table.index, key=ranks.__getitem__)]


def _apply_rank_table(ranking: Ranking, basis: RankingBasis, rank_table: pd.DataFrame) -> Ranking:
    ranks = dict(zip(rank_table.index, map(int, rank_table["rank"]), strict=True))
    ranked_results = {name: ranking.results[name] for name in ranks}
    return replace(
        ranking,
        basis=basis,
        results=ranked_results | dict(ranking.results),
        ranks=ranks,
        near_duplicates=_group_near_duplicates(ranked_results),
        rank_table=rank_table,
    )


def _copy_table_values(scores: Mapping[str, Scores], score_table: pd.DataFrame) -> dict[str, Scores]:
    """Return ``scores`` with the values of ``score_table``, where NPR is normalized over all masks."""
    rows, keys = dict(zip(score_table.index, score_table.to_numpy().tolist(), strict=True)), list(score_table)
    return {
        name: replace(
            mask_scores, values=dict(zip(keys, rows.get(name) or rows[name, MEAN_ROW_LABEL], strict=True))
        )
        for name, mask_scores in scores.items()
    }


def _group_near_duplicates(ranked_results: Mapping[str, CandidateResult]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, result in ranked_results.items():
        # Only built-in methods with default parameters are collapsed: users look for their own results.
        is_collapsible = result.class_masks and (result.is_from_run or name in METHODS)
        for group_name in groups if is_collapsible else ():
            leader = ranked_results[group_name]
            if leader.kind == "binary" and is_near_duplicate(leader.scored_mask, result.scored_mask):
                groups[group_name].append(name)
                break
        else:
            groups[name] = []
    return groups
