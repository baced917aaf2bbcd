"""The classifier whose first stage uses the same filter features as its second."""

from collections.abc import Sequence
from itertools import product
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from .._utils.parallel import map_parallel
from .._utils.types import Array
from .boosting import Ensemble, fit_ensemble
from .features import FeatureExtractor
from .normalization import NormalizedPlane
from .pixel_sampling import concatenate_batches, get_pixel_batches
from .stacking import CoarseStage, ExcludedFolds, evaluate_with_stride
from .training_set import TrainingSet
from .two_stage import TwoStageClassifier

_COARSE_STRIDE = 4
_MIN_RADIUS, _MAX_RADIUS = 6, 16


class PixelCoarseStage(CoarseStage):
    """Classifies one pixel in 16 from its filter features."""

    key: ClassVar[str] = "PIXEL"

    ensemble: Ensemble = Field(alias="heads")

    @classmethod
    def fit_stages(
        cls, training_set: TrainingSet, exclusions: Sequence[ExcludedFolds]
    ) -> dict[tuple[ExcludedFolds, int], PixelCoarseStage]:
        batches = get_pixel_batches(training_set)
        radius = float(np.clip(training_set.thickness / 4, _MIN_RADIUS, _MAX_RADIUS))

        def fit_stage(job: tuple[ExcludedFolds, int]) -> PixelCoarseStage:
            excluded_folds, class_index = job
            training_batches = [batch for batch in batches if batch.fold not in excluded_folds]
            matrix, labels = concatenate_batches(training_batches, stride=2)
            return cls(
                radius=radius, ensemble=fit_ensemble(matrix, (labels == class_index).astype(np.float32))
            )

        jobs = list(product(exclusions, training_set.target_classes))
        return dict(zip(jobs, map_parallel(fit_stage, jobs), strict=True))

    @classmethod
    def predict_raw_probabilities(
        cls, stages: Sequence[Self], plane: NormalizedPlane, features: FeatureExtractor
    ) -> list[Array]:
        def predict_pixels(rows: Array, columns: Array) -> Array:
            matrix = features.compute_matrix(plane, rows, columns)
            return np.array([stage.ensemble.predict_probability(matrix) for stage in stages])

        return evaluate_with_stride(predict_pixels, plane.spatial_shape, _COARSE_STRIDE)

    def validate_input_size(self, channel_count: int, feature_count: int) -> None:
        self.ensemble.validate_feature_count(feature_count)


class PixelClassifier(TwoStageClassifier):
    """Classifies each pixel from the intensity, color and texture of its neighborhood."""

    key: ClassVar[str] = PixelCoarseStage.key
    coarse_stage_class: ClassVar[type[CoarseStage]] = PixelCoarseStage

    kind: Literal["pixel"] = "pixel"
    coarse_stage: PixelCoarseStage = Field(alias="scout")
