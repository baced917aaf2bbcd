"""Union-find over pixels and packed edges, shared by mean shift and Felzenszwalb's method.

An edge is one uint64, so sorting an array orders the edges by weight. Bits 32–63 hold the weight, bits 2–31
the pixel index and bits 0–1 the direction of the neighbor.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.jit import jit_inline, jit_kernel
from ..._utils.parallel import iter_chunk_bounds
from ..._utils.types import Array, Shape

RIGHT, DOWN_LEFT, DOWN, DOWN_RIGHT = range(4)

_EDGE_BATCH_SIZE = 2_000_000
_MAX_PIXELS = 1 << 30  # a packed edge has 30 bits for the pixel index


class DisjointSetForest(NamedTuple):
    """A union-find structure over flat pixel indices. ``sizes`` is valid at roots only."""

    parents: Array
    sizes: Array
    neighbor_offsets: Array


def make_singleton_sets(spatial_shape: Shape) -> DisjointSetForest:
    height, width = spatial_shape
    if height * width > _MAX_PIXELS:
        raise MethodFailed("The image has over a billion pixels. Downsample it or segment it in tiles.")
    neighbor_offsets = np.array([1, width - 1, width, width + 1], np.uint32)
    return DisjointSetForest(
        np.arange(height * width, dtype=np.uint32), np.ones(height * width, np.uint32), neighbor_offsets
    )


def iterate_edge_batches(edges: Array) -> Iterator[Array]:
    return (edges[start:stop] for start, stop in iter_chunk_bounds(len(edges), _EDGE_BATCH_SIZE))


def merge_small_regions(forest: DisjointSetForest, sorted_edges: list[Array], min_size: int) -> Array:
    """Merge regions smaller than ``min_size`` along their lowest-weight edges. Return flat labels from 0."""
    for edges in sorted_edges:
        for chunk in iterate_edge_batches(edges):
            _merge_small_sets(*forest, chunk, min_size)
    compress_paths(forest.parents)
    labels = np.empty(len(forest.parents), np.int32)
    _assign_sequential_labels(forest.parents, labels)
    return labels


@jit_kernel
def pack_edge(weight: float, pixel: int, direction: int) -> np.uint64:
    return np.uint64(np.int64(weight) << 32 | pixel << 2 | direction)


@jit_kernel
def unpack_edge_endpoints(edge: np.uint64, neighbor_offsets: Array) -> tuple[np.uint32, np.uint32]:
    pixel = np.uint32(np.uint32(edge) >> np.uint32(2))
    return pixel, np.uint32(pixel + neighbor_offsets[edge & np.uint64(3)])


@jit_inline
def find_set_root(parents: Array, pixel: np.uint32) -> np.uint32:
    root = parents[pixel]
    while parents[root] != root:
        root = parents[root]
    parents[pixel] = root
    return root


@jit_inline
def merge_sets(parents: Array, sizes: Array, first: np.uint32, second: np.uint32) -> np.uint32:
    """Unite the sets with roots ``first`` and ``second`` by size, and return the new root."""
    larger, smaller = (first, second) if sizes[first] >= sizes[second] else (second, first)
    parents[smaller] = larger
    sizes[larger] += sizes[smaller]
    return larger


@jit_kernel
def compress_paths(parents: Array) -> None:
    """Set every element of ``parents`` to its root."""
    for pixel in range(len(parents)):
        find_set_root(parents, np.uint32(pixel))


@jit_kernel
def _merge_small_sets(
    parents: Array, sizes: Array, neighbor_offsets: Array, edges: Array, min_size: int
) -> None:
    for edge in edges:
        pixel, neighbor = unpack_edge_endpoints(edge, neighbor_offsets)
        pixel_root, neighbor_root = find_set_root(parents, pixel), find_set_root(parents, neighbor)
        if pixel_root != neighbor_root and (sizes[pixel_root] < min_size or sizes[neighbor_root] < min_size):
            merge_sets(parents, sizes, pixel_root, neighbor_root)


@jit_kernel
def _assign_sequential_labels(roots: Array, labels: Array) -> None:
    label_count = 0
    for pixel in range(len(roots)):
        labels[pixel] = label_count
        label_count += roots[pixel] == pixel
    for pixel in range(len(roots)):
        labels[pixel] = labels[roots[pixel]]
