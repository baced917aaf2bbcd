import cv2
import numpy as np
import pytest
import tifffile

import napari_segjury as sj
from napari_segjury.samples.synthetic import make_sample
from tests.recipe.difficult_slides import DIFFICULTIES, make_difficult_slide
from tests.shared import DATA, needs_data

PRESET = sj.Recipe.load("tissue")


@pytest.mark.parametrize("seed", [0, 10])
@pytest.mark.parametrize("difficulty", DIFFICULTIES)
def test_mask_matches_tissue_despite_artifacts(difficulty, seed):
    pixels, ground_truth = make_difficult_slide(difficulty, seed)
    mask = PRESET.apply(pixels)
    assert mask[ground_truth].mean() > 0.97
    assert mask[~ground_truth].mean() < 0.05


@pytest.mark.parametrize("ink", [(205, 25, 35), (225, 40, 70)])
def test_faint_red_ink_is_background(ink):
    image, ground_truth = make_sample("tissue", seed=5)
    pen_mark = cv2.ellipse(np.zeros(ground_truth.shape), (256, 192), (225, 165), 0, 10, 300, 1, 14)
    transmittance = (np.array(ink) / 255) ** cv2.GaussianBlur(pen_mark / 4, (0, 0), 1.5)[..., None]
    mask = PRESET.apply((image.pixels * transmittance).astype(np.uint8))
    assert mask[ground_truth & (pen_mark == 0)].mean() > 0.97
    assert mask[~ground_truth & (pen_mark > 0)].mean() < 0.05


@pytest.mark.parametrize("glass_color", [(240, 240, 243), (255, 255, 255), (215, 212, 200)])
def test_empty_slide_gives_empty_mask(glass_color):
    pixels = np.random.default_rng(0).normal(glass_color, 2, (200, 300, 3)).clip(0, 255).astype(np.uint8)
    assert not PRESET.apply(pixels).any()


@pytest.mark.parametrize("glass_color", [(255, 255, 255), (245, 245, 245), (240, 238, 225)])
@pytest.mark.parametrize("stain", [(0.96, 0.91, 0.95), (0.9, 0.91, 0.97), (0.85, 0.3, 0.45), (0.3, 0.2, 0.5)])
def test_uniform_tissue_covering_most_of_slide_is_foreground(glass_color, stain):
    ground_truth = np.pad(np.ones((260, 360), bool), 20)
    pixels = (np.where(ground_truth[..., None], stain, 1) * glass_color).astype(np.uint8)
    assert np.mean(PRESET.apply(pixels) == ground_truth) > 0.97


def test_mask_is_robust_to_bit_depth_and_stain_color():
    image, ground_truth = make_sample("tissue")
    for pixels in (image.pixels * np.uint16(257), image.pixels / 255, image.pixels[..., [1, 2, 0]]):
        assert np.mean(PRESET.apply(pixels) == ground_truth) > 0.96


def test_gray_image_is_rejected():
    with pytest.raises(sj.InputError, match="brightfield"):
        PRESET.apply(make_sample("nuclei")[0])


@needs_data
@pytest.mark.parametrize(
    ("name", "tissue_points", "background_points"),
    [
        (
            "diagnostic-slide-thumb",
            [(362, 165), (200, 130), (470, 100)],
            [(50, 60), (43, 310), (297, 397), (312, 459), (500, 450)],
        ),
        ("tcga-green-pen", [(100, 100), (400, 600), (20, 20)], [(100, 400), (500, 220)]),
        ("tcga-red-pen", [(280, 420), (150, 350)], [(250, 90), (50, 140)]),
    ],
)
def test_real_pen_marks_are_background(name, tissue_points, background_points):
    mask = PRESET.apply(sj.read_image(DATA / f"formats/slides/{name}.png"))
    assert [mask[point] for point in tissue_points + background_points] == [True] * len(tissue_points) + [
        False
    ] * len(background_points)


def test_tissue_preset_accepts_three_channel_ome_tiff(tmp_path):
    """A converter stores brightfield RGB as three unnamed uint8 channels."""
    pixels = np.full((3, 200, 200), 245, np.uint8)
    pixels[:, 50:150, 50:150] = np.array([200, 110, 170])[:, None, None]
    pixels += np.random.default_rng(0).integers(0, 4, pixels.shape, dtype=np.uint8)
    tifffile.imwrite(tmp_path / "slide.ome.tif", pixels, photometric="minisblack", metadata={"axes": "CYX"})
    expected = PRESET.apply(np.moveaxis(pixels, 0, -1))
    assert expected[100, 100]
    assert not expected[10, 10]
    np.testing.assert_array_equal(PRESET.apply(sj.read_image(tmp_path / "slide.ome.tif")), expected)
    assert sj.apply_recipe("tissue", tmp_path / "slide.ome.tif", tmp_path / "output").failures == {}


@pytest.mark.parametrize("names", [("channel 0", "channel 1", "channel 2"), ("DAPI", "GFP", "Cy5")])
def test_three_fluorescence_channels_are_rejected(names):
    pixels = np.stack([make_sample("nuclei", shape=(96, 96), seed=seed)[0].pixels for seed in range(3)], -1)
    with pytest.raises(sj.InputError, match="brightfield"):
        PRESET.apply(sj.Image(pixels, names))


def test_nan_pixel_is_background_and_changes_no_other():
    pixels = make_sample("tissue", shape=(192, 256))[0].pixels.astype(np.float32)
    expected = PRESET.apply(pixels)
    row, column = np.argwhere(expected).mean(axis=0).astype(int)
    pixels[row, column], expected[row, column] = np.nan, False
    np.testing.assert_array_equal(PRESET.apply(pixels), expected)
