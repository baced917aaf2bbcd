"""The public functions that segment an image, and the candidates that they run."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._utils.errors import InputError, MethodFailed
from .._utils.types import Array
from ..image.image import Image, as_image
from ..image.preprocessing import Preprocessing, preprocess_image
from ..image.scene import Scene
from ..options import ChannelAxis, ExecutionOptions, SegmentationOptions
from .registry import METHODS, select_methods
from .runner import StepResult, map_steps
from .segmenter import Segmenter
from .settings import MethodSettings, build_method_settings
from .step import FeatureCache

_THRESHOLD_KEYS = ("IMJ_OTSU", "IMJ_LI", "IMJ_MOM", "IMJ_RENYI")


def build_extra_candidates(
    image: Image, options: Mapping[str, Any], cache: FeatureCache | None = None
) -> dict[str, MethodSettings]:
    """Return thresholds to run beside the methods' defaults, named ``<key>_<variant>``.

    On stained tissue they use the haematoxylin channel, unless ``options`` set a channel. On another image
    without a smooth background they select the class that covers the border, unless ``options`` set the
    foreground. ``options`` are those of `segment`; parameters of other methods are ignored.
    """
    options = {name: value for name, value in options.items() if name in SegmentationOptions.model_fields}
    channel, has_polarity = options.get("channel"), options.get("foreground", "auto") != "auto"
    scene_type = Scene(image, channel).scene_type
    if scene_type == "stained" and channel is None:
        # The channel increases with the stain, whereas "dark" would refer to the picture.
        overrides = {"channel": "haematoxylin", "foreground": "bright"}
        steps = build_method_settings(_THRESHOLD_KEYS, options | overrides)
        return {f"{key}_haematoxylin": step for key, step in steps.items()}
    if scene_type == "sparse" or has_polarity:
        return {}
    candidates = {}
    for key, step in build_method_settings(_THRESHOLD_KEYS, options).items():
        with suppress(MethodFailed):
            polarity = (
                "dark" if Segmenter(image, cache).compute_split(step).auto_polarity == "bright" else "bright"
            )
            candidates[f"{key}_{polarity}"] = step.replace(foreground=polarity)
    return candidates


class MasksByMethod(dict[str, Array]):
    """Masks by method key.

    Attributes
    ----------
    failures
        The error message of each method that has no mask.
    foregrounds
        For each mask, whether its foreground is the "bright" or the "dark" class. "auto" for a plugin method
        whose labels are unchanged.
    """

    def __init__(self) -> None:
        super().__init__()
        self.failures: dict[str, str] = {}
        self.foregrounds: dict[str, str] = {}


def threshold(image: Any, method: str, *, channel_axis: ChannelAxis = "auto", **options: Any) -> float:
    """Return the threshold that ``method`` selects, in the image's own units.

    Values above it are the bright class. A stack gets one threshold for all its planes. ``options`` are
    those of `segment`. Raises `MethodFailed`, with the reason, if the method finds none.
    """
    settings = MethodSettings.from_options(method, **options)
    spec = settings.spec
    if spec.threshold_function is None:
        raise InputError(f"{method} is not a threshold method. Use segment to get its mask.")
    preprocessed = preprocess_image(as_image(image, channel_axis=channel_axis), settings.preprocessing)
    parameters = spec.resolve_parameters(settings.parameters, preprocessed.spatial_shape)
    return spec.threshold_function(preprocessed, **parameters)


def segment(image: Any, method: str, *, channel_axis: ChannelAxis = "auto", **options: Any) -> Array:
    """Return one method's foreground as a bool array, or raise `MethodFailed` with the reason.

    A plugin method for instances or classes returns its integer labels.

    Parameters
    ----------
    image
        An `Image` or any array. ``(Y, X, 3)`` and ``(Y, X, 4)`` are colour; other 3D arrays are stacks.
    method
        A key of `METHODS`.
    channel_axis
        The axis of the channels, or None if there are none.
    foreground
        "auto" (the class that covers most of the border is background), "bright" or "dark".
    cleanup
        "light" (the default) removes objects and fills holes of up to 4 pixels. "specimen" smooths the
        boundary, removes small objects and fills all holes. "none" is the default for plugin methods.
    channel
        A channel's name or number, a list of them, or for RGB also "grey", "haematoxylin", "eosin", "DAB",
        "saturation", "lightness", "green-red" or "blue-yellow".
    descratch, flatten, smooth
        Remove grinding scratches (True); flatten the background (True, or a radius in pixels); blur (σ).
    volume
        Segment a stack as one volume, if the method supports it, instead of plane by plane. A time axis is
        never part of a volume.
    **options
        Also the method's own parameters, listed in ``METHODS[method].parameters``.
    """
    settings = MethodSettings.from_options(method, **options)
    return settings.predict(as_image(image, channel_axis=channel_axis)).to_array()


def segment_all(
    image: Any,
    *,
    methods: str | Iterable[str] = "paper",
    parameters: Mapping[str, Mapping[str, Any]] | None = None,
    channel_axis: ChannelAxis = "auto",
    workers: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> MasksByMethod:
    """Run many methods on all cores. Return masks by key, with the error messages in ``.failures``.

    Parameters
    ----------
    methods
        Keys, families ("thresholds", "region-growing", "clustering", "graph", "plugins"), "paper" for all
        built-in methods that apply, or "all" for those, the plugin methods and extra thresholds:
        on stained tissue those of the haematoxylin channel, such as "IMJ_OTSU_haematoxylin", and on other
        images without a background those of the opposite polarity, such as "IMJ_OTSU_bright".
    parameters
        Options for single methods, such as ``{"KM_RGB": {"clusters": 3}}``.
    workers
        The number of threads; by default one per core. It does not change the masks.
    progress
        Called with the number of finished methods and their total.
    **options
        As for `segment`. A method's own parameter goes to every method that has it.
    """
    if workers is not None:
        workers = ExecutionOptions.from_fields(workers=workers).workers
    image, cache = as_image(image, channel_axis=channel_axis), FeatureCache()
    names = [methods] if isinstance(methods, str) else list(methods)
    steps = select_method_settings(image, names, options, parameters, cache)
    if "all" in names:
        steps |= build_extra_candidates(image, options, cache)

    def drop_split(result: StepResult) -> tuple[StepResult, str]:
        return replace(result, split=None), result.polarity

    masks = MasksByMethod()
    results = map_steps(image, steps, drop_split, cache=cache, workers=workers, progress=progress)
    for key, (result, polarity) in results.items():
        if result.labels is None:
            masks.failures[key] = result.failure or ""
        else:
            labels = result.labels.to_array()  # shared between equal thresholds
            masks[key], masks.foregrounds[key] = labels if key == result.name else labels.copy(), polarity
    return masks


def select_method_settings(
    image: Image,
    methods: str | Iterable[str],
    options: Mapping[str, Any],
    parameters: Mapping[str, Mapping[str, Any]] | None = None,
    cache: FeatureCache | None = None,
) -> dict[str, MethodSettings]:
    """Return the settings of the keys and groups in ``methods`` that apply to ``image``."""
    names = [methods] if isinstance(methods, str) else list(methods)
    keys = select_methods(names)
    if not keys:
        raise InputError("No method was chosen: no plugin method is registered.")
    if not all(METHODS[key].is_plugin for key in keys):  # a plugin method accepts any channels
        preprocessing = Preprocessing.from_fields(channel=options.get("channel"))
        keys = select_methods(names, is_color=Segmenter(image, cache).is_color(preprocessing))
    return build_method_settings(keys, options, parameters)
