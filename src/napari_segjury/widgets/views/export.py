"""The views that apply a recipe to other images and export results."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from magicgui.widgets import CheckBox
from napari.layers import Image
from qtpy.QtWidgets import QLabel

from ...options import ApplyOptions, Choice, get_option_specs
from ...workbench.exports import load_recipe
from .. import dialogs
from ..actions.outputs import (
    apply_to_directory,
    apply_to_layer,
    copy_as_python,
    make_recipe_factory,
    save_figure,
    save_mask,
    save_recipe,
    save_table,
)
from ..forms import ComboBox, Form, display_value
from ..layouts import TextLabel, format_tooltip, make_column, make_row
from ..session import Session
from .base import SessionView, make_layer_choices

if TYPE_CHECKING:
    from ...batch.results import BatchResult
    from ...recipe.recipe import Recipe


_TISSUE_RECIPE = "tissue"
_APPLY_OPTIONS = ("formats", "stack_axis")


class RecipeView(SessionView):
    """Selects a recipe (the selected result, the tissue preset or a file), and saves or applies it."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._loaded_recipes: dict[str, Recipe] = {}
        self.recipe_combo = ComboBox()
        self.recipe_combo.changed.connect(self.update_controls)
        self.load_button = self.make_action_button(
            "Load…", self._load_recipe, "Use a recipe that was saved here or by a study."
        )
        self.save_button = self.make_action_button(
            "Save…",
            self._save_recipe,
            "A small file that repeats this on any image, also with segjury apply.",
        )
        self.description_label = TextLabel()
        self.calibrate_checkbox = CheckBox(
            text="Use this image's threshold for every image",
            tooltip=format_tooltip(
                "Treated and control images get the same threshold, so their areas can be compared."
            ),
        )
        self.layer_combo = ComboBox()
        self.apply_to_layer_button = self.make_action_button(
            "Apply to layer",
            lambda: apply_to_layer(session, self._make_recipe_factory(), self.layer_combo.value),
        )
        self.form = Form.from_options(map(get_option_specs(ApplyOptions).__getitem__, _APPLY_OPTIONS))
        self.apply_to_directory_button = self.make_action_button(
            "Apply to a folder…",
            self._apply_to_directory,
            "Write a mask for each image or slide, and measurements.",
        )
        self.contact_sheet_button = self.make_action_button(
            "Show contact sheet", self._open_contact_sheet, "The contours of all results on one page."
        )
        self.contact_sheet_button.setEnabled(False)
        self._contact_sheet_path: Path | None = None
        self.setLayout(
            make_column(
                make_row(QLabel("Recipe"), self.recipe_combo, self.load_button, self.save_button),
                self.description_label,
                self.calibrate_checkbox,
                make_row(self.layer_combo, self.apply_to_layer_button),
                make_row(self.apply_to_directory_button, self.contact_sheet_button),
                self.form,
            )
        )

    def update_controls(self) -> None:
        tissue_choice = Choice(
            _TISSUE_RECIPE,
            "tissue on a slide",
            "Keeps pale tissue, and leaves out glass and pen marks. Needs no ground truth.",
        )
        self.recipe_combo.set_items(
            [
                Choice(None, "the selected result"),
                tissue_choice,
                *(Choice(path, Path(path).name, path) for path in self._loaded_recipes),
            ]
        )
        result, recipe_key = self.store.selected_result, self.recipe_combo.value
        step = result.step if result and result.packed_mask and recipe_key is None else None
        if recipe_key is None:
            self.description_label.set_text(
                f"{step.describe().rstrip('.')}." if step else "Select a method, a trained model or a vote."
            )
        else:
            self.description_label.set_text(
                tissue_choice.description
                if recipe_key == _TISSUE_RECIPE
                else self._loaded_recipes[recipe_key].describe()
            )
        self.calibrate_checkbox.visible = step is not None and step.can_calibrate
        had_no_layer = self.layer_combo.value is None
        self.layer_combo.set_items(
            make_layer_choices(
                layer
                for layer in self.session.layer_sync.layers
                if isinstance(layer, Image) and layer != self.settings.ground_truth
            )
        )
        if had_no_layer:
            display_value(self.layer_combo, self.settings.image)

    def _make_recipe_factory(self) -> Callable[[], Recipe]:
        recipe_key = self.recipe_combo.value
        if recipe_key is None:
            return make_recipe_factory(
                self.session,
                calibrate=self.calibrate_checkbox.value and not self.calibrate_checkbox.native.isHidden(),
            )
        return (
            partial(load_recipe, _TISSUE_RECIPE)
            if recipe_key == _TISSUE_RECIPE
            else partial(self._loaded_recipes.__getitem__, recipe_key)
        )

    def _load_recipe(self) -> None:
        if path := dialogs.ask_open_path(self, "Open a recipe", "Recipe (*.json)"):
            self._loaded_recipes[str(path)] = load_recipe(path)
            self.update_controls()
            display_value(self.recipe_combo, str(path))
            self.update_controls()

    def _save_recipe(self) -> None:
        save_recipe(self.session, self._make_recipe_factory(), self)

    def _apply_to_directory(self) -> None:
        apply_to_directory(
            self.session,
            self._make_recipe_factory(),
            self,
            {name: self.form[name].value for name in _APPLY_OPTIONS},
            self.guard_callback(self._on_batch_finished),
        )

    def _on_batch_finished(self, batch: BatchResult) -> None:
        self._contact_sheet_path = batch.contact_sheet
        self.contact_sheet_button.setEnabled(self._contact_sheet_path is not None)

    def _open_contact_sheet(self) -> None:
        assert self._contact_sheet_path
        dialogs.open_in_default_application(self._contact_sheet_path)


class ExportView(SessionView):
    """The buttons that export the selected mask, the score table, a figure and a script."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.save_mask_button = self.make_action_button(
            "Save mask…",
            partial(save_mask, session, self),
            "As TIFF, PNG, GeoJSON for QuPath, or ImageJ ROIs.",
        )
        self.save_table_button = self.make_action_button(
            "Save table…", partial(save_table, session, self), "Every score of every result, as CSV."
        )
        self.save_figure_button = self.make_action_button(
            "Save figure…",
            partial(save_figure, session, self),
            "The ground truth, the best results and the errors, for a paper.",
        )
        self.copy_python_button = self.make_action_button(
            "Copy as Python",
            partial(copy_as_python, session),
            "A script that repeats what was done here.",
        )
        self.setLayout(
            make_column(
                make_row(self.save_mask_button, self.save_table_button),
                make_row(self.save_figure_button, self.copy_python_button),
            )
        )
