"""The minimum cut of a pixel grid, by push–relabel (Goldberg & Tarjan 1988), and its neighborhoods.

Each node's terminal capacity becomes its initial excess (positive) or deficit (negative). Excess is pushed
toward deficits until no residual path remains, and the nodes that cannot reach a deficit form the inside.
Neighbors are addressed by offsets to a flat index, so no adjacency structure is stored. The flow is reused
between cuts (Kohli & Torr 2005), so small changes of the terminal capacities are cheap.

In the kernels, unsigned indices avoid numba's wraparound check, and arithmetic on booleans replaces
unpredictable branches.
"""

import math
from functools import cache
from itertools import count, product
from typing import NamedTuple

import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.jit import jit_inline, jit_kernel
from ..._utils.parallel import iter_chunk_bounds, raise_if_cancelled
from ..._utils.types import Array, Mask, Shape

_NORMAL_SAMPLE_COUNT = 500
_REWEIGHTING_ITERATIONS = 12

_DIFFUSION_BLOCK_SIZE = 256  # nodes that are processed or skipped together
_MAX_DIFFUSION_SWEEPS = 24
_MIN_SIGN_CROSSINGS = 6  # below this count per block, push–relabel is faster
_DIFFUSION_BATCH_SIZE = 4096
# The flow, in 16ths of the excess difference. Over-relaxation (above 8) converges faster, but would oscillate
# on edges that share nodes within a block.
_DIFFUSION_RATE, _DIFFUSION_RATE_WITHIN_BLOCK = 14, 7

MAX_EDGE_CAPACITY = 16_000
"""The maximum edge capacity. The residuals of both directions must sum to an int16."""
MAX_TERMINAL_CAPACITY = 1 << 20
"""The maximum terminal capacity. It exceeds the total capacity of a node's edges."""

_UNREACHED_LABEL = 1 << 30
_BLOCKED_LABEL = _UNREACHED_LABEL + 1
_NODES_PER_BAND = 1 << 19
_NODE_BATCH_SIZE = 500_000
# The flow is reversed if small excesses outnumber small deficits by this fraction of all nodes.
_REVERSAL_IMBALANCE_FRACTION = 0.2
# Added to the relabel budget in each round, so that a round eventually delivers flow to a deficit.
_EXTRA_RELABELS = 64


@cache
def get_edge_directions(dimension_count: int) -> Array:
    """Return one offset of each opposite pair in the 8-neighborhood (2D) or the 18-neighborhood (3D)."""
    offsets = [
        offset for offset in product((-1, 0, 1), repeat=dimension_count) if offset > (0,) * dimension_count
    ]
    return np.array([offset for offset in offsets if np.count_nonzero(offset) <= 2])


