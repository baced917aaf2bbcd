"""The registry of built-in methods, trainable models and plugin methods, and the selection from it."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from types import MappingProxyType
from typing import Any, get_args

from .._utils.errors import InputError, make_unknown_name_error
from ..image.preprocessing import Preprocessing
from ..options import SegmentationOptions, Task
from .cellpose_adapter import build_model_file_spec
from .clustering.kmeans import KMEANS_SPECS
from .clustering.specs import REGION_METHOD_SPECS
from .graph_cut.specs import GRAPH_CUT_SPECS
from .plugins import PluginTable
from .region_growing import REGION_GROWING_SPECS
from .spec import MethodFamily, MethodSpec, Parameter
from .thresholds.normalized_cut import NORMALIZED_CUT_THRESHOLD_SPEC
from .thresholds.specs import THRESHOLD_SPECS

# In order of increasing complexity. The `learning` package implements them.
_TRAINED_MODEL_SPECS = (
    MethodSpec(
        key="TUNED",
        title="Tuned pipeline",
        summary="Searches channels, filters, thresholds and clean-ups for the steps that best reproduce your "
        "ground truth. The result is a sentence that you can follow in Fiji.",
        citation="Schindelin et al. (2012), Nature Methods 9:676, for the steps",
        family="trained",
        in_paper=False,
    ),
    MethodSpec(
        key="PIXEL",
        title="Pixel classifier",
        summary="Learns each pixel's class from the brightness, colour and texture around it, measured "
        "relative to its own image.",
        citation="Friedman (2001), Annals of Statistics 29:1189; Berg et al. (2019), Nature Methods 16:1226",
        family="trained",
        in_paper=False,
        supported_tasks=frozenset(("binary", "instances", "classes")),
    ),
    MethodSpec(
        key="DINO",
        title="DINOv2 classifier",
        summary="Detects objects with a pretrained vision network, then refines their boundaries with the "
        "pixel classifier's features. Downloads 88 MB once.",
        citation="Oquab et al. (2024), Transactions on Machine Learning Research, arXiv:2304.07193",
        family="trained",
        in_paper=False,
        needs_download=True,
        supported_tasks=frozenset(("binary", "instances", "classes")),
    ),
    MethodSpec(
        key="UNET",
        title="U-Net",
        summary="Trains a small neural network on the features of two pretrained ones. It separates touching "
        "objects and learns several classes. Takes a few minutes, and downloads 244 MB once.",
        citation="Ronneberger et al. (2015), MICCAI, arXiv:1505.04597; Stringer et al. (2021), "
        "Nature Methods 18:100; Ravi et al. (2025), ICLR, arXiv:2408.00714",
        family="trained",
        in_paper=False,
        needs_download=True,
        supported_tasks=frozenset(("binary", "instances", "classes")),
        default_tasks=frozenset(("instances", "classes")),
    ),
)

BUILTIN_SPECS = (
    *THRESHOLD_SPECS,
    NORMALIZED_CUT_THRESHOLD_SPEC,
    *REGION_GROWING_SPECS,
    *KMEANS_SPECS,
    *REGION_METHOD_SPECS,
    *GRAPH_CUT_SPECS,
    *_TRAINED_MODEL_SPECS,
)

VOTE_KEY = "VOTE"

_GROUP_NAMES = ("all", "offline", "paper", *get_args(MethodFamily))
_KEY_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")  # a key is part of file names
_FUSION_KEY_PATTERN = re.compile(rf"{VOTE_KEY}(_.*)?|STAPLE", re.IGNORECASE)
_RESERVED_PARAMETER_NAMES = frozenset(
    (*SegmentationOptions.model_fields, *Preprocessing.model_fields, "image", "method", "channel_axis")
)

_plugins = PluginTable()


class _SpecMapping(Mapping[str, MethodSpec]):
    """A live view of built-in specs and all plugin methods. Looking up a built-in key loads no plugin."""

    def __init__(self, builtin_specs: Iterable[MethodSpec]) -> None:
        self._builtin_specs = {spec.key: spec for spec in builtin_specs}

    def __getitem__(self, key: str) -> MethodSpec:
        return self._builtin_specs.get(key) or _plugins.get_specs()[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._builtin_specs, *_plugins.get_specs()])

    def __len__(self) -> int:
        return len(self._builtin_specs) + len(_plugins.get_specs())

    def __repr__(self) -> str:
        return repr(dict(self))


METHOD_SPECS: Mapping[str, MethodSpec] = _SpecMapping(BUILTIN_SPECS)
"""Every method and trainable model."""
METHODS: Mapping[str, MethodSpec] = _SpecMapping(spec for spec in BUILTIN_SPECS if not spec.is_trained)
"""The methods that `segment` can run."""
TRAINED_SPECS: Mapping[str, MethodSpec] = MappingProxyType(
    {spec.key: spec for spec in BUILTIN_SPECS if spec.is_trained}
)
"""The trainable models, in order of increasing complexity."""


def register_method(
    key: str,
    function: Callable[..., Any],
    *,
    task: Task = "binary",
    title: str | None = None,
    version: str | None = None,
    summary: str = "",
    citation: str = "",
    parameters: Iterable[Parameter] = (),
    halo: int | None = None,
) -> None:
    """Add a method to `METHODS`, so that it competes in studies and docks and can be saved in a recipe.

    Its labels are used unchanged: polarity, clean-up and the watershed apply only if the user sets them.

    Parameters
    ----------
    key
        The method's name: letters, digits, "_", "-" and ".". Registering your own key again replaces it.
    function
        ``function(pixels, **parameters)`` returns bool or integer labels, with 0 for the background.
        ``pixels`` is a copy of one plane or volume, with any channels last. Calls never overlap.
    task
        What the labels are: "binary", "instances" or "classes".
    title, summary, citation
        The text for tables and reports. The default title is ``key``.
    version
        A recipe loads only with the version that saved it. By default that of the plugin's distribution.
    parameters
        A `Parameter` for each keyword argument of ``function`` that users can set.
    halo
        Set this if a pixel's label depends only on pixels within that distance. The method can then run on
        slides that do not fit in memory, one tile at a time.
    """
    _validate_key(key)
    if not callable(function):
        raise InputError(f"The function of {key} must be callable, not {type(function).__name__}.")
    if task not in get_args(Task):
        raise make_unknown_name_error("task", task, get_args(Task))
    if halo is not None and (not isinstance(halo, int) or halo < 0):
        raise InputError(f"halo must be a whole number of pixels from 0, not {halo!r}.")
    spec = MethodSpec(
        key=key,
        title=title or key,
        summary=summary or "A plugin method.",
        citation=citation,
        family="plugins",
        label_function=function,
        parameters=_validate_parameters(parameters),
        output_task=task,
        supports_3d=True,
        in_paper=False,
        seconds_per_megapixel=1.0,
        version=None if version is None else str(version),
        halo=halo,
    )
    _plugins.add_spec(spec, caller_module=sys._getframemodulename(1) or "")  # noqa: SLF001


def register_cellpose(model_file: str | PathLike[str]) -> str:
    """Add a Cellpose model file to `METHODS`, and return its key: ``CELLPOSE_`` and the file's name.

    Cellpose's default model, and the models in its own list, are there whenever Cellpose is installed.
    """
    return _plugins.add_spec(build_model_file_spec(Path(model_file)), caller_module="").key


def _validate_key(key: Any) -> None:
    if not isinstance(key, str) or not _KEY_PATTERN.fullmatch(key):
        raise InputError(f"A method key consists of letters, digits, '_', '-' and '.', unlike {key!r}.")
    # Case is ignored, as it is in file names on Windows and macOS.
    reserved_names = {name.casefold() for name in (*_GROUP_NAMES, *(spec.key for spec in BUILTIN_SPECS))}
    if key.casefold() in reserved_names or _FUSION_KEY_PATTERN.fullmatch(key):
        raise InputError(f"{key!r} is reserved for a built-in method, group or vote. Choose another key.")


def _validate_parameters(parameters: Iterable[Parameter]) -> tuple[Parameter, ...]:
    """Return ``parameters``, each with the type float if its default or a limit is a float."""
    validated: dict[str, Parameter] = {}
    for parameter in parameters:
        if not isinstance(parameter, Parameter):
            raise InputError(f"parameters must be a sequence of Parameter objects, but it has {parameter!r}.")
        name, default = parameter.name, parameter.default
        if name in _RESERVED_PARAMETER_NAMES or name in validated:
            raise InputError(f"The parameter name {name!r} is already in use. Choose another name.")
        if parameter.value_type is bool and not isinstance(default, bool):
            raise InputError(
                f"The parameter {name!r} is not a boolean, so it needs low and high, or choices."
            )
        is_float = isinstance(default, float) or isinstance(parameter.high, float)
        validated[name] = replace(parameter, low=float(parameter.low)) if is_float else parameter
        if not callable(default):
            validated[name].validate_value(default)
    return tuple(validated.values())


def get_plugin_failures() -> dict[str, str]:
    """Return the error message of each plugin that failed to load, by entry point name."""
    return _plugins.get_failures()


def clear_plugins() -> None:
    """Unregister all plugin methods. The entry points are loaded again when they are next needed."""
    _plugins.clear()


def list_groups(*, include_trained: bool = True) -> dict[str, tuple[str, ...]]:
    """Return the keys in each group that has any."""
    groups = {name: _list_group(name, include_trained=include_trained) for name in _GROUP_NAMES}
    return {name: tuple(spec.key for spec in specs) for name, specs in groups.items() if specs}


def _list_group(name: str, *, include_trained: bool) -> list[MethodSpec]:
    specs = METHOD_SPECS.values() if name in ("all", "plugins") else BUILTIN_SPECS
    return [spec for spec in specs if name in spec.groups and (include_trained or not spec.is_trained)]


def select_methods(
    names: str | Iterable[str],
    *,
    is_color: bool | None = None,
    task: Task | None = None,
    include_trained: bool = False,
) -> list[str]:
    """Return the keys that the keys and groups in ``names`` select, each once.

    A group selects only methods that support ``is_color`` and ``task``, where these are not None, and obeys
    `MethodSpec.default_tasks`, so the result can be empty. A key that does not support ``task`` is an error.
    """
    names = [names] if isinstance(names, str) else list(names)
    if not names:
        raise InputError("No method was chosen. Name a key, a family such as 'thresholds', or 'paper'.")
    specs = METHOD_SPECS if include_trained else METHODS
    group_names = [name for name in _GROUP_NAMES if include_trained or name != "trained"]
    keys: list[str] = []
    for name in names:
        if name in group_names:
            keys += [
                spec.key
                for spec in _list_group(name, include_trained=include_trained)
                if (is_color is None or spec.supports_input(is_color=is_color))
                and (task is None or task in spec.tasks)
                and (spec.default_tasks is None or (task or "binary") in spec.default_tasks)
            ]
            continue
        spec = get_method_spec(name, specs, group_names)
        if task is not None and task not in spec.tasks:
            raise InputError(
                f"{name} returns {spec.output_task} labels, so it cannot compete in the task {task!r}. "
                "Choose another method or task."
            )
        keys.append(name)
    return list(dict.fromkeys(keys))


def list_models_by_strength(task: Task) -> list[str]:
    """Return the keys of the trainable models that support ``task``, the most accurate last.

    A model that does not compete in ``task`` by default has not proved more accurate, so it comes first.
    """
    default_keys = select_methods("trained", task=task, include_trained=True)
    keys = [key for key, spec in TRAINED_SPECS.items() if task in spec.tasks]
    return sorted(keys, key=default_keys.__contains__)


def get_method_spec(
    key: str, specs: Mapping[str, MethodSpec] = METHODS, group_names: Iterable[str] = ()
) -> MethodSpec:
    """Return ``specs[key]``. The error for an unknown key suggests a key or one of ``group_names``."""
    if isinstance(key, str) and (spec := specs.get(key)):
        return spec
    error = make_unknown_name_error("method", key, [*group_names, *specs])
    raise InputError(" ".join([str(error), *get_plugin_failures().values()]))
