"""Slow reference implementations of the metrics, written from their definitions with other libraries."""

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.stats import entropy
from sklearn import metrics


def compute_boundary_metrics(
    truth, mask, spacing, region=True, band=None, tolerance=None, *, is_series=False
):
    """With ``is_series``, boundaries and distances are computed per index of the first axis."""

    def map_frames(function, array):
        return np.array([function(frame) for frame in array]) if is_series else function(array)

    truth, mask = truth & region, mask & region
    true_boundary, mask_boundary = (
        foreground & ~map_frames(ndimage.binary_erosion, foreground) for foreground in (truth, mask)
    )
    true_distance_map, mask_distance_map = (
        map_frames(lambda frame: ndimage.distance_transform_edt(~frame, sampling=spacing), boundary)
        for boundary in (true_boundary, mask_boundary)
    )
    mask_to_truth, truth_to_mask = true_distance_map[mask_boundary], mask_distance_map[true_boundary]
    distances, pixel_size = np.r_[mask_to_truth, truth_to_mask], min(spacing) * (1 + 1e-9)
    with np.errstate(invalid="ignore"):
        normalized_sum = true_distance_map[truth ^ mask].sum() / true_distance_map[truth | mask].sum()
    return {
        "HAUSD": distances.max(),
        "MASD": (mask_to_truth.mean() + truth_to_mask.mean()) / 2,
        "ASD": distances.mean(),
        "BDE": mask_to_truth.mean(),
        "HAUSD95": max(np.percentile(mask_to_truth, 95), np.percentile(truth_to_mask, 95)),
        "SURFACE_DICE": np.mean(distances <= (tolerance or 2 * pixel_size)),
        "BHD": (truth == mask)[(true_distance_map <= (band or 5 * pixel_size)) & region].mean(),
        "BHD_CONTOUR": (mask_boundary ^ true_boundary).sum() / (mask_boundary | true_boundary).sum(),
        "NSD": normalized_sum,
    }


def compute_partition_metrics(truth, mask):
    truth, mask = truth.ravel(), mask.ravel()
    mutual_information = metrics.mutual_info_score(truth, mask) / np.log(2)
    entropy_sum = sum(entropy(np.unique(labels, return_counts=True)[1], base=2) for labels in (truth, mask))
    true_pairs, mask_pairs = truth[:, None] == truth, mask[:, None] == mask
    refinement_errors = np.array(
        [
            (first & ~second).sum(1) / first.sum(1)
            for first, second in ((true_pairs, mask_pairs), (mask_pairs, true_pairs))
        ]
    )
    return {
        "RI": metrics.rand_score(truth, mask),
        "ARI": metrics.adjusted_rand_score(truth, mask),
        "FMI": metrics.fowlkes_mallows_score(truth, mask),
        "NMI": metrics.normalized_mutual_info_score(truth, mask, average_method="geometric"),
        "MI": mutual_information,
        "VI": entropy_sum - 2 * mutual_information,
        "LCE": refinement_errors.min(axis=0).mean(),
        "GCE": refinement_errors.mean(axis=1).min(),
        "BCE": refinement_errors.max(axis=0).mean(),
    }


def compute_object_metrics(truth, mask, iou=0.5):
    true, predicted = (
        np.array([(labels == label).ravel() for label in np.unique(labels) if label], int)
        for labels in (truth, mask)
    )
    intersections = true @ predicted.T
    unions = true.sum(1)[:, None] + predicted.sum(1) - intersections
    ious = intersections / unions

    def compute_match_ious(threshold):
        weights = (ious >= threshold) + ious / (2 * min(ious.shape))
        assigned_ious = ious[linear_sum_assignment(weights, maximize=True)]
        return assigned_ious[assigned_ious >= threshold]

    total_count, match_ious = len(true) + len(predicted), compute_match_ious(iou)
    match_counts = [len(compute_match_ious(percent / 100)) for percent in range(50, 100, 5)]
    covers_true = intersections > true.sum(1)[:, None] / 2
    covers_predicted = intersections > predicted.sum(1) / 2
    best_columns = [
        max(range(len(predicted)), key=lambda j, i=i: (ious[i, j], intersections[i, j]))
        for i in range(len(true))
    ]
    pairs = [(i, j) for i, j in enumerate(best_columns) if intersections[i, j]]
    unpaired_area = true[~intersections.any(axis=1)].sum()
    unpaired_area += np.delete(predicted, [j for _, j in pairs], axis=0).sum()
    return {
        "OBJECT_P": len(match_ious) / len(predicted),
        "OBJECT_R": len(match_ious) / len(true),
        "OBJECT_F1": 2 * len(match_ious) / total_count,
        "PQ": 2 * match_ious.sum() / total_count,
        "MEAN_AP": np.mean([tp / (total_count - tp) for tp in match_counts]),
        "AJI": sum(intersections[pair] for pair in pairs)
        / (sum(unions[pair] for pair in pairs) + unpaired_area),
        "SEG": ious[covers_true].sum() / len(true),
        "COUNT_ERROR": abs(len(true) - len(predicted)),
        "SPLITS": np.sum(covers_predicted.sum(axis=1) >= 2),
        "MERGES": np.sum(covers_true.sum(axis=0) >= 2),
    }
