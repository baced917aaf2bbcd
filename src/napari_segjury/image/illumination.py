"""Estimating smooth illumination, and detecting pixels outside the field of view.

A large bright specimen on black looks similar, so each test is strict and an ambiguous image is unchanged.
"""

import cv2
import numpy as np

from .._utils.types import Array, Mask, Shape
from .preprocessed_image import PreprocessedImage

_SAMPLE_POINT_COUNT = 6000
_TRIMMING_ITERATIONS = 6
_OUTLIER_FACTOR = 3  # times the median error

_MIN_IMAGE_SIZE = 64
_MIN_MATCH_FRACTION = 0.9

_MIN_RUN_LENGTH = 33  # pixels; natural boundaries rarely follow a row or a column this far
_MIN_PADDED_BORDER_FRACTION = 0.1
_MAX_PADDING_FRACTION = 0.6  # of the image

_MAX_POLYGON_CORNERS = 8  # of the intersection of two rectangles
_POLYGON_TOLERANCE = 2  # pixels

_MIN_APERTURE_CONTRAST = 32  # gray levels between exterior and interior
_MIN_APERTURE_EXTENT = 0.7  # of the image's shorter side
_MAX_LIT_AREA_RATIO = 1.15
_MIN_FIELD_FRACTION = 0.1  # of the image
_APERTURE_MARGIN_FRACTION = 0.015  # of the image's shorter side
_MIN_EDGE_RATIO = 8
_SUBSAMPLED_SIZE = 400


def subsample_indices(count: int, max_count: int) -> Array:
    """Return up to ``max_count`` of ``range(count)``, in golden-ratio steps to avoid aliasing with rows."""
    if count <= max_count:
        return np.arange(count)
    return np.sort((np.arange(max_count) * (5**0.5 - 1) / 2 % 1 * count).astype(np.intp))


def sample_valid_points(image: PreprocessedImage) -> tuple[Array, ...]:
    """Return the coordinates of a sample of valid pixels, for fitting the illumination."""
    return image.select_valid_indices(
        np.unravel_index(
            subsample_indices(int(np.prod(image.spatial_shape)), _SAMPLE_POINT_COUNT), image.spatial_shape
        )
    )


def compute_quadratic_terms(points: tuple[Array, ...], shape: Shape) -> Array:
    """Return the rows 1, y, x, y², xy and x² at ``points`` in an image of ``shape``."""
    y, x = (points[axis] / shape[axis] - 0.5 for axis in (-2, -1))
    return np.stack([np.ones_like(y), y, x, y * y, x * y, x * x])


def fit_quadratic(terms: Array, values: Array, regularization: float = 1e-8) -> Array:
    """Return the least-squares coefficients of ``terms``, one column per channel of ``(N, C)`` ``values``.

    ``regularization`` is the ridge penalty on the non-constant terms; it also resolves collinear points.
    """
    # Unlike BLAS, einsum adds in the same order whatever the number of threads.
    normal_matrix = np.einsum("tp,up->tu", terms, terms) + np.diag([0, 1, 1, 1, 1, 1]) * regularization * len(
        values
    )
    return np.linalg.solve(normal_matrix, np.einsum("tp,pc->tc", terms, values.astype(float)))


def correct_vignetting(plane: PreprocessedImage) -> Array:
    """Return the uint8 channels of ``plane`` divided by a Gaussian falloff fitted to its valid pixels."""
    pixels, points = plane.channels8, sample_valid_points(plane)
    log_values = np.log(pixels[points] + 1.0)
    coefficients = _fit_robust_quadratic(compute_quadratic_terms(points, plane.spatial_shape), log_values)
    coefficients[0] -= np.median(log_values, axis=0)
    y, x = (np.arange(size, dtype=np.float32) / size - 0.5 for size in plane.spatial_shape)
    y = y[:, None]
    corrected = np.empty_like(pixels)
    for channel, (constant, dy, dx, dyy, dxy, dxx) in enumerate(coefficients.T.tolist()):
        log_illumination = constant + (dy + dyy * y) * y + (dx + dxx * x + dxy * y) * x
        corrected[..., channel] = np.minimum(
            pixels[..., channel] * np.exp(-log_illumination.clip(-5, 5)) + 0.5, 255
        )
    return corrected


