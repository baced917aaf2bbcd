"""Reading images and ground truths from layers, and adding results as layers."""

import json
from itertools import permutations

import dask.array as da
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, ImageOps
from PIL import Image as PillowImage

import napari_segjury as sj
from tests.ranking.test_unsupervised import make_stained_tissue
from tests.shared import compute_dice
from tests.widgets.helpers import (
    click_button,
    enter_text,
    get_cell_text,
    get_score,
    get_status_message,
    make_square,
    run_otsu,
    set_control,
)


@pytest.mark.parametrize("channels", [None, 3, 4])
def test_mask_in_image_layer_is_selected_as_ground_truth_and_hidden(viewer, make_dock, channels):
    pixels, ground_truth = make_square()
    mask_image = ground_truth * np.uint8(255)
    if channels:
        mask_image = np.stack([mask_image] * 3 + [np.full_like(mask_image, 255)] * (channels - 3), axis=-1)
    image = viewer.add_image(pixels, name="a")
    mask = viewer.add_image(mask_image, name="a [1]", rgb=bool(channels))
    workbench = make_dock()
    assert (workbench.input_view.form["image"].value, workbench.input_view.form["ground_truth"].value) == (
        image,
        mask,
    )
    run_otsu(workbench)
    assert get_score(workbench, "IMJ_OTSU") == 1
    assert not mask.visible


def test_each_image_keeps_its_ground_truth_and_results(viewer, make_dock):
    first, ground_truth = make_square()
    image = viewer.add_image(first, name="img1")
    viewer.add_labels(ground_truth, name="img1_mask")
    workbench = make_dock()
    run_otsu(workbench)
    second, other = make_square(box=np.s_[2:12, 2:12], seed=1)
    viewer.add_image(second, name="img10")
    workbench.session.wait_until_idle()
    assert (
        workbench.input_view.form["image"].current_choice,
        workbench.input_view.form["ground_truth"].value,
    ) == (
        "img10",
        None,
    )
    assert not workbench.session.store.computed_results
    viewer.add_labels(other, name="img10_mask")
    workbench.session.wait_until_idle()
    assert workbench.input_view.form["ground_truth"].current_choice == "img10_mask"

    viewer.layers.selection.active = image
    workbench.session.wait_until_idle()
    assert workbench.input_view.form["ground_truth"].current_choice == "img1_mask"
    assert get_score(workbench, "IMJ_OTSU") == 1


@pytest.mark.parametrize("layer_type", ["image", "labels"])
def test_palette_mask_is_read_by_index(viewer, make_dock, tmp_path, layer_type):
    pixels, ground_truth = make_square()
    mask_image = PillowImage.fromarray(ground_truth.astype(np.uint8))
    mask_image.putpalette([255, 255, 255, 0, 0, 0])
    mask_image.save(tmp_path / "mask.png")
    viewer.add_image(pixels)
    viewer.open(tmp_path / "mask.png", layer_type=layer_type, plugin="napari")
    assert np.array_equal(make_dock().session.store.reference.labels, ground_truth)


def test_stack_modes_select_current_plane_or_volume(viewer, make_dock):
    planes = [make_square(box=np.s_[5 : 15 + 5 * z, 10:30], seed=z) for z in range(4)]
    pixels, ground_truth = (np.stack(item) for item in zip(*planes, strict=True))
    image = viewer.add_image(pixels, scale=(3, 0.5, 0.5), translate=(30, 0, 0), units="µm")
    viewer.add_labels(
        np.roll(ground_truth, 1, axis=2), name="truth", scale=(3, 0.5, 0.5), translate=(30, 0, 0), units="µm"
    )
    viewer.dims.set_point(0, 36)
    workbench = make_dock()
    assert "plane 2 only" in workbench.input_view.roi_label.text()
    layer = run_otsu(workbench)
    assert np.array_equal(layer.data, ground_truth[2:3])
    assert np.allclose(layer.data_to_world((0, 4, 4)), image.data_to_world((2, 4, 4)))
    assert get_score(workbench, "IMJ_OTSU", "HAUSD") == 0.5

    set_control(workbench, workbench.input_view.form["stack_mode"], "volume")
    assert np.array_equal(run_otsu(workbench).data, ground_truth)
    expected = sj.compare(np.roll(ground_truth, 1, axis=2), {"a": ground_truth}, spacing=(3, 0.5, 0.5)).loc[
        "a", "MASD"
    ]
    assert get_score(workbench, "IMJ_OTSU", "MASD") == pytest.approx(expected)
    set_control(workbench, workbench.parameter_view.method_combo, "GC_FH")
    assert "plane by plane" in workbench.selection_view.description_label.text()


