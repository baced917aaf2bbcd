"""Generating typer commands and their flags from the options models."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from .._utils.errors import InputError
from ..options import ApplyOptions, OptionsModel, OptionSpec, get_option_specs, parse_channel
from .output import option_flags_scope, print_error

_FLATTEN_RADIUS_NAME = "flatten_radius"
_FLATTEN_RADIUS_OPTION = Annotated[
    float | None, typer.Option(metavar="PIXELS", help="Flatten, keeping objects up to this wide.")
]
"""A flag cannot be both a switch and a number, so ``flatten`` has this second one."""


def _parse_spacing(text: str) -> float | list[float]:
    try:
        sizes = [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(
            f"--pixel-size needs numbers in µm, such as 0.5 or 2,0.5,0.5, not {text!r}."
        ) from None
    return sizes[0] if len(sizes) == 1 else sizes


def _parse_metric_names(texts: list[str]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",")]


_VALUE_PARSERS: dict[str, Callable[[Any], Any]] = {
    "channel": parse_channel,
    "indices": _parse_metric_names,
    "spacing": _parse_spacing,
}


@dataclass(frozen=True)
class OptionGroup:
    """Marks a parameter ``Annotated[Model, OptionGroup()]``, which receives the model's flags as one value.

    The options named in ``exclude`` get no flag, and those in ``list_first`` lead the help.
    """

    exclude: tuple[str, ...] = ()
    list_first: tuple[str, ...] = ()
    model: type[OptionsModel] = OptionsModel

    @classmethod
    def from_annotation(cls, annotation: Any) -> OptionGroup | None:
        """Return the group in ``annotation`` with its ``model`` set, or None if there is no group."""
        match get_args(annotation):
            case (model, OptionGroup() as group):
                return replace(group, model=model)
        return None

    def build_parameters(self) -> list[Parameter]:
        """Return one typer parameter per flag."""
        specs, parameters = get_option_specs(self.model), []
        for name in dict.fromkeys((*self.list_first, *specs)):
            if name not in self.exclude:
                spec = specs[name]
                default = None if spec.is_multiple else spec.default
                parameters.append(_make_parameter(name, _build_annotation(spec), default))
                if name == "flatten":
                    parameters.append(_make_parameter(_FLATTEN_RADIUS_NAME, _FLATTEN_RADIUS_OPTION, None))
        return parameters

    def pop_model(self, arguments: dict[str, Any], context: typer.Context) -> OptionsModel:
        """Remove this group's values from ``arguments``, and return the model of those that the user set."""
        fields = {}
        for name in (parameter.name for parameter in self.build_parameters()):
            value, source = arguments.pop(name), context.get_parameter_source(name)
            if source is not None and source.name != "DEFAULT":
                fields[name] = _VALUE_PARSERS[name](value) if name in _VALUE_PARSERS else value
        if _FLATTEN_RADIUS_NAME in fields:
            fields["flatten"] = fields.pop(_FLATTEN_RADIUS_NAME)
        return self.model.from_fields(**fields)


def _make_parameter(name: str, annotation: Any, default: Any) -> Parameter:
    return Parameter(name, Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _build_annotation(spec: OptionSpec) -> Any:
    """Return the typer annotation of ``spec``. Choices and ranges are left to the model to validate."""
    flags, help_text, metavar = spec.flags, spec.description, spec.metavar
    value_type: Any = spec.value_type
    if spec.name == "spacing":
        value_type = str  # comma-separated
    elif spec.is_multiple:
        value_type, help_text = list[value_type], f"{help_text} Repeats."
    if value_type is bool:
        flags = (f"{flags[0]}/--no-{flags[0].removeprefix('--')}",) if spec.is_optional else flags
    elif metavar is None:
        metavar = "|".join(choice.value for choice in spec.choices if choice.value is not None)
    return Annotated[value_type | None, typer.Option(*flags, metavar=metavar, help=help_text)]


OutputDirectory = Annotated[
    Path, typer.Option("--output", "-o", metavar="DIR", help="The directory to write to.")
]
MaskPaths = Annotated[
    list[Path], typer.Argument(metavar="MASK...", help="The masks, or a directory of them.")
]
LikeImage = Annotated[
    Path | None,
    typer.Option(
        metavar="IMAGE", help="The image, for its pixel size and axes, and to rasterize polygons on."
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help=get_option_specs(ApplyOptions)["overwrite"].description)
]


def build_command(name: str, summary: str, function: Callable[..., None]) -> Any:
    """Return the command that calls ``function``, and prints an expected error as one line.

    Each parameter that is annotated with an `OptionGroup` is replaced by the flags of that group's model.
    """
    groups: dict[str, OptionGroup] = {}
    parameters = [inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)]
    for parameter in inspect.signature(function).parameters.values():
        if group := OptionGroup.from_annotation(parameter.annotation):
            groups[parameter.name] = group
            parameters += group.build_parameters()
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    def invoke_function(context: typer.Context, **arguments: Any) -> None:
        flags = {
            str(option.name): option.opts[0] for option in context.command.params if option.opts[0][0] == "-"
        }
        with option_flags_scope(flags):
            try:
                models = {name: group.pop_model(arguments, context) for name, group in groups.items()}
                return function(**arguments, **models)
            except BrokenPipeError:
                raise  # typer exits silently when the reader closes the pipe
            except InputError as error:
                print_error(error.message)
            except OSError as error:
                print_error(str(error))
            except MemoryError:
                print_error("There is not enough memory for this. Try a smaller image or fewer methods.")
        raise typer.Exit(1)

    invoke_function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke_function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command_app = typer.Typer(add_completion=False, rich_markup_mode=None)
    command_app.command(name, help=f"{summary}\n\n{inspect.getdoc(function)}")(invoke_function)
    return typer.main.get_command(command_app)
