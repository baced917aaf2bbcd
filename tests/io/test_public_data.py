"""The public samples, against counts made with other tools."""

import numpy as np
import pytest
from PIL import Image

from napari_segjury._utils.errors import InputError
from napari_segjury.io.images import read_image
from napari_segjury.io.labels import read_label_images, read_labels, read_truth
from napari_segjury.studies.pairing import pair_directories
from tests.shared import DATA, MICROSCOPY_SETS, needs_data

pytestmark = needs_data
FORMATS = DATA / "formats"


def find_data_file(pattern):
    (path,) = DATA.glob(pattern)
    return path


@pytest.mark.parametrize(
    ("pattern", "shape", "is_rgb", "spacing"),
    [
        ("coelho-u2os/images/dna-11.png", (1030, 1349), False, None),
        ("formats/cellpose/caulo_15.tif", (281, 310), False, None),
        ("formats/imagej/xyc_16bit*", (341, 341, 2), False, (0.39, 0.39)),
        ("formats/imagej/xyc_8bit*", (354, 475, 2), False, None),
        ("formats/imagej/xyzc*", (17, 88, 89, 2), False, (0.4, 0.094, 0.094)),
        ("formats/inverted-lut/m02g_crop.png", (525, 631), False, None),
        ("formats/jpeg-mask/0.jpg", (289, 400), False, None),
        ("formats/ome-tiff/*_ac.ome.tiff", (60, 60, 5), False, None),
        ("formats/ome-tiff/rand*", (512, 128, 3), True, (0.29, 0.29)),
        ("formats/ome-tiff/tile*", (256, 256, 2), False, None),
        ("formats/slides/cmu*", (2967, 2220, 3), True, (0.499, 0.499)),
        ("formats/slides/diagnostic*", (525, 468, 3), True, None),
        ("formats/slides/tcga-green*", (631, 754, 3), True, None),
        ("formats/slides/tcga-red*", (448, 471, 3), True, None),
        ("formats/stack-3d/img3d.tif", (31, 61, 57), False, None),
    ],
)
def test_image_shape_color_and_spacing(pattern, shape, is_rgb, spacing):
    image = read_image(find_data_file(pattern))
    assert (image.shape, image.is_rgb, image.spacing) == (shape, is_rgb, pytest.approx(spacing, abs=5e-4))


@pytest.mark.parametrize(
    ("pattern", "label_count", "pixel_count"),
    [
        ("emds5*/masks/EMDS5-g01-19-GTM.png", 1, 14_059),
        ("coelho-u2os/masks/dna-11.png", 28, 230_526),
        ("wbc-smears/masks/002.png", 2, 16_276),
        ("drosophila-discs/masks/img_12.png", 2, pytest.approx(152_100, abs=100)),
        ("formats/jpeg-mask/0_binary.jpg", 1, 82_174),
        ("formats/palette/*White.png", 58, 22_124),
        ("formats/inverted-lut/m02g_crop_seg.tif", 1, 21_395),
    ],
)
def test_mask_label_and_pixel_counts(pattern, label_count, pixel_count):
    mask = read_labels(find_data_file(pattern))
    assert (len(np.unique(mask)) - 1, np.count_nonzero(mask)) == (label_count, pixel_count)


@pytest.mark.parametrize(
    "pattern", ["*/*_cp_masks.tif", "*/blobs-lbl2.tif", "*/mask3d.tif", "*/*_labels.tif"]
)
def test_label_images_keep_stored_values(pattern):
    import tifffile

    path = find_data_file(f"formats/{pattern}")
    assert np.array_equal(read_labels(path), tifffile.imread(path))


def read_reference_foreground(name, path):
    """Return the foreground by a fixed threshold for the dataset ``name``."""
    if path.is_dir():
        return np.any([read_reference_foreground(name, child) for child in path.iterdir()], axis=0)
    with Image.open(path) as pillow_image:
        values = np.asarray(pillow_image)
    values = values[..., :3].max(axis=2) if values.ndim == 3 else values
    return values >= (128 if name.startswith(("emds", "lang", "dros", "wbc")) else 1)


@pytest.mark.parametrize("name", MICROSCOPY_SETS)
def test_every_dataset_pairs_and_reads_with_defaults(name):
    pairing = pair_directories(
        DATA / name / "images", DATA / name / "masks", match=r"([A-P]\d\d)_" if "worms" in name else None
    )
    assert pairing.unpaired_images == pairing.unpaired_masks == ()
    for pair in pairing.pairs:
        mismatch_count = np.count_nonzero(
            (read_labels(pair.mask) != 0) != read_reference_foreground(name, pair.mask)
        )
        assert mismatch_count <= (200 if "drosophila" in name else 0)  # where red blends into green


def test_mask_with_an_extra_row_raises():
    image = read_image(DATA / "langerhans-islets/images/gtExoIsl_13.jpg")
    with pytest.raises(InputError, match=r"1200×1600.*1199×1600.*crop"):
        read_labels(DATA / "langerhans-islets/masks/gtExoIsl_13.png", like=image)


def test_bsds_file_has_several_annotators():
    annotations = read_label_images(
        DATA / "bsds500/masks/2018.mat", like=read_image(DATA / "bsds500/images/2018.jpg")
    )
    assert len(annotations) > 1
    assert all(label_image.kind == "regions" and label_image.labels.min() == 1 for label_image in annotations)


def test_roi_set_matches_its_label_image():
    objects = read_labels(FORMATS / "imagej-roi/measure_shapes_labels.tif")
    rasterized = read_labels(FORMATS / "imagej-roi/measure_shapes_rois.zip", like=objects)
    for label in (1, 2, 3):
        inside = rasterized == label
        original = objects == np.bincount(objects[inside]).argmax()
        assert (inside & original).sum() > 0.8 * (inside | original).sum()


@pytest.mark.parametrize("name", ["rectangle", "oval", "polygon", "freehand", "composite-brush-donut"])
def test_roi_area_matches_shapely(name):
    import roifile
    import shapely

    path = FORMATS / f"imagej-roi/{name}.roi"
    polygons = [
        shapely.make_valid(shapely.Polygon(ring)) for ring in roifile.roiread(path).coordinates(multi=True)
    ]
    area = (
        np.pi * 34 * 37 / 4
        if name == "oval"
        else abs(polygons[0].area - sum(part.area for part in polygons[1:]))
    )
    assert read_labels(path, like=(200, 200)).sum() == pytest.approx(area, rel=0.01)


def test_polyline_is_skipped():
    label_image = read_truth(FORMATS / "imagej-roi/polyline.roi", like=(200, 200))
    assert not label_image.labels.any()
    assert "skipped" in label_image.notes[0]


@pytest.mark.parametrize(("name", "count"), [("TD_01_verysmall_mIF", 6), ("polygons", 3)])
def test_qupath_areas_match_shapely(name, count):
    import json

    from shapely.geometry import shape

    path = FORMATS / f"qupath/{name}.geojson"
    content = json.loads(path.read_bytes())
    features = content if isinstance(content, list) else content["features"]
    areas = [shape(feature["geometry"]).area for feature in features[:count]]
    assert np.bincount(read_labels(path, like=(2500, 2500)).ravel())[1:] == pytest.approx(areas, rel=0.01)
