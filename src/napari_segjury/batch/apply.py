"""Applying a recipe to many image files and slides."""

import errno
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from .._utils.cluster import ClusterError, WorkerPool, open_pool
from .._utils.errors import ErrorMessage, InputError
from .._utils.parallel import raise_if_cancelled
from ..image.image import Image, has_time_axis
from ..image.label_image import LabelImage
from ..image.label_runs import find_unique_labels
from ..io.formats import get_mask_suffix
from ..io.images import read_image
from ..io.labels import write_mask
from ..io.slide_writer import open_spool_file
from ..methods.stacks import relabel_sequential
from ..options import ApplyOptions, StackAxis
from ..recipe.channels import convert_channels
from ..recipe.image_statistics import compute_image_statistics
from ..recipe.recipe import Recipe
from ..recipe.reference import get_pixel_size
from .contact_sheet import render_jpeg_thumbnail
from .measurements import (
    MeasurementColumns,
    MeasurementScale,
    compute_class_areas,
    compute_foreground_sums,
    compute_object_sums,
    count_objects,
    get_axis_names,
)
from .output_store import OutputStore
from .results import NO_SIGNAL_FLAG, SUMMARY_FILE_NAMES, BatchResult, BatchResultCollector, ImageResult
from .slides.apply import apply_to_slide
from .tasks import BatchTask, create_tasks, find_input_files

_UNKNOWN_AXIS_FLAG = "no total count: the stack axis may be Z or T (set the stack axis, or see planes.csv)"

FilePath = str | PathLike[str]
ProgressCallback = Callable[[int, int], None]
TaskOutcome = tuple[BatchTask, ImageResult | ErrorMessage]

_FATAL_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def apply_to_image(recipe: Recipe, task: BatchTask, directory: Path) -> ImageResult:
    """Segment and measure the input of ``task``, and write its masks to ``directory``."""
    image = recipe.resolve_axes(read_image(task.input_path, image=task.image_index))
    converted_image = convert_channels(image, recipe.channels)
    labels = recipe.predict(converted_image)
    flags = []
    if recipe.appearance:
        flags = recipe.appearance.describe_deviations(
            compute_image_statistics(converted_image, labels.foreground)
        )
    if recipe.reference and recipe.reference.signals:
        flags += _describe_empty_planes(labels)
    min_area = recipe.compute_min_counted_area(get_pixel_size(image))
    measurements = _measure_image(image, labels, min_area, as_volume=recipe.step.as_volume)
    if measurements["object_count"] is None:
        flags.append(_UNKNOWN_AXIS_FLAG)
    result = ImageResult(
        measurements=measurements,
        thumbnail=render_jpeg_thumbnail(image, labels.labels),
        flags=flags,
        object_measurements=_measure_objects(image, labels) if labels.kind == "instances" else None,
        plane_measurements=_measure_planes(image, labels, min_area) if labels.labels.ndim > 2 else (),
    )
    raise_if_cancelled()
    for name in task.output_names:
        write_mask(labels, directory / name, spacing=image.spacing)
    return result


def _describe_empty_planes(labels: LabelImage) -> list[str]:
    """Return a flag with the ranges of the planes that have no foreground, numbered as in planes.csv."""
    is_empty = ~labels.labels.any(axis=(-2, -1)).ravel()
    if is_empty.all():
        return [NO_SIGNAL_FLAG]
    bounds = np.flatnonzero(np.diff(is_empty, prepend=False, append=False)).reshape(-1, 2)
    ranges = [str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in bounds]
    return [f"{NO_SIGNAL_FLAG} in plane{'s' * int(is_empty.sum() > 1)} {' '.join(ranges)}"] if ranges else []


def _measure_image(
    image: Image, labels: LabelImage, min_area: float, *, as_volume: bool = False
) -> MeasurementColumns:
    scale = MeasurementScale(image.channels, image.spacing)
    sums = compute_foreground_sums(image, labels.foreground)
    columns = scale.measure_foreground(
        sums, image.spatial_shape, count_objects(labels, as_volume=as_volume, min_area=min_area)
    )
    if labels.kind == "classes":
        columns |= scale.measure_classes(compute_class_areas(labels.labels), labels.class_names)
    return columns


def _measure_objects(image: Image, labels: LabelImage) -> MeasurementColumns:
    instances, values = labels.labels, find_unique_labels(labels.labels)
    values = values[values != 0]
    if values.size and values[-1] != values.size:  # a plugin method's labels can have gaps
        instances = relabel_sequential(instances)[0]
    sums = compute_object_sums(image, instances, values.size)
    return MeasurementScale(image.channels, image.spacing).measure_objects(sums, image.axes) | {
        "label": values
    }


def _measure_planes(image: Image, labels: LabelImage, min_area: float) -> list[MeasurementColumns]:
    """Return a row for each plane. That of a time series also has the plane's index along each axis."""
    axis_names = get_axis_names(image.axes) if has_time_axis(image.axes) else []
    return [
        {"plane": plane_index}
        | dict(zip(axis_names, index, strict=False))
        | _measure_image(image.get_subimage(index), labels.get_subimage(index), min_area)
        for plane_index, index in enumerate(np.ndindex(image.spatial_shape[:-2]))
    ]


