"""Fitting UNET: one decoder per fold, their held-out predictions, and the choice of the object decoding."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from operator import attrgetter
from threading import Lock

import cv2
import numpy as np

from ..._utils.errors import InputError
from ..._utils.parallel import map_parallel
from ..._utils.types import Array
from ...image.image import Image, as_image, has_depth_axis
from ...image.label_image import LabelImage
from ...methods.stacks import get_independent_shape, is_volume
from ...metrics.objects import ObjectMatching
from ...metrics.partition import ContingencyTable
from ...options import Channel, Task
from ..cross_validation import FoldAssignment, assign_folds
from ..dataset import (
    ClassTable,
    TrainingExample,
    extract_annotated_planes,
    extract_class_planes,
    validate_ground_truths,
)
from ..encoders import load_backbone
from ..normalization import InputNormalization
from ..pretrained_weights import CHECKPOINTS, EncoderName, require_deep_extra
from .inputs import NetworkInput
from .model import PlanePrediction, UNet, iter_plane_groups
from .objects import OBJECT_TARGET_COUNT, ObjectCandidates, ObjectDecoding, split_into_components
from .views import (
    MIN_MEASURED_AREA,
    OUTPUT_STRIDE,
    TargetPlane,
    TrainingView,
    choose_class_scale,
    choose_instance_scale,
    choose_view_centers,
    choose_view_size,
    make_view,
)
from .volumes import PlaneJoining

MAX_UNET_THREADS = 4
"""More threads would add to the peak memory, but not speed up the training of four decoders."""

_ENCODER_NAMES: tuple[EncoderName, ...] = ("sam2", "dinov2")
_DECODER_COUNT = 4
_STEP_COUNT = 600
_CROP_SIZE = 128
_VIEW_PIXEL_COUNT = 24 * 448**2
_MAX_VIEW_VALUES = 200_000_000  # pixels times channels
_FULL_EFFORT_AREA = 300_000  # annotated working pixels; less needs fewer views and steps
_MIN_EFFORT = 0.25
_MAX_SELECTION_PLANES = 24
_MAX_SELECTION_AREA = 12_000_000
_MIN_SELECTION_GAIN = 0.005  # in object F1
_DECODING_GRID = {
    "smoothing": (0.06, 0.0),
    "max_merged_boundary": (0.0, 0.1, 0.2),
    "min_area_fraction": (0.03, 0.1, 0.2, 0.3),
    "min_flow": (0.0, 0.3, 0.4, 0.5, 0.6, 0.7),
}
_STAGE_WEIGHTS = {"encode": 0.15, "train": 0.7, "predict": 0.15}


@dataclass(frozen=True, eq=False)
class UNetFit:
    """The fields of a `FitResult`. The keys of `models_by_group` are those of `AnnotatedPlane.group`."""

    model: UNet
    held_out_labels: tuple[LabelImage, ...]
    note: str
    models_by_group: Mapping[Hashable, UNet]


def fit_unet(
    examples: Sequence[TrainingExample],
    task: Task,
    channel: Channel,
    *,
    cross_validate: bool,
    progress: Callable[[float], None],
) -> UNetFit:
    """Train one decoder per fold. The model is their ensemble. `progress` gets fractions, from any thread."""
    require_deep_extra("UNET")
    dataset = _UNetDataset(examples, task, channel)
    encoders, encoder_notes = _load_available_encoders()
    counter = _ProgressCounter(progress)
    model, fold_weights = _train_ensemble(dataset, encoders, counter)
    planes = dataset.planes
    selection_planes = (
        planes[
            :: math.ceil(max(len(planes) / _MAX_SELECTION_PLANES, dataset.working_area / _MAX_SELECTION_AREA))
        ]
        if model.decoding
        else []
    )
    report_plane = counter.start_stage("predict", len(planes if cross_validate else selection_planes))

    def predict_held_out(plane: TargetPlane) -> PlanePrediction:
        prediction = model.predict_plane(
            plane.image, dataset.stretches[plane], _make_decoder_map(plane, model)
        )
        report_plane()
        return prediction

    predictions = dict(zip(selection_planes, map_parallel(predict_held_out, selection_planes), strict=True))
    decodings = _choose_decodings(model, predictions, dataset.folds.fold_count)
    final_model = model.replace(decoding=decodings[None])
    if model.decoding and model.joining:  # the held-out labels keep the default, as objects span folds
        geometry = model.prediction_pixel_size, model.decoding.typical_area
        final_model = final_model.replace(joining=model.joining.fit_neck_ratio(dataset.volumes, *geometry))
    note = " ".join([*dataset.describe_validation(cross_validate=cross_validate), *encoder_notes])
    if not cross_validate:
        return UNetFit(final_model, (), note, {})
    fold_models = [
        model.replace(
            weights=weights,
            decoder_count=1,
            class_gains=[1] * len(model.class_gains),
            decoding=decodings[fold],
        )
        for fold, weights in enumerate(fold_weights)
    ]

    def label_held_out(plane: TargetPlane) -> Array:
        # A plane with several folds keeps the default decoding, which was fitted to none of them.
        decoding_model = fold_models[plane.fold_indices[0]] if len(plane.fold_indices) == 1 else model
        prediction = predictions.pop(plane) if plane in predictions else predict_held_out(plane)
        return decoding_model.convert_prediction(prediction)

    plane_labels = dict(zip(planes, map_parallel(label_held_out, planes), strict=True))
    return UNetFit(
        final_model,
        tuple(_assemble_example(model, dataset, index, plane_labels) for index in range(len(examples))),
        note,
        {group: fold_models[fold] for group, fold in dataset.folds.fold_by_group.items()},
    )


class _UNetDataset:
    """The annotated `planes` of the examples for one task, with their folds, scale and contrast stretches."""

    def __init__(self, examples: Sequence[TrainingExample], task: Task, channel: Channel) -> None:
        self.task, self.has_instances = task, task == "instances"
        self.images = [as_image(example.image) for example in examples]
        self.ground_truths = [example.ground_truth for example in examples]
        self.class_table = ClassTable(values=(0, 1))
        self.planes, self.folds = self._extract_planes(examples)
        self.volumes = [
            volume
            for image, ground_truth in zip(self.images, self.ground_truths, strict=True)
            if self.has_instances
            for volume in _list_annotated_volumes(image, ground_truth)
        ]
        self.as_volume = bool(self.volumes)
        self.scale = (
            choose_instance_scale(self.planes)
            if self.has_instances
            else choose_class_scale(self.planes, len(self.class_table.values))
        )
        self.working_area = (
            sum(np.count_nonzero(plane.fold_map >= 0) for plane in self.planes) / self.scale**2
        )
        groups = {self._get_group_index(plane): plane for plane in self.planes}
        group_planes = [
            next(iter_plane_groups(self.images[index[0]].get_subimage(index[1:]), as_volume=self.as_volume))
            for index in groups
        ]
        normalization = InputNormalization.from_planes([plane.image for plane in self.planes], channel)
        self.network_input = NetworkInput.from_images(group_planes, normalization.replace(scale=self.scale))
        stretches = dict(
            zip(groups, map_parallel(self.network_input.measure_stretch, group_planes), strict=True)
        )
        self.stretches = {plane: stretches[self._get_group_index(plane)] for plane in self.planes}

    def _get_group_index(self, plane: TargetPlane) -> tuple[int, ...]:
        """Return the index of the example and, within it, of the volume or plane that `plane` belongs to."""
        in_volume = is_volume(self.images[plane.example_index], as_volume=self.as_volume)
        return plane.example_index, *plane.plane_index[: -1 if in_volume else None]

    def _extract_planes(
        self, examples: Sequence[TrainingExample]
    ) -> tuple[list[TargetPlane], FoldAssignment]:
        if self.task == "classes":
            sources, self.class_table = extract_class_planes(examples)
        else:
            sources = extract_annotated_planes(examples)
        regions = [
            np.ones(source.foreground.shape, bool) if source.region is None else source.region
            for source in sources
        ]
        foregrounds = [source.foreground for source in sources]
        labels = [source.labels.view(np.uint8) for source in sources]
        if self.has_instances:
            labels = [
                self.ground_truths[source.example_index].labels[source.plane_index] for source in sources
            ]
            labels = [
                split_into_components(values * region) for values, region in zip(labels, regions, strict=True)
            ]
            # The borders between objects stand in for the background, which a monolayer lacks.
            foregrounds = [(values > 0) & (values == np.roll(values, 1, axis=1)) for values in labels]
        validate_ground_truths(
            [replace(source, foreground=mask) for source, mask in zip(sources, foregrounds, strict=True)]
        )
        folds = assign_folds(
            labels if self.task == "classes" else foregrounds,
            regions,
            [source.group for source in sources],
            [source.example_index for source in sources],
        )
        planes = [
            TargetPlane(source.image, values, fold_map, source.example_index, source.plane_index)
            for source, values, fold_map in zip(sources, labels, folds.fold_maps, strict=True)
        ]
        return planes, folds

    def describe_validation(self, *, cross_validate: bool) -> list[str]:
        """Return the notes on the folds, and on classes that cannot be predicted or scored."""
        notes = [self.folds.note] * cross_validate + self.class_table.describe_missing_classes()
        if cross_validate and self.task == "classes":
            labels = [plane.labels for plane in self.planes]
            notes += self.class_table.describe_single_fold_classes(labels, self.folds.fold_maps)
        return notes

    def make_views(self, effort: float) -> list[TrainingView]:
        """Return equally many views of each example. They depend on no other example's labels."""
        size = choose_view_size(self.planes, self.scale)
        example_indices = sorted({plane.example_index for plane in self.planes})
        pixel_count = min(effort**2 * _VIEW_PIXEL_COUNT, _MAX_VIEW_VALUES / len(self.network_input.contrasts))
        view_count = math.ceil(pixel_count / size**2 / len(example_indices))
        centers = [
            center
            for index in example_indices
            for center in choose_view_centers(
                [plane for plane in self.planes if plane.example_index == index],
                max(view_count, math.ceil(2 * _DECODER_COUNT / len(example_indices))),
                np.random.default_rng([0, index]),
                has_instances=self.has_instances,
            )
        ]

        def make_indexed_view(index: int) -> TrainingView:
            (plane, center), rng = centers[index], np.random.default_rng([1, index])
            return make_view(
                plane, center, self.stretches[plane], size, rng, has_instances=self.has_instances
            )

        return map_parallel(make_indexed_view, range(len(centers)))

    def measure_typical_area(self) -> float:
        """Return the median area of the annotated objects, in pixels of the prediction."""
        areas = np.concatenate([np.bincount(plane.labels.ravel())[1:] for plane in self.planes])
        # Stray pixels of a drawing are components too, and may outnumber the objects.
        areas = areas[areas >= min(MIN_MEASURED_AREA, areas.max())]
        return min(float(np.median(areas)) / (OUTPUT_STRIDE * self.scale) ** 2, 1e6)


