"""The trained UNET as a step: tiled prediction, and its conversion to a mask, instances or classes."""

import base64
import binascii
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from ..._utils.parallel import map_parallel, reserve_idle_threads
from ..._utils.types import Array, Mask, Shape
from ...image.image import Image, as_image
from ...image.label_array import Color
from ...image.label_image import LabelImage
from ...image.tiling import PaddedTile, PixelWindow, list_balanced_tiles
from ...methods.stacks import get_independent_shape, is_volume, stack_labels
from ...methods.step import FeatureCache, Step, TileSampler, TilingPlan
from ...options import Channel, Task
from ..array_ops import find_likeliest_classes
from ..normalization import SCALE_STEP, InputNormalization
from ..pretrained_weights import CHECKPOINTS, EncoderName, require_deep_extra
from ..serialization import make_corrupt_model_error
from .inputs import PADDING_VALUE, NetworkInput, read_window
from .objects import OBJECT_TARGET_COUNT, ObjectDecoding, decode_objects
from .views import INPUT_ALIGNMENT, OUTPUT_STRIDE
from .volumes import PlaneJoining

# In multiples of INPUT_ALIGNMENT working pixels.
_MAX_TILE_SIZE = 18
_TILE_HALO = 1
_MAX_SLIDE_TILE_SIZE = 64
_MIN_SLIDE_HALO = 2

_CELL_SIZE = INPUT_ALIGNMENT // OUTPUT_STRIDE
_SLIDE_SAMPLE_SIZE = 768
_SLIDE_SAMPLE_COUNT = 16


@dataclass(frozen=True, eq=False)
class PlanePrediction:
    """The ``(Y, X, outputs)`` `values` of a plane of `shape`, and its finite pixels (None if all are)."""

    values: Array
    shape: Shape
    valid_mask: Mask | None


