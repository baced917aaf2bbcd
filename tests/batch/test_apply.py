import json
import os
import re
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import roifile
import tifffile
from PIL import Image
from scipy import ndimage
from skimage import measure

import napari_segjury as sj
from napari_segjury.batch.apply import apply_recipe
from napari_segjury.batch.measurements import get_axis_names
from napari_segjury.batch.tasks import make_unique_stems
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.recipe import Recipe
from napari_segjury.recipe.tasks import InstanceSplitting
from napari_segjury.samples.synthetic import make_sample
from tests.batch.datasets import fit_recipe, write_recipe
from tests.recipe.cells import make_cells

OTSU = Recipe(step=MethodSettings(method="IMJ_OTSU"))
NUCLEI = [make_sample("nuclei", shape=(96, 128), seed=seed)[0] for seed in range(4)]


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "in").mkdir()
    for index, image in enumerate(NUCLEI):
        metadata = {"unit": "um"}
        tifffile.imwrite(
            tmp_path / f"in/n{index}.tif", image.pixels, imagej=True, resolution=(2, 2), metadata=metadata
        )
    return tmp_path / "in"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_masks_and_measurements_match_reference(input_directory, output_directory):
    rgb = make_sample("tissue", shape=(96, 128))[0].pixels
    Image.fromarray(rgb).save(input_directory / "tissue.png")
    progress_calls = []
    batch = apply_recipe(
        OTSU, input_directory, output_directory, progress=lambda *arguments: progress_calls.append(arguments)
    )
    assert progress_calls == [(done, 5) for done in range(1, 6)]
    assert not batch.failures
    table = pd.read_csv(output_directory / "measurements.csv", index_col="image")
    assert list(table.index) == ["n0", "n1", "n2", "n3", "tissue"]
    for name, image in zip(table.index, NUCLEI, strict=False):
        mask, row = OTSU.apply(image), table.loc[name]
        np.testing.assert_array_equal(tifffile.imread(output_directory / f"{name}_mask.tif") > 0, mask)
        assert (row.area_px, row.area_um2) == (mask.sum(), mask.sum() / 4)
        assert (row.object_count, row.total_intensity) == (
            measure.label(mask).max(),
            image.pixels[mask].sum(),
        )
        assert (row.area_fraction, row.mean_intensity) == pytest.approx(
            (mask.mean(), image.pixels[mask].mean())
        )
    assert sj.read_image(output_directory / "n0_mask.tif").spacing == (0.5, 0.5)
    assert np.isnan(table.area_um2["tissue"])
    assert table.total_intensity_blue["tissue"] == rgb[OTSU.apply(rgb), 2].sum()


def test_object_table_matches_regionprops(input_directory, output_directory):
    apply_recipe(OTSU.replace(instances=InstanceSplitting()), input_directory, output_directory)
    table = pd.read_csv(output_directory / "objects.csv").query("image == 'n2'")
    labels = tifffile.imread(output_directory / "n2_mask.tif")
    expected = measure.regionprops_table(
        labels, NUCLEI[2].pixels, ["label", "centroid", "area", "intensity_mean"]
    )
    actual = table[["label", "centre_y_px", "centre_x_px", "area_px", "mean_intensity"]]
    np.testing.assert_allclose(actual, pd.DataFrame(expected))
    assert pd.read_csv(output_directory / "measurements.csv").object_count[2] == labels.max() > 10


def test_multichannel_z_stack_is_measured_as_volume(tmp_path, output_directory):
    stack = np.full((3, 2, 40, 50), 100, np.uint16)
    stack[:, 0], stack[:, 1, 10:20, 10:30] = 7, 3000
    metadata = {"axes": "ZCYX", "unit": "um", "spacing": 2}
    tifffile.imwrite(tmp_path / "z.tif", stack, imagej=True, resolution=(2, 2), metadata=metadata)
    recipe = Recipe(step=MethodSettings.from_options("IMJ_OTSU", channel=1))
    row = apply_recipe(recipe, tmp_path / "z.tif", output_directory).measurements.iloc[0]
    assert (row.volume_um3, row.object_count) == (300, 1)
    assert (row["mean_intensity_channel 0"], row["mean_intensity_channel 1"]) == (7, 3000)
    assert pd.read_csv(output_directory / "planes.csv").area_um2.tolist() == [50] * 3
    np.testing.assert_array_equal(tifffile.imread(output_directory / "z_mask.tif") > 0, stack[:, 1] > 100)


