import dask.array as da
import numpy as np
import pytest
from skimage import draw

import napari_segjury as sj
from napari_segjury.samples.synthetic import make_sample
from tests.shared import compute_dice


def make_two_disks(shape=(48, 64)):
    ground_truth = np.zeros(shape, bool)
    ground_truth[draw.disk((16, 18), 9)] = ground_truth[draw.disk((30, 44), 11)] = True
    return (np.random.default_rng(0).normal(50, 4, shape) + 120 * ground_truth).astype(np.uint8), ground_truth


def assert_masks_equal(results, expected):
    assert list(results) == list(expected)
    assert [key for key in expected if (results[key] != expected[key]).any()] == []


@pytest.mark.parametrize(("sample", "method_count"), [("sem", 43), ("vis", 54)])
def test_paper_methods_are_independent_of_thread_count(sample, method_count):
    image, ground_truth = make_sample(sample, shape=(60, 80))
    original_pixels = image.pixels.copy()
    masks = sj.segment_all(image, workers=4)
    assert len(masks) + len(masks.failures) == method_count
    assert all(mask.dtype == bool and mask.shape == ground_truth.shape for mask in masks.values())
    assert (image.pixels == original_pixels).all()
    assert_masks_equal(sj.segment_all(image, workers=1), masks)
    assert_masks_equal({key: sj.segment(image, key) for key in masks}, masks)


def test_gray_stored_as_rgba_is_gray():
    gray, _ = make_two_disks()
    assert_masks_equal(
        sj.segment_all(np.dstack([gray, gray, gray, np.full_like(gray, 255)])), sj.segment_all(gray)
    )


def make_read_only(pixels):
    pixels = pixels.copy()
    pixels.flags.writeable = False
    return pixels


@pytest.mark.parametrize(
    "convert_pixels",
    [
        lambda pixels: pixels.astype(np.int16),
        lambda pixels: pixels.astype(np.float32),
        lambda pixels: pixels.astype(">u2"),
        lambda pixels: np.repeat(pixels, 2, axis=1)[:, ::2],
        np.asfortranarray,
        make_read_only,
        da.from_array,
    ],
)
def test_dtype_and_memory_layout_do_not_change_masks(convert_pixels):
    pixels = make_sample("uv", shape=(40, 50))[0].pixels.astype(np.uint16) * 16
    assert_masks_equal(sj.segment_all(convert_pixels(pixels)), sj.segment_all(pixels))


@pytest.mark.parametrize("key", ["IMJ_OTSU", "HT_INTER", "TNC", "RG_25", "KM_GRAY"])
def test_polarity_is_detected_and_can_be_set(key):
    image, ground_truth = make_two_disks()
    assert compute_dice(ground_truth, sj.segment(image, key)) > 0.99
    assert compute_dice(ground_truth, sj.segment(255 - image, key)) > 0.99
    assert compute_dice(~ground_truth, sj.segment(image, key, foreground="dark")) > 0.99
    assert compute_dice(~ground_truth, sj.segment(255 - image, key, foreground="bright")) > 0.99


@pytest.mark.parametrize("key", ["HT_INTER", "TNC", "RG_25", "KM_GRAY"])
def test_hot_pixel_does_not_hide_sparse_spots(key):
    ground_truth = np.zeros((300, 300), bool)
    ground_truth[50:53, 20:290:30] = ground_truth[50:53, 21:290:30] = ground_truth[50:53, 22:290:30] = True
    image = (np.random.default_rng(0).normal(300, 8, ground_truth.shape) + 900 * ground_truth).astype(
        np.uint16
    )
    image[200, 200] = 65535
    assert compute_dice(ground_truth, sj.segment(image, key)) > 0.99


def test_non_finite_pixels_are_ignored_and_background():
    image, ground_truth = make_two_disks()
    with_nan = np.pad(image.astype(float), 5, constant_values=np.nan)
    with_nan[21, 23], with_nan[35, 49], with_nan[8, 8] = np.nan, np.inf, -np.inf
    for pixels in (with_nan, 255 - with_nan):
        masks = sj.segment_all(pixels)
        assert not any(mask[~np.isfinite(with_nan)].any() for mask in masks.values())
        assert compute_dice(ground_truth, masks["IMJ_OTSU"][5:-5, 5:-5]) > 0.99


def make_noise(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, dtype=np.uint8)


DEGENERATE_IMAGES = {
    "one pixel": make_noise(1, 1),
    "1×3": make_noise(1, 3),
    "1×3 colour": make_noise(1, 3, 3),
    "2×2 colour": make_noise(2, 2, 3),
    "one row": make_noise(1, 300, 3),
    "two columns": make_noise(300, 2),
    "saturated": np.where(make_noise(30, 30, 3) > 2, 255, 0).astype(np.uint8),
    "two levels": make_noise(20, 20) > 128,
    "mostly NaN": np.where(make_noise(20, 20, 3) > 160, make_noise(20, 20, 3) / 3, np.nan),
    "all NaN": np.full((9, 9), np.nan),
    "huge values": make_noise(20, 20) * 1e30,
    "tiny values": make_noise(20, 20) * 1e-30,
}


