"""The Study dock, which runs `sj.study` on directories and shows its samples as layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import (
    QTabWidget,
)

from .._utils.errors import MethodFailed
from .._utils.types import Array
from ..image.label_image import LabelImage
from ..learning import pretrained_weights
from ..options import Task
from ..workbench.jobs import ProgressCallback
from ..workbench.messages import render_message
from ..workbench.tasks import list_class_styles
from . import dialogs
from .actions.outputs import apply_to_directory, save_recipe
from .forms import display_value
from .layer_io.factory import (
    LayerStyle,
    can_reuse_layer,
    list_class_colors,
    make_cyclic_colormap,
    make_image_layers,
    make_overlay_layer,
    set_overlay_data,
    to_uint8_labels,
)
from .layer_io.geometry import make_axis_kwargs
from .layer_io.metadata import make_metadata
from .layouts import (
    TextLabel,
    make_button,
    make_column,
    make_container,
    make_error_legend,
    make_row,
    make_scroll_area,
)
from .views.base import SessionDock
from .views.study import StudyForm, StudyResultsView

if TYPE_CHECKING:
    from ..recipe.recipe import Recipe
    from ..studies.dataset import Sample
    from ..studies.result import Study


_WHITE = (255, 255, 255)  # other colors would be confused with the error map


_STUDY_JOB_KEY, _STUDY_PREVIEW_JOB_KEY, _TASK_JOB_KEY = "study", "study preview", "study task"


@dataclass(frozen=True, eq=False)
class StudyPreview:
    """One sample with the labels and the error map of one candidate."""

    image_name: str
    candidate_title: str
    sample: Sample
    labels: Array
    error_map: Array
    class_colors: tuple[str, ...] = ()
    """In a class task, the color of each label from 1."""

    @classmethod
    def from_study(cls, study: Study, image_name: str, candidate: str, sample: Sample | None) -> StudyPreview:
        """Build the preview, reusing `sample` if it is loaded. A failed method gives an empty mask."""
        sample = sample or study.open(image_name)
        try:
            prediction = study.get_labels(image_name, candidate)
        except MethodFailed:
            prediction = LabelImage.from_image(
                np.zeros(sample.image.spatial_shape, bool), "binary", sample.image
            )
        error_map = study.create_evaluator(sample).compute_error_map(prediction)
        class_styles = list_class_styles(prediction)
        class_colors = list_class_colors(class_styles) if class_styles else ()
        return cls(image_name, study.titles[candidate], sample, prediction.labels, error_map, class_colors)


class StudyPreviewLayers:
    """One set of read-only layers, reused across samples because napari is slow to add and remove layers."""

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = viewer
        self._layers: list[Layer] = []
        self.preview: StudyPreview | None = None
        self._layer_signature: object = None

    def show_preview(self, preview: StudyPreview) -> Iterator[None]:
        """Display `preview`, yielding after each slow step. After an interruption, the next call rebuilds."""
        image = preview.sample.image
        signature = image.channels, image.pixels.dtype, image.axes, len(image.spacing or ())
        are_layers_present = all(layer in self._viewer.layers for layer in self._layers)
        if not (
            are_layers_present
            and signature == self._layer_signature
            and can_reuse_layer(self._layers[-1], preview.error_map)
        ):
            yield from self._rebuild_layers(preview)
        elif self.preview is None or self.preview.sample is not preview.sample:
            self._replace_image(preview)
        error_layer, contour_layer = self._layers[-2:]
        set_overlay_data(error_layer, preview.error_map)
        set_overlay_data(contour_layer, to_uint8_labels(preview.labels))
        contour_layer.colormap = make_cyclic_colormap(preview.class_colors or ["white"])
        contour_layer.name = preview.candidate_title
        error_layer.editable = contour_layer.editable = False
        if self.preview is None or self.preview.sample is not preview.sample:
            self._viewer.reset_view()
        self.preview, self._layer_signature = preview, signature

    def _rebuild_layers(self, preview: StudyPreview) -> Iterator[None]:
        self.preview = self._layer_signature = None
        image, layers = preview.sample.image, self._viewer.layers
        if remaining_layers := [layer for layer in self._layers if layer in layers]:
            with layers.batched_update():
                for layer in remaining_layers:
                    layers.remove(layer)
            yield
        axis_kwargs = make_axis_kwargs(image.spacing, image.axes)
        empty_labels = np.zeros(image.spatial_shape, np.uint8)
        style = LayerStyle("outline", _WHITE, max(image.spatial_shape[-2:]))
        self._layers = [
            *(
                Layer.create(*layer_data)
                for layer_data in make_image_layers(
                    image, preview.image_name, metadata=make_metadata("overlay")
                )
            ),
            make_overlay_layer(empty_labels, "errors", style._replace(mode="errors"), axis_kwargs),
            make_overlay_layer(empty_labels, preview.candidate_title, style, axis_kwargs),
        ]
        for layer in self._layers:
            layers.append(layer)
            layer.visible = True
            yield

    def _replace_image(self, preview: StudyPreview) -> None:
        image = preview.sample.image
        for layer, (pixels, layer_kwargs, _) in zip(
            self._layers, make_image_layers(image, preview.image_name), strict=False
        ):
            layer.data, layer.name = pixels, layer_kwargs["name"]
            layer.reset_contrast_limits_range()
            layer.reset_contrast_limits()
        if scale := make_axis_kwargs(image.spacing, image.axes).get("scale"):
            for layer in self._layers:
                layer.scale = scale


class StudyDock(SessionDock):
    """Finds the best method for a directory of annotated images."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.study: Study | None = None
        self._report_path = Path()
        self._preview_layers = StudyPreviewLayers(self.session.viewer)
        self.study_form, self.results_view, self.summary_label = StudyForm(), StudyResultsView(), TextLabel()
        self.results_view.selection_changed.connect(self._show_preview)
        self._is_task_selected = False
        self.study_form["task"].changed.connect(self._on_task_selected)
        for name in ("images", "truths"):
            self.study_form[name].changed.connect(self._preselect_task)
        run_action = self.session.run_action
        self.run_button = make_button(
            "Run the study",
            partial(run_action, self._run_study),
            "An interrupted study resumes from its cache.",
        )
        self.open_report_button = make_button(
            "Open report", self._open_report, "The ranking, with confidence intervals and examples."
        )
        self.save_recipe_button = make_button(
            "Save recipe…", partial(run_action, self._save_recipe), "Of the selected method or model."
        )
        self.apply_button = make_button(
            "Apply to a folder…",
            partial(run_action, self._apply_recipe),
            "Run the selected method or model on new images.",
        )
        hint = TextLabel("Select images and masks with matching names. Eight pairs are a good start.")
        button_row = make_row(self.open_report_button, self.save_recipe_button, self.apply_button)
        self.tabs = QTabWidget()
        self.tabs.addTab(
            make_scroll_area(
                make_container(make_column(hint, self.study_form.main_form, self.run_button, None))
            ),
            "Folders",
        )
        self.tabs.addTab(make_scroll_area(self.study_form.settings_page), "Settings")
        results_layout = make_column(
            make_scroll_area(make_container(make_column(self.summary_label, None))),
            self.results_view,
            make_error_legend(),
            button_row,
        )
        results_layout.setStretch(0, 2)
        results_layout.setStretch(1, 3)
        self._results_tab_index = self.tabs.addTab(make_container(results_layout), "Results")
        self.tabs.setTabEnabled(self._results_tab_index, False)
        self.arrange_widgets(self.tabs)

    def on_closed(self) -> None:
        self.session.jobs.cancel(_STUDY_JOB_KEY, _STUDY_PREVIEW_JOB_KEY, _TASK_JOB_KEY)
        super().on_closed()

    def _on_task_selected(self, task: Task | None) -> None:
        self._is_task_selected = task is not None

    def _preselect_task(self) -> None:
        """Display the task that the ground truth implies, unless the user has selected one."""
        if self._is_task_selected:
            return
        task_combo = self.study_form["task"]
        display_value(task_combo, None)
        if self.study_form["images"].value and self.study_form["truths"].value:
            infer_task = self.study_form.make_task_inference()
            self.session.jobs.submit_function(
                _TASK_JOB_KEY,
                lambda _: infer_task(),
                lambda task: None if self._is_task_selected else display_value(task_combo, task),
            )

    def _run_study(self) -> None:
        from ..studies.output import get_cache_directory, list_output_files

        image_directory, ground_truth_directory, output_directory = self.study_form.get_directories()
        options = self.study_form.get_study_options()
        infer_task = self.study_form.make_task_inference()
        has_results = any(path.exists() for path in list_output_files(output_directory))
        if has_results and not dialogs.ask_confirmation(
            self, f"{output_directory} holds an earlier study. Replace its results?"
        ):
            return
        needs_download = "methods" not in options and not pretrained_weights.has_local_weights()
        if needs_download and not dialogs.ask_confirmation(
            self,
            f"{pretrained_weights.DOWNLOAD_NOTICE} Continue? With No, the study runs without that model.",
        ):
            options["methods"] = "offline"

        def run_study(progress: ProgressCallback) -> tuple[Study, Path]:
            from ..studies.api import study

            if not self._is_task_selected:
                options["task"] = infer_task()
            result = study(
                image_directory,
                ground_truth_directory,
                cache=get_cache_directory(output_directory),
                progress=progress,
                **options,
            )
            return result, result.save(output_directory, overwrite=has_results)

        self.session.jobs.submit_function(
            _STUDY_JOB_KEY, run_study, lambda outputs: self._on_study_finished(*outputs), title="Study"
        )

    def _on_study_finished(self, study: Study, report_path: Path) -> None:
        self.study, self._report_path, self._preview_layers.preview = study, report_path, None
        exclusions = [
            f"{name} was excluded. {render_message(reason)}"
            for name, reason in (study.missing | study.skipped).items()
        ]
        self.summary_label.set_text("\n\n".join([*study.verdict, *exclusions]))
        self.results_view.show_study(study)
        self.tabs.setTabEnabled(self._results_tab_index, True)
        self.tabs.setCurrentIndex(self._results_tab_index)

    def _show_preview(self, image_name: str, candidate: str) -> None:
        study, current_preview = self.study, self._preview_layers.preview
        assert study
        sample = (
            current_preview.sample if current_preview and current_preview.image_name == image_name else None
        )
        self.status_panel.show_message(render_message(study.failures.get((image_name, candidate), "")))
        jobs = self.session.jobs
        jobs.submit_function(
            _STUDY_PREVIEW_JOB_KEY,
            lambda _: StudyPreview.from_study(study, image_name, candidate, sample),
            lambda preview: jobs.run_incrementally(
                _STUDY_PREVIEW_JOB_KEY, self._preview_layers.show_preview(preview)
            ),
        )

    def _open_report(self) -> None:
        dialogs.open_in_default_application(self._report_path)

    def _make_recipe_factory(self) -> Callable[[], Recipe]:
        assert self.study
        recipe = self.study.recipe_for(self.results_view.candidate_list.current_key)
        return lambda: recipe

    def _save_recipe(self) -> None:
        save_recipe(self.session, self._make_recipe_factory(), self)

    def _apply_recipe(self) -> None:
        apply_to_directory(self.session, self._make_recipe_factory(), self)
