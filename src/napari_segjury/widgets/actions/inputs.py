"""Actions that provide inputs: opening images and ground truths, and creating annotations."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Image, Labels, Layer
from napari.types import FullLayerData
from qtpy.QtWidgets import QWidget

from ..._utils.errors import InputError
from ..._utils.types import Array
from ...image.image import Image as ImageData
from ...image.label_image import LabelImage
from ...io.files import get_stem
from ...io.formats import RASTER_SUFFIXES, is_annotation_file
from ...io.metadata import ImageEntry
from ...learning import pretrained_weights
from ...methods.registry import TRAINED_SPECS
from ...workbench.image_source import DEFAULT_WORKING_PIXELS, SamplingGrid
from ...workbench.jobs import ProgressCallback
from ...workbench.tasks import ClassStyles, list_class_styles, read_annotations_with_task
from .. import dialogs
from ..layer_io.factory import (
    get_label_fields,
    make_class_kwargs,
    make_cyclic_colormap,
    make_ground_truth_layer,
    make_label_colormap,
)
from ..layer_io.geometry import (
    get_axis_order,
    get_layer_shape,
    get_trailing_transform_kwargs,
    get_transform_kwargs,
    make_axis_kwargs,
)
from ..layer_io.label_readers import (
    is_compatible_with_roi,
    make_annotation_reader,
    make_label_reader,
    resolve_background,
)
from ..layer_io.metadata import LayerRole, get_image_index, get_layer_role, make_metadata
from ..layer_io.roi import WorkingRoi, get_view_center, read_exif_orientation
from ..reader import MAX_OPENED_IMAGES, read_images
from ..session import Session

_FILE_LABEL_OPTIONS = ("background", "cutoff", "kind")

_ORANGE, _GREEN = "#E69F00", "#009E73"  # Okabe-Ito, distinguishable with any color vision deficiency
_BRUSH_SIZE_DIVISOR = 60
_REGION_SIZE_FRACTION = 0.3
_REGION_INSTRUCTIONS = {
    "binary": "Paint every object inside the rectangle.",
    "instances": "Paint every object inside the rectangle with its own label: M gives a new one.",
    "classes": "Paint each class inside the rectangle with its own label. What is left is the class 0.",
}


def open_image(session: Session, path: Path, parent: QWidget, *, replaced_layer: Layer | None = None) -> None:
    """Add the images of `path` in a job, removing `replaced_layer`, whose axes and units would conflict.

    If there are more than `MAX_OPENED_IMAGES`, the user selects one.
    """
    job_key = f"open {path}"

    def list_entries(_: ProgressCallback) -> list[ImageEntry]:
        from ...io.images import list_file_images

        return list_file_images(path)

    def read_entries(entries: list[ImageEntry]) -> None:
        if len(entries) > MAX_OPENED_IMAGES:
            question = f"{path.name} holds {len(entries)} images. Open:"
            index = dialogs.ask_choice(parent, question, [entry.name for entry in entries])
            if index is None:
                return
            entries = [entries[index]]
        session.jobs.submit_function(
            job_key, lambda _: _validate_slide_levels(read_images(path, entries)), add_layers, title="Opening"
        )

    def add_layers(layers: list[FullLayerData]) -> None:
        if replaced_layer is not None and replaced_layer in session.viewer.layers:
            session.viewer.layers.remove(replaced_layer)
            session.preview.debouncer.flush()
        added_layers = _add_layers(session, layers)
        first_layer = next(layer for layer in added_layers if layer.visible)
        if isinstance(first_layer, Image):  # a slide may also be a mask
            session.settings.image = first_layer

    session.jobs.submit_function(job_key, list_entries, read_entries, title="Opening")


def _validate_slide_levels(layers: list[FullLayerData]) -> list[FullLayerData]:
    """Read the top layer's coarse levels. An error in napari's first draw leaves an undeletable layer."""
    levels, layer_kwargs, _ = layers[-1]
    for level in levels if layer_kwargs.get("multiscale") else [levels]:
        if math.prod(level.shape[:2]) <= DEFAULT_WORKING_PIXELS:
            np.asarray(level)
    return layers


def open_ground_truth(session: Session, path: Path) -> None:
    """Add the mask or vector annotations at `path` in a job, one layer per annotator, and select them."""
    if is_annotation_file(path):
        _open_annotations(session, path)
        return
    settings, roi = session.settings, session.layer_sync.roi
    label_options = {
        name: value for name, value in settings.get_label_options().items() if name in _FILE_LABEL_OPTIONS
    }
    read_file = _make_mask_file_reader(path, settings.image)
    candidate_layers = session.layer_sync.get_candidate_layers()
    candidate_readers = [make_label_reader(layer, roi) for layer in candidate_layers] if roi else []

    def read_annotations(_: ProgressCallback) -> tuple[Sequence[LabelImage], bool]:
        options = resolve_background(label_options, candidate_readers)
        read_with_options = partial(read_file, **options)
        annotations = (
            read_with_options() if "kind" in options else read_annotations_with_task(read_with_options)[0]
        )
        return annotations, "fallback_background" in options

    def add_layers(annotations: Sequence[LabelImage], is_background_shared: bool) -> None:
        layers = [_to_layer_data(session, ground_truth, path) for ground_truth in annotations]
        # These are already applied to the labels. Other layers may need the background value, and
        # the kind "instances" keeps a few labels from being taken for classes.
        kept_options = {"background": is_background_shared, "kind": label_options.get("kind") == "instances"}
        settings.reset_label_options(
            *(name for name in _FILE_LABEL_OPTIONS if not kept_options.get(name)), "target"
        )
        settings.ground_truth, *extra_layers = _add_layers(session, layers)
        settings.extra_ground_truths = tuple(extra_layers)
        if annotations[0].kind == "regions":
            settings.mode = "regions"

    session.jobs.submit_function(
        f"open {path}", read_annotations, lambda loaded: add_layers(*loaded), title="Opening"
    )


def _make_mask_file_reader(path: Path, image: Layer | None) -> Callable[..., list[LabelImage]]:
    """Return a reader of the masks in `path` that belong to `image`, in its orientation and with its axes."""
    shape, image_index = (get_layer_shape(image), get_image_index(image)) if image is not None else ((), None)
    like: Any = shape
    if image is not None and len(shape) == 2:
        like = ImageData(np.broadcast_to(np.uint8(0), shape), exif_orientation=read_exif_orientation(image))

    def read_masks(**label_options: Any) -> list[LabelImage]:
        from ...io.images import list_file_images
        from ...io.labels import read_label_images

        is_raster_file = path.suffix.lower() in RASTER_SUFFIXES
        if image_index is not None and is_raster_file and len(list_file_images(path)) > 1:
            label_options["image"] = image_index
        if shape:
            with suppress(InputError):  # a mask of another shape is opened too, and can then be fitted
                return read_label_images(path, like=like, **label_options)
        return read_label_images(path, **label_options)

    return read_masks


def _to_layer_data(session: Session, ground_truth: LabelImage, path: Path) -> FullLayerData:
    image, axis_kwargs = session.settings.image, make_axis_kwargs(ground_truth.spacing, ground_truth.axes)
    metadata = make_metadata(
        "opened", **get_label_fields(ground_truth), image=None if image is None else image.unique_id
    )
    if image is not None and get_layer_shape(image) == ground_truth.labels.shape:
        axis_labels = axis_kwargs.get("axis_labels", image.axis_labels)
        axis_kwargs = get_transform_kwargs(image) | {"axis_labels": axis_labels}
    return make_ground_truth_layer(
        ground_truth.labels,
        _get_ground_truth_name(session, path),
        metadata=metadata | {"path": str(path)},
        **make_class_kwargs(list_class_styles(ground_truth)),
        **axis_kwargs,
    )


def _get_ground_truth_name(session: Session, path: Path) -> str:
    """Return the stem of `path`, with a suffix if a layer (usually the image) already has that name."""
    stem = get_stem(path)
    return f"{stem} ground truth" if stem in session.viewer.layers else stem


def _open_annotations(session: Session, path: Path) -> None:
    """Add `path` as a rasterized layer. Until that is edited, scoring rasterizes the file on the ROI."""
    if session.settings.image is None:
        raise InputError("Vector annotations need an image. Open the image first.")
    roi = session.layer_sync.update_roi()
    read_labels = partial(make_annotation_reader(path, roi), **session.settings.get_label_options())

    def read_file(_: ProgressCallback) -> tuple[LabelImage, list[str]]:
        from ...io.labels import read_annotations

        annotations, _task = read_annotations_with_task(
            lambda **options: [read_labels(**options)], is_vector=True
        )
        return annotations[0], read_annotations(path).target_names

    def add_layers(loaded: tuple[LabelImage, list[str]]) -> None:
        ground_truth, class_names = loaded
        metadata = make_metadata(
            "ground_truth",
            annotation_path=str(path),
            annotation_classes=class_names,
            annotation_matrix=roi.grid.to_matrix(),
            image=roi.layer.unique_id,
            kind=ground_truth.kind,
            class_names=ground_truth.class_names,
        )
        metadata["path"] = str(path)
        layer = make_ground_truth_layer(
            roi.to_layer_data(ground_truth.labels),
            _get_ground_truth_name(session, path),
            metadata=metadata,
            **make_class_kwargs(list_class_styles(ground_truth)),
            **roi.transform_kwargs,
        )
        session.settings.ground_truth = _add_layers(session, [layer])[0]

    session.jobs.submit_function(f"open {path}", read_file, add_layers, title="Opening")


def _add_layers(session: Session, layers: list[FullLayerData]) -> list[Layer]:
    added_layers = [session.viewer.add_layer(Layer.create(*layer_data)) for layer_data in layers]
    session.layer_sync.debouncer.flush()
    return added_layers


def correct_selected_result(session: Session) -> None:
    """Add an editable copy of the selected result and select it as the ground truth."""
    result, _, roi = session.get_selection()

    def add_layer(label_image: LabelImage, class_styles: ClassStyles) -> None:
        layer = _add_annotation_layer(
            session,
            roi,
            label_image.labels,
            f"ground truth from {result.name}",
            "ground_truth",
            corrected_from=result.name,
            **(get_label_fields(label_image) if class_styles else {}),
        )
        for name, value in make_class_kwargs(class_styles).items():
            setattr(layer, name, value)
        session.message_posted.emit(
            "Paint false negatives and erase false positives. The scores update live."
        )

    session.convert_result(result, "show correction", add_layer)


def activate_scribble_brush(session: Session, label: int) -> None:
    """Activate the brush with `label` on the current scribble layer, or on a new one."""
    layer = session.settings.ground_truth
    roi = _get_annotation_roi(session)
    if layer is None or get_layer_role(layer) != "scribbles" or not is_compatible_with_roi(layer, roi):
        layer = _add_annotation_layer(
            session, roi, np.zeros(roi.grid.spatial_shape, np.uint8), "scribbles", "scribbles"
        )
        layer.colormap, layer.opacity = make_cyclic_colormap([_ORANGE, _GREEN]), 0.9
    layer.selected_label, layer.visible = label, True
    session.viewer.layers.selection.active = layer
    layer.mode = "paint"


def add_annotation_region(session: Session) -> None:
    """Add a rectangle at the center of the viewport and restrict scoring to it."""
    viewer, settings, roi = session.viewer, session.settings, _get_annotation_roi(session)
    viewer.dims.ndisplay = 2  # napari draws no shapes in 3D
    grid, ndim = roi.grid, roi.layer.ndim
    # With four axes, napari fails on a shape that has no extent along the displayed axes.
    shapes_ndim = min(ndim, max(ndim - grid.axes[0], 3))
    is_in_view = sorted(get_axis_order(viewer, roi.layer)[-2:]) == grid.axes[-2:]
    if not is_in_view or (shapes_ndim > 3 and grid.axes[-2] != ndim - 2):
        raise InputError("A region cannot be drawn in this view. Restore the order of the axes.")
    settings.region = viewer.add_shapes(
        [_make_centered_rectangle(get_view_center(viewer, roi), grid)[:, -shapes_ndim:]],
        shape_type="rectangle",
        name="annotated region",
        edge_color=_GREEN,
        face_color="transparent",
        edge_width=max(max(grid.spatial_shape[-2:]) / 300, 1.0),
        metadata=make_metadata("region"),
        **get_trailing_transform_kwargs(roi.layer, grid, shapes_ndim),
    )
    ground_truth = settings.ground_truth
    if (
        isinstance(ground_truth, Labels)
        and get_layer_role(ground_truth) == "ground_truth"
        and is_compatible_with_roi(ground_truth, roi)
    ):
        viewer.layers.selection.active = ground_truth
    else:
        _add_annotation_layer(
            session, roi, np.zeros(grid.spatial_shape, np.uint16), "painted ground truth", "ground_truth"
        )
    instruction = _REGION_INSTRUCTIONS[settings.task or "binary"]
    session.message_posted.emit(f"{instruction} The rectangle can be moved on its own layer.")


def _make_centered_rectangle(center: Array, grid: SamplingGrid) -> Array:
    shape, displayed_axes = np.array(grid.spatial_shape[-2:]), grid.axes[-2:]
    size = np.ceil(_REGION_SIZE_FRACTION * shape)
    top_left = np.clip(np.rint(center[displayed_axes] - size / 2), 0, shape - size) - 0.5
    corners = np.tile(np.clip(np.rint(center), 0, np.subtract(grid.layer_shape, 1)), (4, 1))
    corners[:, displayed_axes] = top_left + size * np.array([[0, 0], [0, 1], [1, 1], [1, 0]])
    return corners


def _get_annotation_roi(session: Session) -> WorkingRoi:
    roi = session.layer_sync.roi if session.store.has_computed_results else None
    roi = roi or session.layer_sync.update_roi()
    roi.grid.check_size()
    return roi


def _add_annotation_layer(
    session: Session, roi: WorkingRoi, labels: Array, name: str, role: LayerRole, **metadata_fields: Any
) -> Labels:
    metadata = make_metadata(role, image=roi.layer.unique_id, **metadata_fields)
    layer = session.viewer.add_labels(
        roi.to_layer_data(labels), name=name, opacity=0.5, metadata=metadata, **roi.transform_kwargs
    )
    layer.colormap = make_label_colormap(0)
    layer.brush_size = max(max(roi.grid.spatial_shape[-2:]) // _BRUSH_SIZE_DIVISOR, 1)
    layer.mode = "paint"
    settings = session.settings
    if session.store.task in ("instances", "classes") and role != "scribbles":
        settings.task = session.store.task  # the first painted label would imply the task "binary"
    settings.ground_truth, settings.extra_ground_truths, settings.mode = layer, (), "foreground"
    settings.reset_label_options("kind", "target", "background", "cutoff", "ignore")
    return layer


def train_models(session: Session, parent: QWidget) -> None:
    """Train the checked models, after asking whether to download the weights that some of them need."""
    keys, download_keys = session.get_model_keys(), _list_models_to_download(session)
    question = f"{pretrained_weights.DOWNLOAD_NOTICE} Continue? With No, only the other models are trained."
    if download_keys and not dialogs.ask_confirmation(parent, question):
        keys = tuple(key for key in keys if key not in download_keys)
        if not keys:
            return
    session.store.train_models(keys, session.get_segment_options().get("channel"))


def train_local_models(session: Session) -> None:
    """Train the checked models that need no download, and name the others."""
    download_keys = _list_models_to_download(session)
    if keys := [key for key in session.get_model_keys() if key not in download_keys]:
        session.store.train_models(keys, session.get_segment_options().get("channel"))
    if download_keys:
        titles = " and ".join(TRAINED_SPECS[key].title for key in download_keys)
        session.message_posted.emit(f"Press “Train” in the Workbench to download the weights for {titles}.")


def _list_models_to_download(session: Session) -> list[str]:
    keys = [key for key in session.get_model_keys() if TRAINED_SPECS[key].needs_download]
    return [] if not keys or pretrained_weights.has_local_weights() else keys
