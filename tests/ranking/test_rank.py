"""`rank`: the order, ties, uninformative masks and uncertainty."""

import io

import numpy as np
import pandas as pd
import pytest

from napari_segjury.evaluation.compare import compare
from napari_segjury.metrics.registry import DEFAULT_RANKING_METRICS
from napari_segjury.ranking.rank import parse_score_table, rank
from tests.ranking.tables import make_noisy_table


def make_square_mask(start=10, stop=16):
    mask = np.zeros((40, 40), bool)
    mask[start:stop, start:stop] = True
    return mask


def round_trip_csv(scores):
    return pd.read_csv(io.StringIO(scores.to_csv()))


@pytest.mark.parametrize("indices", [None, DEFAULT_RANKING_METRICS, ["RI", "ARI", "VI"], ["HD"]])
def test_empty_full_and_inverted_masks_rank_last_on_every_metric(indices):
    truth = make_square_mask()
    masks = {
        "inverted": ~truth,
        "empty": truth & False,
        "full": truth | True,
        "oversized": make_square_mask(4, 26),
    }
    ranking = rank(compare(truth, masks, **({"indices": indices} if indices else {})))
    assert ranking["rank"].to_dict() == {"oversized": 1, "empty": 2, "full": 2, "inverted": 2}
    assert ranking.loc["oversized", "mean_rank"] == 1


def test_ranking_is_unchanged_by_csv_round_trip():
    truth = make_square_mask()
    scores = compare(
        truth,
        {"inverted": ~truth, "empty": truth & False, "oversized": make_square_mask(4, 26), "same": truth},
    )
    pd.testing.assert_frame_equal(rank(round_trip_csv(scores)), rank(scores))


def test_empty_mask_ranks_first_for_empty_ground_truth():
    empty = make_square_mask() & False
    scores = compare(
        empty, {"empty": empty, "small": make_square_mask(1, 3), "large": make_square_mask(1, 20)}
    )
    assert list(rank(scores).index) == list(rank(round_trip_csv(scores)).index) == ["empty", "small", "large"]


def test_empty_mask_does_not_improve_a_rank():
    truth, shifted = make_square_mask(), np.roll(make_square_mask(), 1, axis=0)
    per_image = {"1": {"A": shifted, "B": truth}, "2": {"A": shifted, "B": truth & False}}
    scores = pd.concat(
        {name: compare(truth, masks, indices=["HAUSD95"]) for name, masks in per_image.items()}
    )
    assert rank(scores)["rank"].to_dict() == {"A": 1, "B": 2}


def test_nan_and_missing_rows_are_worst_unless_nan_for_all_methods():
    scores = pd.DataFrame(
        [("1", "a", 0.6), ("1", "b", 0.9), ("2", "a", 0.7), ("2", "b", np.nan), ("3", "a", 0.8)]
        + [(image, method, np.nan) for image in "4567" for method in "ab"],
        columns=["image", "method", "DC"],
    )
    assert rank(scores)["DC"].to_dict() == {"a": 0.7, "b": 0.0}


def test_equal_methods_tie_and_each_get_a_full_vote():
    scores = pd.DataFrame(
        {"DC": [0.9, 0.9, 0.8], "HD": [0.9, 0.9, 0.8], "MASD": [2, 2, 1]}, index=list("abc")
    )
    ranking = rank(scores)
    assert ranking["rank"].to_dict() == {"a": 1, "b": 1, "c": 3}
    assert ranking["votes"].to_dict() == {"a": 2, "b": 2, "c": 1}
    assert rank(scores, jury=["MASD"]).index[0] == "c"


def test_medians_equal_pandas_and_wins_sum_to_image_count():
    scores = make_noisy_table([0.8, 0.78, 0.6], image_count=10)
    ranking = rank(scores)
    medians = scores.groupby("method").median()
    pd.testing.assert_frame_equal(
        ranking[list(DEFAULT_RANKING_METRICS)], medians.loc[ranking.index, list(DEFAULT_RANKING_METRICS)]
    )
    assert ranking["wins"].sum() == pytest.approx(10)
    assert ranking.loc["m2", "wins"] == 0


def test_resampled_medians_equal_medians_of_repeated_rows():
    oriented = parse_score_table(make_noisy_table([0.8, 0.7], image_count=7)).to_oriented_scores(
        DEFAULT_RANKING_METRICS
    )
    draw_counts = np.random.default_rng(1).integers(0, 3, (7, 20))
    expected = [np.median(np.repeat(oriented.values, counts, axis=0), axis=0) for counts in draw_counts.T]
    np.testing.assert_array_equal(oriented.compute_bootstrap_medians(draw_counts), expected)


