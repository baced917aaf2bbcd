"""Construction of image, ground truth, result and overlay layers, and of their colormaps."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image as ImageLayer
from napari.layers import Labels, Layer
from napari.types import FullLayerData
from napari.utils.colormaps import CyclicLabelColormap
from napari.utils.colormaps.standardize_color import transform_color

from ..._utils.types import Array
from ...evaluation.overlays import ERROR_COLORS, ERROR_OPACITIES
from ...image.image import Image
from ...image.label_image import LabelImage
from ...workbench.tasks import LABEL_PALETTE, ClassStyles
from .geometry import make_axis_kwargs
from .metadata import STORED_LABEL_FIELDS, get_image_index, get_layer_role, make_metadata
from .roi import WorkingRoi, get_layer_path

_MAX_COLORMAP_LABEL = 1000
_UNKNOWN_CLASS_COLOR = (255, 255, 255)
_TRANSPARENT = (0.0, 0.0, 0.0, 0.0)
_CHANNEL_COLORS = ("magenta", "green", "cyan", "yellow", "red", "blue")
_PIXELS_PER_CONTOUR_WIDTH = 500  # keeps contours visible when the image is fitted to a laptop screen
_MAX_SINGLE_SCALE_PIXELS = 2048**2
"""Larger planes are shown as multiscale layers, for which napari computes contours only in the viewport."""
_COARSEST_LEVEL_SIZE = 512


def make_cyclic_colormap(colors: Sequence[Any]) -> CyclicLabelColormap:
    """Map labels 1, 2, ... to `colors`. napari's direct colormap would block the UI while it compiles."""
    return CyclicLabelColormap(colors=np.vstack([_TRANSPARENT, transform_color(list(colors))]))


def make_label_colormap(offset: int) -> CyclicLabelColormap:
    """Return `LABEL_PALETTE` rotated by `offset`. napari's default color for label 1 is a dark brown."""
    shift = offset % len(LABEL_PALETTE)
    return make_cyclic_colormap([*LABEL_PALETTE[shift:], *LABEL_PALETTE[:shift]])


def list_class_colors(class_styles: ClassStyles) -> tuple[Any, ...]:
    """Return the color of each label from 1 to the highest class value, for `make_cyclic_colormap`."""
    if not 0 < max(class_styles, default=0) <= _MAX_COLORMAP_LABEL:
        return LABEL_PALETTE
    colors = {value: style.color for value, style in class_styles.items() if style.color}
    return tuple(
        "#" + bytes(colors.get(label, _UNKNOWN_CLASS_COLOR)).hex()
        for label in range(1, max(class_styles) + 1)
    )


def make_class_kwargs(class_styles: ClassStyles) -> dict[str, Any]:
    """Return the Labels arguments that color each class, and name it in napari's status bar."""
    if not class_styles:
        return {}
    features = {"index": list(class_styles), "class": [style.name for style in class_styles.values()]}
    return {"colormap": make_cyclic_colormap(list_class_colors(class_styles)), "features": features}


def get_label_fields(label_image: LabelImage) -> dict[str, Any]:
    return {name: getattr(label_image, name) for name in STORED_LABEL_FIELDS}


def make_image_layers(image: Image, name: str, **layer_kwargs: Any) -> list[FullLayerData]:
    """Return one layer for a gray or RGB `image`, and otherwise one layer per channel."""
    shared_kwargs = make_axis_kwargs(image.spacing, image.axes) | layer_kwargs
    if image.is_rgb or not image.channels:
        return [(image.pixels, {"name": name, "rgb": image.is_rgb, **shared_kwargs}, "image")]
    return [
        (
            image.pixels[..., index],
            {"name": f"{name} {channel}", "rgb": False, "colormap": color, "blending": "additive"}
            | shared_kwargs
            | {"metadata": {**shared_kwargs.get("metadata", {}), "channel": channel}},
            "image",
        )
        for (index, channel), color in zip(enumerate(image.channels), cycle(_CHANNEL_COLORS))
    ]


def to_editable_labels(labels: Array) -> Array:
    """Return a paintable copy of `labels`. napari would alias a bool array, and uint8 caps labels at 255."""
    return labels.astype(np.promote_types(np.min_scalar_type(int(labels.max())), np.uint16))


def make_ground_truth_layer(labels: Array, name: str, **layer_kwargs: Any) -> FullLayerData:
    return (
        to_editable_labels(labels),
        {"name": name, "opacity": 0.35, "colormap": make_label_colormap(2), **layer_kwargs},
        "labels",
    )


