import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from typer.testing import CliRunner

import napari_segjury as sj
from napari_segjury.cli.app import app
from napari_segjury.io.labels import write_mask
from tests.shared import DATA, needs_data


def make_square_mask(top, left, size=20):
    mask = np.zeros((50, 60), bool)
    mask[top : top + size, left : left + size] = True
    return mask


GROUND_TRUTH, NEAR_MASK, FAR_MASK = (
    make_square_mask(10, 10),
    make_square_mask(10, 12),
    make_square_mask(18, 18),
)


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, mask in {
        "truth.png": GROUND_TRUTH,
        "near.tif": NEAR_MASK,
        "far.png": FAR_MASK * 1,
        "blank.png": FAR_MASK * 0,
    }.items():
        write_mask(mask, name)


def run_compare(arguments):
    return CliRunner().invoke(app, ["compare", *arguments.split()], catch_exceptions=False)


def compute_score_table(arguments):
    result = run_compare(f"{arguments} -o scores.csv --overwrite")
    assert result.exit_code == 0, result.output
    return pd.read_csv("scores.csv", index_col=0)


def write_square_polygons(path, **squares):
    features = [
        {
            "type": "Feature",
            "properties": {"objectType": "annotation", "classification": {"name": name}},
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[x, y], [x + s, y], [x + s, y + s], [x, y + s], [x, y]]],
            },
        }
        for name, (y, x, s) in squares.items()
    ]
    Path(path).write_text(json.dumps(features), encoding="utf-8")


def test_csv_equals_the_api_score_table():
    expected = sj.compare(GROUND_TRUTH, {"far": FAR_MASK, "blank": FAR_MASK * 0, "near": NEAR_MASK})
    pd.testing.assert_frame_equal(compute_score_table("truth.png far.png blank.png near.tif"), expected)


def test_output_has_ranks_legend_and_warnings():
    lines = run_compare("truth.png blank.png far.png near.tif").stdout.splitlines()
    assert [line.split()[:2] for line in lines[1:4]] == [["1", "near"], ["2", "far"], ["3", "blank"]]
    assert "HAUSD  Hausdorff distance in px, lower is better" in lines
    assert "NMI, HAUSD, MASD of blank: The mask is empty." in lines


def test_invalid_files_are_reported_and_other_files_are_scored():
    Path("text.png").write_bytes(b"text")
    write_mask(NEAR_MASK[1:], "short.png")
    result = run_compare("truth.png text.png near.tif short.png missing.png -o scores.csv")
    errors = [line for line in result.stderr.splitlines() if line.startswith("Error")]
    assert result.exit_code == 1
    assert [
        name in line for name, line in zip(["text.png", "short.png", "missing.png"], errors, strict=True)
    ] == [True] * 3
    assert list(pd.read_csv("scores.csv")["method"]) == ["near"]
    assert run_compare("truth.png text.png -o none.csv").exit_code == 1
    assert not Path("none.csv").exists()


def test_duplicate_stems_and_directories_get_unique_names():
    for name, mask in {
        "a/m.png": NEAR_MASK,
        "b/m.png": FAR_MASK,
        "b/m.tif": GROUND_TRUTH,
        "b/=1+1.png": NEAR_MASK,
    }.items():
        write_mask(mask, name)
    assert compute_score_table("truth.png a/m.png b")["DC"].to_dict() == {
        "a/m": 0.9,
        "'=1+1": 0.9,
        "b/m.png": 0.36,
        "b/m.tif": 1,
    }
    write_mask(GROUND_TRUTH, "objects/1.png")
    write_mask(make_square_mask(30, 10), "objects/2.png")
    assert compute_score_table("objects objects -i objects")["OBJECT_F1"].to_dict() == {"objects": 1}


def test_pixel_size():
    write_mask(GROUND_TRUTH, "sized.tif", spacing=(0.5, 0.25))
    for arguments in (
        "sized.tif near.tif",
        "truth.png near.tif --like sized.tif",
        "near.tif sized.tif",
        "truth.png near.tif --pixel-size 3,0.25",
    ):
        assert compute_score_table(arguments)["HAUSD"].item() == 0.5
        assert "Hausdorff distance in µm" in run_compare(arguments).stdout


