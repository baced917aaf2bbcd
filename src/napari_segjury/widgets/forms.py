"""magicgui controls and forms, generated from option and parameter declarations."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from magicgui import widgets
from magicgui.types import FileDialogMode
from magicgui.widgets import CheckBox
from magicgui.widgets.bases import BaseValueWidget, ValuedContainerWidget
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QAbstractItemView, QComboBox, QFormLayout, QSizePolicy, QWidget

from ..methods.spec import Parameter, ParameterValue
from ..options import Choice, OptionSpec
from ..workbench.operations import sample_parameter_values
from . import dialogs
from .layouts import LAYOUT_SPACING, format_tooltip, make_row

type Control = BaseValueWidget[Any]

_SLIDER_STEP_COUNT = 41
_DEFAULT_UPPER_BOUND = 1000
_NO_VALUE = object()


class ComboBox(widgets.ComboBox):
    """A drop-down list of `Choice` items, whose values may include None."""

    null_value = _NO_VALUE  # magicgui does not emit ``changed`` for its null value

    def __init__(self, items: Iterable[Choice] = (), tooltip: str = "") -> None:
        self.items: list[Choice] = []
        super().__init__(choices=lambda _: _to_labeled_values(self.items), tooltip=format_tooltip(tooltip))
        self.native.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.native.setMinimumContentsLength(8)
        self.native.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        # Scrolling a form must not change its values.
        self.native.setFocusPolicy(Qt.FocusPolicy.StrongFocus)
        self.native.wheelEvent = lambda event: event.ignore()
        self.set_items(items)

    def set_items(self, items: Iterable[Choice]) -> None:
        """Replace `items` without emitting ``changed``, and keep `value` if it is still a choice."""
        value = self.value
        if _replace_items(self, list(items)):
            for index, item in enumerate(self.items):
                self.native.setItemData(index, format_tooltip(item.description), Qt.ItemDataRole.ToolTipRole)
            display_value(self, value)


class CheckList(widgets.Select):
    """A list of `Choice` items that a click toggles. `value` is a tuple, in the order of `items`."""

    def __init__(self, items: Iterable[Choice] = (), tooltip: str = "", *, max_rows: int | None = 4) -> None:
        self.items: list[Choice] = []
        self._max_rows = max_rows
        super().__init__(choices=lambda _: _to_labeled_values(self.items), tooltip=format_tooltip(tooltip))
        self.native.setSelectionMode(QAbstractItemView.SelectionMode.MultiSelection)
        self.native.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.native.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        self.native.selectionModel().selectionChanged.connect(self._update_check_marks)
        self.set_items(items)

    def get_value(self) -> tuple[Any, ...]:
        return tuple(item.value for row, item in enumerate(self.items) if self.native.item(row).isSelected())

    def set_items(self, items: Iterable[Choice]) -> None:
        """Replace `items` without emitting ``changed``, and keep the selected values that remain."""
        values = self.value
        if not _replace_items(self, list(items)):
            return
        for row, item in enumerate(self.items):
            list_item = self.native.item(row)
            list_item.setToolTip(format_tooltip(item.description))
            list_item.setFlags(list_item.flags() & ~Qt.ItemFlag.ItemIsUserCheckable)
        display_value(self, values)
        self._update_check_marks()
        if self._max_rows:
            row_count = min(len(self.items), self._max_rows)
            self.native.setFixedHeight(self.native.sizeHintForRow(0) * row_count + 2 * LAYOUT_SPACING)

    def _update_check_marks(self) -> None:
        for item in map(self.native.item, range(self.native.count())):
            item.setCheckState(Qt.CheckState.Checked if item.isSelected() else Qt.CheckState.Unchecked)


class TextField(widgets.LineEdit):
    """A line edit whose `value` is None while it is blank. It emits ``changed`` when editing finishes."""

    null_value = _NO_VALUE

    def __init__(self, placeholder: str = "") -> None:
        super().__init__()
        self.native.setPlaceholderText(placeholder)
        self.native.textChanged.disconnect()
        self.native.editingFinished.connect(self._emit_value)

    def get_value(self) -> Any:
        return super().get_value().strip() or None

    def set_value(self, value: Any) -> None:
        super().set_value("" if value is None else value)

    def _emit_value(self) -> None:
        self.changed.emit(self.value)


class NumberField(widgets.FloatSpinBox):
    """A spin box that clips values to its range. With a `placeholder`, `low` stands for None."""

    def __init__(
        self, low: float, high: float, *, decimals: int = 2, unit: str = "", placeholder: str = ""
    ) -> None:
        super().__init__()
        self.native.setDecimals(decimals)  # first, since Qt rounds the range to it
        self.range = low, high
        self.native.setSuffix(unit and f" {unit}")
        self.native.setSpecialValueText(placeholder)
        self.native.setKeyboardTracking(False)

    def get_value(self) -> Any:
        value = super().get_value()
        return None if value == self.min and self.native.specialValueText() else value

    def set_value(self, value: Any) -> None:
        super().set_value(self.min if value is None else min(max(value, self.min), self.max))


class DirectoryField(widgets.FileEdit):
    """A directory path, or None while it is blank. Its dialog shares napari's history of directories."""

    def __init__(self, description: str, placeholder: str = "") -> None:
        super().__init__(mode=FileDialogMode.EXISTING_DIRECTORY, tooltip=format_tooltip(description))
        self._description = description
        self.line_edit.native.setPlaceholderText(placeholder)
        self.choose_btn.text = "Browse…"
        self.choose_btn.changed.disconnect()
        self.choose_btn.changed.connect(self._browse_directory)

    def get_value(self) -> Path | None:
        text = self.line_edit.value.strip().strip('"')  # Windows' "Copy as path" adds quotes
        return Path(text).expanduser() if text else None

    def _browse_directory(self) -> None:
        if directory := dialogs.ask_directory(self.native, self._description):
            self.value = directory


