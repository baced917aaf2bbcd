"""Scoring every candidate on every sample."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, get_args

import numpy as np
import pandas as pd

from ..._utils.errors import ErrorMessage, MethodFailed
from ..._utils.parallel import OnceCache, map_parallel
from ..._utils.types import Array
from ...evaluation.evaluator import Evaluator
from ...fusion.instance_alignment import fuse_annotations
from ...image.bitmask import PackedMask, compute_pairwise_dice
from ...image.ground_truth import GroundTruth
from ...image.label_image import LabelImage
from ...image.label_runs import find_unique_labels
from ...learning.cross_validation import make_fold_mask
from ...metrics.label_mapping import label_instances
from ...metrics.partition import normalize_pri
from ...metrics.scorer import get_object_kind
from ...options import ObjectKind, ScoringOptions, Task
from ..cache import (
    Records,
    compute_key,
    decode_arrays,
    decode_ground_truth,
    decode_metadata,
    encode_record,
    get_label_metadata,
    serialize_message,
)
from ..candidates import StudyConfig
from ..context import StudyContext
from ..dataset import make_spatial_folds, select_annotated_pixels
from .predictions import MaskSpec, build_labels, get_record_keys


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    """The scoring settings that all samples share. Distances are in µm if ``in_microns``, else in pixels."""

    task: Task
    metric_keys: tuple[str, ...]
    in_microns: bool
    object_kind: ObjectKind | None
    is_single_image: bool

    @classmethod
    def from_context(cls, context: StudyContext, config: StudyConfig) -> Self:
        label_kind = context.samples[0].source.label_options.get("kind")
        return cls(
            task=config.task,
            metric_keys=config.metrics.metric_keys,
            in_microns=all(sample.has_spacing for sample in context.samples),
            object_kind=label_kind if label_kind in get_args(ObjectKind) else None,
            is_single_image=context.is_single_image,
        )

    def create_evaluator(self, ground_truth: GroundTruth) -> Evaluator:
        options = ScoringOptions.from_fields(
            indices=self.metric_keys, spacing=None if self.in_microns else 1.0, kind=self.object_kind
        )
        return Evaluator(ground_truth, options, task=self.task)

    def label_true_objects(self, ground_truth: GroundTruth) -> Array:
        """Return one label per object of the annotators' consensus."""
        consensus = fuse_annotations(ground_truth)
        return label_instances(consensus.labels, get_object_kind(consensus, self.object_kind), consensus.axes)


@dataclass(frozen=True, eq=False)
class ScoringJob:
    """Builds and scores the labels of ``mask_specs`` on one sample, and on each of its spatial folds.

    Attributes
    ----------
    records
        The records of `required_keys`.
    cached_scores
        Scores from an earlier stage by the hash of their labels, because a vote often equals a voter.
    """

    config: ScoringConfig
    sample_key: str
    mask_specs: dict[str, MaskSpec]
    records: Records
    thread_count: int
    cached_scores: dict[str, Array]

    @property
    def key(self) -> str:
        return compute_key(self.sample_key, vars(self.config), repr(self.mask_specs))

    @property
    def required_keys(self) -> set[str]:
        return {self.sample_key}.union(*map(get_record_keys, self.mask_specs.values()))

    def run(self) -> Records:
        scorer = _SampleScorer(self)
        results = map_parallel(scorer.score_candidate, self.mask_specs.values(), workers=self.thread_count)
        metadata = {
            "failures": {
                name: serialize_message(result.failure)
                for name, result in zip(self.mask_specs, results, strict=True)
                if result.failure is not None
            },
            "mask_keys": [result.mask_key for result in results],
            "inter_annotator_agreement": scorer.compute_inter_annotator_agreement(),
        }
        record = encode_record(
            metadata,
            scores=np.stack([result.scores for result in results], axis=-1),
            similarity=compute_pairwise_dice([result.packed_mask for result in results]).astype(np.float32),
        )
        return {self.key: record}


