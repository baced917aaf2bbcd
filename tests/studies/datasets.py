"""Small synthetic datasets with a known ground truth."""

import json

import numpy as np
import tifffile

FAST_METHODS = ["IMJ_OTSU", "IMJ_TRIANGLE", "IMJ_MEAN", "IMJ_LI"]


def make_disc_sample(seed, shape=(48, 64), noise=22.0):
    """Return three bright discs on a dark background, and their instance labels."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape)
    labels = np.zeros(shape, np.uint8)
    for label, column_fraction in enumerate((0.2, 0.5, 0.8), start=1):
        center = rng.uniform(0.3, 0.7) * shape[0], column_fraction * shape[1]
        labels[np.hypot(rows - center[0], columns - center[1]) < rng.uniform(5, 8)] = label
    return np.clip(rng.normal(70 + 90.0 * (labels > 0), noise), 0, 255).astype(np.uint8), labels


def make_disc_dataset(count, **options):
    images, ground_truths = zip(*(make_disc_sample(seed, **options) for seed in range(count)), strict=True)
    return list(images), list(ground_truths)


def write_disc_dataset(directory, count):
    """Write ``count`` pairs such as ``images/s0.tif`` and ``masks/s0.tif``, and return both directories."""
    subdirectories = directory / "images", directory / "masks"
    for seed in range(count):
        for subdirectory, pixels in zip(subdirectories, make_disc_sample(seed), strict=True):
            subdirectory.mkdir(exist_ok=True)
            tifffile.imwrite(subdirectory / f"s{seed}.tif", pixels)
    return subdirectories


def write_rectangles(path, rectangles):
    """Write ``(left, top, right, bottom, class_name)`` tuples as QuPath GeoJSON."""
    features = [
        {
            "type": "Feature",
            "geometry": {
                "type": "Polygon",
                "coordinates": [[[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]],
            },
            "properties": {"classification": {"name": class_name}},
        }
        for left, top, right, bottom, class_name in rectangles
    ]
    path.write_text(json.dumps(features), encoding="utf-8")
    return path


def make_lobed_sample(seed, *, are_lobes_separate):
    """Return four pairs of overlapping discs among unannotated specks, with one label per disc or pair."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices((64, 200))
    labels, specks = np.zeros(rows.shape, np.uint8), np.zeros(rows.shape, bool)
    for pair in range(4):
        row = rng.integers(18, 34)
        for lobe, column in enumerate((50 * pair + 16, 50 * pair + 33)):
            label = 2 * pair + lobe + 1 if are_lobes_separate else pair + 1
            labels[np.hypot(rows - row, columns - column) < 10] = label
        specks |= np.hypot(rows - 55, columns - 50 * pair - 25) < 2.5
    return np.clip(rng.normal(50 + 140.0 * (specks | (labels > 0)), 6), 0, 255).astype(np.uint8), labels
