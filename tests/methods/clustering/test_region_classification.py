import numpy as np
import pytest

from napari_segjury.image.preprocessed_image import PreprocessedImage
from napari_segjury.methods.clustering.region_classification import select_foreground_regions

Y, X = np.indices((120, 160))
TILE_LABELS = Y // 10 * 16 + X // 10


def classify_regions(gray, labels, noise=1.0):
    """Add Gaussian noise to ``gray``, and return the foreground selected from the regions in ``labels``."""
    pixels = np.random.default_rng(0).normal(gray, noise).round().clip(0, 255).astype(np.uint8)
    return select_foreground_regions(PreprocessedImage(pixels), labels)


def make_box_mask(top, left, bottom, right):
    return (top <= Y) & (bottom > Y) & (left <= X) & (right > X)


def test_pale_dark_and_bright_regions_are_all_foreground():
    specimen = make_box_mask(30, 30, 90, 120)
    assert np.array_equal(
        classify_regions(np.where(specimen, np.array([20, 130, 240])[X // 30 % 3], 100), TILE_LABELS),
        specimen,
    )


def test_foreground_may_cover_much_of_the_border():
    specimen = X < 60
    assert np.array_equal(classify_regions(200 - 120 * specimen, TILE_LABELS), specimen)


def test_gaps_enclosed_by_nuclei_stay_background():
    nuclei = np.random.default_rng(1).random(TILE_LABELS.max() + 1) < 0.35
    brightness = np.random.default_rng(2).uniform(70, 220, len(nuclei))
    assert np.array_equal(
        classify_regions(np.where(nuclei, brightness, 20)[TILE_LABELS], TILE_LABELS), nuclei[TILE_LABELS]
    )


def test_uneven_illumination_is_not_foreground():
    specimen = make_box_mask(40, 60, 70, 100)
    illumination = 150 + 0.2 * X - 0.003 * (Y - 60) ** 2
    assert np.array_equal(classify_regions(illumination - 40 * specimen, TILE_LABELS), specimen)


def test_small_spot_is_selected_on_a_nonuniform_background():
    spot = make_box_mask(50, 50, 55, 55)
    background = 60 + 12 * np.sin(X / 25) * np.cos(Y / 20)
    labels = np.where(spot, 0, 1 + (background // 4).astype(int))
    assert np.array_equal(classify_regions(background + 120 * spot, labels, noise=3), spot)


def test_texture_difference_is_sufficient():
    specimen = make_box_mask(30, 30, 90, 120)
    assert np.array_equal(
        classify_regions(np.full(Y.shape, 120), TILE_LABELS, noise=1 + 15 * specimen), specimen
    )


def test_fringe_of_a_blurred_edge_is_background():
    core, ring = make_box_mask(40, 40, 60, 60), make_box_mask(38, 38, 62, 62)
    assert np.array_equal(classify_regions(20 + 60 * ring + 160 * core, ring + core.astype(int)), core)


def test_thin_frame_is_not_used_as_the_background():
    specimen, inner = make_box_mask(40, 40, 80, 100), make_box_mask(1, 1, 119, 159)
    mask = classify_regions(255 - 150 * inner - 90 * specimen, inner + specimen.astype(int))
    assert np.array_equal(mask[inner], specimen[inner])


def test_hue_difference_is_sufficient():
    specimen = make_box_mask(30, 30, 90, 120)
    pixels = np.where(specimen[..., None], (160, 70, 100), (60, 121, 100)).astype(np.uint8)
    assert np.array_equal(
        select_foreground_regions(PreprocessedImage(pixels, is_color=True), TILE_LABELS), specimen
    )


def test_volume_may_have_disconnected_regions_and_unused_labels():
    labels = np.zeros((6, 30, 40), np.uint8)
    labels[1:4, 5:12, 5:12] = labels[3:, 18:25, 20:30] = 5
    labels[2:5, 18:25, 5:12] = 2
    assert np.array_equal(classify_regions(np.array([30, 0, 120, 0, 0, 220])[labels], labels), labels > 0)


def test_invalid_pixels_are_ignored():
    specimen, valid_mask = make_box_mask(40, 60, 80, 100), make_box_mask(20, 30, 100, 130)
    pixels = np.where(valid_mask, 50.0 + 100 * specimen, np.nan)
    mask = select_foreground_regions(PreprocessedImage(pixels), (specimen | ~valid_mask).astype(int))
    assert np.array_equal(mask[valid_mask], specimen[valid_mask])


@pytest.mark.parametrize("labels", [TILE_LABELS, np.zeros_like(TILE_LABELS)])
def test_constant_image_has_no_foreground(labels):
    assert not classify_regions(np.full(Y.shape, 90), labels, noise=0).any()
