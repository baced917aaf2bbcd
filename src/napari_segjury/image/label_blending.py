"""Detecting interpolated or lossily compressed masks, and quantizing them to their dominant values.

All statistics use only runs and boundary pixels, which are few in a real mask. The parameter ``colors`` has
one row per entry of ``runs.values``: one gray value or three RGB components.
"""

from dataclasses import dataclass

import numpy as np

from .._utils.errors import InputError
from .._utils.types import Array
from .label_runs import RunLengthLabels

MIN_BLENDABLE_VALUE = 32
"""Masks whose values are all below this are treated as exact labels."""

_NOISE_TOLERANCE = 1 / 12  # the amplitude of compression noise, as a fraction of the largest value
_MIN_COLOR_SEPARATION = 3 / 8  # a color at this relative distance from all blends is itself dominant
_MAX_DOMINANT_VALUES = 24
_MAX_EDGE_WIDTH = 6  # pixels; a wider band of intermediate values is a region, not a blended edge
_MIN_INSTANCE_VALUES = 3  # fewer intermediate values may be thin classes
_MIN_INTERPOLATED_RUN_FRACTION = 0.15
_MIN_COMPONENTS_PER_VALUE = 4
_MAX_STRAY_COUNT = 15  # pixels of one value; also 1 in 50,000 pixels, if that is more
_MAX_STRAY_VALUES = 32
_MAX_STRAY_FRACTION = 0.01  # of the pixels outside the largest class
_MAX_CLASSES_WITH_STRAYS = 11


@dataclass(frozen=True)
class _ValueStatistics:
    """Spatial statistics, each with one entry per unique value of a mask.

    Attributes
    ----------
    is_solid
        Most pixels of the value lie inside compact regions.
    is_scattered
        The value forms several small connected components.
    is_gradient
        Its pixels often lie between a darker and a brighter neighbor.
    is_contour_band
        It is one of many contour bands, and is adjacent only to the next lower and higher ones.
    uniform_counts
        The number of its pixels whose neighbors are all within the noise tolerance.
    """

    is_solid: Array
    is_scattered: Array
    is_gradient: Array
    is_contour_band: Array
    uniform_counts: Array


def is_blended(runs: RunLengthLabels, colors: Array) -> bool:
    """Return whether the mask has outlier values along the edges of, or close in value to, dominant ones."""
    if len(colors) <= 2 or colors.max() < MIN_BLENDABLE_VALUE:
        return False
    tolerance = _NOISE_TOLERANCE * colors.max()
    statistics = _compute_value_statistics(runs, colors, tolerance)
    is_outlier = statistics.is_contour_band | (
        ~statistics.is_solid & (statistics.is_scattered | statistics.is_gradient)
    )
    if not is_outlier.any() or _has_sequential_labels(runs, statistics):
        return False
    dominant_indices = _find_dominant_values(runs, colors, statistics)
    is_outlier[dominant_indices] = False
    is_near_dominant = _compute_color_distances(colors, colors[dominant_indices]) <= tolerance
    is_artifact = is_outlier & (is_near_dominant | statistics.is_gradient | statistics.is_contour_band)
    if np.count_nonzero(is_outlier) == 1 and not is_near_dominant[is_outlier].any():
        return False  # blending produces many values; a single one is a thin class, such as a boundary
    is_label = ~is_artifact & (is_outlier | statistics.is_solid | ~is_near_dominant)
    is_label[dominant_indices] = False
    return bool(is_artifact.any() and is_artifact.sum() > (is_label.sum() + 1) / 2)


