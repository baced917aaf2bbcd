"""Random masks for the tests of metrics and fusion."""

import numpy as np
from hypothesis import strategies as st
from scipy import ndimage

random_generators = st.integers(0, 2**32).map(np.random.default_rng)
_widths = st.sampled_from([5, 63, 64, 65, 128, 200])  # around multiples of the 64-bit word size
mask_shapes = st.tuples(st.integers(2, 40), _widths) | st.tuples(
    st.integers(1, 6), st.integers(2, 12), _widths
)


def make_blob_mask(rng, shape, foreground_fraction=0.4, sigma=2.0):
    """Return smoothed noise, thresholded to ``foreground_fraction``."""
    noise = ndimage.gaussian_filter(rng.random(shape), sigma)
    return noise > np.quantile(noise, 1 - foreground_fraction)


def make_instance_mask(rng, shape, object_count):
    """Return an instance mask of touching, approximately round objects with shuffled labels."""
    centers = rng.random((object_count, len(shape))) * shape
    distances = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1)[..., None, :] - centers, axis=-1)
    return (1 + rng.permutation(object_count))[distances.argmin(axis=-1)] * (distances.min(axis=-1) < 6)


def make_random_spacing(rng, shape):
    return tuple(rng.choice([1.0, 0.1, 0.65, 7.0], len(shape)).tolist())
