"""Actions that produce outputs: applying a recipe, and exporting masks, tables, figures and scripts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from napari.layers import Layer
from qtpy.QtWidgets import QApplication, QWidget

from ..._utils.atomic_write import check_outputs
from ..._utils.errors import InputError
from ...image.image import RGB
from ...image.label_image import LabelImage
from ...io.formats import is_annotation_file
from ...io.labels import write_mask
from ...io.tables import write_csv
from ...workbench.exports import (
    FIGURE_FORMATS,
    build_ranking_table,
    build_recipe,
    generate_script,
    write_figure,
)
from ...workbench.image_source import SamplingGrid, is_too_large
from ...workbench.jobs import ProgressCallback
from ...workbench.messages import render_message
from ...workbench.tasks import ClassStyles, check_stack_axis, list_class_styles
from .. import dialogs
from ..layer_io.factory import add_result_layer, to_editable_labels
from ..layer_io.geometry import get_layer_shape
from ..layer_io.metadata import get_slide_offset, resolve_axis_types
from ..layer_io.roi import (
    WorkingRoi,
    are_sibling_channels,
    get_layer_path,
    get_pixel_size,
    make_multichannel_roi,
)
from ..session import Session

if TYPE_CHECKING:
    from ...batch.results import BatchResult
    from ...recipe.recipe import Recipe


_MASK_FORMATS = {".tif": "TIFF", ".png": "PNG", ".geojson": "GeoJSON for QuPath", ".zip": "ImageJ ROI set"}


def apply_to_layer(session: Session, recipe_factory: Callable[[], Recipe], layer: Layer | None) -> None:
    """Apply the recipe to every plane of `layer` and add the result as a Labels layer."""
    if layer is None:
        raise InputError("There is no image layer to apply the recipe to.")
    session.jobs.submit_function(
        f"apply {layer.unique_id}",
        lambda _: recipe_factory(),
        lambda recipe: _run_on_layer(session, recipe, layer),
        title="Applying",
    )


def apply_to_directory(
    session: Session,
    recipe_factory: Callable[[], Recipe],
    parent: QWidget,
    options: Mapping[str, Any] | None = None,
    on_finished: Callable[[BatchResult], None] = lambda _: None,
) -> None:
    """Ask for the input and output directories and apply the recipe, with the `options` of `apply_recipe`."""
    image_directory = dialogs.ask_directory(parent, "The folder of images to segment")
    output_directory = image_directory and dialogs.ask_directory(
        parent, "The folder for the masks and measurements"
    )
    if not image_directory or not output_directory:
        return
    job_key = f"apply {output_directory}"
    if session.jobs.is_running(job_key):
        raise InputError(f"Results are being written to {output_directory}. Wait, or choose another folder.")

    def run_batch(progress: ProgressCallback) -> BatchResult:
        from ...batch.apply import apply_recipe

        return apply_recipe(
            recipe_factory(), image_directory, output_directory, progress=progress, **options or {}
        )

    def report_batch(batch: BatchResult) -> None:
        (session.error_posted if batch.failures else session.message_posted).emit(
            _format_batch_summary(batch, output_directory)
        )
        on_finished(batch)

    session.jobs.submit_function(job_key, run_batch, report_batch, title="Applying")


def _format_batch_summary(batch: BatchResult, output_directory: Path) -> str:
    mask_count, failure_count = len(batch.measurements), len(batch.failures)
    sentences = []
    if mask_count:
        noun = "mask" if mask_count == 1 else "masks"
        sentences.append(f"Wrote {mask_count:,} {noun} and the measurements to {output_directory}.")
    if batch.flagged:
        sentences.append(
            f"Outliers relative to the example image: {len(batch.flagged):,}. See the contact sheet."
        )
    if failure_count:
        sentences.append(f"{failure_count:,} failed. {render_message(next(iter(batch.failures.values())))}")
    return " ".join(sentences)


def _run_on_layer(session: Session, recipe: Recipe, layer: Layer) -> None:
    if layer not in session.viewer.layers:
        return
    roi = _make_recipe_roi(session, recipe, layer)
    source = roi.make_source()
    if recipe.stack_axis is None:
        check_stack_axis(recipe.output_task, source.axes)

    def predict_labels(_: ProgressCallback) -> tuple[LabelImage, ClassStyles]:
        label_image = recipe.predict(source.image)
        return replace(label_image, labels=to_editable_labels(label_image.labels)), list_class_styles(
            label_image
        )

    session.jobs.submit_function(
        f"apply {layer.unique_id}",
        predict_labels,
        lambda prediction: add_result_layer(session.viewer, *prediction, f"{source.name} mask", roi),
        title="Applying",
    )


def _make_recipe_roi(session: Session, recipe: Recipe, layer: Layer) -> WorkingRoi:
    grid, pixel_size = SamplingGrid.from_shape(get_layer_shape(layer)), get_pixel_size(layer)
    factor = (
        recipe.pixel_size / pixel_size
        if recipe.pixel_size and pixel_size and layer.multiscale
        else recipe.downsample
    )
    grid = grid.downsample_by(factor) if factor > 1 else grid
    if is_too_large(grid.spatial_shape):
        raise InputError(f"{layer.name} is too large for a layer. Apply the recipe to its folder instead.")
    axis_types = resolve_axis_types(layer)
    if not _is_multichannel(recipe):
        return WorkingRoi(layer, grid, axis_types, (layer,))
    sibling_layers = [
        other
        for other in session.layer_sync.layers
        if type(other) is type(layer) and are_sibling_channels(layer, other)
    ]
    extra_channels = session.settings.extra_channels if layer == session.settings.image else ()
    return make_multichannel_roi(
        session.viewer, layer, grid, axis_types, [layer, *sibling_layers, *extra_channels]
    )


def _is_multichannel(recipe: Recipe) -> bool:
    return recipe.channels not in (None, (), RGB)


def save_mask(session: Session, parent: QWidget) -> None:
    (result, source, roi), converter = session.get_selection(), session.store.converter
    path = dialogs.ask_save_path(parent, "Save the mask", f"{source.name}_{result.name}", _MASK_FORMATS)
    if path is None:
        return
    if is_annotation_file(path) and (not roi.is_full_plane or any(get_slide_offset(roi.layer))):
        raise InputError(
            "Contours of a cropped, downsampled or offset result would not align with the full image. "
            "Apply the recipe to the file, with this format checked."
        )
    _submit_write_job(
        session,
        path,
        lambda: write_mask(converter.get_labels(result), path),
    )


def save_table(session: Session, parent: QWidget) -> None:
    if session.store.ranking.rank_table is None:
        raise InputError("There are no scores yet. Try all methods, or select a ground truth and a layer.")
    ranking = session.store.ranking
    if path := dialogs.ask_save_path(parent, "Save the table", "scores", {".csv": "CSV"}):
        _submit_write_job(session, path, lambda: write_csv(build_ranking_table(ranking), path, index=False))


def save_figure(session: Session, parent: QWidget) -> None:
    (result, source, _), ranking = session.get_selection(), session.store.ranking
    converter = session.store.converter
    if path := dialogs.ask_save_path(parent, "Save the figure", f"{source.name}_figure", FIGURE_FORMATS):
        _submit_write_job(session, path, lambda: write_figure(path, converter, ranking, result))


def copy_as_python(session: Session) -> None:
    (result, source, _), ranking = session.get_selection(), session.store.ranking
    ground_truth = session.settings.ground_truth
    ground_truth_path = None if ground_truth is None else get_layer_path(ground_truth)

    def copy_script(script: str) -> None:
        QApplication.clipboard().setText(script)
        session.message_posted.emit(
            "Copied. Paste it into " + ("napari's console." if "current_inputs" in script else "a script.")
        )

    session.jobs.submit_function(
        "copy", lambda _: generate_script(source, ranking, result, ground_truth_path), copy_script
    )


def make_recipe_factory(session: Session, *, calibrate: bool = False) -> Callable[[], Recipe]:
    """Capture the selected result, and return a function that builds its recipe in a job."""
    result, store = session.get_selection()[0], session.store
    return partial(build_recipe, result, store.converter, store.reference, calibrated=calibrate)


def save_recipe(session: Session, recipe_factory: Callable[[], Recipe], parent: QWidget) -> None:
    if path := dialogs.ask_save_path(parent, "Save the recipe", "recipe", {".json": "Recipe"}):
        _submit_write_job(session, path, lambda: recipe_factory().save(path))


def _submit_write_job(session: Session, path: Path, write_file: Callable[[], None]) -> None:
    input_paths = [file for layer in session.layer_sync.layers if (file := get_layer_path(layer))]
    check_outputs([path], inputs=input_paths, overwrite=True)  # the dialog has confirmed overwriting
    session.jobs.submit_function(
        f"save {path}",
        lambda _: write_file(),
        lambda _: session.message_posted.emit(f"Saved {path}."),
        title="Saving",
    )
