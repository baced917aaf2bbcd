"""The metrics of random masks, compared with the reference implementations."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics

import napari_segjury as sj
from tests.metrics.masks import (
    make_blob_mask,
    make_instance_mask,
    make_random_spacing,
    mask_shapes,
    random_generators,
)
from tests.metrics.reference_metrics import (
    compute_boundary_metrics,
    compute_object_metrics,
    compute_partition_metrics,
)


def assert_scores(expected, truth, mask, **options):
    row = sj.compare(truth, mask, indices=list(expected), **options).iloc[0]
    assert row.to_dict() == pytest.approx(expected, rel=1e-9, abs=1e-12, nan_ok=True)


def test_hausdorff_distance_is_exact_beyond_65536_columns():
    truth, mask = np.zeros((2, 5, 70_000), bool)
    truth[0, 1] = mask[4, 69_998] = True
    assert_scores({"HAUSD": np.hypot(4, 69_997)}, truth, mask)


@given(random_generators, mask_shapes, st.booleans())
def test_boundary_metrics_equal_reference(rng, shape, has_region):
    truth, mask = (make_blob_mask(rng, shape, rng.uniform(0.02, 0.9), rng.uniform(0, 6)) for _ in range(2))
    region = make_blob_mask(rng, shape, 0.7, 4) if has_region else np.ones(shape, bool)
    assume((truth & region).any() and (mask & region).any() and ((truth ^ mask) & region).any())
    spacing = make_random_spacing(rng, shape)
    assert_scores(
        compute_boundary_metrics(truth, mask, spacing, region), truth, mask, spacing=spacing, region=region
    )


def test_band_and_tolerance_are_in_the_unit_of_spacing():
    rng = np.random.default_rng(0)
    truth, mask = make_blob_mask(rng, (40, 50), sigma=4), make_blob_mask(rng, (40, 50), sigma=4)
    options = {"spacing": (0.5, 0.25), "band": 0.6, "tolerance": 1.3}
    assert_scores(compute_boundary_metrics(truth, mask, **options), truth, mask, **options)


@pytest.mark.parametrize("seed", range(8))
def test_pixel_metrics_within_region_equal_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    truth, mask, region = (
        make_blob_mask(rng, (12, 70), fraction, 1) for fraction in (0.3, rng.uniform(0.1, 0.9), 0.6)
    )
    functions = {
        "HD": metrics.accuracy_score,
        "DC": metrics.f1_score,
        "JI": metrics.jaccard_score,
        "P": metrics.precision_score,
        "TPR": metrics.recall_score,
        "AUC": metrics.balanced_accuracy_score,
        "MCC": metrics.matthews_corrcoef,
        "KAPPA": metrics.cohen_kappa_score,
    }
    expected = {key: function(truth[region], mask[region]) for key, function in functions.items()}
    assert_scores(
        expected | compute_partition_metrics(truth[region], mask[region]), truth, mask, region=region
    )


@pytest.mark.parametrize("seed", range(8))
def test_partition_metrics_equal_reference(seed):
    rng = np.random.default_rng(seed)
    truth, mask = (seed % 2 + make_instance_mask(rng, (16, 30), count) for count in (5, 9))
    region = make_blob_mask(rng, truth.shape, 0.8)
    expected = compute_partition_metrics(truth[region], mask[region])
    assert_scores(expected, truth, mask, mode="regions", region=region)


@given(random_generators, st.sampled_from([(30, 40), (5, 14, 16)]), st.sampled_from([0.1, 0.3, 0.5, 0.75]))
def test_object_metrics_equal_reference(rng, shape, iou):
    truth = make_instance_mask(rng, shape, 20)
    mask = np.where(
        make_blob_mask(rng, shape, 0.3, 4), 20 + make_instance_mask(rng, shape, 30), np.roll(truth, 1, -1)
    )
    assert_scores(compute_object_metrics(truth, mask, iou), truth, mask, iou=iou, kind="instances")
