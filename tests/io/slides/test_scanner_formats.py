import pickle
import shutil
import sys

import numpy as np
import openslide
import pytest
import tifffile

import napari_segjury as sj
from napari_segjury.image.tiling import PixelWindow
from napari_segjury.io.formats import list_dependent_paths
from napari_segjury.io.images import list_images
from napari_segjury.io.slide_reader import is_slide, open_slide
from tests.io.vendor_files import (
    RGB_TILES,
    make_noise,
    write_dicom_level,
    write_mirax,
    write_scn,
    write_trestle,
)


def test_mirax_is_cropped_to_its_scanned_area(tmp_path):
    first, second = make_noise(2, 64, 64, 3)
    path = write_mirax(tmp_path / "a.mrxs", {(1, 2): first, (2, 3): second})
    assert list_images(tmp_path) == [path]
    assert list_dependent_paths(path) == [tmp_path / "a"]
    assert is_slide(path)
    slide = pickle.loads(pickle.dumps(open_slide(path)))
    expected, padding = np.full((128, 128, 3), 255, np.uint8), np.ones((128, 128), bool)
    expected[:64, :64], expected[64:, 64:] = first, second
    padding[:64, :64] = padding[64:, 64:] = False
    assert (slide.spacing, slide.offset) == ((0.25, 0.25), (0, 0))
    assert np.array_equal(slide.read_region().image, expected)
    assert np.array_equal(sj.read_image(path), expected)
    assert np.array_equal(slide.get_view(1).read_padding_mask(), padding)


def test_mirax_without_data_directory_is_not_read_as_its_preview(tmp_path):
    path = write_mirax(tmp_path / "a.mrxs", {(0, 0): make_noise(64, 64, 3)})
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(sj.InputError, match="data directory"):
        sj.read_image(path)


def test_missing_openslide_error_names_the_extra(tmp_path, monkeypatch):
    path = write_mirax(tmp_path / "a.mrxs", {(0, 0): make_noise(64, 64, 3)})
    monkeypatch.setitem(sys.modules, "openslide", None)
    with pytest.raises(sj.InputError, match=r"napari-segjury\[slides\]"):
        sj.read_image(path)


def test_dicom_series_is_one_slide(tmp_path):
    pixels = make_noise(256, 384, 3)
    coarse = write_dicom_level(tmp_path / "1.dcm", pixels[::2, ::2], pixel_size=1)
    fine = write_dicom_level(tmp_path / "2.dcm", pixels)
    other = write_dicom_level(tmp_path / "3.dcm", pixels[:64], series_number=2)
    assert list_images(tmp_path) == [coarse, other]
    assert list_dependent_paths(coarse) == [fine]
    slide = open_slide(coarse)
    assert (slide.downsamples, slide.spacing) == ((1, 2), (0.5, 0.5))
    window = PixelWindow(10, 30, 200, 300)
    assert np.array_equal(slide.read_region(window).image, pixels[window.slices])
    assert np.array_equal(slide.read_region(window, 2).image, pixels[10:200:2, 30:300:2])
    assert slide.get_view(1).read_padding_mask() is None