def _list_annotated_volumes(image: Image, ground_truth: LabelImage) -> list[LabelImage]:
    """Return the volumes in which much of the foreground continues with the same label in the next plane."""
    if not has_depth_axis(image.axes[-3:]):
        return []
    volumes = []
    for index in np.ndindex(get_independent_shape(image, as_volume=True)):
        labels = ground_truth.labels[index]
        if 3 * np.count_nonzero((labels[1:] == labels[:-1]) & (labels[1:] != 0)) > np.count_nonzero(labels):
            volumes.append(LabelImage(labels, "instances", spacing=image.spacing or ground_truth.spacing))
    return volumes


class _ProgressCounter:
    """Sums the completed work of all stages, from any thread, and reports it as a fraction."""

    def __init__(self, progress: Callable[[float], None]) -> None:
        self._progress, self._fraction, self._lock = progress, 0.0, Lock()

    def start_stage(self, stage: str, item_count: int) -> Callable[[], None]:
        """Return the function to call after each of the `item_count` items of `stage`."""

        def report_item() -> None:
            with self._lock:
                previous_percent = int(100 * self._fraction)
                self._fraction += _STAGE_WEIGHTS[stage] / item_count
                if int(100 * self._fraction) > previous_percent:
                    self._progress(self._fraction)

        return report_item


