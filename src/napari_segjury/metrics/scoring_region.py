"""The annotated part of an image, to which labels are cropped before they are scored."""

import math

import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array, Mask, Shape
from ..image.image import FRAME_AXES, get_spatial_axes, has_frame_axis


class ScoringRegion:
    """Crops labels to the bounding box of ``region``, and sets the pixels outside ``region`` to 0.

    Attributes
    ----------
    cropped_shape, cropped_axes
        The shape and axes of cropped labels. The time axis, if there is one, is moved to the front.
    cropped_mask
        ``region``, cropped; None if it fills its bounding box.
    pixel_count
        The number of annotated pixels.
    """

    def __init__(self, spatial_shape: Shape, region: Mask | None, axes: str) -> None:
        self.spatial_shape = spatial_shape
        self.is_time_series = has_frame_axis(axes)
        self._frame_axes = [index for index, axis in enumerate(axes) if axis in FRAME_AXES]
        self.cropped_axes = "T" * self.is_time_series + get_spatial_axes(axes)
        self._bounding_box: tuple[slice, ...] = ()
        self.cropped_mask: Mask | None = None
        if region is None:
            self.cropped_shape = self._crop_to_bounding_box(np.broadcast_to(False, spatial_shape)).shape
            self.pixel_count = math.prod(spatial_shape)
        else:
            self._bounding_box = _find_bounding_box(region)
            cropped_mask = self._crop_to_bounding_box(region) != 0
            self.cropped_shape, self.pixel_count = cropped_mask.shape, int(np.count_nonzero(cropped_mask))
            self.cropped_mask = None if self.pixel_count == cropped_mask.size else cropped_mask

    @property
    def frame_count(self) -> int:
        return self.cropped_shape[0] if self.is_time_series else 1

    def crop_labels(self, labels: Array) -> Array:
        cropped = self._crop_to_bounding_box(labels)
        return cropped if self.cropped_mask is None else cropped * self.cropped_mask

    def select_pixels(self, cropped: Array) -> Array:
        """Return the annotated pixels of ``cropped``, a result of `crop_labels`."""
        return cropped if self.cropped_mask is None else cropped[self.cropped_mask]

    def select_frame_pixels(self, cropped: Array) -> list[Array]:
        """Return the annotated pixels of ``cropped`` for each frame that has any."""
        if not self.is_time_series:
            return [self.select_pixels(cropped)]
        if self.cropped_mask is None:
            return list(cropped)
        return [frame[mask] for frame, mask in zip(cropped, self.cropped_mask, strict=True) if mask.any()]

    def _crop_to_bounding_box(self, labels: Array) -> Array:
        cropped = labels[self._bounding_box]
        if self._frame_axes in ([], [0]):
            return cropped
        axis_count = len(self._frame_axes)
        frames = np.moveaxis(cropped, self._frame_axes, range(axis_count))
        return frames.reshape(-1, *frames.shape[axis_count:])


def check_shape(labels: Array, expected_shape: Shape, name: str) -> None:
    """Raise an `InputError` about ``name`` unless ``labels`` has the ground truth's ``expected_shape``."""
    if labels.shape != expected_shape:
        raise InputError(
            f"{name} has shape {labels.shape}, but the ground truth has shape {expected_shape}. "
            "Both must be of the same image; crop or resize one of them."
        )


def _find_bounding_box(region: Array) -> tuple[slice, ...]:
    if not region.any():
        raise InputError("The region is empty, so there is nothing to score. Mark the annotated pixels.")
    axes = range(region.ndim)
    occupied_indices = (
        np.flatnonzero(region.any(axis=tuple(other for other in axes if other != axis))) for axis in axes
    )
    return tuple(slice(indices[0], indices[-1] + 1) for indices in occupied_indices)
