from dataclasses import replace
from threading import Event

import numpy as np
import pytest
from scipy import ndimage
from skimage.filters import threshold_otsu

from napari_segjury._utils.errors import InputError
from napari_segjury._utils.parallel import Cancelled, cancellation_scope
from napari_segjury.image.image import Image, as_image
from napari_segjury.image.label_image import LabelImage
from napari_segjury.learning import normalization
from napari_segjury.learning.dataset import TrainingExample
from napari_segjury.learning.fitting import fit_learners
from napari_segjury.learning.models import MODEL_CLASSES
from napari_segjury.methods.registry import TRAINED_SPECS
from tests.learning.datasets import (
    OFFLINE_KEYS,
    get_fit_result,
    make_class_sample,
    make_disc_mask,
    make_example,
    make_examples,
    make_sample,
    predict_mask,
    require_weights,
)
from tests.shared import compute_dice


def assert_models_segment(results, pixels, expected_mask, min_dice=0.85):
    for key, result in results.items():
        assert result.failure == ""
        assert compute_dice(expected_mask, predict_mask(result.model, pixels)) > min_dice, key


def test_every_trained_spec_has_a_model_class():
    assert list(MODEL_CLASSES) == list(TRAINED_SPECS)


@pytest.mark.parametrize("key", TRAINED_SPECS)
def test_model_segments_an_image_on_which_otsu_fails(key):
    pixels, mask = make_sample(10)
    result = get_fit_result(key)
    assert compute_dice(mask, pixels > threshold_otsu(pixels)) < 0.6
    assert_models_segment({key: result}, pixels, mask, 0.9)
    assert len(result.held_out_labels) == 3
    for seed, held_out in enumerate(result.held_out_labels):
        assert compute_dice(make_sample(seed)[1], held_out.labels) > 0.85


@pytest.mark.parametrize("key", ["PIXEL", "DINO"])
def test_empty_control_has_no_foreground(key):
    model = get_fit_result(key).model
    assert predict_mask(model, make_sample(11, contrast=0)[0]).mean() < 0.005
    assert not predict_mask(model, np.full((40, 50), 70, np.uint8)).any()


def test_ground_truths_independent_of_the_images_score_at_chance():
    require_weights()
    examples = [make_example(make_sample(seed)[0], make_disc_mask(seed + 50)) for seed in range(3)]
    for key, result in fit_learners(examples).items():
        scores = [
            compute_dice(example.ground_truth.labels, held_out.labels)
            for example, held_out in zip(examples, result.held_out_labels, strict=True)
        ]
        assert np.mean(scores) < 0.4, key


