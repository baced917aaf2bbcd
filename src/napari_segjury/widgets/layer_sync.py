"""Synchronization of the result store with the viewer's layers and the session settings."""

from functools import partial
from typing import Any

from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer, Shapes
from psygnal import EmissionInfo, Signal

from .._utils.errors import InputError
from ..workbench.image_source import NO_IMAGE_MESSAGE
from ..workbench.store import ResultStore
from .event_loop import Debouncer
from .layer_io.factory import hide_occluding_ground_truth, show_file_image
from .layer_io.label_readers import (
    has_color_axis,
    is_compatible_with_roi,
    make_label_reader,
    make_reference_reader,
)
from .layer_io.metadata import get_layer_role, get_metadata, remove_metadata, set_metadata
from .layer_io.roi import WorkingRoi, select_roi
from .layer_roles import RoleAssigner, is_mask_like
from .session_settings import SessionSettings

_ROI_FIELDS = {"image", "extra_channels", "stack_mode", "area", "downsample_factor", "resolution"}
_GROUND_TRUTH_FIELDS = {
    "ground_truth",
    "extra_ground_truths",
    "region",
    "ignored_region",
    "complete",
    "label_options",
    "task",
    "mode",
    "ranking_metrics",
    "split_instances",
    "excluded_layers",
}
_TRANSFORM_EVENTS = ("scale", "translate", "rotate", "shear", "affine", "units")


