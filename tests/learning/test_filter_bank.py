import numpy as np

from napari_segjury.learning.feature_maps import _compute_gradient_and_hessian


def test_gradient_and_hessian_eigenvalues_of_a_quadratic_match_numpy():
    rows, columns = np.indices((9, 11), np.float32)
    quadratic = 3 * rows**2 - columns**2 + 2 * rows * columns
    gradient, max_eigenvalue, min_eigenvalue = _compute_gradient_and_hessian(quadratic, np.float32(2))
    np.testing.assert_allclose(gradient, 2 * np.hypot(*np.gradient(quadratic))[1:-1, 1:-1], rtol=1e-5)
    expected = np.full((7, 9, 2), 4 * np.linalg.eigvalsh([[6, 2], [2, -2]]))
    np.testing.assert_allclose(np.dstack([min_eigenvalue, max_eigenvalue]), expected, rtol=1e-5)
