"""Mean Dice of graph cuts on the public sets: `python -m tests.benchmarks.fidelity_graph_cuts [PART]...`.

defaults    GC_CV, GC_RD and Otsu, on all images
coarsening  each GrabCut variant with and without coarsening, on all images that it supports
opencv      GrabCut and cv2.grabCut, on three images of each set (several minutes, mostly in OpenCV)
"""

import sys

import cv2
import numpy as np
import pandas as pd

import napari_segjury as sj
from napari_segjury.image.preprocessing import preprocess_image
from napari_segjury.methods.graph_cut.specs import GRAPH_CUT_SPECS
from tests.shared import DATA, MICROSCOPY_SETS, compute_dice


def iter_public_samples(max_count=None):
    """Yield the dataset name, image and ground truth of up to ``max_count`` images per dataset."""
    for dataset in MICROSCOPY_SETS:
        image_paths, mask_paths = (
            sorted((DATA / dataset / subdirectory).iterdir()) for subdirectory in ("images", "masks")
        )
        pairs = list(zip(image_paths, mask_paths, strict=True))
        for image_path, mask_path in pairs[:: len(pairs) // max_count][:max_count] if max_count else pairs:
            image = sj.read_image(image_path)
            # Some islet masks have an extra row.
            yield dataset, image, sj.read_labels(mask_path)[: image.spatial_shape[0]] > 0


def score_method(ground_truth, image, key, **options):
    try:
        return compute_dice(ground_truth, sj.segment(image, key, **options))
    except sj.MethodFailed:
        return 0.0


def score_defaults():
    for dataset, image, ground_truth in iter_public_samples():
        for key in ("IMJ_OTSU", "GC_CV", "GC_RD"):
            yield dataset, key, score_method(ground_truth, image, key)


def score_coarsening():
    for dataset, image, ground_truth in iter_public_samples():
        for spec in GRAPH_CUT_SPECS:
            if spec.key.startswith("GC_R_") and spec.supports_input(
                is_color=preprocess_image(image).is_color
            ):
                yield dataset, spec.key, score_method(ground_truth, image, spec.key)
                yield (
                    dataset,
                    f"{spec.key} full resolution",
                    score_method(ground_truth, image, spec.key, coarsening=1),
                )


def score_opencv():
    for dataset, image, ground_truth in iter_public_samples(max_count=3):
        preprocessed_image = preprocess_image(image)
        key = "GC_R_RGB" if preprocessed_image.is_color else "GC_R_GRAY"
        border = sj.METHODS[key].resolve_parameters({}, preprocessed_image.spatial_shape)["border"]
        rectangle = (
            border,
            border,
            preprocessed_image.spatial_shape[1] - 2 * border,
            preprocessed_image.spatial_shape[0] - 2 * border,
        )
        labels = np.zeros(preprocessed_image.spatial_shape, np.uint8)
        cv2.setRNGSeed(0)
        cv2.grabCut(preprocessed_image.rgb8, labels, rectangle, None, None, 5, cv2.GC_INIT_WITH_RECT)
        yield dataset, "cv2.grabCut", compute_dice(ground_truth, labels & 1 > 0)
        yield dataset, "GC_R", score_method(ground_truth, image, key, cleanup="none")
        yield (
            dataset,
            "GC_R full resolution",
            score_method(ground_truth, image, key, cleanup="none", coarsening=1),
        )


def print_dice_tables(score_functions):
    """Print a table for each key of ``score_functions`` on the command line, or for all keys."""
    for title in sys.argv[1:] or score_functions:
        scores = pd.DataFrame(score_functions[title](), columns=["set", "method", "dice"])
        disc_scores = scores[scores.set == "drosophila-discs"]
        table = scores.pivot_table("dice", "set", "method")
        table.loc["mean of sets"] = table.mean()
        table.loc["mean of images"] = scores.groupby("method").dice.mean()
        table.loc["median of discs"] = disc_scores.groupby("method").dice.median()
        print(f"{title}\n{table.dropna(how='all').round(3).to_string()}\n", flush=True)


if __name__ == "__main__":
    print_dice_tables({"defaults": score_defaults, "coarsening": score_coarsening, "opencv": score_opencv})