def test_slide_roi_follows_resolution_and_region(viewer, make_dock):
    pixels, ground_truth = make_square((400, 500), np.s_[100:300, 150:350])
    levels = [da.zeros((8000, 10_000), dtype=np.uint8), pixels.repeat(4, 0).repeat(4, 1), pixels]
    slide = viewer.add_image(
        levels, multiscale=True, scale=(0.25, 0.25), units="µm", contrast_limits=(0, 255)
    )
    workbench = make_dock()
    assert "1/5 resolution (1.25 µm per pixel): 1,600 × 2,000" in workbench.input_view.roi_label.text()
    set_control(workbench, workbench.segmentation_settings_view.form["downsample_factor"], 1.0)
    click_button(workbench, workbench.parameter_view.run_button)
    assert "too many" in get_status_message(workbench)

    set_control(workbench, workbench.segmentation_settings_view.form["downsample_factor"], "resolution")
    workbench.segmentation_settings_view.form["resolution"].native.setValue(5)
    layer = run_otsu(workbench)
    assert np.array_equal(layer.data, ground_truth)
    assert np.allclose(layer.data_to_world((-0.5, -0.5)), slide.data_to_world((-0.5, -0.5)))
    assert np.allclose(layer.data_to_world((399.5, 499.5)), slide.data_to_world((7999.5, 9999.5)))

    def add_rectangle(top, left, bottom, right, name):
        corners = (np.array([[top, left], [bottom, right]]) - 0.5) * 250  # in nm
        return viewer.add_shapes([corners], shape_type="rectangle", name=name, units="nm")

    add_rectangle(2000, 3000, 4000, 5000, "truth")
    workbench.session.wait_until_idle()
    assert "must not count as background" in workbench.summary_view.advice_label.text()
    region = add_rectangle(1000, 2000, 4000, 5000, "done")
    workbench.session.wait_until_idle()
    set_control(workbench, workbench.region_view.form["region"], region)
    assert get_score(workbench, "IMJ_OTSU") == 1
    set_control(workbench, workbench.segmentation_settings_view.form["area"], "region")
    assert run_otsu(workbench).data.shape == (150, 150)
    assert get_score(workbench, "IMJ_OTSU") == 1


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_visible_area_result_is_cropped_and_translated(viewer, make_dock, order):
    pixels, ground_truth = make_square((100, 100))
    viewer.add_image(pixels, scale=(2, 2))
    workbench = make_dock()
    viewer.dims.order, viewer.canvas.size = order, np.take((400, 700), order)
    viewer.scene.camera.center, viewer.scene.camera.zoom = np.take((29, 54), order), 10.5
    set_control(workbench, workbench.segmentation_settings_view.form["area"], "visible")
    layer = run_otsu(workbench)
    assert np.array_equal(layer.data, ground_truth[5:25, 10:45])
    assert tuple(layer.translate) == (10, 20)


def test_recipe_stores_selected_channel_of_multichannel_file(viewer, make_dock, queue_dialog_paths, tmp_path):
    (first, _), (second, ground_truth) = make_square(box=np.s_[2:8, 2:8]), make_square(seed=1)
    path = tmp_path / "two.tif"
    metadata = {"axes": "CYX", "unit": "micron"}
    tifffile.imwrite(path, np.stack([first, second]), imagej=True, resolution=(2, 2), metadata=metadata)
    workbench = make_dock()
    queue_dialog_paths(path)
    click_button(workbench, workbench.input_view.open_image_button)
    channels = list(viewer.layers)
    assert [tuple(item.scale) for item in channels] == [(0.5, 0.5)] * 2
    set_control(workbench, workbench.input_view.form["image"], channels[1])
    assert np.array_equal(run_otsu(workbench).data, ground_truth)
    queue_dialog_paths(tmp_path / "recipe.json")
    click_button(workbench, workbench.recipe_view.save_button)
    assert np.array_equal(sj.Recipe.load(tmp_path / "recipe.json").apply(sj.read_image(path)), ground_truth)

    set_control(workbench, workbench.segmentation_settings_view.form["extra_channels"], [channels[0]])
    assert np.array_equal(
        run_otsu(workbench).data, sj.segment(sj.read_image(path), "IMJ_OTSU", channel=(0, 1))
    )


