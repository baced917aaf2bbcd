"""The form of the Study dock, and its lists of candidates and images."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import (
    QHeaderView,
    QTreeWidget,
    QTreeWidgetItem,
    QWidget,
)

from ..._utils.errors import InputError
from ...metrics.spec import format_score
from ...options import (
    ExecutionOptions,
    LabelOptions,
    SegmentationOptions,
    StudyOptions,
    Task,
    get_option_specs,
    parse_channel,
)
from ...workbench.messages import get_short_metric_title
from ...workbench.tasks import infer_dataset_task
from ..forms import DirectoryField, Form, create_option_control
from ..layouts import format_tooltip, make_collapsible, make_column, make_container

if TYPE_CHECKING:
    from ...studies.result import Study


_MAIN_OPTIONS = ("task", "methods")

_KEY_ROLE = Qt.ItemDataRole.UserRole


class StudyForm:
    """`main_form` has the directories, the task and the methods, and `settings_page` all other options."""

    def __init__(self) -> None:
        specs = dict(get_option_specs(StudyOptions))
        self._defaults = {name: spec.default for name, spec in specs.items()}
        self.main_form = Form()
        self._add_directory(self.main_form, "images", "Images", "The folder of images or slides")
        self._add_directory(self.main_form, "truths", "Ground truth", "The folder of masks or annotations")
        self._add_directory(
            self.main_form,
            "output",
            "Results",
            "The folder for the report and the recipe",
            "beside the images",
        )
        for name in _MAIN_OPTIONS:
            self.main_form.add_control(create_option_control(specs.pop(name)))
        for name in get_option_specs(ExecutionOptions):
            del specs[name]
        segmentation_form = Form.from_options(map(specs.pop, get_option_specs(SegmentationOptions)))
        label_form = Form.from_options(map(specs.pop, get_option_specs(LabelOptions)))
        study_form = Form.from_options(specs.values())
        self._add_directory(study_form, "regions", "Regions", "Masks of the annotated regions", "optional")
        self._add_directory(
            study_form, "others", "Another tool", "Masks to rank too, such as those of Cellpose", "optional"
        )
        self._forms = self.main_form, study_form, segmentation_form, label_form
        self.settings_page: QWidget = make_container(
            make_column(
                make_collapsible("Dataset and ranking", study_form, expanded=True),
                make_collapsible("Segmentation", segmentation_form),
                make_collapsible("Ground truth", label_form),
                None,
            )
        )

    def __getitem__(self, name: str) -> Any:
        return next(form[name] for form in self._forms if name in form.controls)

    def get_directories(self) -> tuple[Path, Path, Path]:
        """Return the image, ground truth and output directories."""
        image_directory, ground_truth_directory = self["images"].value, self["truths"].value
        if image_directory is None or ground_truth_directory is None:
            raise InputError("Choose the folder of images and the folder of their masks. It may be the same.")
        resolved = image_directory.resolve()
        output_directory = self["output"].value or resolved.parent / f"{resolved.name} study"
        return image_directory, ground_truth_directory, output_directory

    def get_study_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `sj.study` that differ from their defaults."""
        options: dict[str, Any] = {}
        for form in self._forms:
            options |= form.get_changed_values(self._defaults | {"regions": None, "others": None})
        if "channel" in options:
            options["channel"] = parse_channel(options["channel"].split(","))
        if "others" in options:
            options["others"] = {options["others"].name: options["others"]}
        return options

    def make_task_inference(self) -> Callable[[], Task | None]:
        """Capture the form, and return a function that infers the task in a job.

        It gives None if the ranking metrics already imply the task, or if no mask can be read.
        """
        image_directory, ground_truth_directory, _ = self.get_directories()
        options = self.get_study_options()
        if "jury" in options:
            return lambda: None
        label_options = LabelOptions.select_fields(options).model_dump(exclude_defaults=True)
        return partial(
            infer_dataset_task, image_directory, ground_truth_directory, options.get("match"), label_options
        )

    @staticmethod
    def _add_directory(form: Form, name: str, label: str, description: str, placeholder: str = "") -> None:
        form.add_control(DirectoryField(description, placeholder), name=name, label=label)


class KeyedList(QTreeWidget):
    """A table of text in which each row has a key."""

    def __init__(self, *headers: str, stretch_column: int) -> None:
        super().__init__(rootIsDecorated=False, uniformRowHeights=True)
        self.setHeaderLabels(headers)
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.setMinimumHeight(90)
        self.header().setStretchLastSection(False)
        self.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.header().setSectionResizeMode(stretch_column, QHeaderView.ResizeMode.Stretch)
        self._stretch_column = stretch_column

    @property
    def current_key(self) -> str:
        return self.currentItem().data(0, _KEY_ROLE)

    def set_rows(self, rows: Iterable[tuple[str, Sequence[str]]], current_key: str | None) -> None:
        self.blockSignals(True)
        self.clear()
        for key, cells in rows:
            item = QTreeWidgetItem(self, list(cells))
            item.setData(0, _KEY_ROLE, key)
            item.setToolTip(self._stretch_column, format_tooltip(key))
            if key == current_key or self.topLevelItemCount() == 1:
                self.setCurrentItem(item)
        self.blockSignals(False)


class StudyResultsView(QWidget):
    """The candidates of a study by rank, and the images of the selected candidate by the task's metric."""

    selection_changed = Signal(str, str)
    """Emitted with the image name and the candidate name."""

    def __init__(self) -> None:
        super().__init__()
        self._study: Study | None = None
        self.candidate_list = KeyedList("Rank", "Method or model", "Median Dice", stretch_column=1)
        self.image_list = KeyedList("Image, worst first", "Dice", stretch_column=0)
        self.candidate_list.currentItemChanged.connect(self._update_image_list)
        self.image_list.currentItemChanged.connect(self._emit_selection)
        for keyed_list in (self.candidate_list, self.image_list):
            # A click on the current row shows it again, since its layers may have been deleted.
            keyed_list.itemClicked.connect(self._emit_selection)
        self.setLayout(make_column(self.candidate_list, self.image_list))

    def show_study(self, study: Study) -> None:
        self._study = study
        metric_title = get_short_metric_title(study.tables.primary_metric)
        self.candidate_list.headerItem().setText(2, f"Median {metric_title}")
        self.image_list.headerItem().setText(1, metric_title)
        median_scores = study.tables.primary_scores.median()
        rows = [
            (name, (str(rank), study.titles[name], format_score(median_scores[name])))
            for name, rank in study.ranking["rank"].items()
        ]
        self.image_list.set_rows([], None)
        self.candidate_list.set_rows(rows, study.chosen)
        self._update_image_list()

    def _update_image_list(self) -> None:
        assert self._study
        scores = (
            self._study.scores[self._study.tables.primary_metric]
            .xs(self.candidate_list.current_key, level="method")
            .sort_values(na_position="first")
        )
        rows = [
            (name, (name, "failed" if math.isnan(value) else format_score(value)))
            for name, value in scores.items()
        ]
        self.image_list.set_rows(rows, self.image_list.current_key if self.image_list.currentItem() else None)
        self._emit_selection()

    def _emit_selection(self) -> None:
        self.selection_changed.emit(self.image_list.current_key, self.candidate_list.current_key)
