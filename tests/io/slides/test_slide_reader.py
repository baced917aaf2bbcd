import pickle

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from napari_segjury import InputError, read_image
from napari_segjury.image.tiling import PixelWindow
from napari_segjury.io.slide_reader import TiffLevel, is_slide, open_slide
from napari_segjury.samples.synthetic import make_sample
from tests.io.slides import generated
from tests.shared import DATA, needs_data

PIXELS = make_sample("tissue", shape=(272, 352))[0].pixels
WRITERS = {
    "a.tif": generated.write_tiff,
    "a.ome.tif": generated.write_ome_tiff,
    "a.svs": generated.write_svs,
    "a.qptiff": generated.write_qptiff,
    "a.scn": generated.write_scn,
    "a.ome.zarr": generated.write_ome_zarr,
}


@pytest.mark.parametrize("name", WRITERS)
def test_levels_and_spacing_of_each_format(tmp_path, name):
    path = WRITERS[name](tmp_path / name, PIXELS, 0.5)
    assert is_slide(path)
    slide = pickle.loads(pickle.dumps(open_slide(path)))
    assert slide.downsamples == (1, 2, 4)
    assert slide.spacing == pytest.approx((0.5, 0.5))
    assert slide.channels == (("DAPI", "GFP", "RFP") if name == "a.ome.tif" else ("red", "green", "blue"))
    for dask_array, level in zip(slide.to_dask_arrays(), generated.make_pyramid(PIXELS), strict=True):
        np.testing.assert_array_equal(dask_array, level)
    crop = slide.read_region(PixelWindow(50, 70, 200, 900), slide.compute_downsample(1.0))
    np.testing.assert_array_equal(crop.image, generated.downsample_by_two(PIXELS)[25:100, 35:])
    assert (crop.offset, crop.scale) == ((50, 70), (2, 2))
    assert crop.image.spacing == pytest.approx((1, 1))


def test_ndpi_is_tiled_at_restart_markers(tmp_path):
    path = generated.write_ndpi(tmp_path / "a.ndpi", PIXELS)
    slide = open_slide(path)
    assert is_slide(path)
    assert slide.levels[0].tile_shape == (8, 176)
    assert slide.pixel_size == pytest.approx(0.5)
    assert (
        np.abs(
            slide.read_region(PixelWindow(30, 100, 90, 300)).image.pixels - PIXELS[30:90, 100:300].astype(int)
        ).mean()
        < 2
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"byteorder": ">"}, {"rowsperstrip": 50, "compression": "lzw"}, {"tile": (32, 48)}],
    ids=str,
)
@pytest.mark.parametrize("planar", [False, True])
def test_plain_tiff_is_not_a_slide_but_supports_windows(tmp_path, options, planar):
    pixels = PIXELS.astype(np.uint16) * 9
    stored = np.moveaxis(pixels, -1, 0) if planar else pixels
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", planarconfig=1 + planar, **options)
    assert not is_slide(tmp_path / "a.tif")
    crop = open_slide(tmp_path / "a.tif").read_region(PixelWindow(45, 60, 272, 101))
    np.testing.assert_array_equal(crop.image, pixels[45:, 60:101])


def test_non_slides_are_rejected(tmp_path):
    (tmp_path / "empty.svs").touch()
    (tmp_path / "broken.tif").write_bytes(b"II*\0" + bytes(range(200)))
    cv2.imwrite(str(tmp_path / "a.png"), PIXELS)
    tifffile.imwrite(tmp_path / "stack.tif", np.zeros((5, 64, 64), np.uint8), tile=(32, 32))
    for name in ("empty.svs", "broken.tif", "a.png", "stack.tif", "missing.tif"):
        assert not is_slide(tmp_path / name)
        with pytest.raises(InputError, match=name):
            open_slide(tmp_path / name)


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"tile": (16, 16)}], ids=str)
def test_header_with_implausible_size_raises(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((32, 32), np.uint8), metadata=None, **options)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        for name in {"ImageWidth", "ImageLength", "RowsPerStrip"} & {
            tag.name for tag in tiff.pages.first.tags
        }:
            tiff.pages.first.tags[name].overwrite(500_000, dtype=4)
    with pytest.raises(InputError, match=r"a\.tif"):
        open_slide(tmp_path / "a.tif").read_region(downsample=400)


