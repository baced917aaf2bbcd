"""The error map of a prediction, and thumbnails with outlines or errors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import cv2
import imagecodecs
import numpy as np

from .._utils.jit import as_read_only, jit_kernel
from .._utils.types import Array, Mask, Shape
from ..image.color import compute_luminance
from ..image.image import Image
from ..image.label_image import compute_nearest_indices
from ..image.preprocessed_image import PreprocessedImage
from ..image.preprocessing import select_channel
from ..metrics.label_mapping import label_instances
from ..metrics.objects import ObjectMatching
from ..metrics.partition import ContingencyTable
from ..options import Channel

RgbColor = tuple[int, int, int]

OUTLINE_COLOR_ON_DARK: RgbColor = (255, 214, 0)
OUTLINE_COLOR_ON_BRIGHT: RgbColor = (0, 140, 255)

TRUE_POSITIVE, FALSE_NEGATIVE, FALSE_POSITIVE, SPLIT_ERROR, MERGE_ERROR, CLASS_ERROR = range(1, 7)
ERROR_NAMES = {
    FALSE_NEGATIVE: "missed",
    FALSE_POSITIVE: "extra",
    SPLIT_ERROR: "split",
    MERGE_ERROR: "merged",
    CLASS_ERROR: "wrong class",
}
ERROR_COLORS = {
    TRUE_POSITIVE: "#FFFFFF",
    FALSE_NEGATIVE: "#56B4E9",
    FALSE_POSITIVE: "#D55E00",
    SPLIT_ERROR: "#F0E442",
    MERGE_ERROR: "#CC79A7",
    CLASS_ERROR: "#009E73",
}
"""From the Okabe-Ito palette, whose colors stay distinct under every common color vision deficiency."""
ERROR_OPACITIES = {
    TRUE_POSITIVE: 0.12,
    FALSE_NEGATIVE: 0.65,
    FALSE_POSITIVE: 0.65,
    SPLIT_ERROR: 0.5,
    MERGE_ERROR: 0.5,
    CLASS_ERROR: 0.65,
}

_CLASS_OPACITY = 0.45
_FILL_ALPHA = 38  # of 256; with outlines alone, an inverted mask would look correct
_SUPERSAMPLING_FACTOR = 3  # per axis; averaging every pixel of a large image would delay the gallery
_MIN_MASK_COVERAGE = 111  # of 255; below one half, so that thin objects stay visible
_MIN_BRIGHT_MEDIAN = 161
_PLACEHOLDER_GRAY = 40
_STRETCH_QUANTILES = (0.005, 0.995)

_MAX_REGIONS_PER_KIND = 50


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """One plane of an image, resized for display.

    Attributes
    ----------
    rgb
        ``(height, width, 3)`` uint8 pixels.
    plane_index
        The index of the plane along the leading axes of a stack; empty for a 2D image.
    antialias
        Whether the image and boolean masks are downsampled by area averaging, not by nearest neighbor.
    """

    rgb: Array
    plane_index: tuple[int, ...]
    antialias: bool = True

    @classmethod
    def from_image(
        cls,
        image: Image | None,
        spatial_shape: Shape,
        size: int,
        channel: Channel = None,
        plane_index: tuple[int, ...] | None = None,
        *,
        antialias: bool = True,
    ) -> Self:
        """Resize one plane of ``image`` so that its longer side is ``size`` pixels.

        ``channel`` defaults to a composite of all channels, and ``plane_index`` to the middle plane. Without
        an ``image``, the thumbnail is uniformly gray with the aspect ratio of ``spatial_shape``.
        """
        if plane_index is None:
            plane_index = tuple(length // 2 for length in spatial_shape[:-2])
        scale = size / max(spatial_shape[-2:])
        shape = tuple(max(round(length * scale), 1) for length in spatial_shape[-2:])
        if image is None:
            return cls(np.full((*shape, 3), _PLACEHOLDER_GRAY, np.uint8), plane_index, antialias)
        plane = image.get_subimage(plane_index) if plane_index else image
        pixels = _supersample(plane.pixels, shape) if antialias else _resize_nearest(plane.pixels, shape)
        rgb = _convert_to_display_rgb(replace(plane, pixels=pixels), channel)
        return cls(_resize_by_area(rgb, shape), plane_index, antialias)

    @cached_property
    def outline_color(self) -> RgbColor:
        """The default outline color. Yellow would be invisible on a brightfield image."""
        return OUTLINE_COLOR_ON_BRIGHT if np.median(self.rgb) >= _MIN_BRIGHT_MEDIAN else OUTLINE_COLOR_ON_DARK

    def draw_outlines(self, labels: Array, color: RgbColor | None = None, width: int = 2) -> Array:
        """Return a copy of `rgb` with each object tinted, and outlined in ``color``, ``width`` pixels wide.

        ``labels`` is a mask or a label image at full resolution: the whole stack, or only `plane_index`.
        """
        resized = self._resize_labels(labels)
        outline = _find_outline(resized, width)
        if width > 1 and 2 * np.count_nonzero(outline) > np.count_nonzero(resized):
            outline = _find_outline(resized, width - 1)  # small objects would be hidden by their outlines
        return _blend_outline(as_read_only(self.rgb), resized, outline, color or self.outline_color)

    def draw_classes(self, labels: Array, colors: Mapping[int, RgbColor]) -> Array:
        """Return the thumbnail in grayscale, with each class value of ``labels`` in ``colors`` tinted."""
        return self._tint_values(labels, {value: (color, _CLASS_OPACITY) for value, color in colors.items()})

    def draw_error_map(self, error_map: Array) -> Array:
        """Return the thumbnail in grayscale, with the full-resolution ``error_map`` in `ERROR_COLORS`."""
        tints = {
            kind: (parse_hex_color(color), ERROR_OPACITIES[kind]) for kind, color in ERROR_COLORS.items()
        }
        return self._tint_values(error_map, tints)

    def dim_unannotated(self, rgb: Array, region: Mask | None) -> Array:
        """Return ``rgb``, an overlay of this thumbnail, with low contrast outside ``region``."""
        if region is None:
            return rgb
        return np.where(self._resize_labels(region)[..., None], rgb, rgb // 3 + 85)

    def _tint_values(self, labels: Array, tints: Mapping[int, tuple[RgbColor, float]]) -> Array:
        plane = _resize_nearest(self._select_plane(labels), self.rgb.shape[:2])
        # In color, a stain could be mistaken for a tint.
        rgb = np.repeat(compute_luminance(self.rgb)[..., None], 3, axis=-1)
        for value, (color, opacity) in tints.items():
            selected = plane == value
            rgb[selected] = (1 - opacity) * rgb[selected] + opacity * np.array(color)
        return rgb

    def _select_plane(self, labels: Array) -> Array:
        return labels if labels.ndim == 2 else labels[self.plane_index]

    def _resize_labels(self, labels: Array) -> Array:
        """Return the displayed plane of ``labels`` as int32, in the shape of the thumbnail."""
        plane, shape = self._select_plane(labels), self.rgb.shape[:2]
        if not (self.antialias and plane.dtype == bool):
            return _resize_nearest(plane, shape).astype(np.int32)
        coverage = _resize_by_area(_supersample(plane, shape) * np.uint8(255), shape)
        return (coverage >= _MIN_MASK_COVERAGE).astype(np.int32)


def find_largest_plane(labels: Array) -> tuple[int, ...]:
    """Return the index of the plane of ``labels`` with the most foreground; empty for a 2D array."""
    if labels.ndim == 2:
        return ()
    areas = np.count_nonzero(labels, axis=(-2, -1))
    return tuple(map(int, np.unravel_index(areas.argmax(), areas.shape)))


def encode_jpeg(rgb: Array, quality: int = 85, *, subsample_chroma: bool = False) -> bytes:
    """Return ``rgb`` as a JPEG. ``subsample_chroma`` gives a smaller file with paler outlines."""
    return bytes(imagecodecs.jpeg8_encode(rgb, quality, subsampling="420" if subsample_chroma else "444"))


def parse_hex_color(color: str) -> RgbColor:
    """Return the components of a ``color`` written as "#RRGGBB"."""
    red, green, blue = bytes.fromhex(color.removeprefix("#"))
    return red, green, blue


def _resize_nearest(pixels: Array, shape: Shape) -> Array:
    """Resize the first two axes of ``pixels``, of any dtype, to ``shape``."""
    for axis, length in enumerate(shape):
        if length != pixels.shape[axis]:
            pixels = pixels.take(compute_nearest_indices(0, length, length, pixels.shape[axis]), axis=axis)
    return pixels


def _supersample(pixels: Array, shape: Shape) -> Array:
    """Resize ``pixels`` by nearest neighbor to between 1 and `_SUPERSAMPLING_FACTOR` times ``shape``."""
    factor = min(max(max(pixels.shape[:2]) // max(shape), 1), _SUPERSAMPLING_FACTOR)
    return _resize_nearest(pixels, tuple(factor * length for length in shape))


def _resize_by_area(pixels: Array, shape: Shape) -> Array:
    if pixels.shape[:2] == shape:
        return pixels
    return cv2.resize(pixels, (shape[1], shape[0]), interpolation=cv2.INTER_AREA)


def _convert_to_display_rgb(plane: Image, channel: Channel) -> Array:
    """Return uint8 RGB. Grayscale is contrast-stretched, as micrographs rarely fill the range of a dtype."""
    if channel is None and plane.channels and not plane.is_rgb:
        channel = tuple(range(len(plane.channels)))
    pixels, is_color = select_channel(plane, channel)
    preprocessed = PreprocessedImage(pixels, is_color=is_color)
    if is_color:
        return preprocessed.rgb8
    gray = preprocessed.gray8
    cumulative_counts = np.bincount(gray[::3, ::3].ravel()).cumsum()
    low, high = np.searchsorted(cumulative_counts, np.multiply(_STRETCH_QUANTILES, cumulative_counts[-1]))
    if high > low:
        gray = cv2.LUT(gray, np.interp(np.arange(256), (low, high), (0, 255)).astype(np.uint8))
    return cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB)


@jit_kernel
def _find_outline(labels: Array, width: int) -> Mask:
    """Return the pixels that have a lower label within ``width`` pixels along their row or column."""
    row_count, column_count = labels.shape
    outline = np.zeros(labels.shape, np.bool_)
    for y in range(row_count):
        row, marks = labels[y], outline[y]
        for offset in range(1, width + 1):
            above, below = labels[max(y - offset, 0)], labels[min(y + offset, row_count - 1)]
            for x in range(column_count):
                marks[x] |= row[x] > min(above[x], below[x])
            left, right, left_marks, right_marks = (
                row[:-offset],
                row[offset:],
                marks[:-offset],
                marks[offset:],
            )
            for x in range(len(left)):
                left_marks[x] |= left[x] > right[x]
            for x in range(len(left)):
                right_marks[x] |= right[x] > left[x]
    return outline


@jit_kernel
def _blend_outline(rgb: Array, labels: Array, outline: Mask, color: RgbColor) -> Array:
    """Return a copy of ``rgb`` with ``color`` opaque on ``outline`` and translucent on other labels."""
    blended = rgb.copy()
    red, green, blue = color
    for y in range(labels.shape[0]):
        row, label_row, outline_row = blended[y], labels[y], outline[y]
        for x in range(labels.shape[1]):
            if label_row[x]:
                alpha = 256 if outline_row[x] else _FILL_ALPHA
                row[x, 0] = (row[x, 0] * (256 - alpha) + red * alpha) >> 8
                row[x, 1] = (row[x, 1] * (256 - alpha) + green * alpha) >> 8
                row[x, 2] = (row[x, 2] * (256 - alpha) + blue * alpha) >> 8
    return blended


@dataclass(frozen=True)
class ErrorRegion:
    """A connected component of one ``kind`` of error. ``plane_index`` is the plane with most of its area."""

    kind: int
    area: int
    bounding_box: tuple[slice, ...]
    plane_index: tuple[int, ...]


def classify_pixels(ground_truth: Mask, prediction: Mask, region: Mask | None) -> Array:
    """Return a uint8 error map of true positives, false negatives and false positives within ``region``."""
    kinds = np.array([0, FALSE_NEGATIVE, FALSE_POSITIVE, TRUE_POSITIVE], np.uint8)
    error_map = kinds[ground_truth + np.uint8(2) * prediction]
    return error_map if region is None else error_map * region


def mark_object_errors(
    error_map: Array, true_instances: Array, predicted_instances: Array, region: Mask | None
) -> None:
    """Relabel, in place, the true positives of ``error_map`` that belong to split or merged objects."""
    if region is not None:
        true_instances, predicted_instances = true_instances * region, predicted_instances * region
    table = ContingencyTable.from_labels(true_instances, predicted_instances)
    matching = ObjectMatching(table, 0.5)
    is_true_positive = error_map == TRUE_POSITIVE
    is_split = np.isin(true_instances[is_true_positive], table.true_labels[matching.find_split_rows()])
    is_merged = np.isin(
        predicted_instances[is_true_positive], table.predicted_labels[matching.find_merged_columns()]
    )
    error_map[is_true_positive] = np.select([is_merged, is_split], [MERGE_ERROR, SPLIT_ERROR], TRUE_POSITIVE)


def mark_class_errors(error_map: Array, true_classes: Array, predicted_classes: Array) -> None:
    """Relabel, in place, the pixels of ``error_map`` that are foreground in both but differ in class."""
    is_in_both = np.isin(error_map, (TRUE_POSITIVE, SPLIT_ERROR, MERGE_ERROR))
    error_map[is_in_both & (true_classes != predicted_classes)] = CLASS_ERROR


def find_error_regions(error_map: Array, axes: str = "") -> list[ErrorRegion]:
    """Return the largest regions of each kind: pixel errors by area, then splits and merges by area.

    If ``axes`` has a time axis, no region extends across frames.
    """
    from scipy import ndimage

    regions = []
    for kind in ERROR_NAMES:
        if not (mask := error_map == kind).any():
            continue
        components = label_instances(mask, axes=axes)
        areas, bounding_boxes = np.bincount(components.ravel())[1:], ndimage.find_objects(components)
        for index in np.argsort(-areas, kind="stable")[:_MAX_REGIONS_PER_KIND]:
            bounding_box = bounding_boxes[index]
            offsets = find_largest_plane(components[bounding_box] == index + 1)
            plane_index = tuple(
                int(extent.start + offset) for extent, offset in zip(bounding_box[:-2], offsets, strict=True)
            )
            regions.append(ErrorRegion(kind, int(areas[index]), bounding_box, plane_index))
    return sorted(regions, key=lambda region: (region.kind in (SPLIT_ERROR, MERGE_ERROR), -region.area))