def get_endpoint_slices(offset: Array) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return the slices that select the start nodes and the end nodes of the edges along ``offset``."""
    start_slices = {-1: slice(1, None), 0: slice(None), 1: slice(-1)}
    return tuple(start_slices[shift] for shift in offset), tuple(start_slices[-shift] for shift in offset)


@cache
def compute_crofton_weights(spacing: tuple[float, ...]) -> Array:
    """Return a weight per edge direction, so that a cut's cost approximates its length in pixel widths.

    In 3D the cost approximates its area. Both are divided by the pixel or voxel size, to be comparable with a
    sum over pixels. A boundary element of that size with normal n cuts |n · offset| edges per direction
    (Cauchy–Crofton formula; Boykov & Kolmogorov 2003). The weights minimize the maximum deviation of the
    total from 1 over all n, which remains accurate for strongly anisotropic ``spacing``.
    """
    offsets = get_edge_directions(len(spacing)) * np.array(spacing) / min(spacing[-2:])
    crossings = np.abs(_sample_unit_normals(len(spacing)) @ offsets.T)
    sample_weights = np.ones(len(crossings))
    for _ in range(_REWEIGHTING_ITERATIONS):  # Lawson's algorithm for the minimax fit
        weights = _solve_nonnegative_least_squares(crossings * sample_weights[:, None], sample_weights)
        sample_weights *= np.sqrt(np.abs(crossings @ weights - 1))
        sample_weights /= sample_weights.max()
    return weights


def _solve_nonnegative_least_squares(matrix: Array, target: Array) -> Array:
    weights = np.linalg.lstsq(matrix, target)[0]
    if (weights >= 0).all():  # true for square pixels, which avoids a slow import
        return weights
    from scipy.optimize import nnls

    return nnls(matrix, target)[0]


def _sample_unit_normals(dimension_count: int) -> Array:
    """Return unit vectors distributed uniformly over a semicircle (2D) or a hemisphere (3D)."""
    position = (np.arange(_NORMAL_SAMPLE_COUNT) + 0.5) / _NORMAL_SAMPLE_COUNT
    if dimension_count == 2:
        return np.column_stack([np.sin(np.pi * position), np.cos(np.pi * position)])
    azimuth = np.arange(_NORMAL_SAMPLE_COUNT) * np.pi * (3 - np.sqrt(5))  # the golden angle
    radius = np.sqrt(1 - position**2)
    spiral = np.column_stack([position, radius * np.sin(azimuth), radius * np.cos(azimuth)])
    # Symmetric samples give equal weights to mirrored edge directions.
    mirrored = np.concatenate([spiral * (1, y, x) for y, x in product((-1, 1), repeat=2)])
    return np.concatenate([mirrored, mirrored[:, (0, 2, 1)]])


def diffuse_excess(offsets: Array, residual: Array, excess: Array) -> None:
    """Initialize the flow in place by diffusing ``excess`` between neighbors of opposite sign.

    Any feasible flow leaves the minimum cut unchanged. This one is computed with SIMD instructions, and
    cancels most of the noise that push–relabel would otherwise process node by node.
    """
    last_sweeps = np.zeros(len(excess) // _DIFFUSION_BLOCK_SIZE + 1, np.int64)
    # Each sweep trails the previous one by `lag` blocks, so that its nodes are still in the CPU cache.
    lag = int(offsets.max()) // _DIFFUSION_BLOCK_SIZE + 2
    flows = np.empty(_DIFFUSION_BLOCK_SIZE, np.int32)
    position_count = len(last_sweeps) + _MAX_DIFFUSION_SWEEPS * lag
    for position_range in iter_chunk_bounds(position_count, _DIFFUSION_BATCH_SIZE):
        _advance_sweeps((offsets, residual, excess), last_sweeps, flows, position_range, lag)


@jit_kernel
def _advance_sweeps(
    network: tuple[Array, Array, Array],
    last_sweeps: Array,
    flows: Array,
    position_range: tuple[int, int],
    lag: int,
) -> None:
    """Advance all sweeps over ``position_range``.

    ``last_sweeps`` holds the last sweep that must process each block. A block with enough sign crossings
    schedules its neighbors for the next sweep.
    """
    offsets, residual, excess = network
    margin = 0
    for offset in offsets:
        margin = max(margin, offset)
    for position in range(position_range[0], position_range[1]):
        for sweep in range(_MAX_DIFFUSION_SWEEPS):
            block = position - sweep * lag
            start = max(block * _DIFFUSION_BLOCK_SIZE, margin)
            stop = min((block + 1) * _DIFFUSION_BLOCK_SIZE, len(excess) - margin)
            if start >= stop or last_sweeps[block] < sweep:
                continue
            if _diffuse_block(offsets, residual, excess, flows, start, stop) >= _MIN_SIGN_CROSSINGS:
                for offset in offsets:
                    neighbor_block = ((start + stop) // 2 + offset) // _DIFFUSION_BLOCK_SIZE
                    last_sweeps[neighbor_block] = max(last_sweeps[neighbor_block], sweep + 1)


@jit_inline
def _diffuse_block(
    offsets: Array, residual: Array, excess: Array, flows: Array, start: int, stop: int
) -> int:
    """Diffuse along the edges from nodes ``start:stop``. Return the count of flows between opposite signs."""
    # These loops vectorize only with unsigned indices and 32-bit arithmetic.
    tail, length, crossing_count = np.uint64(start), np.uint64(stop - start), np.int32(0)
    for direction in range(0, len(offsets), 2):
        head = np.uint64(start + offsets[direction])
        rate = np.int32(
            _DIFFUSION_RATE if offsets[direction] >= _DIFFUSION_BLOCK_SIZE else _DIFFUSION_RATE_WITHIN_BLOCK
        )
        for i in range(length):
            tail_excess, head_excess = excess[tail + i], excess[head + i]
            unclipped_flow = np.int32(np.int32((tail_excess - head_excess) * rate + 8) >> 4)
            forward, backward = residual[direction, tail + i], residual[direction + 1, head + i]
            flow = max(min(unclipped_flow, np.int32(forward)), np.int32(-backward))
            crossing_count = np.int32(
                crossing_count + ((np.int32(tail_excess ^ head_excess) < 0) & (flow != 0))
            )
            flows[i] = flow
        for i in range(length):
            excess[tail + i] -= flows[i]
            residual[direction, tail + i] -= flows[i]
        for i in range(length):
            excess[head + i] += flows[i]
            residual[direction + 1, head + i] += flows[i]
    return int(crossing_count)


class _FlowNetwork(NamedTuple):
    offsets: Array  # flat index offset per direction; direction ^ 1 is the opposite
    residual: Array  # (direction, node)
    excess: Array
    distance_labels: Array  # estimated edge count to the nearest deficit
    reached_nodes: Array  # the labeled nodes without a deficit
    queue: Array


class GridMinCut:
    """A binary partition of a grid that minimizes the sum of the cut edge and terminal capacities."""

    def __init__(self, spatial_shape: Shape) -> None:
        self._edge_directions = get_edge_directions(len(spatial_shape))
        strides = [math.prod(spatial_shape[axis + 1 :]) for axis in range(len(spatial_shape))]
        forward_offsets = self._edge_directions @ strides
        offsets = np.column_stack([forward_offsets, -forward_offsets]).ravel().astype(np.int64)
        # Isolated padding nodes at both ends make bounds checks unnecessary.
        margin = int(offsets.max())
        node_count = math.prod(spatial_shape) + 2 * margin
        if node_count > _UNREACHED_LABEL:
            raise MethodFailed("The image has over a billion pixels. Downsample it or segment it in tiles.")
        self._spatial_shape = spatial_shape
        self._margin = margin
        self._pixel_slice = slice(margin, node_count - margin)
        residual = np.zeros((len(offsets), node_count), np.int16)
        self._network = _FlowNetwork(offsets, residual, *(np.zeros(node_count, np.int32) for _ in range(4)))

    def set_edge_capacities(self, direction_index: int, capacity: Array | int) -> None:
        """Set the capacities along one of `get_edge_directions`. Call this before the first cut.

        ``capacity`` is a scalar, or has the shape that `get_endpoint_slices` selects.
        """
        offset = self._edge_directions[direction_index]
        for direction, endpoint_slices in enumerate(get_endpoint_slices(offset), start=2 * direction_index):
            self._view_as_image(self._network.residual[direction])[endpoint_slices] = capacity

    def add_terminal_capacities(self, change: Array) -> None:
        """Add ``change`` to each pixel's gain for being inside, up to ±`MAX_TERMINAL_CAPACITY` in total."""
        self._view_as_image(self._network.excess)[...] += change

    def compute_min_cut(self) -> Mask:
        """Return the inside of the minimum cut. Among equal cuts, return the largest inside."""
        network = self._network
        diffuse_excess(network.offsets, network.residual, network.excess)
        # Many small excesses need long paths to a few deficits. The reversed problem is then faster.
        sample = network.excess[::101]
        imbalance = np.sign(sample[np.abs(sample) < MAX_EDGE_CAPACITY]).sum()
        if imbalance > _REVERSAL_IMBALANCE_FRACTION * len(sample):
            self._reverse_network()
            self._push_all_excess()
            self._reverse_network()
            self._push_excess(self._pixel_slice)  # moves no flow, but labels the inside
        else:
            self._push_all_excess()
        return self._view_as_image(network.distance_labels) == _UNREACHED_LABEL

    def _reverse_network(self) -> None:
        """Negate the excess and swap each edge's residuals, which gives an equivalent max-flow problem."""
        offsets, residual, excess = self._network[:3]
        np.negative(excess, out=excess)
        for direction in range(0, len(offsets), 2):
            raise_if_cancelled()
            shift = offsets[direction]
            forward, backward = residual[direction, : len(excess) - shift], residual[direction + 1, shift:]
            forward[:], backward[:] = backward, forward.copy()

    def _push_all_excess(self) -> None:
        # Most augmenting paths are short. Processing bands first keeps a large grid's working set in cache.
        pixel_slice, band_size = self._pixel_slice, max(_NODES_PER_BAND, 8 * self._margin)
        if len(self._network.excess) > 4 * band_size:
            for start in range(pixel_slice.start, pixel_slice.stop, band_size):
                self._push_excess(slice(start, min(start + band_size, pixel_slice.stop)))
        self._push_excess(pixel_slice)

    def _view_as_image(self, values: Array) -> Array:
        return values[self._pixel_slice].reshape(self._spatial_shape)

    def _push_excess(self, node_slice: slice) -> None:
        """Push flow within ``node_slice`` until none of its excess can reach a deficit."""
        reached_count = self._initialize_frontier(node_slice)
        for round_number in count(1):
            reached_count, queued_count = self._relabel_globally(reached_count)
            if queued_count == 0:
                return
            # Labels become stale as edges saturate. Relabel globally after about one relabel per node.
            queue_head, relabel_budget = 0, reached_count + round_number * _EXTRA_RELABELS
            while queued_count and relabel_budget > 0:
                raise_if_cancelled()
                reached_count, queue_head, queued_count, relabel_budget = _discharge_nodes(
                    self._network, reached_count, queue_head, queued_count, relabel_budget
                )

    def _initialize_frontier(self, node_slice: slice) -> int:
        """Isolate ``node_slice``, reset its labels, and list and count its nodes adjacent to a deficit."""
        raise_if_cancelled()
        network, margin = self._network, self._margin
        network.distance_labels[node_slice.start - margin : node_slice.start] = _BLOCKED_LABEL
        network.distance_labels[node_slice.stop : node_slice.stop + margin] = _BLOCKED_LABEL
        reached_count = 0
        for start in range(node_slice.start, node_slice.stop, _NODES_PER_BAND):
            size = min(_NODES_PER_BAND, node_slice.stop - start)
            has_deficit = network.excess[start - margin : start + size + margin] < 0
            has_no_deficit, is_adjacent = ~has_deficit[margin : margin + size], np.zeros(size, np.bool_)
            np.multiply(
                has_no_deficit, np.int32(_UNREACHED_LABEL), out=network.distance_labels[start : start + size]
            )
            for offset in margin + network.offsets:
                is_adjacent |= has_deficit[offset : offset + size]
            frontier = np.flatnonzero(is_adjacent & has_no_deficit)
            network.reached_nodes[reached_count : reached_count + len(frontier)] = frontier + start
            reached_count += len(frontier)
        return reached_count

    def _relabel_globally(self, reached_count: int) -> tuple[int, int]:
        """Label nodes by their distance to a deficit. Return the reached and the queued node counts."""
        network = self._network
        visited_count, reached_count = 0, _filter_frontier(network, reached_count)
        while visited_count < reached_count:
            raise_if_cancelled()
            visited_count, reached_count = _search_breadth_first(network, visited_count, reached_count)
        return reached_count, _enqueue_active_nodes(network, reached_count)


