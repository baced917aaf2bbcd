"""Running a step on the tiles of a slide, and sampling tiles for its global estimates."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..._utils.types import Array, Shape
from ...image.image import RGB, Image
from ...image.preprocessing import Preprocessing, preprocess_image
from ...image.tiling import PaddedTile, PixelWindow, pad_to_alignment
from ...io.slide_writer import CompressedBlock
from ...methods.step import Step, TilingPlan
from ...recipe.channels import convert_channels
from ..measurements import compute_foreground_sums
from .blocks import BlockReader, BlockRunner, SlidePadding
from .objects import LabeledBlock, add_block_overlap

SegmentedBlock = tuple[PixelWindow, CompressedBlock, Array]
"""A block, its labels, and the `compute_foreground_sums` of its pixels."""

_MAX_CANDIDATE_WINDOWS = 40_000
_MAX_BORDER_STRIPS = 64
_STRIP_LENGTH = 256
_BOUNDARY_PATCH_SIZE = 8
_MIN_WINDOW_SIZE = 32
_MIN_SAMPLED_FRACTION = 0.5  # of the scanned area, which the windows without padding must cover


@dataclass(frozen=True, eq=False)
class TiledStep:
    """The jobs that apply ``plan`` to the slide of ``reader``. Picklable."""

    reader: BlockReader
    plan: TilingPlan

    def list_blocks(self) -> list[PixelWindow]:
        # Shifted so that a halo ends at a tile boundary of the file, and fewer tiles are decoded twice.
        full_window = PixelWindow.from_shape(self.reader.view.spatial_shape)
        return full_window.split_into_tiles(self.plan.tile_size, self.plan.halo)

    def segment_block(self, block: PixelWindow) -> SegmentedBlock:
        """Run a binary or class step on ``block``."""
        image, labels = self._predict_window(block)
        sums = compute_foreground_sums(image, labels.astype(bool, copy=False))
        return block, CompressedBlock.from_array(labels), sums

    def label_block(self, block: PixelWindow) -> LabeledBlock:
        """Run an instance step on ``block`` and on the pixels that it shares with its neighbors."""
        window = add_block_overlap(block, self.reader.view.spatial_shape)
        return LabeledBlock.from_labels(block, self._predict_window(window)[1])

    def preprocess_window(self, preprocessing: Preprocessing, window: PixelWindow) -> Image:
        """Return ``window`` as the step sees it after ``preprocessing``."""
        tile = self._add_halo(window)
        image = preprocess_image(self._pad_image(self.reader.read_window(tile.padded)), preprocessing)
        return Image(image.pixels[tile.inner_slices].copy(), RGB if image.is_color else ())

    def _predict_window(self, window: PixelWindow) -> tuple[Image, Array]:
        """Return the pixels of ``window`` in the file's channels, and their labels."""
        tile = self._add_halo(window)
        image, padding_mask = self.reader.read_with_padding_mask(tile.padded)
        inner_image = replace(image, pixels=image.pixels[tile.inner_slices])
        is_scanned = None if padding_mask is None else ~padding_mask[tile.inner_slices]
        if is_scanned is not None and not is_scanned.any():
            return inner_image, is_scanned.astype(bool if self.plan.step.task == "binary" else np.int32)
        labels = self.plan.step.predict(self._pad_image(convert_channels(image, self.reader.channels))).labels
        labels = labels[tile.inner_slices]
        return inner_image, labels if is_scanned is None else labels * is_scanned

    def _add_halo(self, window: PixelWindow) -> PaddedTile:
        return PaddedTile.from_core(
            window, self.plan.halo, self.reader.view.spatial_shape, self.plan.alignment
        )

    def _pad_image(self, image: Image) -> Image:
        return replace(image, pixels=pad_to_alignment(image.pixels, self.plan.alignment))


