"""Timing and table formatting for the benchmarks.

A module `bench_<topic>.py` defines either a generator `measure_rows()` of `Row`, or a function
`build_table()` that returns Markdown.
"""

import os
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One table row. ``must`` and ``goal`` are minimum speed-ups over a peer, or else maxima in ``unit``."""

    title: str
    value: float
    peer: str = ""
    peer_value: float | None = None
    must: float | None = None
    goal: float | None = None
    unit: str = "s"


def measure_duration(function, repeats=3, warm_up=True):
    """Return the minimum wall time of ``repeats`` calls of ``function``, in seconds."""
    if warm_up:
        function()
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def make_bytecode_environment(directory):
    """Return environment variables that cache bytecode in ``directory``, as an installed package has it."""
    return os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(directory / "bytecode")}


def format_quantity(value, unit):
    if unit == "s" and value < 1:
        value, unit = value * 1000, "ms"
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def format_table(rows, text_columns=(0,)):
    """Format ``rows`` as a table. Row 0 is the header, and only ``text_columns`` are left-aligned."""
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    separator = "|".join("---" if column in text_columns else "--:" for column in range(len(rows[0])))
    return "\n".join([header, f"|{separator}|", *body])
