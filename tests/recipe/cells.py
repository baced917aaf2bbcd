"""Generated fields of separate discs, and recipes that are made from them."""

from functools import cache

import numpy as np
from scipy import ndimage

import napari_segjury as sj
from napari_segjury.image.label_image import LabelImage
from napari_segjury.learning.dataset import TrainingExample
from napari_segjury.learning.fitting import fit_learners
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.vote import Vote


def make_cells(seed, *, shape=(256, 256), count=12, radius=10, signal=800, background=200, noise=15):
    """Return a uint16 image of `count` separate discs with Gaussian noise, and its instance labels."""
    rng = np.random.default_rng(seed)
    labels, step = np.zeros(shape, np.uint16), 4 * radius
    rows, columns = (range(step // 2, side - step // 2 + 1, step) for side in shape)
    centers = rng.permutation([(y, x) for y in rows for x in columns])[:count]
    dy, dx = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    for label, (y, x) in enumerate(centers, start=1):
        labels[y - radius : y + radius + 1, x - radius : x + radius + 1][dy**2 + dx**2 <= radius**2] = label
    image = background + signal * ndimage.gaussian_filter((labels > 0).astype(np.float32), 1)
    image += noise * rng.standard_normal(shape, np.float32)
    return image.round().clip(0, 65535).astype(np.uint16), labels


def make_annotated_cells(**cell_options):
    """Return three images and their ground truths."""
    pairs = [make_cells(seed, **cell_options) for seed in range(3)]
    return [sj.Image(pixels) for pixels, _ in pairs], [LabelImage(labels, "instances") for _, labels in pairs]


@cache
def make_step(key):
    if key == "VOTE":
        return Vote.from_steps(map(make_step, ("IMJ_OTSU", "IMJ_MOM", "KM_GRAY")))
    if key in sj.METHODS:
        return MethodSettings(method=key)
    examples = list(map(TrainingExample, *make_annotated_cells(), strict=True))
    return fit_learners(examples, [key], cross_validate=False)[key].model


@cache
def make_cell_recipe(key, task="binary"):
    """Return the recipe of a method, a trained model or "VOTE" after a round trip through JSON."""
    recipe = sj.Recipe.from_images(make_step(key), *make_annotated_cells(), task=task)
    return sj.Recipe.model_validate_json(recipe.model_dump_json())
