"""The training data: annotated planes, the working scale, and augmented views that are encoded once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from ..._utils.types import Array
from ...image.image import Image
from ...image.tiling import PixelWindow
from ..array_ops import apply_gaussian_blur
from ..normalization import SCALE_STEP, InputNormalization
from .inputs import PADDING_VALUE, read_window
from .objects import compute_object_targets, split_into_components

INPUT_ALIGNMENT = 32
"""The sides of the network's input are multiples of this."""
OUTPUT_STRIDE = 2
"""Working pixels per pixel of the prediction."""
MIN_MEASURED_AREA = 9
"""Smaller components of a ground truth, in image pixels, do not count toward the typical object size."""

# Lengths are in working pixels.
_OBJECT_DIAMETER = 28
_LARGE_OBJECT_EXPONENT = 0.35  # large objects keep part of their size, because they have internal structure
_MAX_MEASURED_OBJECTS = 300  # per plane
_IMAGE_SIZE = 448
_CLASS_THICKNESS = 12
_MIN_INSTANCE_SCALE, _MIN_CLASS_SCALE = 0.375, 0.5
_MAX_VIEW_SIZE = 448
_MIN_VIEW_SIZE = 96
_MAX_LOG_ZOOM = 0.26
_MAX_LOG_ASPECT_RATIO = 0.1
_BLUR_PROBABILITY = 0.3
_CENTER_SAMPLE_COUNT = 50_000


@dataclass(frozen=True, eq=False)
class TargetPlane:
    """An annotated plane at the image's resolution.

    Attributes
    ----------
    labels
        Class indices, or instance labels with one label per connected piece.
    fold_map
        The fold of each pixel, or -1 where it is not annotated.
    """

    image: Image
    labels: Array
    fold_map: Array
    example_index: int
    plane_index: tuple[int, ...]

    @cached_property
    def annotated_window(self) -> PixelWindow:
        left, top, width, height = cv2.boundingRect((self.fold_map >= 0).view(np.uint8))
        return PixelWindow(top, left, top + height, left + width)

    @cached_property
    def fold_indices(self) -> list[int]:
        return [fold for fold in range(self.fold_map.max() + 1) if (self.fold_map == fold).any()]


@dataclass(frozen=True, eq=False)
class TrainingView:
    """A square of augmented `values`, with its targets at the same resolution.

    `classes` and `fold_map` are -1 where nothing is annotated. `object_targets` has no channels except for
    instances.
    """

    values: Array
    classes: Array
    fold_map: Array
    object_targets: Array


def choose_instance_scale(planes: Sequence[TargetPlane]) -> float:
    """Return the image pixels per working pixel at which the median object suits the network."""
    diameters = [np.median(values) for values in map(_measure_diameters, planes) if values]
    diameter = float(np.median(diameters)) if diameters else 1.0
    working_diameter = _OBJECT_DIAMETER * max(diameter / _OBJECT_DIAMETER, 1) ** _LARGE_OBJECT_EXPONENT
    return _round_scale(max(diameter / working_diameter, _MIN_INSTANCE_SCALE))


def choose_class_scale(planes: Sequence[TargetPlane], class_count: int) -> float:
    """Return the scale that gives images about `_IMAGE_SIZE`, but keeps the thinnest class resolved."""
    areas, perimeters = np.zeros(class_count + 1), np.zeros(class_count + 1)
    for plane in planes:
        labels = np.where(plane.fold_map >= 0, plane.labels, class_count)
        areas += np.bincount(labels.ravel(), minlength=class_count + 1)
        for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
            is_edge = first != second
            perimeters += np.bincount(np.append(first[is_edge], second[is_edge]), minlength=class_count + 1)
    is_measured = (areas > 0) & (np.arange(class_count + 1) < class_count)
    thickness = (4 * areas / np.maximum(perimeters, 1))[is_measured].min()
    size = math.sqrt(np.median([plane.annotated_window.area for plane in planes]))
    return _round_scale(max(min(size / _IMAGE_SIZE, thickness / _CLASS_THICKNESS), _MIN_CLASS_SCALE))


def _measure_diameters(plane: TargetPlane) -> list[float]:
    """Return the equivalent diameters of objects, which for an elongated one is limited by its thickness."""
    from scipy.ndimage import find_objects

    boxes = [(label, box) for label, box in enumerate(find_objects(plane.labels), 1) if box]
    diameters = []
    for label, box in boxes[:: 1 + len(boxes) // _MAX_MEASURED_OBJECTS]:
        mask = np.pad(plane.labels[box] == label, 1)
        if (area := np.count_nonzero(mask)) >= MIN_MEASURED_AREA:
            inner_radius = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5).max()
            diameters.append(min(2 * math.sqrt(area / math.pi), 3 * inner_radius))
    return diameters


def _round_scale(scale: float) -> float:
    return round(scale / SCALE_STEP) * SCALE_STEP


def choose_view_size(planes: Sequence[TargetPlane], scale: float) -> int:
    """Return the side of the views, which is smaller for small images, so that little of it is padding."""
    size = math.sqrt(np.median([plane.annotated_window.area for plane in planes])) / scale
    return int(np.clip(INPUT_ALIGNMENT * round(size / INPUT_ALIGNMENT), _MIN_VIEW_SIZE, _MAX_VIEW_SIZE))


