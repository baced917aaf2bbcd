"""The dock widgets. They only arrange views of one session, so all show the same results."""

from collections.abc import Sequence

import napari
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QTabWidget, QWidget

from .._utils.types import Array
from ..image.image import Image
from .actions.inputs import train_local_models
from .layouts import (
    TextLabel,
    format_tooltip,
    make_button,
    make_column,
    make_container,
    make_row,
    make_scroll_area,
)
from .samples import make_sample_layers
from .views.base import LazyView, SessionDock
from .views.export import ExportView, RecipeView
from .views.fusion import CandidateLayerView, FusionView, PresetView
from .views.inputs import AnnotationView, InputView, OpenDirectoryView, TrainingSettingsView, TrainView
from .views.parameters import ParameterView
from .views.results import GalleryView, SummaryView
from .views.score_table import ScoreTableView
from .views.selection import SelectionView
from .views.settings import AnnotatedRegionView, ScoringSettingsView, SegmentationSettingsView

_TAB_TOOLTIPS = {
    "Gallery": "The results, best first. Arrow keys step through them.",
    "Table": "All results with all metrics.",
    "Annotate": "Create a ground truth, or select the region that it covers.",
    "Adjust": "The selected method's parameters, previewed live.",
    "Method": "One method and its parameters, previewed live.",
    "Vote": "Fuse results and layers.",
    "Apply": "Use the result on other images, or save it.",
    "Settings": "What is segmented, and how it is scored.",
}
_LAYOUT_DELAY_MS = 200


class ResultsDock(SessionDock):
    """A dock with the inputs, the “Try all methods” button, the summary, tabbed pages and the selected
    result.
    """

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        tooltip = "Run every method that suits the image. Results appear as they finish."
        self.try_all_button = make_button("Try all methods", self._run_all_methods, tooltip)
        self.try_all_button.setStyleSheet("QPushButton { font-weight: bold }")
        self.input_view = InputView(self.session)
        self.summary_view, self.selection_view = SummaryView(self.session), SelectionView(self.session)
        self._segmentation_settings = LazyView(SegmentationSettingsView, self.session)
        self._scoring_settings = LazyView(ScoringSettingsView, self.session)
        self.tabs = QTabWidget()
        self.tabs.setStyleSheet("QTabBar::tab { padding: 3px 3px }")

    @property
    def segmentation_settings_view(self) -> SegmentationSettingsView:
        return self._segmentation_settings.view

    @property
    def scoring_settings_view(self) -> ScoringSettingsView:
        return self._scoring_settings.view

    def arrange_pages(
        self, buttons: Sequence[QWidget], pages: dict[str, QWidget], *footer_widgets: QWidget
    ) -> None:
        for title, page in pages.items():
            self.tabs.setTabToolTip(self.tabs.addTab(page, title), format_tooltip(_TAB_TOOLTIPS[title]))
        self.arrange_widgets(
            self.input_view,
            make_row(*buttons),
            self.summary_view,
            self.tabs,
            self.selection_view,
            *footer_widgets,
        )
        self.layout().setStretchFactor(self.tabs, 1)

    def show_tab(self, title: str) -> None:
        titles = [self.tabs.tabText(index) for index in range(self.tabs.count())]
        self.tabs.setCurrentIndex(titles.index(title))

    def _run_all_methods(self) -> None:
        self.session.run_action(self._request_run)
        pages = [self.tabs.widget(index) for index in range(self.tabs.count())]
        result_pages = [page for page in pages if isinstance(page, GalleryView | ScoreTableView)]
        if self.tabs.currentWidget() not in result_pages:
            self.tabs.setCurrentWidget(result_pages[0])
        self.tabs.currentWidget().setFocus()  # for the arrow keys

    def _request_run(self) -> None:
        self.session.layer_sync.update_roi()
        self.session.call_with_ground_truth(self._start_run)

    def _start_run(self) -> None:
        """Run the methods. No built-in method returns classes, so that task also trains the models."""
        self.session.run_all_methods()
        if self.session.store.task == "classes":
            train_local_models(self.session)


