"""Empty controls stay empty, and fields with few, dim or packed objects keep them."""

from dataclasses import replace
from itertools import product

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage import filters, measure

import napari_segjury as sj
from napari_segjury.image.label_image import LabelImage
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.reference import ImageProfile, ImageReference
from napari_segjury.samples.synthetic import make_sample
from tests.recipe.cells import make_annotated_cells, make_cell_recipe, make_cells, make_step
from tests.shared import DATA, compute_dice, needs_data

STEP_KEYS = ["IMJ_OTSU", "IMJ_TRIANGLE", "KM_GRAY", "VOTE", "TUNED", "PIXEL"]


def make_controls():
    rng, shape = np.random.default_rng(7), (256, 256)
    rows, columns = np.mgrid[-1:1:256j, -1:1:256j]
    vignetting = np.exp(-(rows**2 + (columns - 0.3) ** 2) / 1.5)
    normal = rng.standard_normal(shape)
    correlated = ndimage.gaussian_filter(normal, 1.5)
    encoded = cv2.imencode(".jpg", (100 + 8 * normal).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 40])[1]
    controls = {
        **{f"noise {deviation}": 200 + deviation * normal for deviation in (0.4, 3, 15, 60, 400)},
        "high offset": 5000 + 15 * normal,
        "high offset and noise": 5000 + 500 * normal,
        "no offset": 15 * normal,
        "Poisson": rng.poisson(200, shape),
        "few photons": 100 * rng.poisson(0.2, shape),
        "vignetting": rng.poisson(2000 * vignetting),
        "gradient": 600 + 300 * rows + 15 * normal,
        "hot pixels": 200 + 15 * normal + 60_000 * (rng.random(shape) < 0.002),
        "row noise": 200 + 15 * normal + 15 * rng.standard_normal((256, 1)),
        **{f"correlated {scale}": 900 + scale * correlated / correlated.std() for scale in (15, 150)},
        "JPEG": 4.0 * cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE),
        "flat": np.full(shape, 200),
        "zero": np.zeros(shape),
    }
    return {name: np.round(values).clip(0, 65535).astype(np.uint16) for name, values in controls.items()}


CONTROLS = make_controls()


@pytest.mark.parametrize("key", STEP_KEYS)
def test_empty_controls_give_empty_masks(key):
    recipe = make_cell_recipe(key)
    assert [name for name, control in CONTROLS.items() if recipe.apply(control).any()] == []


