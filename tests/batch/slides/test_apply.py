"""Compares the results on tiled slides with those of the same recipe on the whole image."""

import json
from functools import partial
from threading import Event

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from skimage import measure

import napari_segjury as sj
from napari_segjury._utils.cluster import WorkerPool
from napari_segjury._utils.parallel import Cancelled, cancellation_scope
from napari_segjury.batch.apply import apply_recipe
from napari_segjury.batch.slides import apply
from napari_segjury.batch.slides.blocks import BlockReader, BlockRunner
from napari_segjury.batch.slides.objects import clean_slide_specimen, count_components_and_corners
from napari_segjury.image.image import Image
from napari_segjury.image.label_image import LabelImage
from napari_segjury.io.slide_reader import open_slide
from napari_segjury.io.slide_writer import open_spool_file
from napari_segjury.learning.dataset import TrainingExample
from napari_segjury.learning.fitting import fit_learners
from napari_segjury.methods.postprocessing import apply_cleanup
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.recipe import Recipe
from napari_segjury.recipe.tasks import InstanceSplitting
from napari_segjury.recipe.vote import Vote
from napari_segjury.samples.synthetic import make_sample
from tests.io.slides import generated
from tests.recipe.cells import make_cells
from tests.shared import compute_dice

pytestmark = pytest.mark.usefixtures("small_blocks")

TISSUE, TISSUE_MASK = make_sample("tissue", shape=(300, 421))
NUCLEI, _ = make_sample("nuclei", shape=(300, 421))


def make_recipe(method, **options):
    return Recipe(step=MethodSettings.from_options(method, **options))


def apply_to_pixels(recipe, pixels, directory, pixel_size=None, **options):
    """Return the written mask and the batch."""
    path = generated.write_tiff(directory / "s.tif", np.asarray(pixels), pixel_size)
    batch = apply_recipe(recipe, path, directory / "out", **options)
    assert not batch.failures
    return tifffile.imread(directory / "out/s_mask.tif"), batch


@pytest.mark.parametrize("cleanup", ["light", "specimen", "none"])
@pytest.mark.parametrize(
    ("image", "method", "options"),
    [
        (TISSUE, "IMJ_OTSU", {}),
        (TISSUE, "KM_LAB", {}),
        (
            Image(TISSUE.pixels * np.uint16(16), TISSUE.channels),
            "IMJ_MEAN",
            {"channel": "eosin", "smooth": 2.5},
        ),
        (Image(NUCLEI.pixels / np.float32(7)), "KM_GRAY", {"smooth": 1}),
    ],
    ids=["threshold", "k-means", "16-bit stain", "float"],
)
def test_calibrated_tiles_equal_whole_image(tmp_path, image, method, options, cleanup):
    recipe = make_recipe(method, cleanup=cleanup, **options).frozen([image])
    mask, batch = apply_to_pixels(recipe, image, tmp_path)
    expected, row = recipe.apply(image), batch.measurements.iloc[0]
    np.testing.assert_array_equal(mask, expected * 255)
    assert (row.area_px, row.object_count) == (expected.sum(), measure.label(expected).max())
    totals = row.filter(like="total_intensity").to_numpy(float)
    np.testing.assert_allclose(totals, image.pixels[expected].sum(axis=0, dtype=float))
    np.testing.assert_array_equal(sj.read_labels(tmp_path / "out/s_mask.geojson", like=image) != 0, expected)


@pytest.mark.parametrize(
    ("image", "method"), [(TISSUE, "IMJ_OTSU"), (NUCLEI, "IMJ_OTSU"), (TISSUE, "KM_RGB")]
)
def test_global_estimates_keep_empty_tiles_empty(tmp_path, monkeypatch, image, method):
    monkeypatch.setattr("napari_segjury.batch.slides.blocks.MAX_UNTILED_PIXELS", 60_000)
    empty = np.random.default_rng(0).normal(image.pixels[0].mean(axis=0), 2, image.shape).astype(np.uint8)
    pixels = np.hstack([image.pixels, empty])
    mask, _ = apply_to_pixels(make_recipe(method), pixels, tmp_path)
    assert not mask[:, 430:].any()
    assert compute_dice(mask > 0, make_recipe(method).apply(pixels)) > 0.98


def test_flattened_background_has_no_seams(tmp_path):
    pixels = NUCLEI.pixels[:300, :420]
    recipe = make_recipe("IMJ_OTSU", flatten=30).frozen([pixels])
    assert np.mean(apply_to_pixels(recipe, pixels, tmp_path)[0] != 255 * recipe.apply(pixels)) < 1e-4


