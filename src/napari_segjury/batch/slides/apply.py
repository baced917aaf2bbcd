"""Applies a recipe to one slide, from its file to its mask, contours and measurements."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..._utils.atomic_write import atomic_write
from ..._utils.cluster import WorkerPool
from ..._utils.types import Mask
from ...image.image import Image
from ...image.tiling import PixelWindow
from ...io.slide_reader import open_slide
from ...io.slide_writer import SpooledPlane, open_spool_file, write_pyramid
from ...io.slides import Slide, SlideLevelView
from ...recipe.channels import convert_channels
from ...recipe.image_statistics import ImageStatistics, compute_image_statistics
from ...recipe.recipe import Recipe
from ..contact_sheet import render_jpeg_thumbnail
from ..measurements import MeasurementScale, compute_class_areas
from ..results import NO_SIGNAL_FLAG, ImageResult
from ..tasks import SLIDE_SUFFIXES, BatchTask
from .blocks import BlockReader, BlockRunner, detect_padding
from .contours import write_slide_contours
from .objects import count_components_and_corners
from .segmentation import SlideSegmenter
from .tiles import sample_windows

MAX_CONTOUR_CORNERS = 10_000_000
"""A GeoJSON with more corners has hundreds of megabytes, and is written only on request."""

_MAX_OVERVIEW_PIXELS = 2_000_000
_SEGMENTATION_TIME_FRACTION = 0.8
_STATISTICS_WINDOW_SIZE = 768
_STATISTICS_CANDIDATE_COUNT = 64
_STATISTICS_WINDOW_COUNT = 4


def apply_to_slide(
    recipe: Recipe, task: BatchTask, directory: Path, pool: WorkerPool, progress: Callable[[float], None]
) -> ImageResult:
    """Segment and measure the slide of ``task``, and write its outputs to ``directory``.

    ``progress`` gets a fraction.
    """
    slide = open_slide(task.input_path, task.image_index)
    view = slide.get_view(get_working_downsample(recipe, slide))
    overview_downsample = max(view.scale[0], slide.choose_downsample(max_pixels=_MAX_OVERVIEW_PIXELS))
    overview_view = slide.get_view(overview_downsample)
    overview = overview_view.read_window()
    # The tissue preset, the only step that downsamples, excludes padding itself.
    padding = None if recipe.step.max_pixel_count else detect_padding(overview_view, overview)
    reader = BlockReader(view, recipe.channels, padding)
    scale = MeasurementScale(slide.channels, slide.spacing, view.scale)
    mask_path, geojson_path = map(directory.joinpath, task.output_names)
    with open_spool_file(directory) as spool:
        runner = BlockRunner(reader, pool, spool)
        segmenter = SlideSegmenter(
            runner,
            replace(reader, view=overview_view).read_window()
            if padding
            else convert_channels(overview, recipe.channels),
            lambda fraction: progress(_SEGMENTATION_TIME_FRACTION * fraction),
        )
        plane, foreground_sums, object_sums = segmenter.segment(recipe)
        corner_count, class_columns = 0, {}
        if object_sums is not None:
            object_count = max_label = len(object_sums)
        elif recipe.output_task == "classes":
            areas = _compute_slide_class_areas(plane, runner)
            object_count = sum(count_components_and_corners(plane, runner, value)[0] for value in areas)
            max_label, class_columns = max(areas, default=0), scale.measure_classes(areas, recipe.class_names)
        else:
            min_area, max_label = recipe.compute_min_counted_area(view.pixel_size), 1
            object_count, corner_count = count_components_and_corners(plane, runner, min_area=min_area)
        thumbnail = render_jpeg_thumbnail(overview, plane.downsample(overview.spatial_shape))
        flags = _describe_deviations(recipe.appearance, runner, plane, overview) if recipe.appearance else []
        with atomic_write(mask_path) as temporary_path:
            write_pyramid(
                plane, slide, temporary_path, object_count=max_label, workers=pool.local_thread_count
            )
        if corner_count <= MAX_CONTOUR_CORNERS or geojson_path.suffix in task.requested_suffixes:
            write_slide_contours(plane, recipe.output_task, runner, geojson_path, recipe.class_names)
        else:
            flags.append(
                f"no GeoJSON: the outlines have {corner_count:,} corners (request the format geojson)"
            )
    if recipe.reference and recipe.reference.signals and not foreground_sums[0]:
        flags.append(NO_SIGNAL_FLAG)
    if segmenter.notes:
        flags.append("segmented on a coarser level, where small objects may be lost")
    return ImageResult(
        measurements=scale.measure_foreground(foreground_sums, view.spatial_shape, object_count)
        | class_columns,
        thumbnail=thumbnail,
        flags=flags,
        object_measurements=None if object_sums is None else scale.measure_objects(object_sums),
        notes=[*_build_notes(recipe, task, view), *segmenter.notes],
    )


def get_working_downsample(recipe: Recipe, slide: Slide) -> float:
    """Return the downsample factor at which ``slide`` has the resolution of the recipe's images."""
    if recipe.step.max_pixel_count:
        return slide.choose_downsample(max_pixels=recipe.step.max_pixel_count)
    if recipe.pixel_size and slide.pixel_size:
        return slide.compute_downsample(recipe.pixel_size)
    return recipe.downsample


def _compute_slide_class_areas(plane: SpooledPlane, runner: BlockRunner) -> Counter[int]:
    return sum(
        runner.map_locally(lambda block: compute_class_areas(plane.read_window(block)), runner.blocks),
        Counter(),
    )


def _describe_deviations(
    expected: ImageStatistics, runner: BlockRunner, plane: SpooledPlane, overview: Image
) -> list[str]:
    """Compare ``expected`` with windows of similar coverage, because a recipe comes from selected regions."""

    def read_mask(window: PixelWindow) -> Mask:
        return plane.read_window(window).astype(bool, copy=False)

    expected_coverage = np.mean(expected.coverage or 0.5)
    candidates = sample_windows(
        overview,
        plane.spatial_shape,
        _STATISTICS_WINDOW_SIZE,
        _STATISTICS_CANDIDATE_COUNT,
        runner.reader.padding,
    )
    candidates.sort(key=lambda window: abs(read_mask(window).mean() - expected_coverage))
    windows = [runner.full_window] * runner.is_single_block + candidates[:_STATISTICS_WINDOW_COUNT]
    statistics = (
        compute_image_statistics(runner.reader.read_window(window), read_mask(window)) for window in windows
    )
    return min(map(expected.describe_deviations, statistics), key=len)


def _build_notes(recipe: Recipe, task: BatchTask, view: SlideLevelView) -> list[str]:
    notes = []
    if view.spatial_shape != view.slide.spatial_shape:
        resolution = f", at {view.spacing[-1]:.3g} µm per pixel" if view.spacing else ""
        notes.append(f"Segmented {view.scale[-1]:.3g} times coarser than it was scanned{resolution}.")
    elif recipe.pixel_size and not view.spacing:
        notes.append(f"It records no pixel size, so {recipe.pixel_size:.3g} µm per pixel was assumed.")
    if set(task.requested_suffixes) - set(SLIDE_SUFFIXES):
        notes.append("A slide's mask is written only as TIFF and GeoJSON.")
    return notes
