from functools import cache
from threading import Event

import numpy as np
import pandas as pd
import pytest
from scipy.stats import wilcoxon

import napari_segjury as sj
from napari_segjury._utils.parallel import Cancelled, cancellation_scope
from tests.shared import compute_dice
from tests.studies.datasets import FAST_METHODS, make_disc_dataset, make_disc_sample

IMAGES, GROUND_TRUTHS = make_disc_dataset(8)


@cache
def get_default_study():
    return sj.study(IMAGES, GROUND_TRUTHS, methods=FAST_METHODS)


def test_scores_equal_segment_all_followed_by_compare():
    study = get_default_study()
    for name, image, ground_truth in zip(study.images, IMAGES, GROUND_TRUTHS, strict=True):
        expected = sj.compare(ground_truth, sj.segment_all(image, methods=FAST_METHODS, foreground="bright"))
        actual = study.scores.loc[name].loc[expected.index]
        pd.testing.assert_frame_equal(actual.drop(columns="NPR"), expected.drop(columns="NPR"))
    assert study.scores.index.names == ["image", "method"]
    pd.testing.assert_frame_equal(study.ranking, sj.rank(study.scores))


def test_npr_is_normalized_per_method():
    scores = get_default_study().scores.xs("IMJ_LI", level="method")
    pri = scores["PRI"]
    np.testing.assert_allclose(scores["NPR"], (pri - pri.mean()) / (pri.max() - pri.mean()))


def test_tables_match_pandas_and_scipy():
    study = get_default_study()
    tables, by_method = study.tables, study.scores["DC"].unstack()[study.ranking.index]
    np.testing.assert_allclose(tables.spread["DC", "median"], by_method.median())
    np.testing.assert_allclose(
        tables.spread["DC", "iqr"], by_method.quantile(0.75) - by_method.quantile(0.25)
    )
    assert by_method.median()[tables.lists["DC"]].is_monotonic_decreasing
    assert tables.overview["good"].to_dict() == (by_method > 0.9).sum().to_dict()
    assert tables.good_images["IMJ_LI"] == list(by_method.index[by_method["IMJ_LI"] > 0.9])
    assert study.worst_images == by_method.idxmin().to_dict()
    np.testing.assert_allclose(tables.wins.sum(axis=1), 1)
    for competitor in tables.vote_tests.index.unique("rival"):
        gains = by_method["VOTE"] - by_method[competitor]
        expected = wilcoxon(gains).pvalue if gains.any() else 1
        assert tables.vote_tests.loc[(competitor, "DC"), "p"] == pytest.approx(expected)


