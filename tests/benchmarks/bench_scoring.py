"""Scoring, compared with implementations based on scikit-learn, SciPy, OpenCV and StarDist."""

import tracemalloc

import cv2
import numpy as np
from scipy import ndimage
from sklearn import metrics

import napari_segjury as sj
from napari_segjury.samples.synthetic import make_sample
from tests.benchmarks.timing import Row, measure_duration

SHAPE = (1024, 1360)
CROSS_FOOTPRINT = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def make_threshold_masks(sample_key, mask_count=50, sigma=2.0):
    """Return a sample's ground truth, and masks at thresholds from its background to its object intensity."""
    image, ground_truth = make_sample(sample_key, shape=SHAPE)
    gray = np.asarray(image, np.float32)
    gray = cv2.GaussianBlur(gray, (0, 0), sigma) if sigma else gray
    ground_truth = ground_truth != 0
    thresholds = np.linspace(np.median(gray[~ground_truth]), np.median(gray[ground_truth]), mask_count)
    return ground_truth, {f"cut {index}": gray > threshold for index, threshold in enumerate(thresholds)}


def iter_mask_sets():
    rng = np.random.default_rng(0)
    ground_truth, masks = make_threshold_masks("sem")
    yield "a cross-section", ground_truth, masks
    yield "noisy masks", ground_truth, {name: ground_truth ^ (rng.random(SHAPE) < 0.2) for name in masks}
    tiny_masks = {name: np.zeros(SHAPE, bool) for name in masks}
    for tiny_mask in tiny_masks.values():
        tiny_mask[tuple(slice(start, start + 3) for start in rng.integers(0, 40, 2))] = True
    yield "tiny distant masks", ground_truth, tiny_masks
    yield "nuclei", *make_threshold_masks("nuclei")
    field = cv2.GaussianBlur(rng.random(SHAPE), (0, 0), 5)
    thresholds = np.quantile(field, np.linspace(0.001, 0.999, len(masks)))
    shifted_field = np.roll(field, 2, axis=1)
    yield (
        "a truth with long outlines",
        field > np.median(field),
        {str(threshold): shifted_field > threshold for threshold in thresholds},
    )
    strip = np.arange(SHAPE[0])[:, None] < 100
    noise_masks = {name: strip & (rng.random(SHAPE) < 0.5) for name in masks}
    yield "long outlines against distant noise", field > np.median(field), noise_masks


def compute_boundary_scores(ground_truth, mask, true_boundary, true_distances, boundary, mask_distances):
    forward_distances, backward_distances = true_distances[boundary], mask_distances[true_boundary]
    return (
        max(forward_distances.max(), backward_distances.max()),
        (forward_distances.mean() + backward_distances.mean()) / 2,
        (ground_truth == mask)[true_distances <= 5].mean(),
    )


def score_with_scikit_learn(ground_truth, masks):
    true_boundary = ground_truth & ~ndimage.binary_erosion(ground_truth)
    true_distances = ndimage.distance_transform_edt(~true_boundary)
    metric_functions = (
        metrics.accuracy_score,
        metrics.f1_score,
        metrics.rand_score,
        metrics.adjusted_rand_score,
        metrics.fowlkes_mallows_score,
        metrics.normalized_mutual_info_score,
        metrics.mutual_info_score,
    )
    for mask in masks:
        for metric_function in metric_functions:
            metric_function(ground_truth.ravel(), mask.ravel())
        boundary = mask & ~ndimage.binary_erosion(mask)
        compute_boundary_scores(
            ground_truth,
            mask,
            true_boundary,
            true_distances,
            boundary,
            ndimage.distance_transform_edt(~boundary),
        )


