import numpy as np
import pytest

from napari_segjury.image.ground_truth import GroundTruth
from napari_segjury.image.label_image import LabelImage
from napari_segjury.ranking.oriented_scores import rank_by_medians
from napari_segjury.studies.dataset import make_spatial_folds
from napari_segjury.studies.model_selection import ModelSelector
from napari_segjury.studies.stages.scoring import ScoreArray


def make_selector(**dice):
    """Return a `ModelSelector`. Each keyword is a candidate, with its Dice on each image."""
    scores = np.array(list(dice.values()), float).T[:, None, None]
    images = [str(index) for index in range(len(scores))]
    score_array = ScoreArray(
        images, list(dice), ("DC",), scores, {}, np.zeros((len(dice), len(dice))), [], None
    )
    return ModelSelector(score_array, ("DC",), "DC", np.arange(len(scores)))


def select_recipe_method(selector):
    return selector.select_candidate(
        [selector.score_array.methods[index] for index in rank_by_medians(selector.oriented_scores).order]
    )


BASELINE_DICE = np.array([0.80, 0.85, 0.90, 0.82, 0.88, 0.86, 0.84, 0.83])
DICE_NOISE = np.array([0.05, -0.04, 0.04, 0.03, -0.05, 0.04, 0.03, -0.02])


@pytest.mark.parametrize(
    ("competitor_dice", "expected"),
    [
        (BASELINE_DICE + DICE_NOISE, "DINO"),
        (BASELINE_DICE + 0.002, "DINO"),
        (BASELINE_DICE + 0.04 + DICE_NOISE / 3, "MS"),
        (BASELINE_DICE - 0.1, "DINO"),
    ],
)
def test_strongest_trained_model_is_selected_unless_significantly_worse(competitor_dice, expected):
    assert (
        select_recipe_method(
            make_selector(DINO=BASELINE_DICE, MS=competitor_dice, TUNED=BASELINE_DICE - 0.03)
        )
        == expected
    )


def test_higher_median_does_not_outweigh_bad_images():
    assert (
        select_recipe_method(make_selector(PIXEL=BASELINE_DICE, MS=np.where(DICE_NOISE > 0, 1.0, 0.4)))
        == "PIXEL"
    )


def test_large_gains_win_and_first_runnable_is_default():
    assert select_recipe_method(make_selector(PIXEL=[0.5, 0.8], MS=[0.95, 0.9])) == "MS"
    assert (
        select_recipe_method(
            make_selector(GC_FH=BASELINE_DICE, MS=BASELINE_DICE + 0.002, cellpose=BASELINE_DICE + 0.1)
        )
        == "MS"
    )


def test_two_equal_small_gains_are_not_significant():
    assert select_recipe_method(make_selector(DINO=[0.9701, 0.9418], MS=[0.9876, 0.9593])) == "DINO"


def test_simplest_equivalent_is_close_and_not_significantly_worse():
    similar_dice = BASELINE_DICE + DICE_NOISE / 10
    assert (
        make_selector(
            DINO=BASELINE_DICE, IMJ_OTSU=BASELINE_DICE - 0.01, MS=similar_dice, TUNED=similar_dice
        ).find_simplest_equivalent("DINO")
        == "MS"
    )
    assert (
        make_selector(DINO=BASELINE_DICE[:3], IMJ_OTSU=BASELINE_DICE[:3] - 0.3).find_simplest_equivalent(
            "DINO"
        )
        is None
    )
    with_vote = make_selector(DINO=BASELINE_DICE, VOTE=similar_dice)
    assert with_vote.find_simplest_equivalent("DINO", ["MS", "PIXEL", "DINO"]) is None
    assert with_vote.find_simplest_equivalent("DINO", ["MS", "GC_FH", "TUNED"]) == "VOTE"


def test_estimate_has_no_selection_bias():
    keys = [f"RG_{tolerance}" for tolerance in (5, 10, 15, 20, 25, 50, 70)]
    draws = np.random.default_rng(0).normal(0.7, 0.08, (60, len(keys), 8))
    estimates = [make_selector(**dict(zip(keys, draw, strict=True))).estimate_score().value for draw in draws]
    assert draws.mean(axis=2).max(axis=1).mean() > 0.73
    assert np.mean(estimates) == pytest.approx(0.7, abs=0.015)


def test_voters_are_selected_without_held_out_image():
    selector = make_selector(GC_CV=[0.9, 0.9], GC_FH=[0.89, 0.89], GC_RD=[0.99, 0.85], MS=[0.85, 0.99])
    assert [set(voters) - {"GC_CV", "GC_FH"} for voters in selector.select_held_out_voters()] == [
        {"MS"},
        {"GC_RD"},
    ]


@pytest.mark.parametrize("seed", range(20))
def test_spatial_folds_partition_image_and_contain_annotated_pixels(seed):
    rng = np.random.default_rng(seed)
    shape = tuple(rng.integers(2, 9, rng.integers(2, 4)))
    foreground, region = rng.random((2, *shape)) < rng.random()
    region.flat[[0, -1]] = foreground.flat[0] = True
    folds, fold_counts = (
        make_spatial_folds(GroundTruth((LabelImage(foreground, "binary"),), region), is_single_image=True),
        np.zeros(shape),
    )
    for fold in folds:
        fold_counts[fold] += 1
        assert region[fold].any()
    assert 2 <= len(folds) <= 4
    assert (fold_counts == 1).all()
