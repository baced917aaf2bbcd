"""Invalid files and system errors give one clear error and lose no data, in the API and the CLI."""

import errno
import json
import os
import signal
import struct
import tracemalloc
import zipfile
import zlib
from pathlib import Path
from threading import Event

import imagecodecs
import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from PIL import Image
from typer.testing import CliRunner

import napari_segjury as sj
from napari_segjury._utils.parallel import Cancelled, cancellation_scope
from napari_segjury.batch import apply, results
from napari_segjury.cli.app import app
from napari_segjury.methods.settings import MethodSettings
from tests.io.slides import generated

OTSU = sj.Recipe(step=MethodSettings(method="IMJ_OTSU"))
MASK = np.pad(np.ones((20, 30), bool), 10)
PIXELS = (150 * MASK + np.random.default_rng(0).integers(0, 50, MASK.shape)).astype(np.uint8)
IMAGE_NAMES = ["a.tif", "a.png", "a.jpg", "a.bmp"]
CONTOUR_NAMES = ["a.geojson", "a.zip", "a.roi"]


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("good.tif", "other.tif"):
        tifffile.imwrite(name, PIXELS)
    sj.write_mask(MASK, "mask.png")
    OTSU.save("recipe.json")


def run_failing_command(command):
    """Run ``command``, assert that it fails, and return its single error line."""
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    (error,) = [item for item in result.stderr.splitlines() if item.startswith("Error")]
    assert result.exit_code == 1
    return error


def list_outputs():
    return sorted(path.name for path in Path("out").glob("*"))


def write_example_file(name):
    if name in IMAGE_NAMES:
        Image.fromarray(PIXELS).save(name)
    elif name == "a.roi":
        with zipfile.ZipFile(write_example_file("a.zip")) as archive:
            Path(name).write_bytes(archive.read(archive.namelist()[0]))
    else:
        sj.write_mask(MASK, name)
    return Path(name)


def assert_rejected(name, message=""):
    with pytest.raises(sj.InputError, match=f"{name}.*{message}"):
        sj.read_labels(name, like=MASK)
    assert name in run_failing_command(f"compare mask.png {name}")
    if name not in CONTOUR_NAMES:
        assert name in run_failing_command(f"segment {name} -m IMJ_OTSU -o out")
        assert name in run_failing_command(f"apply recipe.json {name} good.tif -o out")
        assert list_outputs() == ["contact_sheet.html", "good_mask.tif", "measurements.csv"]


@pytest.mark.parametrize("name", IMAGE_NAMES + CONTOUR_NAMES)
@pytest.mark.parametrize("fraction", [0, 0.6])
def test_empty_or_truncated_file_is_rejected(name, fraction):
    content = write_example_file(name).read_bytes()
    Path(name).write_bytes(content[: int(fraction * len(content))])
    assert_rejected(name, "truncated" if fraction else "empty")


@pytest.mark.parametrize("part", ["zarr.json", "0/zarr.json", "0/c/0/0/0/0"])
@pytest.mark.parametrize("length", [0, 30])
def test_zarr_with_truncated_file_is_rejected(part, length):
    path = generated.write_ome_zarr(Path("a.zarr"), np.dstack([PIXELS] * 3)) / part
    path.write_bytes(path.read_bytes()[:length])
    assert_rejected("a.zarr")


@pytest.mark.parametrize("name", [*IMAGE_NAMES, *CONTOUR_NAMES, "a.zarr", "a.svs", "a.mat"])
def test_text_file_with_image_suffix_is_rejected(name):
    Path(name).write_text("Download failed. " * 20, encoding="utf-8")
    assert_rejected(name)


@pytest.mark.parametrize("group", [IMAGE_NAMES, CONTOUR_NAMES])
def test_format_is_detected_from_content(group):
    read = sj.read_image if group is IMAGE_NAMES else lambda path: sj.read_labels(path, like=MASK)
    for name, wrong_name in zip(group, np.roll(group, 1), strict=True):
        expected = read(write_example_file(name))
        assert np.array_equal(read(Path(name).replace(wrong_name)), expected)


