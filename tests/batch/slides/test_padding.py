"""Padding changes no estimate and is never foreground. Constant background is not padding."""

import numpy as np
import pytest
import tifffile

import napari_segjury as sj
from napari_segjury.batch.slides import apply, blocks
from napari_segjury.batch.slides.blocks import detect_padding
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.samples.synthetic import make_sample
from tests.batch.datasets import fit_recipe
from tests.io.slides import generated
from tests.recipe.cells import make_cells
from tests.shared import compute_dice

CELLS, LABELS = make_cells(1, shape=(640, 768), count=150, background=600, signal=600)
PADDING_SLICES = {
    "left third": [np.s_[:, :250]],
    "two corners": [np.s_[:300, :420], np.s_[500:, 600:]],
    "most of the slide": [np.s_[:, :450], np.s_[:380]],
}


@pytest.fixture(params=["single block", "tiled"])
def slide_layout(request, monkeypatch):
    if request.param == "tiled":
        monkeypatch.setattr(blocks, "BLOCK_SIZE", 200)
        monkeypatch.setattr(blocks, "MAX_UNTILED_PIXELS", 200_000)
        monkeypatch.setattr(apply, "_MAX_OVERVIEW_PIXELS", 40_000)


def add_padding(pixels, layout, value):
    pixels, padding = pixels.copy(), np.zeros(pixels.shape[:2], bool)
    for slices in PADDING_SLICES[layout]:
        pixels[slices], padding[slices] = value, True
    return pixels, padding


def segment_slide(path, method="IMJ_OTSU", **options):
    recipe = sj.Recipe(step=MethodSettings.from_options(method, **options))
    assert not sj.apply_recipe(recipe, path, path.parent / "out").failures
    return tifffile.imread(path.parent / "out/s_mask.tif") > 0


def test_zero_padding_does_not_shift_the_threshold(tmp_path):
    image, labels = make_cells(1, shape=(4400, 4400), count=4000, background=600, signal=600)
    image[:, :1500] = labels[:, :1500] = 0
    tifffile.imwrite(tmp_path / "plain.tif", image)
    with tifffile.TiffWriter(tmp_path / "slide.ome.tif", ome=True) as writer:
        writer.write(image, subifds=1, tile=(512, 512))
        writer.write(image[::4, ::4], subfiletype=1, tile=(512, 512))
    paths = [tmp_path / "plain.tif", tmp_path / "slide.ome.tif"]
    sj.apply_recipe(fit_recipe("IMJ_OTSU"), paths, tmp_path / "output")
    for stem in ("plain", "slide"):
        assert compute_dice(labels > 0, tifffile.imread(tmp_path / f"output/{stem}_mask.tif") > 0) > 0.9


@pytest.mark.usefixtures("slide_layout")
@pytest.mark.parametrize("layout", PADDING_SLICES)
@pytest.mark.parametrize(
    ("pixels", "value", "method", "options"),
    [
        (CELLS, 0, "IMJ_OTSU", {}),
        (2000 - CELLS, 0, "IMJ_OTSU", {"smooth": 1}),
        ((CELLS // 10).astype(np.uint8), 255, "KM_GRAY", {}),
        (CELLS.astype(np.float32), 0, "IMJ_OTSU", {"flatten": 30}),
    ],
    ids=["bright on zero", "dark on zero", "white", "flattened float"],
)
def test_stored_padding_is_excluded(tmp_path, layout, pixels, value, method, options):
    pixels, padding = add_padding(pixels, layout, value)
    mask = segment_slide(generated.write_tiff(tmp_path / "s.tif", pixels), method, **options)
    assert not mask[padding].any()
    assert compute_dice((LABELS > 0) & ~padding, mask) > 0.95


@pytest.mark.usefixtures("slide_layout")
def test_black_padding_of_jpeg_tiles_is_not_tissue(tmp_path):
    pixels = np.dstack([255 - CELLS // divisor for divisor in (12, 6, 10)]).astype(np.uint8)
    pixels, padding = add_padding(pixels, "two corners", 0)
    mask = segment_slide(generated.write_tiff(tmp_path / "s.tif", pixels, compression="jpeg"))
    assert compute_dice((LABELS > 0) & ~padding, mask) > 0.95


@pytest.mark.usefixtures("slide_layout")
def test_method_that_needs_the_whole_image_ignores_padding(tmp_path):
    pixels, padding = add_padding(CELLS, "left third", 0)
    mask = segment_slide(generated.write_tiff(tmp_path / "s.tif", pixels), "RG_50")
    assert compute_dice((LABELS > 0) & ~padding, mask) > 0.9


@pytest.mark.usefixtures("slide_layout")
def test_transparent_pixels_are_excluded(tmp_path):
    rows, columns = np.indices(CELLS.shape)
    is_scanned = rows + columns > 500
    pixels = np.dstack([CELLS // 10, CELLS // 12, CELLS // 14, 255 * is_scanned]).astype(np.uint8)
    mask = segment_slide(generated.write_tiff(tmp_path / "s.tif", pixels))
    assert compute_dice((LABELS > 0) & is_scanned, mask) > 0.95


def test_cropped_padding_gives_the_mask_of_the_scanned_area(tmp_path):
    mask = segment_slide(generated.write_tiff(tmp_path / "s.tif", add_padding(CELLS, "left third", 0)[0]))
    np.testing.assert_array_equal(mask[:, 250:], sj.segment(CELLS[:, 250:], "IMJ_OTSU"))


def make_saturated_glass():
    pixels = make_sample("tissue", shape=(400, 500))[0].pixels
    return np.minimum(pixels * 1.25, 255).astype(np.uint8)


@pytest.mark.parametrize("compression", ["zstd", "jpeg"])
@pytest.mark.parametrize(
    "make_pixels",
    [
        make_saturated_glass,
        lambda: (np.maximum(CELLS, 700) // 4 - 175).astype(np.uint8),
        lambda: np.pad(np.full((256, 256), 200, np.uint8), 64),
        lambda: np.pad(np.random.default_rng(0).integers(180, 200, (128, 128), np.uint8), 128),
    ],
    ids=["saturated glass", "clipped background", "flat square", "noisy square"],
)
def test_constant_background_is_not_padding(tmp_path, make_pixels, compression):
    path = generated.write_tiff(tmp_path / "s.tif", make_pixels(), compression=compression)
    view = apply.open_slide(path).get_view(1)
    assert detect_padding(view, view.read_window()) is None
