import json
from functools import cache

import numpy as np
import pytest

import napari_segjury as sj
from napari_segjury._utils.errors import InputError
from napari_segjury._utils.frozen_model import convert_validation_errors
from napari_segjury.image.image import Image, as_image
from napari_segjury.image.label_image import LabelImage
from napari_segjury.learning import encoders, normalization, training_set
from napari_segjury.learning.dataset import TrainingExample
from napari_segjury.learning.fitting import fit_learners
from napari_segjury.learning.multiclass_classifier import MulticlassClassifier
from tests.learning.datasets import make_class_sample, predict_mask, require_weights
from tests.shared import compute_dice

CLASS_NAMES = {300: "matrix", 7: "core"}


def make_class_example(pixels, labels, region=None, class_names=CLASS_NAMES):
    return TrainingExample(as_image(pixels), LabelImage(labels, "classes", region, class_names=class_names))


def fit_classes(examples, key="PIXEL", **options):
    return fit_learners(examples, [key], task="classes", **options)[key]


def compute_min_dice(expected, labels):
    return min(compute_dice(expected == value, labels == value) for value in np.union1d(expected, labels))


@cache
def get_class_result(key):
    if key == "DINO":
        require_weights()
    return fit_classes([make_class_example(*make_class_sample(seed)) for seed in range(3)], key)


@pytest.mark.parametrize("key", ["PIXEL", "DINO"])
def test_classes_keep_their_values_and_names_in_a_version_2_recipe(key, tmp_path):
    result, (pixels, expected) = get_class_result(key), make_class_sample(10)
    prediction = result.model.predict(as_image(pixels))
    assert compute_min_dice(expected, prediction.labels) > 0.88
    for labels in (prediction, *result.held_out_labels):
        assert (labels.kind, labels.class_names) == ("classes", CLASS_NAMES)
    for seed, held_out in enumerate(result.held_out_labels):
        assert compute_min_dice(make_class_sample(seed)[1], held_out.labels) > 0.85
    sj.Recipe.from_images(result.model, [as_image(pixels)], task="classes").save(tmp_path / "recipe.json")
    assert json.loads((tmp_path / "recipe.json").read_text())["version"] == 2
    recipe = sj.Recipe.load(tmp_path / "recipe.json")
    assert (recipe.step.key, recipe.step.class_table.names) == (key, CLASS_NAMES)
    np.testing.assert_array_equal(recipe.apply(pixels), prediction.labels)


def test_embeddings_are_computed_once_for_all_classes(monkeypatch):
    model, shapes = get_class_result("DINO").model, []
    encode_image = encoders.DinoEncoder.encode_image

    def record_shape(encoder, rgb):
        shapes.append(rgb.shape)
        return encode_image(encoder, rgb)

    monkeypatch.setattr(encoders.DinoEncoder, "encode_image", record_shape)
    predict_mask(model, make_class_sample(10)[0])
    assert len(shapes) == 1


def test_final_model_does_not_depend_on_cross_validation():
    examples = [make_class_example(*make_class_sample(seed)) for seed in range(3)]
    result = fit_classes(examples, cross_validate=False)
    assert (result.model, result.held_out_labels) == (get_class_result("PIXEL").model, ())


def test_stack_keeps_its_axes_and_non_finite_pixels_are_zero():
    model = get_class_result("PIXEL").model
    planes = np.array([make_class_sample(seed)[0] for seed in (10, 11)])
    prediction = model.predict(Image(planes, spacing=(0.5, 0.5), axes="TYX"))
    assert (prediction.axes, prediction.spacing) == ("TYX", (0.5, 0.5))
    np.testing.assert_array_equal(prediction.labels, [predict_mask(model, plane) for plane in planes])
    assert not predict_mask(model, np.full((8, 8), np.nan)).any()


