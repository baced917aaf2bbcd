"""The inputs and options of `compare`, and its results for degenerate masks."""

import math
import subprocess
import sys
import tracemalloc
from itertools import product

import cv2
import dask.array as da
import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import napari_segjury as sj
from napari_segjury.methods.api import MasksByMethod
from napari_segjury.metrics.registry import DEFAULT_RANKING_METRICS
from tests.metrics.masks import (
    make_blob_mask,
    make_instance_mask,
)

RNG = np.random.default_rng(1)
TRUTH, OTHER, THIRD = (make_blob_mask(RNG, (48, 70), sigma=4) for _ in range(3))
MASK = np.roll(TRUTH, 2, axis=1)
EMPTY, FULL = np.zeros_like(TRUTH), np.ones_like(TRUTH)
CLASSES = (128 * TRUTH + 127 * (TRUTH & OTHER)).astype(np.uint8)


def compute_scores(truth, mask, **options):
    return sj.compare(truth, mask, **options).iloc[0]


def test_rows_and_columns_keep_requested_order():
    scores = sj.compare(TRUTH, {"z": MASK, "a": OTHER})
    assert list(scores.index) == ["z", "a"]
    assert tuple(scores.columns[:10]) == DEFAULT_RANKING_METRICS
    objects = sj.compare(TRUTH, MASK, indices="objects").columns
    assert (
        [*scores.columns, *objects]
        == list(sj.compare(TRUTH, MASK, indices="all").columns)
        == list(sj.INDICES)
    )
    assert list(sj.compare(TRUTH, [MASK, OTHER], indices=["HAUSD", "DC"]).stack().index)[:3] == [
        ("mask 1", "HAUSD"),
        ("mask 1", "DC"),
        ("mask 2", "HAUSD"),
    ]


def convert_to_rgb(mask, *alpha):
    return np.dstack([mask * np.uint8(255)] * 3 + list(alpha))


@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask * np.uint8(255),
        lambda mask: (mask * np.uint8(255)).view(bool),
        lambda mask: mask.astype(np.float32),
        lambda mask: (mask * 256).astype(">u2"),
        lambda mask: mask * (1 + make_instance_mask(RNG, mask.shape, 30)),
        lambda mask: np.asfortranarray(mask),
        lambda mask: np.broadcast_to(mask.repeat(2, axis=1)[:, ::2], mask.shape),
        lambda mask: da.from_array(mask, chunks=20),
        lambda mask: mask.tolist(),
        lambda mask: sj.Image(mask * np.uint8(255)),
        lambda mask: mask[..., None],
        convert_to_rgb,
        lambda mask: convert_to_rgb(mask, FULL * np.uint8(255)),
        lambda mask: cv2.imdecode(cv2.imencode(".jpg", mask * np.uint8(255))[1], cv2.IMREAD_GRAYSCALE),
    ],
)
def test_scores_are_independent_of_mask_encoding(encode):
    assert_frame_equal(sj.compare(encode(TRUTH), encode(MASK)), sj.compare(TRUTH, MASK))
    assert compute_scores(encode(TRUTH), TRUTH)["DC"] == 1


def test_thresholding_is_noted_and_input_is_unchanged():
    blurred = cv2.GaussianBlur(TRUTH * np.uint8(255), (3, 3), 0)
    original = blurred.copy()
    assert "cut at 128" in sj.compare(blurred, MASK).attrs["notes"][0]
    assert np.array_equal(blurred, original)


def test_spacing_is_taken_from_ground_truth_image():
    scores = sj.compare(sj.Image(TRUTH, spacing=(0.5, 2.0)), MASK)
    assert_frame_equal(scores, sj.compare(TRUTH, MASK, spacing=(0.5, 2.0)))
    assert scores.attrs["unit"] == "µm"
    assert compute_scores(TRUTH, MASK, spacing=3)["HAUSD"] == 3 * compute_scores(TRUTH, MASK)["HAUSD"]


@pytest.mark.parametrize("mode", ["foreground", "regions", "classes"])
def test_rectangular_region_equals_crop(mode):
    window, region = np.s_[5:40, 3:68], EMPTY.copy()
    region[window] = True
    mask = np.roll(CLASSES, 2, axis=0)
    assert_frame_equal(
        sj.compare(CLASSES, mask, region=region, indices="all", mode=mode),
        sj.compare(CLASSES[window], mask[window], indices="all", mode=mode),
    )


@pytest.mark.parametrize("mask", [TRUTH, EMPTY, FULL, np.ones((1, 1), bool)])
def test_identical_masks_get_the_best_values(mask):
    scores = compute_scores(mask, mask, indices="all").drop(["NPR", "MI", "PLR"])
    assert scores.to_dict() == {key: sj.INDICES[key].best_value for key in scores.index}


