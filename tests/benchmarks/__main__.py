"""Benchmark the package against its peers: `python -m tests.benchmarks [TOPIC]... [--write]`.

Each topic runs in its own process. --write replaces the topic's section of docs/performance.md.
"""

import argparse
import importlib
import re
import subprocess
import sys
from pathlib import Path

from tests.benchmarks.timing import format_quantity, format_table

BENCHMARK_DIRECTORY = Path(__file__).parent
PERFORMANCE_PAGE = BENCHMARK_DIRECTORY.parents[1] / "docs" / "performance.md"
TOPICS = sorted(path.stem.removeprefix("bench_") for path in BENCHMARK_DIRECTORY.glob("bench_*.py"))


def format_cells(row):
    speedup = row.peer_value / row.value if row.peer_value is not None else None

    def format_target(target):
        if target is None:
            return ""
        is_met = row.value <= target if speedup is None else speedup >= target
        text = f"≤ {format_quantity(target, row.unit)}" if speedup is None else f"{target:.3g}×"
        return text if is_met else f"{text} **missed**"

    peer_cells = (
        ["", "", ""]
        if speedup is None
        else [
            row.peer,
            format_quantity(row.peer_value, row.unit),
            format_quantity(speedup, "×").replace(" ", ""),
        ]
    )
    return [
        row.title,
        format_quantity(row.value, row.unit),
        *peer_cells,
        format_target(row.must),
        format_target(row.goal),
    ]


def print_table(topic):
    module = importlib.import_module(f"tests.benchmarks.bench_{topic}")
    if hasattr(module, "build_table"):
        print(module.build_table())
    else:
        header = ["Work", "segjury", "Peer", "Peer takes", "Speed-up", "Must", "Goal"]
        print(format_table([header, *map(format_cells, module.measure_rows())], text_columns=(0, 2)))


def write_section(topic, table):
    page = PERFORMANCE_PAGE.read_text(encoding="utf-8")
    section = f"<!-- {topic} -->\n\n{table}\n<!-- end -->"
    page, match_count = re.subn(rf"<!-- {topic} -->.*?<!-- end -->", lambda _: section, page, flags=re.DOTALL)
    PERFORMANCE_PAGE.write_text(
        page if match_count else f"{page}\n## {topic.capitalize()}\n\n{section}\n", encoding="utf-8"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=", ".join(TOPICS))
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if len(arguments.topics) == 1 and not arguments.write:
        return print_table(arguments.topics[0])
    for topic in arguments.topics or TOPICS:
        command = [sys.executable, "-X", "utf8", "-m", "tests.benchmarks", topic]
        table = subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout
        print(f"{topic}\n{table}", flush=True)
        if arguments.write:
            write_section(topic, table)


if __name__ == "__main__":
    main()
