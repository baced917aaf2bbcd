import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from skimage import measure

from napari_segjury.batch.measurements import label_runs


@given(
    st.integers(0, 2**32), st.floats(0, 1), st.integers(1, 20), st.sampled_from([1, 7, 63, 64, 65, 128, 150])
)
def test_run_labels_match_scikit_image(seed, density, height, width):
    mask = np.random.default_rng(seed).random((height, width)) < density
    runs, labels = label_runs(mask), np.zeros(mask.shape, int)
    for row, start, stop, label in zip(*runs[2:], strict=True):
        labels[row, start:stop] = label
    np.testing.assert_array_equal(labels, measure.label(mask))
    assert runs.component_count == labels.max()
