import json
import re
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import measure, morphology

import napari_segjury as sj
from napari_segjury.image.image import Image
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.image_statistics import ImageStatistics, compute_image_statistics
from napari_segjury.recipe.recipe import Recipe
from napari_segjury.recipe.tasks import InstanceSplitting
from napari_segjury.recipe.vote import Vote
from napari_segjury.samples.synthetic import make_sample
from tests.recipe.cells import make_annotated_cells, make_cells
from tests.shared import DATA, needs_data

VERSION_1_PATH = Path(__file__).parent / "version_1.json"
TISSUE, _ = make_sample("tissue", shape=(96, 128))
NUCLEI, _ = make_sample("nuclei", shape=(96, 128))
OTSU = MethodSettings(method="IMJ_OTSU")


def save_and_load(recipe, tmp_path):
    recipe.save(tmp_path / "recipe.json")
    return Recipe.load(tmp_path / "recipe.json")


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("IMJ_OTSU", {}),
        ("IMJ_LI", {"channel": "haematoxylin", "smooth": 1.5, "flatten": True, "foreground": "bright"}),
        ("KM_LAB", {"clusters": 3, "cleanup": "specimen"}),
        ("RG_20", {"channel": (0, "blue")}),
    ],
)
def test_saved_recipe_reproduces_its_settings(tmp_path, method, options):
    recipe = Recipe.from_images(MethodSettings.from_options(method, **options), [TISSUE])
    assert save_and_load(recipe, tmp_path) == recipe
    mask = recipe.apply(TISSUE.pixels)
    assert mask.dtype == bool
    np.testing.assert_array_equal(mask, sj.segment(TISSUE, method, **options))


@pytest.mark.parametrize("methods", [("IMJ_OTSU", "IMJ_MEAN", "KM_LAB_AB"), ("IMJ_OTSU", "IMJ_TRIANGLE")])
def test_vote_returns_majority(tmp_path, methods):
    recipe = save_and_load(
        Recipe(step=Vote(voters=[MethodSettings(method=key) for key in methods])), tmp_path
    )
    votes = sum(sj.segment(TISSUE, key).astype(int) for key in methods)
    np.testing.assert_array_equal(recipe.apply(TISSUE), votes > len(methods) / 2)
    assert all(key in recipe.describe() for key in methods)


def test_version_1_file_gives_same_labels():
    """Never edit version_1.json: users have saved files like it."""
    pixels = np.full((60, 90, 3), 240, np.uint8)
    for x in (28, 50):
        cv2.circle(pixels, (x, 30), 13, (150, 60, 140), -1)
    pixels[5:12, 75:82] = 170  # foreground for only one voter
    labels = Recipe.load(VERSION_1_PATH).apply(pixels)
    assert (labels[30, 28], labels[30, 50], labels.max()) == (1, 2, 2)
    assert np.mean((labels > 0) != (pixels[..., 1] == 60)) < 0.005


@pytest.mark.parametrize(
    ("modify_content", "message"),
    [
        (lambda data: data.update(version=2, novelty=1), "version 2.*Update"),
        (lambda data: data.update(version=3), "version 3.*Update"),
        (lambda data: data.update(task="classes"), "task 'classes'"),
        (lambda data: data.update(version=True), "no version"),
        (lambda data: data.update(colour="red"), "Unknown key 'colour'"),
        (lambda data: data.update(pixel_size=-1), "pixel_size"),
        (lambda data: data.update(pixel_size=1e300), "pixel_size"),
        (lambda data: data.update(downsample=1e300), "downsample"),
        (lambda data: data["step"]["voters"][0]["parameters"].update(level=10**400), "level"),
        (lambda data: data.pop("step"), "step"),
        (lambda data: data["step"].update(kind="os.system"), "os.system"),
        (lambda data: data["step"]["voters"][0].update(method="OTSU"), "IMJ_OTSU"),
        (lambda data: data["step"]["voters"][0]["preparation"].update(smoth=1), "smoth"),
        (lambda data: data["step"]["voters"][0]["parameters"].update(level=float("nan")), "level"),
    ],
)
def test_invalid_file_raises_one_line_error(tmp_path, modify_content, message):
    data = json.loads(VERSION_1_PATH.read_text(encoding="utf-8"))
    modify_content(data)
    (tmp_path / "wrong.json").write_text(json.dumps(data), encoding="utf-8")
    with pytest.raises(sj.InputError, match=f"wrong.json.*{message}") as raised:
        Recipe.load(tmp_path / "wrong.json")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"\x80\x04\x95", b"[" * 100_000, b'{"version": 1, "version": 2}'], ids=len
)
def test_non_recipe_file_is_rejected(tmp_path, content):
    (tmp_path / "other.json").write_bytes(content)
    with pytest.raises(sj.InputError, match="not a recipe"):
        Recipe.load(tmp_path / "other.json")