class LayerSync:
    """Events only set dirty flags. One debounced call then updates the store for all of them."""

    changed = Signal()
    """Emitted when `layers` or `roi` may have changed."""

    def __init__(self, viewer: ViewerModel, settings: SessionSettings, store: ResultStore) -> None:
        self._viewer, self._settings, self._store = viewer, settings, store
        self.roi: WorkingRoi | None = None
        self.error_message = ""
        self.is_enabled = False
        self.debouncer = Debouncer(self._sync_store, 20)
        self._dirty_flags: set[str] = set()
        self._candidate_layers: list[Layer] = []
        self._candidate_options: dict[str, Any] = {}
        self._role_assigner = RoleAssigner(settings, store)
        self._active_layer_id: Any = None
        settings.events.connect(self._on_setting_changed)
        store.changed.connect(self._on_results_changed)
        viewer.layers.events.inserted.connect(self._on_layer_inserted)
        viewer.layers.events.removed.connect(self._on_layer_removed)
        viewer.layers.selection.events.active.connect(self._on_active_layer_changed)
        for view_event in (viewer.dims.events.point, viewer.dims.events.order, viewer.dims.events.ndisplay):
            view_event.connect(self._on_view_changed)
        for view_event in (viewer.scene.camera.events.center, viewer.scene.camera.events.zoom):
            view_event.connect(self._on_view_changed)
        for layer in viewer.layers:
            self._connect_layer(layer)

    @property
    def layers(self) -> list[Layer]:
        """The viewer's layers without the overlays."""
        return [layer for layer in self._viewer.layers if get_layer_role(layer) != "overlay"]

    @property
    def is_current(self) -> bool:
        """Whether `roi` is on the selected image, with no switch of image pending."""
        return self.roi is not None and self.roi.layer == self._settings.image

    def get_mask_layers(self) -> list[Layer]:
        """Return the mask layers that overlap `roi`."""
        roi = self.roi
        candidates = (
            layer
            for layer in self.layers
            if layer != self._settings.image and get_layer_role(layer) not in ("scribbles", "region")
        )
        return [
            layer
            for layer in candidates
            if roi
            and (isinstance(layer, Shapes) or (is_mask_like(layer) and is_compatible_with_roi(layer, roi)))
        ]

    def get_candidate_layers(self) -> list[Layer]:
        """Return the Labels layers that can be ranked: neither ground truth inputs nor copies of stored
        results.
        """
        settings, roi = self._settings, self.roi
        reserved_layers = (
            settings.ground_truth,
            *settings.extra_ground_truths,
            settings.region,
            settings.ignored_region,
        )
        stored_digests = {
            result.content_digest for result in self._store.computed_results.values() if result.packed_mask
        }
        return [
            layer
            for layer in self.layers
            if isinstance(layer, Labels)
            and layer not in reserved_layers
            and get_layer_role(layer) in (None, "result", "opened")
            and get_metadata(layer, "copy_of") not in stored_digests
            and roi is not None
            and (not roi.is_image or is_compatible_with_roi(layer, roi))
        ]

    def set_enabled(self, enabled: bool) -> None:
        """Start or stop synchronizing. While disabled, no layer is read or scored."""
        self.is_enabled = enabled
        if enabled:
            self._mark_dirty("active_layer", "roles", "view", "ground_truth", "layers")
            self.debouncer.flush()
            self._store.restart_ranking()

    def update_roi(self) -> WorkingRoi:
        """Recompute `roi` from the current slice and viewport and return it, or raise `InputError` without an
        image.
        """
        is_single_scale = self.roi is not None and not self.roi.layer.multiscale
        # In-place edits of the pixels emit no event, so a single-scale source is always read again.
        self._mark_dirty("roi", *(["source"] if is_single_scale else []))
        self.debouncer.flush()
        if self.roi is None or not self.roi.is_image:
            raise InputError(self.error_message or NO_IMAGE_MESSAGE)
        hide_occluding_ground_truth(self._viewer, self.roi.layer, self._settings.ground_truth)
        return self.roi

    def _mark_dirty(self, *dirty_flags: str) -> None:
        self._dirty_flags.update(dirty_flags)
        if self.is_enabled:
            self.debouncer.schedule_call()

    def _connect_layer(self, layer: Layer) -> None:
        layer.events.name.connect(self._on_layer_edited)
        layer.events.data.connect(self._on_layer_edited)
        layer.events.axis_labels.connect(self._on_axis_labels_changed)
        for name in _TRANSFORM_EVENTS:
            getattr(layer.events, name).connect(self._on_transform_changed)
        if isinstance(layer, Shapes):
            layer.events.features.connect(self._on_layer_edited)
        if isinstance(layer, Labels) and not layer.multiscale:
            layer.events.paint.connect(self._on_layer_edited)
            layer.events.set_data.connect(self._on_layer_edited)  # the only event of undo and redo

    def _on_layer_inserted(self, event: Any) -> None:
        layer = event.value
        self._connect_layer(layer)
        if get_layer_role(layer) == "overlay" and layer.source.parent is not None:  # duplicated by the user
            set_metadata(layer, "result")
        if get_layer_role(layer) != "overlay":
            self._mark_dirty("roles")

    def _on_layer_removed(self, event: Any) -> None:
        layer = event.value
        self._role_assigner.remove_layer(layer)
        self._candidate_layers = [candidate for candidate in self._candidate_layers if candidate is not layer]
        self._discard_layer_results(layer)
        self._mark_dirty("removal", *(() if get_layer_role(layer) == "overlay" else ("roles", "layers")))

    def _discard_layer_results(self, layer: Layer) -> None:
        if self.roi and layer in self.roi.layers:
            self.roi = None
            self._store.set_source(None)
        self._store.evict_cached_results(lambda key: layer.unique_id in key[0])

    def _on_active_layer_changed(self) -> None:
        self._mark_dirty("active_layer")

    def _on_view_changed(self) -> None:
        if self._settings.area == "visible" or self._viewer.dims.ndim > 2:
            self._mark_dirty("view")

    def _on_results_changed(self) -> None:
        self._mark_dirty("results")

    def _on_axis_labels_changed(self, event: Any) -> None:
        if event.source in (self.roi and self.roi.layer, self._settings.ground_truth):
            self._mark_dirty("roi")

    def _on_transform_changed(self, event: Any) -> None:
        if get_layer_role(event.source) != "overlay":
            self._mark_dirty("source", *(["view"] if event.type == "units" else []))

    def _on_layer_edited(self, event: Any) -> None:
        layer, settings = event.source, self._settings
        if get_layer_role(layer) == "overlay":
            return
        if event.type in ("paint", "data"):
            remove_metadata(layer, "copy_of", "annotation_path")
        is_roi_layer = self.roi is not None and layer is self.roi.layer
        if event.type == "data" and (isinstance(layer, Image) or is_roi_layer):
            self._discard_layer_results(layer)
        is_ground_truth_input = layer in (
            settings.ground_truth,
            *settings.extra_ground_truths,
            settings.region,
            settings.ignored_region,
        )
        self._mark_dirty(
            "ground_truth" if is_ground_truth_input else "layers",
            *(["source"] if event.type == "name" else []),
        )
        if layer == settings.region and settings.area == "region":
            self._mark_dirty("view")

    def _on_setting_changed(self, info: EmissionInfo) -> None:
        name, settings = info.signal.name, self._settings
        if name == "image":
            self._mark_dirty("ground_truth_role")
            if settings.image is not None:
                show_file_image(self.layers, settings.image)
        if name in _ROI_FIELDS or (name == "ground_truth" and settings.image is None):
            self._mark_dirty("roi")
        if name == "ground_truth":
            self._mark_dirty("view")  # it may declare axis types that the image lacks
        if name in _GROUND_TRUTH_FIELDS:
            self._mark_dirty("ground_truth", "layers")

    def _sync_store(self) -> None:
        self._assign_roles()
        dirty_flags, self._dirty_flags = self._dirty_flags, set()
        roi = self.roi
        if (
            "roi" in dirty_flags
            or roi is None
            or ("view" in dirty_flags and not self._store.has_computed_results)
        ):
            roi = self._resolve_roi()
        if roi != self.roi or "source" in dirty_flags:
            self.roi = roi
            self._store.set_source(roi.make_source() if roi else None)
            dirty_flags |= {"ground_truth", "layers"}
        self._store.set_options(self._settings.get_evaluation_options())
        if self.roi and self._store.source:
            # The candidate layers determine whether a background value applies to the ground truth.
            has_background = self._settings.label_options.background is not None
            if "ground_truth" in dirty_flags or (has_background and dirty_flags & {"layers", "roles"}):
                self._store.set_ground_truth(
                    make_reference_reader(
                        self._settings, self.roi, self._store.source, self.get_candidate_layers()
                    )
                )
            self._register_candidate_layers(self.roi, reread="layers" in dirty_flags)
        if dirty_flags - {"results"}:
            self.changed.emit()

    def _assign_roles(self) -> None:
        layers, active_layer = self.layers, self._viewer.layers.selection.active
        if "roles" in self._dirty_flags:
            self._role_assigner.assign_image(layers, active_layer)
        if active_layer in layers and active_layer.unique_id != self._active_layer_id:
            self._active_layer_id = active_layer.unique_id
            # After a removal napari activates a neighboring layer, which is not a user selection.
            if "removal" not in self._dirty_flags:
                self._role_assigner.follow_active_layer(active_layer)
        if self._dirty_flags & {"roles", "ground_truth_role"}:
            self._role_assigner.assign_ground_truth(layers)

    def _resolve_roi(self) -> WorkingRoi | None:
        """Return the ROI on the image or, without an image, on the ground truth or the first Labels layer."""
        settings, self.error_message = self._settings, ""
        labels = (mask for mask in self.layers if isinstance(mask, Labels))
        masks = (mask for mask in (settings.ground_truth, *labels) if isinstance(mask, Image | Labels))
        layer = settings.image
        if layer is None:
            layer = next((mask for mask in masks if not has_color_axis(mask)), None)
        try:
            return None if layer is None else select_roi(self._viewer, layer, settings)
        except InputError as error:
            self.error_message = error.message
            return None

    def _register_candidate_layers(self, roi: WorkingRoi, *, reread: bool) -> None:
        candidate_layers = [
            layer for layer in self.get_candidate_layers() if layer not in self._settings.excluded_layers
        ]
        label_options = self._settings.get_candidate_options(self._store.task)
        if reread or (candidate_layers, label_options) != (self._candidate_layers, self._candidate_options):
            self._candidate_layers, self._candidate_options = candidate_layers, label_options
            self._store.set_layers(
                {
                    layer.name: partial(make_label_reader(layer, roi), **label_options)
                    for layer in candidate_layers
                }
            )
