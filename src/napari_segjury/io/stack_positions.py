"""Mapping the stack positions of QuPath objects and ImageJ ROIs to the planes of an image."""

import math
from collections.abc import Collection
from typing import NamedTuple

from .._utils.errors import InputError
from .._utils.types import Shape

PlaneSelection = tuple[int | None, ...]
"""An index along each leading axis of a stack, or None for every index along that axis."""


class StackPosition(NamedTuple):
    """The position of a polygon as its file stores it. Indices start at 0, and None means unspecified.

    Attributes
    ----------
    t, z
        The frame and the slice.
    stack_index
        ImageJ's single position, which is used if ``t`` and ``z`` are None.
    is_flat_index
        Whether ``stack_index`` is known to count channels, then slices, then frames. Otherwise ImageJ takes
        it as the slice, or as the frame if there is one slice.
    leading_index
        The index along each leading axis, for a napari shape.
    """

    t: int | None = None
    z: int | None = None
    stack_index: int | None = None
    is_flat_index: bool = False
    leading_index: tuple[int, ...] = ()


ANY_POSITION = StackPosition()
"""The position of a polygon that lies on every plane."""


def resolve_stack_positions(
    positions: Collection[StackPosition], shape: Shape, axes: str, channel_count: int, name: str
) -> dict[StackPosition, PlaneSelection]:
    """Return the planes of each of ``positions`` in an image with ``shape``, ``axes`` and ``channel_count``.

    ``name`` is the source of the positions, for error messages.
    """
    leading_shape, leading_axes = shape[:-2], axes[:-2]
    if not leading_shape:
        _check_single_plane(positions, channel_count, name)
        return dict.fromkeys(positions, ())
    if "P" in leading_axes and (leading_axes != "P" or not _has_plane_indices(positions)) and positions:
        raise InputError(
            f"{name} holds the outlines of one image, but its image is a stack of {shape[0]} stage "
            "positions. Read one of them.",
            parameter="image",
        )
    if len(leading_shape) > 2 and any(position[:3] != (None, None, None) for position in positions):
        raise InputError(
            f"{name} has frames and slices, which do not identify a plane in a stack of {shape}."
        )
    has_z_first = leading_axes[1:] == "T"
    tz_shape = leading_shape[::-1] if has_z_first else leading_shape
    # An index beyond the last slice shows that the indices of this file count all planes.
    is_flat = any((position.stack_index or 0) >= tz_shape[-1] for position in positions)
    # A plain stack is a Z stack to ImageJ and QuPath, even if it is a time series here, and vice versa.
    uses_time = any(position.t for position in positions)
    if not uses_time and not any(position.z for position in positions):
        uses_time = leading_axes == "T" or (
            leading_axes != "Z" and all(position.z is None for position in positions)
        )
    selections: dict[StackPosition, PlaneSelection] = {}
    for position in positions:
        selection: PlaneSelection
        if position.leading_index:
            selections[position] = _validate_selection(position.leading_index, shape, name)
            continue
        if position.stack_index is not None:
            selection = _resolve_index(
                position.stack_index, tz_shape, channel_count, is_flat or position.is_flat_index
            )
        elif len(leading_shape) == 1 and not (uses_time and position.z):
            selection = (position.t if uses_time else position.z,)
        else:
            selection = (None,) * (len(leading_shape) - 2) + (position.t, position.z)
        selections[position] = _validate_selection(selection[::-1] if has_z_first else selection, shape, name)
    return selections


def _has_plane_indices(positions: Collection[StackPosition]) -> bool:
    return any(
        position.z or position.stack_index is not None or position.leading_index for position in positions
    )


def _check_single_plane(positions: Collection[StackPosition], channel_count: int, name: str) -> None:
    """Reject ``positions`` on several planes. One plane is accepted, as the image may be a copy of it."""
    planes = {
        position.leading_index
        or (position.t or 0, position.z or (position.stack_index or 0) // channel_count)
        for position in positions
        if position != ANY_POSITION
    }
    if len(planes) > 1:
        raise InputError(f"{name} has outlines on several planes, but its image has one.")


def _resolve_index(index: int, tz_shape: Shape, channel_count: int, is_flat: bool) -> PlaneSelection:
    """Return the planes for ImageJ's single ``index`` in a stack with one or two leading axes."""
    if not is_flat:
        return (None, index)[-len(tz_shape) :]
    plane_index = index // channel_count
    return divmod(plane_index, math.prod(tz_shape[1:]))[: len(tz_shape)]


def _validate_selection(selection: PlaneSelection, shape: Shape, name: str) -> PlaneSelection:
    if len(selection) != len(shape) - 2 or not all(
        index is None or 0 <= index < size for index, size in zip(selection, shape, strict=False)
    ):
        indices = ", ".join("any" if index is None else str(index) for index in selection)
        raise InputError(f"{name} has outlines on plane ({indices}), outside a stack of {shape}.")
    return selection
