"""Gradient boosting of oblivious decision trees, and their ensemble with logistic regressions.

Such a tree is a few comparisons and a lookup table, so it serializes as plain arrays and its evaluation
vectorizes over pixels.
"""

from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from .._utils.frozen_model import FrozenModel
from .._utils.jit import jit_inline, jit_kernel, jit_reduction
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array
from .linear import LinearModel, apply_sigmoid, fit_logistic_regression
from .serialization import EncodedFloats, decode_floats, encode_floats, make_corrupt_model_error

TREE_DEPTH = 6
_LEAF_COUNT = 1 << TREE_DEPTH
_BIN_COUNT = 32
_BIN_EDGE_SAMPLE_COUNT = 4000
_LEARNING_RATE = 0.2
_L2_REGULARIZATION = 8.0
_FEATURE_FRACTION = 0.25
_MIN_CANDIDATE_FEATURES = 8
_ROW_FRACTION = 0.2
_PREDICTION_BATCH_SIZE = 2048

_TREE_COUNT = 60
_SUBSET_TREE_COUNT = 25
_BOUNDS_SAMPLE_COUNT = 4000


class BoostedTrees(FrozenModel):
    """A sum of oblivious trees.

    Attributes
    ----------
    features, thresholds
        The split of each tree and level.
    leaves
        The log-odds that each leaf of each tree adds.
    """

    features: tuple[Annotated[int, Field(ge=0, lt=1 << 20)], ...] = Field(min_length=TREE_DEPTH)
    thresholds: EncodedFloats
    leaves: EncodedFloats

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        tree_count, remainder = divmod(len(self.features), TREE_DEPTH)
        sizes = decode_floats(self.thresholds).size, decode_floats(self.leaves).size
        if remainder or sizes != (tree_count * TREE_DEPTH, tree_count * _LEAF_COUNT):
            raise make_corrupt_model_error(
                f"{len(self.features)} split features, {sizes[0]} thresholds and {sizes[1]} leaves do not "
                f"form trees of depth {TREE_DEPTH}"
            )
        return self

    def predict_log_odds(self, matrix: Array) -> Array:
        """Return the log-odds of each pixel of a ``(features, pixels)`` `matrix`."""
        features = np.array(self.features)
        if features.max() >= len(matrix):
            raise make_corrupt_model_error(f"a tree splits on feature {features.max()} of {len(matrix)}")
        return _sum_leaf_values(matrix, features, decode_floats(self.thresholds), decode_floats(self.leaves))