class Workbench(ResultsDock):
    """The complete workflow: run all methods, inspect, annotate, adjust, fuse and apply."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        session = self.session
        self.gallery_view = GalleryView(session)
        self.table_view = ScoreTableView(session)
        self.parameter_view = ParameterView(session)
        self.annotation_view = AnnotationView(session)
        self.region_view = AnnotatedRegionView(session)
        self.train_view = TrainView(session)
        self.fusion_view, self.preset_view = FusionView(session), PresetView(session)
        self.recipe_view, self.export_view = RecipeView(session), ExportView(session)
        self.training_settings_view = TrainingSettingsView(session)
        self.candidate_view = CandidateLayerView(session)
        self.open_directory_view = OpenDirectoryView(session)
        tooltip = "A study over several images gives confidence intervals."
        self.study_button = make_button("Run a study on a folder…", self._open_study_dock, tooltip)
        pages = {
            "Gallery": self.gallery_view,
            "Table": self.table_view,
            "Annotate": _make_page(self.annotation_view, self.region_view, self.training_settings_view),
            "Adjust": _make_page(self.parameter_view),
            "Vote": make_container(make_column(self.fusion_view, self.preset_view)),
            "Apply": _make_page(
                self.recipe_view, TextLabel("Save", bold=True), self.export_view, self.study_button
            ),
            "Settings": _make_page(
                self._segmentation_settings,
                TextLabel("Scoring", bold=True),
                self._scoring_settings,
                self.open_directory_view,
                self.candidate_view,
            ),
        }
        self.arrange_pages([self.try_all_button, self.train_view], pages)

    def _open_study_dock(self) -> None:
        dock, _ = self.session.viewer.window.add_plugin_dock_widget("napari-segjury", "Study", tabify=True)
        dock.show()
        dock.raise_()


class SegmentDock(ResultsDock):
    """Runs one method with its parameters, or all methods."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        session = self.session
        self.parameter_view = ParameterView(session)
        self.gallery_view = GalleryView(session)
        pages = {
            "Method": _make_page(self.parameter_view),
            "Gallery": self.gallery_view,
            "Settings": _make_page(self._segmentation_settings),
        }
        self.arrange_pages([self.try_all_button], pages)


class CompareDock(ResultsDock):
    """Scores stored results and Labels layers against a ground truth."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        session = self.session
        self.table_view = ScoreTableView(session)
        self.candidate_view = CandidateLayerView(session)
        self.export_view = ExportView(session)
        self.region_view = AnnotatedRegionView(session)
        pages = {
            "Table": self.table_view,
            "Annotate": _make_page(self.region_view),
            "Settings": _make_page(self._scoring_settings),
        }
        self.arrange_pages([self.try_all_button], pages, self.candidate_view, self.export_view)


class FuseDock(SessionDock):
    """Fuses stored results and layers, or runs a fusion preset."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer)
        self.fusion_view, self.preset_view = FusionView(self.session), PresetView(self.session)
        self.input_view = InputView(self.session)
        self.arrange_widgets(self.input_view, self.fusion_view, self.preset_view)


def _make_page(*widgets: QWidget) -> QWidget:
    return make_scroll_area(make_container(make_column(*widgets, None)))


def show_demo(image: Image, ground_truth: Array) -> None:
    """Open napari with `image` and `ground_truth`, run all methods, and block until the window is closed."""
    viewer = napari.Viewer(title="segjury demo")
    open_workbench(viewer, image, ground_truth)
    QTimer.singleShot(_LAYOUT_DELAY_MS, viewer.reset_view)  # the dock narrows the canvas
    napari.run()


def open_workbench(viewer: napari.Viewer, image: Image, ground_truth: Array) -> Workbench:
    """Add `image` and `ground_truth` to `viewer`, open the Workbench and start running all methods."""
    for layer in make_sample_layers(image, ground_truth):
        viewer.add_layer(Layer.create(*layer))
    _, workbench = viewer.window.add_plugin_dock_widget("napari-segjury", "Workbench")
    workbench.try_all_button.click()
    return workbench
