"""The first mask of `rank_without_truth`: `python -m tests.benchmarks.unsupervised_ranking DIRECTORY`.

Each subdirectory of DIRECTORY that contains `images/` and `masks/` is a dataset. The images before its last
are tested; of a single volume, the middle plane.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import napari_segjury as sj
from napari_segjury.studies.pairing import pair_directories


def score_image(pair):
    image = sj.read_image(pair.image)
    ground_truth = np.asarray(sj.read_labels(pair.mask, like=image, fit="crop")) != 0
    if ground_truth.ndim == 3:
        index = (len(ground_truth) // 2,)
        image, ground_truth = image.get_subimage(index), ground_truth[index]
    masks = sj.segment_all(image, methods="all")
    default_masks = {name: mask for name, mask in masks.items() if name in sj.METHODS}
    scores = sj.compare(ground_truth, masks, indices=["DC", "MCC"]).fillna(0)
    default_name, name = (sj.rank_without_truth(image, subset).index[0] for subset in (default_masks, masks))
    return {
        "Otsu": scores.loc["IMJ_OTSU", "DC"],
        "First": scores.loc[default_name, "DC"],
        "First of all": scores.loc[name, "DC"],
        "Its MCC": scores.loc[name, "MCC"],
        "Best": scores["DC"].max(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--images", type=int, default=3, help="the number of images per dataset")
    parser.add_argument("--skip", nargs="+", default=[], metavar="DATASET")
    parser.add_argument("--match", nargs=2, action="append", default=[], metavar=("DATASET", "PATTERN"))
    arguments = parser.parse_args()
    rows = {}
    for directory in sorted(path.parent for path in arguments.directory.glob("*/masks")):
        if directory.name not in arguments.skip:
            pattern = dict(arguments.match).get(directory.name)
            pairs = pair_directories(directory / "images", directory / "masks", match=pattern).pairs
            rows[directory.name] = pd.DataFrame(
                map(score_image, pairs[-1 - arguments.images : -1] or pairs)
            ).mean()
    table = pd.DataFrame(rows).T
    table.loc["Mean"] = table.mean()
    print(table.round(3).to_string())


if __name__ == "__main__":
    main()
