"""``segjury study``."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._utils.errors import InputError
from ..options import StudyOptions
from .options import OptionGroup, OutputDirectory, Overwrite
from .output import print_error, print_message, print_table, show_progress

if TYPE_CHECKING:
    from ..studies.result import Study

_MAX_PRINTED_ROWS = 10


def run_study(
    images: Annotated[
        Path, typer.Argument(metavar="IMAGES", help="A directory of images or slides, or one file.")
    ],
    ground_truths: Annotated[
        Path, typer.Argument(metavar="MASKS", help="Their ground truths, paired by name.")
    ],
    output: OutputDirectory,
    *,
    others: Annotated[
        list[str] | None,
        typer.Option("--other", metavar="NAME=DIR", help="Also rank another tool's masks. Repeats."),
    ] = None,
    regions: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Masks or polygons of the annotated regions.")
    ] = None,
    options: Annotated[StudyOptions, OptionGroup(list_first=("task", "methods", "jury"))],
    overwrite: Overwrite = False,
) -> None:
    """Writes report.html with confidence intervals, recipe.json, ranking.csv and scores.csv. Run the same
    command again to resume an interrupted study.
    """
    from .._utils.atomic_write import check_outputs
    from .._utils.memory import reuse_freed_memory
    from ..studies import api
    from ..studies.output import get_cache_directory, list_output_files

    check_outputs(list_output_files(output), inputs=[images, ground_truths], overwrite=overwrite)
    reuse_freed_memory()
    with show_progress("Study") as report_progress:
        study = api.study(
            images,
            ground_truths,
            others=_parse_external_tools(others or []),
            regions=regions,
            cache=get_cache_directory(output),
            progress=report_progress,
            **options.model_dump(exclude_unset=True),
        )
    report_path = study.save(output, overwrite=overwrite)
    print_study_summary(study)
    typer.echo(f"\nThe report is {report_path}")
    _print_warnings(study)
    if errors := _list_file_errors(study):
        for prefix, reason in errors:
            print_error(reason, prefix=prefix)
        raise typer.Exit(1)


def print_study_summary(study: Study) -> None:
    """Print the first rows of the ranking, and the summary."""
    from ..metrics.registry import INDICES
    from ..metrics.spec import format_score

    metric = INDICES[study.estimate.key]
    medians = study.tables.primary_scores.median()
    rows = [
        [str(rank), name, study.titles[name], format_score(medians[name])]
        for name, rank in study.ranking["rank"].head(_MAX_PRINTED_ROWS).items()
    ]
    print_table(["Rank", "Key", "Method", f"Median {metric.title} {metric.arrow}"], rows, text_column_count=3)
    typer.echo("\n" + "\n".join(study.verdict))


def _print_warnings(study: Study) -> None:
    if study.resumed:
        print_message(f"Resumed: {study.resumed} of {len(study.images)} images were already segmented.")
    for note in study.notes:
        print_message(note)
    for name, reason in study.missing.items():
        print_message(reason, prefix=f"{name} is missing. ")
    if study.remarks:
        print_message(
            f"The values of {len(study.remarks)} of the ground truths had to be interpreted. "
            "The report says how."
        )
    for name, reason in study.skipped.items():
        if name not in study.unusable:
            print_message(reason, prefix=f"{name} was left out. ")


def _list_file_errors(study: Study) -> list[tuple[str, str]]:
    """Return a prefix and a reason for each unusable pair, and for each unusable mask of another tool."""
    return [(f"{name} was left out. ", reason) for name, reason in study.unusable.items()] + [
        (f"{tool} on {image}: ", reason)
        for (image, tool), reason in study.failures.items()
        if tool not in study.steps
    ]


def _parse_external_tools(assignments: list[str]) -> dict[str, Path]:
    directories = {}
    for assignment in assignments:
        name, _, directory = assignment.partition("=")
        if not directory or name in directories:
            raise InputError(f"--other needs NAME=DIR with a unique name, not {assignment!r}.")
        directories[name] = Path(directory)
    return directories
