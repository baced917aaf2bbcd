import cv2
import numpy as np
import pytest
from scipy import ndimage
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import napari_segjury as sj
from napari_segjury.methods.graph_cut.grabcut import ContrastSensitiveCut, GaussianMixture
from napari_segjury.samples.synthetic import make_sample
from tests.methods.graph_cut.images import make_disc_mask, render_mask
from tests.shared import compute_dice

PURPLE, PINK = (150, 90, 160), (200, 190, 200)
COLOR_KEYS = ["GC_R_RGB", "GC_R_LAB", "GC_R_LAB_AB", "GC_R_LAB_L", "GC_R_LUV_UV", "GC_R_LUV_L"]


@pytest.mark.parametrize("channel_count", [1, 2, 3])
def test_mixture_log_likelihood_matches_scipy(channel_count):
    rng = np.random.default_rng(0)
    assignments = rng.integers(4, size=900, dtype=np.int32)  # the fifth component is empty
    colors = (
        rng.normal(size=(channel_count, channel_count)) @ rng.normal(0, 9, (channel_count, 900))
        + 40 * assignments
    )
    components = [colors[:, assignments == index] for index in range(4)]
    terms = [
        np.log(component.shape[1] / 900)
        + multivariate_normal(
            component.mean(1), np.cov(component, bias=True) + np.eye(channel_count) / 12
        ).logpdf(colors.T)
        for component in components
    ]
    colors = colors.astype(np.float32)
    actual = GaussianMixture.from_assignments(colors, assignments).compute_log_likelihood(
        colors
    ) - channel_count / 2 * np.log(np.pi)
    np.testing.assert_allclose(actual, logsumexp(terms, axis=0), atol=1e-3)


def test_kmeans_initialization_finds_five_separate_colors():
    centers = np.array([[0, 0, 0], [200, 0, 0], [0, 200, 0], [0, 0, 200], [200, 200, 200]])
    colors = centers.repeat(200, axis=0) + np.random.default_rng(0).normal(0, 3, (1000, 3))
    means = GaussianMixture.from_kmeans(np.ascontiguousarray(colors.T, np.float32)).means
    assert sorted(np.round(means, -1).tolist()) == sorted(centers.tolist())


@pytest.mark.parametrize("edge", [4, 15])
def test_cut_follows_an_edge_when_the_data_term_is_zero(edge):
    expected = np.broadcast_to(np.arange(20) < edge, (10, 20))
    log_ratios = np.zeros(expected.shape, np.float32)
    log_ratios[:, 0], log_ratios[:, -1] = np.inf, -np.inf
    np.testing.assert_array_equal(
        ContrastSensitiveCut(expected[None] * np.float32(50), 50.0).compute_min_cut(log_ratios), expected
    )


@pytest.mark.parametrize("sample", ["uv", "vis", "sem"])
@pytest.mark.parametrize("coarsening", [1, 2])
def test_dice_is_at_least_that_of_opencv(sample, coarsening):
    image, ground_truth = make_sample(sample, shape=(192, 256))
    rgb = image.pixels if image.is_rgb else np.dstack([image.pixels] * 3)
    opencv_labels = np.zeros(ground_truth.shape, np.uint8)
    cv2.setRNGSeed(0)
    cv2.grabCut(rgb, opencv_labels, (3, 3, 250, 186), None, None, 5, cv2.GC_INIT_WITH_RECT)
    key = "GC_R_RGB" if image.is_rgb else "GC_R_GRAY"
    mask = sj.segment(image, key, border=3, coarsening=coarsening, cleanup="none")
    assert compute_dice(ground_truth > 0, mask) > max(
        0.8, compute_dice(ground_truth > 0, opencv_labels & 1 > 0) - 0.02
    )


@pytest.mark.parametrize("key", COLOR_KEYS)
def test_boundary_is_exact_across_tiles_and_partial_blocks(key):
    ground_truth = make_disc_mask((301, 299), 130)
    mask = sj.segment(render_mask(ground_truth, PURPLE, PINK, noise=4), key, coarsening=4, cleanup="none")
    assert np.count_nonzero(mask != ground_truth) < 5


def test_each_variant_uses_only_its_own_channels():
    ground_truth = make_disc_mask((100, 100), 30)
    lightness = np.random.default_rng(0).normal(60, 2, ground_truth.shape)
    lab = np.dstack([lightness, np.where(ground_truth, 30, -30), np.full(ground_truth.shape, 10)]).astype(
        np.float32
    )
    image = np.rint(cv2.cvtColor(lab, cv2.COLOR_Lab2RGB) * 255).astype(np.uint8)
    masks = sj.segment_all(image, methods=COLOR_KEYS)
    successful_keys = {key for key, mask in masks.items() if compute_dice(ground_truth, mask) > 0.9}
    assert successful_keys == {"GC_R_RGB", "GC_R_LAB", "GC_R_LAB_AB", "GC_R_LUV_UV"}


@pytest.mark.parametrize("coarsening", [2, 4, 8])
def test_structures_thinner_than_a_block_are_preserved(coarsening):
    ground_truth = np.zeros((400, 400), bool)
    ground_truth[30:200:17, 30:370] = True
    ground_truth[220:380:11, 30:370:11] = True
    ground_truth[210:] = ndimage.binary_dilation(ground_truth[210:])
    mask = sj.segment(
        render_mask(ground_truth, PURPLE, PINK, noise=6), "GC_R_RGB", coarsening=coarsening, cleanup="none"
    )
    assert compute_dice(ground_truth, mask) > 0.98


@pytest.mark.parametrize("coarsening", [1, 3])
def test_border_is_background_and_starts_inside_the_padding(coarsening):
    ground_truth = make_disc_mask((120, 120), 30)
    ground_truth[58:62] = True
    image = render_mask(ground_truth, PURPLE, PINK, noise=4).astype(np.float32)
    padded = np.pad(image, ((20, 20), (20, 20), (0, 0)), constant_values=np.nan)
    mask = sj.segment(padded, "GC_R_RGB", border=5, coarsening=coarsening)[20:-20, 20:-20]
    assert compute_dice(ground_truth, mask) > 0.97
    assert not mask[:, :5].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"border": 15}, "narrower border"), ({"coarsening": 16}, "Lower the coarsening")],
)
def test_settings_that_leave_no_interior_raise_an_error(options, message):
    with pytest.raises(sj.MethodFailed, match=message):
        sj.segment(render_mask(make_disc_mask((30, 30), 8), 200, 50, noise=2), "GC_R_GRAY", **options)
