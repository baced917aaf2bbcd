import base64
import io
import re

import matplotlib
import numpy as np
import pytest
from PIL import Image as Pillow

import napari_segjury as sj
from napari_segjury.evaluation.overlays import ERROR_COLORS, ERROR_OPACITIES, FALSE_NEGATIVE, FALSE_POSITIVE
from napari_segjury.studies.report import figures
from napari_segjury.studies.report.rendering import ReportGallery, render_report
from tests.studies.datasets import FAST_METHODS, make_disc_dataset

IMAGES, GROUND_TRUTHS = make_disc_dataset(2)
FLAT_IMAGE = np.zeros_like(IMAGES[0])
IMAGE_WITH_NAN = np.where(np.eye(48, 64, dtype=bool), np.nan, IMAGES[0])

ARGUMENTS_BY_EXPECTED_TEXT = {
    "There are too few images to tell": {
        "images": IMAGES[0],
        "truths": GROUND_TRUTHS[0],
        "methods": FAST_METHODS,
    },
    "There is no recipe": {"methods": [], "others": {"tool": GROUND_TRUTHS}},
    "No image: The image is flat": {"images": [FLAT_IMAGE, FLAT_IMAGE + 1]},
    "Inter-annotator agreement": {
        "truths": [[ground_truth, ground_truth[::-1]] for ground_truth in GROUND_TRUTHS]
    },
    "touching objects split": {"jury": "objects"},
    "wrong class": {"task": "classes", "methods": [], "others": {"tool": GROUND_TRUTHS[::-1]}},
    "channel 1": {
        "images": [np.stack([FLAT_IMAGE, image]) for image in IMAGES],
        "channel_axis": 0,
        "channel": 1,
    },
    "as a volume": {"images": [np.stack(IMAGES)], "truths": [np.stack(GROUND_TRUTHS)], "volume": True},
    "was the only method": {"images": [IMAGE_WITH_NAN, IMAGES[1]], "regions": [GROUND_TRUTHS[0] < 2, None]},
    "series of stacks": {"images": [IMAGES[0], IMAGES[1][None, None]]},
}


@pytest.mark.parametrize("expected_text", ARGUMENTS_BY_EXPECTED_TEXT)
def test_report_renders_for_each_study_type(expected_text):
    study = sj.study(
        **{"images": IMAGES, "truths": GROUND_TRUTHS, "methods": "IMJ_OTSU"}
        | ARGUMENTS_BY_EXPECTED_TEXT[expected_text]
    )
    html = render_report(study, dict.fromkeys(("ranking", "wins", "scores"), ""))
    text = re.sub(r'src="[^"]*"', "", html)
    assert expected_text in text
    assert not re.search(r"\bnan\b|\binf\b|\bNone\b", text)
    assert ("No image" in text) == ("flat" in expected_text)


def test_error_map_colors_false_positives_and_negatives():
    ground_truth, mask = np.zeros((2, 40, 40), bool)
    ground_truth[:, :20], mask[:20] = True, True
    study = sj.study(np.zeros((40, 40), np.uint8), ground_truth, methods=[], others={"tool": mask})
    [(_, items)] = ReportGallery(study).render_representative_images()
    rgb = np.asarray(Pillow.open(io.BytesIO(base64.b64decode(items[-1].data_uri.partition(",")[2]))), int)
    for kind, coordinates in {FALSE_POSITIVE: (100, -100), FALSE_NEGATIVE: (-100, 100)}.items():
        expected = ERROR_OPACITIES[kind] * np.array(list(bytes.fromhex(ERROR_COLORS[kind][1:])))
        np.testing.assert_allclose(rgb[coordinates], expected, atol=4)


def test_figures_ignore_rcparams_and_limit_dot_count(monkeypatch):
    study = sj.study(*make_disc_dataset(5), methods="IMJ_OTSU")
    default_figures = figures.draw_figures(study)
    with matplotlib.rc_context({"text.color": "white", "axes.facecolor": "black"}):
        assert figures.draw_figures(study) == default_figures
    monkeypatch.setattr(figures, "MAX_DOTS", 3)
    assert default_figures["scores"].count("<use") - figures.draw_figures(study)["scores"].count("<use") == 2
