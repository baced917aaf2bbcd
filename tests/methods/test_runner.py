import numpy as np

import napari_segjury as sj
from napari_segjury.methods.runner import map_steps, run_steps
from napari_segjury.methods.settings import build_method_settings

IMAGE = sj.make_sample("nuclei", shape=(48, 64))[0]


def test_run_steps_yields_labels_or_failure_of_every_step():
    steps = build_method_settings(["IMJ_MEAN", "HT_MEAN", "RG_25", "KM_RGB"], {})
    results = {result.name: result for result in run_steps(IMAGE, steps)}
    assert {name: result.step for name, result in results.items()} == steps
    assert "needs a colour image" in results.pop("KM_RGB").failure
    for key, result in results.items():
        np.testing.assert_array_equal(result.labels.labels, sj.segment(IMAGE, key))
        assert result.polarity == "bright"


def test_map_steps_transforms_equal_results_once():
    fixed = build_method_settings(["FIXED"], {"level": 80})["FIXED"]
    steps = {"first": fixed, "equal": fixed.replace(), "inverted": fixed.replace(foreground="dark")}
    progress_calls = []
    names = map_steps(
        IMAGE, steps, lambda result: result.name, progress=lambda *counts: progress_calls.append(counts)
    )
    assert names == {"first": "first", "equal": "first", "inverted": "inverted"}
    assert progress_calls[-1] == (3, 3)