@given(st.data())
def test_corrupt_file_raises_only_input_error(tmp_path_factory, data):
    content = bytearray(VERSION_1_PATH.read_bytes())
    start = data.draw(st.integers(0, len(content)))
    content[start : start + data.draw(st.integers(1, 30))] = data.draw(
        st.sampled_from([b"", b"0", b"null", b"{}"])
    )
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(content)
    try:
        outcome = Recipe.load(path).describe()
    except sj.InputError as error:
        outcome = str(error)
    assert "\n" not in outcome


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_with_byte_order_mark_loads(tmp_path, encoding):
    (tmp_path / "a.json").write_text(
        VERSION_1_PATH.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n"
    )
    assert Recipe.load(tmp_path / "a.json") == Recipe.load(VERSION_1_PATH)


def test_gray_and_rgb_are_converted():
    gray_recipe = Recipe.from_images(MethodSettings(method="KM_GRAY"), [NUCLEI])
    np.testing.assert_array_equal(gray_recipe.apply(TISSUE), sj.segment(TISSUE, "KM_GRAY"))
    for color_recipe in (
        Recipe.from_images(MethodSettings(method="KM_RGB"), [TISSUE]),
        Recipe(step=MethodSettings(method="KM_RGB")),
    ):
        np.testing.assert_array_equal(
            color_recipe.apply(NUCLEI), sj.segment(NUCLEI, "KM_RGB", channel="colour")
        )


def test_channels_are_matched_by_name_or_rejected():
    pixels = np.stack([TISSUE.pixels[..., 1], NUCLEI.pixels], axis=-1)
    recipe = Recipe.from_images(
        MethodSettings.from_options("IMJ_OTSU", channel=1), [Image(pixels, ("GFP", "DAPI"))]
    )
    expected = sj.segment(NUCLEI, "IMJ_OTSU")
    for compatible in (Image(pixels[..., ::-1], ("DAPI", "GFP")), pixels, np.moveaxis(pixels, -1, 0)):
        np.testing.assert_array_equal(recipe.apply(compatible), expected)
    for incompatible in (TISSUE, NUCLEI, NUCLEI.pixels, Image(pixels, ("GFP", "Cy5"))):
        with pytest.raises(sj.InputError, match=r"made for 2 channels \(GFP, DAPI\)"):
            recipe.apply(incompatible)
    with pytest.raises(sj.InputError, match="one grey channel"):
        Recipe.from_images(OTSU, [NUCLEI]).apply(Image(pixels, ("GFP", "DAPI")))


def test_lengths_scale_with_pixel_size():
    settings = MethodSettings.from_options("IMJ_OTSU", smooth=1, flatten=12)
    recipe = Recipe.from_images(settings, [replace(NUCLEI, spacing=(1.0, 1.0))])
    mask = recipe.apply(replace(NUCLEI, spacing=(0.5, 0.5)))
    uncleaned = sj.segment(NUCLEI, "IMJ_OTSU", smooth=2, flatten=24, cleanup="none")
    np.testing.assert_array_equal(
        mask, morphology.remove_small_objects(uncleaned, max_size=16, connectivity=2)
    )
    version_1_mask = recipe.replace(reference=None).apply(replace(NUCLEI, spacing=(0.5, 0.5)))
    np.testing.assert_array_equal(version_1_mask, sj.segment(NUCLEI, "IMJ_OTSU", smooth=2, flatten=24))
    assert recipe.adapt_step(NUCLEI, 1.02).step == recipe.adapt_step(Image(NUCLEI.pixels)).step == settings


