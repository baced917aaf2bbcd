import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_segjury as sj
from napari_segjury.image.image import as_image
from napari_segjury.methods.graph_cut.specs import GRAPH_CUT_SPECS
from tests.methods.graph_cut.images import make_disc_mask, render_mask
from tests.shared import DATA, compute_dice, needs_data


def list_supported_keys(image):
    return [spec.key for spec in GRAPH_CUT_SPECS if spec.supports_input(is_color=image.ndim == 3)]


@given(
    st.tuples(*[st.sampled_from([1, 2, 3, 5, 40, 300])] * 2).filter(lambda shape: min(shape) < 300),
    st.sampled_from([(), (3,)]),
    st.sampled_from([2, 3, 256]),
    st.sampled_from([0, 0.1, 0.95]),
    st.integers(0, 99),
)
def test_degenerate_images_give_a_mask_or_a_failure_message(
    shape, channel_shape, level_count, nan_fraction, seed
):
    rng = np.random.default_rng(seed)
    image = rng.integers(level_count, size=shape + channel_shape) * (255 / (level_count - 1))
    image[rng.random(shape) < nan_fraction] = np.nan
    masks = sj.segment_all(image, methods=list_supported_keys(as_image(image).pixels))
    for mask in masks.values():
        assert mask.shape == shape
        assert not mask[np.isnan(image).reshape(*shape, -1).any(axis=-1)].any()
    assert all(message.endswith(".") for message in masks.failures.values())


@pytest.mark.parametrize("colors", [(255, 0), ((255, 0, 0), (255, 255, 255))])
def test_saturated_noiseless_images_are_segmented_exactly(colors):
    ground_truth = make_disc_mask((90, 90), 25)
    image = render_mask(ground_truth, *colors, noise=0)
    masks = sj.segment_all(image, methods=list_supported_keys(image), cleanup="none")
    assert not masks.failures
    assert min(compute_dice(ground_truth, mask) for mask in masks.values()) > 0.995


def test_nan_pixels_do_not_affect_valid_pixels():
    ground_truth = make_disc_mask((320, 320), 90)
    image = render_mask(ground_truth, 180, 60, noise=8).astype(np.float32)
    is_nan = np.random.default_rng(1).random(ground_truth.shape) < 0.1
    image[is_nan] = np.nan
    for key in list_supported_keys(image):
        assert compute_dice(ground_truth & ~is_nan, sj.segment(image, key)) > 0.99


def test_segment_all_matches_individual_runs():
    image = render_mask(make_disc_mask((320, 320), 90), (150, 90, 160), (180, 150, 180), noise=15)
    masks = sj.segment_all(image, methods=list_supported_keys(image))
    assert len(masks) == 8
    for key, mask in masks.items():
        np.testing.assert_array_equal(mask, sj.segment(image, key))


@needs_data
def test_default_parameters_segment_imaginal_discs():
    min_dice = {"GC_R_RGB": 0.9, "GC_RD": 0.9, "GC_CV": 0.85}
    scores = []
    for path in sorted((DATA / "drosophila-discs" / "images").iterdir()):
        ground_truth = sj.read_labels(DATA / "drosophila-discs" / "masks" / f"{path.stem}.png") > 0
        masks = sj.segment_all(sj.read_image(path), methods=list(min_dice))
        scores.append([compute_dice(ground_truth, masks[key]) for key in min_dice])
    assert (np.median(scores, axis=0) >= list(min_dice.values())).all()
