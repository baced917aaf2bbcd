"""Files with several images: series, positions, regions and wells."""

import json

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import napari_segjury as sj
from napari_segjury.io.images import read_header
from napari_segjury.io.slide_reader import is_slide, open_slide
from tests.io.vendor_files import RGB_TILES, make_noise, write_scn


def write_ome_images(path, named_pixels, **metadata):
    with tifffile.TiffWriter(path, ome=True) as writer:
        for index, (name, pixels) in enumerate(named_pixels):
            image_metadata = {key: values[index] for key, values in metadata.items()}
            writer.write(pixels, metadata={"Name": name} | image_metadata)
    return path


def write_multiscale(group, pixels, name=None):
    group.create_array("0", data=pixels)
    multiscale = {"name": name, "axes": ["y", "x"], "datasets": [{"path": "0"}]}
    group.attrs["multiscales"] = [multiscale]


def list_names(path):
    return [entry.name for entry in sj.list_file_images(path)]


def test_each_image_has_its_own_metadata_and_a_unique_name(tmp_path, caplog):
    images = [(name, make_noise(9, 11, seed=index)) for index, name in enumerate(["a", "a", "a #1"])]
    path = write_ome_images(tmp_path / "a.ome.tif", images, PhysicalSizeX=[1, 2, 3])
    assert len(set(list_names(path))) == 3
    for index, name in sj.list_file_images(path):
        for image in (sj.read_image(path, image=index), sj.read_image(path, image=name)):
            assert np.array_equal(image, images[index][1])
            assert (image.spacing, image.name) == ((index + 1, index + 1), f"a.ome.tif [{name}]")
    assert not caplog.text
    assert np.array_equal(sj.read_image(path), images[0][1])  # unequal spacings form no stack
    assert "image=" in caplog.text


@pytest.mark.parametrize("image", [2, -1, True, 0.5, "c"])
def test_invalid_image_raises(tmp_path, image):
    path = write_ome_images(tmp_path / "a.ome.tif", [("a", make_noise(9, 11)), ("b", make_noise(9, 11))])
    with pytest.raises(sj.InputError, match=r"a\.ome\.tif.*image="):
        sj.read_image(path, image=image)


@pytest.mark.parametrize(
    ("name", "is_listed"),
    [
        *((name, False) for name in ("label", "Macro image", "a.vsi - overview", "a.svs [label image]")),
        *((name, True) for name in ("GFP label", "macrophages", "labelled cells", "overview of well 3")),
    ],
)
def test_associated_images_are_not_listed(tmp_path, name, is_listed):
    path = write_ome_images(tmp_path / "a.ome.tif", [(name, make_noise(5, 7)), ("scan", make_noise(9, 11))])
    assert list_names(path) == ([name, "scan"] if is_listed else [""])
    assert sj.read_image(path).shape == ((5, 7) if is_listed else (9, 11))


def test_slide_after_an_untiled_label_is_detected(tmp_path):
    pixels = make_noise(256, 256, 3)
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        writer.write(make_noise(40, 50, 3), metadata={"Name": "label"})
        writer.write(pixels, subifds=1, **RGB_TILES | {"metadata": {"Name": "scan"}})
        writer.write(pixels[::2, ::2], subfiletype=1, **RGB_TILES)
    assert is_slide(tmp_path / "a.ome.tif")
    assert np.array_equal(open_slide(tmp_path / "a.ome.tif").read_region().image, pixels)


def test_plain_pages_of_different_shapes_are_images_except_thumbnails(tmp_path):
    pages = [make_noise(300, 200), make_noise(150, 170), make_noise(30, 20)]
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        for page in pages:
            writer.write(page, metadata=None)
    assert list_names(tmp_path / "a.tif") == ["#0", "#1"]
    assert np.array_equal(sj.read_image(tmp_path / "a.tif", image=1), pages[1])


def test_position_axis_of_one_series_is_split(tmp_path):
    pixels = make_noise(2, 5, 9, 11)
    tifffile.imwrite(tmp_path / "a.tif", pixels, metadata={"axes": "TPYX"})
    assert len(sj.list_file_images(tmp_path / "a.tif")) == 5
    image, stack = sj.read_image(tmp_path / "a.tif", image=3), sj.read_image(tmp_path / "a.tif")
    assert (image.axes, stack.axes) == ("TYX", "PTYX")
    assert np.array_equal(image, pixels[:, 3])
    assert np.array_equal(stack, pixels.swapaxes(0, 1))
    assert read_header(tmp_path / "a.tif").shape == stack.shape


