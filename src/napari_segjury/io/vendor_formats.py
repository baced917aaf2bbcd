"""Zeiss CZI, Nikon ND2 and Leica LIF, read with czifile, nd2 and liffile."""

import math
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array, Mask
from ..image.tiling import PixelWindow
from .files import import_reader_library, translate_read_errors
from .metadata import ImageHeader, ImageReader, convert_to_micrometers, make_spacing

# The channels of a spectral scan are along an emission or excitation wavelength axis.
_LIF_WAVELENGTH_AXES = ("λ", "Λ")


def _make_vendor_header(
    path: Path, sizes: Mapping[str, int], dtype: Any, steps: Mapping[str, float | None], **fields: Any
) -> ImageHeader:
    """Return the header for the axis ``sizes`` in stored order, and the ``steps`` along them in µm."""
    if "Y" not in sizes or "X" not in sizes:
        raise InputError(
            f"{path} has an image with the axes {', '.join(sizes)}, and both Y and X are required."
        )
    if np.dtype(dtype).kind not in "buif":
        raise InputError(f"{path} has an image of type {dtype}, and real numbers are required.")
    letters = ("C" if axis in _LIF_WAVELENGTH_AXES else axis[0] for axis in sizes)
    depth = steps.get("Z") if sizes.get("Z", 1) > 1 else None
    return ImageHeader(
        "".join(letter if letter in "TZCYXS" else "Q" for letter in letters),
        tuple(sizes.values()),
        np.dtype(dtype),
        is_rgb=sizes.get("S") in (3, 4),
        has_alpha=sizes.get("S") == 4,
        spacing=make_spacing(depth, steps.get("Y"), steps.get("X")),
        **fields,
    )


