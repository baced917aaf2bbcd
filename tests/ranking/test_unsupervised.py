"""The heuristic ranking without a ground truth."""

import numpy as np
import pytest
from scipy import ndimage

import napari_segjury as sj
from napari_segjury.image.image import as_image
from napari_segjury.methods.api import build_extra_candidates
from napari_segjury.samples.synthetic import make_sample
from tests.learning import datasets
from tests.shared import compute_dice

PIXELS, TRUTH = datasets.make_sample(0)
MASKS = {
    "empty": TRUTH & False,
    "full": TRUTH | True,
    "inverted": ~TRUTH,
    "thresholded": PIXELS > 90,
    "noise": np.random.default_rng(0).random(TRUTH.shape) < 0.2,
    "exact": TRUTH,
    "shifted": np.roll(TRUTH, 5, axis=1),
    "eroded": ndimage.binary_erosion(TRUTH, iterations=2),
}


def test_exact_mask_ranks_first_and_uninformative_masks_last():
    ranking = sj.rank_without_truth(PIXELS, MASKS)
    assert ranking.index[0] == "exact"
    assert ranking["rank"][-2:].to_dict() == {"empty": 7, "full": 7}
    assert "guess" in ranking.attrs["note"]


def test_duplicates_share_one_weight():
    ranking = sj.rank_without_truth(PIXELS, MASKS)
    with_duplicates = sj.rank_without_truth(
        PIXELS, MASKS | {f"copy {number}": MASKS["thresholded"] for number in range(20)}
    )
    np.testing.assert_allclose(with_duplicates["score"][ranking.index], ranking["score"], atol=1e-5)


def test_ranking_is_independent_of_mask_order_and_dtype():
    reversed_masks = {name: mask.astype(np.uint8) * 255 for name, mask in reversed(MASKS.items())}
    assert list(sj.rank_without_truth(PIXELS, reversed_masks).index) == list(
        sj.rank_without_truth(PIXELS, MASKS).index
    )


@pytest.mark.parametrize("sample", ["nuclei", "uv"])
def test_first_mask_reaches_median_dice(sample):
    image, truth = make_sample(sample, shape=(128, 160))
    masks = sj.segment_all(image, methods="thresholds")
    best_mask = masks[sj.rank_without_truth(image, masks).index[0]]
    assert compute_dice(truth, best_mask) >= np.median([compute_dice(truth, mask) for mask in masks.values()])


def test_multichannel_stack_with_nan_is_ranked():
    stack = np.tile(PIXELS[None, ..., None], (7, 1, 1, 2)).astype(float)
    stack[:, 0] = np.nan
    masks = {name: np.tile(mask, (7, 1, 1)) for name, mask in MASKS.items()}
    assert sj.rank_without_truth(stack, masks, channel_axis=-1).index[0] == "exact"


def test_constant_image_gives_zero_detail():
    assert (sj.rank_without_truth(PIXELS * 0, MASKS)["detail"].abs() < 1e-2).all()


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({}, "mapping"),
        ([TRUTH], "mapping"),
        ({"small": datasets.make_disc_mask(0, (30, 30))}, "'small' has shape"),
    ],
)
def test_invalid_masks_raise_value_error(masks, message):
    with pytest.raises(ValueError, match=message):
        sj.rank_without_truth(PIXELS, masks)


def make_discs(disc_count, radius, size=160):
    rng = np.random.default_rng(0)
    centers = np.zeros((size, size), bool)
    centers[tuple(rng.integers(2 * radius, size - 2 * radius, (2, disc_count)))] = True
    return ndimage.distance_transform_edt(~centers) <= radius


def make_stained_tissue():
    """Return H&E whose stroma is as dark as the nuclei and has bright gaps, and the mask of the nuclei."""
    rng = np.random.default_rng(1)
    nuclei = make_discs(110, 3)
    eosin = 1.0 * (ndimage.gaussian_filter(rng.standard_normal(nuclei.shape), 3) > -0.04) * ~nuclei
    density = 0.5 * nuclei[..., None] * [0.65, 0.70, 0.29] + 0.8 * eosin[..., None] * [0.07, 0.99, 0.11]
    pixels = 240 * 10**-density + rng.normal(0, 3, density.shape)
    return pixels.clip(0, 255).astype(np.uint8), nuclei


def make_confluent_cells():
    """Return bright cells that cover the border and have dark membranes, and the mask of the cells."""
    nearest = ndimage.distance_transform_edt(~make_discs(60, 0), return_indices=True)[1]
    labels = nearest[0] * 160 + nearest[1]
    cells = ndimage.minimum_filter(labels, 3) == ndimage.maximum_filter(labels, 3)
    return (60 + 120 * cells + np.random.default_rng(2).normal(0, 8, cells.shape)).astype(np.uint8), cells