@pytest.mark.parametrize("pair", [(TRUTH, EMPTY), (EMPTY, TRUTH)])
def test_one_empty_mask_has_zero_overlap_and_infinite_distances(pair):
    scores = compute_scores(*pair, indices="all")
    assert set(scores[["HAUSD", "MASD", "ASD", "BDE", "HAUSD95"]]) == {math.inf}
    assert set(scores[["DC", "JI", "F", "SURFACE_DICE", "OBJECT_F1", "PQ", "AJI"]]) == {0}
    assert scores[["MCC", "NMI", "FMI_OVERLAP"]].isna().all()


@pytest.mark.parametrize("mode", ["foreground", "regions", "classes"])
def test_scores_of_all_three_pixel_masks_are_in_range_or_have_a_reason(mode):
    masks = {pixels: np.reshape(pixels, (1, 3)) for pixels in product([0, 1], repeat=3)}
    for truth in masks.values():
        scores = sj.compare(
            truth, {str(name): mask for name, mask in masks.items()}, indices="all", mode=mode
        )
        reasons = scores.attrs["reasons"]
        for name, values in scores.to_dict("index").items():
            assert set(reasons.get(name, ())) == {key for key in values if not math.isfinite(values[key])}
            assert not [k for k, v in values.items() if v < sj.INDICES[k].low or v > sj.INDICES[k].high]


def test_uninformative_masks_and_failures_are_listed_in_attrs():
    masks = MasksByMethod()
    masks.update(good=MASK, empty=EMPTY, full=FULL, inverted=~TRUTH)
    masks.failures["TNC"] = "The image is flat."
    scores = sj.compare(TRUTH, masks, indices=["RI", "P"])
    assert list(scores.index) == list(masks)
    assert scores.attrs["uninformative"] == ["empty", "full", "inverted"]
    assert scores.attrs["reasons"] == {"empty": {"P": "The mask is empty."}}
    assert scores.attrs["failures"] == masks.failures
    assert sj.compare(EMPTY, masks).attrs["uninformative"] == []


def test_empty_mask_ranks_last_by_hausdorff_distance():
    scores = sj.compare(TRUTH, {"empty": EMPTY, "shifted": MASK}, indices="HAUSD95")
    assert list(sj.rank(scores).index) == ["shifted", "empty"]


def test_npr_is_zero_at_mean_and_one_at_maximum_pri():
    masks = [MASK, OTHER, THIRD]
    pri = sj.compare(TRUTH, masks)["PRI"]
    expected = (pri - pri.mean()) / (pri.max() - pri.mean())
    np.testing.assert_allclose(sj.compare(TRUTH, masks, indices="NPR")["NPR"], expected)
    assert sj.compare(TRUTH, [MASK] * 3)["NPR"].isna().all()


def test_annotators_are_averaged_and_their_agreement_is_reported():
    keys = ["DC", "TPR", "HAUSD", "PRI"]
    scores = sj.compare([TRUTH, OTHER], MASK, indices=keys)
    np.testing.assert_allclose(
        scores.iloc[0], (compute_scores(TRUTH, MASK)[keys] + compute_scores(OTHER, MASK)[keys]) / 2
    )
    agreement = (compute_scores(TRUTH, OTHER)[keys] + compute_scores(OTHER, TRUTH)[keys]) / 2
    assert scores.attrs["ceiling"] == pytest.approx(agreement.to_dict())


def test_classes_get_a_row_each_and_their_mean():
    mask = np.roll(CLASSES, 2, axis=0)
    scores = sj.compare(CLASSES, {"mine": mask}, mode="classes", indices="jury").loc["mine"]
    assert list(scores.index) == [0, 128, 255, "mean"]
    for label in (0, 128, 255):
        assert (
            scores.loc[label].to_dict()
            == compute_scores(label == CLASSES, mask == label, indices="jury").to_dict()
        )
    np.testing.assert_allclose(scores.loc["mean"], scores.iloc[:3].mean())
    without_background = sj.compare(CLASSES, {"mine": mask}, mode="classes", background=0).loc["mine"]
    assert list(without_background.index) == [128, 255, "mean"]


def test_regions_without_background_get_no_foreground_scores():
    scores = sj.compare(
        1 + make_instance_mask(RNG, (20, 20), 4), 1 + make_instance_mask(RNG, (20, 20), 4), mode="regions"
    )
    assert scores[["DC", "HAUSD"]].isna().all(axis=None)
    assert "no background" in scores.attrs["reasons"]["mask"]["DC"]


