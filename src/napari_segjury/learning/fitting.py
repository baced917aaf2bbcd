"""Fitting models to examples, with a held-out prediction for every example."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from .._utils.errors import InputError, look_up_name
from .._utils.parallel import OnceCache, get_cpu_count, map_parallel, map_unordered
from .._utils.types import Array
from ..image.image import as_image
from ..image.label_image import LabelImage
from ..methods.registry import TRAINED_SPECS, select_methods
from ..options import Channel, Task
from .array_ops import upsample_labels
from .base_model import FoldModels
from .dataset import TrainingExample, make_group_key
from .features import can_overfit_discriminant
from .models import MODEL_CLASSES, TrainedModel
from .multiclass_classifier import MulticlassClassifier
from .training_set import TrainingPlane, TrainingSet, build_training_set
from .two_stage import TwoStageClassifier
from .unet.fitting import MAX_UNET_THREADS, fit_unet
from .unet.model import UNet

_UNET_PROGRESS_STEPS = 100

_FitFunction = Callable[[TrainingSet], FoldModels[Any]]


@dataclass(frozen=True, eq=False)
class FitResult:
    """The result of fitting one model class.

    Attributes
    ----------
    model
        The model trained on all examples, or None if there is a `failure`.
    held_out_labels
        Per example, the cross-validated prediction: each pixel comes from the model that was trained without
        its fold. It has the kind that `model` predicts, and is background outside the example's region.
    failure
        The message of the `InputError` that prevented training.
    note
        A sentence for the user that states what was held out.
    """

    model: TrainedModel | None
    held_out_labels: tuple[LabelImage, ...] = ()
    failure: str = ""
    note: str = ""
    _models_by_held_out_group: Mapping[Hashable, TrainedModel] = field(default_factory=dict, repr=False)

    def get_held_out_model(self, group: Hashable) -> TrainedModel:
        """Return the model trained without `group`, or `model` if that group was not held out as a unit."""
        if self.model is None:
            raise InputError(self.failure)
        return self._models_by_held_out_group.get(make_group_key(group), self.model)


def fit_learners(
    examples: Sequence[TrainingExample],
    keys: Iterable[str] | None = None,
    *,
    task: Task = "binary",
    channel: Channel = None,
    cross_validate: bool = True,
    workers: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> dict[str, FitResult]:
    """Fit and cross-validate the model of each key. The result is deterministic.

    Parameters
    ----------
    keys
        None selects the models that compete in `task` by default.
    task
        What the predictions are used for. A model whose spec lacks the task gets a `FitResult.failure`, like
        any model that cannot be fitted to `examples`.
    channel
        The input channels. None uses all channels of the images.
    cross_validate
        If false, each result has the same `FitResult.model`, but no held-out labels or held-out models.
    workers
        The maximum number of models that are fitted concurrently.
    progress
        Called with the number of finished steps and the total, possibly from another thread. UNET counts as
        a hundred steps, and every other model as one.
    """
    if keys is None:
        keys = select_methods("trained", task=task, include_trained=True)
    specs = {spec.key: spec for spec in (look_up_name("model", key, TRAINED_SPECS) for key in keys)}
    report_progress = progress or (lambda finished_count, total_count: None)
    cache, results = OnceCache(), dict[str, FitResult]()
    step_counts = {key: _UNET_PROGRESS_STEPS if key == UNet.key else 1 for key in specs}

    def report_steps(unet_fraction: float = 0.0) -> None:
        finished_count = sum(map(step_counts.__getitem__, results))
        unet_count = int(unet_fraction * (_UNET_PROGRESS_STEPS - 1))
        report_progress(finished_count + unet_count, sum(step_counts.values()))

    def fit_model(key: str) -> tuple[str, FitResult]:
        if task not in specs[key].tasks:
            return key, FitResult(None, failure=f"{specs[key].title} does not support the task {task!r}.")
        try:
            model_class = MODEL_CLASSES[key]
            if issubclass(model_class, UNet):
                fit = fit_unet(examples, task, channel, cross_validate=cross_validate, progress=report_steps)
                return key, FitResult(fit.model, fit.held_out_labels, "", fit.note, fit.models_by_group)
            model_class.check_requirements()
            training_set = cache.get_or_compute(
                "training set",
                lambda: build_training_set(examples, channel, task, cross_validate=cross_validate),
            )
            fit_folds: _FitFunction = model_class.fit
            if issubclass(model_class, TwoStageClassifier):
                if task == "classes":
                    fit_folds = partial(MulticlassClassifier.fit, model_class.coarse_stage_class)
                if cross_validate and can_overfit_discriminant(training_set):
                    fit_folds = partial(_fit_folds_separately, fit_folds, examples, task)
            return key, _build_fit_result(fit_folds(training_set), training_set, examples)
        except InputError as error:
            return key, FitResult(None, failure=error.message)

    report_steps()
    # The encoder releases the GIL for long periods, so starting it first overlaps it with the other models.
    slowest_first = [key for key in reversed(list(MODEL_CLASSES)) if key in specs and key != UNet.key]
    # UNET runs alone: its few long jobs would finish unevenly if some had to wait for a core.
    unet_workers = min(workers or get_cpu_count(), MAX_UNET_THREADS)
    for batch, thread_count in ((slowest_first, workers), (specs.keys() & {UNet.key}, unet_workers)):
        finished = map_unordered(fit_model, batch, workers=thread_count)
        with threadpool_limits(1, user_api="blas"), closing(finished):
            for key, result in finished:
                results[key] = result
                report_steps()
    return {key: results[key] for key in specs}


def _fit_folds_separately(
    fit: _FitFunction, examples: Sequence[TrainingExample], task: Task, training_set: TrainingSet
) -> FoldModels[Any]:
    """Train each fold's model on its own features, which takes about four times as long as sharing them."""

    def fit_without_fold(fold: int) -> Any:
        regions = [np.zeros(example.ground_truth.labels.shape, bool) for example in examples]
        for plane in training_set.planes:
            fold_map = _get_source_fold_map(plane, training_set)
            regions[plane.source.example_index][plane.source.plane_index] = (fold_map >= 0) & (
                fold_map != fold
            )
        subset = [
            replace(example, ground_truth=replace(example.ground_truth, region=region))
            for example, region in zip(examples, regions, strict=True)
        ]
        channel = training_set.normalization.channel
        return fit(build_training_set(subset, channel, task, cross_validate=False)).models[None]

    models: dict[int | None, Any] = {fold: fit_without_fold(fold) for fold in range(training_set.fold_count)}
    held_out_labels = training_set.predict_per_fold(
        lambda plane, fold: models[fold].predict(plane.source.image).labels
    )
    models[None] = fit(replace(training_set, cross_validate=False)).models[None]
    return FoldModels(models, held_out_labels)


