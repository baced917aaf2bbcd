"""Thresholds that optimize an entropy criterion: Kapur, Yen, Rényi, Shanbhag and Huang."""

import heapq
import math

import numpy as np

from ..._utils.types import Array
from .histogram_analysis import ThresholdStatistics, find_first_maximum

_SERIES_TERM_COUNT = 50  # the terms decay faster than 2⁻ⁿ, so this reaches float64 precision

_TERM_BATCH_SIZE = 8192
_ROUNDING_MARGIN = 1 - 1e-11
_MAX_FUZZY_MEMBERSHIP = 0.999999  # Fiji assigns zero entropy to a higher membership


def threshold_max_entropy(statistics: ThresholdStatistics) -> int:
    """Maximize the sum of the Shannon entropies of the two classes (Kapur et al. 1985)."""
    weighted_logs = statistics.sum_per_class(statistics.counts * np.log(np.maximum(statistics.counts, 1)))
    return find_first_maximum(
        (np.log(statistics.class_sizes) - weighted_logs / statistics.class_sizes).sum(axis=0)
    )


def threshold_yen(statistics: ThresholdStatistics) -> int:
    """Maximize Yen's correlation criterion, which is the Rényi entropy of order 2."""
    return _maximize_renyi_entropy(statistics, order=2)


def threshold_renyi(statistics: ThresholdStatistics) -> int:
    """Return a weighted mean of the maximum-entropy thresholds of order 0.5, 1 and 2."""
    lowest, middle, highest = sorted(
        [
            _maximize_renyi_entropy(statistics, order=0.5),
            threshold_max_entropy(statistics),
            threshold_yen(statistics),
        ]
    )
    if lowest == highest:
        return lowest
    weights = {(True, False): (0, 1, 3), (False, True): (3, 1, 0)}.get(
        (middle - lowest <= 5, highest - middle <= 5), (1, 2, 1)
    )
    lower_fractions = statistics.class_fractions[0]
    quarter_fraction = (lower_fractions[highest] - lower_fractions[lowest]) / 4
    return math.floor(
        lowest * (lower_fractions[lowest] + quarter_fraction * weights[0])
        + middle * quarter_fraction * weights[1]
        + highest * (1 - lower_fractions[highest] + quarter_fraction * weights[2])
    )


def _maximize_renyi_entropy(statistics: ThresholdStatistics, order: float) -> int:
    entropies = np.log(statistics.sum_per_class(statistics.counts**order) / statistics.class_sizes**order) / (
        1 - order
    )
    return find_first_maximum(entropies.sum(axis=0))


def threshold_shanbhag(statistics: ThresholdStatistics) -> int:
    """Minimize the difference between the fuzzy information of the two classes."""
    occupied_bins = np.flatnonzero(statistics.counts)
    probabilities = statistics.counts[occupied_bins] / statistics.pixel_count
    lower_information = _compute_fuzzy_information(probabilities)
    upper_information = _compute_fuzzy_information(probabilities[::-1])[::-1]
    return int(occupied_bins[find_first_maximum(-np.abs(lower_information[:-1] - upper_information[1:]))])


def _compute_fuzzy_information(probabilities: Array) -> Array:
    """Return −Σᵢ p(i) ln(1 − P(i−1) / 2P(t)) / 2P(t) for every t, where P is the cumulative sum of p.

    The Taylor series of the logarithm turns each term into a cumulative sum, so the cost is linear in the
    number of bins, also for 16-bit images.
    """
    cumulative = probabilities.cumsum()
    previous_cumulative = np.append(0.0, cumulative[:-1])
    # Dividing by `scale` keeps the 50th powers within the range of float64.
    scale = math.sqrt(cumulative[0])
    numerator_ratio, factor_ratio = previous_cumulative / scale, scale / (2 * cumulative)
    numerators, factors, series = probabilities.copy(), np.ones_like(cumulative), np.zeros_like(cumulative)
    for power in range(1, _SERIES_TERM_COUNT + 1):
        numerators *= numerator_ratio
        factors *= factor_ratio
        series += numerators.cumsum() * factors / power
    return series / (2 * cumulative)