def _load_available_encoders() -> tuple[list[EncoderName], list[str]]:
    """Return the encoders whose weights load, and a note for each of the others."""
    encoders, notes = [], []
    for name in _ENCODER_NAMES:
        try:
            load_backbone(name)
            encoders.append(name)
        except InputError as error:
            notes.append(f"It was trained without {CHECKPOINTS[name].title}, so it is less accurate. {error}")
    return encoders, notes


def _train_ensemble(
    dataset: _UNetDataset, encoders: list[EncoderName], counter: _ProgressCounter
) -> tuple[UNet, list[str]]:
    """Return the ensemble with the default decoding, and the weights of each fold's decoder alone."""
    from ..torch_runtime import torch_scope
    from .network import Decoder, DecoderEnsemble
    from .training import EncodedViews, train_decoder

    effort = float(np.clip(math.sqrt(dataset.working_area / _FULL_EFFORT_AREA), _MIN_EFFORT, 1))
    class_count, fold_count = len(dataset.class_table.values), dataset.folds.fold_count
    raw_views = dataset.make_views(effort)
    views = EncodedViews.from_views(
        raw_views, dataset.network_input, encoders, counter.start_stage("encode", len(raw_views))
    )
    del raw_views
    # With fewer folds than decoders, the remaining decoders train on everything.
    held_out_folds = [*range(fold_count), *[None] * (_DECODER_COUNT - fold_count)]
    step_count = math.ceil(effort * _STEP_COUNT)
    report_step = counter.start_stage("train", step_count * len(held_out_folds))

    def train_member(index: int) -> Decoder:
        with torch_scope():
            output_count = class_count + OBJECT_TARGET_COUNT * dataset.has_instances
            decoder = Decoder(views.pixels.shape[-1], output_count, encoders).initialize_weights(index)
        return train_decoder(
            decoder, views, held_out_folds[index], step_count, _CROP_SIZE, index, report_step
        )

    decoders = map_parallel(train_member, range(len(held_out_folds)))
    with torch_scope():
        weights = DecoderEnsemble(views.projection, decoders).encode_weights()
        fold_weights = [
            DecoderEnsemble(views.projection, [decoder]).encode_weights() for decoder in decoders[:fold_count]
        ]
        seen_classes = [views.select_classes(fold).cpu().unique().tolist() for fold in held_out_folds]
    model = UNet(
        output_task=dataset.task,
        network_input=dataset.network_input,
        encoders={name: CHECKPOINTS[name].revision for name in encoders},
        class_values=dataset.class_table.values,
        class_gains=tuple(
            len(decoders) / max(sum(index in seen for seen in seen_classes), 1)
            for index in range(class_count)
        ),
        class_names=dataset.class_table.names,
        class_colors=dataset.class_table.colors,
        decoding=ObjectDecoding(typical_area=dataset.measure_typical_area())
        if dataset.has_instances
        else None,
        joining=PlaneJoining.from_volumes(dataset.volumes, OUTPUT_STRIDE * dataset.scale)
        if dataset.volumes
        else None,
        decoder_count=len(decoders),
        weights=weights,
    )
    return model, fold_weights


