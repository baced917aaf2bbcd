import json
import struct
from functools import partial

import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image, ImageOps

from napari_segjury._utils.errors import InputError
from napari_segjury.image.image import apply_exif_orientation, undo_exif_orientation
from napari_segjury.io.images import list_images, read_image

RGB = ("red", "green", "blue")


def make_noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("sample_count", [1, 2, 3, 4])
def test_png_keeps_every_bit_and_drops_alpha(tmp_path, dtype, sample_count):
    stored = make_noise(9, 11, sample_count, dtype=dtype)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(stored))
    assert np.array_equal(
        read_image(tmp_path / "a.png"), stored[..., :3] if sample_count > 2 else stored[..., 0]
    )


@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tif"])
@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB"])
def test_pillow_modes_are_read_as_displayed(tmp_path, suffix, mode):
    pillow_image = Image.fromarray(make_noise(9, 11, 3)).convert(mode)
    pillow_image.save(tmp_path / f"a{suffix}")
    assert np.array_equal(
        read_image(tmp_path / f"a{suffix}"), pillow_image.convert("L" if mode in "1L" else "RGB")
    )


def test_gray_rgba_png_with_tiff_suffix_is_grayscale(tmp_path):
    Image.fromarray(make_noise(9, 11)).convert("RGBA").save(tmp_path / "a.tif", "PNG")
    assert np.array_equal(read_image(tmp_path / "a.tif"), make_noise(9, 11))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_recorded_and_not_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(make_noise(9, 11)).save(tmp_path / "a.jpg", exif=exif)
    image = read_image(tmp_path / "a.jpg")
    with Image.open(tmp_path / "a.jpg") as pillow_image:
        stored, upright = np.array(pillow_image), np.array(ImageOps.exif_transpose(pillow_image))
    assert np.array_equal(image, stored)
    assert image.exif_orientation == orientation
    assert np.array_equal(apply_exif_orientation(stored, orientation), upright)
    assert np.array_equal(undo_exif_orientation(upright, orientation), stored)


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_is_converted_to_rgb(tmp_path, name):
    Image.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK").save(tmp_path / name)
    assert read_image(tmp_path / name).pixels[8, 8].tolist() == pytest.approx([200, 40, 90], abs=2)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "L"), ("a.jpg", "CMYK"), ("a.png", "P"), ("a.bmp", "L")]
)
def test_pillow_size_limit_is_neither_applied_nor_changed(tmp_path, monkeypatch, name, mode):
    Image.fromarray(make_noise(60, 70)).convert(mode).save(tmp_path / name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert read_image(tmp_path / name).pixels.shape[:2] == (60, 70)
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_miniswhite_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", make_noise(9, 11), photometric="miniswhite")
    assert np.array_equal(read_image(tmp_path / "a.tif"), 255 - make_noise(9, 11))


def test_imagej_lookup_table_keeps_intensities(tmp_path):
    green = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", make_noise(9, 11), imagej=True, colormap=green)
    assert np.array_equal(read_image(tmp_path / "a.tif"), make_noise(9, 11))


@pytest.mark.parametrize("dialect", ["imagej", "ome"])
@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        ("ZYX", (3, 9, 11)),
        ("TYX", (4, 9, 11)),
        ("ZYX", (9, 11, 3)),
        ("CYX", (3, 9, 11)),
        ("TZCYX", (2, 3, 4, 9, 11)),
    ],
)
def test_axes_are_read_from_metadata(tmp_path, dialect, axes, shape):
    stored = make_noise(*shape, dtype=np.uint16)
    tifffile.imwrite(
        tmp_path / "a.tif", stored, photometric="minisblack", metadata={"axes": axes}, **{dialect: True}
    )
    image = read_image(tmp_path / "a.tif")
    assert np.array_equal(image, np.moveaxis(stored, -3, -1) if "C" in axes else stored)
    assert (bool(image.channels), image.is_rgb) == ("C" in axes, False)
    assert image.axes == axes.replace("C", "")


