"""Thresholds based on a histogram's class statistics, its shape, or a mixture of two Gaussians."""

import math
from functools import cached_property

import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.jit import jit_inline, jit_kernel
from ..._utils.parallel import OnceCache
from ..._utils.types import Array

_NO_SOLUTION_MESSAGE = "No threshold satisfies this method's criterion."

_MAX_SMOOTHING_PASSES = 10_000

_MAX_EM_ITERATIONS = 200_000
_EM_TOLERANCE = 2.0**-52
_UNDERFLOW_EXPONENT = -745.13  # exp() underflows to 0 below this
_NO_CONVERGENCE_MESSAGE = "The two Gaussians fitted to the histogram do not converge."


class ThresholdStatistics(OnceCache):
    """Class statistics of a histogram, as ``(2, bin_count)`` arrays.

    Column ``t`` describes the lower class (bins up to ``t``) and the upper class (bins above ``t``).
    """

    def __init__(self, counts: Array) -> None:
        super().__init__()
        self.counts = counts.astype(np.float64)
        self.bin_indices = np.arange(counts.size, dtype=np.float64)
        self.pixel_count = self.counts.sum()
        self.mean = float((self.counts * self.bin_indices).sum() / self.pixel_count)
        self.class_sizes = self.sum_per_class(self.counts)
        self.class_fractions = self.class_sizes / self.pixel_count

    @staticmethod
    def sum_per_class(bin_values: Array) -> Array:
        """Sum ``bin_values`` per class. The upper class is summed in reverse to avoid cancellation."""
        return np.stack([bin_values.cumsum(), np.append(bin_values[:0:-1].cumsum()[::-1], 0.0)])

    @cached_property
    def means(self) -> Array:
        return self.sum_per_class(self.counts * self.bin_indices) / self.class_sizes

    @cached_property
    def variances(self) -> Array:
        return self.sum_per_class(self.counts * self.bin_indices**2) / self.class_sizes - self.means**2


def find_first_maximum(criterion: Array) -> int:
    """Return the index of the first finite maximum of ``criterion``, or 0 if no value is finite."""
    return int(np.where(np.isfinite(criterion), criterion, -np.inf).argmax())


def round_half_up(value: float) -> int:
    return math.floor(value + 0.5)


def threshold_mean(statistics: ThresholdStatistics) -> int:
    return math.floor(statistics.mean)


def threshold_median(statistics: ThresholdStatistics) -> int:
    """Return the bin whose cumulative fraction is nearest to 0.5."""
    return find_first_maximum(-np.abs(statistics.class_fractions[0] - 0.5))


def threshold_otsu(statistics: ThresholdStatistics) -> int:
    """Maximize the between-class variance."""
    lower_means, upper_means = statistics.means
    return find_first_maximum(statistics.class_sizes.prod(axis=0) * (lower_means - upper_means) ** 2)


def threshold_imagej_default(statistics: ThresholdStatistics) -> int:
    """Return the threshold of ImageJ's "Default" variant of IsoData."""
    midpoints = statistics.means.mean(axis=0)
    is_converged = (midpoints < statistics.bin_indices + 2) | (
        statistics.bin_indices >= statistics.bin_indices.size - 3
    )
    return round_half_up(midpoints[is_converged.argmax()])


def threshold_isodata(statistics: ThresholdStatistics) -> int:
    """Return the first bin that equals the rounded midpoint of the class means."""
    candidates = np.arange(np.flatnonzero(statistics.counts)[1] + 1, statistics.bin_indices.size - 1)
    lower_means = np.floor(statistics.means[0, candidates - 1])
    upper_means = np.floor(statistics.means[1, candidates])
    solutions = candidates[candidates == np.floor((lower_means + upper_means) / 2 + 0.5)]
    if solutions.size == 0:
        raise MethodFailed(_NO_SOLUTION_MESSAGE)
    return int(solutions[0])