def test_areas_scale_with_squared_pixel_size():
    method = next(
        spec for spec in sj.METHODS.values() if any(parameter.unit == "px²" for parameter in spec.parameters)
    )
    name = next(parameter.name for parameter in method.parameters if parameter.unit == "px²")
    recipe = Recipe(step=MethodSettings(method=method.key, parameters={name: 20}), pixel_size=1)
    assert recipe.adapt_step(NUCLEI, 0.5).parameters[name] == 80


def test_shape_dependent_defaults_stay_unresolved_for_mixed_shapes():
    images = [replace(NUCLEI, spacing=(1.0, 1.0)), replace(make_sample("nuclei")[0], spacing=(0.5, 0.5))]
    recipe = Recipe.from_images(MethodSettings.from_options("IMJ_OTSU", flatten=True), images)
    for image in images:
        np.testing.assert_array_equal(recipe.apply(image), sj.segment(image, "IMJ_OTSU", flatten=True))


@pytest.mark.parametrize("method", ["IMJ_OTSU", "KM_GRAY"])
@pytest.mark.parametrize("factor", [np.uint8(1), np.uint16(16)], ids=["8 bits", "12 bits"])
def test_frozen_recipe_keeps_empty_control_empty(tmp_path, method, factor):
    treated = Image(NUCLEI.pixels * factor)
    control = np.random.default_rng(0).normal(25, 4, NUCLEI.spatial_shape).astype(np.uint8) * factor
    recipe = Recipe.from_images(MethodSettings(method=method), [treated])
    frozen = save_and_load(recipe.frozen([treated]), tmp_path)
    assert recipe.step.predict(Image(control)).labels.mean() > 0.2
    assert not frozen.step.predict(Image(control)).labels.any()
    assert not frozen.apply(control).any()
    assert not frozen.apply(np.zeros_like(control)).any()
    np.testing.assert_array_equal(frozen.apply(treated), recipe.apply(treated))


@pytest.mark.parametrize(
    "recipe", [Recipe(step=MethodSettings(method="RG_20")), Recipe.load("tissue")], ids=["RG", "tissue"]
)
def test_step_without_threshold_cannot_be_frozen(recipe):
    with pytest.raises(sj.InputError, match="only thresholds and k-means"):
        recipe.frozen([TISSUE])


def test_objects_span_planes_only_with_z_spacing():
    stack = np.zeros((5, 40, 60), np.uint8)
    stack[:, 10:20, 10:20] = stack[:, 20:30, 40:50] = 200
    recipe = Recipe(step=OTSU, instances=InstanceSplitting())
    assert np.unique(recipe.apply(stack)).tolist() == list(range(11))
    assert recipe.apply(Image(stack, spacing=(1, 1, 1))).max() == 2


