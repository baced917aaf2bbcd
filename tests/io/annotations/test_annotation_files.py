import gzip
import json
import zipfile

import numpy as np
import pytest
import tifffile
from roifile import ROI_TYPE, ImagejRoi

from napari_segjury._utils.errors import InputError
from napari_segjury.image.image import Image
from napari_segjury.io.images import read_image
from napari_segjury.io.labels import read_annotations, read_labels, read_truth
from napari_segjury.options import LabelOptions


def make_square(x, y, size):
    return [[x, y], [x + size, y], [x + size, y + size], [x, y + size], [x, y]]


def make_feature(coordinates, name=None, kind="Polygon", object_type="annotation"):
    properties = {"objectType": object_type} | ({"classification": {"name": name}} if name else {})
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": coordinates},
        "properties": properties,
    }


@pytest.fixture
def write_geojson(tmp_path):
    def write_content(content, encoding="utf-8"):
        (tmp_path / "a.geojson").write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
        return tmp_path / "a.geojson"

    return write_content


def compute_areas(labels):
    return np.bincount(labels.ravel())[1:].tolist()


HOLED_POLYGON = make_feature([make_square(0, 0, 10), make_square(2, 2, 4)], "Tumör")
MULTIPOLYGON = make_feature([[make_square(20, 0, 3)], [make_square(30, 0, 2)]], "Stroma", "MultiPolygon")
SHAPE = (40, 40)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        {"type": "FeatureCollection", "features": [HOLED_POLYGON]},
        [HOLED_POLYGON],
        HOLED_POLYGON,
        HOLED_POLYGON["geometry"],
    ],
)
def test_geojson_containers_and_encodings(write_geojson, content, encoding):
    assert compute_areas(read_labels(write_geojson(content, encoding), like=SHAPE)) == [84]


def test_geojson_classes(write_geojson):
    path = write_geojson([HOLED_POLYGON, MULTIPOLYGON, make_feature([5, 5], kind="Point")])
    label_image = read_truth(path, like=np.zeros((*SHAPE, 3)))
    assert compute_areas(label_image.labels) == [84, 13]
    assert "skipped" in label_image.notes[0]
    assert np.count_nonzero(read_labels(path, like=SHAPE, target="stroma")) == 13
    classes = read_truth(path, like=SHAPE, kind="classes")
    assert (compute_areas(classes.labels), classes.class_names) == ([13, 84], {1: "Stroma", 2: "Tumör"})


@pytest.mark.parametrize(
    ("names", "options"),
    [(("Region*", "Ignore*"), {}), (("ROI", "Fold"), {"region_class": "roi", "ignore": "Fold"})],
)
def test_region_and_ignore_classes(write_geojson, names, options):
    path = write_geojson(
        [
            HOLED_POLYGON,
            MULTIPOLYGON,
            make_feature([make_square(0, 0, 15)], names[0]),
            make_feature([make_square(0, 0, 2)], names[1]),
        ]
    )
    label_image = read_truth(path, like=SHAPE, **options)
    assert (label_image.region.sum(), compute_areas(label_image.labels)) == (225 - 4, [80])


def test_annotation_containing_detections_is_a_region(write_geojson):
    label_image = read_truth(
        write_geojson(
            [make_feature([make_square(0, 0, 20)]), make_feature([make_square(5, 5, 3)], object_type="cell")]
        ),
        like=SHAPE,
    )
    assert (label_image.region.sum(), np.count_nonzero(label_image.labels)) == (400, 9)