@dataclass(frozen=True, eq=False)
class _CandidateScores:
    """The ``(view, metric)`` scores of one candidate on one sample; NaN if there is a ``failure``."""

    scores: Array
    mask_key: str | None = None
    packed_mask: PackedMask | None = None
    failure: str | None = None


class _SampleScorer:
    """Scores the candidates of a `ScoringJob` from any thread, and equal labels only once."""

    def __init__(self, job: ScoringJob) -> None:
        self._job, self._cache = job, OnceCache()
        self._ground_truth = decode_ground_truth(job.records[job.sample_key])
        self._folds = make_spatial_folds(self._ground_truth, is_single_image=job.config.is_single_image)
        self._scored_folds = self._folds if len(self._folds) > 1 else []

    def score_candidate(self, spec: MaskSpec) -> _CandidateScores:
        # Many thresholds have identical records under different keys.
        content = tuple(
            (tuple((self._job.records[key], *options) for key, *options in inputs), *conversions)
            for inputs, *conversions in spec
        )
        return self._cache.get_or_compute(content, lambda: self._score_spec(spec))

    def compute_inter_annotator_agreement(self) -> dict[str, float] | None:
        if len(self._ground_truth.annotations) == 1:
            return None
        return self._get_evaluators()[0].inter_annotator_agreement

    def _score_spec(self, spec: MaskSpec) -> _CandidateScores:
        try:
            labels = build_labels(spec, self._job.records, self._folds)
        except MethodFailed as error:
            shape = 1 + len(self._scored_folds), len(self._job.config.metric_keys)
            return _CandidateScores(np.full(shape, np.nan), failure=error.message)
        packed_mask = self._pack_labels(labels)
        is_lossless = labels.labels.dtype == bool and self._ground_truth.region is None
        key = compute_key(packed_mask.words if is_lossless else labels.labels, get_label_metadata(labels))
        scores = self._job.cached_scores.get(key)
        if scores is None:
            scores = self._cache.get_or_compute(key, lambda: self._compute_scores(labels))
        return _CandidateScores(scores, key, packed_mask)

    def _compute_scores(self, labels: LabelImage) -> Array:
        rows = [evaluator.score_labels(labels).values for evaluator in self._get_evaluators()]
        return np.array([[row[key] for key in self._job.config.metric_keys] for row in rows], float)

    def _pack_labels(self, labels: LabelImage) -> PackedMask:
        """Return the annotated foreground as bits; in a class task, one row per class of the ground truth."""
        pixels = select_annotated_pixels(labels.labels, self._ground_truth.region)
        if self._job.config.task != "classes":
            return PackedMask.from_mask(pixels)
        classes = self._cache.get_or_compute(
            "classes", lambda: find_unique_labels(self._ground_truth.consensus.labels)
        )
        return PackedMask.from_mask(pixels == classes[classes != 0, None])

    def _get_evaluators(self) -> list[Evaluator]:
        """Return one evaluator per view: the entire sample, then each spatial fold if there are several."""

        def create_evaluators() -> list[Evaluator]:
            evaluator = self._job.config.create_evaluator(self._ground_truth)
            fold_masks = (make_fold_mask(self._ground_truth, fold) for fold in self._scored_folds)
            return [
                evaluator,
                *(evaluator.restrict_to_region(mask) for mask in fold_masks if mask is not None),
            ]

        return self._cache.get_or_compute("evaluators", create_evaluators)