def fit_boosted_trees(
    matrix: Array, targets: Array, tree_count: int, *, first_feature: int = 0
) -> BoostedTrees:
    """Fit `tree_count` trees to `targets` under the log loss, on the features from `first_feature` on."""
    rng, matrix = np.random.default_rng(0), np.ascontiguousarray(matrix[first_feature:])
    sample = np.sort(matrix[:, :: max(1, matrix.shape[1] // _BIN_EDGE_SAMPLE_COUNT)], axis=1)
    bin_edges = np.ascontiguousarray(sample[:, np.arange(1, _BIN_COUNT) * sample.shape[1] // _BIN_COUNT])
    bins = _bin_features(matrix, bin_edges)
    log_odds, random_values = np.zeros(targets.size, np.float32), rng.random(2 * targets.size, np.float32)
    candidate_count = max(_MIN_CANDIDATE_FEATURES, round(_FEATURE_FRACTION * len(matrix)))
    features, thresholds, leaves = [], [], []
    for random_offset in rng.integers(targets.size, size=tree_count):
        raise_if_cancelled()
        probabilities = apply_sigmoid(log_odds)
        rows, gradients, scale = _sample_by_gradient(targets, probabilities, random_values[random_offset:])
        candidate_features = rng.permutation(len(matrix))[:candidate_count]
        split_features, split_bins = _find_best_splits(
            bins, candidate_features, rows, gradients, np.float32(_L2_REGULARIZATION * scale)
        )
        leaves.append(_add_tree(bins, split_features, split_bins, targets, probabilities, log_odds))
        features.append(first_feature + split_features)
        thresholds.append(bin_edges[split_features, split_bins])
    return BoostedTrees(
        features=np.ravel(features).tolist(),
        thresholds=encode_floats(thresholds),
        leaves=encode_floats(leaves),
    )


@jit_kernel
def _bin_features(matrix: Array, bin_edges: Array) -> Array:
    """Return, for each value of `matrix`, how many of its feature's `bin_edges` it exceeds."""
    bins = np.empty(matrix.shape, np.uint8)
    for feature in range(len(matrix)):
        values, feature_bins, edges = matrix[feature], bins[feature], bin_edges[feature].copy()
        for pixel in range(values.size):
            bin_index = 0
            for edge in range(_BIN_COUNT - 1):
                bin_index += values[pixel] > edges[edge]
            feature_bins[pixel] = bin_index
    return bins


@jit_reduction
def _sample_by_gradient(
    targets: Array, probabilities: Array, random_values: Array
) -> tuple[Array, Array, float]:
    """Sample pixels in proportion to their gradient, with inverse probability weights.

    Return the pixel indices, their packed gradients and the fixed-point scale. A packed gradient has the
    negative gradient in its upper 32 bits and the Hessian in its lower 32 bits, both multiplied by the scale.
    One addition then accumulates both, and histogram subtraction is exact.
    """
    total = np.float32(1e-3)
    for pixel in range(targets.size):
        total += abs(targets[pixel] - probabilities[pixel])
    gain, min_inclusion = np.float32(_ROW_FRACTION * targets.size / total), np.float32(0.02)
    rows, row_count = np.empty(targets.size, np.uint32), 0
    for pixel in range(targets.size):
        rows[row_count] = pixel
        row_count += random_values[pixel] < abs(targets[pixel] - probabilities[pixel]) * gain + min_inclusion
    # No weighted residual exceeds max(1 / gain, 1), so the sums fit 32 bits.
    scale = 2.0**30 / (row_count * max(1 / float(gain), 1.0) + 1)
    gradients = np.empty(row_count, np.int64)
    for row in range(row_count):
        probability = probabilities[rows[row]]
        residual = targets[rows[row]] - probability
        weight = scale / min(1, abs(residual) * gain + min_inclusion)
        gradients[row] = (int(residual * weight) << 32) + int(probability * (1 - probability) * weight)
    return rows[:row_count], gradients, scale


@jit_kernel
def _find_best_splits(
    bins: Array, candidate_features: Array, rows: Array, gradients: Array, regularization: np.float32
) -> tuple[Array, Array]:
    """Return the split feature of each level, and the last bin that goes to the left child.

    ``histograms[leaf]`` holds the cumulative packed `gradients`, indexed by ``bin * candidate_count +
    candidate``. Only the smaller child of each leaf is accumulated; the other is found by subtraction.
    """
    split_features, split_bins = np.zeros(TREE_DEPTH, np.int64), np.zeros(TREE_DEPTH, np.int64)
    candidate_count = candidate_features.size
    indices = np.empty((rows.size, candidate_count), np.uint32)
    for candidate in range(candidate_count):
        feature_bins = bins[candidate_features[candidate]]
        for row in range(rows.size):
            indices[row, candidate] = feature_bins[rows[row]] * candidate_count + candidate
    histograms = np.zeros((_LEAF_COUNT // 2, _BIN_COUNT * candidate_count), np.int64)
    leaves, is_accumulated = np.zeros(rows.size, np.uint8), np.ones(1, np.bool_)
    for level in range(TREE_DEPTH):
        _update_leaf_histograms(histograms, indices, gradients, leaves, is_accumulated)
        best_index = _compute_split_gains(histograms[: 1 << level], candidate_count, regularization).argmax()
        split_bins[level], candidate = divmod(int(best_index), candidate_count)
        split_features[level] = candidate_features[candidate]
        leaf_sizes = np.zeros(2 << level, np.int64)
        for row in range(rows.size):
            leaves[row] += (indices[row, candidate] > best_index) << level
            leaf_sizes[leaves[row]] += 1
        is_accumulated = np.empty(2 << level, np.bool_)
        for parent in range(1 << level):
            is_accumulated[parent] = leaf_sizes[parent] <= leaf_sizes[parent + (1 << level)]
            is_accumulated[parent + (1 << level)] = not is_accumulated[parent]
    return split_features, split_bins


@jit_kernel
def _update_leaf_histograms(
    histograms: Array, indices: Array, gradients: Array, leaves: Array, is_accumulated: Array
) -> None:
    """Replace each parent's histogram by those of its children, ``parent`` and ``parent + parent_count``."""
    parent_count, candidate_count = is_accumulated.size // 2, indices.shape[1]
    rows, row_count = np.empty(leaves.size + 1, np.uint32), 0
    for row in range(leaves.size):
        rows[row_count] = row
        row_count += is_accumulated[leaves[row]]
    last_parent = max(parent_count, 1) - 1
    for row in rows[:row_count]:
        destination, gradient = parent_count + (leaves[row] & last_parent), gradients[row]
        for candidate in range(candidate_count):
            histograms[np.uint32(destination), indices[row, candidate]] += gradient
    for parent in range(last_parent + 1):
        left, right = histograms[parent], histograms[parent_count + parent]
        for bin_index in range(1, _BIN_COUNT):
            previous = right[(bin_index - 1) * candidate_count :]
            current = right[bin_index * candidate_count :]
            for candidate in range(candidate_count):
                current[candidate] += previous[candidate]
        for index in range(right.size if parent_count else 0):
            smaller, larger = right[index], left[index] - right[index]
            left[index], right[index] = (smaller, larger) if is_accumulated[parent] else (larger, smaller)


@jit_kernel
def _compute_split_gains(histograms: Array, candidate_count: int, regularization: np.float32) -> Array:
    """Return the loss reduction of each split, summed over all leaves."""
    gains = np.zeros((_BIN_COUNT - 1) * candidate_count, np.float32)
    for leaf in range(len(histograms)):
        cumulative, total = histograms[leaf], histograms[leaf, -1]
        for index in range(gains.size):
            left_gain = _compute_leaf_gain(cumulative[index], regularization)
            right_gain = _compute_leaf_gain(total - cumulative[index], regularization)
            gains[index] += left_gain + right_gain
    return gains


@jit_inline
def _compute_leaf_gain(packed_gradient: int, regularization: np.float32) -> np.float32:
    gradient, hessian = np.float32(np.int32(packed_gradient >> 32)), np.float32(np.int32(packed_gradient))
    return gradient * gradient / (hessian + regularization)


@jit_kernel
def _add_tree(
    bins: Array,
    split_features: Array,
    split_bins: Array,
    targets: Array,
    probabilities: Array,
    log_odds: Array,
) -> Array:
    """Return the Newton step of each leaf, and add it to `log_odds` in place."""
    leaves = np.zeros(log_odds.size, np.uint8)
    for level in range(TREE_DEPTH):
        feature_bins, split_bin = bins[split_features[level]], np.uint8(split_bins[level])
        for pixel in range(log_odds.size):
            leaves[pixel] = 2 * leaves[pixel] + (feature_bins[pixel] > split_bin)
    leaf_values, hessians = np.zeros(_LEAF_COUNT, np.float32), np.zeros(_LEAF_COUNT, np.float32)
    for pixel in range(log_odds.size):
        leaf_values[leaves[pixel]] += targets[pixel] - probabilities[pixel]
        hessians[leaves[pixel]] += probabilities[pixel] * (np.float32(1) - probabilities[pixel])
    for leaf in range(_LEAF_COUNT):
        leaf_values[leaf] *= _LEARNING_RATE / (hessians[leaf] + _L2_REGULARIZATION)
    for pixel in range(log_odds.size):
        log_odds[pixel] += leaf_values[leaves[pixel]]
    return leaf_values


@jit_kernel
def _sum_leaf_values(matrix: Array, features: Array, thresholds: Array, leaf_values: Array) -> Array:
    """Evaluate all trees on batches of pixels, two levels per pass."""
    log_odds = np.zeros(matrix.shape[1], np.float32)
    # Not reset between trees: the bits of earlier trees are shifted out or masked off.
    leaves = np.empty(_PREDICTION_BATCH_SIZE, np.uint8)
    for start in range(0, log_odds.size, _PREDICTION_BATCH_SIZE):
        batch = log_odds[start : start + _PREDICTION_BATCH_SIZE]
        for tree in range(features.size // TREE_DEPTH):
            for split in range(tree * TREE_DEPTH, (tree + 1) * TREE_DEPTH, 2):
                first, second = matrix[features[split], start:], matrix[features[split + 1], start:]
                first_threshold, second_threshold = thresholds[split], thresholds[split + 1]
                for pixel in range(batch.size):
                    leaves[pixel] = (
                        4 * leaves[pixel]
                        + 2 * (first[pixel] > first_threshold)
                        + (second[pixel] > second_threshold)
                    )
            tree_values = leaf_values[tree * _LEAF_COUNT : (tree + 1) * _LEAF_COUNT]
            for pixel in range(batch.size):
                batch[pixel] += tree_values[leaves[pixel] & (_LEAF_COUNT - 1)]
    return log_odds


class Ensemble(FrozenModel):
    """Trees model nonlinear effects, and linear models generalize better to images unlike the training set.

    The linear models' inputs are clipped to `lower_bounds` and `upper_bounds`, because they would otherwise
    extrapolate without limit from a single out-of-range feature.
    """

    lower_bounds: EncodedFloats = Field(alias="lows")
    upper_bounds: EncodedFloats = Field(alias="highs")
    linear_models: tuple[LinearModel, ...] = Field(min_length=1, alias="lines")
    boosted_trees: tuple[BoostedTrees, ...] = Field(alias="forests")

    def validate_feature_count(self, feature_count: int) -> None:
        """Raise `InputError` unless every member accepts exactly `feature_count` features."""
        arrays = self.lower_bounds, self.upper_bounds, *(model.weights for model in self.linear_models)
        if any(decode_floats(array).size != feature_count for array in arrays) or any(
            max(trees.features) >= feature_count for trees in self.boosted_trees
        ):
            raise make_corrupt_model_error(f"its classifier does not match its {feature_count} features")

    def predict_probability(self, matrix: Array) -> Array:
        """Return the foreground probability of each pixel of a ``(features, pixels)`` `matrix`."""
        bounds = decode_floats(self.lower_bounds), decode_floats(self.upper_bounds)
        log_odds = [model.predict_clipped(matrix, *bounds) for model in self.linear_models]
        log_odds += [trees.predict_log_odds(matrix) for trees in self.boosted_trees]
        return apply_sigmoid(np.array(log_odds)).mean(axis=0)


def fit_ensemble(matrix: Array, targets: Array, *, subset_feature_count: int = 0) -> Ensemble:
    """Fit members to all features of `matrix`, and further members to the last `subset_feature_count`."""
    sample = np.sort(matrix[:, :: max(1, targets.size // _BOUNDS_SAMPLE_COUNT)], axis=1)
    tail_size = sample.shape[1] // 200
    lower_bounds, upper_bounds = sample[:, [tail_size, -1 - tail_size]].T
    linear_matrix, linear_targets = matrix[:, ::2].copy(), targets[::2]
    np.clip(linear_matrix, lower_bounds[:, None], upper_bounds[:, None], out=linear_matrix)
    linear_models = [fit_logistic_regression(linear_matrix, linear_targets)]
    boosted_trees = [fit_boosted_trees(matrix, targets, _TREE_COUNT)]
    if subset_feature_count:
        first_feature = len(matrix) - subset_feature_count
        boosted_trees.append(
            fit_boosted_trees(matrix, targets, _SUBSET_TREE_COUNT, first_feature=first_feature)
        )
        linear_models.append(
            fit_logistic_regression(linear_matrix, linear_targets, first_feature=first_feature)
        )
    return Ensemble(
        lower_bounds=encode_floats(lower_bounds),
        upper_bounds=encode_floats(upper_bounds),
        linear_models=tuple(linear_models),
        boosted_trees=tuple(boosted_trees),
    )
