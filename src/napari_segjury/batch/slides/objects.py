"""Objects that cross block boundaries: stitching their labels, counting, cleanup and splitting.

Each block is labeled with one extra row and column. Adjacent blocks then share a line of pixels, and two
labels that coincide on it belong to one object.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from ..._utils.types import Array, Mask, Shape
from ...image.components import label_components, label_graph_components
from ...image.image import Image
from ...image.label_image import LabelImage
from ...image.tiling import PaddedTile, PixelWindow
from ...io.slide_writer import CompressedBlock, SpooledPlane, SpoolFile
from ...io.slides import SlideLevelView
from ...methods.postprocessing import (
    BOUNDARY_SMOOTHING_RADIUS,
    SPECIMEN_MIN_AREA_FRACTION,
    select_large_areas,
    smooth_boundary,
)
from ...methods.stacks import relabel_sequential
from ...options import Task
from ..measurements import RunLengths, compute_object_sums, label_runs, make_empty_sums
from .blocks import BlockRunner

InstanceFunction = Callable[[Sequence[LabelImage], Image | None], LabelImage]

_OBJECT_HALO = 128


def add_block_overlap(block: PixelWindow, shape: Shape) -> PixelWindow:
    """Return ``block`` with the first row and column of its neighbors, within a plane of ``shape``."""
    return block._replace(bottom=min(block.bottom + 1, shape[0]), right=min(block.right + 1, shape[1]))


class BorderLabels(NamedTuple):
    """A block's label count, and per edge a ``(2, N)`` array of foreground positions and labels."""

    label_count: int
    top: Array
    left: Array
    bottom: Array
    right: Array

    @classmethod
    def from_labels(cls, labels: Array, label_count: int) -> Self:
        edges = labels[0], labels[:, 0], labels[-1], labels[:, -1]
        return cls(label_count, *map(_compress_edge, edges))

    @classmethod
    def from_runs(cls, runs: RunLengths, shape: Shape) -> Self:
        height, width = shape

        def get_row_edge(row: int) -> Array:
            in_row = slice(*np.searchsorted(runs.row, [row, row + 1]))
            changes = np.zeros(width + 1, np.int32)
            changes[runs.start[in_row]], changes[runs.stop[in_row]] = runs.label[in_row], -runs.label[in_row]
            return _compress_edge(np.cumsum(changes[:-1]))

        left, right = (
            np.stack([runs.row[touches], runs.label[touches]])
            for touches in (runs.start == 0, runs.stop == width)
        )
        return cls(runs.component_count, get_row_edge(0), left, get_row_edge(height - 1), right)


def _compress_edge(labels: Array) -> Array:
    positions = np.flatnonzero(labels)
    return np.array([positions, labels[positions]], np.int32)


class LabeledBlock(NamedTuple):
    """The instance labels of one block, numbered from 1 within the block."""

    block: PixelWindow
    labels: CompressedBlock
    border_labels: BorderLabels

    @classmethod
    def from_labels(cls, block: PixelWindow, labels: Array) -> Self:
        """Build from any instance ``labels`` of the window `add_block_overlap` of ``block``."""
        labels, values = relabel_sequential(labels)
        compressed = CompressedBlock.from_array(labels[block.get_relative_slices(block)])
        return cls(block, compressed, BorderLabels.from_labels(labels, values.size))


@dataclass(frozen=True, eq=False)
class LabelEquivalences:
    """The labels of different blocks that are one object. Its size depends on the seams, not the objects.

    Attributes
    ----------
    label_ranges
        The global labels of each block, consecutive from 1.
    merged_labels
        In ascending order, the global labels whose object also has a lower label.
    root_labels
        For each of ``merged_labels``, the lowest label of its object.
    """

    label_ranges: dict[PixelWindow, range]
    merged_labels: Array
    root_labels: Array

    @property
    def object_count(self) -> int:
        return sum(map(len, self.label_ranges.values())) - self.merged_labels.size

    def build_lookup_table(self, block: PixelWindow) -> Array:
        """Return the table from the labels of ``block`` to object labels, which run from 1 without gaps."""
        label_range = self.label_ranges[block]
        labels = np.arange(label_range.start, label_range.stop)
        in_block = slice(*np.searchsorted(self.merged_labels, [label_range.start, label_range.stop]))
        labels[self.merged_labels[in_block] - label_range.start] = self.root_labels[in_block]
        return np.append(0, labels - np.searchsorted(self.merged_labels, labels)).astype(np.int32)