def test_stain_is_selectable_as_channel(viewer, make_dock):
    image, _ = sj.make_sample("tissue", shape=(64, 64))
    viewer.add_image(image.pixels)
    workbench = make_dock()
    set_control(workbench, workbench.segmentation_settings_view.form["channel"], "eosin")
    assert np.array_equal(run_otsu(workbench).data, sj.segment(image, "IMJ_OTSU", channel="eosin"))


def test_target_ignored_region_and_fit_change_scores(viewer, make_dock):
    pixels, ground_truth = make_square()
    classes = np.pad(ground_truth * np.uint8(255), ((0, 1), (0, 0)))
    classes[:5, :20] = 128
    viewer.add_image(pixels)
    viewer.add_labels(classes, name="truth")
    workbench = make_dock()
    run_otsu(workbench)
    set_control(workbench, workbench.scoring_settings_view.form["fit"], "crop")
    assert "return no classes" in workbench.summary_view.advice_label.text()
    set_control(workbench, workbench.input_view.form["task"], "binary")
    assert get_score(workbench, "IMJ_OTSU") == pytest.approx(compute_dice(classes[:40] > 0, ground_truth))
    set_control(workbench, workbench.input_view.form["target"], "255")
    assert get_score(workbench, "IMJ_OTSU") == 1
    set_control(workbench, workbench.input_view.form["target"], None)
    fold = viewer.add_shapes([[[-1, -1], [7, 30]]], shape_type="rectangle")
    workbench.session.wait_until_idle()
    set_control(workbench, workbench.region_view.form["ignored_region"], fold)
    assert get_score(workbench, "IMJ_OTSU") == 1


def test_geojson_opens_as_ground_truth_with_classes(viewer, make_dock, queue_dialog_paths, tmp_path):
    def make_feature(name, left, top, right, bottom):
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": name}}}

    features = [make_feature("Tumor", 15, 10, 35, 30), make_feature("Stroma", 0, 0, 10, 10)]
    (tmp_path / "a.geojson").write_text(json.dumps(features), encoding="utf-8")
    viewer.add_image(make_square()[0])
    workbench = make_dock()
    queue_dialog_paths(tmp_path / "a.geojson")
    click_button(workbench, workbench.input_view.open_ground_truth_button)
    assert workbench.input_view.form["task"].value == "classes"
    set_control(workbench, workbench.input_view.form["task"], "binary")
    run_otsu(workbench)
    assert get_score(workbench, "IMJ_OTSU") == pytest.approx(8 / 9)
    set_control(workbench, workbench.input_view.form["target"], "Tumor")
    assert get_score(workbench, "IMJ_OTSU") == 1


def test_instance_splitting_changes_object_metrics(viewer, make_dock):
    y, x = np.mgrid[:40, :60]
    discs = np.where(np.hypot(y - 20, np.abs(x - 29.5) - 10) < 12, 1 + (x >= 30), 0)
    viewer.add_image((make_square((40, 60), np.s_[:0])[0] + 150 * (discs > 0)).astype(np.uint8))
    viewer.add_labels(discs, name="truth")
    workbench = make_dock()
    set_control(workbench, workbench.segmentation_settings_view.form["split_instances"], True)
    set_control(workbench, workbench.segmentation_settings_view.form["split_instances"], False)
    run_otsu(workbench)
    assert get_cell_text(workbench, "IMJ_OTSU", "MERGES") == "1.000"
    workbench.segmentation_settings_view.form["split_instances"].native.click()
    assert run_otsu(workbench).data.max() == 2
    assert (get_score(workbench, "IMJ_OTSU", "OBJECT_F1"), get_score(workbench, "IMJ_OTSU", "MERGES")) == (
        1,
        0,
    )