@dataclass(frozen=True, eq=False)
class ScoreArray:
    """The scores of all candidates on all samples.

    Attributes
    ----------
    scores
        ``(sample, view, metric, method)``. The views are the entire sample, then its spatial folds if any.
    failures
        The error message for each ``(image, method)`` that has no labels.
    similarity
        ``(method, method)``: the mean Dice between the methods' labels.
    inter_annotator_agreements
        The agreement by metric, for each sample that has several annotators.
    mask_keys
        ``(sample, method)``: the hash of the labels, or None for a failure.
    """

    images: list[str]
    methods: list[str]
    metric_keys: tuple[str, ...]
    scores: Array
    failures: dict[tuple[str, str], str]
    similarity: Array
    inter_annotator_agreements: list[dict[str, float]]
    mask_keys: Array

    @property
    def unit_scores(self) -> Array:
        """``(unit, metric, method)`` scores of the cross-validation units: samples, or spatial folds."""
        return self.scores[:, 0] if self.scores.shape[1] == 1 else self.scores[0, 1:]

    def get_unit_scores(self, metric_key: str) -> Array:
        """Return the ``(unit, method)`` scores of one metric."""
        return self.unit_scores[:, self.metric_keys.index(metric_key)]

    def get_scores_by_mask_key(self, sample_index: int) -> dict[str, Array]:
        keys = self.mask_keys[sample_index]
        return {key: self.scores[sample_index, ..., index] for index, key in enumerate(keys) if key}

    def merge_methods(self, other: Self) -> Self:
        """Return the methods of both arrays, sorted by name. The similarities of ``other`` are NaN."""
        methods = self.methods + other.methods
        order = sorted(range(len(methods)), key=methods.__getitem__)
        similarity = np.pad(self.similarity, (0, len(other.methods)), constant_values=np.nan)
        return replace(
            self,
            methods=sorted(methods),
            scores=np.concatenate([self.scores, other.scores], axis=-1)[..., order],
            failures=self.failures | other.failures,
            similarity=similarity[np.ix_(order, order)],
            mask_keys=np.hstack([self.mask_keys, other.mask_keys])[:, order],
        )

    def to_dataframe(self) -> pd.DataFrame:
        """Return the scores by ``(image, method)``, with NPR normalized over each method's images."""
        scores = self.scores[:, 0].copy()
        pri_index, npr_index = self.metric_keys.index("PRI"), self.metric_keys.index("NPR")
        scores[:, npr_index] = np.apply_along_axis(normalize_pri, 0, scores[:, pri_index])
        rows = pd.MultiIndex.from_product([self.images, self.methods], names=["image", "method"])
        return pd.DataFrame(
            scores.swapaxes(1, 2).reshape(len(rows), -1), index=rows, columns=self.metric_keys
        )


def score_samples(
    context: StudyContext,
    stage: str,
    config: ScoringConfig,
    mask_specs: dict[str, list[MaskSpec]],
    previous_scores: ScoreArray | None = None,
) -> ScoreArray:
    """Score each candidate's ``mask_specs`` on each sample, reusing ``previous_scores`` for equal labels."""
    methods, images = sorted(mask_specs), [sample.name for sample in context.samples]
    job_keys = []

    def iter_jobs() -> Iterator[ScoringJob | None]:
        for index, sample in enumerate(context.samples):
            job = ScoringJob(
                config,
                sample.key,
                {name: mask_specs[name][index] for name in methods},
                records={},
                thread_count=context.get_job_thread_count(index),
                cached_scores=previous_scores.get_scores_by_mask_key(index) if previous_scores else {},
            )
            job_keys.append(job.key)
            if job_keys[-1] in context.cache:
                yield None
            else:
                yield replace(job, records={key: context.cache[key] for key in job.required_keys})

    context.run_jobs(stage, iter_jobs())
    scores, agreements, mask_keys = [], [], []
    failures: dict[tuple[str, str], str] = {}
    similarity_sums, similarity_counts = np.zeros((2, len(methods), len(methods)))
    for image, key in zip(images, job_keys, strict=True):
        record = context.cache[key]
        metadata, arrays = decode_metadata(record), decode_arrays(record)
        scores.append(arrays["scores"])
        mask_keys.append(metadata["mask_keys"])
        failures |= {(image, name): ErrorMessage(*value) for name, value in metadata["failures"].items()}
        if agreement := metadata["inter_annotator_agreement"]:
            agreements.append(agreement)
        similarity_sums += np.nan_to_num(arrays["similarity"])
        similarity_counts += ~np.isnan(arrays["similarity"])
    return ScoreArray(
        images,
        methods,
        config.metric_keys,
        np.array(scores),
        failures,
        similarity_sums / np.maximum(similarity_counts, 1),
        agreements,
        np.array(mask_keys, object),
    )
