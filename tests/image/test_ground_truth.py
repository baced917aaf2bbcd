from statistics import mode

import numpy as np
import pytest

from napari_segjury._utils.errors import InputError
from napari_segjury.image.ground_truth import GroundTruth
from napari_segjury.image.label_image import LabelImage


@pytest.mark.parametrize("annotator_count", [2, 3, 4, 5])
@pytest.mark.parametrize("kind", ["instances", "classes"])
def test_consensus_matches_a_per_pixel_vote(annotator_count, kind):
    votes = np.random.default_rng(0).integers(0, 4, (annotator_count, 12, 12))
    consensus = GroundTruth(tuple(LabelImage(labels, kind) for labels in votes)).consensus
    expected = [
        mode(filter(None, pixel)) if 2 * np.count_nonzero(pixel) > annotator_count else 0
        for pixel in votes.reshape(annotator_count, -1).T
    ]
    assert consensus.kind == ("classes" if kind == "classes" else "binary")
    assert np.array_equal(
        consensus.labels.ravel(), expected if kind == "classes" else np.not_equal(expected, 0)
    )


def test_single_annotation_is_the_consensus():
    labels = np.arange(6).reshape(2, 3)
    consensus = GroundTruth((LabelImage(labels, "instances"),), labels > 1).consensus
    assert consensus.labels is labels
    assert (consensus.kind, consensus.region.sum()) == ("instances", 4)


def test_classes_are_matched_before_the_vote():
    full = LabelImage(np.array([[1, 2]]), "classes", class_names={1: "Stroma", 2: "Tumor"})
    partial = LabelImage(np.array([[0, 1]]), "classes", class_names={1: "Tumor"})
    consensus = GroundTruth((full, partial, partial)).consensus
    assert (consensus.labels.tolist(), consensus.class_names[2]) == ([[0, 2]], "Tumor")


def test_regions_are_intersected_and_metadata_is_shared():
    labels = np.arange(8).reshape(2, 2, 2)
    first = LabelImage(labels, "instances", labels > 1, spacing=(3, 2, 1))
    second = LabelImage(labels, "instances", labels < 6, axes="TYX")
    ground_truth = GroundTruth((first, second), labels != 3)
    assert labels[ground_truth.region].tolist() == [2, 4, 5]
    assert (ground_truth.axes, ground_truth.spacing) == ("TYX", (2, 1))


@pytest.mark.parametrize(
    ("shapes", "region", "message"),
    [
        ((), None, "at least one"),
        ([(2, 2), (2, 3)], None, "differ in shape"),
        ([(2, 2)], np.ones((1, 2), bool), "region"),
    ],
)
def test_inconsistent_input_raises(shapes, region, message):
    with pytest.raises(InputError, match=message):
        GroundTruth(tuple(LabelImage(np.zeros(shape, bool), "binary") for shape in shapes), region)
