import numpy as np
from sklearn.linear_model import LogisticRegression

from napari_segjury.learning.linear import fit_logistic_regression
from tests.learning.datasets import make_ring_features


def test_logistic_regression_matches_scikit_learn():
    matrix, targets = make_ring_features()
    z_scores = (matrix.T - matrix.mean(axis=1)) / matrix.std(axis=1)
    reference = LogisticRegression(alpha=0.003 * targets.size, tol=1e-8).fit(z_scores, targets)
    log_odds = fit_logistic_regression(3 * matrix + 5, targets).predict(3 * matrix + 5)
    np.testing.assert_allclose(log_odds, reference.decision_function(z_scores), atol=2e-3)