@pytest.mark.parametrize("key", ["nuclei", "tissue", "sem", "uv"])
def test_only_dissimilar_images_are_flagged(key):
    def compute_statistics(pixels):
        return compute_image_statistics(replace(images[0], pixels=pixels))

    images = [make_sample(key, shape=(192, 256), seed=seed)[0] for seed in range(9)]
    expected = ImageStatistics.merge_ranges(map(compute_image_statistics, images[:5]))
    assert [expected.describe_deviations(compute_statistics(image.pixels)) for image in images] == [[]] * 9
    pixels = images[-1].pixels
    assert "less contrast" in expected.describe_deviations(compute_statistics(pixels // 4))
    assert "brighter" in expected.describe_deviations(compute_statistics(pixels.astype(np.uint16) * 16))
    assert "more blurred" in expected.describe_deviations(
        compute_statistics(cv2.GaussianBlur(pixels, (0, 0), 4))
    )


@pytest.mark.parametrize(
    "path", sorted(VERSION_1_PATH.parent.glob("version_1*.json")), ids=lambda path: path.stem
)
def test_version_1_file_is_saved_with_version_1_keys_only(tmp_path, path):
    Recipe.load(path).save(tmp_path / "saved.json")
    saved = json.loads((tmp_path / "saved.json").read_bytes())
    assert saved["version"] == 1
    assert list(saved) == [
        "version",
        "channels",
        "pixel_size",
        "downsample",
        "instances",
        "appearance",
        "step",
    ]
    assert not re.search("method_version|vote_on", json.dumps(saved))


def test_task_selects_lowest_format_version():
    assert Recipe.from_images(OTSU, [NUCLEI]).version == 2
    recipe = Recipe(step=OTSU).replace_task("instances")
    assert (recipe.version, recipe.task, recipe.instances) == (1, None, InstanceSplitting())
    assert recipe.replace_task("binary").apply(NUCLEI).dtype == bool
    components = recipe.replace(instances=None, task="instances")
    assert components.version == 2
    assert components.apply(NUCLEI).max() == measure.label(sj.segment(NUCLEI, "IMJ_OTSU")).max()
    assert components.replace_task("binary").version == 1


@pytest.mark.parametrize(("axes", "shape", "object_count"), [("TYX", (4,), 4), ("TZYX", (3, 4), 3)])
def test_volume_never_spans_time(axes, shape, object_count):
    pixels = np.zeros((*shape, 30, 30), np.uint8)
    pixels[..., 10:20, 10:20] = 200
    pixels[0] //= 50  # below any threshold of the whole series
    recipe = Recipe(step=OTSU.replace(volume=True), instances=InstanceSplitting())
    labels = recipe.predict(Image(pixels, axes=axes))
    assert (labels.axes, labels.kind, labels.labels.max()) == (axes, "instances", object_count)


@pytest.mark.parametrize(
    ("axes", "stack_axis", "expected_axes", "object_count"),
    [("QYX", None, "QYX", 4), ("QYX", "Z", "ZYX", 1), ("QYX", "T", "TYX", 4), ("ZYX", "T", "ZYX", 1)],
)
def test_stack_axis_applies_to_unknown_axis(tmp_path, axes, stack_axis, expected_axes, object_count):
    pixels = np.zeros((4, 30, 30), np.uint8)
    pixels[:, 10:20, 10:20] = 200
    recipe = save_and_load(Recipe(step=OTSU, instances=InstanceSplitting(), stack_axis=stack_axis), tmp_path)
    labels = recipe.predict(Image(pixels, axes=axes))
    assert (labels.axes, labels.labels.max()) == (expected_axes, object_count)


@pytest.mark.parametrize("has_ground_truth", [True, False])
def test_small_objects_are_not_counted_at_any_pixel_size(has_ground_truth):
    def add_small_objects(pixels):
        pixels = pixels.copy()
        for row, column in np.ndindex(5, 5):
            pixels[39 + 40 * row : 42 + 40 * row, 39 + 40 * column : 42 + 40 * column] = 1000
        return pixels

    images, ground_truths = make_annotated_cells()
    images = [Image(add_small_objects(image.pixels), spacing=(1.0, 1.0)) for image in images]
    recipe = Recipe.from_images(OTSU, images, ground_truths if has_ground_truth else None, task="instances")
    pixels = add_small_objects(make_cells(8)[0])
    assert recipe.replace(instances=InstanceSplitting()).apply(pixels).max() == 12 + 25
    for factor in (0.5, 1, 4):
        resized = cv2.resize(pixels, None, fx=factor, fy=factor)
        assert recipe.apply(Image(resized, spacing=(1 / factor,) * 2)).max() == 12


@needs_data
def test_count_of_nuclei_among_debris_is_close_to_ground_truth():
    image = sj.read_image(DATA / "coelho-nih3t3/images/dna-10.png")
    ground_truth = sj.read_truth(DATA / "coelho-nih3t3/masks/dna-10.png")
    best_key = sj.rank(
        sj.compare(ground_truth.foreground, sj.segment_all(image, methods="thresholds"))
    ).index[0]
    for ground_truths in ([ground_truth], None):
        recipe = Recipe.from_images(MethodSettings(method=best_key), [image], ground_truths, task="instances")
        assert recipe.apply(image).max() == pytest.approx(41, abs=5)


def test_absurd_pixel_size_is_refused_if_the_recipe_has_lengths():
    image = replace(NUCLEI, spacing=(1e-4, 1e-4))
    with pytest.raises(sj.InputError, match="Check both pixel sizes"):
        Recipe(step=MethodSettings.from_options("IMJ_OTSU", smooth=1), pixel_size=1).apply(image)
    np.testing.assert_array_equal(
        Recipe(step=OTSU, pixel_size=1).apply(image), sj.segment(NUCLEI, "IMJ_OTSU")
    )
