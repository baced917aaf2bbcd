import numpy as np
import pytest

import napari_segjury as sj
from napari_segjury.image.preprocessing import preprocess_image
from napari_segjury.image.scratches import has_scratches, remove_scratches
from napari_segjury.samples.synthetic import SAMPLES, make_sample
from tests.shared import DATA, MICROSCOPY_SETS, compute_dice, needs_data

Y, X = np.indices((200, 260))
DISK = np.hypot(Y - 100, X - 130) < 60
CLEAN = np.random.default_rng(0).normal(90 + 50 * DISK, 3).astype(np.float32)


def make_scratches(degrees):
    offsets = Y * np.cos(np.radians(degrees)) + X * np.sin(np.radians(degrees))
    return np.interp(offsets, np.arange(-400, 400, 2), np.random.default_rng(1).normal(0, 25, 400))


@pytest.mark.parametrize("degrees", [0, 3, 37, 45, 90, 118, 172])
def test_scratches_are_removed_at_any_angle(degrees):
    scratched = (CLEAN + make_scratches(degrees)).astype(np.float32)
    original = scratched.copy()
    cleaned = remove_scratches(scratched)
    assert has_scratches(scratched)
    assert np.array_equal(scratched, original)
    assert cleaned.dtype == np.float32
    assert np.std(cleaned - CLEAN) < 0.45 * np.std(scratched - CLEAN)
    assert 1 - compute_dice(DISK, cleaned > 115) < (1 - compute_dice(DISK, scratched > 115)) / 3


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_removal_is_invariant_to_scale_and_constant_channels(scale):
    scratched = CLEAN + make_scratches(30)
    cleaned = remove_scratches(np.dstack([scratched * scale, np.zeros(Y.shape), scratched * scale]))
    np.testing.assert_allclose(cleaned[..., 2] / scale, remove_scratches(scratched), atol=0.5)
    assert not cleaned[..., 1].any()


@pytest.mark.parametrize("key", ["IMJ_TRIANGLE", "MS", "GC_FH"])
def test_removal_raises_dice_on_the_scratched_sample(key):
    image, ground_truth = make_sample("sem", scratches=True)
    assert (
        compute_dice(ground_truth, sj.segment(image, key, descratch=True))
        > compute_dice(ground_truth, sj.segment(image, key)) + 0.02
    )


@pytest.mark.parametrize(
    "plane",
    [
        *(make_sample(key, scratches=False)[0].pixels for key in SAMPLES),
        CLEAN,
        DISK * 100,
        CLEAN + 80 * (X > 100),
        (X > 100) * 100,
        CLEAN + 100 * (abs(Y - 100) < 4),
        (abs(Y - 100) < 50) * (abs(X - 130) < 90) * 100,
        X,
        np.zeros((80, 80)),
        CLEAN[:1, :3],
        CLEAN[:2],
    ],
)
def test_an_image_without_scratches_is_unchanged(plane):
    plane = plane.astype(np.float32)
    assert not has_scratches(plane)
    assert np.array_equal(remove_scratches(plane), plane)


@needs_data
@pytest.mark.parametrize("name", MICROSCOPY_SETS)
def test_real_images_have_no_detected_scratches(name):
    assert not has_scratches(
        preprocess_image(sj.read_image(min((DATA / name / "images").iterdir()))).fill_invalid_pixels()
    )
