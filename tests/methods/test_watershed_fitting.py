import numpy as np
import pytest
from scipy import ndimage
from skimage import draw

import napari_segjury as sj
from napari_segjury.image.label_image import LabelImage
from napari_segjury.methods.watershed import (
    DEPTHS,
    MIN_DIAMETERS,
    count_object_matches,
    select_watershed_parameters,
)
from napari_segjury.recipe.tasks import InstanceSplitting


def fit_parameters(mask, true_instances):
    terms = count_object_matches(LabelImage(mask, "binary"), true_instances, [None], as_volume=False)
    return select_watershed_parameters(terms[0])


@pytest.mark.parametrize(
    ("shape", "spacing", "axes"),
    [((90, 110), None, "YX"), ((12, 40, 40), (2.0, 1.0, 1.0), "ZYX"), ((2, 60, 60), None, "TYX")],
)
def test_counts_equal_object_f1_of_each_splitting(shape, spacing, axes):
    rng = np.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.normal(size=shape), 2.5)
    field /= field.std()
    ground_truth = InstanceSplitting().label_instances(
        LabelImage(field > 0.6, "binary", spacing=spacing, axes=axes)
    )
    labels = LabelImage.from_image(field + rng.normal(0, 0.2, shape) > 0.6, "binary", ground_truth)
    region = np.zeros(shape, bool)
    region[..., 5:30] = True

    terms = count_object_matches(labels, ground_truth.labels, [None, region], as_volume=False)

    assert len(np.unique(terms[..., 0] / terms[..., 1])) > 10
    for depth_index, diameter_index in [(0, 0), (2, 1), (2, 7), (5, 4), (8, 3)]:
        splitting = InstanceSplitting(depth=DEPTHS[depth_index], min_diameter=MIN_DIAMETERS[diameter_index])
        masks = {"mask": splitting.label_instances(labels)}
        for region_terms, scored_region in zip(terms, (None, region), strict=True):
            scores = sj.compare(
                ground_truth, masks, indices="OBJECT_F1", region=scored_region, kind="instances", iou=0.500001
            )
            numerator, denominator = region_terms[depth_index, diameter_index]
            assert numerator / denominator == pytest.approx(scores["OBJECT_F1"].item())


def test_depth_follows_whether_lobes_are_annotated_as_one_object():
    lobes = np.zeros((60, 100), np.uint8)
    lobes[draw.disk((30, 30), 16)], lobes[draw.disk((30, 57), 16)] = 1, 2
    for true_instances, object_count in ((lobes, 2), (lobes.clip(0, 1), 1)):
        depth, _ = fit_parameters(lobes > 0, true_instances)
        assert sj.split_touching(lobes > 0, depth=depth).max() == object_count


def test_min_diameter_lies_between_false_and_true_objects():
    true_instances = np.zeros((100, 100), np.uint8)
    true_instances[draw.disk((30, 30), 15)] = 1
    mask = true_instances > 0
    assert 10 < fit_parameters(mask, true_instances)[1] <= 15
    mask[draw.disk((75, 75), 10)] = True
    assert 20 < fit_parameters(mask, true_instances)[1] < 29


def test_defaults_are_kept_if_nothing_matches():
    true_instances = np.zeros((40, 40), np.uint8)
    true_instances[:10, :10] = 1
    for mask in (true_instances[::-1] > 0, np.zeros((40, 40), bool)):
        assert fit_parameters(mask, true_instances) == (0.1, 0)


def test_min_diameter_follows_pixel_size_and_needs_version_2(tmp_path):
    pixels = np.zeros((60, 60), np.uint8)
    pixels[draw.disk((20, 20), 10)] = pixels[draw.disk((45, 45), 4)] = 200
    step = {"kind": "method", "method": "IMJ_OTSU"}
    sj.Recipe(step=step, pixel_size=1, instances={"min_diameter": 12}).save(tmp_path / "recipe.json")
    recipe = sj.Recipe.load(tmp_path / "recipe.json")
    assert recipe.version == 2
    counts = [recipe.apply(sj.Image(pixels, spacing=(size, size))).max() for size in (0.5, 1, 2)]
    assert counts == [0, 1, 2]