def test_recipe_reproduces_study_masks_for_mixed_shapes_and_channels(tmp_path):
    images, ground_truths = (
        list(column)
        for column in zip(
            *(make_disc_sample(index, (48 + 90 * index, 64 + 90 * index)) for index in range(3)), strict=True
        )
    )
    images[1] = np.dstack([images[1], images[1] // 2, images[1]])
    study = sj.study(images, ground_truths, methods=["IMJ_OTSU", "KM_RGB", "IMJ_LI"], flatten=True, smooth=1)
    assert not study.failures
    for method in study.ranking.index:
        study.recipe_for(method).save(tmp_path / "recipe.json")
        recipe = sj.Recipe.load(tmp_path / "recipe.json")
        for name, image, ground_truth in zip(study.images, images, ground_truths, strict=True):
            np.testing.assert_array_equal(recipe.apply(image), study.mask(name, method))
            assert study.scores["DC"][name, method] == pytest.approx(
                compute_dice(ground_truth > 0, recipe.apply(image))
            )


def test_results_are_invariant_to_image_order_and_names():
    order = [5, 2, 7, 0, 3, 6, 1, 4]
    images, ground_truths = (
        {f"x{9 - index}": items[index] for index in order} for items in (IMAGES, GROUND_TRUTHS)
    )
    shuffled, study = (
        sj.study(images, ground_truths, methods=FAST_METHODS[::-1], workers=1),
        get_default_study(),
    )
    pd.testing.assert_frame_equal(shuffled.ranking, study.ranking)
    assert (shuffled.verdict, shuffled.recipe, shuffled.estimate) == (
        study.verdict,
        study.recipe,
        study.estimate,
    )


def test_polarity_is_fitted_to_ground_truth():
    study = sj.study(
        IMAGES[:3], [ground_truth == 0 for ground_truth in GROUND_TRUTHS[:3]], methods="IMJ_OTSU"
    )
    assert study.recipe.step.foreground == "dark"
    assert study.scores["DC"].min() > 0.95


def test_auto_polarity_is_selected_for_mixed_contrast():
    study = sj.study(
        [255 - image if index % 2 else image for index, image in enumerate(IMAGES)],
        GROUND_TRUTHS,
        methods="IMJ_OTSU",
    )
    assert study.recipe.step.foreground == "auto"
    assert study.scores["DC"].min() > 0.9


def test_polarity_is_fitted_per_dataset_and_inverted_masks_are_reported():
    study = sj.study(IMAGES[:4], [GROUND_TRUTHS[0] == 0, *GROUND_TRUTHS[1:4]], methods="IMJ_OTSU")
    assert list(study.scores["DC"] > 0.9) == [False, True, True, True]
    assert any("contradictory" in note and "image_1" in note for note in study.notes)


def test_polarity_is_cross_validated_by_group():
    ground_truths = [ground_truth == 0 for ground_truth in GROUND_TRUTHS[:3]] + GROUND_TRUTHS[3:6]
    study = sj.study(IMAGES[:6], ground_truths, methods="IMJ_OTSU", groups=list("aaabbb"))
    assert study.scores["DC"].max() < 0.1
    assert study.is_poor
    assert study.verdict[0].startswith("The result is poor")
    assert study.verdict[-1].startswith("What to try next")


def test_single_image_uses_spatial_folds():
    study = sj.study(IMAGES[0], GROUND_TRUTHS[0], methods=FAST_METHODS)
    assert study.scores["DC"]["image_1", "IMJ_OTSU"] == pytest.approx(
        compute_dice(GROUND_TRUTHS[0] > 0, sj.segment(IMAGES[0], "IMJ_OTSU"))
    )
    assert "parts of it were held out" in study.notes[0]
    assert "too few images" in study.verdict[0]
    assert set(study.tables.vote_tests["result"]) == {"too few images"}


def test_tied_methods_have_no_winner():
    images, ground_truths = make_disc_dataset(7, noise=0)
    study = sj.study(images, ground_truths, methods=["IMJ_OTSU", "IMJ_MEAN", "KM_GRAY"])
    assert not study.is_clear
    assert study.verdict[0].startswith("There is no winner")


def test_external_masks_are_ranked_but_have_no_recipe():
    others = {"exact": GROUND_TRUTHS, "incomplete": [None, np.zeros((3, 3)), *GROUND_TRUTHS[2:]]}
    study = sj.study(IMAGES, GROUND_TRUTHS, methods=["IMJ_MEAN", "IMJ_LI"], others={"exact": GROUND_TRUTHS})
    assert (study.winner, study.is_clear, study.recipe.step.method) == ("exact", True, study.ranking.index[1])
    assert study.estimate.value < 1
    external_only = sj.study(IMAGES, GROUND_TRUTHS, methods=[], others=others)
    assert set(external_only.failures) == {("image_1", "incomplete"), ("image_2", "incomplete")}
    with pytest.raises(ValueError, match="no recipe"):
        _ = external_only.recipe


def test_failed_method_has_nan_row():
    study = sj.study(
        [np.full_like(IMAGES[0], 9), *IMAGES[1:3]], GROUND_TRUTHS[:3], methods=["IMJ_OTSU", "KM_RGB"]
    )
    assert study.scores.loc[("image_1", "IMJ_OTSU")].isna().all()
    assert "flat" in study.failures["image_1", "IMJ_OTSU"]
    assert list(study.ranking.index) == ["IMJ_OTSU", "KM_RGB"]
    assert study.estimate.value == pytest.approx(study.scores["DC"].sum() / 3)


def test_summary_names_method_with_fewer_bad_images():
    images, ground_truths = make_disc_dataset(5, noise=6)
    images[0] = (images[0] // 4).astype(np.uint8)
    study = sj.study(images, ground_truths, methods=["RG_50", "IMJ_MEAN"], cleanup="none")
    assert study.chosen == "RG_50"
    assert any(
        "on 1 of 5 images" in sentence and "[IMJ_MEAN] was more robust" in sentence
        for sentence in study.verdict
    )


def test_scores_are_restricted_to_annotated_region():
    region = np.zeros(GROUND_TRUTHS[0].shape, bool)
    region[:, :40] = True
    partial_labels = [ground_truth * region for ground_truth in GROUND_TRUTHS[:2]]
    with_ignored_label = [
        np.where(region, ground_truth > 0, 7).astype(np.uint8) for ground_truth in GROUND_TRUTHS[:2]
    ]
    by_region = sj.study(IMAGES[:2], partial_labels, regions=[region] * 2, methods="IMJ_OTSU")
    by_ignoring = sj.study(IMAGES[:2], with_ignored_label, ignore=7, methods="IMJ_OTSU")
    expected = compute_dice(GROUND_TRUTHS[0][:, :40] > 0, sj.segment(IMAGES[0], "IMJ_OTSU")[:, :40])
    assert by_region.scores["DC"].iloc[0] == by_ignoring.scores["DC"].iloc[0] == pytest.approx(expected)


def test_stack_distances_are_in_microns():
    stacks = [sj.Image(np.stack([IMAGES[index]] * 5), spacing=(2.0, 0.5, 0.5)) for index in range(2)]
    ground_truths = [np.stack([GROUND_TRUTHS[index]] * 5) for index in range(2)]
    study = sj.study(stacks, ground_truths, methods="IMJ_MEAN")
    expected = sj.compare(ground_truths[0], {"a": study.recipe.apply(stacks[0])}, spacing=(2.0, 0.5, 0.5))
    assert study.scores["MASD"].iloc[0] == expected["MASD"].iloc[0]
    assert study.recipe.pixel_size == 0.5


def test_annotators_are_averaged_and_agreement_is_reported():
    pairs = [[ground_truth, np.roll(ground_truth, 1, axis=0)] for ground_truth in GROUND_TRUTHS[:2]]
    study = sj.study(IMAGES[:2], pairs, methods="IMJ_OTSU")
    mask = study.mask("image_1", "IMJ_OTSU")
    assert study.scores["DC"].iloc[0] == pytest.approx(
        np.mean([compute_dice(ground_truth > 0, mask) for ground_truth in pairs[0]])
    )
    assert study.scores.attrs["ceiling"]["DC"] == pytest.approx(
        np.mean([compute_dice(first > 0, second > 0) for first, second in pairs])
    )


def test_object_metrics_imply_watershed_splitting():
    rows, columns = np.indices((40, 60))
    ground_truths = []
    for row in (18, 21):
        left, right = (np.hypot(rows - row, columns - column) < 10 for column in (21, 38))
        ground_truths.append(np.where(left | right, 1 + (columns >= 30), 0).astype(np.uint8))
    images = [(ground_truth > 0).astype(np.uint8) * 100 for ground_truth in ground_truths]
    merged = {"merged": [ground_truth > 0 for ground_truth in ground_truths]}
    study = sj.study(images, ground_truths, methods="IMJ_OTSU", jury="objects", others=merged)
    assert study.ranking["OBJECT_F1"]["IMJ_OTSU"] == 1 > study.ranking["OBJECT_F1"]["merged"]
    labels = study.recipe.apply(images[0])
    assert labels.max() == 2
    np.testing.assert_array_equal(labels, study.mask("image_1", "IMJ_OTSU"))


def test_descratch_is_selected_per_method():
    rows, columns = np.indices((128, 160))
    images, ground_truths = make_disc_dataset(2, shape=(128, 160), noise=3)
    scratches = np.random.default_rng(0).normal(0, 14, 400)[(rows + 0.3 * columns).astype(int)]
    images = [np.clip(image + scratches, 0, 255).astype(np.uint8) for image in images]
    study = sj.study(images, ground_truths, methods=["RG_15", "RG_70"])
    assert [study.steps[key].preprocessing.descratch for key in ("RG_15", "RG_70")] == [True, False]
    assert not any("scratches" in note for note in get_default_study().notes)


def test_progress_is_monotonic_and_study_can_be_cancelled():
    fractions, cancel_event = [], Event()
    sj.study(
        IMAGES[:2],
        GROUND_TRUTHS[:2],
        methods="IMJ_OTSU",
        progress=lambda completed, total: fractions.append(completed / total),
    )
    assert fractions == sorted(fractions)
    assert fractions[-1] == 1
    with pytest.raises(Cancelled), cancellation_scope(cancel_event):
        sj.study(IMAGES, GROUND_TRUTHS, methods=FAST_METHODS, progress=lambda *_: cancel_event.set())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"truths": GROUND_TRUTHS[:1]}, "2 images but 1 ground truths"),
        ({"images": [], "truths": []}, "no images"),
        ({"images": "nowhere"}, "no directory or file nowhere"),
        ({"truths": [np.zeros((48, 64))] * 2}, "Every ground truth is empty"),
        ({"truths": [np.ones((48, 64), bool)] * 2}, "Every ground truth is full"),
        ({"truths": [np.eye(3)] * 2}, "No pair could be used"),
        ({"methods": "ofline"}, "Did you mean 'offline'"),
        ({"flaten": True}, "Did you mean 'flatten'"),
        ({"cleanup": "deep"}, "cleanup"),
        ({"channel": 2}, "no channel 2"),
        ({"groups": "animal(.)"}, "no group for the image"),
        ({"others": {"MS": GROUND_TRUTHS[:2]}}, "cannot name another tool"),
        ({"resolution": 1.0}, "applies to slides"),
        ({"task": "objects"}, "Unknown task"),
        ({"task": "binary", "jury": "objects"}, r"rank the task 'instances'.*task=, jury="),
        ({"task": "classes", "jury": ["DC", "PQ"]}, "rank the task 'instances'"),
        ({"task": "classes"}, "IMJ_OTSU returns binary labels"),
        ({"task": "classes", "methods": "paper"}, "No selected method supports the task 'classes'"),
        ({"good": 0.2}, "Dice levels"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(arguments, message):
    with pytest.raises(ValueError, match=message):
        sj.study(**{"images": IMAGES[:2], "truths": GROUND_TRUTHS[:2], "methods": "IMJ_OTSU"} | arguments)
