"""Chan–Vese and Rousson–Deriche segmentation by graph cuts (Daněk 2012).

Both alternate between fitting an intensity model to each of two regions and computing the minimum cut. A
region is represented by its 256-bin histogram.
"""

from collections.abc import Callable
from functools import partial

import cv2
import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.parallel import raise_if_cancelled
from ..._utils.types import Array, Mask
from ...image.exposure import count_levels
from ...image.preprocessed_image import PreprocessedImage
from .maxflow import MAX_EDGE_CAPACITY, MAX_TERMINAL_CAPACITY, GridMinCut, compute_crofton_weights

GRAY_LEVELS = np.arange(256.0)
QUANTIZATION_VARIANCE = 1 / 12
"""The variance of rounding to integers, used as the minimum variance of 8-bit values."""
_LOCAL_WINDOW_SHAPE = (5, 5)

DataTermFunction = Callable[[Array, Array], Array]
"""Maps the inside and outside histograms to each gray level's energy gain for being inside."""

CONVERGENCE_TOLERANCE = 0.005
"""The histogram change, as a fraction of the smaller region, at which iteration stops."""

# As a fraction of the contrast. Without it, a noise-free region loses every halo and shadow to the other.
_MIN_RELATIVE_STANDARD_DEVIATION = 0.08
_MIN_WEIGHT_SCALE = 0.01


def compute_region_histogram(image: PreprocessedImage, region: Mask) -> Array:
    """Return the 256-bin histogram of the valid pixels in ``region``."""
    region = region if image.valid_mask is None else region & image.valid_mask
    return count_levels(image.gray8.ravel(), 256, where=region.ravel())


def compute_histogram_mean(counts: Array) -> float:
    return float(counts @ GRAY_LEVELS / counts.sum())


def compute_histogram_variance(counts: Array) -> float:
    return (
        float(np.average((GRAY_LEVELS - compute_histogram_mean(counts)) ** 2, weights=counts))
        + QUANTIZATION_VARIANCE
    )


def compute_bright_region_histogram(image: PreprocessedImage) -> Array:
    """Return the histogram of the pixels with a high local mean, or zeros if that mean is constant."""

    def compute_histogram() -> Array:
        local_mean = _compute_local_mean(image.gray8)
        inside_counts = _compute_upper_class_histogram(image, local_mean, initial_offset=0.0)
        if not inside_counts.any():
            return inside_counts
        outside_counts = image.histogram8.counts - inside_counts
        contrast = compute_histogram_mean(inside_counts) - compute_histogram_mean(outside_counts)
        if contrast**2 > min(map(compute_histogram_variance, (inside_counts, outside_counts))):
            return inside_counts
        # That split only bisected the background noise, so any objects lie in the histogram's tail.
        return _compute_upper_class_histogram(image, local_mean, initial_offset=0.5)

    return image.get_or_compute("bright region histogram", compute_histogram)


def compute_textured_region_histogram(image: PreprocessedImage) -> Array:
    """Return the histogram of the pixels with a high local deviation, or zeros if that is constant."""
    gray = image.gray8
    deviation = cv2.absdiff(gray.reshape(1, -1), _compute_local_mean(gray).reshape(1, -1)).reshape(gray.shape)
    return _compute_upper_class_histogram(image, _compute_local_mean(deviation), initial_offset=0.0)


def _compute_local_mean(values: Array) -> Array:
    planes = values.reshape(-1, *values.shape[-2:])
    return np.stack([cv2.blur(plane, _LOCAL_WINDOW_SHAPE) for plane in planes]).reshape(values.shape)


def _compute_upper_class_histogram(image: PreprocessedImage, feature: Array, initial_offset: float) -> Array:
    """Split the uint8 ``feature`` image by 2-means, and return the gray histogram of the upper class.

    The initial threshold lies at the fraction ``initial_offset`` from the mean to the farthest value.
    """
    counts = count_levels(image.select_valid_values(feature), 256)
    if np.count_nonzero(counts) < 2:
        return np.zeros_like(counts)
    mean = compute_histogram_mean(counts)
    threshold = int(mean + initial_offset * max(np.flatnonzero(counts)[[0, -1]] - mean, key=abs))
    for _ in GRAY_LEVELS:
        upper_counts = np.where(threshold < GRAY_LEVELS, counts, 0)
        previous_threshold = threshold
        threshold = int(
            (compute_histogram_mean(upper_counts) + compute_histogram_mean(counts - upper_counts)) / 2
        )
        if threshold == previous_threshold:
            break
    return compute_region_histogram(image, feature > threshold)


def segment_chan_vese(image: PreprocessedImage, *, smoothness: float, reach: float, iterations: int) -> Mask:
    """Return one of two regions that minimize squared error plus ``smoothness`` times boundary length."""
    border_gray = float(np.median(image.select_border_values(image.gray8)))
    data_term = partial(compute_chan_vese_data_term, border_gray=border_gray, reach=reach)
    return _minimize_energy(image, data_term, compute_bright_region_histogram(image), smoothness, iterations)


