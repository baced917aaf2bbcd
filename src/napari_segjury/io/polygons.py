"""Rasterizing polygon annotations from QuPath, ImageJ and napari.

A pixel is inside a polygon if its center is. A center on the top or left edge is inside.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._utils.errors import InputError
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array, Mask, Shape
from ..image.label_image import LabelImage, as_class_keys, format_labels
from ..options import ClassKey, LabelKind, LabelOptions
from .stack_positions import ANY_POSITION, StackPosition, resolve_stack_positions

Rings = Sequence[Array]
"""Closed rings as (x, y) rows from the top left corner of the image. A ring inside another is a hole."""

_PIXEL_BATCH_SIZE = 2**22
_CROSSING_BATCH_SIZE = 2**21
# The work limits of one plane: a constant, and a multiple of its pixel count. A checkerboard has one edge
# crossing per pixel, and polygons that do not overlap fill each pixel once.
_MAX_CROSSINGS, _MAX_CROSSINGS_PER_PIXEL = 2**24, 4
_MAX_FILLED_PIXELS, _MAX_FILLS_PER_PIXEL = 2**29, 64
_UNCLASSIFIED_CLASS, _NUCLEUS_CLASS = "Unclassified", "Nucleus"
# QuPath creates no objects for a class that ends in *. These two are not excluded from scoring.
_REGION_CLASS, _BACKGROUND_CLASS = "Region*", "Background*"

ClassOption = ClassKey | tuple[ClassKey, ...] | None


@dataclass(frozen=True, eq=False, slots=True)
class Polygon:
    """One polygon of an annotation.

    Attributes
    ----------
    label
        The label of its object, which may consist of several polygons.
    class_name
        The parts of a derived class are separated by colons, as in "Tumor: Positive".
    is_container
        Whether it is a TMA core or encloses detected objects, which makes it a region and not an object.
    is_nucleus, has_nucleus
        Whether it is the nucleus of a cell, or the outer boundary of a cell that has one.
    """

    rings: Rings
    label: int
    class_name: str | None = None
    position: StackPosition = ANY_POSITION
    is_container: bool = False
    is_nucleus: bool = False
    has_nucleus: bool = False


class _PolygonRoles(NamedTuple):
    """For each role, whether each polygon has it."""

    is_object: Mask
    is_background: Mask
    is_region: Mask
    is_ignored: Mask


class AnnotationSet:
    """The ``polygons`` of one file or layer. ``skipped_count`` is its number of points and open lines.

    With ``has_slide_coordinates`` the origin is that of the whole slide, not that of one scanned region.
    """

    def __init__(
        self,
        polygons: Sequence[Polygon],
        name: str,
        skipped_count: int = 0,
        *,
        has_slide_coordinates: bool = False,
    ) -> None:
        self.polygons, self.name, self.skipped_count = list(polygons), name, skipped_count
        self._has_slide_coordinates = has_slide_coordinates
        names = [polygon.class_name or _UNCLASSIFIED_CLASS for polygon in polygons]
        self.class_names = sorted({name.casefold(): name for name in reversed(names)}.values())
        class_index_by_name = {name.casefold(): index for index, name in enumerate(self.class_names)}
        self._class_parts = [_split_class_name(name) for name in self.class_names]
        self._class_indices = np.array([class_index_by_name[name.casefold()] for name in names], np.intp)
        self._labels = np.array([polygon.label for polygon in polygons], np.uint64)
        self._is_container = np.array([polygon.is_container for polygon in polygons], bool)
        self._is_nucleus = np.array([polygon.is_nucleus for polygon in polygons], bool)
        self._has_nucleus = np.array([polygon.has_nucleus for polygon in polygons], bool)
        self._bounding_boxes = _compute_bounding_boxes(self.polygons)
        if not (np.abs(self._bounding_boxes) < 1e12).all():
            raise InputError(f"{name} has coordinates that are not numbers of pixels. Export it again.")

    @property
    def has_time_indices(self) -> bool:
        """Whether any polygon lies on a frame other than the first."""
        return any(polygon.position.t for polygon in self.polygons)

    @property
    def target_names(self) -> list[str]:
        """The values of the option ``target`` that select polygons: classes, their parts and nuclei."""
        parts = [part.strip() for name in self.class_names for part in name.split(":")]
        names = [*self.class_names, *parts, *[_NUCLEUS_CLASS] * bool(self._is_nucleus.any())]
        return sorted({name.casefold(): name for name in reversed(names) if name}.values())

    def set_image_offset(self, offset: tuple[float, float]) -> AnnotationSet:
        """Return the polygons in the pixels of an image that starts at ``offset`` (y, x) on its slide."""
        if not (self._has_slide_coordinates and any(offset)):
            return self
        origin = np.array(offset[::-1])
        polygons = [
            replace(polygon, rings=[ring - origin for ring in polygon.rings]) for polygon in self.polygons
        ]
        return AnnotationSet(polygons, self.name, self.skipped_count)

    def get_bounding_boxes(self, class_name: ClassOption = None) -> Array:
        """Return (top, left, bottom, right) of each polygon of ``class_name``; by default of each region."""
        return self._bounding_boxes[self._assign_roles(LabelOptions(region_class=class_name)).is_region]

    def is_within_shape(self, shape: Shape) -> bool:
        """Return whether no polygon extends more than one pixel beyond the end of a plane of ``shape``."""
        return bool((self._bounding_boxes[:, 2:] <= np.add(shape[-2:], 1)).all())

    def rasterize_image(
        self, shape: Shape | None, options: LabelOptions, axes: str = "", channel_count: int = 1
    ) -> LabelImage:
        """Return the labels of a full image or stack of ``shape``, with ``axes`` and ``channel_count``."""
        if shape is None:
            raise InputError(
                f"{self.name} holds outlines, which have no image size. Give their image.", parameter="like"
            )
        positions = [polygon.position for polygon in self.polygons]
        selections = resolve_stack_positions(set(positions), shape, axes, channel_count, self.name)
        if self.polygons and not self._select_intersecting(shape[-2:], (0, 0), 1.0).any():
            raise InputError(
                f"All outlines in {self.name} lie outside its {shape[-2]}×{shape[-1]} image. "
                "They must be in pixels of that image."
            )
        if len(shape) == 2:
            return self.rasterize_window(shape, options)
        # A float array represents None, which selects every index, as NaN.
        indices = np.array([selections[position] for position in positions], float).reshape(
            -1, len(shape) - 2
        )
        roles = self._assign_roles(options)
        label_planes = [
            self._rasterize_selection(
                ((indices == plane) | np.isnan(indices)).all(axis=1), shape[-2:], roles, options.kind
            )
            for plane in np.ndindex(shape[:-2])
        ]
        first = label_planes[0]
        labels = np.stack([plane.labels for plane in label_planes]).reshape(shape)
        region = None
        if first.region is not None:
            region = np.array([plane.region for plane in label_planes]).reshape(shape)
        return LabelImage(labels, first.kind, region, self._collect_notes(roles, options), first.class_names)

    def rasterize_window(
        self,
        shape: Shape,
        options: LabelOptions,
        origin: tuple[float, float] = (0, 0),
        downsample: float | tuple[float, float] = 1.0,
    ) -> LabelImage:
        """Return the labels in a window of ``shape`` that starts at ``origin``, (y, x) at full resolution."""
        is_selected, roles = self._select_intersecting(shape, origin, downsample), self._assign_roles(options)
        label_image = self._rasterize_selection(is_selected, shape, roles, options.kind, origin, downsample)
        return label_image.append_notes(*self._collect_notes(roles, options))

    def _rasterize_selection(
        self,
        is_selected: Mask,
        shape: Shape,
        roles: _PolygonRoles,
        requested_kind: str | None,
        origin: tuple[float, float] = (0, 0),
        downsample: float | tuple[float, float] = 1.0,
    ) -> LabelImage:
        def rasterize_subset(is_included: Mask, values: Array) -> Array:
            order = self._rasterization_order[(is_included & is_selected)[self._rasterization_order]]
            rings = [self.polygons[index].rings for index in order]
            try:
                return rasterize_polygons(rings, values[order], shape, origin, downsample)
            except InputError as error:
                raise InputError(error.message.add_prefix(f"{self.name}: ")) from None

        is_object, is_background, is_region, is_ignored = roles
        values, kind, class_names = self._assign_labels(is_object, requested_kind)
        labels = rasterize_subset(is_object | is_background, values * ~is_background)
        region = None
        if is_region.any() or is_ignored.any():
            region = ~rasterize_subset(is_ignored, is_ignored)
            if is_region.any():
                region &= rasterize_subset(is_region, is_region)
            labels *= region
        return LabelImage(labels, kind, region, class_names=class_names)

    def _assign_roles(self, options: LabelOptions) -> _PolygonRoles:
        is_target = self._select_targets(options.target)
        is_background = self._select_classes(options.background)
        is_region = self._select_classes(options.region_class)
        if options.region_class is not None and not is_region.any():
            requested_names = ", ".join(map(str, as_class_keys(options.region_class)))
            raise InputError(
                f"{self.name} has no region of class {requested_names}. "
                f"Its classes are: {self._format_class_names(self._class_indices)}."
            )
        has_asterisk = np.array([name.endswith("*") for name in self.class_names], bool)[self._class_indices]
        # A class that an option names has the role of that option, whatever it means to QuPath.
        has_default_role = ~(is_target | is_background | is_region)
        is_default_background = self._select_classes(_BACKGROUND_CLASS) & has_default_role
        is_default_region = self._select_classes(_REGION_CLASS) & has_default_role
        is_ignored = self._select_classes(options.ignore) | (
            has_asterisk & has_default_role & ~is_default_background & ~is_default_region
        )
        is_default_region = (is_default_region | (self._is_container & ~is_target)) & ~is_ignored
        is_object = ~(is_region | is_default_region | is_default_background | is_ignored)
        is_object &= ~self._is_nucleus if options.target is None else is_target
        is_background = (is_background & is_object) | (is_default_background & ~self._is_container)
        return _PolygonRoles(
            is_object,
            is_background,
            is_default_region if options.region_class is None else is_region,
            is_ignored,
        )

    def _select_targets(self, option: ClassOption) -> Mask:
        """Select the classes in ``option``. A class with the part "Nucleus" selects the nuclei of cells."""
        is_target = np.zeros(len(self.polygons), bool)
        for key in as_class_keys(option):
            parts = _split_class_name(str(key))
            if _NUCLEUS_CLASS.casefold() in parts:
                is_target |= self._is_nucleus & self._select_class_parts(parts - {_NUCLEUS_CLASS.casefold()})
                is_match = self._select_class_parts(parts) & ~self._has_nucleus
            else:
                is_match = self._select_class_parts(parts) & ~self._is_nucleus
            # An annotation around cells of its own class is still their region.
            is_target |= (
                is_match & ~self._is_container if (is_match & ~self._is_container).any() else is_match
            )
        return is_target

    def _assign_labels(self, is_object: Mask, requested_kind: Any) -> tuple[Array, LabelKind, dict[int, str]]:
        """Return the label of each polygon, the kind of those labels, and their class names."""
        if requested_kind == "binary":
            return np.ones(len(self.polygons), np.uint8), "binary", {}
        if requested_kind == "classes" and self.class_names not in ([], [_UNCLASSIFIED_CLASS]):
            class_indices = np.unique(self._class_indices[is_object])
            labels = np.searchsorted(class_indices, self._class_indices) + 1
            class_names = {
                label: self.class_names[index] for label, index in enumerate(class_indices, start=1)
            }
            return labels.astype(np.min_scalar_type(len(class_indices) + 1)), "classes", class_names
        kind: LabelKind = "instances" if (self._labels != self._labels[:1]).any() else "binary"
        labels = self._labels.astype(np.min_scalar_type(self._labels.max(initial=0)))
        return labels, kind if requested_kind in (None, "probability") else requested_kind, {}

    def _collect_notes(self, roles: _PolygonRoles, options: LabelOptions) -> tuple[str, ...]:
        notes = []
        if self.skipped_count:
            notes.append(f"{self.name}: {self.skipped_count} points or open lines were skipped.")
        if roles.is_region.any():
            notes.append(f"{self.name}: only the inside of {roles.is_region.sum()} annotated regions counts.")
        if roles.is_ignored.any():
            notes.append(f"{self.name}: {roles.is_ignored.sum()} areas are ignored.")
        if (roles.is_object & self._has_nucleus).any():
            notes.append(
                f"{self.name}: whole cells were read; set the target class {_NUCLEUS_CLASS} for their nuclei."
            )
        class_indices = np.unique(self._class_indices[roles.is_object & ~roles.is_background])
        if options.target is None and options.kind != "classes" and len(class_indices) > 1:
            notes.append(
                f"{self.name}: {self._format_class_names(class_indices)} are all foreground; "
                "set a target class to choose among them."
            )
        for option in (options.target, options.ignore, options.background):
            notes += [
                f"{self.name} has no class {key}; it has {self._format_class_names(self._class_indices)}."
                for key in as_class_keys(option)
                if not self._select_targets(key).any()
            ]
        return tuple(notes)

    def _format_class_names(self, class_indices: Array) -> str:
        return format_labels(class_indices, dict(enumerate(self.class_names)))

    def _select_classes(self, option: ClassOption) -> Mask:
        """Select the classes in ``option`` and those derived from them."""
        is_selected = np.zeros(len(self.polygons), bool)
        for key in as_class_keys(option):
            is_selected |= self._select_class_parts(_split_class_name(str(key)))
        return is_selected

    def _select_class_parts(self, parts: set[str]) -> Mask:
        return np.array([parts <= class_parts for class_parts in self._class_parts], bool)[
            self._class_indices
        ]

    def _select_intersecting(
        self, shape: Shape, origin: tuple[float, float], downsample: float | tuple[float, float]
    ) -> Mask:
        window_end = np.array(origin) + np.multiply(shape, downsample)
        overlaps = (self._bounding_boxes[:, :2] < window_end) & (self._bounding_boxes[:, 2:] > origin)
        return np.asarray(overlaps.all(axis=1))

    @cached_property
    def _rasterization_order(self) -> Array:
        """The polygon indices by decreasing bounding box area, so that no object covers a smaller one."""
        areas = (self._bounding_boxes[:, 2:] - self._bounding_boxes[:, :2]).prod(axis=1)
        return np.argsort(-areas, kind="stable")


def rasterize_napari_shapes(
    vertices: Sequence[Array],
    shape_types: Sequence[str],
    shape: Shape,
    *,
    class_names: Sequence[str | None] | None = None,
    name: str = "The Shapes layer",
    **options: Any,
) -> LabelImage:
    """Rasterize napari shape ``i`` as label ``i + 1``, with the ``options`` of `read_labels`.

    ``vertices`` are (..., y, x) pixel coordinates in napari's convention, with integers at pixel centers.
    """
    polygons = []
    for index, (points, shape_type) in enumerate(zip(vertices, shape_types, strict=True)):
        points = np.asarray(points, float)
        if shape_type in ("line", "path") or len(points) < 3:
            continue
        planes = np.rint(points[:, :-2]).astype(int)
        if (planes != planes[0]).any():
            raise InputError(f"{name} has a shape that crosses planes. Draw with rows and columns displayed.")
        ring = points[:, [-1, -2]] + 0.5
        if shape_type == "ellipse":  # stored as the corners of its bounding box
            ring = make_ellipse_ring(ring.mean(axis=0), (ring[1] - ring[0]) / 2, (ring[3] - ring[0]) / 2)
        class_name = None if class_names is None else class_names[index]
        position = StackPosition(leading_index=tuple(planes[0].tolist()))
        polygons.append(Polygon([ring], index + 1, class_name, position))
    annotations = AnnotationSet(polygons, name, len(vertices) - len(polygons))
    return annotations.rasterize_image(tuple(shape), LabelOptions.from_fields(**options))


def rasterize_polygons(
    polygons: Sequence[Rings],
    labels: Array,
    shape: Shape,
    origin: tuple[float, float] = (0, 0),
    downsample: float | tuple[float, float] = 1.0,
) -> Array:
    """Fill ``polygons`` with their ``labels``, in order, in a window that starts at ``origin`` (y, x).

    Raises an `InputError` if the work is out of all proportion to ``shape``.
    """
    raster = np.zeros(shape, labels.dtype)
    if not polygons:
        return raster
    filled_count = 0
    for polygon_indices, starts, lengths in _iter_scanline_spans(
        polygons, shape, np.array(origin)[::-1], np.broadcast_to(downsample, 2)[::-1]
    ):
        filled_count += int(lengths.sum())
        if filled_count > max(_MAX_FILLED_PIXELS, _MAX_FILLS_PER_PIXEL * raster.size):
            raise InputError(
                f"The polygons cover the image more than {filled_count // raster.size} times. "
                "Remove the overlapping ones."
            )
        batch_offsets = np.flatnonzero(np.diff(np.cumsum(lengths) // _PIXEL_BATCH_SIZE)) + 1
        batches = (np.split(column, batch_offsets) for column in (labels[polygon_indices], starts, lengths))
        for batch_labels, batch_starts, batch_lengths in zip(*batches, strict=True):
            raise_if_cancelled()
            raster.put(
                concatenate_ranges(batch_starts, batch_lengths), np.repeat(batch_labels, batch_lengths)
            )
    return raster


def _iter_scanline_spans(
    polygons: Sequence[Rings], shape: Shape, origin: Array, downsample: Array
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the polygon index, the flat start index and the length of each interior span, by row band."""
    height, width = shape
    rings = [ring for polygon in polygons for ring in polygon]
    ring_sizes = np.array([len(ring) for ring in rings])
    ring_counts = [len(polygon) for polygon in polygons]
    edge_polygons = np.repeat(np.repeat(np.arange(len(polygons)), ring_counts), ring_sizes)
    x, y = ((np.concatenate(rings) - origin) / downsample - 0.5).T
    next_indices = np.arange(1, len(x) + 1)
    next_indices[np.cumsum(ring_sizes) - 1] -= ring_sizes
    # Edges are oriented downward, so two polygons that share one round it identically and leave no gap.
    upper_ends = np.where(y <= y[next_indices], np.arange(len(x)), next_indices)
    lower_ends = np.arange(len(x)) + next_indices - upper_ends
    vertex_rows = np.clip(np.ceil(y), 0, height).astype(np.int64)
    start_rows, stop_rows = vertex_rows[upper_ends], vertex_rows[lower_ends]
    for top, bottom in pairwise(_find_band_bounds(start_rows, stop_rows, shape)):
        edges = np.flatnonzero((start_rows < np.minimum(stop_rows, bottom)) & (stop_rows > top))
        first_rows = np.maximum(start_rows[edges], top)
        row_counts = np.minimum(stop_rows[edges], bottom) - first_rows
        rows = concatenate_ranges(first_rows, row_counts)
        upper, lower, polygon_indices = (
            np.repeat(array[edges], row_counts) for array in (upper_ends, lower_ends, edge_polygons)
        )
        crossings = x[upper] + (rows - y[upper]) * (x[lower] - x[upper]) / (y[lower] - y[upper])
        columns = np.clip(np.ceil(crossings), 0, width).astype(np.int64)
        sort_keys = np.sort((polygon_indices * height + rows) * (width + 1) + columns)
        scanlines, columns = np.divmod(sort_keys[::2], width + 1)
        polygon_indices, rows = np.divmod(scanlines, height)
        yield polygon_indices, rows * width + columns, sort_keys[1::2] - sort_keys[::2]


