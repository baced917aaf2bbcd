"""Model training, compared with running all methods, and the pixel classifier, with a random forest."""

import numpy as np

import napari_segjury as sj
from napari_segjury.learning.encoders import load_encoder
from napari_segjury.learning.fitting import fit_learners
from napari_segjury.samples.synthetic import make_sample
from tests.benchmarks.accuracy import compute_forest_features, make_forest, make_training_example
from tests.benchmarks.timing import Row, measure_duration

SHAPE = (1024, 1360)


def measure_rows():
    load_encoder()
    yield from measure_model_rows("nuclei", "grey")
    yield from measure_model_rows("vis", "RGB")


def make_mosaic_examples(sample_key, example_count):
    """Return 1.4 MP training examples tiled from small samples, so that their objects are small."""
    tiles = [make_sample(sample_key, shape=(128, 170), seed=seed) for seed in range(64)]
    pixels, ground_truths = (np.array(arrays) for arrays in zip(*tiles, strict=True))
    orders = (np.random.default_rng(seed).permutation(64).reshape(8, 8) for seed in range(example_count))
    mosaics = (
        [np.vstack([np.hstack(arrays[row]) for row in order]) for arrays in (pixels, ground_truths)]
        for order in orders
    )
    return [make_training_example(image, ground_truth) for image, ground_truth in mosaics]


def measure_training(title, examples):
    """Return the row for `fit_learners` on ``examples``, and its results."""
    fit_results = {}
    duration = measure_duration(lambda: fit_results.update(fit_learners(examples)), repeats=1, warm_up=False)
    segment_all_duration = measure_duration(
        lambda: [sj.segment_all(example.image) for example in examples], repeats=1, warm_up=False
    )
    return Row(title, duration, "the paper's sweep on them", segment_all_duration, must=1), fit_results


def measure_model_rows(sample_key, color_mode):
    small_examples = [
        make_training_example(*make_sample(sample_key, shape=(128, 160), seed=seed)) for seed in range(2)
    ]
    full_resolution_model = fit_learners(small_examples)["PIXEL"].model
    sj.segment_all(small_examples[0].image)
    examples = [make_training_example(*make_sample(sample_key, shape=SHAPE, seed=seed)) for seed in range(8)]
    row, fit_results = measure_training(
        f"Fit all three learners with held-out masks, eight 1.4 MP {color_mode} images", examples
    )
    yield row
    mosaic_examples = make_mosaic_examples(sample_key, 8)
    if color_mode == "grey":  # the strictest case, since `segment_all` is fastest here
        yield measure_training("The same with small objects, which need every pixel", mosaic_examples)[0]
    image, ground_truth = examples[0].image, examples[0].ground_truth.foreground
    forest = make_forest().set_params(n_jobs=-1)
    train_features = compute_forest_features(image.pixels[::4, ::4])
    forest.fit(train_features.reshape(-1, train_features.shape[-1])[::4], ground_truth[::4, ::4].ravel()[::4])
    forest_duration = measure_duration(
        lambda: forest.predict(compute_forest_features(image.pixels).reshape(ground_truth.size, -1)),
        2,
        warm_up=False,
    )
    peer = "multiscale_basic_features + random forest", forest_duration
    predict = fit_results["PIXEL"].model.predict
    yield Row(
        f"Pixel classifier on one 1.4 MP {color_mode} image",
        measure_duration(lambda: predict(image)),
        *peer,
        must=3,
    )
    yield Row(
        "The same with small objects, which need every pixel",
        measure_duration(lambda: full_resolution_model.predict(mosaic_examples[0].image)),
        *peer,
        must=3,
    )
    for key, name in (("TUNED", "Tuned pipeline"), ("DINO", "DINOv2 classifier")):
        yield Row(
            f"{name} on one 1.4 MP {color_mode} image",
            measure_duration(lambda key=key: fit_results[key].model.predict(image)),
        )