def segment_rousson_deriche(image: PreprocessedImage, *, smoothness: float, iterations: int) -> Mask:
    """Return one of two Gaussian regions, with boundary length weighted by ``smoothness``."""
    best_counts, fallback_counts = rank_initial_regions(image)
    try:
        return _minimize_energy(image, compute_gaussian_data_term, best_counts, smoothness, iterations)
    except MethodFailed:  # an initialization that bisects noise fits well, then collapses
        if not fallback_counts.any():
            raise
    return _minimize_energy(image, compute_gaussian_data_term, fallback_counts, smoothness, iterations)


def rank_initial_regions(image: PreprocessedImage) -> list[Array]:
    """Return the histograms of the bright and the textured region, the better two-Gaussian fit first."""
    counts = image.histogram8.counts

    def compute_negative_log_likelihood(inside_counts: Array) -> float:
        if not inside_counts.any():
            return np.inf
        return sum(
            class_counts.sum() * np.log(compute_histogram_variance(class_counts))
            for class_counts in (inside_counts, counts - inside_counts)
        )

    return sorted(
        [compute_bright_region_histogram(image), compute_textured_region_histogram(image)],
        key=compute_negative_log_likelihood,
    )


def compute_chan_vese_data_term(
    inside_counts: Array, outside_counts: Array, *, border_gray: float, reach: float
) -> Array:
    """Return the difference of squared errors, in units of the squared contrast between the regions.

    ``reach`` is the area term −ν of Chan and Vese: a gain per pixel for the region whose mean is farther from
    ``border_gray``.
    """
    inside_mean, outside_mean = compute_histogram_mean(inside_counts), compute_histogram_mean(outside_counts)
    difference = (GRAY_LEVELS - outside_mean) ** 2 - (GRAY_LEVELS - inside_mean) ** 2
    area_term = reach if abs(inside_mean - border_gray) > abs(outside_mean - border_gray) else -reach
    return difference / max((inside_mean - outside_mean) ** 2, QUANTIZATION_VARIANCE) + area_term


def compute_gaussian_data_term(inside_counts: Array, outside_counts: Array) -> Array:
    """Return the log-likelihood ratio of the regions' normal distributions."""
    contrast = compute_histogram_mean(inside_counts) - compute_histogram_mean(outside_counts)
    min_variance = (_MIN_RELATIVE_STANDARD_DEVIATION * contrast) ** 2

    def compute_cost(counts: Array) -> Array:
        variance = compute_histogram_variance(counts) + min_variance
        return ((GRAY_LEVELS - compute_histogram_mean(counts)) ** 2 / variance + np.log(variance)) / 2

    return compute_cost(outside_counts) - compute_cost(inside_counts)


def _minimize_energy(
    image: PreprocessedImage,
    data_term: DataTermFunction,
    inside_counts: Array,
    smoothness: float,
    iterations: int,
) -> Mask:
    """Alternate model fitting and minimum cuts, starting from the histogram ``inside_counts``."""
    counts = image.histogram8.counts
    if not inside_counts.any():
        raise MethodFailed("The image is too uniform or too small to contain two regions.")
    weights = smoothness * compute_crofton_weights(tuple(image.spacing))
    capacity_scale = MAX_EDGE_CAPACITY / max(weights.max(), _MIN_WEIGHT_SCALE)
    graph = GridMinCut(image.spatial_shape)
    for direction, weight in enumerate(weights):
        raise_if_cancelled()
        graph.set_edge_capacities(direction, round(weight * capacity_scale))
    previous_capacities = np.zeros(len(GRAY_LEVELS), np.int32)
    capacity_change = np.empty(image.spatial_shape, np.int32)
    for _ in range(iterations):
        gains = data_term(inside_counts, counts - inside_counts) * capacity_scale
        capacities = np.rint(np.clip(gains, -MAX_TERMINAL_CAPACITY, MAX_TERMINAL_CAPACITY)).astype(np.int32)
        cv2.LUT(
            image.gray8.reshape(1, -1), capacities - previous_capacities, dst=capacity_change.reshape(1, -1)
        )
        graph.add_terminal_capacities(
            capacity_change if image.valid_mask is None else capacity_change * image.valid_mask
        )
        previous_capacities, mask = capacities, graph.compute_min_cut()
        previous_counts, inside_counts = inside_counts, compute_region_histogram(image, mask)
        smaller_area = min(inside_counts.sum(), (counts - inside_counts).sum())
        if smaller_area == 0:
            raise MethodFailed(
                "No region has enough contrast to offset its boundary cost. Lower the smoothness."
            )
        if np.abs(inside_counts - previous_counts).sum() <= CONVERGENCE_TOLERANCE * smaller_area:
            break
    return mask