def _get_source_fold_map(plane: TrainingPlane, training_set: TrainingSet) -> Array:
    """Return the fold of each image pixel of `plane`, or -1 where it is not annotated."""
    fold_map = upsample_labels(plane.fold_map, training_set.normalization.scale, plane.source_shape)
    return fold_map if plane.annotated_mask is None else np.where(plane.annotated_mask, fold_map, -1)


def _build_fit_result(
    fold_models: FoldModels[Any], training_set: TrainingSet, examples: Sequence[TrainingExample]
) -> FitResult:
    """Assemble the held-out labels of all planes and folds into one `LabelImage` per example."""
    models = fold_models.models
    if not training_set.cross_validate:
        return FitResult(models[None], note=training_set.note)
    dtype = np.result_type(*{labels.dtype for labels in fold_models.held_out_labels.values()})
    arrays = [np.zeros(example.ground_truth.labels.shape, dtype) for example in examples]

    def fill_plane(plane: TrainingPlane) -> None:
        labels = arrays[plane.source.example_index][plane.source.plane_index]
        fold_map = _get_source_fold_map(plane, training_set)
        for fold in plane.fold_indices:
            labels += fold_models.held_out_labels[plane, fold] * (fold_map == fold)

    map_parallel(fill_plane, training_set.planes)
    return FitResult(
        model=models[None],
        held_out_labels=tuple(
            models[None].make_label_image(labels, as_image(example.image))
            for labels, example in zip(arrays, examples, strict=True)
        ),
        note=training_set.note,
        _models_by_held_out_group={group: models[fold] for group, fold in training_set.fold_by_group.items()},
    )