def stitch_labels(borders: Mapping[PixelWindow, BorderLabels]) -> LabelEquivalences:
    """Return the equivalences between the labels that coincide in the ``borders`` of adjacent blocks."""
    label_ranges, start = {}, 1
    for block in sorted(borders):
        label_ranges[block] = range(start, start + borders[block].label_count)
        start += borders[block].label_count
    blocks_by_corner = {(block.top, block.left): block for block in borders}
    label_pairs: list[Array] = [np.empty((2, 0), np.int64)]
    for block, border in borders.items():
        for corner, edge, neighbor_edge_name in (
            ((block.bottom, block.left), border.bottom, "top"),
            ((block.top, block.right), border.right, "left"),
        ):
            if edge.size and (neighbor := blocks_by_corner.get(corner)):
                offsets = np.array([[label_ranges[block].start], [label_ranges[neighbor].start]]) - 1
                label_pairs.append(
                    _pair_labels(edge, getattr(borders[neighbor], neighbor_edge_name)) + offsets
                )
    labels, nodes = np.unique(np.concatenate(label_pairs, axis=1), return_inverse=True)
    components = label_graph_components(nodes.reshape(2, -1), labels.size)
    roots = labels[np.unique(components, return_index=True)[1]][components]
    return LabelEquivalences(label_ranges, labels[labels != roots], roots[labels != roots])


def _pair_labels(edge: Array, neighbor_edge: Array) -> Array:
    """Return the ``(2, N)`` label pairs whose runs along the edge share more than half of the longer run.

    A network places the border between touching objects slightly differently in each block.
    """
    _, indices, neighbor_indices = np.intersect1d(
        edge[0], neighbor_edge[0], assume_unique=True, return_indices=True
    )
    runs, neighbor_runs = _number_edge_runs(edge), _number_edge_runs(neighbor_edge)
    _, starts, overlaps = np.unique(
        runs[indices] + neighbor_runs[neighbor_indices], return_index=True, return_counts=True
    )  # both are ascending, so their sum identifies the pair
    indices, neighbor_indices = indices[starts], neighbor_indices[starts]
    lengths = np.maximum(
        np.bincount(runs)[runs[indices]], np.bincount(neighbor_runs)[neighbor_runs[neighbor_indices]]
    )
    pairs = np.stack([edge[1, indices], neighbor_edge[1, neighbor_indices]]).astype(np.int64)
    return pairs[:, 2 * overlaps > lengths]


def _number_edge_runs(edge: Array) -> Array:
    """Return for each entry of ``edge`` the index of its run of adjacent positions with one label."""
    steps = np.diff(edge, prepend=edge[:, :1])
    return np.cumsum((steps[0] > 1) | (steps[1] != 0))


def stitch_blocks(spool: SpoolFile, blocks: Iterable[LabeledBlock]) -> tuple[SpooledPlane, LabelEquivalences]:
    """Store ``blocks``, and return them as a plane with one label per object."""
    borders = {}

    def collect_borders() -> Iterator[tuple[PixelWindow, CompressedBlock]]:
        for block, labels, borders[block] in blocks:
            yield block, labels

    plane = SpooledPlane.from_blocks(spool, collect_borders())
    equivalences = stitch_labels(borders)
    lookup_tables = {(block.top, block.left): equivalences.build_lookup_table(block) for block in borders}
    return replace(plane, label_lookup_tables=lookup_tables), equivalences


def count_components_and_corners(
    plane: SpooledPlane, runner: BlockRunner, class_value: int | None = None, *, min_area: float = 0
) -> tuple[int, int]:
    """Return the number of components and of contour corners in a mask, or in one class of ``plane``.

    Components with fewer than ``min_area`` pixels are not counted.
    """

    def measure_block(block: PixelWindow) -> tuple[PixelWindow, BorderLabels, int, Array]:
        window = add_block_overlap(block, plane.spatial_shape)
        labels = plane.read_window(window)
        runs = label_runs(labels if class_value is None else labels == class_value)
        return (
            block,
            BorderLabels.from_runs(runs, window.spatial_shape),
            runs.corner_count,
            runs.compute_areas(block.spatial_shape),
        )

    blocks, borders, corner_counts, block_areas = zip(
        *runner.map_locally(measure_block, runner.blocks), strict=True
    )
    equivalences = stitch_labels(dict(zip(blocks, borders, strict=True)))
    areas = np.zeros(equivalences.object_count + 1)
    for block, label_areas in zip(blocks, block_areas, strict=True):
        np.add.at(areas, equivalences.build_lookup_table(block), label_areas)
    return int(np.count_nonzero(areas[1:] >= min_area)), sum(corner_counts)


def clean_slide_specimen(mask: SpooledPlane, runner: BlockRunner) -> SpooledPlane:
    """Return the "specimen" cleanup of the whole ``mask``, computed block by block."""

    def compute_smoothed_background(block: PixelWindow) -> Mask:
        tile = PaddedTile.from_core(block, BOUNDARY_SMOOTHING_RADIUS, mask.spatial_shape)
        return ~smooth_boundary(mask.read_window(tile.padded))[tile.inner_slices]

    background = _BlockComponents(
        runner.build_plane(compute_smoothed_background), runner, full_connectivity=False
    )
    filled = background.apply_lookup_table(~background.touches_border)
    objects = _BlockComponents(filled, runner, full_connectivity=True)
    return objects.apply_lookup_table(select_large_areas(objects.areas, 1, SPECIMEN_MIN_AREA_FRACTION))


