"""The majority vote, STAPLE and the agreement map."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_segjury as sj
from napari_segjury.fusion.fuse import PRESETS, agreement_map
from napari_segjury.image.label_image import LabelImage
from tests.metrics.masks import (
    make_blob_mask,
    make_instance_mask,
    random_generators,
)


@given(random_generators, st.integers(1, 8), st.integers(2, 5))
def test_vote_and_agreement_equal_per_pixel_counts(rng, voter_count, label_count):
    masks = rng.integers(0, label_count, (voter_count, 2, 6, 9))
    modes = [Counter(votes).most_common(1)[0] for votes in masks.reshape(voter_count, -1).T.tolist()]
    expected = [label if 2 * votes > voter_count else 0 for label, votes in modes]
    assert sj.fuse(list(masks)).ravel().tolist() == expected
    np.testing.assert_allclose(
        agreement_map(masks).ravel(), [votes / voter_count for _, votes in modes], 1e-6
    )


def test_binary_masks_vote_on_foreground_in_any_encoding():
    masks = np.random.default_rng(0).random((5, 9, 9)) < 0.5
    encoded = [masks[0] * 255, masks[1] * 1.0, masks[2], np.dstack([masks[3] * np.uint8(255)] * 3)]
    encoded.append((masks[4] * np.uint8(255)).view(bool))
    fused = sj.fuse(encoded)
    assert fused.dtype == bool
    assert np.array_equal(fused, masks.sum(axis=0) >= 3)
    assert np.array_equal(sj.fuse(dict(enumerate(encoded[:2]))), masks[0] & masks[1])


def test_vote_count_does_not_overflow_uint8():
    assert sj.fuse([np.array([[True, False]])] * 300).tolist() == [[True, False]]


def test_tie_is_background_and_large_labels_are_exact():
    assert sj.fuse([np.array([[1, 1]]), np.array([[1, 2]])]).tolist() == [[1, 0]]
    large_labels = [np.array([[2**63 - 1, 2**63 - 2, 0]], dtype) for dtype in (np.int64, np.uint64, np.int64)]
    assert sj.fuse(large_labels).tolist() == large_labels[0].tolist()


def test_a_voter_may_lack_a_class():
    two_classes, one_class = np.tile([0, 1, 1, 2, 2], (3, 1)), np.tile([0, 1, 1, 1, 1], (3, 1))
    assert np.array_equal(sj.fuse([one_class, two_classes, two_classes]), two_classes)


def test_objects_are_matched_independently_of_their_labels():
    rng = np.random.default_rng(0)
    truth = make_instance_mask(rng, (50, 60), 25)
    masks = [np.r_[0, 100 + rng.permutation(25)][truth] for _ in range(3)]
    masks[0][truth == 3] = 0
    masks[1] = np.roll(masks[1], 1, axis=0) * (truth != 3) + masks[1] * (truth == 3)
    masks[2][:2, :2] += 500 * (truth[:2, :2] == 0)
    fused = sj.fuse(masks)
    assert sj.compare(truth, fused, indices="PQ").iloc[0, 0] > 0.97
    assert set(np.unique(fused)) <= set(np.unique(masks))
    assert np.array_equal(sj.fuse([truth] * 3), truth)
    assert np.array_equal(sj.fuse([masks[0], truth > 0, (truth > 0) * 1]), truth > 0)
    assert np.array_equal(sj.fuse([masks[0], truth, (truth > 0) * 1]), truth > 0)


def test_objects_without_background_are_matched():
    rng = np.random.default_rng(0)
    masks = [np.kron(1 + rng.permutation(20).reshape(4, 5), np.ones((3, 3), int)) for _ in range(3)]
    assert sj.compare(masks[0], sj.fuse(masks), indices="PQ").iloc[0, 0] == 1


@pytest.mark.parametrize("mode", ["auto", "objects"])
def test_objects_of_a_time_series_are_fused_per_frame(mode):
    rng = np.random.default_rng(0)
    truth = np.array([make_instance_mask(rng, (40, 50), 6) for _ in range(5)])
    masks = [np.array([np.r_[0, 1 + rng.permutation(6)][frame] for frame in truth]) for _ in range(3)]
    masks[1] = LabelImage(masks[1], "instances", axes="TYX")
    fused = sj.fuse(masks, mode=mode)
    assert fused.axes == "TYX"
    assert sj.compare(truth, fused, indices="PQ").iloc[0, 0] == 1
    assert (agreement_map(masks, mode=mode) == 1).all()


@pytest.mark.parametrize("method", ["majority", "staple"])
def test_classes_are_matched_by_name(method):
    labels = np.tile([0, 1, 1, 2], (3, 1))
    first = LabelImage(labels, "classes", class_names={1: "Stroma", 2: "Tumor"})
    swapped = LabelImage(np.array([0, 2, 1])[labels], "classes", class_names={1: "Tumor", 2: "Stroma"})
    fused = sj.fuse([mask.to_array() for mask in (first, swapped, swapped)], method=method)
    assert np.array_equal(fused, labels)
    assert fused.class_names == first.class_names


def make_noisy_masks(seed, error_rates):
    rng = np.random.default_rng(seed)
    truth = make_blob_mask(rng, (40, 50))
    return truth, [truth ^ (rng.random(truth.shape) < error_rate) for error_rate in error_rates]


def compute_reference_staple(masks):
    votes = np.reshape(masks, (len(masks), -1))
    posterior = votes.mean(axis=0)
    prior = posterior.mean()
    for _ in range(300):
        sensitivity = (votes @ posterior / posterior.sum())[:, None]
        specificity = (~votes @ (1 - posterior) / (1 - posterior).sum())[:, None]
        foreground_likelihood = prior * np.where(votes, sensitivity, 1 - sensitivity).prod(axis=0)
        posterior = foreground_likelihood / (
            foreground_likelihood + (1 - prior) * np.where(votes, 1 - specificity, specificity).prod(axis=0)
        )
    return posterior.reshape(masks[0].shape) > 0.5


@pytest.mark.parametrize(
    ("error_rates", "expected_area"),
    [([0.1, 0.2, 0.3], 847), ([0.02, 0.3, 0.3, 0.4], 819), ([0.42] * 70, 833)],
)
def test_staple_equals_reference_and_simpleitk_2_6(error_rates, expected_area):
    _, masks = make_noisy_masks(0, error_rates)
    fused = sj.fuse(masks, method="staple")
    assert np.array_equal(fused, compute_reference_staple(masks))
    assert fused.sum() == expected_area


@pytest.mark.parametrize("voter_count", [2, 8, 9, 16, 17])
def test_staple_equals_reference_for_any_voter_count(voter_count):
    rng = np.random.default_rng(voter_count)
    truth = rng.random((40, 50)) < 0.3
    masks = [truth ^ (rng.random(truth.shape) < rng.uniform(0.05, 0.45)) for _ in range(voter_count)]
    encoded = [mask * np.uint8(255) for mask in masks]
    assert np.array_equal(sj.fuse(encoded, method="staple"), compute_reference_staple(masks))


def test_multiclass_staple_weights_reliable_voters_more():
    rng = np.random.default_rng(0)
    truth = 10 * make_blob_mask(rng, (60, 60)) + 10 * make_blob_mask(rng, (60, 60))
    noise = 10 * rng.integers(0, 3, (5, 60, 60))
    masks = list(
        np.where(rng.random(noise.shape) < np.reshape([0.02, 0.02, 0.7, 0.7, 0.7], (5, 1, 1)), noise, truth)
    )
    assert np.mean(sj.fuse(masks, method="staple") == truth) > 0.97 > np.mean(sj.fuse(masks) == truth)


@pytest.mark.parametrize("mask", [np.zeros((5, 5), bool), np.ones((5, 5), bool), np.eye(5, dtype=bool)])
def test_staple_of_equal_masks_is_that_mask(mask):
    assert np.array_equal(sj.fuse([mask] * 3, method="staple"), mask)


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        ([], {}, "no mask"),
        (np.eye(5), {}, "together"),
        ([np.eye(5), np.eye(6)], {}, r"\(6, 6\).*\(5, 5\)"),
        ([np.eye(5), np.eye(5) / 3], {}, "probability"),
        ([np.eye(5, dtype=bool), np.eye(5) + 1], {}, "background"),
        ([np.eye(5)], {"method": "stapel"}, "Did you mean 'staple'"),
        ([np.eye(5)], {"method": "staple", "mode": "objects"}, "by majority"),
    ],
)
def test_invalid_input_raises_input_error(masks, options, message):
    with pytest.raises(sj.InputError, match=message):
        sj.fuse(masks, **options)


def test_presets_consist_of_registered_methods():
    assert {key for voters in PRESETS.values() for key in voters} <= set(sj.METHODS)
