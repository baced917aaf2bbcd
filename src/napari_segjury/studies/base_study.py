"""The data of a finished study and its result tables, from which its summary and report are made."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from .._utils.errors import InputError, look_up_name
from .._utils.types import Array
from ..evaluation.candidates import get_candidate_title
from ..evaluation.evaluator import Evaluator
from ..image.label_image import LabelImage
from ..methods.registry import VOTE_KEY
from ..ranking.aggregation import compute_midranks
from ..ranking.oriented_scores import compute_win_fractions, convert_to_metric_units
from ..ranking.rank import parse_score_table, rank
from ..ranking.significance import run_paired_tests
from ..recipe.recipe import Recipe
from .cache import decode_ground_truth
from .dataset import Sample, make_spatial_folds
from .inputs import SourceCollection
from .model_selection import ModelSelector, ScoreEstimate
from .notes import describe_dataset, describe_merged_labels
from .pipeline import StudyPipeline
from .stages.predictions import build_labels, get_record_keys

_POOR_SCORE_THRESHOLD = 0.7


class StudyTables:
    """Views of ``scores``, with the methods in the order of ``ranking``.

    As in the ranking, a failure and a mask that is no better than chance count as the worst value.
    """

    def __init__(
        self,
        scores: pd.DataFrame,
        ranking: pd.DataFrame,
        primary_metric: str,
        good_threshold: float,
        bad_threshold: float,
    ) -> None:
        self.primary_metric = primary_metric
        self.good_threshold, self.bad_threshold = good_threshold, bad_threshold
        self._table, self._ranking = parse_score_table(scores), ranking
        self._oriented_scores = self._table.to_oriented_scores(
            ranking.attrs["jury"], scores.attrs.get("groups")
        )

    def get_scores_by_image(self, metric_key: str) -> pd.DataFrame:
        """Return the metric ``metric_key`` with one row per image and one column per method."""
        oriented_values = self._table.to_oriented_scores([metric_key]).values[:, 0]
        return self._make_dataframe(convert_to_metric_units(oriented_values, metric_key))

    @cached_property
    def dice(self) -> pd.DataFrame:
        return self.get_scores_by_image("DC")

    @cached_property
    def primary_scores(self) -> pd.DataFrame:
        """The task's main score, as images by methods: object F1 for instances, and otherwise Dice."""
        return self.get_scores_by_image(self.primary_metric)

    @property
    def demotes_poor_masks(self) -> bool:
        """Whether the ranking metrics are such that masks far below an image's best Dice rank last on it."""
        return self._oriented_scores.ranking_values is not self._oriented_scores.values

    @property
    def wins(self) -> pd.DataFrame:
        """Algorithm 1, as images by methods: 1 for the best method on an image, divided among ties."""
        return self._make_dataframe(compute_win_fractions(self._oriented_scores))

    @property
    def best_on_average(self) -> list[str]:
        """Algorithm 2: the methods that have the best median on the most metrics."""
        votes = self._ranking["votes"]
        return list(votes.index[(votes == votes.max()) & (votes > 0)])

    @property
    def spread(self) -> pd.DataFrame:
        """Table 2: the ``median`` and ``iqr`` (interquartile range) of each metric, by method."""
        columns: dict[tuple[str, str], pd.Series] = {}
        scores = self._oriented_scores
        for index, key in enumerate(scores.metric_keys):
            values = scores.values[scores.is_defined[:, index], index]
            quartiles = np.full((3, values.shape[1]), np.nan)
            if len(values):
                quartiles = convert_to_metric_units(np.quantile(values, [0.25, 0.5, 0.75], axis=0), key)
            lower, median, upper = (pd.Series(quartile, self._table.methods) for quartile in quartiles)
            columns |= {(key, "median"): median, (key, "iqr"): (upper - lower).abs()}
        return pd.DataFrame(columns).loc[self._ranking.index]

    @property
    def lists(self) -> pd.DataFrame:
        """Table 3: the methods sorted by their median on each metric. Ties follow the ranking."""
        ranks = pd.DataFrame(
            compute_midranks(self._oriented_scores.medians).T,
            self._table.methods,
            self._oriented_scores.metric_keys,
        ).loc[self._ranking.index]
        methods_by_metric = {key: list(ranks[key].sort_values(kind="stable").index) for key in ranks}
        return pd.DataFrame(methods_by_metric, index=pd.RangeIndex(1, len(ranks) + 1, name="place"))

    @property
    def good_images(self) -> dict[str, list[str]]:
        """For each method, the images on which its primary score is above ``good_threshold``."""
        is_good = self.primary_scores > self.good_threshold
        return {name: list(column.index[column]) for name, column in is_good.items()}

    @property
    def bad_images(self) -> dict[str, list[str]]:
        """For each method, the images on which its primary score is below ``bad_threshold``."""
        is_bad = self.primary_scores < self.bad_threshold
        return {name: list(column.index[column]) for name, column in is_bad.items()}

    @property
    def overview(self) -> pd.DataFrame:
        """The ranking, with each method's counts of ``good`` and ``bad`` images and its ``worst_image``."""
        return self._ranking.assign(
            good=(self.primary_scores > self.good_threshold).sum(),
            bad=(self.primary_scores < self.bad_threshold).sum(),
            worst_image=self.primary_scores.idxmin(),
        )

    @cached_property
    def vote_tests(self) -> pd.DataFrame | None:
        """Wilcoxon tests of the vote against the two best other methods, indexed by ``rival`` and metric."""
        methods = self._table.methods
        if VOTE_KEY not in methods:
            return None
        competitors = [name for name in self._ranking.index if name != VOTE_KEY][:2]
        tests = {
            name: run_paired_tests(self._oriented_scores, methods.index(VOTE_KEY), methods.index(name))
            for name in competitors
        }
        return pd.concat(tests, names=["rival"])

    def _make_dataframe(self, values: Array) -> pd.DataFrame:
        table = pd.DataFrame(values, pd.Index(self._table.images, name="image"), self._table.methods)
        return table[self._ranking.index]


