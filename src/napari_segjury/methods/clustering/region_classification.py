"""Classification of regions into foreground and background, shared by all region methods.

The background is the region that dominates the image border, together with the regions of similar color and
texture. Position is not used, so an object that touches the border stays foreground and a gap enclosed by
objects stays background.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ..._utils.jit import as_read_only, jit_kernel
from ..._utils.parallel import raise_if_cancelled
from ..._utils.types import Array, Mask
from ...image.components import apply_lookup_table
from ...image.illumination import (
    compute_quadratic_terms,
    fit_quadratic,
    sample_valid_points,
    subsample_indices,
)
from ...image.preprocessed_image import PreprocessedImage

_SCANLINE_COUNT = 48
_GRADIENT_RADIUS = 8  # pixels averaged per side; spans the blurred edge of a faint nucleus
_MIN_EDGE_FRACTION = 0.25
_FRINGE_WIDTH = 2
_FRINGE_MAX_RELATIVE_DISTANCE = 0.45

# fractions of the image size; the inner two outweigh a thin frame
_BORDER_INSETS = (0.0, 0.02, 0.04)
_BORDER_SAMPLE_COUNT = 200
_MIN_BORDER_FRACTION = 0.35
_ILLUMINATION_ITERATIONS = 2
_ILLUMINATION_REGULARIZATION = 1e-4
_TEXTURE_WEIGHT = 2.0
_NOISE_FRACTION = 0.5
_MIN_GRAY_DIFFERENCE = 2.0  # gray levels
_MIN_NOISE_FLOOR = 1e-3
_COMPRESSION_EXPONENT = 0.25
_MAX_SPLITS = 4


class BoundaryCrossings(NamedTuple):
    """The label transitions along sampled rows and columns, and whether each lies on an intensity edge."""

    labels_before: Array
    labels_after: Array
    is_edge: Mask

    def has_sharp_boundary(self, is_selected: Mask) -> bool:
        """Return whether the selected regions' boundary follows edges rather than a smooth gradient."""
        is_edge = self.is_edge[is_selected[self.labels_before] != is_selected[self.labels_after]]
        return bool(np.count_nonzero(is_edge) >= _MIN_EDGE_FRACTION * len(is_edge))


