"""A registered method with its settings, as a step of the API, the docks, studies and recipes."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

from .._utils.errors import InputError
from .._utils.types import Shape
from ..image.image import Image
from ..image.label_image import LabelImage
from ..options import MAX_FLATTEN_RADIUS, MIN_FLATTEN_RADIUS, Channel, Polarity, Task
from .calibration import calibrate_config, can_calibrate, plan_method_tiling, plan_plugin_tiling
from .polarity import BinarySplitResult
from .postprocessing import MAX_CLEANUP_SCALE
from .registry import METHODS
from .segmenter import MethodConfig, Segmenter, run_plugin_method
from .spec import format_parameter_value
from .step import FeatureCache, IntensityDependence, TileSampler, TilingPlan

_MAX_SMOOTHING_SIGMA = 100.0


class MethodSettings(MethodConfig):
    """A built-in or plugin method with its parameters, preprocessing and postprocessing."""

    @property
    def task(self) -> Task:
        return self.spec.output_task

    @property
    def display_name(self) -> str:
        return self.method

    @property
    def channel(self) -> Channel:
        return self.preprocessing.channel

    @property
    def polarity(self) -> Polarity:
        return self.foreground

    @property
    def as_volume(self) -> bool:
        return self.volume

    @property
    def needs_splitting(self) -> bool:
        return not self.spec.is_plugin

    @property
    def seconds_per_megapixel(self) -> float:
        return self.spec.seconds_per_megapixel

    @property
    def format_version(self) -> int:
        return 2 if self.spec.is_plugin or self.cleanup_scale != 1 else 1

    @property
    def intensity_dependence(self) -> IntensityDependence:
        if self.method == "FIXED" or self.cluster_centers:
            return "absolute"
        return "none" if self.can_calibrate else "relative"

    @property
    def can_calibrate(self) -> bool:
        return can_calibrate(self)

    def predict(self, image: Image, cache: FeatureCache | None = None) -> LabelImage:
        return self.predict_with_split(image, cache)[0]

    def predict_with_split(
        self, image: Image, cache: FeatureCache | None = None
    ) -> tuple[LabelImage, BinarySplitResult | None]:
        if self.spec.is_plugin:
            return run_plugin_method(image, self), None
        split = Segmenter(image, cache or FeatureCache(cache_planes=False)).compute_split(self)
        mask = split.compute_mask(self.foreground, self.cleanup, self.cleanup_scale)
        return LabelImage.from_image(mask, "binary", image), split

    def get_result_key(self, image: Image, cache: FeatureCache) -> Hashable | None:
        threshold = Segmenter(image, cache).compute_threshold(self)
        if threshold is None:
            return None
        # Only the thresholds of the paper fail on a single class.
        return (
            threshold,
            self.preprocessing,
            self.foreground,
            (self.cleanup, self.cleanup_scale),
            self.spec.in_paper,
        )

    def calibrate(self, images: Sequence[Image]) -> Self:
        return calibrate_config(self, images)

    def plan_tiling(self, samples: TileSampler) -> TilingPlan | None:
        plan_tiling = plan_plugin_tiling if self.spec.is_plugin else plan_method_tiling
        return plan_tiling(self.resolve_defaults(samples.spatial_shape), samples)

    def adapt_to_channels(self, image: Image) -> Self:
        if self.channel is not None or self.spec.supports_input(is_color=image.is_rgb):
            return self
        return self.replace(preprocessing=self.preprocessing.replace(channel=self.spec.input_kind))

    def rescale(self, factor: float) -> Self:
        parameters = dict(self.parameters)
        for parameter in self.spec.parameters:
            value = parameters.get(parameter.name, parameter.default)
            if parameter.unit and not callable(value):  # a callable default follows the image's shape
                parameters[parameter.name] = parameter.rescale_value(value, factor)
        radius = self.preprocessing.flatten
        if not isinstance(radius, bool):
            radius = float(min(max(radius * factor, MIN_FLATTEN_RADIUS), MAX_FLATTEN_RADIUS))
        sigma = min(self.preprocessing.smooth * factor, _MAX_SMOOTHING_SIGMA)
        return self.replace(
            parameters=parameters, preprocessing=self.preprocessing.replace(smooth=sigma, flatten=radius)
        )

    def rescale_cleanup(self, factor: float) -> Self:
        if self.cleanup == "none":
            return self
        scale = min(max(self.cleanup_scale * factor, 1 / MAX_CLEANUP_SCALE), MAX_CLEANUP_SCALE)
        return self.replace(cleanup_scale=scale)

    def resolve_shared_defaults(self, shapes: Collection[Shape]) -> Self:
        first, *others = (self.resolve_defaults(shape) for shape in shapes)
        parameters = {
            name: value
            for name, value in first.parameters.items()
            if all(other.parameters[name] == value for other in others)
        }
        is_shared = all(other.preprocessing == first.preprocessing for other in others)
        return self.replace(parameters=parameters, preprocessing=(first if is_shared else self).preprocessing)

    def describe(self) -> str:
        preprocessing = self.preprocessing
        channel = ", ".join(map(str, self.channel)) if isinstance(self.channel, tuple) else self.channel
        details = {
            f"version {self.method_version}": self.method_version,
            f"channel {channel}": channel is not None,
            "scratches removed": preprocessing.descratch,
            "background flattened": preprocessing.flatten,
            f"smoothed by σ {preprocessing.smooth:g} px": preprocessing.smooth,
            **{f"{name} {format_parameter_value(value)}": True for name, value in self.parameters.items()},
            "fixed centres": self.cluster_centers,
            "as a volume": self.volume,
            f"{self.foreground} foreground": self.foreground != "auto",
            f"{self.cleanup} clean-up": self.cleanup != "none",
        }
        texts = [text for text, applies in details.items() if applies]
        return ", ".join([f"{self.spec.title} ({self.method})", *texts])


def build_method_settings(
    keys: Iterable[str], options: Mapping[str, Any], parameters: Mapping[str, Mapping[str, Any]] | None = None
) -> dict[str, MethodSettings]:
    """Return the settings of each of ``keys``: the common ``options``, overridden by ``parameters[key]``.

    An option that is a parameter of some of the methods goes only to those.
    """
    parameters = parameters or {}
    names_by_key = {key: {parameter.name for parameter in METHODS[key].parameters} for key in keys}
    for key in parameters.keys() - names_by_key.keys():
        raise InputError(f"There are parameters for {key!r}, which is not among the methods to run.")
    all_names = set().union(*names_by_key.values())
    settings = {}
    for key, own_names in names_by_key.items():
        common = {name: value for name, value in options.items() if name not in all_names - own_names}
        settings[key] = MethodSettings.from_options(key, **{**common, **parameters.get(key, {})})
    return settings
