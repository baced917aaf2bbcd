"""A threshold recipe applied to a directory, compared with an equivalent scikit-image loop."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import tifffile
from skimage import color, filters, io, measure

from napari_segjury.batch.apply import apply_recipe
from napari_segjury.image.image import as_image
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.recipe import Recipe
from napari_segjury.recipe.tasks import InstanceSplitting
from napari_segjury.samples.synthetic import make_sample
from tests.benchmarks.bench_files import make_disc_grid
from tests.benchmarks.timing import Row, measure_duration

_MEASUREMENT_SCRIPT = """
import sys, threading, time, psutil
from napari_segjury.batch.apply import apply_recipe
peak, process = 0, psutil.Process()
def sample_memory():
    global peak
    while True:
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
threading.Thread(target=sample_memory, daemon=True).start()
start = time.perf_counter()
assert not apply_recipe(*sys.argv[1:], overwrite=True).failures
print(time.perf_counter() - start, peak / 1e6)
"""


def measure_apply_in_subprocess(recipe, source, output_directory):
    """Return the duration in seconds and the peak memory in MB of one `apply_recipe` call."""
    command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, recipe, source, output_directory]
    return tuple(map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()))


def run_scikit_image_loop(directory, output_directory, *, with_measurements):
    table = []
    for path in sorted(directory.iterdir()):
        pixels = io.imread(path)
        gray = color.rgb2gray(pixels) if pixels.ndim == 3 else pixels
        mask = gray > filters.threshold_otsu(gray)
        io.imsave(
            output_directory / f"{path.stem}_mask.tif", mask.astype(np.uint8) * 255, check_contrast=False
        )
        if with_measurements:
            table.append([path.stem, mask.sum(), measure.label(mask).max(), pixels[mask].mean(axis=0)])
    pd.DataFrame(table).to_csv(output_directory / "measurements.csv")


def write_image_copies(directory, pixels, suffix, image_count):
    directory.mkdir()
    io.imsave(first_path := directory / f"0{suffix}", pixels, check_contrast=False)
    for index in range(1, image_count):
        first_path.with_stem(str(index)).write_bytes(first_path.read_bytes())
    return directory


def measure_directory_rows(root, title, image, suffix):
    directory, output_directory = write_image_copies(root / title, image, suffix, 40), root / "out"
    recipe = Recipe.from_images(MethodSettings(method="IMJ_OTSU"), [as_image(image)])
    duration = measure_duration(lambda: apply_recipe(recipe, directory, output_directory, overwrite=True))
    row_title = f"Otsu recipe on 40 {title}s of 1360×1024"
    for peer, with_measurements in (("masks only", False), ("masks and measurements", True)):
        peer_duration = measure_duration(
            partial(run_scikit_image_loop, directory, output_directory, with_measurements=with_measurements),
            repeats=2,
            warm_up=False,
        )
        yield Row(row_title, duration, f"scikit-image loop, {peer}", peer_duration, must=1, goal=2)


def measure_large_image_rows(root, nuclei):
    otsu_recipe = Recipe(step=MethodSettings(method="IMJ_OTSU"))
    dense_objects = 100 * (make_disc_grid(317) > 0) + np.random.default_rng(0).integers(0, 60, (3804, 3804))
    z_stack_options = {
        "imagej": True,
        "resolution": (2, 2),
        "metadata": {"axes": "ZYX", "unit": "um", "spacing": 1},
    }
    for title, pixels, options in (
        ("one image of 1.4 MP", nuclei, {}),
        ("one image of 14 MP", np.tile(nuclei, (2, 5)), {}),
        ("100,000 noisy objects in 14 MP", dense_objects.astype(np.uint8), {}),
        (
            "a z-stack of 48×512×512",
            np.stack([nuclei[4 * z :][:512, :512] for z in range(48)]),
            z_stack_options,
        ),
    ):
        tifffile.imwrite(path := root / "large.tif", pixels, **options)
        for row_title, recipe in (
            (f"Otsu recipe on {title}", otsu_recipe),
            ("The same, splitting and measuring objects", otsu_recipe.replace(instances=InstanceSplitting())),
        ):
            yield Row(
                row_title,
                measure_duration(
                    partial(apply_recipe, recipe, path, root / "out", overwrite=True), repeats=1
                ),
            )


def measure_rows():
    nuclei, tissue = (make_sample(key, shape=(1024, 1360))[0].pixels for key in ("nuclei", "tissue"))
    with TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        yield from measure_directory_rows(root, "8-bit TIFF", nuclei, ".tif")
        yield from measure_directory_rows(root, "16-bit TIFF", nuclei * np.uint16(16), ".tif")
        yield from measure_directory_rows(root, "RGB TIFF", tissue, ".tif")
        yield from measure_directory_rows(root, "RGB PNG", tissue, ".png")
        Recipe(step=MethodSettings(method="IMJ_OTSU")).save(root / "recipe.json")
        for image_count in (10, 1000):
            directory = write_image_copies(root / str(image_count), nuclei[:512, :512], ".tif", image_count)
            duration, peak_megabytes = measure_apply_in_subprocess(
                root / "recipe.json", directory, root / "out"
            )
            yield Row(f"{image_count:,} images of 512×512, in a new process", duration)
            yield Row(f"Peak memory for {image_count:,} images of 512×512", peak_megabytes, unit="MB")
        yield from measure_large_image_rows(root, nuclei)
