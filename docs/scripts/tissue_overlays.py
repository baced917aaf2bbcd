"""Render the tissue preset's masks on synthetic slides: `python -m docs.scripts.tissue_overlays`."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import napari_segjury as sj
from tests.recipe.difficult_slides import DIFFICULTIES, make_difficult_slide

OUTPUT_PATH = Path(__file__).parents[1] / "images" / "tissue-preset.jpg"


def draw_contours(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(pixels.copy(), contours, -1, (255, 170, 0), 2)


def main() -> None:
    preset = sj.Recipe.load("tissue")
    panels = [
        draw_contours(pixels, preset.apply(pixels)) for pixels, _ in map(make_difficult_slide, DIFFICULTIES)
    ]
    OUTPUT_PATH.parent.mkdir(exist_ok=True)
    Image.fromarray(np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])])).save(OUTPUT_PATH, quality=85)


if __name__ == "__main__":
    main()
