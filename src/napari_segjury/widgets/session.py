"""The session: one viewer's store, settings and preview, shared by all of its docks."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from psygnal import EmissionInfo
from qtpy.QtCore import QCoreApplication, QObject, Signal

from .._utils.errors import InputError
from ..image.label_image import LabelImage
from ..methods.registry import TRAINED_SPECS
from ..methods.settings import MethodSettings
from ..options import FusionMethod
from ..workbench import operations
from ..workbench.image_source import WorkingImage
from ..workbench.messages import render_message
from ..workbench.results import CandidateResult
from ..workbench.store import PREVIEW_RESULT_NAME, REFERENCE_JOB_KEY, ResultStore
from ..workbench.tasks import ClassStyles
from .event_loop import Debouncer, QtJobs
from .layer_io.factory import add_result_layer, to_editable_labels
from .layer_io.label_readers import make_label_reader
from .layer_io.roi import WorkingRoi
from .layer_sync import LayerSync
from .preview import ResultPreview
from .session_settings import SessionSettings

_SESSIONS: weakref.WeakKeyDictionary[ViewerModel, Session] = weakref.WeakKeyDictionary()
_STEP_KEYS = {"Down": 1, "Up": -1}  # napari binds Left and Right to the planes of a stack


class Session(QObject):
    state_changed = Signal()
    """Emitted, debounced, after any change of the store, the settings or the layers."""
    message_posted = Signal(str)
    error_posted = Signal(object)  # str would discard the parameters of an ErrorMessage

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self.viewer: ViewerModel = weakref.proxy(viewer)  # the session must not keep a closed viewer alive
        self.settings = SessionSettings()
        self.jobs = QtJobs()
        self.store = ResultStore(self.jobs)
        self.layer_sync = LayerSync(self.viewer, self.settings, self.store)
        self.preview = ResultPreview(self.viewer, self.settings, self.store, self.layer_sync)
        self._refresh_debouncer = Debouncer(self.state_changed.emit)
        self._debouncers = (self.layer_sync.debouncer, self.preview.debouncer, self._refresh_debouncer)
        for debouncer in self._debouncers:  # PyQt aborts if a timer outlives the viewer and raises
            weakref.finalize(viewer, debouncer.disable_callback)
        self._dock_ids: set[int] = set()
        self._had_visible_jobs = False
        self._bound_keys: list[str] = []
        for signal in (
            self.store.changed,
            self.store.selection_changed,
            self.layer_sync.changed,
            self.settings.events,
        ):
            signal.connect(self._refresh_debouncer.schedule_call)
        self.settings.events.connect(self._on_setting_changed)
        self.jobs.changed.connect(self._on_jobs_changed)
        viewer.events.theme.connect(self._refresh_debouncer.schedule_call)

    @classmethod
    def from_viewer(cls, viewer: ViewerModel) -> Session:
        viewer = getattr(viewer, "__wrapped__", viewer)  # napari passes a new proxy to each dock
        if viewer not in _SESSIONS:
            _SESSIONS[viewer] = cls(viewer)
        return _SESSIONS[viewer]

    def attach_dock(self, dock_id: int) -> None:
        """Register `dock_id`. The first dock enables layer synchronization and the key bindings."""
        if not self._dock_ids:
            self._bound_keys = [key for key in _STEP_KEYS if key not in map(str, self.viewer.keymap)]
            for key in self._bound_keys:
                self.viewer.bind_key(key, lambda _, offset=_STEP_KEYS[key]: self.store.move_selection(offset))
            self.layer_sync.set_enabled(True)
        self._dock_ids.add(dock_id)
        self.state_changed.emit()

    def detach_dock(self, dock_id: int) -> None:
        """Unregister `dock_id`. Detaching the last dock cancels all jobs but keeps the results."""
        if self._dock_ids == {dock_id}:
            self.layer_sync.set_enabled(False)
            self.jobs.cancel_all()
            if self in _SESSIONS.values():
                for key in self._bound_keys:
                    self.viewer.bind_key(key, None)
        self._dock_ids.discard(dock_id)

    @property
    def is_idle(self) -> bool:
        return not self.jobs.is_busy and not any(debouncer.is_pending for debouncer in self._debouncers)

    def wait_until_idle(self) -> None:
        """Process events until no job or debounced update is pending. For scripts and tests."""
        while not self.is_idle:
            for debouncer in self._debouncers:
                debouncer.flush()
            self.jobs.process_events(timeout=0.01 if self.jobs.is_busy else 0)
            QCoreApplication.processEvents()

    def run_action(self, action: Callable[[], object]) -> None:
        """Call `action`, and post the message of an `InputError` to the status panel."""
        self.message_posted.emit("")
        self.layer_sync.debouncer.flush()
        try:
            action()
        except InputError as error:
            self.error_posted.emit(error.message)

    def get_selection(self) -> tuple[CandidateResult, WorkingImage, WorkingRoi]:
        """Return the selected result with its image and ROI, or raise `InputError` if it has no mask."""
        result, source, roi = self.store.selected_result, self.store.source, self.layer_sync.roi
        if result is None or source is None or roi is None:
            raise InputError("There is no result yet. Press “Try all methods”.")
        if result.packed_mask is None:
            raise InputError(f"{result.name} gave no mask. Select another result.")
        self.store.check_stack_axis()
        return result, source, roi

    def get_segment_options(self) -> dict[str, Any]:
        """Return the non-default options of `sj.segment`, including the selected channels."""
        source = self.store.source
        return self.settings.get_segment_options() | (
            {} if source is None or source.channel is None else {"channel": source.channel}
        )

    def get_model_keys(self) -> tuple[str, ...]:
        """Return the checked models that support the task, or else its default models."""
        task = self.store.task or "binary"
        if self.settings.models is None:
            return operations.list_default_models(task)
        return tuple(key for key in self.settings.models if task in TRAINED_SPECS[key].tasks)

    def build_method_settings(self, method: str, parameters: dict[str, Any]) -> MethodSettings:
        """Return the settings of `method`, as the variant that is selected if there is one."""
        options = self._get_variant_options(method) | self.get_segment_options()
        return MethodSettings.from_options(method, **options, **parameters)

    def call_with_ground_truth(self, action: Callable[[], object], job_key: str = "run deferred") -> None:
        """Call `action` once the ground truth has been read, since that determines the task."""
        if self.store.is_task_pending:
            self.jobs.submit_function(
                job_key,
                lambda _: self.jobs.sleep_while_running(REFERENCE_JOB_KEY, math.inf),
                lambda _: self.call_with_ground_truth(action, job_key),
            )
        else:
            action()

    def run_all_methods(self) -> None:
        """Run the selected methods on the current ROI."""
        assert self.layer_sync.roi
        self.store.check_stack_axis()
        self.preview.preallocate_layer(self.layer_sync.roi)
        self.store.run_methods(self.settings.methods, self.get_segment_options())

    def run_method(self, method: str, parameters: dict[str, Any]) -> None:
        """Run `method` with `parameters` and add its result as a layer."""
        self._update_roi()
        self.store.run_method(
            self.build_method_settings(method, parameters),
            variant_options=self._get_variant_options(method),
            on_result=self.add_as_layer,
        )

    def preview_method(self, method: str, parameters: dict[str, Any]) -> None:
        """Preview `method` with `parameters`. Existing results keep the ROI, even after zooming."""
        if not self.store.has_computed_results:
            self._update_roi()
        self.store.run_method(
            self.build_method_settings(method, parameters),
            variant_options=self._get_variant_options(method),
            is_preview=True,
        )

    def run_preset(self, key: str) -> None:
        self._update_roi()
        self.store.run_preset(key, self.get_segment_options(), on_result=self.add_as_layer)

    def fuse_results(
        self, voters: Sequence[str | Layer] | None = None, fusion_method: FusionMethod = "majority"
    ) -> None:
        """Fuse `voters` and add the result as a layer. None selects the three best distinct results."""
        self.store.fuse_results(
            None if voters is None else self.make_results_reader(voters),
            fusion_method,
            on_result=self.add_as_layer,
        )

    def make_results_reader(self, voters: Sequence[str | Layer]) -> Callable[[], list[CandidateResult]]:
        """Return a function that gives the results for `voters`, which are result names or layers."""
        roi = self.layer_sync.roi
        if roi is None:
            raise InputError(
                self.layer_sync.error_message
                or "There is nothing to fuse. Try all methods, or add Labels layers."
            )
        stored_results = [self.store.results[voter] for voter in voters if isinstance(voter, str)]
        readers = {voter.name: make_label_reader(voter, roi) for voter in voters if isinstance(voter, Layer)}
        options = self.settings.get_candidate_options(self.store.task)
        return lambda: [
            *stored_results,
            *(
                operations.create_layer_result(name, read_labels(**options))
                for name, read_labels in readers.items()
            ),
        ]

    def add_as_layer(self, result: CandidateResult) -> None:
        """Add the labels of `result` for the task as a new Labels layer."""
        roi = self.layer_sync.roi
        if result.packed_mask is None or roi is None:
            raise InputError(f"{result.display_name} gave no mask. {render_message(result.failure or '')}")
        name = (
            operations.format_result_name(result.settings, result.variant_options)
            if result.name == PREVIEW_RESULT_NAME and result.settings
            else result.name
        )
        self.convert_result(
            result,
            f"show layer {name}",
            lambda labels, class_styles: add_result_layer(
                self.viewer,
                labels,
                class_styles,
                name,
                roi,
                copy_of=result.content_digest,
                copy_kind=labels.kind,
            ),
        )

    def convert_result(
        self, result: CandidateResult, job_key: str, on_labels: Callable[[LabelImage, ClassStyles], None]
    ) -> None:
        """Call `on_labels` with a paintable copy of the labels of `result` for the task, and their styles."""

        def submit_conversion() -> None:
            converter = self.store.converter

            def convert_labels(_: object) -> tuple[LabelImage, ClassStyles]:
                labels = converter.get_labels(result)
                editable_labels = replace(labels, labels=to_editable_labels(labels.labels))
                return editable_labels, converter.get_class_styles(labels)

            self.jobs.submit_function(job_key, convert_labels, lambda converted: on_labels(*converted))

        self.call_with_ground_truth(submit_conversion, job_key)

    def _update_roi(self) -> WorkingRoi:
        roi = self.layer_sync.update_roi()
        self.store.check_stack_axis()
        return roi

    def _get_variant_options(self, method: str) -> dict[str, Any]:
        """Return the options of the selected variant of `method` that the user's settings leave open."""
        result, options = self.store.selected_result, self.get_segment_options()
        if result is None or result.settings is None or result.settings.method != method:
            return {}
        return {} if result.variant_options.keys() & options else dict(result.variant_options)

    def _on_jobs_changed(self) -> None:
        if self._had_visible_jobs != bool(self.jobs.visible_jobs):
            self._had_visible_jobs = not self._had_visible_jobs
            self._refresh_debouncer.schedule_call()
            self.preview.debouncer.schedule_call()

    def _on_setting_changed(self, info: EmissionInfo) -> None:
        result = self.store.selected_result
        if info.signal.name != "segmentation_options" or result is None or not self.layer_sync.is_current:
            return
        if settings := result.settings:
            self.run_action(lambda: self.preview_method(settings.method, settings.parameters))
        prefix = "Shown on the selected method. " if settings else ""
        self.message_posted.emit(f"{prefix}Press “Try all methods” to use it for all.")