def test_rasterize_slide_window(write_geojson):
    annotations = read_annotations(
        write_geojson([make_feature([make_square(90_000, 50_000, 400)], "Tumor"), HOLED_POLYGON])
    )
    labels = annotations.rasterize_window(
        (200, 200), LabelOptions(), origin=(49_960, 89_920), downsample=4
    ).labels
    assert labels[10:110, 20:120].all()
    assert np.count_nonzero(labels) == 100**2
    assert annotations.get_bounding_boxes("Tumor").tolist() == [[50_000, 90_000, 50_400, 90_400]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ([HOLED_POLYGON], {"like": None}, "like="),
        ([HOLED_POLYGON], {"region_class": "ROI"}, "Tumör"),
        ([make_feature([make_square(500, 500, 5)])], {}, "outside"),
        ([make_feature([make_square(float("nan"), 0, 5)])], {}, "coordinates"),
        ({"version": 1}, {}, "not GeoJSON"),
    ],
)
def test_invalid_geojson_raises(write_geojson, content, options, message):
    with pytest.raises(InputError, match=message):
        read_labels(write_geojson(content), **{"like": SHAPE} | options)


def rasterize_roi(tmp_path, shape=SHAPE, **fields):
    ImagejRoi(**fields).tofile(tmp_path / "a.roi")
    return read_labels(tmp_path / "a.roi", like=shape)


@pytest.mark.parametrize(("left", "first", "count"), [(40_000, 40_000, 100), (-3, 0, 70)])
def test_rectangles_at_16_bit_coordinate_limits(tmp_path, left, first, count):
    left, right = np.array([left, left + 10]).astype(np.int16).tolist()
    labels = rasterize_roi(
        tmp_path, (12, 40_100), roitype=ROI_TYPE.RECT, left=left, right=right, top=1, bottom=11
    )
    assert (np.count_nonzero(labels), np.nonzero(labels)[1].min()) == (count, first)


def test_oval_roi(tmp_path):
    y, x = np.indices(SHAPE) + 0.5
    labels = rasterize_roi(tmp_path, roitype=ROI_TYPE.OVAL, left=4, right=34, top=10, bottom=30)
    assert np.array_equal(labels, np.hypot((x - 19) / 15, (y - 20) / 10) < 1)


def test_rounded_rectangle_roi(tmp_path):
    rounded = rasterize_roi(tmp_path, roitype=ROI_TYPE.RECT, right=30, bottom=30, rounded_rect_arc_size=20)
    assert rounded.sum() == pytest.approx(900 - (4 - np.pi) * 100, abs=4)


def test_composite_roi_with_bezier_segment(tmp_path):
    parabola = np.array([0, 0, 0, 2, 15, 60, 30, 0, 4], np.float32)
    labels = rasterize_roi(tmp_path, roitype=ROI_TYPE.RECT, multi_coordinates=parabola, shape_roi_size=9)
    assert labels.sum() == pytest.approx(2 / 3 * 30 * 30, abs=6)


