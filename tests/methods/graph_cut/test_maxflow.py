from threading import Event

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, sparse
from scipy.sparse.csgraph import maximum_flow

from napari_segjury._utils.parallel import Cancelled, cancellation_scope
from napari_segjury.methods.graph_cut import maxflow
from napari_segjury.methods.graph_cut.maxflow import (
    MAX_EDGE_CAPACITY,
    MAX_TERMINAL_CAPACITY,
    GridMinCut,
    compute_crofton_weights,
    get_edge_directions,
    get_endpoint_slices,
)


def make_random_graph(shape, rng, max_capacity):
    """Return a GridMinCut with random edge capacities, and its edges as (tails, heads, capacities)."""
    graph, nodes, edges = GridMinCut(shape), np.arange(np.prod(shape)).reshape(shape), []
    for direction, (start_slices, end_slices) in enumerate(
        map(get_endpoint_slices, get_edge_directions(len(shape)))
    ):
        edge_shape = nodes[start_slices].shape
        capacity = rng.integers(max_capacity + 1, size=edge_shape) * (rng.random(edge_shape) < 0.8)
        graph.set_edge_capacities(direction, capacity)
        edges.append([nodes[start_slices].ravel(), nodes[end_slices].ravel(), capacity.ravel()])
    return graph, np.concatenate(edges, axis=1)


def compute_cut_cost(inside, terminal_capacities, edges):
    tails, heads, capacities = edges
    terminal_cost = np.abs(terminal_capacities[inside != (terminal_capacities > 0)]).sum()
    return terminal_cost + capacities[inside.flat[tails] != inside.flat[heads]].sum()


def compute_scipy_max_flow(terminal_capacities, edges):
    tails, heads, capacities = edges
    node_count, flat_capacities = terminal_capacities.size, terminal_capacities.ravel()
    nodes, source, sink = (
        np.arange(node_count),
        np.full(node_count, node_count),
        np.full(node_count, node_count + 1),
    )
    values = np.concatenate(
        [capacities, capacities, flat_capacities.clip(0), (-flat_capacities).clip(0)]
    ).astype(np.int32)
    endpoints = np.concatenate([tails, heads, source, nodes]), np.concatenate([heads, tails, nodes, sink])
    return maximum_flow(
        sparse.csr_array((values, endpoints), shape=(node_count + 2,) * 2), node_count, node_count + 1
    ).flow_value


def assert_minimal_cuts(shape, seed, max_capacity, standard_deviation, mean=0):
    rng = np.random.default_rng(seed)
    graph, edges = make_random_graph(shape, rng, max_capacity)
    terminal_capacities = 0
    for sigma in (0, 2, 0):  # later cuts reuse the previous flow
        field = ndimage.gaussian_filter(rng.normal(size=shape), sigma) * (1 + 4 * sigma)
        previous_capacities, terminal_capacities = (
            terminal_capacities,
            np.rint(field * standard_deviation + mean).astype(np.int32),
        )
        terminal_capacities[rng.random(shape) < 0.002] = rng.choice(
            [-MAX_TERMINAL_CAPACITY, MAX_TERMINAL_CAPACITY]
        )
        graph.add_terminal_capacities(terminal_capacities - previous_capacities)
        assert compute_cut_cost(
            graph.compute_min_cut(), terminal_capacities, edges
        ) == compute_scipy_max_flow(terminal_capacities, edges)


@given(
    st.lists(st.integers(1, 9), min_size=2, max_size=3).map(tuple),
    st.integers(0, 999),
    st.sampled_from([(0, 5), (1, 1), (10, 30), (MAX_EDGE_CAPACITY, 300), (MAX_EDGE_CAPACITY, 50_000)]),
)
def test_cut_cost_equals_scipy_maximum_flow(shape, seed, capacity_parameters):
    assert_minimal_cuts(shape, seed, *capacity_parameters)


@pytest.mark.parametrize("shape", [(20, 300), (300, 20), (5, 20, 30)])
@pytest.mark.parametrize("standard_deviation", [200, 15_000])
def test_cut_is_minimal_on_grids_larger_than_a_diffusion_block(shape, standard_deviation):
    assert_minimal_cuts(shape, 0, MAX_EDGE_CAPACITY, standard_deviation)


@pytest.mark.parametrize("shape", [(150, 11), (70, 4, 5)])
@pytest.mark.parametrize("standard_deviation", [200, 15_000])
def test_cut_is_minimal_when_computed_in_bands(monkeypatch, shape, standard_deviation):
    monkeypatch.setattr(maxflow, "_NODES_PER_BAND", 100)
    assert_minimal_cuts(shape, 0, MAX_EDGE_CAPACITY, standard_deviation)


@pytest.mark.parametrize("shape", [(40, 50), (6, 15, 20)])
@pytest.mark.parametrize("max_capacity", [30, 300])
def test_cut_is_minimal_when_the_network_is_reversed(shape, max_capacity):
    assert_minimal_cuts(shape, 0, max_capacity, standard_deviation=1000, mean=600)


def test_cut_is_minimal_with_small_node_batches(monkeypatch):
    # Compiled kernels freeze _NODE_BATCH_SIZE, so run their Python source.
    for name in ("_search_breadth_first", "_discharge_nodes"):
        monkeypatch.setattr(maxflow, name, getattr(maxflow, name).py_func)
    monkeypatch.setattr(maxflow, "_NODE_BATCH_SIZE", 3)
    monkeypatch.setattr(maxflow, "np", _SignedNumpy())
    assert_minimal_cuts((9, 8), 0, 100, 150)


class _SignedNumpy:
    """NumPy with a signed ``uint64``, since uncompiled kernels cannot convert negative offsets to it."""

    uint64 = int

    def __getattr__(self, name):
        return getattr(np, name)


def test_cut_can_be_cancelled():
    cancel_event = Event()
    cancel_event.set()
    with cancellation_scope(cancel_event), pytest.raises(Cancelled):
        GridMinCut((4, 4)).compute_min_cut()


def measure_boundary(inside, spacing):
    endpoint_slices = map(get_endpoint_slices, get_edge_directions(inside.ndim))
    cut_edge_counts = [
        np.count_nonzero(inside[start_slices] != inside[end_slices])
        for start_slices, end_slices in endpoint_slices
    ]
    return cut_edge_counts @ compute_crofton_weights(spacing) * np.prod(spacing) / min(spacing[-2:])


@pytest.mark.parametrize(
    ("spacing", "tolerance"),
    [((1, 1), 0.02), ((0.5, 1), 0.03), ((1, 1, 1), 0.05), ((2, 1, 1), 0.05), ((4, 0.8, 0.8), 0.07)],
)
def test_crofton_weights_give_the_circumference_or_surface_of_a_ball(spacing, tolerance):
    radius = 24
    axes = np.meshgrid(*(np.arange(-30.3, 30, step) for step in spacing), indexing="ij", sparse=True)
    ball = sum(axis**2 for axis in axes) < radius**2
    expected = 2 * np.pi * radius if len(spacing) == 2 else 4 * np.pi * radius**2
    assert measure_boundary(ball, spacing) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("angle", np.radians([0, 10, 22.5, 45, 60]))
def test_square_perimeter_is_rotation_invariant(angle):
    y, x = np.mgrid[-150:150, -150:150] + 0.5
    rotated_x, rotated_y = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    square = np.maximum(np.abs(rotated_x), np.abs(rotated_y)) < 100
    assert measure_boundary(square, (1, 1)) == pytest.approx(800, rel=0.05)
