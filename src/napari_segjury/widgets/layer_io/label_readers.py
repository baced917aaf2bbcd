"""Readers that sample mask and ground truth layers on the ROI's grid, off the UI thread."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Labels, Layer, Shapes

from ..._utils.errors import InputError
from ..._utils.types import Array, Mask, Shape
from ...image.ground_truth import GroundTruth
from ...image.image import apply_exif_orientation, infer_axes
from ...image.label_array import LabelArray
from ...image.label_decoding import apply_label_options, interpret_mask, wrap_exact_labels
from ...image.label_image import LabelImage
from ...io.formats import RASTER_SUFFIXES
from ...options import LabelOptions, Task
from ...workbench.image_source import AffineGrid, SamplingGrid, WorkingImage, get_origin_and_steps
from ...workbench.ranking import Reference, create_scribble_reference
from ...workbench.tasks import get_annotation_task, read_annotations_with_task
from ..session_settings import SessionSettings
from .geometry import (
    compute_layer_transform,
    get_layer_shape,
    get_pyramid_levels,
    is_pixel_aligned,
    is_rgb,
)
from .metadata import (
    STORED_LABEL_FIELDS,
    get_layer_role,
    get_metadata,
    get_slide_offset,
    is_from_builtin_reader,
)
from .roi import WorkingRoi, get_layer_path, read_exif_orientation, transform_vertices

LabelReader = Callable[..., LabelImage]
"""Takes the options of `sj.read_labels` as keyword arguments."""

_SHAPE_LABEL_OPTIONS = ("target", "ignore", "kind", "region_class")
_OUTSIDE_MESSAGE = "{} lies outside the selected area of the image."
_FIT_DESCRIPTIONS = {"crop": "cropped", "resize": "resized"}


def make_label_reader(layer: Layer, roi: WorkingRoi, *, fit: str | None = None) -> LabelReader:
    """Return a reader of `layer`, which raises `InputError` if the layer cannot be mapped to `roi`.

    `fit` is "crop" or "resize", for a layer of another shape.
    """
    name = layer.name
    try:
        if isinstance(layer, Shapes):
            return _make_shapes_reader(layer, roi)
        if annotation_path := _get_annotation_path(layer, roi):
            return make_annotation_reader(annotation_path, roi)
        grid = map_roi_to_layer(layer, roi, fit)
    except InputError as error:
        return _make_failing_reader(error.message)
    levels, is_color = get_pyramid_levels(layer), is_rgb(layer) or has_color_axis(layer)
    mask_shape = get_mask_shape(layer)
    path = get_layer_path(layer) if _needs_file_reload(layer) else None
    stored_fields = {key: value for key in STORED_LABEL_FIELDS if (value := get_metadata(layer, key))}
    is_exact = get_layer_role(layer) is not None or isinstance(levels[0], LabelArray)
    notes = (
        [f"{name} was {_FIT_DESCRIPTIONS[fit]} to fit the image."]
        if fit and not is_compatible_with_roi(layer, roi)
        else []
    )

    def read_labels(**label_options: Any) -> LabelImage:
        roi.grid.check_size()
        if not grid.overlaps_layer(mask_shape):
            raise InputError(_OUTSIDE_MESSAGE.format(name))
        if path and path.is_file():
            from ...io.labels import read_truth

            full_labels = read_truth(path, **label_options)
            if full_labels.labels.shape == mask_shape:
                return _restrict_to_coverage(*_sample_on_grid(full_labels, grid), name)
        values, coverage = grid.read_labels(levels)
        if is_exact:
            label_image = replace(wrap_exact_labels(values), **stored_fields).restore_metadata(levels[0])
            label_image = apply_label_options(label_image, LabelOptions.from_fields(**label_options), name)
        else:
            label_image = interpret_mask(values, is_color=is_color, name=name, **label_options)
        return _restrict_to_coverage(label_image, coverage, name)

    return lambda **label_options: replace(read_labels(**label_options), axes=roi.axes).append_notes(*notes)


def make_annotation_reader(path: Path, roi: WorkingRoi) -> LabelReader:
    """Return a reader of the vector annotations in `path`, whose coordinates are full-resolution pixels."""
    grid, shape, offset = roi.grid, get_layer_shape(roi.layer), get_slide_offset(roi.layer)
    axes, channel_count = infer_axes(roi.axis_types), len(roi.layers)

    def read_labels(**label_options: Any) -> LabelImage:
        from ...io.labels import read_annotations

        grid.check_size()
        annotation_set = read_annotations(path).set_image_offset(offset)
        options = LabelOptions.from_fields(**label_options)
        if len(shape) > 2:
            full_labels = annotation_set.rasterize_image(shape, options, axes, channel_count)
            return replace(_sample_on_grid(full_labels, grid)[0], axes=roi.axes)
        origin = grid.axis_ranges[0].start, grid.axis_ranges[1].start
        return annotation_set.rasterize_window(
            grid.spatial_shape,
            options,
            origin=origin,
            downsample=(grid.axis_ranges[0].step, grid.axis_ranges[1].step),
        )

    return read_labels


def _sample_on_grid(
    full_labels: LabelImage, grid: SamplingGrid | AffineGrid
) -> tuple[LabelImage, Mask | None]:
    """Return `full_labels` sampled on `grid`, and the mask of covered grid pixels (None for all)."""
    labels, coverage = grid.read_labels([full_labels.labels])
    region = None if full_labels.region is None else grid.read_labels([full_labels.region])[0]
    return replace(full_labels, labels=labels, region=region, axes=""), coverage


def map_roi_to_layer(layer: Layer, roi: WorkingRoi, fit: str | None = None) -> SamplingGrid | AffineGrid:
    """Return ``roi.grid`` in data coordinates of `layer`, so that both agree in world coordinates."""
    full_shape, image_shape = get_mask_shape(layer), get_layer_shape(roi.layer)
    ndim = min(len(full_shape), len(image_shape))
    shape, image_shape = full_shape[-ndim:], image_shape[-ndim:]
    if math.prod(full_shape[:-ndim]) > 1 or not all(
        axis_range.is_fixed for axis_range in roi.grid.axis_ranges[:-ndim]
    ):
        raise _make_shape_error(layer, roi, can_fit=False)
    matrix = np.eye(ndim + 1) if has_color_axis(layer) else compute_layer_transform(roi.layer, layer)
    if has_color_axis(layer) or is_pixel_aligned(roi.layer, layer):
        scales = np.diag(matrix)[:-1]
        is_same_extent = np.abs(scales * image_shape - shape) < np.maximum(scales, 1) - 1e-6
        if shape == image_shape:
            matrix = np.eye(ndim + 1)
        elif shape == image_shape[::-1] and (rotation := _find_exif_rotation(roi.layer)) is not None:
            matrix = rotation
        elif get_layer_role(layer) in (None, "opened") and not is_same_extent.all():
            if not fit:
                raise _make_shape_error(layer, roi, can_fit=True)
            scales = np.divide(shape, image_shape) if fit == "resize" else np.ones(ndim)
            matrix = np.diag([*scales, 1])
            matrix[:-1, -1] = (scales - 1) / 2  # aligns the outer edges, not the first pixel centers
    return roi.grid.apply_transform(matrix).prepend_axes(len(full_shape) - ndim)


def is_compatible_with_roi(layer: Layer, roi: WorkingRoi) -> bool:
    try:
        return map_roi_to_layer(layer, roi).overlaps_layer(get_mask_shape(layer))
    except InputError:
        return False


def _find_exif_rotation(image: Layer) -> Array | None:
    """Return the matrix from the pixels of `image` to its upright picture, if EXIF swaps their axes."""
    upright = apply_exif_orientation(np.arange(6).reshape(3, 2), read_exif_orientation(image))
    if upright.shape != (2, 3):
        return None
    is_flipped = np.argwhere(upright == 0)[0] > 0
    matrix = np.eye(3)
    matrix[:2, :2] = np.diag(np.where(is_flipped, -1, 1))[:, ::-1]
    matrix[:2, 2] = is_flipped * (np.array(get_layer_shape(image)[::-1]) - 1)
    return matrix


def _make_shape_error(layer: Layer, roi: WorkingRoi, *, can_fit: bool) -> InputError:
    remedy = "crop or resize it under Settings" if can_fit else "give it the same number of planes"
    return InputError(
        f"{layer.name} is {_format_shape(get_mask_shape(layer))} pixels, but {roi.layer.name} is "
        f"{_format_shape(get_layer_shape(roi.layer))}. Choose another layer or, if they belong together, "
        f"{remedy}.",
        "fit" if can_fit else None,
    )


def _get_annotation_path(layer: Layer, roi: WorkingRoi) -> Path | None:
    """Return the vector file of `layer`, unless the layer has since been moved relative to the image."""
    path, original_matrix = get_metadata(layer, "annotation_path"), get_metadata(layer, "annotation_matrix")
    if path is None:
        return None
    matrix = compute_layer_transform(layer, roi.layer)
    is_unmoved = matrix.shape == original_matrix.shape and np.allclose(matrix, original_matrix)
    return Path(path) if is_unmoved else None


def get_layer_class_names(layer: Layer) -> list[str] | None:
    """Return the class names of a vector layer (one per shape for Shapes), or None for a raster layer."""
    if not isinstance(layer, Shapes):
        return get_metadata(layer, "annotation_classes") if get_metadata(layer, "annotation_path") else None
    column = next((name for name in ("class", "classification") if name in layer.features), None)
    return [str(name) for name in layer.features[column]] if column else []


def has_color_axis(layer: Layer) -> bool:
    """Return whether napari took the channel axis of a mask for a spatial axis.

    It does so for a single channel, as ilastik exports it, and for RGB(A) in Labels and very small images.
    """
    if layer.ndim != 3 or is_rgb(layer) or get_layer_role(layer):
        return False
    may_be_rgb = not isinstance(layer, Labels) or bool(layer.source.path)
    return get_layer_shape(layer)[-1] in ((1, 3, 4) if may_be_rgb else (1,))


def get_mask_shape(layer: Layer) -> Shape:
    return get_layer_shape(layer)[:-1] if has_color_axis(layer) else get_layer_shape(layer)


def _needs_file_reload(layer: Layer) -> bool:
    """Return whether to reread the file: napari's reader drops palette indices and the lossy flag."""
    path = get_layer_path(layer)
    if path is None or not is_from_builtin_reader(layer) or path.suffix.lower() not in RASTER_SUFFIXES:
        return False
    return not layer.multiscale and (not isinstance(layer, Labels) or has_color_axis(layer))


