"""Start-up latency: imports, --help, and the first run after installation."""

import subprocess
import sys
import tempfile
from pathlib import Path

import tifffile

import napari_segjury as sj
from napari_segjury.io.labels import write_mask
from tests.benchmarks.timing import Row, make_bytecode_environment, measure_duration

FIRST_MASK_SCRIPT = """
import os, time, napari_segjury as sj
start = time.perf_counter()
def report_and_exit(done, total):
    print(time.perf_counter() - start, flush=True)
    os._exit(0)
sj.segment_all(sj.read_image("image.tif"), progress=report_and_exit)
"""


def measure_rows():
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        image, ground_truth = sj.make_sample("vis", shape=(1024, 1360))
        tifffile.imwrite(directory / "image.tif", image.pixels)
        write_mask(ground_truth, directory / "truth.png")

        def run_python(*arguments, cache="cache"):
            environment = make_bytecode_environment(directory) | {"NUMBA_CACHE_DIR": str(directory / cache)}
            command = [sys.executable, *arguments]
            return subprocess.run(
                command, cwd=directory, env=environment, capture_output=True, check=True
            ).stdout

        run_python("-c", "from napari_segjury import *; import numba.np.linalg, scipy.linalg")

        def make_command(command_line):
            return lambda: run_python("-m", "napari_segjury", *command_line.split())

        yield Row(
            "`import napari_segjury`, with Python's own start",
            measure_duration(lambda: run_python("-c", "import napari_segjury")),
        )
        yield Row("`segjury --help`", measure_duration(make_command("--help")))
        yield Row(
            "The first mask of the very first run",
            float(run_python("-c", FIRST_MASK_SCRIPT, cache="empty")),
            must=2,
        )
        segment_all_command = make_command("segment image.tif -o out --overwrite")
        yield Row(
            "`segjury segment`, all 54, the very first run",
            measure_duration(segment_all_command, 1, warm_up=False),
        )
        yield Row("The same on later runs", measure_duration(segment_all_command, 2, warm_up=False))
        yield Row(
            "`segjury segment -m IMJ_OTSU`",
            measure_duration(make_command("segment image.tif -m IMJ_OTSU -o one --overwrite")),
        )
        mask_paths = " ".join(f"out/{path.name}" for path in (directory / "out").iterdir())
        yield Row(
            "`segjury compare`, those masks on every index",
            measure_duration(make_command(f"compare truth.png {mask_paths}"), 2),
        )