@pytest.mark.parametrize("cleanup", ["specimen", "light"], ids=["voter by voter", "in one pass"])
def test_vote_equals_whole_image(tmp_path, cleanup):
    voters = [
        MethodSettings(method="IMJ_OTSU"),
        MethodSettings(method="KM_LAB_AB"),
        MethodSettings.from_options("IMJ_MEAN", cleanup=cleanup, smooth=2),
    ]
    recipe = Recipe(step=Vote(voters=voters)).frozen([TISSUE])
    mask, batch = apply_to_pixels(recipe, TISSUE, tmp_path)
    np.testing.assert_array_equal(mask > 0, recipe.apply(TISSUE))
    assert batch.measurements.total_intensity_red[0] == TISSUE.pixels[mask > 0, 0].sum()


def test_non_local_method_is_refined_along_boundary(tmp_path):
    ground_truth = cv2.GaussianBlur(TISSUE_MASK.astype(np.float32), (0, 0), 4) > 0.5
    pixels = np.random.default_rng(0).normal(np.where(ground_truth, 110, 220), 4).astype(np.uint8)
    mask, batch = apply_to_pixels(make_recipe("RG_50"), pixels, tmp_path)
    ground_truth = sj.segment(pixels, "RG_50")
    coarse = sj.segment(generated.make_pyramid(pixels)[2], "RG_50").astype(np.uint8)
    upsampled = cv2.resize(coarse, ground_truth.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    assert np.sum((mask > 0) != ground_truth) < np.sum(upsampled != ground_truth) / 5
    assert "RG_50 needs the whole image" in batch.notes[0]


@pytest.mark.parametrize("key", ["TUNED", "PIXEL"])
def test_trained_model_keeps_empty_tiles_empty(tmp_path, monkeypatch, key):
    image, ground_truth = make_sample("tissue", shape=(128, 160))
    model = fit_learners([TrainingExample(image, LabelImage(ground_truth, "binary"))], [key])[key].model
    Recipe.from_images(model, [image]).save(tmp_path / "recipe.json")
    glass = np.random.default_rng(0).normal(image.pixels[0].mean(axis=0), 2, (128, 800, 3)).astype(np.uint8)
    monkeypatch.setattr("napari_segjury.learning.base_model._SLIDE_SAMPLE_SIZE", 160)
    mask, _ = apply_to_pixels(
        tmp_path / "recipe.json", np.hstack([image.pixels, glass, image.pixels]), tmp_path
    )
    assert not mask[:, 170:950].any()
    assert (
        min(compute_dice(mask[:, :160] > 0, ground_truth), compute_dice(mask[:, 960:] > 0, ground_truth))
        > 0.93
    )


def test_split_objects_are_counted_and_measured_once(tmp_path):
    recipe = make_recipe("IMJ_OTSU").frozen([NUCLEI]).replace(instances=InstanceSplitting())
    labels, batch = apply_to_pixels(recipe, NUCLEI, tmp_path, 0.5)
    expected = recipe.apply(NUCLEI)
    assert np.unique([labels.ravel(), expected.ravel()], axis=1).shape[1] == expected.max() + 1
    assert batch.measurements.object_count[0] == labels.max() == expected.max()
    table = pd.read_csv(tmp_path / "out/objects.csv")
    expected_table = measure.regionprops_table(
        labels, NUCLEI.pixels, ["label", "centroid", "area", "intensity_mean"]
    )
    actual = table[["label", "centre_y_px", "centre_x_px", "area_px", "mean_intensity"]]
    np.testing.assert_allclose(actual, pd.DataFrame(expected_table))
    features = json.loads((tmp_path / "out/s_mask.geojson").read_bytes())["features"]
    assert sorted(shapely.geometry.shape(feature["geometry"]).area for feature in features) == sorted(
        table.area_px
    )


@given(st.integers(0, 2**32), st.floats(0.3, 0.7), st.integers(1, 5), st.sampled_from([192, 193, 230]))
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_stitched_components_equal_those_of_whole_mask(tmp_path, seed, density, cell_size, height):
    mask = np.kron(
        np.random.default_rng(seed).random((height, height)) < density, np.ones((cell_size, cell_size), bool)
    )[:height, :193]
    with open_spool_file(tmp_path) as spool:
        runner = BlockRunner(
            BlockReader(generated.make_memory_slide([mask]).get_view(1), None), WorkerPool(), spool
        )
        plane = runner.build_plane(lambda block: mask[block.slices])
        assert count_components_and_corners(plane, runner)[0] == measure.label(mask).max()
        np.testing.assert_array_equal(
            clean_slide_specimen(plane, runner).read_window(runner.full_window),
            apply_cleanup(mask, "specimen"),
        )


@pytest.mark.parametrize("pixel_size", [0.5, 0.37])
def test_slide_is_read_at_recipe_resolution(tmp_path, pixel_size):
    pixels = cv2.resize(TISSUE.pixels, (1280, 896))
    recipe = make_recipe("IMJ_OTSU", smooth=1).replace(pixel_size=2.0)
    mask, batch = apply_to_pixels(recipe, pixels, tmp_path, pixel_size)
    assert compute_dice(mask > 0, sj.segment(pixels, "IMJ_OTSU", smooth=2 / pixel_size)) > 0.98
    assert "at 2 µm per pixel" in batch.notes[0]
    assert batch.measurements.area_um2[0] == pytest.approx(np.count_nonzero(mask) * pixel_size**2, rel=0.002)
    assert compute_dice(mask > 0, sj.read_labels(tmp_path / "out/s_mask.geojson", like=pixels) > 0) > 0.999
    written = open_slide(tmp_path / "out/s_mask.tif")
    assert (written.downsamples, written.is_mask) == ((1, 4), True)
    assert written.pixel_size == pytest.approx(pixel_size)
    center_pixels = [mask[row::4, column::4] for row in (1, 2) for column in (1, 2)]
    assert (np.asarray(written.to_dask_arrays()[1]) == center_pixels).any(axis=0).all()


def test_small_slide_is_one_block(tmp_path):
    pixels = TISSUE.pixels[::3, ::3]
    np.testing.assert_array_equal(
        apply_to_pixels(make_recipe("RG_20"), pixels, tmp_path)[0] > 0, sj.segment(pixels, "RG_20")
    )


@pytest.mark.parametrize("is_requested", [False, True])
def test_excessive_contours_are_written_only_on_request(tmp_path, monkeypatch, is_requested):
    monkeypatch.setattr(apply, "MAX_CONTOUR_CORNERS", 2500)
    mask, batch = apply_to_pixels(
        make_recipe("IMJ_OTSU"), TISSUE, tmp_path, formats=["geojson"] * is_requested
    )
    path = tmp_path / "out/s_mask.geojson"
    assert (path.exists(), "no GeoJSON" not in batch.measurements.warnings[0]) == (is_requested, is_requested)
    if is_requested:
        np.testing.assert_array_equal(sj.read_labels(path, like=TISSUE) > 0, mask > 0)


def read_geometries(path):
    return [shapely.geometry.shape(item["geometry"]) for item in json.loads(path.read_bytes())["features"]]


@pytest.mark.usefixtures("plugin_registry")
@pytest.mark.parametrize(("task", "class_count"), [("binary", 1), ("classes", 3)])
def test_each_counted_object_is_one_feature(tmp_path, task, class_count):
    rng = np.random.default_rng(0)
    pixels = (rng.integers(1, class_count + 1, (200, 230)) * (rng.random((200, 230)) < 0.4)).astype(np.uint8)
    sj.register_method("IDENTITY", np.copy, task=task, halo=0)
    batch = apply_to_pixels(make_recipe("IDENTITY"), pixels, tmp_path)[1]
    geometries = read_geometries(tmp_path / "out/s_mask.geojson")
    assert len(geometries) == batch.measurements.object_count.item()
    assert sorted(shapely.area(geometries)) == sorted(np.bincount(measure.label(pixels).ravel())[1:])
    assert shapely.is_valid(geometries).all()


def test_many_small_objects_keep_their_own_features(tmp_path, monkeypatch):
    monkeypatch.setattr("napari_segjury.batch.slides.blocks.BLOCK_SIZE", 500)
    pixels = np.tile(np.pad(np.full((3, 3), 200, np.uint8), 1), (240, 240))
    apply_to_pixels(make_recipe("FIXED", level=100, foreground="bright", cleanup="none"), pixels, tmp_path)
    assert (tmp_path / "out/s_mask.geojson").read_text(encoding="utf-8").count('"Polygon"') == 57_600


def test_objects_that_the_coarse_level_cannot_resolve_are_refused(tmp_path):
    pixels = np.tile(np.pad(np.full((14, 14), 200, np.uint8), 13), (16, 16))
    path = generated.write_tiff(tmp_path / "s.tif", pixels)
    batch = apply_recipe(make_recipe("RG_50", cleanup="none"), path, tmp_path / "out")
    assert "objects are too small" in batch.failures[path]


def test_nan_pixels_are_excluded_from_intensities(tmp_path):
    pixels = np.dstack([NUCLEI.pixels, np.full(NUCLEI.shape, 5), NUCLEI.pixels]).astype(np.float32)
    pixels[::7, ::5, 1] = np.nan
    recipe = make_recipe("IMJ_OTSU", channel=0).replace(instances=InstanceSplitting())
    assert apply_to_pixels(recipe, pixels, tmp_path)[1].measurements.mean_intensity_green.item() == 5
    assert (pd.read_csv(tmp_path / "out/objects.csv").query("area_px > 1").mean_intensity_green == 5).all()


def test_nan_pixels_split_no_object(tmp_path):
    pixels, labels = make_cells(0, radius=15)
    pixels = pixels.astype(np.float32)
    pixels[::7, ::5] = np.nan
    recipe = make_recipe("IMJ_OTSU").replace(instances=InstanceSplitting())
    assert apply_to_pixels(recipe, pixels, tmp_path)[1].measurements.object_count.item() == labels.max()


def test_each_scanned_region_has_outlines_at_its_offset(tmp_path):
    pixels = np.pad(
        np.full((20, 30, 3), (90, 20, 120), np.uint8), ((30, 14), (10, 24), (0, 0)), constant_values=240
    )
    images = "".join(
        f'<image name="{name}"><pixels sizeX="64" sizeY="64">'
        f'<dimension sizeX="64" sizeY="64" r="0" ifd="{index}"/>'
        f'</pixels><view sizeX="{size}" sizeY="{size}" offsetX="{left}" offsetY="0"/></image>'
        for index, (name, size, left) in enumerate(
            [("macro", 10**6, 0), ("a", 32_000, 50_000), ("b", 32_000, 550_000)]
        )
    )
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="1000000" sizeY="1000000">{images}</collection></scn>'
    )
    with tifffile.TiffWriter(tmp_path / "s.scn", bigtiff=True) as writer:
        for text in (description, None, None):
            writer.write(pixels, description=text, photometric="rgb", metadata=None, tile=(64, 64))
    table = apply_recipe(make_recipe("IMJ_OTSU"), tmp_path / "s.scn", tmp_path / "out").measurements
    assert table.area_px.tolist() == [600, 600]
    bounds = [read_geometries(tmp_path / f"out/{name}_mask.geojson")[0].bounds for name in table.image]
    assert bounds == [(10, 30, 40, 50), (1010, 30, 1040, 50)]  # QuPath starts at the first region


