import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import draw

from napari_segjury.methods.postprocessing import LIGHT_CLEANUP_HALO, apply_cleanup


def compute_reference_cleanup(mask):
    labels, _ = ndimage.label(mask, np.ones((3,) * mask.ndim))
    kept = mask & (np.bincount(labels.ravel())[labels] > 4)
    holes, _ = ndimage.label(ndimage.binary_fill_holes(kept) & ~kept)
    return kept | ((holes > 0) & (np.bincount(holes.ravel())[holes] <= 4))


@given(st.integers(1, 30), st.integers(1, 200), st.floats(0.05, 0.95), st.integers(0, 99))
def test_light_cleanup_matches_scipy_labeling(height, width, density, seed):
    mask = np.random.default_rng(seed).random((height, width)) < density
    assert (apply_cleanup(mask, "light") == compute_reference_cleanup(mask)).all()


@given(st.tuples(st.integers(1, 7), st.integers(1, 12), st.integers(1, 80)), st.floats(0.02, 0.98))
def test_light_cleanup_of_volume_matches_scipy_labeling(shape, density):
    mask = np.random.default_rng(0).random(shape) < density
    assert (apply_cleanup(mask, "light") == compute_reference_cleanup(mask)).all()


@pytest.mark.parametrize("cleanup", ["light", "specimen", "none"])
@pytest.mark.parametrize("shape", [(30, 61), (9, 64), (4, 20, 20)])
def test_inverted_equals_cleanup_of_inverse(cleanup, shape):
    mask = np.random.default_rng(0).random(shape) < 0.4
    assert (apply_cleanup(mask, cleanup, inverted=True) == apply_cleanup(~mask, cleanup)).all()


@given(st.floats(0.2, 0.8), st.integers(0, 99))
def test_light_cleanup_depends_only_on_its_halo(density, seed):
    mask = np.random.default_rng(seed).random((60, 60)) < density
    tile = apply_cleanup(mask[10:50, 10:50], "light")[
        LIGHT_CLEANUP_HALO:-LIGHT_CLEANUP_HALO, LIGHT_CLEANUP_HALO:-LIGHT_CLEANUP_HALO
    ]
    assert (tile == apply_cleanup(mask, "light")[20:40, 20:40]).all()


def test_light_cleanup_keeps_small_nucleus():
    mask = np.zeros((1000, 1000), bool)
    mask[draw.disk((50, 50), 1.5)] = True
    assert (apply_cleanup(mask, "light") == mask).all()


def test_specimen_cleanup_fills_holes_and_removes_only_small_objects():
    expected = np.zeros((200, 300), bool)
    expected[draw.disk((100, 90), 60)] = expected[draw.disk((100, 220), 30)] = True
    mask = expected.copy()
    mask[draw.disk((100, 90), 20)] = False
    mask[draw.disk((20, 250), 7)] = mask[100, 5:40] = True
    assert (apply_cleanup(mask, "specimen") != expected).sum() < 40