def quantize_to_dominant_values(runs: RunLengthLabels, colors: Array, name: str) -> tuple[Array, Array]:
    """Return the dominant colors, darkest first, and the index of the nearest one for each of ``colors``."""
    tolerance = _NOISE_TOLERANCE * colors.max()
    statistics = _compute_value_statistics(runs, colors, tolerance)
    dominant_colors = colors[np.sort(_find_dominant_values(runs, colors, statistics))]
    distances = _compute_color_distances(colors, dominant_colors)
    # Much of a compressed mask is still constant, whereas a photograph has noise everywhere.
    is_flat = runs.counts[distances <= tolerance / 16].sum() >= runs.counts.sum() / 3
    if (
        len(dominant_colors) > _MAX_DOMINANT_VALUES
        or not is_flat
        or _has_wide_blended_regions(runs, distances > tolerance)
    ):
        raise make_invalid_mask_error(name, colors)
    is_dim_gray = colors.shape[1] == 1 and colors.max() < (1 - _NOISE_TOLERANCE) * 255
    if is_dim_gray and _count_solid_values(runs, distances > tolerance) >= _MIN_INSTANCE_VALUES:
        raise make_blended_instances_error(name)
    # Compression can offset black and white by a few levels.
    full_scale = 255 if colors.max() <= 255 else 65535
    is_saturated = dominant_colors >= (1 - _NOISE_TOLERANCE) * full_scale
    dominant_colors = np.where(
        dominant_colors <= tolerance, 0, np.where(is_saturated, full_scale, dominant_colors)
    )
    # The reversed order makes argmin resolve a tie in favor of the brighter color.
    squared_distances = np.stack(
        [np.square(colors - color).sum(axis=1) for color in dominant_colors[::-1]], axis=1
    )
    return dominant_colors, len(dominant_colors) - 1 - squared_distances.argmin(axis=1)


def remove_stray_values(runs: RunLengthLabels, colors: Array) -> tuple[Array, int] | None:
    """Give a few isolated pixels in a class mask the class around them.

    Return the corrected ``runs.codes`` and the number of changed pixels, or None if there are no such pixels.
    """
    if (
        not 2 < len(colors) <= _MAX_CLASSES_WITH_STRAYS + _MAX_STRAY_VALUES
        or colors.max() < MIN_BLENDABLE_VALUE
    ):
        return None
    is_stray = runs.counts <= max(_MAX_STRAY_COUNT, runs.codes.size / 50_000)
    class_counts = runs.counts[~is_stray]
    if (
        not 0 < np.count_nonzero(is_stray) <= _MAX_STRAY_VALUES
        or not 2 <= len(class_counts) <= _MAX_CLASSES_WITH_STRAYS
        or runs.counts[is_stray].sum() > _MAX_STRAY_FRACTION * (class_counts.sum() - class_counts.max())
        or not _are_class_colors(colors[~is_stray])
    ):
        return None
    rows, plane_height = runs.rows, runs.codes.shape[-2]
    y, x = np.nonzero(runs.map_values(is_stray).reshape(rows.shape))
    dy, dx = np.indices((3, 3)).reshape(2, 1, 9) - 1
    plane_tops = (y - y % plane_height)[:, None]
    neighbor_rows = np.clip(y[:, None] + dy, plane_tops, plane_tops + plane_height - 1)
    neighbors = np.searchsorted(
        runs.values, rows[neighbor_rows, np.clip(x[:, None] + dx, 0, rows.shape[1] - 1)]
    )
    if is_stray[neighbors].all(axis=1).any():
        return None  # a patch with an interior is a small object
    distances = np.square(colors[neighbors] - colors[neighbors[:, 4:5]]).sum(axis=2)
    nearest = np.where(is_stray[neighbors], np.inf, distances).argmin(axis=1)
    corrected = rows.copy()
    corrected[y, x] = runs.values[neighbors[np.arange(len(y)), nearest]]
    return corrected.reshape(runs.codes.shape), len(y)


def _are_class_colors(colors: Array) -> bool:
    """Return whether ``colors`` were chosen to be distinguishable, unlike the labels of instances."""
    differences = np.abs(colors[:, None] - colors).max(axis=2)[np.triu_indices(len(colors), 1)]
    if colors.max() < MIN_BLENDABLE_VALUE or differences.min() <= _NOISE_TOLERANCE * colors.max():
        return False
    if colors.shape[1] == 3 or colors.max() in (255, 65535):
        return True
    return len(colors) > 2 and bool(np.ptp(np.diff(colors[:, 0])) <= 1)


def has_interpolated_labels(runs: RunLengthLabels) -> bool:
    """Return whether objects are bordered by the values between their labels and their neighbors' labels."""
    indices, lengths = runs.value_indices, runs.lengths
    is_single_pixel, min_run_count = lengths[1:-1] == 1, _MIN_INTERPOLATED_RUN_FRACTION * len(indices)
    if len(runs.values) < _MIN_INSTANCE_VALUES + 2 or np.count_nonzero(is_single_pixel) < min_run_count:
        return False
    is_rising = indices[1:] > indices[:-1]
    is_intermediate = (is_rising[1:] == is_rising[:-1]) & is_single_pixel
    if np.count_nonzero(is_intermediate) < min_run_count:
        return False
    foreground_lengths = lengths[indices > 0]
    has_wide_objects = 2 * foreground_lengths[foreground_lengths >= 3].sum() > foreground_lengths.sum()
    if not has_wide_objects or len(np.unique(indices[1:-1][is_intermediate])) < _MIN_INSTANCE_VALUES:
        return False
    from skimage.measure import label

    # The corners of small confluent objects look the same, but are connected to their objects.
    component_count = label(runs.codes, return_num=True)[1]
    return bool(component_count >= _MIN_COMPONENTS_PER_VALUE * len(runs.values))


