"""The declaration of a method, from which forms, options, recipes and reference pages are generated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Literal, cast

import numpy as np

from .._utils.errors import InputError, look_up_name
from .._utils.types import Mask, Shape
from ..options import Task

MethodFamily = Literal["thresholds", "region-growing", "clustering", "graph", "trained", "plugins"]
Number = bool | int | float
ParameterValue = Number | str

_UNIT_EXPONENTS = {"px": 1, "px²": 2}


def format_parameter_value(value: ParameterValue) -> str:
    return value if isinstance(value, str) else f"{value:g}"


@dataclass(frozen=True)
class Parameter:
    """One parameter of a method: a boolean, a number from ``low`` to ``high``, or one of ``choices``.

    Attributes
    ----------
    default
        A value, or a function of the image's ``(Y, X)`` shape.
    low, high
        The inclusive range. The type of ``low`` is the parameter's type. Omit both for a boolean or a choice.
    unit
        "px" for a length and "px²" for an area, which a recipe rescales for another pixel size.
    choices
        The valid values of a string parameter.
    """

    name: str
    description: str
    default: ParameterValue | Callable[[Shape], Number]
    low: Number = False
    high: Number = True
    unit: Literal["", "px", "px²"] = ""
    choices: tuple[str, ...] = ()

    @property
    def value_type(self) -> type:
        return str if self.choices else type(self.low)

    @property
    def default_text(self) -> str:
        if callable(self.default):
            return "by image size"
        if self.value_type is bool:
            return str(self.default).lower()
        return f"{format_parameter_value(self.default)} {self.unit}".strip()

    @property
    def range_text(self) -> str:
        if self.choices:
            return " or ".join(map(repr, self.choices))
        return "true or false" if self.value_type is bool else f"{self.low:g} to {self.high:g}"

    def get_default(self, shape: Shape) -> ParameterValue:
        """Return the default for an image of this spatial ``shape``."""
        value = self.default(shape[-2:]) if callable(self.default) else self.default
        return value if isinstance(value, str) else self.clip_value(value)

    def clip_value(self, value: float) -> Number:
        """Return the valid number that is nearest to ``value``."""
        value = min(max(value, self.low), self.high)
        return type(self.low)(value if isinstance(self.low, float) else round(value))

    def rescale_value(self, value: ParameterValue, factor: float) -> Number:
        """Return the length or area ``value`` for an image that is ``factor`` times as many pixels wide."""
        return self.clip_value(float(value) * factor ** _UNIT_EXPONENTS[self.unit])

    def validate_value(self, value: Any) -> ParameterValue:
        """Return ``value`` as `value_type`, or raise `InputError` if it is not valid."""
        if self.choices:
            if isinstance(value, str) and value in self.choices:
                return str(value)
        elif isinstance(value, Real | np.bool_) and self.low <= cast(float, value) <= self.high:
            clipped = self.clip_value(float(value))
            if value == clipped:
                return clipped
        prefixes: dict[type, str] = {int: "a whole number from ", float: "a number from "}
        raise InputError(
            f"{self.name} must be {prefixes.get(self.value_type, '')}{self.range_text}, not {value!r}."
        )


SKIP_SURROUND_PARAMETER = Parameter(
    "skip_surround",
    "Exclude a mosaic's padding or the dark area outside a well or a frame, if there is one, and correct the "
    "illumination in the well. Turn it off if the well itself is the object.",
    True,
)
"""The segmenter applies this parameter itself and does not pass it to ``split_function``."""


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """A built-in method, a trainable model or a plugin method.

    A trainable model has none of the three functions, and every other method has exactly one.

    Attributes
    ----------
    split_function
        ``split_function(preprocessed_image, **parameters)`` returns the mask of one of two classes, or raises
        `MethodFailed`. The caller handles constant images, polarity, invalid pixels and cleanup.
    threshold_function
        ``threshold_function(preprocessed_image, **parameters)`` returns the gray value above which the bright
        class lies.
    label_function
        A plugin's ``label_function(pixels, **parameters)`` returns labels of the kind ``output_task``.
    prepare_function
        Fetches what the method needs before it can run, such as weights, or raises `InputError`.
    takes_volume_flag
        Whether ``label_function`` also has the keyword ``is_volume``, which tells planes from channels.
    output_task
        The kind of the labels that the method returns.
    supported_tasks
        The tasks for which a trainable model can be fitted, if ``output_task`` does not imply them.
    default_tasks
        The tasks in which a group such as "all" selects the method. None for all of `tasks`.
    returns_foreground
        Whether ``split_function`` returns the foreground, so that the polarity needs no estimate.
    supports_3d
        Whether the method accepts a volume. Other methods get a stack plane by plane.
    in_paper
        Whether Beneš & Zitová (2015) compare the method.
    seconds_per_megapixel
        The approximate run time, so that fast methods run first.
    version
        A plugin method's version, which a recipe stores.
    halo
        The distance in pixels beyond which the image does not affect a plugin method's label. None if it is
        unlimited.
    code_digest
        A value that changes whenever ``label_function`` may have changed.
    """

    key: str
    title: str
    summary: str
    citation: str
    family: MethodFamily
    split_function: Callable[..., Mask] | None = None
    threshold_function: Callable[..., float] | None = None
    label_function: Callable[..., Any] | None = None
    prepare_function: Callable[[], object] = lambda: None
    takes_volume_flag: bool = False
    parameters: tuple[Parameter, ...] = ()
    usage_notes: str = ""
    input_kind: Literal["any", "grey", "colour"] = "any"
    output_task: Task = "binary"
    supported_tasks: frozenset[Task] | None = None
    default_tasks: frozenset[Task] | None = None
    returns_foreground: bool = False
    supports_3d: bool = False
    in_paper: bool = True
    needs_download: bool = False
    seconds_per_megapixel: float = 0.001
    version: str | None = None
    halo: int | None = None
    code_digest: str = ""

    @property
    def is_trained(self) -> bool:
        return self.family == "trained"

    @property
    def is_plugin(self) -> bool:
        return self.family == "plugins"

    @property
    def tasks(self) -> frozenset[Task]:
        """The tasks in which the method can compete. A foreground and instances convert to each other."""
        return self.supported_tasks or frozenset(
            ("classes",) if self.output_task == "classes" else ("binary", "instances")
        )

    @cached_property
    def groups(self) -> frozenset[str]:
        """The group names that select this method."""
        if self.is_plugin:
            return frozenset(("all", self.family))
        if self.is_trained:
            return frozenset(("all", self.family, *(() if self.needs_download else ("offline",))))
        return frozenset(("all", "offline", "paper", self.family) if self.in_paper else ())

    @property
    def cache_key(self) -> str:
        """The name under which this implementation's results may be cached."""
        return f"{self.key}:{self.version}:{self.code_digest}" if self.is_plugin else self.key

    def supports_input(self, *, is_color: bool) -> bool:
        return self.input_kind in ("any", "colour" if is_color else "grey")

    def validate_parameters(self, values: Mapping[str, Any]) -> dict[str, ParameterValue]:
        """Return ``values`` with their declared types. An unknown name or a bad value is an error."""
        declared = {parameter.name: parameter for parameter in self.parameters}
        return {
            name: look_up_name(f"{self.key} option", name, declared).validate_value(value)
            for name, value in values.items()
        }

    def resolve_parameters(self, values: Mapping[str, Any], shape: Shape) -> dict[str, ParameterValue]:
        """Return ``values``, completed with the defaults for an image of this spatial ``shape``."""
        defaults = {parameter.name: parameter.get_default(shape) for parameter in self.parameters}
        return defaults | self.validate_parameters(values)