@pytest.mark.parametrize("axes", ["YX", "TYX"])
def test_objects_do_not_extend_across_positions(tmp_path, axes):
    pixels = np.zeros((2, 32, 32)[-len(axes) :], np.uint8)
    pixels[..., 8:20, 8:20] = 200
    path = write_ome_images(tmp_path / "a.ome.tif", [("a", pixels), ("b", pixels)], axes=[axes] * 2)
    image = sj.read_image(path)
    assert image.axes == "P" + axes
    assert [frame.axes for frame in image.iter_frames()] == ["YX"] * (2 * pixels.size // 32**2)
    sj.write_mask(image.pixels > 0, tmp_path / "mask.tif")
    ground_truth = sj.read_truth(tmp_path / "mask.tif", like=image)
    prediction = sj.segment(image, "IMJ_OTSU", foreground="bright")
    prediction[0] = False
    scores = sj.compare(ground_truth, {"a": prediction}, indices=["OBJECT_F1", "DC"])
    assert scores["OBJECT_F1"]["a"] == pytest.approx(2 / 3)


def test_animation_frames_are_images(tmp_path, caplog):
    first, second = map(Image.fromarray, make_noise(2, 9, 11))
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    assert np.array_equal(sj.read_image(tmp_path / "a.png", image=1), second)
    assert np.array_equal(sj.read_image(tmp_path / "a.png"), first)
    assert "holds 2 images" in caplog.text


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_plate_lists_every_field(tmp_path, zarr_format):
    fields, path = make_noise(2, 2, 9, 11), tmp_path / "plate.zarr"
    attributes = {"plate": {"wells": [{"path": "A/1"}, {"path": "B/2"}]}}
    plate = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)
    for well_path, well_fields in zip(["A/1", "B/2"], fields, strict=True):
        well = plate.create_group(well_path, attributes={"well": {"images": [{"path": "0"}, {"path": "1"}]}})
        for index, pixels in enumerate(well_fields):
            write_multiscale(well.create_group(str(index)), pixels)
    assert list_names(path) == ["A/1/0", "A/1/1", "B/2/0", "B/2/1"]
    assert np.array_equal(sj.read_image(path, image="B/2/0"), fields[1, 0])
    assert np.array_equal(sj.read_image(path / "B/2"), fields[1])
    assert np.array_equal(open_slide(path, "A/1/1").read_region().image, fields[0, 1])


@pytest.mark.parametrize("has_xml", [False, True])
def test_converted_zarr_lists_every_series(tmp_path, has_xml):
    path, names = tmp_path / "a.zarr", ["label image", "left", "right"]
    root = zarr.create_group(path, zarr_format=2, attributes={"bioformats2raw.layout": 3})
    for index, name in enumerate(names):
        write_multiscale(root.create_group(str(index)), make_noise(9, 10 + index), None if has_xml else name)
    if has_xml:
        root.create_group("OME", attributes={"series": ["0", "1", "2"]})
        elements = "".join(f'<Image Name="{name}"/>' for name in names)
        (path / "OME/METADATA.ome.xml").write_text(f"<OME>{elements}</OME>")
    assert list_names(path) == ["left", "right"]
    assert np.array_equal(sj.read_image(path, image=1), make_noise(9, 12))


def test_zarr_without_images_raises(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", data=make_noise(9, 11))
    with pytest.raises(sj.InputError, match="not an OME-Zarr image"):
        sj.read_image(tmp_path / "a.zarr")


def apply_otsu_recipe(path, foreground="dark", **step_fields):
    step = {"kind": "method", "method": "IMJ_OTSU", "foreground": foreground} | step_fields
    (path.parent / "recipe.json").write_text(json.dumps({"version": 1, "step": step}))
    return sj.apply_recipe(sj.Recipe.load(path.parent / "recipe.json"), path, path.parent / "output")


def make_square_image(size):
    """Return RGB pixels with a dark centered square that covers a quarter of the area."""
    pixels = np.full((size, size, 3), 240, np.uint8)
    pixels[size // 4 : 3 * size // 4, size // 4 : 3 * size // 4] = (120, 40, 130)
    return pixels


def test_scn_measures_every_scanned_region(tmp_path):
    regions = [(make_square_image(256), (0, 100)), (make_square_image(320), (0, 1100))]
    batch = apply_otsu_recipe(write_scn(tmp_path / "two.scn", regions, make_square_image(64)))
    assert batch.measurements["area_px"].tolist() == [128**2, 160**2]


def test_multi_image_ome_tiff_slide_measures_the_scan(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for name, size in (("label", 128), ("20x scan", 512)):
            pixels = make_square_image(size)
            writer.write(pixels, subifds=1, **RGB_TILES | {"metadata": {"Name": name}})
            writer.write(pixels[::2, ::2], subfiletype=1, **RGB_TILES)
    assert apply_otsu_recipe(tmp_path / "a.ome.tif").measurements["area_px"].tolist() == [256**2]
