import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import filters

import napari_segjury as sj
from tests.shared import REFERENCE_VALUES

CASES = [
    case
    for name in ("thresholds.json", "thresholds_16bit.json")
    for case in json.loads((REFERENCE_VALUES / name).read_text(encoding="utf-8"))
]


def make_image_from_histogram(histogram):
    if isinstance(histogram, dict):
        return np.repeat(np.array(histogram["levels"], np.uint16), histogram["counts"])[None]
    return np.repeat(np.arange(256, dtype=np.uint8), histogram)[None]


def compute_threshold_or_none(image, key):
    try:
        return sj.threshold(image, key)
    except sj.MethodFailed:
        return None


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_thresholds_and_failures_match_fiji_and_histthresh(case):
    image = make_image_from_histogram(case["histogram"])
    expected = case["expected"] | case.get("without_overflow", {})
    expected = {key: threshold for key, threshold in expected.items() if key not in case.get("fragile", ())}
    assert {key: compute_threshold_or_none(image, key) for key in expected} == expected


def make_bimodal_image(seed, max_value):
    rng = np.random.default_rng(seed)
    values = np.concatenate(
        [rng.gamma(3, max_value / 25, 1500), rng.normal(0.6 * max_value, 0.12 * max_value, 500)]
    )
    return np.clip(values, 0, max_value).astype(np.uint16).reshape(40, 50)


@given(st.integers(0, 1000))
def test_otsu_and_yen_agree_with_scikit_image(seed):
    image = make_bimodal_image(seed, 255).astype(np.uint8)
    assert sj.threshold(image, "IMJ_OTSU") == filters.threshold_otsu(image)
    assert sj.threshold(image, "IMJ_YEN") == filters.threshold_yen(image)


@pytest.mark.parametrize("max_value", [300, 4095, 65535])
def test_huang_branch_and_bound_matches_exhaustive_search(max_value):
    values = make_bimodal_image(max_value, max_value).ravel().astype(float)

    def compute_fuzziness(threshold):
        means = [
            values[class_mask].mean() if class_mask.any() else 0
            for class_mask in (values <= threshold, values > threshold)
        ]
        membership = 1 / (1 + np.abs(values - np.where(values <= threshold, *means)) / np.ptp(values))
        membership = membership[membership <= 0.999999]
        return -(membership * np.log(membership) + (1 - membership) * np.log(1 - membership)).sum()

    assert sj.threshold(values[None], "IMJ_HUANG") == min(np.unique(values), key=compute_fuzziness)


def test_isodata_splits_two_bands_of_a_16_bit_image_exactly():
    image = np.random.default_rng(0).integers(900, 1101, (32, 32)).astype(np.uint16)
    image[:, 16:] += 2000
    assert (sj.segment(image, "IMJ_ISO", foreground="bright") == (image > 2000)).all()
    assert (sj.segment(image, "IMJ_ISO") == (image > 2000)).all()


@pytest.mark.parametrize("key", ["IMJ_LI", "HT_INTER", "TNC"])
@pytest.mark.parametrize(
    "convert",
    [lambda pixels: pixels, lambda pixels: pixels / 4095 - 3, lambda pixels: pixels.astype(np.int32) * 1000],
)
def test_threshold_is_in_image_units_and_reproduces_the_mask(key, convert):
    image = convert(np.sort(make_bimodal_image(0, 4095), axis=None).reshape(40, 50))
    mask = sj.segment(image, key, foreground="bright", cleanup="none")
    assert (mask == (image > sj.threshold(image, key))).all()
    assert 0.1 < mask.mean() < 0.5


def test_fixed_threshold_can_return_an_empty_mask():
    assert not sj.segment(np.full((9, 9), 5, np.uint8), "FIXED", level=40, foreground="bright").any()
