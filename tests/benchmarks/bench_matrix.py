"""Every step on every kind of input: warm through the API, and cold through the command line."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tifffile
from scipy import ndimage

import napari_segjury as sj
from napari_segjury.image.image import as_image
from napari_segjury.methods.settings import MethodSettings
from tests.benchmarks.timing import format_quantity, format_table, make_bytecode_environment, measure_duration

SHAPE = (1024, 1360)


def quantize_to_uint8(values):
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def iter_inputs():
    """Yield a title, pixels and ground truth. No default was tuned on any but the first three."""
    for title, shape in (("256²", (256, 256)), ("1.4 MP", SHAPE), ("14 MP", (3240, 4320))):
        image, ground_truth = sj.make_sample("uv", shape=shape, seed=11)
        yield f"RGB, {title}", image.pixels, ground_truth
    rng = np.random.default_rng(11)

    def generate_smooth_noise(shape, sigma):
        field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigma)
        return field / field.std()

    blobs = generate_smooth_noise(SHAPE, 12) > 0.8
    yield "Grey, 1.4 MP", quantize_to_uint8(60 + 90 * blobs + rng.normal(0, 5, SHAPE)), blobs
    yield ("Noise twice the contrast", quantize_to_uint8(110 + 20 * blobs + rng.normal(0, 40, SHAPE)), blobs)
    periodic_texture = np.sin(np.arange(SHAPE[0]) / 1.3)[:, None] * np.sin(np.arange(SHAPE[1]) / 0.9)
    yield (
        "Texture on texture",
        quantize_to_uint8(
            128 + np.where(blobs, 70 * periodic_texture, 35 * generate_smooth_noise(SHAPE, 1.5))
        ),
        blobs,
    )
    small_object = np.zeros(SHAPE, bool)
    small_object[300:309, 900:909] = True
    yield "Nearly empty, 16 bits", rng.poisson(400 + 9000 * small_object).astype(np.uint16), small_object
    cells = generate_smooth_noise((64, 256, 256), (2, 5, 5)) > 1
    yield "Volume, 64×256×256", rng.poisson(300 + 500 * cells).astype(np.uint16), cells


def measure_warm_call(function):
    """Return the duration of ``function``, repeated only if it takes at most 2 s. Kernels are compiled."""
    first_duration = measure_duration(function, 1, warm_up=False)
    if first_duration > 2:
        return first_duration
    return min(first_duration, measure_duration(function, 2, warm_up=False))


def measure_api(pixels, ground_truth, recipe):
    results = {}

    def segment_image():
        results["masks"] = sj.segment_all(pixels, volume=ground_truth.ndim == 3)

    def score_masks():
        results["scores"] = sj.compare(ground_truth, results["masks"])

    def fuse_masks():
        masks = results["masks"]
        sj.fuse([masks[key] for key in sj.choose_voters(masks, sj.rank(results["scores"]))])

    steps = (segment_image, score_masks, fuse_masks, lambda: sj.rank_without_truth(pixels, results["masks"]))
    durations = [measure_warm_call(step) for step in (*steps, lambda: recipe.apply(pixels))]
    return [str(len(results["masks"])), *(format_quantity(duration, "s") for duration in durations)]


def measure_commands(pixels, ground_truth, recipe, directory):
    tifffile.imwrite(directory / "image.tif", pixels)
    sj.write_mask(ground_truth, directory / "truth.tif")
    recipe.save(directory / "recipe.json")
    mask_paths = " ".join(f"masks/image_{key}.tif" for key in ("IMJ_OTSU", "IMJ_LI", "MS"))

    def measure_command(arguments):
        command = [sys.executable, "-m", "napari_segjury", *arguments.split()]
        options = {
            "cwd": directory,
            "env": make_bytecode_environment(directory.parent),
            "capture_output": True,
            "check": True,
        }
        return format_quantity(
            measure_duration(lambda: subprocess.run(command, **options), 1, warm_up=False), "s"
        )

    return [
        measure_command("segment image.tif -o masks" + " --volume" * (ground_truth.ndim == 3)),
        measure_command("compare truth.tif masks -o scores.csv"),
        measure_command(f"fuse {mask_paths} -o vote.tif"),
        measure_command("apply recipe.json image.tif -o applied"),
    ]


def build_table():
    api_rows = [["Input", "Masks", "`segment_all`", "`compare`", "Rank and vote", "Guess", "`Recipe.apply`"]]
    command_rows = [["Input", "`segment`", "`compare`", "`fuse`", "`apply`"]]
    with tempfile.TemporaryDirectory() as root:
        for index, (title, pixels, ground_truth) in enumerate(iter_inputs()):
            recipe = sj.Recipe.from_images(MethodSettings.from_options("IMJ_OTSU"), [as_image(pixels)])
            api_rows.append([title, *measure_api(pixels, ground_truth, recipe)])
            for _ in range(1 if index else 2):  # the first run compiles the bytecode
                directory = Path(tempfile.mkdtemp(dir=root))
                durations = measure_commands(pixels, ground_truth, recipe, directory)
            command_rows.append([title, *durations])
    return f"{format_table(api_rows)}\n\n{format_table(command_rows)}"
