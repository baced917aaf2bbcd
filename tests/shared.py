"""Paths of the optional reference data beside the checkout, and helpers that several test packages use."""

from pathlib import Path

import numpy as np
import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
DATA = SHARED / "data"
REFERENCE_VALUES = Path(__file__).parent / "reference"

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the public image sets are not in ../shared/data")

MICROSCOPY_SETS = (
    "bbbc010-worms",
    "coelho-nih3t3",
    "coelho-u2os",
    "drosophila-discs",
    "dsb2018-nuclei",
    "emds5-microorganisms",
    "emps-particles",
    "isbi2012-em",
    "langerhans-islets",
    "monuseg-he-nuclei",
    "wbc-smears",
)


def compute_dice(ground_truth, mask):
    """Return the Dice coefficient of two boolean masks (1 if both are empty), without the package."""
    total_area = np.count_nonzero(ground_truth) + np.count_nonzero(mask)
    return 2 * np.count_nonzero(ground_truth & mask) / total_area if total_area else 1.0
