"""GrabCut (Rother, Kolmogorov & Blake 2004) with its Gaussian mixture, initialized from the border.

The color models are fitted on a coarse grid of blocks, and the boundary is refined at full resolution.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.jit import as_read_only, jit_kernel, jit_reduction
from ..._utils.parallel import iter_chunk_bounds, raise_if_cancelled
from ..._utils.types import Array, Mask
from ...image.preprocessed_image import ColorSpace, PreprocessedImage
from ..clustering.kmeans import ClusterMoments, compute_cluster_moments
from .chan_vese import QUANTIZATION_VARIANCE
from .maxflow import (
    MAX_EDGE_CAPACITY,
    MAX_TERMINAL_CAPACITY,
    GridMinCut,
    get_edge_directions,
    get_endpoint_slices,
)

MIXTURE_COMPONENT_COUNT = 5
_KMEANS_ITERATIONS = 10
_KMEANS_SAMPLE_COUNT = 2048
_COLOR_BATCH_SIZE = 16_384  # colors per batch; their densities fit the CPU cache
_MIN_LOG_DENSITY = np.float32(-60)  # exp() of lower values is slow and negligible

_MAX_NEIGHBORHOODS = 10_000

_MIN_EDGE_EXPONENT = np.float32(-20)  # exp() of lower values is slow, and rounds to capacity 0

TileSlices = tuple[slice, ...]

_TILE_SIZE, _TILE_OVERLAP = 64, 2  # in blocks
_OUTLIER_LOG_LIKELIHOOD_RATIO = 5.0  # a pixel above this makes its block uncertain
_SQUARE_FOOTPRINT = np.ones((3, 3), np.uint8)


class GaussianMixture(NamedTuple):
    """A Gaussian mixture in float32.

    Up to a constant, a component's log density is ``log_normalizer - |whitening @ (color - mean)|²``.
    """

    means: Array
    whitening: Array
    log_normalizers: Array
    log_weights: Array

    @classmethod
    def from_assignments(cls, colors: Array, assignments: Array) -> GaussianMixture:
        """Fit one component per index in ``assignments``. Empty components are dropped."""
        sizes, means, covariances = _compute_unweighted_moments(colors, assignments)
        is_nonempty = sizes > 0
        # The quantization variance keeps the covariance of constant or saturated channels invertible.
        covariances = covariances[is_nonempty] + QUANTIZATION_VARIANCE * np.eye(len(colors))
        whitening = np.linalg.inv(np.linalg.cholesky(2 * covariances))
        log_normalizers = np.log(whitening.diagonal(axis1=1, axis2=2)).sum(axis=1)
        fields = (means[is_nonempty], whitening, log_normalizers, np.log(sizes[is_nonempty] / sizes.sum()))
        return cls(*(np.ascontiguousarray(field, np.float32) for field in fields))

    @classmethod
    def from_kmeans(cls, colors: Array) -> GaussianMixture:
        """Fit the mixture to the k-means clusters of a sample of ``colors``, with seeded k-means++."""
        rng = np.random.default_rng(0)
        sample = colors.take(rng.integers(colors.shape[1], size=_KMEANS_SAMPLE_COUNT), axis=1)
        centers: list[Array] = []
        distances = np.ones(_KMEANS_SAMPLE_COUNT)
        while len(centers) < MIXTURE_COMPONENT_COUNT and distances.any():
            candidates = sample[:, np.searchsorted(distances.cumsum(), rng.random(3) * distances.sum())]
            candidate_distances = np.square(sample[:, None] - candidates[:, :, None]).sum(
                axis=0, dtype=np.float64
            )
            candidate_distances = (
                np.minimum(candidate_distances, distances) if centers else candidate_distances
            )
            best_candidate = candidate_distances.sum(axis=1).argmin()
            centers.append(candidates[:, best_candidate])
            distances = candidate_distances[best_candidate]
        means = np.array(centers)
        identity_whitening = np.tile(np.eye(len(colors), dtype=np.float32), (MIXTURE_COMPONENT_COUNT, 1, 1))
        zero_normalizers = np.zeros(MIXTURE_COMPONENT_COUNT, np.float32)
        for _ in range(_KMEANS_ITERATIONS):
            assignments = _compute_column_argmax(
                _compute_log_densities(sample, means, identity_whitening, zero_normalizers)
            )
            sizes, means, _ = _compute_unweighted_moments(sample, assignments)
            means = means[sizes > 0].astype(np.float32, order="C")
        return cls.from_assignments(sample, assignments)

    def refit_components(self, colors: Array) -> GaussianMixture:
        """Assign each color to the component with the highest density, and refit the components."""
        log_densities = (
            _compute_log_densities(batch, self.means, self.whitening, self.log_normalizers)
            for batch in _iterate_color_batches(colors)
        )
        return self.from_assignments(
            colors, np.concatenate([_compute_column_argmax(batch) for batch in log_densities])
        )

    def compute_log_likelihood(self, colors: Array) -> Array:
        """Return the log density of the mixture at each of the ``colors``, up to a constant."""
        log_likelihoods = []
        for batch in _iterate_color_batches(colors):
            terms = _compute_log_densities(
                batch, self.means, self.whitening, self.log_normalizers + self.log_weights
            )
            max_terms = terms.max(axis=0)
            terms -= max_terms
            np.exp(np.maximum(terms, _MIN_LOG_DENSITY, out=terms), out=terms)
            log_likelihoods.append(max_terms + np.log(terms.sum(axis=0)))
        return np.concatenate(log_likelihoods)


def _iterate_color_batches(colors: Array) -> Iterator[Array]:
    return (
        np.ascontiguousarray(colors[:, start:stop])
        for start, stop in iter_chunk_bounds(colors.shape[1], _COLOR_BATCH_SIZE)
    )


def _compute_unweighted_moments(colors: Array, assignments: Array) -> ClusterMoments:
    return compute_cluster_moments(
        colors, np.ones(len(assignments), np.float32), assignments, MIXTURE_COMPONENT_COUNT
    )


def _compute_column_argmax(scores: Array) -> Array:
    """Return the row of each column's first maximum. NumPy's ``argmax`` is ten times slower across rows."""
    max_scores, row_indices = scores.max(axis=0), np.zeros(scores.shape[1], np.uint8)
    is_before_maximum = np.ones(len(max_scores), bool)
    for row in scores[:-1]:
        is_before_maximum &= row < max_scores
        row_indices += is_before_maximum.view(np.uint8)
    return row_indices


def _compute_log_densities(colors: Array, means: Array, whitening: Array, log_normalizers: Array) -> Array:
    log_densities = np.empty((len(means), colors.shape[1]), np.float32)
    _write_log_densities(colors, means, whitening, log_normalizers, log_densities)
    return log_densities


@jit_reduction
def _write_log_densities(
    colors: Array, means: Array, whitening: Array, log_normalizers: Array, log_densities: Array
) -> None:
    channel_count, color_count = colors.shape
    second_channel, third_channel = channel_count // 2, channel_count - 1
    zero = np.float32(0)
    for component in range(len(means)):
        # The unrolled lower triangle of `whitening`. Rows of missing channels are zero.
        xx, log_normalizer = whitening[component, 0, 0], log_normalizers[component]
        yx, yy = (
            (whitening[component, 1, 0], whitening[component, 1, 1]) if channel_count > 1 else (zero, zero)
        )
        zx, zy, zz = (
            (whitening[component, 2, 0], whitening[component, 2, 1], whitening[component, 2, 2])
            if channel_count > 2
            else (zero, zero, zero)
        )
        mean_x = means[component, 0]
        mean_y = means[component, second_channel]
        mean_z = means[component, third_channel]
        for i in range(color_count):
            x = colors[0, i] - mean_x
            y = colors[second_channel, i] - mean_y
            z = colors[third_channel, i] - mean_z
            u, v, w = xx * x, yx * x + yy * y, zx * x + zy * y + zz * z
            log_densities[component, i] = log_normalizer - u * u - v * v - w * w


class BlockSummary(NamedTuple):
    """An image summarized per square block: the coarse grid that all GrabCut variants share.

    Attributes
    ----------
    block_size
        The width of a block, in pixels.
    means
        Each block's mean color.
    samples
        One random pixel per block. Unlike ``means``, these have the image's color distribution.
    valid_mask
        Which ``samples`` are valid pixels, or None if all are.
    outliers
        Each block's pixel farthest from its mean, which detects structures thinner than a block.
    neighborhoods
        A subset of ``samples`` in row 0, and their full-resolution neighbors in the other rows.
    """

    block_size: int
    means: PreprocessedImage
    samples: PreprocessedImage
    valid_mask: Mask | None
    outliers: PreprocessedImage
    neighborhoods: PreprocessedImage

    def downsample_mask(self, mask: Mask) -> Mask:
        """Return the mask of the blocks that contain a pixel of ``mask``."""
        footprint = np.ones((self.block_size, self.block_size), np.uint8)
        return (
            cv2.dilate(mask.view(np.uint8), footprint, anchor=(0, 0))[:: self.block_size, :: self.block_size]
            > 0
        )

    def upsample_mask(self, mask: Mask, shape: tuple[int, ...]) -> Mask:
        """Repeat each block's value over its pixels, and crop the result to ``shape``."""
        return mask.repeat(self.block_size, axis=1)[:, : shape[1]].repeat(self.block_size, axis=0)[: shape[0]]


