"""Areas, object counts and intensities: as sums that can be added over tiles, and as table columns.

No label image is written, so counting is about 20 times faster than with `cv2.connectedComponents`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from .._utils.jit import as_read_only, jit_kernel
from .._utils.simd import count_trailing_zeros, pack_word, popcount
from .._utils.types import Array, Mask, Shape
from ..image.components import label_components
from ..image.image import Image
from ..image.label_image import LabelImage
from ..image.label_runs import RunLengthLabels, find_unique_labels
from ..methods.stacks import get_independent_shape, is_volume
from ..methods.watershed import find_root

_ONE, _LAST_BIT = np.uint64(1), np.uint64(63)

MeasurementColumns = dict[str, Any]

CLASS_AREA_PREFIX = "area_px_class_"


class RunLengths(NamedTuple):
    """A plane's number of components and of contour corners, and its runs in row-major order.

    Each run has its ``row``, its columns from ``start`` up to ``stop``, and the ``label`` of its component.
    """

    component_count: int
    corner_count: int
    row: Array
    start: Array
    stop: Array
    label: Array

    def compute_areas(self, shape: Shape) -> Array:
        """Return the pixel count of each label, from 0, within the top left window of ``shape``."""
        lengths = (np.minimum(self.stop, shape[1]) - self.start) * (self.row < shape[0])
        return np.bincount(self.label, lengths, self.component_count + 1)


def label_runs(plane: Mask) -> RunLengths:
    """Label the 8-connected components of ``plane`` from 1."""
    component_count, corner_count, table = _merge_runs(*_find_transitions(as_read_only(plane).view(np.uint8)))
    return RunLengths(component_count, corner_count, *table)


@jit_kernel
def _find_transitions(plane: Array) -> tuple[Array, int]:
    """Return a bit for each position in a row where a run starts or stops, and the number of runs."""
    height, width = plane.shape
    transitions, run_count = np.empty((height, width // 64 + 1), np.uint64), 0
    for y in range(height):
        row, carry = plane[y], np.uint64(0)
        for word in range(width // 64 + 1):
            bits = pack_word(row, word)
            transitions[y, word], carry = bits ^ (bits << _ONE | carry), bits >> _LAST_BIT
            run_count += popcount(transitions[y, word])
    return transitions, run_count // 2


@jit_kernel
def _merge_runs(transitions: Array, run_count: int) -> tuple[int, int, Array]:
    """Return the component count, the corner count, and the ``(4, run_count)`` table of runs."""
    table = np.empty((4, run_count), np.int32)
    row, start, stop, parents = table[0], table[1], table[2], table[3]
    run, first_run_above, corner_count, is_in_run = 0, 0, 0, False
    for y in range(transitions.shape[0]):
        first_run_in_row = run
        for word in range(transitions.shape[1]):
            bits = transitions[y, word]
            corner_count += popcount(bits ^ transitions[max(y - 1, 0), word])
            while bits:
                x = 64 * word + count_trailing_zeros(bits)
                bits &= bits - _ONE
                is_in_run = not is_in_run
                if is_in_run:
                    row[run], start[run], parents[run] = y, x, run
                    continue
                stop[run] = x
                while first_run_above < first_run_in_row and stop[first_run_above] < start[run]:
                    first_run_above += 1
                for run_above in range(first_run_above, first_run_in_row):
                    if start[run_above] > x:
                        break
                    root, other_root = find_root(parents, run), find_root(parents, run_above)
                    parents[max(root, other_root)] = min(root, other_root)
                run += 1
        first_run_above = first_run_in_row
    component_count = 0
    for index in range(run):  # a parent precedes its children, so it already has its label
        component_count += parents[index] == index
        parents[index] = component_count if parents[index] == index else parents[parents[index]]
    return component_count, corner_count, table


def make_empty_sums(channels: Sequence[str]) -> Array:
    """Return the `compute_foreground_sums` of an empty mask."""
    return np.zeros(1 + 2 * (len(channels) or 1))


def compute_foreground_sums(image: Image, mask: Mask) -> Array:
    """Return the pixel count of ``mask``, each channel's sum over it, and each channel's missing count.

    NaN and infinite values are missing, and are excluded from the sums.
    """
    sums, channel_count = make_empty_sums(image.channels), len(image.channels) or 1
    totals, missing_counts = sums[1:].reshape(2, -1)
    sums[0] = np.count_nonzero(mask)
    if not sums[0]:
        return sums
    if image.dtype in (np.uint8, np.uint16) and channel_count <= 4:
        rows = image.pixels.reshape(-1, mask.shape[-1], channel_count)
        mask_rows = np.ascontiguousarray(mask).reshape(rows.shape[:2]).view(np.uint8)
        totals[:] = cv2.sumElems(cv2.copyTo(rows, mask_rows))[:channel_count]  # faster than a masked mean
        return sums
    values = image.pixels[mask]
    if (is_missing := _zero_missing_values(values)) is not None:
        missing_counts[:] = is_missing.sum(axis=0)
    totals[:] = values.sum(axis=0, dtype=np.float64)
    return sums


def compute_object_sums(image: Image, labels: Array, object_count: int) -> Array:
    """Return a row for each label from 1: its `compute_foreground_sums`, then its coordinate sum per axis."""
    indices = np.flatnonzero(labels != 0)
    pixel_labels = labels.ravel()[indices].astype(np.intp)

    def sum_by_label(all_weights: Iterable[Array | None]) -> list[Array]:
        return [np.bincount(pixel_labels, weights, object_count + 1)[1:] for weights in all_weights]

    values = image.pixels.reshape(labels.size, -1).take(indices, axis=0)
    is_missing = _zero_missing_values(values)
    columns = sum_by_label((None, *values.T))
    columns += (
        [np.zeros(object_count)] * values.shape[1] if is_missing is None else sum_by_label(is_missing.T)
    )
    columns += sum_by_label(np.unravel_index(indices, labels.shape))
    return np.stack(columns, axis=1, dtype=np.float64)


def _zero_missing_values(values: Array) -> Mask | None:
    """Set the non-finite ``values`` to 0 in place, and return their mask, or None if there are none."""
    if values.dtype.kind != "f" or (is_finite := np.isfinite(values)).all():
        return None
    values[~is_finite] = 0
    return ~is_finite


def compute_class_areas(labels: Array) -> Counter[int]:
    """Return the pixel count of each non-zero value in ``labels``."""
    runs = RunLengthLabels(labels)
    areas = zip(runs.values.tolist(), runs.counts.tolist(), strict=True)
    return Counter({value: int(area) for value, area in areas if value})


def count_objects(labels: LabelImage, *, as_volume: bool = False, min_area: float = 0) -> int | None:
    """Count the instances, or else the fully connected components of each class in each plane or volume.

    Components of a binary mask with fewer than ``min_area`` pixels are not counted.
    Returns None if an axis is of unknown type, because the planes along it may show the same objects.
    """
    array = labels.labels
    independent_shape = get_independent_shape(labels, as_volume=as_volume)
    has_unknown_axis = any(
        axis == "Q" and size > 1 for axis, size in zip(labels.axes, independent_shape, strict=False)
    )
    if has_unknown_axis and array.any():
        return None
    if labels.kind == "instances":
        return int(np.count_nonzero(find_unique_labels(array)))
    masks = [array] if labels.kind == "binary" else (array == value for value in compute_class_areas(array))
    part_shape = array.shape[-3 if is_volume(labels, as_volume=as_volume) else -2 :]
    min_area = min_area if labels.kind == "binary" else 0
    return sum(_count_components(part, min_area) for mask in masks for part in mask.reshape(-1, *part_shape))


def _count_components(mask: Mask, min_area: float) -> int:
    if mask.ndim == 2:
        areas = label_runs(mask).compute_areas(mask.shape)
    else:
        areas = np.bincount(label_components(mask)[0][mask])
    return int(np.count_nonzero(areas[1:] >= min_area))


def get_axis_names(axes: str) -> list[str]:
    """Return each axis's name in tables. Unknown axes are named as in TZYX, if that name is free."""
    names = list(axes.lower())
    for index, default_name in zip(reversed(range(len(names))), "xyzt", strict=False):
        if names[index] == "q" and default_name not in names:
            names[index] = default_name
    return [f"q{index}" if name == "q" else name for index, name in enumerate(names)]


