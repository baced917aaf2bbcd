"""Reading OME-Zarr, versions 0.1 to 0.6: images, collections, wells and plates."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import zarr

from .._utils.errors import InputError
from .._utils.types import Array
from ..image.tiling import PixelWindow
from .metadata import ImageHeader, ImageReader, convert_to_micrometers, is_associated_image_name, make_spacing
from .slides import make_corrupt_tile_error

_MAX_CHUNKS_PER_STORED_CHUNK = 10_000
_AXIS_TYPES = {"channel": "C", "time": "T"}

type _Metadata = dict[str, Any]


class _ZarrImage(NamedTuple):
    name: str
    group_path: str = ""
    multiscale_index: int = 0


class ZarrReader(ImageReader):
    """Reads the multiscale images under one root group."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._root: Any = zarr.open(path.absolute(), mode="r")
        self._opened_images: dict[int, tuple[list[Any], ImageHeader]] = {}

    @cached_property
    def _images(self) -> list[_ZarrImage]:
        images = _list_zarr_images(self._root, self.path)
        if not images:
            raise InputError(f"{self.path} is not an OME-Zarr image: it has no multiscales metadata.")
        return [image for image in images if not is_associated_image_name(image.name)] or images

    def list_stored_names(self) -> list[str]:
        return [image.name for image in self._images]

    def read_header(self, index: int) -> ImageHeader:
        return self._open_image(index)[1]

    def read_pixels(self, index: int, header: ImageHeader) -> tuple[Array, ImageHeader]:
        return self._open_image(index)[0][0][...], header

    def open_levels(self, index: int) -> tuple[ZarrLevel, ...]:
        """Return the slide levels of image ``index``, finest first."""
        arrays, header = self._open_image(index)
        _check_stored_chunk_count(self.path / arrays[0].path, arrays[0])
        return tuple(
            ZarrLevel(self.path, level_index, array, header) for level_index, array in enumerate(arrays)
        )

    def _open_image(self, index: int) -> tuple[list[Any], ImageHeader]:
        if index not in self._opened_images:
            _, group_path, multiscale_index = self._images[index]
            group = self._root[group_path] if group_path else self._root
            self._opened_images[index] = _open_multiscale(group, multiscale_index)
        return self._opened_images[index]


def _list_zarr_images(root: Any, path: Path) -> list[_ZarrImage]:
    metadata = _get_ome_metadata(root)
    if "multiscales" in metadata:
        # Multiscales that share their finest level are alternative pyramids of one image.
        images_by_array: dict[str, _ZarrImage] = {}
        for index, multiscale in enumerate(metadata["multiscales"]):
            image = _ZarrImage(multiscale.get("name") or "", "", index)
            images_by_array.setdefault(multiscale["datasets"][0]["path"], image)
        return list(images_by_array.values())
    if "plate" in metadata:
        well_paths = [well["path"] for well in metadata["plate"]["wells"]]
        field_paths = [f"{well}/{field}" for well in well_paths for field in _list_fields(root[well])]
        return [_ZarrImage(field_path, field_path) for field_path in field_paths]
    if "well" in metadata:
        return [_ZarrImage(field, field) for field in _list_fields(root)]
    if "bioformats2raw.layout" in metadata:
        return _list_converted_series(root, path)
    if not isinstance(root, zarr.Group):
        return []
    names = sorted(name for name, group in root.groups() if "multiscales" in _get_ome_metadata(group))
    return [_ZarrImage(name, name) for name in sorted(names, key=len)]


def _list_fields(well: Any) -> list[str]:
    return [image["path"] for image in _get_ome_metadata(well)["well"]["images"]]


def _list_converted_series(root: Any, path: Path) -> list[_ZarrImage]:
    """Return the series of a bioformats2raw layout, named as in its OME-XML."""
    group_paths = _get_ome_metadata(root["OME"]).get("series") if "OME" in root else None
    group_paths = group_paths or list(takewhile(root.__contains__, map(str, count())))
    xml_path = path / "OME" / "METADATA.ome.xml"
    elements = ElementTree.parse(xml_path).findall("{*}Image") if xml_path.is_file() else []
    if len(elements) == len(group_paths):
        names = [element.get("Name") for element in elements]
    else:
        names = [_get_ome_metadata(root[key])["multiscales"][0].get("name") for key in group_paths]
    return [_ZarrImage(name or "", key) for name, key in zip(names, group_paths, strict=True)]


def _open_multiscale(group: Any, multiscale_index: int) -> tuple[list[Any], ImageHeader]:
    """Return the Zarr array of each level, finest first, and the header of the finest."""
    metadata = _get_ome_metadata(group)
    multiscale = metadata["multiscales"][multiscale_index]
    levels = [group[dataset["path"]] for dataset in multiscale["datasets"]]
    axes, scale = _read_axes_and_scale(multiscale)
    letters = _get_axis_letters(axes)
    sizes = {
        letter: convert_to_micrometers(size, axis.get("unit"))
        for letter, axis, size, extent in zip(letters, axes, scale, levels[0].shape, strict=True)
        if letter != "Z" or extent > 1
    }
    channels = metadata.get("omero", {}).get("channels", [])
    colors = [str(channel.get("color")).upper() for channel in channels]
    names = [channel.get("label") for channel in channels]
    is_unnamed = all(not name or name.lower().startswith("channel") for name in names)
    has_rgb_colors = colors in ([], ["FF0000", "00FF00", "0000FF"])
    return levels, ImageHeader(
        letters,
        tuple(levels[0].shape),
        np.dtype(levels[0].dtype),
        stored_channel_names=names,
        # The format has no RGB flag; converters store RGB as three unnamed 8-bit channels.
        is_rgb=is_unnamed and has_rgb_colors and levels[0].dtype == np.uint8,
        spacing=make_spacing(sizes.get("Z"), sizes.get("Y"), sizes.get("X")),
        has_exact_labels="image-label" in metadata,
        is_scan=len(levels) > 1,
    )


