"""``segjury apply``."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from ..options import ApplyOptions
from .options import OptionGroup, OutputDirectory
from .output import print_error, print_message, show_progress

_MAX_PRINTED_WARNINGS = 10


def apply_recipe_file(
    recipe_path: Annotated[
        Path, typer.Argument(metavar="RECIPE", help="A recipe.json, or 'tissue' for the built-in preset.")
    ],
    images: Annotated[
        list[Path], typer.Argument(metavar="IMAGE...", help="Images, slides, or directories of them.")
    ],
    output: OutputDirectory,
    *,
    freeze_on: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="IMAGE",
            help="Calibrate the threshold or k-means centres on these images, and use them for all. Repeats.",
        ),
    ] = None,
    options: Annotated[ApplyOptions, OptionGroup()],
) -> None:
    """Writes <stem>_mask.tif for each, measurements.csv, and a contact sheet of outlines.

    After an interruption, the same command resumes.
    """
    from .._utils.atomic_write import check_outputs
    from .._utils.memory import reuse_freed_memory
    from ..batch.apply import apply_recipe
    from ..batch.output_store import FROZEN_RECIPE_NAME
    from ..batch.tasks import find_input_files
    from ..io.images import list_file_images, read_image
    from ..recipe.recipe import Recipe

    reuse_freed_memory()
    recipe, calibrated_path = Recipe.load(recipe_path), output / FROZEN_RECIPE_NAME
    if freeze_on:
        check_outputs([calibrated_path], inputs=[recipe_path], overwrite=options.overwrite)
        recipe = recipe.frozen(
            read_image(path, image=entry.index)
            for path in find_input_files(freeze_on)
            for entry in list_file_images(path)
        )
    print_message(recipe.describe())
    with show_progress("Applying") as report_progress:
        batch = apply_recipe(recipe, images, output, progress=report_progress, **options.model_dump())
    if freeze_on and batch.contact_sheet:
        recipe.save(calibrated_path)
    for note in batch.notes:
        print_message(note)
    for name, warnings in islice(batch.flagged.items(), _MAX_PRINTED_WARNINGS):
        print_message(f"Check {name}: {warnings}.")
    for reason in batch.failures.values():
        print_error(reason)
    if batch.contact_sheet:
        success_count = len(batch.measurements)
        flagged_text = f", {len(batch.flagged)} flagged" if batch.flagged else ""
        typer.echo(
            f"Segmented {success_count} of {success_count + len(batch.failures)}{flagged_text}. "
            f"See {batch.contact_sheet}"
        )
    if batch.failures:
        raise typer.Exit(1)
