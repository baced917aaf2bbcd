import numpy as np
import pytest

from napari_segjury.learning.unet.objects import (
    FLOW_X,
    FLOW_Y,
    ObjectDecoding,
    compute_object_targets,
    decode_objects,
    split_into_components,
)
from tests.learning.unet.cells import compute_object_f1, make_cells

DECODING = ObjectDecoding(typical_area=100)


def make_ideal_prediction(labels):
    values = np.dstack([labels == 0, labels > 0, compute_object_targets(split_into_components(labels))])
    height, width = labels.shape
    return values.reshape(height // 2, 2, width // 2, 2, -1).mean(axis=(1, 3), dtype=np.float32)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("zoom", [1, 3])
def test_decoding_inverts_the_targets(seed, zoom):
    labels = make_cells(seed)[1]
    expected = np.kron(labels, np.ones((zoom, zoom), int))
    decoded = decode_objects(make_ideal_prediction(labels), DECODING, 2 * zoom, expected.shape)
    assert compute_object_f1(expected, decoded) == 1
    assert np.mean((decoded > 0) == (expected > 0)) > 0.96


def test_curved_object_stays_whole():
    radii = np.hypot(*np.indices((80, 80)) - 40)
    labels = ((abs(radii - 28) < 5) & (np.arange(80) < 60)).astype(int)
    assert (
        compute_object_f1(labels, decode_objects(make_ideal_prediction(labels), DECODING, 2, (80, 80))) == 1
    )


def test_objects_that_are_small_or_have_weak_flows_are_dropped():
    labels = np.zeros((32, 96), int)
    labels[4:28, 4:28], labels[4:28, 40:64], labels[10:16, 80:86] = 1, 2, 3
    prediction = make_ideal_prediction(labels)
    prediction[:, 16:36, [FLOW_Y, FLOW_X]] *= 0.3
    assert compute_object_f1(labels == 1, decode_objects(prediction, DECODING, 2, labels.shape)) == 1
    unfiltered = DECODING.replace(min_flow=0, min_area_fraction=0)
    assert compute_object_f1(labels, decode_objects(prediction, unfiltered, 2, labels.shape)) == 1


@pytest.mark.parametrize(("has_boundary", "expected_count"), [(True, 2), (False, 1)])
def test_touching_objects_merge_only_without_a_boundary(has_boundary, expected_count):
    labels = np.pad(np.repeat([[1, 2]], 20, axis=0).repeat(20, axis=1), 4)
    prediction = make_ideal_prediction(labels)
    prediction[..., -1] *= has_boundary
    decoding = DECODING.replace(max_merged_boundary=0.3)
    assert decode_objects(prediction, decoding, 2, labels.shape).max() == expected_count
