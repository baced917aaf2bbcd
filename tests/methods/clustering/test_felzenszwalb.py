import numpy as np
import pytest
from skimage.segmentation import felzenszwalb
from sklearn.metrics import adjusted_rand_score

import napari_segjury as sj
from napari_segjury.methods.clustering.felzenszwalb import label_felzenszwalb_regions
from napari_segjury.samples.synthetic import make_sample
from tests.shared import DATA, needs_data


def compare_with_scikit_image(pixels, **options):
    """Return the adjusted Rand index between our regions and those of scikit-image."""
    labels = label_felzenszwalb_regions(np.atleast_3d(pixels), **options)
    assert np.array_equal(np.unique(labels), np.arange(labels.max() + 1))
    return adjusted_rand_score(felzenszwalb(pixels, **options).ravel(), labels.ravel())


@pytest.mark.parametrize("sample", ["sem", "vis", "tissue"])
@pytest.mark.parametrize(("scale", "sigma", "min_size"), [(30.0, 0.8, 20), (300.0, 2.5, 1), (5.0, 0.3, 60)])
def test_regions_match_scikit_image(sample, scale, sigma, min_size):
    pixels = make_sample(sample, shape=(120, 150))[0].pixels
    assert compare_with_scikit_image(pixels, scale=scale, sigma=sigma, min_size=min_size) >= 0.999


@pytest.mark.parametrize("shape", [(1, 40), (40, 1), (2, 2, 3), (3, 50, 3), (9, 30_000)])
def test_regions_match_on_thin_images_and_across_bands(shape):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert compare_with_scikit_image(pixels, scale=20.0, sigma=0.4, min_size=3) >= 0.999


def test_regions_match_with_tied_edge_weights():
    pixels = np.random.default_rng(1).integers(0, 6, (50, 60), np.uint8) * np.uint8(40)
    assert compare_with_scikit_image(pixels, scale=33.3, sigma=0.0, min_size=1) == 1


@needs_data
def test_regions_match_on_a_real_image():
    pixels = sj.read_image(min((DATA / "wbc-smears" / "images").iterdir())).pixels
    options = sj.METHODS["GC_FH"].resolve_parameters({}, pixels.shape[:2])
    del options["skip_surround"]
    assert compare_with_scikit_image(pixels, **options) >= 0.999