@pytest.mark.parametrize("task", ["instances", "classes"])
def test_network_counts_objects_on_tiled_slide_and_in_stacks(tmp_path, task):
    def make_example(seed, size, count):
        pixels, labels = make_cells(seed, shape=(size, size), count=count, radius=8)
        if task == "classes":
            labels = np.where(labels > 0, 3 + 4 * (labels % 2), 0).astype(np.uint8)
            pixels = pixels + np.uint16(900) * (labels == 7)
        return pixels, labels

    images, ground_truths = zip(*(make_example(seed, 96, 6) for seed in range(3)), strict=True)
    recipe = sj.train_model(list(images), list(ground_truths), task=task, method="UNET", kind=task)
    pixels, expected = make_example(5, 288, 50)
    labels, batch = apply_to_pixels(recipe, pixels, tmp_path)
    assert (
        batch.measurements.object_count.item() == len(read_geometries(tmp_path / "out/s_mask.geojson")) == 50
    )
    assert np.mean(labels == expected if task == "classes" else (labels > 0) == (expected > 0)) > 0.97
    for axis in "TZ":
        tifffile.imwrite(tmp_path / f"{axis}.tif", np.stack([images[0]] * 5), metadata={"axes": f"{axis}YX"})
    batch = apply_recipe(recipe, [tmp_path / "T.tif", tmp_path / "Z.tif"], tmp_path / "stacks")
    assert batch.measurements.object_count.tolist() == [30, 6]


