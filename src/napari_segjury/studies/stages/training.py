"""Training models on a bounded subset of the samples, and predicting every sample with a held-out model."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from ..._utils.errors import InputError
from ..._utils.parallel import map_parallel
from ...learning.dataset import MAX_TRAINING_EXAMPLES, TrainingExample
from ...learning.fitting import FitResult, fit_learners
from ...learning.models import TrainedModel
from ...learning.pretrained_weights import has_local_weights
from ...learning.unet.model import UNet
from ...options import Channel, Task
from ...recipe.channels import ChannelNames
from ...recipe.tasks import get_default_splitting
from ..cache import Records, compute_key, decode_metadata, encode_failure, encode_labels, encode_record
from ..context import StudyContext, interleave_folds
from ..inspection import SampleMetadata
from .predictions import compute_failure_key

_MAX_TRAINING_PIXELS = 64e6
_CHANNELS_PER_PIXEL = 4  # a pixel with more channels counts proportionally more
_MIN_TRAINING_SAMPLES = 2
# A held-out model predicts further samples for the watershed's fit until it reaches one of these totals.
_TUNING_SAMPLE_COUNT, _TUNING_PIXEL_COUNT = 4, 3e6
_MODEL_ADAPTER: TypeAdapter[TrainedModel] = TypeAdapter(TrainedModel)


@dataclass(frozen=True, eq=False)
class TrainedCandidate:
    """The ``model`` for the recipe, a ``note`` on its validation, and each sample's prediction key.

    ``tuning_keys`` has for each fold the keys, by sample index, of predictions from a model that was trained
    without that fold. For a fold that it lacks, ``prediction_keys`` serve.
    """

    model: TrainedModel
    note: str
    prediction_keys: list[str]
    tuning_keys: dict[int, dict[int, str]]


@dataclass(frozen=True, eq=False)
class PredictionJob:
    """Runs ``models``, given by record key, on one sample. They run in sequence, which bounds memory use."""

    metadata: SampleMetadata
    channels: ChannelNames
    models: dict[str, TrainedModel]

    def run(self) -> Records:
        image, records = self.metadata.load_image(self.channels), {}
        for key, model in self.models.items():
            try:
                records[key] = encode_labels(model.predict(image))
            except InputError as error:  # Missing weights are an `InputError`, not a `MethodFailed`.
                records[compute_failure_key(key)] = encode_failure(error.message)
        return records


def train_candidates(
    context: StudyContext, methods: list[str], task: Task, channel: Channel
) -> tuple[dict[str, TrainedCandidate], dict[str, str]]:
    """Return a candidate for each of ``methods`` that could be fitted, and the others' error messages."""
    trainer = _CandidateTrainer(context, task, channel)
    failures = trainer.fit_models([method for method in methods if not trainer.is_cached(method)])
    fitted_methods = [method for method in methods if method not in failures]
    context.run_jobs("predict", trainer.iter_prediction_jobs(fitted_methods))
    return {method: trainer.load_candidate(method) for method in fitted_methods}, failures


def select_training_samples(samples: list[SampleMetadata], folds: list[int]) -> list[int]:
    """Return sample indices taken round-robin from ``folds``, up to a maximum count and pixel total.

    The result depends on the samples' content, not on their names or order. Within a fold, samples with
    both foreground and background come first. In a class task, the result includes a sample of every class.
    """
    sorted_indices = sorted(
        range(len(samples)),
        key=lambda index: (samples[index].foreground_fraction % 1 == 0, samples[index].pixel_key),
    )
    ordered_indices = interleave_folds(sorted_indices, folds)
    first_by_class: dict[int, int] = {}
    for index in ordered_indices:
        for label in samples[index].classes.labels:
            first_by_class.setdefault(label, index)
    required_indices = set(first_by_class.values())
    ordered_indices.sort(key=lambda index: index not in required_indices)
    selected_indices: list[int] = []
    pixel_count = 0.0
    for index in ordered_indices[:MAX_TRAINING_EXAMPLES]:
        channel_factor = max(1, len(samples[index].profile.channels) / _CHANNELS_PER_PIXEL)
        pixel_count += math.prod(samples[index].spatial_shape) * channel_factor
        if (
            pixel_count <= _MAX_TRAINING_PIXELS
            or len(selected_indices) < _MIN_TRAINING_SAMPLES
            or index in required_indices
        ):
            selected_indices.append(index)
    return selected_indices


