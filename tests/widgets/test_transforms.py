"""Every layer is read at its world coordinates, and results are placed at those of the image."""

import json

import numpy as np
import pytest

import napari_segjury as sj
from napari_segjury.widgets.console import current_inputs
from tests.widgets.helpers import click_button, get_score, make_square, run_otsu, set_control

TRANSFORMS = {
    "none": {},
    "translate": {"translate": (8, -3)},
    "scale": {"scale": (2.1, 1.3), "translate": (0.2, 0.1)},
    "flip": {"scale": (-1, 1), "translate": (39, 0)},
    "right angle": {"rotate": 90, "translate": (44, 0)},
    "rotate": {"rotate": 23, "translate": (9, -7)},
    "shear": {"shear": (0.31,)},
    "affine": {"affine": [[0.83, 0.41, -5.1], [-0.27, 1.13, 4.3], [0, 0, 1]], "scale": (1.2, 0.9)},
}


def sample_in_world(layer, image):
    """Return the label of `layer` under each pixel of `image`, or -1, by napari's own transforms."""
    data = layer.data[0] if layer.multiscale else layer.data
    values = np.full(image.data.shape, -1)
    for pixel in np.ndindex(values.shape):
        index = np.floor(np.array(layer.world_to_data(image.data_to_world(pixel))) + 0.500001).astype(int)
        if ((index >= 0) & (index < data.shape)).all():
            values[pixel] = data[tuple(index)]
    return values


def test_napari_truth_layer_translation_is_applied(viewer, make_dock):
    pixels, expected = make_square((64, 64), np.s_[16:40, 8:32])
    viewer.add_image(pixels)
    labels = np.roll(expected, (-8, -8), axis=(0, 1)).astype(np.uint8)
    viewer.add_labels(labels, name="truth", translate=(8, 8))
    make_dock()
    assert np.argwhere(current_inputs(viewer)[1]).min(axis=0).tolist() == [16, 8]


@pytest.mark.parametrize(
    ("image_transform", "mask_transform"),
    [
        *(("none", name) for name in TRANSFORMS),
        *((name, "none") for name in ("translate", "flip", "rotate", "shear")),
        ("rotate", "affine"),
        ("affine", "affine"),
    ],
)
def test_ground_truth_and_candidate_are_read_in_world_coordinates(
    viewer, make_dock, image_transform, mask_transform
):
    pixels, mask = make_square()
    mask[10:15, 15:22] = False  # no symmetry
    image = viewer.add_image(pixels, **TRANSFORMS[image_transform])
    ground_truth, _ = (
        viewer.add_labels(mask, name=name, **TRANSFORMS[mask_transform]) for name in ("truth", "mine")
    )
    store, expected = make_dock().session.store, sample_in_world(ground_truth, image)
    assert np.array_equal(store.reference.foreground, expected == 1)
    region = store.reference.region
    assert np.array_equal(np.ones_like(mask) if region is None else region, expected >= 0)
    assert np.array_equal(store.results["mine"].mask, expected == 1)


def test_rotated_pyramid_and_stack_are_read_in_world_coordinates(viewer, make_dock):
    pixels, mask = make_square()
    labels = np.stack([np.roll(mask, 3 * plane, axis=1) for plane in range(3)]).astype(np.uint8)
    image = viewer.add_image(np.stack([pixels] * 3), rgb=False)
    ground_truth = viewer.add_labels(
        [labels, labels[:, ::2, ::2]], multiscale=True, name="truth", rotate=17, translate=(1, 6, -4)
    )
    workbench = make_dock()
    expected = sample_in_world(ground_truth, image) == 1
    assert np.array_equal(workbench.session.store.reference.foreground, expected[1])
    set_control(workbench, workbench.input_view.form["stack_mode"], "volume")
    assert np.array_equal(workbench.session.store.reference.foreground, expected)


