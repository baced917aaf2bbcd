import pickle
import sys

import czifile
import liffile
import nd2
import numpy as np
import pytest

import napari_segjury as sj
from napari_segjury.image.tiling import PixelWindow
from napari_segjury.io.images import list_images
from napari_segjury.io.slide_reader import is_slide, open_slide
from tests.io.vendor_files import CziSubblock, make_noise, write_czi, write_lif
from tests.shared import DATA, needs_data

VENDOR_DIRECTORY = DATA / "formats/vendor"


@needs_data
def test_nd2_axes_channels_and_spacing():
    image = sj.read_image(VENDOR_DIRECTORY / "cluster.nd2")
    assert (image.shape, image.axes, image.channels[0]) == ((3, 10, 31, 38, 2), "TZYX", "5-FAM/pH 9.0")
    assert image.spacing == pytest.approx((0.5, 0.1678, 0.1678), abs=1e-4)
    assert np.array_equal(image, np.moveaxis(nd2.imread(VENDOR_DIRECTORY / "cluster.nd2"), 2, -1))


@needs_data
def test_interrupted_nd2_keeps_complete_time_points(monkeypatch):
    path = VENDOR_DIRECTORY / "cluster.nd2"
    complete = sj.read_image(path)
    with nd2.ND2File(path) as file:
        attributes = file.attributes
    monkeypatch.setattr(nd2.ND2File, "attributes", attributes._replace(sequenceCount=24))
    assert np.array_equal(sj.read_image(path), complete.pixels[:2])
    monkeypatch.setattr(nd2.ND2File, "attributes", attributes._replace(sequenceCount=7))
    with pytest.raises(sj.InputError, match="only 7 of 30 frames"):
        sj.read_image(path)


@needs_data
def test_czi_scenes_are_images_and_form_a_position_stack():
    path = VENDOR_DIRECTORY / "xyz__multiple_images.czi"
    stack, entries = sj.read_image(path), sj.list_file_images(path)
    assert (stack.shape, stack.axes, len(entries)) == ((2, 2, 251, 251), "PZYX", 2)
    for index, name in entries:
        image = sj.read_image(path, image=name)
        assert (image.axes, image.name) == ("ZYX", f"{path.name} [{name}]")
        assert image.spacing == pytest.approx((0.3, 0.1956, 0.1956), abs=1e-4)
        assert np.array_equal(image, czifile.imread(path, scene=index))
        assert np.array_equal(image, stack.pixels[index])


@needs_data
def test_lif_series_have_their_own_calibration(caplog):
    path = VENDOR_DIRECTORY / "xy_xyc__two_images.lif"
    assert sj.list_file_images(path) == [(0, "Series001"), (1, "Image004")]
    first, second = sj.read_image(path), sj.read_image(path, image=1)
    assert "image=" in caplog.text
    assert first.channels == ("DAPI", "ALEXA 488", "Cy3", "ALEXA 647")
    assert first.spacing + second.spacing == pytest.approx((0.1805, 0.1805, 0.3613, 0.3613), abs=1e-4)
    assert np.array_equal(first, np.moveaxis(liffile.imread(path, image=0), 0, -1))
    assert np.array_equal(second, liffile.imread(path, image=1))


@needs_data
@pytest.mark.parametrize("name", ["cluster.nd2", "xyz__multiple_images.czi", "xy_xyc__two_images.lif"])
def test_truncated_vendor_file_raises(tmp_path, name):
    content = (VENDOR_DIRECTORY / name).read_bytes()
    for length in (5, 100, *(len(content) * fifth // 5 for fifth in range(1, 5))):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(sj.InputError, match=name):
            sj.read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "signature", "library"),
    [("a.czi", b"ZISR", "czifile"), ("a.nd2", b"\xda\xce\xbe\x0a", "nd2"), ("a.lif", b"p\0\0\0", "liffile")],
)
def test_missing_library_error_names_the_extra(tmp_path, monkeypatch, name, signature, library):
    (tmp_path / name).write_bytes(signature)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(sj.InputError, match=r"napari-segjury\[vendor\]"):
        sj.read_image(*list_images(tmp_path))


