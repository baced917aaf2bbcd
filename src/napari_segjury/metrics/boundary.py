"""Metrics of the boundaries of a prediction and the ground truth.

The frames of a time series are measured separately. Their boundary pixels and distances are then pooled.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np

from .._utils.parallel import OnceCache
from .._utils.types import Array
from ..image.bitmask import (
    BitMask,
    count_intersection,
    count_set_bits,
    find_boundary_bits,
    gather_masked_values,
    pack_mask,
    sum_masked_values,
)
from .distance_transform import compute_distance_transform, compute_probe_distances
from .scoring_region import ScoringRegion
from .spec import BENES_ZITOVA_2015, HAROUNI_BAGHMALEKI_2018, MetricSpec, safe_divide

_DEFAULT_BAND_PIXELS = 5
_DEFAULT_TOLERANCE_PIXELS = 2
_ROUNDING_FACTOR = 1 + 1e-9  # keeps a distance that equals a limit within it, despite rounding errors


@dataclass(frozen=True)
class BoundaryGeometry:
    """The pixel spacing, with the ``band`` of BHD and the ``tolerance`` of SURFACE_DICE in the same unit."""

    column_count: int
    spacing: tuple[float, ...]
    band: float
    tolerance: float

    @classmethod
    def from_spacing(
        cls, column_count: int, spacing: tuple[float, ...], band: float | None, tolerance: float | None
    ) -> Self:
        """Replace a ``band`` or ``tolerance`` of None with its default for ``spacing``."""
        return cls(
            column_count,
            spacing,
            _DEFAULT_BAND_PIXELS * min(spacing) if band is None else band,
            _DEFAULT_TOLERANCE_PIXELS * min(spacing) if tolerance is None else tolerance,
        )


class FrameBoundary:
    """The ``foreground`` of one plane or volume, with its ``boundary`` of ``length`` pixels."""

    def __init__(self, foreground: BitMask, geometry: BoundaryGeometry) -> None:
        self.foreground = foreground
        self.boundary = find_boundary_bits(foreground, len(geometry.spacing) == 3)
        self.length = count_set_bits(self.boundary)


class GroundTruthBoundary(FrameBoundary):
    """One frame of the ground truth, with the distance map that all predictions share. Thread-safe."""

    def __init__(self, foreground: BitMask, region: BitMask | None, geometry: BoundaryGeometry) -> None:
        super().__init__(foreground, geometry)
        self.geometry, self._region, self._cache = geometry, region, OnceCache()

    @property
    def distance_map(self) -> Array:
        """The distance from each pixel to the boundary."""
        geometry = self.geometry
        return self._cache.get_or_compute(
            "distance_map",
            lambda: compute_distance_transform(self.boundary, geometry.column_count, geometry.spacing),
        )

    @property
    def band(self) -> BitMask:
        """The annotated pixels within ``geometry.band`` of the boundary."""
        return self._cache.get_or_compute("band", self._compute_band)

    @property
    def foreground_distance_sum(self) -> float:
        return self._cache.get_or_compute("foreground_sum", lambda: self.sum_distances(self.foreground))

    def sum_distances(self, pixels: BitMask) -> float:
        """Return the sum of `distance_map` over ``pixels``."""
        word_starts = np.arange(0, self.geometry.column_count, 64)
        word_totals = self._cache.get_or_compute(
            "word_totals", lambda: np.add.reduceat(self.distance_map, word_starts, axis=-1)
        )
        return sum_masked_values(pixels, self.distance_map, word_totals)

    def gather_distances(self, prediction: FrameBoundary) -> Array:
        """Return the distance to this boundary from each boundary pixel of ``prediction``."""
        distances = np.empty(prediction.length)
        gather_masked_values(prediction.boundary, self.distance_map, distances)
        return distances

    def _compute_band(self) -> BitMask:
        band = pack_mask(self.distance_map <= self.geometry.band * _ROUNDING_FACTOR)
        return band if self._region is None else band & self._region


def build_frame_boundaries(
    foreground: BitMask, geometry: BoundaryGeometry, region: ScoringRegion
) -> list[GroundTruthBoundary]:
    """Return the boundary of each frame of the ground truth's ``foreground``, cropped to ``region``."""
    frame_count = region.frame_count
    frame_regions: Sequence[BitMask | None] = (
        [None] * frame_count
        if region.cropped_mask is None
        else _split_frames(pack_mask(region.cropped_mask), frame_count)
    )
    return [
        GroundTruthBoundary(frame, frame_region, geometry)
        for frame, frame_region in zip(_split_frames(foreground, frame_count), frame_regions, strict=True)
    ]


