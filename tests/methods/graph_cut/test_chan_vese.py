from itertools import product

import numpy as np
import pytest
from scipy.stats import norm

import napari_segjury as sj
from napari_segjury.image.image import Image
from napari_segjury.image.preprocessed_image import PreprocessedImage
from napari_segjury.methods.graph_cut.chan_vese import (
    GRAY_LEVELS,
    compute_gaussian_data_term,
    segment_chan_vese,
)
from napari_segjury.methods.graph_cut.maxflow import (
    compute_crofton_weights,
    get_edge_directions,
    get_endpoint_slices,
)
from tests.methods.graph_cut.images import make_disc_mask, render_mask
from tests.shared import compute_dice

KEYS = ["GC_CV", "GC_RD"]


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize(("radius", "contrast"), [(50, 60), (50, -60), (16, 70)])
def test_noisy_disc_is_segmented_where_otsu_fails(key, radius, contrast):
    ground_truth = make_disc_mask((200, 200), radius)
    image = render_mask(ground_truth, 120 + contrast, 120, noise=30)
    assert compute_dice(ground_truth, sj.segment(image, key, cleanup="none")) > 0.95
    assert compute_dice(ground_truth, sj.segment(image, "IMJ_OTSU", cleanup="none")) < 0.75


@pytest.mark.parametrize("noise_sigmas", [(30, 5), (5, 30)])
def test_rousson_deriche_separates_regions_by_variance(noise_sigmas):
    ground_truth = make_disc_mask((160, 160), 45)
    assert (
        compute_dice(
            ground_truth,
            sj.segment(render_mask(ground_truth, 120, 120, np.where(ground_truth, *noise_sigmas)), "GC_RD"),
        )
        > 0.97
    )


@pytest.mark.parametrize("seed", range(4))
def test_chan_vese_matches_exhaustive_search_for_its_final_means(seed):
    gray = render_mask(np.arange(14).reshape(2, 7) % 7 < 3, 170, 80, noise=35, seed=seed)
    mask = segment_chan_vese(PreprocessedImage(gray), smoothness=0.4, reach=0.0, iterations=50)
    inside_mean, outside_mean = gray[mask].mean(), gray[~mask].mean()
    masks = np.array(list(product((False, True), repeat=gray.size))).reshape(-1, *gray.shape)
    errors = ((gray - np.where(masks, inside_mean, outside_mean)) ** 2).sum(axis=(1, 2))
    cut_edge_counts = [
        (masks[:, *start_slices] != masks[:, *end_slices]).sum(axis=(1, 2))
        for start_slices, end_slices in map(get_endpoint_slices, get_edge_directions(2))
    ]
    energies = (
        errors / (inside_mean - outside_mean) ** 2 + 0.4 * compute_crofton_weights((1, 1)) @ cut_edge_counts
    )
    np.testing.assert_array_equal(mask, masks[energies.argmin()])


def test_gaussian_data_term_is_a_log_likelihood_ratio():
    wide, narrow = norm(128, 25), norm(128, 10)
    data_term = compute_gaussian_data_term(wide.pdf(GRAY_LEVELS) * 1e6, narrow.pdf(GRAY_LEVELS) * 1e5)
    np.testing.assert_allclose(
        data_term, wide.logpdf(GRAY_LEVELS) - narrow.logpdf(GRAY_LEVELS), rtol=0.002, atol=0.002
    )


@pytest.mark.parametrize("inverted", [False, True])
def test_reach_includes_the_faint_margin_of_a_bright_or_dark_object(inverted):
    core, full_object = make_disc_mask((120, 120), 35), make_disc_mask((120, 120), 42)
    image = (20 + 80 * full_object + 120 * core).astype(np.uint8)
    image = 255 - image if inverted else image
    assert compute_dice(core, sj.segment(image, "GC_CV", reach=0.0)) > 0.99
    assert compute_dice(full_object, sj.segment(image, "GC_CV", reach=0.4)) > 0.99


@pytest.mark.parametrize("key", KEYS)
def test_smoothness_removes_an_isolated_pixel(key):
    ground_truth = make_disc_mask((80, 80), 25)
    mask_with_outlier = ground_truth.copy()
    mask_with_outlier[5, 5] = True
    image = render_mask(mask_with_outlier, 200, 50, noise=1)
    np.testing.assert_array_equal(sj.segment(image, key, smoothness=0.0, cleanup="none"), mask_with_outlier)
    smoothness = {"GC_CV": 1.0, "GC_RD": 40.0}[key]
    assert not sj.segment(image, key, smoothness=smoothness, cleanup="none")[5, 5]


@pytest.mark.parametrize("key", KEYS)
def test_noisy_ball_is_segmented_in_an_anisotropic_volume(key):
    z, y, x = np.ogrid[-24:24:3, -24:24, -24:24]
    ground_truth = z**2 + y**2 + x**2 < 17**2
    image = Image(render_mask(ground_truth, 160, 100, noise=30), spacing=(3.0, 1.0, 1.0))
    assert compute_dice(ground_truth, sj.segment(image, key, volume=True, cleanup="none")) > 0.92


def test_single_plane_object_is_preserved_only_with_large_z_spacing():
    block = np.zeros((9, 40, 40), bool)
    block[:4] = True
    thin_object = np.zeros_like(block)
    thin_object[6] = True
    pixels = render_mask(block | thin_object, 200, 50, noise=1)
    for z_spacing, expected in ((1.0, block), (5.0, block | thin_object)):
        mask = segment_chan_vese(
            PreprocessedImage(pixels, spacing=(z_spacing, 1.0, 1.0)), smoothness=1.0, reach=0.0, iterations=10
        )
        np.testing.assert_array_equal(mask, expected)


def test_excessive_smoothness_raises_an_error():
    with pytest.raises(sj.MethodFailed, match="Lower the smoothness"):
        sj.segment(render_mask(make_disc_mask((60, 60), 8), 200, 50, noise=1), "GC_CV", smoothness=50.0)


def test_rousson_deriche_falls_back_to_its_second_initialization():
    ground_truth = make_disc_mask((300, 300), 3)
    assert (
        compute_dice(ground_truth, sj.segment(render_mask(ground_truth, 255, 110, noise=40), "GC_RD")) > 0.9
    )
