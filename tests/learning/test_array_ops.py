import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_segjury.learning.array_ops import compute_quantiles


@given(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=30), st.floats(0, 1))
def test_quantiles_match_numpy(values, fraction):
    expected = np.quantile(values, fraction)
    assert compute_quantiles(np.array(values), fraction) == pytest.approx([expected], abs=1e-6)
