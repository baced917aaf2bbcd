import tracemalloc

import cv2
import numpy as np
import pytest
from scipy import ndimage

from napari_segjury._utils.errors import InputError
from napari_segjury.image.label_blending import has_interpolated_labels
from napari_segjury.image.label_decoding import interpret_mask
from napari_segjury.image.label_runs import RunLengthLabels

COLORS = np.array([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)


def make_disks(ids, radius=6, seed=0, size=160):
    """Return disks at random positions. They may overlap, which leaves thin fragments."""
    rng = np.random.default_rng(seed)
    labels = np.zeros((size, size), np.int32)
    for label in ids:
        cv2.circle(labels, rng.integers(0, size, 2).tolist(), radius, int(label), -1)
    return labels


def compress_jpeg(pixels, quality):
    return cv2.imdecode(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1], -1)


def decode_mask(mask, **options):
    return interpret_mask(mask, **options).labels


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("radius", [0, 1, 3, 9])
@pytest.mark.parametrize(
    "ids",
    [
        (1, 2, 254, 255),
        (1, 255),
        (40, 41, 200),
        range(1, 40),
        range(1, 256),
        range(1, 900),
        range(9, 60_000, 997),
    ],
)
def test_instance_labels_are_unchanged(ids, radius, seed):
    labels = np.pad(make_disks(ids, radius, seed), 1)
    label_image = interpret_mask(labels)
    assert np.array_equal(label_image.labels, labels)
    assert not label_image.notes


def make_filaments():
    labels = np.zeros((200, 200), np.uint8)
    for label, endpoints in enumerate(
        np.random.default_rng(0).integers(0, 200, (60, 2, 2)).tolist(), start=1
    ):
        cv2.line(labels, *endpoints, label)
    return labels


def make_boundary_class_mask():
    inside = make_disks([1] * 8, 12) > 0
    return np.where(ndimage.binary_erosion(inside), 255, 128 * inside)


def make_confluent_cells():
    seeds = make_disks(range(1, 120), 0)
    return seeds[tuple(ndimage.distance_transform_edt(seeds == 0, return_indices=True)[1])] - 1


EXACT_MASKS = {
    "filaments": make_filaments(),
    "boundary class": make_boundary_class_mask(),
    "confluent": make_confluent_cells(),
    "a label for each pixel": np.arange(10_000).reshape(100, 100),
    "tiles": np.arange(400).reshape(20, 20).repeat(2, 0).repeat(2, 1),
    "wrapped ids": (make_disks(range(1, 700), 2) % 256).astype(np.uint8),
    "nested classes": 85 * sum(np.hypot(*np.indices((60, 60)) - 30) < r for r in (8, 16, 24)),
    "random classes": np.random.default_rng(0).choice([0, 128, 255], (40, 40)),
    "huge ids": make_disks((1, 2)).astype(np.uint64) * np.uint64(2**62),
    "volume": np.stack([make_disks(range(1, 70), radius) for radius in (0, 2, 4, 2, 0)]),
    "empty": np.zeros((5, 5), np.uint8),
    "full": np.full((5, 5), 255, np.uint8),
    "whole floats": make_disks(range(1, 300)).astype(">f4"),
}


@pytest.mark.parametrize("name", EXACT_MASKS)
def test_exact_labels_are_unchanged(name):
    assert np.array_equal(decode_mask(EXACT_MASKS[name]), EXACT_MASKS[name])


def make_antialiased_lines():
    canvas = np.zeros((160, 160), np.uint8)
    for endpoints in np.random.default_rng(1).integers(0, 160, (5, 2, 2)).tolist():
        cv2.line(canvas, *endpoints, 255, 1, cv2.LINE_AA)
    return canvas


