import numpy as np
import pytest

from napari_segjury.batch.slides.objects import BorderLabels, stitch_labels
from napari_segjury.image.tiling import PixelWindow


@pytest.mark.parametrize(
    ("upper_row", "lower_row", "expected_count"),
    [
        ("1111222200", "1111122220", 2),  # the blocks disagree about one pixel between two objects
        ("1100110000", "1100220000", 1),  # the arms of one object
        ("1111000000", "0001111000", 2),
        ("1111000000", "0000000000", 1),
    ],
)
def test_labels_merge_only_if_their_runs_mostly_coincide(upper_row, lower_row, expected_count):
    borders = {}
    for top, row in enumerate((upper_row, lower_row)):
        labels = np.array([list(map(int, row))])
        borders[PixelWindow(top, 0, top + 1, 10)] = BorderLabels.from_labels(labels, labels.max())
    assert stitch_labels(borders).object_count == expected_count
