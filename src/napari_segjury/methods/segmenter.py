"""A method's validated configuration, and running it on a plane, a volume or a stack."""

import math
from threading import RLock
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .._utils.errors import InputError, MethodFailed, make_unknown_name_error
from .._utils.parallel import Cancelled, map_parallel, raise_if_cancelled
from .._utils.types import Array, Mask, Shape
from ..image.components import label_components
from ..image.illumination import exclude_out_of_field
from ..image.image import Image
from ..image.label_image import LabelImage
from ..image.preprocessed_image import PreprocessedImage
from ..image.preprocessing import Preprocessing, preprocess_image
from ..options import CleanupMode, Polarity, SegmentationOptions
from .clustering.kmeans import ClusterCenters
from .plugins import format_exception
from .polarity import BinarySplitResult, is_background_class, is_bright_class
from .postprocessing import MAX_CLEANUP_SCALE, apply_cleanup
from .registry import METHODS, get_method_spec, get_plugin_failures
from .spec import SKIP_SURROUND_PARAMETER, MethodSpec, ParameterValue
from .stacks import get_independent_shape, stack_labels
from .step import FeatureCache, Step

_COMMON_OPTION_NAMES = ("foreground", "cleanup", "volume")
_PREPROCESSING_NAMES = tuple(Preprocessing.model_fields)

_CONTRAST_SAMPLE_STRIDE = 997

_LOCK_POLL_SECONDS = 0.05

# One lock for all plugins: two methods can share a model or a library that is not thread-safe.
_call_lock = RLock()


