"""The base class of trained models: fitting, and the `Step` interface."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, PrivateAttr

from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array, Mask, Shape
from ..image.image import Image, as_image
from ..image.label_image import LabelImage
from ..methods.postprocessing import Postprocessing
from ..methods.step import FeatureCache, Step, TileSampler, TilingPlan
from ..options import Channel, Task
from .array_ops import upsample_plane
from .normalization import (
    FEATURE_HALO,
    MAX_FEATURE_STRIDE,
    SCALE_STEP,
    InputNormalization,
    NormalizedPlane,
    PlaneStatistics,
)
from .training_set import PlaneFold, TrainingSet

_SLIDE_SAMPLE_SIZE = 768
_SLIDE_SAMPLE_COUNT = 16
_MAX_MOSAIC_TILE_SIZE = 384
_MAX_MOSAIC_TILES = 16
_MIN_CONTRAST_FRACTION = 0.35  # of the maximum over samples; a sample below it contains only background


@dataclass(frozen=True, eq=False)
class FoldModels[Model]:
    """The result of cross-validation.

    Attributes
    ----------
    models
        The model for each held-out fold. The key None has the final model, which is trained on all folds.
    held_out_labels
        For each plane and fold, the labels from the model that was trained without that fold.
    """

    models: Mapping[int | None, Model]
    held_out_labels: Mapping[PlaneFold, Array]


class FittedModel(Step):
    """A trained step that predicts plane by plane."""

    normalization: InputNormalization = Field(alias="reading")
    _statistics: PlaneStatistics = PrivateAttr(default_factory=dict)

    @abstractmethod
    def label_plane(self, plane: NormalizedPlane, shape: Shape) -> Array:
        """Return the labels of `plane`, upsampled to the image's `shape`."""

    @property
    def channel(self) -> Channel:
        return self.normalization.channel

    def predict(self, image: Image, cache: FeatureCache | None = None) -> LabelImage:
        """Return the labels of `image`. Non-finite pixels get 0.

        Feature maps are not stored in `cache`: they are many times larger than the image.
        """
        image = as_image(image)
        planes = []
        for plane in _split_planes(image):
            raise_if_cancelled()
            normalized, valid_mask = self.normalization.normalize_plane(plane, self._statistics)
            labels = self.label_plane(normalized, plane.spatial_shape)
            planes.append(labels if valid_mask is None else labels * valid_mask)
        return self.make_label_image(np.stack(planes).reshape(image.spatial_shape), image)

    def make_label_image(self, labels: Array, image: Image) -> LabelImage:
        """Return the `labels` of `image` with the model's kind and classes."""
        return LabelImage.from_image(labels, self.task, image)

    def describe_scale(self) -> str:
        scale = self.normalization.scale
        return "full size" if scale == 1 else f"{1 / scale:.0%} of full size"

    def rescale(self, factor: float) -> Self:
        """Return the model for images whose objects are `factor` times as many pixels across."""
        scale = max(round(self.normalization.scale * factor / SCALE_STEP), 1) * SCALE_STEP
        return self.replace(normalization=self.normalization.replace(scale=scale))

    def plan_tiling(self, samples: TileSampler) -> TilingPlan:
        """Return a plan whose model normalizes all tiles of a slide by statistics of `samples`."""
        model = self._calibrate_statistics(samples.read_windows(_SLIDE_SAMPLE_SIZE, _SLIDE_SAMPLE_COUNT))
        halo = round(FEATURE_HALO * self.normalization.scale)
        alignment = round(MAX_FEATURE_STRIDE * self.normalization.scale)
        tile_size = alignment * math.ceil(max(samples.tile_size // 2, 4 * halo) / alignment)
        return TilingPlan(model, tile_size=tile_size, halo=halo, alignment=alignment)

    def _calibrate_statistics(self, samples: Sequence[Image]) -> Self:
        planes = [plane for sample in samples for plane in _split_planes(as_image(sample))]
        model = self.replace(normalization=self.normalization.adapt_ranges(planes))
        mosaic = _build_mosaic([model.normalization.normalize_plane(plane)[0].values for plane in planes])
        model.label_plane(mosaic, mosaic.spatial_shape)  # fills mosaic.statistics
        model._statistics = mosaic.statistics  # noqa: SLF001
        return model


class BinaryModel(FittedModel):
    """A model that predicts a foreground. Subclasses implement `fit` and the decision function."""

    key: ClassVar[str]
    """The key of the model's spec in the method registry."""

    postprocessing: Postprocessing = Field(default=Postprocessing(), alias="finish")

    @classmethod
    def check_requirements(cls) -> None:
        """Raise `InputError` if the model needs a package or weights that are unavailable."""

    @classmethod
    @abstractmethod
    def fit(cls, training_set: TrainingSet) -> FoldModels[Self]:
        """Fit one model for each of ``training_set.held_out_folds``, deterministically."""

    @abstractmethod
    def compute_decision_values(self, plane: NormalizedPlane) -> Array:
        """Return values from -1 to 1, positive for foreground."""

    @property
    def task(self) -> Task:
        return "binary"

    def label_plane(self, plane: NormalizedPlane, shape: Shape) -> Mask:
        return self.convert_to_mask(self.compute_decision_values(plane), shape)

    def convert_to_mask(self, decision_values: Array, shape: Shape) -> Mask:
        """Threshold and post-process `decision_values`, and upsample to `shape` with subpixel boundaries."""
        raw_mask = decision_values > 0
        mask = self.postprocessing.postprocess_mask(raw_mask)
        if self.normalization.scale == 1:
            return mask
        decision_values = np.where(mask == raw_mask, decision_values, mask - np.float32(0.5))
        return upsample_plane(decision_values, self.normalization.scale, shape) > 0

    def plan_tiling(self, samples: TileSampler) -> TilingPlan:
        return FittedModel.plan_tiling(
            self.replace(postprocessing=self.postprocessing.restrict_to_tile()), samples
        )


def _split_planes(image: Image) -> list[Image]:
    return [image.get_subimage(index) for index in np.ndindex(image.spatial_shape[:-2])]


def _build_mosaic(samples: list[Array]) -> NormalizedPlane:
    """Concatenate center crops of the high-contrast `samples` horizontally."""
    contrasts = np.array([sample.std(axis=(0, 1)).max() for sample in samples])
    indices = np.flatnonzero(contrasts >= _MIN_CONTRAST_FRACTION * contrasts.max())
    selected = [samples[index] for index in indices[:: math.ceil(len(indices) / _MAX_MOSAIC_TILES)]]
    max_size = _MAX_MOSAIC_TILE_SIZE * np.sqrt(_MAX_MOSAIC_TILES / len(selected))
    shapes = [(max_size, max_size), *(sample.shape[:2] for sample in selected)]
    height, width = np.min(shapes, axis=0).astype(int)
    crops = [
        sample[(sample.shape[0] - height) // 2 :, (sample.shape[1] - width) // 2 :][:height, :width]
        for sample in selected
    ]
    return NormalizedPlane(np.concatenate(crops, axis=1))
