"""The display format of scores."""

import math

import pytest

from napari_segjury.metrics.spec import format_score


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.91249, "0.912"),
        (-1, "-1.000"),
        (12.34, "12.3"),
        (1234.4, "1,234"),
        (math.nan, "–"),
        (math.inf, "∞"),
    ],
)
def test_decimals_decrease_with_magnitude(value, expected):
    assert format_score(value) == expected
