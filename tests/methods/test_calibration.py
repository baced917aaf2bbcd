from dataclasses import replace

import numpy as np
import pytest

from napari_segjury.methods.settings import MethodSettings
from napari_segjury.samples.synthetic import make_sample

CASES = [
    ("IMJ_OTSU", {}),
    ("HT_INTER", {"channel": "eosin"}),
    ("TNC", {"channel": ("red", "green")}),
    ("KM_LAB", {}),
    ("KM_GRAY", {"clusters": 3}),
]


def make_tissue_image(seed=0, dtype=np.uint16):
    image = make_sample("tissue", shape=(90, 120), seed=seed)[0]
    return replace(image, pixels=image.pixels.astype(dtype) * (16 if dtype == np.uint16 else 1))


@pytest.mark.parametrize(("key", "options"), [*CASES, ("IMJ_LI", {"flatten": 40, "smooth": 1})])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_calibrated_settings_reproduce_mask(key, options, dtype):
    image, settings = make_tissue_image(dtype=dtype), MethodSettings.from_options(key, **options)
    calibrated = MethodSettings.model_validate_json(settings.calibrate([image]).model_dump_json())
    assert (calibrated.predict(image).labels == settings.predict(image).labels).all()


@pytest.mark.parametrize(("key", "options"), CASES)
def test_calibrated_mask_of_crop_equals_crop_of_mask(key, options):
    calibrated = MethodSettings.from_options(key, cleanup="none", **options).calibrate(
        [make_tissue_image(0), make_tissue_image(1)]
    )
    image = make_tissue_image(2)
    full_mask = calibrated.predict(image).labels
    assert 0.1 < full_mask.mean() < 0.6
    for window in (np.s_[:6, 40:70], np.s_[30:60, 40:80]):
        assert (
            calibrated.predict(replace(image, pixels=image.pixels[window])).labels == full_mask[window]
        ).all()
    assert full_mask[:6, 40:70].mean() < 0.1


def test_method_without_threshold_or_centers_cannot_be_calibrated():
    with pytest.raises(ValueError, match="cannot be frozen"):
        MethodSettings.from_options("RG_10").calibrate([make_tissue_image()])