def test_dissimilar_slide_is_flagged(tmp_path):
    paths = [
        generated.write_tiff(tmp_path / f"{divisor}.tif", TISSUE.pixels // divisor) for divisor in (1, 3)
    ]
    batch = apply_recipe(
        Recipe.from_images(MethodSettings(method="IMJ_OTSU"), [TISSUE]), paths, tmp_path / "out"
    )
    assert list(batch.flagged) == ["3"]


def test_corrupt_tile_fails_only_its_slide(tmp_path):
    paths = [
        generated.write_tiff(tmp_path / name, TISSUE.pixels, compression="jpeg")
        for name in ("a.tif", "b.tif")
    ]
    generated.corrupt_tile(paths[0], 17, lambda data: data[:-300] + bytes(300))
    batch = apply_recipe(make_recipe("IMJ_OTSU"), paths, tmp_path / "out")
    assert "tile 17 of level 0" in batch.failures[paths[0]]
    assert sorted(path.name for path in (tmp_path / "out").glob("*mask*")) == ["b_mask.geojson", "b_mask.tif"]


@pytest.mark.parametrize("cancel_percentage", [10, 80])
def test_cancelled_slide_leaves_no_file(tmp_path, cancel_percentage):
    cancel_event = Event()
    with pytest.raises(Cancelled), cancellation_scope(cancel_event):
        apply_to_pixels(
            make_recipe("IMJ_OTSU"),
            TISSUE,
            tmp_path,
            progress=lambda done, _: done >= cancel_percentage and cancel_event.set(),
        )
    assert not list((tmp_path / "out").iterdir())


def classify_brightness(pixels):
    return np.digitize(cv2.blur(pixels, (5, 5)), [60, 110]) * 150


def label_bright_objects(pixels, threshold=70):
    return measure.label(cv2.blur(pixels, (5, 5)) > threshold) * 3


def assert_equal_partitions(labels, expected):
    pair_count = np.unique([labels.ravel(), expected.ravel()], axis=1).shape[1]
    assert pair_count == np.unique(expected).size == labels.max() + 1 > 10
    np.testing.assert_array_equal(labels > 0, expected > 0)


@pytest.mark.usefixtures("plugin_registry")
@pytest.mark.parametrize("task", ["binary", "instances"])
def test_tiled_instance_method_equals_whole_image(tmp_path, task):
    sj.register_method("OBJECTS", label_bright_objects, task="instances", halo=2)
    recipe = make_recipe("OBJECTS").replace_task(task)
    labels, batch = apply_to_pixels(recipe, NUCLEI, tmp_path)
    expected = label_bright_objects(NUCLEI.pixels)
    assert_equal_partitions(labels if task == "instances" else measure.label(labels), expected)
    row = batch.measurements.iloc[0]
    assert (row.object_count, row.total_intensity) == (expected.max() // 3, NUCLEI.pixels[expected > 0].sum())


@pytest.mark.usefixtures("plugin_registry")
def test_tiled_vote_on_instances_equals_whole_image(tmp_path):
    for threshold in (65, 75):
        function = partial(label_bright_objects, threshold=threshold)
        sj.register_method(f"ABOVE_{threshold}", function, task="instances", halo=2)
    voters = [MethodSettings(method="ABOVE_65"), MethodSettings(method="ABOVE_75")]
    voters.append(MethodSettings.from_options("FIXED", level=70, foreground="bright"))
    recipe = Recipe(step=Vote.from_steps(voters, "instances"))
    assert_equal_partitions(apply_to_pixels(recipe, NUCLEI, tmp_path)[0], recipe.apply(NUCLEI))


@pytest.mark.usefixtures("plugin_registry")
def test_tiled_class_method_keeps_class_values(tmp_path):
    sj.register_method("CLASSES", classify_brightness, task="classes", halo=2)
    recipe = make_recipe("CLASSES").replace(class_names={150: "dim", 300: "bright"})
    labels, batch = apply_to_pixels(recipe, NUCLEI, tmp_path)
    expected, row = classify_brightness(NUCLEI.pixels), batch.measurements.iloc[0]
    np.testing.assert_array_equal(labels, expected)
    assert (row.area_px_class_dim, row.object_count) == (
        (expected == 150).sum(),
        measure.label(expected).max(),
    )
    contour_labels = sj.read_labels(tmp_path / "out/s_mask.geojson", like=NUCLEI, target="bright")
    np.testing.assert_array_equal(contour_labels != 0, expected == 300)


@pytest.mark.usefixtures("plugin_registry")
def test_plugin_method_without_halo_runs_only_on_single_block(tmp_path):
    sj.register_method("OBJECTS", label_bright_objects, task="instances")
    large, small = (
        generated.write_tiff(tmp_path / f"{size}.tif", NUCLEI.pixels[:size, :size]) for size in (300, 160)
    )
    batch = apply_recipe(make_recipe("OBJECTS"), [large, small], tmp_path / "out")
    assert "register it with halo=" in batch.failures[large]
    expected = label_bright_objects(NUCLEI.pixels[:160, :160]) // 3
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out/160_mask.tif"), expected)
