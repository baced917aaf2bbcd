"""Pixel sizes and channel names in each vendor's metadata."""

import numpy as np
import pytest
import tifffile
import zarr

import napari_segjury as sj
from tests.io.vendor_files import RGB_TILES, make_noise


@pytest.mark.parametrize(
    ("resolution", "resolution_unit", "metadata", "spacing"),
    [
        (2, "none", {"unit": "micron"}, (1, 0.5, 0.5)),  # ImageJ omits a step of 1
        (0.1, "none", {"unit": "nm"}, (0.001, 0.01, 0.01)),
        (2, "none", {"unit": "\\u00B5m", "zunit": "nm", "spacing": 300}, (0.3, 0.5, 0.5)),
        (2, "none", {"unit": "um", "yunit": "nm", "spacing": "2,5"}, (2.5, 0.0005, 0.5)),
        (2e4, "centimeter", {"unit": "um", "spacing": 2}, (2, 0.5, 0.5)),
        (2e4, "centimeter", {"unit": "micron"}, (1, 0.5, 0.5)),
        (2, "centimeter", {"unit": "micron"}, (1, 0.5, 0.5)),
        (2e4, "centimeter", {"unit": "cm"}, (0.5, 0.5)),
        (2, "none", {"unit": "pixel"}, None),
        (2, "none", {}, None),
    ],
)
def test_imagej_unit_rules(tmp_path, resolution, resolution_unit, metadata, spacing):
    options = {"resolution": (resolution,) * 2, "resolutionunit": resolution_unit, "imagej": True}
    tifffile.imwrite(tmp_path / "a.tif", make_noise(2, 9, 11), metadata={"axes": "ZYX"} | metadata, **options)
    assert sj.read_image(tmp_path / "a.tif").spacing == pytest.approx(spacing)


@pytest.mark.parametrize(
    ("labels", "is_name"),
    [
        (["DAPI", "GFP"], True),
        (["c:1/2 - a.czi #1", "c:2/2 - a.czi #1"], False),
        (["c:1/2 - Series004", "c:2/2 - Series004"], False),
        (["C1-embryo 3", "C2-embryo 3"], False),
        (["a_w1.TIF", "a_w2.TIF"], False),
    ],
)
def test_generated_slice_labels_are_not_channel_names(tmp_path, labels, is_name):
    metadata = {"axes": "CYX", "Labels": labels}
    tifffile.imwrite(tmp_path / "a.tif", make_noise(2, 9, 11), imagej=True, metadata=metadata)
    assert list(sj.read_image(tmp_path / "a.tif").channels) == (
        labels if is_name else ["channel 0", "channel 1"]
    )


@pytest.mark.parametrize("text", ["0.4533", "0,4533"])
def test_svs_mpp_with_either_decimal_separator(tmp_path, text):
    description = f"Aperio Image Library v12\r\n256x256|AppMag = 20|MPP = {text}|Left = 1"
    tifffile.imwrite(tmp_path / "a.svs", make_noise(64, 64, 3), description=description, **RGB_TILES)
    assert sj.read_image(tmp_path / "a.svs").spacing == (0.4533, 0.4533)


def test_ome_size_with_decimal_comma(tmp_path):
    tifffile.imwrite(tmp_path / "a.ome.tif", make_noise(9, 11), metadata={"PhysicalSizeX": 0.25})
    description = tifffile.tiffcomment(tmp_path / "a.ome.tif")
    tifffile.tiffcomment(tmp_path / "a.ome.tif", description.replace('"0.25"', '"0,25"'))
    assert sj.read_image(tmp_path / "a.ome.tif").spacing == (0.25, 0.25)