def test_dask_array_decodes_only_indexed_tiles(tmp_path, monkeypatch):
    path = generated.write_tiff(tmp_path / "a.tif", np.tile(PIXELS, (4, 4, 1)))
    decoded, decode = [], TiffLevel._read_tile  # noqa: SLF001
    monkeypatch.setattr(TiffLevel, "_read_tile", lambda *arguments: decoded.append(1) or decode(*arguments))
    base_level = open_slide(path).to_dask_arrays()[0]
    assert not decoded
    np.testing.assert_array_equal(base_level[600:610, 600:610], np.tile(PIXELS, (4, 4, 1))[600:610, 600:610])
    assert 0 < len(decoded) <= 64


@given(st.floats(1, 9), st.integers(0, 20), st.integers(0, 20), st.integers(1, 10))
def test_downsampling_is_a_seamless_area_average(downsample, top, left, size):
    view = generated.make_memory_slide([PIXELS], channels=("a", "b", "c")).get_view(downsample)
    full_image, window = view.read_window().pixels, PixelWindow(top, left, top + size, left + size)
    expected = cv2.resize(PIXELS, view.spatial_shape[::-1], interpolation=cv2.INTER_AREA)
    assert np.abs(full_image.astype(int) - expected).max() <= 1
    np.testing.assert_array_equal(view.read_window(window), full_image[window.slices])


def test_default_resolution_prefers_a_stored_level():
    slide = generated.make_memory_slide(
        [np.broadcast_to(np.uint8(0), (size, size)) for size in (40_000, 10_000, 1250)]
    )
    assert slide.choose_downsample() == 32
    assert slide.choose_downsample(PixelWindow(0, 0, 1000, 1000)) == 1
    assert slide.choose_downsample(PixelWindow(0, 0, 20_000, 20_000)) == 10
    with pytest.raises(InputError, match="smaller region"):
        slide.read_region()
    with pytest.raises(InputError, match="outside"):
        slide.read_region(PixelWindow(-90, 0, -10, 10))
    with pytest.raises(InputError, match="no pixel size"):
        slide.compute_downsample(2)


def test_transparent_and_missing_tiles_are_white(tmp_path):
    opaque = np.full((32, 32, 4), (90, 20, 70, 255), np.uint8)
    tiles = iter([opaque, None, np.zeros_like(opaque), opaque])
    tifffile.imwrite(
        tmp_path / "a.tif", tiles, shape=(64, 64, 4), dtype=np.uint8, tile=(32, 32), photometric="rgb"
    )
    pixels = open_slide(tmp_path / "a.tif").read_region().image.pixels
    assert pixels[::32, ::32].tolist() == [[[90, 20, 70], [255] * 3], [[255] * 3, [90, 20, 70]]]


def make_random_bytes(size):
    return np.random.default_rng(0).bytes(size)


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: bytes(len(data)),
        lambda data: data[:-200] + bytes(200),
        lambda data: data[:-900] + make_random_bytes(800) + data[-100:],
    ],
    ids=["zeroed", "truncated", "overwritten"],
)
def test_corrupt_tile_error_names_the_tile(tmp_path, compression, corrupt):
    path = generated.write_tiff(tmp_path / "a.tif", PIXELS, compression=compression)
    generated.corrupt_tile(path, 8, corrupt)
    slide = open_slide(path)
    slide.read_region(PixelWindow(0, 0, 64, 352))
    with pytest.raises(InputError, match=r"a\.tif.*tile 8 of level 0, in row 1 and column 2, at y=64, x=128"):
        slide.read_region()


def test_corrupt_zarr_chunk_error_names_the_chunk(tmp_path):
    path = generated.write_ome_zarr(tmp_path / "a.zarr", PIXELS)
    (path / "0/c/0/0/1/2").write_bytes(make_random_bytes(99))
    with pytest.raises(InputError, match="row 1 and column 2"):
        open_slide(path).read_region()


