"""The sequence of a study's stages, from inspected samples to scores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from .._utils.errors import InputError
from ..fusion.voter_selection import VoterSelection
from ..image.preprocessing import Preprocessing, preprocess_image
from ..methods.registry import VOTE_KEY
from ..methods.settings import MethodSettings
from ..methods.step import Step
from ..recipe.tasks import InstanceSplitting, get_default_splitting
from ..recipe.vote import Vote
from .candidates import StudyConfig
from .context import StudyContext
from .inspection import make_placeholder_image
from .model_selection import ModelSelector
from .notes import format_name_list
from .slides import SlideRegionSource
from .stages.predictions import CachedMaskRef, FoldPrediction, MaskSpec, TaskConversion, compute_failure_key
from .stages.scoring import ScoreArray, ScoringConfig, score_samples
from .stages.segmentation import (
    FittedMethod,
    MethodVariants,
    check_outputs,
    find_inverted_samples,
    fit_method,
    iter_segmentation_jobs,
)
from .stages.splitting import TuningPredictions, fit_splittings
from .stages.training import train_candidates

_MIN_SCRATCHED_FRACTION = 0.25


@dataclass
class CandidateSet:
    """The candidates of a study, to which each stage adds.

    Attributes
    ----------
    steps
        The recipe step of each runnable candidate.
    mask_specs
        Each candidate's held-out prediction on each sample.
    splittings
        The fitted watershed of each recipe that has one.
    missing
        The error message of each candidate that could not be loaded or trained.
    resumed_count
        The number of samples that an earlier run had segmented.
    """

    steps: dict[str, Step] = field(default_factory=dict)
    mask_specs: dict[str, list[MaskSpec]] = field(default_factory=dict)
    splittings: dict[str, InstanceSplitting] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    voters: VoterSelection | None = None
    resumed_count: int = 0


class StudyPipeline:
    """Runs, trains and scores the candidates of ``config`` on the samples of ``context``."""

    def __init__(self, context: StudyContext, config: StudyConfig) -> None:
        self.context, self.config = context, config
        self.candidates = CandidateSet(missing=config.plugin_failures)
        self.scoring_config = ScoringConfig.from_context(context, config)
        self._tuning_predictions: dict[str, list[TuningPredictions]] = {}

    def run_stages(self) -> ModelSelector:
        """Fill `candidates`, and return the selector for their scores."""
        context, candidates = self.context, self.candidates
        self._add_untrained_methods()
        self._add_trained_methods()
        for tool in context.samples[0].external_mask_keys:
            keys = [sample.external_mask_keys[tool] for sample in context.samples]
            self._add_fixed_candidate(tool, None, keys)
        if not candidates.mask_specs:
            raise InputError(
                " ".join(["No method could be run.", *dict.fromkeys(candidates.missing.values())])
            )
        self._check_images()
        self._fit_splittings("split", candidates.steps)
        scores = score_samples(context, "score", self.scoring_config, candidates.mask_specs)
        selector = self._create_selector(scores)
        if not selector.can_vote:
            context.progress.make_stage_callback("vote")(1, 1)
            return selector
        self._add_vote(selector)
        self._fit_splittings("split vote", [VOTE_KEY])
        vote_specs = {VOTE_KEY: candidates.mask_specs[VOTE_KEY]}
        vote_scores = score_samples(context, "vote", self.scoring_config, vote_specs, scores)
        return self._create_selector(scores.merge_methods(vote_scores))

    def _create_selector(self, scores: ScoreArray) -> ModelSelector:
        metrics = self.config.metrics
        return ModelSelector(
            scores,
            metrics.ranking_metrics,
            metrics.primary_metric,
            self.context.unit_folds,
            tuple(self.config.trained_keys),
        )

    def _add_candidate(
        self, name: str, step: Step | None, get_mask_ref: Callable[[int, int], CachedMaskRef]
    ) -> None:
        """Add a candidate. ``step`` is None for an external tool.

        ``get_mask_ref(sample_index, fold)`` returns its output on a sample when ``fold`` is held out. The
        fold after the last holds out nothing.
        """
        context, conversion = self.context, None
        if step is not None:
            self.candidates.steps[name] = step
            conversion = TaskConversion.from_step(step, self.config.task)

        def get_prediction(sample_index: int, fold: int) -> FoldPrediction:
            return FoldPrediction((get_mask_ref(sample_index, fold),), conversion)

        self.candidates.mask_specs[name] = [
            tuple(get_prediction(index, fold) for fold in folds)
            for index, folds in enumerate(context.folds_by_sample)
        ]
        if self.config.task == "instances":
            self._tuning_predictions[name] = [
                {index: get_prediction(index, fold) for index in context.tuning_indices}
                for fold in range(context.fold_count + 1)
            ]

    def _add_fixed_candidate(self, name: str, step: Step | None, record_keys: list[str]) -> None:
        """Add a candidate that has one record per sample."""
        cache = self.context.cache
        references = [CachedMaskRef(key if key in cache else compute_failure_key(key)) for key in record_keys]
        self._add_candidate(name, step, lambda sample_index, _: references[sample_index])

    def _check_images(self) -> None:
        """Replace the outputs on planes without objects by what a recipe returns there."""
        context, candidates = self.context, self.candidates
        # The check accepts every annotated plane that it was derived from, but it samples a stack's planes.
        outputs: dict[int, dict[CachedMaskRef, Step]] = {
            index: {}
            for index, sample in enumerate(context.samples)
            if context.reference.signals
            and (sample.profile.has_empty_planes or len(sample.spatial_shape) > 2)
        }
        for name, step in candidates.steps.items():
            tuning_predictions = self._tuning_predictions.get(name, ())
            for index, steps_by_output in outputs.items():
                predictions = {item[index] for item in tuning_predictions if index in item}
                for (mask_ref,), *_ in predictions.union(candidates.mask_specs[name][index]):
                    is_builtin = isinstance(step, MethodSettings) and not step.spec.is_plugin
                    steps_by_output[mask_ref] = (
                        step.replace(foreground=mask_ref.foreground) if is_builtin else step
                    )
        replacements = check_outputs(context, context.reference, outputs)
        for name in candidates.steps if replacements else ():
            candidates.mask_specs[name] = [
                tuple(prediction.replace_inputs(replacements) for prediction in spec)
                for spec in candidates.mask_specs[name]
            ]
            self._tuning_predictions[name] = [
                {index: prediction.replace_inputs(replacements) for index, prediction in item.items()}
                for item in self._tuning_predictions.get(name, ())
            ]

    def _fit_splittings(self, stage: str, names: Iterable[str]) -> None:
        """Fit the watershed of each of ``names`` that has one, and use it in their `mask_specs`."""
        if self.config.task != "instances":
            return
        context, candidates = self.context, self.candidates
        # A vote can be binary in some folds, and on objects in others.
        predictions = {
            name: [
                {index: prediction for index, prediction in predictions.items() if prediction.is_split}
                for predictions in self._tuning_predictions[name]
            ]
            for name in names
        }
        for name, splittings in fit_splittings(context, stage, self.scoring_config, predictions).items():
            if get_default_splitting(candidates.steps[name], self.config.task):
                candidates.splittings[name] = splittings[-1]
            candidates.mask_specs[name] = [
                tuple(
                    prediction.replace_splitting(splittings[fold]) if prediction.is_split else prediction
                    for prediction, fold in zip(spec, folds, strict=True)
                )
                for spec, folds in zip(candidates.mask_specs[name], context.folds_by_sample, strict=True)
            ]

    def _add_untrained_methods(self) -> None:
        context, candidates = self.context, self.candidates
        if not (variants_by_key := self._build_method_variants()):
            return
        candidates.resumed_count = context.run_jobs(
            "segment", iter_segmentation_jobs(context, variants_by_key.values())
        )
        fit_polarity = "foreground" not in self.config.segmentation_options
        fitted_methods = []
        for key, variants in variants_by_key.items():
            if variants.settings[0].spec.is_plugin:
                self._add_fixed_candidate(key, variants.settings[0], [keys[0] for keys in variants.keys])
                continue
            method = fit_method(context, variants, fit_polarity=fit_polarity)
            self._add_candidate(key, method.settings, method.get_mask_ref)
            fitted_methods.append(method)
        self._note_inverted_samples(fitted_methods, is_polarity_fitted=fit_polarity)
        if any(len(variants.settings) > 1 for variants in variants_by_key.values()):
            descratch_count = sum(method.settings.preprocessing.descratch for method in fitted_methods)
            candidates.notes.append(
                f"The images show parallel scratches. Removing them improved {descratch_count} of "
                f"{len(fitted_methods)} methods, and was used only for those."
            )

    def _note_inverted_samples(self, methods: list[FittedMethod], *, is_polarity_fitted: bool) -> None:
        samples = self.context.samples
        if names := [samples[index].name for index in find_inverted_samples(methods)]:
            advice = (
                "Unless their contrast is inverted, the ground truths are contradictory: check those masks"
                if is_polarity_fitted
                else "Leave the foreground option unset, so that it is fitted"
            )
            self.candidates.notes.append(
                f"On {len(names)} of {len(samples)} images ({format_name_list(names)}) the objects of the "
                f"ground truth have the opposite polarity (bright or dark). {advice}."
            )

    def _build_method_variants(self) -> dict[str, MethodVariants]:
        """Return each untrained method's settings. Scratches add a variant to each built-in method."""
        samples = self.context.samples
        placeholder = make_placeholder_image(self.context.channels)
        is_color = preprocess_image(placeholder, Preprocessing(channel=self.context.channel)).is_color
        shapes = {sample.spatial_shape for sample in samples}
        if any(isinstance(sample.source, SlideRegionSource) for sample in samples):
            # Size-dependent defaults are undefined on a slide, so they are resolved for the median region.
            shapes = {sorted(shapes, key=lambda shape: (np.prod(shape), shape))[len(shapes) // 2]}
        is_scratched = np.mean([sample.has_scratches for sample in samples]) >= _MIN_SCRATCHED_FRACTION
        variants_by_key = {}
        for key, settings in self.config.build_method_settings(is_color=is_color).items():
            try:
                settings.spec.prepare_function()
            except InputError as error:
                self.candidates.missing[key] = error.message
                continue
            variants = [settings.resolve_shared_defaults(shapes)]
            if is_scratched and not settings.spec.is_plugin:
                variants.append(_enable_descratch(variants[0]))
            variants_by_key[key] = MethodVariants(self.context, variants)
        return variants_by_key

    def _add_trained_methods(self) -> None:
        if not (keys := self.config.trained_keys):
            return
        trained, failures = train_candidates(self.context, keys, self.config.task, self.context.channel)
        for key, candidate in trained.items():
            self._add_fixed_candidate(key, candidate.model, candidate.prediction_keys)
            conversion = TaskConversion.from_step(candidate.model, self.config.task)
            for fold, tuning_keys in candidate.tuning_keys.items():
                self._tuning_predictions[key][fold] = {
                    index: FoldPrediction((CachedMaskRef(tuning_key),), conversion)
                    for index, tuning_key in tuning_keys.items()
                }
        self.candidates.missing |= failures
        self.candidates.notes += dict.fromkeys(
            f"Trained models: {candidate.note}" for candidate in trained.values()
        )

    def _add_vote(self, selector: ModelSelector) -> None:
        """Add the vote. In each fold, it uses the voters that were selected without that fold."""
        context, candidates, task = self.context, self.candidates, self.config.task
        candidates.voters = selector.select_voters()
        voters_by_fold = [*map(tuple, selector.select_held_out_voters()), tuple(candidates.voters)]
        votes = {voters: self._create_vote(voters) for voters in set(voters_by_fold)}
        candidates.steps[VOTE_KEY] = votes[voters_by_fold[-1]]

        def make_prediction(fold: int, sample_index: int, spatial_fold: int) -> FoldPrediction:
            voters = voters_by_fold[fold]
            predictions = [candidates.mask_specs[name][sample_index][spatial_fold] for name in voters]
            return FoldPrediction.from_vote(votes[voters], predictions, task)

        def make_tuning_predictions(fold: int) -> TuningPredictions:
            voters = voters_by_fold[fold]
            by_voter = [self._tuning_predictions[name][fold] for name in voters]
            return {
                index: FoldPrediction.from_vote(votes[voters], [item[index] for item in by_voter], task)
                for index in by_voter[0]
                if all(index in item for item in by_voter)
            }

        candidates.mask_specs[VOTE_KEY] = [
            tuple(make_prediction(fold, index, spatial_fold) for spatial_fold, fold in enumerate(folds))
            for index, folds in enumerate(context.folds_by_sample)
        ]
        if task == "instances":
            self._tuning_predictions[VOTE_KEY] = list(
                map(make_tuning_predictions, range(len(voters_by_fold)))
            )

    def _create_vote(self, voters: tuple[str, ...]) -> Vote:
        vote = Vote.from_steps([self.candidates.steps[name] for name in voters], task=self.config.task)
        splittings = tuple(map(self.candidates.splittings.get, voters))
        return vote.replace(splittings=splittings) if vote.task == "instances" and any(splittings) else vote


def _enable_descratch(settings: MethodSettings) -> MethodSettings:
    return settings.replace(preprocessing=settings.preprocessing.replace(descratch=True))
