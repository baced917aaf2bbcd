import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from napari_segjury.learning.cross_validation import assign_folds, split_into_strips
from tests.learning.datasets import make_disc_mask


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=7), st.booleans())
def test_every_training_split_contains_both_classes(planes, is_scribbles):
    foregrounds = [
        make_disc_mask(seed, (24, 30), 4) & (seed == 0 or has_foreground)
        for seed, (_, has_foreground) in enumerate(planes)
    ]
    annotated_corner = np.indices((24, 30)).max(axis=0) < (3 if is_scribbles else 99)
    regions = [foreground | annotated_corner for foreground in foregrounds]
    groups = [group for group, _ in planes]
    folds = assign_folds(foregrounds, regions, groups, range(len(planes)))
    fold_maps = np.array(folds.fold_maps)
    np.testing.assert_array_equal(fold_maps >= 0, regions)
    for fold in range(folds.fold_count):
        assert set(np.array(foregrounds)[(fold_maps >= 0) & (fold_maps != fold)]) == {True, False}
    for group, fold in folds.fold_by_group.items():
        assert set(fold_maps[np.equal(groups, group)].ravel()) <= {fold, -1}


def test_strips_have_equal_foreground_area_along_the_longest_axis():
    foreground = np.zeros((10, 100), bool)
    foreground[:, 60:] = True
    strips = split_into_strips(foreground, None)
    assert [foreground[strip].shape for strip in strips] == [(10, 70), (10, 10), (10, 10), (10, 10)]


def test_images_with_a_rare_class_are_in_different_folds():
    labels = np.zeros((8, 4, 4), np.uint8)
    labels[:, 0], labels[[0, 4], 1] = 1, 2
    folds = assign_folds(labels, labels >= 0, range(8), range(8))
    assert folds.fold_by_group[0] != folds.fold_by_group[4]
