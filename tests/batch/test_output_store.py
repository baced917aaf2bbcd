"""Resuming, overwriting and locking, through `apply_recipe` and the command."""

import os
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
import tifffile
from typer.testing import CliRunner

import napari_segjury as sj
from napari_segjury.batch import output_store
from napari_segjury.cli.app import app
from tests.batch.datasets import write_images, write_recipe
from tests.io.slides import generated
from tests.recipe.cells import make_cells

KILLED_RUN_SCRIPT = """
import os, sys, napari_segjury as sj
sj.apply_recipe(*sys.argv[1:], progress=lambda done_count, _: done_count == 5 and os.kill(os.getpid(), 9))
"""


@pytest.fixture
def inputs(tmp_path):
    return write_images(tmp_path / "images", "abcd")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path / "recipe.json")


@pytest.fixture
def other_recipe(tmp_path):
    return write_recipe(tmp_path / "fixed.json", "FIXED", step_options={"parameters": {"level": 300}})


def run_until_interrupt(*arguments, finished_count=2, **options):
    def raise_interrupt(done_count, _):
        if done_count == finished_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sj.apply_recipe(*arguments, workers=1, progress=raise_interrupt, **options)


def read_files(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in sorted(directory.iterdir())}


def get_mask_versions(directory):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in directory.glob("*_mask.tif")}


def test_apply_resumes_after_interrupt(tmp_path, recipe, output):
    inputs = write_images(tmp_path / "images", range(20))
    run_until_interrupt(recipe, inputs, output, finished_count=10)
    assert len(sj.apply_recipe(recipe, inputs, output).measurements) == 20


@pytest.mark.parametrize("overwrite", [False, True])
def test_resumed_run_equals_uninterrupted_run(tmp_path, inputs, output, overwrite):
    recipe = write_recipe(tmp_path / "recipe.json", instances={})
    tifffile.imwrite(inputs / "a.tif", np.stack([make_cells(seed)[0] / np.float32(7) for seed in range(2)]))
    options = {"formats": ["geojson"], "overwrite": overwrite}
    expected = sj.apply_recipe(recipe, inputs, tmp_path / "expected", **options)
    run_until_interrupt(recipe, inputs, output, finished_count=1, **options)
    run_until_interrupt(recipe, inputs, output, finished_count=3, **options)
    versions = get_mask_versions(output)
    batch = sj.apply_recipe(recipe, inputs, output, **options)
    assert len(versions) == 3
    assert versions.items() <= get_mask_versions(output).items()
    assert read_files(output) == read_files(tmp_path / "expected")
    pd.testing.assert_frame_equal(batch.measurements, expected.measurements)
    assert batch.flagged == expected.flagged
    with pytest.raises(sj.InputError, match="overwrite="):
        sj.apply_recipe(recipe, inputs, output, formats=["geojson"])


def test_command_resumes_after_kill(tmp_path, recipe, output):
    inputs = write_images(tmp_path / "images", range(12))
    subprocess.run([sys.executable, "-c", KILLED_RUN_SCRIPT, recipe, inputs, output], check=False)
    versions = get_mask_versions(output)
    assert len(versions) == 5
    assert not (output / "measurements.csv").exists()
    assert CliRunner().invoke(app, ["apply", str(recipe), str(inputs), "-o", str(output)]).exit_code == 0
    assert versions.items() <= get_mask_versions(output).items()
    sj.apply_recipe(recipe, inputs, tmp_path / "expected")
    assert read_files(output) == read_files(tmp_path / "expected")