def test_roi_set_ignores_macos_metadata(tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for x, name in [(0, "nucleus-1"), (10, "nucleus-2"), (20, "debris")]:
            archive.writestr(
                f"set/{name}.roi", ImagejRoi.frompoints(make_square(x, 0, 4), name=name).tobytes()
            )
        archive.writestr("__MACOSX/set/._debris.roi", b"\0")
    assert compute_areas(read_labels(tmp_path / "set.zip", like=SHAPE, target="nucleus")) == [16, 16]


def test_rgb_shape_is_not_a_stack(write_geojson):
    assert read_labels(write_geojson([HOLED_POLYGON]), like=(*SHAPE, 3)).shape == SHAPE


@pytest.mark.parametrize(
    ("leading", "fields", "plane"),
    [
        ((3, 4), {"t_position": 3, "z_position": 2}, [2, 1]),
        ((4,), {"t_position": 1, "z_position": 2, "c_position": 2}, [1]),
        ((4,), {"t_position": 3, "z_position": 1}, [2]),
        ((4,), {"position": 4}, [3]),
        ((4,), {"name": "0002-0001-0001"}, [1]),
    ],
)
def test_roi_position_selects_the_plane(tmp_path, leading, fields, plane):
    labels = rasterize_roi(tmp_path, (*leading, *SHAPE), roitype=ROI_TYPE.RECT, right=3, bottom=3, **fields)
    assert np.argwhere(labels.any(axis=(-2, -1))).tolist() == [plane]


def test_geojson_time_and_slice_indices(write_geojson):
    path = write_geojson([HOLED_POLYGON["geometry"] | {"plane": {"c": -1, "z": 1, "t": 2}}])
    assert np.argwhere(read_labels(path, like=(3, 4, *SHAPE)).any(axis=(-2, -1))).tolist() == [[2, 1]]
    with pytest.raises(InputError, match="outside a stack"):
        read_labels(path, like=(4, *SHAPE))


def test_tma_core_is_the_region_of_its_cells(write_geojson):
    core, cell = (
        make_feature([make_square(0, 0, 20)], object_type="tmaCore"),
        make_feature([make_square(5, 5, 3)], object_type="cell"),
    )
    assert np.count_nonzero(read_labels(write_geojson([core, cell]), like=SHAPE)) == 9


def count_foreground_pixels(path, **options):
    return np.count_nonzero(read_labels(path, like=(100, 100), **options))


def make_square_feature(x, y, size, name=None, object_type="annotation"):
    return make_feature([make_square(x, y, size)], name, object_type=object_type)


@pytest.mark.parametrize("options", [{}, {"ignore": "Fold"}, {"background": "Stroma"}, {"kind": "classes"}])
@pytest.mark.parametrize(
    ("name", "is_scored"),
    [("Background*", True), ("Artefact*", False), ("Ignore*", False), ("Tumor: Fold*", False)],
)
def test_asterisk_classes_are_not_foreground(write_geojson, name, is_scored, options):
    path = write_geojson([make_square_feature(0, 0, 10, "Tumor"), make_square_feature(50, 50, 50, name)])
    label_image = read_truth(path, like=(100, 100), **options)
    assert np.count_nonzero(label_image.labels) == 100
    assert (label_image.region is None or label_image.region[60, 60]) == is_scored
    assert name not in label_image.class_names.values()
    assert count_foreground_pixels(path, target=name) == 2500


def test_objects_inside_a_background_polygon_are_kept(write_geojson):
    features = [make_square_feature(0, 0, 90, "Background*"), make_square_feature(5, 5, 10, "Tumor")]
    assert (
        count_foreground_pixels(write_geojson([*features, make_square_feature(8, 8, 2, "Background*")])) == 96
    )


def test_default_regions_are_not_objects_when_another_region_class_is_set(write_geojson):
    features = [make_square_feature(0, 0, 50, "ROI"), make_square_feature(0, 0, 40, "Region*")]
    features += [make_square_feature(0, 0, 30), make_square_feature(5, 5, 3, object_type="cell")]
    assert count_foreground_pixels(write_geojson(features), region_class="ROI") == 9


@pytest.mark.parametrize(
    ("key", "parent_type", "child_type"),
    [
        ("id", "PathAnnotationObject", "PathCellObject"),
        ("id", "TMACoreObject", "PathDetectionObject"),
        ("id", "PathAnnotationObject", "PathTileObject"),
        ("object_type", "tma_core", "annotation"),
        ("type", "annotation", "detection"),
        ("objectType", "annotation", "tile"),
        ("objectType", "tile", "cell"),
    ],
)
def test_object_types_of_every_qupath_version(write_geojson, key, parent_type, child_type):
    features = [make_square_feature(0, 0, 90), make_square_feature(20, 20, 10)]
    for feature, object_type in zip(features, (parent_type, child_type), strict=True):
        feature["properties"] = {}
        (feature if key == "id" else feature["properties"])[key] = object_type
    assert count_foreground_pixels(write_geojson(features)) == 100


@pytest.mark.parametrize("key", ["childObjects", "children"])
def test_hierarchy_without_root_and_missing_cores(write_geojson, key):
    cores = [make_square_feature(x, 0, 10, object_type="tmaCore") for x in (0, 20)]
    cores[1]["properties"]["isMissing"] = True
    root = {"type": "Feature", "geometry": {}, "properties": {"objectType": "root", key: cores}}
    assert count_foreground_pixels(write_geojson(root)) == 100


def test_detections_on_another_plane_do_not_make_a_region(write_geojson):
    cell = make_square_feature(5, 5, 3, object_type="cell")
    cell["geometry"]["plane"] = {"c": -1, "z": 1, "t": 0}
    labels = read_labels(write_geojson([make_square_feature(0, 0, 20), cell]), like=(2, *SHAPE))
    assert np.count_nonzero(labels, axis=(1, 2)).tolist() == [400, 9]


@pytest.mark.parametrize(
    "classification",
    [
        {"name": "Tumor: Positive"},
        {"names": ["Tumor", "Positive"]},
        {"name": "Positive", "parentClass": {"name": "Tumor"}},
        ["Tumor", "Positive"],
    ],
)
def test_class_selects_its_derived_classes(write_geojson, classification):
    cells = [make_square_feature(x, 0, 3, "Tumor: Negative", "cell") for x in (0, 10)]
    cells[0]["properties"]["classification"] = classification
    path = write_geojson([make_square_feature(0, 0, 50, "Tumor"), *cells])
    areas = [
        count_foreground_pixels(path, target=key) for key in ("Tumor", "positive", "Tumor: Positive", "Tum")
    ]
    assert areas == [18, 9, 9, 0]


def test_nucleus_target_selects_the_nucleus_geometry(write_geojson):
    cells = [make_square_feature(x, 0, 10, name, "cell") for x, name in ((0, "Tumor"), (20, "Stroma"))]
    for cell, (x, size) in zip(cells, ((2, 4), (22, 3)), strict=True):
        cell["nucleusGeometry"] = make_square_feature(x, 2, size)["geometry"]
    path = write_geojson(cells)
    whole_cells = read_truth(path, like=SHAPE)
    assert compute_areas(whole_cells.labels) == [100, 100]
    assert "Nucleus" in whole_cells.notes[0]
    assert compute_areas(read_labels(path, like=SHAPE, target="nucleus")) == [16, 9]
    assert count_foreground_pixels(path, target="Stroma: Nucleus") == 9
    classes = read_truth(path, like=SHAPE, target="nucleus", kind="classes")
    assert (compute_areas(classes.labels), classes.class_names) == ([9, 16], {1: "Stroma", 2: "Tumor"})
    assert read_annotations(path).target_names == ["Nucleus", "Stroma", "Tumor"]


def test_qupath_ellipse_is_restored_from_its_bounding_box(write_geojson):
    diamond = {"type": "Polygon", "coordinates": [[[4, 20], [19, 10], [34, 20], [19, 30]]], "isEllipse": True}
    y, x = np.indices(SHAPE) + 0.5
    expected = np.hypot((x - 19) / 15, (y - 20) / 10) < 1
    assert np.array_equal(read_labels(write_geojson(diamond), like=SHAPE), expected)


@pytest.mark.parametrize("name", ["a.zip", "a.geojson.gz"])
def test_compressed_export_is_read(tmp_path, monkeypatch, name):
    content = json.dumps({"type": "FeatureCollection", "features": [make_square_feature(0, 0, 10)]}).encode()
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(content))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.geojson", content)
        archive.writestr("__MACOSX/._a.geojson", b"\0")
    assert count_foreground_pixels(tmp_path / name) == 100
    monkeypatch.setattr("napari_segjury.io.geojson._MAX_DECOMPRESSED_BYTES", 100)
    with pytest.raises(InputError, match="expands to more than"):
        count_foreground_pixels(tmp_path / name)