def test_stained_tissue_selects_the_nuclei_from_the_haematoxylin_channel():
    image, nuclei = make_stained_tissue()
    masks = sj.segment_all(image, methods="all")
    ranking = sj.rank_without_truth(image, masks)
    assert ranking.attrs["scene"] == "stained"
    assert compute_dice(nuclei, masks["IMJ_OTSU"]) < 0.5
    assert compute_dice(nuclei, masks[ranking.index[0]]) > 0.95
    expected = sj.segment(image, "IMJ_OTSU", channel="haematoxylin", foreground="bright")
    np.testing.assert_array_equal(masks["IMJ_OTSU_haematoxylin"], expected)


def test_default_methods_have_no_extra_candidates():
    masks = sj.segment_all(make_stained_tissue()[0][:64, :64])
    assert len({*masks, *masks.failures} & set(sj.METHODS)) == len(masks) + len(masks.failures) == 54


def test_channel_selects_the_stain_that_masks_must_follow():
    image, _ = make_stained_tissue()
    masks = {
        channel: sj.segment(image, "IMJ_OTSU", channel=channel, foreground="bright")
        for channel in ("haematoxylin", "eosin")
    }
    assert sj.rank_without_truth(image, masks).index[0] == "haematoxylin"
    assert sj.rank_without_truth(image, masks, channel="eosin").index[0] == "eosin"


def test_objects_that_cover_the_border_are_selected():
    image, cells = make_confluent_cells()
    masks = sj.segment_all(image, methods="all")
    ranking = sj.rank_without_truth(image, masks)
    assert ranking.attrs["scene"] == "packed"
    assert compute_dice(cells, masks["IMJ_OTSU"]) < 0.1
    assert compute_dice(cells, masks[ranking.index[0]]) > 0.95
    assert masks[ranking.index[0]][~cells].mean() < 0.1


@pytest.mark.parametrize(
    ("image", "options"),
    [
        (PIXELS, {}),
        (make_stained_tissue()[0], {"channel": "eosin", "foreground": "bright"}),
        (make_confluent_cells()[0], {"foreground": "dark"}),
    ],
)
def test_extra_candidates_respect_the_scene_and_the_options(image, options):
    assert build_extra_candidates(as_image(image), options) == {}


@pytest.mark.parametrize("signal_to_noise", [3, 8])
def test_single_cell_in_noise_is_not_a_packed_scene(signal_to_noise):
    cell = make_discs(1, 12)
    image = signal_to_noise * cell + np.random.default_rng(0).standard_normal(cell.shape)
    masks = sj.segment_all(image, methods="thresholds")
    ranking = sj.rank_without_truth(image, masks)
    assert ranking.attrs["scene"] == "sparse"
    assert compute_dice(cell, masks[ranking.index[0]]) > 0.85


def test_score_is_the_weighted_sum_of_the_columns():
    ranking = sj.rank_without_truth(PIXELS, MASKS).dropna()
    expected = sum(weight * ranking[key] for key, weight in ranking.attrs["weights"].items())
    np.testing.assert_allclose(ranking["score"], expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (1, 300_000), (3, 2), (700, 451), (2, 5, 6), (1, 9, 3), (9, 1, 3)])
@pytest.mark.parametrize("fill_value", [None, 0, np.nan])
def test_degenerate_images_are_ranked(shape, fill_value):
    pixels = np.random.default_rng(0).random(shape) if fill_value is None else np.full(shape, fill_value)
    mask = np.random.default_rng(1).random(as_image(pixels).spatial_shape) > 0.5
    ranking = sj.rank_without_truth(pixels, {"mask": mask, "empty": mask & False})
    assert ranking.loc["mask", "rank"] == 1
    assert np.isfinite(ranking.drop(columns="score")).all(axis=None)


def test_data_bar_of_an_electron_microscope_is_not_selected():
    rng = np.random.default_rng(0)
    particles = make_discs(3, 10) & (np.arange(160) < 130)[:, None]
    pixels = (110 + 25 * particles + rng.normal(0, 2, particles.shape)).astype(np.uint8)
    pixels[140:] = 255 * np.kron(rng.random((10, 80)) < 0.2, np.ones((2, 2), np.uint8))
    data_bar = np.broadcast_to((np.arange(160) >= 140)[:, None], particles.shape)
    ranking = sj.rank_without_truth(pixels, {"bar": data_bar, "particles": particles})
    assert ranking.index[0] == "particles"
    assert ranking.attrs["uninformative"] == ["bar"]