def write_file_with_wrong_size(name, size):
    """Write a small image whose header declares ``size`` × ``size`` pixels."""
    if name == "a.zarr":
        metadata = {"multiscales": [{"axes": ["y", "x"], "datasets": [{"path": "0"}]}]}
        array = zarr.create_group(name, attributes=metadata).create_array(
            "0", shape=(size, size), chunks=(64, 64), dtype=np.uint8
        )
        array[:40, :50] = PIXELS
    elif name.endswith(".tif"):
        options = {"tiled.tif": {"tile": (16, 16)}, "zlib.tif": {"compression": "zlib"}}.get(name, {})
        tifffile.imwrite(name, PIXELS, metadata=None, **options)
        with tifffile.TiffFile(name, mode="r+") as tiff:
            for tag in ("ImageWidth", "ImageLength"):
                tiff.pages.first.tags[tag].overwrite(size, dtype=4)
    else:
        content = bytearray(write_example_file(name).read_bytes())
        if name == "a.png":
            content[16:24] = struct.pack(">II", size, size)
            content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        elif name == "a.bmp":
            content[18:26] = struct.pack("<II", size, size)
        else:
            start = content.index(b"\xff\xc0") + 5
            content[start : start + 4] = struct.pack(">HH", size, size)
        Path(name).write_bytes(content)


@pytest.mark.parametrize("name", [*IMAGE_NAMES, "tiled.tif", "zlib.tif", "a.zarr"])
def test_oversized_header_allocates_no_memory(name):
    write_file_with_wrong_size(name, 60_000)
    assert_rejected(name, "60000×60000")
    tracemalloc.start()
    failures = sj.apply_recipe(OTSU, name, "again").failures
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert failures
    assert peak < 20e6


@pytest.mark.parametrize("name", [*IMAGE_NAMES, "tiled.tif", "zlib.tif"])
def test_wrong_size_in_header_is_rejected(name):
    write_file_with_wrong_size(name, 3000)
    assert_rejected(name, "damaged")


def test_roi_with_huge_point_count_is_rejected():
    content = bytearray(write_example_file("a.roi").read_bytes())
    content[16:22] = struct.pack(">Hi", 0, 2**31 - 1)
    Path("a.roi").write_bytes(content)
    assert_rejected("a.roi", "damaged")


def write_triangle(size, **properties):
    geometry = {"type": "Polygon", "coordinates": [[[0, 0], [size, 0], [0, size]]]}
    feature = {"type": "Feature", "geometry": geometry, "properties": properties}
    Path("a.geojson").write_text(json.dumps(feature), encoding="utf-8")


def test_huge_numbers_in_geojson_are_clipped_or_rejected():
    write_triangle(1e11)
    assert sj.read_labels("a.geojson", like=MASK).all()
    write_triangle(1e300)
    assert_rejected("a.geojson", "coordinates")
    write_triangle(9, measurements={"segjury label": 1e30})
    assert_rejected("a.geojson", "too large")


def test_memory_error_is_reported(monkeypatch):
    def raise_memory_error(_):
        raise MemoryError

    monkeypatch.setattr(imagecodecs, "jpeg8_decode", raise_memory_error)
    assert_rejected(write_example_file("a.jpg").name, "memory")


@pytest.mark.parametrize("failing_name", ["good_mask.tif", "contact_sheet.html", "measurements.csv"])
def test_full_disk_keeps_earlier_results_and_leaves_no_partial_file(monkeypatch, failing_name):
    sj.apply_recipe(OTSU, "good.tif", "out")
    original_content, replace = (Path("out") / failing_name).read_bytes(), Path.replace

    def replace_on_full_disk(temporary_path, path):
        if path.name == failing_name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(temporary_path, path)

    monkeypatch.setattr(Path, "replace", replace_on_full_disk)
    tifffile.imwrite("good.tif", PIXELS[:25])
    with pytest.raises(sj.InputError, match=f"{failing_name}: No space"):
        sj.apply_recipe(OTSU, "good.tif", "out", overwrite=True)
    assert "No space" in run_failing_command("apply recipe.json good.tif -o out --overwrite")
    assert list_outputs() == ["contact_sheet.html", "good_mask.tif", "measurements.csv"]
    assert (Path("out") / failing_name).read_bytes() == original_content


