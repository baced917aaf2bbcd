"""The views that select, open or create the image and its ground truth, and train models on it."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from napari.layers import Image, Labels, Shapes
from qtpy.QtWidgets import QLabel

from ...evaluation.evaluator import BACKGROUND_SCRIBBLE, FOREGROUND_SCRIBBLE
from ...learning import pretrained_weights
from ...methods.registry import TRAINED_SPECS
from ...options import Choice, LabelOptions, StudyOptions, get_option_specs
from ...workbench.messages import render_message
from .. import dialogs
from ..actions.inputs import (
    activate_scribble_brush,
    add_annotation_region,
    correct_selected_result,
    open_ground_truth,
    open_image,
    train_models,
)
from ..forms import CheckList, ComboBox, Form, create_option_control, display_value
from ..layer_io.label_readers import get_layer_class_names
from ..layer_io.metadata import is_misread_file, set_axis_type
from ..layouts import ElidingLabel, TextLabel, format_tooltip, make_column, make_row
from ..session import Session
from .base import SessionView, make_layer_choices

_ALL_CLASSES = Choice(None, "all classes together")
_AUTOMATIC_TASK = Choice(None, "from the ground truth")
_STACK_AXIS_CHOICES = (
    Choice("Z", "depth (Z)", "An object that extends across planes is counted once."),
    Choice("T", "time (T)", "Objects are counted and scored in each frame."),
)
_UNKNOWN_STACK_AXIS = Choice("Q", "unknown: choose…", "Neither the file nor the layer states the type.")
_STACK_MODE_CHOICES = (
    Choice("current", "The current plane"),
    Choice(
        "planes",
        "Every plane separately",
        "Each plane gets its own threshold and polarity. A time series is scored frame by frame.",
    ),
    Choice(
        "volume",
        "As one volume",
        "For thresholds, region growing, k-means and the graph-cut energies. Others run per plane.",
    ),
)


class InputView(SessionView):
    """The image and ground truth layers, the task, the target class, the stack settings and the ROI."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.open_image_button = self.make_action_button(
            "Open…", self._open_image, "Open a file with its channels, axes and pixel size."
        )
        self.open_ground_truth_button = self.make_action_button(
            "Open…", self._open_ground_truth, "Open a mask, QuPath GeoJSON or ImageJ ROIs."
        )
        self.reopen_button = self.make_action_button(
            "Reopen this file with all channels and images",
            self._reopen_image,
            "napari's built-in reader shows only one of its images, or its channels as planes or as colours.",
        )
        self.roi_label = ElidingLabel(max_lines=3)
        form = self.form = Form()
        image_combo = ComboBox(tooltip="The layer to segment. It follows the active layer.")
        self.add_setting(form, "image", image_combo, self.open_image_button, label="Image")
        ground_truth_combo = ComboBox(tooltip="A Labels or Shapes layer, or a mask in an Image layer.")
        self.add_setting(
            form, "ground_truth", ground_truth_combo, self.open_ground_truth_button, label="Ground truth"
        )
        task_spec = get_option_specs(StudyOptions)["task"]
        task_combo = form.add_control(create_option_control(task_spec, [_AUTOMATIC_TASK, *task_spec.choices]))
        task_combo.tooltip = format_tooltip("What to segment. It is preselected from the ground truth.")
        task_combo.changed.connect(self._set_task)
        target_combo = create_option_control(get_option_specs(LabelOptions)["target"], [_ALL_CLASSES])
        self.add_setting(form, "label_options.target", target_combo)
        self.add_setting(form, "stack_mode", ComboBox(_STACK_MODE_CHOICES), label="Stack")
        stack_axis_combo = form.add_control(
            ComboBox(tooltip="Whether the planes are slices of a volume or frames of a time series."),
            name="stack_axis",
            label="Planes are",
        )
        stack_axis_combo.changed.connect(self._set_stack_axis)
        self.setLayout(make_column(form, self.reopen_button, self.roi_label))

    def update_controls(self) -> None:
        form, layer_sync, image = self.form, self.session.layer_sync, self.settings.image
        layers, roi, reference = layer_sync.layers, layer_sync.roi, self.store.reference
        image_layers = (layer for layer in layers if isinstance(layer, Image))
        form["image"].set_items(make_layer_choices(image_layers, "none"))
        mask_layers = (
            layer for layer in layers if isinstance(layer, Image | Labels | Shapes) and layer != image
        )
        form["ground_truth"].set_items(make_layer_choices(mask_layers, "none yet"))
        display_value(form["task"], self.settings.task or self.store.task)
        self._update_target_choices()
        form.set_row_visible("stack_mode", roi and roi.layer.ndim > 2)
        self._update_stack_axis_choices()
        self.reopen_button.setVisible(image is not None and is_misread_file(image))
        annotations = reference.ground_truth.annotations if reference else ()
        notes = [render_message(note) for annotation in annotations for note in annotation.notes]
        description = roi.describe() if roi else render_message(layer_sync.error_message)
        self.roi_label.set_text(" ".join([description, *notes]).strip())

    def _update_target_choices(self) -> None:
        combo, layer, reference = self.form["target"], self.settings.ground_truth, self.store.reference
        target = self.settings.label_options.target
        # With a target the ground truth has only that class, so the choices are kept.
        if target is None:
            class_names = None if layer is None else get_layer_class_names(layer)
            if class_names is None:
                class_names = list(reference.class_names) if reference else []
            combo.set_items([_ALL_CLASSES, *(Choice(name, name) for name in dict.fromkeys(class_names))])
        elif target not in combo.choices:  # set in another dock
            combo.set_items([_ALL_CLASSES, Choice(target, str(target))])
        self.form.set_row_visible("target", target is not None or len(combo.items) > 2)

    def _update_stack_axis_choices(self) -> None:
        roi, combo = self.session.layer_sync.roi, self.form["stack_axis"]
        axis_type = "" if roi is None or roi.stack_axis is None else roi.axes[-3]
        is_known = axis_type in ("Z", "T")
        combo.set_items(_STACK_AXIS_CHOICES if is_known else (_UNKNOWN_STACK_AXIS, *_STACK_AXIS_CHOICES))
        display_value(combo, axis_type)
        self.form.set_row_visible("stack_axis", axis_type)

    def _set_task(self) -> None:
        self.settings.task = self.form["task"].value
        self.session.state_changed.emit()  # displays the inferred task again, even if the setting was None

    def _set_stack_axis(self, axis_type: str) -> None:
        roi = self.session.layer_sync.roi
        if roi and roi.stack_axis is not None and axis_type != _UNKNOWN_STACK_AXIS.value:
            set_axis_type(roi.layer, roi.stack_axis, axis_type)

    def _open_image(self) -> None:
        if path := dialogs.ask_open_path(self, "Open an image"):
            open_image(self.session, path, self)

    def _reopen_image(self) -> None:
        if (layer := self.settings.image) is not None:
            open_image(self.session, Path(layer.source.path), self, replaced_layer=layer)

    def _open_ground_truth(self) -> None:
        if path := dialogs.ask_open_path(self, "Open a ground truth"):
            open_ground_truth(self.session, path)