def _find_band_bounds(start_rows: Array, stop_rows: Array, shape: Shape) -> list[int]:
    """Return the bounds of row bands with about `_CROSSING_BATCH_SIZE` crossings of edges and rows each."""
    height, width = shape
    crossing_count = int(stop_rows.sum() - start_rows.sum())
    if crossing_count <= _CROSSING_BATCH_SIZE:
        return [0, height]
    if crossing_count > max(_MAX_CROSSINGS, _MAX_CROSSINGS_PER_PIXEL * height * width):
        raise InputError(
            f"The polygon edges cross the rows of the {height}×{width} image {crossing_count:,} times, more "
            "than its pixels can represent. Simplify the polygons."
        )
    changes = np.bincount(start_rows, minlength=height + 1) - np.bincount(stop_rows, minlength=height + 1)
    band_indices = np.cumsum(np.cumsum(changes[:height])) // _CROSSING_BATCH_SIZE
    return [0, *(np.flatnonzero(np.diff(band_indices)) + 1).tolist(), height]


def concatenate_ranges(starts: Array, lengths: Array) -> Array:
    """Return the concatenation of ``arange(start, start + length)`` over ``starts`` and ``lengths``."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def make_ellipse_ring(center: Array, first_semiaxis: Array, second_semiaxis: Array) -> Array:
    """Return the ring of an ellipse whose semiaxes are given as vectors, accurate to 0.001 pixel."""
    max_radius = min(max(np.hypot(*first_semiaxis), np.hypot(*second_semiaxis)), 1e5)
    angles = np.linspace(0, 2 * np.pi, 4 * int(18 * np.sqrt(max_radius) + 4), endpoint=False)[:, None]
    return center + np.cos(angles) * first_semiaxis + np.sin(angles) * second_semiaxis


def assign_missing_labels(stored_labels: list[int]) -> list[int]:
    """Return ``stored_labels`` with a new label for each 0, which marks a polygon drawn after the export."""
    max_label = max(stored_labels, default=0)
    if max_label + len(stored_labels) >= 2**64:
        raise ValueError(f"the label {max_label} is too large")
    return [label or max_label + offset for offset, label in enumerate(stored_labels, start=1)]


def _split_class_name(class_name: str) -> set[str]:
    return {part.strip() for part in class_name.casefold().split(":")}


def _compute_bounding_boxes(polygons: Sequence[Polygon]) -> Array:
    if not polygons:
        return np.empty((0, 4))
    points = np.concatenate([ring for polygon in polygons for ring in polygon.rings])[:, ::-1]
    starts = np.cumsum([0, *(sum(map(len, polygon.rings)) for polygon in polygons[:-1])])
    return np.hstack([np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)]).astype(float)