def choose_view_centers(
    planes: Sequence[TargetPlane], view_count: int, rng: np.random.Generator, *, has_instances: bool
) -> list[tuple[TargetPlane, Array]]:
    """Return `view_count` annotated ``(row, column)`` positions, spread over `planes` of one example.

    Rare classes are favored, so that views of a large, sparse image contain objects.
    """
    stride = max(1, math.isqrt(sum(plane.annotated_window.area for plane in planes) // _CENTER_SAMPLE_COUNT))
    samples = []
    for index, plane in enumerate(planes):
        rows, columns = (values[:: stride**2] for values in np.nonzero(plane.fold_map >= 0))
        samples.append(np.stack([np.full(len(rows), index), rows, columns, plane.labels[rows, columns]]))
    plane_indices, rows, columns, labels = np.concatenate(samples, axis=1)
    classes = np.minimum(labels, 1) if has_instances else labels
    cumulative_weights = np.cumsum(np.bincount(classes)[classes] ** -0.75)
    quantiles = (np.arange(view_count) + rng.random(view_count)) / view_count
    return [
        (planes[plane_indices[index]], np.array([rows[index], columns[index]]))
        for index in np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
    ]


def make_view(
    plane: TargetPlane,
    center: Array,
    stretch: InputNormalization,
    size: int,
    rng: np.random.Generator,
    *,
    has_instances: bool,
) -> TrainingView:
    """Return a randomly rotated, mirrored, scaled and restained square of `plane` that contains `center`."""
    window, transform = _choose_view_transform(plane, center, stretch.scale, size, rng)
    # A single interpolation enlarges. Reducing needs area averaging first.
    read_scale = max(stretch.scale, 1)
    values, valid_mask = read_window(plane.image, window, stretch.replace(scale=read_scale))
    value_transform = transform / read_scale
    value_transform[:, 2] += 0.5 / read_scale - 0.5
    values = cv2.warpAffine(
        values,
        value_transform,
        (size, size),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    ).reshape(size, size, -1)
    y, x = np.ogrid[:size, :size]
    columns, rows = (
        np.rint(x_gain * x + y_gain * y + offset).astype(int) for x_gain, y_gain, offset in transform
    )
    height, width = window.spatial_shape
    is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    indices = rows.clip(0, height - 1), columns.clip(0, width - 1)
    is_valid = is_inside if valid_mask is None else is_inside & valid_mask[indices]
    fold_map = np.where(is_valid, plane.fold_map[window.slices][indices], np.int8(-1))
    labels = plane.labels[window.slices][indices] * is_inside
    values = _jitter_values(values, rng, is_color=stretch.layout == "colour")
    values[~is_inside] = PADDING_VALUE
    object_targets = np.zeros((size, size, 0), np.float32)
    if has_instances:
        object_targets, labels = compute_object_targets(split_into_components(labels)), labels > 0
    classes = np.where(fold_map >= 0, labels.astype(np.int16), np.int16(-1))
    return TrainingView(values.astype(np.float16), classes, fold_map, object_targets)


def _choose_view_transform(
    plane: TargetPlane, center: Array, scale: float, size: int, rng: np.random.Generator
) -> tuple[PixelWindow, Array]:
    """Return the window that a view covers, and the affine map from the view's ``(x, y)`` to the window's."""
    scale *= math.exp(rng.uniform(-_MAX_LOG_ZOOM, _MAX_LOG_ZOOM))
    angle = rng.uniform(0, 2 * math.pi)
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    aspect_ratio = rng.choice([-1, 1]) * math.exp(rng.uniform(-_MAX_LOG_ASPECT_RATIO, _MAX_LOG_ASPECT_RATIO))
    matrix = scale * rotation * [aspect_ratio, 1]
    start, stop = np.reshape(plane.annotated_window, (2, 2))
    margin = np.minimum((stop - start) / 2, 0.35 * size * scale)
    row, column = np.clip(center + rng.random(2) - 0.5, start + margin, stop - margin)
    radius = math.ceil(np.abs(matrix).sum(axis=1).max() * size / 2) + 2
    window = PixelWindow(int(row), int(column), int(row), int(column)).expand(radius, plane.labels.shape)
    offset = np.array([column - window.left, row - window.top]) - matrix.sum(axis=1) * size / 2
    return window, np.column_stack([matrix, offset])


def _jitter_values(values: Array, rng: np.random.Generator, *, is_color: bool) -> Array:
    """Mix the stains of RGB in optical density, or vary each channel's gamma, gain and offset."""
    if is_color:
        mixing = (np.eye(3) + rng.normal(0, 0.07, (3, 3))) * math.exp(rng.uniform(-0.3, 0.3))
        densities = -np.log(values.clip(0.01)) @ mixing.astype(np.float32)
        values = np.exp(rng.normal(0, 0.03, 3).astype(np.float32) - densities).clip(max=1.2)
    else:
        gamma, gain, offset = rng.uniform(-1, 1, (3, values.shape[-1])).astype(np.float32)
        values = (
            np.copysign(np.abs(values) ** np.exp(0.35 * gamma), values) * np.exp(0.25 * gain) + 0.08 * offset
        )
    if rng.random() < _BLUR_PROBABILITY:
        values = apply_gaussian_blur(values, rng.uniform(0.5, 1.2)).reshape(values.shape)
    return values
