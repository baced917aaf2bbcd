"""Synthetic touching cells, and UNET models fitted to them."""

from functools import cache

import numpy as np

from napari_segjury.image.image import as_image
from napari_segjury.image.label_image import LabelImage
from napari_segjury.learning.dataset import TrainingExample
from napari_segjury.learning.fitting import fit_learners


def make_cells(seed, shape=(96, 96), radius=13):
    """Return the pixels and labels of discs or balls, brightest at their centers, of which most touch."""
    rng, centers = np.random.default_rng(seed), []
    for center in rng.uniform(4, np.subtract(shape, 4), (int(np.prod(np.divide(shape, 20))), len(shape))):
        if all(np.linalg.norm(center - other) > 1.5 * radius for other in centers):
            centers.append(center)
    distances = np.linalg.norm(np.moveaxis(np.indices(shape), 0, -1)[..., None, :] - centers, axis=-1)
    nearest = distances.min(axis=-1)
    pixels = 30 + (nearest < radius) * (180 - 7 * nearest) + rng.normal(0, 4, shape)
    return pixels.clip(0, 255).astype(np.uint8), (distances.argmin(axis=-1) + 1) * (nearest < radius)


def fit_unet(samples, task="instances", region=None, class_names=None, **options):
    examples = [
        TrainingExample(as_image(pixels), LabelImage(labels, task, region, class_names=class_names or {}))
        for pixels, labels in samples
    ]
    return fit_learners(examples, ["UNET"], task=task, **options)["UNET"]


@cache
def get_instance_result():
    return fit_unet([make_cells(seed) for seed in range(2)])


def compute_object_f1(ground_truth, labels):
    true_masks, masks = (
        [array == value for value in np.unique(array) if value] for array in (ground_truth, labels)
    )
    match_count = sum(
        2 * (first & second).sum() > (first | second).sum() for first in true_masks for second in masks
    )
    return 2 * match_count / (len(true_masks) + len(masks))