def add_result_layer(
    viewer: ViewerModel,
    label_image: LabelImage,
    class_styles: ClassStyles,
    name: str,
    roi: WorkingRoi,
    **metadata_fields: Any,
) -> None:
    """Insert the paintable `label_image` below the preview, in its class colors or the palette's next."""
    colormap = make_label_colormap(sum(get_layer_role(layer) == "result" for layer in viewer.layers))
    layer = Labels(
        roi.to_layer_data(label_image.labels),
        name=name,
        opacity=0.5,
        metadata=make_metadata(
            "result", **(get_label_fields(label_image) if class_styles else {}), **metadata_fields
        ),
        **{"colormap": colormap} | make_class_kwargs(class_styles) | roi.transform_kwargs,
    )
    top_layer = viewer.layers[-1] if viewer.layers else None
    is_preview_on_top = isinstance(top_layer, Labels) and get_layer_role(top_layer) == "overlay"
    viewer.layers.insert(len(viewer.layers) - is_preview_on_top, layer)


def hide_occluding_ground_truth(viewer: ViewerModel, image: Layer, ground_truth: Layer | None) -> None:
    """Hide `ground_truth` if it is an opaque Image layer above `image`."""
    if (
        isinstance(ground_truth, ImageLayer)
        and ground_truth.opacity == 1
        and viewer.layers.index(ground_truth) > viewer.layers.index(image)
    ):
        ground_truth.visible = False


def show_file_image(layers: Sequence[Layer], image: Layer) -> None:
    """Show `image` and its channels instead of the other images of its file, if `image` is hidden."""
    if get_image_index(image) is None or image.visible:
        return
    for layer in layers:
        if get_image_index(layer) is not None and get_layer_path(layer) == get_layer_path(image):
            layer.visible = get_image_index(layer) == get_image_index(image)


def add_inactive_layer(viewer: ViewerModel, layer: Layer) -> None:
    """Append `layer` without changing the active layer, on which the user may be painting."""
    active_layer = viewer.layers.selection.active
    viewer.layers.append(layer)
    if active_layer is not None:
        viewer.layers.selection.active = active_layer


class LayerStyle(NamedTuple):
    """The appearance of an overlay layer. `mode` is "outline", "filled" or "errors".

    `label_colors` replace `outline_color` for classes, and for filled instances.
    """

    mode: str
    outline_color: tuple[int, int, int]
    image_size: int
    label_colors: tuple[Any, ...] = ()

    def get_layer_attributes(self, *, multiscale: bool) -> dict[str, Any]:
        colors = list(self.label_colors) or [(*np.divide(self.outline_color, 255), 1.0)]
        if self.mode == "errors":
            kinds = sorted(ERROR_COLORS)
            colors = [(*transform_color(ERROR_COLORS[kind])[0, :3], ERROR_OPACITIES[kind]) for kind in kinds]
        contour_width = (
            1 if multiscale else min(max(round(self.image_size / _PIXELS_PER_CONTOUR_WIDTH), 1), 4)
        )
        return {
            "colormap": make_cyclic_colormap(colors),
            "contour": contour_width if self.mode == "outline" else 0,
            "opacity": 0.4 if self.mode == "filled" else 1.0,
        }


def to_uint8_labels(labels: Array) -> Array:
    """Return `labels` as uint8, which napari renders fastest. Labels above 255 wrap around to 1."""
    if labels.itemsize == 1:
        return labels.view(np.uint8)
    return np.where(labels > 0, (labels - 1) % 255 + 1, 0).astype(np.uint8)


def make_overlay_layer(data: Array, name: str, style: LayerStyle, transform_kwargs: dict[str, Any]) -> Labels:
    """Return a hidden display-only Labels layer, which `set_overlay_data` updates in place."""
    multiscale = _needs_pyramid(data)
    attributes = style.get_layer_attributes(multiscale=multiscale)
    layer = Labels(
        _build_pyramid(data) if multiscale else data,
        multiscale=multiscale,
        name=name,
        metadata=make_metadata("overlay"),
        colormap=attributes["colormap"],
        visible=False,  # otherwise each attribute assignment recomputes the contour
        **transform_kwargs,
    )
    layer.opacity, layer.contour = attributes["opacity"], attributes["contour"]
    return layer


def can_reuse_layer(layer: Labels, data: Array) -> bool:
    """Return whether `layer` can show `data`. napari cannot change ``multiscale`` on an existing layer."""
    return (
        layer.data.shape == data.shape
        if layer.multiscale
        else layer.ndim == data.ndim and not _needs_pyramid(data)
    )


def set_overlay_data(layer: Labels, data: Array) -> None:
    layer.data = _build_pyramid(data) if layer.multiscale else data


def _needs_pyramid(data: Array) -> bool:
    return math.prod(sorted(data.shape)[-2:]) > _MAX_SINGLE_SCALE_PIXELS


def _build_pyramid(data: Array) -> list[Array]:
    levels, plane_axes = [data], np.argsort(data.shape, kind="stable")[-2:]
    decimation = tuple(slice(None, None, 2 if axis in plane_axes else 1) for axis in range(data.ndim))
    while max(levels[-1].shape) > _COARSEST_LEVEL_SIZE:
        levels.append(levels[-1][decimation])
    return levels