class CziReader(ImageReader):
    """Reads each scene as an image, with its mosaic tiles composited."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._library = import_reader_library("czifile", "vendor", path)
        self.file = self._library.CziFile(path)
        self._finalizer = weakref.finalize(self, self.file.close)

    def close(self) -> None:
        self._finalizer()

    @cached_property
    def scenes(self) -> list[Any]:
        """The `czifile.CziImage` of each entry."""
        # czifile would read the remaining subblocks of an incomplete file with only a log message.
        if max(self.file.header.directory_position, self.file.header.metadata_position) >= self.file.filesize:
            raise ValueError("its subblock directory or metadata is missing")
        if self.file.header.file_part or any(entry.file_part for entry in self._read_directory_entries()):
            raise InputError(f"{self.path} is one part of a multi-file CZI. Save it as a single file in ZEN.")
        return list(self.file.scenes.values())

    def list_stored_names(self) -> list[str]:
        root = self.file.xml_element
        elements = [] if root is None else root.findall(".//Dimensions/S/Scenes/Scene")
        names = {element.get("Index"): element.get("Name") for element in elements}
        return [
            names.get(str(key)) or scene.name
            for key, scene in zip(self.file.scenes, self.scenes, strict=True)
        ]

    def _read_directory_entries(self) -> Any:
        """Return the entries of all parts; `subblock_directory` omits those of other files."""
        position = self.file.header.directory_position
        return self._library.CziSegment(self.file, position).data().entries if position else ()

    def read_header(self, index: int) -> ImageHeader:
        scene = self.scenes[index]
        steps = {
            axis: convert_to_micrometers(step, scene.coord_units.get(axis))
            for axis, step in scene.coord_scales.items()
        }
        return _make_vendor_header(
            self.path,
            scene.sizes,
            scene.dtype,
            steps,
            stored_channel_names=list(scene.channels),
            is_scan=len(scene.levels) > 1,
        )

    def read_pixels(self, index: int, header: ImageHeader) -> tuple[Array, ImageHeader]:
        scene = self.scenes[index]
        plane_indices = {
            tuple(start for axis, start in zip(entry.dims, entry.start, strict=True) if axis in "TZ")
            for entry in scene.directory_entries
            if all(size == 1 for axis, size in zip(entry.dims, entry.shape, strict=True) if axis in "TZ")
        }
        if 0 < len(plane_indices) < header.get_size("TZ"):  # czifile would fill these planes with zeros
            raise InputError(
                f"{self.path} stores only {len(plane_indices)} of {header.get_size('TZ')} planes, as after "
                "an interrupted acquisition. Export the complete time points."
            )
        return scene.asarray(fillvalue=header.fill_value), header

    def open_levels(self, index: int) -> tuple[CziLevel, ...]:
        """Return the slide levels of scene ``index`` that have an integer downsample factor, finest first."""
        header, levels = self.read_header(index), []
        for level_index, level in enumerate(self.scenes[index].levels):
            entry = level.directory_entries[0]
            column_axis = entry.dims.index("X")
            downsample = entry.shape[column_axis] / entry.stored_shape[column_axis] if level_index else 1
            if abs(downsample / round(downsample) - 1) < 0.01 and {"Y", "X"} <= set(level.sizes):
                levels.append(CziLevel(self.path.absolute(), index, level_index, round(downsample), header))
        return tuple(levels)


class CziLevel:
    """One resolution level of a scene. It holds no handle, so it can be pickled."""

    may_have_padding = True

    def __init__(
        self, path: Path, scene_index: int, level_index: int, downsample: int, header: ImageHeader
    ) -> None:
        self.path, self.header, self.dtype = path, header, header.dtype
        self._scene_index, self._level_index, self._downsample = scene_index, level_index, downsample
        height, width = (max(1, round(header.get_size(axis) / downsample)) for axis in "YX")
        self.spatial_shape = height, width

    def read_window(self, window: PixelWindow) -> Array:
        with translate_read_errors(self.path):
            region = self._select_region(window)[0]
            stored = region and region.asarray(fillvalue=self.header.fill_value, maxworkers=1)
        sizes = dict(zip("YX", window.spatial_shape, strict=True))
        shape = [
            sizes.get(axis, size) for axis, size in zip(self.header.axes, self.header.shape, strict=True)
        ]
        stored = (
            np.full(shape, self.header.fill_value, self.dtype) if stored is None else stored.reshape(shape)
        )
        return self.header.normalize_axes(stored)

    def read_padding_mask(self, window: PixelWindow) -> Mask:
        with translate_read_errors(self.path):
            region, source_window = self._select_region(window)
        mask = np.ones(window.spatial_shape, bool)
        for entry in region.directory_entries if region else ():
            axes = entry.dims.index("Y"), entry.dims.index("X")
            top, left = (round(entry.start[axis] / self._downsample) for axis in axes)
            height, width = (
                entry.stored_shape[axis] if self._level_index else entry.shape[axis] for axis in axes
            )
            overlap = PixelWindow(top, left, top + height, left + width).intersect(source_window)
            if overlap.area:
                mask[overlap.get_relative_slices(source_window)] = False
        return mask

    def _select_region(self, window: PixelWindow) -> tuple[Any, PixelWindow]:
        """Return the `czifile.CziImage` of ``window`` (None if unscanned), and its position in the level."""
        scene = _get_czi_reader(self.path).scenes[self._scene_index]
        left, top = (round(start / self._downsample) for start in scene.bbox[:2])
        source = PixelWindow(top + window.top, left + window.left, top + window.bottom, left + window.right)
        roi = tuple(
            value * self._downsample for value in (source.left, source.top, *source.spatial_shape[::-1])
        )
        try:
            return scene.levels[self._level_index](roi=roi), source
        except ValueError as error:
            if "matches no subblocks" not in str(error):
                raise
            return None, source


def _get_czi_reader(path: Path) -> CziReader:
    status = path.stat()
    return _open_shared_czi_reader(path, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=2)
def _open_shared_czi_reader(path: Path, _file_version: tuple[int, int]) -> CziReader:
    """Return a thread-safe reader, which closes when it leaves the cache."""
    reader = CziReader(path)
    reader.file.set_lock(True)
    for scene in reader.scenes:
        _ = scene.levels  # parsed lazily, which is not thread-safe
    return reader


class Nd2Reader(ImageReader):
    """Reads each stage position as an image."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = import_reader_library("nd2", "vendor", path).ND2File(path)

    def close(self) -> None:
        self._file.close()

    def list_stored_names(self) -> list[str]:
        loops = [loop for loop in self._file.experiment if loop.type == "XYPosLoop"]
        names = [point.name or "" for loop in loops for point in loop.parameters.points]
        position_count = self._file.sizes.get("P", 1)
        return names if len(names) == position_count else [""] * position_count

    def read_header(self, index: int) -> ImageHeader:
        file = self._file
        channels = [] if file.is_legacy else file.metadata.channels or []
        is_calibrated = channels[0].volume.axesCalibrated if channels else (True, True, True)
        steps = {
            axis: convert_to_micrometers(step, "µm")
            for axis, step, has_step in zip("XYZ", file.voxel_size(), is_calibrated, strict=True)
            if has_step
        }
        sizes = {axis: size for axis, size in file.sizes.items() if axis != "P"}
        # nd2 fills the frames that an interrupted acquisition lacks with zeros.
        frame_count = math.prod(size for axis, size in file.sizes.items() if axis not in "CYXS")
        if not file.is_legacy and (stored_count := file.attributes.sequenceCount) < frame_count:
            if next(iter(file.sizes)) != "T" or stored_count * sizes["T"] < frame_count:
                raise InputError(
                    f"{self.path} stores only {stored_count} of {frame_count} frames, as after an "
                    "interrupted acquisition. Export the complete frames."
                )
            sizes["T"] = stored_count * sizes["T"] // frame_count
        names = [channel.channel.name for channel in channels]
        return _make_vendor_header(self.path, sizes, file.dtype, steps, stored_channel_names=names)

    def read_pixels(self, index: int, header: ImageHeader) -> tuple[Array, ImageHeader]:
        pixels = self._file.asarray(index)
        if header.get_size("T") < self._file.sizes.get("T", 1):
            pixels = pixels[: header.get_size("T")]
        pixels = pixels.reshape(header.shape)
        if header.is_rgb and not self._file.is_legacy:  # nd2 returns the stored order, blue first
            pixels = pixels[..., [2, 1, 0, 3][: header.get_size("S")]]
        return pixels, header


