import numpy as np
import pytest

from napari_segjury.fusion.instance_alignment import fuse_annotations
from napari_segjury.image.ground_truth import GroundTruth
from napari_segjury.image.label_image import LabelImage


def make_annotation(left_label, right_label, shift):
    """Return two touching rectangles."""
    labels = np.zeros((20, 40), np.uint8)
    labels[4:16, 4 + shift : 21 + shift], labels[4:16, 21 + shift : 34] = left_label, right_label
    return LabelImage(labels, "instances")


@pytest.mark.parametrize(
    ("label_pairs", "object_count"),
    [([(1, 2), (2, 1), (7, 3)], 2), ([(1, 1), (2, 1), (7, 3)], 2), ([(1, 2), (5, 5), (3, 3)], 1)],
)
def test_objects_are_separate_if_most_annotators_separated_them(label_pairs, object_count):
    ground_truth = GroundTruth(tuple(make_annotation(*pair, shift) for shift, pair in enumerate(label_pairs)))
    consensus = fuse_annotations(ground_truth)
    assert consensus.kind == "instances"
    assert len(np.unique(consensus.labels)) == 1 + object_count
    assert (consensus.labels[10, 10] != consensus.labels[10, 30]) == (object_count == 2)
    votes = sum(annotation.foreground.astype(int) for annotation in ground_truth.annotations)
    np.testing.assert_array_equal(consensus.foreground, votes >= 2)