class SlideSampler:
    """The `TileSampler` of a slide. ``overview`` is a low-resolution image of the whole slide."""

    def __init__(self, runner: BlockRunner, overview: Image) -> None:
        self.spatial_shape = runner.reader.view.spatial_shape
        self.tile_size = runner.block_size
        self.max_pixel_count = runner.max_pixel_count
        self._runner, self._overview = runner, overview
        self._plans: list[tuple[Step, TilingPlan | None]] = []

    def read_windows(self, size: int, count: int) -> list[Image]:
        return self._map_windows(self._runner.reader.read_window, size, count)

    def preprocess_windows(
        self, size: int, count: int, preprocessing: Preprocessing, plan: TilingPlan
    ) -> list[Image]:
        tiled_step = TiledStep(self._runner.reader, plan)
        return self._map_windows(partial(tiled_step.preprocess_window, preprocessing), size, count)

    def compute_border_fraction(self, plan: TilingPlan) -> float:
        if padding := self._runner.reader.padding:
            strips = padding.sample_boundary_windows(
                self.spatial_shape, _BOUNDARY_PATCH_SIZE, _MAX_BORDER_STRIPS
            )
        else:
            strips = _sample_border_windows(self.spatial_shape)
        results = self._runner.map_on_pool(TiledStep(self._runner.reader, plan).segment_block, strips)
        return float(sum(sums[0] for _, _, sums in results)) / sum(strip.area for strip in strips)

    def get_plan(self, step: Step) -> TilingPlan | None:
        for planned_step, plan in self._plans:
            if planned_step is step:
                return plan
        plan = step.plan_tiling(self)
        self._plans.append((step, plan))
        return plan

    def _map_windows(self, read_window: Callable[[PixelWindow], Image], size: int, count: int) -> list[Image]:
        windows = sample_windows(self._overview, self.spatial_shape, size, count, self._runner.reader.padding)
        images = dict(self._runner.map_on_pool(partial(_read_keyed_window, read_window), windows))
        return [images[window] for window in windows]


def _read_keyed_window(
    read_window: Callable[[PixelWindow], Image], window: PixelWindow
) -> tuple[PixelWindow, Image]:
    return window, read_window(window)


def sample_windows(
    overview: Image, shape: Shape, size: int, count: int, padding: SlidePadding | None
) -> list[PixelWindow]:
    """Return up to ``count`` windows of a slide of ``shape``, at evenly spaced quantiles of brightness.

    The windows avoid ``padding``. If too few of ``size`` do, there are more and smaller ones.
    """
    height, width = min(size, shape[0]), min(size, shape[1])
    row_count, column_count = shape[0] // height, shape[1] // width
    edges = np.arange(row_count + 1) * height / shape[0], np.arange(column_count + 1) * width / shape[1]
    cells = np.arange(row_count * column_count)
    if padding:
        padding_mask = padding.coarse_mask.decompress()
        scanned_cells = cells[_compute_cell_means(padding_mask, *edges).ravel() == 0]
        scanned_area = (1 - padding_mask.mean()) * math.prod(shape)
        is_representative = scanned_cells.size * height * width >= _MIN_SAMPLED_FRACTION * scanned_area
        if not is_representative and size >= 2 * _MIN_WINDOW_SIZE:
            return sample_windows(overview, shape, size // 2, 4 * count, padding)
        cells = scanned_cells if scanned_cells.size else cells
    cells = cells[:: math.ceil(cells.size / _MAX_CANDIDATE_WINDOWS)]
    brightness = _compute_cell_means(overview.pixels, *edges)
    cells = cells[np.argsort(brightness.ravel()[cells], kind="stable")]
    selected_cells = np.sort(cells[np.unique(np.linspace(0, cells.size - 1, count).round().astype(int))])
    return [
        PixelWindow(0, 0, height, width).translate(cell // column_count * height, cell % column_count * width)
        for cell in selected_cells.tolist()
    ]


def _compute_cell_means(pixels: Array, row_edges: Array, column_edges: Array) -> Array:
    """Return the mean gray value of each cell. The edges are fractions of the height and the width."""
    means = np.nan_to_num(pixels.reshape(*pixels.shape[:2], -1).mean(axis=-1), posinf=0, neginf=0)
    for edges in (row_edges, column_edges):
        indices = (edges * len(means)).astype(int)
        # For a cell smaller than a pixel, reduceat returns that pixel.
        sums = np.add.reduceat(means[: max(indices[-1], indices[-2] + 1)], indices[:-1])
        means = (sums / np.maximum(np.diff(indices), 1)[:, None]).T
    return means


def _sample_border_windows(shape: Shape) -> list[PixelWindow]:
    """Return strips of the outermost pixels, evenly spaced around a slide of ``shape``."""
    height, width = shape
    edges = [PixelWindow(0, 0, 1, width), PixelWindow(0, width - 1, height, width)]
    edges += [PixelWindow(height - 1, 0, height, width), PixelWindow(0, 0, height, 1)]
    strips = [strip for edge in edges for strip in edge.split_into_tiles(_STRIP_LENGTH)]
    return strips[:: math.ceil(len(strips) / _MAX_BORDER_STRIPS)]
