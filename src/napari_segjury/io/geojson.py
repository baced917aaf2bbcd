"""QuPath's GeoJSON, whose coordinates are pixels from the top left corner of the image."""

import gzip
import json
import math
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._utils.atomic_write import atomic_write
from .._utils.errors import InputError
from .._utils.parallel import iter_chunk_bounds
from .._utils.types import Array, Mask, Shape
from .formats import read_magic_bytes
from .polygons import AnnotationSet, Polygon, assign_missing_labels, make_ellipse_ring
from .stack_positions import StackPosition

if TYPE_CHECKING:
    from .contours import ContourSet

_LABEL_MEASUREMENT_KEY = "segjury label"
_POINT_BATCH_SIZE = 2**16
_NON_POLYGON_TYPES = ("Point", "MultiPoint", "LineString", "MultiLineString")
_MAX_DECOMPRESSED_BYTES = 2**31
_FIRST_PLANE = StackPosition(t=0, z=0)
# QuPath 0.2 stores the Java class in "id", 0.3 an "object_type", and later versions an "objectType".
_OBJECT_TYPES = {
    **dict.fromkeys(("detection", "PathDetectionObject", "cell", "PathCellObject"), "detection"),
    **dict.fromkeys(("tile", "PathTileObject"), "tile"),
    **dict.fromkeys(("tmaCore", "tma_core", "TMACoreObject"), "core"),
    **dict.fromkeys(("root", "PathRootObject"), "root"),
}


def read_geojson(path: Path) -> AnnotationSet:
    """Read a FeatureCollection, a list of features, or a single feature or geometry; also as gzip or ZIP."""
    content = json.loads(_read_decompressed_bytes(path))
    if isinstance(content, dict):
        content = content.get("features", [content])
    if not isinstance(content, list) or not all(
        isinstance(item, dict) and "type" in item for item in content
    ):
        raise InputError(f"{path} is not GeoJSON. In QuPath, use File > Export objects as GeoJSON.")
    features = list(_flatten_features(content))
    labels = assign_missing_labels([_get_stored_label(feature) for feature, _ in features])
    polygons, nuclei, feature_indices, skipped_count = [], [], [], 0
    for index, ((feature, _), label) in enumerate(zip(features, labels, strict=True)):
        geometry = feature.get("geometry") if feature["type"] == "Feature" else feature
        polygon_rings = list(_iter_polygon_rings(geometry, path))
        skipped_count += not polygon_rings
        class_name = _get_class_name((feature.get("properties") or {}).get("classification"))
        plane = (geometry or {}).get("plane")
        position = StackPosition(int(plane.get("t", 0)), int(plane.get("z", 0))) if plane else _FIRST_PLANE
        nucleus = feature.get("nucleusGeometry")
        for rings in polygon_rings:
            polygons.append(Polygon(rings, label, class_name, position, has_nucleus=bool(nucleus)))
            feature_indices.append(index)
        if nucleus:
            nuclei += [
                Polygon(rings, label, class_name, position, is_nucleus=True)
                for rings in _iter_polygon_rings(nucleus, path)
            ]
    object_types = np.array([features[index][1] for index in feature_indices], str)
    is_container = _find_containers(polygons, object_types)
    # All polygons of one feature have the same role.
    for index in np.flatnonzero(
        np.isin(feature_indices, np.compress(is_container, feature_indices))
    ).tolist():
        polygons[index] = replace(polygons[index], is_container=True)
    return AnnotationSet(polygons + nuclei, path.name, skipped_count, has_slide_coordinates=True)


