"""Responsiveness of the docks in a napari window. Needs a display, or xvfb-run."""

import gc
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np

import napari_segjury as sj
from tests.benchmarks.timing import Row, measure_duration
from tests.benchmarks.viewer_driver import MAX_STALL, SHAPE, ViewerDriver


def rank_with_api(image, ground_truth, **options):
    masks = sj.segment_all(image, **options)
    return (
        sj.rank_without_truth(image, masks)
        if ground_truth is None
        else sj.rank(sj.compare(ground_truth, masks))
    )


def measure_run_rows(driver, description, **options):
    first_mask_duration, ranking_duration = driver.run_all_methods()
    store = driver.session.store
    image, ground_truth = store.source.image, store.reference and store.reference.labels
    driver.browse_results()
    longest_stall = driver.longest_stall
    peer_duration = measure_duration(
        lambda: rank_with_api(image, ground_truth, **options), repeats=1, warm_up=False
    )
    yield Row(f"Try all methods, {description}: first mask", first_mask_duration, goal=2)
    yield Row("The same: finished ranking", ranking_duration, "the API", peer_duration)
    yield Row("The same: longest hold, also in looking at the results", longest_stall, goal=MAX_STALL)


def iter_images():
    image, ground_truth = sj.make_sample("vis", shape=(256, 256))
    yield "256²", image.pixels, ground_truth
    image, ground_truth = sj.make_sample("vis", shape=SHAPE)
    yield "1.4 MP", image.pixels, ground_truth
    rng = np.random.default_rng(0)
    noisy = rng.normal(110 + 30 * ground_truth[..., None], 35, (*SHAPE, 3))
    yield "noisy", noisy.clip(0, 255).astype(np.uint8), ground_truth
    small_object = np.zeros(SHAPE, bool)
    small_object[500:512, 700:715] = True
    yield "nearly empty, 16 bits", rng.poisson(100 + 900 * small_object).astype(np.uint16), small_object
    yield "14 MP", np.tile(image.pixels, (3, 4, 1))[:, :4560], np.tile(ground_truth, (3, 4))[:, :4560]


def measure_plane_rows(driver, _):
    for description, pixels, ground_truth in iter_images():
        driver.show_image(pixels, ground_truth)
        yield from measure_run_rows(driver, description)


