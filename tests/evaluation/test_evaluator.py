"""The evaluator: label kinds, class matching, spacing, tasks and the annotators' consensus."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import napari_segjury as sj
from napari_segjury.evaluation.evaluator import (
    Evaluator,
    infer_task,
    make_scribble_ground_truth,
    select_task_metrics,
)
from napari_segjury.image.ground_truth import GroundTruth
from napari_segjury.image.label_image import LabelImage
from napari_segjury.methods.polarity import BinarySplitResult
from napari_segjury.metrics.registry import DEFAULT_RANKING_METRICS, OBJECT_RANKING_METRICS
from napari_segjury.options import ScoringOptions
from tests.metrics.masks import make_blob_mask

RNG = np.random.default_rng(0)
TRUTH, MASK, REGION = (make_blob_mask(RNG, (30, 40), fraction, 3) for fraction in (0.4, 0.4, 0.7))


def make_ground_truth(*masks, region=None, **metadata):
    return GroundTruth(tuple(LabelImage(mask, "binary", **metadata) for mask in masks), region)


def make_class_labels(row, class_names=None):
    return LabelImage(np.tile(row, (4, 1)), "classes", class_names=class_names or {})


def test_table_equals_compare():
    evaluator = Evaluator(make_ground_truth(TRUTH, np.roll(TRUTH, 1, 0), region=REGION), with_objects=True)
    masks = {"mask": MASK, "exact": TRUTH}
    table = evaluator.build_score_table(
        {name: evaluator.score_labels(LabelImage(mask, "binary")) for name, mask in masks.items()}
    )
    expected = sj.compare([TRUTH, np.roll(TRUTH, 1, 0)], masks, region=REGION, indices="all")
    assert_frame_equal(table, expected)
    assert table.attrs["ceiling"]["DC"] == expected.attrs["ceiling"]["DC"] < 1


def test_components_of_a_class_coded_ground_truth_are_its_objects():
    # Each class has one dominant component, so its values alone would pass for instance labels.
    truth = make_class_labels([1] * 9 + [0, 1, 0] + [2] * 9)
    evaluator = Evaluator(GroundTruth((truth,)), task="instances")
    assert evaluator.score_labels(LabelImage(truth.foreground, "binary")).values["OBJECT_F1"] == 1
    named_array = make_class_labels(truth.labels[0], {1: "red", 2: "green"}).to_array()
    assert sj.compare(named_array, truth.foreground, indices="OBJECT_F1").iloc[0, 0] == 1


@pytest.mark.parametrize(
    ("row", "class_names", "expected_dice"),
    [
        ([0, 2, 2, 1], {1: "Tumor", 2: "Stroma"}, {0: 1, 1: 1, 2: 1}),
        ([0, 0, 0, 1], {1: "Tumor"}, {0: 0.5, 1: 0, 2: 1}),
        ([0, 0, 0, 1], {1: "Necrosis"}, {0: 0.5, 1: 0, 2: 0, 3: 0}),
    ],
)
def test_classes_are_matched_by_name(row, class_names, expected_dice):
    truth = make_class_labels([0, 1, 1, 2], {1: "Stroma", 2: "Tumor"})
    scores = Evaluator(GroundTruth((truth,)), task="classes").score_labels(
        make_class_labels(row, class_names)
    )
    assert {
        label: class_scores.values["DC"] for label, class_scores in scores.by_class.items()
    } == expected_dice


def test_single_wrong_class_is_not_relabeled_to_the_true_class():
    evaluator = Evaluator(GroundTruth((make_class_labels([0, 1, 1]),)), task="classes")
    assert evaluator.score_labels(make_class_labels([0, 2, 2])).by_class[1].values["DC"] == 0
    tumor, stroma = (make_class_labels([0, 1, 1], {1: name}).to_array() for name in ("Tumor", "Stroma"))
    assert sj.compare(tumor, stroma, mode="classes").loc[("mask", 1), "DC"] == 0


def test_target_is_selected_by_class_name_in_the_mask():
    truth = make_class_labels([0, 1, 1, 2], {1: "Stroma", 2: "Tumor"})
    mask = make_class_labels([0, 2, 2, 1], {1: "Tumor", 2: "Stroma"})
    assert sj.compare(truth, mask, target=2).loc["mask", "DC"] == 1


@pytest.mark.parametrize(
    ("requested", "image_size", "true_size", "mask_size", "expected"),
    [
        (None, None, None, None, (1, "px")),
        (None, None, None, 2, (2, "µm")),
        (None, None, 3, 2, (3, "µm")),
        (None, 4, 3, 2, (4, "µm")),
        (5, 4, 3, 2, (5, "")),
    ],
)
def test_spacing_precedence(requested, image_size, true_size, mask_size, expected):
    truth, mask = np.array([[[1, 0]], [[0, 1]]], bool)
    prediction = LabelImage(mask, "binary", spacing=mask_size and (mask_size,) * 2)
    evaluator = Evaluator(
        make_ground_truth(truth, spacing=true_size and (true_size,) * 2),
        ScoringOptions(spacing=requested),
        image=sj.Image(truth, spacing=image_size and (image_size,) * 2),
        example_mask=prediction,
    )
    assert (evaluator.score_labels(prediction).values["HAUSD"], evaluator.unit) == expected


def test_stack_without_plane_spacing_is_measured_in_pixels_unless_it_is_a_time_series():
    stack = np.stack([TRUTH, MASK])
    ground_truth = make_ground_truth(stack, spacing=(0.5, 0.5))
    assert Evaluator(ground_truth).unit == "px"
    assert "between planes" in Evaluator(ground_truth).notes[0]
    assert Evaluator(ground_truth, image=sj.Image(stack, axes="TYX")).unit == "µm"


def test_time_axis_of_a_prediction_applies_to_that_prediction():
    stack = np.ones((3, 5, 5), bool)
    evaluator = Evaluator(make_ground_truth(stack), task="instances")
    count_errors = [
        evaluator.score_labels(LabelImage(~stack, "binary", axes=axes)).values["COUNT_ERROR"]
        for axes in ("TYX", "ZYX")
    ]
    assert count_errors == [3, 1]


def test_restricted_evaluator_scores_the_intersection_of_regions():
    evaluator, prediction = Evaluator(make_ground_truth(TRUTH, region=REGION)), LabelImage(MASK, "binary")
    unrestricted_dice = evaluator.score_labels(prediction).values["DC"]
    left_half = np.indices(TRUTH.shape)[1] < 20
    restricted_dice = evaluator.restrict_to_region(left_half).score_labels(prediction).values["DC"]
    assert restricted_dice == sj.compare(TRUTH, MASK, region=REGION & left_half).loc["mask", "DC"]
    assert evaluator.score_labels(prediction).values["DC"] == unrestricted_dice != restricted_dice


def test_polarity_and_training_use_the_majority_of_annotators():
    evaluator = Evaluator(make_ground_truth(~TRUTH, TRUTH, TRUTH, region=REGION))
    assert evaluator.fit_polarity(BinarySplitResult(TRUTH, np.array(False))) == "bright"
    training_labels = evaluator.make_training_example(sj.Image(TRUTH * np.uint8(200))).ground_truth
    assert np.array_equal(training_labels.foreground, TRUTH)
    assert np.array_equal(training_labels.region, REGION)


def test_only_scribbled_pixels_are_scored():
    ground_truth = make_scribble_ground_truth(GroundTruth((make_class_labels([1, 1, 0, 0, 2]),)))
    evaluator = Evaluator(ground_truth, task="instances", is_scribbles=True)
    values = evaluator.score_labels(
        LabelImage(np.tile([True, False, True, True, False], (4, 1)), "binary")
    ).values
    assert values == {"AUC": 0.75, "MCC": 0.5, "TPR": 0.5, "TNR": 1}
    assert evaluator.display_metric == "AUC"


@pytest.mark.parametrize(
    ("row", "message"), [([0, 0], "object, and one on"), ([1, 0], "background too"), ([2, 0], "object too")]
)
def test_scribbles_need_both_labels(row, message):
    with pytest.raises(sj.InputError, match=message):
        make_scribble_ground_truth(GroundTruth((make_class_labels(row),)))


@pytest.mark.parametrize(
    ("task", "requested", "mode", "expected"),
    [
        ("binary", None, "foreground", (DEFAULT_RANKING_METRICS, "DC", "DC", False)),
        ("classes", None, "classes", (DEFAULT_RANKING_METRICS, "DC", "DC", False)),
        ("instances", None, "foreground", (OBJECT_RANKING_METRICS, "OBJECT_F1", "OBJECT_F1", True)),
        ("instances", "jury", "foreground", (DEFAULT_RANKING_METRICS, "OBJECT_F1", "DC", True)),
        ("binary", ["HAUSD", "PQ"], "foreground", (("HAUSD", "PQ"), "DC", "HAUSD", True)),
        ("binary", None, "regions", (("RI", "ARI", "VI", "FMI", "NMI"), "DC", "RI", False)),
    ],
)
def test_metric_selection(task, requested, mode, expected):
    selection = select_task_metrics(task, requested, mode=mode)
    has_objects = "OBJECT_F1" in selection.metric_keys
    assert (
        selection.ranking_metrics,
        selection.primary_metric,
        selection.display_metric,
        has_objects,
    ) == expected


def test_object_metric_implies_instance_task():
    tasks = [infer_task(names) for names in (None, "jury", "objects", ["DC", "SPLITS"])]
    assert tasks == ["binary", "binary", "instances", "instances"]
