"""The command group, which loads each command on demand."""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup


class _CommandEntry(NamedTuple):
    module_name: str
    function_name: str
    summary: str
    """The first paragraph of the command's help. The function's docstring is the rest."""


_COMMANDS = {
    "demo": _CommandEntry("demo", "run_demo", "See it all on a synthetic sample."),
    "segment": _CommandEntry(
        "segment", "segment_image", "Run methods on one image, and guess which is best."
    ),
    "compare": _CommandEntry(
        "compare", "compare_masks", "Score masks against a ground truth, and rank them."
    ),
    "fuse": _CommandEntry("fuse", "fuse_masks", "Combine masks by majority vote or STAPLE."),
    "study": _CommandEntry("study", "run_study", "Find the best method for a set of annotated images."),
    "train": _CommandEntry(
        "train", "train_recipe", "Train a model on annotated images, without a comparison."
    ),
    "apply": _CommandEntry("apply", "apply_recipe_file", "Segment images or whole slides with a recipe."),
    "methods": _CommandEntry("listings", "list_methods", "List the methods, or describe one."),
    "indices": _CommandEntry("listings", "list_metrics", "List the metrics."),
}


class _LazyCommandMapping(Mapping[str, Any]):
    """The commands by name. Looking one up imports its module, and pydantic with it."""

    def __getitem__(self, name: str) -> Any:
        entry = _COMMANDS[name]
        from .options import build_command

        function = getattr(import_module(f".{entry.module_name}", __package__), entry.function_name)
        return build_command(name, entry.summary, function)

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class _LazyGroup(TyperGroup):
    def __init__(self, **attributes: Any) -> None:
        attributes["commands"] = _LazyCommandMapping()
        super().__init__(**attributes)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in _COMMANDS.items()])


app = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"segjury {version('napari-segjury')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Which way of segmenting my images is best, and can I trust it?"""


def _skip_final_collection() -> None:
    """Skip the garbage collection of numba's objects at exit, which takes about 0.25 s."""
    if "torch" not in sys.modules:  # torch imports triton, which reports uncollected objects as leaks
        gc.freeze()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a Windows pipe cannot encode ↑ or µ
    atexit.register(_skip_final_collection)
    # The commands print plugin failures themselves, so the log must not repeat them.
    logging.getLogger("napari_segjury.methods.plugins").addHandler(logging.NullHandler())
    app(prog_name="segjury")