def test_polygons_regions_and_targets():
    write_square_polygons("polygons.geojson", Tumour=(10, 10, 20), Stroma=(35, 35, 10))
    write_square_polygons("reordered.geojson", Stroma=(35, 35, 10), Necrosis=(0, 50, 5), Tumour=(10, 10, 20))
    write_mask(make_square_mask(0, 0, 33), "region.png")
    assert compute_score_table("polygons.geojson truth.png --like near.tif")["TPR"].item() == 0.8
    assert compute_score_table("polygons.geojson truth.png --region region.png")["DC"].item() == 1
    assert list(
        compute_score_table("polygons.geojson truth.png reordered.geojson --target Tumour")["DC"]
    ) == [1, 1]
    class_scores = compute_score_table(
        "polygons.geojson reordered.geojson --like near.tif --mode classes --background 0"
    )
    assert class_scores["DC"].tolist() == [1, 1, 0, 2 / 3]


def test_background_cutoff_and_class_options():
    write_mask(GROUND_TRUTH + 1, "ilastik.png")
    assert "--background" in run_compare("ilastik.png near.tif").stderr
    assert list(compute_score_table("ilastik.png near.tif ilastik.png --background 1")["DC"]) == [0.9, 1]
    assert compute_score_table("truth.png ilastik.png --mask-background 1")["DC"].item() == 1
    Image.fromarray(GROUND_TRUTH * np.uint8(255)).save("lossy.jpg")
    assert (
        "lossy.jpg has blended or noisy values and was cut at 128"
        in run_compare("truth.png lossy.jpg").stderr
    )
    Image.fromarray(np.float32(0.1 + 0.8 * NEAR_MASK)).save("probabilities.tif")
    assert "--mask-cutoff" in run_compare("truth.png probabilities.tif").stderr
    assert compute_score_table("truth.png probabilities.tif --mask-cutoff 0.5")["DC"].item() == 0.9
    write_mask(np.where(GROUND_TRUTH, 2, FAR_MASK), "classes.png")
    assert list(compute_score_table("classes.png near.tif classes.png --target 2")["DC"]) == [0.9, 1]
    assert list(compute_score_table("classes.png classes.png --mode classes")["class"]) == [
        "0",
        "1",
        "2",
        "mean",
    ]


def test_several_annotators():
    assert compute_score_table("truth.png near.tif --truth near.tif")["DC"].item() == 0.95
    lines = run_compare("truth.png near.tif far.png --truth near.tif -i DC").stdout.splitlines()
    assert lines[3].split() == ["(annotators)", "0.900"]


def test_inputs_and_earlier_results_are_protected():
    compute_score_table("truth.png near.tif")
    assert "--overwrite" in run_compare("truth.png near.tif -o scores.csv").stderr
    assert "never overwritten" in run_compare("truth.png near.tif -o near.tif --overwrite").stderr


@needs_data
def test_bsds_files():
    paths = [str(DATA / "bsds500" / directory / "2018.mat") for directory in ("masks", "segs")]
    result = CliRunner().invoke(app, ["compare", *paths, "--mode", "regions", "-i", "PRI,VI"])
    assert [line.split()[-4] for line in result.stdout.splitlines()[1:6]] == ["2018"] * 5
    assert "(annotators)" in result.stdout


def test_class_coded_ground_truth_has_one_object_per_connected_component():
    classes = make_square_mask(0, 0, 8) + make_square_mask(20, 0, 8) + 2 * make_square_mask(20, 20, 8)
    write_mask(classes, "classes.png")
    write_mask(classes != 0, "foreground.png")
    assert (
        compute_score_table("classes.png foreground.png --kind classes -i objects")["OBJECT_F1"].item() == 1
    )


def test_time_series_is_scored_per_frame():
    ground_truth = np.stack([GROUND_TRUTH, FAR_MASK, GROUND_TRUTH])
    tifffile.imwrite("series.tif", ground_truth * np.uint8(255), imagej=True, metadata={"axes": "TYX"})
    write_mask(np.stack([GROUND_TRUTH, np.roll(FAR_MASK, -7, axis=1), GROUND_TRUTH]), "stack.tif")
    scores = compute_score_table("series.tif stack.tif -i all").iloc[0]
    # The shifted square has IoU 13/27 with its own frame's, and is the only mismatch.
    assert (scores["OBJECT_F1"], scores["HAUSD"]) == pytest.approx((2 / 3, 7))