def test_fourth_sample_is_kept_unless_opaque(tmp_path):
    stored = make_noise(9, 11, 4, dtype=np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb")
    assert len(read_image(tmp_path / "a.tif").channels) == 4
    tifffile.imwrite(tmp_path / "a.tif", make_noise(4, 9, 11), photometric="rgb", planarconfig="separate")
    assert read_image(tmp_path / "a.tif").spatial_shape == (4, 9, 11)
    stored[..., 3] = 65535
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb")
    assert read_image(tmp_path / "a.tif").channels == RGB


def test_unnamed_axes_form_a_stack(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", make_noise(2, 19, 11), byteorder=">")
    assert read_image(tmp_path / "a.tif").spatial_shape == (2, 19, 11)
    assert read_image(tmp_path / "a.tif", channel_axis=0).spatial_shape == (19, 11)
    for plane in make_noise(3, 9, 11):
        tifffile.imwrite(tmp_path / "b.tif", plane, append=True)
    assert np.array_equal(read_image(tmp_path / "b.tif"), make_noise(3, 9, 11))


@pytest.mark.parametrize(
    ("options", "spacing"),
    [
        ({}, None),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (1200, 1200), "resolutionunit": "inch"}, None),
        ({"resolution": (2e4, 4e4), "resolutionunit": "centimeter"}, (0.25, 0.5)),
        ({"imagej": True, "resolution": (0.01, 0.01), "metadata": {"unit": "nm"}}, (0.1, 0.1)),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "pixel"}}, None),
        (
            {"ome": True, "metadata": {"PhysicalSizeX": 0.3, "PhysicalSizeY": 0.4, "PhysicalSizeZ": 2}},
            (0.4, 0.3),
        ),
        ({"ome": True, "metadata": {"PhysicalSizeX": 352.778, "PhysicalSizeY": 352.778}}, None),
        ({"extratags": [(34682, "s", 0, "[Scan]\r\nPixelWidth=2e-008\r\n", True)]}, (0.02, 0.02)),
    ],
)
def test_spacing_is_read_only_from_calibration(tmp_path, options, spacing):
    tifffile.imwrite(tmp_path / "a.tif", make_noise(9, 11), **options)
    assert read_image(tmp_path / "a.tif").spacing == pytest.approx(spacing)


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_channels_and_spacing(tmp_path, version):
    stored = make_noise(1, 2, 3, 9, 11, dtype=np.uint16)
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 2000, 500, 250]}]}
    channels = [{"label": "DAPI"}, {"label": "GFP"}]
    metadata = {"multiscales": [{"axes": axes, "datasets": [level]}], "omero": {"channels": channels}}
    attributes = metadata if version == 2 else {"ome": metadata}
    zarr.create_group(tmp_path / "a.ome.zarr", zarr_format=version, attributes=attributes).create_array(
        "0", data=stored
    )
    image = read_image(*list_images(tmp_path))
    assert np.array_equal(image, np.moveaxis(stored[0], 0, -1))
    assert (image.channels, image.spacing) == (("DAPI", "GFP"), (2, 0.5, 0.25))
    assert image.axes == "ZYX"