class MethodConfig(Step):
    """A registered method with its parameters, preprocessing and postprocessing."""

    kind: Literal["method"] = "method"
    method: str
    method_version: str | None = Field(default=None, exclude_if=lambda version: version is None)
    """The version of a plugin method. None for a built-in method."""
    parameters: dict[str, ParameterValue] = Field(default_factory=dict)
    preprocessing: Preprocessing = Field(default=Preprocessing(), alias="preparation")
    foreground: Polarity = "auto"
    cleanup: CleanupMode = "light"
    """The default for a plugin method is "none"."""
    cleanup_scale: float = Field(
        default=1.0, ge=1 / MAX_CLEANUP_SCALE, le=MAX_CLEANUP_SCALE, exclude_if=lambda scale: scale == 1
    )
    """The factor on the lengths of ``cleanup``."""
    volume: bool = False
    """Segment a stack as one volume, if the method supports it."""
    cluster_centers: ClusterCenters | None = Field(default=None, alias="centres")
    """Calibrated k-means centers, which replace fitting."""

    @model_validator(mode="before")
    @classmethod
    def _validate_against_spec(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "method" not in fields:
            return fields
        spec = _get_versioned_spec(fields["method"], fields.get("method_version"))
        if spec.is_plugin:
            fields = {"cleanup": "none"} | fields | {"method_version": spec.version}
        if fields.get("parameters") and isinstance(fields["parameters"], dict):
            fields = fields | {"parameters": spec.validate_parameters(fields["parameters"])}
        return fields

    @classmethod
    def from_options(cls, method: str, **options: Any) -> Self:
        """Build from the flat keyword options of `segment`."""
        preprocessing = {name: options.pop(name) for name in _PREPROCESSING_NAMES if name in options}
        common = {name: options.pop(name) for name in _COMMON_OPTION_NAMES if name in options}
        parameter_names = [parameter.name for parameter in get_method_spec(method).parameters]
        for name in options.keys() - parameter_names:
            raise make_unknown_name_error(
                f"{method} option", name, [*parameter_names, *SegmentationOptions.model_fields]
            )
        if preprocessing:
            common["preprocessing"] = Preprocessing.from_fields(**preprocessing)
        return cls.from_fields(method=method, parameters=options, **common)

    def to_options(self) -> dict[str, Any]:
        """Return the keyword options of `segment` that differ from their defaults."""
        defaults = self.from_fields(method=self.method)
        common = {
            name: getattr(self, name)
            for name in _COMMON_OPTION_NAMES
            if getattr(self, name) != getattr(defaults, name)
        }
        return self.preprocessing.model_dump(exclude_defaults=True) | common | self.parameters

    @property
    def spec(self) -> MethodSpec:
        """The method's declaration. The version is checked again, as unpickling does not validate."""
        if self.method_version is None:
            return METHODS[self.method]
        return _get_versioned_spec(self.method, self.method_version)

    def resolve_defaults(self, shape: Shape) -> Self:
        """Return the settings with every default stored explicitly for an image of this spatial ``shape``."""
        return self.replace(
            parameters=self.spec.resolve_parameters(self.parameters, shape),
            preprocessing=self.preprocessing.resolve_defaults(shape),
        )


def _get_versioned_spec(key: Any, version: Any) -> MethodSpec:
    """Return the spec of ``key``, which must have this ``version`` unless that is None."""
    if version is None:
        return get_method_spec(key)
    if not isinstance(key, str) or key not in METHODS:
        message = (
            f"The plugin method {key!r} (version {version}) is not registered in this process. Install the "
            "package that provides it, also on cluster workers, or call register_method first."
        )
        raise InputError(" ".join([message, *get_plugin_failures().values()]))
    spec = METHODS[key]
    if spec.version != version:
        raise InputError(
            f"The method {key!r} was saved with version {version}, but version {spec.version} is registered. "
            f"Install version {version}, or make the recipe again."
        )
    return spec


class Segmenter:
    """Runs built-in methods on ``image``, and shares the preprocessing through ``cache``. Thread-safe."""

    def __init__(self, image: Image, cache: FeatureCache | None = None) -> None:
        self.image = image
        self.cache = cache or FeatureCache()

    def get_preprocessed_image(
        self, preprocessing: Preprocessing, index: tuple[int, ...] = ()
    ) -> PreprocessedImage:
        """Return the whole preprocessed image, or its plane or volume at ``index``."""

        def preprocess_subimage() -> PreprocessedImage:
            return preprocess_image(self.image.get_subimage(index), preprocessing)

        if index and not self.cache.cache_planes:
            return preprocess_subimage()
        return self.cache.get_or_compute((preprocessing, index), preprocess_subimage)

    def is_color(self, preprocessing: Preprocessing) -> bool:
        """Return whether the preprocessed image is RGB. Raises `InputError` for an invalid channel."""
        first_plane_index = (0,) * (len(self.image.spatial_shape) - 2)
        return self.get_preprocessed_image(preprocessing, first_plane_index).is_color

    def compute_split(self, config: MethodConfig) -> BinarySplitResult:
        """Return the two classes, or raise `MethodFailed`.

        A plane or volume on which the method fails stays empty, unless the method fails on all of them.
        """
        shape, leading_shape = self.image.spatial_shape, self._get_leading_shape(config)
        if not leading_shape:
            return compute_binary_split(self.get_preprocessed_image(config.preprocessing), config)
        bright_mask, valid_mask = np.zeros(shape, bool), np.ones(shape, bool)
        auto_selects_bright = np.ones(leading_shape, bool)

        def split_subimage(index: tuple[int, ...]) -> MethodFailed | None:
            try:
                split = compute_binary_split(self.get_preprocessed_image(config.preprocessing, index), config)
            except MethodFailed as failure:
                valid_mask[index] = False
                return failure.with_traceback(None)
            bright_mask[index], auto_selects_bright[index] = split.bright_mask, split.auto_selects_bright
            if split.valid_mask is not None:
                valid_mask[index] = split.valid_mask
            return None

        failures = list(filter(None, map_parallel(split_subimage, np.ndindex(leading_shape))))
        if len(failures) == auto_selects_bright.size:
            raise failures[0]
        return BinarySplitResult(bright_mask, auto_selects_bright, None if valid_mask.all() else valid_mask)

    def compute_threshold(self, config: MethodConfig) -> float | None:
        """Return the threshold that ``config`` applies to the whole image, if there is a single one."""
        if (
            config.spec.threshold_function is None
            or config.cluster_centers
            or self._get_leading_shape(config)
        ):
            return None
        return _compute_threshold(self.get_preprocessed_image(config.preprocessing), config)

    def _get_leading_shape(self, config: MethodConfig) -> Shape:
        """Return the shape of the leading axes along which the method runs once per index."""
        if config.volume and config.spec.supports_3d:
            return get_independent_shape(self.image, as_volume=True)
        return self.image.spatial_shape[:-2]


def compute_binary_split(image: PreprocessedImage, config: MethodConfig) -> BinarySplitResult:
    """Run the method on one plane or volume, and determine the bright class and the automatic polarity."""
    spec = config.spec
    if not spec.supports_input(is_color=image.is_color):
        remedy = "Choose its _GRAY variant." if spec.input_kind == "colour" else "Choose a single channel."
        raise MethodFailed(f"{spec.key} needs a {spec.input_kind} image. {remedy}")
    if config.cluster_centers:
        return _build_split(image, config.cluster_centers.compute_bright_mask(image))
    if spec.threshold_function:
        threshold = _compute_threshold(image, config)
        is_float = image.gray.dtype.kind == "f"
        bright_mask = image.gray > (np.float64(threshold) if is_float else math.floor(threshold))
        if spec.in_paper:
            _require_two_classes(image, bright_mask)
        return _build_split(image, bright_mask, threshold)
    assert spec.split_function
    _require_contrast(image)
    parameters = spec.resolve_parameters(config.parameters, image.spatial_shape)
    if parameters.pop(SKIP_SURROUND_PARAMETER.name, False):
        image = _exclude_out_of_field(image)
    class_mask = spec.split_function(image, **parameters)
    _require_two_classes(image, class_mask)
    is_bright = is_bright_class(image, class_mask)
    bright_mask = class_mask if is_bright else ~class_mask
    if spec.returns_foreground:
        return BinarySplitResult(bright_mask, np.array(is_bright), image.valid_mask)
    return _build_split(image, bright_mask)


def _build_split(
    image: PreprocessedImage, bright_mask: Mask, threshold: float | None = None
) -> BinarySplitResult:
    auto_selects_bright = np.array(not is_background_class(image, bright_mask))
    return BinarySplitResult(bright_mask, auto_selects_bright, image.valid_mask, threshold)


def _compute_threshold(image: PreprocessedImage, config: MethodConfig) -> float:
    spec = config.spec

    def call_threshold_function() -> float:
        assert spec.threshold_function
        if spec.in_paper:
            _require_contrast(image)
        return spec.threshold_function(
            image, **spec.resolve_parameters(config.parameters, image.spatial_shape)
        )

    return image.get_or_compute((spec.key, *config.parameters.items()), call_threshold_function)


def _exclude_out_of_field(image: PreprocessedImage) -> PreprocessedImage:
    def restrict_image() -> PreprocessedImage | None:
        restricted = exclude_out_of_field(image)
        return None if restricted is image else restricted  # caching `image` would be a reference cycle

    return image.get_or_compute("in_field", restrict_image) or image


def _require_contrast(image: PreprocessedImage) -> None:
    def get_error_message() -> str:
        values = image.select_valid_values(image.pixels)
        if values.size == 0:
            return "The image has no finite pixel."
        if (values[::_CONTRAST_SAMPLE_STRIDE] == values[0]).all() and (values == values[0]).all():
            return "The image is flat: every pixel has the same value."
        return ""

    if message := image.get_or_compute("contrast_error", get_error_message):
        raise MethodFailed(message)


def _require_two_classes(image: PreprocessedImage, class_mask: Mask) -> None:
    values = image.select_valid_values(class_mask)
    if values.argmin() == values.argmax():  # both stop at the first pixel of their class
        raise MethodFailed("It put every pixel in one class.")


def run_plugin_method(image: Image, config: MethodConfig) -> LabelImage:
    """Return the labels of a plugin method, or raise `MethodFailed` if any call fails."""
    task = config.spec.output_task
    leading_shape = get_independent_shape(image, as_volume=config.volume)
    parts = (_label_subimage(image.get_subimage(index), config) for index in np.ndindex(leading_shape))
    return LabelImage.from_image(stack_labels(parts, leading_shape, task), task, image)


def _label_subimage(image: Image, config: MethodConfig) -> Array:
    spec, shape = config.spec, image.spatial_shape
    is_preprocessed = config.preprocessing != Preprocessing()
    pixels = preprocess_image(image, config.preprocessing).pixels if is_preprocessed else image.pixels
    pixels, valid_mask = _copy_finite_pixels(pixels, shape)
    volume_flag = {"is_volume": len(shape) == 3} if spec.takes_volume_flag else {}
    output = _call_function(spec, pixels, spec.resolve_parameters(config.parameters, shape) | volume_flag)
    labels = _postprocess_labels(_validate_labels(output, spec, shape), image, config)
    return labels if valid_mask is None else labels * valid_mask


def _copy_finite_pixels(pixels: Array, shape: Shape) -> tuple[Array, Mask | None]:
    """Return a copy with each channel's median at non-finite pixels, and the mask of the others or None."""
    pixels = pixels.copy()
    if pixels.dtype.kind != "f" or (is_finite := np.isfinite(pixels)).all():
        return pixels, None
    valid_mask = is_finite.reshape(*shape, -1).all(axis=-1)
    pixels[~valid_mask] = np.median(pixels[valid_mask], axis=0) if valid_mask.any() else 0
    return pixels, valid_mask


def _postprocess_labels(labels: Array, image: Image, config: MethodConfig) -> Array:
    spec = config.spec
    if spec.output_task == "binary" and config.foreground != "auto" and labels.any() and not labels.all():
        is_bright = is_bright_class(preprocess_image(image, config.preprocessing), labels)
        labels = labels if is_bright == (config.foreground == "bright") else ~labels
    if config.cleanup == "none":
        return labels
    mask = apply_cleanup(labels != 0, config.cleanup, config.cleanup_scale)
    return mask if spec.output_task == "binary" else labels * mask


def _call_function(spec: MethodSpec, pixels: Array, parameters: dict[str, Any]) -> Array:
    assert spec.label_function
    raise_if_cancelled()
    while not _call_lock.acquire(timeout=_LOCK_POLL_SECONDS):
        raise_if_cancelled()
    try:
        # A copy, because the function may reuse its output buffer in the next call.
        return np.array(spec.label_function(pixels, **parameters), order="C")
    except Cancelled, MethodFailed:
        raise
    except (Exception, SystemExit) as error:
        raise MethodFailed(f"{spec.key} raised {format_exception(error)}") from error
    finally:
        _call_lock.release()


def _validate_labels(labels: Array, spec: MethodSpec, shape: Shape) -> Array:
    """Return ``labels`` as bool for a binary method, and otherwise as integers in native byte order."""
    if labels.dtype.kind not in "bui":
        raise MethodFailed(
            f"{spec.key} returned {labels.dtype} values. It must return bool or integer labels."
        )
    if labels.shape != shape:
        raise MethodFailed(
            f"{spec.key} returned labels of shape {labels.shape} for an image of shape {shape}."
        )
    if labels.dtype.kind == "i" and labels.min() < 0:
        raise MethodFailed(
            f"{spec.key} returned the negative label {labels.min()}. The background must be 0."
        )
    if spec.output_task == "binary":
        return labels != 0
    if labels.dtype == bool:
        return label_components(labels)[0] if spec.output_task == "instances" else labels.astype(np.uint8)
    return labels.astype(labels.dtype.newbyteorder("="), copy=False)
