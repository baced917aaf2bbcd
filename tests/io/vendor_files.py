"""Writers of minimal CZI, LIF, MIRAX, DICOM, Trestle and Leica SCN files with known pixels."""

import struct
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile

RGB_TILES = {"photometric": "rgb", "metadata": None, "tile": (64, 64)}


def make_noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(1, np.iinfo(dtype).max, shape, dtype)


class CziSubblock(NamedTuple):
    """`pixels` is uint16 gray or uint8 RGB. `starts` holds the start along each axis, at full resolution."""

    pixels: np.ndarray
    starts: dict
    downsample: int = 1
    file_part: int = 0


def write_czi(path, subblocks, scene_names=()):
    """Write a CZI at 0.25 µm per pixel."""

    def pack_segment(name, content):
        return struct.pack("<16sqq", name, len(content), len(content)) + content

    content, entries = bytearray(32 + 512), []
    for pixels, starts, downsample, file_part in subblocks:
        stored_sizes = {"X": pixels.shape[1], "Y": pixels.shape[0]}
        starts = {"X": 0, "Y": 0, "C": 0} | starts
        pixel_type = 3 if pixels.ndim == 3 else 1
        entry = struct.pack(
            "<2siqiiB5xi", b"DV", pixel_type, len(content), file_part, 0, 2 * (downsample > 1), len(starts)
        )
        for axis, start in starts.items():
            size = stored_sizes[axis] * downsample if axis in stored_sizes else 1
            entry += struct.pack("<4siifi", axis.encode(), start, size, 0, stored_sizes.get(axis, 1))
        data = (pixels[..., ::-1] if pixels.ndim == 3 else pixels).tobytes()
        content += pack_segment(
            b"ZISRAWSUBBLOCK", struct.pack("<iiq", 0, 0, len(data)) + entry.ljust(240, b"\0") + data
        )
        entries.append(entry)
    scenes = "".join(f'<Scene Index="{index}" Name="{name}"/>' for index, name in enumerate(scene_names))
    distances = "".join(f'<Distance Id="{axis}"><Value>2.5e-7</Value></Distance>' for axis in "XY")
    xml = (
        f"<ImageDocument><Metadata><Information><Image><Dimensions><S><Scenes>{scenes}</Scenes></S>"
        f"</Dimensions></Image></Information><Scaling><Items>{distances}</Items></Scaling></Metadata>"
        "</ImageDocument>"
    ).encode()
    metadata_position = len(content)
    content += pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    header = struct.pack("<2i40xiqqiq", 1, 0, 0, len(content), metadata_position, 0, 0)
    content += pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(entries)) + b"".join(entries))
    content[: 32 + 512] = pack_segment(b"ZISRAWFILE", header.ljust(512, b"\0"))
    path.write_bytes(content)
    return path