class ParameterSlider(ValuedContainerWidget[float]):
    """A spin box over the range of a numeric `parameter`, with a slider over the values near `default`."""

    def __init__(self, parameter: Parameter, default: float) -> None:
        self._parameter, self._default = parameter, default
        self._slider_values = sample_parameter_values(parameter, default, _SLIDER_STEP_COUNT)
        self._decimals = 0 if isinstance(parameter.low, int) else 4 if abs(default) < 0.1 else 2
        self.slider = widgets.Slider(min=0, max=len(self._slider_values) - 1, readout=False)
        self.spin_box = NumberField(
            parameter.low, parameter.high, decimals=self._decimals, unit=parameter.unit
        )
        self.spin_box.native.setFixedWidth(120)
        super().__init__(widgets=[self.slider, self.spin_box], layout="horizontal", labels=False)
        self.margins = (0, 0, 0, 0)
        self.slider.changed.connect(self._on_slider_moved)
        self.spin_box.changed.connect(self._on_spin_box_changed)
        self.value = default

    def get_value(self) -> float:
        value = self.spin_box.value
        is_default = value == round(self._default, self._decimals)
        return self._default if is_default else self._parameter.clip_value(value)

    def set_value(self, value: Any) -> None:
        self.spin_box.value = value

    def set_slider_values(self, values: Sequence[float]) -> None:
        """Make the slider step through the ascending `values`."""
        self._slider_values = list(values)
        with self.slider.changed.blocked():
            self.slider.max = len(values) - 1
        self._sync_slider()

    def _on_slider_moved(self, index: int) -> None:
        display_value(self.spin_box, self._slider_values[index])
        self.changed.emit(self.value)

    def _on_spin_box_changed(self) -> None:
        self._sync_slider()
        self.changed.emit(self.value)

    def _sync_slider(self) -> None:
        index = bisect_left(self._slider_values, self.spin_box.value)
        display_value(self.slider, min(index, len(self._slider_values) - 1))


def display_value(control: Control, value: Any) -> None:
    """Set the value of `control` without emitting ``changed``.

    A `ComboBox` without that choice selects its first, and a `CheckList` ignores values that it lacks.
    """
    if isinstance(control, ComboBox):
        values = [item.value for item in control.items]
        if not values:
            return
        value = value if value in values else values[0]
    elif isinstance(control, CheckList):
        value = tuple(item.value for item in control.items if item.value in value)
    if control.value != value:
        with control.changed.blocked():
            control.value = value