BINARY_MASK = make_disks([255] * 9, 12).astype(np.uint8)
BLENDED_MASKS = {
    "thin lines": make_antialiased_lines(),
    "downsampled": cv2.resize(BINARY_MASK, (57, 57), interpolation=cv2.INTER_AREA),
    "halved": cv2.resize(BINARY_MASK, (80, 80), interpolation=cv2.INTER_AREA),
    "upsampled": cv2.resize(BINARY_MASK, (640, 640), interpolation=cv2.INTER_LINEAR),
    "ringing": cv2.resize(BINARY_MASK, (400, 400), interpolation=cv2.INTER_LANCZOS4),
    "soft brush": ndimage.gaussian_filter(BINARY_MASK, 1),
    "tiny": cv2.circle(np.zeros((16, 16), np.uint8), (8, 8), 4, 255, -1, cv2.LINE_AA),
    "soft rectangle": ndimage.uniform_filter(np.pad(np.full((20, 30), 255, np.uint8), 9), 3),
    **{f"JPEG {quality}": compress_jpeg(BINARY_MASK, quality) for quality in (20, 50, 75, 95, 100)},
    "JPEG of small objects": compress_jpeg(make_disks([255] * 150, 1).astype(np.uint8), 75),
    "JPEG, black on white": compress_jpeg(255 - BINARY_MASK, 75),
}


@pytest.mark.parametrize("name", BLENDED_MASKS)
def test_blended_binary_mask_is_thresholded_at_128(name):
    label_image = interpret_mask(BLENDED_MASKS[name])
    assert np.array_equal(label_image.labels, 255 * (BLENDED_MASKS[name] >= 128))
    assert "cut at 128" in label_image.notes[0]


def test_blended_uint16_mask_is_thresholded():
    blurred = ndimage.gaussian_filter(BINARY_MASK.astype(np.uint16) * 257, 0.8)
    assert np.array_equal(decode_mask(blurred) != 0, blurred >= 32768)


@pytest.mark.parametrize("quality", [75, 95])
def test_jpeg_compressed_classes_are_recovered(quality):
    classes = make_disks([1, 2, 3] * 4, 14)
    color_labels = decode_mask(compress_jpeg(COLORS[classes], quality))
    gray = np.array([0, 85, 170, 255], np.uint8)[classes]
    gray_labels = decode_mask(compress_jpeg(gray, quality))
    assert (np.unique(color_labels).tolist(), np.unique(gray_labels).tolist()) == (
        [0, 1, 2, 3],
        [0, 85, 170, 255],
    )
    assert min((color_labels == classes).mean(), (gray_labels == gray).mean()) > 0.99


def test_outlier_values_map_to_the_nearest_class():
    classes = make_disks([128, 255] * 2, 20)
    noisy = classes.copy()
    noisy[::30, ::30] += 3 * (classes[::30, ::30] == 0)
    assert np.array_equal(decode_mask(noisy), classes)


