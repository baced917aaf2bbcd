"""Joining the objects of consecutive planes into the objects of a volume."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from pydantic import Field

from ..._utils.frozen_model import FrozenModel
from ..._utils.parallel import raise_if_cancelled
from ..._utils.types import Array, Spacing
from ...image.label_image import LabelImage
from ...methods.stacks import stack_labels
from ...metrics.objects import ObjectMatching
from ...metrics.partition import ContingencyTable
from .objects import split_into_components

_MIN_OVERLAP = 0.5  # of the smaller cross-section, between adjacent planes
_MAX_GAP_FRACTION = 0.25  # of the typical diameter
_MAX_GAP_PLANES = 4
_NECK_RATIOS = (0.6, 0.3, 0.8)  # the default first
_MIN_VOLUME_FRACTION = 0.1  # of the median annotated object


class PlaneJoining(FrozenModel):
    """How cross-sections become objects. Lengths are in pixels of the prediction.

    Attributes
    ----------
    anisotropy
        The Z spacing in image pixels, for a volume that does not record it.
    min_volume
        Smaller objects are dropped.
    max_neck_ratio
        An object is split where its cross-section is under this fraction of the maxima on both sides.
    """

    anisotropy: float = Field(default=1.0, gt=0, le=1e6)
    min_volume: float = Field(default=0.0, ge=0)
    max_neck_ratio: float = Field(default=_NECK_RATIOS[0], ge=0, le=1)

    @classmethod
    def from_volumes(cls, volumes: Sequence[LabelImage], pixel_size: float) -> Self:
        """Measure the anisotropy and the object size of annotated `volumes`."""
        anisotropies = [_compute_anisotropy(volume.spacing) or 1.0 for volume in volumes]
        sizes = [
            anisotropy * np.unique(volume.labels[volume.foreground], return_counts=True)[1] / pixel_size**3
            for volume, anisotropy in zip(volumes, anisotropies, strict=True)
        ]
        min_volume = _MIN_VOLUME_FRACTION * np.median(np.concatenate(sizes))
        return cls(anisotropy=np.median(anisotropies), min_volume=min_volume)

    def fit_neck_ratio(self, volumes: Sequence[LabelImage], pixel_size: float, typical_area: float) -> Self:
        """Return the joining that best rebuilds the objects of `volumes` from their cross-sections."""
        joinings = [self.replace(max_neck_ratio=ratio) for ratio in _NECK_RATIOS]
        scores = np.zeros(len(joinings))
        for volume in volumes:
            sections = stack_labels(
                map(split_into_components, volume.labels), volume.labels.shape[:1], "instances"
            )
            for index, joining in enumerate(joinings):
                labels = joining.join_planes(sections.copy(), volume.spacing, pixel_size, typical_area)
                matching = ObjectMatching(ContingencyTable.from_labels(volume.labels, labels), 0.5)
                scores[index] += len(matching.match_ious) / (matching.true_count + matching.predicted_count)
        return joinings[scores.argmax()]

    def join_planes(
        self, labels: Array, spacing: Spacing | None, pixel_size: float, typical_area: float
    ) -> Array:
        """Relabel the ``(Z, Y, X)`` `labels` in place, whose cross-sections all have distinct labels.

        `pixel_size` is the width of a pixel of the prediction in image pixels, and `typical_area` that of
        `ObjectDecoding`.
        """
        plane_distance = (_compute_anisotropy(spacing) or self.anisotropy) / pixel_size
        relative_distance = plane_distance / (2 * math.sqrt(typical_area / math.pi))
        areas = np.zeros(int(labels.max()) + 1, np.int64)
        for plane in labels:
            values, counts = np.unique(plane[plane > 0], return_counts=True)
            areas[values] = counts
        successors = _link_cross_sections(labels, len(areas), relative_distance)
        objects = np.zeros(len(areas), np.int32)
        chains = [
            part
            for chain in _iter_chains(successors, areas)
            for part in _split_at_necks(chain, areas, self.max_neck_ratio, relative_distance)
        ]
        for label, chain in enumerate(chains, 1):
            objects[chain] = label
        volumes = np.bincount(objects, areas) * plane_distance / pixel_size**2
        is_kept = (volumes >= self.min_volume) & (volumes > 0)
        lookup_table = (is_kept * np.cumsum(is_kept, dtype=np.int32))[objects]
        for plane in labels:
            plane[...] = lookup_table[plane]
        return labels


def _compute_anisotropy(spacing: Spacing | None) -> float | None:
    """Return the Z spacing in pixels of a plane, or None if it is unknown."""
    return spacing[0] / math.sqrt(spacing[1] * spacing[2]) if spacing and len(spacing) == 3 else None


def _link_cross_sections(labels: Array, label_count: int, relative_distance: float) -> Array:
    """Return for each label the one that continues it in a later plane, or 0."""
    successors, has_predecessor = np.zeros(label_count, np.int64), np.zeros(label_count, bool)
    # The further apart the planes are, the more an inclined object shifts between them.
    min_overlap = _MIN_OVERLAP * max(1 - relative_distance, 0.4)
    for offset in range(1, 2 + min(int(_MAX_GAP_FRACTION / relative_distance), _MAX_GAP_PLANES)):
        for plane, later_plane in zip(labels, labels[offset:], strict=False):
            raise_if_cancelled()
            table = ContingencyTable.from_labels(plane, later_plane)
            pairs = ObjectMatching(table, 0.5)
            smaller_areas = np.minimum(table.true_sizes[pairs.rows], table.predicted_sizes[pairs.columns])
            for pair in np.argsort(-pairs.ious, kind="stable"):
                first, second = (
                    table.true_labels[pairs.rows[pair]],
                    table.predicted_labels[pairs.columns[pair]],
                )
                is_free = not successors[first] and not has_predecessor[second]
                if is_free and pairs.intersections[pair] >= min_overlap * smaller_areas[pair]:
                    successors[first], has_predecessor[second] = second, True
    return successors


def _iter_chains(successors: Array, areas: Array) -> Iterator[list[int]]:
    for label in np.setdiff1d(np.flatnonzero(areas), successors).tolist():
        chain = [label]
        while successors[chain[-1]]:
            chain.append(int(successors[chain[-1]]))
        yield chain


def _split_at_necks(
    chain: list[int], areas: Array, max_ratio: float, relative_distance: float
) -> list[list[int]]:
    """Split `chain` where its area has a deep minimum, as between two nuclei on top of each other."""
    from scipy.ndimage import gaussian_filter1d

    profile = gaussian_filter1d(areas[chain].astype(float), max(0.05 / relative_distance, 0.1))
    peaks = np.minimum(np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1])
    neck = int(np.argmin(profile / peaks))
    if profile[neck] >= max_ratio * peaks[neck]:
        return [chain]
    return [
        part
        for half in (chain[:neck], chain[neck:])
        for part in _split_at_necks(half, areas, max_ratio, relative_distance)
    ]
