"""Reading and writing ImageJ ROIs and ROI sets."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi

from .._utils.atomic_write import atomic_write
from .._utils.errors import InputError
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array
from .formats import read_magic_bytes
from .polygons import AnnotationSet, Polygon, assign_missing_labels, make_ellipse_ring
from .stack_positions import ANY_POSITION, StackPosition

if TYPE_CHECKING:
    from .contours import ContourSet

_CLOSED_ROI_TYPES = (ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED, ROI_TYPE.RECT, ROI_TYPE.OVAL)
_LABEL_NAME_PATTERN = re.compile(r"label-([1-9]\d*)-\d+")
_SLICE_NAME_PATTERN = re.compile(r"(\d{4,6})-\d{4,6}-\d{4}")  # the ROI Manager's default name on a stack
_ROI_FILENAME_PATTERN = re.compile(r"(.*/)?[^./][^/]*\.roi", re.IGNORECASE)
_MAX_ROI_BYTES = 2**28
_MAX_CURVE_POINTS, _MAX_POINTS_PER_BYTE = 2**24, 4  # a few bytes can describe a curve of 100,000 points
_MAX_COORDINATE = 60535  # ImageJ reads larger 16-bit values as negative
# A composite ROI is a Java path: each segment is a type code followed by its points.
_SEGMENT_MOVE, _SEGMENT_LINE, _SEGMENT_CLOSE = 0, 1, 4
_POINTS_PER_SEGMENT = {_SEGMENT_MOVE: 1, _SEGMENT_LINE: 1, 2: 2, 3: 3, _SEGMENT_CLOSE: 0}
# ImageJ includes the pixel centers on the right and bottom edges of a polygon.
_TIE_BREAK_OFFSET = np.array([1e-7, 1e-10])


def read_rois(path: Path) -> AnnotationSet:
    """Read an ROI or an ROI set. The class of an ROI is its group, or else its name without the numbering."""
    entries = list(_iter_roi_entries(path))
    rois = [_decode_roi(content) for _, content in entries]
    remaining_point_count = _MAX_CURVE_POINTS + _MAX_POINTS_PER_BYTE * sum(
        len(content) for _, content in entries
    )
    stored_labels = [
        int(match[1]) if (match := _LABEL_NAME_PATTERN.fullmatch(roi.name)) else 0 for roi in rois
    ]
    polygons = []
    for roi, (filename, _), stored_label, label in zip(
        rois, entries, stored_labels, assign_missing_labels(stored_labels), strict=True
    ):
        if rings := [ring + _TIE_BREAK_OFFSET for ring in _convert_roi_to_rings(roi) if len(ring) >= 3]:
            remaining_point_count -= sum(map(len, rings))
            if remaining_point_count < 0:
                raise InputError(
                    f"{path} has too many large curves to rasterize. Remove the overlapping ROIs."
                )
            name = "" if stored_label else re.sub(r"[\d\W_]+$", "", roi.name)
            class_name = str(roi.group) if roi.group else name or None
            polygons.append(Polygon(rings, label, class_name, _get_stack_position(roi, filename)))
    return AnnotationSet(polygons, path.name, len(rois) - len(polygons))


def write_roi_set(contour_sets: Iterable[ContourSet], path: Path) -> None:
    """Write one ROI per object. An object with holes or several polygons becomes a composite ROI."""
    roi_counts: Counter[int] = Counter()
    with atomic_write(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for contours in contour_sets:
            if contours.points.max(initial=0) > _MAX_COORDINATE:
                raise InputError(f"Cannot write {path}: ROIs end at {_MAX_COORDINATE} pixels. Use .geojson.")
            slice_number = 0 if contours.plane is None else contours.plane + 1
            for label, roi in zip(contours.labels.tolist(), _convert_contours_to_rois(contours), strict=True):
                raise_if_cancelled()
                roi_counts[label] += 1
                roi.name = f"label-{label}-{roi_counts[label]}"
                if contours.frame is None:
                    roi.position = slice_number
                else:
                    roi.t_position, roi.z_position = contours.frame + 1, slice_number
                    # ImageJ treats a TYX image as a plain stack, for which it reads the position.
                    roi.position = 0 if slice_number else roi.t_position
                archive.writestr(f"{roi.name}.roi", roi.tobytes())


def _iter_roi_entries(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the file name and the content of each ROI."""
    if read_magic_bytes(path) == b"Iout":
        yield path.name, path.read_bytes()
        return
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if _ROI_FILENAME_PATTERN.fullmatch(entry.filename)]
        if archive.infolist() and not entries:
            raise InputError(f"{path} holds no ImageJ ROIs or GeoJSON. Extract the mask file from it.")
        for entry in entries:
            if entry.file_size > _MAX_ROI_BYTES:
                raise ValueError(f"{entry.filename} is too large for an ROI")
            yield entry.filename.rpartition("/")[2], archive.read(entry)


def _decode_roi(content: bytes) -> ImagejRoi:
    roi = ImagejRoi.frombytes(content)
    # roifile silently skips a truncated second header, which holds the position and the group.
    if roi.version >= 218 and int.from_bytes(content[60:64]) + 52 > len(content):
        raise ValueError("the ROI header is truncated")
    return roi


def _get_stack_position(roi: ImagejRoi, filename: str) -> StackPosition:
    """Return the position of ``roi``. ImageJ counts from 1, and shows an ROI along a whole axis for 0."""
    if roi.z_position > 0 or roi.t_position > 0:
        t, z = (number - 1 if number > 0 else None for number in (roi.t_position, roi.z_position))
        return StackPosition(t, z)
    # The default name starts with the number of the plane among all channels, slices and frames.
    match = None if roi.c_position else _SLICE_NAME_PATTERN.match(roi.name or filename)
    number_in_name = int(match[1]) if match else 0
    number = roi.position or number_in_name
    if number <= 0:
        return ANY_POSITION
    return StackPosition(stack_index=number - 1, is_flat_index=number == number_in_name)