def test_moving_a_layer_updates_scores_and_region(viewer, make_dock):
    pixels, mask = make_square()
    viewer.add_image(pixels)
    ground_truth = viewer.add_labels(mask, name="truth")
    workbench = make_dock()
    run_otsu(workbench)
    ground_truth.translate = (0, 5)
    workbench.session.wait_until_idle()
    assert get_score(workbench, "IMJ_OTSU") == 0.75
    region = viewer.add_labels(mask, name="done", translate=(0, 5))
    workbench.session.wait_until_idle()
    set_control(workbench, workbench.region_view.form["region"], region)
    assert np.array_equal(workbench.session.store.reference.region, np.roll(mask, 5, axis=1))


@pytest.mark.parametrize(
    ("image_kwargs", "mask_kwargs", "repeat_count"),
    [
        ({"scale": (0.5, 0.5), "units": "µm"}, {}, 1),
        ({}, {"scale": (0.5, 0.5), "units": "µm"}, 1),
        ({"scale": (0.5, 0.5), "units": "µm"}, {"scale": (500, 500), "units": "nm"}, 1),
        ({"scale": (2, 2)}, {}, 2),
    ],
    ids=["uncalibrated mask", "uncalibrated image", "other unit", "downsampled image"],
)
def test_pixel_size_alone_keeps_layers_aligned(viewer, make_dock, image_kwargs, mask_kwargs, repeat_count):
    pixels, mask = make_square()
    viewer.add_image(pixels, **image_kwargs)
    viewer.add_labels(mask.repeat(repeat_count, 0).repeat(repeat_count, 1), name="truth", **mask_kwargs)
    assert np.array_equal(make_dock().session.store.reference.foreground, mask)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_downsampled_result_covers_the_image_in_world_coordinates(viewer, make_dock, name):
    image = viewer.add_image(make_square()[0], **TRANSFORMS[name])
    workbench = make_dock()
    set_control(workbench, workbench.segmentation_settings_view.form["downsample_factor"], 2.0)
    layer = run_otsu(workbench)
    for corner in np.array([[0, 0], [20, 0], [0, 25]]):
        assert np.allclose(layer.data_to_world(corner - 0.5), image.data_to_world(2 * corner - 0.5))


def test_translated_channel_is_registered_to_the_image(viewer, make_dock):
    pixels, mask = make_square()
    channel = viewer.add_image(np.roll(pixels, -4, axis=1), translate=(0, 4))
    viewer.add_image(pixels)
    workbench = make_dock()
    set_control(workbench, workbench.segmentation_settings_view.form["extra_channels"], [channel])
    assert np.array_equal(current_inputs(viewer)[0].pixels[..., 0] > 100, mask)


def test_moved_vector_annotation_is_scored_where_it_is_shown(viewer, make_dock, queue_dialog_paths, tmp_path):
    ring = [[15, 10], [35, 10], [35, 30], [15, 30], [15, 10]]
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": {}}
    (tmp_path / "a.geojson").write_text(json.dumps([feature]), encoding="utf-8")
    viewer.add_image(make_square()[0])
    workbench = make_dock()
    queue_dialog_paths(tmp_path / "a.geojson")
    click_button(workbench, workbench.input_view.open_ground_truth_button)
    run_otsu(workbench)
    workbench.session.settings.ground_truth.translate = (5, 0)
    workbench.session.wait_until_idle()
    assert get_score(workbench, "IMJ_OTSU") == 0.75


@pytest.mark.parametrize("index", [np.s_[None], np.s_[..., None], np.s_[None, None]])
def test_singleton_axes_of_a_mask_layer_are_ignored(viewer, make_dock, index):
    pixels, mask = make_square()
    viewer.add_image(pixels)
    viewer.add_labels(mask, name="truth")
    viewer.add_labels(np.roll(mask, 2, axis=0)[index], name="mine")
    expected = sj.compare(mask, {"mine": np.roll(mask, 2, axis=0)}).loc["mine", "DC"]
    assert get_score(make_dock(), "mine") == expected
