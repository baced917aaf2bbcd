"""Layer metadata: the entries that the plugin stores, and those that it reads from the file header."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from napari.layers import Image, Labels, Layer

from ..._utils.errors import InputError
from ...image.label_image import get_axes
from ...io.files import translate_read_errors
from ...io.formats import detect_raster_format
from ...io.metadata import ImageHeader
from .geometry import get_layer_shape, get_microns_per_unit, is_rgb

LayerRole = Literal["overlay", "result", "opened", "ground_truth", "scribbles", "region"]
"""An "overlay" is display-only and never an input. An "opened" layer is a mask that was read from a file."""

STORED_LABEL_FIELDS = ("kind", "class_names", "class_colors", "notes")
"""The fields of a `LabelImage` that its layer keeps in the metadata."""

_METADATA_KEY = "segjury"
_AXIS_TYPES_BY_LABEL = {"t": "T", "time": "T", "frame": "T", "z": "Z", "depth": "Z"}


def make_metadata(role: LayerRole, **metadata_fields: Any) -> dict[str, Any]:
    return {_METADATA_KEY: {"role": role, **metadata_fields}}


def get_layer_role(layer: Layer) -> LayerRole | None:
    return get_metadata(layer, "role")


def get_metadata(layer: Layer, key: str) -> Any:
    return layer.metadata.get(_METADATA_KEY, {}).get(key)


def set_metadata(layer: Layer, role: LayerRole, **metadata_fields: Any) -> None:
    layer.metadata.update(make_metadata(role, **metadata_fields))


def remove_metadata(layer: Layer, *keys: str) -> None:
    for key in keys:
        layer.metadata.get(_METADATA_KEY, {}).pop(key, None)


def is_from_builtin_reader(layer: Layer) -> bool:
    """Return whether napari's reader loaded `layer`. The plugin's reader delegates simple files to it."""
    plugin = layer.source.reader_plugin
    is_delegated = plugin == "napari-segjury" and "path" not in layer.metadata
    return bool(layer.source.path) and (plugin == "napari" or is_delegated)


def get_image_index(layer: Layer) -> int | None:
    """Return the index of the image of `layer` in its file, or None if the file has only one image."""
    return layer.metadata.get("image_index")


def get_slide_offset(layer: Layer) -> tuple[int, int]:
    """Return the (y, x) coordinates of the first pixel of `layer` in QuPath."""
    return layer.metadata.get("offset", (0, 0)) if "image_index" in layer.metadata else (0, 0)


def read_file_spacing(layer: Layer) -> tuple[float, ...] | None:
    """Return the spacing in µm of the last axes of `layer`, which napari's reader drops from the header."""
    header = _get_layer_header(layer)
    if (
        header is None
        or header.spacing is None
        or get_layer_shape(layer)[-2:] != (header.get_size("Y"), header.get_size("X"))
    ):
        return None
    return header.spacing if header.axes.removesuffix("S").endswith("ZYX") else header.spacing[-2:]


def get_axis_types(layer: Layer) -> str:
    """Return one letter per axis of `layer`: T, Z or Q (unknown), and then YX.

    The axis label takes precedence, then a unit of time, then the file header or the axes of a
    `LabelArray`. The plugin's own readers store a time axis as an axis label.
    """
    header = _get_layer_header(layer)
    file_axes = header.axes.removesuffix("S") if header else get_axes(layer.data)
    if len(file_axes) != layer.ndim or not file_axes.endswith("YX"):
        file_axes = "Q" * layer.ndim
    leading_axes = zip(layer.axis_labels[:-2], layer.units, file_axes, strict=False)
    return "".join(_infer_axis_type(*attributes) for attributes in leading_axes) + "YX"


def resolve_axis_types(layer: Layer, ground_truth: Layer | None = None, *, is_volume: bool = False) -> str:
    """Like `get_axis_types`, with more evidence for the unknown axes.

    They take their type from a `ground_truth` of the same shape. If the axis before Y is then still unknown,
    it is Z if its unit is a length, or if `is_volume`.
    """
    axis_types = get_axis_types(layer)
    if isinstance(ground_truth, Image | Labels) and get_layer_shape(ground_truth) == get_layer_shape(layer):
        pairs = zip(axis_types, get_axis_types(ground_truth), strict=True)
        axis_types = "".join(fallback if own == "Q" else own for own, fallback in pairs)
    if axis_types.endswith("QYX") and (is_volume or get_microns_per_unit(layer.units)[-3]):
        return axis_types.removesuffix("QYX") + "ZYX"
    return axis_types


def set_axis_type(layer: Layer, axis: int, axis_type: str) -> None:
    """Declare `axis` of `layer` as "T" or "Z". The axis label stores it, so new layers inherit it."""
    labels = list(layer.axis_labels)
    labels[axis] = axis_type.lower()
    layer.axis_labels = tuple(labels)


def _infer_axis_type(label: str, unit: Any, file_axis: str) -> str:
    if axis_type := _AXIS_TYPES_BY_LABEL.get(label.casefold()):
        return axis_type
    if unit.is_compatible_with("second"):
        return "T"
    return file_axis if file_axis in "TZ" else "Q"


def is_misread_file(layer: Layer) -> bool:
    """Return whether napari shows only one image of the file, or its channels as planes or as RGB(A)."""
    header, image_count = _get_layer_file_info(layer)
    has_channels = header is not None and bool(header.channels)
    is_color = header is not None and is_rgb(layer) and len(header.channels) == 3
    return image_count > 1 or (has_channels and not is_color)


def _get_layer_header(layer: Layer) -> ImageHeader | None:
    return _get_layer_file_info(layer)[0]


def _get_layer_file_info(layer: Layer) -> tuple[ImageHeader | None, int]:
    if not is_from_builtin_reader(layer):
        return None, 0
    return _read_tiff_info(Path(layer.source.path), layer.unique_id)


@lru_cache(maxsize=32)
def _read_tiff_info(path: Path, _layer_id: object) -> tuple[ImageHeader | None, int]:
    """Return the first header and the image count. `_layer_id` is a cache key: a reopened file may differ."""
    from ...io.images import open_reader

    with suppress(InputError), translate_read_errors(path):
        if detect_raster_format(path) == "TIFF":
            with open_reader(path) as reader:
                return reader.read_header(0), len(reader.entries)
    return None, 0