class LifReader(ImageReader):
    """Reads each series, and each tile of an unmerged tile scan, as an image."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = import_reader_library("liffile", "vendor", path).LifFile(path)

    def close(self) -> None:
        self._file.close()

    @cached_property
    def _tiles(self) -> list[tuple[Any, int]]:
        return [(series, tile) for series in self._file.images for tile in range(series.sizes.get("M", 1))]

    def list_stored_names(self) -> list[str]:
        return [
            f"{series.path}/tile {tile}" if "M" in series.sizes else series.path
            for series, tile in self._tiles
        ]

    def read_header(self, index: int) -> ImageHeader:
        series = self._tiles[index][0]
        if series.is_flim:
            raise InputError(f"{self.path}: {series.path} holds raw FLIM data. Export its intensity image.")
        steps = {
            axis: convert_to_micrometers(np.ptp(coordinates) / (len(coordinates) - 1), "m")
            for axis, coordinates in series.coords.items()
            if axis in ("Z", "Y", "X")
        }
        # liffile numbers unnamed channels "Ch0", "Ch1", ...
        names = [
            None if name == f"Ch{channel}" else str(name)
            for channel, name in enumerate(series.coords.get("C", ()))
        ]
        sizes = {axis: size for axis, size in series.sizes.items() if axis != "M"}
        return _make_vendor_header(self.path, sizes, series.dtype, steps, stored_channel_names=names)

    def read_pixels(self, index: int, header: ImageHeader) -> tuple[Array, ImageHeader]:
        series, tile = self._tiles[index]
        if "M" not in series.sizes:
            return series.asarray(), header
        tiles = series.asarray(out="memmap")
        return np.array(tiles[(slice(None),) * series.dims.index("M") + (tile,)]), header


VENDOR_READERS: dict[str, Callable[[Path], ImageReader]] = {
    "CZI": CziReader,
    "ND2": Nd2Reader,
    "LIF": LifReader,
}
