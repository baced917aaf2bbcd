"""The base of both binary classifiers, and the nested choice of their threshold and post-processing."""

from collections.abc import Mapping
from functools import cache, partial
from itertools import chain
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from .._utils.parallel import map_parallel, raise_if_cancelled
from .._utils.types import Array, Mask
from ..methods.postprocessing import Postprocessing
from ..methods.registry import TRAINED_SPECS
from .base_model import BinaryModel, FoldModels
from .boosting import Ensemble
from .cross_validation import MIN_DICE_GAIN, PostprocessingGrid, compute_mean_dice, select_postprocessing
from .features import FeatureExtractor, get_feature_extractor
from .normalization import NormalizedPlane
from .stacking import (
    CoarseStage,
    Head,
    HeadSpec,
    StackedHeads,
    iter_tile_probabilities,
    predict_probabilities,
    validate_heads,
)
from .training_set import LabeledPlane, TrainingPlane, TrainingSet, TrainingTile

_CANDIDATE_THRESHOLDS = (0.3, 0.4, 0.5, 0.6, 0.7)
_TUNING_STRIDE = 4

_Probabilities = Mapping[tuple[LabeledPlane, int], Array]
"""By plane and fold, a probability map that is valid within that fold."""


class TwoStageClassifier(BinaryModel):
    """Classifies a pixel as foreground if the probability from `ensemble` exceeds `threshold`."""

    coarse_stage_class: ClassVar[type[CoarseStage]]

    features: FeatureExtractor
    coarse_stage: CoarseStage = Field(alias="scout")
    ensemble: Ensemble = Field(alias="heads")
    threshold: float = Field(default=0.5, gt=0, lt=1, alias="cut")

    @model_validator(mode="after")
    def _validate_feature_sizes(self) -> Self:
        validate_heads([Head(self.coarse_stage, self.ensemble)], self.features, self.normalization)
        return self

    @classmethod
    def fit(cls, training_set: TrainingSet) -> FoldModels[TwoStageClassifier]:
        """Fit both stages. The final model's decision rule is tuned on the held-out probabilities."""
        # Indexed like the first axis of `probabilities`: for tuning the final model, then for scoring.
        nesting_options = (False, True) if training_set.cross_validate else (False,)
        specs_by_fold = [
            [HeadSpec(fold, is_nested=is_nested) for is_nested in nesting_options]
            for fold in range(training_set.fold_count)
        ]
        heads = StackedHeads(cls.coarse_stage_class, training_set, [HeadSpec(None), *chain(*specs_by_fold)])
        features = get_feature_extractor(training_set)

        def predict_held_out(plane: TrainingPlane, fold: int) -> Array:
            fold_heads = list(map(heads.get_head, specs_by_fold[fold]))
            normalized = training_set.get_prediction_input(plane)
            return predict_probabilities(fold_heads, normalized, features, plane.get_fold_mask(fold))

        def build_model(held_out_fold: int | None) -> TwoStageClassifier:
            grid = training_set.get_postprocessing_grid(held_out_fold, include_morphology=False)
            threshold, postprocessing = _tune_decision_rule(tuning_probabilities[held_out_fold], grid)
            return cls(
                normalization=training_set.normalization,
                features=features,
                threshold=threshold,
                postprocessing=postprocessing,
                **heads.get_head(HeadSpec(held_out_fold))._asdict(),
            )

        def convert_held_out(plane: TrainingPlane, fold: int) -> Mask:
            decision_values = probabilities[plane, fold][-1] - np.float32(models[fold].threshold)
            return models[fold].convert_to_mask(decision_values, plane.source_shape)

        probabilities = training_set.predict_per_fold(predict_held_out)
        tuning_probabilities: dict[int | None, _Probabilities] = {
            None: {
                key: values[0] for key, values in probabilities.items() if training_set.has_tiles_from(key[0])
            }
        }
        if not training_set.cross_validate:
            return FoldModels({None: build_model(None)}, {})
        tuning_probabilities.update(_predict_inner_folds(training_set, heads).items())
        models = training_set.fit_per_fold(build_model)
        return FoldModels(models, training_set.predict_per_fold(convert_held_out))

    def compute_decision_values(self, plane: NormalizedPlane) -> Array:
        (probability,) = predict_probabilities([Head(self.coarse_stage, self.ensemble)], plane, self.features)
        return probability - np.float32(self.threshold)

    def describe(self) -> str:
        title = TRAINED_SPECS[self.key].title
        classification = f"{title} at {self.describe_scale()}, cut at a probability of {self.threshold:g}"
        return ", then ".join([classification, *self.postprocessing.describe_steps()])


def _predict_inner_folds(training_set: TrainingSet, heads: StackedHeads) -> Mapping[int, _Probabilities]:
    """Return, for each held-out fold, the probabilities of the other folds from heads that exclude it.

    The other folds' own held-out probabilities would not do: their models are trained on the held-out fold.
    """
    features, folds = get_feature_extractor(training_set), range(training_set.fold_count)
    results: dict[int, dict[tuple[LabeledPlane, int], Array]] = {fold: {} for fold in folds}

    def predict_tile(job: tuple[TrainingTile, int]) -> dict[int, Array]:
        tile, inner_fold = job
        held_out_folds = [fold for fold in folds if fold != inner_fold]
        probabilities = iter_tile_probabilities(
            [heads.get_head(HeadSpec(fold), inner_fold) for fold in held_out_folds],
            tile.normalized,
            features,
            stride=_TUNING_STRIDE,
            region=tile.get_fold_mask(inner_fold),
        )
        return dict(zip(held_out_folds, probabilities, strict=True))

    jobs = [(tile, fold) for tile in training_set.tiles for fold in tile.fold_indices]
    for job, probability_by_fold in zip(jobs, map_parallel(predict_tile, jobs), strict=True):
        for held_out_fold, probability in probability_by_fold.items():
            results[held_out_fold][job] = probability
    return results


def _tune_decision_rule(
    probabilities: _Probabilities, grid: PostprocessingGrid
) -> tuple[float, Postprocessing]:
    """Return the threshold and the post-processing that maximize the mean Dice of `probabilities`."""

    @cache
    def compute_dice(threshold: float, postprocessing: Postprocessing) -> float:
        raise_if_cancelled()
        dice_terms = [
            plane.compute_dice_terms(postprocessing.postprocess_mask(probability > threshold), fold)
            for (plane, fold), probability in probabilities.items()
        ]
        return float(compute_mean_dice(np.array(dice_terms)))

    def score_threshold(threshold: float) -> float:
        return compute_dice(threshold, Postprocessing()) - 10 * MIN_DICE_GAIN * abs(threshold - 0.5)

    threshold = max(_CANDIDATE_THRESHOLDS, key=score_threshold)
    return threshold, select_postprocessing(partial(compute_dice, threshold), grid)
