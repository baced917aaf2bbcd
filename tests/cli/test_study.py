import base64
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import tifffile
from typer.testing import CliRunner

import napari_segjury as sj
from napari_segjury.cli.app import app
from tests.studies.datasets import make_disc_sample, write_disc_dataset


def run_study(*arguments):
    return CliRunner().invoke(app, ["study", *map(str, arguments)], catch_exceptions=False)


def test_study_of_directories_writes_report_and_recipe(tmp_path):
    images, masks = write_disc_dataset(tmp_path, 3)
    for directory in (images, masks):
        (directory / "s0.tif").rename(directory / "=1&'x.tif")
    (images / "s2.tif").write_bytes(b"II*\0")
    tifffile.imwrite(images / "unpaired.tif", make_disc_sample(5)[0])
    output, tool = tmp_path / "out", "<b>$工具$"
    command = (
        images,
        masks,
        "-o",
        output,
        "-m",
        "IMJ_OTSU",
        "-m",
        "IMJ_LI",
        "-m",
        "IMJ_MEAN",
        "--other",
        f"{tool}={masks}",
    )

    result = run_study(*command)

    assert result.exit_code == 1
    assert re.search(r"Error: s2 was left out.*s2\.tif", result.stderr)
    assert "unpaired.tif was left out" in result.stderr
    scores, ranking = pd.read_csv(output / "scores.csv"), pd.read_csv(output / "ranking.csv")
    assert list(scores.columns[:3]) == ["image", "method", "BHD"]
    assert set(scores["image"]) == {"'=1&'x", "s1"}
    assert list(ranking["method"]) == list(sj.rank(scores).index)
    assert ranking["method"][0] == tool
    assert sj.Recipe.load(output / "recipe.json").apply(make_disc_sample(7)[0]).dtype == np.bool_

    report = (output / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;$工具$" in report
    assert "<b>" not in report
    assert all(
        text in report for text in ("too few images", "unpaired.tif", "s2.tif", "Wilcoxon", "Worst image: ")
    )
    assert all(link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="([^"]*)"', report))
    figure = (output / "figures" / "ranking.svg").read_bytes()
    assert base64.b64encode(figure).decode() in report
    assert tool in ElementTree.fromstring(figure).itertext()

    assert "--overwrite" in run_study(*command).stderr
    (images / "s2.tif").unlink()
    resumed = run_study(*command, "--overwrite")
    assert resumed.exit_code == 0
    assert "2 of 2 images were already segmented" in resumed.stderr


def test_no_pairs_prints_one_line_with_names_from_both_directories(tmp_path):
    images, masks = write_disc_dataset(tmp_path, 1)
    (masks / "s0.tif").rename(masks / "unrelated.tif")
    result = run_study(images, masks, "-o", tmp_path / "out")
    assert result.exit_code == 1
    assert re.fullmatch(r"Error: .*s0\.tif.*unrelated\.tif.*\n", result.stderr)


def test_full_disk_leaves_no_partial_result(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    study = sj.study(*write_disc_dataset(tmp_path, 1), methods="IMJ_OTSU")
    monkeypatch.setattr(sj.Recipe, "save", raise_disk_full)
    with pytest.raises(ValueError, match=r"recipe\.json: No space left"):
        study.save(tmp_path / "out")
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]


def test_task_flag_selects_the_object_metrics_and_an_instance_recipe(tmp_path):
    result = run_study(
        *write_disc_dataset(tmp_path, 2), "-o", tmp_path / "out", "-m", "IMJ_OTSU", "--task", "instances"
    )
    assert result.exit_code == 0
    assert "OBJECT_F1" in pd.read_csv(tmp_path / "out" / "scores.csv")
    assert sj.Recipe.load(tmp_path / "out" / "recipe.json").output_task == "instances"