class _BlockComponents:
    """The connected components of a mask. Index 0 of ``areas`` and ``touches_border`` is the background."""

    def __init__(self, mask: SpooledPlane, runner: BlockRunner, *, full_connectivity: bool) -> None:
        self._mask, self._runner, self._full_connectivity = mask, runner, full_connectivity
        measurements = list(runner.map_locally(self._measure_block, runner.blocks))
        self._equivalences = stitch_labels({block: border for block, border, _ in measurements})
        self.areas = np.zeros(self._equivalences.object_count + 1, np.int64)
        self.touches_border = np.zeros(self.areas.size, bool)
        for block, border, areas in measurements:
            lookup_table = self._equivalences.build_lookup_table(block)
            np.add.at(self.areas, lookup_table[1:], areas[1:])
            for edge, coordinate, slide_coordinate in zip(border[1:], block, runner.full_window, strict=True):
                self.touches_border[lookup_table[edge[1]]] |= coordinate == slide_coordinate

    def apply_lookup_table(self, values: Mask) -> SpooledPlane:
        """Return the mask in which each component has its entry of ``values``."""

        def compute_block(block: PixelWindow) -> Mask:
            labels = self._label_block(block)[0][block.get_relative_slices(block)]
            return values[self._equivalences.build_lookup_table(block)][labels]

        return self._runner.build_plane(compute_block)

    def _label_block(self, block: PixelWindow) -> tuple[Array, int]:
        mask = self._mask.read_window(add_block_overlap(block, self._mask.spatial_shape))
        if not mask.any() or mask.all():
            return mask.view(np.uint8), int(mask[0, 0])
        return label_components(mask, full_connectivity=self._full_connectivity)

    def _measure_block(self, block: PixelWindow) -> tuple[PixelWindow, BorderLabels, Array]:
        labels, label_count = self._label_block(block)
        areas = np.bincount(labels[block.get_relative_slices(block)].ravel(), minlength=label_count + 1)
        return block, BorderLabels.from_labels(labels, label_count), areas


def label_slide_instances(
    planes: Sequence[SpooledPlane],
    kinds: Sequence[Task],
    compute_instances: InstanceFunction,
    runner: BlockRunner,
) -> tuple[SpooledPlane, Array]:
    """Return a plane with one label per object, and its `compute_object_sums`.

    ``compute_instances`` must be picklable. It gets the same window of each of ``planes``, whose labels are
    of the given ``kinds``, and that window of the slide if it can have non-finite pixels.
    """
    view, block_sums = runner.reader.view, {}
    tiles = (PaddedTile.from_core(block, _OBJECT_HALO, view.spatial_shape) for block in runner.blocks)
    items = (
        (tile, [CompressedBlock.from_array(plane.read_window(tile.padded)) for plane in planes])
        for tile in tiles
    )

    def collect_sums() -> Iterator[LabeledBlock]:
        for labeled_block, sums in runner.map_on_pool(
            _InstanceLabeler(view, kinds, compute_instances), items
        ):
            block_sums[labeled_block.block] = sums
            yield labeled_block

    instances, equivalences = stitch_blocks(runner.spool, collect_sums())
    object_sums = np.zeros((equivalences.object_count, next(iter(block_sums.values())).shape[1]))
    for block in sorted(block_sums):
        np.add.at(object_sums, equivalences.build_lookup_table(block)[1:] - 1, block_sums.pop(block))
    return instances, object_sums


@dataclass(frozen=True, eq=False)
class _InstanceLabeler:
    """The job of `label_slide_instances` for one block."""

    view: SlideLevelView
    kinds: Sequence[Task]
    compute_instances: InstanceFunction

    def __call__(self, item: tuple[PaddedTile, list[CompressedBlock]]) -> tuple[LabeledBlock, Array]:
        (block, padded), arrays = item[0], [compressed.decompress() for compressed in item[1]]
        slices = add_block_overlap(block, self.view.spatial_shape).get_relative_slices(padded)
        if not any(array[slices].any() for array in arrays):
            labels = CompressedBlock(block.spatial_shape, is_mask=False)
            sums = np.zeros((0, make_empty_sums(self.view.slide.channels).size + 2))
            return LabeledBlock(block, labels, BorderLabels.from_labels(arrays[0][slices], 0)), sums
        inputs = [
            LabelImage(array, kind, spacing=self.view.spacing)
            for array, kind in zip(arrays, self.kinds, strict=True)
        ]
        image = self.view.read_window(padded) if self.view.slide.dtype.kind == "f" else None
        labeled_block = LabeledBlock.from_labels(block, self.compute_instances(inputs, image).labels[slices])
        sums = compute_object_sums(
            replace(image, pixels=image.pixels[block.get_relative_slices(padded)])
            if image
            else self.view.read_window(block),
            labeled_block.labels.decompress(),
            labeled_block.border_labels.label_count,
        )
        sums[:, -2:] += sums[:, :1] * (block.top, block.left)
        return labeled_block, sums