class _CandidateTrainer:
    """Selects the training samples of a study, and caches the resulting models and predictions."""

    def __init__(self, context: StudyContext, task: Task, channel: Channel) -> None:
        self._context, self._task, self._channel = context, task, channel
        folds = context.sample_folds
        self._training_indices = select_training_samples(context.samples, folds)
        self._remaining_indices = sorted(set(range(len(folds))) - set(self._training_indices))
        training_folds = list(dict.fromkeys(folds[index] for index in self._training_indices))
        # None marks a sample whose group is absent from training, so that the final model may predict it.
        self._groups = [training_folds.index(fold) if fold in training_folds else None for fold in folds]
        training_set = [(context.samples[index].key, self._groups[index]) for index in self._training_indices]
        self._key = compute_key(training_set, context.channels, channel, task)
        self._has_weights = has_local_weights()

    def is_cached(self, method: str) -> bool:
        model_keys = (self._compute_model_key(method, group) for group in self._get_held_out_groups())
        prediction_keys = (self._compute_prediction_key(method, index) for index in self._training_indices)
        return all(key in self._context.cache for key in (*model_keys, *prediction_keys))

    def fit_models(self, methods: list[str]) -> dict[str, str]:
        """Fit and cache ``methods``. Return the failures, which are not cached: a download may work later."""
        if not methods:
            return {}
        thread_count = self._context.thread_count
        examples = map_parallel(self._load_example, self._training_indices, workers=thread_count)
        results = fit_learners(
            examples,
            methods,
            task=self._task,
            channel=self._channel,
            workers=thread_count,
            progress=self._context.progress.make_stage_callback("fit"),
        )
        self._has_weights = has_local_weights()  # training may have downloaded them
        for method, result in results.items():
            if result.model is not None:
                self._context.cache.update(self._encode_records(method, result, examples))
        return {method: result.failure for method, result in results.items() if result.model is None}

    def iter_prediction_jobs(self, methods: list[str]) -> Iterator[PredictionJob | None]:
        models = {
            (method, group): self._load_model(method, group)
            for method in methods
            for group in {self._groups[index] for index in self._remaining_indices}
        }
        for index, sample in enumerate(self._context.samples):
            pending_models = {
                key: models[method, self._groups[index]]
                for method in methods
                if (key := self._compute_prediction_key(method, index)) not in self._context.cache
            }
            yield PredictionJob(sample, self._context.channels, pending_models) if pending_models else None

    def load_candidate(self, method: str) -> TrainedCandidate:
        cache, sample_count = self._context.cache, len(self._groups)
        metadata = decode_metadata(cache[self._compute_model_key(method, None)])
        note = metadata["note"]
        if self._remaining_indices:
            note += f" They were trained on {len(self._training_indices)} of the {sample_count} images."
        keys = [self._compute_prediction_key(method, index) for index in range(sample_count)]
        tuning_keys = self._find_tuning_keys(method, keys, metadata["model_ids"])
        return TrainedCandidate(self._load_model(method, None), note.strip(), keys, tuning_keys)

    def _find_tuning_keys(
        self, method: str, prediction_keys: list[str], model_ids: list[int]
    ) -> dict[int, dict[int, str]]:
        """Return `TrainedCandidate.tuning_keys`, omitting folds that no model was trained on."""
        if not model_ids:
            return {}
        keys_by_model_id: dict[int, dict[int, str]] = {model_id: {} for model_id in model_ids}
        for index in self._training_indices:
            for model_id, keys in keys_by_model_id.items():
                if model_id == model_ids[self._get_training_group(index)]:
                    keys[index] = prediction_keys[index]
                elif (key := self._compute_tuning_key(method, model_id, index)) in self._context.cache:
                    keys[index] = key
        return {
            self._context.sample_folds[index]: keys_by_model_id[model_ids[self._get_training_group(index)]]
            for index in self._training_indices
        }

    def _predict_tuning_samples(
        self, method: str, result: FitResult, examples: list[TrainingExample]
    ) -> tuple[list[int], Records]:
        """Return an identifier of each group's held-out model, and the records of its further predictions.

        The held-out predictions of other folds come from models that were trained on this one, so a
        watershed that was fitted to them would depend on the ground truth that it is scored against.
        """
        samples = self._context.samples
        image_by_index = {
            index: item.image for index, item in zip(self._training_indices, examples, strict=True)
        }
        group_count = max(map(self._get_training_group, image_by_index)) + 1
        models = [result.get_held_out_model(group) for group in range(group_count)]
        model_ids = [next(index for index, other in enumerate(models) if other is model) for model in models]
        jobs = []
        for model_id in dict.fromkeys(model_ids):
            indices = [
                index for index in image_by_index if model_ids[self._get_training_group(index)] == model_id
            ]
            for index in sorted(image_by_index.keys() - indices, key=lambda index: samples[index].image_key):
                pixel_count = sum(math.prod(samples[other].spatial_shape) for other in indices)
                is_sufficient = len(indices) >= _TUNING_SAMPLE_COUNT or pixel_count >= _TUNING_PIXEL_COUNT
                if is_sufficient and len(set(map(self._get_training_group, indices))) > 1:
                    break
                indices.append(index)
                jobs.append((model_id, index))
        records = map_parallel(
            lambda job: encode_labels(models[job[0]].predict(image_by_index[job[1]])),
            jobs,
            workers=self._context.thread_count,
        )
        keys = (self._compute_tuning_key(method, *job) for job in jobs)
        return model_ids, dict(zip(keys, records, strict=True))

    def _get_training_group(self, index: int) -> int:
        group = self._groups[index]
        assert group is not None
        return group

    def _load_example(self, index: int) -> TrainingExample:
        sample = self._context.samples[index].load_sample(self._context.channels)
        return TrainingExample.from_ground_truth(sample.image, sample.ground_truth, self._groups[index])

    def _encode_records(self, method: str, result: FitResult, examples: list[TrainingExample]) -> Records:
        model_ids: list[int] = []
        records: Records = {}
        if (
            result.model
            and get_default_splitting(result.model, self._task)
            and not self._context.is_single_image
        ):
            model_ids, records = self._predict_tuning_samples(method, result, examples)
        records |= {
            self._compute_prediction_key(method, index): encode_labels(labels)
            for index, labels in zip(self._training_indices, result.held_out_labels, strict=True)
        }
        for group in self._get_held_out_groups():
            model = result.model if group is None else result.get_held_out_model(group)
            assert model is not None
            metadata = {"model": model.model_dump_json(), "note": result.note, "model_ids": model_ids}
            records[self._compute_model_key(method, group)] = encode_record(metadata)
        return records

    def _get_held_out_groups(self) -> set[int | None]:
        """Return the groups that each need a model trained without them, and None for the final model."""
        return {None, *(self._groups[index] for index in self._remaining_indices)}

    def _load_model(self, method: str, held_out_group: int | None) -> TrainedModel:
        record = self._context.cache[self._compute_model_key(method, held_out_group)]
        return _MODEL_ADAPTER.validate_json(decode_metadata(record)["model"])

    def _compute_method_key(self, method: str, *values: Any) -> str:
        # A UNET that was trained without its pretrained encoders is stale once they are available.
        return compute_key(self._key, method, method == UNet.key and self._has_weights, *values)

    def _compute_model_key(self, method: str, held_out_group: int | None) -> str:
        return self._compute_method_key(method, held_out_group)

    def _compute_prediction_key(self, method: str, index: int) -> str:
        return self._compute_method_key(method, self._groups[index], self._context.samples[index].key)

    def _compute_tuning_key(self, method: str, model_id: int, index: int) -> str:
        return self._compute_method_key(method, "tuning", model_id, self._context.samples[index].key)
