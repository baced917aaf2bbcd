"""The declaration of every user option, shared by the API, the command line and the forms.

A field's alias, or else its name, is its keyword in the API. This module imports no numpy, so that the
command line can print its help without it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from ._utils.errors import InputError, make_unknown_name_error
from ._utils.frozen_model import FrozenModel

Task = Literal["binary", "instances", "classes"]
Polarity = Literal["auto", "bright", "dark"]
CleanupMode = Literal["light", "specimen", "none"]
LabelKind = Literal["binary", "instances", "classes", "regions"]
ObjectKind = Literal["instances", "classes"]
FitMode = Literal["crop", "resize"]
ScoringMode = Literal["foreground", "regions", "classes"]
FusionMethod = Literal["majority", "staple"]
FusionModeOption = Literal["auto", "foreground", "classes", "objects"]
StackAxis = Literal["Z", "T"]
ChannelAxis = int | Literal["auto"] | None
Channel = int | str | tuple[int | str, ...] | None
"""None selects the image unchanged. "grey" and "colour" convert between grayscale and RGB."""
ClassKey = int | str
"""A stored value, a color ("red", "#ff0000") or a class name."""

MIN_FLATTEN_RADIUS = 2
MAX_FLATTEN_RADIUS = 100_000
_BOUND_TEXTS = {"gt": "above", "ge": "at least", "le": "at most"}


@dataclass(frozen=True)
class Choice:
    """One value of an option, with the label and the tooltip that a form shows for it."""

    value: Any
    label: str
    description: str = ""


@dataclass(frozen=True)
class OptionSpec:
    """What a front end needs to build the flag or the control of one option.

    Attributes
    ----------
    name
        The keyword in the API, and the ``parameter`` of an `InputError` about this option.
    value_type
        The type of one value that a user enters: bool, int, float or str.
    is_multiple
        Whether the option accepts several values.
    is_optional
        Whether the option accepts None.
    bounds
        Numeric limits, under the keys "gt", "ge" and "le".
    choices
        The labelled values. They are the only valid ones if `has_fixed_choices`, and otherwise suggestions.
    flags
        The command-line flags, the main one first.
    placeholder
        The text that a form shows while the value is None.
    """

    name: str
    title: str
    description: str
    default: Any
    value_type: type
    is_multiple: bool
    is_optional: bool
    bounds: Mapping[str, float]
    choices: tuple[Choice, ...]
    has_fixed_choices: bool
    flags: tuple[str, ...]
    metavar: str | None
    unit: str
    placeholder: str


@dataclass(frozen=True)
class _Presentation:
    """The attributes of an `OptionSpec` for which a pydantic field has none."""

    choices: tuple[Choice, ...] = ()
    flags: tuple[str, ...] = ()
    metavar: str | None = None
    unit: str = ""
    placeholder: str = ""
    constraints: Mapping[str, Any] = field(default_factory=dict)


def _declare_option(default: Any, title: str, description: str, **attributes: Any) -> Any:
    """Return a pydantic field. ``attributes`` are those of `_Presentation`, ``alias`` and numeric bounds."""
    constraints = {name: attributes.pop(name) for name in ("alias", *_BOUND_TEXTS) if name in attributes}
    info = Field(default, title=title, description=description, **constraints)
    info.metadata.append(_Presentation(constraints=constraints, **attributes))
    return info


def _build_option_spec(name: str, info: FieldInfo, presentation: _Presentation) -> OptionSpec:
    members = get_args(info.annotation) if isinstance(info.annotation, UnionType) else (info.annotation,)
    value_members = [member for member in members if member is not NoneType]
    name = info.alias or name
    return OptionSpec(
        name=name,
        title=info.title or name,
        description=info.description or "",
        default=info.default,
        value_type=_infer_value_type(value_members),
        is_multiple=any(get_origin(member) is tuple for member in members),
        is_optional=NoneType in members or Any in members,
        bounds={key: limit for key, limit in presentation.constraints.items() if key in _BOUND_TEXTS},
        choices=presentation.choices,
        has_fixed_choices=all(get_origin(member) is Literal for member in value_members),
        flags=presentation.flags or (f"--{name.replace('_', '-')}",),
        metavar=presentation.metavar,
        unit=presentation.unit,
        placeholder=presentation.placeholder,
    )


def _infer_value_type(members: list[Any]) -> type:
    if bool in members or StrictBool in members:
        return bool
    return next((number for number in (float, int) if number in members and str not in members), str)


@cache
def get_option_specs(model: type[BaseModel]) -> Mapping[str, OptionSpec]:
    """Return the options that ``model`` declares, by API name. Fields that users do not set are omitted."""
    specs = (
        _build_option_spec(name, info, item)
        for name, info in model.model_fields.items()
        for item in info.metadata
        if isinstance(item, _Presentation)
    )
    return {spec.name: spec for spec in specs}


def parse_channel(texts: Iterable[str]) -> Channel:
    """Return the ``channel`` option for the channel names or indices in ``texts``."""
    channels = tuple(int(text) if text.isdecimal() else text for text in map(str.strip, texts) if text)
    return channels[0] if len(channels) == 1 else channels or None


class OptionsModel(FrozenModel):
    """The base of the options models. An invalid value raises an `InputError` that names its option."""

    model_config = ConfigDict(defer_build=True)

    @classmethod
    def select_fields(cls, options: Mapping[str, Any] | BaseModel) -> Self:
        """Build from the entries of ``options`` that this model declares, ignoring the others and None."""
        values = options.model_dump() if isinstance(options, BaseModel) else options
        names = get_option_specs(cls).keys() & values.keys()
        return cls.from_fields(**{name: values[name] for name in names if values[name] is not None})

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_option(cls, value: Any, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        field_name = str(info.field_name)
        spec = get_option_specs(cls).get(cls.model_fields[field_name].alias or field_name)
        if spec is None or cls.model_fields[field_name].annotation is Any:
            return handler(value)
        if hasattr(value, "tolist"):  # a numpy scalar or array, or a pandas index
            value = value.tolist()
        elif spec.is_multiple and isinstance(value, Iterable) and not isinstance(value, str):
            value = tuple(value)
        try:
            return handler(value)
        except ValidationError as error:
            if spec.has_fixed_choices:
                names = [choice.value for choice in spec.choices if choice.value is not None]
                raise make_unknown_name_error(spec.name, value, names) from None
            if spec.bounds:
                limits = " and ".join(f"{_BOUND_TEXTS[key]} {limit:g}" for key, limit in spec.bounds.items())
                raise InputError(f"{spec.title} must be {limits}, not {value!r}.", spec.name) from None
            reason = error.errors()[0]["msg"].partition(", unable to")[0]
            raise InputError(f"{spec.title}: {reason}, not {value!r}.", spec.name) from None


_POLARITY_CHOICES = (
    Choice("auto", "automatic", "The class that holds most of the image border is the background."),
    Choice("bright", "bright objects"),
    Choice("dark", "dark objects"),
)


class PreprocessingOptions(OptionsModel):
    """The operations before a method, in the order in which they run."""

    channel: Channel = _declare_option(
        None,
        "Channel",
        "A channel's name or number (from 0), several of them, or a stain such as haematoxylin.",
        metavar="NAME",
        placeholder="unchanged",
    )
    descratch: bool = _declare_option(
        False, "Remove scratches", "Suppress parallel grinding scratches first."
    )
    flatten: StrictBool | float = _declare_option(
        False, "Flatten background", "Correct uneven illumination first."
    )
    """A number is the width in pixels of the widest object to keep."""
    smooth: float = _declare_option(
        0.0, "Smoothing", "Gaussian blur: σ in pixels, 0 for none.", ge=0, le=100, metavar="SIGMA", unit="px"
    )

    @model_validator(mode="after")
    def _validate_flatten_radius(self) -> Self:
        radius = self.flatten
        if radius is not True and radius and not MIN_FLATTEN_RADIUS <= radius <= MAX_FLATTEN_RADIUS:
            raise InputError(
                f"flatten must be true, false or a radius from {MIN_FLATTEN_RADIUS} to "
                f"{MAX_FLATTEN_RADIUS:,}, not {radius:g}."
            )
        return self


class SegmentationOptions(PreprocessingOptions):
    """The options of `segment` that every method has."""

    foreground: Polarity = _declare_option(
        "auto",
        "Foreground",
        "Whether objects are brighter or darker than the background.",
        choices=_POLARITY_CHOICES,
    )
    cleanup: CleanupMode = _declare_option(
        "light",
        "Clean-up",
        "The postprocessing of each mask.",
        choices=(
            Choice("light", "light", "Remove objects and fill holes of up to 4 pixels."),
            Choice(
                "specimen",
                "specimen",
                "For one large specimen: smooth the boundary, remove small objects and fill every hole.",
            ),
            Choice("none", "none", "Keep the method's mask unchanged."),
        ),
    )
    volume: bool = _declare_option(
        False, "Segment stacks as volumes", "Segment a stack as one volume, not plane by plane."
    )


class LabelOptions(OptionsModel):
    """How to interpret the stored values of a mask: the options of `read_labels`."""

    kind: Literal[LabelKind, "probability"] | None = _declare_option(
        None,
        "Values are",
        "What the stored values represent. By default it is inferred.",
        choices=(
            Choice(None, "automatic"),
            Choice("binary", "foreground and background"),
            Choice("instances", "objects"),
            Choice("classes", "classes"),
            Choice("regions", "regions"),
            Choice("probability", "probabilities"),
        ),
    )
    background: ClassKey | None = _declare_option(
        None,
        "Background value",
        "The value or colour of the background, if not 0 or black.",
        metavar="VALUE",
        placeholder="0 or black",
    )
    cutoff: float | None = _declare_option(
        None,
        "Cut-off",
        "For a probability map: values from this one up are foreground.",
        metavar="LEVEL",
        placeholder="none",
    )
    target: ClassKey | tuple[ClassKey, ...] | None = _declare_option(
        None,
        "Target class",
        "The value, colour or class that is foreground.",
        metavar="CLASS",
        placeholder="all",
    )
    ignore: ClassKey | tuple[ClassKey, ...] | None = _declare_option(
        None,
        "Class to ignore",
        "The value, colour or class of areas to exclude from the scores.",
        metavar="CLASS",
        placeholder="none",
    )
    region_class: ClassKey | tuple[ClassKey, ...] | None = _declare_option(
        None,
        "Region class",
        "The class of the polygons that enclose the annotated region.",
        metavar="CLASS",
        placeholder="none",
    )
    fit: FitMode | None = _declare_option(
        None,
        "If sizes differ",
        "How to adapt a mask whose shape differs from its image's.",
        choices=(
            Choice(None, "refuse"),
            Choice("crop", "crop the mask"),
            Choice("resize", "resize the mask"),
        ),
    )
    fallback_background: ClassKey | None = None
    """The background of a raster mask that has no 0. `resolve_shared_background` sets it."""


class ScoringOptions(OptionsModel):
    """How to score labels against a ground truth: the options of `compare`."""

    metrics: str | tuple[str, ...] | None = _declare_option(
        None,
        "Metrics",
        "A key from `segjury indices`, or a group: jury, overlap, partition, boundary, objects, all.",
        alias="indices",
        flags=("--index", "--indices", "-i"),
        metavar="KEY",
    )
    spacing: float | tuple[float, ...] | None = _declare_option(
        None,
        "Pixel size",
        "One size, Y,X or Z,Y,X. By default that of the files.",
        flags=("--pixel-size", "--spacing"),
        metavar="µM",
        unit="µm",
    )
    mode: ScoringMode = _declare_option(
        "foreground",
        "Compare as",
        "Score the non-zero pixels, the partition, or each class.",
        choices=(
            Choice("foreground", "foreground and background", "Every non-zero label is foreground."),
            Choice("regions", "regions", "The labels partition the image, and none is background."),
            Choice("classes", "classes", "Each label is a class. The table shows the mean over the classes."),
        ),
    )
    background: int | None = _declare_option(None, "Background value", "The background's label, if not 0.")
    target: int | tuple[int, ...] | None = _declare_option(
        None, "Target class", "The labels of the ground truth that are foreground."
    )
    band: float | None = _declare_option(
        None, "Boundary band", "The band width of BHD. By default 5 pixels.", ge=0, metavar="DISTANCE"
    )
    tolerance: float | None = _declare_option(
        None,
        "Boundary tolerance",
        "The tolerance of SURFACE_DICE. By default 2 pixels.",
        ge=0,
        metavar="DISTANCE",
    )
    iou: float = _declare_option(
        0.5, "Object IoU", "The IoU from which two objects match.", gt=0, le=1, metavar="FRACTION"
    )
    kind: ObjectKind | None = _declare_option(
        None,
        "Labels are",
        "Whether each label is one object, or a class whose connected components are the objects.",
        choices=(Choice(None, "automatic"), Choice("instances", "objects"), Choice("classes", "classes")),
    )


class FusionOptions(OptionsModel):
    """How to combine masks: the options of `fuse`."""

    method: FusionMethod = _declare_option(
        "majority",
        "Fusion method",
        "Count the votes, or weight each mask by its estimated reliability.",
        choices=(Choice("majority", "majority vote"), Choice("staple", "STAPLE")),
    )
    mode: FusionModeOption = _declare_option(
        "auto",
        "Vote on",
        "What the masks vote on.",
        choices=(
            Choice("auto", "automatic"),
            Choice("foreground", "foreground"),
            Choice("classes", "classes"),
            Choice("objects", "objects"),
        ),
    )


class ExecutionOptions(OptionsModel):
    """Where the work runs. These options do not change results."""

    workers: int | None = _declare_option(
        None, "Threads", "The number of threads. By default one per core.", ge=1, metavar="N"
    )
    scheduler: str | None = _declare_option(
        None,
        "Scheduler",
        "Run on this dask.distributed cluster, which must see the same files.",
        metavar="ADDRESS",
    )


class StudyOptions(ExecutionOptions, LabelOptions, SegmentationOptions):
    """The options of `study`, without its inputs, ``cache`` and ``progress``."""

    descratch: bool | None = _declare_option(  # type: ignore[assignment]
        None,
        "Remove scratches",
        "Remove scratches for all methods, or for none. By default for those that it improves.",
        choices=(Choice(None, "where it helps"), Choice(True, "always"), Choice(False, "never")),
    )
    foreground: Polarity | None = _declare_option(  # type: ignore[assignment]
        None,
        "Foreground",
        "One polarity for all methods. By default it is fitted per method.",
        choices=(Choice(None, "fitted per method"), *_POLARITY_CHOICES),
    )
    task: Task | None = _declare_option(
        None,
        "Task",
        "What to segment. By default binary, or instances if an object metric ranks the methods.",
        choices=(
            Choice("binary", "foreground", "One mask of foreground and background."),
            Choice("instances", "objects", "For counting. Each object gets its own label."),
            Choice("classes", "classes", "Each pixel gets a class. Scores are the mean over the classes."),
        ),
    )
    methods: str | tuple[str, ...] | None = _declare_option(
        None,
        "Methods",
        "A key, a family, 'paper', 'trained', or 'offline' (all that need no download). By default all.",
        flags=("--method", "-m"),
        metavar="KEY",
        choices=(
            Choice(None, "All methods and models", "The most accurate. Downloads a model the first time."),
            Choice("offline", "All that need no download"),
            Choice("paper", "Beneš & Zitová (2015)", "Nothing is trained."),
            Choice("thresholds", "Thresholds only", "The quickest."),
        ),
    )
    ranking_metrics: str | tuple[str, ...] | None = _declare_option(
        None,
        "Rank by",
        "A ranking metric, or 'objects' for the object metrics. By default those of the task.",
        alias="jury",
        metavar="KEY",
        choices=(
            Choice(None, "the task's metrics"),
            Choice("jury", "pixels and boundaries", "The ten metrics of Beneš & Zitová (2015)."),
            Choice("objects", "objects", "For counting: whether each object is detected."),
        ),
    )
    match: str | None = _declare_option(
        None,
        "Pair by",
        r"A regular expression that captures what image and mask names share, such as ([A-H]\d\d)_",
        metavar="REGEX",
    )
    groups: Any = _declare_option(
        None,
        "Group by",
        r"A regular expression that captures the animal or slide in a name, such as (mouse\d+). "
        "Each group is held out as a unit.",
        metavar="REGEX",
    )
    """The API also accepts one label per image, or a mapping from image names to labels."""
    complete: bool = _declare_option(
        False, "Slides are fully annotated", "Each slide is annotated everywhere, so it needs no region."
    )
    resolution: float | None = _declare_option(
        None,
        "Slide resolution",
        "The µm per pixel at which to read slides.",
        gt=0,
        metavar="MICRONS",
        unit="µm per pixel",
        placeholder="automatic",
    )
    good: float = _declare_option(
        0.9,
        "Good above",
        "A result with a higher Dice, or object F1 for instances, counts as good.",
        ge=0,
        le=1,
        metavar="DICE",
    )
    bad: float = _declare_option(
        0.5,
        "Bad below",
        "A result with a lower Dice, or object F1 for instances, counts as bad.",
        ge=0,
        le=1,
        metavar="DICE",
    )
    channel_axis: ChannelAxis = "auto"

    @model_validator(mode="after")
    def _validate_dice_levels(self) -> Self:
        if self.bad > self.good:
            raise InputError(
                f"good and bad are Dice levels with 0 ≤ bad ≤ good ≤ 1, not {self.good} and {self.bad}."
            )
        return self


class ApplyOptions(ExecutionOptions):
    """The options of `apply_recipe`."""

    formats: tuple[str, ...] = _declare_option(
        (),
        "Also write",
        "Also write each mask in this format; geojson is for QuPath, and roi is a zip for ImageJ.",
        flags=("--format",),
        choices=(Choice("png", "PNG"), Choice("geojson", "QuPath GeoJSON"), Choice("roi", "ImageJ ROIs")),
    )
    stack_axis: StackAxis | None = _declare_option(
        None,
        "Stack axis",
        "The type of a stack axis that the file does not declare. By default the recipe's.",
        choices=(
            Choice("Z", "depth", "Objects extend across planes, and are counted once."),
            Choice("T", "time", "Objects are counted in each plane, and the counts are added."),
        ),
    )
    overwrite: bool = _declare_option(False, "Overwrite", "Replace earlier results.")

    @field_validator("stack_axis", mode="before")
    @classmethod
    def _capitalize_stack_axis(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value