class BaseStudy:
    """The scores, ranking, labels and recipes of a study. `Study` documents the attributes."""

    def __init__(
        self,
        pipeline: StudyPipeline,
        selector: ModelSelector,
        collection: SourceCollection,
        *,
        good_threshold: float,
        bad_threshold: float,
    ) -> None:
        context, candidates, score_array = pipeline.context, pipeline.candidates, selector.score_array
        self._context, self._candidates, self._selector = context, candidates, selector
        self._scoring_config = pipeline.scoring_config
        self._score_thresholds = good_threshold, bad_threshold
        self.task = pipeline.config.task
        self.class_names = context.class_names
        self.trained_keys = [key for key in selector.trained_keys if key in score_array.methods]
        self.input_paths = [path for source in collection.sources for path in source.paths]
        self.images, self.fold_count = score_array.images, len(set(context.sample_folds))
        self.titles = {name: get_candidate_title(name) for name in score_array.methods}
        self.channel, self.steps = context.channel, candidates.steps
        self.remarks = {sample.name: sample.notes for sample in context.samples if sample.notes}
        self.splittings = candidates.splittings
        self.voters, self.resumed = candidates.voters, candidates.resumed_count
        self.failures, self.missing = score_array.failures, candidates.missing
        self.unusable, self.skipped = collection.unusable, collection.unusable | collection.unpaired
        self.scores: pd.DataFrame = score_array.to_dataframe()
        self.scores.attrs = {
            "jury": list(selector.ranking_metrics),
            "unit": "µm" if pipeline.scoring_config.in_microns else "px",
        }
        if agreements := score_array.inter_annotator_agreements:
            self.scores.attrs["ceiling"] = pd.DataFrame(agreements).median().to_dict()
        if self.fold_count < len(self.images):
            self.scores.attrs["groups"] = dict(zip(self.images, context.groups, strict=True))
        self.ranking = rank(self.scores)
        self.winner: str = self.ranking.index[0]
        self.chosen = selector.select_candidate(list(self.ranking.index))

    @cached_property
    def tables(self) -> StudyTables:
        """The tables of Beneš & Zitová (2015): medians, orders, wins, good and bad images, and tests."""
        return StudyTables(self.scores, self.ranking, self._selector.primary_metric, *self._score_thresholds)

    @property
    def notes(self) -> list[str]:
        """Sentences about the images, the ground truths and the cross-validation."""
        return describe_dataset(self._context) + self._candidates.notes

    @property
    def rivals(self) -> list[str]:
        """The methods that are not significantly different from the winner."""
        competitors = self.ranking.iloc[1:]
        return list(
            competitors.index[competitors["tied_with_best"]] if len(self.images) > 1 else competitors.index
        )

    @property
    def is_clear(self) -> bool:
        """Whether the winner is significantly better than every other method."""
        return len(self.ranking) > 1 and not self.rivals

    @cached_property
    def estimate(self) -> ScoreEstimate:
        """The recipe's expected score on a new image. The selection of the recipe is cross-validated too."""
        return self._selector.estimate_score()

    @property
    def baseline_score(self) -> float:
        """In a binary task, the mean Dice of labeling every pixel as foreground; otherwise 0."""
        if self.task != "binary":
            return 0.0
        fractions = np.array([sample.foreground_fraction for sample in self._context.samples])
        return float(np.mean(2 * fractions / (1 + fractions)))

    @property
    def is_poor(self) -> bool:
        """Whether `estimate` is below 0.7, or no higher than `baseline_score`."""
        return self.estimate.value < _POOR_SCORE_THRESHOLD or self.estimate.value <= self.baseline_score

    @property
    def worst_images(self) -> dict[str, str]:
        """The image on which each method has its lowest Dice, or object F1 in an instance task."""
        return self.tables.primary_scores.idxmin().to_dict()

    @property
    def merged_labels(self) -> str | None:
        """A sentence about the objects or classes of the ground truth that the task merged, or None."""
        return describe_merged_labels(self._context)

    @cached_property
    def class_scores(self) -> pd.DataFrame:
        """In a class task, the Dice of the `chosen` method or else the winner, as images by class values.

        A class that is neither in an image's ground truth nor in its labels has NaN there.
        """
        method, rows = self.chosen or self.winner, {}
        config = replace(self._scoring_config, metric_keys=("DC",))
        for sample in self._context.samples if self.task == "classes" else ():
            if (sample.name, method) not in self.failures:
                evaluator = config.create_evaluator(decode_ground_truth(self._context.cache[sample.key]))
                by_class = evaluator.score_labels(self.get_labels(sample.name, method)).by_class
                rows[sample.name] = {label: scores.values["DC"] for label, scores in by_class.items()}
        return pd.DataFrame.from_dict(rows, orient="index").sort_index(axis=1).rename_axis("image")

    @property
    def class_values(self) -> list[int]:
        """In a class task, the values that occur in any ground truth."""
        return sorted(frozenset().union(*(sample.classes.labels for sample in self._context.samples)))

    @cached_property
    def simplest(self) -> str | None:
        """A simpler method that scores as well as the recipe; None if there is none or the result is poor."""
        if self.chosen is None or self.is_poor:
            return None
        return self._selector.find_simplest_equivalent(self.chosen, self.voters or ())

    @property
    def recipe(self) -> Recipe:
        """The recipe of the `chosen` method, fitted to all images."""
        if self.chosen is None:
            raise InputError("There is no recipe: no runnable method produced a mask. Try other methods.")
        return self.recipe_for(self.chosen)

    def recipe_for(self, method: str) -> Recipe:
        """Return the recipe of ``method``, which must not be an external tool."""
        step = look_up_name("method with a recipe", method, self.steps)
        return self._context.build_recipe(step, self.splittings.get(method))

    def open(self, image: str) -> Sample:
        """Read the sample named ``image`` again, with its ``image``, ``truth`` and ``region``."""
        metadata = self._context.samples[self._get_image_index(image)]
        return metadata.load_sample(self._context.channels, verify_arrays=True)

    def mask(self, image: str, method: str) -> Array:
        """Return the array that was scored for ``method`` on ``image``, or raise its `MethodFailed`."""
        return self.get_labels(image, method).to_array()

    def get_labels(self, image: str, method: str) -> LabelImage:
        """Return `mask` with its kind, class names, spacing and axes."""
        index, context = self._get_image_index(image), self._context
        spec = look_up_name("method", method, self._candidates.mask_specs)[index]
        ground_truth = decode_ground_truth(context.cache[context.samples[index].key])
        folds = make_spatial_folds(ground_truth, is_single_image=context.is_single_image)
        labels = build_labels(spec, {key: context.cache[key] for key in get_record_keys(spec)}, folds)
        return (
            labels
            if labels.class_names or not self.class_names
            else replace(labels, class_names=self.class_names)
        )

    def create_evaluator(self, sample: Sample) -> Evaluator:
        """Return an evaluator with the study's settings for a ``sample`` from `open`."""
        return self._scoring_config.create_evaluator(sample.ground_truth)

    def _get_image_index(self, image: str) -> int:
        return look_up_name("image", image, {name: index for index, name in enumerate(self.images)})
