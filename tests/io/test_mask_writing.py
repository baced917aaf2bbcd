import json
from dataclasses import replace

import numpy as np
import pytest
import roifile
import tifffile
from PIL import Image

from napari_segjury._utils.errors import InputError
from napari_segjury.image.image import as_image
from napari_segjury.image.label_image import LabelImage
from napari_segjury.io.images import read_image
from napari_segjury.io.labels import read_labels, read_truth, write_mask

SUFFIXES = [".tif", ".png", ".geojson", ".zip"]


def write_and_read(mask, path):
    write_mask(mask, path)
    return read_labels(path, like=mask.shape)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("seed", range(8))
def test_random_masks_round_trip(tmp_path, suffix, seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(1, 24, 2))
    mask = rng.random(shape) < rng.uniform(0.2, 0.9)
    assert np.array_equal(write_and_read(mask, tmp_path / f"a{suffix}") != 0, mask)
    labels = rng.choice([0, 1, 2, 254, 255, 60_000], shape)
    labels[0, 0] = 0
    assert np.array_equal(write_and_read(labels, tmp_path / f"b{suffix}"), labels)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("value", [False, True])
def test_empty_and_full_masks_round_trip(tmp_path, suffix, value):
    assert ((write_and_read(np.full((6, 7), value), tmp_path / f"a{suffix}") != 0) == value).all()


@pytest.mark.parametrize("suffix", [".tif", ".geojson", ".zip"])
def test_stacks_large_labels_and_wide_images_round_trip(tmp_path, suffix):
    stack = np.random.default_rng(0).choice(np.array([0, 5, 2**63], np.uint64), (3, 6, 7))
    assert np.array_equal(write_and_read(stack, tmp_path / f"a{suffix}"), stack)
    wide = np.zeros((4, 40_100), np.uint8)
    wide[0, 5:40_050], wide[2:, 40_000:40_010] = 1, 2
    assert np.array_equal(write_and_read(wide, tmp_path / f"b{suffix}"), wide)


@pytest.mark.parametrize(
    ("name", "shape", "label", "spacing"),
    [
        ("a.tif", (5, 6), 1, (0.5, 0.25)),
        ("a.tif", (3, 5, 4), 1, (2.0, 0.5, 0.25)),
        ("a.tif", (3, 5, 4), 70_000, (2.0, 0.5, 0.25)),
        ("a.tif", (5, 6), 2**40, (0.5, 0.25)),
        ("a.tif", (5, 6), 1, (100.0, 100.0)),
        ("a.png", (5, 6), 1, (0.5, 0.25)),
    ],
)
def test_spacing_round_trips(tmp_path, name, shape, label, spacing):
    write_mask(np.full(shape, label), tmp_path / name, spacing=spacing)
    label_image = read_truth(tmp_path / name)
    assert (label_image.labels.shape, label_image.spacing) == (shape, pytest.approx(spacing))


@pytest.mark.parametrize("shape", [(600, 9), (9, 1), (2, 3, 300, 4), (2, 2, 2, 9, 3)])
def test_multistrip_multidimensional_tiff_round_trips(tmp_path, monkeypatch, shape):
    monkeypatch.setattr("napari_segjury.io.labels._TIFF_STRIP_BYTES", 1000)
    labels = np.asfortranarray(np.random.default_rng(0).integers(0, 300, shape)).astype(">u2")
    assert np.array_equal(write_and_read(labels, tmp_path / "a.tif"), labels)
    assert np.array_equal(tifffile.imread(tmp_path / "a.tif"), labels)


def test_pillow_and_roifile_read_the_same_mask(tmp_path):
    mask = np.pad(np.ones((2, 3), bool), 2)
    write_mask(mask, tmp_path / "a.tif")
    write_mask(mask, tmp_path / "a.zip")
    with Image.open(tmp_path / "a.tif") as pillow_image:
        assert np.array_equal(pillow_image, 255 * mask)
    (roi,) = roifile.roiread(tmp_path / "a.zip")
    assert sorted(roi.coordinates().tolist()) == [[2, 2], [2, 4], [5, 2], [5, 4]]


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("a.jpg", np.eye(3, dtype=int)),
        ("a.png", np.full((3, 3), 70_000)),
        ("a.png", np.ones((2, 5, 5), bool)),
        ("a.tif", np.eye(3)),
    ],
)
def test_lossy_format_is_rejected(tmp_path, name, mask):
    with pytest.raises(InputError, match=name):
        write_mask(mask, tmp_path / name)
    assert not list(tmp_path.iterdir())