def test_archive_with_several_geojson_files_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("a.geojson", "b.geojson"):
            archive.writestr(name, "[]")
    with pytest.raises(InputError, match="2 GeoJSON files"):
        count_foreground_pixels(tmp_path / "a.zip")


def write_rois(path, positions):
    """Write a 10×10 square for each dict of ROI fields in ``positions``, each at its own column."""
    with zipfile.ZipFile(path, "w") as archive:
        for index, fields in enumerate(positions):
            roi = ImagejRoi(
                roitype=ROI_TYPE.RECT, left=10 * index, right=10 * index + 10, bottom=10, **fields
            )
            archive.writestr(f"{roi.name or index}.roi", roi.tobytes())
    return path


def test_rois_on_two_channels_lie_on_one_plane(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.tif", np.zeros((2, 64, 64), np.uint16), imagej=True, metadata={"axes": "CYX"}
    )
    path = write_rois(tmp_path / "a.zip", [{"position": n, "name": f"{n:04}-0005-0005"} for n in (1, 2)])
    assert np.count_nonzero(read_labels(path, like=read_image(tmp_path / "a.tif"))) == 200
    with pytest.raises(InputError, match="several planes"):
        read_labels(path, like=(64, 64))


@pytest.mark.parametrize(
    ("axes", "positions", "expected_planes"),
    [
        ("TZYX", [{"t_position": 2}], [[1, 0], [1, 1], [1, 2]]),
        ("TZYX", [{"z_position": 3}], [[0, 2], [1, 2]]),
        ("TZYX", [{"position": 2}], [[0, 1], [1, 1]]),
        ("TZYX", [{"position": 2}, {"position": 10}], [[0, 0], [1, 1]]),
        ("TZYX", [{"name": "0009-0005-0005-1"}], [[1, 1]]),
        ("ZYX", [{"c_position": 2, "name": "0002-0005-0005"}], [[0], [1], [2]]),
        ("ZYX", [{"position": 3}], [[2]]),
        ("ZYX", [{"position": 3, "name": "0003-0005-0005"}], [[1]]),
        ("TYX", [{"z_position": 1, "t_position": 3}], [[2]]),
        ("TYX", [{"z_position": 1}], [[0], [1], [2]]),
    ],
)
def test_roi_positions_on_a_two_channel_hyperstack(tmp_path, axes, positions, expected_planes):
    image = Image(np.zeros((2, 3, *SHAPE, 2)[-len(axes) - 1 :]), ("a", "b"), axes=axes)
    labels = read_labels(write_rois(tmp_path / "a.zip", positions), like=image)
    assert np.argwhere(labels.any(axis=(-2, -1))).tolist() == expected_planes


