"""An ilastik export, with the values 1 and 2, beside masks whose background is 0."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import napari_segjury as sj
from napari_segjury.cli.app import app
from tests.shared import compute_dice
from tests.studies.datasets import make_disc_sample

IMAGE, INSTANCES = make_disc_sample(0)
GROUND_TRUTH, SHIFTED = INSTANCES > 0, np.roll(INSTANCES > 0, 1, axis=0)
MASKS = {
    "ilastik": SHIFTED + np.uint8(1),
    "zero_one": SHIFTED * np.uint8(1),
    "white": SHIFTED * np.uint8(255),
    "instances": np.roll(INSTANCES, 1, axis=0),
    "empty_ilastik": np.ones(SHIFTED.shape, np.uint8),
}
EXPECTED_DICE = pytest.approx([compute_dice(GROUND_TRUTH, SHIFTED)] * 4 + [0])
GROUND_TRUTHS = [
    GROUND_TRUTH * np.uint8(1),
    GROUND_TRUTH * np.uint8(255),
    GROUND_TRUTH + np.uint8(1),
    INSTANCES,
]


@pytest.mark.parametrize("ground_truth", GROUND_TRUTHS)
def test_compare(ground_truth):
    assert sj.compare(ground_truth, MASKS, background=1, indices="DC")["DC"].tolist() == EXPECTED_DICE


@pytest.mark.parametrize("ground_truth", GROUND_TRUTHS)
def test_study(ground_truth):
    others = {name: [mask] for name, mask in MASKS.items()}
    study = sj.study([IMAGE], [ground_truth], methods=[], others=others, background=1)
    assert study.scores["DC"].droplevel("image")[list(MASKS)].tolist() == EXPECTED_DICE


@pytest.mark.parametrize(
    ("index", "flag"),
    [(0, "--background"), (1, "--background"), (2, "--background"), (3, "--mask-background")],
)
def test_command_line(tmp_path, index, flag):
    paths = [tmp_path / f"{name}.tif" for name in ("truth", *MASKS)]
    for path, mask in zip(paths, (GROUND_TRUTHS[index], *MASKS.values()), strict=True):
        sj.write_mask(mask, path)
    CliRunner().invoke(app, ["compare", *map(str, paths), flag, "1", "-o", str(tmp_path / "scores.csv")])
    assert (
        pd.read_csv(tmp_path / "scores.csv", index_col="method")["DC"][list(MASKS)].tolist() == EXPECTED_DICE
    )


def test_inverted_masks_are_still_inverted():
    scores = sj.compare(1 - GROUND_TRUTHS[0], 1 - MASKS["zero_one"], background=1, indices="DC")
    assert scores["DC"].item() == pytest.approx(compute_dice(GROUND_TRUTH, SHIFTED))


def test_classes_numbered_from_one_are_not_matched_with_classes_from_zero():
    with pytest.raises(sj.InputError, match="numbers its classes from 1"):
        sj.compare(GROUND_TRUTHS[0], MASKS["ilastik"], mode="classes")


@pytest.mark.parametrize("ground_truth", GROUND_TRUTHS)
def test_empty_export_alone_inverts_nothing(ground_truth):
    masks = {"empty": MASKS["empty_ilastik"], "exact": GROUND_TRUTHS[0]}
    scores = sj.compare(ground_truth, masks, background=1, indices=["DC", "HD"])
    expected = sj.compare(GROUND_TRUTH, np.zeros_like(GROUND_TRUTH), indices=["HD"])["HD"].item()
    assert scores["HD"]["empty"] == expected
    assert scores["DC"].tolist() == [0, 1]


def test_empty_inverted_mask_is_not_an_export():
    masks = {"empty": MASKS["empty_ilastik"], "shifted": 1 - MASKS["zero_one"]}
    scores = sj.compare(1 - GROUND_TRUTHS[0], masks, background=1, indices="DC")
    assert scores["DC"].tolist() == pytest.approx([0, compute_dice(GROUND_TRUTH, SHIFTED)])
