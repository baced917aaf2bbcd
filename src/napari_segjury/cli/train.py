"""``segjury train``."""

from pathlib import Path
from typing import Annotated

import typer

from ..options import StudyOptions
from .options import OptionGroup, Overwrite
from .output import print_error, print_message, show_progress

# Only a study compares methods, and a trained model fits its own preprocessing.
_STUDY_ONLY_OPTIONS = (
    *("methods", "jury", "good", "bad", "scheduler"),
    *("descratch", "flatten", "smooth", "foreground", "cleanup"),
)


def train_recipe(
    images: Annotated[
        Path, typer.Argument(metavar="IMAGES", help="A directory of images or slides, or one file.")
    ],
    ground_truths: Annotated[
        Path, typer.Argument(metavar="MASKS", help="Their ground truths, paired by name.")
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="PATH", help="A .json file, or a directory for recipe.json."),
    ],
    *,
    method: Annotated[
        str | None,
        typer.Option("--method", "-m", metavar="KEY", help="The model. By default the task's strongest."),
    ] = None,
    regions: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Masks or polygons of the annotated regions.")
    ] = None,
    options: Annotated[StudyOptions, OptionGroup(exclude=_STUDY_ONLY_OPTIONS, list_first=("task",))],
    overwrite: Overwrite = False,
) -> None:
    """Writes a recipe for `segjury apply`. To learn how accurate it is, run `segjury study`."""
    from .._utils.atomic_write import check_outputs
    from .._utils.memory import reuse_freed_memory
    from ..studies.api import run_training
    from ..studies.inputs import StudyInputs

    recipe_path = output if output.suffix.lower() == ".json" else output / "recipe.json"
    input_paths = [images, ground_truths, *filter(None, [regions])]
    check_outputs([recipe_path], inputs=input_paths, overwrite=overwrite)
    reuse_freed_memory()
    inputs = StudyInputs(
        images=images,
        ground_truths=ground_truths,
        regions=regions,
        groups=options.groups,
        external_masks={},
        match=options.match,
        channel_axis=options.channel_axis,
    )
    with show_progress("Training") as report_progress:
        result = run_training(inputs, options, method, report_progress)
    collection = result.collection
    input_paths += [path for source in collection.sources for path in source.paths]
    check_outputs([recipe_path], inputs=input_paths, overwrite=overwrite)
    result.recipe.save(recipe_path)
    typer.echo(f"{result.recipe.describe()}\nThe recipe is {recipe_path}")
    for note in result.notes:
        print_message(note)
    for name, reason in collection.unpaired.items():
        print_message(reason, prefix=f"{name} was left out. ")
    for name, reason in collection.unusable.items():
        print_error(reason, prefix=f"{name} was left out. ")
    if collection.unusable:
        raise typer.Exit(1)
