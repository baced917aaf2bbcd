"""The settings of a session, to which the controls of all docks are bound."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ClassVar, Literal

from napari.layers import Layer
from psygnal import SignalGroupDescriptor

from ..options import LabelOptions, ScoringMode, SegmentationOptions, Task
from ..workbench.ranking import EvaluationOptions

PreviewMode = Literal["outline", "filled", "errors", "hidden"]


@dataclass
class SessionSettings:
    """``events.<field>`` is emitted when a field changes. The options models are immutable, and replaced."""

    events: ClassVar[SignalGroupDescriptor] = SignalGroupDescriptor()

    image: Layer | None = None
    extra_channels: tuple[Layer, ...] = ()
    stack_mode: Literal["current", "planes", "volume"] = "current"
    area: Literal["full", "visible", "region"] = "full"
    downsample_factor: float | Literal["resolution"] | None = None
    resolution: float = 2.0
    """The pixel size in µm, if `downsample_factor` is "resolution"."""

    methods: str = "all"
    segmentation_options: SegmentationOptions = field(default_factory=SegmentationOptions)
    task: Task | None = None
    """None infers the task from the ground truth."""
    split_instances: bool = True
    models: tuple[str, ...] | None = None
    """None selects the default models of the task."""

    ground_truth: Layer | None = None
    extra_ground_truths: tuple[Layer, ...] = ()
    region: Layer | None = None
    ignored_region: Layer | None = None
    complete: bool = False
    label_options: LabelOptions = field(default_factory=LabelOptions)
    mode: ScoringMode = "foreground"
    ranking_metrics: str | None = None
    excluded_layers: tuple[Layer, ...] = ()

    preview_mode: PreviewMode = "outline"

    def get_value(self, path: str) -> Any:
        """Return the setting at `path`, such as "area" or "label_options.target"."""
        return attrgetter(path)(self)

    def set_value(self, path: str, value: Any) -> None:
        """Set the setting at `path`. An options model raises `InputError` for an invalid `value`."""
        name, _, option = path.partition(".")
        if not option:
            setattr(self, name, value)
        elif value != self.get_value(path):
            options = getattr(self, name)
            setattr(self, name, options.from_fields(**options.model_dump() | {option: value}))

    def reset_label_options(self, *names: str) -> None:
        for name in names:
            self.set_value(f"label_options.{name}", LabelOptions.model_fields[name].default)

    def get_segment_options(self) -> dict[str, Any]:
        """Return the options of `sj.segment` that differ from their defaults."""
        options = self.segmentation_options.model_dump(exclude_defaults=True)
        return options | ({"volume": True} if self.stack_mode == "volume" else {})

    def get_evaluation_options(self) -> EvaluationOptions:
        return EvaluationOptions(self.ranking_metrics, self.mode, self.task, self.split_instances)

    def get_candidate_options(self, task: Task | None) -> dict[str, Any]:
        """Return the options of `sj.read_labels` for the layers that are ranked or fused in `task`.

        The background value applies only to a layer that has no 0, such as an ilastik export.
        """
        kind = "classes" if task == "classes" else self.get_evaluation_options().scoring_mode
        if kind == "foreground":
            return {"fallback_background": self.label_options.background}
        return {"kind": kind}

    def get_label_options(self) -> dict[str, Any]:
        """Return the options of `sj.read_labels` for the ground truth, except ``fit``."""
        options = self.label_options.model_dump(exclude_defaults=True, exclude={"fit"})
        kind = "classes" if self.task == "classes" else self.get_evaluation_options().scoring_mode
        return ({} if kind == "foreground" else {"kind": kind}) | options
