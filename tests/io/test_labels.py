import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

import napari_segjury as sj
from napari_segjury._utils.errors import InputError
from napari_segjury.image.label_decoding import interpret_mask
from napari_segjury.image.label_image import LabelImage
from napari_segjury.io.contours import trace_contours
from napari_segjury.io.geojson import write_geojson
from napari_segjury.io.labels import read_labels, read_truth, write_mask

OBJECTS = np.zeros((40, 40), np.uint8)
OBJECTS[2:12, 2:12], OBJECTS[20:30, 5:9], OBJECTS[30:38, 20:38] = 1, 2, 3
FOREGROUND = OBJECTS > 0


def save_indexed(path, indices, palette):
    pillow_image = Image.fromarray(indices.astype(np.uint8))
    pillow_image.putpalette(np.ravel(palette).tolist())
    pillow_image.save(path)
    return path


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_palette_index_is_the_label(tmp_path, name):
    path = save_indexed(tmp_path / name, OBJECTS, [(255, 255, 255), (0, 0, 255), (0, 0, 0), (255, 0, 0)])
    assert np.array_equal(read_labels(path), OBJECTS)


def test_optimized_palette_is_decoded_by_color(tmp_path):
    path = save_indexed(tmp_path / "a.png", ~FOREGROUND, [(255, 255, 255), (0, 0, 0)])
    assert np.array_equal(read_labels(path) != 0, FOREGROUND)
    blurred = Image.fromarray(FOREGROUND * np.uint8(255)).resize((111, 111), Image.Resampling.BILINEAR)
    blurred.quantize(16).save(path)
    with Image.open(path) as displayed:
        assert np.array_equal(read_labels(path) != 0, np.asarray(displayed.convert("L")) >= 128)


def test_transparent_palette_entry_is_background(tmp_path):
    with Image.open(save_indexed(tmp_path / "a.png", ~FOREGROUND, [(0, 0, 0), (0, 0, 0)])) as pillow_image:
        pillow_image.save(tmp_path / "b.png", transparency=1)
    assert np.array_equal(read_labels(tmp_path / "b.png") != 0, FOREGROUND)


@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.jpg"])
def test_damaged_header_returns_labels_or_raises_input_error(tmp_path, name):
    path = tmp_path / name
    Image.fromarray(OBJECTS * 80).convert("L" if name == "a.jpg" else "P").save(path)
    content, rng, error_count = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0), 0
    for _ in range(60):
        damaged = content.copy()
        damaged[rng.integers(4, 130, 2)] = rng.integers(0, 256, 2)
        path.write_bytes(damaged.tobytes())
        try:
            assert read_labels(path).dtype.kind in "ui"
        except InputError:
            error_count += 1
    assert error_count


