"""The classifier whose first stage is a linear probe on DINOv2 patch embeddings."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import ClassVar, Literal, Self

import cv2
import numpy as np
from pydantic import Field
from scipy import linalg

from .._utils.parallel import map_parallel, raise_if_cancelled
from .._utils.types import Array, Mask, Shape
from .array_ops import compute_quantiles, resize_plane
from .encoders import EMBEDDING_SIZE, PATCH_SIZE, load_encoder
from .features import FeatureExtractor, get_feature_extractor
from .linear import LinearModel
from .normalization import NormalizedPlane
from .serialization import decode_floats, encode_floats, make_corrupt_model_error
from .stacking import CoarseStage, ExcludedFolds
from .training_set import TrainingSet, TrainingTile
from .two_stage import TwoStageClassifier

_RIDGE_PENALTY = 0.5
_MIN_PATCH_COUNT, _MAX_PATCH_COUNT = 700, 1400  # per training tile
_PATCHES_PER_THICKNESS = 1.25
_MIN_PATCH_SIZE = 7.0
_CONTRAST_STRETCH_KEY = "contrast stretch"

RgbWeights = tuple[tuple[float, ...], tuple[float, ...], tuple[float, ...]]
"""The channel weights of the encoder's red, green and blue input."""


class DinoCoarseStage(CoarseStage):
    """Predicts the foreground fraction of each patch, which is `radius` working pixels across."""

    key: ClassVar[str] = "DINO"

    radius: float = Field(ge=4, le=1024, alias="reach")
    rgb_weights: RgbWeights = Field(alias="colours")
    linear_model: LinearModel = Field(alias="line")

    @classmethod
    def fit_stages(
        cls, training_set: TrainingSet, exclusions: Sequence[ExcludedFolds]
    ) -> dict[tuple[ExcludedFolds, int], Self]:
        features = get_feature_extractor(training_set)
        patch_size = _choose_patch_size(training_set)
        rgb_weights = _choose_rgb_weights(features)

        def embed_plane(plane: NormalizedPlane) -> Array:
            return _get_patch_embeddings(plane, patch_size, rgb_weights, features)

        def embed_tile(tile: TrainingTile) -> Array:
            tile.parent_plane.estimate_statistic(_CONTRAST_STRETCH_KEY, embed_plane)
            return embed_plane(tile.normalized)

        def fit_linear_models(excluded_folds: ExcludedFolds) -> list[LinearModel]:
            matrices = (matrix for fold, matrix in enumerate(gram_matrices) if fold not in excluded_folds)
            return _solve_ridge_regression(reduce(np.add, matrices))

        embeddings = map_parallel(embed_tile, training_set.tiles)
        gram_matrices = map_parallel(
            partial(_compute_fold_gram_matrix, training_set, embeddings), range(training_set.fold_count)
        )
        return {
            (excluded_folds, class_index): cls(radius=patch_size, rgb_weights=rgb_weights, linear_model=model)
            for excluded_folds, models in zip(
                exclusions, map_parallel(fit_linear_models, exclusions), strict=True
            )
            for class_index, model in zip(training_set.target_classes, models, strict=True)
        }

    @classmethod
    def predict_raw_probabilities(
        cls, stages: Sequence[Self], plane: NormalizedPlane, features: FeatureExtractor
    ) -> list[Array]:
        probabilities = []
        for stage in stages:
            embeddings = _get_patch_embeddings(plane, stage.radius, stage.rgb_weights, features)
            fractions = stage.linear_model.predict(embeddings.reshape(-1, EMBEDDING_SIZE).T)
            probabilities.append(resize_plane(fractions.reshape(embeddings.shape[:2]), plane.spatial_shape))
        return probabilities

    def validate_input_size(self, channel_count: int, feature_count: int) -> None:
        if any(len(weights) != channel_count for weights in self.rgb_weights):
            raise make_corrupt_model_error(f"its RGB weights do not match its {channel_count} channels")
        if (size := decode_floats(self.linear_model.weights).size) != EMBEDDING_SIZE:
            raise make_corrupt_model_error(f"it has {size} weights for embeddings of size {EMBEDDING_SIZE}")


class DinoClassifier(TwoStageClassifier):
    """Locates objects with DINOv2, and refines their boundaries with the pixel classifier's features."""

    key: ClassVar[str] = DinoCoarseStage.key
    coarse_stage_class: ClassVar[type[CoarseStage]] = DinoCoarseStage

    kind: Literal["dino"] = "dino"
    coarse_stage: DinoCoarseStage = Field(alias="scout")

    @classmethod
    def check_requirements(cls) -> None:
        load_encoder()


