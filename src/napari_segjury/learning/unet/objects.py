"""Objects as flow fields (Stringer et al. 2021): the training targets, and the decoding of predictions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from pydantic import Field

from ..._utils.frozen_model import FrozenModel
from ..._utils.jit import jit_inline, jit_kernel
from ..._utils.parallel import iter_chunk_bounds
from ..._utils.types import Array, Mask, Shape
from ...image.components import label_components, label_graph_components
from ..array_ops import apply_gaussian_blur

OBJECT_TARGET_COUNT = 4
"""The flow along Y and X, the distance from the boundary relative to its maximum, and the boundary."""
FOREGROUND, FLOW_Y, FLOW_X, DISTANCE, BOUNDARY = range(1, 6)
"""The channels of an instance prediction, after the background's probability."""

_BOUNDARY_WIDTH = 2
_ROW_BATCH_SIZE = 256
_MIN_FLOW_STEPS = 20
_REFINEMENT_STEPS = 2


def split_into_components(labels: Array) -> Array:
    """Return consecutive int32 labels, one for each connected piece of each object in a plane."""
    from skimage.measure import label

    return label(labels, connectivity=2).astype(np.int32, copy=False)


def compute_object_targets(labels: Array) -> Array:
    """Return the ``(Y, X, OBJECT_TARGET_COUNT)`` targets of int32 `labels`, which are 0 in the background."""
    from scipy.ndimage import find_objects

    targets = np.zeros((*labels.shape, OBJECT_TARGET_COUNT), np.float32)
    for label, box in enumerate(find_objects(labels), 1):
        if box is None:
            continue
        mask = labels[box] == label
        padded_mask = cv2.copyMakeBorder(mask.view(np.uint8), 1, 1, 1, 1, cv2.BORDER_CONSTANT)
        distances = cv2.distanceTransform(padded_mask, cv2.DIST_L2, 5)[padded_mask.view(bool)]
        rows, columns = np.nonzero(padded_mask)
        source = np.argmin((rows - np.median(rows)) ** 2 + (columns - np.median(columns)) ** 2)
        flows = _compute_heat_flows(rows.copy(), columns.copy(), int(source), *padded_mask.shape)
        targets[box][mask] = np.column_stack(
            [flows, distances / distances.max(), distances <= _BOUNDARY_WIDTH]
        )
    return targets