def _restrict_to_coverage(label_image: LabelImage, coverage: Mask | None, name: str) -> LabelImage:
    if coverage is None:
        return label_image
    if not coverage.any():
        raise InputError(_OUTSIDE_MESSAGE.format(name))
    region = coverage if label_image.region is None else coverage & label_image.region
    return replace(label_image, labels=label_image.labels * coverage, region=region).append_notes(
        f"{name} covers only a part of the image."
    )


def _make_shapes_reader(layer: Shapes, roi: WorkingRoi) -> LabelReader:
    vertices, shape_types = transform_vertices(roi.layer, layer), list(layer.shape_type)
    class_names, name = get_layer_class_names(layer) or None, layer.name
    axis_ranges = roi.grid.axis_ranges[-min(layer.ndim, roi.layer.ndim) :]

    def read_labels(**label_options: Any) -> LabelImage:
        from ...io.polygons import rasterize_napari_shapes

        roi.grid.check_size()
        origin, steps = get_origin_and_steps(axis_ranges)
        is_fixed = np.array([axis_range.is_fixed for axis_range in axis_ranges])
        if np.count_nonzero(~is_fixed) < 2:
            raise InputError(f"{name} was drawn along other axes. Restore the order of the axes.")
        points = [(shape_points - origin) / steps for shape_points in vertices]
        visible_indices = [
            index for index, shape_points in enumerate(points) if not np.rint(shape_points[:, is_fixed]).any()
        ]
        label_image = rasterize_napari_shapes(
            [points[index][:, ~is_fixed] for index in visible_indices],
            [shape_types[index] for index in visible_indices],
            tuple(axis_range.count for axis_range in axis_ranges if not axis_range.is_fixed),
            class_names=class_names and [class_names[index] for index in visible_indices],
            name=name,
            **{key: value for key, value in label_options.items() if key in _SHAPE_LABEL_OPTIONS},
        )
        mask_shape = roi.grid.spatial_shape  # 2D shapes apply to every plane
        region = (
            None if label_image.region is None else np.broadcast_to(label_image.region, mask_shape).copy()
        )
        return replace(
            label_image,
            labels=np.broadcast_to(label_image.labels, mask_shape).copy(),
            region=region,
            axes=roi.axes,
        )

    return read_labels


