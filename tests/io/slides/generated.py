"""Slides for tests and benchmarks, in the layouts that scanners use."""

import struct
from functools import cache
from types import SimpleNamespace

import cv2
import imagecodecs
import numpy as np
import tifffile
import zarr

from napari_segjury.io.slides import Slide
from napari_segjury.samples.synthetic import SampleCanvas, blend_color


def make_memory_slide(arrays, **description):
    """Return the slide whose levels are these arrays."""
    levels = (
        SimpleNamespace(
            spatial_shape=array.shape[:2],
            dtype=array.dtype,
            may_have_padding=False,
            read_window=lambda window, array=array: array[window.slices],
        )
        for array in arrays
    )
    return Slide(tuple(levels), **description)


def downsample_by_two(pixels):
    height, width = pixels.shape[:2]
    return cv2.resize(pixels, (width // 2, height // 2), interpolation=cv2.INTER_AREA)


def make_pyramid(pixels, count=3):
    levels = [pixels]
    while len(levels) < count:
        levels.append(downsample_by_two(levels[-1]))
    return levels


def _get_resolution_tags(pixel_size, level=0):
    if pixel_size is None:
        return {}
    return {"resolution": (1e4 / pixel_size / 2**level,) * 2, "resolutionunit": "centimeter"}


def write_tiff(path, pixels, pixel_size=None, tile=64, compression="zstd"):
    """Write a pyramid with one page per level."""
    photometric = "rgb" if pixels.ndim == 3 else "minisblack"
    with tifffile.TiffWriter(path) as writer:
        for level_index, level in enumerate(make_pyramid(pixels)):
            writer.write(
                level,
                tile=(tile, tile),
                compression=compression,
                photometric=photometric,
                subfiletype=int(level_index > 0),
                metadata=None,
                **_get_resolution_tags(pixel_size, level_index),
            )
    return path


def write_ome_tiff(path, pixels, pixel_size=0.5, names=("DAPI", "GFP", "RFP")):
    """Write one page per channel, with its levels in SubIFDs."""
    metadata = {
        "axes": "CYX",
        "PhysicalSizeX": pixel_size,
        "PhysicalSizeY": pixel_size,
        "Channel": {"Name": list(names)},
    }
    with tifffile.TiffWriter(path, ome=True, bigtiff=True) as writer:
        for level_index, level in enumerate(make_pyramid(pixels)):
            options = (
                {"subfiletype": 1, "metadata": None} if level_index else {"subifds": 2, "metadata": metadata}
            )
            writer.write(
                np.moveaxis(level, -1, 0),
                tile=(64, 48),
                compression="zlib",
                photometric="minisblack",
                **options,
            )
    return path


def write_svs(path, pixels, pixel_size=0.5):
    header = "Aperio Image Library v12\r\n"
    levels = make_pyramid(pixels)
    with tifffile.TiffWriter(path) as writer:
        options = {"photometric": "rgb", "metadata": None, "compression": "zlib"}
        writer.write(levels[0], tile=(80, 80), description=f"{header}scan|MPP = {pixel_size}", **options)
        writer.write(downsample_by_two(levels[-1]), description=f"{header}thumbnail", **options)
        for level in levels[1:]:
            writer.write(level, tile=(80, 80), description=f"{header}level", **options)
        writer.write(levels[-1][:20, :20], description=f"{header}label", subfiletype=1, **options)
        writer.write(levels[-1][:10, :30], description=f"{header}macro", subfiletype=9, **options)
    return path


def write_qptiff(path, pixels, pixel_size=0.5):
    levels = make_pyramid(pixels)
    options = {"photometric": "rgb", "metadata": None, "software": "PerkinElmer-QPI"}
    with tifffile.TiffWriter(path) as writer:
        writer.write(levels[0], tile=(64, 64), **options, **_get_resolution_tags(pixel_size))
        writer.write(downsample_by_two(levels[-1]), **options)
        for level in levels[1:]:
            writer.write(level, tile=(64, 64), subfiletype=1, **options)
    return path


def write_scn(path, pixels, pixel_size=0.5):
    """Write a Leica file, in which an overview image precedes the scan."""
    scan = "".join(f'<dimension r="{level_index}" ifd="{level_index + 1}"/>' for level_index in range(3))
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01"><collection>'
        '<image name="macro"><pixels><dimension r="0" ifd="0"/></pixels></image>'
        f'<image name="scan"><pixels>{scan}</pixels></image></collection></scn>'
    )
    options = {"photometric": "rgb", "metadata": None, "tile": (64, 64)}
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        writer.write(pixels[:64, :96], description=description, **options, **_get_resolution_tags(16.0))
        for level_index, level in enumerate(make_pyramid(pixels)):
            writer.write(level, **options, **_get_resolution_tags(pixel_size, level_index))
    return path


def write_ndpi(path, pixels, pixel_size=0.5):
    """Write one JPEG, tiled by restart markers, under an IFD with 64-bit offsets."""
    height, width = pixels.shape[:2]
    options = [cv2.IMWRITE_JPEG_QUALITY, 98, cv2.IMWRITE_JPEG_RST_INTERVAL, width // 16]
    options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    jpeg = cv2.imencode(".jpg", pixels[..., ::-1], options)[1].tobytes()
    data = np.frombuffer(jpeg, np.uint8)
    first = jpeg.index(b"\xff\xda") + 14
    restarts = np.flatnonzero((data[:-1] == 0xFF) & (data[1:] & 0xF8 == 0xD0)) + 2
    starts = np.append(first, restarts[restarts > first]).astype("<u4")
    extras = (
        struct.pack("<3H2x2I", 8, 8, 8, round(1e4 / pixel_size), 1) + b"Hamamatsu\0\0\0" + starts.tobytes()
    )
    extras_offset = 12 + len(jpeg)
    tags = [
        (256, 4, 1, width),
        (257, 4, 1, height),
        (258, 3, 3, extras_offset),
        (259, 3, 1, 7),
        (262, 3, 1, 6),
    ]
    tags += [
        (271, 2, 10, extras_offset + 16),
        (273, 4, 1, 12),
        (277, 3, 1, 3),
        (278, 4, 1, height),
        (279, 4, 1, len(jpeg)),
    ]
    tags += [(282, 5, 1, extras_offset + 8), (283, 5, 1, extras_offset + 8), (296, 3, 1, 3), (65420, 4, 1, 1)]
    tags += [(65426, 4, len(starts), extras_offset + 28)]
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<2H2I", *tag) for tag in tags)
    header = b"II*\0" + struct.pack("<Q", extras_offset + len(extras))
    path.write_bytes(header + jpeg + extras + directory + bytes(8 + 4 * len(tags)))
    return path


def write_ome_zarr(path, pixels, pixel_size=0.5):
    group = zarr.open_group(path, mode="w")
    datasets = []
    for level_index, level in enumerate(make_pyramid(pixels)):
        group.create_array(str(level_index), data=np.moveaxis(level, -1, 0)[None], chunks=(1, 3, 128, 128))
        scale = [1, 1, pixel_size * 2**level_index, pixel_size * 2**level_index]
        datasets.append(
            {"path": str(level_index), "coordinateTransformations": [{"type": "scale", "scale": scale}]}
        )
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    return path


def corrupt_tile(path, index, corrupt):
    """Replace the bytes of tile ``index`` of the finest level with the result of ``corrupt``."""
    with tifffile.TiffFile(path) as tiff:
        start, size = tiff.pages.first.dataoffsets[index], tiff.pages.first.databytecounts[index]
    content = bytearray(path.read_bytes())
    content[start : start + size] = corrupt(bytes(content[start : start + size]))
    path.write_bytes(content)


def write_large_slide(path, size, tile=256):
    """Write a JPEG pyramid at 0.5 µm per pixel, half tissue. Only boundary tiles are encoded individually."""
    canvas = SampleCanvas((1024, 1024), 1)
    tissue_distance = (
        (canvas.x / 0.82) ** 2
        + (canvas.y / 0.78) ** 2
        + 0.2 * canvas.generate_smooth_noise(0.15)
        + 0.03 * canvas.generate_smooth_noise(0.02)
    )
    downsamples = [4**power for power in range(5) if size // 4**power >= 2 * tile]
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        for downsample in downsamples:
            writer.write(
                _iter_large_slide_tiles(tissue_distance, size // downsample, tile, downsample),
                shape=(size // downsample, size // downsample, 3),
                dtype=np.uint8,
                tile=(tile, tile),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                subfiletype=int(downsample > 1),
                metadata=None,
                **_get_resolution_tags(0.5 * downsample),
            )
    return path


def _iter_large_slide_tiles(tissue_distance, size, tile, downsample):
    zoom = len(tissue_distance) / size
    for top in range(0, size, tile):
        for left in range(0, size, tile):
            variant = (3 * top + 5 * left) // tile % 8
            local_distances = tissue_distance[
                int(top * zoom) : int((top + tile) * zoom) + 2,
                int(left * zoom) : int((left + tile) * zoom) + 2,
            ]
            if local_distances.min() >= 1 or local_distances.max() < 1:
                yield _encode_texture(tile, variant, downsample, bool(local_distances.max() < 1))
                continue
            transform = np.array([[zoom, 0, left * zoom], [0, zoom, top * zoom]])
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            inside = (
                cv2.warpAffine(
                    tissue_distance, transform, (tile, tile), flags=flags, borderMode=cv2.BORDER_REPLICATE
                )
                < 1
            )
            glass, tissue = _make_textures(tile, variant, downsample)
            yield imagecodecs.jpeg8_encode(np.where(inside[..., None], tissue, glass), 80)


@cache
def _encode_texture(tile, variant, downsample, is_tissue):
    return imagecodecs.jpeg8_encode(_make_textures(tile, variant, downsample)[is_tissue], 80)


@cache
def _make_textures(tile, variant, downsample):
    """Return a glass texture, and a tissue texture with nuclei and small holes."""
    canvas = SampleCanvas((tile, tile), variant)
    glass = np.full((tile, tile, 3), (241, 240, 243), np.float32)
    tissue = blend_color(
        glass, (218, 112, 168), np.clip(0.75 + 0.1 * canvas.generate_smooth_noise(0.02), 0, 1)
    )
    tissue = blend_color(tissue, (78, 46, 132), 0.85 * (canvas.generate_ellipses(40, 0.025) > 0))
    tissue = blend_color(tissue, glass, canvas.generate_ellipses(3, 0.04) > 0)
    if downsample > 1:
        downsampled = cv2.resize(tissue, (tile // downsample,) * 2, interpolation=cv2.INTER_AREA)
        tissue = np.tile(downsampled, (downsample, downsample, 1))
    return canvas.simulate_camera(glass, 2 / downsample), canvas.simulate_camera(tissue, 3 / downsample)
