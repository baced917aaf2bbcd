import numpy as np
import pytest
from scipy import ndimage
from skimage.filters import threshold_otsu

from napari_segjury.learning.fitting import fit_learners
from napari_segjury.learning.normalization import InputNormalization
from napari_segjury.learning.pipeline_steps import Enhancement, ThresholdRule
from napari_segjury.learning.tuned_pipeline import TunedPipeline
from napari_segjury.methods.postprocessing import Postprocessing
from tests.learning.datasets import make_disc_mask, make_examples, make_sample, predict_mask
from tests.shared import compute_dice


def test_prediction_matches_the_description_implemented_with_scipy():
    model = TunedPipeline(
        normalization=InputNormalization(layout="grey", dtype="uint8", ranges=[(0, 255)]),
        enhancement=Enhancement(sigma=1, filter="white top-hat", radius=10),
        threshold_rule=ThresholdRule(method="IMJ_OTSU"),
        postprocessing=Postprocessing(min_area=20),
    )
    assert model.describe() == (
        "Gaussian Blur, σ 1 px; white top-hat with a square of radius 10 px (MorphoLibJ); "
        "keep what is above the Otsu threshold; drop objects under 20 px² (Analyze Particles)"
    )
    pixels, _ = make_sample(3)
    enhanced = ndimage.white_tophat(ndimage.gaussian_filter(pixels.astype(float), 1), 21)
    labels, _ = ndimage.label(enhanced > threshold_otsu(enhanced), np.ones((3, 3)))
    expected = (np.bincount(labels.ravel()) >= 20)[labels] & (labels > 0)
    assert compute_dice(expected, predict_mask(model, pixels)) > 0.99


@pytest.mark.parametrize("sign", [1, -1])
def test_min_margin_rejects_noise_and_keeps_dim_objects(sign):
    def make_offset_sample(seed, contrast, noise=6.0):
        mask = make_disc_mask(seed)
        offset = 20_000 + 3000 * (seed % 3)  # rules out a fixed threshold
        pixels = offset + 30 * np.random.default_rng(seed).normal(sign * contrast * mask, noise)
        return pixels.astype(np.uint16), mask

    examples = make_examples(make_offset_sample(seed, 60) for seed in range(4))
    model = fit_learners(examples, ["TUNED"])["TUNED"].model
    control_pixels, _ = make_offset_sample(7, 0)
    dim_pixels, dim_mask = make_offset_sample(8, 6, noise=0.6)
    assert predict_mask(model.replace(min_margin=0), control_pixels).mean() > 0.1
    assert not predict_mask(model, control_pixels).any()
    assert compute_dice(dim_mask, predict_mask(model, dim_pixels)) > 0.95
    assert "empty image" in model.describe()
