from threading import Event

import numpy as np
import pytest
from scipy import ndimage

from napari_segjury._utils.errors import InputError
from napari_segjury._utils.parallel import Cancelled, cancellation_scope
from napari_segjury.image.image import Image, as_image
from napari_segjury.learning.pretrained_weights import WEIGHTS_DIRECTORY_VARIABLE
from napari_segjury.learning.unet import fitting, training
from tests.learning.datasets import require_weights
from tests.learning.unet.cells import compute_object_f1, fit_unet, get_instance_result, make_cells
from tests.shared import compute_dice

SAMPLES = [make_cells(seed) for seed in range(2)]
PIXELS, LABELS = make_cells(12)


@pytest.fixture
def few_steps(monkeypatch):
    monkeypatch.setattr(fitting, "_STEP_COUNT", 4)


def test_touching_cells_are_separated_in_unseen_and_held_out_images():
    result = get_instance_result()
    prediction = result.model.predict(as_image(PIXELS))
    assert compute_object_f1(LABELS, ndimage.label(LABELS)[0]) < 0.5
    assert prediction.kind == "instances"
    assert compute_object_f1(LABELS, prediction.labels) > 0.8
    for (_, labels), held_out in zip(SAMPLES, result.held_out_labels, strict=True):
        assert compute_object_f1(labels, held_out.labels) > 0.7


def test_classes_keep_their_values_and_one_image_may_have_a_class_of_its_own():
    def make_classes(pixels, labels, has_rare_class):
        pixels, classes = pixels.copy(), np.where(labels, 300, 7)
        if has_rare_class:
            pixels[20:60, 20:60], classes[20:60, 20:60] = 200 * (np.arange(40) // 2 % 2), 9
        return pixels, classes

    names = {7: "stroma", 9: "fibre", 300: "cell", 301: "necrosis"}
    samples = [make_classes(*SAMPLES[0], True), make_classes(*SAMPLES[1], False)]
    result = fit_unet(samples, "classes", class_names=names)
    pixels, classes = make_classes(PIXELS, LABELS, True)
    prediction = result.model.predict(as_image(pixels))
    assert (prediction.kind, prediction.class_names) == ("classes", names)
    for value in (7, 9, 300):
        assert compute_dice(classes == value, prediction.labels == value) > 0.8
    assert 9 not in result.held_out_labels[0].labels
    assert "cannot predict necrosis" in result.note


def test_region_of_one_image_with_many_channels_is_enough():
    def add_noise_channels(pixels):
        channels = np.random.default_rng(pixels.sum()).integers(256, size=(*pixels.shape, 6), dtype=np.uint8)
        channels[..., 4] = pixels
        return Image(channels, tuple("abcdef"))

    region = np.zeros(LABELS.shape, bool)
    region[:, :64] = True
    result = fit_unet([(add_noise_channels(PIXELS), (LABELS > 0) == region)], "binary", region)
    held_out = result.held_out_labels[0].labels
    assert not held_out[~region].any()
    assert compute_dice(LABELS[region] > 0, held_out[region]) > 0.85
    pixels, labels = SAMPLES[0]
    assert compute_dice(labels > 0, result.model.predict(add_noise_channels(pixels)).labels) > 0.85
    assert np.argmax(result.model.network_input.rgb_weights, axis=1).tolist() == [4, 4, 4]
    with pytest.raises(InputError, match="trained on 6 channels"):
        result.model.predict(Image(np.dstack([pixels] * 2), ("a", "b")))


def test_objects_annotated_across_planes_are_predicted_across_planes():
    result = fit_unet([make_cells(0, (40, 80, 80))])
    pixels, labels = make_cells(1, (40, 64, 64))
    assert result.model.as_volume
    assert compute_object_f1(labels, result.model.predict(as_image(pixels)).labels) > 0.7


@pytest.mark.usefixtures("few_steps")
def test_held_out_prediction_does_not_depend_on_its_own_labels():
    (pixels, labels), other_sample = [(pixels, labels > 0) for pixels, labels in SAMPLES]
    first, second = (fit_unet([(pixels, mask), other_sample], "binary") for mask in (labels, labels.T))
    np.testing.assert_array_equal(first.held_out_labels[0].labels, second.held_out_labels[0].labels)
    assert (first.held_out_labels[1].labels != second.held_out_labels[1].labels).any()


@pytest.mark.usefixtures("few_steps")
def test_model_is_the_same_for_any_thread_count_and_without_cross_validation():
    first, second = fit_unet(SAMPLES, workers=1), fit_unet(SAMPLES, workers=3, cross_validate=False)
    assert first.model == second.model
    assert not second.held_out_labels


def test_both_encoders_are_used_if_their_weights_are_available(monkeypatch):
    require_weights("sam2", "dinov2")
    monkeypatch.setattr(fitting, "_ENCODER_NAMES", ("sam2", "dinov2"))
    monkeypatch.setattr(training, "_PROJECTION_SAMPLE_COUNT", 500)
    model = fit_unet([(pixels, labels > 0) for pixels, labels in SAMPLES], "binary").model
    assert "SAM 2.1 and DINOv2" in model.describe()
    assert compute_dice(LABELS > 0, model.predict(as_image(PIXELS)).labels) > 0.9


@pytest.mark.usefixtures("few_steps")
def test_training_continues_without_weights_and_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(fitting, "_ENCODER_NAMES", ("sam2", "dinov2"))
    monkeypatch.setenv(WEIGHTS_DIRECTORY_VARIABLE, str(tmp_path))
    result = fit_unet(SAMPLES)
    assert "without SAM 2.1" in result.note
    assert "without DINOv2" in result.note
    assert result.model.predict(as_image(PIXELS)).labels.shape == PIXELS.shape


def test_progress_ascends_and_cancellation_stops_the_training():
    cancel_event, counts = Event(), []

    def cancel_during_training(count, total_count):
        counts.append(count)
        if count > 0.25 * total_count:
            cancel_event.set()

    with cancellation_scope(cancel_event), pytest.raises(Cancelled):
        fit_unet(SAMPLES, progress=cancel_during_training)
    assert counts == sorted(counts)
    assert len(set(counts)) > 10
    assert max(counts) < 30


@pytest.mark.parametrize(
    ("task", "labels", "message"),
    [
        ("instances", 0 * LABELS, "are empty"),
        ("classes", 0 * LABELS + 2, "only the class 2"),
        ("classes", np.indices(LABELS.shape)[0], "96 different labels"),
    ],
)
def test_unusable_ground_truth_fails_with_its_cause(task, labels, message):
    assert message in fit_unet([(PIXELS, labels)], task).failure