def test_lif_tiles_are_separate_images(tmp_path):
    pixels = make_noise(3, 2, 9, 11)
    path = write_lif(tmp_path / "a.lif", pixels, "MZYX")
    assert [entry.name for entry in sj.list_file_images(path)] == [f"Scan/tile {tile}" for tile in range(3)]
    image = sj.read_image(path, image=2)
    assert np.array_equal(image, pixels[2])
    assert image.spacing == pytest.approx((0.5, 0.5, 0.5))


def test_lif_wavelengths_are_channels_and_line_scan_raises(tmp_path):
    assert len(sj.read_image(write_lif(tmp_path / "a.lif", make_noise(5, 9, 11), "λYX")).channels) == 5
    with pytest.raises(sj.InputError, match="axes T, X"):
        sj.read_image(write_lif(tmp_path / "b.lif", make_noise(9, 11), "TX"))


def test_czi_scenes_have_their_stored_names(tmp_path):
    planes = make_noise(2, 9, 11, dtype=np.uint16)
    subblocks = [CziSubblock(plane, {"S": scene, "X": 500 * scene}) for scene, plane in enumerate(planes)]
    path = write_czi(tmp_path / "a.czi", subblocks, ["A1", "B1"])
    assert np.array_equal(sj.read_image(path, image="B1"), planes[1])


@pytest.mark.parametrize(
    ("last_subblock_fields", "message"), [({"file_part": 1}, "multi-file"), ({}, "only 3 of 4 planes")]
)
def test_incomplete_czi_raises(tmp_path, last_subblock_fields, message):
    plane = make_noise(9, 11, dtype=np.uint16)
    subblocks = [CziSubblock(plane, {"Z": index % 2, "T": index // 2}) for index in range(3)]
    subblocks[-1] = subblocks[-1]._replace(**last_subblock_fields)
    with pytest.raises(sj.InputError, match=message):
        sj.read_image(write_czi(tmp_path / "a.czi", subblocks))


@pytest.mark.parametrize("origin", [(0, 0), (-1001, 333)])
@pytest.mark.parametrize("is_rgb", [False, True])
def test_czi_pyramid_is_a_slide_with_padding(tmp_path, origin, is_rgb):
    pixels = make_noise(128, 192, 3) if is_rgb else make_noise(128, 192, dtype=np.uint16)
    padding = np.zeros((128, 192), bool)
    padding[64:, 128:] = True
    pixels[padding] = 255 * is_rgb
    subblocks = [
        CziSubblock(
            pixels[top : top + 64 : step, left : left + 64 : step],
            {"Y": origin[0] + top, "X": origin[1] + left, "M": index},
            step,
        )
        for step in (1, 2)
        for index, (top, left) in enumerate([(0, 0), (0, 64), (0, 128), (64, 0), (64, 64)])
    ]
    path = write_czi(tmp_path / "a.czi", subblocks)
    assert is_slide(path)
    assert np.array_equal(sj.read_image(path), pixels)
    slide = pickle.loads(pickle.dumps(open_slide(path)))
    assert (slide.downsamples, slide.spacing) == ((1, 2), (0.25, 0.25))
    for step in (1, 2):
        view = slide.get_view(step)
        corner = PixelWindow(view.spatial_shape[0] - 1, view.spatial_shape[1] - 9, *view.spatial_shape)
        for window in (PixelWindow.from_shape(view.spatial_shape), PixelWindow(7, 21, 64, 90), corner):
            expected_mask = padding[::step, ::step][window.slices]
            assert np.array_equal(view.read_window(window), pixels[::step, ::step][window.slices])
            mask = view.read_padding_mask(window)
            assert np.array_equal(mask, expected_mask) if expected_mask.any() else mask is None