def _fit_robust_quadratic(terms: Array, values: Array) -> Array:
    """Fit by iteratively trimmed least squares, so that objects do not bias the coefficients."""

    def compute_errors(coefficients: Array) -> Array:
        return np.square(values - np.einsum("tp,tc->pc", terms, coefficients)).sum(axis=1)

    constant_fit = np.outer(np.eye(len(terms))[0], np.median(values, axis=0))
    candidates = []
    for coefficients in (
        constant_fit,
        fit_quadratic(terms, values),
    ):  # a large central object biases the second start
        for _ in range(_TRIMMING_ITERATIONS):
            errors = compute_errors(coefficients)
            is_inlier = errors <= _OUTLIER_FACTOR**2 * np.median(errors)
            coefficients = fit_quadratic(terms[:, is_inlier], values[is_inlier])
        candidates.append(coefficients)
    return min(candidates, key=lambda coefficients: float(np.median(compute_errors(coefficients))))


def exclude_out_of_field(image: PreprocessedImage) -> PreprocessedImage:
    """Mark the out-of-field pixels of ``image`` as invalid, and correct vignetting inside an aperture.

    Return ``image`` itself if it has no such pixels.
    """
    if len(image.spatial_shape) != 2 or min(image.spatial_shape) < _MIN_IMAGE_SIZE:
        return image
    if (field := detect_unpadded_field(image)) is not None:
        image = image.restrict_to_field(field)
    if (field := _detect_aperture_field(image)) is None:
        return image
    # Rescaling over the full image keeps the exterior's black level, which the division requires.
    field_image = PreprocessedImage.from_channels(image.channels8).restrict_to_field(field)
    corrected = PreprocessedImage.from_channels(correct_vignetting(field_image), spacing=image.spacing)
    return corrected.restrict_to_field(field)


def detect_unpadded_field(
    plane: PreprocessedImage, max_padding_fraction: float = _MAX_PADDING_FRACTION
) -> Mask | None:
    """Return the mask of pixels that are not padding, which has one value and axis-aligned edges."""
    gray, border_values = plane.gray, plane.select_border_values(plane.gray)
    for value in {0, *gray[[0, 0, -1, -1], [0, -1, 0, -1]].tolist()}:
        border_count = np.count_nonzero(border_values == value)
        if border_count <= _MIN_PADDED_BORDER_FRACTION * border_values.size:
            continue
        is_equal = gray == value
        if np.count_nonzero(is_equal) > max_padding_fraction * is_equal.size:
            continue
        padding = _select_long_runs(is_equal, axis=0) | _select_long_runs(is_equal, axis=1)
        padded_border_count = np.count_nonzero(plane.select_border_values(padding))
        if padded_border_count < _MIN_MATCH_FRACTION * border_count or not is_rectilinear(padding):
            continue
        field = ~padding if plane.valid_mask is None else ~padding & plane.valid_mask
        if _has_texture(gray, field):
            return field
    return None