def _convert_contours_to_rois(contours: ContourSet) -> Iterator[ImagejRoi]:
    points, ring_offsets = contours.points, contours.ring_offsets
    first_rings = contours.polygon_offsets[contours.object_offsets]
    first_points = ring_offsets[first_rings[:-1]]
    minima, maxima = np.minimum.reduceat(points, first_points), np.maximum.reduceat(points, first_points)
    is_simple = (np.diff(first_rings) == 1) & ((maxima - minima).max(axis=1) < 2**15)
    # The header has signed 16-bit fields, in which larger coordinates wrap around.
    bounding_boxes = np.hstack([minima, maxima]).astype(np.int16).tolist()
    for index, (left, top, right, bottom) in enumerate(bounding_boxes):
        roi = ImagejRoi(left=left, top=top, right=right, bottom=bottom)
        offsets = ring_offsets[first_rings[index] : first_rings[index + 1] + 1]
        object_points = points[offsets[0] : offsets[-1]]
        if is_simple[index] and len(object_points) < 2**15:
            roi.roitype, roi.n_coordinates = ROI_TYPE.TRACED, len(object_points) - 1
            roi.integer_coordinates = object_points[:-1] - minima[index]
        else:
            roi.roitype = ROI_TYPE.RECT
            roi.multi_coordinates = _encode_composite_path(object_points, offsets - offsets[0])
            roi.shape_roi_size = len(roi.multi_coordinates)
        yield roi


def _encode_composite_path(points: Array, ring_offsets: Array) -> Array:
    segments = np.column_stack([np.full(len(points), _SEGMENT_LINE), points]).astype(np.float32)
    segments[ring_offsets[:-1], 0], segments[ring_offsets[1:] - 1, 0] = _SEGMENT_MOVE, _SEGMENT_CLOSE
    is_stored = np.ones(segments.shape, bool)
    is_stored[ring_offsets[1:] - 1, 1:] = False  # a close segment replaces the repeated first point
    return segments[is_stored]


def _convert_roi_to_rings(roi: ImagejRoi) -> list[Array]:
    if roi.roitype not in _CLOSED_ROI_TYPES or roi.subtype in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.IMAGE):
        return []
    if roi.multi_coordinates is not None:
        return _decode_composite_path(roi.multi_coordinates.astype(float))
    if roi.roitype not in (ROI_TYPE.RECT, ROI_TYPE.OVAL):
        points = np.asarray(roi.coordinates(), float)
        is_spline = roi.options & ROI_OPTIONS.SPLINE_FIT and len(points) >= 3
        return [_interpolate_spline(points) if is_spline else points]
    corner, size = np.array([[roi.left, roi.top], [roi.right - roi.left, roi.bottom - roi.top]], float)
    if roi.subpixelrect:  # ImageJ displays subpixel bounds, but fills and measures integer ones
        corner, size = np.trunc([roi.xd, roi.yd]), np.ceil([roi.widthd, roi.heightd])
    radii = size / 2 if roi.roitype == ROI_TYPE.OVAL else np.minimum(roi.rounded_rect_arc_size, size) / 2
    # A rounded rectangle is an ellipse whose quadrants are translated to the corners.
    quadrants = make_ellipse_ring(np.zeros(2), *np.diag(radii)).reshape(4, -1, 2)
    quadrants = np.concatenate([quadrants, np.roll(quadrants[:, :1], -1, axis=0)], axis=1)
    offsets = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) * (size / 2 - radii)
    return [(corner + size / 2 + offsets[:, None] + quadrants).reshape(-1, 2)]


def _interpolate_spline(points: Array) -> Array:
    """Return the periodic cubic spline through the control ``points``, which are all that ImageJ stores."""
    from scipy.interpolate import CubicSpline

    closed_points = np.vstack([points, points[:1]])
    lengths = np.hypot(*np.diff(closed_points, axis=0).T)
    knots = np.append(0, np.cumsum(np.sqrt(np.maximum(lengths, 1e-3))))
    sample_count = int(np.clip(lengths.sum() / 2, 100, 100_000))  # as in ImageJ
    return CubicSpline(knots, closed_points, bc_type="periodic")(np.linspace(0, knots[-1], sample_count))


def _decode_composite_path(segments: Array) -> list[Array]:
    """Return the rings of a composite ROI. roifile cannot decode the Bézier segments that ovals add."""
    rings: list[list[Array]] = []
    offset = 0
    while offset < len(segments):
        segment_type = int(segments[offset])
        points = segments[offset + 1 : offset + 1 + 2 * _POINTS_PER_SEGMENT[segment_type]].reshape(-1, 2)
        offset += 1 + points.size
        if segment_type == _SEGMENT_MOVE:
            rings.append([])
        if len(points) > 1:
            points = _evaluate_bezier(np.vstack([rings[-1][-1], points]))
        rings[-1].extend(points)
    return [np.array(ring) for ring in rings]


def _evaluate_bezier(control_points: Array) -> Array:
    """Return 32 points of a Bézier curve, without its start point, by De Casteljau's algorithm."""
    fractions = np.linspace(0, 1, 33)[1:, None]
    points = control_points[:, None]
    while len(points) > 1:
        points = (1 - fractions) * points[:-1] + fractions * points[1:]
    return points[0]
