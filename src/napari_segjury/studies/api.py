"""The public functions that run a study or train one model."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from .._utils.cluster import open_pool
from .._utils.errors import ErrorMessage, InputError, make_unknown_name_error
from .._utils.parallel import map_parallel
from .._utils.types import Array
from ..evaluation.candidates import format_candidate_name
from ..image.ground_truth import GroundTruth
from ..io.files import logger
from ..learning.dataset import TrainingExample
from ..learning.fitting import fit_learners
from ..methods.registry import METHOD_SPECS, TRAINED_SPECS, list_models_by_strength
from ..methods.step import Step
from ..methods.watershed import count_object_matches
from ..options import ChannelAxis, LabelOptions, SegmentationOptions, StudyOptions, Task, get_option_specs
from ..recipe.recipe import Recipe
from ..recipe.tasks import InstanceSplitting, get_default_splitting
from .cache import RecordCache
from .candidates import StudyConfig
from .context import StudyContext, StudyProgress
from .inputs import SourceCollection, StudyInputs
from .inspection import inspect_sources
from .notes import describe_inputs, describe_merged_labels
from .pipeline import StudyPipeline
from .result import Study
from .slides import expand_slide_regions
from .stages.scoring import ScoringConfig
from .stages.training import select_training_samples

TRAINING_OPTION_NAMES = ("channel", "volume", *get_option_specs(LabelOptions))
"""The options of `study` that `train_model` takes as extra keywords."""

_STAGE_WEIGHTS = {"read": 5, "fit": 90, "split": 5}


def build_study_options(
    keywords: Mapping[str, Any], valid_keywords: Collection[str], **fields: Any
) -> StudyOptions:
    """Validate ``fields`` and a function's extra ``keywords``, of which None means the default."""
    for name in keywords:
        if name not in valid_keywords:
            raise make_unknown_name_error("option", name, valid_keywords)
    return StudyOptions.from_fields(
        **fields, **{name: value for name, value in keywords.items() if value is not None}
    )


@contextmanager
def open_context(
    inputs: StudyInputs,
    options: StudyOptions,
    config: StudyConfig,
    cache: RecordCache,
    progress: StudyProgress,
) -> Iterator[tuple[StudyContext, SourceCollection]]:
    """Inspect ``inputs``. Yield the context, whose pool closes with the block, and the sources."""
    label_options = LabelOptions.select_fields(options).model_dump(exclude_none=True)
    collection = inputs.collect_sources(config.task, label_options, "Z" if options.volume else None)
    collection = expand_slide_regions(collection, resolution=options.resolution, complete=options.complete)
    with open_pool(workers=options.workers, scheduler=options.scheduler) as pool:
        samples, channels = inspect_sources(
            collection,
            cache,
            pool,
            progress.make_stage_callback("read"),
            channel=options.channel,
            check_scratches=config.has_builtin_methods and options.descratch is None,
        )
        yield StudyContext(samples, channels, cache, pool, progress, options.channel), collection


