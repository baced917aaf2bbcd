"""The labels of a recipe on a whole slide: tile by tile, or on a coarse level with refinement."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np

from ..._utils.errors import InputError
from ..._utils.types import Array, Mask, Shape
from ...image.image import Image
from ...image.label_image import LabelImage, compute_nearest_indices
from ...image.preprocessing import Preprocessing, preprocess_image
from ...image.tiling import PaddedTile, PixelWindow
from ...io.slide_writer import CompressedBlock, SpooledPlane
from ...io.slides import SlideLevelView
from ...methods.calibration import calibrate_preprocessing
from ...methods.postprocessing import LIGHT_CLEANUP_HALO, apply_cleanup
from ...methods.stacks import relabel_sequential
from ...methods.step import Step, TilingPlan
from ...recipe.channels import convert_channels
from ...recipe.recipe import Recipe
from ..measurements import compute_foreground_sums, label_runs, make_empty_sums
from .blocks import BlockReader, BlockRunner, find_scanned_window
from .objects import clean_slide_specimen, label_slide_instances, stitch_blocks
from .tiles import SegmentedBlock, SlideSampler, TiledStep

_NEIGHBORHOOD_SIZE = 7  # coarse pixels
_MIN_COARSE_OBJECT_AREA = 25  # coarse pixels
_COARSE_MASK_WEIGHT = 0.3
_MAX_BLUR_SIGMA = 3.0
_REFINEMENT_HALO = LIGHT_CLEANUP_HALO + math.ceil(4 * _MAX_BLUR_SIGMA)


class CoarseBlock(NamedTuple):
    """The coarse mask and pixel values in ``coarse_window``, which surrounds ``tile``."""

    tile: PaddedTile
    coarse_window: PixelWindow
    mask: Mask
    values: Array


@dataclass(frozen=True, eq=False)
class BoundaryRefiner:
    """Assigns each pixel within one coarse pixel of the boundary to the class with the nearer local mean."""

    reader: BlockReader
    preprocessing: Preprocessing
    coarse_shape: Shape

    def __call__(self, coarse: CoarseBlock) -> SegmentedBlock:
        tile = coarse.tile
        if not coarse.mask.any():
            sums = make_empty_sums(self.reader.view.slide.channels)
            return tile.core, CompressedBlock(tile.core.spatial_shape, is_mask=True), sums
        image, padding_mask = self.reader.read_with_padding_mask(tile.padded)
        mask = self._refine_mask(coarse, image)
        mask = (mask if padding_mask is None else mask & ~padding_mask)[tile.inner_slices]
        sums = compute_foreground_sums(replace(image, pixels=image.pixels[tile.inner_slices]), mask)
        return tile.core, CompressedBlock.from_array(mask), sums

    def get_coarse_indices(self, window: PixelWindow) -> tuple[Array, Array]:
        """Return the coarse row of each row of ``window``, and the coarse column of each column."""
        height, width = self.reader.view.spatial_shape
        rows = compute_nearest_indices(window.top, window.bottom, height, self.coarse_shape[0])
        return rows, compute_nearest_indices(window.left, window.right, width, self.coarse_shape[1])

    def _refine_mask(self, coarse: CoarseBlock, image: Image) -> Mask:
        if coarse.mask.all():
            return np.ones(image.spatial_shape, bool)
        rows, columns = self.get_coarse_indices(coarse.tile.padded)
        rows, columns = rows - coarse.coarse_window.top, columns - coarse.coarse_window.left
        coverage = cv2.blur(coarse.mask.astype(np.float32), (3, 3))
        mask = coarse.mask[rows].take(columns, axis=1)
        band = np.nonzero(((coverage > 0.01) & (coverage < 0.99))[rows].take(columns, axis=1))
        cells = rows[band[0]], columns[band[1]]
        foreground_mean = _compute_local_class_mean(coarse.values, coarse.mask)[cells]
        background_mean = _compute_local_class_mean(coarse.values, ~coarse.mask)[cells]
        difference, midpoint = foreground_mean - background_mean, (foreground_mean + background_mean) / 2
        sigma = min(self.reader.view.spatial_shape[0] / self.coarse_shape[0] / 4, _MAX_BLUR_SIGMA)
        values = _preprocess_to_float(convert_channels(image, self.reader.channels), self.preprocessing)
        values = cv2.GaussianBlur(values, (0, 0), sigma).reshape(values.shape)[band]
        # From -0.5 at the background's mean to 0.5 at the foreground's.
        margin = ((values - midpoint) * difference).sum(axis=1) / np.maximum(
            (difference**2).sum(axis=1), 1e-30
        )
        mask[band] = margin + _COARSE_MASK_WEIGHT * (coverage[cells] - 0.5) > 0
        return apply_cleanup(mask, "light")


def plan_refinement(
    step: Step, reader: BlockReader, coarse_reader: BlockReader, blocks: list[PixelWindow]
) -> tuple[BoundaryRefiner, Iterator[CoarseBlock]]:
    """Segment the view of ``coarse_reader``, and return the refinement job with its input for each block."""
    shape, coarse_shape = reader.view.spatial_shape, coarse_reader.view.spatial_shape
    coarse_image, padding_mask = coarse_reader.read_with_padding_mask()
    coarse_step = step.rescale(coarse_shape[0] / shape[0])
    mask = coarse_reader.predict_scanned_area(coarse_step, coarse_image, padding_mask)
    if _has_unresolved_objects(mask):
        raise InputError(
            f"{step.display_name} needs the whole image, which fits in memory only "
            f"{shape[0] / coarse_shape[0]:.2g} times coarser, and there the objects are too small to be "
            "found reliably. Use a threshold, k-means or a trained model, or apply the recipe to regions."
        )
    coarse_image = convert_channels(coarse_image, reader.channels)
    preprocessing = calibrate_preprocessing(Preprocessing(channel=step.channel), [coarse_image])
    refiner = BoundaryRefiner(reader, preprocessing, coarse_shape)

    def extract_coarse_block(block: PixelWindow) -> CoarseBlock:
        tile = PaddedTile.from_core(block, _REFINEMENT_HALO, shape)
        rows, columns = refiner.get_coarse_indices(tile.padded)
        window = PixelWindow(rows[0], columns[0], rows[-1] + 1, columns[-1] + 1)
        window = window.expand(_NEIGHBORHOOD_SIZE, coarse_shape)
        image = replace(coarse_image, pixels=np.ascontiguousarray(coarse_image.pixels[window.slices]))
        return CoarseBlock(
            tile, window, mask[window.slices].copy(), _preprocess_to_float(image, preprocessing)
        )

    return refiner, map(extract_coarse_block, blocks)


def _has_unresolved_objects(mask: Mask) -> bool:
    """Return whether most of the foreground lies in components below `_MIN_COARSE_OBJECT_AREA`."""
    runs = label_runs(mask)
    areas = np.bincount(runs.label, runs.stop - runs.start)
    return bool(2 * areas[areas < _MIN_COARSE_OBJECT_AREA].sum() > areas.sum())


def _preprocess_to_float(image: Image, preprocessing: Preprocessing) -> Array:
    values = (
        preprocess_image(image, preprocessing).pixels.reshape(*image.spatial_shape, -1).astype(np.float32)
    )
    return np.nan_to_num(values, copy=False, posinf=0, neginf=0) if image.dtype.kind == "f" else values


def _compute_local_class_mean(values: Array, class_mask: Mask) -> Array:
    """Return the local mean of ``values`` in ``class_mask``. Mixed boundary pixels get a low weight."""
    interior = cv2.erode(class_mask.view(np.uint8), np.ones((3, 3), np.uint8))
    weights = (interior + 0.02 * class_mask).astype(np.float32)[..., None]
    value_sums, weight_sums = (
        cv2.blur(array, (_NEIGHBORHOOD_SIZE,) * 2).reshape(array.shape)
        for array in (values * weights, weights)
    )
    return value_sums / np.maximum(weight_sums, 1e-6)


class SlideSegmenter:
    """Runs each step on tiles if it can, and otherwise on a coarse level, which ``notes`` then reports."""

    def __init__(self, runner: BlockRunner, overview: Image, progress: Callable[[float], None]) -> None:
        self.notes: list[str] = []
        self._runner, self._overview, self._progress = runner, overview, progress
        self._sampler = SlideSampler(runner, overview)
        self._completed_area, self._pass_count = 0, 1

    def segment(self, recipe: Recipe) -> tuple[SpooledPlane, Array, Array | None]:
        """Return the labels, their foreground sums and, for instances, their object sums."""
        runner = self._runner
        step = recipe.adapt_step(self._overview, runner.reader.view.pixel_size)
        # The voters of a vote run separately unless they can share one pass over the slide.
        steps = (step,) if runner.is_single_block or self._sampler.get_plan(step) else step.get_voters()
        self._pass_count = len(steps)
        planes, all_sums = zip(*map(self._run_step, steps), strict=True)
        kinds = [part.task for part in steps]
        combine_labels = partial(_combine_labels, recipe, step)

        def compute_block(block: PixelWindow) -> Array:
            inputs = zip(planes, kinds, strict=True)
            return combine_labels(
                [LabelImage(plane.read_window(block), kind) for plane, kind in inputs]
            ).labels

        plane, object_sums = planes[0], None
        if recipe.output_task == "instances":
            plane, object_sums = label_slide_instances(planes, kinds, combine_labels, runner)
        elif kinds != [recipe.output_task]:
            plane = runner.build_plane(compute_block)
        has_sums = len(steps) == 1 and all_sums[0] is not None
        return plane, all_sums[0] if has_sums else self._measure_foreground(plane), object_sums

    def _run_step(self, step: Step) -> tuple[SpooledPlane, Array | None]:
        """Return the labels of ``step``, and their foreground sums if the same pass computed them."""
        if self._runner.is_single_block:
            return self._run_single_block(step)
        plan = self._sampler.get_plan(step)
        return self._run_tiled(plan) if plan else self._run_coarse_to_fine(step)

    def _run_single_block(self, step: Step) -> tuple[SpooledPlane, Array | None]:
        reader = self._runner.reader
        image, padding_mask = reader.read_with_padding_mask()
        if padding_mask is not None and padding_mask[find_scanned_window(padding_mask).slices].any():
            # Cropping leaves padding, but a plan is estimated on windows without any.
            plan = None
            with suppress(InputError):  # a plugin method that cannot run on tiles
                plan = self._sampler.get_plan(step)
            if plan:
                return self._run_tiled(plan)
        labels = reader.predict_scanned_area(step, image, padding_mask)
        sums = compute_foreground_sums(image, labels.astype(bool, copy=False))
        labels = relabel_sequential(labels)[0] if step.task == "instances" else labels
        return self._runner.build_plane(lambda _: labels), sums

    def _run_tiled(self, plan: TilingPlan) -> tuple[SpooledPlane, Array | None]:
        runner, tiled_step = self._runner, TiledStep(self._runner.reader, plan)
        if plan.step.task == "instances":
            blocks = self._map_with_progress(tiled_step.label_block, tiled_step.list_blocks())
            return stitch_blocks(runner.spool, blocks)[0], None
        plane, sums = self._collect_blocks(tiled_step.segment_block, tiled_step.list_blocks())
        return (clean_slide_specimen(plane, runner), None) if plan.needs_specimen_cleanup else (plane, sums)

    def _run_coarse_to_fine(self, step: Step) -> tuple[SpooledPlane, Array]:
        runner = self._runner
        if step.task != "binary":
            raise InputError(
                f"{step.display_name} needs the whole image, and the slide has more than "
                f"{runner.max_pixel_count:,} pixels at the recipe's resolution. Apply it to regions."
            )
        slide = runner.reader.view.slide
        coarse_view = slide.get_view(slide.choose_downsample(max_pixels=runner.max_pixel_count))
        factor = runner.reader.view.spatial_shape[0] / coarse_view.spatial_shape[0]
        self.notes.append(
            f"{step.display_name} needs the whole image here, so it ran {factor:.2g} times coarser and was "
            "refined along its boundary. Small objects may be lost."
        )
        coarse_reader = replace(runner.reader, view=coarse_view)
        return self._collect_blocks(*plan_refinement(step, runner.reader, coarse_reader, runner.blocks))

    def _map_with_progress[Result: tuple[Any, ...]](
        self, job: Callable[[Any], Result], items: Iterable[Any]
    ) -> Iterator[Result]:
        """Yield the results of ``job``, each a tuple that starts with its block."""
        for result in self._runner.map_on_pool(job, items):
            self._completed_area += result[0].area
            self._progress(self._completed_area / (self._pass_count * self._runner.full_window.area))
            yield result

    def _collect_blocks(
        self, job: Callable[[Any], SegmentedBlock], items: Iterable[Any]
    ) -> tuple[SpooledPlane, Array]:
        block_sums = {}

        def collect_sums() -> Iterator[tuple[PixelWindow, CompressedBlock]]:
            for block, labels, block_sums[block] in self._map_with_progress(job, items):
                yield block, labels

        return SpooledPlane.from_blocks(self._runner.spool, collect_sums()), _add_block_sums(block_sums)

    def _measure_foreground(self, plane: SpooledPlane) -> Array:
        runner = self._runner
        items = (
            (block, CompressedBlock.from_array(plane.read_window(block).astype(bool, copy=False)))
            for block in runner.blocks
        )
        return _add_block_sums(
            dict(runner.map_on_pool(partial(_compute_block_sums, runner.reader.view), items))
        )


def _combine_labels(
    recipe: Recipe, step: Step, inputs: Sequence[LabelImage], image: Image | None = None
) -> LabelImage:
    """Return the labels of ``recipe``, given those of ``step`` or of each of its voters."""
    return recipe.convert_labels(inputs[0] if len(inputs) == 1 else step.fuse_labels(inputs), image)


def _compute_block_sums(
    view: SlideLevelView, item: tuple[PixelWindow, CompressedBlock]
) -> tuple[PixelWindow, Array]:
    block, mask = item
    return block, compute_foreground_sums(view.read_window(block), mask.decompress())


def _add_block_sums(block_sums: dict[PixelWindow, Array]) -> Array:
    """Add in a fixed order, so that rounding does not depend on which block finished first."""
    return np.sum([block_sums[block] for block in sorted(block_sums)], axis=0)