class UNet(Step):
    """An ensemble of U-Net decoders on frozen encoders.

    Attributes
    ----------
    encoders
        The revision of each encoder's weights, in the order of their features. Empty without encoders.
    class_values
        The label of each output class.
    class_gains
        The factor for each class's probability, which makes up for decoders that never saw the class.
    decoding
        None unless the task is "instances".
    joining
        None unless the model was trained on objects that extend across planes.
    fixed_stretch
        The contrast stretch of all tiles of a slide. None measures each image.
    weights
        A base64-encoded safetensors file with `decoder_count` decoders.
    """

    key: ClassVar[str] = "UNET"

    kind: Literal["unet"] = "unet"
    output_task: Task
    network_input: NetworkInput
    encoders: dict[EncoderName, str]
    class_values: tuple[int, ...] = Field(min_length=2, max_length=256)
    class_gains: tuple[float, ...]
    class_names: dict[int, str] = Field(default_factory=dict)
    class_colors: dict[int, Color] = Field(default_factory=dict)
    decoding: ObjectDecoding | None = None
    joining: PlaneJoining | None = None
    fixed_stretch: InputNormalization | None = Field(default=None, exclude_if=lambda stretch: stretch is None)
    decoder_count: int = Field(ge=1, le=16)
    weights: str = Field(repr=False)

    @field_validator("weights")
    @classmethod
    def _validate_weights(cls, weights: str) -> str:
        try:
            base64.b64decode(weights, validate=True)
        except binascii.Error, ValueError:
            raise make_corrupt_model_error("its weights are not base64-encoded") from None
        return weights

    @model_validator(mode="after")
    def _validate_outputs(self) -> Self:
        has_classes = self.output_task == "classes" or self.class_values == (0, 1)
        has_decoding = (self.decoding is not None) == (self.output_task == "instances")
        if not has_classes or not has_decoding or len(self.class_gains) != len(self.class_values):
            raise make_corrupt_model_error(f"its outputs do not match the task {self.output_task!r}")
        for name, revision in self.encoders.items():
            if revision != CHECKPOINTS[name].revision:
                raise make_corrupt_model_error(f"it names the unknown revision {revision!r} of {name}")
        return self

    @property
    def task(self) -> Task:
        return self.output_task

    @property
    def channel(self) -> Channel:
        return self.network_input.normalization.channel

    @property
    def as_volume(self) -> bool:
        return self.joining is not None

    @property
    def needs_splitting(self) -> bool:
        return self.output_task == "binary"

    @property
    def format_version(self) -> int:
        return 2

    @property
    def seconds_per_megapixel(self) -> float:
        return (1 + 3 * len(self.encoders)) / self._scale**2

    @property
    def prediction_pixel_size(self) -> float:
        """The width of a pixel of the prediction, in image pixels."""
        return OUTPUT_STRIDE * self._scale

    @property
    def _scale(self) -> float:
        return self.network_input.normalization.scale

    def describe(self) -> str:
        titles = " and ".join(CHECKPOINTS[name].title for name in self.encoders)
        outputs = {
            "binary": "a foreground",
            "instances": "objects",
            "classes": f"{len(self.class_values)} classes",
        }
        return (
            f"A U-Net {f'on {titles} features' if titles else 'without pretrained encoders'}, "
            f"trained to segment {outputs[self.output_task]}."
        )

    def rescale(self, factor: float) -> Self:
        scale = max(round(self._scale * factor / SCALE_STEP), 1) * SCALE_STEP
        normalization = self.network_input.normalization.replace(scale=scale)
        return self.replace(network_input=self.network_input.replace(normalization=normalization))

    def plan_tiling(self, samples: TileSampler) -> TilingPlan:
        """Return a plan whose model stretches the contrast of all tiles of a slide alike."""
        windows = samples.read_windows(_SLIDE_SAMPLE_SIZE, _SLIDE_SAMPLE_COUNT)
        model = self.replace(fixed_stretch=self.network_input.measure_stretch(list(map(as_image, windows))))
        alignment = round(INPUT_ALIGNMENT * self._scale)
        object_size = math.sqrt(self.decoding.typical_area) / _CELL_SIZE if self.decoding else 0
        halo = max(_MIN_SLIDE_HALO, math.ceil(2 * object_size))
        tile_size = max(min(samples.tile_size // alignment, _MAX_SLIDE_TILE_SIZE), 4 * halo)
        return TilingPlan(model, tile_size=tile_size * alignment, halo=halo * alignment, alignment=alignment)

    def predict(self, image: Image, cache: FeatureCache | None = None) -> LabelImage:
        """Return the labels of `image`. Non-finite pixels get 0."""
        require_deep_extra("UNET")
        image = as_image(image)

        def label_plane(plane: Image, stretch: InputNormalization) -> Array:
            return self.convert_prediction(self.predict_plane(plane, stretch))

        def label_subimage(planes: list[Image]) -> list[Array]:
            stretch = self.fixed_stretch or self.network_input.measure_stretch(planes)
            return map_parallel(lambda plane: label_plane(plane, stretch), planes)

        subimages = map_parallel(label_subimage, iter_plane_groups(image, as_volume=self.as_volume))
        return self.assemble_labels([plane for planes in subimages for plane in planes], image)

    def predict_plane(
        self, plane: Image, stretch: InputNormalization, decoder_map: Array | None = None
    ) -> PlanePrediction:
        """Return the mean prediction of all decoders, computed in tiles.

        `decoder_map` instead names one decoder for each pixel of the prediction, or -1 if any will do. Tiles
        that have only -1 stay zero.
        """
        from ..torch_runtime import get_device
        from .network import build_ensemble, compute_encoder_features

        class_count, has_instances = len(self.class_values), self.decoding is not None
        encoders, shape = tuple(self.encoders), plane.spatial_shape
        ensemble = build_ensemble(
            self.weights,
            encoders,
            stretch.channel_count,
            class_count,
            self.decoder_count,
            has_instances,
            get_device(),
        )
        prediction_shape = self.get_prediction_shape(shape)
        values = np.zeros((*prediction_shape, class_count + OBJECT_TARGET_COUNT * has_instances), np.float32)
        valid_mask = np.ones(shape, bool)

        def fill_tile(tile: PaddedTile) -> None:
            core, padded = (window.scale(_CELL_SIZE) for window in tile)
            members = list(range(self.decoder_count))
            if decoder_map is not None:
                members = [member for member in members if (decoder_map[core.slices] == member).any()]
            if not members:
                return
            window = tile.padded.scale(round(INPUT_ALIGNMENT * self._scale)).intersect(
                PixelWindow.from_shape(shape)
            )
            pixels, tile_valid_mask = read_window(plane, window, stretch)
            if tile_valid_mask is not None:
                valid_mask[window.slices][~tile_valid_mask] = False
            padding = [(0, -size % INPUT_ALIGNMENT) for size in pixels.shape[:2]]
            pixels = np.pad(pixels, [*padding, (0, 0)], constant_values=PADDING_VALUE)
            with reserve_idle_threads() as thread_count:
                features = compute_encoder_features(
                    self.network_input.convert_to_rgb(pixels), encoders, thread_count
                )
            outputs = np.stack(ensemble.predict_members(pixels, features, class_count, members))
            outputs = outputs[:, *core.get_relative_slices(padded)]
            if decoder_map is None:
                values[core.slices] = outputs.mean(axis=0)
                values[*core.slices, :class_count] *= self.class_gains
            else:
                indices = np.searchsorted(members, decoder_map[core.slices])
                values[core.slices] = np.take_along_axis(outputs, indices[None, ..., None], axis=0)[0]

        cell_shape = tuple(size // _CELL_SIZE for size in prediction_shape)
        map_parallel(fill_tile, list_balanced_tiles(cell_shape, _MAX_TILE_SIZE, _TILE_HALO))
        height, width = (math.ceil(size / self.prediction_pixel_size) for size in shape)
        values = np.ascontiguousarray(values[:height, :width])
        return PlanePrediction(values, shape, None if valid_mask.all() else valid_mask)

    def get_prediction_shape(self, shape: Shape) -> Shape:
        """Return the shape of a `decoder_map` for a plane of `shape`, which includes the padding."""
        return tuple(_CELL_SIZE * math.ceil(size / (INPUT_ALIGNMENT * self._scale)) for size in shape)

    def convert_prediction(self, prediction: PlanePrediction) -> Array:
        """Return the labels of one plane at the image's resolution."""
        if self.decoding:
            labels = decode_objects(
                prediction.values, self.decoding, self.prediction_pixel_size, prediction.shape
            )
        else:
            dtype = np.result_type(*map(np.min_scalar_type, self.class_values))
            class_values = np.array(self.class_values, bool if self.output_task == "binary" else dtype)
            probabilities = np.moveaxis(prediction.values, -1, 0)
            labels = class_values[
                find_likeliest_classes(probabilities, self.prediction_pixel_size, prediction.shape)
            ]
        return labels if prediction.valid_mask is None else labels * prediction.valid_mask

    def assemble_labels(self, planes: Sequence[Array], image: Image) -> LabelImage:
        """Stack the labels of all `planes` of `image`, and join the objects of each volume."""
        parts = list(planes)
        if self.decoding and is_volume(image, as_volume=self.as_volume):
            depth, joining = image.spatial_shape[-3], self.joining or PlaneJoining()
            parts = [
                joining.join_planes(
                    stack_labels(planes[start : start + depth], (depth,), "instances"),
                    image.spacing,
                    self.prediction_pixel_size,
                    self.decoding.typical_area,
                )
                for start in range(0, len(planes), depth)
            ]
        labels = stack_labels(parts, image.spatial_shape[: -parts[0].ndim], self.output_task)
        label_image = LabelImage.from_image(labels, self.output_task, image, class_names=self.class_names)
        return replace(label_image, class_colors=self.class_colors)


def iter_plane_groups(image: Image, *, as_volume: bool) -> Iterator[list[Image]]:
    """Yield the planes that share a contrast stretch: those of each volume, or else each plane alone."""
    for index in np.ndindex(get_independent_shape(image, as_volume=as_volume)):
        subimage = image.get_subimage(index)
        yield [subimage.get_subimage(depth) for depth in np.ndindex(subimage.spatial_shape[:-2])]
