"""Small synthetic images with exact ground truths, and models fitted to them."""

from functools import cache

import numpy as np
import pytest
from scipy import ndimage

from napari_segjury._utils.errors import InputError
from napari_segjury.image.image import as_image
from napari_segjury.image.label_image import LabelImage
from napari_segjury.learning.dataset import TrainingExample
from napari_segjury.learning.encoders import load_backbone
from napari_segjury.learning.fitting import fit_learners

OFFLINE_KEYS = ("TUNED", "PIXEL")


def make_disc_mask(seed, shape=(64, 80), radius=7, count=5):
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape)
    centers = rng.uniform(radius, np.subtract(shape, radius), (count, 2))
    return np.any([np.hypot(rows - y, columns - x) < radius for y, x in centers], axis=0)


def make_sample(seed, shape=(64, 80), contrast=50, **disc_options):
    """Return the pixels and the mask of bright discs on a gradient that defeats any global threshold."""
    mask, rng = make_disc_mask(seed, shape, **disc_options), np.random.default_rng(seed)
    illumination = np.linspace(20, 130, shape[1])[:: rng.choice([1, -1])]
    return np.clip(illumination + contrast * mask + rng.normal(0, 5, shape), 0, 255).astype(np.uint8), mask


def make_class_sample(seed, shape=(64, 80), values=(300, 0, 7), **disc_options):
    """Return the pixels and labels of a matrix, bright rings and dark cores, which have `values`."""
    discs = make_disc_mask(seed, shape, **{"radius": 12, "count": 3} | disc_options)
    indices = discs.astype(int) + ndimage.binary_erosion(discs, iterations=5)
    pixels = np.array([110, 190, 40])[indices] + np.random.default_rng(seed).normal(0, 6, shape)
    return pixels.astype(np.uint8), np.array(values, np.uint16)[indices]


def make_example(pixels, mask, region=None, group=None):
    return TrainingExample(as_image(pixels), LabelImage(mask, "binary", region), group)


def make_examples(samples):
    return [make_example(pixels, mask) for pixels, mask in samples]


def make_ring_features():
    """Return an ``(8, 6000)`` feature matrix and targets that depend nonlinearly on three features."""
    matrix = np.random.default_rng(0).normal(size=(8, 6000)).astype(np.float32)
    return matrix, (np.hypot(matrix[0], matrix[1]) + matrix[2] / 3 < 1.2).astype(np.float32)


def predict_mask(model, pixels):
    return model.predict(as_image(pixels)).labels


def require_weights(*names):
    """Skip the test if the weights of the encoders in `names`, by default of DINOv2, are unavailable."""
    try:
        for name in names or ["dinov2"]:
            load_backbone(name)
    except InputError as error:
        pytest.skip(str(error))


@cache
def get_fit_result(key):
    """Return the result of fitting `key` to the samples with seeds 0 to 2, shared by all tests."""
    if key == "DINO":
        require_weights()
    return fit_learners(make_examples(map(make_sample, range(3))), [key])[key]