def threshold_iterated_intermeans(statistics: ThresholdStatistics) -> int:
    """Iterate from the mean to a fixed point of the midpoint of the class means."""
    threshold = threshold_mean(statistics)
    for _ in statistics.bin_indices:  # the iteration is monotonic, which bounds its length
        midpoint = statistics.means[:, threshold].mean()
        if np.isnan(midpoint):
            break
        if math.floor(midpoint) == threshold:
            return threshold
        threshold = math.floor(midpoint)
    raise MethodFailed(_NO_SOLUTION_MESSAGE)


def threshold_li(statistics: ThresholdStatistics) -> int:
    """Minimize the cross entropy by Li and Tam's iteration, with Fiji's rounding."""
    estimate = statistics.mean
    for _ in statistics.bin_indices:
        threshold = round_half_up(estimate)
        lower_mean, upper_mean = np.nan_to_num(statistics.means[:, threshold])
        next_estimate = (
            round_half_up((lower_mean - upper_mean) / np.log(lower_mean / upper_mean))
            if lower_mean and upper_mean
            else 0
        )
        if abs(next_estimate - estimate) <= 0.5:
            return threshold
        estimate = next_estimate
    raise MethodFailed(_NO_SOLUTION_MESSAGE)


def threshold_imagej_moments(statistics: ThresholdStatistics) -> int:
    exceeds_fraction = statistics.class_fractions[0] > _compute_moment_fraction(statistics)
    if not exceeds_fraction.any():
        raise MethodFailed(_NO_SOLUTION_MESSAGE)
    return int(exceeds_fraction.argmax())


def threshold_histthresh_moments(statistics: ThresholdStatistics) -> int:
    return find_first_maximum(-np.abs(statistics.class_fractions[0] - _compute_moment_fraction(statistics)))


def _compute_moment_fraction(statistics: ThresholdStatistics) -> float:
    """Return the dark fraction of the binary image with the same first three moments (Tsai 1985)."""
    m1, m2, m3 = (
        (statistics.counts * statistics.bin_indices**power).sum() / statistics.pixel_count
        for power in (1, 2, 3)
    )
    variance = m2 - m1**2
    c0, c1 = (m1 * m3 - m2**2) / variance, (m1 * m2 - m3) / variance
    return 0.5 - (m1 + c1 / 2) / np.sqrt(c1**2 - 4 * c0)


