import numpy as np

from napari_segjury.image.label_image import LabelImage
from napari_segjury.studies.cache import encode_labels
from napari_segjury.studies.stages.predictions import (
    CachedMaskRef,
    FoldPrediction,
    TaskConversion,
    build_labels,
)


def test_instances_from_different_folds_stay_entire_and_distinct():
    # The middle object crosses the edge between the folds, and both predictions use the label 1.
    left = np.array([[1, 1, 0, 2, 2, 2, 0, 0, 0, 3]])
    right = np.array([[0, 5, 0, 4, 4, 4, 0, 1, 1, 0]])
    records = {
        "left": encode_labels(LabelImage(left, "instances")),
        "right": encode_labels(LabelImage(right, "instances")),
    }
    conversion = TaskConversion("instances", splitting=None, as_volume=False)
    spec = tuple(FoldPrediction((CachedMaskRef(key),), conversion) for key in records)
    labels = build_labels(spec, records, [np.s_[:, :5], np.s_[:, 5:]])
    assert labels.labels.tolist() == [[1, 1, 0, 2, 2, 2, 0, 3, 3, 0]]
