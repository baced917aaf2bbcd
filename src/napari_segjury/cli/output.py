"""Printing: tables on stdout; progress, notes and errors on stderr. User text is never parsed as markup."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import typer

from .._utils.errors import render_message

_option_flags: ContextVar[Mapping[str, str]] = ContextVar("option_flags")


@contextmanager
def option_flags_scope(flags: Mapping[str, str]) -> Iterator[None]:
    """Make messages name options by ``flags``, which maps API names to the running command's flags."""
    with _option_flags.set(flags):
        yield


def format_message(message: str, **flag_overrides: str) -> str:
    """Return ``message`` with the running command's flags for the options that it refers to."""
    return render_message(message, {**_option_flags.get({}), **flag_overrides}.get)


def print_message(message: str, *, prefix: str = "") -> None:
    typer.echo(prefix + format_message(message), err=True)


def print_error(message: str, *, prefix: str = "") -> None:
    """Print ``prefix`` and ``message`` as one line."""
    typer.echo(f"Error: {prefix}{format_message(message)}".replace("\n", " "), err=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, text_column_count: int = 1) -> None:
    """Print untruncated columns: the first ``text_column_count`` left-aligned, the others right-aligned."""
    table = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        cells = [
            cell.ljust(widths[index]) if index < text_column_count else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ]
        typer.echo("  ".join(cells).rstrip())


@contextmanager
def show_progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a progress callback, which draws a bar in a terminal and otherwise logs every 10%."""
    if not sys.stderr.isatty():
        yield _make_progress_logger(title)
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress_bar:
        task_id = progress_bar.add_task(escape(title), total=None)
        yield lambda completed, total: progress_bar.update(task_id, completed=completed, total=total)


def _make_progress_logger(title: str) -> Callable[[int, int], None]:
    logged_decile = 0

    def log_progress(completed_count: int, total_count: int) -> None:
        nonlocal logged_decile
        if total_count and (decile := 10 * completed_count // total_count) != logged_decile:
            logged_decile = decile
            print_message(f"{title}: {completed_count}/{total_count}")

    return log_progress
