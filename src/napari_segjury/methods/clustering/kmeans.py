"""k-means on the distinct colors of an image, weighted by their pixel counts."""

from functools import partial
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from ..._utils.errors import InputError, MethodFailed
from ..._utils.frozen_model import FrozenModel
from ..._utils.jit import jit_kernel, jit_reduction
from ..._utils.parallel import raise_if_cancelled
from ..._utils.types import Array, Mask
from ...image.preprocessed_image import COLOR_SPACE_TITLES, ColorSpace, PreprocessedImage, get_palette
from ..spec import MethodSpec, Parameter
from ..thresholds.histogram_analysis import ThresholdStatistics, threshold_otsu
from .region_classification import select_foreground_regions

KMEANS_COLOR_SPACES: dict[str, ColorSpace] = {
    "KM_GRAY": "GRAY",
    "KM_RGB": "RGB",
    "KM_LAB": "LAB",
    "KM_LAB_AB": "LAB_AB",
}

# Indices of the second moments among the ten sums of a cluster.
_PRODUCT_INDICES = np.array([[4, 5, 7], [5, 6, 8], [7, 8, 9]])
_MOMENT_BATCH_SIZE = 2048  # colors per batch; fits the CPU cache

_MAX_ITERATIONS = 300
_CONVERGENCE_TOLERANCE = 0.01  # gray levels or CIE units
_MIN_VARIANCE = 1e-6
_ASSIGNMENT_BATCH_SIZE = 1024  # colors per batch; fits the CPU cache


class ClusterMoments(NamedTuple):
    """Weighted moments, with one row per cluster. An empty cluster has zeros."""

    sizes: Array
    means: Array
    covariances: Array


def compute_cluster_moments(
    colors: Array, weights: Array, assignments: Array, cluster_count: int
) -> ClusterMoments:
    """Return the moments of float32 ``(C, N)`` colors, given float32 weights and uint8 cluster indices."""
    channel_count, sums = len(colors), np.zeros((cluster_count, 10))
    _accumulate_moments(colors, weights, assignments, sums)
    averages = sums / np.maximum(sums[:, :1], 1)
    means = averages[:, 1 : 1 + channel_count]
    products = averages[:, _PRODUCT_INDICES[:channel_count, :channel_count]]
    return ClusterMoments(sums[:, 0], means, products - means[:, :, None] * means[:, None, :])