def list_geojson_entries(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of the GeoJSON files in ``archive``, without hidden ones."""
    return [
        name
        for name in archive.namelist()
        if name.lower().endswith((".geojson", ".json")) and not name.rpartition("/")[2].startswith(".")
    ]


def _read_decompressed_bytes(path: Path) -> bytes:
    magic_bytes = read_magic_bytes(path)
    if magic_bytes.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            names = list_geojson_entries(archive)
            if len(names) != 1:
                raise InputError(
                    f"{path} holds {len(names)} GeoJSON files, and an image has one. Extract the archive."
                )
            with archive.open(names[0]) as entry:
                return _read_limited_bytes(entry, path)
    if magic_bytes.startswith(b"\x1f\x8b"):
        with gzip.open(path) as file:
            return _read_limited_bytes(file, path)
    return path.read_bytes()


def _read_limited_bytes(file: Any, path: Path) -> bytes:
    chunks, size = [], 0
    while chunk := file.read(2**24):
        chunks.append(chunk)
        size += len(chunk)
        if size > _MAX_DECOMPRESSED_BYTES:
            raise InputError(
                f"{path} expands to more than {_MAX_DECOMPRESSED_BYTES / 2**30:g} GiB. "
                "Export the objects without their measurements."
            )
    return b"".join(chunks)


def write_geojson(
    contour_sets: Iterable[ContourSet],
    path: Path,
    shape: Shape,
    scale: tuple[float, float] = (1.0, 1.0),
    *,
    offset: tuple[float, float] = (0, 0),
    class_names: Mapping[int, str] | None = None,
) -> None:
    """Write one annotation per object in an image of ``shape``, with coordinates scaled by ``scale`` (y, x).

    ``offset`` (y, x) is added after scaling. An object whose label is in ``class_names`` has that class.
    """
    # Coordinates repeat, so each is formatted once and the output is joined from those strings.
    y_texts, x_texts = (
        np.array([template.format(round(start + index * factor, 3)) for index in range(size + 1)], object)
        for template, size, factor, start in zip(
            ("{:.12g}]", "[{:.12g},"), shape[-2:], scale, offset, strict=True
        )
    )
    with atomic_write(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write('{"type":"FeatureCollection","features":[')
        for index, contours in enumerate(contours for contours in contour_sets if len(contours.labels)):
            prefix, separators = _build_point_separators(contours, class_names or {})
            file.write((",\n" if index else "\n") + prefix)
            for start, stop in iter_chunk_bounds(len(separators), _POINT_BATCH_SIZE):
                x, y = contours.points[start:stop].T
                texts = np.column_stack([x_texts[x], y_texts[y], separators[start:stop]])
                file.write("".join(texts.ravel().tolist()))
        file.write("\n]}\n")


def _build_point_separators(contours: ContourSet, class_names: Mapping[int, str]) -> tuple[str, Array]:
    """Return the JSON text before the first point of ``contours``, and the text after each point."""
    _, ring_offsets, polygon_offsets, object_offsets, labels, plane, frame = contours
    feature_start = '{"type":"Feature","geometry":{'
    if plane or frame:
        feature_start += f'"plane":{{"c":-1,"z":{plane or 0},"t":{frame or 0}}},'
    geometry_starts = '"type":"Polygon","coordinates":[[', '"type":"MultiPolygon","coordinates":[[['
    prefixes = feature_start + np.array(geometry_starts, object)
    is_multipolygon = (np.diff(object_offsets) > 1).astype(int)
    suffixes = np.array(["]]", "]]]"], object)[is_multipolygon] + '},"properties":{"objectType":"annotation",'
    for label, class_name in class_names.items():
        suffixes[labels == label] += f'"classification":{{"name":{json.dumps(class_name)}}},'
    suffixes += f'"measurements":{{"{_LABEL_MEASUREMENT_KEY}":' + labels.astype(str).astype(object) + "}}}"
    suffixes[:-1] += ",\n" + prefixes[is_multipolygon[1:]]
    separators = np.full(ring_offsets[-1], ",", object)
    separators[ring_offsets[1:] - 1] = "],["
    separators[ring_offsets[polygon_offsets[1:]] - 1] = "]],[["
    separators[ring_offsets[polygon_offsets[object_offsets[1:]]] - 1] = suffixes
    return prefixes[is_multipolygon[0]], separators


def _flatten_features(features: list[dict[str, Any]]) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each feature of a hierarchy with its object type, except the root and missing TMA cores."""
    for feature in features:
        properties = feature.get("properties") or {}
        stored_type = (
            properties.get("objectType")
            or properties.get("object_type")
            or properties.get("type")
            or feature.get("id")
        )
        object_type = _OBJECT_TYPES.get(str(stored_type), "annotation")
        if object_type != "root" and not (object_type == "core" and properties.get("isMissing")):
            yield feature, object_type
        children = properties.get("childObjects") or properties.get("children")
        if isinstance(children, list):
            yield from _flatten_features([child for child in children if isinstance(child, dict)])


def _get_stored_label(feature: dict[str, Any]) -> int:
    measurements = (feature.get("properties") or {}).get("measurements")
    if isinstance(measurements, list):  # before QuPath 0.4
        values = (item["value"] for item in measurements if item.get("name") == _LABEL_MEASUREMENT_KEY)
        label = next(values, 0)
    else:
        label = measurements.get(_LABEL_MEASUREMENT_KEY, 0) if isinstance(measurements, dict) else 0
    return max(0, int(label)) if math.isfinite(float(label)) else 0


def _get_class_name(classification: Any) -> str | None:
    """Return the name of ``classification``, with the parts of a derived class joined by ": "."""
    if isinstance(classification, dict):
        name = classification.get("name") or classification.get("names")
        if not classification.get("parentClass"):
            return _get_class_name(name)
        classification = [classification["parentClass"], name]
    if isinstance(classification, list):
        classification = ": ".join(filter(None, map(_get_class_name, classification)))
    return str(classification) if classification else None


def _iter_polygon_rings(geometry: dict[str, Any] | None, path: Path) -> Iterator[list[Array]]:
    """Yield the rings of each polygon in ``geometry``."""
    if not geometry or geometry["type"] in _NON_POLYGON_TYPES:
        return
    if geometry["type"] == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _iter_polygon_rings(member, path)
    elif geometry["type"] in ("Polygon", "MultiPolygon"):
        coordinates = geometry["coordinates"]
        for polygon in [coordinates] if geometry["type"] == "Polygon" else coordinates:
            if rings := [_convert_ring(ring) for ring in polygon if len(ring) >= 3]:
                yield [_make_inscribed_ellipse(rings[0])] if geometry.get("isEllipse") else rings
    else:
        raise InputError(
            f"{path} is not GeoJSON: {geometry['type']!r} is not a geometry type. Export it from QuPath."
        )


def _convert_ring(points: list[list[float]]) -> Array:
    """Return the (x, y) rows of ``points``, which may have a third coordinate."""
    coordinates = np.fromiter(chain.from_iterable(points), float)
    return coordinates.reshape(len(points), max(2, len(points[0])))[:, :2]


def _make_inscribed_ellipse(ring: Array) -> Array:
    """Return the ellipse in the bounding box of ``ring``, which is how QuPath restores an ellipse."""
    if not np.isfinite(ring).all():
        return ring  # `AnnotationSet` reports it
    radii = np.ptp(ring, axis=0) / 2
    return make_ellipse_ring(ring.min(axis=0) + radii, *np.diag(radii))


def _find_containers(polygons: list[Polygon], object_types: Array) -> Mask:
    """Return whether each polygon is a TMA core or the parent of a detection, and so is not an object."""
    is_core, is_tile = object_types == "core", object_types == "tile"
    is_annotation, is_detection = object_types == "annotation", object_types == "detection"
    is_container: Mask = is_core & ~is_core.all()  # a file of nothing but cores outlines the cores
    is_container |= _find_parents(polygons, is_annotation, is_detection | is_tile)
    is_container |= _find_parents(polygons, is_tile, is_detection)
    return is_container


def _find_parents(polygons: list[Polygon], is_candidate: Mask, is_child: Mask) -> Mask:
    """Return whether each polygon is a candidate that contains the center of a child on the same plane."""
    is_parent = np.zeros(len(polygons), bool)
    if not (is_candidate.any() and is_child.any()):
        return is_parent
    import shapely

    candidate_indices, child_indices = np.flatnonzero(is_candidate), np.flatnonzero(is_child)
    child_rings = [polygons[index].rings[0] for index in child_indices.tolist()]
    sizes = np.array([len(ring) for ring in child_rings])
    centers = np.add.reduceat(np.concatenate(child_rings), np.cumsum(sizes) - sizes) / sizes[:, None]
    geometries = [
        shapely.Polygon(polygons[index].rings[0], polygons[index].rings[1:]) for index in candidate_indices
    ]
    candidates, children = shapely.STRtree(shapely.points(centers)).query(geometries, "contains")
    plane_ids: dict[StackPosition, int] = {}
    planes = np.array([plane_ids.setdefault(polygon.position, len(plane_ids)) for polygon in polygons])
    parent_indices = candidate_indices[candidates]
    is_parent[parent_indices[planes[parent_indices] == planes[child_indices[children]]]] = True
    return is_parent
