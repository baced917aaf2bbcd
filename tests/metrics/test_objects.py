"""Object metrics, and which labels count as objects."""

import tracemalloc

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import napari_segjury as sj
from napari_segjury.metrics.objects import solve_sparse_assignment
from tests.metrics.masks import (
    make_instance_mask,
)


def compute_object_scores(truth, mask, **options):
    return sj.compare(truth, mask, indices="objects", **options).iloc[0].to_dict()


def make_dense_label_pair():
    rng = np.random.default_rng(5)
    truth = make_instance_mask(rng, (60, 80), 50)
    mask = np.roll(truth, (1, 1), (0, 1))
    mask[:20] = 50 * (truth[:20] > 0) + make_instance_mask(rng, (20, 80), 25) * (truth[:20] > 0)
    return truth, mask


@pytest.mark.parametrize(
    ("iou", "expected"),
    [
        (0.2, [0.78125, 1.0, 0.87719298, 0.51312584]),
        (0.5, [0.59375, 0.76, 0.66666667, 0.42713637]),
        (0.7, [0.15625, 0.2, 0.1754386, 0.12685055]),
    ],
)
def test_scores_equal_stardist_0_9_2(iou, expected):
    scores = compute_object_scores(*make_dense_label_pair(), iou=iou)
    assert [scores[key] for key in ("OBJECT_P", "OBJECT_R", "OBJECT_F1", "PQ")] == pytest.approx(expected)


def test_object_split_into_exact_halves_matches_once():
    unsplit, halves = np.array([[0, 1, 1, 1, 1]]), np.array([[0, 1, 1, 2, 2]])
    scores = compute_object_scores(unsplit, halves)
    assert (scores["OBJECT_P"], scores["OBJECT_R"], scores["SPLITS"], scores["MERGES"]) == (0.5, 1, 1, 0)
    assert compute_object_scores(halves, unsplit)["MERGES"] == 1


def test_binary_masks_have_fully_connected_objects():
    truth = np.eye(6, dtype=bool)
    truth[0, 5] = True
    assert compute_object_scores(truth * 255, np.zeros((6, 6), bool))["COUNT_ERROR"] == 2
    assert (
        compute_object_scores(np.stack([truth, np.roll(truth, 1, 0)] * 2)[:2, :3], np.zeros((2, 3, 6)))[
            "COUNT_ERROR"
        ]
        == 2
    )


def test_class_components_are_objects_but_disconnected_instance_is_one():
    empty = np.zeros((2, 12), int)
    classes = np.tile([1, 2, 0, 1, 1, 0, 2, 0, 1, 0, 2, 2], (2, 1))
    instances = np.tile([1, 2, 0, 3, 3, 0, 3, 0, 4, 0, 5, 5], (2, 1))
    assert compute_object_scores(classes, empty)["COUNT_ERROR"] == 6
    assert compute_object_scores(classes, empty, kind="instances")["COUNT_ERROR"] == 2
    assert compute_object_scores(instances, empty)["COUNT_ERROR"] == 5
    assert compute_object_scores(instances, empty, kind="classes")["COUNT_ERROR"] == 6


def test_widely_spaced_gray_levels_are_classes():
    classes = np.kron([[64, 0, 128, 0, 255, 0, 255]], np.ones((8, 8))).astype(np.uint8)
    assert compute_object_scores(classes, classes > 0)["OBJECT_F1"] == 1


def test_instances_need_no_background():
    truth = np.kron(1 + np.arange(20).reshape(4, 5), np.ones((4, 4), int))
    mask = np.minimum(truth, 19)
    assert compute_object_scores(truth, mask)["MERGES"] == 1
    table = sj.compare(truth, mask, indices="all", kind="instances")
    assert table.attrs["uninformative"] == []
    assert np.isnan(table.loc["mask", "DC"])
    assert 0.9 < table.loc["mask", "ARI"] < 1


def test_labels_beyond_float64_precision_stay_distinct():
    truth, mask = make_dense_label_pair()
    huge_truth = np.where(truth, np.uint64(2**63) - truth.astype(np.uint64), np.uint64(0))
    huge_mask = np.where(mask, np.iinfo(np.int64).max - mask, 0)
    assert compute_object_scores(huge_truth, huge_mask) == pytest.approx(compute_object_scores(truth, mask))


def test_memory_is_linear_in_pixels_with_100_000_objects():
    truth = np.kron(1 + np.arange(100_000).reshape(250, 400), [[0, 0, 0], [1, 1, 1]])
    tracemalloc.start()
    scores = compute_object_scores(truth, np.roll(truth, 1, axis=1), iou=0.1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (scores["OBJECT_F1"], scores["PQ"]) == (1, 0.5)
    assert peak_bytes < 200 * truth.size


@pytest.mark.parametrize("has_ties", [False, True])
def test_sparse_assignment_equals_dense_solver(has_ties):
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = rng.integers(1, 40, 2)
        weights = (
            rng.integers(1, 4, shape) / 3 if has_ties else rng.integers(0, 2, shape) + rng.random(shape) / 80
        )
        is_edge = rng.random(shape) < rng.uniform(0.02, 0.4)
        is_edge[0, 0] = True
        weights *= is_edge
        rows, columns = np.nonzero(is_edge)
        is_matched = solve_sparse_assignment(rows, columns, weights[is_edge])
        assert len(set(rows[is_matched])) == len(set(columns[is_matched])) == is_matched.sum()
        expected = weights[linear_sum_assignment(weights, maximize=True)].sum()
        assert weights[is_edge][is_matched].sum() == pytest.approx(expected, abs=1e-9)


def test_50_000_confluent_objects_match_at_low_iou():
    truth = np.kron(1 + np.arange(50_000).reshape(200, 250), np.ones((4, 4), int))
    scores = compute_object_scores(truth, np.roll(truth, (2, 2), (0, 1)), iou=0.1)
    assert (scores["OBJECT_F1"], scores["PQ"]) == pytest.approx((1, 1 / 7))