def test_scribbles_on_one_image_are_enough():
    pixels, labels = make_class_sample(0, (96, 96), count=5)
    scribbles = np.zeros(labels.shape, bool)
    scribbles[4::8] = True
    result = fit_classes([make_class_example(pixels, np.where(scribbles, labels, 99), scribbles)])
    assert "parts of the annotated image" in result.note
    assert compute_min_dice(labels, predict_mask(result.model, pixels)) > 0.85
    assert not result.held_out_labels[0].labels[~scribbles].any()


def test_class_of_one_image_is_learned_and_unannotated_class_is_reported():
    samples = [make_class_sample(seed) for seed in range(3)]
    samples[0][0][:16, :40], samples[0][1][:16, :40] = 250, 9
    class_names = CLASS_NAMES | {9: "fold", 11: "vessel"}
    result = fit_classes([make_class_example(*sample, class_names=class_names) for sample in samples])
    assert "Only one fold has the class fold:" in result.note
    assert "cannot predict vessel" in result.note
    assert not (result.held_out_labels[0].labels == 9).any()
    pixels, expected = make_class_sample(10)
    pixels[-16:, -40:], expected[-16:, -40:] = 250, 9
    assert compute_min_dice(expected, predict_mask(result.model, pixels)) > 0.8


def test_two_classes_without_label_zero_share_one_classifier():
    samples = [make_class_sample(seed, values=(2, 5, 5)) for seed in range(3)]
    model = fit_classes([make_class_example(*sample, class_names={}) for sample in samples[:2]]).model
    assert len(model.ensembles) == 1
    assert compute_min_dice(samples[2][1], predict_mask(model, samples[2][0])) > 0.9


def test_classes_are_matched_by_name_across_examples():
    examples = [
        make_class_example(*make_class_sample(0, values=(0, 1, 2)), class_names={1: "ring", 2: "core"}),
        make_class_example(*make_class_sample(1, values=(0, 2, 1)), class_names={2: "ring", 1: "core"}),
    ]
    pixels, expected = make_class_sample(10, values=(0, 1, 2))
    assert compute_min_dice(expected, predict_mask(fit_classes(examples).model, pixels)) > 0.85


@pytest.mark.parametrize(
    ("labels", "region", "message"),
    [
        (np.full((64, 80), 7), None, "only the class core"),
        (np.arange(64 * 80).reshape(64, 80), None, "at most 64 classes"),
        (np.zeros((64, 80), int), np.zeros((64, 80), bool), "Nothing is annotated"),
    ],
)
def test_unusable_ground_truth_is_a_failure(labels, region, message):
    assert message in fit_classes([make_class_example(make_class_sample(0)[0], labels, region)]).failure


def test_large_plane_is_trained_and_predicted_in_tiles(monkeypatch):
    monkeypatch.setattr(normalization, "_MAX_UNTILED_PIXELS", 10_000)
    monkeypatch.setattr(normalization, "_TILE_SIZE", 320)
    pixels, labels = make_class_sample(0, (48, 600), count=14)
    result = fit_classes([make_class_example(pixels, labels)])
    assert compute_min_dice(labels, result.held_out_labels[0].labels) > 0.85
    assert compute_min_dice(labels[::-1], predict_mask(result.model, pixels[::-1])) > 0.85


def test_downsampled_model_predicts_at_full_size(monkeypatch):
    monkeypatch.setattr(training_set, "_MIN_WORKING_AREA", 4000)
    monkeypatch.setattr(training_set, "_TARGET_THICKNESS", 4)
    pixels, labels = (np.kron(array, np.ones((2, 2), array.dtype))[1:] for array in make_class_sample(0))
    model = fit_classes([make_class_example(pixels, labels)], cross_validate=False).model
    assert model.normalization.scale == 2
    assert compute_min_dice(labels, predict_mask(model, pixels)) > 0.88


@pytest.mark.parametrize("field", ["coarse_stages", "ensembles"])
def test_model_with_a_missing_classifier_is_rejected_on_loading(field):
    document = json.loads(get_class_result("PIXEL").model.model_dump_json())
    document[field].pop()
    with pytest.raises(InputError, match="do not match its 3 classes"), convert_validation_errors():
        MulticlassClassifier.model_validate(document)
