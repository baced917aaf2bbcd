from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

import napari_segjury as sj
from napari_segjury.cli.app import app
from napari_segjury.methods.registry import clear_plugins


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pixels = sj.make_sample("nuclei", shape=(96, 128))[0].pixels
    tifffile.imwrite("núcleos.ome.tif", pixels, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5})
    return pixels


def run_command(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def test_masks_equal_the_api_masks_and_the_ranking_is_marked_as_a_guess(image):
    result = run_command("segment núcleos.ome.tif -o out")
    assert result.exit_code == 0
    assert "guess" in result.stdout
    masks = sj.segment_all(image)
    assert {path.name for path in Path("out").iterdir()} == {f"núcleos_{key}.tif" for key in masks}
    assert all(((sj.read_labels(f"out/núcleos_{key}.tif") > 0) == masks[key]).all() for key in masks)
    assert sj.read_image("out/núcleos_MS.tif").spacing == pytest.approx((0.5, 0.5))


def test_parameters_are_passed_to_the_methods_that_declare_them(image):
    command = "segment núcleos.ome.tif -m FIXED -m IMJ_LI --set level=90 --smooth 2 --foreground dark -o out"
    assert run_command(command).exit_code == 0
    expected = sj.segment(image, "FIXED", level=90, smooth=2, foreground="dark")
    assert ((tifffile.imread("out/núcleos_FIXED.tif") > 0) == expected).all()


@pytest.mark.parametrize(("name", "suffix"), [("roi", "zip"), ("PNG", "png"), ("geojson", "geojson")])
def test_masks_are_written_in_the_named_format(image, name, suffix):
    assert run_command(f"segment núcleos.ome.tif -m IMJ_LI --format {name} -o out").exit_code == 0
    labels = sj.read_labels(f"out/núcleos_IMJ_LI.{suffix}", like=image)
    assert np.array_equal(labels > 0, sj.segment(image, "IMJ_LI"))


def test_version_is_that_of_the_distribution():
    assert run_command("--version").stdout.split() == ["segjury", version("napari-segjury")]


def test_earlier_results_need_overwrite():
    command = "segment núcleos.ome.tif -m IMJ_LI -o out"
    assert [run_command(text).exit_code for text in (command, command, f"{command} --overwrite")] == [0, 1, 0]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("missing.tif", "missing.tif"),
        ("flat.tif", "flat.tif: no method gave a mask. The image is flat"),
        ("núcleos.ome.tif -m IMJ_OTZU", "IMJ_OTSU"),
        ("núcleos.ome.tif -m FIXED --set levl=3", "'level'"),
        ("núcleos.ome.tif --set level", "NAME=NUMBER"),
        ("núcleos.ome.tif --channel 2", "no channel 2"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(arguments, expected_text):
    tifffile.imwrite("flat.tif", np.zeros((9, 9), np.uint8))
    result = run_command(f"segment {arguments} -o out")
    assert result.exit_code == 1
    assert expected_text in result.stderr.splitlines()[-1]
    assert not Path("out").exists()


def test_listings_contain_every_key():
    assert set(sj.METHODS) <= set(run_command("methods").stdout.split())
    assert set(sj.INDICES) <= set(run_command("indices").stdout.split())
    assert "clusters" in run_command("methods KM_RGB").stdout


def test_demo_prints_a_ranking_and_writes_a_report():
    result = run_command("demo --sample nuclei --no-window -o demo")
    assert result.exit_code == 0
    assert "VOTE" in result.stdout
    assert "synthetic nuclei 1" in Path("demo/report.html").read_text(encoding="utf-8")


def test_error_names_the_flag_of_its_option():
    tifffile.imwrite("two.tif", np.ones((2, 9, 9), np.uint8), imagej=True, metadata={"axes": "CYX"})
    message = run_command("segment two.tif -o out").stderr
    assert "(--channel)" in message
    assert "channel=" not in message


def test_masks_of_a_time_series_keep_the_time_axis(image):
    tifffile.imwrite("series.tif", np.stack([image] * 2), imagej=True, metadata={"axes": "TYX"})
    assert run_command("segment series.tif -m IMJ_LI --split --volume -o out").exit_code == 0
    with tifffile.TiffFile("out/series_IMJ_LI.tif") as tiff:
        assert tiff.series[0].axes == "TYX"
        first_frame, second_frame = tiff.asarray()
    assert second_frame[second_frame > 0].min() > first_frame.max() > 0


def test_split_drops_objects_far_smaller_than_the_rest():
    pixels = np.tile(np.pad(np.full((20, 20), 200, np.uint8), 10), (2, 3))
    pixels[:3, :3] = 200
    tifffile.imwrite("squares.tif", pixels)
    assert run_command("segment squares.tif -m IMJ_OTSU --cleanup none --split -o out").exit_code == 0
    assert np.bincount(tifffile.imread("out/squares_IMJ_OTSU.tif").ravel())[1:].tolist() == [400] * 6


@pytest.mark.parametrize("key", ["1", "second"])
def test_image_option_selects_an_image_of_the_file(key):
    with tifffile.TiffWriter("wells.ome.tif", ome=True) as writer:
        for name, size in (("first", 10), ("second", 20)):
            writer.write(np.pad(np.full((size, size), 200, np.uint8), 10), metadata={"Name": name})
    assert run_command(f"segment wells.ome.tif --image {key} -m IMJ_OTSU -o out").exit_code == 0
    assert np.count_nonzero(tifffile.imread("out/wells_IMJ_OTSU.tif")) == 400


def test_registered_method_is_listed_and_gets_only_the_options_that_are_set(request):
    def select_corner(pixels, corner):
        mask = np.zeros(pixels.shape, bool)
        mask[0, {"left": 0, "right": -1}[corner]] = True
        return mask

    request.addfinalizer(clear_plugins)
    parameter = sj.Parameter("corner", "The pixel to select.", "left", choices=("left", "right"))
    sj.register_method("CORNER", select_corner, parameters=[parameter])
    assert "CORNER" in run_command("methods").stdout.split()
    assert run_command("segment núcleos.ome.tif -m CORNER --set corner=right -o out").exit_code == 0
    assert np.argwhere(sj.read_labels("out/núcleos_CORNER.tif")).tolist() == [[0, 127]]
    assert run_command("segment núcleos.ome.tif -m CORNER --cleanup light -o cleaned").exit_code == 0
    assert not sj.read_labels("cleaned/núcleos_CORNER.tif").any()
