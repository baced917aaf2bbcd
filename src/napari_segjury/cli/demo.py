"""``segjury demo``."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from .._utils.atomic_write import check_outputs
from .options import Overwrite
from .output import print_message, show_progress
from .study import print_study_summary

_MAX_PRINTED_ROWS = 12
_STUDY_IMAGE_COUNT = 6


def run_demo(
    sample: Annotated[
        str, typer.Option(metavar="sem|uv|vis|tissue|nuclei", help="The kind of sample.")
    ] = "nuclei",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="DIR", help="For the report. By default a new temporary directory."
        ),
    ] = None,
    window: Annotated[bool, typer.Option(help="Open napari at the end, if there is a display.")] = True,
    overwrite: Overwrite = False,
) -> None:
    """Ranks every method, runs a small study, and shows the sample in napari."""
    from .._utils.memory import reuse_freed_memory
    from ..evaluation.compare import compare
    from ..fusion.fuse import fuse
    from ..fusion.voter_selection import choose_voters
    from ..methods.api import segment_all
    from ..ranking.rank import rank
    from ..samples.synthetic import make_sample
    from ..studies.output import list_output_files
    from .scoring import print_scores

    image, ground_truth = make_sample(sample)
    if output:
        check_outputs(list_output_files(output), inputs=[], overwrite=overwrite)
    reuse_freed_memory()
    print_message("The first run after installing takes longer, because the methods are compiled.")
    with show_progress("Segmenting") as report_progress:
        masks = segment_all(image, progress=report_progress)
    voters = choose_voters(masks, rank(compare(ground_truth, masks)))
    masks["VOTE"] = fuse([masks[key] for key in voters])
    typer.echo(
        f"{image.name}: the best {_MAX_PRINTED_ROWS} of {len(masks)} masks. VOTE fuses {', '.join(voters)}.\n"
    )
    print_scores(compare(ground_truth, masks), show_all_columns=False, max_rows=_MAX_PRINTED_ROWS)

    _run_demo_study(sample, output or Path(tempfile.mkdtemp(prefix="segjury-demo-")), overwrite)
    if window:
        from ..widgets.screen import diagnose_display

        if reason := diagnose_display():
            print_message(f"napari stays closed. {reason}")
        else:
            from ..widgets.docks import show_demo

            show_demo(image, ground_truth)


def _run_demo_study(sample: str, output_directory: Path, overwrite: bool) -> None:
    from ..samples.synthetic import make_sample
    from ..studies import api

    images, ground_truths = {}, {}
    for seed in range(_STUDY_IMAGE_COUNT):
        name = f"synthetic {sample} {seed + 1}"
        images[name], ground_truths[name] = make_sample(sample, seed=seed)
    with show_progress("Study") as report_progress:
        study = api.study(images, ground_truths, methods="paper", progress=report_progress)
    typer.echo(f"\nA study of {_STUDY_IMAGE_COUNT} such samples:\n")
    print_study_summary(study)
    typer.echo(f"\nThe report is {study.save(output_directory, overwrite=overwrite)}")
