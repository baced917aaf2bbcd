import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from napari_segjury.image.image import as_image
from napari_segjury.learning.normalization import InputNormalization
from napari_segjury.learning.pipeline_steps import Enhancement, ThresholdRule
from napari_segjury.learning.tuned_pipeline import TunedPipeline
from napari_segjury.methods.registry import TRAINED_SPECS
from tests.learning.datasets import OFFLINE_KEYS, get_fit_result, make_sample, predict_mask
from tests.shared import compute_dice

PIXELS, MASK = make_sample(10)


def plan_tiling(model, windows):
    images = [as_image(window) for window in windows]
    return model.plan_tiling(SimpleNamespace(tile_size=2048, read_windows=lambda size, count: images))


def make_slide():
    """Return 8 samples with objects and 8 without, mirrored so that their illumination is continuous."""
    planes = [make_sample(seed, contrast=50 * (seed < 8))[0] for seed in range(16)]
    ascending_planes = [plane if plane[0, 0] < plane[0, -1] else plane[:, ::-1] for plane in planes]
    return np.hstack([plane[:, :: (-1) ** index] for index, plane in enumerate(ascending_planes)])


@pytest.mark.parametrize("key", OFFLINE_KEYS)
@pytest.mark.parametrize(
    "converted",
    [PIXELS.astype(np.uint16) * 257, PIXELS / 255, np.dstack([PIXELS] * 3), PIXELS.astype(np.int32)],
)
def test_prediction_is_invariant_to_the_dtype(key, converted):
    model = get_fit_result(key).model
    assert compute_dice(predict_mask(model, PIXELS), predict_mask(model, converted)) > 0.97


def test_uint16_cast_to_float_keeps_its_units():
    model = TunedPipeline(
        normalization=InputNormalization(layout="grey", dtype="uint16", ranges=[(0, 4000)]),
        enhancement=Enhancement(),
        threshold_rule=ThresholdRule(method="fixed", amount=1000),
    )
    pixels = PIXELS.astype(np.uint16) * 9
    float_pixels = pixels.astype(np.float32)
    for step in (model, plan_tiling(model, [float_pixels]).step):
        np.testing.assert_array_equal(predict_mask(step, float_pixels), predict_mask(model, pixels))


def test_width_may_exceed_the_opencv_remap_limit():
    pixels, mask = (np.tile(np.hstack([plane, plane[:, ::-1]])[20:36], 210) for plane in (PIXELS, MASK))
    assert pixels.shape[1] > 32_767
    assert compute_dice(mask, predict_mask(get_fit_result("PIXEL").model, pixels)) > 0.85


@pytest.mark.parametrize("key", TRAINED_SPECS)
def test_rescaled_model_segments_an_upsampled_image(key):
    model, block = get_fit_result(key).model, np.ones((3, 3), np.uint8)
    expected = np.kron(predict_mask(model, PIXELS), block) > 0
    assert compute_dice(expected, predict_mask(model.rescale(3), np.kron(PIXELS, block))) > 0.95


@pytest.mark.parametrize("key", OFFLINE_KEYS)
def test_tiled_prediction_matches_untiled_prediction(key):
    slide = make_slide()
    plan = pickle.loads(pickle.dumps(plan_tiling(get_fit_result(key).model, np.split(slide, 16, axis=1))))
    assert plan.tile_size % plan.alignment == plan.halo % plan.alignment == 0
    expected, tile_size = predict_mask(plan.step, slide), 20 * plan.alignment
    for start in range(0, slide.shape[1], tile_size):
        padded_start = max(start - plan.halo, 0)
        padded_mask = predict_mask(plan.step, slide[:, padded_start : start + tile_size + plan.halo])
        core_mask = padded_mask[:, start - padded_start :][:, :tile_size]
        assert np.count_nonzero(core_mask != expected[:, start : start + tile_size]) <= 2
    assert expected[:, :640].mean() > 0.08
    assert expected[:, 660:].mean() < 0.01