def _sample_on_prediction_grid(values: Array, pixel_size: float, shape: tuple[int, ...]) -> Array:
    indices = (
        ((np.arange(size) + 0.5) * pixel_size).astype(int).clip(max=limit - 1)
        for size, limit in zip(shape[:2], values.shape, strict=True)
    )
    return values[np.ix_(*indices)]


def _make_decoder_map(plane: TargetPlane, model: UNet) -> Array:
    """Return the fold of each pixel of the prediction. Thin annotations are widened to be sampled."""
    footprint = np.ones((2 * math.ceil(model.prediction_pixel_size) + 1,) * 2, np.uint8)
    widened = cv2.dilate((plane.fold_map + 1).view(np.uint8), footprint).view(np.int8) - 1
    return _sample_on_prediction_grid(
        np.where(plane.fold_map >= 0, plane.fold_map, widened),
        model.prediction_pixel_size,
        model.get_prediction_shape(plane.labels.shape),
    )


def _choose_decodings(
    model: UNet, predictions: Mapping[TargetPlane, PlanePrediction], fold_count: int
) -> dict[int | None, ObjectDecoding | None]:
    """Return for each fold the decoding that is best on the other folds, and for None the best on all."""
    if (default := model.decoding) is None:
        return dict.fromkeys([*range(fold_count), None])
    decodings = [default] + [
        default.replace(**dict(zip(_DECODING_GRID, values, strict=True)))
        for values in product(*_DECODING_GRID.values())
    ]
    terms = map_parallel(
        lambda plane: _compute_f1_terms(plane, predictions[plane], decodings, model.prediction_pixel_size),
        predictions,
    )

    def choose_decoding(held_out_fold: int | None) -> ObjectDecoding:
        numerators, denominators = sum(
            (
                values
                for plane, values in zip(predictions, terms, strict=True)
                if held_out_fold not in plane.fold_indices
            ),
            np.zeros((2, len(decodings))),
        )
        scores = numerators / np.maximum(denominators, 1e-9)
        scores[0] += _MIN_SELECTION_GAIN
        return decodings[scores.argmax()]

    return {fold: choose_decoding(fold) for fold in (*range(fold_count), None)}