def detect_rotated_field(gray: Array) -> Mask | None:
    """Return the convex polygon that a rotation or a registration left within zeros, or None."""
    is_nonzero = gray != 0
    contours, _ = cv2.findContours(is_nonzero.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if len(contours) != 1:
        return None
    polygon = cv2.approxPolyDP(contours[0], _POLYGON_TOLERANCE, closed=True)
    if len(polygon) > _MAX_POLYGON_CORNERS or not cv2.isContourConvex(polygon):
        return None
    area, nonzero_count = cv2.contourArea(polygon), np.count_nonzero(is_nonzero)
    if area < (1 - _MAX_PADDING_FRACTION) * gray.size or not 0.99 * area < nonzero_count < 0.99 * gray.size:
        return None
    # Interpolation blends the outermost pixels with the padding.
    filled = cv2.drawContours(np.zeros(gray.shape, np.uint8), contours, 0, 1, cv2.FILLED)
    field = cv2.erode(filled, None, iterations=_POLYGON_TOLERANCE).view(bool)
    return field if _has_texture(gray, field) else None


def _has_texture(gray: Array, field: Mask) -> bool:
    """Return whether ``field`` is more than the constant regions of a synthetic image."""
    # Not gray8, in which saturated padding can compress the field to a few levels.
    edge_strengths = _sample_edge_strengths(gray.astype(np.float32), field)
    return bool(np.count_nonzero(edge_strengths) > len(edge_strengths) / 4)


def is_rectilinear(mask: Mask) -> bool:
    boundaries = mask[:, 1:] != mask[:, :-1], mask[1:] != mask[:-1]
    straight_length = sum(
        np.count_nonzero(_select_long_runs(boundary, axis)) for axis, boundary in enumerate(boundaries)
    )
    return bool(straight_length > _MIN_MATCH_FRACTION * sum(map(np.count_nonzero, boundaries)))


def _select_long_runs(mask: Mask, axis: int) -> Mask:
    footprint = np.ones((1, _MIN_RUN_LENGTH) if axis else (_MIN_RUN_LENGTH, 1), np.uint8)
    return cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, footprint).view(bool)


def _detect_aperture_field(plane: PreprocessedImage) -> Mask | None:
    """Return the mask of a large, convex, symmetric aperture with a dark exterior and a smooth interior."""
    gray, (height, width) = plane.gray8, plane.spatial_shape
    dark_level = float(np.median(plane.select_border_values(gray)))
    light_level = float(
        np.quantile(_subsample_plane(gray[height // 4 : -height // 4, width // 4 : -width // 4]), 0.75)
    )
    if light_level < max(2 * dark_level, dark_level + _MIN_APERTURE_CONTRAST):
        return None
    hull_mask = _find_symmetric_hull(gray > round(dark_level + (light_level - dark_level) / 4))
    if hull_mask is None:
        return None
    # Uneven illumination decays gradually, and objects may lie outside its brightest part.
    lit_mask = hull_mask | (gray > round(dark_level + (light_level - dark_level) / 8))
    if np.count_nonzero(lit_mask) > _MAX_LIT_AREA_RATIO * np.count_nonzero(hull_mask):
        return None
    footprint = np.ones((2 * round(_APERTURE_MARGIN_FRACTION * min(height, width)) + 1,) * 2, np.uint8)
    field = cv2.erode(hull_mask.view(np.uint8), footprint).view(bool)
    field = field if plane.valid_mask is None else field & plane.valid_mask
    if np.count_nonzero(field) < _MIN_FIELD_FRACTION * field.size:
        return None
    median_strength, max_strength = np.quantile(_sample_edge_strengths(gray, field), (0.5, 0.997))
    return field if max_strength > _MIN_EDGE_RATIO * median_strength > 0 else None


def _find_symmetric_hull(mask: Mask) -> Mask | None:
    """Return the filled hull of the largest component, if that is large, nearly convex and symmetric."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    contour = max(contours, key=cv2.contourArea)
    hull = cv2.convexHull(contour)
    left, top, width, height = cv2.boundingRect(hull)
    if min(width, height) < _MIN_APERTURE_EXTENT * min(mask.shape):
        return None
    hull_mask = cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), hull, 1).view(bool)
    cropped_hull = hull_mask[top : top + height, left : left + width]
    regular_area = min(cv2.contourArea(contour), np.count_nonzero(cropped_hull & cropped_hull[::-1, ::-1]))
    area = np.count_nonzero(cropped_hull)
    return hull_mask if regular_area >= _MIN_MATCH_FRACTION * area and area >= cropped_hull.size / 2 else None


def _sample_edge_strengths(gray: Array, field: Mask) -> Array:
    """Return the 3×3 morphological gradient of ``gray`` at a subsample of ``field``."""
    return _subsample_plane(cv2.morphologyEx(gray, cv2.MORPH_GRADIENT, None))[_subsample_plane(field)]


def _subsample_plane(values: Array) -> Array:
    step = 1 + min(values.shape) // _SUBSAMPLED_SIZE
    return values[::step, ::step]
