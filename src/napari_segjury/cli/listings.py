"""``segjury methods`` and ``segjury indices``."""

from typing import Annotated

import typer

from .output import print_message, print_table


def list_methods(
    key: Annotated[str | None, typer.Argument(help="One method to describe in full.")] = None,
) -> None:
    """Includes the trainable models and the methods of plugins. With KEY, lists that method's parameters."""
    from ..methods.registry import METHOD_SPECS, get_method_spec, get_plugin_failures

    rows: list[tuple[str, ...]]
    if key is None:
        rows = [(spec.key, spec.family, spec.title, spec.summary) for spec in METHOD_SPECS.values()]
        print_table(("Key", "Family", "Name", "What it does"), rows, text_column_count=4)
        for reason in get_plugin_failures().values():
            print_message(reason)
        return
    spec = get_method_spec(key, METHOD_SPECS)
    version_text = spec.version and f"Version {spec.version}"
    for line in filter(
        None, (f"{key}: {spec.title}", version_text, spec.summary, spec.usage_notes, spec.citation)
    ):
        typer.echo(line)
    if spec.parameters:
        typer.echo()
        rows = [
            (parameter.name, parameter.default_text, parameter.range_text, parameter.description)
            for parameter in spec.parameters
        ]
        print_table(("Parameter", "Default", "Range", "Meaning"), rows, text_column_count=4)


def list_metrics() -> None:
    """A star marks the ten default ranking metrics."""
    from ..metrics.registry import DEFAULT_RANKING_METRICS, INDICES

    rows = [
        (
            f"{key} *" if key in DEFAULT_RANKING_METRICS else key,
            "higher" if metric.higher_is_better else "lower",
            metric.title,
            metric.description,
        )
        for key, metric in INDICES.items()
    ]
    print_table(("Key", "Better", "Name", "What it means"), rows, text_column_count=4)
