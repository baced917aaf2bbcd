"""Time is not a spatial axis: objects, boundaries and distances are computed per frame and pooled."""

import math

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import napari_segjury as sj
from napari_segjury.image.label_image import LabelImage
from tests.metrics.masks import make_blob_mask, make_instance_mask
from tests.metrics.reference_metrics import compute_boundary_metrics, compute_object_metrics


def as_series(labels, axes="TYX", spacing=None):
    return LabelImage(labels, "instances", spacing=spacing, axes=axes)


def compute_scores(truth, mask, **options):
    return sj.compare(truth, mask, **options).iloc[0].to_dict()


def make_square_series(offsets):
    """Return a TYX mask with one 8 x 8 square per frame, or an empty frame for an offset of None."""
    mask = np.zeros((len(offsets), 32, 40), bool)
    for frame, offset in zip(mask, offsets, strict=True):
        if offset is not None:
            frame[8:16, offset : offset + 8] = True
    return mask


@pytest.mark.parametrize("has_region", [False, True])
@pytest.mark.parametrize(
    ("axes", "shape", "spacing"),
    [("TYX", (4, 30, 70), (0.5, 0.25)), ("TZYX", (3, 5, 12, 65), (2.0, 0.5, 0.5))],
)
def test_boundary_metrics_equal_pooled_reference(axes, shape, spacing, has_region):
    rng = np.random.default_rng(0)
    truth, mask = (np.array([make_blob_mask(rng, shape[1:]) for _ in range(shape[0])]) for _ in range(2))
    region = make_blob_mask(rng, shape, 0.7) if has_region else np.ones(shape, bool)
    expected = compute_boundary_metrics(truth, mask, spacing, region, is_series=True)
    scores = sj.compare(as_series(truth, axes, spacing), mask, indices=list(expected), region=region)
    assert scores.iloc[0].to_dict() == pytest.approx(expected, rel=1e-9)
    assert scores.attrs["unit"] == "µm"


@pytest.mark.parametrize(("axes", "frame_shape"), [("TYX", (30, 40)), ("TZYX", (5, 14, 16))])
def test_labels_that_repeat_across_frames_are_separate_objects(axes, frame_shape):
    rng = np.random.default_rng(0)
    truth = np.array([make_instance_mask(rng, frame_shape, 20) for _ in range(3)])
    mask = np.array([np.r_[0, 1 + rng.permutation(20)][np.roll(frame, 1, -1)] for frame in truth])
    offsets = 100 * np.arange(3).reshape(-1, *[1] * len(frame_shape))
    expected = compute_object_metrics((truth + offsets) * (truth > 0), (mask + offsets) * (mask > 0))
    assert compute_scores(as_series(truth, axes), mask, indices="objects") == pytest.approx(expected)


def test_exact_mask_is_perfect_whether_labeled_per_frame_or_binary():
    truth = make_square_series([8, 8, 8])
    scores = compute_scores(as_series(truth), truth * np.arange(1, 4)[:, None, None], indices="all")
    assert (scores["OBJECT_F1"], scores["COUNT_ERROR"], scores["HAUSD"]) == (1, 0, 0)


def test_hausdorff_distance_is_not_measured_along_time():
    truth, mask = make_square_series([2, 22]), make_square_series([22, 2])
    assert compute_scores(as_series(truth), mask, indices="HAUSD") == {"HAUSD": 20}
    assert compute_scores(as_series(truth, "ZYX"), mask, indices="HAUSD") == {"HAUSD": 1}


@pytest.mark.parametrize("spacing", [0.5, (0.5, 0.5), (60, 0.5, 0.5)])
def test_time_axis_of_mask_applies_and_takes_no_spacing(spacing):
    truth, mask = make_square_series([2, 22]), make_square_series([22, 3])
    expected = sj.compare(as_series(truth), mask, indices="all", spacing=0.5)
    assert_frame_equal(
        sj.compare(truth, as_series(mask).to_array(), indices="all", spacing=spacing), expected
    )


def test_time_axis_need_not_be_first():
    rng = np.random.default_rng(0)
    truth, mask, region = (make_blob_mask(rng, (3, 4, 12, 20), fraction) for fraction in (0.4, 0.4, 0.8))
    expected = sj.compare(as_series(truth, "TQYX"), mask, indices="all", region=region)
    truth, mask, region = (array.swapaxes(0, 1) for array in (truth, mask, region))
    assert_frame_equal(sj.compare(as_series(truth, "QTYX"), mask, indices="all", region=region), expected)


def test_frame_that_is_empty_in_both_does_not_affect_boundaries_or_objects():
    options = {"indices": ["boundary", "objects"]}
    scores = compute_scores(
        as_series(make_square_series([8, None])), make_square_series([9, None]), **options
    )
    assert scores == compute_scores(make_square_series([8])[0], make_square_series([9])[0], **options)


@pytest.mark.parametrize(("true_offset", "predicted_offset"), [(8, None), (None, 8)])
def test_frame_that_is_empty_on_one_side_has_infinite_distances(true_offset, predicted_offset):
    truth, mask = make_square_series([8, true_offset]), make_square_series([8, predicted_offset])
    table = sj.compare(as_series(truth), mask, indices="all")
    scores = table.iloc[0]
    assert set(scores[["HAUSD", "HAUSD95", "MASD", "ASD", "BDE"]]) == {math.inf}
    assert list(scores[["SURFACE_DICE", "OBJECT_F1", "BHD_CONTOUR"]]) == pytest.approx([2 / 3, 2 / 3, 1 / 2])
    assert "frame is empty" in table.attrs["reasons"]["mask"]["HAUSD"]


def test_partition_metrics_of_regions_are_averaged_over_frames():
    rng = np.random.default_rng(0)
    truth, mask = (np.array([1 + make_instance_mask(rng, (16, 30), 6) for _ in range(3)]) for _ in range(2))
    mask[0] = 20 - truth[0]
    options = {"mode": "regions", "indices": ["RI", "ARI", "VI", "NMI"]}
    frame_scores = [sj.compare(*frames, **options).iloc[0] for frames in zip(truth, mask, strict=True)]
    np.testing.assert_allclose(
        sj.compare(as_series(truth), mask, **options).iloc[0], np.mean(frame_scores, 0)
    )