def make_time_series(axes, max_label=1):
    shape = (3, 2, 6, 7)[-len(axes) :]
    labels = np.random.default_rng(0).choice([0, max_label], shape)
    return LabelImage(labels, "instances", spacing=(2.0, 0.5, 0.25), axes=axes)


@pytest.mark.parametrize("axes", ["TYX", "ZYX", "TZYX", "QTYX", "PYX", "PZYX"])
@pytest.mark.parametrize("max_label", [1, 70_000, 2**40])
def test_tiff_axes_round_trip(tmp_path, axes, max_label):
    label_image = make_time_series(axes, max_label)
    write_mask(label_image, tmp_path / "a.tif")
    with tifffile.TiffFile(tmp_path / "a.tif") as tiff:
        assert tiff.series[0].axes == axes
    restored = read_truth(tmp_path / "a.tif")
    assert np.array_equal(restored, label_image)
    assert (restored.axes, restored.spacing[-2:]) == (axes, (0.5, 0.25))


@pytest.mark.parametrize("suffix", [".tif", ".geojson", ".zip"])
@pytest.mark.parametrize("axes", ["TYX", "TZYX"])
def test_time_axis_round_trips_through_arrays(tmp_path, suffix, axes):
    labels = make_time_series(axes).to_array()
    restored = write_and_read(labels, tmp_path / f"a{suffix}")
    assert np.array_equal(restored, labels)
    assert restored.axes == axes


def test_frames_are_written_as_time_indices(tmp_path):
    labels = np.zeros((3, 6, 7), bool)
    labels[2, 1:3, 1:3] = True
    for name in ("a.geojson", "a.zip"):
        write_mask(LabelImage(labels, "binary", axes="TYX"), tmp_path / name)
    (feature,) = json.loads((tmp_path / "a.geojson").read_bytes())["features"]
    assert feature["geometry"]["plane"] == {"c": -1, "z": 0, "t": 2}
    (roi,) = roifile.roiread(tmp_path / "a.zip")
    assert (roi.t_position, roi.z_position) == (3, 0)


@pytest.mark.parametrize("suffix", [".tif", ".geojson"])
def test_mask_takes_the_axes_of_its_image(tmp_path, suffix):
    mask = make_time_series("ZYX")
    write_mask(mask, tmp_path / f"a{suffix}")
    label_image = read_truth(tmp_path / f"a{suffix}", like=as_image(mask.labels))
    assert label_image.axes == "QYX"
    label_image = read_truth(tmp_path / f"a{suffix}", like=replace(as_image(mask.labels), axes="TYX"))
    assert np.array_equal(label_image, mask)
    assert (label_image.axes, label_image.spacing) == ("TYX", (0.5, 0.25) if suffix == ".tif" else None)


@pytest.mark.parametrize("suffix", [".tif", ".png", ".geojson"])
def test_class_names_round_trip(tmp_path, suffix):
    labels = np.random.default_rng(0).integers(0, 3, (6, 7))
    classes = LabelImage(labels, "classes", class_names={1: 'Tumör "A"', 2: "Stroma"})
    write_mask(classes.to_array(), tmp_path / f"a{suffix}")
    restored = read_truth(
        tmp_path / f"a{suffix}", like=labels, kind="classes" if suffix == ".geojson" else None
    )
    assert (restored.kind, set(restored.class_names.values())) == ("classes", {'Tumör "A"', "Stroma"})
    assert np.array_equal(restored.match_classes(classes), labels)


@pytest.mark.parametrize("spacing", [None, (50.0, 0.25)])
@pytest.mark.parametrize("max_label", [1, 70_000])
@pytest.mark.parametrize("shape", [(3, 6, 7), (12, 12, 4), (2, 3, 6, 7), (2, 12, 12, 4)])
def test_unknown_axes_stay_unknown(tmp_path, shape, max_label, spacing):
    labels = np.random.default_rng(0).choice([0, max_label], shape)
    write_mask(labels, tmp_path / "a.tif", spacing=spacing)
    restored = read_truth(tmp_path / "a.tif")
    assert np.array_equal(restored, labels)
    assert (restored.axes, restored.spacing) == ("YX".rjust(len(shape), "Q"), spacing)
    assert read_image(tmp_path / "a.tif").axes == restored.axes


def test_distance_between_planes_identifies_the_z_axis(tmp_path):
    write_mask(np.ones((2, 3, 6, 7), bool), tmp_path / "a.tif", spacing=(2, 0.5, 0.25))
    restored = read_truth(tmp_path / "a.tif")
    assert (restored.axes, restored.spacing) == ("QZYX", (2, 0.5, 0.25))
