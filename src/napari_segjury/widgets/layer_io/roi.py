"""The region of interest (ROI): the area, planes, channels and resolution of a layer that are segmented."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Layer, Shapes

from ..._utils.errors import InputError
from ..._utils.types import Array
from ...evaluation.overlays import ErrorRegion
from ...image.image import Image, as_image, infer_axes, make_channel_names, make_image_from_rgb
from ...workbench.image_source import SamplingGrid, WorkingImage, get_origin_and_steps
from ..session_settings import SessionSettings
from .geometry import (
    compute_layer_transform,
    convert_canvas_to_data,
    convert_data_to_world,
    convert_world_to_data,
    get_axis_order,
    get_layer_shape,
    get_layer_spacing,
    get_microns_per_unit,
    get_pyramid_levels,
    get_transform_kwargs,
    has_identity_transform,
    is_pixel_aligned,
    is_rgb,
)
from .metadata import get_image_index, read_file_spacing, resolve_axis_types

_MIN_VIEW_SIZE = 120
_ZOOM_MARGIN_FACTOR = 1.6


@dataclass(frozen=True)
class WorkingRoi:
    """A sampling `grid` on `layer`, which has one letter in `axis_types` per axis.

    `layers` holds every channel of the image, so that `selected_channels` are also channel indices in its
    file. If `is_image` is False, `layer` is a mask that only defines the grid.
    """

    layer: Layer
    grid: SamplingGrid
    axis_types: str
    layers: tuple[Layer, ...]
    selected_channels: tuple[int, ...] = (0,)
    is_image: bool = True

    @property
    def transform_kwargs(self) -> dict[str, Any]:
        return get_transform_kwargs(self.layer, self.grid)

    @property
    def axes(self) -> str:
        """The types of the axes of the working image. Its last two axes are the plane, in any orientation."""
        return infer_axes("".join(self.axis_types[axis] for axis in self.grid.axes))

    @property
    def stack_axis(self) -> int | None:
        """The layer axis along which the planes of the working image are stacked, or None for one plane."""
        return self.grid.axes[-3] if len(self.grid.axes) > 2 else None

    @property
    def is_cropped(self) -> bool:
        axis_ranges, shape = self.grid.axis_ranges, get_layer_shape(self.layer)
        return any(
            round(axis_ranges[axis].stop - axis_ranges[axis].start) != shape[axis] for axis in self.grid.axes
        )

    @property
    def is_full_plane(self) -> bool:
        return not self.is_cropped and self.grid.downsample == 1

    def to_layer_data(self, values: Array) -> Array:
        """Reshape `values` to the dimensionality of `layer`, with length 1 along the fixed axes."""
        return values.reshape(self.grid.layer_shape + values.shape[len(self.grid.spatial_shape) :])

    def make_source(self) -> WorkingImage:
        """Return the working image. Layer attributes are captured now, and pixels are read later in a job."""
        grid, axes, layer_name = self.grid, self.axes, self.layer.name
        arrays = [get_pyramid_levels(layer) for layer in self.layers]
        channel_grids = tuple(
            None
            if is_pixel_aligned(self.layer, layer)
            else grid.apply_transform(compute_layer_transform(self.layer, layer))
            for layer in self.layers
        )
        names = tuple(layer.metadata.get("channel") for layer in self.layers)
        if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
            names = make_channel_names(len(names))
        is_color, (spacing, unit, spacing_um) = is_rgb(self.layer), self._compute_spacing()

        channel = self.selected_channels if len(self.selected_channels) > 1 else self.selected_channels[0]

        def read_image() -> Image:
            grid.check_size()
            planes = [
                as_image(
                    channel_grid.read_labels(levels)[0] if channel_grid else grid.read_pixels(levels),
                    channel_axis=None,
                ).pixels
                for levels, channel_grid in zip(arrays, channel_grids, strict=True)
            ]
            if len(planes) > 1:
                return Image(np.stack(planes, axis=-1), names, spacing_um, layer_name, axes)
            image = make_image_from_rgb(planes[0]) if is_color else Image(planes[0])
            return replace(image, spacing=spacing_um, name=layer_name, axes=axes)

        return WorkingImage(
            name=layer_name,
            key=(
                tuple(layer.unique_id for layer in self.layers),
                self.selected_channels,
                grid,
                channel_grids,
                self.is_image,
                axes,
            ),
            spatial_shape=grid.spatial_shape,
            read_image=read_image if self.is_image else None,
            channel=channel if len(arrays) > 1 else None,
            axes=axes,
            spacing=spacing,
            unit=unit,
            spacing_um=spacing_um,
            downsample=grid.downsample,
            path=get_layer_path(self.layer) if get_image_index(self.layer) is None else None,
        )

    def describe(self) -> str:
        """Return a sentence on the planes, area and resolution, or "" for a full 2D image."""
        grid, shape = self.grid, get_layer_shape(self.layer)
        planes = [
            str(round(axis_range.start))
            for axis_range, size in zip(grid.axis_ranges, shape, strict=True)
            if axis_range.is_fixed and size > 1
        ]
        phrases = [f"plane {', '.join(planes)} only"] if planes else []
        if len(grid.spatial_shape) > 2:
            phrases.append(f"all {grid.spatial_shape[0]} {'frames' if self.axes[0] == 'T' else 'planes'}")
        if self.is_cropped:
            phrases.append("a part of the image")
        if grid.downsample != 1 or self.layer.multiscale:
            _, _, spacing_um = self._compute_spacing()
            resolution_text = (
                "full resolution" if grid.downsample == 1 else f"1/{grid.downsample:.3g} resolution"
            )
            phrases.append(
                f"{resolution_text} ({spacing_um[-1]:.3g} µm per pixel)" if spacing_um else resolution_text
            )
        height, width = grid.spatial_shape[-2:]
        return f"Working on {', '.join(phrases)}: {height:,} × {width:,} pixels." if phrases else ""

    def _compute_spacing(self) -> tuple[tuple[float, ...], str, tuple[float, ...] | None]:
        """Return the spacing for distance metrics, its unit, and the spacing in µm if known."""
        axes = self.grid.axes[self.axes.find("T") + 1 :]  # the spatial axes
        factors = get_microns_per_unit(self.layer.units)
        layer_spacing = get_layer_spacing(self.layer)
        if (
            not any(factors)
            and has_identity_transform(self.layer)
            and (file_spacing := read_file_spacing(self.layer))
        ):
            factors[-len(file_spacing) :] = file_spacing
        steps = [
            float(layer_spacing[axis] * self.grid.axis_ranges[axis].step * (factors[axis] or 1))
            for axis in axes
        ]
        has_length_unit = [factors[axis] is not None for axis in axes]
        if not all(has_length_unit[-2:]):
            return tuple(steps), "px" if np.allclose(layer_spacing[axes], 1) else "layer units", None
        if all(has_length_unit):
            return tuple(steps), "µm", tuple(steps)
        return (min(steps[-2:]), *steps[-2:]), "µm", tuple(steps[-2:])


def select_roi(viewer: ViewerModel, layer: Layer, settings: SessionSettings) -> WorkingRoi:
    """Return the ROI of `layer` that `settings` specify, given the current slice and viewport of `viewer`."""
    grid = _select_planes(viewer, layer, include_stack=settings.stack_mode != "current")
    if settings.area == "visible" and viewer.dims.ndisplay == 2:
        grid = grid.crop_to_corners(*_get_visible_bounds(viewer, layer))
    elif settings.area == "region":
        grid = grid.crop_to_corners(*_get_region_bounds(layer, settings.region))
    if factor := _select_downsample_factor(layer, grid, settings):
        grid = grid.downsample_by(factor)
    axis_types = resolve_axis_types(layer, settings.ground_truth, is_volume=settings.stack_mode == "volume")
    if layer != settings.image:
        return WorkingRoi(layer, grid, axis_types, (layer,), is_image=False)
    return make_multichannel_roi(viewer, layer, grid, axis_types, (layer, *settings.extra_channels))


def make_multichannel_roi(
    viewer: ViewerModel, layer: Layer, grid: SamplingGrid, axis_types: str, selected_layers: Sequence[Layer]
) -> WorkingRoi:
    """Return an ROI with `selected_layers` and the other channels of the same file."""

    def is_from_same_file(other: Layer) -> bool:
        return (
            isinstance(other, ImageLayer)
            and get_layer_path(layer) is not None
            and are_sibling_channels(layer, other)
        )

    layers = tuple(
        candidate
        for candidate in viewer.layers
        if candidate in selected_layers or is_from_same_file(candidate)
    )
    return WorkingRoi(
        layer,
        grid,
        axis_types,
        layers,
        tuple(index for index, candidate in enumerate(layers) if candidate in selected_layers),
    )


def are_sibling_channels(first: Layer, second: Layer) -> bool:
    """Return whether `first` and `second` are channel layers of one image."""
    is_split = "additive" in (first.blending, second.blending)
    has_same_shape = (
        get_layer_shape(first) == get_layer_shape(second) and not is_rgb(first) and not is_rgb(second)
    )
    is_same_image = all(get(first) == get(second) for get in (get_layer_path, get_image_index))
    return is_split and has_same_shape and is_same_image


def get_downsample_factors(layer: Layer) -> list[float]:
    return (
        [round(float(factors[-1]), 2) for factors in layer.downsample_factors] if layer.multiscale else [1.0]
    )


def get_pixel_size(layer: Layer) -> float | None:
    """Return the pixel size of `layer` along X in µm, or None if its unit is not a length."""
    factor = get_microns_per_unit(layer.units)[-1]
    return factor and factor * float(get_layer_spacing(layer)[-1])


def get_layer_path(layer: Layer) -> Path | None:
    path = layer.source.path or layer.metadata.get("path")
    return Path(path) if isinstance(path, str) else None


def read_exif_orientation(layer: Layer) -> int:
    """Return the EXIF orientation in the file of a 2D `layer`, or 1 (upright) if there is none."""
    from ...io.images import read_header

    path = get_layer_path(layer)
    with suppress(InputError):  # the file has moved, or another plugin read it
        return read_header(path, 0).exif_orientation if path and layer.ndim == 2 else 1
    return 1


def transform_vertices(layer: Layer, shapes: Shapes) -> list[Array]:
    """Return the vertices of each of `shapes` in data coordinates of `layer`, over their common last axes."""
    matrix = compute_layer_transform(shapes, layer)
    count = len(matrix) - 1
    return [
        np.asarray(vertices)[:, -count:] @ matrix[:-1, :-1].T + matrix[:-1, -1] for vertices in shapes.data
    ]


def _select_planes(viewer: ViewerModel, layer: Layer, *, include_stack: bool) -> SamplingGrid:
    shape = get_layer_shape(layer)
    grid = SamplingGrid.from_shape(shape)
    if layer.ndim == 2:
        return grid
    fixed_axes = get_axis_order(viewer, layer)[: -viewer.dims.ndisplay]
    if include_stack:
        fixed_axes = sorted(fixed_axes)
        stack_axes = (
            [axis for axis in fixed_axes if shape[axis] > 1][-1:] if viewer.dims.ndisplay == 2 else []
        )
        fixed_axes = [axis for axis in fixed_axes if axis not in stack_axes]
    point = convert_world_to_data(viewer, layer, viewer.dims.point)
    for axis in fixed_axes:
        grid = grid.select_plane(axis, int(np.clip(round(point[axis]), 0, shape[axis] - 1)))
    return grid


def _get_visible_bounds(viewer: ViewerModel, layer: Layer) -> tuple[Array, Array]:
    """Return the viewport's corners in data coordinates.

    ``corner_pixels`` of a multiscale layer is too wide: it covers whole chunks, and does not shrink on
    zooming in.
    """
    corners = np.array([convert_canvas_to_data(viewer, layer, position) for position in np.ndindex(2, 2)])
    return corners.min(axis=0), corners.max(axis=0)


def _get_region_bounds(layer: Layer, region: Layer | None) -> tuple[Sequence[float], Sequence[float]]:
    if not isinstance(region, Shapes) or not region.data:
        raise InputError(
            "The annotated region has no shapes. Draw one on a Shapes layer and select that layer."
        )
    vertices = np.concatenate(transform_vertices(layer, region))
    vertices = np.pad(vertices, ((0, 0), (layer.ndim - vertices.shape[1], 0)))
    return vertices.min(axis=0).tolist(), vertices.max(axis=0).tolist()


def _select_downsample_factor(layer: Layer, grid: SamplingGrid, settings: SessionSettings) -> float | None:
    if settings.downsample_factor == "resolution":
        pixel_size = get_pixel_size(layer)
        if pixel_size is None:
            raise InputError(f"{layer.name} has no pixel size. Choose a resolution as a fraction instead.")
        factor = settings.resolution / pixel_size
    elif settings.downsample_factor is not None:
        factor = settings.downsample_factor
    else:
        factor = grid.choose_default_downsample(get_downsample_factors(layer)) if layer.multiscale else 1
    return factor if factor > 1 else None


def get_view_center(viewer: ViewerModel, roi: WorkingRoi) -> Array:
    """Return the grid coordinates of the center of a 2D viewport, one per axis of ``roi.layer``."""
    origin, steps = get_origin_and_steps(roi.grid.axis_ranges)
    return (convert_canvas_to_data(viewer, roi.layer) - origin) / steps


def zoom_to_error(viewer: ViewerModel, roi: WorkingRoi, error_region: ErrorRegion) -> None:
    """Move the camera and the dimension sliders to `error_region`, given in grid coordinates."""
    grid, box, dims = roi.grid, error_region.bounding_box[-2:], viewer.dims
    origin, steps = get_origin_and_steps(grid.axis_ranges)
    center_pixel, view_size = np.zeros((2, len(origin)))
    center_pixel[grid.axes] = [
        *error_region.plane_index,
        *((axis_slice.start + axis_slice.stop - 1) / 2 for axis_slice in box),
    ]
    padded_size = [
        max(_ZOOM_MARGIN_FACTOR * (axis_slice.stop - axis_slice.start), _MIN_VIEW_SIZE) for axis_slice in box
    ]
    view_size[grid.axes[-2:]] = np.minimum(padded_size, grid.spatial_shape[-2:])

    center, *edge_points = (
        convert_data_to_world(viewer, roi.layer, origin + steps * pixel)
        for pixel in (center_pixel, *(center_pixel + np.diag(view_size)))
    )
    extent, displayed = np.abs(np.array(edge_points) - center).sum(axis=0), list(dims.displayed)
    dims.set_point(dims.not_displayed, center[list(dims.not_displayed)])
    viewer.scene.camera.center = tuple(center[displayed])
    viewer.scene.camera.zoom = 1 / float(np.max(extent[displayed[-2:]] / viewer.canvas.size))
