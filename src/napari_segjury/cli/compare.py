"""``segjury compare``."""

from pathlib import Path
from typing import Annotated

import typer

from .._utils.atomic_write import check_outputs
from .._utils.errors import InputError
from ..options import LabelOptions, ScoringOptions
from .options import LikeImage, MaskPaths, OptionGroup, Overwrite
from .output import format_message, print_error, print_message, show_progress

_MIN_MASKS_FOR_PROGRESS = 20


def compare_masks(
    ground_truth: Annotated[
        Path,
        typer.Argument(
            metavar="TRUTH",
            help="A mask, QuPath GeoJSON, ImageJ ROIs, or a directory of one file per object.",
        ),
    ],
    masks: MaskPaths,
    *,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.csv", help="Write the whole table here.")
    ] = None,
    extra_ground_truths: Annotated[
        list[Path] | None,
        typer.Option("--truth", metavar="FILE", help="Another annotator's ground truth. Repeats."),
    ] = None,
    like: LikeImage = None,
    region: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A mask or polygons of the annotated region.")
    ] = None,
    scoring_options: Annotated[ScoringOptions, OptionGroup(exclude=("background", "target", "kind"))],
    label_options: Annotated[LabelOptions, OptionGroup()],
    mask_background: Annotated[
        str | None,
        typer.Option(
            metavar="VALUE", help="The masks' background. By default 0, or --background if they have no 0."
        ),
    ] = None,
    mask_cutoff: Annotated[
        float | None,
        typer.Option(metavar="LEVEL", help="Like --cutoff, for masks that are probability maps."),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """The options from --kind to --fit specify how to read the ground truth."""
    from ..io.tables import write_csv
    from .mask_files import collect_mask_paths
    from .scoring import ComparisonPaths, MaskComparison, print_scores

    paths = ComparisonPaths(
        [ground_truth, *(extra_ground_truths or ())], collect_mask_paths(masks), like, region
    )
    if output:
        check_outputs([output], inputs=paths.list_paths(), overwrite=overwrite)
    try:
        mask_options = LabelOptions.from_fields(background=mask_background, cutoff=mask_cutoff)
    except InputError as error:
        raise InputError(_format_mask_error(error.message)) from None
    comparison = MaskComparison(paths, scoring_options, label_options, mask_options)
    with show_progress("Scoring") as report_progress:
        scores, errors = comparison.score_masks(
            report_progress if len(paths.masks) >= _MIN_MASKS_FOR_PROGRESS else None
        )
    if output and len(scores):
        write_csv(scores, output)
    for note in scores.attrs["notes"]:
        print_message(note)
    if len(scores):
        print_scores(scores, show_all_columns=scoring_options.metrics is not None)
        if output:
            print_message(f"Wrote {len(scores.columns)} metrics to {output}.")
    for message in errors:
        print_error(_format_mask_error(message))
    if errors:
        raise typer.Exit(1)


def _format_mask_error(message: str) -> str:
    """Return ``message`` with the masks' own flag for ``cutoff``. --background also applies to masks."""
    return format_message(message, cutoff="--mask-cutoff")
