import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import draw

from napari_segjury.methods.watershed import _compute_background_distance, split_touching


def test_touching_disks_are_split_and_ellipse_is_not():
    mask = np.zeros((120, 100), bool)
    mask[draw.disk((30, 30), 16)] = mask[draw.disk((30, 56), 16)] = True
    mask[draw.ellipse(85, 50, 10, 35, rotation=0.4)] = True
    labels = split_touching(mask)
    assert labels.max() == 3
    assert set(labels[:50, :42].ravel()) == {0, 1}
    assert set(labels[:50, 45:].ravel()) == {0, 2}


def test_spheres_are_split_along_anisotropic_axis():
    z, y, x = np.ogrid[:20, :30, :30]
    mask = np.any(
        [(3 * (z - center)) ** 2 + (y - 15) ** 2 + (x - 15) ** 2 < 144 for center in (6, 13)], axis=0
    )
    labels = split_touching(mask, spacing=(3, 1, 1))
    assert (labels.max(), labels[6, 15, 15], labels[13, 15, 15]) == (2, 1, 2)


@given(st.integers(0, 999), st.floats(-0.2, 0.2))
def test_labels_cover_mask_and_are_connected(seed, threshold):
    mask = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 50)), 2) > threshold
    labels = split_touching(mask)
    assert ((labels > 0) == mask).all()
    assert all(
        ndimage.label(labels == label, np.ones((3, 3)))[1] == 1 for label in range(1, labels.max() + 1)
    )


@pytest.mark.parametrize(
    ("shape", "spacing"), [((40, 70), None), ((6, 20, 70), (2.0, 0.5, 0.5)), ((1, 9, 9), None)]
)
def test_background_distance_matches_scipy(shape, spacing):
    mask = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 2) > 0
    expected = ndimage.distance_transform_edt(mask, sampling=spacing and np.divide(spacing, min(spacing)))
    np.testing.assert_allclose(_compute_background_distance(mask, spacing), expected, rtol=1e-6)
