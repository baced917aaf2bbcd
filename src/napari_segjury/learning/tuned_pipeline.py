"""A classical filter-and-threshold pipeline, and the search for the one that maximizes Dice."""

from collections.abc import Iterable
from functools import cache, partial
from itertools import compress, product
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from .._utils.parallel import OnceCache, map_parallel, raise_if_cancelled
from .._utils.types import Array, Mask
from ..methods.postprocessing import Postprocessing
from .base_model import BinaryModel, FoldModels
from .cross_validation import PostprocessingGrid, compute_mean_dice, select_postprocessing
from .normalization import NormalizedPlane
from .pipeline_steps import (
    NOISE_DEVIATIONS,
    Enhancement,
    FilterName,
    QuantizedPlane,
    ThresholdRule,
    compute_quantized_histogram,
    list_sources,
)
from .serialization import make_corrupt_model_error
from .training_set import TrainingPlane, TrainingSet, TrainingTile

_CANDIDATE_FILTERS: tuple[tuple[FilterName, int], ...] = (
    ("none", 1),
    ("flatten", 80),
    ("distance", 80),
    ("flatten", 40),
    ("white top-hat", 10),
    ("white top-hat", 30),
    ("black top-hat", 10),
    ("black top-hat", 30),
    ("edges", 3),
    ("edges", 8),
)
_SIGMAS = (1.0, 3.0)
_DOWNSAMPLED_SIGMAS = (0.0, 2.0)  # area averaging already blurs
_AMOUNTS_BY_METHOD = {
    "IMJ_OTSU": (1, 0.75, 0.5, 0.25, 1.25),
    "IMJ_LI": (1, 0.75, 0.5),
    "IMJ_TRIANGLE": (1,),
    "IMJ_MEAN": (1,),
    "IMJ_MOM": (1,),
    "range": (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
    "spread": tuple(sign * count for count in (1, 2, 3, 4, 6, 9, 14) for sign in (1, -1)),
}
_FIXED_THRESHOLD_FRACTIONS = np.concatenate([np.geomspace(0.005, 0.2, 24), np.linspace(0.225, 0.975, 31)])
# The Dice that a method must gain over Otsu's. On a few images, smaller gains are sampling noise.
_COMPLEXITY_PENALTIES = {"IMJ_OTSU": 0.0, "fixed": 0.02, "range": 0.004, "spread": 0.004}
_DEFAULT_COMPLEXITY_PENALTY = 0.001
_TOP_SOURCE_COUNT = 2
_TOP_CANDIDATE_COUNT = 3
_MAX_SCORED_PIXELS = 20_000
_MIN_MARGIN_FRACTION = 0.6  # of the minimum margin over the training images


class TunedPipeline(BinaryModel):
    """A channel, a filter, a threshold and post-processing, all of which have equivalents in Fiji.

    `min_margin` is the minimum distance of the threshold from the median, which keeps an automatic threshold
    from splitting the noise of an empty image. It is capped at `NOISE_DEVIATIONS` standard deviations.
    """

    key: ClassVar[str] = "TUNED"

    kind: Literal["tuned"] = "tuned"
    enhancement: Enhancement
    threshold_rule: ThresholdRule = Field(alias="cut")
    min_margin: float = Field(default=0.0, ge=0, alias="least_margin")

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.enhancement.source not in list_sources(self.normalization):
            raise make_corrupt_model_error(f"its input has no channel {self.enhancement.source!r}")
        return self

    @classmethod
    def fit(cls, training_set: TrainingSet) -> FoldModels[TunedPipeline]:
        search = _PipelineSearch(training_set)
        if not training_set.cross_validate:
            return FoldModels({None: search.find_best_pipeline(None)}, {})
        models = {fold: search.find_best_pipeline(fold) for fold in training_set.held_out_folds}

        def predict_held_out(plane: TrainingPlane, fold: int) -> Mask:
            return models[fold].label_plane(NormalizedPlane(plane.normalized.values), plane.source_shape)

        return FoldModels(models, training_set.predict_per_fold(predict_held_out))

    def compute_decision_values(self, plane: NormalizedPlane) -> Array:
        values = self.enhancement.enhance_plane(plane, self.normalization)

        def compute_threshold_and_span() -> tuple[float, float]:
            quantized = QuantizedPlane.from_values(values)
            return quantized.compute_threshold(self.threshold_rule, self.min_margin), quantized.value_span

        threshold, value_span = plane.get_or_compute_statistic(
            (self.enhancement, self.threshold_rule), compute_threshold_and_span
        )
        return np.clip((values - threshold) * (2 * self.threshold_rule.sign / value_span), -1, 1)

    def describe(self) -> str:
        thresholding = self.threshold_rule.describe()
        if self.min_margin:
            thresholding += (
                f" (so that an empty image stays empty, at least {self.min_margin:g} from the median, or "
                f"{NOISE_DEVIATIONS} standard deviations of the background if that is less)"
            )
        steps = [
            *self.enhancement.describe_steps(self.normalization),
            thresholding,
            *self.postprocessing.describe_steps(),
        ]
        if (scale := self.normalization.scale) != 1:
            steps = [f"scale by {1 / scale:.3g}, averaging", *steps, "scale the mask back"]
        description = "; ".join(steps)
        return description[0].upper() + description[1:]


class _Candidate(NamedTuple):
    enhancement: Enhancement
    rule: ThresholdRule


class _PipelineSearch:
    """A staged grid search whose scores per tile and fold are cached across the held-out folds.

    `is_training` arguments select the entries of ``_tile_folds`` that are not held out.
    """

    def __init__(self, training_set: TrainingSet) -> None:
        self._training_set, self._tiles = training_set, training_set.tiles
        self._normalization = training_set.normalization
        self._tile_folds = [(tile, fold) for tile in self._tiles for fold in tile.fold_indices]
        max_value = max(high for _, high in self._normalization.ranges)
        fixed_thresholds = {
            float(f"{fraction * max_value:.2g}") * sign
            for fraction in _FIXED_THRESHOLD_FRACTIONS
            for sign in (1, -1)
        }
        self._amounts_by_method = {
            method: np.array(amounts, float)
            for method, amounts in (_AMOUNTS_BY_METHOD | {"fixed": sorted(fixed_thresholds)}).items()
        }
        self._rules = [
            ThresholdRule(method=method, amount=amount)
            for method, amounts in self._amounts_by_method.items()
            for amount in amounts
        ]
        self._rule_penalties = np.array(
            [
                _get_method_penalty(rule) + _DEFAULT_COMPLEXITY_PENALTY * (rule.amount != 1)
                for rule in self._rules
            ]
        )
        # Indexed by tile and fold, rule, polarity (above, below), and numerator or denominator.
        self._dice_terms: dict[Enhancement, Array] = {}
        self._cache = OnceCache()

    def find_best_pipeline(self, held_out_fold: int | None) -> TunedPipeline:
        """Select the best channels, then their best filters and rules, then the post-processing."""
        is_training = np.array([fold != held_out_fold for _, fold in self._tile_folds])
        sources = list_sources(self._normalization)
        sigmas = _SIGMAS if self._normalization.scale == 1 else _DOWNSAMPLED_SIGMAS
        if len(sources) > _TOP_SOURCE_COUNT:
            enhancements = _build_enhancements(sources, _CANDIDATE_FILTERS[:2], sigmas[:1])
            ranked_sources = (
                candidate.enhancement.source for candidate in self._rank_candidates(enhancements, is_training)
            )
            sources = list(dict.fromkeys(ranked_sources))[:_TOP_SOURCE_COUNT]
        candidates = self._rank_candidates(
            _build_enhancements(sources, _CANDIDATE_FILTERS, sigmas), is_training
        )
        grid = self._training_set.get_postprocessing_grid(held_out_fold, include_morphology=True)
        scored_pipelines = map_parallel(
            lambda candidate: self._tune_postprocessing(candidate, is_training, grid),
            candidates[:_TOP_CANDIDATE_COUNT],
        )
        _, pipeline = max(scored_pipelines, key=lambda scored_pipeline: scored_pipeline[0])
        return pipeline

    def _rank_candidates(self, enhancements: list[Enhancement], is_training: Mask) -> list[_Candidate]:
        """Pair each of `enhancements` with its best rule, and sort by descending penalized Dice."""
        self._tabulate_dice_terms(
            [enhancement for enhancement in enhancements if enhancement not in self._dice_terms]
        )
        scores = {}
        for enhancement in enhancements:
            dice = (
                compute_mean_dice(self._dice_terms[enhancement][is_training]) - self._rule_penalties[:, None]
            )
            if isinstance(enhancement.source, str) and enhancement.source != "grey":
                dice[-self._amounts_by_method["fixed"].size :] = 0  # these channels have other units in Fiji
            rule_index, is_below = np.unravel_index(dice.argmax(), dice.shape)
            candidate = _Candidate(enhancement, self._rules[rule_index].replace(above=not is_below))
            scores[candidate] = float(dice.max()) - _DEFAULT_COMPLEXITY_PENALTY * (
                enhancement.filter != "none"
            )
        return sorted(scores, key=lambda candidate: -scores[candidate])

    def _tabulate_dice_terms(self, enhancements: list[Enhancement]) -> None:
        def score_source(job: tuple[int | str, TrainingTile]) -> dict[Enhancement, Array]:
            source, tile = job
            # A temporary plane caches the blurs of this source only until the job ends.
            plane = NormalizedPlane(tile.normalized.values)
            return {
                enhancement: self._compute_dice_terms(tile, plane, enhancement)
                for enhancement in enhancements
                if enhancement.source == source
            }

        sources = dict.fromkeys(enhancement.source for enhancement in enhancements)
        results = map_parallel(score_source, product(sources, self._tiles))
        for enhancement in enhancements:
            self._dice_terms[enhancement] = np.concatenate(
                [result[enhancement] for result in results if enhancement in result]
            )

    def _compute_dice_terms(
        self, tile: TrainingTile, plane: NormalizedPlane, enhancement: Enhancement
    ) -> Array:
        """Return the Dice terms of all rules on each fold of `tile`, from cumulative histograms per class."""
        raise_if_cancelled()
        values = enhancement.enhance_plane(plane, self._normalization)
        quantized = QuantizedPlane.from_values(values)
        bin_edges = quantized.value_range[0] + (np.arange(255) + 0.5) * quantized.bin_width
        thresholds = np.concatenate(
            [
                quantized.compute_thresholds(method, amounts)
                for method, amounts in self._amounts_by_method.items()
            ]
        )
        counts = np.empty((len(tile.fold_indices), 2, thresholds.size, 2))  # fold, class, rule, polarity
        for fold, fold_counts in zip(tile.fold_indices, counts, strict=True):
            samples = self._cache.get_or_compute((tile, fold), partial(_sample_class_pixels, tile, fold))
            for (indices, weight), class_counts in zip(samples, fold_counts, strict=True):
                histogram = compute_quantized_histogram(values.take(indices), quantized.value_range)
                cumulative = histogram.cumsum() * weight
                class_counts[:, 1] = np.interp(
                    thresholds, bin_edges, cumulative[:-1], left=0, right=cumulative[-1]
                )
                class_counts[:, 0] = cumulative[-1] - class_counts[:, 1]
        true_positives, false_positives = counts.swapaxes(0, 1)
        foreground_areas = true_positives.sum(axis=-1, keepdims=True)
        return np.stack([2 * true_positives, true_positives + false_positives + foreground_areas], axis=-1)

    def _tune_postprocessing(
        self, candidate: _Candidate, is_training: Mask, grid: PostprocessingGrid
    ) -> tuple[float, TunedPipeline]:
        """Return the penalized Dice and the pipeline of `candidate` with `grid`'s best post-processing."""
        masks, margins = {}, {}
        for tile in self._tiles:
            masks[tile], margins[tile] = self._cache.get_or_compute(
                (candidate, tile), partial(self._threshold_tile, candidate, tile)
            )
        tile_folds = list(compress(self._tile_folds, is_training))

        def score_tile(tile: TrainingTile, postprocessing: Postprocessing) -> dict[int, tuple[int, int]]:
            raise_if_cancelled()
            mask = postprocessing.postprocess_mask(masks[tile])
            return {fold: tile.compute_dice_terms(mask, fold) for fold in tile.fold_indices}

        @cache
        def compute_dice(postprocessing: Postprocessing) -> float:
            dice_terms = [
                self._cache.get_or_compute(
                    (candidate, tile, postprocessing), partial(score_tile, tile, postprocessing)
                )[fold]
                for tile, fold in tile_folds
            ]
            return float(compute_mean_dice(np.array(dice_terms)))

        postprocessing = select_postprocessing(compute_dice, grid)
        foreground_margins = [
            margins[tile] for tile, fold in tile_folds if (tile.foreground & tile.get_fold_mask(fold)).any()
        ]
        min_margin = _MIN_MARGIN_FRACTION * max(min(foreground_margins, default=0), 0)
        pipeline = TunedPipeline(
            normalization=self._normalization,
            enhancement=candidate.enhancement,
            threshold_rule=candidate.rule,
            min_margin=0 if candidate.rule.method == "fixed" else float(f"{min_margin:.2g}"),
            postprocessing=postprocessing,
        )
        return compute_dice(postprocessing) - _get_method_penalty(candidate.rule), pipeline

    def _threshold_tile(self, candidate: _Candidate, tile: TrainingTile) -> tuple[Mask, float]:
        """Return the mask of `tile` before post-processing, and the threshold's distance from the median."""
        enhancement, rule = candidate
        values = enhancement.enhance_plane(NormalizedPlane(tile.normalized.values), self._normalization)
        quantized = QuantizedPlane.from_values(values)
        threshold = quantized.compute_threshold(rule, min_margin=0)
        return values > threshold if rule.above else values < threshold, quantized.compute_margin(rule)


def _get_method_penalty(rule: ThresholdRule) -> float:
    return _COMPLEXITY_PENALTIES.get(rule.method, _DEFAULT_COMPLEXITY_PENALTY)


def _build_enhancements(
    sources: Iterable[int | str], filters: Iterable[tuple[FilterName, int]], sigmas: Iterable[float]
) -> list[Enhancement]:
    return [
        Enhancement(source=source, sigma=sigma, filter=filter_name, radius=radius)
        for source, (filter_name, radius), sigma in product(sources, filters, sigmas)
    ]


def _sample_class_pixels(tile: TrainingTile, fold: int) -> list[tuple[Array, float]]:
    """Return sampled flat indices and their sampling weight, for the foreground and background of `fold`."""
    rng, samples = np.random.default_rng(0), []
    for indices in tile.find_class_pixels(tile.get_fold_mask(fold)):
        needs_sampling = indices.size > _MAX_SCORED_PIXELS
        sample = np.sort(rng.choice(indices, _MAX_SCORED_PIXELS)) if needs_sampling else indices
        samples.append((sample, indices.size / max(sample.size, 1)))
    return samples