@pytest.mark.parametrize("mode", ["foreground", "regions", "classes"])
def test_scoring_modes_with_two_annotators_match_api(viewer, make_dock, mode):
    labels = make_square()[1].astype(np.uint8)
    labels[:8] = 2
    second, prediction = np.roll(labels, 1, axis=1), np.roll(labels, 3, axis=0)
    for name, values in {"truth": labels, "second": second, "mine": prediction}.items():
        viewer.add_labels(values, name=name)
    workbench = make_dock()
    set_control(workbench, workbench.scoring_settings_view.form["mode"], mode)
    set_control(workbench, workbench.region_view.form["extra_ground_truths"], [viewer.layers["second"]])
    expected = sj.compare([labels, second], {"mine": prediction}, mode=mode)
    assert list(workbench.session.store.results) == ["mine"]
    assert [get_score(workbench, "mine", key) for key in ("DC", "VI")] == pytest.approx(
        expected[["DC", "VI"]].iloc[-1].tolist()
    )
    assert "2 annotators agree" in workbench.summary_view.advice_label.text()


@pytest.mark.parametrize("suffix", [".tif", ".png", ".geojson", ".zip"])
def test_saved_mask_round_trips(viewer, make_dock, queue_dialog_paths, tmp_path, suffix):
    pixels, ground_truth = make_square()
    viewer.add_image(pixels, scale=(0.5, 0.5), units="µm")
    workbench = make_dock()
    run_otsu(workbench)
    queue_dialog_paths(tmp_path / f"mask{suffix}")
    click_button(workbench, workbench.export_view.save_mask_button)
    assert np.array_equal(sj.read_labels(tmp_path / f"mask{suffix}", like=pixels) != 0, ground_truth)


def test_builtin_reader_tiff_keeps_spacing_and_reopens_with_channels(viewer, make_dock, tmp_path):
    pixels, _ = make_square()
    metadata = {"axes": "CYX", "unit": "micron"}
    tifffile.imwrite(
        tmp_path / "a.tif", np.stack([pixels, ~pixels]), imagej=True, resolution=(4, 4), metadata=metadata
    )
    viewer.open(tmp_path / "a.tif", plugin="napari")
    workbench = make_dock()
    source = workbench.session.store.source
    assert (source.spacing, source.unit) == ((0.25, 0.25), "µm")
    assert not workbench.input_view.reopen_button.isHidden()
    click_button(workbench, workbench.input_view.reopen_button)
    assert [layer.data.shape for layer in viewer.layers] == [pixels.shape] * 2
    assert workbench.input_view.reopen_button.isHidden()


def test_directory_of_object_masks_opens_as_one_ground_truth(viewer, make_dock, queue_dialog_paths, tmp_path):
    pixels, first = make_square()
    second = make_square(box=np.s_[30:35, 15:35])[1]
    for index, mask in enumerate((first, second)):
        PillowImage.fromarray(mask).save(tmp_path / f"{index}.png")
    viewer.add_image(pixels)
    workbench = make_dock()
    queue_dialog_paths(tmp_path)
    click_button(workbench, workbench.open_directory_view.ground_truth_button)
    assert np.array_equal(workbench.session.store.reference.labels, first + 2 * second)


def test_scribbles_apply_only_to_their_plane(viewer, make_dock):
    pixels, _ = make_square()
    viewer.add_image(np.stack([pixels] * 5), rgb=False)
    workbench = make_dock()
    run_otsu(workbench)
    click_button(workbench, workbench.annotation_view.object_brush_button)
    viewer.layers["scribbles"].data_setitem(tuple(np.array([[0, 0], [20, 2], [20, 2]])), np.array([1, 2]))
    workbench.session.wait_until_idle()
    assert get_score(workbench, "IMJ_OTSU", "AUC") == 1
    viewer.dims.set_point(0, 4)
    run_otsu(workbench)
    assert "lies outside" in workbench.summary_view.advice_label.text()
    click_button(workbench, workbench.annotation_view.object_brush_button)
    assert workbench.input_view.form["ground_truth"].value.translate[0] == 4