def _make_failing_reader(message: str) -> LabelReader:
    def read_labels(**_: Any) -> LabelImage:
        raise InputError(message)

    return read_labels


def _format_shape(shape: Shape) -> str:
    return " × ".join(map(str, shape))


def make_reference_reader(
    settings: SessionSettings, roi: WorkingRoi, source: WorkingImage, candidate_layers: Sequence[Layer]
) -> Callable[[], Reference] | None:
    """Capture `settings` now and return a reader for a job, or None if no ground truth is selected.

    `candidate_layers` determine whether the background value describes the ground truth or one of them.
    """
    layer = settings.ground_truth
    if layer is None:
        return None
    name, fit = layer.name, settings.label_options.fit
    is_scribbles = get_layer_role(layer) == "scribbles"
    label_options = {} if is_scribbles else settings.get_label_options()
    layers = [layer] if is_scribbles else dict.fromkeys([layer, *settings.extra_ground_truths])
    readers = [make_label_reader(annotation, roi, fit=fit) for annotation in layers]
    candidate_readers = [make_label_reader(candidate, roi) for candidate in candidate_layers]
    read_region, read_ignored_region = (
        None if region_layer is None else make_label_reader(region_layer, roi, fit=fit)
        for region_layer in (None if is_scribbles else settings.region, settings.ignored_region)
    )
    needs_region = read_region is None and not settings.complete and _may_be_partial(layer, roi)
    corrected_from = get_metadata(layer, "corrected_from") or ""
    options, is_vector = settings.get_evaluation_options(), _is_vector_layer(layer)
    # Polygons are objects, whatever their class, unless the task is "classes".
    is_kind_known = is_scribbles or "kind" in label_options or (is_vector and options.requested_task)

    def read_annotations() -> tuple[Sequence[LabelImage], Task]:
        resolved_options = resolve_background(label_options, [*readers, *candidate_readers])

        def call_readers(**overrides: Any) -> list[LabelImage]:
            return [read_labels(**resolved_options | overrides) for read_labels in readers]

        if is_kind_known:
            annotations = call_readers()
            return annotations, "binary" if is_scribbles else get_annotation_task(annotations)
        return read_annotations_with_task(call_readers, is_vector=is_vector)

    def read_reference() -> Reference:
        annotations, inferred_task = read_annotations()
        if needs_region and annotations[0].region is None:
            raise InputError(
                f"On a slide, tissue that {name} does not annotate must not count as background. "
                "Under Annotate, select the annotated region or mark the slide as fully annotated."
            )
        reference = Reference(
            name=name,
            ground_truth=GroundTruth(
                tuple(annotations), _read_scoring_region(read_region, read_ignored_region)
            ),
            source=source,
            inferred_task=inferred_task,
            corrected_from=corrected_from,
            options=options,
        )
        return create_scribble_reference(reference) if is_scribbles else reference

    return read_reference