def study(
    images: Any,
    truths: Any,
    *,
    task: Task | None = None,
    methods: str | Iterable[str] | None = None,
    regions: Any = None,
    groups: Any = None,
    others: Mapping[str, Any] | None = None,
    jury: str | Iterable[str] | None = None,
    match: str | None = None,
    resolution: float | None = None,
    complete: bool = False,
    good: float = 0.9,
    bad: float = 0.5,
    channel_axis: ChannelAxis = "auto",
    cache: str | PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Study:
    """Compare segmentation methods on annotated images, and return the ranking and the best recipe.

    Everything that is selected or trained with the ground truth is scored on held-out images.

    Parameters
    ----------
    images, truths
        Two directories, two sequences of arrays or paths, or two dicts by name. A single stack must be in a
        list too. A ground truth that is itself a list holds one mask per annotator.
    task
        "binary" for a foreground mask, "instances" for one label per object, or "classes" for one class per
        pixel. By default "instances" if ``jury`` has an object metric, and otherwise "binary".
    methods
        Keys, families, "paper", "trained", "plugins", or "offline" for all that need no download. By default
        all that support ``task``, including those added with `register_method`.
    regions
        The annotated part of each image, in the form of ``truths``. For polygons, see also ``region_class``.
    groups
        Which images are not independent: one label per image, a dict by name, or a regular expression that
        captures the label from a name. The regions of one slide always form one group.
    others
        The masks of external tools by tool name, each in the form of ``truths``.
    jury
        The ranking metrics. By default the object metrics for "instances", and otherwise the ten of
        Beneš & Zitová (2015).
    match
        A regular expression that captures the part that the names of an image and its mask share.
    resolution
        For slides, the µm per pixel at which to read them. By default the largest region has 4 megapixels.
    complete
        Whether each slide is fully annotated, so that it needs no regions.
    good, bad
        The Dice, or object F1 for instances, above which a result counts as good and below which as bad.
    channel_axis
        The channel axis of the images, or None if they have none.
    cache
        A directory for intermediate results. A later study with the same directory computes only what is new
        or has changed.
    workers, scheduler
        The number of threads, or the address of a dask.distributed scheduler.
    progress
        Called with the completed percentage and 100.
    **options
        For the untrained methods, the options of `segment`: ``channel`` (which trained models use too),
        ``flatten``, ``smooth``, ``cleanup``, ``volume``, and ``foreground`` and ``descratch``, which are
        otherwise fitted per method. For the ground truths, the options of `read_labels`.
    """
    study_options = build_study_options(
        options,
        [*get_option_specs(SegmentationOptions), *get_option_specs(LabelOptions)],
        task=task,
        methods=methods,
        jury=jury,
        match=match,
        resolution=resolution,
        complete=complete,
        good=good,
        bad=bad,
        workers=workers,
        scheduler=scheduler,
    )
    config = StudyConfig.from_options(study_options, others or {})
    inputs = StudyInputs(
        images=images,
        ground_truths=truths,
        regions=regions,
        groups=groups,
        external_masks=others or {},
        match=match,
        channel_axis=channel_axis,
    )
    study_progress = StudyProgress(progress, config.stage_weights)
    with open_context(inputs, study_options, config, RecordCache(cache), study_progress) as (
        context,
        collection,
    ):
        pipeline = StudyPipeline(context, config)
        selector = pipeline.run_stages()
    return Study(pipeline, selector, collection, good_threshold=good, bad_threshold=bad)


@dataclass(frozen=True)
class TrainingResult:
    """The ``recipe``, the ``notes`` for the user, and the ``collection`` of used and skipped inputs."""

    recipe: Recipe
    notes: list[str]
    collection: SourceCollection


def train_model(
    images: Any,
    truths: Any,
    *,
    task: Task = "binary",
    method: str | None = None,
    regions: Any = None,
    groups: Any = None,
    match: str | None = None,
    resolution: float | None = None,
    complete: bool = False,
    channel_axis: ChannelAxis = "auto",
    workers: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> Recipe:
    """Train one model on annotated images, and return its recipe.

    Unlike `study`, this compares no methods and does not estimate the accuracy. Skipped files and notes about
    the inputs are logged as warnings.

    Parameters
    ----------
    images, truths, regions, groups, match, resolution, complete, channel_axis, workers, progress
        As for `study`.
    task
        "binary" for a foreground mask, "instances" for one label per object, or "classes" for one class per
        pixel.
    method
        The key of a trainable model. By default the strongest for ``task`` whose weights are available.
    **options
        ``channel`` and ``volume`` as for `study`, and for the ground truths the options of `read_labels`.
    """
    study_options = build_study_options(
        options,
        TRAINING_OPTION_NAMES,
        task=task,
        match=match,
        resolution=resolution,
        complete=complete,
        workers=workers,
    )
    inputs = StudyInputs(
        images=images,
        ground_truths=truths,
        regions=regions,
        groups=groups,
        external_masks={},
        match=match,
        channel_axis=channel_axis,
    )
    result = run_training(inputs, study_options, method, progress)
    for name, reason in (result.collection.unusable | result.collection.unpaired).items():
        logger.warning("%s was left out. %s", name, reason)
    for note in result.notes:
        logger.warning("%s", note)
    return result.recipe


def run_training(
    inputs: StudyInputs,
    options: StudyOptions,
    method: str | None,
    progress: Callable[[int, int], None] | None,
) -> TrainingResult:
    """Train ``method``, or if it is None the strongest model that can be trained."""
    keys = _list_candidate_models(method, options.task or "binary")
    config = StudyConfig.from_options(options.replace(methods=keys), ())
    study_progress = StudyProgress(progress, _STAGE_WEIGHTS)
    with open_context(inputs, options, config, RecordCache(None), study_progress) as (context, collection):
        indices = select_training_samples(context.samples, context.sample_folds)
        samples = map_parallel(
            lambda index: context.samples[index].load_sample(context.channels),
            indices,
            workers=options.workers,
        )
        examples = [
            TrainingExample.from_ground_truth(sample.image, sample.ground_truth, context.sample_folds[index])
            for index, sample in zip(indices, samples, strict=True)
        ]
        model, notes = _fit_first_available(context, examples, keys, options)
        splitting = get_default_splitting(model, config.task)
        if splitting:
            splitting = _fit_splitting(model, examples, ScoringConfig.from_context(context, config))
        study_progress.make_stage_callback("split")(1, 1)
    if len(indices) < len(context.samples):
        notes.append(f"The model was trained on {len(indices)} of the {len(context.samples)} images.")
    notes += [*describe_inputs(context), *filter(None, [describe_merged_labels(context)])]
    return TrainingResult(context.build_recipe(model, splitting), notes, collection)


def _list_candidate_models(method: str | None, task: Task) -> list[str]:
    if method is None:
        return list_models_by_strength(task)[::-1]
    if isinstance(method, str) and method in TRAINED_SPECS:
        return [method]
    if isinstance(method, str) and method in METHOD_SPECS:
        raise InputError(
            f"{method} is not trainable, but a study can fit its settings. Choose one of "
            f"{', '.join(list_models_by_strength(task))}.",
            parameter="method",
        )
    raise make_unknown_name_error("model", method, TRAINED_SPECS, parameter="method")


def _fit_first_available(
    context: StudyContext, examples: list[TrainingExample], keys: list[str], options: StudyOptions
) -> tuple[Step, list[str]]:
    """Return the first model of ``keys`` that can be trained, with notes. Only a download may fail."""
    notes: list[str] = []
    for key in keys:
        result = fit_learners(
            examples,
            [key],
            task=context.task,
            channel=options.channel,
            cross_validate=False,
            workers=context.thread_count,
            progress=context.progress.make_stage_callback("fit"),
        )[key]
        if result.model is not None:
            return result.model, notes + [result.note] * bool(result.note)
        if not TRAINED_SPECS[key].needs_download:
            break
        notes.append(ErrorMessage(result.failure).add_prefix(f"{format_candidate_name(key)} was skipped. "))
    raise InputError(result.failure)


def _fit_splitting(model: Step, examples: list[TrainingExample], config: ScoringConfig) -> InstanceSplitting:
    def count_matches(example: TrainingExample) -> Array:
        true_instances = config.label_true_objects(GroundTruth((example.ground_truth,)))
        regions = [example.ground_truth.region]
        return count_object_matches(
            model.predict(example.image), true_instances, regions, as_volume=model.as_volume
        )[0]

    return InstanceSplitting.from_match_counts(
        np.sum([count_matches(example) for example in examples], axis=0)
    )
