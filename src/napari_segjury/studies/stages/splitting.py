"""Cross-validated fitting of the watershed that turns each binary candidate's foreground into objects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.parallel import OnceCache, map_parallel
from ...learning.cross_validation import make_fold_mask
from ...methods.watershed import DEPTHS, MIN_DIAMETERS, count_object_matches
from ...recipe.tasks import InstanceSplitting
from ..cache import Records, compute_key, decode_arrays, decode_ground_truth, encode_record
from ..context import StudyContext
from ..dataset import make_spatial_folds
from .predictions import FoldPrediction, fuse_inputs, get_record_keys
from .scoring import ScoringConfig

type TuningPredictions = Mapping[int, FoldPrediction]
"""By sample index, the predictions on which the watershed for one held-out fold is fitted.

They must not depend on the ground truth of that fold. The fold's own samples may be present, and are ignored.
"""


@dataclass(frozen=True, eq=False)
class SplittingJob:
    """Runs `count_object_matches` for ``predictions``, given by record key, in each fold of a sample."""

    config: ScoringConfig
    sample_key: str
    predictions: dict[str, FoldPrediction]
    records: Records
    thread_count: int

    def run(self) -> Records:
        ground_truth, cache = decode_ground_truth(self.records[self.sample_key]), OnceCache()
        true_instances = self.config.label_true_objects(ground_truth)
        folds = make_spatial_folds(ground_truth, is_single_image=self.config.is_single_image)
        regions = [make_fold_mask(ground_truth, fold) for fold in folds]

        def count_matches(prediction: FoldPrediction) -> bytes:
            assert prediction.conversion
            try:
                labels = fuse_inputs(prediction, self.records)
            except MethodFailed:
                return encode_record({})
            as_volume = prediction.conversion.as_volume
            return cache.get_or_compute(
                (compute_key(labels.labels), as_volume),  # many thresholds give the same mask
                lambda: encode_record(
                    {}, terms=count_object_matches(labels, true_instances, regions, as_volume=as_volume)
                ),
            )

        records = map_parallel(count_matches, self.predictions.values(), workers=self.thread_count)
        return dict(zip(self.predictions, records, strict=True))


def fit_splittings(
    context: StudyContext,
    stage: str,
    config: ScoringConfig,
    predictions: Mapping[str, Sequence[TuningPredictions]],
) -> dict[str, list[InstanceSplitting]]:
    """Return each candidate's splitting for each held-out fold, followed by the one for its recipe.

    ``predictions`` has one item per fold too, and a last one that holds out nothing.
    """
    keys_by_sample: list[dict[FoldPrediction, str]] = [{} for _ in context.samples]
    for tuning_predictions in chain.from_iterable(predictions.values()):
        for index, prediction in tuning_predictions.items():
            if prediction not in keys_by_sample[index]:
                key = compute_key(context.samples[index].key, vars(config), repr(prediction), "splitting")
                keys_by_sample[index][prediction] = key

    def iter_jobs() -> Iterator[SplittingJob | None]:
        for index, (sample, keys) in enumerate(zip(context.samples, keys_by_sample, strict=True)):
            pending = {key: prediction for prediction, key in keys.items() if key not in context.cache}
            if not pending:
                yield None
                continue
            records = {key: context.cache[key] for key in {sample.key, *get_record_keys(pending.values())}}
            yield SplittingJob(config, sample.key, pending, records, context.get_job_thread_count(index))

    context.run_jobs(stage, iter_jobs())
    terms_by_sample = [
        {prediction: decode_arrays(context.cache[key]).get("terms") for prediction, key in keys.items()}
        for keys in keys_by_sample
    ]
    folds_by_sample = np.array(context.folds_by_sample)

    def select_splitting(held_out_fold: int, tuning_predictions: TuningPredictions) -> InstanceSplitting:
        total = np.zeros((len(DEPTHS), len(MIN_DIAMETERS), 2), np.int64)
        for index, prediction in tuning_predictions.items():
            if (terms := terms_by_sample[index][prediction]) is not None:
                total += terms[folds_by_sample[index] != held_out_fold].sum(axis=0)
        return InstanceSplitting.from_match_counts(total)

    return {
        name: [select_splitting(*item) for item in enumerate(predictions_by_fold)]
        for name, predictions_by_fold in predictions.items()
    }
