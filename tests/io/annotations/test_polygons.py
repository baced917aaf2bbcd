import numpy as np
import pytest
import shapely
from skimage.measure import points_in_poly

from napari_segjury.io.labels import write_mask
from napari_segjury.io.polygons import rasterize_napari_shapes, rasterize_polygons

SINGLE_LABEL = np.ones(1, bool)


@pytest.mark.parametrize("seed", range(20))
def test_rasterization_matches_point_in_polygon_test(seed):
    rng = np.random.default_rng(seed)
    ring = rng.uniform(-20, 90, (rng.integers(3, 12), 2))
    origin, step = rng.uniform(-10, 30, 2), rng.uniform(0.5, 3)
    centers = (np.indices((23, 31)).reshape(2, -1).T + 0.5) * step + origin
    expected = points_in_poly(centers[:, ::-1], ring).reshape(23, 31)
    assert np.array_equal(rasterize_polygons([[ring]], SINGLE_LABEL, (23, 31), tuple(origin), step), expected)


def test_polygons_that_share_an_edge_leave_no_gap_and_no_overlap():
    upper, lower = np.array([[0, 0], [8, 0], [8, 8]]), np.array([[0, 0], [8, 8], [0, 8]])
    assert (
        rasterize_polygons([[upper]], SINGLE_LABEL, (8, 8))
        ^ rasterize_polygons([[lower]], SINGLE_LABEL, (8, 8))
    ).all()


@pytest.mark.parametrize("seed", range(10))
def test_contours_are_valid_and_match_pixel_areas(tmp_path, seed):
    labels = np.random.default_rng(seed).choice([0, 1, 1, 1, 2], (14, 17))
    write_mask(labels, tmp_path / "a.geojson")
    shapes = shapely.get_parts(shapely.from_geojson((tmp_path / "a.geojson").read_bytes()))
    assert shapely.area(shapes).tolist() == [(labels == label).sum() for label in (1, 2)]
    assert shapely.is_valid(shapes).all()


def make_rectangle(top, left, bottom, right):
    return np.array([[top, left], [top, right], [bottom, right], [bottom, left]], float)


def test_napari_shapes_are_rasterized():
    shapes = [
        make_rectangle(2, 3, 12, 8),
        make_rectangle(15.2, 15.2, 35.2, 35.2),
        make_rectangle(0, 0, 30, 30),
    ]
    label_image = rasterize_napari_shapes(shapes, ["rectangle", "ellipse", "path"], (40, 40))
    y, x = np.indices((40, 40))
    expected = 2 * (np.hypot(y - 25.2, x - 25.2) < 10)
    expected[2:12, 3:8] = 1
    assert np.array_equal(label_image.labels, expected)
    assert "1 points or open lines" in label_image.notes[0]


def test_napari_shapes_stay_on_their_plane():
    shape = np.column_stack([np.full(4, 2), make_rectangle(0, 0, 3, 3)])
    labels = rasterize_napari_shapes([shape], ["polygon"], (4, 8, 8)).labels
    assert labels.sum(axis=(1, 2)).tolist() == [0, 0, 9, 0]


@pytest.mark.parametrize("seed", range(5))
def test_row_bands_do_not_change_the_raster(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    polygons, labels = [[rng.uniform(-10, 60, (9, 2))] for _ in range(6)], np.arange(1, 7)
    expected = rasterize_polygons(polygons, labels, (40, 50))
    monkeypatch.setattr("napari_segjury.io.polygons._CROSSING_BATCH_SIZE", 7 * 3**seed)
    assert np.array_equal(rasterize_polygons(polygons, labels, (40, 50)), expected)