@pytest.mark.parametrize("radius", [2, 4, 25])
def test_empty_controls_are_detected_for_any_object_size(radius):
    images, ground_truths = make_annotated_cells(radius=radius, count=3 * 40 // radius)
    reference = sj.Recipe.from_images(make_step("IMJ_OTSU"), images, ground_truths).reference
    assert [
        name for name, pixels in CONTROLS.items() if not reference.find_empty_planes(sj.Image(pixels))
    ] == []


def test_recipe_without_ground_truth_keeps_control_empty():
    frames = np.stack([make_cells(seed, count=12 * (seed % 2))[0] for seed in range(6)])
    for pixels in (frames[1], frames):
        recipe = sj.Recipe.from_images(make_step("IMJ_OTSU"), [sj.Image(pixels)])
        assert recipe.apply(frames).any(axis=(1, 2)).tolist() == [False, True] * 3


@pytest.mark.parametrize("task", ["binary", "instances", "classes"])
def test_plugin_method_keeps_control_empty(plugin_registry, task):
    def label_pixels(pixels):
        mask = pixels > filters.threshold_otsu(pixels)
        return measure.label(mask) if task == "instances" else 3 * mask

    sj.register_method("OWN", label_pixels, task=task, version="1")
    recipe = sj.Recipe.from_images(MethodSettings(method="OWN"), *make_annotated_cells())
    frames = np.stack([make_cells(seed, count=count)[0] for seed, count in enumerate((0, 12))])
    labels = recipe.predict(frames)
    assert labels.kind == recipe.predict(frames[0]).kind == task
    assert labels.foreground.any(axis=(1, 2)).tolist() == [False, True]


def test_empty_frame_stays_empty(tmp_path):
    images, ground_truths = zip(*map(make_cells, range(4)), strict=True)
    recipe = sj.study(list(images), list(ground_truths), methods=["IMJ_OTSU"]).recipe
    frames = [make_cells(index, count=12 if index else 0)[0] for index in range(12)]
    tifffile.imwrite(tmp_path / "movie.tif", np.stack(frames), imagej=True, metadata={"axes": "TYX"})
    sj.apply_recipe(recipe, tmp_path / "movie.tif", tmp_path / "output")
    planes = pd.read_csv(tmp_path / "output" / "planes.csv")
    assert planes.area_fraction[0] < 0.01
    assert planes.object_count.tolist() == [0] + [12] * 11


# At a noise of 60, the mean threshold lies in the noise of a full field too.
@pytest.mark.parametrize(("key", "noise"), [*product(STEP_KEYS, (15, 60)), ("IMJ_MEAN", 15)])
def test_sparse_field_gives_its_cells(key, noise):
    recipe = make_cell_recipe(key, "instances")
    for count in (1, 3):
        pixels, labels = make_cells(count, shape=(640, 640), count=count, noise=noise)
        instances = recipe.apply(pixels)
        assert instances.max() == count
        assert compute_dice(labels > 0, instances > 0) > 0.7


def test_sparse_field_is_segmented_again_only_if_noise_was_split():
    recipe = make_cell_recipe("IMJ_OTSU")
    pixels, labels = make_cells(1, shape=(1024, 1024), count=1, signal=200)
    assert sj.segment(pixels, "IMJ_OTSU").mean() > 0.3
    assert compute_dice(labels > 0, recipe.apply(pixels)) > 0.95
    bright_pixels = make_cells(1, count=1)[0]
    np.testing.assert_array_equal(recipe.apply(bright_pixels), sj.segment(bright_pixels, "IMJ_OTSU"))


@settings(max_examples=20)
@given(st.integers(0, 100), st.integers(6, 36), st.integers(100, 5000), st.sampled_from([4, 10, 20]))
def test_correct_masks_are_unchanged_and_others_improved(seed, count, signal, radius):
    pixels, labels = make_cells(seed, count=count * 100 // radius**2, signal=signal, radius=radius)
    mask, unchecked_mask = make_cell_recipe("IMJ_OTSU").apply(pixels), sj.segment(pixels, "IMJ_OTSU")
    unchecked_dice = compute_dice(labels > 0, unchecked_mask)
    assert compute_dice(labels > 0, mask) >= unchecked_dice
    assert unchecked_dice < 0.8 or np.array_equal(mask, unchecked_mask)


@pytest.mark.parametrize(("signal", "noise"), [(100, 15), (30, 2)])
def test_dim_cells_are_kept(signal, noise):
    pixels, labels = make_cells(3, signal=signal, noise=noise)
    assert compute_dice(labels > 0, make_cell_recipe("IMJ_OTSU").apply(pixels)) > 0.9


@pytest.mark.parametrize("shape", [(1, 9), (5, 7), (13, 300), (24, 24)])
def test_tiny_image_is_segmented(shape):
    pixels = np.random.default_rng(0).integers(190, 210, shape).astype(np.uint16)
    pixels[:, : shape[1] // 3] += 800
    recipe = sj.Recipe.from_images(MethodSettings(method="IMJ_OTSU", cleanup="none"), [sj.Image(pixels)])
    np.testing.assert_array_equal(recipe.apply(pixels), sj.segment(pixels, "IMJ_OTSU", cleanup="none"))


def test_check_uses_the_segmented_channel():
    def make_image(seed, reporter_count):
        pixels, labels = make_cells(seed, count=reporter_count)
        return sj.Image(np.stack([make_cells(seed + 9)[0], pixels], -1), ("DAPI", "GFP")), labels

    image, labels = make_image(0, 12)
    step = MethodSettings.from_options("IMJ_OTSU", channel="GFP")
    recipe = sj.Recipe.from_images(step, [image], [LabelImage(labels, "instances")])
    assert recipe.apply(make_image(1, 12)[0]).any()
    assert not recipe.apply(make_image(1, 0)[0]).any()


def test_blank_glass_is_empty_in_a_stain_channel():
    image, mask = make_sample("tissue", shape=(192, 256))
    step = MethodSettings.from_options("IMJ_OTSU", channel="haematoxylin", foreground="bright")
    recipe = sj.Recipe.from_images(step, [image], [LabelImage(mask > 0, "binary")])
    glass = np.random.default_rng(0).normal(235, 4, image.shape).astype(np.uint8)
    assert step.predict(replace(image, pixels=glass)).labels.any()
    assert not recipe.apply(glass).any()
    np.testing.assert_array_equal(recipe.apply(image), step.predict(image).labels)


def test_check_is_disabled_if_annotated_objects_look_like_noise():
    pixels, labels = make_cells(0, signal=0)
    recipe = sj.Recipe.from_images(
        make_step("IMJ_OTSU"), [sj.Image(pixels)], [LabelImage(labels, "instances")]
    )
    np.testing.assert_array_equal(recipe.apply(pixels), sj.segment(pixels, "IMJ_OTSU"))


@needs_data
@pytest.mark.parametrize("name", ["dsb2018-nuclei", "isbi2012-em", "tma-ihc-nuclei", "uhcs-steel"])
def test_no_real_image_is_empty_by_the_reference_of_another(name):
    paths = zip(*(sorted((DATA / name / kind).iterdir())[:8] for kind in ("images", "masks")), strict=True)
    images, profiles = [], []
    for image_path, mask_path in paths:
        images.append(image := sj.read_image(image_path))
        profiles.append(ImageProfile.from_image(image, sj.read_truth(mask_path, like=image)))
    for profile in profiles:
        reference = ImageReference.from_profiles([profile])
        assert reference.signals
        assert not any(reference.find_empty_planes(image) for image in images)


@pytest.mark.parametrize(("count", "signal", "noise"), [(12, 30, 2), (150, 40, 8), (256, 60, 15)])
def test_faint_small_objects_are_kept(count, signal, noise):
    pixels, _ = make_cells(0, count=count, radius=4, signal=signal, noise=noise)
    np.testing.assert_array_equal(make_cell_recipe("IMJ_OTSU").apply(pixels), sj.segment(pixels, "IMJ_OTSU"))


@needs_data
def test_objects_of_one_gray_level_are_not_empty():
    directory = DATA / "usiigaci-cells"
    images = [sj.read_image(path) for path in sorted((directory / "images").iterdir())[:4]]
    profiles = [
        ImageProfile.from_image(image, sj.read_truth(path, like=image))
        for image, path in zip(images[:3], sorted((directory / "masks").iterdir()), strict=False)
    ]
    reference = ImageReference.from_profiles(profiles)
    for image in images:
        level = np.median(image.pixels)
        pixels = np.round(level + (image.pixels - level) / 8).astype(image.dtype)
        assert not reference.find_empty_planes(sj.Image(pixels))


@pytest.mark.parametrize(("quality", "noise"), [(20, 2), (20, 5), (50, 2)])
def test_flat_jpeg_blocks_are_empty(quality, noise):
    pixels, labels = make_cells(0, signal=40, background=100, noise=2)
    image, ground_truth = sj.Image(pixels.astype(np.uint8)), LabelImage(labels, "instances")
    recipe = sj.Recipe.from_images(make_step("IMJ_OTSU"), [image], [ground_truth])

    def compress(values):
        encoded = cv2.imencode(".jpg", values.astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
        return cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE)

    assert not recipe.apply(compress(make_cells(1, count=0, background=100, noise=noise)[0])).any()
    assert compute_dice(labels > 0, recipe.apply(compress(pixels))) > 0.9


def test_empty_planes_are_in_warnings(tmp_path):
    frames = np.stack([make_cells(seed, count=count)[0] for seed, count in enumerate((0, 0, 12, 0))])
    tifffile.imwrite(tmp_path / "movie.tif", frames, imagej=True, metadata={"axes": "TYX"})
    tifffile.imwrite(tmp_path / "control.tif", frames[0])
    tifffile.imwrite(tmp_path / "sample.tif", frames[2])
    batch = sj.apply_recipe(make_cell_recipe("IMJ_OTSU"), tmp_path, tmp_path / "output")
    assert batch.flagged["movie"].endswith("no objects above the noise in planes 0-1 3")
    assert batch.flagged["control"].endswith("no objects above the noise")
    assert "sample" not in batch.flagged
