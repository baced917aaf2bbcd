"""Write docs/reference from the declarations, docstrings and command-line help."""

import inspect
import re
from itertools import groupby
from pathlib import Path

from typer.main import get_command

import napari_segjury as sj
from napari_segjury.cli.app import app
from napari_segjury.image.preprocessing import PREPROCESSING_OPTION_NAMES, Preprocessing
from napari_segjury.learning.registry import LEARNERS
from napari_segjury.methods.postprocessing import CLEANUP_DESCRIPTIONS
from napari_segjury.metrics.registry import DEFAULT_RANKING_METRICS

FOLDER = Path(__file__).parents[1] / "reference"
NOTICE = "<!-- Written by docs/scripts/reference.py. Edit the declarations, then run it. -->"
PUBLIC_MEMBERS = {
    "Recipe": ("load", "save", "apply", "frozen", "describe"),
    "Study": ("save", "recipe_for", "open", "mask"),
}


def table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def methods_page() -> list[str]:
    parts = ["# Methods", "[Choosing a method](../methods.md) says which suits what."]
    for family in dict.fromkeys(method.family for method in sj.METHODS.values()):
        members = [method for method in sj.METHODS.values() if method.family == family]
        rows = [
            (
                f"`{each.key}`",
                each.title,
                each.summary,
                each.input_kind,
                "yes" * each.supports_3d,
                each.citation,
            )
            for each in members
        ]
        parts += [
            f"## `{family}`",
            table(("Key", "Name", "What it does", "Image", "Volumes", "Source"), rows),
        ]
        users = {}
        for method in members:
            for each in method.parameters:
                row = (f"`{each.name}`", each.default_text, each.range_text, each.description)
                users.setdefault(row, []).append(f"`{method.key}`")
        rows = [(" ".join(keys), *row) for row, keys in users.items()]
        parts.append(table(("Methods", "Parameter", "Default", "Range", "Meaning"), rows))
    learners = [(f"`{each.key}`", each.title, each.summary, each.citation) for each in LEARNERS.values()]
    steps = [
        (f"`{name}`", Preprocessing.model_fields[name].description) for name in PREPROCESSING_OPTION_NAMES
    ]
    return [
        *parts,
        "## Trained on your truths",
        table(("Key", "Name", "What it does", "Source"), learners),
        "## Before any method",
        table(("Option", "Meaning"), steps),
        "## After any method",
        table(
            ("`cleanup`", "Meaning"),
            [(f'`"{name}"`', meaning) for name, meaning in CLEANUP_DESCRIPTIONS.items()],
        ),
    ]


def indices_page() -> list[str]:
    parts = [
        "# Indices",
        "★ marks the ten that decide the ranking by default. [Scoring](../scoring.md) has the rules.",
    ]
    for group, members in groupby(
        sorted(sj.INDICES.values(), key=lambda index: index.group), lambda index: index.group
    ):
        rows = [
            (
                f"`{each.key}`" + " ★" * (each.key in DEFAULT_RANKING_METRICS),
                each.title,
                "higher" if each.higher_is_better else "lower",
                f"{each.low:g} to {each.high:g}".replace("inf", "∞"),
                each.description,
                each.citation,
            )
            for each in members
        ]
        parts += [
            f"## {group.capitalize()}",
            table(("Key", "Name", "Better", "Range", "Meaning", "Source"), rows),
        ]
    return parts


def markdown(docstring: str) -> str:
    """Turn numpydoc sections into bold titles over lists, and fence the examples."""
    text = re.sub(r"^(\w[\w ]*)\n-{3,}$", r"**\1**\n", docstring, flags=re.MULTILINE)
    text = re.sub(r"^>>> .*(?:\n.+)*", lambda found: f"~~~pycon\n{found[0]}\n~~~", text, flags=re.MULTILINE)
    entry = re.compile(r"^(\S[^\n]*)\n((?: {4}[^\n]*(?:\n|$))+)", flags=re.MULTILINE)
    return (
        entry.sub(lambda found: f"- `{found[1]}`: {' '.join(found[2].split())}\n", text)
        .replace("``", "`")
        .strip()
    )


def described(heading: str, name: str, function: object) -> list[str]:
    signature = inspect.signature(function)
    plain = [
        each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"
    ]
    call = f"{name}{inspect.Signature(plain)}"
    return [f"{heading} `{name}`", f"```py\n{call}\n```", markdown(inspect.getdoc(function))]


def api_page() -> list[str]:
    parts = [
        "# Python API",
        "`import napari_segjury as sj` loads neither napari nor Qt. Truth comes first, options are "
        "keyword-only, and no function changes its input. `sj.METHODS` and `sj.INDICES` map each key to its "
        "declaration; see [methods](methods.md) and [indices](indices.md).",
    ]
    public = {name: getattr(sj, name) for name in sj.__all__}
    for name, value in public.items():
        if inspect.isfunction(value):
            parts += described("##", name, value)
    for name, value in public.items():
        if inspect.isclass(value):
            parts += [f"## `{name}`", markdown(inspect.getdoc(value))]
            for member in PUBLIC_MEMBERS.get(name, ()):
                parts += described("###", f"{name}.{member}", getattr(value, member))
    return parts


def command_line_page() -> list[str]:
    parts = [
        "# Command line",
        "Progress and notes go to stderr. Bad input gives one line and a non-zero exit status; one bad file "
        "in a batch does not stop the others. Files appear whole or not at all. An input is never "
        "overwritten, and earlier results only with `--overwrite`.",
    ]
    for name, command in get_command(app).commands.items():
        rows = [
            (
                f"`{', '.join(each.opts)}`" if each.param_type_name == "option" else f"`{each.name.upper()}`",
                (each.help or "") + (f" Default: `{each.default}`." if each.default else ""),
            )
            for each in command.params
        ]
        parts += [
            f"## `segjury {name}`",
            command.help,
            *([table(("Argument", "Meaning"), rows)] if rows else []),
        ]
    return parts


def pages() -> dict[str, str]:
    makers = {
        "methods": methods_page,
        "indices": indices_page,
        "api": api_page,
        "command-line": command_line_page,
    }
    return {f"{name}.md": "\n\n".join([NOTICE, *make()]) + "\n" for name, make in makers.items()}


if __name__ == "__main__":
    for file_name, text in pages().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8", newline="\n")