def test_lock_file_of_killed_process_does_not_block_image(tmp_path, output):
    inputs = write_images(tmp_path / "images", ["a"])
    tifffile.imwrite(inputs / "a.tif", make_cells(0, shape=(2048, 2048), count=9000, radius=5)[0])
    recipe = write_recipe(tmp_path / "recipe.json", instances={"depth": 0.1})
    command = [
        sys.executable,
        "-m",
        "napari_segjury",
        "apply",
        recipe,
        inputs,
        "-o",
        output,
        "--format",
        "roi",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        while not any(output.glob(".*.partial")) and process.poll() is None:
            time.sleep(0.002)
        process.kill()
    assert not (output / "a_mask.tif").exists()
    assert sj.apply_recipe(recipe, inputs, output).failures == {}
    assert not list(output.glob(".*"))


def test_finished_slide_is_not_segmented_again(tmp_path, recipe, output):
    paths = [generated.write_tiff(tmp_path / f"{seed}.tif", make_cells(seed)[0]) for seed in range(2)]
    run_until_interrupt(recipe, paths, output, finished_count=50)
    ((name, version),) = get_mask_versions(output).items()
    assert sj.apply_recipe(recipe, paths, output).measurements.object_count.tolist() == [12, 12]
    assert get_mask_versions(output)[name] == version


def test_changed_input_and_deleted_mask_are_redone(inputs, recipe, output):
    run_until_interrupt(recipe, inputs, output)
    status = (inputs / "a.tif").stat()
    tifffile.imwrite(inputs / "a.tif", make_cells(0, count=3)[0])
    os.utime(inputs / "a.tif", ns=(status.st_atime_ns, status.st_mtime_ns + (os.name == "nt") * 10**9))
    (output / "b_mask.tif").unlink()
    assert sj.apply_recipe(recipe, inputs, output).measurements.object_count.tolist() == [3, 12, 12, 12]
    assert len(get_mask_versions(output)) == 4


@pytest.mark.parametrize("change", ["recipe", "formats", "stack_axis", "release"])
def test_changed_settings_do_not_resume(inputs, recipe, other_recipe, output, monkeypatch, change):
    run_until_interrupt(recipe, inputs, output)
    options = {"formats": {"formats": ["png"]}, "stack_axis": {"stack_axis": "Z"}}.get(change, {})
    with monkeypatch.context() as patch:
        if change == "release":
            patch.setattr(output_store, "get_release", lambda: "99")
        with pytest.raises(sj.InputError, match=r"interrupted run with another recipe.*overwrite="):
            sj.apply_recipe(other_recipe if change == "recipe" else recipe, inputs, output, **options)
    assert "finished 2 of" in sj.apply_recipe(recipe, inputs, output).notes[-1]


@pytest.mark.parametrize("name", ["a_mask.tif", "d_mask.tif"], ids=["edited", "foreign"])
def test_resuming_does_not_replace_a_users_file(inputs, recipe, output, name):
    run_until_interrupt(recipe, inputs, output)
    (output / name).write_bytes(b"corrected")
    with pytest.raises(sj.InputError, match=f"{name} already exists"):
        sj.apply_recipe(recipe, inputs, output)
    assert (output / name).read_bytes() == b"corrected"


def test_truncated_journal_loses_only_its_last_record(inputs, recipe, output):
    run_until_interrupt(recipe, inputs, output)
    (journal,) = output.glob(".*/journal.jsonl")
    journal.write_bytes(journal.read_bytes()[:-100])
    (output / "b_mask.tif").unlink()  # a mask is published after its record
    batch = sj.apply_recipe(recipe, inputs, output)
    assert (len(batch.measurements), "finished 1 of" in batch.notes[-1]) == (4, True)


def test_run_into_its_input_directory_resumes(inputs, recipe):
    run_until_interrupt(recipe, inputs, inputs)
    assert sj.apply_recipe(recipe, inputs, inputs).measurements.image.tolist() == list("abcd")


def test_overwrite_leaves_no_stale_outputs(inputs, recipe, other_recipe, output):
    sj.apply_recipe(recipe, inputs, output, formats=["geojson"])
    (inputs / "b.tif").write_bytes(b"damaged")
    (inputs / "c.tif").unlink()
    sj.apply_recipe(other_recipe, inputs, output, overwrite=True)
    assert list(read_files(output)) == ["a_mask.tif", "contact_sheet.html", "d_mask.tif", "measurements.csv"]


def test_overwrite_keeps_files_that_it_did_not_write(inputs, recipe, other_recipe, output):
    sj.apply_recipe(recipe, inputs, output)
    user_files = dict.fromkeys(["a_mask.png", "b_mask.tif", "measurements_2.csv", "notes.txt"], b"user")
    for name, content in user_files.items():
        (output / name).write_bytes(content)
    sj.apply_recipe(other_recipe, inputs / "a.tif", output, overwrite=True)
    assert user_files.items() <= read_files(output).items()
    assert sorted(get_mask_versions(output)) == ["a_mask.tif", "b_mask.tif"]


def test_overwrite_keeps_other_masks_until_the_recipe_changes(inputs, recipe, other_recipe, output):
    for stem in "abc":
        sj.apply_recipe(recipe, inputs / f"{stem}.tif", output, overwrite=True)
    assert len(get_mask_versions(output)) == 3
    sj.apply_recipe(other_recipe, inputs / "d.tif", output, overwrite=True)
    assert list(get_mask_versions(output)) == ["d_mask.tif"]


def test_overwrite_with_a_missing_input_deletes_nothing(inputs, recipe, other_recipe, output):
    sj.apply_recipe(recipe, inputs, output)
    expected = read_files(output)
    assert sj.apply_recipe(other_recipe, inputs / "missing.tif", output, overwrite=True).failures
    assert read_files(output) == expected


@pytest.mark.parametrize("is_finished", [True, False])
def test_interrupted_overwrite_shows_no_earlier_output(
    tmp_path, inputs, recipe, other_recipe, output, is_finished
):
    (sj.apply_recipe if is_finished else run_until_interrupt)(recipe, inputs, output, formats=["png"])
    run_until_interrupt(other_recipe, inputs, output, finished_count=1, overwrite=True)
    assert [name for name in read_files(output) if not name.startswith(".")] == ["a_mask.tif"]
    sj.apply_recipe(other_recipe, inputs, output, overwrite=True)
    sj.apply_recipe(other_recipe, inputs, tmp_path / "expected")
    assert read_files(output) == read_files(tmp_path / "expected")


def test_overwrite_deletes_frozen_recipe_unless_it_is_applied(inputs, recipe, output):
    arguments = ["apply", recipe, inputs, "-o", output, "--freeze-on", inputs / "a.tif"]
    assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0
    sj.apply_recipe(output / "frozen_recipe.json", inputs, output, overwrite=True)
    assert (output / "frozen_recipe.json").exists()
    sj.apply_recipe(recipe, inputs, output, overwrite=True)
    assert not (output / "frozen_recipe.json").exists()
