"""Accuracy of studies on unseen images: `python -m tests.benchmarks.accuracy DIRECTORY --task TASK`.

Each subdirectory of DIRECTORY that contains `images/` and `masks/` is a dataset. Its first eight images are
annotated, and the following ones are tested. A dataset of fewer than ten images is tested on its last three,
or on its last two if it has fewer than seven. A single image or volume is halved along its first axis.

One study per dataset gives all scores: those of its recipe, and of each model that it trained. A score is the
mean over the test images of Dice (binary), object F1 at IoU 0.5 (instances), or the mean Dice over the
classes in an image's ground truth or prediction (classes). A pooled score sums the counts of all test images
first.
"""

import argparse
import json
import sys
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from skimage import filters, measure
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

import napari_segjury as sj
from napari_segjury._utils.atomic_write import atomic_write
from napari_segjury.image.image import Image, as_image
from napari_segjury.image.label_image import LabelImage, match_all_classes
from napari_segjury.image.preprocessing import select_channel
from napari_segjury.learning.array_ops import downsample_plane
from napari_segjury.learning.dataset import TrainingExample
from napari_segjury.studies.pairing import pair_directories
from tests.shared import compute_dice

METRIC_TITLES = {"binary": "Dice", "instances": "Object F1", "classes": "Mean Dice over classes"}
RECIPE = "Recipe"
THRESHOLDS = ("otsu", "li", "yen", "triangle", "isodata", "mean")
MAX_TRAIN_COUNT = 8
MAX_FOREST_PIXELS, FOREST_SAMPLE_COUNT = 400_000, 10_000


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    image: Image
    ground_truth: LabelImage

    def crop_first_axis(self, name, index):
        region = self.ground_truth.region
        ground_truth = replace(
            self.ground_truth,
            labels=self.ground_truth.labels[index],
            region=None if region is None else region[index],
        )
        return Sample(
            f"{self.name}-{name}", replace(self.image, pixels=self.image.pixels[index]), ground_truth
        )


def compute_forest_features(pixels):
    """Return the features of scikit-image's trainable segmentation example."""
    return multiscale_basic_features(
        pixels, sigma_min=1, sigma_max=16, channel_axis=-1 if pixels.ndim == 3 else None
    )


def make_training_example(image, mask):
    image = as_image(image)
    return TrainingExample(image, LabelImage.from_image(mask, "binary", image))


def make_forest():
    return RandomForestClassifier(n_estimators=50, max_depth=10, max_samples=0.25, random_state=0)


def read_samples(path_pairs, task):
    """Read each image with its ground truth for `task`. The objects of a binary mask are its components."""
    images = [sj.read_image(image_path) for image_path, _ in path_pairs]
    ground_truths = [
        sj.read_truth(mask_path, like=image, fit="crop")
        for image, (_, mask_path) in zip(images, path_pairs, strict=True)
    ]
    if task == "classes":
        ground_truths = match_all_classes(ground_truths)

    def convert_ground_truth(ground_truth):
        if task == "classes":
            return replace(ground_truth, kind=task)
        labels = ground_truth.foreground
        if task == "instances":
            labels = measure.label(labels) if ground_truth.kind == "binary" else ground_truth.labels
        return replace(ground_truth, labels=labels, kind=task, class_names={})

    return [
        Sample(image_path.stem, image, convert_ground_truth(ground_truth))
        for (image_path, _), image, ground_truth in zip(path_pairs, images, ground_truths, strict=True)
    ]


def split_samples(samples, train_count, max_test_count):
    """Return the annotated samples and the test samples. The latter do not depend on `train_count`."""
    if len(samples) == 1:
        middle = samples[0].image.spatial_shape[0] // 2
        first_half = samples[0].crop_first_axis("first-half", slice(middle))
        return [first_half], [samples[0].crop_first_axis("second-half", slice(middle, None))]
    test_start = (
        MAX_TRAIN_COUNT
        if len(samples) >= MAX_TRAIN_COUNT + 2
        else max(1, len(samples) - (3 if len(samples) >= 7 else 2))
    )
    return samples[:test_start][:train_count], samples[test_start:][:max_test_count]


