"""Connected components of a plane, a volume or a graph, and lookup tables over labels."""

import math

import cv2
import numpy as np

from .._utils.jit import as_read_only, jit_kernel
from .._utils.types import Array, Mask, Shape


def label_components(mask: Mask, *, full_connectivity: bool = True) -> tuple[Array, int]:
    """Return the int32 component labels of ``mask``, from 1 with background 0, and the component count."""
    if mask.ndim == 2:
        plane = np.ascontiguousarray(mask).view(np.uint8)
        count, labels = cv2.connectedComponents(
            plane, connectivity=8 if full_connectivity else 4, ltype=cv2.CV_32S
        )
        return labels, count - 1
    from scipy import ndimage

    return ndimage.label(
        mask, ndimage.generate_binary_structure(mask.ndim, mask.ndim if full_connectivity else 1)
    )


def label_graph_components(edges: Array, node_count: int) -> Array:
    """Return the component index of each node, from 0, given undirected ``(2, edge_count)`` ``edges``."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]


def compute_neighbor_offsets(shape: Shape, *, full_connectivity: bool = True) -> Array:
    """Return the flat index offsets of a pixel's neighbors in an array of ``shape``, nearest first."""
    offsets = np.indices((3,) * len(shape)).reshape(len(shape), -1).T - 1
    offsets = offsets[np.argsort(np.abs(offsets).sum(axis=1), kind="stable")[1:]]
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return offsets[: None if full_connectivity else 2 * len(shape)] @ strides


def select_components(labels: Array, count: int, selected_labels: Array) -> Mask:
    """Return the mask of ``selected_labels`` among the ``count`` components in ``labels``."""
    is_selected = np.zeros(count + 1, bool)
    is_selected[selected_labels] = True
    is_selected[0] = False
    return apply_lookup_table(is_selected.view(np.uint8), labels).view(bool)


def apply_lookup_table(lookup_table: Array, labels: Array) -> Array:
    """Return ``lookup_table[labels]`` for a uint8 table, without NumPy's 64-bit copy of ``labels``."""
    if labels.dtype == np.uint8:
        return cv2.LUT(labels.reshape(-1, labels.shape[-1]), np.resize(lookup_table, 256)).reshape(
            labels.shape
        )
    result = np.empty(labels.shape, np.uint8)
    _apply_lookup_table_kernel(lookup_table, as_read_only(labels).reshape(-1), result.reshape(-1))
    return result


@jit_kernel
def _apply_lookup_table_kernel(lookup_table: Array, labels: Array, result: Array) -> None:
    for index in range(len(labels)):
        result[index] = lookup_table[np.uint32(labels[index])]