def _get_patch_embeddings(
    plane: NormalizedPlane, patch_size: float, rgb_weights: RgbWeights, features: FeatureExtractor
) -> Array:
    """Return the `DinoEncoder.encode_image` of patches of about `patch_size` pixels, cached in `plane`."""

    def compute_embeddings() -> Array:
        rgb = np.einsum("yxc,dc->yxd", plane.values, np.array(rgb_weights, np.float32), optimize=True)
        low, value_span = plane.get_or_compute_statistic(
            _CONTRAST_STRETCH_KEY,
            lambda: _compute_contrast_stretch(rgb, features.projections[0].min_contrast),
        )
        input_shape = tuple(max(1, round(size / patch_size)) * PATCH_SIZE for size in plane.spatial_shape)
        return load_encoder().encode_image(np.clip((resize_plane(rgb, input_shape) - low) / value_span, 0, 1))

    return plane.get_or_compute(("embeddings", patch_size), compute_embeddings)


def _compute_contrast_stretch(rgb: Array, min_contrast: float) -> tuple[float, float]:
    """Return the value that maps to 0, and the width of the range that maps to 0–1."""
    low, high = compute_quantiles(rgb[::2, ::2], 0.005, 0.997)
    return low, max(high - low, min_contrast / 2, 1e-4)


def _choose_patch_size(training_set: TrainingSet) -> float:
    """Return the working pixels per patch. Thick objects need few patches: boundaries are refined."""
    area = np.median([tile.labels.size for tile in training_set.tiles])
    # If the thickness varies between images, new images may have thinner objects.
    thickness = training_set.thickness / np.exp(training_set.log_thickness_std)
    patch_count = np.clip(
        area * (_PATCHES_PER_THICKNESS / thickness) ** 2, _MIN_PATCH_COUNT, _MAX_PATCH_COUNT
    )
    return round(max(float(np.sqrt(area / patch_count)), _MIN_PATCH_SIZE), 1)


def _choose_rgb_weights(features: FeatureExtractor) -> RgbWeights:
    """Use up to three channels unchanged; of more, use the three with the largest discriminant weights."""
    channel_count = features.channel_count
    importance = np.abs(features.projections[0].weights)
    channels = np.arange(channel_count) if channel_count <= 3 else np.argsort(-importance, kind="stable")
    red, green, blue = map(tuple, np.eye(channel_count)[np.resize(channels, 3)].tolist())
    return red, green, blue


def _compute_fold_gram_matrix(training_set: TrainingSet, embeddings: list[Array], fold: int) -> Array:
    """Return the weighted Gram matrix of the rows ``[embedding, 1, *class fractions]`` in `fold`."""
    designs = [np.zeros((0, EMBEDDING_SIZE + 1 + len(training_set.target_classes)), np.float32)]
    for tile, tile_embeddings in zip(training_set.tiles, embeddings, strict=True):
        if not (region := tile.get_fold_mask(fold)).any():
            continue
        patch_shape = tile_embeddings.shape[:2]
        fold_fractions = _compute_patch_fractions(region, patch_shape)
        in_fold = fold_fractions > 0
        weights = fold_fractions[in_fold]
        targets = [
            _compute_patch_fractions(region & (tile.labels == class_index), patch_shape)[in_fold] / weights
            for class_index in training_set.target_classes
        ]
        design = np.column_stack([tile_embeddings[in_fold], np.ones_like(weights), *targets])
        # Every tile has the same total weight, regardless of its size.
        total_weight = _compute_patch_fractions(tile.fold_map >= 0, patch_shape).sum()
        design *= np.sqrt(weights / total_weight)[:, None]
        designs.append(design)
    raise_if_cancelled()
    design = np.concatenate(designs)
    return design.T @ design


def _compute_patch_fractions(mask: Mask, patch_shape: Shape) -> Array:
    return cv2.resize(mask.astype(np.float32), patch_shape[::-1], interpolation=cv2.INTER_AREA)


def _solve_ridge_regression(gram_matrix: Array) -> list[LinearModel]:
    """Regress each class's fraction on the standardized embeddings, given `_compute_fold_gram_matrix`."""
    raise_if_cancelled()
    size = EMBEDDING_SIZE
    moments = gram_matrix / max(gram_matrix[size, size], 1e-12)
    means = moments[size].copy()
    moments -= np.outer(means, means)
    covariance = moments[:size, :size]
    variances = np.maximum(np.diag(covariance), 0)
    covariance[np.diag_indices(size)] += _RIDGE_PENALTY * variances + 0.01
    cholesky_factor = linalg.cho_factor(covariance, check_finite=False)
    weight_rows = linalg.cho_solve(cholesky_factor, moments[:size, size + 1 :], check_finite=False).T
    return [
        LinearModel(weights=encode_floats(weights), offset=float(mean - weights @ means[:size]))
        for weights, mean in zip(weight_rows, means[size + 1 :], strict=True)
    ]