PROBABILITY_MAPS = {
    "float": ndimage.gaussian_filter(BINARY_MASK / 255, 1),
    "soft": ndimage.gaussian_filter(BINARY_MASK, 3),
    "softer": ndimage.gaussian_filter(BINARY_MASK, 8),
    "noise": np.random.default_rng(0).integers(0, 256, (64, 64)),
    "shallow gradient": np.tile(np.arange(1280) // 5, (40, 1)),
    "Gaussian": (255 * np.exp(-np.square(np.indices((500, 500)) - 250).sum(axis=0) / 2e4)).astype(np.uint8),
    "percent": ndimage.gaussian_filter(BINARY_MASK // 255 * 100, 5),
    "16 bits": ndimage.gaussian_filter(BINARY_MASK.astype(np.uint16) * 257, 5),
    "noisy plateaus": np.clip(np.random.default_rng(0).normal(50 + 0.6 * BINARY_MASK, 20), 0, 255).astype(
        np.uint8
    ),
}


@pytest.mark.parametrize("name", PROBABILITY_MAPS)
def test_probability_map_requires_cutoff(name):
    values = PROBABILITY_MAPS[name]
    with pytest.raises(InputError, match="cutoff="):
        interpret_mask(values)
    assert np.array_equal(decode_mask(values, cutoff=values.max() / 2), values >= values.max() / 2)


def test_kind_overrides_inference():
    assert np.array_equal(
        decode_mask(BLENDED_MASKS["downsampled"], kind="instances"), BLENDED_MASKS["downsampled"]
    )
    assert np.array_equal(decode_mask(make_disks((3, 9)), kind="binary"), make_disks((3, 9)) > 0)


def test_mask_without_zero_requires_background():
    ilastik = make_disks([1, 1]) + 1
    with pytest.raises(InputError, match="background="):
        interpret_mask(ilastik)
    assert np.array_equal(decode_mask(ilastik, background=1) != 0, ilastik == 2)
    assert np.array_equal(decode_mask(ilastik, kind="regions"), ilastik)
    assert np.array_equal(decode_mask(BINARY_MASK, background="white"), 255 - BINARY_MASK)


def test_named_color_label_is_independent_of_other_colors():
    classes = make_disks([1, 2, 3])
    assert np.array_equal(decode_mask(COLORS[classes]), classes)
    assert np.array_equal(decode_mask(COLORS[classes * (classes != 1)]), classes * (classes != 1))
    assert np.array_equal(decode_mask(COLORS[classes], target="green"), classes == 2)
    on_white = np.where(classes[..., None], COLORS[classes], np.uint8(255))
    assert np.array_equal(decode_mask(on_white), classes)


def test_color_coded_instances_keep_distinct_labels():
    objects = make_disks(range(1, 200), 4)
    colors = np.random.default_rng(0).integers(0, 256, (200, 3), np.uint8) * (np.arange(200) > 0)[:, None]
    labels = decode_mask(colors[objects])
    assert len(np.unique(labels)) == len(np.unique(objects)) == len(np.unique(objects * 1000 + labels))


@pytest.mark.parametrize("transparent_value", [0, 255])
@pytest.mark.parametrize("color", [(0, 0, 0), (255, 255, 255), (200, 30, 30)])
@pytest.mark.parametrize("opacity", [255, 100])
def test_transparent_pixels_are_background(transparent_value, color, opacity):
    alpha = ndimage.gaussian_filter(BINARY_MASK // 255 * opacity, 0.7)
    rgba = np.dstack([np.where(alpha[..., None], color, transparent_value), alpha]).astype(np.uint8)
    assert np.array_equal(decode_mask(rgba) != 0, alpha >= alpha.max() / 2)


def test_gray_rgb_and_rgba_decode_as_grayscale():
    square = np.pad(np.full((8, 8), 255, np.uint8), 4)
    assert np.array_equal(decode_mask(np.dstack([square] * 3)), square)
    assert np.array_equal(decode_mask(np.dstack([square] * 3 + [np.full_like(square, 255)])), square)


def test_target_and_ignore():
    classes = make_disks([1, 2, 255])
    label_image = interpret_mask(classes, target="2", ignore=255)
    assert np.array_equal(label_image.labels, classes == 2)
    assert np.array_equal(label_image.region, classes != 255)
    with pytest.raises(InputError, match="ignore="):
        interpret_mask(classes - 1)


def test_shape_mismatch_requires_fit():
    with pytest.raises(InputError, match=r"160×160.*159×160.*crop.*resize"):
        interpret_mask(BINARY_MASK, like=np.zeros((159, 160, 3)))
    assert np.array_equal(decode_mask(BINARY_MASK, like=(159, 160), fit="crop"), BINARY_MASK[:159])
    assert np.array_equal(
        decode_mask(BINARY_MASK, like=(320, 160), fit="resize"), BINARY_MASK.repeat(2, axis=0)
    )
    assert interpret_mask(BINARY_MASK, like=(161, 160), fit="crop").region.sum() == BINARY_MASK.size


@pytest.mark.parametrize(
    ("mask", "background"), [(BINARY_MASK, 1), (make_disks([1, 1]) + 1, 3), (BINARY_MASK, "red")]
)
def test_absent_background_raises(mask, background):
    with pytest.raises(InputError, match=f"no pixel of the background {background}: it holds"):
        interpret_mask(mask, background=background)


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (np.full((5, 5), 2), {"background": 1}),
        (np.zeros((5, 5), np.uint8), {"background": "white"}),
        (make_disks([1, 1]) + 2, {"background": 0}),
        (make_disks([1, 1]) + 2, {"background": 1, "kind": "classes"}),
    ],
)
def test_mask_without_background_pixels_is_all_foreground(mask, options):
    label_image = interpret_mask(mask, **options)
    assert label_image.labels.all()
    assert "all of it is foreground" in label_image.notes[0]


@pytest.mark.parametrize("white", [True, np.uint16(65535)])
def test_white_background_works_at_any_bit_depth(white):
    assert np.array_equal(decode_mask((BINARY_MASK > 0) * white, background="white") != 0, BINARY_MASK == 0)


def test_large_photograph_is_rejected_from_a_sample():
    photograph = np.random.default_rng(0).integers(0, 256, (1500, 1500, 3), np.uint8)
    tracemalloc.start()
    with pytest.raises(InputError, match="or an image"):
        interpret_mask(photograph)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * photograph.nbytes


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    "class_values", [(0, 255, 255), (0, 128, 255), (0, 100, 200), COLORS[:3], COLORS[[0, 1, 1]]], ids=str
)
def test_isolated_pixels_of_any_value_join_the_surrounding_class(class_values, seed):
    classes = np.pad(np.pad(np.full((60, 60), 2), 30, constant_values=1), 30)
    clean, rng = np.array(class_values, np.uint8)[classes], np.random.default_rng(seed)
    noisy = clean.copy()
    for offset in (10, 40, 90):
        value = rng.integers(1, 99, clean.shape[2:]) + rng.choice([0, 129])
        noisy[offset : offset + rng.integers(1, 3), offset : offset + rng.integers(1, 6)] = value
    label_image = interpret_mask(noisy)
    assert np.array_equal(label_image.labels, decode_mask(clean))
    assert "isolated pixels" in label_image.notes[-1]
    assert len(np.unique(decode_mask(noisy, kind="instances"))) > len(np.unique(label_image.labels))


