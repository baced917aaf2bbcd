from threading import Event

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import napari_segjury as sj
from napari_segjury._utils.parallel import Cancelled, cancellation_scope
from napari_segjury.image.preprocessed_image import PreprocessedImage
from napari_segjury.methods.clustering.specs import REGION_METHOD_SPECS
from napari_segjury.samples.synthetic import make_sample
from tests.shared import DATA, compute_dice, needs_data

KEYS = [spec.key for spec in REGION_METHOD_SPECS]


def make_disc_image(shape, radius, noise=4):
    y, x = np.indices(shape)
    ground_truth = np.hypot(y - shape[0] / 2, x - shape[1] / 2) < radius
    colors = np.where(ground_truth[..., None], (170, 60, 90), (200, 200, 190))
    return np.random.default_rng(0).normal(colors, noise).clip(0, 255).astype(np.uint8), ground_truth


def run_split_function(spec, image, **parameters):
    """Call ``spec.split_function`` directly, so that a single-class mask is not reported as a failure."""
    resolved_parameters = spec.resolve_parameters(parameters, image.spatial_shape)
    del resolved_parameters["skip_surround"]
    return spec.split_function(image, **resolved_parameters)


def make_degenerate_images():
    rng = np.random.default_rng(0)
    pixels = make_disc_image((40, 50), 12)[0]
    non_finite = pixels.astype(np.float32)
    non_finite[:8], non_finite[20, 20] = np.nan, np.inf
    mostly_nan = np.full((30, 30, 3), np.nan)
    mostly_nan[4, 5], mostly_nan[20, 9] = (1, 2, 3), (9, 5, 1)
    hot_pixel = np.zeros((300, 300, 3), np.uint8)
    hot_pixel[7, 9] = 1
    shapes = [(1, 2), (1, 3), (3, 1), (2, 2), (1, 25_000), (12_000, 2)]
    return {
        **{str(shape): rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes},
        "flat channels": pixels * np.uint8([0, 1, 0]),
        "saturated": (pixels > 100) * np.uint8(255),
        "checkerboard": np.uint8(np.indices((30, 30, 3)).sum(axis=0) % 2 * 255),
        "non-finite pixels": non_finite,
        "two finite pixels": mostly_nan,
        "one faint pixel": hot_pixel,
        "strided": pixels[::-1, ::2],
    }


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("shape", [(90, 110), (401, 467)])
def test_uniform_disc_is_segmented_accurately(key, shape):
    pixels, ground_truth = make_disc_image(shape, shape[0] / 3)
    assert compute_dice(ground_truth, sj.segment(pixels, key)) > 0.99


@pytest.mark.parametrize("key", ["MS", "GC_FH"])
@pytest.mark.parametrize("sample", ["uv", "vis", "tissue", "nuclei"])
def test_synthetic_samples_are_segmented(key, sample):
    image, ground_truth = make_sample(sample, shape=(288, 384))
    assert compute_dice(ground_truth > 0, sj.segment(image, key)) > 0.9


@pytest.mark.parametrize("key", ["MS", "GC_FH"])
def test_sparse_spots_are_segmented_under_uneven_illumination(key):
    y, x = np.indices((200, 250))
    ground_truth = (np.hypot(y - 60, x - 70) < 6) | (np.hypot(y - 150, x - 200) < 6)
    scene = 50 + 150 * ground_truth + 12 * np.sin(x / 50) * np.cos(y / 40)
    assert (
        compute_dice(
            ground_truth, sj.segment(np.random.default_rng(0).normal(scene, 3).astype(np.uint8), key)
        )
        > 0.9
    )


@pytest.mark.parametrize("name", make_degenerate_images())
def test_degenerate_images_give_a_mask_or_a_failure_message(name):
    pixels = make_degenerate_images()[name]
    masks = sj.segment_all(pixels, methods=KEYS, channel_axis=-1)
    assert {*masks, *masks.failures} == set(KEYS)
    assert all(mask.shape == pixels.shape[:2] for mask in masks.values())
    assert all(message.endswith(".") for message in masks.failures.values())


def test_chroma_variant_rejects_an_achromatic_image():
    with pytest.raises(sj.MethodFailed, match="only one hue"):
        sj.segment(make_disc_image((40, 50), 12)[0][..., 1], "MNC_LAB_AB", channel="colour")


@pytest.mark.parametrize("key", ["MS", "GC_FH", "MNC_RGB"])
@pytest.mark.parametrize("bound", ["low", "high"])
def test_every_parameter_works_at_its_bounds(key, bound):
    image, spec = PreprocessedImage(make_disc_image((30, 40), 9)[0], is_color=True), sj.METHODS[key]
    for parameter in spec.parameters:
        assert (
            run_split_function(spec, image, **{parameter.name: getattr(parameter, bound)}).shape
            == image.spatial_shape
        )


@pytest.mark.parametrize("working_size", [1, 2, 4])
def test_image_can_be_downsampled_to_a_few_pixels(working_size):
    image, spec = PreprocessedImage(make_disc_image((40, 40), 9)[0], is_color=True), sj.METHODS["MNC_RGB"]
    assert run_split_function(spec, image, working_size=working_size).shape == image.spatial_shape


def test_working_size_zero_segments_at_full_resolution():
    pixels, ground_truth = make_disc_image((160, 200), 50)
    assert compute_dice(ground_truth, sj.segment(pixels, "MNC_RGB", working_size=0)) > 0.99


def test_masks_do_not_depend_on_the_thread_count():
    pixels = make_disc_image((150, 150), 40, noise=0)[0]  # symmetric, so that eigenvalues coincide
    with threadpool_limits(1):
        serial_masks = sj.segment_all(pixels, methods=KEYS, workers=1)
    parallel_masks = sj.segment_all(pixels, methods=KEYS, workers=4)
    assert all(np.array_equal(serial_masks[key], parallel_masks[key]) for key in KEYS)


@pytest.mark.parametrize("spec", REGION_METHOD_SPECS, ids=KEYS)
def test_methods_can_be_cancelled(spec):
    cancel_event = Event()
    cancel_event.set()
    with cancellation_scope(cancel_event), pytest.raises(Cancelled):
        run_split_function(spec, PreprocessedImage(make_disc_image((30, 40), 9)[0], is_color=True))


@needs_data
@pytest.mark.parametrize(("key", "min_dice"), [("MS", 0.9), ("GC_FH", 0.9), ("MNC_RGB", 0.85)])
def test_imaginal_discs_are_segmented(key, min_dice):
    image_paths, mask_paths = (
        sorted((DATA / "drosophila-discs" / subdirectory).iterdir())[2:4]
        for subdirectory in ("images", "masks")
    )
    # the two palest images
    for image_path, mask_path in zip(image_paths, mask_paths, strict=True):
        assert (
            compute_dice(sj.read_labels(mask_path) > 0, sj.segment(sj.read_image(image_path), key)) > min_dice
        )