def test_other_formats_contain_same_mask(input_directory, output_directory):
    apply_recipe(OTSU, input_directory / "n0.tif", output_directory, formats=["png", "geojson", "roi"])
    for suffix in ("png", "geojson", "zip"):
        labels = sj.read_labels(output_directory / f"n0_mask.{suffix}", like=NUCLEI[0])
        np.testing.assert_array_equal(labels != 0, OTSU.apply(NUCLEI[0]))
    with pytest.raises(sj.InputError, match="geojson"):
        apply_recipe(OTSU, input_directory, output_directory, formats=["json"])


def test_flagged_images_come_first_and_names_are_escaped(input_directory, output_directory):
    tifffile.imwrite(input_directory / "z dim & =µ.tif", NUCLEI[0].pixels // 5)
    tifffile.imwrite(input_directory / "=1+1.tif", NUCLEI[0].pixels)
    batch = apply_recipe(Recipe.from_images(OTSU.step, NUCLEI), input_directory, output_directory)
    assert list(batch.flagged) == ["z dim & =µ"]
    captions = re.findall("<b>(.*?)</b>", batch.contact_sheet.read_text(encoding="utf-8"))
    assert captions == ["z dim &amp; =µ", "=1+1", "n0", "n1", "n2", "n3"]
    assert pd.read_csv(output_directory / "measurements.csv").image[0] == "'=1+1"


def test_invalid_files_do_not_stop_batch(input_directory, output_directory):
    (input_directory / "empty.png").touch()
    (input_directory / "cut.tif").write_bytes((input_directory / "n0.tif").read_bytes()[:3000])
    tifffile.imwrite(input_directory / "flat.tif", np.zeros((20, 20), np.uint8))
    batch = apply_recipe(OTSU, [input_directory, input_directory / "missing.tif"], output_directory)
    assert [path.name for path in batch.failures] == ["cut.tif", "empty.png", "flat.tif", "missing.tif"]
    assert all(path.name in message for path, message in batch.failures.items())
    assert list_file_names(output_directory) == [
        "contact_sheet.html",
        "measurements.csv",
        *(f"n{index}_mask.tif" for index in range(4)),
    ]


def test_duplicate_stems_get_distinct_outputs(input_directory, output_directory):
    Image.fromarray(NUCLEI[1].pixels).save(input_directory / "n0.png")
    batch = apply_recipe(OTSU, [input_directory, input_directory / "../in/n1.tif"], output_directory)
    assert batch.measurements.image.tolist() == ["n0_png", "n0_tif", "n1", "n2", "n3"]
    np.testing.assert_array_equal(
        tifffile.imread(output_directory / "n0_png_mask.tif") > 0, OTSU.apply(NUCLEI[1])
    )
    assert make_unique_stems([Path("day1/a.tif"), Path("day2/A.tif")]) == ["day1_a", "day2_A"]
    assert make_unique_stems([Path("x/raw/a.tif"), Path("y/raw/a.tif")]) == ["a_1", "a_2"]


def test_existing_outputs_require_overwrite(input_directory):
    apply_recipe(OTSU, input_directory / "n0.tif", input_directory)
    original_contents = {path: path.read_bytes() for path in input_directory.iterdir()}
    with pytest.raises(sj.InputError, match="overwrite="):
        apply_recipe(OTSU, input_directory / "n1.tif", input_directory)
    with pytest.raises(sj.InputError, match="is an input"):
        apply_recipe(OTSU, input_directory, input_directory, overwrite=True)
    assert {path: path.read_bytes() for path in input_directory.iterdir()} == original_contents
    assert not apply_recipe(OTSU, input_directory / "n0.tif", input_directory, overwrite=True).failures


def test_overwrite_removes_stale_tables(input_directory, output_directory):
    apply_recipe(OTSU.replace(instances=InstanceSplitting()), input_directory, output_directory)
    assert "objects.csv" in list_file_names(output_directory)
    apply_recipe(OTSU, input_directory, output_directory, overwrite=True)
    assert "objects.csv" not in list_file_names(output_directory)


def test_roi_count_equals_object_count(tmp_path, output_directory):
    tifffile.imwrite(tmp_path / "a.tif", np.pad(np.kron(np.eye(3), np.full((9, 9), 200)), 4).astype(np.uint8))
    row = apply_recipe(OTSU, tmp_path / "a.tif", output_directory, formats=["roi"]).measurements.iloc[0]
    assert len(roifile.roiread(output_directory / "a_mask.zip")) == row.object_count == 1


def test_peak_memory_is_independent_of_image_count(tmp_path):
    pixels = make_sample("nuclei")[0].pixels
    for index in range(45):
        tifffile.imwrite(tmp_path / f"{index}.tif", pixels)
    files, peaks = sorted(tmp_path.glob("*.tif")), []
    for count in (1, 5, 45):
        tracemalloc.start()
        apply_recipe(OTSU, files[:count], tmp_path / f"out{count}", workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 40 * pixels.nbytes / 10


def test_time_series_is_split_counted_and_written_per_frame(tmp_path, output_directory):
    series = np.full((5, 32, 32), 20, np.uint8)
    series[:, 8:16, 8:16] = 200
    tifffile.imwrite(tmp_path / "series.tif", series, imagej=True, metadata={"axes": "TYX"})
    recipe = Recipe(step=OTSU.step.replace(volume=True), instances=InstanceSplitting())
    batch = apply_recipe(recipe, tmp_path / "series.tif", output_directory, formats=["geojson"])
    assert batch.measurements.object_count.item() == 5
    with tifffile.TiffFile(output_directory / "series_mask.tif") as tiff:
        assert tiff.series[0].axes == "TYX"
    objects, planes = (pd.read_csv(output_directory / f"{name}.csv") for name in ("objects", "planes"))
    assert objects.centre_t_px.tolist() == planes.t.tolist() == list(range(5))
    assert "centre_z_px" not in objects
    features = json.loads((output_directory / "series_mask.geojson").read_bytes())["features"]
    assert [feature["geometry"].get("plane", {"t": 0})["t"] for feature in features] == list(range(5))


@pytest.mark.parametrize(
    ("axes", "expected"), [("QYX", "z y x"), ("QQYX", "t z y x"), ("TQYX", "t z y x"), ("QTYX", "q0 t y x")]
)
def test_axis_names_are_unique_and_time_is_t(axes, expected):
    assert get_axis_names(axes) == expected.split()


def test_flags_are_in_measurements_table(tmp_path, output_directory):
    tifffile.imwrite(tmp_path / "blurred.tif", ndimage.gaussian_filter(make_cells(9)[0], 6) * 20)
    batch = apply_recipe(fit_recipe("IMJ_OTSU"), tmp_path / "blurred.tif", output_directory)
    assert pd.read_csv(output_directory / "measurements.csv")["warnings"][0] == batch.flagged["blurred"]


@pytest.mark.parametrize("missing_value", [np.nan, np.inf])
def test_nan_in_measured_channel_is_ignored(tmp_path, output_directory, missing_value):
    image, labels = make_cells(0)
    pixels = np.stack([image, image]).astype(np.float32)
    pixels[(1, *np.argwhere(labels)[150])] = missing_value
    pixels[1][ndimage.binary_dilation(labels == labels[labels > 0][-1], iterations=3)] = missing_value
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels, metadata={"axes": "CYX"})
    recipe = write_recipe(
        tmp_path / "recipe.json", step_options={"preparation": {"channel": 0}}, instances={}
    )
    row = apply_recipe(recipe, tmp_path / "a.ome.tif", output_directory).measurements.iloc[0]
    assert row["mean_intensity_channel 1"] == pytest.approx(row["mean_intensity_channel 0"], rel=0.01)
    instances, objects = (
        tifffile.imread(output_directory / "a_mask.tif"),
        pd.read_csv(output_directory / "objects.csv"),
    )
    values = pd.Series(np.where(np.isfinite(pixels[1]), pixels[1], np.nan)[instances > 0], dtype=float)
    groups = values.groupby(instances[instances > 0])
    np.testing.assert_allclose(objects["mean_intensity_channel 1"], groups.mean())
    np.testing.assert_allclose(objects["total_intensity_channel 1"], groups.sum(min_count=1))
    assert objects["total_intensity_channel 1"].isna().sum() == 1


@pytest.mark.parametrize("instances", [None, InstanceSplitting()], ids=["binary", "instances"])
@pytest.mark.parametrize(
    ("file_axes", "recipe_axis", "option", "expected_count"),
    [
        ("ZYX", None, None, 2),
        ("ZYX", None, "T", 2),
        ("QYX", None, None, None),
        ("QYX", None, "z", 2),
        ("QYX", "Z", None, 2),
        ("QYX", "Z", "T", 10),
    ],
)
def test_stack_count_follows_axis_type(
    tmp_path, input_directory, output_directory, instances, file_axes, recipe_axis, option, expected_count
):
    stack = np.stack([make_cells(0, shape=(96, 96), count=2)[0]] * 5)
    tifffile.imwrite(tmp_path / "stack.tif", stack, metadata={"axes": file_axes})
    recipe = OTSU.replace(instances=instances, stack_axis=recipe_axis)
    paths = [tmp_path / "stack.tif", input_directory / "n0.tif"]
    batch = apply_recipe(recipe, paths, output_directory, stack_axis=option)
    table = pd.read_csv(output_directory / "measurements.csv", dtype=str, keep_default_na=False)
    assert table.object_count[0] == str(expected_count or "")
    assert table.object_count[1].isdigit()
    assert (
        ("stack axis" in table.warnings[0])
        == np.isnan(batch.measurements.object_count[0])
        == (not expected_count)
    )
    assert pd.read_csv(output_directory / "planes.csv").object_count.tolist() == [2] * 5


def test_each_image_of_a_file_has_its_own_row_and_mask(tmp_path, output_directory):
    with tifffile.TiffWriter(tmp_path / "plate.ome.tif", ome=True) as writer:
        for count, name in enumerate(["label", "A/1", "A:1", "../B 2"], start=1):
            writer.write(make_cells(count, count=count)[0], metadata={"Name": name})
    tifffile.imwrite(tmp_path / "plate_A_1.tif", make_cells(0, count=7)[0])
    table = apply_recipe(OTSU, tmp_path, output_directory).measurements
    expected = {"plate_A_1_2": 2, "plate_A_1_3": 3, "plate_.._B_2": 4, "plate_A_1": 7}
    assert dict(zip(table.image, table.object_count, strict=True)) == expected
    for name, count in expected.items():
        assert measure.label(tifffile.imread(output_directory / f"{name}_mask.tif")).max() == count


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems reject these file names.")
def test_bad_name_fails_only_its_file(input_directory, output_directory):
    for name in ("x" * 250, os.fsdecode(b"caf\xe9"), "line\nbreak", "directory"):
        (input_directory / f"{name}.tif").write_bytes((input_directory / "n0.tif").read_bytes())
    (output_directory / "directory_mask.tif").mkdir(parents=True)
    batch = apply_recipe(OTSU, [input_directory, "null\0.tif"], output_directory, overwrite=True)
    assert [path.stem for path in batch.failures] == ["directory", "x" * 250, "null\0"]
    assert len(pd.read_csv(output_directory / "measurements.csv")) == 6


def test_stems_are_unique_when_every_naming_rule_collides():
    paths = [Path(f"{root}/raw/{index}.tif") for index in range(5000) for root in "xy"]
    paths += [Path("0_1.tif"), Path("caf\u00e9.tif"), Path("cafe\u0301.png")]
    stems = make_unique_stems(paths)
    assert len(set(stems)) == len(paths)
    assert stems[-3:] == ["0_1", "caf\u00e9_tif", "cafe\u0301_png"]


def test_ome_image_that_spans_files_has_one_row(tmp_path, output_directory):
    planes = "".join(
        f'<TiffData FirstZ="{index}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="z{index}.ome.tif">urn:uuid:{index}</UUID></TiffData>'
        for index in range(3)
    )
    (tmp_path / "set").mkdir()
    for index in range(3):
        description = (
            f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{index}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" '
            'Type="uint8" SizeX="64" SizeY="64" SizeZ="3" SizeC="1" SizeT="1">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{planes}</Pixels></Image></OME>'
        )
        pixels = np.pad(np.full((20, 20), 200, np.uint8), 22)
        tifffile.imwrite(
            tmp_path / "set" / f"z{index}.ome.tif", pixels, description=description, metadata=None
        )
    recipe = sj.Recipe(step={"kind": "method", "method": "IMJ_OTSU"})
    batch = sj.apply_recipe(recipe, tmp_path / "set", output_directory)
    assert batch.measurements[["image", "area_px", "object_count"]].to_numpy().tolist() == [["z0", 1200, 1]]
    assert not batch.failures
