"""Layer shapes, transforms and units, and conversion between data, world and canvas coordinates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from ..._utils.types import Array, Shape
from ...workbench.image_source import Point, SamplingGrid


def get_pyramid_levels(layer: Layer) -> list[Any]:
    """Return the arrays of `layer`, finest first. ``np.asarray`` would give only the coarsest."""
    return list(layer.data) if layer.multiscale else [layer.data]


def is_rgb(layer: Layer) -> bool:
    return bool(getattr(layer, "rgb", False))


def get_layer_shape(layer: Layer) -> Shape:
    return tuple(int(size) for size in get_pyramid_levels(layer)[0].shape[: layer.ndim])


def get_transform_kwargs(layer: Layer, grid: SamplingGrid | None = None) -> dict[str, Any]:
    """Return the layer arguments that align a new layer with `layer`, or with `grid` sampled from it."""
    kwargs = {
        name: getattr(layer, name)
        for name in ("scale", "translate", "rotate", "shear", "units", "axis_labels")
    }
    kwargs["affine"] = layer.affine.affine_matrix
    if grid is not None:
        corner = layer.data_to_world([axis_range.first_center for axis_range in grid.axis_ranges])
        kwargs["translate"] = layer.affine.inverse(corner)
        kwargs["scale"] = [
            scale * axis_range.step for scale, axis_range in zip(layer.scale, grid.axis_ranges, strict=True)
        ]
    return kwargs


def get_trailing_transform_kwargs(layer: Layer, grid: SamplingGrid, ndim: int) -> dict[str, Any]:
    """Like `get_transform_kwargs`, for a new layer that has only the last `ndim` axes."""
    affine = (_get_world_matrix(layer) @ grid.to_matrix())[-ndim - 1 :, -ndim - 1 :]
    return {"affine": affine, "units": layer.units[-ndim:], "axis_labels": layer.axis_labels[-ndim:]}


def make_axis_kwargs(spacing: Sequence[float] | None, axes: str) -> dict[str, Any]:
    """Return the layer arguments for `spacing`, in µm along the last axes, and for T and Z in `axes`."""
    kwargs: dict[str, Any] = {"axis_labels": tuple(axes.lower())} if set(axes) & set("TZ") else {}
    if spacing:
        spacing = tuple(spacing)[-len(axes) :]
        leading_count = len(axes) - len(spacing)
        kwargs["scale"] = (1.0,) * leading_count + spacing
        kwargs["units"] = ("pixel",) * leading_count + ("µm",) * len(spacing)
    return kwargs


def get_layer_spacing(layer: Layer) -> Array:
    """Return the pixel size along each axis, in ``layer.units``."""
    return np.linalg.norm(_get_world_matrix(layer)[:-1, :-1], axis=0)


def get_microns_per_unit(units: Sequence[Any]) -> list[float | None]:
    """Return the size in µm of each of `units`, or None for a unit that is not a length."""
    return [float((1 * unit).m_as("µm")) if unit.is_compatible_with("µm") else None for unit in units]


def has_identity_transform(layer: Layer) -> bool:
    return bool(np.allclose(_get_world_matrix(layer), np.eye(layer.ndim + 1)))


def compute_layer_transform(source: Layer, target: Layer) -> Array:
    """Return the affine matrix from `source` to `target` data coordinates, over their common last axes."""
    ndim = min(source.ndim, target.ndim)
    unit_matrix = np.diag([*_get_unit_factors(source.units[-ndim:], target.units[-ndim:]), 1])
    return np.linalg.solve(
        _get_world_matrix(target)[-ndim - 1 :, -ndim - 1 :],
        unit_matrix @ _get_world_matrix(source)[-ndim - 1 :, -ndim - 1 :],
    )


def differs_only_in_calibration(image: Layer, layer: Layer) -> bool:
    """Return whether one of the layers has a pixel size, and the other has no transform and no unit.

    napari's reader drops the pixel size of a file, so such layers of equal shape correspond pixel by pixel.
    A scale of `layer` without a length unit is a transform that the user set, not a pixel size.
    """

    def has_length_unit(candidate: Layer) -> bool:
        return any(get_microns_per_unit(candidate.units))

    def has_only_scale(candidate: Layer) -> bool:
        matrix = _get_world_matrix(candidate)
        return bool(np.allclose(matrix, np.diag(np.abs(np.diag(matrix)))))

    if has_identity_transform(layer) and not has_length_unit(layer):
        return has_only_scale(image)
    is_image_uncalibrated = has_identity_transform(image) and not has_length_unit(image)
    return is_image_uncalibrated and has_length_unit(layer) and has_only_scale(layer)


def is_pixel_aligned(image: Layer, layer: Layer) -> bool:
    """Return whether equal data coordinates of `image` and `layer` denote the same point."""
    matrix = compute_layer_transform(image, layer)
    return np.allclose(matrix, np.eye(len(matrix))) or differs_only_in_calibration(image, layer)


def get_axis_order(viewer: ViewerModel, layer: Layer) -> list[int]:
    """Return the axes of `layer` in ``viewer.dims.order``, which ends with the displayed axes."""
    offset = viewer.dims.ndim - layer.ndim
    return [axis - offset for axis in viewer.dims.order if axis >= offset]


def convert_world_to_data(viewer: ViewerModel, layer: Layer, point: Point) -> Array:
    """Convert the world `point` to data coordinates of `layer`. ``Layer.world_to_data`` ignores units."""
    units = viewer.dims.units or layer.units
    point = np.array(point[-layer.ndim :]) * _get_unit_factors(units[-layer.ndim :], layer.units)
    return np.asarray(layer.world_to_data(point))


def convert_data_to_world(viewer: ViewerModel, layer: Layer, pixel: Point) -> Array:
    """Convert `pixel`, in data coordinates of `layer`, to a world point with every axis of `viewer`."""
    point, units = np.array(viewer.dims.point, float), viewer.dims.units or layer.units
    point[-layer.ndim :] = layer.data_to_world(pixel) * _get_unit_factors(layer.units, units[-layer.ndim :])
    return point


def convert_canvas_to_data(viewer: ViewerModel, layer: Layer, position: Point = (0.5, 0.5)) -> Array:
    """Convert a 2D canvas `position`, from (0, 0) to (1, 1), to data coordinates of `layer`."""
    point, camera = np.array(viewer.dims.point, float), viewer.scene.camera
    offset = (np.array(position) - 0.5) * viewer.canvas.size / camera.zoom
    point[list(viewer.dims.displayed[-2:])] = camera.center[-2:] + offset
    return convert_world_to_data(viewer, layer, point)


def _get_unit_factors(source_units: Sequence[Any], target_units: Sequence[Any]) -> Array:
    pairs = zip(get_microns_per_unit(source_units), get_microns_per_unit(target_units), strict=True)
    return np.array(
        [
            source_size / target_size if source_size and target_size else 1.0
            for source_size, target_size in pairs
        ]
    )


def _get_world_matrix(layer: Layer) -> Array:
    origin = np.asarray(layer.data_to_world(np.zeros(layer.ndim)))
    matrix = np.eye(layer.ndim + 1)
    matrix[:-1, :-1] = np.transpose(
        [np.asarray(layer.data_to_world(unit)) - origin for unit in np.eye(layer.ndim)]
    )
    matrix[:-1, -1] = origin
    return matrix
