import numpy as np
import pytest
from skimage import color, draw

import napari_segjury as sj
from napari_segjury.image.image import as_image
from napari_segjury.image.preprocessing import Preprocessing, preprocess_image

RGB = np.random.default_rng(0).integers(1, 256, (20, 30, 3), dtype=np.uint8)


def extract_channel(pixels, name):
    return preprocess_image(as_image(pixels), Preprocessing(channel=name)).pixels


def test_gray_is_rounded_luminance():
    assert np.abs(extract_channel(RGB, "grey") - RGB @ [0.299, 0.587, 0.114]).max() <= 0.5 + 1e-9


def test_color_spaces_match_scikit_image():
    image = preprocess_image(as_image(RGB))
    assert image.to_color_space("LAB") == pytest.approx(color.rgb2lab(RGB), abs=0.6)
    assert image.to_color_space("LUV_UV") == pytest.approx(color.rgb2luv(RGB)[..., 1:], abs=0.6)
    assert extract_channel(RGB, "saturation") == pytest.approx(color.rgb2hsv(RGB)[..., 1], abs=1e-6)


@pytest.mark.parametrize(("second_stain", "row"), [("eosin", 1), ("DAB", 2)])
def test_beer_lambert_stain_mixture_is_unmixed(second_stain, row):
    amounts = np.random.default_rng(0).uniform(0, 0.6, (20, 30, 2))
    stains = color.rgb_from_hed[[0, row]]
    pixels = np.rint(255 * 10 ** -(amounts @ (stains / np.linalg.norm(stains, axis=1, keepdims=True))))
    assert extract_channel(pixels.astype(np.uint8), second_stain) == pytest.approx(amounts[..., 1], abs=0.02)
    if second_stain == "eosin":
        assert extract_channel(pixels.astype(np.uint8), "haematoxylin") == pytest.approx(
            amounts[..., 0], abs=0.02
        )


def test_flattening_segments_dark_objects_in_a_bright_well():
    well, ground_truth = np.zeros((2, 260, 340), bool)
    well[draw.disk((130, 170), 125)] = True
    ground_truth[90:180, 110:240:30] = ground_truth[90:180, 111:240:30] = ground_truth[90:180, 112:240:30] = (
        True
    )
    image = np.where(ground_truth, 1200, np.where(well, 2400, 1000)).astype(np.uint16)
    unflattened, flattened = (sj.segment(image, "IMJ_OTSU", flatten=flatten) for flatten in (False, True))
    assert sj.compare(ground_truth, {"plain": unflattened}).loc["plain", "DC"] < 0.2
    assert flattened[ground_truth].all()
    assert flattened[~ground_truth].mean() < 0.03


@pytest.mark.parametrize("source", ["image.tif", np.zeros(5), np.zeros((0, 4)), np.zeros((3, 3), complex)])
def test_as_image_rejects_invalid_input(source):
    with pytest.raises(ValueError, match="An image"):
        as_image(source)