def find_boundary_crossings(pixels: Array, labels: Array) -> BoundaryCrossings:
    """Sample scanlines of a plane or volume. An edge is a gradient above twice the median gradient plus 1."""
    gradient_kernel = np.repeat([[-1, 1]], _GRADIENT_RADIUS, axis=1) / _GRADIENT_RADIUS
    axis_samples = []
    for values, line_labels in ((pixels, labels), (pixels.swapaxes(-2, -3), labels.swapaxes(-1, -2))):
        line_count = line_labels.size // line_labels.shape[-1]
        line_indices = np.unravel_index(
            np.arange(0, line_count, line_count // _SCANLINE_COUNT or 1), line_labels.shape[:-1]
        )
        values, line_labels = values[line_indices], line_labels[line_indices]
        gradients = cv2.filter2D(values, cv2.CV_32F, gradient_kernel).reshape(values.shape)
        gradients = np.sqrt(np.einsum("lpc,lpc->lp", gradients, gradients) / gradients.shape[-1])
        is_transition = line_labels[:, :-1] != line_labels[:, 1:]
        axis_samples.append(
            (
                line_labels[:, :-1][is_transition],
                line_labels[:, 1:][is_transition],
                gradients[:, 1:][is_transition],
                gradients.ravel()[::7],
            )
        )
    labels_before, labels_after, crossing_gradients, sampled_gradients = map(
        np.concatenate, zip(*axis_samples, strict=True)
    )
    return BoundaryCrossings(
        labels_before, labels_after, crossing_gradients > 2 * np.median(sampled_gradients) + 1
    )


def find_fringe_regions(labels: Array, distances: Array, areas: Array) -> Mask:
    """Flag the thin regions on the outer side of a blurred edge. ``distances`` is 0 for background."""
    quantized_distances = np.ceil(distances / (distances.max() or 1) * 255).astype(np.uint8)
    inner_footprint, outer_footprint = (
        np.ones((2 * radius + 1,) * 2, np.uint8) for radius in (_FRINGE_WIDTH, _FRINGE_WIDTH + 1)
    )
    fringe_areas = np.zeros(len(areas))
    for plane in labels.reshape(-1, *labels.shape[-2:]):
        raise_if_cancelled()
        distance_image = apply_lookup_table(quantized_distances, plane)
        is_boundary = (distance_image > 0) & (cv2.erode(distance_image, inner_footprint) == 0)
        is_faint = distance_image < cv2.convertScaleAbs(
            cv2.dilate(distance_image, outer_footprint), alpha=_FRINGE_MAX_RELATIVE_DISTANCE
        )
        fringe_areas += np.bincount(plane[is_boundary & is_faint], minlength=len(areas))
    return fringe_areas > areas / 2


class _RegionStatistics(NamedTuple):
    """One row per region. ``polynomial_terms`` holds the region's means of 1, y, x, y², xy and x²."""

    areas: Array
    mean_colors: Array
    standard_deviations: Array
    polynomial_terms: Array


def select_foreground_regions(image: PreprocessedImage, labels: Array) -> Mask:
    """Return the mask of the regions that differ from the background in color or texture.

    ``labels`` is a plane or volume of region labels from 0. A region need not be connected.
    """
    pixels = image.channels8
    labels = as_read_only(labels.astype(np.int32, copy=False))
    regions = _measure_regions(pixels, labels, image.valid_mask)
    raise_if_cancelled()
    crossings = find_boundary_crossings(pixels, labels)
    background_label = _find_dominant_border_region(regions, _sample_border_labels(image, labels))
    distances = _compute_distance_from_background(
        regions, regions.mean_colors[background_label], regions.standard_deviations[background_label]
    )
    is_foreground = _classify_regions(regions, distances, background_label, crossings)
    sample_points = sample_valid_points(image)
    for _ in range(_ILLUMINATION_ITERATIONS):
        raise_if_cancelled()
        background_points = tuple(axis[~is_foreground[labels[sample_points]]] for axis in sample_points)
        if not background_points[0].size:
            break
        illumination_coefficients = fit_quadratic(
            compute_quadratic_terms(background_points, image.spatial_shape),
            pixels[background_points],
            _ILLUMINATION_REGULARIZATION,
        )
        expected_colors = np.einsum("rt,tc->rc", regions.polynomial_terms, illumination_coefficients)
        distances = _compute_distance_from_background(
            regions, expected_colors, np.median(regions.standard_deviations[labels[background_points]])
        )
        is_foreground = _classify_regions(regions, distances, background_label, crossings)
    is_foreground &= ~find_fringe_regions(labels, distances * is_foreground, regions.areas)
    return apply_lookup_table(is_foreground.view(np.uint8), labels).view(bool)


def _measure_regions(pixels: Array, labels: Array, valid_mask: Mask | None) -> _RegionStatistics:
    region_count, channel_count = int(labels.max()) + 1, pixels.shape[-1]
    if valid_mask is not None:
        labels = np.where(valid_mask, labels, np.int32(region_count))
    sums = np.zeros((region_count + 1, 10))
    label_rows = as_read_only(labels).reshape(-1, labels.shape[-1])
    _accumulate_region_sums(
        as_read_only(pixels).reshape(len(label_rows), -1), label_rows, labels.shape[-2], sums
    )
    areas = sums[:region_count, 0]
    means = sums[:region_count] / np.maximum(areas, 1)[:, None]
    colors = means[:, 7 : 7 + channel_count]
    variances = (means[:, 6] - np.square(colors).sum(axis=1)) / channel_count
    return _RegionStatistics(areas, colors, np.sqrt(np.maximum(variances, 0)), means[:, :6])


@jit_kernel
def _accumulate_region_sums(pixels: Array, labels: Array, height: int, sums: Array) -> None:
    """Add the six polynomial terms, squared values and channel values of each label run to ``sums``."""
    width = labels.shape[1]
    channel_count = pixels.shape[1] // width
    for row in range(len(labels)):
        y = row % height / height - 0.5
        run_start = 0
        square_sum = red_sum = green_sum = blue_sum = np.int64(0)
        for column in range(width):
            value = np.int64(pixels[row, column * channel_count])
            red_sum, square_sum = red_sum + value, square_sum + value * value
            if channel_count == 3:
                green, blue = np.int64(pixels[row, column * 3 + 1]), np.int64(pixels[row, column * 3 + 2])
                green_sum = green_sum + green
                blue_sum = blue_sum + blue
                square_sum = square_sum + green * green + blue * blue
            if column + 1 == width or labels[row, column + 1] != labels[row, column]:
                run_length = column + 1 - run_start
                x = (run_start + column) / (2 * width) - 0.5
                xx = x * x + (run_length * run_length - 1) / (12 * width * width)
                for index, term in enumerate((1.0, y, x, y * y, x * y, xx)):
                    sums[labels[row, column], index] += run_length * term
                for index, run_sum in enumerate((square_sum, red_sum, green_sum, blue_sum)):
                    sums[labels[row, column], 6 + index] += run_sum
                run_start = column + 1
                square_sum = red_sum = green_sum = blue_sum = np.int64(0)


def _sample_border_labels(image: PreprocessedImage, labels: Array) -> Array:
    sample_indices = subsample_indices(len(image.border_indices[0]), _BORDER_SAMPLE_COUNT)
    *planes, rows, columns = (axis[sample_indices] for axis in image.border_indices)
    border_labels = []
    for inset in _BORDER_INSETS:
        inset_indices = [
            np.rint(
                axis_indices + inset * (axis_indices.min() + axis_indices.max() - 2 * axis_indices)
            ).astype(np.intp)
            for axis_indices in (rows, columns)
        ]
        border_labels.append(labels[image.select_valid_indices((*planes, *inset_indices))])
    return np.concatenate(border_labels)


def _find_dominant_border_region(regions: _RegionStatistics, border_labels: Array) -> int:
    """Return the region whose color is most frequent on the border, even if many regions have that color."""
    candidates = np.unique(border_labels)
    distances = _compute_color_distance(
        regions.mean_colors[candidates, None], regions.mean_colors[border_labels]
    )
    nearest_distances = np.sort(distances)[:, : int(_MIN_BORDER_FRACTION * len(border_labels)) + 1]
    border_counts = np.bincount(border_labels)[candidates]
    return int(candidates[np.lexsort((-border_counts, nearest_distances.sum(axis=1)))[0]])


def _compute_color_distance(colors: Array, other_colors: Array) -> Array:
    difference = colors - other_colors
    return np.sqrt(np.einsum("...c,...c->...", difference, difference) / difference.shape[-1])


def _compute_distance_from_background(
    regions: _RegionStatistics, background_colors: Array, background_deviation: float
) -> Array:
    """Return each region's distance from the background's color and texture, in gray levels."""
    excess_deviations = np.maximum(regions.standard_deviations - background_deviation, 0)
    return np.sqrt(
        _compute_color_distance(regions.mean_colors, background_colors) ** 2
        + _TEXTURE_WEIGHT * excess_deviations**2
    ) * (regions.areas > 0)


def _classify_regions(
    regions: _RegionStatistics, distances: Array, background_label: int, crossings: BoundaryCrossings
) -> Mask:
    """Flag the foreground regions: the lowest Otsu split of ``distances`` that has a sharp boundary."""
    # Distances are clipped to the noise floor. Otherwise the split would follow background variation instead
    # of a few small objects.
    noise_floor = min(
        max(_NOISE_FRACTION * regions.standard_deviations[background_label], _MIN_GRAY_DIFFERENCE),
        distances.max() / 2,
    )
    noise_floor = max(noise_floor, _MIN_NOISE_FLOOR)
    scores = np.maximum(distances, noise_floor)
    scores[background_label] = noise_floor
    # Compression places the split between background and pale tissue, not between pale and dark tissue.
    scores **= _COMPRESSION_EXPONENT
    first_split = is_foreground = _split_by_otsu(scores, regions.areas)
    for _ in range(_MAX_SPLITS):
        if is_foreground.any() and crossings.has_sharp_boundary(is_foreground):
            return is_foreground
        # The previous split followed uneven illumination.
        is_foreground = _split_by_otsu(scores, regions.areas * is_foreground)
    return first_split


def _split_by_otsu(values: Array, weights: Array) -> Mask:
    """Flag the ``values`` above their weighted Otsu threshold."""
    order = np.flatnonzero(weights)[np.argsort(values[weights > 0], kind="stable")]
    if len(order) < 2:
        return np.zeros(len(values), bool)
    cumulative_weights, cumulative_moments = np.cumsum(weights[order]), np.cumsum((values * weights)[order])
    between_variances = (
        cumulative_moments[-1] * cumulative_weights / cumulative_weights[-1] - cumulative_moments
    )[:-1] ** 2 / (cumulative_weights * (cumulative_weights[-1] - cumulative_weights))[:-1]
    return values > values[order[np.argmax(between_variances)]]
