import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier

from napari_segjury.learning.boosting import TREE_DEPTH, fit_boosted_trees
from napari_segjury.learning.serialization import decode_floats
from tests.learning.datasets import make_ring_features


def test_trees_match_numpy_evaluation_and_scikit_learn_accuracy():
    matrix, targets = make_ring_features()
    train_matrix, test_matrix = matrix[:, :4000].copy(), matrix[:, 4000:].copy()
    train_targets, test_targets = targets[:4000], targets[4000:]
    trees = fit_boosted_trees(train_matrix, train_targets, 60)

    decisions = test_matrix[list(trees.features)] > decode_floats(trees.thresholds)[:, None]
    leaves = np.einsum("tdp,d->tp", decisions.reshape(60, TREE_DEPTH, -1), 2 ** np.arange(TREE_DEPTH)[::-1])
    expected = np.take_along_axis(decode_floats(trees.leaves).reshape(60, -1), leaves, axis=1).sum(axis=0)
    np.testing.assert_allclose(trees.predict_log_odds(test_matrix), expected, atol=1e-4)

    reference = HistGradientBoostingClassifier(max_iter=20, learning_rate=0.3).fit(
        train_matrix.T, train_targets
    )
    assert np.mean((expected > 0) == test_targets) > reference.score(test_matrix.T, test_targets) - 0.01