def score_with_opencv(ground_truth, masks):
    """Compute the confusion counts and boundary scores. The negligible arithmetic on counts is omitted."""

    def compute_boundary_distances(mask):
        boundary = mask & ~cv2.erode(mask.view(np.uint8), CROSS_FOOTPRINT, borderValue=0).view(bool)
        return boundary, cv2.distanceTransform((~boundary).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)

    true_boundary_and_distances = compute_boundary_distances(ground_truth)
    for mask in masks:
        np.bincount((2 * ground_truth.view(np.uint8) + mask.view(np.uint8)).ravel(), minlength=4)
        compute_boundary_scores(
            ground_truth, mask, *true_boundary_and_distances, *compute_boundary_distances(mask)
        )


def make_square_grid(squares_per_axis, cell_size):
    """Return a grid of square objects, and a copy shifted by one pixel with its labels reversed."""
    labels = 1 + np.arange(squares_per_axis**2, dtype=np.int32).reshape(squares_per_axis, -1)
    ground_truth = np.kron(labels, np.pad(np.ones((cell_size - 2, cell_size - 2), np.int32), 1))
    return ground_truth, np.roll(np.where(ground_truth, labels.size + 1 - ground_truth, 0), 1, axis=1)


def measure_ranking_metrics(ground_truth, masks):
    return measure_duration(lambda: sj.compare(ground_truth, masks, indices="jury"))


def measure_rows():
    yield from measure_pixel_rows()
    yield from measure_object_rows()


def measure_pixel_rows():
    for index, (title, ground_truth, masks) in enumerate(iter_mask_sets()):
        row_title = f"Ten indices for 50 masks: {title}"
        duration = measure_ranking_metrics(ground_truth, masks)
        opencv_duration = measure_duration(
            lambda ground_truth=ground_truth, masks=masks: score_with_opencv(ground_truth, masks.values()),
            repeats=1,
        )
        yield Row(
            row_title, duration, "np.bincount + cv2.distanceTransform", opencv_duration, must=5, goal=20
        )
        if index == 0:
            yield from measure_cross_section_rows(ground_truth, masks, duration, opencv_duration)


def measure_cross_section_rows(ground_truth, masks, duration, opencv_duration):
    scikit_learn_duration = measure_duration(
        lambda: score_with_scikit_learn(ground_truth, masks.values()), repeats=1, warm_up=False
    )
    yield Row(
        "Ten indices for 50 masks: a cross-section",
        duration,
        "scikit-learn + SciPy",
        scikit_learn_duration,
        must=100,
        goal=500,
    )
    all_metrics_duration = measure_duration(lambda: sj.compare(ground_truth, masks))
    yield Row(
        "Every pixel and boundary index for 50 masks",
        all_metrics_duration,
        "the ten, with OpenCV",
        opencv_duration,
        must=5,
    )

    def tile_tenfold(mask):
        return np.tile(mask, (2, 5))

    large_duration = measure_ranking_metrics(
        tile_tenfold(ground_truth), {name: tile_tenfold(mask) for name, mask in masks.items()}
    )
    yield Row(
        "Ten indices for 50 masks of 14 megapixels, against 1.4", large_duration / duration, must=15, unit="×"
    )


def measure_object_rows():
    from stardist.matching import matching

    thresholds = [percent / 100 for percent in range(50, 100, 5)]
    for squares_per_axis, cell_size in ((10, 52), (32, 37)):
        label_pair = make_square_grid(squares_per_axis, cell_size)
        duration = measure_duration(lambda label_pair=label_pair: sj.compare(*label_pair, indices="objects"))
        peer_duration = measure_duration(
            lambda label_pair=label_pair: matching(*label_pair, thresh=thresholds)
        )
        yield Row(
            f"Object indices for {squares_per_axis**2:,} objects",
            duration,
            "stardist.matching",
            peer_duration,
            must=2,
        )
    label_pair = make_square_grid(317, 12)
    tracemalloc.start()
    sj.compare(*label_pair, indices="objects")
    peak_bytes = tracemalloc.get_traced_memory()[1] + sum(labels.nbytes for labels in label_pair)
    tracemalloc.stop()
    yield Row(
        "Memory for object indices, 100,000 objects in 14 megapixels", peak_bytes / 1e9, must=1, unit="GB"
    )
