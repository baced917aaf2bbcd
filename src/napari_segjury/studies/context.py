"""The state that all stages of a running study share: samples, folds, cache, workers and progress."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from operator import methodcaller
from typing import Protocol

import numpy as np

from .._utils.cluster import WorkerPool
from .._utils.parallel import get_cpu_count, raise_if_cancelled
from .._utils.types import Array
from ..methods.step import Step
from ..options import Channel, StackAxis, Task
from ..ranking.oriented_scores import encode_groups
from ..recipe.channels import ChannelNames
from ..recipe.recipe import Recipe, get_common_pixel_size
from ..recipe.reference import ImageReference
from ..recipe.tasks import InstanceSplitting
from .cache import RecordCache, Records, decode_ground_truth
from .dataset import make_spatial_folds
from .inspection import SampleMetadata
from .slides import SlideRegionSource

_MAX_CONCURRENT_PIXELS = 32e6
_MAX_TUNING_SAMPLES = 32

type ProgressCallback = Callable[[int, int], None]


class SampleJob(Protocol):
    """Picklable work on one sample, which runs in a thread or on a cluster worker."""

    def run(self) -> Records: ...


class StudyProgress:
    """Converts the progress of each stage to a percentage of the study, and passes it to ``callback``.

    ``weights`` has the relative duration of each stage, in the order in which they run.
    """

    def __init__(self, callback: ProgressCallback | None, weights: Mapping[str, int]) -> None:
        self._callback, self._weights = callback, weights

    def make_stage_callback(self, stage: str) -> ProgressCallback:
        weights = list(self._weights.values())
        previous_weight = sum(weights[: list(self._weights).index(stage)])

        def report_progress(completed_count: int, total_count: int) -> None:
            if self._callback:
                stage_weight = self._weights[stage] * completed_count / max(total_count, 1)
                self._callback(int(100 * (previous_weight + stage_weight) / sum(weights)), 100)

        return report_progress


@dataclass(frozen=True, eq=False)
class StudyContext:
    """The usable ``samples``, the ``channels`` they are converted to, and the execution resources.

    ``channel`` is the option that selects what the methods segment.
    """

    samples: list[SampleMetadata]
    channels: ChannelNames
    cache: RecordCache
    pool: WorkerPool
    progress: StudyProgress
    channel: Channel

    @property
    def is_single_image(self) -> bool:
        """Whether there is only one sample, so that cross-validation holds out spatial folds of it."""
        return len(self.samples) == 1

    @cached_property
    def groups(self) -> list[int]:
        """The group index of each sample. An ungrouped sample shares its index only with identical images."""
        group_keys = [
            (sample.image_key, None) if sample.source.group is None else (None, sample.source.group)
            for sample in self.samples
        ]
        return encode_groups(list(range(len(group_keys))), dict(enumerate(group_keys))).tolist()

    @cached_property
    def sample_folds(self) -> list[int]:
        """The fold index of each sample: its group, or its own index if there is only one group."""
        return self.groups if max(self.groups) else list(range(len(self.samples)))

    @cached_property
    def spatial_fold_count(self) -> int:
        """The number of spatial folds per sample: 1 unless `is_single_image`."""
        if not self.is_single_image:
            return 1
        ground_truth = decode_ground_truth(self.cache[self.samples[0].key])
        return len(make_spatial_folds(ground_truth, is_single_image=True))

    @cached_property
    def unit_folds(self) -> Array:
        """The fold index of each cross-validation unit: a sample, or a spatial fold of the only sample."""
        return np.arange(self.spatial_fold_count) if self.is_single_image else np.array(self.sample_folds)

    @cached_property
    def folds_by_sample(self) -> list[list[int]]:
        """The fold index of each spatial fold of each sample."""
        return self.unit_folds.reshape(len(self.samples), -1).tolist()

    @property
    def fold_count(self) -> int:
        return int(self.unit_folds.max()) + 1

    @cached_property
    def tuning_indices(self) -> list[int]:
        """The indices of the samples on which the watershed is fitted. No ground truth affects the choice."""
        indices = sorted(range(len(self.samples)), key=lambda index: self.samples[index].image_key)
        return interleave_folds(indices, self.sample_folds)[:_MAX_TUNING_SAMPLES]

    @cached_property
    def thread_count(self) -> int:
        return self.pool.workers or get_cpu_count()

    @property
    def task(self) -> Task:
        return self.samples[0].source.task

    @property
    def class_names(self) -> dict[int, str]:
        numbering = self.samples[0].source.class_numbering
        return numbering.class_names if numbering else {}

    @property
    def stack_axis(self) -> StackAxis | None:
        """The type that was given to the unknown axis of stacks, or None if no stack has such an axis."""
        return (
            self.samples[0].source.stack_axis if any(item.has_unknown_axis for item in self.samples) else None
        )

    @cached_property
    def reference(self) -> ImageReference:
        """What every recipe of the study checks an image against."""
        return ImageReference.from_profiles([sample.profile for sample in self.samples], self.channel)

    def build_recipe(self, step: Step, splitting: InstanceSplitting | None) -> Recipe:
        """Return the recipe that runs ``step`` and then ``splitting`` on images like the samples."""
        profiles = [sample.profile for sample in self.samples]
        has_pixel_size = get_common_pixel_size([profile.pixel_size for profile in profiles]) is not None
        downsamples = [
            sample.source.downsample
            for sample in self.samples
            if isinstance(sample.source, SlideRegionSource)
        ]
        return Recipe.from_images(
            step,
            profiles,
            channels=self.channels,
            downsample=1.0 if has_pixel_size else max(downsamples, default=1.0),
            class_names=self.class_names,
            task=self.task,
            instances=splitting,
            stack_axis=self.stack_axis,
            reference=self.reference,
        )

    def get_job_thread_count(self, sample_index: int) -> int:
        """Return the thread count for a sample's job, which rises when fewer jobs than cores remain."""
        if self.pool.client:
            return 1
        return self.thread_count // min(self._max_concurrent_jobs, len(self.samples) - sample_index)

    def run_jobs(self, stage: str, jobs: Iterable[SampleJob | None]) -> int:
        """Run one job per sample and cache its records.

        An item of ``jobs`` is None if that sample's records are already cached. Return the number of those.
        """
        report_progress = self.progress.make_stage_callback(stage)
        completed_count = cached_count = 0

        def iter_pending_jobs() -> Iterator[SampleJob]:
            nonlocal cached_count
            for job in jobs:
                raise_if_cancelled()
                if job is None:
                    cached_count += 1
                else:
                    yield job

        pool = self.pool if self.pool.client else replace(self.pool, workers=self._max_concurrent_jobs)
        with closing(pool.map_unordered(methodcaller("run"), iter_pending_jobs())) as results:
            for completed_count, records in enumerate(results, start=1):
                self.cache.update(records)
                report_progress(completed_count + cached_count, len(self.samples))
        report_progress(completed_count + cached_count, len(self.samples))
        return cached_count

    @cached_property
    def _max_concurrent_jobs(self) -> int:
        max_pixel_count = max(math.prod(sample.spatial_shape) for sample in self.samples)
        return max(1, min(self.thread_count, int(_MAX_CONCURRENT_PIXELS / max_pixel_count)))


def interleave_folds(indices: Sequence[int], folds: Sequence[int]) -> list[int]:
    """Return the sample ``indices`` reordered round-robin by their entries in ``folds``."""
    fold_sizes: Counter[int] = Counter()
    position_in_fold = {}
    for index in indices:
        position_in_fold[index] = fold_sizes[folds[index]]
        fold_sizes[folds[index]] += 1
    return sorted(indices, key=position_in_fold.__getitem__)