@needs_data
@pytest.mark.parametrize(
    ("name", "levels", "size"), [("cmu-1-small-region", 1, 0.499), ("tcga-cr-7395-01a-01-ts1", 2, None)]
)
def test_scanner_files_match_tifffile(name, levels, size):
    path = DATA / f"formats/slides/{name}.svs"
    slide = open_slide(path)
    assert (len(slide.levels), slide.pixel_size) == (levels, size)
    expected = tifffile.imread(path, level=0)[1000:1300, 900:1400]
    np.testing.assert_array_equal(slide.read_region(PixelWindow(1000, 900, 1300, 1400)).image, expected)


def test_aperio_ycbcr_jpeg_2000_is_converted_to_rgb(tmp_path):
    stored = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    options = {"compression": 33003, "compressionargs": {"reversible": True}, "metadata": None}
    tifffile.imwrite(
        tmp_path / "a.tif", stored, tile=(128, 128), photometric="rgb", software="Aperio", **options
    )
    for image in (open_slide(tmp_path / "a.tif").read_region().image, read_image(tmp_path / "a.tif")):
        assert np.abs(image.pixels.astype(int) - PIXELS).max() <= 1


def test_unsupported_color_space_raises(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, tile=(64, 64), photometric="cielab")
    with pytest.raises(InputError, match="CIELAB"):
        open_slide(tmp_path / "a.tif")


@pytest.mark.parametrize("sample_count", [3, 4])
@pytest.mark.parametrize("downsample", [1, 2, 2.7])
def test_padding_mask_marks_missing_and_transparent_pixels(tmp_path, sample_count, downsample):
    opaque = np.full((32, 32, sample_count), (90, 20, 70, 255)[:sample_count], np.uint8)
    partial, padding = opaque.copy(), np.zeros((64, 90), np.float32)
    partial[:7, :, 3:] = 0
    padding[:32, 32:64], padding[32:39, :32] = 1, sample_count == 4
    tiles = iter([opaque, None, opaque, partial, opaque, opaque])
    options = {"dtype": np.uint8, "tile": (32, 32), "photometric": "rgb"}
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(64, 90, sample_count), **options)
    view = open_slide(tmp_path / "a.tif").get_view(downsample)
    expected = cv2.resize(padding, view.spatial_shape[::-1], interpolation=cv2.INTER_AREA) > 1e-4
    np.testing.assert_array_equal(view.read_padding_mask(), expected)
    window = PixelWindow(3, 5, 20, 33)
    np.testing.assert_array_equal(view.read_padding_mask(window), expected[window.slices])
    assert view.read_padding_mask(PixelWindow(0, 0, 8, 8)) is None


@pytest.mark.parametrize("name", WRITERS)
def test_complete_slide_has_no_padding(tmp_path, name):
    assert open_slide(WRITERS[name](tmp_path / name, PIXELS, 0.5)).get_view(3).read_padding_mask() is None


@pytest.mark.parametrize(
    ("dtype", "extra_sample", "fourth_value", "channel_count"),
    [
        (np.uint16, "unspecified", 100, 4),
        (np.uint8, "unspecified", 100, 4),
        (np.uint8, "unspecified", 0, 3),
        (np.uint16, "unassalpha", 100, 4),  # tifffile's default for any four channels
    ],
)
def test_fourth_sample_that_is_not_alpha_blanks_no_pixel(
    tmp_path, dtype, extra_sample, fourth_value, channel_count
):
    pixels = np.dstack([PIXELS, np.zeros(PIXELS.shape[:2])]).astype(dtype)
    pixels[:, :128, 3] = fourth_value
    tifffile.imwrite(
        tmp_path / "a.tif", pixels, photometric="rgb", tile=(64, 64), extrasamples=[extra_sample]
    )
    view = open_slide(tmp_path / "a.tif").get_view(1)
    for image in (view.read_window(), read_image(tmp_path / "a.tif")):
        np.testing.assert_array_equal(image, pixels[..., :channel_count])
    assert view.read_padding_mask() is None
