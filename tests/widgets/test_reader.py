from pathlib import Path

import numpy as np
import pytest
import tifffile
from npe2 import PluginManifest
from qtpy.QtWidgets import QInputDialog

import napari_segjury as sj
from napari_segjury.io.formats import OPENSLIDE_SUFFIXES, VENDOR_SUFFIXES
from napari_segjury.io.slide_reader import TiffLevel
from napari_segjury.widgets.layer_io.metadata import read_file_spacing
from napari_segjury.widgets.reader import MAX_OPENED_IMAGES, get_reader
from tests.io.slides.generated import write_large_slide, write_ome_tiff, write_ome_zarr, write_tiff
from tests.widgets.helpers import click_button, make_square, run_otsu, set_control

PIXELS = sj.make_sample("tissue", shape=(256, 384))[0].pixels


def test_reader_declines_non_slide_paths(tmp_path):
    tifffile.imwrite(tmp_path / "plain.tif", PIXELS, tile=(64, 64))
    (tmp_path / "broken.tif").write_bytes(b"II*\0")
    for path in (
        str(tmp_path / "plain.tif"),
        str(tmp_path / "broken.tif"),
        str(tmp_path),
        ["a.svs", "b.svs"],
    ):
        assert get_reader(path) is None


@pytest.mark.parametrize(("name", "write"), [("slide.tif", write_tiff), ("slide.ome.zarr", write_ome_zarr)])
def test_pyramid_opens_multiscale_with_its_pixel_size(viewer, tmp_path, name, write):
    write(tmp_path / name, PIXELS, pixel_size=0.25)
    (layer,) = viewer.open(tmp_path / name, plugin="napari-segjury")
    assert (layer.name, layer.multiscale, len(layer.data)) == ("slide", True, 3)
    assert tuple(layer.scale) == pytest.approx((0.25, 0.25))
    assert np.array_equal(np.asarray(layer.data[0]), PIXELS)


def test_each_channel_becomes_a_layer(viewer, tmp_path):
    write_ome_tiff(tmp_path / "slide.ome.tif", PIXELS)
    layers = viewer.open(tmp_path / "slide.ome.tif", plugin="napari-segjury")
    assert [layer.name for layer in layers] == ["slide DAPI", "slide GFP", "slide RFP"]
    assert np.array_equal(np.asarray(layers[1].data[0]), PIXELS[..., 1])


def test_opening_and_zooming_read_only_visible_tiles(window, application, tmp_path, monkeypatch):
    write_large_slide(tmp_path / "large.tif", 16_384)
    areas, read = [], TiffLevel.read_window
    monkeypatch.setattr(
        TiffLevel, "read_window", lambda level, part: areas.append(part.area) or read(level, part)
    )
    (layer,) = window.open(tmp_path / "large.tif", plugin="napari-segjury")
    window.scene.camera.zoom = 1 / layer.scale[0]
    window.screenshot(flash=False)
    assert layer.data_level == 0
    assert 0 < sum(areas) < 0.05 * 16_384**2


def test_non_slide_tiff_is_delegated_to_builtin_reader(window, tmp_path):
    paths = [tmp_path / f"{index}.tif" for index in range(2)]
    for path in paths:
        tifffile.imwrite(path, PIXELS[..., 0], imagej=True, resolution=(4, 4), metadata={"unit": "micron"})
    (layer,) = window.open(paths[0], plugin="napari-segjury")
    assert np.array_equal(layer.data, PIXELS[..., 0])
    assert read_file_spacing(layer) == (0.25, 0.25)
    for stack in (paths, tmp_path):
        assert window.open(stack, stack=stack is paths, plugin="napari-segjury")[0].data.shape == (
            2,
            256,
            384,
        )


def write_scenes(path, count):
    with tifffile.TiffWriter(path, ome=True) as writer:
        for index in range(count):
            pixels, _ = make_square(box=np.s_[10:30, index : index + 20], seed=index)
            writer.write(np.stack([pixels, ~pixels]), metadata={"axes": "CYX", "Name": f"well {index}"})


def test_every_image_of_a_file_becomes_layers_and_is_segmented_alone(viewer, make_dock, tmp_path):
    write_scenes(tmp_path / "plate.ome.tif", 3)
    layers = viewer.open(tmp_path / "plate.ome.tif", plugin="napari-segjury")
    assert [layer.visible for layer in layers] == [False] * 4 + [True] * 2
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["image"], layers[0])
    assert layers[0].name.startswith("plate well 2")
    assert [layer.visible for layer in layers] == [True] * 2 + [False] * 4
    assert len(workbench.session.store.source.image.channels) == 2
    assert np.array_equal(run_otsu(workbench).data, make_square(box=np.s_[10:30, 2:22])[1])


def test_open_asks_for_one_of_many_images(viewer, make_dock, queue_dialog_paths, tmp_path, monkeypatch):
    write_scenes(tmp_path / "plate.ome.tif", MAX_OPENED_IMAGES + 1)
    monkeypatch.setattr(QInputDialog, "getItem", lambda *args, **_: (args[3][-1], True))
    workbench = make_dock()
    queue_dialog_paths(tmp_path / "plate.ome.tif")
    click_button(workbench, workbench.input_view.open_image_button)
    expected = sj.read_image(tmp_path / "plate.ome.tif", image=MAX_OPENED_IMAGES)
    assert np.array_equal(workbench.session.store.source.image.pixels, expected.pixels)


def test_builtin_reader_layer_of_multi_image_file_is_reopened(viewer, make_dock, tmp_path):
    with tifffile.TiffWriter(tmp_path / "two.ome.tif", ome=True) as writer:
        for shape in ((40, 50), (45, 60)):
            writer.write(make_square(shape)[0])
    viewer.open(tmp_path / "two.ome.tif", plugin="napari")
    workbench = make_dock()
    assert not workbench.input_view.reopen_button.isHidden()
    click_button(workbench, workbench.input_view.reopen_button)
    assert [layer.data.shape for layer in viewer.layers] == [(45, 60), (40, 50)]


def test_manifest_offers_the_reader_for_every_vendor_suffix(viewer, tmp_path):
    (reader,) = PluginManifest.from_file(Path(__file__).parents[2] / "napari.yaml").contributions.readers
    assert {f"*{suffix}" for suffix in (*VENDOR_SUFFIXES, *OPENSLIDE_SUFFIXES)} <= set(
        reader.filename_patterns
    )
    (tmp_path / "broken.czi").write_bytes(b"ZISRAW")
    with pytest.raises(sj.InputError, match=r"broken\.czi"):
        get_reader(str(tmp_path / "broken.czi"))(str(tmp_path / "broken.czi"))