def test_inverted_lookup_table_keeps_stored_values(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", FOREGROUND * np.uint8(255), photometric="miniswhite")
    save_indexed(tmp_path / "a.png", 255 * FOREGROUND, np.arange(255, -1, -1).repeat(3))
    assert all(np.array_equal(read_labels(path), 255 * FOREGROUND) for path in tmp_path.iterdir())


@pytest.mark.parametrize("mode", ["1", "LA", "RGB", "RGBA"])
def test_binary_mask_is_read_in_every_pillow_mode(tmp_path, mode):
    Image.fromarray(FOREGROUND).convert(mode).save(tmp_path / "a.png")
    assert np.array_equal(read_labels(tmp_path / "a.png") != 0, FOREGROUND)


def test_thresholding_is_logged(tmp_path, caplog):
    Image.fromarray(FOREGROUND * np.uint8(255)).save(tmp_path / "a.jpg")
    assert np.array_equal(read_labels(tmp_path / "a.jpg"), 255 * FOREGROUND)
    assert "cut at 128" in caplog.text


def test_directory_is_read_as_instances(tmp_path):
    for label, name in enumerate(["n2.png", "n10.png", "n11.tif"], start=1):
        Image.fromarray(np.equal(OBJECTS, label)).save(tmp_path / name)
    (tmp_path / "._n2.png").touch()
    label_image = read_truth(tmp_path)
    assert np.array_equal(label_image.labels, OBJECTS)
    assert label_image.kind == "instances"


def test_photograph_is_rejected(tmp_path):
    pixels = np.random.default_rng(0).normal(120, 6, (64, 64)).astype(np.uint8)
    pixels[5:15, 5:15], pixels[30:40, 30:40] = 0, 255
    Image.fromarray(pixels).save(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="or an image"):
        read_labels(tmp_path / "a.jpg")


def test_multichannel_image_is_rejected(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([OBJECTS] * 2), imagej=True, metadata={"axes": "CYX"})
    with pytest.raises(InputError, match="2 channels"):
        read_labels(tmp_path / "a.tif")


def test_one_bit_tiff_polarity_follows_its_writer(tmp_path):
    tifffile.imwrite(tmp_path / "array.tif", FOREGROUND)
    tifffile.imwrite(
        tmp_path / "fax.tif", ~FOREGROUND, photometric="miniswhite", software="other", metadata=None
    )
    with Image.open(tmp_path / "fax.tif") as displayed:
        assert np.array_equal(displayed, FOREGROUND)
    assert all(np.array_equal(read_labels(path), FOREGROUND) for path in tmp_path.iterdir())


def test_resized_exported_png_is_requantized(tmp_path):
    write_mask(FOREGROUND, tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as pillow_image:
        text_chunks = PngImagePlugin.PngInfo()
        for entry in pillow_image.text.items():
            text_chunks.add_text(*entry)
        pillow_image.resize((111, 111), Image.Resampling.BILINEAR).save(
            tmp_path / "b.png", pnginfo=text_chunks
        )
    assert np.unique(read_labels(tmp_path / "b.png")).tolist() == [0, 255]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("plane_count", [3, 4])
@pytest.mark.parametrize(
    ("dtype", "values"), [(np.uint16, (1, 2)), (np.uint8, (1, 2)), (np.uint8, (255, 255))]
)
def test_label_stack_saved_with_default_options_is_not_rgb(tmp_path, plane_count, dtype, values):
    labels = np.zeros((plane_count, 24, 24), dtype)
    labels[:2, 2:8, 2:8], labels[1:, 12:20, 12:20] = values
    tifffile.imwrite(tmp_path / "labels.tif", labels)
    tifffile.imwrite(tmp_path / "imagej.tif", labels, imagej=True)
    assert np.array_equal(read_labels(tmp_path / "labels.tif", like=labels.shape, kind="instances"), labels)
    assert np.array_equal(read_labels(tmp_path / "labels.tif"), labels)
    assert np.array_equal(read_labels(tmp_path / "imagej.tif", like=labels.shape), labels)


def test_planar_rgb_mask_of_one_plane_is_color_coded(tmp_path):
    rgb = np.stack([label == OBJECTS for label in (1, 2, 3)]) * np.uint8(255)
    tifffile.imwrite(tmp_path / "shaped.tif", rgb, photometric="rgb")
    tifffile.imwrite(tmp_path / "plain.tif", rgb, photometric="rgb", metadata=None)
    assert np.array_equal(read_labels(tmp_path / "shaped.tif", like=OBJECTS), OBJECTS)
    assert np.array_equal(read_labels(tmp_path / "plain.tif"), OBJECTS)


def test_stray_pixels_are_not_classes(tmp_path):
    labels = np.zeros((400, 400), np.uint8)
    labels[50:350, 50:350], labels[120:280, 120:280] = 128, 255
    labels[60, 60:65], labels[200, 200:204] = 130, 233
    Image.fromarray(labels).save(tmp_path / "mask.png")
    assert np.unique(read_labels(tmp_path / "mask.png")).tolist() == [0, 128, 255]


@pytest.mark.parametrize("shape", [(40, 40, 1), (1, 40, 40, 1), (1, 1, 40, 40, 1), (1, 1, 40, 40)])
def test_ilastik_export_with_singleton_axes(tmp_path, shape):
    exported = (FOREGROUND + np.uint8(1)).reshape(shape)
    tifffile.imwrite(tmp_path / "a.tif", exported)
    assert np.array_equal(read_labels(tmp_path / "a.tif", like=FOREGROUND, background=1) != 0, FOREGROUND)
    assert np.array_equal(interpret_mask(exported, like=FOREGROUND, background=1).foreground, FOREGROUND)
    assert sj.compare(FOREGROUND, exported, background=1, indices="DC")["DC"].item() == 1


def save_with_orientation(path, pixels, orientation):
    """Save ``pixels`` with an EXIF ``orientation``, and return them as Pillow displays them."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    with Image.open(path) as pillow_image:
        return np.asarray(ImageOps.exif_transpose(pillow_image))


@pytest.mark.parametrize("suffix", [".png", ".geojson", ".zip"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_mask_that_fits_only_the_upright_image_is_rotated(tmp_path, orientation, suffix):
    stored = np.ascontiguousarray(OBJECTS[:, :24])
    upright = save_with_orientation(tmp_path / "image.png", stored, orientation)
    image = sj.read_image(tmp_path / "image.png")
    for mask in (stored, upright):
        write_mask(mask, tmp_path / f"mask{suffix}")
        assert np.array_equal(read_labels(tmp_path / f"mask{suffix}", like=image), stored)
    enlarged = upright.repeat(2, axis=0).repeat(2, axis=1)
    assert np.array_equal(interpret_mask(enlarged, like=image, fit="resize"), stored)


def test_orientation_of_a_mask_applies_only_if_its_shape_requires_it(tmp_path):
    stored = np.ascontiguousarray(OBJECTS[:, :24])
    upright = save_with_orientation(tmp_path / "mask.png", stored, 6)
    for expected in (stored, upright):
        assert np.array_equal(read_labels(tmp_path / "mask.png", like=expected), expected)


def test_file_with_several_masks_requires_a_selection(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for name, labels in (("first", OBJECTS), ("second", OBJECTS[:25])):
            writer.write(labels, metadata={"Name": name})
    assert np.array_equal(read_labels(tmp_path / "a.ome.tif", image="second"), OBJECTS[:25])
    with pytest.raises(InputError, match=r"2 images.*image="):
        read_labels(tmp_path / "a.ome.tif")


def test_geojson_is_in_slide_coordinates_and_rois_are_not(tmp_path):
    region = sj.Image(OBJECTS, offset=(7, 1100))
    write_mask(np.pad(OBJECTS, ((7, 0), (1100, 0))), tmp_path / "a.geojson")
    write_mask(OBJECTS, tmp_path / "a.zip")
    write_geojson(
        [trace_contours(OBJECTS, OBJECTS)], tmp_path / "b.geojson", OBJECTS.shape, offset=region.offset
    )
    assert all(np.array_equal(read_labels(path, like=region), OBJECTS) for path in tmp_path.iterdir())


@pytest.mark.parametrize("suffix", [".geojson", ".zip"])
def test_outlines_of_one_position_are_not_applied_to_all(tmp_path, suffix):
    positions = LabelImage(np.stack([OBJECTS, OBJECTS.T]), "instances", axes="PYX")
    write_mask(positions, tmp_path / f"all{suffix}")
    assert np.array_equal(read_labels(tmp_path / f"all{suffix}", like=positions), positions)
    write_mask(OBJECTS, tmp_path / f"one{suffix}")
    with pytest.raises(InputError, match="2 stage positions"):
        read_labels(tmp_path / f"one{suffix}", like=positions)


def test_instance_labels_saved_as_jpeg_are_rejected(tmp_path):
    Image.fromarray(OBJECTS * 5).save(tmp_path / "a.jpg")
    with pytest.raises(InputError, match="saved as JPEG"):
        read_labels(tmp_path / "a.jpg")
