"""Mean shift, Felzenszwalb's method and the normalized cut, compared with OpenCV and scikit-image."""

from functools import partial

import cv2
from skimage.segmentation import felzenszwalb

import napari_segjury as sj
from napari_segjury.samples.synthetic import make_sample
from tests.benchmarks.timing import Row, measure_duration

SHAPE = (1024, 1360)


def measure_rows():
    for name in ("vis", "tissue"):
        pixels = make_sample(name, shape=SHAPE)[0].pixels
        options = sj.METHODS["GC_FH"].resolve_parameters({}, SHAPE)
        del options["skip_surround"]
        peer_duration = measure_duration(partial(felzenszwalb, pixels, **options), 1, warm_up=False)
        duration = measure_duration(partial(sj.segment, pixels, "GC_FH"))
        yield Row(f"GC_FH, {name} sample", duration, "scikit-image's regions alone", peer_duration, 4, 10)

        options = sj.METHODS["MS"].resolve_parameters({}, SHAPE)
        # OpenCV gets the same value as its color radius. In its units that radius is smaller, and so faster.
        radii = options["spatial_radius"], options["range_radius"]
        peer_duration = measure_duration(
            partial(cv2.pyrMeanShiftFiltering, pixels, *radii, maxLevel=0), 1, warm_up=False
        )
        duration = measure_duration(partial(sj.segment, pixels, "MS"))
        yield Row(f"MS, {name} sample", duration, "OpenCV's filter alone", peer_duration, 2, 6)

    scratched_image = make_sample("sem", shape=SHAPE, scratches=True)[0]
    yield Row("MNC_RGB, tissue sample", measure_duration(partial(sj.segment, pixels, "MNC_RGB")))
    yield Row(
        "Scratch removal and Otsu",
        measure_duration(partial(sj.segment, scratched_image, "IMJ_OTSU", descratch=True)),
    )
