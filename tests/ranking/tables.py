"""Synthetic score tables."""

import numpy as np
import pandas as pd

from napari_segjury.metrics.registry import DEFAULT_RANKING_METRICS, INDICES


def make_noisy_table(qualities, image_count=20, seed=0, noise=0.03):
    """Return the default ranking metrics as noisy measurements of one of ``qualities`` per method."""
    rng = np.random.default_rng(seed)
    image_qualities = np.array(qualities) + rng.normal(0, noise, (image_count, len(qualities)))
    rows = pd.MultiIndex.from_product(
        [[f"i{n}" for n in range(image_count)], [f"m{n}" for n in range(len(qualities))]],
        names=["image", "method"],
    )
    columns = {}
    for key in DEFAULT_RANKING_METRICS:
        values = (image_qualities + rng.normal(0, noise / 3, image_qualities.shape)).ravel()
        columns[key] = values if INDICES[key].higher_is_better else 1 - values
    return pd.DataFrame(columns, index=rows)