def threshold_huang(statistics: ThresholdStatistics) -> int:
    """Minimize Huang's fuzziness exactly, by branch and bound over ranges of candidate thresholds.

    Ranges are visited in order of their lower bound, so most bins of a 16-bit image are never evaluated.
    """
    search = _HuangSearch(statistics)
    best = (np.inf, 0)
    range_heap = [(0.0, 0, search.occupied_bins.size - 1)]
    while range_heap and range_heap[0][0] <= best[0]:
        _, first, last = heapq.heappop(range_heap)
        if (last - first) * search.occupied_bins.size <= _TERM_BATCH_SIZE:
            fuzziness = search.compute_fuzziness(first, last)
            best = min(best, (fuzziness.min(), first + int(fuzziness.argmin())))
        else:
            middle = (first + last) // 2
            for subrange in ((first, middle), (middle + 1, last)):
                heapq.heappush(range_heap, (search.compute_lower_bound(*subrange), *subrange))
    return int(search.occupied_bins[best[1]])


class _HuangSearch:
    """Huang's criterion and its lower bounds. A candidate is an index into ``occupied_bins``."""

    def __init__(self, statistics: ThresholdStatistics) -> None:
        self.occupied_bins = np.flatnonzero(statistics.counts)
        self.counts = statistics.counts[self.occupied_bins]
        self.bin_range = statistics.bin_indices.size - 1
        self.lower_means, self.upper_means = np.nan_to_num(
            statistics.means[:, self.occupied_bins], nan=self.bin_range
        )
        self.entropy_lookup_table = self._compute_entropy(statistics.bin_indices)

    def compute_fuzziness(self, first: int, last: int) -> Array:
        """Return the fuzziness of each candidate from ``first`` to ``last``, inclusive."""
        candidates = np.arange(first, last + 1)[:, None]
        means = np.where(
            np.arange(self.occupied_bins.size) <= candidates,
            self.lower_means[candidates],
            self.upper_means[candidates],
        )
        return (self._compute_entropy(np.abs(self.occupied_bins - means)) * self.counts).sum(axis=1)

    def compute_lower_bound(self, first: int, last: int) -> float:
        """Return a lower bound of the fuzziness of the candidates from ``first`` to ``last``, inclusive."""
        candidates = slice(first, last + 1)
        lower_class_bounds = self._compute_class_lower_bounds(slice(last + 1), self.lower_means[candidates])
        # The last occupied bin has an empty upper class.
        upper_stop = min(last + 1, self.occupied_bins.size - 1)
        upper_class_bounds = self._compute_class_lower_bounds(
            slice(None, first, -1), self.upper_means[first:upper_stop][::-1]
        )
        lower_class_bounds[: len(upper_class_bounds)] += upper_class_bounds[::-1]
        return float(lower_class_bounds.min()) * _ROUNDING_MARGIN

    def _compute_class_lower_bounds(self, bin_slice: slice, means: Array) -> Array:
        """Bound one class's fuzziness as the last bins of ``bin_slice`` join it, giving the ``means``.

        Entropy is concave in the distance to the mean. For bins outside the range of ``means`` it therefore
        lies above the chord between the ends of that range. Bins inside the range contribute 0.
        """
        if not means.size:
            return means
        low, high = math.floor(means.min()), math.ceil(means.max())
        bins = self.occupied_bins[bin_slice]
        counts = self.counts[bin_slice] * ((bins < low) | (bins > high))
        terms = (counts * self.entropy_lookup_table.take(np.abs(bins - end)) for end in (low, high))
        bound_at_low, bound_at_high = (
            term[: -means.size].sum() + term[-means.size :].cumsum() for term in terms
        )
        return bound_at_low + (bound_at_high - bound_at_low) * (means - low) / max(high - low, 1)

    def _compute_entropy(self, distances: Array) -> Array:
        membership = 1 / (1 + distances / self.bin_range)
        return np.where(
            membership > _MAX_FUZZY_MEMBERSHIP,
            0.0,
            -membership * np.log(membership) - (1 - membership) * np.log(1 - membership),
        )