def test_invalid_dicom_is_listed_and_raises(tmp_path):
    (tmp_path / "a.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(sj.InputError, match="not a whole-slide image"):
        sj.read_image(*list_images(tmp_path))


def test_hamamatsu_tiles_are_not_listed_as_images(tmp_path):
    keys = {
        "ImageFile": "a.jpg",
        "ImageFile(1,0)": "a(1,0).jpg",
        "MapFile": "a_map.jpg",
        "MacroImage": "m.jpg",
    }
    lines = ["[Virtual Microscope Specimen]", *(f"{key}={name}" for key, name in keys.items())]
    (tmp_path / "a.vms").write_text("\r\n".join(lines))
    for name in (*keys.values(), "b.jpg"):
        (tmp_path / name).touch()
    assert [path.name for path in list_images(tmp_path)] == ["a.vms", "b.jpg"]


def test_trestle_tiles_are_stitched(tmp_path):
    pixels = make_noise(112, 160, 3)
    assert np.array_equal(sj.read_image(write_trestle(tmp_path / "a.tif", pixels, overlap=16)), pixels)


def write_bif(path, stored, overlap, scan_info):
    """Write one or two rows of two tiles. OpenSlide requires `scan_info` in the first page."""
    row_count = len(stored) // 64
    # Tiles are numbered from the bottom left, in alternating directions.
    joints = [("RIGHT", 1, 2), ("RIGHT", 4, 3), ("UP", 1, 4), ("UP", 2, 3)][: row_count**2]
    joint_elements = "".join(
        f'<TileJointInfo FlagJoined="1" Confidence="100" Direction="{direction}" Tile1="{first}" '
        f'Tile2="{second}" OverlapX="{overlap * (direction == "RIGHT")}" OverlapY="0"/>'
        for direction, first, second in joints
    )
    xmp = (
        '<EncodeInfo><SlideInfo><iScan ScanRes="0.25"/></SlideInfo><SlideStitchInfo><ImageInfo '
        f'AOIScanned="1" Width="64" Height="64" NumRows="{row_count}" NumCols="2" Pos-X="0" Pos-Y="0">'
        f'{joint_elements}</ImageInfo></SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/>'
        "</AoiOrigin></EncodeInfo>"
    ).encode()
    pages = [(make_noise(64, 64, 3), "Label Image", scan_info)] if scan_info else []
    with tifffile.TiffWriter(path) as writer:
        for pixels, description, document in [*pages, (stored, "level=0 mag=40 quality=90", xmp)]:
            tags = [(700, "B", len(document), document, True)]
            options = RGB_TILES | {"compression": "zlib", "software": "ScanOutputManager"}
            writer.write(pixels, description=description, extratags=tags, **options)
    return path


def test_bif_with_overlapping_tiles_is_stitched_or_refused(tmp_path):
    scene = make_noise(128, 112, 3)
    stored = np.concatenate([scene[:, :64], scene[:, 48:]], axis=1)
    path = write_bif(tmp_path / "a.bif", stored, 16, b'<iScan Magnification="40" ScanRes="0.25"/>')
    slide = open_slide(path)
    assert np.array_equal(slide.read_region().image, scene)
    assert slide.spacing == (0.25, 0.25)
    with pytest.raises(sj.InputError, match="stitch"):
        sj.read_image(write_bif(tmp_path / "b.bif", stored, 16, None))
    with pytest.raises(sj.InputError, match="single row"):
        sj.read_image(write_bif(tmp_path / "c.bif", stored[:64], 16, b"<iScan/>"))


def test_bif_without_overlap_needs_no_openslide(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    path = write_bif(tmp_path / "a.bif", make_noise(64, 128, 3), 0, b'<iScan ScanRes="0.25"/>')
    assert np.array_equal(open_slide(path).read_region().image, make_noise(64, 128, 3))


def test_scn_offsets_match_the_bounds_of_openslide(tmp_path):
    """QuPath shows OpenSlide's canvas from the corner of its bounds."""
    regions = [(make_noise(128, 192, 3), (300, 100)), (make_noise(64, 128, 3, seed=1), (40, 1100))]
    path = write_scn(tmp_path / "a.scn", regions, make_noise(256, 512, 3))
    assert sj.list_file_images(path) == [(0, "region1"), (1, "region2")]
    with openslide.OpenSlide(path) as reference:
        left, top = (int(reference.properties[f"openslide.bounds-{axis}"]) for axis in "xy")
        for index, (pixels, _) in enumerate(regions):
            slide = pickle.loads(pickle.dumps(open_slide(path, index)))
            location = left + slide.offset[1], top + slide.offset[0]
            expected = reference.read_region(location, 0, slide.spatial_shape[::-1]).convert("RGB")
            assert np.array_equal(expected, pixels)
            assert np.array_equal(slide.read_region().image, pixels)
            assert sj.read_image(path, image=index).offset == slide.offset