def _split_frames(bits: BitMask, frame_count: int) -> list[BitMask]:
    return list(bits.reshape(frame_count, -1, *bits.shape[1:]))


class DirectedDistances:
    """The distance from each pixel of one boundary to the other boundary, pooled over the frames."""

    def __init__(self, frame_distances: Sequence[Array]) -> None:
        self._distances = frame_distances[0] if len(frame_distances) == 1 else np.concatenate(frame_distances)
        self.sum = float(self._distances.sum())
        self.mean = self.sum / len(self._distances)

    def compute_max(self) -> float:
        return float(self._distances.max())

    def count_within(self, limit: float) -> int:
        return int(np.count_nonzero(self._distances <= limit * _ROUNDING_FACTOR))

    def compute_95th_percentile(self) -> float:
        position, fraction = divmod(0.95 * (len(self._distances) - 1), 1)
        index = int(position)
        # One partition and a minimum are several times faster than np.percentile.
        self._distances.partition(index)
        lower, larger_values = self._distances[index], self._distances[index + 1 :]
        return float(lower + fraction * (larger_values.min() - lower) if fraction else lower)


class BoundaryPair:
    """The boundaries of the ground truth and of one prediction. It is used by a single thread.

    Attributes
    ----------
    true_frames
        ``(ground truth, prediction)`` for each frame in which the ground truth has a boundary.
    shared_frames
        Those of ``true_frames`` in which the prediction has a boundary too.
    total_length
        The number of boundary pixels of both, in all frames.
    has_finite_distances
        Whether there are boundaries, and no frame has only one of the two.
    """

    def __init__(self, ground_truth: Sequence[GroundTruthBoundary], foreground: BitMask) -> None:
        self.geometry = ground_truth[0].geometry
        prediction = (
            FrameBoundary(frame, self.geometry) for frame in _split_frames(foreground, len(ground_truth))
        )
        frames = list(zip(ground_truth, prediction, strict=True))
        self.true_frames = [(true, predicted) for true, predicted in frames if true.length]
        self.shared_frames = [(true, predicted) for true, predicted in self.true_frames if predicted.length]
        self.total_length = sum(true.length + predicted.length for true, predicted in frames)
        self.has_finite_distances = bool(self.shared_frames) and all(
            bool(true.length) == bool(predicted.length) for true, predicted in frames
        )

    @cached_property
    def prediction_to_ground_truth(self) -> DirectedDistances:
        return DirectedDistances([true.gather_distances(predicted) for true, predicted in self.shared_frames])

    @cached_property
    def ground_truth_to_prediction(self) -> DirectedDistances:
        return DirectedDistances(
            [
                compute_probe_distances(predicted.boundary, true.boundary, self.geometry.spacing)
                for true, predicted in self.shared_frames
            ]
        )

    @property
    def both_directions(self) -> tuple[DirectedDistances, DirectedDistances]:
        return self.ground_truth_to_prediction, self.prediction_to_ground_truth


def compute_hausdorff_distance(pair: BoundaryPair) -> float:
    return max(distances.compute_max() for distances in pair.both_directions)


def compute_hausdorff_distance_95(pair: BoundaryPair) -> float:
    return max(distances.compute_95th_percentile() for distances in pair.both_directions)


def compute_mean_absolute_surface_distance(pair: BoundaryPair) -> float:
    return (pair.ground_truth_to_prediction.mean + pair.prediction_to_ground_truth.mean) / 2


def compute_average_surface_distance(pair: BoundaryPair) -> float:
    return (pair.ground_truth_to_prediction.sum + pair.prediction_to_ground_truth.sum) / pair.total_length