def create_option_control(spec: OptionSpec, choices: Iterable[Choice] | None = None) -> Any:
    """Return the control for `spec`, at its default. `choices` replaces the declared ones."""
    items = list(spec.choices if choices is None else choices)
    control: Control
    if isinstance(spec.default, tuple):
        control = CheckList(items)
    elif choices is not None:
        control = ComboBox(items)
    elif items:
        has_default = any(item.value == spec.default for item in items)
        control = ComboBox(items if has_default else [Choice(spec.default, "automatic"), *items])
    elif spec.value_type is bool:
        control = widgets.CheckBox(text=spec.title)
    elif spec.bounds:
        control = NumberField(
            spec.bounds.get("ge", spec.bounds.get("gt", 0)),
            spec.bounds.get("le", _DEFAULT_UPPER_BOUND),
            decimals=3 if "gt" in spec.bounds else 2,
            unit=spec.unit,
            placeholder=spec.placeholder,
        )
        control.step = 0.5 if control.max > 1 else 0.05
    else:
        control = TextField(spec.placeholder)
    control.name, control.label, control.tooltip = spec.name, spec.title, format_tooltip(spec.description)
    display_value(control, spec.default)
    return control


def create_parameter_control(parameter: Parameter, default: ParameterValue) -> Control:
    """Return the control for the method `parameter`, set to `default`."""
    control: Control
    if parameter.choices:
        control = ComboBox(Choice(value, value) for value in parameter.choices)
    elif parameter.value_type is bool:
        control = widgets.CheckBox()
    else:
        control = ParameterSlider(parameter, parameter.clip_value(float(default)))
    control.name, control.label = parameter.name, parameter.name.replace("_", " ").capitalize()
    control.tooltip = format_tooltip(parameter.description)
    display_value(control, default)
    return control


def _replace_items(control: ComboBox | CheckList, items: list[Choice]) -> bool:
    """Set ``control.items`` and return whether they changed."""
    if items == control.items:
        return False
    with control.changed.blocked():
        control.items = []
        control.native.clear()  # magicgui would keep the previous order of the items that remain
        control.items = items
        control.reset_choices()
    return True


def _to_labeled_values(items: Sequence[Choice]) -> list[tuple[str, Any]]:
    """Return (label, value) pairs. Repeated labels are numbered, since magicgui identifies items by label."""
    counts: Counter[str] = Counter()
    pairs = []
    for item in items:
        counts[item.label] += 1
        suffix = f" ({counts[item.label]})" if counts[item.label] > 1 else ""
        pairs.append((item.label + suffix, item.value))
    return pairs


class Form(QWidget):
    """Controls by name, one per row. Unlike in a magicgui container, hidden rows do not widen the labels."""

    def __init__(self) -> None:
        super().__init__()
        self.controls: dict[str, Any] = {}
        self._fields: dict[str, Any] = {}
        self._layout = QFormLayout(self)
        self._layout.setContentsMargins(0, 0, 0, 0)
        self._layout.setSpacing(LAYOUT_SPACING)
        self._layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)

    def __getitem__(self, name: str) -> Any:
        return self.controls[name]

    @classmethod
    def from_options(cls, specs: Iterable[OptionSpec]) -> Self:
        form = cls()
        for spec in specs:
            form.add_control(create_option_control(spec))
        return form

    def add_control[T: Control](self, control: T, *buttons: QWidget, name: str = "", label: str = "") -> T:
        """Append a row with `control` and `buttons`. `name` and `label` default to those of `control`."""
        name = name or control.name
        self.controls[name] = control
        self._fields[name] = make_row(control.native, *buttons) if buttons else control.native
        if isinstance(control, CheckBox):
            control.text = label or control.label
            self._layout.addRow(self._fields[name])
        else:
            self._layout.addRow(label or control.label, self._fields[name])
        return control

    def clear_controls(self) -> None:
        self.controls, self._fields = {}, {}
        while self._layout.rowCount():
            self._layout.removeRow(0)

    def set_row_visible(self, name: str, visible: object) -> None:
        self._layout.setRowVisible(self._fields[name], bool(visible))

    def get_changed_values(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values of the controls that are named in `defaults` and differ from them."""
        return {
            name: control.value
            for name, control in self.controls.items()
            if name in defaults and control.value != defaults[name]
        }
