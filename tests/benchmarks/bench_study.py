"""A study, compared with its segmentation and scoring alone, and its scaling with the image count."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

import napari_segjury as sj
from napari_segjury.samples.synthetic import make_sample
from tests.benchmarks.timing import Row, make_bytecode_environment, measure_duration
from tests.ranking.tables import make_noisy_table

COMMAND_SCRIPT = """import atexit, psutil
from napari_segjury.cli import main
atexit.register(lambda: print(psutil.Process().memory_info().rss))
main()"""


def measure_rows():
    table = make_noisy_table(np.linspace(0.85, 0.7, 54), image_count=148)
    yield Row(
        "Ranking 148 images × 54 methods, with the bootstrap",
        measure_duration(lambda: sj.rank(table)),
        must=1.0,
    )

    pairs = [make_sample("vis", shape=(1024, 1360), seed=seed, scratches=False) for seed in range(4)]
    run_study(pairs[:2], "paper")
    yield measure_overhead_row("4 images × 54 methods", pairs, "paper", repeats=1)
    yield measure_overhead_row("4 images × 28 thresholds", pairs, "thresholds", repeats=5)
    large_pairs = [
        (np.tile(image.pixels, (3, 3, 1)), np.tile(ground_truth, (3, 3))) for image, ground_truth in pairs[:2]
    ]
    yield measure_overhead_row("2 images of 12.5 MP × 28 thresholds", large_pairs, "thresholds", repeats=1)
    yield measure_overhead_row(
        "2 stacks of 64 × 256² × 28 thresholds", [make_stack(0), make_stack(1)], "thresholds", repeats=1
    )

    with tempfile.TemporaryDirectory() as directory:
        cache_directory = Path(directory) / "cache"
        result = run_study(pairs, "paper", cache=cache_directory)
        cached_duration = measure_duration(
            lambda: run_study(pairs, "paper", cache=cache_directory), 1, warm_up=False
        )
        yield Row("The study of 4 images × 54 methods again, from its cache", cached_duration)
        yield Row(
            "Writing its report, tables and recipe",
            measure_duration(lambda: result.save(directory, overwrite=True), 1),
        )
    yield from measure_scaling_rows()


def run_study(pairs, methods, **options):
    return sj.study(*zip(*pairs, strict=True), methods=methods, **options)


def measure_overhead_row(title, pairs, methods, repeats):
    def segment_and_score():
        for image, ground_truth in pairs:
            sj.compare(ground_truth, sj.segment_all(image, methods=methods))

    baseline_duration, study_duration = (
        measure_duration(function, repeats, warm_up=False)
        for function in (segment_and_score, partial(run_study, pairs, methods))
    )
    return Row(
        f"A study of {title}, over its segmentation and scoring",
        study_duration / baseline_duration,
        must=1.2,
        unit="×",
    )


def make_stack(seed):
    planes = [
        make_sample("nuclei", shape=(256, 256), seed=8 * seed + plane_index) for plane_index in range(8)
    ]
    return tuple(np.repeat(arrays, 8, axis=0) for arrays in zip(*planes, strict=True))


def measure_scaling_rows():
    """Time `segjury study` and `sj.study` on directories of small images."""
    samples = [make_sample("nuclei", shape=(128, 128), seed=seed) for seed in range(10)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        environment = make_bytecode_environment(Path(temporary_directory))
        for image_count in (2, 10, 1000):  # the first compiles the bytecode
            directory = Path(temporary_directory) / str(image_count)
            image_directory, mask_directory = write_pairs(directory, samples, image_count)
            command = [
                sys.executable,
                "-c",
                COMMAND_SCRIPT,
                "study",
                image_directory,
                mask_directory,
                "-m",
                "thresholds",
                "-o",
                directory,
            ]
            start = time.perf_counter()
            stdout = subprocess.run(command, capture_output=True, check=True, env=environment).stdout
            duration = time.perf_counter() - start
            if image_count > 2:
                yield Row(f"`segjury study` on {image_count:,} images of 128² × 28 thresholds", duration)
                yield Row("Its memory at the end", int(stdout.split()[-1]) / 1e6, unit="MB")
                yield Row("Its report", (directory / "report.html").stat().st_size / 1e6, unit="MB")
                function = partial(sj.study, image_directory, mask_directory, methods="thresholds")
                yield Row("`sj.study` on the same folders", measure_duration(function, 1, warm_up=False))


def write_pairs(directory, samples, image_count):
    """Write rolled copies of the samples, so that no two files are equal."""
    subdirectories = directory / "images", directory / "masks"
    for index in range(image_count):
        shift, sample_index = divmod(index, len(samples))
        for subdirectory, pixels in zip(subdirectories, samples[sample_index], strict=True):
            subdirectory.mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(subdirectory / f"{index}.tif", np.roll(pixels, shift, axis=1))
    return subdirectories