WRITERS = {
    "a.png": lambda path: Image.fromarray(make_noise(60, 70, 3)).save(path),
    "a.jpg": lambda path: Image.fromarray(make_noise(60, 70, 3)).save(path),
    "a.bmp": lambda path: Image.fromarray(make_noise(60, 70, 3)).save(path),
    "lzw.tif": lambda path: Image.fromarray(make_noise(60, 70)).save(path, compression="tiff_lzw"),
    "jpeg.tif": lambda path: tifffile.imwrite(path, make_noise(60, 70), compression="jpeg"),
    "imagej.tif": lambda path: tifffile.imwrite(path, make_noise(5, 60, 70), imagej=True),
    "shaped.tif": lambda path: tifffile.imwrite(path, make_noise(5, 60, 70)),
    "pages.tif": lambda path: tifffile.imwrite(
        path, make_noise(5, 60, 70), compression="zlib", metadata=None
    ),
    "a.ome.tif": lambda path: tifffile.imwrite(path, make_noise(5, 60, 70), compression="zlib"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_truncated_file_raises(tmp_path, name):
    WRITERS[name](tmp_path / name)
    content = (tmp_path / name).read_bytes()
    assert read_image(tmp_path / name).spatial_shape[-2:] == (60, 70)
    for length in (0, 6, 40, *(len(content) * tenth // 10 for tenth in range(1, 10))):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(InputError, match=name):
            read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.czi", "CZI signature"),
        ("a.nd2", "ND2 signature"),
        ("a.lif", "LIF signature"),
        ("a.tif", "not a TIFF"),
    ],
)
def test_unsupported_format_raises(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"something else")
    with pytest.raises(InputError, match=message):
        read_image(tmp_path / name)


def test_missing_file_raises(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*nothing\.tif"):
        read_image(tmp_path / "nothing.tif")


def test_preview_only_tiff_container_raises(tmp_path):
    tifffile.imwrite(tmp_path / "a.vsi", make_noise(9, 11))
    with pytest.raises(InputError, match="Export it"):
        read_image(*list_images(tmp_path))


@pytest.mark.parametrize(
    ("axes", "shape", "spatial_shape"),
    [
        ("cyx", (2, 9, 11), (9, 11)),
        ("HWC", (9, 11, 2), (9, 11)),
        ("XY", (9, 11), (9, 11)),
        ("ABD", (2, 9, 11), (2, 9, 11)),
        (None, (5, 9, 11, 2), (5, 9, 11)),
    ],
)
def test_nonstandard_axis_names_are_normalized(tmp_path, axes, shape, spatial_shape):
    tifffile.imwrite(tmp_path / "a.tif", make_noise(*shape), metadata={"axes": axes} if axes else {})
    assert read_image(tmp_path / "a.tif").spatial_shape == spatial_shape


def test_one_dimensional_tiff_raises(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", make_noise(9))
    with pytest.raises(InputError, match="not those of an image"):
        read_image(tmp_path / "a.tif")


def test_boolean_tifffile_array_is_not_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", make_noise(9, 11) > 200)
    assert np.array_equal(read_image(tmp_path / "a.tif"), 255 * (make_noise(9, 11) > 200))


def test_leading_thumbnail_is_skipped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(make_noise(9, 7), subfiletype=1, metadata=None)
        writer.write(make_noise(40, 50), metadata=None)
    assert read_image(tmp_path / "a.tif").spatial_shape == (40, 50)


def test_negative_z_step_gives_positive_spacing(tmp_path):
    metadata = {"axes": "ZYX", "unit": "um", "spacing": -2}
    tifffile.imwrite(
        tmp_path / "a.tif", make_noise(2, 9, 11), imagej=True, resolution=(2, 2), metadata=metadata
    )
    assert read_image(tmp_path / "a.tif").spacing == (2, 0.5, 0.5)


def test_invalid_exif_is_ignored(tmp_path):
    Image.fromarray(make_noise(9, 11)).save(tmp_path / "a.jpg", exif=b"Exif\0\0garbage!")
    assert read_image(tmp_path / "a.jpg").spatial_shape == (9, 11)


def write_position(directory, position, **options):
    """Write one file of a set of two stage positions, which describes both."""
    images = "".join(
        f'<Image ID="Image:{index}" Name="Pos{index}"><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="11" '
        f'SizeY="9" SizeC="1" SizeZ="1" SizeT="1" PhysicalSizeX="{index + 1}"><Channel/><TiffData IFD="0">'
        f'<UUID FileName="a_MMStack_Pos{index}.ome.tif">urn:uuid:{index}</UUID></TiffData></Pixels></Image>'
        for index in (0, 1)
    )
    path = directory / f"a_MMStack_Pos{position}.ome.tif"
    description = f'<?xml version="1.0"?><OME UUID="urn:uuid:{position}">{images}</OME>'
    tifffile.imwrite(
        path, np.full((9, 11), position, np.uint8), description=description, metadata=None, **options
    )
    return path


def write_micro_manager_position(directory, position):
    """Replace the IFD with a Micro-Manager summary and index, and move the IFD to the end."""
    path = write_position(directory, position, extratags=[(51123, "s", 0, '{"Camera": "a"}', True)])
    content = bytearray(path.read_bytes())
    ifd = content[8 : 14 + 12 * content[8]]
    summary = json.dumps({"MicroManagerVersion": "2", "Frames": 1, "Positions": 2}).encode()
    header_fields = len(content), 54773648, len(content) + len(ifd), 0, 0, 0, 0, 2355492, len(summary)
    content[4 : 40 + len(summary)] = struct.pack("<9I", *header_fields) + summary
    path.write_bytes(content + ifd + struct.pack("<7I", 3453623, 1, 0, 0, 0, position, len(content)))
    with tifffile.TiffFile(path) as tiff:
        assert tiff.is_mmstack
    return path


@pytest.mark.parametrize("write", [partial(write_position, compression="zlib"), write_micro_manager_position])
def test_each_file_of_a_set_reads_its_own_position(tmp_path, caplog, write):
    for position, path in enumerate([write(tmp_path, position) for position in (0, 1)]):
        image = read_image(path)
        assert np.array_equal(image, np.full((9, 11), position))
        assert image.spacing == (position + 1, position + 1)
    assert "only the first" not in caplog.text


@pytest.mark.parametrize("shape", [(3, 9, 11), (2, 5, 9, 11)])
def test_positions_in_one_file_form_a_stack(tmp_path, caplog, shape):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for position in make_noise(*shape):
            writer.write(position, metadata={"axes": "ZYX"[-position.ndim :]})
    assert np.array_equal(read_image(tmp_path / "a.ome.tif"), make_noise(*shape))
    assert not caplog.text


def test_unread_images_are_logged(tmp_path, caplog):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for width in (11, 12, 13):
            writer.write(make_noise(9, width))
    assert np.array_equal(read_image(tmp_path / "a.ome.tif"), make_noise(9, 11))
    assert "holds 3 images" in caplog.text
