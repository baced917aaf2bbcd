import numpy as np
import pytest
from sklearn.cluster import KMeans

import napari_segjury as sj
from napari_segjury.image.preprocessed_image import get_palette
from napari_segjury.image.preprocessing import preprocess_image
from napari_segjury.methods.clustering.kmeans import (
    cluster_pixels,
    compute_cluster_moments,
    initialize_centers,
)
from napari_segjury.samples.synthetic import make_sample


@pytest.mark.parametrize("color_space", ["GRAY", "RGB", "LAB", "LAB_AB"])
@pytest.mark.parametrize("cluster_count", [2, 4])
def test_inertia_matches_scikit_learn_from_the_same_initial_centers(color_space, cluster_count):
    image = preprocess_image(make_sample("vis", shape=(60, 80))[0])
    palette = get_palette(image, color_space)
    initial_centers = initialize_centers(
        palette.get_coordinates(color_space), palette.counts.astype(np.float32), cluster_count
    )
    pixels = image.select_valid_values(image.to_color_space(color_space)).astype(float)
    centers, labels = cluster_pixels(image, color_space, cluster_count)
    reference = KMeans(cluster_count, init=initial_centers, n_init=1, tol=0).fit(pixels)
    assert ((pixels - centers[labels.ravel()]) ** 2).sum() == pytest.approx(reference.inertia_, rel=1e-5)


def test_chroma_separates_colors_of_equal_gray_level():
    image = np.full((30, 30, 3), (60, 140, 60), np.uint8)
    image[10:20, 10:20] = (200, 69, 60)
    assert (sj.segment(image, "KM_LAB_AB") == (image[..., 0] == 200)).all()
    with pytest.raises(sj.MethodFailed, match="have the same value"):
        sj.segment(image, "KM_GRAY")


def test_three_clusters_find_both_bright_and_dark_objects():
    image = np.full((40, 60), 120, np.uint8)
    image[10:30, 5:25], image[10:30, 35:55] = 20, 230
    assert (sj.segment(image, "KM_GRAY", clusters=3) == (image != 120)).all()


@pytest.mark.parametrize("channel_count", [1, 2, 3])
def test_cluster_moments_match_numpy(channel_count):
    rng = np.random.default_rng(0)
    colors = rng.normal(100, 30, (channel_count, 5000)).astype(np.float32)
    weights, assignments = rng.integers(9, size=5000), rng.choice(np.uint8([0, 2]), 5000)
    sizes, means, covariances = compute_cluster_moments(colors, weights.astype(np.float32), assignments, 3)
    assert sizes.tolist() == np.bincount(assignments, weights).tolist()
    for cluster in (0, 2):
        members = np.repeat(
            colors[:, assignments == cluster], weights[assignments == cluster], axis=1
        ).astype(float)
        np.testing.assert_allclose(means[cluster], members.mean(axis=1))
        np.testing.assert_allclose(covariances[cluster], np.cov(members, bias=True))
