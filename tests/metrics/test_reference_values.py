"""The metrics, compared with published and analytically derived values."""

import json
from fractions import Fraction
from math import comb

import numpy as np
import pytest
from scipy.io import loadmat

import napari_segjury as sj
from napari_segjury.metrics.overlap import ConfusionCounts
from napari_segjury.metrics.partition import ContingencyTable
from tests.shared import DATA, REFERENCE_VALUES, needs_data

CASES = json.loads((REFERENCE_VALUES / "indices.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_scores_equal_analytical_values(case):
    truth, mask = (np.array(list(case[role]), int).reshape(case["shape"]) for role in ("truth", "mask"))
    row = sj.compare(truth, mask, spacing=case["spacing"]).iloc[0]
    expected = {key: float(value) for key, value in case["expected"].items()}
    assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-9, abs=1e-12)


def test_scores_equal_harouni_baghmaleki_table_4_row_1():
    truth, mask = np.zeros((2, 100, 100), bool)
    truth[15:85, 15:85] = mask[30:65, 30:65] = True
    published = {"JI": 0.25, "DC": 0.4, "FMI_OVERLAP": 0.5, "RI": 0.54, "VI": 1.26, "GCE": 0.18}
    published |= {"BHD_CONTOUR": 1.0, "XOR": 0.75, "AC": 0.63}
    assert sj.compare(truth, mask, indices=list(published)).iloc[0].round(2).to_dict() == published


def test_pair_counts_stay_exact_on_ten_billion_pixels():
    tp, fp, fn, tn = counts = ConfusionCounts(3_000_000_001, 999_999_999, 1_234_567_891, 4_765_432_109)
    joint_pairs = sum(comb(cell, 2) for cell in counts)
    true_pairs, predicted_pairs = comb(tp + fn, 2) + comb(fp + tn, 2), comb(tp + fp, 2) + comb(fn + tn, 2)
    all_pairs = comb(10**10, 2)
    expected_pairs = Fraction(true_pairs * predicted_pairs, all_pairs)
    table = ContingencyTable.from_confusion_counts(counts)
    assert sj.INDICES["RI"].measure(table) == float(
        1 - Fraction(true_pairs + predicted_pairs - 2 * joint_pairs, all_pairs)
    )
    assert sj.INDICES["ARI"].measure(table) == float(
        (joint_pairs - expected_pairs) / (Fraction(true_pairs + predicted_pairs, 2) - expected_pairs)
    )
    assert sj.INDICES["FMI"].measure(table) == pytest.approx(
        joint_pairs / (true_pairs * predicted_pairs) ** 0.5, rel=1e-15
    )
    scaled_down = ConfusionCounts(*(cell / 1e9 for cell in counts))
    assert sj.INDICES["MCC"].measure(counts) == pytest.approx(sj.INDICES["MCC"].measure(scaled_down))


@needs_data
def test_scores_equal_berkeley_benchmark():
    tables = []
    for path in sorted((DATA / "bsds500/masks").glob("*.mat")):
        annotations = [cell["Segmentation"][0, 0] for cell in loadmat(path)["groundTruth"].ravel()]
        segmentations = list(loadmat(DATA / "bsds500/segs" / path.name)["segs"].ravel())
        tables.append(
            sj.compare(annotations, segmentations, mode="regions", indices=["PRI", "VI"]).to_numpy()
        )
    published = np.loadtxt(DATA / "bsds500/expected/eval_RI_VOI_thr.txt")[:, 1:]
    np.testing.assert_allclose(np.mean(tables, axis=0), published, atol=5e-6)