def resolve_background(label_options: dict[str, Any], readers: Sequence[LabelReader]) -> dict[str, Any]:
    """Like `resolve_shared_background`, for the layers that `readers` read."""
    from ...io.labels import resolve_shared_background

    def iter_stored_labels() -> Iterator[Array]:
        for read_labels in readers:
            with suppress(InputError):  # reported when the layer is read for its own sake
                yield read_labels(kind="regions").labels

    return resolve_shared_background(label_options, iter_stored_labels())


def _is_vector_layer(layer: Layer) -> bool:
    return isinstance(layer, Shapes) or bool(get_metadata(layer, "annotation_path"))


def _may_be_partial(layer: Layer, roi: WorkingRoi) -> bool:
    """Return whether `layer` was drawn or painted on a slide, where annotations rarely cover all tissue."""
    is_painted = roi.grid.downsample > 1 and not (
        get_layer_role(layer) or layer.multiscale or get_layer_path(layer)
    )
    return bool(roi.layer.multiscale) and (_is_vector_layer(layer) or is_painted)


def _read_scoring_region(
    read_region: LabelReader | None, read_ignored_region: LabelReader | None
) -> Mask | None:
    masks = [read_region().foreground] if read_region else []
    if read_ignored_region:
        masks.append(~read_ignored_region().foreground)
    return np.logical_and.reduce(masks) if masks else None
