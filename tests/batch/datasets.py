"""Generated images and recipe files for the batch tests."""

import json

import tifffile

import napari_segjury as sj
from tests.recipe.cells import make_cells


def fit_recipe(method):
    """Return the recipe of a one-method study on four generated images."""
    images, ground_truths = zip(*map(make_cells, range(4)), strict=True)
    return sj.study(list(images), list(ground_truths), methods=[method]).recipe


def write_recipe(path, method="IMJ_OTSU", *, step_options=None, **recipe_options):
    step = {"kind": "method", "method": method, **(step_options or {})}
    path.write_text(json.dumps({"version": 1, "step": step, **recipe_options}), encoding="utf-8")
    return path


def write_images(directory, stems):
    directory.mkdir()
    for seed, stem in enumerate(stems):
        tifffile.imwrite(directory / f"{stem}.tif", make_cells(seed)[0])
    return directory
