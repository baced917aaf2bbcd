"""All 54 methods and their scores, compared with one call of OpenCV's GrabCut."""

import subprocess
import sys
import time
from contextlib import suppress
from threading import Event, Timer
from threading import enumerate as list_threads

import cv2
import numpy as np

import napari_segjury as sj
from napari_segjury._utils.parallel import Cancelled, cancellation_scope
from napari_segjury.metrics.registry import DEFAULT_RANKING_METRICS
from tests.benchmarks.timing import Row, measure_duration
from tests.shared import DATA

SHAPE, LARGE_SHAPE = (1024, 1360), (3240, 4320)
REAL_IMAGES = {
    "imaginal disc": ("drosophila-discs", "img_19.jpg", "img_19.png"),
    "islets": ("langerhans-islets", "Lh10-03.jpg", "Lh10-03.png"),
    "H&E nuclei": ("monuseg-he-nuclei", "TCGA-38-6178-01Z-00-DX1.tif", "TCGA-38-6178-01Z-00-DX1.png"),
}


def segment_and_score(image, ground_truth):
    return sj.compare(ground_truth, sj.segment_all(image), indices=DEFAULT_RANKING_METRICS)


def run_opencv_grabcut(pixels):
    height, width = pixels.shape[:2]
    cv2.setRNGSeed(0)
    cv2.grabCut(pixels, None, (10, 10, width - 20, height - 20), None, None, 5, cv2.GC_INIT_WITH_RECT)


def iter_samples():
    for key, name in (("vis", "synthetic cross-section"), ("tissue", "synthetic tissue")):
        image, ground_truth = sj.make_sample(key, shape=SHAPE, seed=7)
        yield name, image.pixels, ground_truth
    for name, (dataset, image_name, mask_name) in REAL_IMAGES.items() if DATA.is_dir() else ():
        pixels = sj.read_image(DATA / dataset / "images" / image_name)
        ground_truth = sj.read_labels(DATA / dataset / "masks" / mask_name)
        ground_truth = cv2.resize(
            (ground_truth > 0).view(np.uint8), SHAPE[::-1], interpolation=cv2.INTER_NEAREST
        )
        yield name, cv2.resize(pixels.pixels, SHAPE[::-1]), ground_truth


def measure_cancellation_latency(image, delay):
    cancel_event = Event()
    Timer(delay, cancel_event.set).start()
    cancel_time = time.perf_counter() + delay
    with suppress(Cancelled), cancellation_scope(cancel_event):
        sj.segment_all(image)
    for thread in list_threads():
        if thread.name.startswith("segjury"):
            thread.join()
    return time.perf_counter() - cancel_time


def measure_peak_gigabytes():
    script = f"""
import resource, sys, napari_segjury as sj
image, truth = sj.make_sample("vis", shape={LARGE_SHAPE}, seed=7)
sj.compare(truth, sj.segment_all(image))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)"""
    return float(subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout)


def measure_rows():
    if sys.platform != "win32":  # runs first, since a child process inherits its parent's peak
        yield Row("Peak memory at 14 MP", measure_peak_gigabytes(), must=4, unit="GB")
    durations = []
    for name, pixels, ground_truth in iter_samples():
        durations.append(measure_duration(lambda: segment_and_score(pixels, ground_truth), 2))  # noqa: B023
        peer_duration = measure_duration(lambda: run_opencv_grabcut(pixels), 1, warm_up=False)  # noqa: B023
        yield Row(
            f"54 methods scored, {name}", durations[-1], "one cv2.grabCut", peer_duration, must=2, goal=5
        )
    small_sample, large_sample = (
        sj.make_sample("vis", shape=shape, seed=7) for shape in ((256, 256), LARGE_SHAPE)
    )
    yield Row("The cross-section at 256²", measure_duration(lambda: segment_and_score(*small_sample)))
    large_duration = measure_duration(lambda: segment_and_score(*large_sample), 1, warm_up=False)
    yield Row(
        "The cross-section at 14 MP (limit: 12× the time at 1.4 MP)", large_duration, must=12 * durations[0]
    )
    max_latency = max(
        measure_cancellation_latency(large_sample[0], fraction * large_duration)
        for fraction in (0.1, 0.3, 0.5, 0.7)
    )
    yield Row("From Cancel until all threads stop, 14 MP, worst of 4", max_latency, must=1)
