"""Writes a slide's contours as GeoJSON. They are traced per block and merged where objects cross blocks."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from ..._utils.parallel import map_parallel, raise_if_cancelled
from ..._utils.types import Array
from ...image.components import label_graph_components
from ...image.tiling import PixelWindow
from ...io.contours import ContourSet, trace_contours
from ...io.geojson import write_geojson
from ...io.polygons import concatenate_ranges
from ...io.slide_writer import SpooledPlane
from ...options import Task
from ..measurements import label_runs
from .blocks import BlockRunner


class _BlockContours(NamedTuple):
    """The objects inside a block, and the label and shapely geometry of each that touches its border."""

    complete_objects: ContourSet | None
    fragment_labels: Array
    fragments: Array


def write_slide_contours(
    plane: SpooledPlane, kind: Task, runner: BlockRunner, path: Path, class_names: Mapping[int, str]
) -> None:
    """Write one exact feature per counted object, in the full-resolution coordinates of QuPath."""
    view, contour_sets = runner.reader.view, _iter_merged_contours(plane, kind, runner)
    write_geojson(
        contour_sets, path, plane.spatial_shape, view.scale, offset=view.slide.offset, class_names=class_names
    )


def _iter_merged_contours(plane: SpooledPlane, kind: Task, runner: BlockRunner) -> Iterator[ContourSet]:
    """Yield an object for each instance, or for each fully connected component of a mask or a class."""
    full_window, fragment_labels, fragments = runner.full_window, [], []
    for block_row in full_window.list_grid_cells(runner.block_size, plane.spatial_shape[1]):
        for result in map_parallel(
            lambda block: _trace_block(plane.read_window(block), kind, block),
            block_row.intersect(full_window).split_into_tiles(runner.block_size),
            workers=runner.pool.local_thread_count,
        ):
            fragment_labels.append(result.fragment_labels)
            fragments.append(result.fragments)
            if result.complete_objects:
                yield result.complete_objects
    labels, geometries = np.concatenate(fragment_labels), np.concatenate(fragments)
    if labels.size:
        raise_if_cancelled()
        object_ids = labels if kind == "instances" else _find_touching_groups(labels, geometries)
        order = np.argsort(object_ids, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(object_ids[order])) + 1)
        merged = np.array([shapely.union_all(geometries[group]) for group in groups])
        yield _convert_to_contours(labels[[group[0] for group in groups]], merged)


def _trace_block(pixels: Array, kind: Task, block: PixelWindow) -> _BlockContours:
    bounds = block.left, block.top, block.right, block.bottom
    if not pixels.any():
        return _BlockContours(None, np.empty(0, np.uint64), np.empty(0, object))
    if kind == "binary" and pixels.all():
        return _BlockContours(None, np.ones(1, np.uint64), np.array([shapely.box(*bounds)]))
    contours = _trace_objects(pixels, kind)
    contours = contours._replace(points=contours.points + np.array(bounds[:2], np.int32))
    x, y = contours.points.T
    is_on_border = (x == block.left) | (x == block.right) | (y == block.top) | (y == block.bottom)
    first_points = contours.ring_offsets[contours.polygon_offsets[contours.object_offsets[:-1]]]
    is_fragment = np.logical_or.reduceat(is_on_border, first_points)
    fragments = _take_objects(contours, np.flatnonzero(is_fragment))
    return _BlockContours(
        _take_objects(contours, np.flatnonzero(~is_fragment)),
        fragments.labels,
        _convert_to_geometries(fragments),
    )


def _trace_objects(pixels: Array, kind: Task) -> ContourSet:
    if kind == "classes":
        from skimage.measure import label

        return trace_contours(pixels, label(pixels))
    contours = trace_contours(pixels, pixels)
    if kind == "instances":
        return contours
    # A polygon starts at its first pixel, which starts a run. That avoids writing a label image.
    runs, width = label_runs(pixels), np.int64(pixels.shape[1])
    x, y = contours.points[contours.ring_offsets[contours.polygon_offsets[:-1]]].T
    components = runs.label[np.searchsorted(runs.row * width + runs.start, y * width + x)]
    polygons = contours._replace(object_offsets=np.arange(x.size + 1), labels=np.ones(x.size, np.uint64))
    return _take_objects(polygons, np.argsort(components, kind="stable"))._replace(
        object_offsets=np.cumsum(np.bincount(components)), labels=polygons.labels[: runs.component_count]
    )


def _find_touching_groups(labels: Array, geometries: Array) -> Array:
    """Return an ID for each of ``geometries``, shared by those of equal label that touch at any point."""
    pairs = shapely.STRtree(geometries).query(geometries, "intersects")
    pairs = pairs[:, labels[pairs[0]] == labels[pairs[1]]]
    return label_graph_components(pairs, labels.size)


def _take_objects(contours: ContourSet, object_indices: Array) -> ContourSet:
    indices, all_offsets = object_indices, []
    for offsets in (contours.object_offsets, contours.polygon_offsets, contours.ring_offsets):
        sizes = np.diff(offsets)[indices]
        all_offsets.append(np.append(0, np.cumsum(sizes)))
        indices = concatenate_ranges(offsets[indices], sizes)
    object_offsets, polygon_offsets, ring_offsets = all_offsets
    points = contours.points.take(indices, axis=0)
    return ContourSet(points, ring_offsets, polygon_offsets, object_offsets, contours.labels[object_indices])


def _convert_to_geometries(contours: ContourSet) -> Array:
    if not contours.labels.size:
        return np.empty(0, object)
    # shapely.from_ragged_array would do this, but in version 2.1.0 it corrupts memory.
    rings = shapely.linearrings(contours.points, indices=_expand_offsets(contours.ring_offsets))
    polygons = shapely.polygons(rings, indices=_expand_offsets(contours.polygon_offsets))
    return shapely.multipolygons(polygons, indices=_expand_offsets(contours.object_offsets))


def _expand_offsets(offsets: Array) -> Array:
    """Return the index of each element's group, given the ``offsets`` of the groups."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))


def _convert_to_contours(labels: Array, geometries: Array) -> ContourSet:
    _, points, (ring_offsets, polygon_offsets, *other_offsets) = shapely.to_ragged_array(geometries)
    # shapely omits the last level if every geometry is a single polygon.
    object_offsets = other_offsets[0] if other_offsets else np.arange(len(geometries) + 1)
    return ContourSet(np.rint(points).astype(np.int32), ring_offsets, polygon_offsets, object_offsets, labels)
