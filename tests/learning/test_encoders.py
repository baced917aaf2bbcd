import numpy as np

from napari_segjury.learning import encoders
from tests.learning.datasets import get_fit_result, make_sample, predict_mask, require_weights
from tests.shared import compute_dice

# Every 192nd value of three patches, from Dinov2Model in transformers 5.27.1 on torch 2.13.0.
REFERENCE_EMBEDDINGS = {
    (0, 0): [-0.3411, 0.3725, 0.7791, 1.8337, 0.066, 3.0356, -1.1618, -1.5413],
    (1, 5): [-1.5858, -2.6289, 0.2898, 1.6387, -2.8603, 3.2108, -2.3384, -1.6369],
    (4, 2): [-3.5108, -1.7199, -0.2299, 1.7853, -3.7992, 3.0398, -1.7797, -1.4271],
}


def test_embeddings_match_the_reference_implementation():
    require_weights()
    y, x, channel = np.indices((70, 98, 3))
    rgb = 0.5 + 0.5 * np.sin(y / (5 + channel) + x * y / 900 + channel) * np.cos(x / 7)
    embeddings = encoders.load_encoder().encode_image(rgb.astype(np.float32))
    for index, expected in REFERENCE_EMBEDDINGS.items():
        np.testing.assert_allclose(embeddings[index][::192], expected, atol=2e-3)


def test_large_image_is_encoded_in_tiles(monkeypatch):
    model = get_fit_result("DINO").model
    monkeypatch.setattr(encoders, "_MAX_UNTILED_PATCHES", 50)
    monkeypatch.setattr(encoders, "_MAX_TILE_SIZE", 8)
    pixels, mask = make_sample(10, (64, 120), count=8)
    assert compute_dice(mask, predict_mask(model, pixels)) > 0.9