class OpenDirectoryView(SessionView):
    """Buttons for inputs that are directories, which a file dialog cannot select."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.image_button = self.make_action_button(
            "Image…", partial(self._open_directory, partial(open_image, parent=self)), "An OME-Zarr image."
        )
        self.ground_truth_button = self.make_action_button(
            "Ground truth…",
            partial(self._open_directory, open_ground_truth),
            "One mask file per object, or OME-Zarr.",
        )
        self.setLayout(make_row(QLabel("Open a folder as"), self.image_button, self.ground_truth_button))

    def _open_directory(self, open_path: Callable[[Session, Path], None]) -> None:
        if directory := dialogs.ask_directory(self, "Open a folder"):
            open_path(self.session, directory)


class AnnotationView(SessionView):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.object_brush_button = self.make_action_button(
            "Paint objects", partial(activate_scribble_brush, session, FOREGROUND_SCRIBBLE)
        )
        self.background_brush_button = self.make_action_button(
            "Paint background", partial(activate_scribble_brush, session, BACKGROUND_SCRIBBLE)
        )
        self.add_region_button = self.make_action_button(
            "Add annotation region", partial(add_annotation_region, session)
        )
        self.correct_button = self.make_action_button(
            "Correct the selected result", partial(correct_selected_result, session)
        )
        self.setLayout(
            make_column(
                TextLabel("Fastest: a few scribbles of each class. The ranking updates as you paint."),
                make_row(self.object_brush_button, self.background_brush_button),
                TextLabel("For all metrics: paint every object in a small region."),
                self.add_region_button,
                TextLabel("Or edit a result. This biases the scores towards it."),
                self.correct_button,
            )
        )

    def update_controls(self) -> None:
        result = self.store.selected_result
        self.correct_button.setEnabled(result is not None and result.packed_mask is not None)
        for button in (self.object_brush_button, self.background_brush_button, self.add_region_button):
            button.setEnabled(self.settings.image is not None)


class TrainView(SessionView):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        tooltip = "Train models on the ground truth or on scribbles. Each is scored on held-out pixels."
        self.button = self.make_action_button("Train", partial(train_models, session, self), tooltip)
        self.setLayout(make_column(self.button))

    def update_controls(self) -> None:
        self.button.setEnabled(self.store.reference is not None and self.settings.image is not None)


class TrainingSettingsView(SessionView):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.form = Form()
        model_list = self.form.add_control(
            CheckList(tooltip="The models that “Train” fits."), name="models", label="Models"
        )
        model_list.changed.connect(self._store_checked_models)
        self.weights_button = self.make_action_button(
            "Encoder weights from a folder…",
            self._select_weights_directory,
            "For a computer without internet access.",
        )
        self.setLayout(make_column(self.form, self.weights_button))

    def update_controls(self) -> None:
        task = self.store.task or "binary"
        self.form["models"].set_items(
            Choice(key, spec.title, spec.summary) for key, spec in TRAINED_SPECS.items() if task in spec.tasks
        )
        display_value(self.form["models"], self.session.get_model_keys())

    def _store_checked_models(self) -> None:
        self.settings.models = self.form["models"].value

    def _select_weights_directory(self) -> None:
        if directory := dialogs.ask_directory(self, "The folder that holds the encoder weights"):
            pretrained_weights.set_weights_directory(directory)
            self.settings.models = tuple(dict.fromkeys([*self.session.get_model_keys(), "DINO"]))
