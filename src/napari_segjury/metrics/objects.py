"""Object-level metrics (matches, splits and merges), and the bipartite matching behind them.

SciPy's `min_weight_full_bipartite_matching` takes quadratic time on confluent objects, whose overlaps form
one connected component. Here each search resets only the columns that it visited.
"""

import heapq
import math
from functools import partial

import numpy as np

from .._utils.jit import jit_kernel
from .._utils.types import Array, Mask
from .partition import ContingencyTable
from .spec import MetricSpec, safe_divide

_UNMATCHED = -1

_AP_THRESHOLDS = [percent / 100 for percent in range(50, 100, 5)]


def solve_sparse_assignment(rows: Array, columns: Array, weights: Array) -> Mask:
    """Return which of the edges ``(rows, columns)`` form the matching with the largest sum of ``weights``."""
    # A search from a surplus row visits its whole neighborhood, so the rows are the smaller side.
    if np.count_nonzero(np.bincount(rows)) > np.count_nonzero(np.bincount(columns)):
        rows, columns = columns, rows
    order = np.argsort(rows, kind="stable")
    row_starts = np.r_[0, np.bincount(rows).cumsum()]
    # In raster order, a local surplus of rows would be pushed ahead of the scan by ever longer paths.
    row_order = np.random.default_rng(0).permutation(len(row_starts) - 1)
    matched_columns = _match_rows(row_starts, columns[order].astype(np.int64), weights[order], row_order)
    return np.asarray(matched_columns[rows] == columns)


@jit_kernel
def _match_rows(row_starts: Array, columns: Array, weights: Array, row_order: Array) -> Array:
    """Return the column of each row of a CSR matrix, or `_UNMATCHED`.

    Dijkstra's algorithm runs on the slack ``row_duals[row] + column_duals[column] - weight``, which is never
    negative. A path ends at an unmatched column, or by leaving a row unmatched at the cost of its dual.
    """
    row_count, column_count = len(row_order), columns.max() + 1
    matched_columns, matched_rows = np.full(row_count, _UNMATCHED), np.full(column_count, _UNMATCHED)
    row_duals, column_duals = np.zeros(row_count), np.zeros(column_count)
    distances, previous_rows = np.full(column_count, np.inf), np.empty(column_count, np.int64)
    visited_columns = np.empty(column_count, np.int64)
    heap = [(0.0, 0, 0)]
    for source in row_order:
        for edge in range(row_starts[source], row_starts[source + 1]):
            row_duals[source] = max(row_duals[source], weights[edge] - column_duals[columns[edge]])
        path_length, end_row, end_column = np.inf, source, _UNMATCHED
        visited_count = push_count = 0
        heap.clear()
        heap.append((0.0, 0, source))
        while heap and heap[0][0] < path_length:
            distance, _, row = heapq.heappop(heap)
            if row != source and distance > distances[matched_columns[row]]:
                continue
            if distance + row_duals[row] < path_length:
                path_length, end_row, end_column = distance + row_duals[row], row, _UNMATCHED
            for edge in range(row_starts[row], row_starts[row + 1]):
                column = columns[edge]
                new_distance = distance + max(row_duals[row] + column_duals[column] - weights[edge], 0.0)
                if new_distance >= min(distances[column], path_length):
                    continue
                if distances[column] == np.inf:
                    visited_columns[visited_count] = column
                    visited_count += 1
                distances[column], previous_rows[column] = new_distance, row
                if matched_rows[column] == _UNMATCHED:
                    path_length, end_row, end_column = new_distance, row, column
                else:
                    push_count += 1  # equal distances are visited breadth-first
                    heapq.heappush(heap, (new_distance, push_count, matched_rows[column]))

        row_duals[source] -= path_length
        for column in visited_columns[:visited_count]:
            if distances[column] < path_length:
                column_duals[column] += path_length - distances[column]
                row_duals[matched_rows[column]] -= path_length - distances[column]
            distances[column] = np.inf
        while True:
            released_column, matched_columns[end_row] = matched_columns[end_row], end_column
            if end_column != _UNMATCHED:
                matched_rows[end_column] = end_row
            if end_row == source:
                break
            end_row, end_column = previous_rows[released_column], released_column
    return matched_columns


class ObjectMatching:
    """The overlapping pairs of a true and a predicted object in ``table``. Label 0 is not an object.

    Attributes
    ----------
    rows, columns, intersections, unions, ious
        One entry per pair. ``rows`` and ``columns`` index the true and the predicted labels of ``table``.
    match_ious
        The IoU of each match at ``iou_threshold``.
    """

    def __init__(self, table: ContingencyTable, iou_threshold: float) -> None:
        is_true_object, is_predicted_object = table.true_labels != 0, table.predicted_labels != 0
        self.true_count, self.predicted_count = int(is_true_object.sum()), int(is_predicted_object.sum())
        self.true_sizes = table.true_sizes * is_true_object
        self.predicted_sizes = table.predicted_sizes * is_predicted_object
        is_pair = is_true_object[table.rows] & is_predicted_object[table.columns]
        self.rows, self.columns = table.rows[is_pair], table.columns[is_pair]
        self.intersections = table.counts[is_pair]
        self.unions = self.true_sizes[self.rows] + self.predicted_sizes[self.columns] - self.intersections
        self.ious = self.intersections / self.unions
        self.match_ious = self.compute_match_ious(iou_threshold)

    @property
    def covers_true_object(self) -> Mask:
        """For each pair, whether the intersection is more than half of the true object."""
        return np.asarray(2 * self.intersections > self.true_sizes[self.rows])

    def find_split_rows(self) -> Array:
        """Return the true objects that contain more than half of each of several predicted objects."""
        covers_predicted_object = 2 * self.intersections > self.predicted_sizes[self.columns]
        return _find_repeated_indices(self.rows[covers_predicted_object])

    def find_merged_columns(self) -> Array:
        """Return the predicted objects that contain more than half of each of several true objects."""
        return _find_repeated_indices(self.columns[self.covers_true_object])

    def compute_match_ious(self, iou_threshold: float) -> Array:
        """Return the IoU of each match in the maximum one-to-one matching at ``iou_threshold`` or above."""
        is_eligible = self.ious >= iou_threshold
        ious = self.ious[is_eligible]
        conflict_count = _count_duplicates(self.rows[is_eligible]) + _count_duplicates(
            self.columns[is_eligible]
        )
        if not conflict_count:
            return ious
        if iou_threshold == 0.5:
            # At this threshold only the two exact halves of an object conflict, and they have equal IoU.
            return np.sort(ious)[conflict_count:]
        # As in StarDist, maximize the number of matches first and the total IoU second.
        weights = is_eligible + self.ious / (2 * min(self.true_count, self.predicted_count))
        return self.ious[is_eligible & solve_sparse_assignment(self.rows, self.columns, weights)]


