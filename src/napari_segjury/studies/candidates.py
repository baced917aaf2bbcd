"""The configuration of a study's candidates: built-in, trained and registered methods, and external tools."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from .._utils.errors import InputError
from ..evaluation.evaluator import MetricSelection, infer_task, select_task_metrics
from ..methods.registry import (
    METHOD_SPECS,
    TRAINED_SPECS,
    VOTE_KEY,
    get_plugin_failures,
    list_models_by_strength,
    select_methods,
)
from ..methods.settings import MethodSettings, build_method_settings
from ..options import SegmentationOptions, StudyOptions, Task


@dataclass(frozen=True)
class StudyConfig:
    """The task, metrics and methods of a study, validated before any image is read.

    Attributes
    ----------
    method_names
        The requested keys and groups. They are expanded once the images' channels are known.
    segmentation_options
        The options of `segment` that the user set.
    """

    task: Task
    metrics: MetricSelection
    method_names: tuple[str, ...]
    segmentation_options: dict[str, Any]

    @classmethod
    def from_options(cls, options: StudyOptions, tool_names: Collection[Any]) -> StudyConfig:
        """Validate ``options`` and the ``tool_names`` of the external masks."""
        task = _resolve_task(options)
        names = "all" if options.methods is None else options.methods
        config = cls(
            task,
            select_task_metrics(task, options.ranking_metrics),
            (names,) if isinstance(names, str) else names,
            options.model_dump(
                include=set(SegmentationOptions.model_fields), exclude_unset=True, exclude_none=True
            ),
        )
        _check_tool_names(tool_names)
        if not (tool_names or config._select_keys(is_color=None)):
            raise config._make_no_method_error()
        for is_color in (False, True):
            config.build_method_settings(is_color=is_color)
        return config

    @property
    def trained_keys(self) -> list[str]:
        """The keys of the trained methods, from the weakest to the strongest for the task."""
        keys = self._select_keys(is_color=None)
        return [key for key in list_models_by_strength(self.task) if key in keys]

    @property
    def stage_weights(self) -> dict[str, int]:
        """The approximate relative duration of each stage."""
        has_training, has_watershed = bool(self.trained_keys), self.task == "instances"
        return {
            "read": 5,
            "segment": 5 if self.task == "classes" else 45,
            "fit": (25 if self.task == "binary" else 150) * has_training,
            "predict": 10 * has_training,
            "check": 1,
            "split": 15 * has_watershed,
            "score": 25 if has_watershed else 12,
            "split vote": has_watershed,
            "vote": 3,
        }

    @property
    def has_builtin_methods(self) -> bool:
        specs = [METHOD_SPECS[key] for key in self._select_keys(is_color=None)]
        return any(not (spec.is_trained or spec.is_plugin) for spec in specs)

    @property
    def plugin_failures(self) -> dict[str, str]:
        """The plugins that failed to load. A study of built-in methods alone does not import any plugin."""
        uses_plugins = {"all", "plugins"} & set(self.method_names) or any(
            METHOD_SPECS[key].is_plugin for key in self._select_keys(is_color=None)
        )
        return get_plugin_failures() if uses_plugins else {}

    def build_method_settings(self, *, is_color: bool) -> dict[str, MethodSettings]:
        """Return the settings of each untrained method that accepts color or grayscale images."""
        keys = [key for key in self._select_keys(is_color=is_color) if key not in TRAINED_SPECS]
        return build_method_settings(keys, self.segmentation_options)

    def _select_keys(self, *, is_color: bool | None) -> list[str]:
        if not self.method_names:
            return []
        return select_methods(self.method_names, is_color=is_color, task=self.task, include_trained=True)

    def _make_no_method_error(self) -> InputError:
        sentences = [
            *self.plugin_failures.values(),
            f"No selected method supports the task {self.task!r}.",
            "Select or register one that does, or pass the masks of another tool.",
        ]
        return InputError(" ".join(sentences), parameter=("methods", "others"))


def is_runnable(name: str) -> bool:
    """Return whether a recipe can reproduce the candidate ``name``, which is false for an external tool."""
    return name in METHOD_SPECS or name == VOTE_KEY


def get_complexity(name: str, voters: Iterable[str]) -> tuple[float, ...]:
    """Return a sort key for how hard the candidate ``name`` is to explain and reproduce.

    Built-in methods come first, then trained ones, then plugins, which need a further package. The vote
    follows the most complex of its ``voters``.
    """
    if name == VOTE_KEY:
        return *max(get_complexity(voter, ()) for voter in voters), 1
    spec = METHOD_SPECS[name]
    if spec.is_trained:
        return 1, list(TRAINED_SPECS).index(name)
    return (2, 0) if spec.is_plugin else (0, spec.seconds_per_megapixel)


def _resolve_task(options: StudyOptions) -> Task:
    """Return ``options.task``, or if it is None the task that the ranking metrics imply."""
    implied_task = infer_task(options.ranking_metrics)
    if implied_task == "instances" and options.task not in (None, "instances"):
        raise InputError(
            f"Object metrics rank the task 'instances', not {options.task!r}. "
            "Change the task or the ranking metrics.",
            parameter=("task", "jury"),
        )
    return options.task or implied_task


def _check_tool_names(names: Iterable[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or not name or is_runnable(name):
            raise InputError(
                f"{name!r} cannot name another tool's masks. Use an unused name, such as 'cellpose'.",
                parameter="others",
            )