@jit_kernel
def _filter_frontier(network: _FlowNetwork, reached_count: int) -> int:
    """Keep the reached nodes that have a residual edge to a deficit, and reset the others' labels."""
    offsets, residual, excess, distance_labels, reached_nodes, path_excess = network
    frontier_count = 0
    for index in range(reached_count):
        node = reached_nodes[index]
        reaches_deficit = False
        for direction in range(len(offsets)):
            neighbor = np.uint64(node + offsets[direction])
            is_deficit = (excess[neighbor] < 0) & (distance_labels[neighbor] != _BLOCKED_LABEL)
            reaches_deficit |= is_deficit & (residual[direction, np.uint64(node)] > 0)
        distance_labels[node] = 1 if reaches_deficit else _UNREACHED_LABEL
        reached_nodes[frontier_count], path_excess[frontier_count] = node, 0
        frontier_count += reaches_deficit
    return frontier_count


@jit_kernel
def _search_breadth_first(network: _FlowNetwork, visited_count: int, reached_count: int) -> tuple[int, int]:
    """Continue the breadth-first search backward along residual edges, for one batch of nodes.

    A path ends once its accumulated excess exceeds `MAX_EDGE_CAPACITY`, which defers the nodes behind it to a
    later round. The last round encounters no excess, so its search is complete.
    """
    offsets, residual, excess, distance_labels, reached_nodes, path_excess = network
    batch_stop = visited_count + _NODE_BATCH_SIZE
    while visited_count < min(reached_count, batch_stop):
        node = np.uint64(reached_nodes[np.uint64(visited_count)])
        accumulated_excess = path_excess[np.uint64(visited_count)] + excess[node]
        distance = distance_labels[node] + 1
        visited_count += 1
        if accumulated_excess > MAX_EDGE_CAPACITY:
            continue
        for direction in range(len(offsets)):
            neighbor = node + np.uint64(offsets[direction])
            is_unvisited = (distance_labels[neighbor] == _UNREACHED_LABEL) & (
                residual[np.uint64(direction ^ 1), neighbor] > 0
            )
            distance_labels[neighbor] += (distance - _UNREACHED_LABEL) * is_unvisited
            reached_nodes[np.uint64(reached_count)] = neighbor
            path_excess[np.uint64(reached_count)] = accumulated_excess
            reached_count += is_unvisited
    return visited_count, reached_count


