import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

from napari_segjury.cli.app import app
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.recipe import Recipe
from napari_segjury.samples.synthetic import make_sample
from tests.learning.datasets import require_weights


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = make_sample("nuclei", shape=(96, 128))[0]
    tifffile.imwrite("treated.tif", image.pixels)
    tifffile.imwrite(
        "control.tif", np.random.default_rng(0).normal(25, 4, image.spatial_shape).astype(np.uint8)
    )
    Recipe.from_images(MethodSettings(method="IMJ_OTSU"), [image]).save("recipe.json")


def run_apply(arguments):
    return CliRunner().invoke(app, ["apply", *arguments.split()], catch_exceptions=False)


def test_invalid_file_sets_the_exit_code_and_other_files_are_processed(tmp_path):
    (tmp_path / "bad.tif").write_bytes(b"text")
    result = run_apply("recipe.json . -o out --format png --workers 2")
    assert result.exit_code == 1
    assert "Segmented 2 of 3, 1 flagged" in result.stdout
    assert [line for line in result.stderr.splitlines() if line.startswith("Error") and "bad.tif" in line]
    assert (tmp_path / "out/treated_mask.png").exists()


def test_freeze_on_applies_one_threshold_to_all_images():
    assert run_apply("recipe.json . -o out --freeze-on treated.tif").exit_code == 0
    assert tifffile.imread("out/treated_mask.tif").any()
    assert not tifffile.imread("out/control_mask.tif").any()
    assert Recipe.load("out/frozen_recipe.json").step.method == "FIXED"


def test_tissue_preset_is_selected_by_name():
    image, ground_truth = make_sample("tissue")
    tifffile.imwrite("section.tif", image.pixels)
    assert run_apply("tissue section.tif -o out").exit_code == 0
    assert np.mean((tifffile.imread("out/section_mask.tif") > 0) == ground_truth) > 0.95


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [("treated.tif recipe.json -o out", "not a recipe"), ("none.json . -o out", "none.json")],
)
def test_invalid_recipe_prints_one_line(arguments, expected_text):
    result = run_apply(arguments)
    assert result.exit_code == 1
    assert expected_text in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_process_that_loaded_torch_exits_without_leak_report():
    require_weights("dinov2")
    recipe_path = Path(__file__).parents[1] / "recipe" / "version_1_dino.json"
    command = [sys.executable, "-m", "napari_segjury", "apply", recipe_path, "treated.tif", "-o", "output"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "leaked" not in process.stderr
