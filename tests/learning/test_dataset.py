import numpy as np
import pytest

from napari_segjury.image.ground_truth import GroundTruth
from napari_segjury.image.image import as_image
from napari_segjury.image.label_image import LabelImage
from napari_segjury.learning.dataset import TrainingExample, extract_annotated_planes
from napari_segjury.learning.fitting import fit_learners
from tests.learning.datasets import make_disc_mask, make_example, make_sample

PIXELS, MASK = make_sample(0)


def test_example_has_the_majority_of_three_annotators_within_all_regions():
    masks = [make_disc_mask(seed, radius=12) for seed in range(3)]
    rows, columns = np.indices(PIXELS.shape)
    regions = rows < 50, columns < 60, None
    annotations = tuple(
        LabelImage(mask, "binary", region) for mask, region in zip(masks, regions, strict=True)
    )
    example = TrainingExample.from_ground_truth(as_image(PIXELS), GroundTruth(annotations))
    (plane,) = extract_annotated_planes([example])
    np.testing.assert_array_equal(plane.region, (rows < 50) & (columns < 60))
    np.testing.assert_array_equal(plane.foreground, (np.sum(masks, axis=0) >= 2) & plane.region)


@pytest.mark.parametrize(
    ("examples", "expected_message"),
    [
        ([], "Nothing is annotated"),
        ([make_example(PIXELS, MASK, region=MASK & False)], "Nothing is annotated"),
        ([make_example(PIXELS, MASK & False)], "ground truths are empty"),
        ([make_example(PIXELS, MASK | True)], "all foreground"),
        ([make_example(PIXELS, MASK, region=MASK)], "all foreground"),
        (
            [make_example(PIXELS, MASK), make_example(PIXELS, ~MASK)],
            "contradict each other: image 1 and image 2",
        ),
        ([make_example(PIXELS, MASK[1:])], "same size"),
        ([make_example(np.where(MASK, np.nan, PIXELS), MASK)], "no finite value"),
    ],
)
def test_invalid_examples_fail_with_the_cause(examples, expected_message):
    for result in fit_learners(examples).values():
        assert result.model is None
        assert expected_message in result.failure