def count_overlaps(ground_truth, prediction):
    """Return the numerator and the denominator of the score by class, without the package's metrics."""
    region = ... if ground_truth.region is None else ground_truth.region
    true_labels, labels = (
        np.ravel(item.labels[region]).astype(np.int64) for item in (ground_truth, prediction)
    )
    if ground_truth.kind == "instances":
        true_areas, areas = np.bincount(true_labels), np.bincount(labels)
        pairs, overlaps = np.unique(
            (true_labels * areas.size + labels)[(true_labels > 0) & (labels > 0)], return_counts=True
        )
        unions = true_areas[pairs // areas.size] + areas[pairs % areas.size] - overlaps
        # An IoU above 0.5 matches each object at most once.
        match_count = np.count_nonzero(2 * overlaps > unions)
        return {1: (2 * match_count, np.count_nonzero(true_areas[1:]) + np.count_nonzero(areas[1:]))}
    values = [1] if ground_truth.kind == "binary" else np.union1d(true_labels, labels).tolist()
    return {
        value: (
            2 * np.count_nonzero((true_labels == value) & (labels == value)),
            np.count_nonzero(true_labels == value) + np.count_nonzero(labels == value),
        )
        for value in values
    }


def score_predictions(samples, predictions):
    """Return the mean of the images' scores, and the pooled score. Each averages over classes."""
    counts = pd.DataFrame(
        [
            (index, value, *terms)
            for index, (sample, prediction) in enumerate(zip(samples, predictions, strict=True))
            for value, terms in count_overlaps(sample.ground_truth, prediction).items()
        ],
        columns=["image", "value", "numerator", "denominator"],
    )
    totals = counts.groupby("value").sum()
    ratios, pooled_ratios = ((table.numerator / table.denominator).fillna(1) for table in (counts, totals))
    return {"score": ratios.groupby(counts.image).mean().mean(), "pooled": pooled_ratios.mean()}


def score_study(train_samples, test_samples, task, methods, output_directory):
    """Return the results of the study's recipe and of each of its trained models."""
    start_time = time.perf_counter()
    study = sj.study(
        {sample.name: sample.image for sample in train_samples},
        {sample.name: sample.ground_truth for sample in train_samples},
        task=task,
        methods=methods,
    )
    recipes, estimate = {study.chosen: study.recipe}, study.estimate.value
    seconds = time.perf_counter() - start_time
    recipes |= {key: study.recipe_for(key) for key in study.trained_keys if key != study.chosen}
    for key, message in study.missing.items():
        print(f"{key} is missing: {message}", file=sys.stderr)
    results = {}
    for key, recipe in recipes.items():
        predictions = [recipe.predict(sample.image) for sample in test_samples]
        results[key] = score_predictions(test_samples, predictions)
        results[key]["estimate"] = study.tables.primary_scores[key].mean()
        if output_directory:
            (output_directory / key).mkdir(parents=True, exist_ok=True)
            recipe.save(output_directory / key / "recipe.json")
            for sample, prediction in zip(test_samples, predictions, strict=True):
                sj.write_mask(prediction, output_directory / key / f"{sample.name}.tif")
    recipe_result = results[study.chosen] | {"estimate": estimate, "method": study.chosen, "seconds": seconds}
    return {key: results[key] for key in study.trained_keys} | {RECIPE: recipe_result}


def score_thresholds(sample):
    """Return the Dice of each of `THRESHOLDS` (rows) with bright and dark foreground (columns)."""
    gray, foreground = select_channel(sample.image, "grey")[0], sample.ground_truth.foreground
    masks = [gray > getattr(filters, f"threshold_{name}")(gray) for name in THRESHOLDS]
    return [[compute_dice(foreground, mask), compute_dice(foreground, ~mask)] for mask in masks]


def sample_forest_pixels(sample, channel):
    """Return features and ground truth at random pixels of a downsampled image, which bounds the run time."""
    foreground = sample.ground_truth.foreground
    scale = int(np.ceil(np.sqrt(foreground.size / MAX_FOREST_PIXELS)))
    features = compute_forest_features(downsample_plane(select_channel(sample.image, channel)[0], scale))
    foreground = downsample_plane(foreground, scale) > 0.5
    indices = np.random.default_rng(0).integers(foreground.size, size=FOREST_SAMPLE_COUNT)
    return features.reshape(foreground.size, -1)[indices], foreground.ravel()[indices]


def score_baselines(train_samples, test_samples):
    """Return the binary Dice of Otsu's threshold, of the best threshold, and of a random forest."""
    channel = "colour" if any(sample.image.is_rgb for sample in train_samples + test_samples) else "grey"
    train_pixels, test_pixels = (
        [sample_forest_pixels(sample, channel) for sample in samples]
        for samples in (train_samples, test_samples)
    )
    forest = make_forest().fit(*map(np.concatenate, zip(*train_pixels, strict=True)))
    forest_scores = [compute_dice(targets, forest.predict(features)) for features, targets in test_pixels]
    train_scores, test_scores = (
        np.mean(list(map(score_thresholds, samples)), axis=0) for samples in (train_samples, test_samples)
    )
    return {
        "Otsu": {"score": test_scores.flat[train_scores[0].argmax()]},
        "Threshold": {"score": test_scores.flat[train_scores.argmax()]},
        "Forest": {"score": np.mean(forest_scores)},
    }


def get_cached_results(cache_path, compute_results):
    if cache_path and cache_path.exists():
        return json.loads(cache_path.read_text(encoding="utf-8"))
    results = compute_results()
    if cache_path:
        with atomic_write(cache_path) as temporary_path:
            temporary_path.write_text(json.dumps(results, indent=2), encoding="utf-8")
    return results


def score_dataset(name, path_pairs, train_count, options):
    """Return the results by candidate. A cached result needs no file of the dataset to be read."""

    @cache
    def read_split():
        return split_samples(read_samples(path_pairs, options.task), train_count, options.tested)

    run_name = "-".join([options.task, name, str(train_count), str(options.tested)])
    study_name = "-".join([run_name, *(options.methods or [])])
    output_directory = options.output and options.output / study_name
    results = {}
    if options.baselines:
        results |= get_cached_results(
            options.cache and options.cache / f"{run_name}-baselines.json",
            lambda: score_baselines(*read_split()),
        )
    results |= get_cached_results(
        options.cache and options.cache / f"{study_name}.json",
        lambda: score_study(*read_split(), options.task, options.methods, output_directory),
    )
    print(name, json.dumps(results), file=sys.stderr, flush=True)
    return results


def print_table(title, results_by_dataset):
    """Print one Markdown row per dataset: each candidate's score, and the details of the recipe."""

    def tabulate_field(field):
        rows = {
            name: {key: result.get(field, np.nan) for key, result in results.items()}
            for name, results in results_by_dataset.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index")

    table, estimates = tabulate_field("score"), tabulate_field("estimate")
    errors = estimates - table
    table = table.assign(Estimate=estimates[RECIPE], Pooled=tabulate_field("pooled")[RECIPE])
    table.loc["**Mean**"] = table.mean(skipna=False)
    table.loc["Estimate minus score, mean"] = errors.mean()
    table.loc["The same, mean absolute"] = errors.abs().mean()
    cells = table.map(lambda value: f"{value:.3f}", na_action="ignore").assign(
        Method=tabulate_field("method")[RECIPE],
        Seconds=tabulate_field("seconds")[RECIPE].map("{:.0f}".format),
    )
    print(f"\n| {title} | {' | '.join(cells.columns)} |\n|---|{'--:|' * len(cells.columns)}")
    for name, row in cells.iterrows():
        print(f"| {name} | {' | '.join('' if pd.isna(cell) else cell for cell in row)} |", flush=True)


def list_datasets(options):
    """Return the ``(image, mask)`` paths of each selected dataset."""
    names = [path.parent.name for path in sorted(options.directory.glob("*/images"))]
    extra_pairs = {name: [(Path(image), Path(mask))] for name, image, mask in options.pair}
    if unknown_names := set(options.sets or []) - {*names, *extra_pairs}:
        raise SystemExit(f"{options.directory} has no dataset {', '.join(sorted(unknown_names))}.")
    datasets = {}
    for name in names:
        if name not in options.skip and (options.sets is None or name in options.sets):
            directory, match = options.directory / name, dict(options.match).get(name)
            pairs = pair_directories(directory / "images", directory / "masks", match=match).pairs
            datasets[name] = [(pair.image, pair.mask) for pair in pairs]
    if not datasets and not extra_pairs:
        raise SystemExit(f"No dataset with images/ and masks/ is selected in {options.directory}.")
    return datasets | extra_pairs


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--task", choices=METRIC_TITLES, default="binary")
    parser.add_argument("--sets", nargs="*", help="datasets to include")
    parser.add_argument("--skip", nargs="+", default=[], help="datasets to exclude")
    parser.add_argument(
        "--pair",
        nargs=3,
        action="append",
        default=[],
        metavar=("SET", "IMAGE", "MASK"),
        help="a further dataset of one image or volume",
    )
    parser.add_argument(
        "--match",
        nargs=2,
        action="append",
        default=[],
        metavar=("SET", "REGEX"),
        help="pattern that pairs a dataset's images and masks",
    )
    parser.add_argument(
        "--annotated",
        nargs="+",
        type=int,
        choices=range(1, MAX_TRAIN_COUNT + 1),
        default=[MAX_TRAIN_COUNT],
        help="maximum numbers of annotated images; each gives one table",
    )
    parser.add_argument("--tested", type=int, default=12, help="maximum number of test images per dataset")
    parser.add_argument("--methods", nargs="+", help="the study's methods; by default all")
    parser.add_argument(
        "--baselines", action="store_true", help="also score thresholds and a random forest (binary task)"
    )
    parser.add_argument(
        "--cache", type=Path, help="directory of results per dataset; empty it when the code changes"
    )
    parser.add_argument("--output", type=Path, help="directory for the recipes and their test labels")
    options = parser.parse_args()
    if options.baselines and options.task != "binary":
        parser.error("--baselines needs --task binary")
    datasets = list_datasets(options)
    for train_count in options.annotated:
        print_table(
            f"{METRIC_TITLES[options.task]}, {train_count} annotated",
            {name: score_dataset(name, pairs, train_count, options) for name, pairs in datasets.items()},
        )


if __name__ == "__main__":
    main()