@jit_reduction
def _accumulate_moments(colors: Array, weights: Array, assignments: Array, sums: Array) -> None:
    """Add the weight, first and second moments of each cluster to ``sums``, always for three channels.

    One masked pass per cluster vectorizes, whereas a single scatter pass does not.
    """
    channel0, channel1, channel2 = colors[0], colors[len(colors) // 2], colors[len(colors) - 1]
    for start in range(0, len(assignments), _MOMENT_BATCH_SIZE):
        for cluster in range(len(sums)):
            size = x = y = z = xx = yx = yy = zx = zy = zz = 0.0
            for i in range(np.uint64(start), np.uint64(min(start + _MOMENT_BATCH_SIZE, len(assignments)))):
                weight = np.float64(weights[i]) * (assignments[i] == np.uint8(cluster))
                weighted_x = weight * channel0[i]
                weighted_y = weight * channel1[i]
                weighted_z = weight * channel2[i]
                size, x, y, z = size + weight, x + weighted_x, y + weighted_y, z + weighted_z
                xx = xx + weighted_x * channel0[i]
                yx = yx + weighted_y * channel0[i]
                yy = yy + weighted_y * channel1[i]
                zx = zx + weighted_z * channel0[i]
                zy = zy + weighted_z * channel1[i]
                zz = zz + weighted_z * channel2[i]
            for moment_index, moment in enumerate((size, x, y, z, xx, yx, yy, zx, zy, zz)):
                sums[cluster, moment_index] += moment


class ClusterCenters(FrozenModel):
    """Fitted centers, grouped into two classes. Each pixel of any image gets its nearest center's class."""

    space: ColorSpace
    dark: tuple[tuple[float, ...], ...] = Field(min_length=1, max_length=16)
    bright: tuple[tuple[float, ...], ...] = Field(min_length=1, max_length=16)

    @model_validator(mode="after")
    def _validate_channel_count(self) -> Self:
        channel_count = PreprocessedImage(np.zeros((1, 1), np.uint8)).to_color_space(self.space).shape[-1]
        if any(len(center) != channel_count for center in self.dark + self.bright):
            raise InputError(f"Each centre in {self.space} needs {channel_count} numbers, one per channel.")
        return self

    def compute_bright_mask(self, image: PreprocessedImage) -> Mask:
        palette = get_palette(image, self.space)
        assignments = _find_nearest_centers(
            palette.get_coordinates(self.space), np.array(self.dark + self.bright)
        )
        return palette.map_to_pixels(assignments) >= len(self.dark)


def cluster_pixels(
    image: PreprocessedImage, color_space: ColorSpace, cluster_count: int
) -> tuple[Array, Array]:
    """Return the ``(cluster_count, C)`` centers and each pixel's cluster index."""
    palette = get_palette(image, color_space)
    colors, weights = palette.get_coordinates(color_space), palette.counts.astype(np.float32)
    centers = run_lloyd_iterations(colors, weights, initialize_centers(colors, weights, cluster_count))
    return centers, palette.map_to_pixels(_find_nearest_centers(colors, centers))


def initialize_centers(colors: Array, weights: Array, cluster_count: int) -> Array:
    """Return initial centers by repeatedly bisecting the cluster of largest scatter along its main axis."""
    assignments = np.zeros(weights.size, np.uint8)
    sizes, centers, covariances = compute_cluster_moments(colors, weights, assignments, 1)
    while len(centers) < cluster_count:
        scatters = sizes * covariances.trace(axis1=1, axis2=2)
        split_cluster = int(scatters.argmax())
        if scatters[split_cluster] <= _MIN_VARIANCE * sizes.sum():
            break
        principal_axis = np.linalg.eigh(covariances[split_cluster]).eigenvectors[:, -1]
        principal_axis = principal_axis * np.sign(principal_axis[np.abs(principal_axis).argmax()])
        projections = np.einsum("i,in->n", principal_axis.astype(np.float32), colors)
        is_member = (assignments == split_cluster) & (weights > 0)
        members = slice(None) if is_member.all() else is_member
        is_upper = _split_by_otsu(projections[members], weights[members])
        assignments[members] += is_upper * np.uint8(len(centers) - split_cluster)
        sizes, centers, covariances = compute_cluster_moments(colors, weights, assignments, len(centers) + 1)
    if len(centers) == 1:
        raise MethodFailed("All pixels have the same value in this colour space.")
    return centers


def _split_by_otsu(projections: Array, weights: Array) -> Mask:
    """Return the upper class by Otsu's method (1D k-means). Splitting at the mean would lose sparse spots."""
    low, high = projections.min(), projections.max()
    bins = ((projections - low) * (255 / (high - low))).astype(np.uint8)
    with np.errstate(invalid="ignore"):
        return bins > threshold_otsu(ThresholdStatistics(np.bincount(bins, weights)))


def run_lloyd_iterations(colors: Array, weights: Array, centers: Array) -> Array:
    """Move each center to the weighted mean of its nearest colors until convergence."""
    for _ in range(_MAX_ITERATIONS):
        raise_if_cancelled()
        sizes, means, _ = compute_cluster_moments(
            colors, weights, _find_nearest_centers(colors, centers), len(centers)
        )
        previous_centers, centers = centers, np.where(sizes[:, None] > 0, means, centers)
        if np.abs(centers - previous_centers).max() <= _CONVERGENCE_TOLERANCE:
            break
    return centers


def _find_nearest_centers(colors: Array, centers: Array) -> Array:
    assignments = np.zeros(colors.shape[1], np.uint8)
    _assign_clusters(
        colors, np.array(centers, np.float64, order="C"), np.empty(_ASSIGNMENT_BATCH_SIZE), assignments
    )
    return assignments


@jit_kernel
def _assign_clusters(colors: Array, centers: Array, min_distances: Array, assignments: Array) -> None:
    """Write each color's nearest center to ``assignments``. ``min_distances`` is a scratch array."""
    channel_count = len(colors)
    # Missing channels alias existing ones and get zero weight.
    second_channel, third_channel = channel_count // 2, channel_count - 1
    has_second, has_third = np.float64(channel_count > 1), np.float64(channel_count > 2)
    for start in range(0, len(assignments), _ASSIGNMENT_BATCH_SIZE):
        block = assignments[start : start + _ASSIGNMENT_BATCH_SIZE]
        xs, ys, zs = colors[0][start:], colors[second_channel][start:], colors[third_channel][start:]
        for i in range(len(block)):
            min_distances[i] = np.inf
        for cluster in range(len(centers)):
            x, y, z = centers[cluster, 0], centers[cluster, second_channel], centers[cluster, third_channel]
            for i in range(len(block)):
                dx, dy, dz = xs[i] - x, (ys[i] - y) * has_second, (zs[i] - z) * has_third
                distance = dx * dx + dy * dy + dz * dz
                min_distance = min_distances[i]
                nearest_cluster = block[i]
                block[i] = nearest_cluster + (np.uint8(cluster) - nearest_cluster) * (distance < min_distance)
                min_distances[i] = min(distance, min_distance)


def _segment_kmeans(image: PreprocessedImage, *, color_space: ColorSpace, clusters: int) -> Mask:
    centers, labels = cluster_pixels(image, color_space, clusters)
    if len(centers) == 2:
        return labels.view(bool)
    return select_foreground_regions(image, labels.astype(np.int32))


KMEANS_SPECS = tuple(
    MethodSpec(
        key=key,
        title=f"k-means, {COLOR_SPACE_TITLES[color_space]}",
        summary="Clusters pixels by colour, regardless of their position.",
        citation="MacQueen 1967",
        family="clustering",
        split_function=partial(_segment_kmeans, color_space=color_space),
        parameters=(
            Parameter(
                "clusters",
                "The number of clusters. Those that differ from the image border become foreground.",
                2,
                2,
                12,
            ),
        ),
        usage_notes="Suits objects of one colour that cover a substantial fraction of the image.",
        input_kind="any" if color_space == "GRAY" else "colour",
        supports_3d=True,
        seconds_per_megapixel=0.005 if color_space == "GRAY" else 0.015,
    )
    for key, color_space in KMEANS_COLOR_SPACES.items()
)