def make_blended_instances_error(name: str) -> InputError:
    """Return the error for instance labels that were interpolated or compressed with loss."""
    return InputError(
        f"{name} looks like labels that were resized with interpolation or saved as JPEG, which mixes their "
        'values. Export it again without either, give a cut-off, or read it as "instances" if it is exact.',
        parameter=("cutoff", "kind"),
    )


def make_invalid_mask_error(name: str, values: Array) -> InputError:
    """Return the error for a mask whose ``values`` are intensities or probabilities."""
    return InputError(
        f"{name} looks like a probability map or an image: values from {values.min():g} to {values.max():g} "
        'fill whole areas. Give a cut-off, or read it as "instances" if each value is a label.',
        parameter=("cutoff", "kind"),
    )


def _compute_value_statistics(runs: RunLengthLabels, colors: Array, tolerance: float) -> _ValueStatistics:
    center, left, right, up, down, up_left, up_right = _gather_boundary_neighborhoods(runs)

    def sum_by_value(pixel_weights: Array) -> Array:
        return np.bincount(center, pixel_weights, minlength=len(runs.values))

    neighbors = (left, right, up, down)
    differences = [colors[neighbor] - colors[center] for neighbor in neighbors]
    contact_counts = sum_by_value(np.sum([neighbor != center for neighbor in neighbors], axis=0))
    consecutive_contact_counts = sum_by_value(
        np.sum([(neighbor != center) & (np.abs(neighbor - center) <= 2) for neighbor in neighbors], axis=0)
    )
    component_counts = sum_by_value(
        (left != center) & (up != center) & (up_left != center) & (up_right != center)
    )
    is_intermediate = (differences[0] * differences[1]).sum(axis=1) < 0
    is_intermediate |= (differences[2] * differences[3]).sum(axis=1) < 0
    is_edge = np.any([np.abs(difference).max(axis=1) > tolerance for difference in differences], axis=0)
    return _ValueStatistics(
        is_solid=contact_counts <= 1.2 * runs.counts,  # a 4×4 square has one contact per pixel
        is_scattered=(component_counts >= 3) & (runs.counts < 4 * component_counts),
        is_gradient=sum_by_value(is_intermediate) >= runs.counts / 4,
        is_contour_band=(consecutive_contact_counts >= 0.75 * contact_counts) & (len(runs.values) >= 32),
        uniform_counts=runs.counts - sum_by_value(is_edge),
    )


def _gather_boundary_neighborhoods(runs: RunLengthLabels) -> list[Array]:
    """Return indices into ``runs.values`` for the boundary pixels and for six neighbors of each."""
    rows = runs.rows
    height, width = rows.shape
    is_boundary = np.zeros(rows.shape, bool)
    is_boundary[:, 1:] = differs_horizontally = rows[:, 1:] != rows[:, :-1]
    is_boundary[:, :-1] |= differs_horizontally
    differs_vertically = rows[1:] != rows[:-1]
    is_boundary[1:] |= differs_vertically
    is_boundary[:-1] |= differs_vertically
    y, x = np.divmod(np.flatnonzero(is_boundary), width)
    up, down = np.maximum(y - 1, 0), np.minimum(y + 1, height - 1)
    left, right = np.maximum(x - 1, 0), np.minimum(x + 1, width - 1)
    neighborhood = [(y, x), (y, left), (y, right), (up, x), (down, x), (up, left), (up, right)]
    if runs.values[-1] >= 2**16:  # a lookup table is faster than a search, but too large for RGB codes
        return [np.searchsorted(runs.values, rows[coordinates]) for coordinates in neighborhood]
    lookup_table = np.zeros(int(runs.values[-1]) + 1, np.intp)
    lookup_table[runs.values] = np.arange(len(runs.values))
    return [lookup_table[rows[coordinates]] for coordinates in neighborhood]