def threshold_imagej_intermodes(statistics: ThresholdStatistics) -> int:
    return int(_find_peaks(_get_bimodal_histogram(statistics, divide_last=True)).sum() // 2)


def threshold_histthresh_intermodes(statistics: ThresholdStatistics) -> int:
    return int(_find_peaks(_get_bimodal_histogram(statistics, divide_last=False)).sum() // 2)


def threshold_imagej_minimum(statistics: ThresholdStatistics) -> int:
    smoothed = _get_bimodal_histogram(statistics, divide_last=True)
    return 1 + int(((smoothed[:-2] > smoothed[1:-1]) & (smoothed[1:-1] <= smoothed[2:])).argmax())


def threshold_histthresh_minimum(statistics: ThresholdStatistics) -> int:
    smoothed = _get_bimodal_histogram(statistics, divide_last=False)
    local_minima = 1 + np.flatnonzero((smoothed[:-2] >= smoothed[1:-1]) & (smoothed[1:-1] <= smoothed[2:]))
    return int(local_minima[local_minima > _find_peaks(smoothed)[0]][0])


def threshold_triangle(statistics: ThresholdStatistics) -> int:
    """Maximize the distance between the histogram and the line from its peak to its longer tail's end."""
    last_bin = statistics.counts.size - 1
    peak_bin = int(statistics.counts.argmax())
    is_mirrored = peak_bin < last_bin - peak_bin
    counts, peak_bin = (
        (statistics.counts[::-1], last_bin - peak_bin) if is_mirrored else (statistics.counts, peak_bin)
    )
    distances = counts[peak_bin] * statistics.bin_indices[: peak_bin + 1] - peak_bin * (
        counts[: peak_bin + 1] - counts[0]
    )
    threshold = int(distances.argmax()) - 1
    return last_bin - threshold if is_mirrored else threshold


def threshold_concavity(statistics: ThresholdStatistics) -> int:
    """Return the local maximum of the distance to the convex hull that has the most balanced classes."""
    hull_distances = _compute_upper_hull(statistics.counts) - statistics.counts
    is_concavity = np.pad(
        (hull_distances[:-2] < hull_distances[1:-1]) & (hull_distances[1:-1] >= hull_distances[2:]), 1
    )
    return find_first_maximum(is_concavity * statistics.class_sizes.prod(axis=0))


def _compute_upper_hull(counts: Array) -> Array:
    """Return the height of the upper convex hull of ``counts`` at each bin (monotone chain algorithm)."""
    heights = counts.tolist()
    vertices: list[int] = []
    for bin_index, height in enumerate(heights):
        while len(vertices) > 1:
            left, middle = vertices[-2:]
            if (heights[middle] - heights[left]) * (bin_index - left) > (height - heights[left]) * (
                middle - left
            ):
                break
            vertices.pop()
        vertices.append(bin_index)
    return np.interp(np.arange(counts.size), vertices, counts[vertices])


def _find_peaks(counts: Array) -> Array:
    return 1 + np.flatnonzero((counts[:-2] < counts[1:-1]) & (counts[1:-1] > counts[2:]))


def _get_bimodal_histogram(statistics: ThresholdStatistics, *, divide_last: bool) -> Array:
    """Return the histogram smoothed until it has two peaks, cached in ``statistics``.

    ``divide_last`` selects Fiji's order of operations instead of HistThresh's. Their rounding errors differ,
    which occasionally shifts a peak.
    """
    padded = np.pad(statistics.counts, 1)
    smoothed = statistics.get_or_compute(
        ("smoothed", divide_last), lambda: _smooth_until_bimodal(padded, padded.copy(), divide_last)
    )[1:-1]
    if _find_peaks(smoothed).size != 2:
        raise MethodFailed("Smoothing does not reduce the histogram to exactly two peaks.")
    return smoothed


@jit_kernel
def _smooth_until_bimodal(counts: Array, buffer: Array, divide_last: bool) -> Array:
    """Apply a 3-bin mean filter to zero-padded ``counts`` until two peaks remain. Overwrites both arrays."""
    third = 1 / 3
    for _ in range(_MAX_SMOOTHING_PASSES):
        # Slices let LLVM vectorize the loops.
        left, center, right, smoothed = counts[:-2], counts[1:-1], counts[2:], buffer[1:-1]
        peak_count = np.int64(0)
        for i in range(np.uint64(1), np.uint64(center.size - 1)):
            peak_count += np.int64((left[i] < center[i]) & (center[i] > right[i]))
        if peak_count == 2:
            break
        if divide_last:
            for i in range(center.size):
                smoothed[i] = (left[i] + center[i] + right[i]) / 3
        else:
            for i in range(center.size):
                smoothed[i] = third * left[i] + third * center[i] + third * right[i]
        counts, buffer = buffer, counts
    return counts


def threshold_minimum_error(statistics: ThresholdStatistics) -> int:
    """Minimize Kittler and Illingworth's criterion over all bins."""
    errors = statistics.class_fractions * np.log(np.sqrt(statistics.variances) / statistics.class_fractions)
    return find_first_maximum(-errors.sum(axis=0))


def threshold_iterated_minimum_error(statistics: ThresholdStatistics) -> int:
    """Iterate from the mean to a threshold at which the Gaussians of its two classes intersect."""
    threshold = math.floor(statistics.mean)
    visited = set()
    while threshold not in visited:
        visited.add(threshold)
        next_threshold = _find_gaussian_intersection(
            statistics.class_fractions[:, threshold],
            statistics.means[:, threshold],
            statistics.variances[:, threshold],
        )
        if next_threshold == threshold:
            return threshold
        if not 0 <= next_threshold < statistics.bin_indices.size:
            raise MethodFailed("The two Gaussians fitted to the histogram intersect outside its range.")
        threshold = next_threshold
    raise MethodFailed(_NO_CONVERGENCE_MESSAGE)


def threshold_maximum_likelihood(statistics: ThresholdStatistics) -> int:
    """Fit a two-Gaussian mixture, initialized at the histogram's minimum, and return the intersection."""
    try:
        initial_threshold, initialization_error = threshold_histthresh_minimum(statistics), None
    except MethodFailed as error:
        initial_threshold, initialization_error = 0, error
    mixture = np.stack(
        [
            statistics.class_fractions[:, initial_threshold],
            statistics.means[:, initial_threshold],
            statistics.variances[:, initial_threshold],
        ]
    )
    if (mixture[2] == 0).any():
        if initialization_error:
            raise initialization_error
        return initial_threshold
    if not _fit_mixture(statistics.counts / statistics.pixel_count, mixture, np.empty((3, 2))):
        raise MethodFailed(_NO_CONVERGENCE_MESSAGE)
    return _find_gaussian_intersection(*mixture)


def _find_gaussian_intersection(weights: Array, means: Array, variances: Array) -> int:
    w0, w1, w2 = (-np.diff(means**power / variances)[0] for power in range(3))
    # Both original programs use log10 instead of ln. The error is kept to reproduce their results.
    w2 += np.log10(variances[0] * weights[1] ** 2 / (variances[1] * weights[0] ** 2))
    discriminant = w1**2 - w0 * w2
    if discriminant < 0:
        raise MethodFailed("The two Gaussians fitted to the histogram do not intersect.")
    intersection = (w1 + np.sqrt(discriminant)) / w0
    if not np.isfinite(intersection):
        raise MethodFailed(
            "Two Gaussians cannot be fitted: a class is empty, or their variances give no intersection."
        )
    return math.floor(intersection)


@jit_kernel
def _fit_mixture(probabilities: Array, mixture: Array, sums: Array) -> bool:
    """Run expectation–maximization in place on ``mixture`` and return whether it converged.

    ``mixture`` has the rows weight, mean and variance, and a column per component. ``sums`` is a scratch
    array of the same shape.
    """
    for _ in range(_MAX_EM_ITERATIONS):
        log_amplitudes = (
            math.log(mixture[0, 0] / math.sqrt(mixture[2, 0])),
            math.log(mixture[0, 1] / math.sqrt(mixture[2, 1])),
        )
        half_precisions = 0.5 / mixture[2, 0], 0.5 / mixture[2, 1]
        sums[0, 0] = sums[1, 0] = sums[2, 0] = sums[0, 1] = sums[1, 1] = sums[2, 1] = 0.0
        for bin_index in range(probabilities.size):
            lower_log_density = log_amplitudes[0] - half_precisions[0] * (bin_index - mixture[1, 0]) ** 2
            upper_log_density = log_amplitudes[1] - half_precisions[1] * (bin_index - mixture[1, 1]) ** 2
            if not (lower_log_density > _UNDERFLOW_EXPONENT or upper_log_density > _UNDERFLOW_EXPONENT):
                return False
            if probabilities[bin_index]:
                membership = 1 / (1 + math.exp(upper_log_density - lower_log_density))
                _accumulate_moments(sums, 0, bin_index, membership * probabilities[bin_index])
                _accumulate_moments(sums, 1, bin_index, (1 - membership) * probabilities[bin_index])
        is_converged = False
        for component in range(2):
            weight, mean = sums[0, component], sums[1, component] / sums[0, component]
            is_converged |= (
                abs(weight - mixture[0, component]) < _EM_TOLERANCE
                or abs(mean - mixture[1, component]) < _EM_TOLERANCE
            )
            mixture[0, component] = weight
            mixture[1, component] = mean
            mixture[2, component] = sums[2, component] / weight - mean**2
        if is_converged:
            return True
    return False


@jit_inline
def _accumulate_moments(sums: Array, component: int, bin_index: int, weight: float) -> None:
    sums[0, component] += weight
    sums[1, component] += weight * bin_index
    sums[2, component] += weight * bin_index * bin_index
