"""Logistic and ridge regression on ``(features, pixels)`` matrices."""

import numpy as np

from .._utils.frozen_model import FrozenModel
from .._utils.jit import jit_kernel, jit_reduction
from .._utils.types import Array
from .serialization import EncodedFloats, ModelFloat, decode_floats, encode_floats

_NEWTON_STEPS = 7
_HESSIAN_SAMPLE_COUNT = 2500
_L2_PENALTY = 0.003
_GRAM_BLOCK_SIZE = 1024


class LinearModel(FrozenModel):
    """One weight per feature, and an offset."""

    weights: EncodedFloats
    offset: ModelFloat

    def predict(self, matrix: Array) -> Array:
        """Return ``weights @ matrix + offset``."""
        return np.einsum("f,fp->p", decode_floats(self.weights), matrix) + np.float32(self.offset)

    def predict_clipped(self, matrix: Array, lower_bounds: Array, upper_bounds: Array) -> Array:
        """Return `predict` of `matrix` with each feature clipped to its bounds, without copying it."""
        products = _compute_clipped_dot_product(
            matrix, lower_bounds, upper_bounds, decode_floats(self.weights)
        )
        return products + np.float32(self.offset)


def fit_logistic_regression(matrix: Array, targets: Array, *, first_feature: int = 0) -> LinearModel:
    """Fit the log-odds of `targets` to the features from `first_feature` on, with an L2 penalty.

    Unlike scikit-learn's, it accepts `targets` of a single class. Each Newton step uses the gradient of all
    pixels, which determines the optimum, and a Hessian estimated by importance sampling.
    """
    design, means, deviations = _standardize_features(np.ascontiguousarray(matrix[first_feature:]))
    squared_norms = np.einsum("fp,fp->p", design, design)
    penalty = _make_penalty_matrix(len(design), _L2_PENALTY * targets.size)
    weights = np.zeros(len(design))
    for _ in range(_NEWTON_STEPS):
        probabilities = apply_sigmoid(weights.astype(np.float32) @ design)
        sample = _sample_hessian_columns(design, probabilities * (1 - probabilities), squared_norms)
        gradient = design @ (targets - probabilities) - penalty @ weights
        weights += np.linalg.solve(sample @ sample.T + penalty, gradient)
    return _unstandardize_weights(weights, means, deviations, first_feature)


def fit_ridge_regression(matrix: Array, targets: Array, l2_penalty: float) -> LinearModel:
    """Fit `targets` by least squares, with `l2_penalty` per pixel on the standardized weights."""
    design, means, deviations = _standardize_features(matrix)
    penalty = _make_penalty_matrix(len(design), l2_penalty * targets.size)
    weights = np.linalg.solve(_compute_gram_matrix(design) + penalty, np.einsum("fp,p->f", design, targets))
    return _unstandardize_weights(weights, means, deviations)


def apply_sigmoid(log_odds: Array) -> Array:
    """Convert `log_odds` to probabilities without overflow."""
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


def _sample_hessian_columns(design: Array, hessian_weights: Array, squared_norms: Array) -> Array:
    """Return a weighted systematic sample of `design`'s columns whose Gram matrix estimates the Hessian."""
    importance = hessian_weights * squared_norms + np.float32(1e-12)
    inclusion = np.minimum(1, importance * (_HESSIAN_SAMPLE_COUNT / importance.sum()))
    pixels = np.flatnonzero(np.diff(np.cumsum(inclusion, dtype=float).astype(int), prepend=0))
    sample = design.take(pixels, axis=1)
    sample *= np.sqrt(hessian_weights[pixels] / inclusion[pixels])
    return sample


@jit_reduction
def _standardize_features(matrix: Array) -> tuple[Array, Array, Array]:
    """Return the z-scores of `matrix` with a last row of ones, the means and the standard deviations."""
    feature_count, pixel_count = matrix.shape
    design = np.empty((feature_count + 1, pixel_count), np.float32)
    means, deviations = np.empty(feature_count), np.empty(feature_count)
    for feature in range(feature_count):
        values, total, sum_of_squares = matrix[feature], 0.0, 0.0
        for pixel in range(pixel_count):
            total += values[pixel]
        mean = total / pixel_count
        for pixel in range(pixel_count):
            sum_of_squares += (values[pixel] - mean) ** 2
        means[feature], deviations[feature] = mean, max(np.sqrt(sum_of_squares / pixel_count), 1e-4)
        z_scores, gain = design[feature], 1 / deviations[feature]
        for pixel in range(pixel_count):
            z_scores[pixel] = (values[pixel] - mean) * gain
    design[feature_count] = 1
    return design, means, deviations


@jit_reduction
def _compute_gram_matrix(design: Array) -> Array:
    """Return ``design @ design.T``. BLAS would leave threads spinning on the cores that prediction needs."""
    feature_count, pixel_count = design.shape
    gram = np.zeros((feature_count, feature_count))
    for start in range(0, pixel_count, _GRAM_BLOCK_SIZE):
        for row in range(feature_count):
            row_values = design[row, start : start + _GRAM_BLOCK_SIZE]
            for column in range(row + 1):
                column_values, total = design[column, start:], np.float32(0)
                for pixel in range(row_values.size):
                    total += row_values[pixel] * column_values[pixel]
                gram[row, column] += total
                gram[column, row] = gram[row, column]
    return gram


@jit_kernel
def _compute_clipped_dot_product(
    matrix: Array, lower_bounds: Array, upper_bounds: Array, weights: Array
) -> Array:
    products = np.zeros(matrix.shape[1], np.float32)
    for feature in range(len(weights)):
        values, weight = matrix[feature], weights[feature]
        low, high = lower_bounds[feature], upper_bounds[feature]
        for pixel in range(products.size if weight else 0):
            products[pixel] += weight * min(max(values[pixel], low), high)
    return products


def _make_penalty_matrix(size: int, l2_penalty: float) -> Array:
    """Return a diagonal matrix of `l2_penalty`. The last entry, for the offset, is 1000 times smaller."""
    return np.diag([*[l2_penalty] * (size - 1), l2_penalty / 1000])


def _unstandardize_weights(
    weights: Array, means: Array, deviations: Array, first_feature: int = 0
) -> LinearModel:
    """Convert `weights` on z-scores to a model on raw features, with zeros before `first_feature`."""
    coefficients = weights[:-1] / deviations
    return LinearModel(
        weights=encode_floats(np.pad(coefficients, (first_feature, 0))),
        offset=float(weights[-1] - coefficients @ means),
    )
