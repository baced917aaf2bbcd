"""Tracing labels into polygons that follow the pixel edges exactly."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._utils.jit import jit_kernel
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array
from ..image.components import label_components
from ..image.label_runs import RunLengthLabels, find_constant_runs
from .polygons import concatenate_ranges


class ContourSet(NamedTuple):
    """The objects of one plane, as valid polygons in shapely's ragged array layout.

    An object consists of polygons, a polygon of an exterior ring followed by holes, and a ring of points, the
    last of which repeats the first.

    Attributes
    ----------
    points
        Integer (x, y) rows, relative to the top left corner of the image.
    ring_offsets, polygon_offsets, object_offsets
        The index of the first point, ring or polygon of each, followed by the total count.
    labels
        The label of each object.
    plane, frame
        The index of the plane along Z and along T, or None without such an axis.
    """

    points: Array
    ring_offsets: Array
    polygon_offsets: Array
    object_offsets: Array
    labels: Array
    plane: int | None = None
    frame: int | None = None


def trace_plane_contours(labels: Array, axes: str) -> Iterator[ContourSet]:
    """Yield the contours of each plane of ``labels``, whose ``axes`` have at most one Z, Q or P axis."""
    for index in np.ndindex(labels.shape[:-2]):
        raise_if_cancelled()
        plane = labels[index]
        # In a binary mask each connected component is an object.
        is_binary = np.count_nonzero(plane == plane.max()) == np.count_nonzero(plane)
        contours = trace_contours(plane, label_components(plane != 0)[0] if is_binary else plane)
        indices = dict(zip(axes.replace("Q", "Z").replace("P", "Z"), index, strict=False))
        yield contours._replace(plane=indices.get("Z"), frame=indices.get("T"))


def trace_contours(labels: Array, object_ids: Array) -> ContourSet:
    """Trace the plane ``labels``, grouping its polygons into one object per value of ``object_ids``."""
    codes = labels
    if labels.max() >= 2**31:
        runs = RunLengthLabels(labels)
        codes = runs.map_values(np.arange(len(runs.values)) + (runs.values[0] != 0))
    faces = np.zeros((labels.shape[0] + 2, labels.shape[1] + 2), np.int32)
    np.negative(codes, out=faces[1:-1, 1:-1], dtype=np.int32, casting="unsafe")
    _label_faces(faces.ravel(), faces.shape[1])
    # A horizontal edge has two ends and lies in at most two rings, and a ring has at least two such edges.
    max_ring_count = np.count_nonzero(faces[1:] != faces[:-1])
    points, rings = np.empty((5 * max_ring_count, 2), np.int32), np.empty((max_ring_count, 3), np.int64)
    ring_faces, ring_starts, ring_sizes = rings[
        : _follow_borders(faces.ravel(), faces.shape[1], points, rings)
    ].T
    # Rings are in raster order, so the first ring of a face is its exterior and starts at its first pixel.
    x, y = points[ring_starts[np.unique(ring_faces, return_index=True)[1]]].T
    ring_order = np.lexsort((ring_faces, object_ids[y, x][ring_faces - 1]))
    polygon_offsets = _find_run_offsets(ring_faces[ring_order])
    face_indices = ring_faces[ring_order[polygon_offsets[:-1]]] - 1
    object_offsets = _find_run_offsets(object_ids[y, x][face_indices])
    return ContourSet(
        points.take(concatenate_ranges(ring_starts[ring_order], ring_sizes[ring_order]), axis=0),
        np.append(0, np.cumsum(ring_sizes[ring_order])),
        polygon_offsets,
        object_offsets,
        labels[y, x][face_indices[object_offsets[:-1]]].astype(np.uint64),
    )


def _find_run_offsets(values: Array) -> Array:
    """Return the start index of each run of equal ``values``, followed by ``len(values)``."""
    return np.append(find_constant_runs(values)[0], len(values))


@jit_kernel
def _label_faces(pixels: Array, width: int) -> None:
    """Replace the negated labels in ``pixels`` by the number, from 1, of each 4-connected face."""
    face_count, stack = 0, np.empty(np.count_nonzero(pixels), np.int64)
    for seed in range(len(pixels)):
        label = pixels[seed]
        if label >= 0:
            continue
        face_count += 1
        pixels[seed], stack[0], stack_size = face_count, seed, 1
        while stack_size:
            stack_size -= 1
            index = stack[stack_size]
            for neighbor in (index - width, index + width, index - 1, index + 1):
                if pixels[neighbor] == label:
                    pixels[neighbor], stack[stack_size] = face_count, neighbor
                    stack_size += 1


@jit_kernel
def _follow_borders(faces: Array, width: int, points: Array, rings: Array) -> int:
    """Fill ``points`` with vertices and ``rings`` with (face, first point, size). Return the ring count."""
    direction_offsets = (1, width, -1, -width)  # east, south, west, north
    # A vertex has the index of the pixel at its lower right. These lead to the pixel ahead on the right.
    ahead_offsets = (0, -1, -width - 1, -width)
    is_top_edge_traced = np.zeros(len(faces), np.bool_)
    ring_count = point_count = 0
    for start in range(width, len(faces)):
        face = faces[start]
        if face == 0 or faces[start - width] == face or is_top_edge_traced[start]:
            continue
        rings[ring_count, 0], rings[ring_count, 1] = face, point_count
        vertex, direction, has_turned = start, 0, True
        while True:
            if has_turned:
                points[point_count, 0], points[point_count, 1] = vertex % width - 1, vertex // width - 1
                point_count += 1
                if vertex == start and point_count > rings[ring_count, 1] + 1:
                    break
            is_top_edge_traced[vertex] |= direction == 0
            vertex += direction_offsets[direction]
            # Trying the left turn first keeps a ring from touching itself where its face does so diagonally.
            left_direction = (direction + 3) % 4
            has_turned = True
            if faces[vertex + ahead_offsets[left_direction]] == face:
                direction = left_direction
            elif faces[vertex + ahead_offsets[direction]] != face:
                direction = (direction + 1) % 4
            else:
                has_turned = False
        rings[ring_count, 2] = point_count - rings[ring_count, 1]
        ring_count += 1
    return ring_count
