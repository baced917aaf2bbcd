import subprocess
import sys

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import napari_segjury as sj
from napari_segjury.image.ground_truth import GroundTruth
from napari_segjury.image.image import Image
from napari_segjury.image.label_image import LabelImage
from napari_segjury.learning import fitting
from napari_segjury.methods.registry import clear_plugins
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.workbench import messages
from napari_segjury.workbench.exports import build_recipe, generate_script
from napari_segjury.workbench.image_source import WorkingImage
from napari_segjury.workbench.jobs import JobManager
from napari_segjury.workbench.ranking import EvaluationOptions, Reference
from napari_segjury.workbench.store import ResultStore

IMAGE, GROUND_TRUTH = sj.make_sample("nuclei", shape=(96, 128))


def make_source(key="a", image=IMAGE, **fields):
    return WorkingImage(
        name=key,
        key=key,
        spatial_shape=image.spatial_shape,
        read_image=lambda: image,
        axes=image.axes,
        **fields,
    )


def make_store(source):
    store = ResultStore(JobManager())
    store.jobs.failed.connect(lambda message: pytest.fail(message))
    store.set_source(source)
    return store


def set_ground_truth(store, *annotations, kind="binary", **options):
    reference = Reference(
        name="ground truth",
        ground_truth=GroundTruth(tuple(LabelImage(labels.astype(np.uint8), kind) for labels in annotations)),
        source=store.source,
        options=EvaluationOptions(**options),
    )
    store.set_ground_truth(lambda: reference)


@pytest.fixture
def store():
    store = make_store(make_source())
    store.run_methods("thresholds", {})
    store.jobs.wait_until_idle()
    return store


@pytest.fixture
def plugin_keys():
    def label_objects(pixels, threshold):
        return ndimage.label(pixels > threshold)[0]

    thresholds = {f"MINE_{threshold}": threshold for threshold in (60, 70, 80)}
    for key, threshold in thresholds.items():
        sj.register_method(key, lambda pixels, t=threshold: label_objects(pixels, t), task="instances")
    yield list(thresholds)
    clear_plugins()