def test_partial_ground_truth_is_restored_with_its_region(viewer, make_dock):
    pixels, ground_truth = make_square(box=np.s_[15:40, 20:45])
    first = viewer.add_image(pixels, name="first")
    workbench = make_dock()
    run_otsu(workbench)
    click_button(workbench, workbench.annotation_view.add_region_button)
    region = workbench.region_view.form["region"].value
    viewer.layers["painted ground truth"].data_setitem(np.nonzero(ground_truth), 1)
    viewer.add_image(make_square(seed=1)[0], name="second")
    workbench.session.wait_until_idle()
    assert (workbench.input_view.form["ground_truth"].value, workbench.region_view.form["region"].value) == (
        None,
        None,
    )
    set_control(workbench, workbench.input_view.form["image"], first)
    assert (
        workbench.input_view.form["ground_truth"].current_choice,
        workbench.region_view.form["region"].value,
    ) == (
        "painted ground truth",
        region,
    )


@pytest.mark.parametrize("channels", [3, 4])
def test_small_rgb_mask_loaded_as_stack_is_read_as_mask(viewer, make_dock, channels):
    pixels, ground_truth = make_square((16, 16), np.s_[4:12, 4:12])
    viewer.add_image(pixels)
    viewer.add_image(
        np.stack([ground_truth] * 3 + [np.ones_like(ground_truth)] * (channels - 3), axis=-1) * np.uint8(255)
    )
    assert np.array_equal(make_dock().session.store.reference.foreground, ground_truth)


def test_in_place_pixel_edits_are_reread(viewer, make_dock):
    image = viewer.add_image(np.stack([make_square()[0]] * 3, axis=-1))
    workbench = make_dock()
    run_otsu(workbench)
    pixels, ground_truth = make_square(box=np.s_[2:9, 2:9])
    image.data[:] = pixels[..., None]
    assert np.array_equal(run_otsu(workbench).data, ground_truth)


@pytest.mark.parametrize("stack", ["current", "volume"])
def test_region_on_4d_layer_supports_every_axis_order(viewer, make_dock, stack):
    pixels = np.broadcast_to(make_square()[0], (3, 5, 40, 50))
    viewer.add_image(pixels, scale=(1, 3, 2, 2), translate=(0, 6, 10, 0))
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["stack_mode"], stack)
    run_otsu(workbench)
    click_button(workbench, workbench.annotation_view.add_region_button)
    painted_labels = viewer.layers["painted ground truth"]
    painted_labels.data = np.ones_like(painted_labels.data)
    workbench.session.wait_until_idle()
    region = workbench.session.store.reference.region
    assert region.sum() == region.reshape(-1, 40, 50)[2 * (stack == "volume"), 14:26, 17:33].sum() == 12 * 15
    for order in permutations(range(4)):
        viewer.dims.order = order
    click_button(workbench, workbench.annotation_view.add_region_button)
    assert "order of the axes" in get_status_message(workbench)
    viewer.dims.order = (1, 2, 0, 3)
    set_control(workbench, workbench.input_view.form["stack_mode"], "current")
    run_otsu(workbench)
    click_button(workbench, workbench.annotation_view.add_region_button)
    assert "order of the axes" in get_status_message(workbench)


def test_region_on_another_plane_creates_new_ground_truth(viewer, make_dock):
    viewer.add_image(np.stack([make_square()[0]] * 5))
    workbench = make_dock()
    for plane in (1, 4):
        viewer.dims.set_point(0, plane)
        run_otsu(workbench)
        click_button(workbench, workbench.annotation_view.add_region_button)
        assert workbench.input_view.form["ground_truth"].value.translate[0] == plane


def test_preview_is_filled_in_3d_view(viewer, make_dock):
    viewer.add_image(np.stack([make_square()[0]] * 5))
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["stack_mode"], "volume")
    for ndisplay, contour in ((3, 0), (2, 1)):
        viewer.dims.ndisplay = ndisplay
        set_control(workbench, workbench.parameter_view.method_combo, "IMJ_LI")
        assert workbench.session.preview.layer.contour == contour