def test_philips_pixel_spacing_is_read(tmp_path):
    levels = "".join(
        '<DataObject ObjectType="PixelDataRepresentation">'
        f'<Attribute Name="DICOM_PIXEL_SPACING">"{size}" "{size}"</Attribute></DataObject>'
        for size in (0.00025, 0.0005)
    )
    description = (
        f'<DataObject ObjectType="DPUfsImport"><Attribute><Array>{levels}</Array></Attribute></DataObject>'
    )
    options = RGB_TILES | {"software": "Philips DP v1.0"}
    with tifffile.TiffWriter(tmp_path / "a.tiff") as writer:
        writer.write(make_noise(256, 256, 3), description=description, **options)
        writer.write(make_noise(128, 128, 3), subfiletype=1, **options)
    assert sj.read_image(tmp_path / "a.tiff").spacing == (0.25, 0.25)


@pytest.mark.parametrize(("resolution", "spacing"), [(2e4, (0.5, 0.5)), (1, None)])
def test_qptiff_channel_names_and_spacing(tmp_path, resolution, spacing):
    options = {"software": "PerkinElmer-QPI", "metadata": None, "resolutionunit": "centimeter"}
    with tifffile.TiffWriter(tmp_path / "a.qptiff") as writer:
        for elements in ("<Name>DAPI</Name>", "<Name>Opal 570</Name><Biomarker>CD8</Biomarker>"):
            description = (
                '<?xml version="1.0" encoding="utf-16"?><PerkinElmer-QPI-ImageDescription>'
                f"{elements}</PerkinElmer-QPI-ImageDescription>"
            )
            writer.write(make_noise(9, 11), description=description, resolution=(resolution,) * 2, **options)
    image = sj.read_image(tmp_path / "a.qptiff")
    assert (image.channels, image.spacing) == (("DAPI", "CD8"), spacing)


@pytest.mark.parametrize(
    ("entries", "size"),
    [
        ("AP_PIXEL_SIZE\r\nPixel Size = 8.0 nm\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 4.0 nm", 0.004),
        ("AP_PIXEL_SIZE\r\nPixel Size = 8.0 nm", 0.004),  # refers to a width of 1024
        ("AP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 2,5 nm", 0.0025),
        ("AP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 1.5 µm", 1.5),
        ("AP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 500 pm", 0.0005),
    ],
)
def test_zeiss_sem_pixel_size(tmp_path, entries, size):
    tag = (34118, "s", 0, f"0\r\n{entries}\r\n".encode("latin-1"), True)
    tifffile.imwrite(tmp_path / "a.tif", make_noise(9, 2048), extratags=[tag], metadata=None)
    assert sj.read_image(tmp_path / "a.tif").spacing == (size, size)


def test_metamorph_pixel_size(tmp_path):
    description = (
        '<MetaData><PlaneInfo><prop id="spatial-calibration-state" type="bool" value="on"/>'
        '<prop id="spatial-calibration-x" type="float" value="0.65"/>'
        '<prop id="spatial-calibration-y" type="float" value="0.65"/>'
        '<prop id="spatial-calibration-units" type="string" value="um"/></PlaneInfo></MetaData>'
    )
    options = {"description": description, "software": "MetaSeries", "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", make_noise(9, 11), **options)
    assert sj.read_image(tmp_path / "a.tif").spacing == (0.65, 0.65)


def write_lsm(path, pixels, channel_names):
    """Write PZCYX `pixels` with voxels of 2×0.5×0.25 µm, and a thumbnail after each plane."""
    position_count, depth, channel_count, height, width = pixels.shape
    info = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    fields = {"MagicNumber": 67127628, "StructureSize": info.nbytes, "DimensionTime": 1, "DataType": 1}
    fields |= {"DimensionX": width, "DimensionY": height, "DimensionZ": depth, "DimensionP": position_count}
    fields |= {
        "DimensionChannels": channel_count,
        "VoxelSizeX": 2.5e-7,
        "VoxelSizeY": 5e-7,
        "VoxelSizeZ": 2e-6,
    }
    for name, value in fields.items():
        info[name] = value
    options = {"metadata": None, "planarconfig": "separate", "photometric": "minisblack"}
    with tifffile.TiffWriter(path) as writer:
        for index, plane in enumerate(pixels.reshape(-1, channel_count, height, width)):
            tags = [] if index else [(34412, "B", info.nbytes, info.tobytes(), True)]
            writer.write(plane, extratags=tags, **options)
            writer.write(make_noise(3, 4, 4), subfiletype=1, **options)
    content = path.read_bytes()
    names = b"".join(np.int32(len(name) + 1).tobytes() + name.encode() + b"\0" for name in channel_names)
    names_offset = 24 + 4 * channel_count
    block = np.array([names_offset + len(names), channel_count, channel_count, 24, names_offset, 0], "<u4")
    placeholder, info["OffsetChannelColors"] = info.tobytes(), len(content)
    content = content.replace(placeholder, info.tobytes())
    path.write_bytes(content + block.tobytes() + bytes(4 * channel_count) + names)
    return path