def _compute_f1_terms(
    plane: TargetPlane, prediction: PlanePrediction, decodings: Sequence[ObjectDecoding], pixel_size: float
) -> Array:
    """Return each decoding's numerator and denominator of object F1, scaled so that planes count alike."""
    ground_truth, fold_map = (
        _sample_on_prediction_grid(values, pixel_size, prediction.values.shape)
        for values in (plane.labels, plane.fold_map)
    )
    terms = []
    for _, same_smoothing in groupby(decodings, attrgetter("smoothing")):
        group = list(same_smoothing)
        unmerged = ObjectCandidates.from_prediction(prediction.values, group[0])
        for boundary, same_merging in groupby(group, attrgetter("max_merged_boundary")):
            candidates = unmerged.merge_touching(boundary)
            table = ContingencyTable.from_labels(ground_truth, candidates.labels * (fold_map >= 0))
            matching = ObjectMatching(table, 0.5)
            matched_labels = table.predicted_labels[matching.columns[matching.ious > 0.5]]
            for is_kept in map(candidates.select_objects, same_merging):
                object_count = is_kept[table.predicted_labels].sum() + matching.true_count
                terms.append(
                    np.divide((2 * is_kept[matched_labels].sum(), object_count), matching.true_count + 5)
                )
    return np.transpose(terms)


def _assemble_example(
    model: UNet, dataset: _UNetDataset, example_index: int, plane_labels: Mapping[TargetPlane, Array]
) -> LabelImage:
    """Return the held-out labels of one example, with 0 outside its region."""
    image, dtype = dataset.images[example_index], next(iter(plane_labels.values())).dtype
    planes = dict.fromkeys(np.ndindex(image.spatial_shape[:-2]), np.zeros(image.spatial_shape[-2:], dtype))
    for plane, labels in plane_labels.items():
        if plane.example_index == example_index:
            planes[plane.plane_index] = labels * (plane.fold_map >= 0)
    return model.assemble_labels(list(planes.values()), image)