def summarize_blocks(image: PreprocessedImage, block_size: int) -> BlockSummary:
    """Summarize ``image`` in blocks of ``block_size`` pixels per axis. The sampling is seeded."""
    pixels = as_read_only(image.channels8)
    height, width = image.spatial_shape
    outlier_indices = np.empty((-(-height // block_size), -(-width // block_size)), np.int64)
    means = np.empty((*outlier_indices.shape, pixels.shape[-1]), np.uint8)
    _compute_block_statistics(pixels, block_size, means, outlier_indices)
    raise_if_cancelled()
    row_offsets, column_offsets = np.random.default_rng(0).integers(
        block_size, size=(2, *outlier_indices.shape), dtype=np.int32
    )
    rows = np.minimum(np.arange(0, height, block_size)[:, None] + row_offsets, height - 1)
    sample_indices = rows * width + np.minimum(np.arange(0, width, block_size) + column_offsets, width - 1)

    subset_indices = np.linspace(
        0, sample_indices.size - 1, min(sample_indices.size, _MAX_NEIGHBORHOODS), dtype=np.intp
    )
    offsets = np.vstack([(0, 0), get_edge_directions(2)])
    neighbor_coordinates = np.divmod(sample_indices.take(subset_indices), width) + offsets[:, :, None]
    neighbor_indices = np.ravel_multi_index(
        (neighbor_coordinates[:, 0], neighbor_coordinates[:, 1]), image.spatial_shape, mode="clip"
    )

    def gather_pixels(indices: Array) -> PreprocessedImage:
        return PreprocessedImage.from_channels(pixels.reshape(height * width, -1).take(indices, axis=0))

    valid_mask = None if image.valid_mask is None else image.valid_mask.take(sample_indices)
    return BlockSummary(
        block_size,
        PreprocessedImage.from_channels(means),
        gather_pixels(sample_indices),
        valid_mask,
        gather_pixels(outlier_indices),
        gather_pixels(neighbor_indices),
    )


@jit_kernel
def _compute_block_statistics(pixels: Array, block_size: int, means: Array, outlier_indices: Array) -> None:
    """Write each block's mean color, and the flat index of its pixel farthest from that mean."""
    height, width, channel_count = pixels.shape
    row_count, column_count = outlier_indices.shape
    second_channel, third_channel = channel_count // 2, channel_count - 1
    for row in range(row_count):
        y_range = range(row * block_size, min((row + 1) * block_size, height))
        for column in range(column_count):
            x_range = range(column * block_size, min((column + 1) * block_size, width))
            pixel_count = len(y_range) * len(x_range)
            red = green = blue = pixel_count // 2
            for y in y_range:
                for x in x_range:
                    red += pixels[y, x, 0]
                    green += pixels[y, x, second_channel]
                    blue += pixels[y, x, third_channel]
            red, green, blue = red // pixel_count, green // pixel_count, blue // pixel_count
            means[row, column, 0] = red
            means[row, column, second_channel] = green
            means[row, column, third_channel] = blue
            # The key holds the distance in the high bits and the pixel index in the low 40.
            max_key = 0
            for y in y_range:
                for x in x_range:
                    distance = (
                        abs(pixels[y, x, 0] - red)
                        + abs(pixels[y, x, second_channel] - green)
                        + abs(pixels[y, x, third_channel] - blue)
                    )
                    max_key = max(max_key, distance << 40 | y * width + x)
            outlier_indices[row, column] = max_key & ((1 << 40) - 1)


def compute_squared_distances(colors: Array, other_colors: Array) -> Array:
    difference = colors - other_colors
    return np.einsum("c...,c...->...", difference, difference)


class ContrastSensitiveCut:
    """A grid of ``(C, Y, X)`` colors with edge weights ``smoothness · exp(-β |difference|²) / distance``.

    β is 1 / (2 · ``mean_squared_distance``), which defaults to the mean of |difference|² over all edges.
    """

    def __init__(self, colors: Array, smoothness: float, mean_squared_distance: float | None = None) -> None:
        self._capacity_scale = np.float32(MAX_EDGE_CAPACITY / smoothness)
        self._graph = GridMinCut(colors.shape[1:])
        self._terminal_capacities: Array = np.zeros((), np.int32)
        squared_distances = []
        for start_slices, end_slices in map(get_endpoint_slices, get_edge_directions(2)):
            raise_if_cancelled()
            squared_distances.append(
                compute_squared_distances(colors[:, *start_slices], colors[:, *end_slices])
            )
        if mean_squared_distance is None:
            edge_count = sum(distances.size for distances in squared_distances)
            total = sum(float(distances.sum()) for distances in squared_distances)
            mean_squared_distance = total / edge_count
        beta = 1 / (2 * max(mean_squared_distance, 2 * QUANTIZATION_VARIANCE))
        for direction, (offset, weights) in enumerate(
            zip(get_edge_directions(2), squared_distances, strict=True)
        ):
            raise_if_cancelled()
            weights *= np.float32(-beta)
            np.exp(np.maximum(weights, _MIN_EDGE_EXPONENT, out=weights), out=weights)
            weights *= np.float32(MAX_EDGE_CAPACITY / np.hypot(*offset))
            self._graph.set_edge_capacities(direction, weights.astype(np.int16))

    def compute_min_cut(self, log_ratios: Array) -> Mask:
        """Return the optimal foreground for per-pixel log-likelihood ratios. ±inf fixes a pixel's class."""
        previous_capacities = self._terminal_capacities
        self._terminal_capacities = np.clip(
            log_ratios * self._capacity_scale, -MAX_TERMINAL_CAPACITY, MAX_TERMINAL_CAPACITY
        ).astype(np.int32)
        self._graph.add_terminal_capacities(self._terminal_capacities - previous_capacities)
        return self._graph.compute_min_cut()


@dataclass(frozen=True)
class _ColorModels:
    foreground: GaussianMixture
    background: GaussianMixture

    def compute_log_likelihood_ratio(self, colors: Array) -> Array:
        """Return the log-likelihood ratio of foreground to background for ``(C, ...)`` colors."""
        flat_colors = colors.reshape(len(colors), -1)
        foreground_likelihood = self.foreground.compute_log_likelihood(flat_colors)
        background_likelihood = self.background.compute_log_likelihood(flat_colors)
        return (foreground_likelihood - background_likelihood).reshape(colors.shape[1:])


def segment_grabcut(
    image: PreprocessedImage,
    *,
    color_space: ColorSpace,
    smoothness: float,
    border: int,
    iterations: int,
    coarsening: int,
) -> Mask:
    """Return the foreground. With ``coarsening=1`` every cut is at full resolution, as published."""
    border_mask = image.get_or_compute(("border mask", border), lambda: _make_border_mask(image, border))
    if border_mask.all():
        raise MethodFailed("The border covers the whole image. Use a larger image or a narrower border.")
    if coarsening == 1:
        colors = _extract_colors(PreprocessedImage.from_channels(image.channels8), color_space)
        graph = ContrastSensitiveCut(colors, smoothness)
        return _run_grabcut_iterations(colors, graph, border_mask, image.valid_mask, iterations)[0]

    blocks = image.get_or_compute(("blocks", coarsening), lambda: summarize_blocks(image, coarsening))
    coarse_border_mask = image.get_or_compute(
        ("border mask", border, coarsening), lambda: blocks.downsample_mask(border_mask)
    )
    if coarse_border_mask.all():
        raise MethodFailed("The blocks are too large for this image. Lower the coarsening.")
    samples = _extract_colors(blocks.samples, color_space)
    # Means reveal faint edges that noise hides in the samples; samples retain thin objects that means blur.
    edge_features = np.concatenate([samples, _extract_colors(blocks.means, color_space)])
    # A block represents coarsening² pixels, but its boundary only `coarsening` edges.
    graph = ContrastSensitiveCut(edge_features, smoothness / coarsening)
    coarse_mask, models = _run_grabcut_iterations(
        samples, graph, coarse_border_mask, blocks.valid_mask, iterations
    )
    refiner = _GrabCutRefiner(image, color_space, blocks, models, border_mask, smoothness)
    return refiner.refine_mask(coarse_mask)


def _make_border_mask(image: PreprocessedImage, border: int) -> Mask:
    """Return the mask of the pixels within ``border`` pixels of the image border."""
    interior = np.ones(image.spatial_shape, np.uint8)
    interior[image.border_indices] = 0
    return cv2.distanceTransform(interior, cv2.DIST_C, 3) < border


def _extract_colors(image: PreprocessedImage, color_space: ColorSpace) -> Array:
    """Return ``(C, Y, X)`` float32 colors, with lightness scaled to 0–255 as in 8-bit Lab and Luv."""
    colors = np.moveaxis(image.to_color_space(color_space), -1, 0).astype(np.float32, order="C")
    if color_space in ("LAB", "LAB_L", "LUV_L"):
        colors[0] *= 2.55
    return colors


def _select_masked_colors(colors: Array, mask: Mask) -> Array:
    return colors.reshape(len(colors), -1).compress(mask.ravel(), axis=1)


def _run_grabcut_iterations(
    colors: Array, graph: ContrastSensitiveCut, border_mask: Mask, valid_mask: Mask | None, iterations: int
) -> tuple[Mask, _ColorModels]:
    """Alternate between fitting the two color models and computing the minimum cut."""

    def fit_mixture(class_mask: Mask, mixture: GaussianMixture | None) -> GaussianMixture:
        class_colors = _select_masked_colors(
            colors, class_mask if valid_mask is None else class_mask & valid_mask
        )
        if class_colors.size == 0:
            raise MethodFailed("No region differs from the colours at the image's border.")
        return (mixture or GaussianMixture.from_kmeans(class_colors)).refit_components(class_colors)

    mask, foreground_mixture, background_mixture = ~border_mask, None, None
    for _ in range(iterations):
        foreground_mixture = fit_mixture(mask, foreground_mixture)
        background_mixture = fit_mixture(~mask, background_mixture)
        models = _ColorModels(foreground_mixture, background_mixture)
        log_ratios = models.compute_log_likelihood_ratio(colors)
        if valid_mask is not None:
            log_ratios[~valid_mask] = 0
        log_ratios[border_mask] = -np.inf
        mask = graph.compute_min_cut(log_ratios)
    return mask, models


@dataclass(frozen=True)
class _GrabCutRefiner:
    """Repeats the final cut at full resolution in the blocks whose class is uncertain."""

    image: PreprocessedImage
    color_space: ColorSpace
    blocks: BlockSummary
    models: _ColorModels
    border_mask: Mask
    smoothness: float

    def refine_mask(self, coarse_mask: Mask) -> Mask:
        neighborhoods = _extract_colors(self.blocks.neighborhoods, self.color_space)
        mean_squared_distance = float(
            compute_squared_distances(neighborhoods[:, :1], neighborhoods[:, 1:]).mean()
        )
        uncertain_mask = self.blocks.upsample_mask(
            self._find_uncertain_blocks(coarse_mask), self.image.spatial_shape
        )
        upsampled_mask = self.blocks.upsample_mask(coarse_mask, self.image.spatial_shape)
        mask = upsampled_mask.copy()
        for tile_slices, core_slices in _iterate_refinement_tiles(uncertain_mask, self.blocks.block_size):
            raise_if_cancelled()
            colors = _extract_colors(
                PreprocessedImage.from_channels(self.image.channels8[tile_slices]), self.color_space
            )
            is_uncertain = uncertain_mask[tile_slices]
            log_ratios = np.where(upsampled_mask[tile_slices], np.float32(np.inf), np.float32(-np.inf))
            log_ratios[is_uncertain] = self.models.compute_log_likelihood_ratio(
                _select_masked_colors(colors, is_uncertain)
            )
            if self.image.valid_mask is not None:
                log_ratios[is_uncertain & ~self.image.valid_mask[tile_slices]] = 0
            log_ratios[self.border_mask[tile_slices]] = -np.inf
            graph = ContrastSensitiveCut(colors, self.smoothness, mean_squared_distance)
            mask[tile_slices][core_slices] = graph.compute_min_cut(log_ratios)[core_slices]
        return mask

    def _find_uncertain_blocks(self, coarse_mask: Mask) -> Mask:
        """Return the boundary blocks, and the blocks around an outlier that contradicts ``coarse_mask``."""
        log_ratios = self.models.compute_log_likelihood_ratio(
            _extract_colors(self.blocks.outliers, self.color_space)
        )
        is_contradicted = np.where(coarse_mask, -log_ratios, log_ratios) > _OUTLIER_LOG_LIKELIHOOD_RATIO
        boundary = cv2.morphologyEx(coarse_mask.view(np.uint8), cv2.MORPH_GRADIENT, _SQUARE_FOOTPRINT)
        return (boundary | cv2.dilate(is_contradicted.view(np.uint8), _SQUARE_FOOTPRINT)).view(np.bool_)


def _iterate_refinement_tiles(mask: Mask, block_size: int) -> Iterator[tuple[TileSlices, TileSlices]]:
    """Yield the slices of overlapping tiles and of their cores. The cores cover ``mask`` exactly once."""
    tile_size, overlap = _TILE_SIZE * block_size, _TILE_OVERLAP * block_size
    for top, left in product(range(0, mask.shape[0], tile_size), range(0, mask.shape[1], tile_size)):
        x, y, width, height = cv2.boundingRect(
            mask[top : top + tile_size, left : left + tile_size].view(np.uint8)
        )
        if width:
            extents = ((top + y, height), (left + x, width))
            yield (
                tuple(slice(max(0, start - overlap), start + length + overlap) for start, length in extents),
                tuple(slice(min(start, overlap), min(start, overlap) + length) for start, length in extents),
            )