def test_held_out_labels_come_from_the_model_trained_without_their_group():
    examples = [make_example(*make_sample(seed), group=seed // 2) for seed in range(4)]
    for result in fit_learners(examples, OFFLINE_KEYS).values():
        assert "groups" in result.note
        assert result.get_held_out_model("unknown group") is result.model
        for example, held_out in zip(examples, result.held_out_labels, strict=True):
            expected = result.get_held_out_model(example.group).predict(example.image)
            np.testing.assert_array_equal(held_out.labels, expected.labels)


@pytest.mark.parametrize(
    ("key", "task", "example_count"),
    [("PIXEL", "binary", 2), ("PIXEL", "binary", 4), ("DINO", "binary", 3), ("PIXEL", "classes", 3)],
)
def test_held_out_model_does_not_depend_on_the_labels_of_its_fold(key, task, example_count):
    if key == "DINO":
        require_weights()
    make_task_sample = make_class_sample if task == "classes" else make_sample
    samples = list(map(make_task_sample, range(example_count)))

    def fit_with_first_labels(first_labels):
        examples = [
            TrainingExample(as_image(pixels), LabelImage(labels if group else first_labels, task), group)
            for group, (pixels, labels) in enumerate(samples)
        ]
        return fit_learners(examples, [key], task=task)[key]

    # Flipping preserves the object sizes, from which all folds take the working scale.
    original, flipped = map(fit_with_first_labels, (samples[0][1], samples[0][1][::-1, ::-1].copy()))
    assert original.get_held_out_model(0) == flipped.get_held_out_model(0)
    assert original.get_held_out_model(1) != flipped.get_held_out_model(1)


def test_sixty_channels_have_bounded_features_that_exclude_the_held_out_fold():
    def make_multiplexed_sample(seed):
        pixels, mask = make_sample(seed)
        channels = np.random.default_rng(seed).poisson(20, (60, *mask.shape)).astype(np.uint16)
        channels[30:50] += np.array(
            [30 * make_disc_mask([seed, index + 1]) for index in range(20)], np.uint16
        )
        channels[17] = pixels
        return as_image(channels, channel_axis=0), mask

    examples = [make_example(*make_multiplexed_sample(seed), group=seed) for seed in range(3)]
    results = fit_learners(examples, ["PIXEL"])
    other_results = fit_learners(examples[1:], ["PIXEL"], cross_validate=False)
    assert results["PIXEL"].get_held_out_model(0) == other_results["PIXEL"].model
    assert compute_dice(examples[0].ground_truth.labels, results["PIXEL"].held_out_labels[0].labels) > 0.8
    assert results["PIXEL"].model.features.feature_count < 300
    assert_models_segment(results, *make_multiplexed_sample(9))


def test_fitting_is_deterministic_and_does_not_modify_the_examples():
    examples = make_examples(map(make_sample, range(3)))
    for example in examples:
        example.image.pixels.flags.writeable = example.ground_truth.labels.flags.writeable = False
    progress_calls = []
    results = fit_learners(examples, OFFLINE_KEYS, progress=lambda *counts: progress_calls.append(counts))
    for key, result in results.items():
        assert result.model == get_fit_result(key).model
    assert progress_calls == [(0, 2), (1, 2), (2, 2)]


def test_instance_labels_train_the_same_model_as_their_foreground():
    examples = [
        replace(example, ground_truth=LabelImage(ndimage.label(example.ground_truth.labels)[0], "instances"))
        for example in make_examples(map(make_sample, range(3)))
    ]
    assert fit_learners(examples, ["TUNED"], task="instances")["TUNED"].model == get_fit_result("TUNED").model


def test_unsupported_task_is_a_failure():
    result = fit_learners([make_example(*make_sample(0))], ["TUNED"], task="classes")["TUNED"]
    assert result.model is None
    assert "does not support the task 'classes'" in result.failure


def test_failure_keeps_the_name_of_the_option_that_resolves_it():
    pixels, mask = make_sample(0)
    examples = [make_example(as_image([pixels] * count, channel_axis=0), mask) for count in (2, 5)]
    assert fit_learners(examples, ["TUNED"])["TUNED"].failure.parameters == ("channel",)


def test_labels_outside_the_scribbles_are_ignored():
    require_weights()
    pixels, mask = make_sample(0, (96, 96), count=8)
    scribbles = np.zeros_like(mask)
    scribbles[8::16], scribbles[9::16] = True, True
    results = fit_learners([make_example(pixels, np.where(scribbles, mask, ~mask), scribbles)])
    assert_models_segment(results, pixels, mask, 0.8)
    for result in results.values():
        (held_out,) = result.held_out_labels
        assert "parts" in result.note
        assert not held_out.labels[~scribbles].any()
        assert compute_dice(mask & scribbles, held_out.labels) > 0.7


def test_stack_is_processed_per_plane_and_keeps_its_axes_and_spacing():
    pixels, mask = map(np.array, zip(*map(make_sample, range(3)), strict=True))
    image = Image(pixels, spacing=(0.5, 0.5), axes="TYX")
    region = np.ones_like(mask)
    region[1] = False
    for result in fit_learners([make_example(image, mask, region)], OFFLINE_KEYS).values():
        prediction, (held_out,) = result.model.predict(image), result.held_out_labels
        np.testing.assert_array_equal(
            prediction.labels, [predict_mask(result.model, plane) for plane in pixels]
        )
        assert compute_dice(mask & region, held_out.labels) > 0.85
        for labels in (prediction, held_out):
            assert (labels.kind, labels.axes, labels.spacing) == ("binary", "TYX", (0.5, 0.5))


def test_informative_channel_is_found_among_five_uint16_channels():
    require_weights()

    def make_multichannel_sample(seed):
        channels = [make_sample(seed + 100 * (channel != 3) * (channel + 1))[0] for channel in range(5)]
        return as_image(np.array(channels, np.uint16) * 13, channel_axis=0), make_sample(seed)[1]

    results = fit_learners(make_examples(map(make_multichannel_sample, range(4))))
    for test_seed in (9, 10, 11):
        assert_models_segment(results, *make_multichannel_sample(test_seed), 0.9)
    assert "channel 3" in results["TUNED"].model.describe()
    with pytest.raises(InputError, match=r"trained on 5 channels.* has 1"):
        predict_mask(results["PIXEL"].model, make_sample(0)[0])


def test_examples_may_mix_gray_and_rgb():
    def make_rgb_sample(seed):
        pixels, mask = make_sample(seed)
        return (pixels[..., None] * (1.0, 0.9, 0.7)).astype(np.uint8), mask

    samples = [make_sample(0), make_rgb_sample(1), make_sample(2), make_rgb_sample(3)]
    results = fit_learners(make_examples(samples), OFFLINE_KEYS)
    assert_models_segment(results, *make_sample(9))
    assert_models_segment(results, *make_rgb_sample(9))


def test_non_finite_pixels_are_background():
    def make_non_finite_sample(seed):
        pixels, mask = make_sample(seed)
        pixels = pixels * np.float32(1e-6)
        pixels[:5], pixels[30, 30] = np.nan, np.inf
        return pixels, mask

    pixels, mask = make_non_finite_sample(9)
    results = fit_learners(make_examples(map(make_non_finite_sample, range(2))), OFFLINE_KEYS)
    assert_models_segment(results, pixels, mask & np.isfinite(pixels), 0.8)
    for result in results.values():
        assert not predict_mask(result.model, pixels)[~np.isfinite(pixels)].any()
        assert not predict_mask(result.model, np.full((8, 8), np.nan)).any()


def test_large_objects_are_downsampled_for_training_and_predicted_at_full_size():
    mask = make_disc_mask(0, (701, 703), radius=90, count=4)
    pixels = (60 + 100 * mask).astype(np.uint8)
    result = fit_learners([make_example(pixels, mask)], ["TUNED"])["TUNED"]
    assert result.model.normalization.scale == 2
    assert compute_dice(mask, result.held_out_labels[0].labels) > 0.99


def test_large_plane_is_trained_and_predicted_in_tiles(monkeypatch):
    monkeypatch.setattr(normalization, "_MAX_UNTILED_PIXELS", 10_000)
    monkeypatch.setattr(normalization, "_TILE_SIZE", 320)
    pixels, mask = make_sample(0, (48, 900), count=30)
    for result in fit_learners([make_example(pixels, mask)], OFFLINE_KEYS).values():
        assert compute_dice(mask, result.held_out_labels[0].labels) > 0.9
        assert compute_dice(mask[::-1], predict_mask(result.model, pixels[::-1])) > 0.9


@pytest.mark.parametrize("shape", [(1, 12), (3, 5)])
def test_tiny_constant_image_can_be_fitted(shape):
    mask = np.arange(np.prod(shape)).reshape(shape) < 5
    for result in fit_learners([make_example(np.zeros(shape), mask)], OFFLINE_KEYS).values():
        assert predict_mask(result.model, np.ones(shape)).shape == shape


def test_fitting_can_be_cancelled():
    cancel_event = Event()

    def cancel_after_first_model(finished_count, _):
        if finished_count:
            cancel_event.set()

    with cancellation_scope(cancel_event), pytest.raises(Cancelled):
        fit_learners(
            make_examples(map(make_sample, range(2))), OFFLINE_KEYS, progress=cancel_after_first_model
        )


def test_pixel_classifier_supports_mixed_polarity():
    def make_alternating_sample(seed):
        mask = make_disc_mask(seed)
        pixels = 120 + (-1) ** seed * 60 * mask + np.random.default_rng(seed).normal(0, 5, mask.shape)
        return pixels.astype(np.uint8), mask

    results = fit_learners(make_examples(map(make_alternating_sample, range(4))), ["PIXEL"])
    assert_models_segment(results, *make_alternating_sample(8))
    assert_models_segment(results, *make_alternating_sample(9))
