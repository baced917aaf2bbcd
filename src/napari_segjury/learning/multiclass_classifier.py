"""The pixel and DINOv2 classifiers for several classes: one head per class, on shared features."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from .._utils.types import Array, Mask, Shape
from ..image.image import Image
from ..image.label_image import LabelImage
from ..methods.registry import TRAINED_SPECS
from ..options import Task
from .array_ops import find_likeliest_classes
from .base_model import FittedModel, FoldModels
from .boosting import Ensemble
from .dataset import ClassTable
from .dino_classifier import DinoCoarseStage
from .features import FeatureExtractor, get_feature_extractor
from .normalization import NormalizedPlane
from .pixel_classifier import PixelCoarseStage
from .serialization import make_corrupt_model_error
from .stacking import CoarseStage, Head, HeadSpec, StackedHeads, predict_probabilities, validate_heads
from .training_set import TrainingPlane, TrainingSet


class MulticlassClassifier(FittedModel):
    """Gives each pixel the class with the highest one-versus-rest probability.

    `coarse_stages` and `ensembles` have one entry per class. With two classes they have only the second's.
    """

    kind: Literal["multiclass"] = "multiclass"
    class_table: ClassTable
    features: FeatureExtractor
    coarse_stages: tuple[PixelCoarseStage, ...] | tuple[DinoCoarseStage, ...]
    ensembles: tuple[Ensemble, ...]

    @model_validator(mode="after")
    def _validate_heads(self) -> Self:
        class_count = len(self.class_table.values)
        if {len(self.coarse_stages), len(self.ensembles)} != {class_count if class_count > 2 else 1}:
            raise make_corrupt_model_error(f"its classifiers do not match its {class_count} classes")
        validate_heads(self._heads, self.features, self.normalization)
        return self

    @classmethod
    def fit(
        cls, stage_class: type[CoarseStage], training_set: TrainingSet
    ) -> FoldModels[MulticlassClassifier]:
        """Fit the final model and, if ``training_set.cross_validate``, one without each fold."""
        held_out_folds = training_set.held_out_folds if training_set.cross_validate else [None]
        specs = [HeadSpec(fold, index) for fold in held_out_folds for index in training_set.target_classes]
        stacked_heads = StackedHeads(stage_class, training_set, specs)

        def build_model(held_out_fold: int | None) -> MulticlassClassifier:
            heads = [stacked_heads.get_head(spec) for spec in specs if spec.held_out_fold == held_out_fold]
            return cls.from_fields(
                normalization=training_set.normalization,
                class_table=training_set.class_table,
                features=get_feature_extractor(training_set),
                coarse_stages=tuple(head.coarse_stage for head in heads),
                ensembles=tuple(head.ensemble for head in heads),
            )

        def predict_held_out(plane: TrainingPlane, fold: int) -> Array:
            normalized = training_set.get_prediction_input(plane)
            return models[fold].label_plane(normalized, plane.source_shape, plane.get_fold_mask(fold))

        models = {fold: build_model(fold) for fold in held_out_folds}
        return FoldModels(
            models, training_set.predict_per_fold(predict_held_out) if training_set.cross_validate else {}
        )

    @property
    def key(self) -> str:
        """The key of the model's spec in the method registry."""
        return self.coarse_stages[0].key

    @property
    def task(self) -> Task:
        return "classes"

    @property
    def format_version(self) -> int:
        return 2

    @property
    def _heads(self) -> Sequence[Head]:
        return list(map(Head, self.coarse_stages, self.ensembles, strict=True))

    def label_plane(self, plane: NormalizedPlane, shape: Shape, region: Mask | None = None) -> Array:
        """Return the labels of `plane`, upsampled to `shape`. They are undefined outside `region`."""
        probabilities = list(predict_probabilities(self._heads, plane, self.features, region, np.float16))
        if len(probabilities) == 1:
            probabilities.insert(0, 1 - probabilities[0])
        return self.class_table.convert_indices(
            find_likeliest_classes(probabilities, self.normalization.scale, shape)
        )

    def make_label_image(self, labels: Array, image: Image) -> LabelImage:
        label_image = LabelImage.from_image(labels, "classes", image, class_names=self.class_table.names)
        return replace(label_image, class_colors=self.class_table.colors)

    def describe(self) -> str:
        title, class_count = TRAINED_SPECS[self.key].title, len(self.class_table.values)
        return f"{title} at {self.describe_scale()}, choosing the most probable of {class_count} classes"
