"""Graph cuts, compared with PyMaxflow and OpenCV's GrabCut."""

from functools import partial

import cv2
import maxflow
import numpy as np

import napari_segjury as sj
from napari_segjury.image.preprocessed_image import PreprocessedImage
from napari_segjury.methods.graph_cut import chan_vese
from napari_segjury.methods.graph_cut.chan_vese import (
    compute_bright_region_histogram,
    compute_region_histogram,
)
from napari_segjury.methods.graph_cut.maxflow import compute_crofton_weights, get_edge_directions
from napari_segjury.samples.synthetic import make_sample
from tests.benchmarks.timing import Row, measure_duration

SHAPE = (1024, 1360)


def segment_with_pymaxflow(image, key):
    """Minimize the same energy, with the same initialization and stopping criterion."""
    preprocessed_image = PreprocessedImage(image.pixels, is_color=image.is_rgb)
    options = sj.METHODS[key].resolve_parameters({}, preprocessed_image.spatial_shape)
    if key == "GC_CV":
        border_gray = np.median(preprocessed_image.gray8[preprocessed_image.border_indices])
        data_term = partial(
            chan_vese.compute_chan_vese_data_term, border_gray=border_gray, reach=options["reach"]
        )
        inside_counts = compute_bright_region_histogram(preprocessed_image)
    else:
        data_term, inside_counts = (
            chan_vese.compute_gaussian_data_term,
            chan_vese.rank_initial_regions(preprocessed_image)[0],
        )
    structure = np.zeros((3, 3))
    structure[*(get_edge_directions(2) + 1).T] = options["smoothness"] * compute_crofton_weights((1, 1))
    counts = preprocessed_image.histogram8.counts
    for _ in range(options["iterations"]):
        graph = maxflow.Graph[float](preprocessed_image.gray8.size, 4 * preprocessed_image.gray8.size)
        nodes = graph.add_grid_nodes(preprocessed_image.spatial_shape)
        graph.add_grid_edges(nodes, structure=structure, symmetric=True)
        terminal_capacities = data_term(inside_counts, counts - inside_counts)[preprocessed_image.gray8]
        graph.add_grid_tedges(nodes, terminal_capacities.clip(0), (-terminal_capacities).clip(0))
        graph.maxflow()
        mask = ~graph.get_grid_segments(nodes)
        previous_counts, inside_counts = inside_counts, compute_region_histogram(preprocessed_image, mask)
        if np.abs(inside_counts - previous_counts).sum() <= chan_vese.CONVERGENCE_TOLERANCE * min(
            inside_counts.sum(), (counts - inside_counts).sum()
        ):
            break
    return mask


def measure_two_region_row(name, image, key):
    masks = []
    peer_duration = measure_duration(
        lambda: masks.append(segment_with_pymaxflow(image, key)), 1, warm_up=False
    )
    agreement = np.mean(masks[0] == sj.segment(image, key, cleanup="none"))
    assert max(agreement, 1 - agreement) > 0.999, "The peer did not solve the same problem."
    return Row(
        f"{key}, {name}",
        measure_duration(lambda: sj.segment(image, key)),
        "PyMaxflow",
        peer_duration,
        must=4,
        goal=15,
    )


def measure_grabcut_row(name, image):
    border = sj.METHODS["GC_R_RGB"].resolve_parameters({}, SHAPE)["border"]
    rectangle = (border, border, SHAPE[1] - 2 * border, SHAPE[0] - 2 * border)
    cv2.setRNGSeed(0)
    peer_duration = measure_duration(
        lambda: cv2.grabCut(image.pixels, None, rectangle, None, None, 5, cv2.GC_INIT_WITH_RECT),
        1,
        warm_up=False,
    )
    duration = measure_duration(lambda: sj.segment(image, "GC_R_RGB"))
    return Row(f"GC_R_RGB, {name}", duration, "cv2.grabCut", peer_duration, must=10, goal=40)


def measure_rows():
    images = {key: make_sample(key, shape=SHAPE)[0] for key in ("nuclei", "vis", "uv", "tissue")}
    for key in ("GC_CV", "GC_RD"):
        yield measure_two_region_row("nuclei", images["nuclei"], key)
        yield measure_two_region_row("cross-section", images["vis"], key)
        yield measure_two_region_row("tissue", images["tissue"], key)
    yield measure_grabcut_row("cross-section", images["vis"])
    yield measure_grabcut_row("cross-section in UV", images["uv"])
