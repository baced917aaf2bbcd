import copy
import pickle

import numpy as np
import pytest

from napari_segjury.image.label_array import LabelArray
from napari_segjury.image.label_decoding import interpret_mask
from napari_segjury.image.label_image import LabelImage, get_axes, match_all_classes

# Four vertical bands of 10 pixels: the background and three classes.
BANDS = np.arange(4).repeat(10) * np.ones((20, 1), int)


def make_classes(*names):
    return LabelImage(np.arange(len(names) + 1)[None], "classes", class_names=dict(enumerate(names, start=1)))


def decode_colors(colors, **options):
    return interpret_mask(np.array(colors, np.uint8)[BANDS], **options)


def test_classes_match_by_name_regardless_of_case():
    matched = make_classes("Fat", "TUMOR", "Vessel").match_classes(make_classes("Tumor", "Stroma"))
    assert [matched.class_names.get(label) for label in matched.labels[0]] == [None, "Fat", "Tumor", "Vessel"]
    assert (matched.labels[0, 2], matched.labels[0, 3], matched.class_names[2]) == (1, 3, "Stroma")


def test_unnamed_labels_are_not_renumbered():
    unnamed, named = LabelImage(BANDS, "classes"), make_classes("Tumor")
    assert unnamed.match_classes(named) is unnamed
    assert named.match_classes(unnamed) is named


def test_match_all_classes_gives_a_class_absent_from_the_first_mask_one_label():
    first, second, third = match_all_classes([make_classes("A"), make_classes("B", "C"), make_classes("C")])
    assert first.class_names == second.class_names == third.class_names
    assert third.labels[0, 1] == second.labels[0, 2] != 1


@pytest.mark.parametrize("seed", range(30))
def test_class_color_matches_whichever_other_colors_are_present(seed):
    rng = np.random.default_rng(seed)
    colors = np.vstack([[0, 0, 0], rng.integers(40, 256, (3, 3))])
    if seed % 3 == 0:
        colors[1] = colors[1, 0]  # a mask with only this class is decoded as grayscale
    full = decode_colors(colors)
    for index in (1, 2, 3):
        single = decode_colors(colors * (np.arange(4) == index)[:, None])
        for mask, reference in ((single, full), (full, single)):
            labels = mask.match_classes(reference).labels
            assert np.array_equal((labels == reference.labels) & (labels != 0), index == BANDS)


def test_slightly_shifted_colors_match_the_nearest_class():
    reference = decode_colors([(0, 0, 0), (200, 30, 30), (255, 0, 0), (0, 0, 255)])
    mask = decode_colors([(0, 0, 0), (203, 27, 31), (0, 0, 0), (0, 0, 0)])
    assert np.array_equal(mask.match_classes(reference).labels, reference.labels * (BANDS == 1))


def test_black_is_a_class_on_a_white_background():
    label_image = decode_colors([(255, 255, 255), (0, 0, 0), (255, 0, 0), (0, 0, 255)], background="white")
    names = [label_image.class_names.get(label) for label in label_image.labels[0, ::10]]
    assert names == [None, "black", "red", "blue"]


def make_label_array():
    labels = np.arange(24).reshape(2, 4, 3) % 3
    return LabelImage(labels, "classes", class_names={1: "A", 2: "B"}, axes="TYX").to_array()


def test_to_array_is_plain_without_metadata():
    assert type(LabelImage(BANDS, "instances").to_array()) is np.ndarray


@pytest.mark.parametrize(
    ("transform", "axes"),
    [
        (lambda array: array.copy(), "TYX"),
        (copy.deepcopy, "TYX"),
        (lambda array: pickle.loads(pickle.dumps(array)), "TYX"),
        (lambda array: array[:, 1:].astype(np.uint8), "TYX"),
        (lambda array: array.swapaxes(1, 2), "TYX"),
        (lambda array: array[0], ""),
        (lambda array: array.T, ""),
        (lambda array: np.moveaxis(array, 0, -1), ""),
    ],
)
def test_label_array_keeps_class_names_and_valid_axes(transform, axes):
    array = make_label_array()
    result = transform(array)
    assert np.array_equal(result, transform(np.asarray(array)))
    assert (result.class_names, result.axes) == ({1: "A", 2: "B"}, axes)


def test_label_array_ufunc_results_are_plain():
    array = make_label_array()
    assert {type(result) for result in (array > 0, array + 1, array.max(axis=0))} == {np.ndarray}
    assert isinstance(array.max(), np.integer)
    array *= 1
    assert isinstance(array, LabelArray)


def test_interpret_mask_keeps_the_metadata_of_a_label_array():
    label_image = interpret_mask(make_label_array())  # the last axis of size 3 is not RGB
    assert (label_image.kind, get_axes(label_image), label_image.class_names[2]) == ("classes", "TYX", "B")
    assert np.array_equal(interpret_mask(make_label_array(), target="b").labels, make_label_array() == 2)


def test_interpret_mask_intersects_the_region_of_a_label_image():
    label_image = interpret_mask(LabelImage(BANDS, "classes", region=BANDS != 1), ignore=2)
    assert np.array_equal(label_image.region, np.isin(BANDS, (0, 3)))
    assert label_image.kind == "classes"


@pytest.mark.parametrize("kind", ["classes", "instances"])
def test_label_array_keeps_the_kind_of_a_color_coded_mask(kind):
    array = decode_colors([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)], kind=kind).to_array()
    assert interpret_mask(array).kind == kind