def _count_duplicates(indices: Array) -> int:
    return len(indices) - int(np.count_nonzero(np.bincount(indices)))


def _find_repeated_indices(indices: Array) -> Array:
    return np.flatnonzero(np.bincount(indices) >= 2)


def compute_mean_average_precision(matching: ObjectMatching) -> float:
    total_count = matching.true_count + matching.predicted_count
    match_counts = [len(matching.compute_match_ious(threshold)) for threshold in _AP_THRESHOLDS]
    return math.fsum(safe_divide(tp, total_count - tp) for tp in match_counts) / len(match_counts)


def compute_panoptic_quality(matching: ObjectMatching) -> float:
    total_count = matching.true_count + matching.predicted_count
    return safe_divide(2 * math.fsum(matching.match_ious.tolist()), total_count)


def compute_aggregated_jaccard_index(matching: ObjectMatching) -> float:
    order = np.lexsort((-matching.intersections, -matching.ious))
    best_pairs = order[np.unique(matching.rows[order], return_index=True)[1]]
    paired_rows, paired_columns = matching.rows[best_pairs], np.unique(matching.columns[best_pairs])
    unpaired_true_area = matching.true_sizes.sum() - matching.true_sizes[paired_rows].sum()
    unpaired_predicted_area = matching.predicted_sizes.sum() - matching.predicted_sizes[paired_columns].sum()
    union = matching.unions[best_pairs].sum() + unpaired_true_area + unpaired_predicted_area
    return safe_divide(int(matching.intersections[best_pairs].sum()), int(union))


def compute_seg_score(matching: ObjectMatching) -> float:
    return safe_divide(math.fsum(matching.ious[matching.covers_true_object].tolist()), matching.true_count)


_declare_score = partial(MetricSpec, group="objects", higher_is_better=True, citation="Caicedo et al. 2019")
_declare_count = partial(_declare_score, higher_is_better=False, high=math.inf)

OBJECT_METRICS = (
    _declare_score(
        key="OBJECT_F1",
        title="Object F1",
        description="Twice the matched objects over all true and predicted ones.",
        measure=lambda matching: safe_divide(
            2 * len(matching.match_ious), matching.true_count + matching.predicted_count
        ),
    ),
    _declare_score(
        key="OBJECT_P",
        title="Object precision",
        description="The fraction of predicted objects that match a true one.",
        measure=lambda matching: safe_divide(len(matching.match_ious), matching.predicted_count),
    ),
    _declare_score(
        key="OBJECT_R",
        title="Object recall",
        description="The fraction of true objects that match a predicted one.",
        measure=lambda matching: safe_divide(len(matching.match_ious), matching.true_count),
    ),
    _declare_score(
        key="PQ",
        title="Panoptic quality",
        description="Object F1 times the mean IoU of the matches.",
        measure=compute_panoptic_quality,
        citation="Kirillov et al. 2019",
    ),
    _declare_score(
        key="MEAN_AP",
        title="Mean average precision",
        description="Matches over matches plus errors, averaged over IoU 0.50 to 0.95.",
        measure=compute_mean_average_precision,
    ),
    _declare_score(
        key="AJI",
        title="Aggregated Jaccard index",
        description="The intersections of the best matches, over their unions plus all unmatched area.",
        measure=compute_aggregated_jaccard_index,
        citation="Kumar et al. 2017",
    ),
    _declare_score(
        key="SEG",
        title="Cell Tracking Challenge SEG",
        description="The mean IoU of each true object with the one that covers more than half of it.",
        measure=compute_seg_score,
        citation="Maška et al. 2014",
    ),
    _declare_count(
        key="COUNT_ERROR",
        title="Count error",
        description="The absolute difference between the predicted and the true object count.",
        measure=lambda matching: float(abs(matching.true_count - matching.predicted_count)),
    ),
    _declare_count(
        key="SPLITS",
        title="Split objects",
        description="True objects that contain more than half of each of several predicted ones.",
        measure=lambda matching: float(len(matching.find_split_rows())),
    ),
    _declare_count(
        key="MERGES",
        title="Merged objects",
        description="Predicted objects that contain more than half of each of several true ones.",
        measure=lambda matching: float(len(matching.find_merged_columns())),
    ),
)