def test_roi_without_stored_name_takes_its_slice_from_the_file_name(tmp_path):
    ImagejRoi(roitype=ROI_TYPE.RECT, right=3, bottom=3).tofile(tmp_path / "0002-0001-0001.roi", name="")
    labels = read_labels(tmp_path / "0002-0001-0001.roi", like=(3, *SHAPE))
    assert np.count_nonzero(labels, axis=(1, 2)).tolist() == [0, 9, 0]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([make_feature([[[index / 25, 2048 * (index % 2)] for index in range(50_000)]])], "cross the rows"),
        ([make_square_feature(0, 0, 2048)] * 400, "cover the image"),
    ],
)
def test_absurd_polygons_are_rejected(write_geojson, features, message):
    with pytest.raises(InputError, match=f"a.geojson: .*{message}"):
        read_labels(write_geojson(features), like=(2048, 2048))


def test_absurd_number_of_large_ovals_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("napari_segjury.io.imagej._MAX_CURVE_POINTS", 10_000)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for index in range(5):
            archive.writestr(
                f"{index}.roi", ImagejRoi(roitype=ROI_TYPE.OVAL, right=30_000, bottom=30_000).tobytes()
            )
    with pytest.raises(InputError, match="too many large curves"):
        read_labels(tmp_path / "a.zip", like=SHAPE)