@pytest.mark.parametrize(("values", "small_size"), [((1, 2, 3), 1), ((40, 97, 41), 1), ((128, 255, 64), 3)])
def test_small_objects_are_not_stray_pixels(values, small_size):
    labels = np.zeros((200, 200), np.uint8)
    labels[:90, :90], labels[100:, 100:], labels[9 : 9 + small_size, 150 : 150 + small_size] = values
    assert np.array_equal(decode_mask(labels), labels)


@pytest.mark.parametrize("object_count", [8, 25, 60])
@pytest.mark.parametrize(
    ("factor", "interpolation"), [(0.5, cv2.INTER_AREA), (0.7, cv2.INTER_LINEAR), (2, cv2.INTER_LINEAR)]
)
def test_interpolated_instance_labels_are_rejected(object_count, factor, interpolation):
    labels = make_disks(range(1, object_count + 1), 8, size=240).astype(np.uint8)
    interpolated = cv2.resize(labels, None, fx=factor, fy=factor, interpolation=interpolation)
    with pytest.raises(InputError, match="kind="):
        interpret_mask(interpolated)
    nearest = cv2.resize(labels, None, fx=factor, fy=factor, interpolation=cv2.INTER_NEAREST)
    assert np.array_equal(decode_mask(nearest), nearest)


def test_blended_mask_of_a_dim_value_is_thresholded():
    blurred = ndimage.gaussian_filter(BINARY_MASK // 255 * 100, 1)
    assert np.array_equal(decode_mask(blurred) != 0, blurred >= 50)


@pytest.mark.parametrize("cell_size", [3, 4, 5, 8])
def test_small_confluent_cells_in_raster_order_are_unchanged(cell_size):
    is_seed = np.random.default_rng(0).random((80, 80)) < cell_size**-2
    nearest_seed = ndimage.distance_transform_edt(~is_seed, return_indices=True)[1]
    labels = np.pad(is_seed.cumsum().reshape(is_seed.shape)[tuple(nearest_seed)], 1)
    assert not has_interpolated_labels(RunLengthLabels(labels))