def test_read_only_directory_is_rejected_before_processing(monkeypatch):
    def raise_permission_error(*_, **__):  # permissions themselves stop neither root nor Windows
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr("napari_segjury.io.slide_writer.TemporaryFile", raise_permission_error)
    with pytest.raises(sj.InputError, match=r"Cannot write to .*out: Permission denied"):
        sj.apply_recipe(OTSU, "good.tif", "out")
    assert "Permission denied" in run_failing_command("apply recipe.json good.tif -o out")
    assert list_outputs() == []


def test_uncreatable_directory_is_rejected():
    assert "Cannot write to" in run_failing_command("apply recipe.json good.tif -o other.tif/out")


def test_keyboard_interrupt_keeps_finished_masks_and_writes_no_table(monkeypatch):
    add_result = results.BatchResultCollector.add_result
    monkeypatch.setattr(
        results.BatchResultCollector,
        "add_result",
        lambda *item: add_result(*item) or signal.raise_signal(signal.SIGINT),
    )
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            sj.apply_recipe(OTSU, "good.tif", "out")
        result = CliRunner().invoke(app, ["apply", "recipe.json", "other.tif", "-o", "out"])
    finally:
        signal.signal(signal.SIGINT, previous)
    visible_names = [name for name in list_outputs() if not name.startswith(".segjury-")]
    assert (result.exit_code, visible_names) == (130, ["good_mask.tif", "other_mask.tif"])
    assert np.array_equal(sj.read_labels("out/other_mask.tif") != 0, MASK)


def test_cancelled_batch_writes_no_table():
    cancel_event = Event()
    with pytest.raises(Cancelled), cancellation_scope(cancel_event):
        sj.apply_recipe(
            OTSU, ["good.tif", "other.tif"], "out", workers=1, progress=lambda *_: cancel_event.set()
        )
    assert "measurements.csv" not in list_outputs()


def insert_concurrent_run(monkeypatch, module, function, source):
    """Run a second batch to completion when the first one calls ``function``."""
    original, batches = getattr(module, function), []

    def run_concurrent_batch_first(*arguments, **options):
        monkeypatch.setattr(module, function, original)
        batches.append(sj.apply_recipe(OTSU, source, "out"))
        return original(*arguments, **options)

    monkeypatch.setattr(module, function, run_concurrent_batch_first)
    return batches


@pytest.mark.parametrize(("module", "function"), [(apply, "write_mask"), (results, "write_contact_sheet")])
def test_concurrent_runs_keep_both_tables(monkeypatch, module, function):
    insert_concurrent_run(monkeypatch, module, function, "other.tif")
    assert CliRunner().invoke(app, ["apply", "recipe.json", "good.tif", "-o", "out"]).exit_code == 0
    tables = [pd.read_csv(f"out/{name}.csv").image.item() for name in ("measurements", "measurements_2")]
    assert sorted(tables) == ["good", "other"]
    assert not [name for name in list_outputs() if name.startswith(".")]


@pytest.mark.parametrize("function", ["render_jpeg_thumbnail", "write_mask"])
def test_only_one_concurrent_run_writes_shared_mask(monkeypatch, function):
    tifffile.imwrite("good.tiff", PIXELS[:25])
    batches = insert_concurrent_run(monkeypatch, apply, function, "good.tiff")
    batches.append(sj.apply_recipe(OTSU, "good.tif", "out"))
    (message,) = [message for batch in batches for message in batch.failures.values()]
    assert "Another run" in message
    area = np.count_nonzero(tifffile.imread("out/good_mask.tif"))
    assert pd.read_csv("out/measurements.csv").area_px.item() == area


@pytest.mark.parametrize(
    "corrupt_text", [lambda text: "", lambda text: text[:90], lambda text: text.replace("OTSU", "X")]
)
def test_corrupt_recipe_writes_nothing(corrupt_text):
    path = Path("recipe.json")
    path.write_text(corrupt_text(path.read_text(encoding="utf-8")), encoding="utf-8")
    assert "recipe.json" in run_failing_command("apply recipe.json good.tif -o out")
    assert not Path("out").exists()