def compute_surface_dice(pair: BoundaryPair) -> float:
    if not pair.shared_frames:
        return 0.0
    tolerance = pair.geometry.tolerance
    return sum(distances.count_within(tolerance) for distances in pair.both_directions) / pair.total_length


def compute_normalized_sum_of_distances(pair: BoundaryPair) -> float:
    false_positive_sum = false_negative_sum = foreground_sum = 0.0
    for true, predicted in pair.true_frames:
        false_positive_sum += true.sum_distances(predicted.foreground & ~true.foreground)
        false_negative_sum += true.sum_distances(true.foreground & ~predicted.foreground)
        foreground_sum += true.foreground_distance_sum
    return min(safe_divide(false_positive_sum + false_negative_sum, false_positive_sum + foreground_sum), 1.0)


def compute_band_agreement(pair: BoundaryPair) -> float:
    error_count = sum(
        count_intersection(predicted.foreground ^ true.foreground, true.band)
        for true, predicted in pair.true_frames
    )
    return 1 - safe_divide(error_count, sum(count_set_bits(true.band) for true, _ in pair.true_frames))


def compute_contour_error(pair: BoundaryPair) -> float:
    intersection = sum(
        count_intersection(true.boundary, predicted.boundary) for true, predicted in pair.shared_frames
    )
    union = pair.total_length - intersection
    return safe_divide(union - intersection, union)


_declare_score = partial(MetricSpec, group="boundary", higher_is_better=True)
_declare_error = partial(_declare_score, higher_is_better=False)


def _declare_distance(*, measure: Callable[[BoundaryPair], float], **text_fields: str) -> MetricSpec:
    """Declare a metric in the unit of the spacing. It is infinite if a boundary has no counterpart."""
    return _declare_error(
        measure=lambda pair: measure(pair) if pair.has_finite_distances else math.inf,
        high=math.inf,
        is_distance=True,
        **text_fields,
    )


BOUNDARY_METRICS = (
    _declare_score(
        key="BHD",
        title="Boundary Hamming agreement",
        description="The fraction of correct pixels in a band along the true boundary.",
        measure=compute_band_agreement,
        citation=f"{BENES_ZITOVA_2015}, after Kohli et al. 2009",
    ),
    _declare_distance(
        key="HAUSD",
        title="Hausdorff distance",
        description="The largest distance from a pixel of either boundary to the other boundary.",
        measure=compute_hausdorff_distance,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 23",
    ),
    _declare_distance(
        key="MASD",
        title="Mean absolute surface distance",
        description="The mean distance between the boundaries, with equal weight for each direction.",
        measure=compute_mean_absolute_surface_distance,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 24",
    ),
    _declare_distance(
        key="HAUSD95",
        title="95th-percentile Hausdorff distance",
        description="The Hausdorff distance without the most distant 5% of each boundary.",
        measure=compute_hausdorff_distance_95,
        citation="Huttenlocher et al. 1993",
    ),
    _declare_distance(
        key="ASD",
        title="Average symmetric surface distance",
        description="The mean distance between the boundaries, with equal weight for each pixel.",
        measure=compute_average_surface_distance,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 26",
    ),
    _declare_distance(
        key="BDE",
        title="Boundary displacement error",
        description="The mean distance from the predicted boundary to the true boundary.",
        measure=lambda pair: pair.prediction_to_ground_truth.mean,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 27",
    ),
    _declare_score(
        key="SURFACE_DICE",
        title="Surface Dice",
        description="The fraction of both boundaries that lies within the tolerance of the other.",
        measure=compute_surface_dice,
        citation="Nikolov et al. 2021",
    ),
    _declare_error(
        key="NSD",
        title="Normalised sum of distances",
        description="Incorrect pixels weighted by their distance to the true boundary. Not surface Dice.",
        measure=compute_normalized_sum_of_distances,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 25",
    ),
    _declare_error(
        key="BHD_CONTOUR",
        title="Contour Hamming error",
        description="Pixels on only one of the boundaries over pixels on either.",
        measure=compute_contour_error,
        citation=f"{HAROUNI_BAGHMALEKI_2018}, eq. 29",
    ),
)