def test_resized_mask_data_is_scored_in_full(viewer, make_dock):
    small, large = make_square()[1], make_square((80, 50), np.s_[10:70, 15:35])[1]
    layers = [viewer.add_labels(small, name=name) for name in ("truth", "mine")]
    workbench = make_dock()
    layers[0].data, layers[1].data = large, np.pad(small, ((0, 40), (0, 0)))
    workbench.session.wait_until_idle()
    assert get_score(workbench, "mine") == 0.5


def test_color_coded_ground_truth_keeps_colors_and_gets_unique_name(
    viewer, make_dock, queue_dialog_paths, tmp_path
):
    mask_image = np.zeros((40, 50, 3), np.uint8)
    mask_image[:10, :, 0] = mask_image[20:, :, 2] = 255
    PillowImage.fromarray(mask_image).save(tmp_path / "a.png")
    viewer.add_image(make_square()[0], name="a")
    workbench = make_dock()
    queue_dialog_paths(tmp_path / "a.png")
    click_button(workbench, workbench.input_view.open_ground_truth_button)
    layer = viewer.layers["a ground truth"]
    assert np.array_equal(layer.colormap.map(layer.data)[..., :3] * 255, mask_image)


def test_oversized_stack_is_rejected_before_reading(viewer, make_dock):
    viewer.add_image(
        da.zeros((50_000, 2000, 2000), chunks=(1, 2000, 2000), dtype=np.uint8), contrast_limits=(0, 9)
    )
    workbench = make_dock()
    set_control(workbench, workbench.input_view.form["stack_mode"], "planes")
    click_button(workbench, workbench.try_all_button)
    assert "50,000 × 2,000 × 2,000 pixels are too many" in get_status_message(workbench)


@pytest.mark.parametrize("ilastik_name", ["truth", "ilastik"])
def test_background_value_applies_only_to_the_ilastik_layer(viewer, make_dock, ilastik_name):
    mask = make_square()[1].astype(np.uint8)
    for name, shift in {"truth": 0, "ilastik": 2, "mine": 5}.items():
        viewer.add_labels(np.roll(mask, shift, axis=0) + (name == ilastik_name), name=name)
    workbench = make_dock()
    enter_text(workbench, workbench.scoring_settings_view.form["background"], "1")
    assert (get_score(workbench, "ilastik"), get_score(workbench, "mine")) == (0.9, 0.75)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("is_opened_in_dock", [False, True])
def test_mask_of_the_upright_picture_is_rotated(
    viewer, make_dock, queue_dialog_paths, tmp_path, orientation, is_opened_in_dock
):
    pixels, mask = make_square(box=np.s_[5:15, 8:20])
    pictures = [PillowImage.fromarray(values) for values in (pixels, mask * np.uint8(255))]
    for picture in pictures:
        picture.getexif()[ExifTags.Base.Orientation] = orientation
    pictures[0].save(tmp_path / "a.jpg", exif=pictures[0].getexif())
    PillowImage.fromarray(np.asarray(ImageOps.exif_transpose(pictures[1]))).save(tmp_path / "a_mask.png")
    viewer.open(tmp_path / "a.jpg", plugin="napari")
    if not is_opened_in_dock:
        viewer.open(tmp_path / "a_mask.png", plugin="napari")
    workbench = make_dock()
    if is_opened_in_dock:
        queue_dialog_paths(tmp_path / "a_mask.png")
        click_button(workbench, workbench.input_view.open_ground_truth_button)
    assert np.array_equal(workbench.session.store.reference.foreground, mask)


def test_haematoxylin_variants_are_ranked_and_stay_selected_while_adjusting(viewer, make_dock):
    image, _ = make_stained_tissue()
    viewer.add_image(image)
    workbench = make_dock()
    click_button(workbench, workbench.try_all_button)
    store, expected = workbench.session.store, sj.segment_all(image, methods="all")
    assert store.ranking.ranks.keys() == expected.keys() >= {"IMJ_OTSU_haematoxylin"}
    store.select_result("IMJ_OTSU_haematoxylin")
    workbench.session.wait_until_idle()
    for sigma in (1.0, 2.0):
        set_control(workbench, workbench.segmentation_settings_view.form["smooth"], sigma)
    expected_mask = sj.segment(image, "IMJ_OTSU", channel="haematoxylin", foreground="bright", smooth=2)
    assert np.array_equal(store.selected_result.mask, expected_mask)
