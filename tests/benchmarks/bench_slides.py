"""Whole slides: synthetic JPEG pyramids that are half tissue and half glass."""

from collections import deque
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
from scipy import ndimage

import napari_segjury as sj
from napari_segjury._utils.parallel import get_cpu_count
from napari_segjury.image.tiling import PixelWindow
from napari_segjury.io.slide_reader import open_slide
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.recipe import Recipe
from napari_segjury.recipe.vote import Vote
from tests.benchmarks.bench_apply import measure_apply_in_subprocess
from tests.benchmarks.timing import Row, measure_duration
from tests.io.slides.generated import write_large_slide


def decode_tiles(path):
    with tifffile.TiffFile(path) as tiff:
        deque(tiff.pages.first.segments(func=lambda _: None, maxworkers=get_cpu_count()), maxlen=0)


def read_first_view(path):
    levels = open_slide(path).to_dask_arrays()
    return np.asarray(levels[-1]), np.asarray(levels[0][5000:6000, 5000:6500])


def measure_recipe_rows(path, output_directory):
    """Time a threshold, a vote, and two models trained on two regions at the edge of the tissue."""
    slide = open_slide(path)
    images = [slide.read_region(PixelWindow(top, 300, top + 500, 1300)).image for top in (2000, 3200)]
    ground_truths = [ndimage.binary_fill_holes(image.pixels[..., 1] < 200) for image in images]
    voters = [MethodSettings(method=key) for key in ("IMJ_OTSU", "IMJ_MEAN", "KM_RGB")]
    recipes = {
        "Otsu recipe": Recipe(step=voters[0]),
        "Vote of two thresholds and k-means": Recipe(step=Vote(voters=voters)),
    }
    recipes |= {
        f"{key} recipe": sj.study(images, ground_truths, methods=[key]).recipe for key in ("TUNED", "PIXEL")
    }
    for title, recipe in recipes.items():
        apply_recipe = partial(sj.apply_recipe, recipe, path, output_directory, overwrite=True)
        yield Row(
            f"{title} on {slide.spatial_shape[0]:,}×{slide.spatial_shape[1]:,} pixels",
            measure_duration(apply_recipe, repeats=1),
        )


def measure_rows():
    with TemporaryDirectory() as temporary_directory:
        recipe_path, output_directory = (
            Path(temporary_directory) / "recipe.json",
            Path(temporary_directory) / "out",
        )
        Recipe(step=MethodSettings(method="IMJ_OTSU")).save(recipe_path)
        for slide_size in (10_000, 40_000):
            path, size_text = (
                write_large_slide(recipe_path.with_name(f"{slide_size}.tif"), slide_size),
                f"{slide_size:,}×{slide_size:,}",
            )
            duration, peak_megabytes = measure_apply_in_subprocess(recipe_path, path, output_directory)
            yield Row(
                f"Peak memory of an Otsu recipe on {size_text} pixels", peak_megabytes, must=2000, unit="MB"
            )
        decoding_duration = measure_duration(lambda: decode_tiles(path), repeats=1, warm_up=False)
        yield Row(
            f"Otsu recipe on {size_text} pixels",
            duration,
            "only decoding the tiles, all cores",
            decoding_duration,
            must=1 / 3,
        )
        yield Row(
            f"Tissue preset on {size_text} pixels",
            measure_apply_in_subprocess("tissue", path, output_directory)[0],
            must=5,
        )
        yield Row(
            "Opening it, with the overview and one full-resolution view",
            measure_duration(lambda: read_first_view(path)),
            must=1,
        )
        yield from measure_recipe_rows(
            write_large_slide(recipe_path.with_name("small.tif"), 6000), output_directory
        )
