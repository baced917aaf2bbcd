import numpy as np
import pytest
from scipy.spatial.distance import cdist

import napari_segjury as sj


def compute_reference_threshold(image, radius):
    """Minimize the normalized cut by exhaustive search on the dense pixel graph."""
    coordinates, gray = np.argwhere(np.ones(image.shape)), image.ravel().astype(float)
    distance = cdist(coordinates, coordinates)
    weights = np.exp(-((gray[:, None] - gray) ** 2) / 625 - distance**2 / 4) * (distance < radius)

    def compute_normalized_cut(threshold):
        is_lower = gray <= threshold
        cut_weight = weights[is_lower][:, ~is_lower].sum()
        return cut_weight / weights[is_lower].sum() + cut_weight / weights[~is_lower].sum()

    return min(np.unique(gray)[:-1], key=compute_normalized_cut)


@pytest.mark.parametrize("shape", [(14, 17), (1, 40), (4, 7, 8)])
@pytest.mark.parametrize("radius", [2, 3.5])
@pytest.mark.parametrize("seed", range(3))
def test_threshold_matches_the_dense_pixel_graph(shape, radius, seed):
    image = np.random.default_rng(seed).normal(90, 25, shape)
    image[..., 3:6] += 60
    image = image.clip(0, 255).astype(np.uint8)
    assert sj.threshold(image, "TNC", radius=radius) == compute_reference_threshold(image, radius)
