"""Synthetic tissue sections with the artifacts of real slides."""

import cv2
import numpy as np

from napari_segjury.samples.synthetic import make_sample

DIFFICULTIES = ("pale", "pens", "black padding", "white padding")
PEN_COLORS = ((40, 140, 105), (35, 70, 175), (205, 25, 35), (25, 25, 28))


def make_difficult_slide(difficulty, seed=0):
    """Return the pixels, and the mask of the tissue that no pen mark or padding occludes."""
    image, ground_truth = make_sample("tissue", seed=seed + DIFFICULTIES.index(difficulty))
    pixels, occluded = image.pixels.astype(np.float32), np.zeros(ground_truth.shape, bool)
    if difficulty == "pale":
        pixels = 240 - (240 - pixels) / 3
    elif difficulty == "pens":
        for quarter, color in enumerate(PEN_COLORS):
            pen_mark = np.zeros(ground_truth.shape, np.float32)
            cv2.ellipse(pen_mark, (256, 192), (225, 165), 0, 90 * quarter + 10, 90 * quarter + 75, 1, 14)
            pixels *= (np.array(color) / 255) ** cv2.GaussianBlur(pen_mark, (0, 0), 1.5)[..., None]
            occluded |= pen_mark > 0
    else:
        occluded[:60, :170] = occluded[-45:, 300:] = occluded[:, :30] = occluded[:120, -64:] = True
        pixels[occluded] = 0 if difficulty == "black padding" else 255
    return np.rint(pixels).astype(np.uint8), ground_truth & ~occluded
