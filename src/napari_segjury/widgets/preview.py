"""The preview layer, which shows the selected result. One layer per result would block napari for seconds."""

import math
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels

from .._utils.types import Array
from ..evaluation.overlays import OUTLINE_COLOR_ON_DARK
from ..workbench.image_source import DEFAULT_WORKING_PIXELS, WorkingImage
from ..workbench.results import CandidateResult
from ..workbench.store import ResultStore
from ..workbench.tasks import LABEL_PALETTE
from .event_loop import Debouncer
from .layer_io.factory import (
    LayerStyle,
    add_inactive_layer,
    can_reuse_layer,
    list_class_colors,
    make_overlay_layer,
    set_overlay_data,
    to_uint8_labels,
)
from .layer_io.metadata import get_metadata, set_metadata
from .layer_io.roi import WorkingRoi
from .layer_sync import LayerSync
from .session_settings import PreviewMode, SessionSettings

_PREVIEW_JOB_KEY = "show preview"


class ResultPreview:
    """Keeps one overlay `layer` synchronized with the selected result and the preview mode."""

    def __init__(
        self, viewer: ViewerModel, settings: SessionSettings, store: ResultStore, layer_sync: LayerSync
    ) -> None:
        self._viewer, self._settings, self._store, self._layer_sync = viewer, settings, store, layer_sync
        self.layer: Labels | None = None
        self.debouncer = Debouncer(self._update_preview)
        self._render_key: Any = None
        self._style: LayerStyle | None = None
        self._transform_kwargs: dict[str, Any] = {}
        for signal in (
            store.changed,
            store.selection_changed,
            layer_sync.changed,
            settings.events.preview_mode,
        ):
            signal.connect(self.debouncer.schedule_call)
        store.selection_changed.connect(self._invalidate_render)
        settings.events.preview_mode.connect(self._invalidate_render)
        viewer.layers.events.removed.connect(self._on_layer_removed)
        viewer.dims.events.ndisplay.connect(self._on_ndisplay_changed)

    def preallocate_layer(self, roi: WorkingRoi) -> None:
        """Add the hidden preview layer before a run. While methods are running, that takes three times as
        long.
        """
        roi.grid.check_size()
        empty_labels = np.zeros(roi.grid.layer_shape, np.uint8)
        self._get_or_create_layer(
            empty_labels,
            LayerStyle("outline", OUTLINE_COLOR_ON_DARK, max(roi.grid.spatial_shape[-2:])),
            roi.transform_kwargs,
        )

    def _invalidate_render(self) -> None:
        """Force the next render, since the user may have hidden or deleted the layer."""
        self._render_key = None

    def _update_preview(self) -> None:
        store, roi, mode = self._store, self._layer_sync.roi, self._resolve_mode()
        result, source = store.selected_result, store.source
        if not self._layer_sync.is_enabled:
            self._invalidate_render()
        elif roi is None or source is None or result is None:
            self._hide_layer(remove=roi is None or not store.jobs.visible_jobs)
        elif (
            result.packed_mask is None
            or mode == "hidden"
            or (mode != "errors" and self._is_shown_as_layer(result))
        ):
            self._hide_layer(remove=False)
        elif thumbnail := store.ranking.thumbnail:
            self._render_result(
                result,
                LayerStyle(mode, thumbnail.outline_color, max(source.spatial_shape[-2:])),
                source,
                roi,
            )

    def _resolve_mode(self) -> PreviewMode:
        mode, roi = self._settings.preview_mode, self._layer_sync.roi
        if mode == "errors" and self._store.reference is None:
            mode = "outline"
        is_3d = self._viewer.dims.ndisplay == 3 and roi is not None and roi.layer.ndim > 2
        return "filled" if mode == "outline" and is_3d else mode  # napari draws contours only in 2D

    def _render_result(
        self, result: CandidateResult, style: LayerStyle, source: WorkingImage, roi: WorkingRoi
    ) -> None:
        converter, reference = (
            self._store.converter,
            self._store.reference if style.mode == "errors" else None,
        )
        render_key = result.name, result.digest, style, converter, reference
        if render_key == self._render_key:
            return
        self._render_key = render_key
        name, transform_kwargs = (
            f"{'errors' if reference else 'preview'}: {result.name}",
            roi.transform_kwargs,
        )

        def compute_overlay(_: object = None) -> tuple[Array, LayerStyle]:
            if reference:
                return reference.compute_error_map(result), style
            labels = converter.get_labels(result)
            label_colors: tuple[Any, ...] = ()
            if class_styles := converter.get_class_styles(labels):
                label_colors = list_class_colors(class_styles)
            elif labels.kind == "instances" and style.mode == "filled":
                label_colors = LABEL_PALETTE
            # napari paints in place, so the layer must not share memory with the result.
            return to_uint8_labels(labels.labels).copy(), style._replace(label_colors=label_colors)

        def show_overlay(overlay: tuple[Array, LayerStyle]) -> None:
            self._show_data(name, overlay[1], transform_kwargs, roi.to_layer_data(overlay[0]))

        is_slow = reference or converter.task == "instances"
        if is_slow or math.prod(source.spatial_shape) > DEFAULT_WORKING_PIXELS:
            self._store.jobs.submit_function(_PREVIEW_JOB_KEY, compute_overlay, show_overlay)
        else:
            self._store.jobs.cancel(_PREVIEW_JOB_KEY)
            show_overlay(compute_overlay())

    def _is_shown_as_layer(self, result: CandidateResult) -> bool:
        copy_key = result.content_digest, self._store.converter.get_output_task(result) or result.kind
        has_visible_copy = any(
            layer.visible and (get_metadata(layer, "copy_of"), get_metadata(layer, "copy_kind")) == copy_key
            for layer in self._viewer.layers
        )
        return has_visible_copy or (result.origin == "layer" and not self._store.has_user_selection)

    def _hide_layer(self, *, remove: bool) -> None:
        self._store.jobs.cancel(_PREVIEW_JOB_KEY)
        self._render_key = None
        if self.layer is not None and remove:
            self._viewer.layers.remove(self.layer)
        elif self.layer is not None:
            self.layer.visible = False

    def _show_data(self, name: str, style: LayerStyle, transform_kwargs: dict[str, Any], data: Array) -> None:
        layer = self._get_or_create_layer(data, style, transform_kwargs)
        self._update_layer(layer, data, style, transform_kwargs)
        layer.name, self._style, self._transform_kwargs = name, style, transform_kwargs

    def _get_or_create_layer(
        self, data: Array, style: LayerStyle, transform_kwargs: dict[str, Any]
    ) -> Labels:
        if self.layer is not None and not can_reuse_layer(self.layer, data):
            self._viewer.layers.remove(self.layer)
        if self.layer is None:
            self.layer = make_overlay_layer(data, "preview", style, transform_kwargs)
            self.layer.events.paint.connect(self._detach_layer)
            self.layer.events.labels_update.connect(
                self._detach_layer
            )  # paint is emitted only on mouse release
            self._style, self._transform_kwargs = style, transform_kwargs
            add_inactive_layer(self._viewer, self.layer)
        return self.layer

    def _update_layer(
        self, layer: Labels, data: Array, style: LayerStyle, transform_kwargs: dict[str, Any]
    ) -> None:
        changes = {
            key: value
            for key, value in transform_kwargs.items()
            if not np.array_equal(value, self._transform_kwargs[key])
        }
        if style != self._style:
            changes |= style.get_layer_attributes(multiscale=layer.multiscale)
        if changes:
            layer.visible = False  # otherwise each assignment redraws the stale data
        for key, value in changes.items():
            setattr(layer, key, value)
        set_overlay_data(layer, data)
        if not layer.visible:
            layer.visible = True

    def _detach_layer(self) -> None:
        """Turn a preview that the user painted on into a result layer, which is never redrawn."""
        if (layer := self.layer) is not None:
            self.layer = None
            layer.events.disconnect(self)
            set_metadata(layer, "result")
            layer.name = f"{layer.name.partition(': ')[2] or layer.name} (edited)"

    def _on_ndisplay_changed(self) -> None:
        self.debouncer.schedule_call()

    def _on_layer_removed(self, event: Any) -> None:
        if event.value is self.layer:
            self.layer = None
