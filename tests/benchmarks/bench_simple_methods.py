"""Thresholds and k-means, compared with scikit-image, scikit-learn and OpenCV."""

from contextlib import suppress

import cv2
import numpy as np
from skimage import filters
from sklearn.cluster import KMeans

import napari_segjury as sj
from napari_segjury.samples.synthetic import make_sample
from tests.benchmarks.timing import Row, measure_duration

SHAPE = (1024, 1360)


def threshold_with_scikit_image(image):
    for name in ("isodata", "li", "mean", "minimum", "otsu", "triangle", "yen"):
        with suppress(RuntimeError):
            _ = image > getattr(filters, f"threshold_{name}")(image)


def measure_threshold_row(name, image):
    duration = measure_duration(lambda: sj.segment_all(image, methods="thresholds"), 5)
    is_8_bit = image.dtype == np.uint8  # on 16 bits scikit-image takes up to a minute
    peer_duration = measure_duration(
        lambda: threshold_with_scikit_image(image), 5 if is_8_bit else 1, warm_up=is_8_bit
    )
    return Row(f"28 threshold masks, {name}", duration, "scikit-image's 7", peer_duration, must=1, goal=4)


def measure_kmeans_row(name, key, pixels):
    def make_feature_matrix():
        values = cv2.cvtColor(pixels / np.float32(255), cv2.COLOR_RGB2Lab) if key == "KM_LAB" else pixels
        return values.reshape(np.prod(SHAPE), -1).astype(np.float32)

    termination_criteria = (cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_MAX_ITER, 300, 0.01)
    peer_durations = {
        "scikit-learn": measure_duration(
            lambda: KMeans(2, n_init=1, random_state=0).fit(make_feature_matrix()), 5
        ),
        "cv2.kmeans": measure_duration(
            lambda: cv2.kmeans(
                make_feature_matrix(), 2, None, termination_criteria, 1, cv2.KMEANS_PP_CENTERS
            ),
            5,
        ),
    }
    peer = min(peer_durations, key=peer_durations.get)
    return Row(
        f"{key}, {name}",
        measure_duration(lambda: sj.segment(pixels, key), 5),
        peer,
        peer_durations[peer],
        must=4,
        goal=10,
    )


def measure_rows():
    nuclei, sem, vis, tissue = (
        make_sample(key, shape=SHAPE)[0].pixels for key in ("nuclei", "sem", "vis", "tissue")
    )
    rng = np.random.default_rng(0)
    yield measure_threshold_row("nuclei", nuclei)
    yield measure_threshold_row("scratched SEM", sem)
    yield measure_threshold_row(
        "nuclei in 12 bits", nuclei * np.uint16(16) + rng.integers(16, size=SHAPE, dtype=np.uint16)
    )
    yield measure_threshold_row(
        "nuclei in 16 bits", nuclei * np.uint16(256) + rng.integers(256, size=SHAPE, dtype=np.uint16)
    )
    yield measure_threshold_row("pure noise", rng.normal(100, 15, SHAPE).astype(np.uint8))
    yield measure_kmeans_row("nuclei", "KM_GRAY", nuclei)
    yield measure_kmeans_row("cross-section", "KM_RGB", vis)
    yield measure_kmeans_row("tissue", "KM_RGB", tissue)
    yield measure_kmeans_row("tissue", "KM_LAB", tissue)