def test_workbench_imports_neither_napari_nor_qt():
    code = (
        "import sys, napari_segjury.workbench.messages; "
        "sys.exit(any(name in sys.modules for name in ('napari', 'qtpy')))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_latest_ground_truth_applies_and_removing_it_restores_the_unsupervised_ranking(store):
    unsupervised_ranks = dict(store.ranking.ranks)
    expected = sj.rank_without_truth(IMAGE, sj.segment_all(IMAGE, methods="thresholds"))
    assert unsupervised_ranks == expected["rank"].to_dict()
    set_ground_truth(store, GROUND_TRUTH)
    set_ground_truth(store, ~GROUND_TRUTH)
    store.jobs.wait_until_idle()
    assert store.ranking.basis == "ground_truth"
    assert store.results["IMJ_OTSU"].foreground == "dark"
    store.set_ground_truth(None)
    store.jobs.wait_until_idle()
    assert (store.ranking.basis, store.ranking.ranks) == ("unsupervised", unsupervised_ranks)


@pytest.mark.parametrize("calibrated", [False, True])
def test_recipe_reproduces_the_scored_labels_with_the_fitted_polarity(store, calibrated):
    set_ground_truth(store, ~GROUND_TRUTH, task="instances")
    store.jobs.wait_until_idle()
    store.fuse_results(None)
    store.jobs.wait_until_idle()
    for result in (store.results["IMJ_LI"], store.results["VOTE"]):
        recipe = build_recipe(result, store.converter, store.reference, calibrated=calibrated)
        assert np.array_equal(recipe.apply(IMAGE), store.reference.get_scored_labels(result))


def test_pending_result_is_discarded_when_the_image_changes(store):
    store.run_method(MethodSettings.from_options("RG_10"))
    store.set_source(make_source("b"))
    store.jobs.wait_until_idle()
    assert not store.results
    store.set_source(make_source())
    store.jobs.wait_until_idle()
    assert len(store.ranking.results) == 28


def test_status_reports_a_poor_best_score_and_an_empty_ground_truth(store):
    set_ground_truth(store, GROUND_TRUTH[::-1, ::-1])
    store.jobs.wait_until_idle()
    assert "poor match. Try “Flatten background”" in messages.get_status_hint(store)
    set_ground_truth(store, np.zeros_like(GROUND_TRUTH))
    store.jobs.wait_until_idle()
    assert "marks no object" in messages.get_status_hint(store)
    assert messages.describe_best_result(store).startswith("Best guess")


def test_objects_of_a_class_coded_ground_truth_are_its_connected_components():
    classes = np.zeros((20, 40), np.uint8)
    classes[5:10, 2:8] = classes[5:10, 12:18] = 1
    classes[5:10, 25:31] = 2
    store = make_store(make_source(image=Image(classes)))
    set_ground_truth(store, classes, kind="classes", ranking_metrics="objects")
    store.set_layers({"mask": lambda: LabelImage(classes != 0, "binary")})
    store.jobs.wait_until_idle()
    assert messages.format_primary_score(store.ranking, "mask") == "Object F1 1.000"


def test_objects_of_a_time_series_are_split_and_scored_per_frame():
    mask = np.zeros((3, 20, 30), bool)
    mask[:, 5:12, 5:12] = True
    store = make_store(make_source(image=Image(mask * np.uint8(200), axes="TYX")))
    set_ground_truth(store, mask, task="instances")
    store.run_method(MethodSettings.from_options("FIXED", level=100))
    store.jobs.wait_until_idle()
    result = store.selected_result
    labels = store.converter.get_labels(result)
    assert (labels.axes, labels.labels.max()) == ("TYX", 3)
    assert store.ranking.scores[result.name].values["OBJECT_F1"] == 1


def test_watershed_of_a_trained_result_is_not_fitted_to_the_scored_fold():
    mask = np.tile(np.pad(np.ones((12, 12), bool), 9), (1, 8))
    prediction = mask.copy()
    prediction[:8, :8] = True  # only the first fold shows that small objects are false
    store = make_store(make_source(image=Image(prediction * np.uint8(200))))
    set_ground_truth(store, mask, task="instances")
    store.run_method(MethodSettings.from_options("FIXED", level=100))
    store.jobs.wait_until_idle()
    result = store.selected_result
    trained_result = result.replace_held_out(LabelImage(prediction, "binary"))
    assert store.reference.score_result(result).values["OBJECT_F1"] == 1
    assert store.reference.score_result(trained_result).values["OBJECT_F1"] == 16 / 17
    assert store.converter.get_labels(trained_result).labels.max() == 8


def test_models_are_trained_on_the_majority_of_the_annotators(store, monkeypatch):
    annotations = [np.roll(GROUND_TRUTH, shift, axis=1) for shift in (4, 0, -2)]
    training_examples = []
    monkeypatch.setattr(
        fitting, "fit_learners", lambda examples, *_, **__: training_examples.extend(examples) or {}
    )
    set_ground_truth(store, *annotations)
    store.jobs.wait_until_idle()
    store.train_models(["PIXEL"])
    store.jobs.wait_until_idle()
    (example,) = training_examples
    assert np.array_equal(example.ground_truth.foreground, np.sum(annotations, axis=0) >= 2)


def test_registered_methods_are_ranked_fused_and_saved(plugin_keys, tmp_path):
    expected = ndimage.label(IMAGE.pixels > 70)[0]
    store = make_store(make_source())
    set_ground_truth(store, expected, kind="instances", ranking_metrics="objects", split_instances=True)
    store.run_methods(["plugins", "IMJ_MEAN"], {})
    store.jobs.wait_until_idle()
    assert store.ranking.ranks.keys() == {*plugin_keys, "IMJ_MEAN"}
    assert store.ranking.get_primary_score("MINE_70") == 1
    assert np.array_equal(store.results["MINE_70"].mask_or_labels, expected)

    store.fuse_results(lambda: [store.results[key] for key in plugin_keys])
    store.jobs.wait_until_idle()
    assert store.results["VOTE"].labels.kind == "instances"
    for result in (store.results["MINE_70"], store.results["VOTE"]):
        build_recipe(result, store.converter, store.reference).save(tmp_path / "recipe.json")
        assert np.array_equal(sj.Recipe.load(tmp_path / "recipe.json").apply(IMAGE), result.mask_or_labels)


@pytest.mark.parametrize("split_instances", [False, True])
def test_generated_script_reproduces_the_scores(plugin_keys, tmp_path, split_instances):
    tifffile.imwrite(tmp_path / "image.tif", IMAGE.pixels)
    sj.write_mask(GROUND_TRUTH.astype(np.uint8), tmp_path / "mask.tif")
    store = make_store(make_source(path=tmp_path / "image.tif"))
    set_ground_truth(store, GROUND_TRUTH, ranking_metrics="objects", split_instances=split_instances)
    store.run_methods(["IMJ_LI", "IMJ_MEAN", plugin_keys[0]], {"smooth": 1.0})
    store.jobs.wait_until_idle()
    namespace = {}
    exec(
        generate_script(store.source, store.ranking, store.selected_result, tmp_path / "mask.tif"), namespace
    )
    scores = namespace["scores"]
    assert len(scores) == 3
    assert np.array_equal(scores, store.ranking.score_table.loc[scores.index, scores.columns], equal_nan=True)
