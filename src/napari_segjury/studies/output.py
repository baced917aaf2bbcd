"""The output files of a study."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from .._utils.atomic_write import atomic_write, check_outputs
from ..io.tables import write_csv

if TYPE_CHECKING:  # Front ends list the output files before they import the study's dependencies.
    from .base_study import BaseStudy

_SCORES_FILE_NAME = "scores.csv"
_RANKING_FILE_NAME = "ranking.csv"
_REPORT_FILE_NAME = "report.html"
_RECIPE_FILE_NAMES = ("recipe.json", "recipe_simplest.json")
_FIGURE_FILE_NAMES = {name: f"figures/{name}.svg" for name in ("ranking", "wins", "scores")}


def get_cache_directory(output_directory: Path) -> Path:
    """Return the cache directory of a study that is saved to ``output_directory``."""
    return Path(output_directory) / ".segjury-cache"


def list_output_files(output_directory: Path) -> list[Path]:
    file_names = (
        _SCORES_FILE_NAME,
        _RANKING_FILE_NAME,
        *_RECIPE_FILE_NAMES,
        _REPORT_FILE_NAME,
        *_FIGURE_FILE_NAMES.values(),
    )
    return [Path(output_directory) / file_name for file_name in file_names]


def save_study(study: BaseStudy, output_directory: Path, *, overwrite: bool) -> Path:
    """Write the output files of ``study`` and return the report's path.

    All files are written or none, so that a full disk leaves no mix of two studies.
    """
    from .report.figures import draw_figures
    from .report.rendering import render_report

    figures = draw_figures(study)
    text_files = {file_name: figures[name] for name, file_name in _FIGURE_FILE_NAMES.items()}
    text_files[_REPORT_FILE_NAME] = render_report(study, figures)
    recipe_methods = dict(zip(_RECIPE_FILE_NAMES, (study.chosen, study.simplest), strict=True))
    check_outputs(list_output_files(output_directory), inputs=study.input_paths, overwrite=overwrite)
    with ExitStack() as pending_writes:

        def begin_write(file_name: str) -> Path:
            return pending_writes.enter_context(atomic_write(output_directory / file_name))

        for file_name, text in text_files.items():
            begin_write(file_name).write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
        write_csv(study.scores, begin_write(_SCORES_FILE_NAME))
        write_csv(study.tables.overview, begin_write(_RANKING_FILE_NAME))
        for file_name, method in recipe_methods.items():
            if method:
                study.recipe_for(method).save(begin_write(file_name))
    for file_name, method in recipe_methods.items():
        if not method:
            (output_directory / file_name).unlink(missing_ok=True)
    return output_directory / _REPORT_FILE_NAME