def _get_ome_metadata(node: Any) -> _Metadata:
    attributes = dict(node.attrs)
    return attributes.get("ome", attributes)


def _read_axes_and_scale(multiscale: _Metadata) -> tuple[list[_Metadata], Array]:
    """Return the axes of ``multiscale``, and the pixel size of its finest level in their units."""
    level_transforms = multiscale["datasets"][0].get("coordinateTransformations", [])
    shared_transforms = multiscale.get("coordinateTransformations", [])
    if "coordinateSystems" not in multiscale:  # before version 0.6
        axes = [
            axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")
        ]
        return axes, _compose_scales([*level_transforms, *shared_transforms], len(axes))
    axes_by_system = {system["name"]: system["axes"] for system in multiscale["coordinateSystems"]}
    axes = axes_by_system[_get_output_name(level_transforms[0]) or next(iter(axes_by_system))]
    if not axes[-1].get("unit"):  # the calibration may be a scale from this system to a physical one
        for transform in shared_transforms:
            output_axes = axes_by_system.get(_get_output_name(transform), [])
            if len(output_axes) == len(axes) and output_axes[-1].get("unit") and _is_axis_aligned(transform):
                return output_axes, _compose_scales([*level_transforms, transform], len(axes))
    return axes, _compose_scales(level_transforms, len(axes))


def _get_output_name(transform: _Metadata) -> str | None:
    output = transform.get("output")
    return output.get("name") if isinstance(output, dict) else output


def _is_axis_aligned(transform: _Metadata) -> bool:
    if transform["type"] == "sequence":
        return all(map(_is_axis_aligned, transform["transformations"]))
    return transform["type"] in ("scale", "translation", "identity")


def _compose_scales(transforms: list[_Metadata], ndim: int) -> Array:
    scale = np.ones(ndim)
    for transform in transforms:
        scale = (
            scale * transform.get("scale", 1) * _compose_scales(transform.get("transformations", []), ndim)
        )
    return scale


def _get_axis_letters(axes: list[_Metadata]) -> str:
    letters = [_AXIS_TYPES.get(axis.get("type", ""), axis["name"][0].upper()) for axis in axes]
    if "Y" not in letters or "X" not in letters:  # the names of spatial axes are arbitrary
        spatial_indices = [index for index, axis in enumerate(axes) if axis.get("type") == "space"]
        for index, letter in zip(reversed(spatial_indices), "XYZ", strict=False):
            letters[index] = letter
    return "".join(letter if letter in "TCZYX" else "Q" for letter in letters)


def _check_stored_chunk_count(directory: Path, array: Any) -> None:
    """Reject a huge ``array`` with almost no chunk files; Zarr reads a missing chunk as zeros."""
    file_count = math.prod(map(math.ceil, np.divide(array.shape, array.shards or array.chunks)))
    min_file_count = file_count // _MAX_CHUNKS_PER_STORED_CHUNK
    if min_file_count and next(islice(directory.rglob("*"), min_file_count, None), None) is None:
        raise ValueError("it has too few pixels for the size in its header")


@dataclass(frozen=True, eq=False)
class ZarrLevel:
    """One resolution level of an OME-Zarr pyramid."""

    path: Path
    level_index: int
    array: Any
    header: ImageHeader
    may_have_padding = False  # a missing chunk is not padding: writers omit chunks that are all zero

    @property
    def spatial_shape(self) -> tuple[int, int]:
        return self._get_yx_sizes(self.array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.header.dtype.newbyteorder("=")

    def read_window(self, window: PixelWindow) -> Array:
        try:
            return self._read_pixels(window)
        except Exception:  # each codec raises its own exception type
            self._raise_for_corrupt_chunk(window)
            raise

    def read_padding_mask(self, window: PixelWindow) -> None:
        return None

    def _read_pixels(self, window: PixelWindow) -> Array:
        slices_by_axis = dict(zip("YX", window.slices, strict=True))
        stored_pixels = self.array[tuple(slices_by_axis.get(axis, slice(None)) for axis in self.header.axes)]
        return self.header.normalize_axes(stored_pixels).astype(self.dtype, copy=False)

    def _raise_for_corrupt_chunk(self, window: PixelWindow) -> None:
        for cell in window.list_grid_cells(*self._get_yx_sizes(self.array.chunks)):
            try:
                self._read_pixels(cell)
            except Exception as error:
                raise make_corrupt_tile_error(
                    self.path, f"of level {self.level_index}", cell, error
                ) from error

    def _get_yx_sizes(self, sizes: tuple[int, ...]) -> tuple[int, int]:
        return sizes[self.header.axes.index("Y")], sizes[self.header.axes.index("X")]
