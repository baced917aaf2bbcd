from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import napari_segjury as sj
from napari_segjury.cli.app import app
from napari_segjury.io.labels import write_mask
from tests.metrics.masks import make_blob_mask

MASKS = [make_blob_mask(np.random.default_rng(seed), (30, 40)) for seed in range(3)]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mask(MASKS[0], "a.png")
    write_mask(MASKS[1] * 1, "b.tif", spacing=(0.5, 0.5))
    write_mask(MASKS[2], "c.png")


def run_fuse(arguments):
    return CliRunner().invoke(app, ["fuse", *arguments.split()], catch_exceptions=False)


def test_vote_keeps_the_spacing_and_writes_the_agreement():
    assert run_fuse("a.png b.tif c.png -o vote.tif --agreement agree.tif").exit_code == 0
    vote_counts = np.sum(MASKS, axis=0)
    assert np.array_equal(sj.read_labels("vote.tif") != 0, vote_counts >= 2)
    assert np.array_equal(sj.read_image("agree.tif"), np.maximum(vote_counts, 3 - vote_counts))
    assert sj.read_image("vote.tif").spacing == (0.5, 0.5)


def test_staple():
    run_fuse("a.png b.tif c.png c.png -o out.png --method staple")
    assert np.array_equal(sj.read_labels("out.png") != 0, sj.fuse([*MASKS, MASKS[2]], method="staple"))


def test_every_invalid_mask_is_reported_and_nothing_is_written():
    write_mask(MASKS[0][1:], "short.png")
    result = run_fuse("a.png short.png missing.png -o vote.tif")
    assert result.exit_code == 1
    assert "short.png has shape (29, 40), not (30, 40)" in result.stderr
    assert "missing.png" in result.stderr
    assert not Path("vote.tif").exists()


def test_input_is_never_overwritten():
    assert "never overwritten" in run_fuse("a.png b.tif c.png -o a.png --overwrite").stderr


def test_background_option_applies_to_the_masks_that_use_that_value():
    write_mask(MASKS[0] + np.uint8(1), "from_one.png")
    for index, mask in enumerate(MASKS):
        write_mask(~mask, f"on_white{index}.png")
    run_fuse("from_one.png b.tif c.png --background 1 -o mixed.png")
    run_fuse("on_white0.png on_white1.png on_white2.png --background 255 -o white.png")
    assert np.array_equal(sj.read_labels("mixed.png") != 0, sj.fuse(MASKS))
    assert np.array_equal(sj.read_labels("white.png") != 0, sj.fuse(MASKS))
