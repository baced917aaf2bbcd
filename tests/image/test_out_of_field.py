import numpy as np
import pytest
from scipy import ndimage

import napari_segjury as sj
from napari_segjury.image.illumination import exclude_out_of_field
from napari_segjury.image.preprocessed_image import PreprocessedImage
from tests.shared import compute_dice

Y, X = np.indices((150, 180))
RADIUS = np.hypot(Y - 75, X - 90)
SPOTS = np.any([np.hypot(Y - y, X - x) < 9 for y, x in ((55, 75), (90, 115), (100, 70))], axis=0)
METHOD_KEYS = ["MS", "GC_FH", "GC_CV", "GC_RD", "GC_R_GRAY"]


def add_noise(scene):
    return np.random.default_rng(0).normal(scene, 2).clip(1, 255).astype(np.uint8)


def make_well():
    return add_noise(np.where(RADIUS < 68, 220 * np.exp(-((RADIUS / 80) ** 2)) * (1 - 0.5 * SPOTS), 10))


def make_mosaic(background, objects, padding):
    is_padding = (Y < 40) & (X > 110) | (Y > 135) | (X < 12) & (Y > 60)
    return np.where(is_padding, np.uint8(padding), add_noise(np.where(SPOTS, objects, background)))


LIMITED_FIELD_IMAGES = {
    "a well": make_well(),
    "a 12-bit well": make_well() * np.uint16(16),
    "a frame": add_noise(np.where((abs(Y - 75) < 60) & (abs(X - 90) < 75), 190 - 80 * SPOTS, 20)),
    "a brightfield mosaic": make_mosaic(200, 110, padding=0),
    "a fluorescence mosaic": make_mosaic(60, 110, padding=0),
    "white padding": make_mosaic(60, 140, padding=255),
}


@pytest.mark.parametrize("name", LIMITED_FIELD_IMAGES)
def test_objects_are_segmented_instead_of_the_field(name):
    pixels = LIMITED_FIELD_IMAGES[name].copy()
    masks = sj.segment_all(pixels, methods=METHOD_KEYS)
    assert [key for key in METHOD_KEYS if compute_dice(SPOTS, masks[key]) < 0.9] == []
    assert (pixels == LIMITED_FIELD_IMAGES[name]).all()


def test_large_specimen_is_not_corrected_as_vignetting():
    specimen = RADIUS < 38
    gray = np.where(RADIUS < 68, 200 - 90 * specimen, 10)
    assert compute_dice(specimen, sj.segment(add_noise(gray[..., None] * (1, 0.9, 0.7)), "MS")) > 0.98


def test_skip_surround_false_segments_the_well():
    assert compute_dice(RADIUS < 68, sj.segment(make_well(), "GC_FH", skip_surround=False)) > 0.9


TEXTURE = ndimage.gaussian_filter(np.random.default_rng(1).normal(0, 150, Y.shape), 2)
FULL_FIELD_IMAGES = {
    "a plain disc": add_noise(10 + 150 * (RADIUS < 68)),
    "a textured spheroid": add_noise(10 + (140 + TEXTURE) * (RADIUS < 68)),
    "a small cell with organelles": add_noise(10 + (150 - 80 * SPOTS) * (RADIUS < 48)),
    "a triangle with holes": add_noise(10 + (150 - 80 * SPOTS) * (abs(X - 90) < 0.55 * Y) * (Y < 140)),
    "a beam that fades": add_noise(10 + 200 * np.exp(-((RADIUS / 55) ** 2)) * (1 - 0.5 * SPOTS)),
    "a drawing": np.pad(200 * ~SPOTS, 8).astype(np.uint8),
    "clipped background": np.where(TEXTURE > -5, add_noise(100 + TEXTURE), np.uint8(0)),
}


@pytest.mark.parametrize("name", FULL_FIELD_IMAGES)
def test_bright_specimen_has_no_out_of_field_pixels(name):
    image = PreprocessedImage(FULL_FIELD_IMAGES[name])
    assert exclude_out_of_field(image) is image