def apply_recipe(
    recipe: Recipe | FilePath,
    inputs: FilePath | Iterable[FilePath],
    output: FilePath,
    *,
    formats: Iterable[str] = (),
    stack_axis: StackAxis | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: ProgressCallback | None = None,
) -> BatchResult:
    """Write a mask for each image or slide, then ``measurements.csv`` and ``contact_sheet.html``.

    After an interruption, the same call resumes: finished images whose files are unchanged are skipped.

    Parameters
    ----------
    recipe
        A `Recipe`, its file, or "tissue" for the preset.
    inputs
        Images, slides, and directories of them. Each image of a file gets its own mask and row. A file
        that fails does not stop the others.
    output
        The output directory.
    formats
        Mask formats to write in addition to ``<stem>_mask.tif``: "png", "geojson" or "roi".
    stack_axis
        The type of a stack axis that its file does not declare: "Z" or "T". By default the recipe's. If
        neither gives it, such a stack has a count per plane but no total.
    overwrite
        Replace earlier results, and delete those of another recipe. An input is never replaced.
    workers, scheduler
        The number of threads, or the address of a dask.distributed cluster that sees the same files.
    progress
        Called with the number of finished images and of all images; then with the percentage of the slides
        and 100.
    """
    options = ApplyOptions.from_fields(
        formats=formats, stack_axis=stack_axis, overwrite=overwrite, workers=workers, scheduler=scheduler
    )
    suffixes = tuple(dict.fromkeys([".tif", *map(get_mask_suffix, options.formats)]))
    recipe = recipe if isinstance(recipe, Recipe) else Recipe.load(recipe)
    input_paths = find_input_files(map(Path, [inputs] if isinstance(inputs, str | PathLike) else inputs))
    store = OutputStore(Path(output).absolute(), recipe, options)
    if options.stack_axis:
        recipe = recipe.replace(stack_axis=options.stack_axis)
    with open_pool(workers=options.workers, scheduler=options.scheduler) as pool:
        try:
            with store.start_run():
                return _run_batch(recipe, input_paths, suffixes, store, pool, progress or (lambda *_: None))
        except OSError as error:
            raise InputError(
                f"Cannot write to {store.directory}: {error.strerror}. Choose another output directory."
            ) from error


def _run_batch(
    recipe: Recipe,
    input_paths: Sequence[Path],
    suffixes: tuple[str, ...],
    store: OutputStore,
    pool: WorkerPool,
    progress: ProgressCallback,
) -> BatchResult:
    input_paths = store.exclude_own_outputs(input_paths)
    tasks, file_failures = create_tasks(input_paths, suffixes)
    store.claim_outputs(tasks, input_paths)
    with open_spool_file(store.staging_directory) as spool:
        collector, pending_tasks = BatchResultCollector(tasks, spool), []
        for task in tasks:
            if result := store.load_result(task):
                collector.add_result(task, result)
            else:
                pending_tasks.append(task)
        total_count = len(tasks) + len(file_failures)
        with closing(_run_tasks(recipe, pending_tasks, total_count, store, pool, progress)) as outcomes:
            for task, outcome in outcomes:
                if isinstance(outcome, ImageResult):
                    outcome = _try_task(task, partial(store.publish_result, task, outcome)) or outcome
                collector.add_result(task, outcome)
        batch = collector.build_batch_result(input_paths, file_failures)
        if batch.measurements.empty:
            return batch
        collector.write_summary(batch, store.staging_directory, recipe.describe(), store.build_manifest())
    table_path, *_, batch.contact_sheet = store.publish_summary()
    if resumed_count := len(tasks) - len(pending_tasks):
        batch.notes.append(f"Resumed an interrupted run, which had finished {resumed_count:,} of the images.")
    if table_path.name not in SUMMARY_FILE_NAMES:
        batch.notes.append(
            f"Another run wrote to this directory meanwhile, so this table is {table_path.name}."
        )
    return batch


def _run_tasks(
    recipe: Recipe,
    tasks: Sequence[BatchTask],
    total_count: int,
    store: OutputStore,
    pool: WorkerPool,
    progress: ProgressCallback,
) -> Generator[TaskOutcome]:
    """Run the images in parallel, and then each slide on the whole ``pool``.

    ``total_count`` includes the images that need no task. Progress follows the yield, so that the caller
    has recorded every image that it counts.
    """
    directory, slide_tasks = store.staging_directory, [task for task in tasks if task.is_slide]
    image_tasks = (task for task in tasks if not task.is_slide)
    with closing(pool.map_unordered(partial(_run_image_task, recipe, directory), image_tasks)) as outcomes:
        for finished_count, outcome in enumerate(outcomes, start=total_count - len(tasks) + 1):
            yield outcome
            progress(finished_count, total_count)

    def report_slide_progress(slide_index: int, fraction: float) -> None:
        progress(round(100 * (slide_index + fraction) / len(slide_tasks)), 100)

    for slide_index, task in enumerate(slide_tasks):
        report_progress = partial(report_slide_progress, slide_index)
        report_progress(0.0)
        yield task, _try_task(task, partial(apply_to_slide, recipe, task, directory, pool, report_progress))
        report_progress(1.0)


def _run_image_task(recipe: Recipe, directory: Path, task: BatchTask) -> TaskOutcome:
    return task, _try_task(task, partial(apply_to_image, recipe, task, directory))


def _try_task[Result](task: BatchTask, run_task: Callable[[], Result]) -> Result | ErrorMessage:
    """Return the result of ``run_task``, or its error message. A full disk or a lost cluster still raises."""
    try:
        return run_task()
    except MemoryError:
        return ErrorMessage(f"{task.source}: there is not enough memory. Try fewer workers.", "workers")
    except InputError as error:
        if isinstance(error, ClusterError) or getattr(error.__cause__, "errno", None) in _FATAL_WRITE_ERRNOS:
            raise
        message = error.message
        is_named = task.input_path.name in message and not task.image_name
        return message if is_named else message.add_prefix(f"{task.source}: ")
