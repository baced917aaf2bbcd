"""The two classes of a built-in method, and the choice of which one is the foreground."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

import cv2
import numpy as np

from .._utils.types import Mask
from ..image.preprocessed_image import PreprocessedImage
from ..options import CleanupMode, Polarity
from .postprocessing import apply_cleanup


@dataclass(frozen=True, eq=False)
class BinarySplitResult:
    """Two classes before polarity and cleanup, which can change without running the method again.

    Attributes
    ----------
    bright_mask
        The class with the higher mean gray value.
    auto_selects_bright
        Whether the polarity "auto" selects the bright class: one value per independently segmented plane or
        volume, so 0-dimensional for a single one.
    valid_mask
        The pixels that have a class, or None if all do.
    threshold
        The threshold, if there is a single one.
    """

    bright_mask: Mask
    auto_selects_bright: Mask
    valid_mask: Mask | None = None
    threshold: float | None = None

    @property
    def auto_polarity(self) -> Literal["bright", "dark"]:
        """The class that "auto" selects in most planes."""
        bright_count = np.count_nonzero(self.auto_selects_bright)
        return "bright" if 2 * bright_count >= self.auto_selects_bright.size else "dark"

    def compute_mask(
        self,
        foreground: Polarity = "auto",
        cleanup: CleanupMode = "light",
        scale: float = 1.0,
        *,
        in_place: bool = False,
    ) -> Mask:
        """Return the class ``foreground`` after ``cleanup`` at ``scale``.

        The result is a new array, or with ``in_place`` it overwrites `bright_mask`, which must be contiguous.
        """
        mask = self.bright_mask if in_place else np.empty(self.bright_mask.shape, bool)
        for index in product(*map(range, self.auto_selects_bright.shape)):
            is_bright = (
                bool(self.auto_selects_bright[index]) if foreground == "auto" else foreground == "bright"
            )
            if self.valid_mask is None:
                apply_cleanup(
                    self.bright_mask[index], cleanup, scale, inverted=not is_bright, out=mask[index]
                )
            else:
                class_mask = (self.bright_mask[index] == is_bright) & self.valid_mask[index]
                apply_cleanup(class_mask, cleanup, scale, out=mask[index])
        if self.valid_mask is not None:
            mask &= self.valid_mask
        return mask


def is_background_class(image: PreprocessedImage, class_mask: Mask) -> bool:
    """Return whether ``class_mask`` covers most of the border, or on a tie most of the image."""
    border_values = image.select_border_values(class_mask)
    margin = 2 * np.count_nonzero(border_values) - border_values.size
    if margin == 0:
        values = image.select_valid_values(class_mask)
        margin = 2 * np.count_nonzero(values) - values.size
    return bool(margin > 0)


def is_bright_class(image: PreprocessedImage, class_mask: Mask) -> bool:
    """Return whether the mean gray value in ``class_mask`` is at least that of the image."""
    gray_values = image.select_valid_values(image.gray8)[None]
    selection = image.select_valid_values(class_mask).view(np.uint8)[None]
    return bool(cv2.mean(gray_values, selection)[0] >= cv2.mean(gray_values)[0])


def fit_polarity(
    split: BinarySplitResult, ground_truth: Mask, region: Mask | None = None
) -> Literal["bright", "dark"]:
    """Return the class that correlates with ``ground_truth`` in ``region``, or else the automatic one."""
    bright_mask = split.bright_mask
    if region is not None:
        bright_mask, ground_truth = bright_mask[region], ground_truth[region]
    intersection, bright_count, true_count = (
        int(np.count_nonzero(mask))
        for mask in (np.logical_and(bright_mask, ground_truth), bright_mask, ground_truth)
    )
    covariance = intersection * ground_truth.size - bright_count * true_count
    return split.auto_polarity if covariance == 0 else "bright" if covariance > 0 else "dark"
