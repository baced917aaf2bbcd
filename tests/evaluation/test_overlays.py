"""Thumbnails, outlines and the colors of the error map."""

import imagecodecs
import numpy as np
import pytest
from scipy import ndimage

import napari_segjury as sj
from napari_segjury.evaluation import overlays
from napari_segjury.evaluation.overlays import Thumbnail, encode_jpeg, find_largest_plane

RED = (255, 0, 0)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize(
    ("shape", "expected"), [((300, 1000), (30, 100)), ((10, 5), (100, 50)), ((1, 900), (1, 100))]
)
def test_thumbnail_keeps_aspect_ratio(shape, expected, antialias):
    image = sj.Image(np.random.default_rng(0).integers(0, 4096, shape, dtype=np.uint16))
    thumbnail = Thumbnail.from_image(image, shape, 100, antialias=antialias)
    assert thumbnail.draw_outlines(np.ones(shape, bool)).shape == (*expected, 3)
    assert thumbnail.rgb.dtype == np.uint8


def test_stack_shows_middle_or_requested_plane():
    pixels = np.zeros((5, 20, 20), np.uint8)
    pixels[2, :, :10], pixels[4, :10] = 30, 30
    image = sj.Image(pixels)
    middle = Thumbnail.from_image(image, pixels.shape, 20)
    assert np.array_equal(middle.rgb[..., 0], 255 * (pixels[2] > 0))
    requested = Thumbnail.from_image(image, pixels.shape, 20, plane_index=(4,))
    assert np.array_equal(requested.rgb[..., 0], 255 * (pixels[4] > 0))
    assert np.array_equal(requested.draw_outlines(pixels), requested.draw_outlines(pixels[4]))
    assert find_largest_plane(pixels[3:]) == (1,)


def test_multichannel_image_is_shown_as_composite():
    pixels = np.zeros((20, 20, 2), np.uint16)
    pixels[:10, :, 0] = pixels[:, :10, 1] = 900
    rgb = Thumbnail.from_image(sj.Image(pixels, ("DAPI", "GFP")), (20, 20), 20).rgb
    assert len(np.unique(rgb.reshape(-1, 3), axis=0)) == 4


@pytest.mark.parametrize("width", [1, 2])
def test_outline_equals_mask_minus_its_erosion(width):
    mask = ndimage.gaussian_filter(np.random.default_rng(0).random((60, 80)), 8) > 0.5
    footprint = np.zeros((2 * width + 1,) * 2, bool)
    footprint[width] = footprint[:, width] = True
    interior = ndimage.binary_erosion(mask, footprint, border_value=1)
    thumbnail = Thumbnail.from_image(None, mask.shape, 80)
    rgb = thumbnail.draw_outlines(mask, RED, width)
    assert np.array_equal((rgb == RED).all(axis=-1), mask & ~interior)
    assert np.array_equal((rgb != thumbnail.rgb).any(axis=-1), mask)


def test_touching_instances_are_separated_by_an_outline():
    labels = np.repeat([[1] * 10 + [2] * 10], 20, axis=0)
    rgb = Thumbnail.from_image(None, labels.shape, 20).draw_outlines(labels, RED, 1)
    assert np.flatnonzero((rgb == RED).all(axis=(0, 2))).tolist() == [10]


def test_error_kinds_have_distinct_colors_and_unannotated_pixels_are_dimmed():
    error_map = np.arange(len(overlays.ERROR_COLORS) + 1, dtype=np.uint8)[None]
    thumbnail = Thumbnail.from_image(None, error_map.shape, error_map.size)
    rgb = thumbnail.draw_error_map(error_map)
    assert len(np.unique(rgb[0], axis=0)) == error_map.size
    dimmed = thumbnail.dim_unannotated(rgb, error_map < 3)
    assert np.array_equal((dimmed == rgb).all(axis=-1), error_map < 3)


def test_jpeg_keeps_the_color_of_thin_outlines():
    rgb = np.zeros((16, 16, 3), np.uint8)
    rgb[8] = RED
    np.testing.assert_allclose(imagecodecs.jpeg8_decode(encode_jpeg(rgb))[8, 8], RED, atol=30)
