import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage.segmentation import flood

import napari_segjury as sj


@given(st.integers(0, 999), st.sampled_from([10, 15, 25]))
def test_background_equals_flood_fill_from_modal_border_pixels(seed, tolerance):
    image = np.random.default_rng(seed).normal(100, 20, (20, 24)).astype(np.uint8)
    border = np.pad(np.zeros((18, 22), bool), 1, constant_values=True)
    seeds = np.argwhere(border & (image == np.bincount(image[border]).argmax()))
    floods = [flood(image.astype(int), tuple(seed), tolerance=tolerance, connectivity=1) for seed in seeds]
    assert (sj.segment(image, f"RG_{tolerance}", cleanup="none") == ~np.any(floods, axis=0)).all()
