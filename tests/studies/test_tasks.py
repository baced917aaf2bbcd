"""Studies of instances, classes and time series."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from sklearn.metrics import f1_score

import napari_segjury as sj
from tests.studies.datasets import make_disc_dataset, make_lobed_sample, write_rectangles

pytestmark = pytest.mark.usefixtures("isolated_registry")


def make_class_sample(seed, class_values=(0, 3, 7)):
    """Return an image with the mean intensities 40, 120 and 200, and the class value of each pixel."""
    rng = np.random.default_rng(seed)
    indices = np.kron(rng.permutation(np.arange(12) % 3).reshape(3, 4), np.ones((10, 10), int))
    image = np.clip(rng.normal(40 + 80 * indices, 15), 0, 255).astype(np.uint8)
    return image, np.array(class_values, np.uint8)[indices]


def register_class_thresholds(key, thresholds, class_values):
    sj.register_method(
        key, lambda pixels: np.array(class_values)[np.digitize(pixels, thresholds)], task="classes"
    )


def test_instance_task_equals_ranking_by_object_metrics():
    images, ground_truths = make_disc_dataset(2)
    explicit = sj.study(images, ground_truths, methods="IMJ_OTSU", task="instances")
    implied = sj.study(images, ground_truths, methods="IMJ_OTSU", jury="objects")
    assert (explicit.task, implied.task, explicit.estimate.key) == ("instances", "instances", "OBJECT_F1")
    assert explicit.recipe == implied.recipe
    pd.testing.assert_frame_equal(explicit.ranking, implied.ranking)


@pytest.mark.parametrize("class_values", [(0, 3, 7), (1, 2, 3)])
def test_class_task_averages_classes_and_recipe_returns_their_values(class_values, tmp_path):
    images, ground_truths = zip(*(make_class_sample(seed, class_values) for seed in range(3)), strict=True)
    for key, offset in {"EXACT": 0, "LOW": -25, "HIGH": 30}.items():
        register_class_thresholds(key, (80 + offset, 160 + offset), class_values)
    sj.register_method("SWAPPED", lambda pixels: np.where(pixels > 160, *class_values[1:]), task="classes")

    study = sj.study(images, ground_truths, task="classes", methods="plugins")

    assert set(study.ranking.index) == {"EXACT", "LOW", "HIGH", "SWAPPED", "VOTE"}
    assert study.ranking.index[-1] == "SWAPPED"
    assert not study.is_poor
    for method in study.ranking.index:
        study.recipe_for(method).save(tmp_path / "recipe.json")
        labels = sj.Recipe.load(tmp_path / "recipe.json").apply(images[0])
        np.testing.assert_array_equal(labels, study.mask("image_1", method))
        expected = f1_score(ground_truths[0].ravel(), labels.ravel(), average="macro")
        assert study.scores["DC"]["image_1", method] == pytest.approx(expected)
    assert "averaged over the classes" in study.save(tmp_path / "results").read_text(encoding="utf-8")


@pytest.mark.parametrize("mask_format", ["geojson", "color"])
def test_classes_are_matched_across_files(mask_format, tmp_path):
    # No file has every class, so each file numbers "Tumor" differently.
    intensities = {"Necrosis": 80, "Stroma": 160, "Tumor": 240}
    colors = {"Necrosis": (90, 40, 130), "Stroma": (30, 140, 90), "Tumor": (200, 120, 40)}
    images, masks, tool_masks = [], [], []

    def write_mask(name, columns_by_class):
        if mask_format == "geojson":
            rectangles = [(left, 4, left + 10, 20, key) for key, left in columns_by_class.items()]
            return write_rectangles(tmp_path / f"{name}.geojson", rectangles)
        rgb = np.zeros((24, 48, 3), np.uint8)
        for key, left in columns_by_class.items():
            rgb[4:20, left : left + 10] = colors[key]
        tifffile.imwrite(tmp_path / f"{name}.tif", rgb)
        return tmp_path / f"{name}.tif"

    for index, layout in enumerate([{"Necrosis": 2, "Tumor": 30}, {"Stroma": 2, "Tumor": 16}, {"Tumor": 20}]):
        images.append(np.zeros((24, 48), np.uint8))
        for key, left in layout.items():
            images[-1][4:20, left : left + 10] = intensities[key]
        masks.append(write_mask(f"mask{index}", layout))
        tool_masks.append(write_mask(f"tool{index}", {"Tumor": layout["Tumor"]}))

    tool_study = sj.study(images, masks, task="classes", methods=[], others={"tumor_only": tool_masks})
    mean_dice = np.mean([1, 0, 2 * 832 / (832 + 992)])  # Tumor, the missed class, and the background
    assert list(tool_study.scores["DC"]) == pytest.approx([mean_dice, mean_dice, 1])
    pairs = {
        pair
        for name, image in zip(tool_study.images, images, strict=True)
        for pair in zip(image.ravel().tolist(), tool_study.open(name).truth.ravel().tolist(), strict=True)
    }
    assert len(pairs) == len({label for _, label in pairs}) == 4

    register_class_thresholds("LEVELS", (40, 120, 200), [label for _, label in sorted(pairs)])
    study = sj.study(images[::-1], masks[::-1], task="classes", methods="plugins")
    assert list(study.scores["DC"]) == [1, 1, 1]
    assert study.recipe.predict(images[0]).class_names == study.class_names == tool_study.class_names
    if mask_format == "geojson":
        assert study.class_names == {1: "Necrosis", 2: "Stroma", 3: "Tumor"}


def test_class_task_needs_two_classes():
    image, ground_truth = make_class_sample(0, (2, 2, 2))
    with pytest.raises(ValueError, match="same class"):
        sj.study(image, ground_truth, task="classes", others={"tool": ground_truth})


@pytest.mark.parametrize("axes", ["TYX", "TZYX"])
def test_time_series_is_scored_per_frame(axes):
    ground_truth = np.zeros((3, 2, 24, 24) if "Z" in axes else (3, 24, 24), np.uint8)
    ground_truth[..., 4:12, 4:12] = 1
    spacing = (4.0, 0.5, 0.5) if "Z" in axes else (0.5, 0.5)
    image = sj.Image(ground_truth * np.uint8(200), spacing=spacing, axes=axes)
    shifted = ground_truth.copy()
    shifted[1] = np.roll(shifted[1], 10, axis=-1)

    study = sj.study(
        [image],
        [ground_truth],
        methods="IMJ_OTSU",
        task="instances",
        volume=True,
        others={"shifted": [shifted]},
    )

    scores = study.scores.loc["image_1"]
    assert list(scores.loc["IMJ_OTSU", ["DC", "OBJECT_F1", "COUNT_ERROR"]]) == [1, 1, 0]
    assert study.mask("image_1", "IMJ_OTSU").max() == study.recipe.apply(image).max() == 3
    assert scores.loc["shifted", "OBJECT_F1"] == pytest.approx(2 / 3)
    assert (scores.loc["shifted", "HAUSD"], study.scores.attrs["unit"]) == (5, "µm")


def test_summary_says_what_the_task_merged():
    images, instances = make_disc_dataset(2)
    class_images, classes = zip(*map(make_class_sample, range(2)), strict=True)
    gray_classes = [make_class_sample(seed, (0, 128, 255))[1] for seed in range(2)]

    def summarize(images, ground_truths, **options):
        return " ".join(sj.study(images, ground_truths, methods="IMJ_OTSU", **options).verdict)

    assert "6 labelled objects, which were merged" in summarize(images, instances)
    assert "“classes”" in summarize(class_images, classes)
    for task in ("binary", "instances"):
        assert "several classes, which were merged" in summarize(class_images, gray_classes, task=task)
    assert "merged" not in summarize(images, instances, task="instances")
    assert "merged" not in summarize(images, [labels > 0 for labels in instances])
    assert "merged" not in summarize(class_images, classes, target=7)


def test_good_and_bad_images_follow_object_f1_in_instance_task(tmp_path):
    images, ground_truths = zip(
        *(make_lobed_sample(seed, are_lobes_separate=True) for seed in (0, 1)), strict=True
    )
    stripes = np.where(ground_truths[1], 1 + np.arange(200) // 4, 0)
    tool_masks = [ground_truths[0], stripes]
    sj.register_method(
        "STRIPES", lambda pixels: tool_masks[np.array_equal(pixels, images[1])], task="instances"
    )
    study = sj.study(images, ground_truths, task="instances", methods="STRIPES")
    assert list(study.scores["DC"]) == [1, 1]
    assert (study.tables.good_images, study.tables.bad_images) == (
        {"STRIPES": ["image_1"]},
        {"STRIPES": ["image_2"]},
    )
    assert study.worst_images == {"STRIPES": "image_2"}
    report = study.save(tmp_path).read_text(encoding="utf-8")
    assert "an Object F1 below 0.5 on 1 of 2 images" in report
    assert "STRIPES, Object F1\N{NO-BREAK SPACE}1.00" in report


def test_class_scores_include_value_0_and_rare_class_is_noted():
    images, ground_truths = zip(*map(make_class_sample, range(3)), strict=True)
    ground_truths[2][:4, :4] = 9
    register_class_thresholds("EXACT", (80, 160), (0, 3, 7))
    study = sj.study(images, ground_truths, task="classes", methods="EXACT")
    expected = f1_score(ground_truths[2].ravel(), study.mask("image_3", "EXACT").ravel(), average=None)
    assert study.class_scores.loc["image_3"].to_dict() == pytest.approx(
        dict(zip((0, 3, 7, 9), expected, strict=True))
    )
    assert study.class_scores[9].count() == 1
    assert any("Only one image shows class 9" in note for note in study.notes)
    assert any("from the lowest: class 9 0.00" in sentence for sentence in study.verdict)


@pytest.mark.parametrize(
    ("value_sets", "expected"),
    [
        ([(0, 127, 255), (0, 128, 255), (0, 127, 254)], [0, 127, 255]),
        ([(0, 1, 2), (0, 1, 3), (0, 1, 2)], [0, 1, 2, 3]),
        ([(0, 100, 110), (0, 101, 110), (0, 100, 110)], [0, 100, 101, 110]),
    ],
)
def test_rounding_variants_of_a_gray_value_are_one_class(value_sets, expected):
    images, ground_truths = zip(*map(make_class_sample, range(3), value_sets, strict=True), strict=True)
    study = sj.study(images, ground_truths, task="classes", methods=[], others={"copy": ground_truths})
    assert study.class_values == expected
    assert list(study.scores["DC"]) == [1, 1, 1]


def test_white_is_one_class_whether_or_not_it_is_the_majority():
    palette = np.array([(255, 255, 255), (255, 0, 0), (0, 0, 255)], np.uint8)
    indices = [np.digitize(np.indices((30, 40))[1], edges) for edges in ((30, 35), (5, 20))]
    images, ground_truths = (
        [(80 * item).astype(np.uint8) for item in indices],
        [palette[item] for item in indices],
    )
    study = sj.study(images, ground_truths, task="classes", methods=[], others={"copy": ground_truths})
    first, second = (study.open(name).truth[0, [0, -1]].tolist() for name in study.images)
    assert (first, len(study.class_values)) == (second, 3)
    assert list(study.scores["DC"]) == [1, 1]


def test_instance_mask_is_refused_as_classes():
    ground_truth = np.kron(np.arange(144).reshape(12, 12), np.ones((4, 4), int)).astype(np.uint16) * 3
    with pytest.raises(ValueError, match="too many for classes"):
        sj.study(ground_truth, ground_truth, task="classes", methods=[], others={"copy": ground_truth})


@pytest.mark.parametrize("class_values", [(0, 3, 7), (10, 20, 300)])
def test_trained_recipe_returns_class_values_including_class_of_one_image(class_values):
    images, indices = zip(*(make_class_sample(seed, (0, 1, 2)) for seed in range(3)), strict=True)
    ground_truths = [np.array(class_values)[item] for item in indices]
    for image, labels, item in zip(images[1:], ground_truths[1:], indices[1:], strict=True):
        labels[item == 2], image[item == 2] = class_values[1], image[item == 2] - 80
    study = sj.study(images, ground_truths, task="classes", methods="PIXEL")
    recipe = sj.train_model(images, ground_truths, task="classes", method="PIXEL")
    assert recipe == study.recipe
    assert f1_score(ground_truths[0].ravel(), recipe.apply(images[0]).ravel(), average="macro") > 0.9
    assert any(f"Only one image shows class {class_values[2]}" in note for note in study.notes)
