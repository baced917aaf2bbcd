"""Comparisons with ImageJ.

imagej/Reference.java wrote the stored ROIs, and filled them, with ImageJ 1.53t. The tests that pass
exported files to ImageJ need Java and ij.jar: set IMAGEJ_JAR unless it is at Debian's default path.
"""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from napari_segjury.io.images import read_image
from napari_segjury.io.labels import read_labels, write_mask

REFERENCE_DIRECTORY = Path(__file__).parent / "imagej"
JAR = Path(os.environ.get("IMAGEJ_JAR", "/usr/share/java/ij.jar"))
CELL_SIZE = 48


def test_rois_cover_the_pixels_that_imagej_fills(tmp_path):
    with Image.open(REFERENCE_DIRECTORY / "filled.png") as pillow_image:
        montage = np.asarray(pillow_image.convert("L")) > 0
    cells = (
        montage.reshape(len(montage) // CELL_SIZE, CELL_SIZE, -1, CELL_SIZE)
        .swapaxes(1, 2)
        .reshape(-1, CELL_SIZE, CELL_SIZE)
    )
    mismatch_counts = {}
    with zipfile.ZipFile(REFERENCE_DIRECTORY / "rois.zip") as archive:
        for name, filled in zip(archive.namelist(), cells, strict=True):
            (tmp_path / "a.roi").write_bytes(archive.read(name))
            if count := np.count_nonzero((read_labels(tmp_path / "a.roi", like=filled) != 0) != filled):
                mismatch_counts[name] = count
    assert mismatch_counts == {}


@pytest.fixture(scope="module")
def run_imagej(tmp_path_factory):
    if not (JAR.is_file() and shutil.which("javac")):
        pytest.skip("needs Java and ImageJ")
    class_directory = tmp_path_factory.mktemp("java")
    subprocess.run(
        [
            "javac",
            "-encoding",
            "utf8",
            "-cp",
            JAR,
            "-d",
            class_directory,
            REFERENCE_DIRECTORY / "Reference.java",
        ],
        check=True,
    )
    command = ["java", "-Djava.awt.headless=true", "-cp", f"{JAR}{os.pathsep}{class_directory}", "Reference"]
    return lambda *arguments: subprocess.check_output([*command, *map(str, arguments)]).split()


def test_imagej_fills_our_rois_with_the_same_pixels(tmp_path, run_imagej):
    labels = np.zeros((20, 40_100), np.uint8)
    labels[:, :30] = np.random.default_rng(0).integers(0, 4, (20, 30))
    labels[2:9, 40_000:40_010], labels[12, 50:40_050] = 4, 5
    write_mask(labels, tmp_path / "a.zip")
    run_imagej("fill", tmp_path / "a.zip", *labels.shape[::-1], tmp_path / "a.tif")
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), labels)


@pytest.mark.parametrize(
    ("shape", "max_label", "spacing"),
    [((3, 9, 11), 300, (2, 0.5, 0.25)), ((3, 9, 11), 300, (0.5, 0.25)), ((9, 11), 70_000, (4, 2))],
)
def test_imagej_opens_our_tiffs_with_their_pixel_size(tmp_path, run_imagej, shape, max_label, spacing):
    labels = np.random.default_rng(0).integers(0, max_label, shape)
    write_mask(labels, tmp_path / "a.tif", spacing=spacing)
    *numbers, _ = run_imagej("open", tmp_path / "a.tif", tmp_path / "a.raw")
    assert np.array_equal(np.fromfile(tmp_path / "a.raw", ">f4"), labels.ravel())
    assert tuple(map(float, numbers[-len(spacing) :])) == spacing


@pytest.mark.parametrize("sizes", [(2, 1, 1), (1, 3, 1), (1, 1, 4), (2, 3, 1), (2, 1, 4), (2, 3, 4)])
def test_rois_lie_on_the_planes_where_imagej_positioned_them(tmp_path, run_imagej, sizes):
    run_imagej("position", *sizes, tmp_path)
    image = read_image(tmp_path / "stack.tif")
    expected = np.asarray(image).max(axis=-1) if image.channels else np.asarray(image)
    for name in ("positions.zip", "names.zip"):
        assert np.array_equal(read_labels(tmp_path / name, like=image), expected)