def measure_volume_rows(driver, _):
    planes = [sj.make_sample("nuclei", shape=(256, 256), seed=seed // 4) for seed in range(32)]
    driver.show_image(
        np.stack([image.pixels for image, _ in planes]),
        np.stack([ground_truth for _, ground_truth in planes]),
    )
    driver.session.settings.stack_mode = "volume"
    yield from measure_run_rows(driver, "a volume of 32×256×256", volume=True)


def measure_slide_rows(driver, directory):
    from tests.io.slides.generated import write_large_slide

    driver.viewer.open(write_large_slide(directory / "slide.tif", 20_480), plugin="napari-segjury")
    driver.measure_until_idle(lambda: None)
    yield from measure_run_rows(driver, "a slide of 20,480² with no truth")


def get_resident_megabytes():
    import psutil  # napari depends on it

    gc.collect()
    return psutil.Process().memory_info().rss / 1e6


def measure_interaction_rows(driver, _):
    image, ground_truth = sj.make_sample("vis", shape=SHAPE)
    driver.show_image(image.pixels, ground_truth)
    driver.run_all_methods()
    dock, settings = driver.dock, driver.session.settings
    yield Row(
        "Switch the preview to the next result",
        median(driver.select_next_result() for _ in range(7)),
        goal=0.1,
    )
    driver.measure_until_idle(dock.annotation_view.correct_button.click)
    rescoring_duration = driver.measure_rescoring([1] * 7)
    yield Row("Score and rank 54 masks after a brush stroke on a whole truth", rescoring_duration, goal=0.3)
    driver.measure_until_idle(dock.annotation_view.object_brush_button.click)
    yield Row("The same with strokes as the truth", driver.measure_rescoring([1, 2, 2, 1, 1, 1, 1]), goal=0.3)

    settings.ground_truth, settings.methods, memory_samples = driver.viewer.layers["truth"], "thresholds", []
    for run_index in range(55):
        driver.measure_until_idle(dock.try_all_button.click)
        if not 5 <= run_index < 50:
            memory_samples.append(get_resident_megabytes())
    growth = median(memory_samples[-5:]) - median(memory_samples[:5])
    yield Row("Memory growth over fifty runs of the 28 thresholds", max(growth, 0.0), must=50, unit="MB")


def write_pairs(directory, image_count):
    import tifffile

    pairs = [sj.make_sample("nuclei", shape=(128, 128), seed=seed) for seed in range(10)]
    for subdirectory in ("images", "masks"):
        (directory / subdirectory).mkdir(parents=True)
    for index in range(image_count):
        image, ground_truth = pairs[index % len(pairs)]
        tifffile.imwrite(directory / f"images/{index}.tif", np.roll(image.pixels, index // 10, axis=0))
        tifffile.imwrite(
            directory / f"masks/{index}.tif", np.roll(ground_truth, index // 10, axis=0).view(np.uint8)
        )


def measure_directory_rows(driver, directory, image_count):
    write_pairs(directory, image_count)
    image_directory, mask_directory = directory / "images", directory / "masks"
    driver.clear_layers()
    driver.open_dock("Study")
    study_form, driver.longest_stall = driver.dock.study_form, 0.0
    study_form["images"].value = str(image_directory)
    study_form["truths"].value = str(mask_directory)
    study_form["methods"].value = "thresholds"
    duration = driver.measure_until_idle(driver.dock.run_button.click)
    candidate_list = driver.dock.results_view.candidate_list
    driver.measure_until_idle(lambda: candidate_list.setCurrentItem(candidate_list.topLevelItem(5)))
    yield Row(f"Study dock: 28 thresholds on {image_count:,} images of 128², with the report", duration)
    yield Row("The same: longest hold, also in looking at the results", driver.longest_stall, goal=MAX_STALL)

    driver.open_dock("Workbench")
    driver.show_image(
        sj.read_image(image_directory / "0.tif").pixels, sj.read_labels(mask_directory / "0.tif")
    )
    driver.measure_until_idle(driver.dock.parameter_view.run_button.click)
    driver.longest_stall = 0.0
    with patch(
        "napari_segjury.widgets.dialogs.ask_directory", side_effect=[image_directory, directory / "applied"]
    ):
        duration = driver.measure_until_idle(driver.dock.recipe_view.apply_to_directory_button.click)
    assert len(list((directory / "applied").glob("*_mask.tif"))) == image_count
    yield Row(f"Apply tab: Otsu on those {image_count:,} images", duration)
    yield Row("The same: longest hold", driver.longest_stall, goal=MAX_STALL)


def make_warm_driver():
    driver = ViewerDriver()
    driver.open_dock("Workbench")
    for key in ("vis", "nuclei"):
        image, ground_truth = sj.make_sample(key, shape=(128, 128))
        driver.show_image(image.pixels, ground_truth)
        driver.run_all_methods()
        driver.browse_results()
    driver.clear_layers()
    return driver


def measure_in_new_window(benchmark):
    driver = make_warm_driver()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        rows = list(benchmark(driver, Path(temporary_directory)))
        driver.viewer.close()
    return rows


def measure_rows():
    # Each benchmark runs in its own process, since memory freed by another would hide any growth.
    directory_benchmarks = [partial(measure_directory_rows, image_count=count) for count in (10, 1000)]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for rows in pool.map(
            measure_in_new_window,
            [
                measure_interaction_rows,
                measure_plane_rows,
                measure_volume_rows,
                measure_slide_rows,
                *directory_benchmarks,
            ],
        ):
            yield from rows
