"""Reading and writing files, compared with direct library calls."""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import roifile
import shapely
import tifffile
from PIL import Image
from skimage import draw, io, measure

from napari_segjury.io.images import read_image
from napari_segjury.io.labels import read_labels, write_mask
from napari_segjury.io.polygons import rasterize_polygons
from napari_segjury.samples.synthetic import make_sample
from tests.benchmarks.timing import Row, measure_duration

SHAPE = (1024, 1360)


def measure_rows():
    image, ground_truth = make_sample("tissue", shape=SHAPE)
    labels = measure.label(make_sample("nuclei", shape=SHAPE)[1]).astype(np.uint16)
    with tempfile.TemporaryDirectory() as temporary_directory:
        yield from measure_read_rows(Path(temporary_directory), image.pixels, ground_truth != 0)
        yield from measure_rasterization_rows(labels)
        yield from measure_contour_file_rows(Path(temporary_directory))


def measure_read_rows(directory, pixels, mask):
    for suffix in ("png", "jpg", "tif"):
        Image.fromarray(pixels).save(directory / f"image.{suffix}")
    Image.fromarray(mask * np.uint8(255)).save(directory / "mask.png")
    for title, file_name, read_function, peer, peer_function in [
        ("Read an RGB PNG", "image.png", read_image, "skimage.io.imread", io.imread),
        ("Read an RGB JPEG", "image.jpg", read_image, "skimage.io.imread", io.imread),
        ("Read an RGB TIFF", "image.tif", read_image, "tifffile.imread", tifffile.imread),
        ("Read and check a PNG mask", "mask.png", read_labels, "skimage.io.imread (no check)", io.imread),
    ]:
        durations = [
            measure_duration(lambda read=read, file_name=file_name: read(directory / file_name), 9)
            for read in (read_function, peer_function)
        ]
        yield Row(title, durations[0], peer, durations[1])


def measure_rasterization_rows(labels):
    hulls = [
        shapely.multipoints(region.coords[:, ::-1]).convex_hull for region in measure.regionprops(labels)
    ]
    rings = [shapely.get_coordinates(hull) for hull in hulls]
    label_values = np.arange(1, len(rings) + 1, dtype=np.uint16)

    def rasterize_with_scikit_image():
        canvas = np.zeros(SHAPE, np.uint16)
        for label_value, ring in zip(label_values, rings, strict=True):
            canvas[draw.polygon(ring[:, 1], ring[:, 0], SHAPE)] = label_value

    duration = measure_duration(lambda: rasterize_polygons([[ring] for ring in rings], label_values, SHAPE))
    yield Row(
        f"Draw {len(rings)} outlines",
        duration,
        "skimage.draw.polygon",
        measure_duration(rasterize_with_scikit_image),
    )


def make_disc_grid(discs_per_axis):
    """Return a label image of ``discs_per_axis``² discs, 12 pixels apart."""
    disc = np.hypot(*(np.indices((12, 12)) - 5.5)) < 4.5
    return np.kron(
        np.arange(1, discs_per_axis**2 + 1, dtype=np.int32).reshape(discs_per_axis, discs_per_axis), disc
    )


def iter_contours(labels):
    for region in measure.regionprops(labels):
        ring = measure.find_contours(np.pad(region.image, 1), 0.5)[0]
        yield (ring + region.bbox[:2] - 0.5)[:, ::-1]


def write_peer_geojson(labels, path):
    geometries = [{"type": "Polygon", "coordinates": [ring.tolist()]} for ring in iter_contours(labels)]
    path.write_text(
        json.dumps([{"type": "Feature", "geometry": geometry} for geometry in geometries]), encoding="utf-8"
    )


def write_peer_rois(labels, path):
    roifile.roiwrite(path, [roifile.ImagejRoi.frompoints(ring) for ring in iter_contours(labels)], mode="w")


def measure_contour_file_rows(directory):
    labels, large_labels = make_disc_grid(100), make_disc_grid(317)
    for title, file_name, peer, write_peer in (
        ("GeoJSON", "objects.geojson", "find_contours + json", write_peer_geojson),
        ("an ImageJ ROI set", "objects.zip", "find_contours + roifile", write_peer_rois),
    ):
        path = directory / file_name
        peer_duration = measure_duration(partial(write_peer, labels, path), repeats=1, warm_up=False)
        duration = measure_duration(partial(write_mask, labels, path))
        yield Row(f"Write 10,000 objects as {title}", duration, peer, peer_duration, goal=2)
        yield Row(
            f"Read them from {title}", measure_duration(partial(read_labels, path, like=labels), repeats=1)
        )
        duration = measure_duration(partial(write_mask, large_labels, path), repeats=1, warm_up=False)
        yield Row(f"Write 100,000 objects as {title}", duration)