def _has_sequential_labels(runs: RunLengthLabels, statistics: _ValueStatistics) -> bool:
    """Return whether the values are consecutive labels of small objects, however densely packed."""
    is_consecutive = runs.values[-1] - runs.values[1] == len(runs.values) - 2 and runs.values[0] <= 1
    return bool(is_consecutive and not statistics.is_scattered[1:].any() and runs.counts[1:].max() < 16)


def _find_dominant_values(runs: RunLengthLabels, colors: Array, statistics: _ValueStatistics) -> list[int]:
    """Return the indices of the ``colors`` that are modes of the histogram."""
    tolerance = _NOISE_TOLERANCE * colors.max()
    dominant_indices: list[int] = []
    remaining_counts = statistics.uniform_counts.copy()
    while len(dominant_indices) <= _MAX_DOMINANT_VALUES and remaining_counts.max() >= 4:
        peak_index = int(remaining_counts.argmax())
        distances = _compute_color_distances(colors, colors[[peak_index]])
        is_near = distances <= tolerance
        pixel_count = runs.counts[is_near].sum()
        is_peak = runs.counts[distances <= tolerance / 4].sum() >= pixel_count / 2
        if is_peak and statistics.uniform_counts[is_near].sum() >= pixel_count / 4:
            dominant_indices.append(peak_index)
        remaining_counts[is_near] = 0
    return _add_thin_structure_values(dominant_indices or [int(runs.counts.argmax())], colors, runs.counts)


def _add_thin_structure_values(dominant_indices: list[int], colors: Array, counts: Array) -> list[int]:
    """Append the values of thin structures, which have no uniform pixels but are not blends of the others."""
    tolerance = _NOISE_TOLERANCE * colors.max()
    unassigned_count = counts[_compute_color_distances(colors, colors[dominant_indices]) > tolerance].sum()
    distances = np.full(len(colors), np.inf)
    for position, index in enumerate(dominant_indices):  # the loop appends to the list
        for other_index in dominant_indices[: position + 1]:
            distances = np.minimum(
                distances, _compute_blend_distances(colors, colors[index], colors[other_index])
            )
        if position + 1 < len(dominant_indices) or len(dominant_indices) > _MAX_DOMINANT_VALUES:
            continue
        # JPEG produces a few pixels of a spurious color where two classes meet.
        is_separate = counts[distances > _MIN_COLOR_SEPARATION * colors.max()].sum() > unassigned_count / 20
        if is_separate or (len(dominant_indices) == 1 and distances.max() > tolerance):
            farthest_indices = np.flatnonzero(distances >= distances.max() - tolerance)
            dominant_indices.append(int(farthest_indices[counts[farthest_indices].argmax()]))
    return dominant_indices


def _compute_color_distances(colors: Array, reference_colors: Array) -> Array:
    """Return the Chebyshev distance from each of ``colors`` to the nearest of ``reference_colors``."""
    return np.min([np.abs(colors - reference).max(axis=1) for reference in reference_colors], axis=0)


def _compute_blend_distances(colors: Array, first: Array, second: Array) -> Array:
    """Return the Chebyshev distance from each of ``colors`` to its projection on a line segment."""
    direction = second - first
    fractions = np.clip((colors - first) @ direction / max(direction @ direction, 1), 0, 1)
    return np.abs(colors - first - fractions[:, None] * direction).max(axis=1)


def _count_solid_values(runs: RunLengthLabels, is_candidate: Array) -> int:
    """Return how many of the values flagged in ``is_candidate`` fill a square of 3×3 pixels."""
    import cv2

    candidates = runs.map_values((runs.values * is_candidate).astype(np.uint8)).reshape(runs.rows.shape)
    footprint = np.ones((3, 3), np.uint8)
    is_constant = cv2.erode(candidates, footprint) == cv2.dilate(candidates, footprint)
    return int(np.count_nonzero(np.bincount(candidates[is_constant])[1:]))


def _has_wide_blended_regions(runs: RunLengthLabels, is_intermediate: Array) -> bool:
    """Return whether the values flagged in ``is_intermediate`` cover more than thin lines along edges."""
    import cv2

    mask = runs.map_values(is_intermediate.astype(np.uint8)).reshape(runs.rows.shape)
    footprint = np.ones((_MAX_EDGE_WIDTH, _MAX_EDGE_WIDTH), np.uint8)
    interior = cv2.erode(mask, footprint, borderType=cv2.BORDER_CONSTANT, borderValue=0)
    pixel_count = runs.counts[is_intermediate].sum()
    return bool(np.count_nonzero(interior) > pixel_count / 20 or pixel_count > mask.size / 2)