@dataclass(frozen=True)
class MeasurementScale:
    """Converts sums to named columns.

    Attributes
    ----------
    spacing
        The µm between the file's pixels.
    scale
        The height and width of a summed pixel, in the file's pixels.
    """

    channels: tuple[str, ...]
    spacing: tuple[float, ...] | None
    scale: tuple[float, float] = (1.0, 1.0)

    def measure_foreground(self, sums: Array, shape: Shape, object_count: int | None) -> MeasurementColumns:
        """Return one row, from the `compute_foreground_sums` of an image of this spatial ``shape``."""
        columns = {"area_fraction": sums[0] / math.prod(shape), "object_count": object_count}
        return self._compute_size_columns(sums[0]) | columns | self._compute_intensity_columns(sums)

    def measure_classes(self, areas: Mapping[int, int], class_names: Mapping[int, str]) -> MeasurementColumns:
        """Return an area column for each class in ``areas`` or ``class_names``."""
        return {
            f"{CLASS_AREA_PREFIX}{class_names.get(value, value)}": round(
                areas.get(value, 0) * math.prod(self.scale)
            )
            for value in sorted({*areas, *class_names} - {0})
        }

    def measure_objects(self, sums: Array, axes: str = "YX") -> MeasurementColumns:
        """Return columns with one entry per object, from the `compute_object_sums` of an image."""
        areas, coordinate_sums = sums[:, 0], sums[:, -len(axes) :].T
        scales = [1.0] * (len(axes) - 2) + list(self.scale)
        centroids = {
            f"centre_{name}_px": (total / areas + 0.5) * scale - 0.5
            for name, total, scale in zip(get_axis_names(axes), coordinate_sums, scales, strict=True)
        }
        return (
            {"label": np.arange(1, len(sums) + 1)}
            | centroids
            | self._compute_size_columns(areas)
            | self._compute_intensity_columns(sums.T)
        )

    def _compute_size_columns(self, summed_area: Any) -> MeasurementColumns:
        area = summed_area * math.prod(self.scale)
        columns = {
            "area_px": np.rint(area).astype(np.int64),
            "area_um2": area * (math.prod(self.spacing[-2:]) if self.spacing else math.nan),
        }
        if self.spacing and len(self.spacing) == 3:
            columns["volume_um3"] = area * math.prod(self.spacing)
        return columns

    def _compute_intensity_columns(self, sums: Array) -> MeasurementColumns:
        columns, suffixes = {}, [f"_{name}" for name in self.channels] or [""]
        for suffix, total, missing_count in zip(suffixes, sums[1:], sums[1 + len(suffixes) :], strict=False):
            with np.errstate(invalid="ignore"):
                mean = total / (sums[0] - missing_count)
            columns[f"mean_intensity{suffix}"] = mean
            is_all_missing = (missing_count > 0) & (missing_count == sums[0])
            columns[f"total_intensity{suffix}"] = np.where(is_all_missing, np.nan, total) * math.prod(
                self.scale
            )
        return columns