@pytest.mark.parametrize("seed", range(2))
def test_ranking_is_invariant_to_shuffling_and_renaming(seed):
    scores = make_noisy_table([0.8, 0.8, 0.79, 0.78, 0.7], image_count=15, seed=seed).round(2)
    names = {f"m{n}": f"z{9 - n}" for n in range(5)}
    changed = scores.sample(frac=1, random_state=seed).rename(index=names, level="method")
    changed = changed.rename(index=lambda name: name[::-1], level="image")
    pd.testing.assert_frame_equal(rank(changed).sort_index(), rank(scores).rename(index=names).sort_index())


def test_only_similar_methods_are_tied_with_best():
    distinct_ranking = rank(make_noisy_table([0.9, 0.7, 0.6], image_count=8))
    assert list(distinct_ranking["tied_with_best"]) == [True, False, False]
    assert (distinct_ranking["rank_low"].iloc[0], distinct_ranking["rank_high"].iloc[0]) == (1, 1)
    similar_ranking = rank(make_noisy_table([0.8, 0.8, 0.6]))
    assert list(similar_ranking["tied_with_best"]) == [True, True, False]
    assert list(similar_ranking["rank_high"]) == [2, 2, 3]


def test_five_images_or_groups_give_no_significant_difference():
    assert rank(make_noisy_table([0.9, 0.5], image_count=5))["tied_with_best"].all()
    groups = {f"i{n}": n % 5 for n in range(20)}
    assert rank(make_noisy_table([0.9, 0.5]), groups=groups)["tied_with_best"].all()


def test_uninformative_mask_is_detected_after_renaming():
    scores = compare(make_square_mask(), {"a": ~make_square_mask(), "b": make_square_mask(4, 26)})
    assert rank(scores.rename(index={"a": "b", "b": "a"}))["rank"].to_dict() == {"a": 1, "b": 2}


def test_relabeled_partition_is_informative():
    truth = make_square_mask().astype(int)
    scores = compare(
        truth, {"renumbered": 1 - truth, "oversized": make_square_mask(4, 26).astype(int)}, mode="regions"
    )
    assert rank(scores, jury=["RI", "VI"]).index[0] == "renumbered"


def test_classes_are_ranked_by_their_mean():
    truth = make_square_mask().astype(int) + make_square_mask(12, 14)
    scores = compare(truth, {"one class": make_square_mask().astype(int), "both": truth}, mode="classes")
    assert list(rank(scores).index) == ["both", "one class"]


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        ({"DC": 1}, {}, "must be a table"),
        (pd.DataFrame({"DC": []}), {}, "nothing to rank"),
        (pd.DataFrame({"dice": [1]}), {}, "no column named after a metric"),
        (pd.DataFrame({"DC": ["high"]}), {}, "must be numbers"),
        (pd.DataFrame({"DC": [1, 0]}, index=["a", "a"]), {}, "two rows for 'a'"),
        (pd.DataFrame({"DC": [1]}), {"jury": ["MASD"]}, "no column MASD"),
        (make_noisy_table([0.5]), {"groups": {"i0": 1}}, "no entry for the image 'i1'"),
    ],
)
def test_invalid_tables_raise_value_error(scores, options, message):
    with pytest.raises(ValueError, match=message):
        rank(scores, **options)


def make_packed_masks():
    """Return small objects, and masks that oversegment them or contain only a few of them."""
    truth = np.tile(np.pad(np.ones((4, 4), bool), 3), (8, 8))
    rows = np.arange(80)[:, None]
    return truth, {
        "oversegmented": np.tile(np.pad(np.ones((6, 8), bool), ((2, 2), (1, 1))), (8, 8)),
        "sparse": truth & (rows % 10 == 3) & (rows < 50),
        "nearly empty": truth & (rows == 3),
        "empty": truth & False,
    }


@pytest.mark.parametrize("indices", [None, "jury"])
def test_nearly_empty_masks_rank_after_a_much_better_mask_in_dice_order(indices):
    truth, masks = make_packed_masks()
    scores = compare(truth, masks, indices=indices)
    assert scores.loc["sparse", "HD"] > scores.loc["oversegmented", "HD"]
    assert rank(scores)["rank"].to_dict() == dict(zip(masks, [1, 2, 3, 4], strict=True))
    assert rank(scores).loc["oversegmented", "votes"] == 10


def test_demotion_changes_no_reported_median():
    truth, masks = make_packed_masks()
    scores = compare(truth, masks)
    ranking = rank(pd.concat(dict.fromkeys("ab", scores), names=["image"]))
    assert list(ranking.index) == list(masks)
    assert ranking["wins"].iloc[0] == 2
    assert ranking.loc["sparse", ["DC", "HD"]].tolist() == scores.loc["sparse", ["DC", "HD"]].tolist()


def test_ranking_metrics_without_dice_are_not_overruled():
    assert rank(compare(*make_packed_masks()), jury=["HD"]).index[0] == "sparse"


def test_masks_of_an_empty_ground_truth_rank_by_their_area():
    truth, masks = make_packed_masks()
    assert list(rank(compare(truth & False, masks)).index) == list(masks)[::-1]