@pytest.mark.parametrize("name", DEGENERATE_IMAGES)
@pytest.mark.parametrize(
    "options", [{}, {"flatten": True, "smooth": 1, "descratch": True, "cleanup": "specimen"}]
)
def test_degenerate_image_gives_mask_or_error_message(name, options):
    masks = sj.segment_all(DEGENERATE_IMAGES[name], **options)
    assert len(masks) + len(masks.failures) in (43, 54)
    assert all(mask.shape == DEGENERATE_IMAGES[name].shape[:2] for mask in masks.values())
    assert all(len(message.split()) > 3 for message in masks.failures.values())


def test_constant_image_fails_every_method():
    masks = sj.segment_all(np.full((20, 20, 3), (9, 80, 200), np.uint8))
    assert not masks
    assert all("flat" in message for message in masks.failures.values())


def test_stack_is_segmented_per_plane_or_as_volume():
    image, ground_truth = make_two_disks()
    stack = np.stack([image, image // 4, np.zeros_like(image)])
    by_plane = sj.segment(stack, "IMJ_OTSU")
    assert (by_plane == [ground_truth, ground_truth, np.zeros_like(ground_truth)]).all()
    as_volume = sj.segment(stack, "IMJ_OTSU", volume=True, cleanup="none")
    assert (as_volume == (stack > sj.threshold(stack, "IMJ_OTSU"))).all()
    assert not as_volume[1].any()


def test_multichannel_image_requires_channel():
    image, ground_truth = make_two_disks()
    channels = np.stack([image[::-1], image])
    assert (sj.segment(channels, "IMJ_OTSU", channel_axis=0, channel=1) == ground_truth).all()
    assert (
        compute_dice(
            ground_truth | ground_truth[::-1], sj.segment(channels, "RG_25", channel_axis=0, channel=[0, 1])
        )
        > 0.99
    )
    with pytest.raises(ValueError, match="channel="):
        sj.segment_all(channels, channel_axis=0)


def test_family_selects_its_methods():
    masks = sj.segment_all(make_two_disks()[0], methods="thresholds")
    assert len(masks) + len(masks.failures) == 28


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        ("otsu", {}, "IMJ_OTSU"),
        ("IMJ_OTZU", {}, "IMJ_OTSU"),
        ("KM_RGB", {}, "needs a colour image"),
        ("KM_GRAY", {"clusters": 1}, "whole number from 2"),
        ("KM_GRAY", {"cluster": 3}, "Did you mean 'clusters'"),
        ("IMJ_LI", {"foreground": "light"}, "'bright'"),
        ("IMJ_LI", {"cleanup": "heavy"}, "'specimen'"),
        ("IMJ_LI", {"clean_up": "none"}, "Did you mean 'cleanup'"),
        ("IMJ_LI", {"channel": "hematoxylin"}, "haematoxylin"),
        ("IMJ_LI", {"smooth": -1}, "smooth"),
        ("IMJ_LI", {"flatten": -1}, "flatten must be"),
    ],
)
def test_invalid_argument_raises_one_line_error(key, options, message):
    with pytest.raises(ValueError, match=message) as raised:
        sj.segment(make_two_disks()[0], key, **options)
    assert "\n" not in str(raised.value)


def test_equal_thresholds_return_independent_arrays():
    masks = sj.segment_all(make_two_disks()[0], methods=["IMJ_MEAN", "HT_MEAN"])
    masks["IMJ_MEAN"][...] = False
    assert masks["HT_MEAN"].any()


def test_parameter_applies_to_every_method_that_declares_it():
    image, _ = make_two_disks()
    masks = sj.segment_all(image, methods=["IMJ_OTSU", "RG_5"], tolerance=25)
    assert (masks["RG_5"] == sj.segment(image, "RG_25")).all()
    with pytest.raises(ValueError, match="tolerance"):
        sj.segment_all(image, methods=["IMJ_OTSU"], tolerance=25)


@pytest.mark.parametrize("shape", [(3, 33_000), (33_000, 3)])
def test_image_size_beyond_opencv_16_bit_coordinates(shape):
    ground_truth = np.zeros(shape, bool)
    ground_truth[-400:-100] = ground_truth[:, -400:-100] = True
    keys = ["IMJ_OTSU", "RG_25", "MS", "GC_FH", "MNC_GRAY"]
    masks = sj.segment_all(np.where(ground_truth, 180, 40).astype(np.uint8), methods=keys, smooth=0.3)
    assert min(compute_dice(ground_truth, masks[key]) for key in keys) > 0.99


@pytest.mark.parametrize("contrast", [9000, -9000])
def test_small_object_in_16_bit_image_is_not_clipped_as_hot_pixels(contrast):
    ground_truth = np.zeros((600, 600), bool)
    ground_truth[100:105, 300:306] = True
    image = np.random.default_rng(0).normal(10_000 + contrast * ground_truth, 60).astype(np.uint16)
    image[7, 7] = 65_535
    masks = sj.segment_all(image, methods=["MS", "RG_25", "KM_GRAY", "HT_INTER"])
    assert [key for key, mask in masks.items() if compute_dice(ground_truth, mask) > 0.9] == [
        "MS",
        "RG_25",
        "KM_GRAY",
        "HT_INTER",
    ]


def test_masks_of_a_time_series_keep_its_axes():
    image = sj.Image(np.stack([make_two_disks()[0]] * 3), axes="TYX")
    masks = [sj.segment(image, "IMJ_OTSU"), *sj.segment_all(image, methods=["IMJ_OTSU", "IMJ_DEF"]).values()]
    assert [mask.axes for mask in masks] == ["TYX"] * 3