@pytest.mark.parametrize(
    ("truth", "mask", "options"),
    [
        (TRUTH + 1, MASK + 1, {"background": 1}),
        (TRUTH + 1, MASK * 1, {"background": 1}),
        (TRUTH * 255, MASK + 1, {"background": 1}),
        (~TRUTH * 255, ~MASK * 255, {"background": 255}),
        (~TRUTH * 255, MASK, {"background": 255}),
        (np.where(TRUTH, 2, OTHER), np.where(MASK, 2, THIRD), {"target": 2}),
        (np.where(TRUTH, 2, OTHER), MASK * 255, {"target": 2}),
        (np.where(TRUTH, 2, OTHER), MASK * (1 + np.arange(70) // 2), {"target": 2}),
        (CLASSES, MASK, {"target": [128, 255]}),
    ],
)
def test_background_and_target_select_the_foreground(truth, mask, options):
    assert_frame_equal(sj.compare(truth, mask, **options), sj.compare(TRUTH, MASK))


@pytest.mark.parametrize(
    ("truth", "mask", "options", "message"),
    [
        (TRUTH, {"mine": MASK[1:]}, {}, r"'mine' has shape \(47, 70\).*\(48, 70\)"),
        ([TRUTH, OTHER.T], MASK, {}, r"Ground truth 2 has shape \(70, 48\)"),
        (TRUTH + 1, MASK, {}, "regions.*classes.*background="),
        (TRUTH, MASK + 1, {}, "background="),
        (TRUTH, RNG.random(MASK.shape), {}, "probability map.*cut"),
        (TRUTH, np.where(MASK, 1, np.nan), {}, "NaN"),
        (TRUTH, "mask.png", {}, "read_labels"),
        (TRUTH, {}, {}, "no mask"),
        ([], MASK, {}, "no ground truth"),
        (TRUTH, MASK, {"indices": ["HAUS"]}, "Did you mean 'HAUSD'"),
        (TRUTH, MASK, {"mode": "region"}, "Did you mean 'regions'"),
        (TRUTH, MASK, {"spacing": (1, 1, 1)}, "2 axes"),
        (TRUTH, MASK, {"spacing": (1, 0)}, "positive"),
        (TRUTH, MASK, {"band": -1}, "band"),
        (TRUTH, MASK, {"iou": 50}, "iou"),
        (TRUTH, MASK, {"region": EMPTY}, "region is empty"),
        (TRUTH, MASK, {"region": FULL[1:]}, "region has shape"),
        (CLASSES, MASK, {"target": 3}, "0, 128, 255"),
        (CLASSES, CLASSES // 100, {"mode": "classes"}, "same values"),
        (np.ones((2, 2, 5, 5), bool), np.zeros((2, 2, 5, 5), bool), {}, "time point"),
    ],
)
def test_invalid_input_raises_input_error(truth, mask, options, message):
    with pytest.raises(sj.InputError, match=message):
        sj.compare(truth, mask, **options)


def test_binary_volume_with_three_columns_is_not_rgb():
    truth = np.zeros((8, 9, 3), np.uint8)
    truth[2:5, 3:6, 1] = 1
    assert sj.compare(truth, {"shifted": np.roll(truth, 1, axis=2)}).loc["shifted", "DC"] == 0


def make_class_mask(class_count):
    blocks = np.random.default_rng(0).integers(0, class_count, (48, 48))
    return np.kron(blocks, np.ones((8, 8), int)).astype(np.uint8)


def test_peak_memory_is_independent_of_the_class_count():
    peaks = []
    for class_count in (5, 5, 60):  # the first call loads the kernels
        truth = make_class_mask(class_count)
        tracemalloc.start()
        sj.compare(truth, np.roll(truth, 1, 0), mode="classes", indices="all")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_AS is enforced only on Linux")
def test_class_comparison_memory_is_bounded():
    code = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, 3 * 2**30))
import numpy as np, napari_segjury as sj
truth = np.kron(np.random.default_rng(0).integers(0, 100, (256, 256)), np.ones((8, 8), int)).astype(np.uint8)
sj.compare(truth, {"shifted": np.roll(truth, 1, 0)}, mode="classes")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-200:]


def test_masks_with_different_classes_score_as_they_do_alone():
    truth = make_class_mask(7)
    masks = {"fewer": np.minimum(truth, 3), "more": np.where(truth == 6, 9, truth)}
    calls = []
    table = sj.compare(
        truth, masks, mode="classes", indices="jury", progress=lambda *args: calls.append(args)
    )
    for name, mask in masks.items():
        assert table.loc[name].equals(sj.compare(truth, mask, mode="classes", indices="jury").loc["mask"])
    assert calls[-1] == (2, 2)


def test_tables_do_not_share_their_columns():
    sj.compare(EMPTY, EMPTY).columns.name = "metric"
    assert sj.compare(EMPTY, EMPTY).columns.name is None