def write_lif(path, pixels, axes):
    """Write one uint8 series with steps of 0.5 µm."""
    dimension_ids = {"X": 1, "Y": 2, "Z": 3, "T": 4, "λ": 5, "M": 10}
    dimensions = "".join(
        f'<DimensionDescription DimID="{dimension_ids[axis]}" NumberOfElements="{size}" Origin="1e-3" '
        f'Length="{5e-7 * (size - 1)}" Unit="m" BytesInc="{stride}" BitInc="0"/>'
        for axis, size, stride in zip(axes, pixels.shape, pixels.strides, strict=True)
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="a"><Children><Element Name="Scan"><Data><Image>'
        '<ImageDescription><Channels><ChannelDescription DataType="0" ChannelTag="0" Resolution="8" '
        'NameOfMeasuredQuantity="" Min="0" Max="255" Unit="" LUTName="Gray" IsLUTInverted="0" BytesInc="0" '
        f'BitInc="0"/></Channels><Dimensions>{dimensions}</Dimensions></ImageDescription></Image></Data>'
        f'<Memory Size="{pixels.nbytes}" MemoryBlockID="M"/></Element></Children></Element>'
        "</LMSDataContainerHeader>"
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    block_header = struct.pack("<IIBQBI", 0x70, 16, 0x2A, pixels.nbytes, 0x2A, 1) + "M".encode("utf-16-le")
    path.write_bytes(header + block_header + pixels.tobytes())
    return path


def write_mirax(path, tiles, grid_size=4):
    """Write a MIRAX at 0.25 µm per pixel. `tiles` maps (row, column) to 64×64 RGB pixels."""
    directory, slide_id = path.with_suffix(""), "0" * 32
    directory.mkdir()
    path.write_bytes(imagecodecs.jpeg8_encode(make_noise(8, 8, 3)))
    (directory / "Slidedat.ini").write_text(
        f"[GENERAL]\nSLIDE_VERSION=01.03\nSLIDE_ID={slide_id}\nIMAGENUMBER_X={grid_size}\n"
        f"IMAGENUMBER_Y={grid_size}\nOBJECTIVE_MAGNIFICATION=20\nCameraImageDivisionsPerSide=1\n"
        "[HIERARCHICAL]\nHIER_COUNT=1\nNONHIER_COUNT=1\nINDEXFILE=Index.dat\nHIER_0_NAME=Slide zoom level\n"
        "HIER_0_COUNT=1\nHIER_0_VAL_0_SECTION=LEVEL_0\nNONHIER_0_NAME=Scan data layer\nNONHIER_0_COUNT=1\n"
        "NONHIER_0_VAL_0=Unused\n[DATAFILE]\nFILE_COUNT=1\nFILE_0=Data0000.dat\n"
        "[LEVEL_0]\nOVERLAP_X=0\nOVERLAP_Y=0\nMICROMETER_PER_PIXEL_X=0.25\nMICROMETER_PER_PIXEL_Y=0.25\n"
        "IMAGE_FORMAT=PNG\nIMAGE_FILL_COLOR_BGR=16777215\nDIGITIZER_WIDTH=64\nDIGITIZER_HEIGHT=64\n"
        "IMAGE_CONCAT_FACTOR=0\n"
    )
    data, records = b"", b""
    for (row, column), pixels in tiles.items():
        encoded = imagecodecs.png_encode(pixels)
        records += struct.pack("<4i", row * grid_size + column, len(data), len(encoded), 0)
        data += encoded
    (directory / "Data0000.dat").write_bytes(data)
    # The root pointers, the pointer of level 0, an empty first page, and the page of records.
    pointers = struct.pack("<7i", 45, 0, 49, 0, 57, len(tiles), 0)
    (directory / "Index.dat").write_bytes(f"01.02{slide_id}".encode() + pointers + records)
    return path


def write_dicom_level(path, pixels, series_number=1, pixel_size=0.5):
    """Write one uncompressed level of a whole-slide series, in 64×64 tiles."""
    import pydicom

    dataset, measures, group = pydicom.Dataset(), pydicom.Dataset(), pydicom.Dataset()
    measures.PixelSpacing = [pixel_size / 1000] * 2
    group.PixelMeasuresSequence = [measures]
    height, width = pixels.shape[:2]
    tiles = pixels.reshape(height // 64, 64, width // 64, 64, 3).swapaxes(1, 2).reshape(-1, 64, 64, 3)
    dataset.SOPClassUID = pydicom.uid.VLWholeSlideMicroscopyImageStorage
    dataset.set_pixel_data(tiles, "RGB", 8)
    dataset.SeriesInstanceUID = f"1.2.3.{series_number}"
    dataset.ImageType = ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    dataset.DimensionOrganizationType = "TILED_FULL"
    dataset.TotalPixelMatrixRows, dataset.TotalPixelMatrixColumns = height, width
    dataset.TotalPixelMatrixFocalPlanes = 1
    dataset.SharedFunctionalGroupsSequence = [group]
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_trestle(path, pixels, overlap):
    """Write 64×64 tiles of `pixels`, of which neighbors share `overlap` pixels."""
    rows, columns = (
        np.concatenate([np.arange(start, start + 64) for start in range(0, size - overlap, 64 - overlap)])
        for size in pixels.shape[:2]
    )
    description = f"OverlapsXY= {overlap} {overlap};Objective Power=10;Background Color=FFFFFF"
    options = RGB_TILES | {"compression": "zlib", "software": "MedScan v3.4", "resolution": (0.5, 0.5)}
    tifffile.imwrite(path, pixels[rows][:, columns], description=description, **options)
    return path


def write_scn(path, regions, macro):
    """Write a Leica SCN at 500 nm per pixel. `regions` holds (pixels, (top, left)), in pixels."""

    def format_image(name, pixels, ifd, offset, size):
        height, width = pixels.shape[:2]
        return (
            f'<image name="{name}"><pixels sizeX="{width}" sizeY="{height}">'
            f'<dimension sizeX="{width}" sizeY="{height}" r="0" ifd="{ifd}"/></pixels>'
            f'<view sizeX="{size[1]}" sizeY="{size[0]}" offsetX="{offset[1]}" offsetY="{offset[0]}"/>'
            "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>"
            "<illuminationSettings><illuminationSource>brightfield</illuminationSource>"
            "</illuminationSettings></scanSettings></image>"
        )

    images = [format_image("image_0", macro, 0, (0, 0), (1_000_000, 2_000_000))]
    for ifd, (pixels, offset) in enumerate(regions, start=1):
        size = np.multiply(pixels.shape[:2], 500)
        images.append(format_image(f"region{ifd}", pixels, ifd, np.multiply(offset, 500), size))
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="2000000" sizeY="1000000">{"".join(images)}</collection></scn>'
    )
    options = RGB_TILES | {"resolutionunit": "centimeter", "compression": "zlib"}
    with tifffile.TiffWriter(path, bigtiff=True) as writer:
        writer.write(macro, description=description, resolution=(625, 625), **options)
        for pixels, _ in regions:
            writer.write(pixels, resolution=(20000, 20000), **options)
    return path
