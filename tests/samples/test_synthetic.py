import pytest

import napari_segjury as sj
from napari_segjury.samples.synthetic import SAMPLES, make_sample


@pytest.mark.parametrize("key", SAMPLES)
def test_sample_is_deterministic_marked_synthetic_and_discriminates_methods(key):
    image, ground_truth = make_sample(key, shape=(120, 160))
    assert (image.pixels == make_sample(key, shape=(120, 160))[0].pixels).all()
    assert (ground_truth != make_sample(key, shape=(120, 160), seed=1)[1]).any()
    assert "synthetic" in image.name
    dice = sj.compare(ground_truth, sj.segment_all(image, methods=["thresholds", "region-growing"]))["DC"]
    assert dice.max() > 0.85
    assert dice.quantile(0.2) < dice.max() - 0.1
