"""Opening each dock and the first run. Each is timed in a subprocess that runs this module."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks.timing import Row, make_bytecode_environment
from tests.benchmarks.viewer_driver import MAX_STALL, SHAPE, ViewerDriver

DOCKS = ("Workbench", "Segment", "Compare", "Fuse", "Study")


def measure_first_use(dock_name, directory):
    """Print the durations of opening a dock twice and, for the workbench, of running all methods."""
    driver = ViewerDriver()
    durations = {"cold": driver.open_dock(dock_name), "warm": driver.open_dock(dock_name)}
    if dock_name == "Workbench":
        driver.show_image(np.load(directory / "pixels.npy"), np.load(directory / "truth.npy"))
        durations["first_mask"], durations["ranking"] = driver.run_all_methods()
        durations["stall"] = driver.longest_stall
    print(json.dumps(durations))
    driver.viewer.close()


def measure_in_subprocess(dock_name, directory, **environment_variables):
    command = [sys.executable, "-m", __spec__.name, dock_name, str(directory)]
    process = subprocess.run(
        command,
        env=make_bytecode_environment(directory) | environment_variables,
        stdout=subprocess.PIPE,
        check=True,
    )
    return json.loads(process.stdout)


def measure_rows():
    from napari_segjury import make_sample

    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, (image, ground_truth) = Path(temporary_directory), make_sample("vis", shape=SHAPE)
        np.save(directory / "pixels.npy", image.pixels)
        np.save(directory / "truth.npy", ground_truth)
        measure_in_subprocess("Workbench", directory)  # caches the bytecode and the kernels
        durations = {dock: measure_in_subprocess(dock, directory) for dock in DOCKS}
        uncompiled_durations = measure_in_subprocess(
            "Workbench", directory, NUMBA_CACHE_DIR=str(directory / "kernels")
        )
    for dock in DOCKS:
        yield Row(
            f"Open {dock} for the first time after starting napari", durations[dock]["cold"], goal=MAX_STALL
        )
        yield Row(f"Open {dock} again", durations[dock]["warm"], goal=MAX_STALL)
    for description, run_durations in (
        ("after installing", uncompiled_durations),
        ("after starting napari", durations["Workbench"]),
    ):
        yield Row(
            f"Try all methods, the first time {description}: first mask", run_durations["first_mask"], goal=2
        )
        yield Row("The same: finished ranking", run_durations["ranking"])
        yield Row("The same: longest hold of the UI thread", run_durations["stall"], goal=MAX_STALL)


if __name__ == "__main__":
    measure_first_use(sys.argv[1], Path(sys.argv[2]))