@jit_kernel
def _enqueue_active_nodes(network: _FlowNetwork, reached_count: int) -> int:
    """Queue the nodes with excess, farthest first, so that their flows merge. Return their count."""
    queued_count = 0
    for index in range(reached_count - 1, -1, -1):
        node = network.reached_nodes[index]
        network.queue[queued_count] = node
        queued_count += network.excess[node] > 0
    return queued_count


@jit_kernel
def _discharge_nodes(
    network: _FlowNetwork, reached_count: int, queue_head: int, queued_count: int, relabel_budget: int
) -> tuple[int, ...]:
    """Push each queued node's excess to its lowest-labeled residual neighbors. Return the new counters."""
    offsets, residual, excess, distance_labels, reached_nodes, queue = network
    for _ in range(_NODE_BATCH_SIZE):
        if queued_count == 0 or relabel_budget <= 0:
            break
        node = np.uint64(queue[np.uint64(queue_head)])
        queue_head, queued_count = queue_head + 1 if queue_head + 1 < len(queue) else 0, queued_count - 1
        while excess[node]:
            min_key = _UNREACHED_LABEL << 5  # a label, with the direction in the low 5 bits
            for direction in range(len(offsets)):
                is_saturated = residual[direction, node] == 0
                neighbor_label = (
                    distance_labels[node + np.uint64(offsets[direction])] | is_saturated * _UNREACHED_LABEL
                )
                min_key = min(min_key, neighbor_label << 5 | direction)
            neighbor_label, best_direction = min_key >> 5, np.uint64(min_key & 31)
            relabel_budget -= neighbor_label >= distance_labels[node]
            distance_labels[node] = min(neighbor_label + 1, _UNREACHED_LABEL)
            if neighbor_label == _UNREACHED_LABEL:
                break

            neighbor = node + np.uint64(offsets[best_direction])
            flow, previous_excess = min(excess[node], residual[best_direction, node]), excess[neighbor]
            residual[best_direction, node] -= flow
            residual[best_direction ^ np.uint64(1), neighbor] += flow
            excess[node] -= flow
            excess[neighbor] += flow
            reached_nodes[np.uint64(reached_count)] = neighbor
            reached_count += (previous_excess < 0) & (previous_excess + flow >= 0)
            queue_tail = queue_head + queued_count
            queue[np.uint64(queue_tail if queue_tail < len(queue) else queue_tail - len(queue))] = neighbor
            queued_count += (previous_excess <= 0) & (previous_excess + flow > 0)
    return reached_count, queue_head, queued_count, relabel_budget