@jit_kernel
def _compute_heat_flows(rows: Array, columns: Array, source: int, height: int, width: int) -> Array:
    """Diffuse heat from the pixel at index `source`, and return each pixel's unit vector up the gradient."""
    heat, pixel_count = np.zeros((height, width)), len(rows)
    for sweep in range(max(4, (height + width) // 3)):
        for position in range(pixel_count):
            index = position if sweep % 2 else pixel_count - 1 - position
            y, x = rows[index], columns[index]
            above = heat[y - 1, x - 1] + heat[y - 1, x] + heat[y - 1, x + 1]
            below = heat[y + 1, x - 1] + heat[y + 1, x] + heat[y + 1, x + 1]
            heat[y, x] = (above + below + heat[y, x - 1] + heat[y, x + 1]) / 8 + (index == source)
    flows = np.zeros((pixel_count, 2), np.float32)
    for index in range(pixel_count):
        y, x = rows[index], columns[index]
        flow_y, flow_x = heat[y + 1, x] - heat[y - 1, x], heat[y, x + 1] - heat[y, x - 1]
        norm = math.hypot(flow_y, flow_x) + 1e-300
        flows[index, 0], flows[index, 1] = flow_y / norm, flow_x / norm
    return flows


class ObjectDecoding(FrozenModel):
    """How a prediction becomes objects. Lengths and areas are in pixels of the prediction.

    Attributes
    ----------
    typical_area
        The median area of the annotated objects.
    smoothing
        The sigma of a Gaussian filter on the foreground and the flows, as a fraction of the typical width.
    min_area_fraction
        Objects under this fraction of `typical_area` are dropped.
    min_flow
        Objects whose mean flow magnitude is lower are dropped. An uncertain network predicts short vectors.
    max_merged_boundary
        Touching objects are merged if the boundary probability along their contact is lower.
    """

    typical_area: float = Field(gt=0, le=1e6)
    smoothing: float = Field(default=0.06, ge=0, le=0.5)
    min_area_fraction: float = Field(default=0.2, ge=0, le=1)
    min_flow: float = Field(default=0.4, ge=0, le=1)
    max_merged_boundary: float = Field(default=0.0, ge=0, le=1)


@dataclass(frozen=True, eq=False)
class ObjectCandidates:
    """The objects of a ``(Y, X, 6)`` `prediction` before any is dropped, as `labels` on the same grid."""

    prediction: Array
    labels: Array

    @classmethod
    def from_prediction(cls, prediction: Array, decoding: ObjectDecoding) -> Self:
        """Follow the flows from each foreground pixel, and group the pixels whose paths end together."""
        typical_width = math.sqrt(decoding.typical_area)
        if decoding.smoothing:
            smoothed = apply_gaussian_blur(prediction[..., :DISTANCE], decoding.smoothing * typical_width)
            prediction = np.dstack([smoothed, prediction[..., DISTANCE:]])
        rows, columns = np.nonzero(prediction[..., FOREGROUND] > 0.5)
        step_count = _MIN_FLOW_STEPS + round(6 * typical_width)
        end_points = np.empty((2, len(rows)), np.int32)
        for start, stop in iter_chunk_bounds(len(rows), _ROW_BATCH_SIZE**2):
            starts = np.stack([rows[start:stop], columns[start:stop]])
            end_points[:, start:stop] = _follow_flows(prediction, starts, step_count)
        is_sink = np.zeros([2 * size for size in prediction.shape[:2]], np.uint8)
        is_sink[*end_points] = 1
        sinks = label_components(cv2.dilate(is_sink, np.ones((2, 2), np.uint8)).view(bool))[0]
        labels = np.zeros(prediction.shape[:2], np.int32)
        labels[rows, columns] = sinks[*end_points]
        return cls(prediction, labels)

    def merge_touching(self, max_boundary: float) -> ObjectCandidates:
        """Merge the objects along whose contact the mean boundary probability is under `max_boundary`."""
        pairs, boundaries = self._contacts
        merged_pairs = pairs[:, boundaries < max_boundary]
        components = label_graph_components(merged_pairs, len(self.areas)).astype(np.int32)
        return ObjectCandidates(self.prediction, components[self.labels])

    @cached_property
    def areas(self) -> Array:
        return np.bincount(self.labels.ravel())

    @cached_property
    def mean_flows(self) -> Array:
        magnitudes = np.hypot(self.prediction[..., FLOW_Y], self.prediction[..., FLOW_X])
        return np.bincount(self.labels.ravel(), magnitudes.ravel()) / np.maximum(self.areas, 1)

    def select_objects(self, decoding: ObjectDecoding) -> Mask:
        """Return for each label whether it passes the filters of `decoding`. The background does not."""
        min_area = max(decoding.min_area_fraction * decoding.typical_area, 1)
        is_kept = (self.areas >= min_area) & (self.mean_flows >= decoding.min_flow)
        is_kept[0] = False
        return is_kept

    def upsample_labels(self, pixel_size: float, shape: Shape) -> Array:
        """Return the labels with subpixel boundaries in an image of `shape`.

        `pixel_size` is the width of a pixel of the prediction, in pixels of that image.
        """
        labels = np.zeros(shape, np.int32)
        for start, stop in iter_chunk_bounds(shape[0], _ROW_BATCH_SIZE):
            _sample_labels(self.prediction, self.labels, float(pixel_size), start, labels[start:stop])
        return labels

    @cached_property
    def _contacts(self) -> tuple[Array, Array]:
        """The ``(2, n)`` pairs of touching labels, and the mean boundary probability along each contact."""
        label_count, boundary, keys, values = len(self.areas), self.prediction[..., BOUNDARY], [], []
        for first, second in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
            low = np.minimum(self.labels[first], self.labels[second])
            high = np.maximum(self.labels[first], self.labels[second])
            is_contact = (low > 0) & (low != high)
            keys.append(low[is_contact].astype(np.int64) * label_count + high[is_contact])
            values.append(np.maximum(boundary[first][is_contact], boundary[second][is_contact]))
        unique_keys, indices, counts = np.unique(
            np.concatenate(keys), return_inverse=True, return_counts=True
        )
        return np.array(np.divmod(unique_keys, label_count)), np.bincount(
            indices, np.concatenate(values)
        ) / counts


def decode_objects(prediction: Array, decoding: ObjectDecoding, pixel_size: float, shape: Shape) -> Array:
    """Return the consecutive instance labels of `prediction`, as `ObjectCandidates.upsample_labels` does."""
    candidates = ObjectCandidates.from_prediction(prediction, decoding)
    candidates = candidates.merge_touching(decoding.max_merged_boundary)
    is_kept = candidates.select_objects(decoding)
    return (is_kept * np.cumsum(is_kept, dtype=np.int32))[candidates.upsample_labels(pixel_size, shape)]


@jit_inline
def _interpolate_channel(prediction: Array, channel: int, y: float, x: float) -> float:
    """Return the bilinear interpolation at a position within the array."""
    top, left = int(y), int(x)
    bottom, right = min(top + 1, prediction.shape[0] - 1), min(left + 1, prediction.shape[1] - 1)
    y_weight, x_weight = y - top, x - left
    upper = (1 - x_weight) * prediction[top, left, channel] + x_weight * prediction[top, right, channel]
    lower = (1 - x_weight) * prediction[bottom, left, channel] + x_weight * prediction[bottom, right, channel]
    return (1 - y_weight) * upper + y_weight * lower


@jit_kernel
def _advect_point(prediction: Array, y: float, x: float, step_count: int) -> tuple[float, float]:
    """Move a position along the flow, by up to half a pixel per step."""
    for _ in range(step_count):
        flow_y = _interpolate_channel(prediction, FLOW_Y, y, x)
        flow_x = _interpolate_channel(prediction, FLOW_X, y, x)
        y = min(max(y + flow_y / 2, 0.0), prediction.shape[0] - 1.0)
        x = min(max(x + flow_x / 2, 0.0), prediction.shape[1] - 1.0)
    return y, x


@jit_kernel
def _follow_flows(prediction: Array, starts: Array, step_count: int) -> Array:
    """Return the ``(2, n)`` end points of `starts`, in half pixels."""
    end_points = np.empty(starts.shape, np.int32)
    for index in range(starts.shape[1]):
        y, x = _advect_point(prediction, float(starts[0, index]), float(starts[1, index]), step_count)
        end_points[0, index], end_points[1, index] = int(2 * y + 0.5), int(2 * x + 0.5)
    return end_points


@jit_kernel
def _sample_labels(
    prediction: Array, labels: Array, pixel_size: float, first_row: int, output: Array
) -> None:
    """Give each foreground pixel of `output` the label that lies a short way along its flow."""
    for row in range(output.shape[0]):
        y = min(max((first_row + row + 0.5) / pixel_size - 0.5, 0.0), labels.shape[0] - 1.0)
        for column in range(output.shape[1]):
            x = min(max((column + 0.5) / pixel_size - 0.5, 0.0), labels.shape[1] - 1.0)
            if _interpolate_channel(prediction, FOREGROUND, y, x) > 0.5:
                end_y, end_x = _advect_point(prediction, y, x, _REFINEMENT_STEPS)
                output[row, column] = (
                    labels[int(end_y + 0.5), int(end_x + 0.5)] or labels[int(y + 0.5), int(x + 0.5)]
                )