@pytest.mark.parametrize("position_count", [1, 3])
def test_lsm_voxel_size_channel_names_and_positions(tmp_path, position_count):
    pixels = make_noise(position_count, 4, 3, 9, 11)
    path = write_lsm(tmp_path / "a.lsm", pixels, ["Ch1", "Ch2", "ChD"])
    assert len(sj.list_file_images(path)) == position_count
    image = sj.read_image(path, image=position_count - 1)
    assert (image.axes, image.spacing, image.channels) == ("ZYX", (2, 0.5, 0.25), ("Ch1", "Ch2", "ChD"))
    assert np.array_equal(image, np.moveaxis(pixels[-1], 1, -1))


def make_ngff_axes(names, unit="micrometer"):
    types = {"t": {"type": "time"}, "c": {"type": "channel"}}
    return [{"name": name} | types.get(name, {"type": "space", "unit": unit}) for name in names]


def read_ngff_0_6_spacing(directory, systems, level_transform, **fields):
    group = zarr.open_group(directory / "a.ome.zarr", mode="w")
    group.create_array("s0", data=make_noise(*(1,) * (len(systems["intrinsic"]) - 2), 9, 11))
    level_transform |= {"input": {"path": "s0"}, "output": {"name": "intrinsic"}}
    multiscale = {
        "coordinateSystems": [{"name": name, "axes": axes} for name, axes in systems.items()],
        "datasets": [{"path": "s0", "coordinateTransformations": [level_transform]}],
    }
    group.attrs["ome"] = {"version": "0.6", "multiscales": [multiscale | fields]}
    return sj.read_image(directory / "a.ome.zarr").spacing


@pytest.mark.parametrize("axis_names", ["yx", "tczyx", ["row", "column"]], ids=str)
@pytest.mark.parametrize("is_sequence", [False, True])
def test_ngff_0_6_is_read(tmp_path, axis_names, is_sequence):
    transform = {"type": "scale", "scale": [1.0] * (len(axis_names) - 2) + [0.5, 0.25]}
    if is_sequence:
        translation = {"type": "translation", "translation": [3.0] * len(axis_names)}
        transform = {"type": "sequence", "transformations": [transform, translation]}
    systems = {"stage": make_ngff_axes("yx", "millimeter"), "intrinsic": make_ngff_axes(axis_names)}
    assert read_ngff_0_6_spacing(tmp_path, systems, transform) == (0.5, 0.25)


@pytest.mark.parametrize(("intrinsic_unit", "size"), [(None, 0.4), ("micrometer", 2)])
def test_ngff_0_6_shared_scale_calibrates_only_a_unitless_image(tmp_path, intrinsic_unit, size):
    systems = {
        "intrinsic": make_ngff_axes("yx", intrinsic_unit),
        "physical": make_ngff_axes("yx", "nanometer"),
    }
    shared = {
        "type": "scale",
        "scale": [200, 200],
        "input": {"name": "intrinsic"},
        "output": {"name": "physical"},
    }
    level = {"type": "scale", "scale": [2, 2]}
    assert read_ngff_0_6_spacing(tmp_path, systems, level, coordinateTransformations=[shared]) == (size, size)
