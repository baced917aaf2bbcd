"""What a recipe records about its images, so that it can check every new image against them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from types import EllipsisType
from typing import NamedTuple, Self

import cv2
import numpy as np
from pydantic import Field

from .._utils.errors import InputError
from .._utils.frozen_model import FrozenModel
from .._utils.types import Array, Mask, Shape
from ..image.illumination import detect_rotated_field, detect_unpadded_field
from ..image.image import RGB, Image
from ..image.label_image import LabelImage
from ..image.label_runs import find_constant_runs
from ..image.preprocessed_image import PreprocessedImage
from ..image.preprocessing import list_channel_choices, select_channel
from ..options import Channel
from .channels import ChannelNames
from .image_statistics import ImageStatistics, compute_image_statistics, get_sample_indices
from .intensity import IntensityProfile, IntensityReference
from .signal_detection import Signal, SignalMeasurement, SignalReference, choose_bin_size, measure_signals
from .tasks import MAX_DIAMETER, InstanceSplitting, measure_diameters

PlaneWindow = tuple[EllipsisType, slice, slice]
ChannelKey = int | str
"""The index of a stored channel, or the name of a channel that is computed from RGB."""

_MIN_BAND_TEST_SIZE = 768
_BAND_COVERAGE_FACTOR = 1.4
_MAX_MEASURED_PLANES = 4
_MAX_INFORMATIVE_CHANNELS = 3
_MIN_SEPARATION_FRACTION = 0.5  # of the best channel's
_MIN_CLASS_SAMPLE_COUNT = 100
_MAX_FRAME_FRACTION = 0.1
_MAX_PADDING_FRACTION = 0.95
_MIN_PADDING_RUN_LENGTH = 32
_MIN_PADDED_BORDER_FRACTION = 0.1
_MAX_PADDED_OBJECT_FRACTION = 0.9  # of the field; beyond it, the "padding" is the background of one object


class _ChannelMeasurement(NamedTuple):
    """``is_informative`` is whether the channel is among those that separate the classes best."""

    channel: ChannelKey
    is_informative: bool
    signal: SignalMeasurement


@dataclass(frozen=True, eq=False)
class ImageProfile:
    """Everything that a recipe needs from one image and its labels. Small, and independent of the step.

    Attributes
    ----------
    is_ground_truth
        Whether the labels are a ground truth, and not the output of a step.
    has_empty_planes
        Whether any plane has no foreground.
    kept_padding
        The fraction of padding that the step must see, because the labels were made or scored with it.
    object_diameters
        The diameter of each object in pixels. Predicted objects that touch are split if ``with_objects``.
    """

    spatial_shape: Shape
    channels: ChannelNames
    pixel_size: float | None
    statistics: ImageStatistics
    intensity: IntensityProfile | None
    measurements: tuple[_ChannelMeasurement, ...]
    is_ground_truth: bool
    has_empty_planes: bool
    has_background: bool
    kept_padding: float
    object_diameters: Array

    @classmethod
    def from_image(
        cls,
        image: Image,
        labels: LabelImage,
        *,
        is_ground_truth: bool = True,
        channel: Channel = None,
        as_volume: bool = False,
        with_objects: bool = True,
    ) -> Self:
        """Measure ``image`` and its ``labels``. ``channel`` is the one that steps will segment."""
        region = labels.region
        foreground = labels.foreground if region is None else labels.foreground & region
        annotated = foreground if region is None else foreground[region]
        plane_indices = list(np.ndindex(image.spatial_shape[:-2]))
        filled_indices = [index for index in plane_indices if foreground[index].any()]
        unpadded, window, kept_padding = _remove_wide_padding(image, foreground)
        requested_keys = resolve_channel_keys(channel, image.channels)
        measurements = [
            measurement
            for index in _choose_planes(image, filled_indices)
            for measurement in _measure_plane(
                unpadded.get_subimage(index),
                foreground[window][index],
                None if region is None else region[window][index],
                requested_keys,
            )
        ]
        if with_objects and not is_ground_truth:
            labels = InstanceSplitting().label_instances(labels, as_volume=as_volume)
        return cls(
            spatial_shape=image.spatial_shape,
            channels=image.channels,
            pixel_size=get_pixel_size(image),
            statistics=compute_image_statistics(image, annotated if is_ground_truth else None),
            intensity=IntensityProfile.from_image(unpadded, image.dtype.name),
            measurements=tuple(measurements),
            is_ground_truth=is_ground_truth,
            has_empty_planes=len(filled_indices) < len(plane_indices),
            has_background=not annotated.all(),
            kept_padding=kept_padding,
            object_diameters=measure_diameters(labels, as_volume=as_volume),
        )


class ImageReference(FrozenModel):
    """The properties of a recipe's images that its checks need.

    Attributes
    ----------
    signals
        The objects in each channel that shows them. If there is none, no plane counts as empty.
    kept_padding
        Padding that covers at most this fraction of an image is not excluded. The images have such a frame,
        or at 1 a background that looks like padding.
    min_diameter
        Components of a binary mask that are smaller than a disc this many pixels wide are not counted.
    """

    signals: tuple[SignalReference, ...] = Field(default=(), max_length=256)
    intensity: IntensityReference | None = None
    kept_padding: float = Field(default=0.0, ge=0, le=1)
    min_diameter: float = Field(default=0.0, ge=0, le=MAX_DIAMETER)

    @classmethod
    def from_profiles(cls, profiles: Sequence[ImageProfile], channel: Channel = None) -> Self:
        """Return the reference for a step that segments ``channel`` of the images of ``profiles``."""
        channels = max((profile.channels for profile in profiles), key=len)
        intensities = [profile.intensity for profile in profiles if profile.intensity]
        has_background = any(profile.has_background for profile in profiles)
        return cls(
            signals=_merge_signals(profiles, resolve_channel_keys(channel, channels))
            if has_background
            else (),
            intensity=IntensityReference.from_profiles(intensities, is_rgb=channels == RGB)
            if intensities
            else None,
            kept_padding=max(profile.kept_padding for profile in profiles),
            min_diameter=derive_splitting(profiles).min_diameter,
        )

    def rescale(self, factor: float) -> Self:
        """Return the reference for images in which objects are ``factor`` times as many pixels wide."""
        return self.replace(
            signals=[signal.replace(radius=signal.radius * factor) for signal in self.signals],
            min_diameter=min(self.min_diameter * factor, MAX_DIAMETER),
        )

    def detect_field(self, image: Image) -> Mask | None:
        """Return the pixels of all planes that are not padding, or None if no padding is to be excluded."""
        field = None
        for index in np.ndindex(image.spatial_shape[:-2]) if self.kept_padding < 1 else ():
            if (plane_field := detect_plane_field(image.get_subimage(index))) is not None:
                field = np.ones(image.spatial_shape, bool) if field is None else field
                field[index] = plane_field
        return None if field is None or _compute_padding_fraction(field) <= self.kept_padding else field

    def select_calibration_images(self, images: Sequence[Image]) -> list[Image]:
        """Return those ``images`` that are not empty, without padding. Raise `InputError` if all are."""
        unpadded = [
            image if (field := self.detect_field(image)) is None else crop_to_field(image, field)[0]
            for image in images
        ]
        if selected := [image for image in unpadded if not self.find_empty_planes(image).all()]:
            return selected
        raise InputError("The images to freeze on show only noise. Freeze on an image that has objects.")

    def detect_signal(self, plane: Image) -> Signal:
        """Return the signal of all channels of ``plane`` that can show objects."""
        if self.signals and min(plane.spatial_shape) >= _MIN_BAND_TEST_SIZE:
            # Most planes are evidently full, and a quarter of the rows is enough to show it.
            height, first = plane.spatial_shape[0], self.signals[0]
            band = replace(plane, pixels=plane.pixels[3 * height // 8 : 5 * height // 8])
            stricter = first.model_copy(update={"coverage": _BAND_COVERAGE_FACTOR * first.coverage})
            if stricter.detect_signal(_extract_plane_channel(band, first.channel)).peak_bins is None:
                return Signal()
        signals = []
        for reference in self.signals:
            signals.append(reference.detect_signal(_extract_plane_channel(plane, reference.channel)))
            if signals[-1].peak_bins is None:
                return Signal()
        if len({signal.bin_size for signal in signals}) != 1:
            return Signal()
        peak_bins, faint_bins = np.array([(item.peak_bins, item.faint_bins) for item in signals]).any(axis=0)
        return Signal(peak_bins, signals[0].bin_size, faint_bins)

    def find_empty_planes(self, image: Image) -> Mask:
        """Return whether each plane of ``image`` has only noise, in an array of its leading shape."""
        is_empty = np.zeros(image.spatial_shape[:-2], bool)
        for index in np.ndindex(is_empty.shape):
            is_empty[index] = self.detect_signal(image.get_subimage(index)).is_empty
        return is_empty


def derive_splitting(profiles: Sequence[ImageProfile]) -> InstanceSplitting:
    """Return the splitting for the annotated objects of ``profiles``, or else for the predicted ones."""
    annotated = [profile for profile in profiles if profile.is_ground_truth]
    diameters = np.concatenate([profile.object_diameters for profile in annotated or profiles])
    return InstanceSplitting.from_diameters(diameters, is_ground_truth=bool(annotated))


def get_pixel_size(image: Image | LabelImage) -> float | None:
    """Return the geometric mean of the Y and X spacing in µm, or None if it is unknown."""
    return math.sqrt(image.spacing[-2] * image.spacing[-1]) if image.spacing else None


def detect_plane_field(plane: Image) -> Mask | None:
    """Return the pixels of ``plane`` that are not padding, or None if it has no padding."""
    pixels = np.atleast_3d(plane.pixels)
    border = np.concatenate([pixels[0], pixels[:, -1], pixels[-1], pixels[:, 0]])
    run_lengths = find_constant_runs(*border.T)[1]
    if run_lengths[run_lengths >= _MIN_PADDING_RUN_LENGTH].sum() < _MIN_PADDED_BORDER_FRACTION * len(border):
        return None  # without a pass over all pixels
    is_averaged = plane.channels and not plane.is_rgb
    values = pixels.mean(axis=-1, dtype=np.float32) if is_averaged else plane.pixels
    preprocessed = PreprocessedImage(values, is_color=plane.is_rgb)
    field = detect_unpadded_field(preprocessed, _MAX_PADDING_FRACTION)
    return detect_rotated_field(preprocessed.gray) if field is None else field


def find_field_window(field: Mask) -> PlaneWindow:
    """Return the bounding box of ``field`` over all planes."""
    left, top, width, height = cv2.boundingRect(field.reshape(-1, *field.shape[-2:]).any(0).view(np.uint8))
    return ..., slice(top, top + height), slice(left, left + width)


def crop_to_field(image: Image, field: Mask) -> tuple[Image, PlaneWindow]:
    """Return the bounding box of ``field`` with NaN outside it, which every step ignores, and its slices."""
    window = find_field_window(field)
    pixels = image.pixels[..., window[1], window[2], :] if image.channels else image.pixels[window]
    is_valid = field[window]
    if not is_valid.all():
        pixels = np.where(is_valid[..., None] if image.channels else is_valid, pixels, np.float32(np.nan))
    return replace(image, pixels=np.ascontiguousarray(pixels)), window


def resolve_channel_keys(channel: Channel, channels: ChannelNames) -> list[ChannelKey]:
    """Return the channels that ``channel`` selects from ``channels``; none if it selects the whole image."""
    keys: Iterable[ChannelKey | None] = channel if isinstance(channel, tuple) else (channel,)
    computed_names = list_channel_choices(Image(np.empty((1, 1, 3)), RGB)) if channels == RGB else ()
    return [
        channels.index(key) if key in channels else key
        for key in keys
        if key is not None
        and key != "grey"
        and (key in (*channels, *computed_names) or key in range(len(channels)))
    ]


def _extract_plane_channel(plane: Image, key: ChannelKey) -> Array:
    return select_channel(plane, key)[0] if plane.channels else plane.pixels


def _compute_padding_fraction(field: Mask) -> float:
    return 1 - np.count_nonzero(field) / field.size


def _remove_wide_padding(image: Image, foreground: Mask) -> tuple[Image, PlaneWindow, float]:
    """Return `crop_to_field` if recipes are to exclude the padding of ``image``, and `kept_padding`."""
    whole_window = (..., slice(None), slice(None))
    if (field := ImageReference().detect_field(image)) is None:
        return image, whole_window, 0.0
    if foreground[field].mean() > _MAX_PADDED_OBJECT_FRACTION or foreground[~field].mean() > 0.5:
        return image, whole_window, 1.0
    if (fraction := _compute_padding_fraction(field)) <= _MAX_FRAME_FRACTION:
        return image, whole_window, fraction
    return *crop_to_field(image, field), 0.0


def _measure_plane(
    plane: Image, foreground: Mask, region: Mask | None, requested_keys: list[ChannelKey]
) -> list[_ChannelMeasurement]:
    informative_keys = _find_informative_channels(plane, foreground, region)
    channels = {key: _extract_plane_channel(plane, key) for key in {*requested_keys, *informative_keys}}
    signals = measure_signals(channels, foreground, region)
    return [
        _ChannelMeasurement(key, key in informative_keys, signals[key])
        for key in dict.fromkeys([*informative_keys, *requested_keys])
    ]


def _choose_planes(image: Image, indices: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Return the planes to measure: those with the lowest and the highest contrast, and some between."""
    if len(indices) <= _MAX_MEASURED_PLANES:
        return indices

    def compute_contrast(index: tuple[int, ...]) -> float:
        sample = image.pixels[index][::4, ::4]
        return (
            float(np.std(sample[np.isfinite(sample)], dtype=np.float64)) if np.isfinite(sample).any() else 0
        )

    ranked = sorted(indices, key=compute_contrast)
    return [ranked[round(rank)] for rank in np.linspace(0, len(ranked) - 1, _MAX_MEASURED_PLANES)]


def _find_informative_channels(plane: Image, foreground: Mask, region: Mask | None) -> list[ChannelKey]:
    """Return the channels whose means differ most between the classes, relative to their variation."""
    if not plane.channels:
        return [0]
    indices = get_sample_indices(foreground.size)
    pixels = plane.pixels.reshape(-1, len(plane.channels))
    background = ~foreground.ravel()[indices] & (True if region is None else region.ravel()[indices])
    foreground_indices = indices[foreground.ravel()[indices]]
    if foreground_indices.size < _MIN_CLASS_SAMPLE_COUNT:
        foreground_indices = np.flatnonzero(foreground)
    samples = [
        pixels[selection].astype(np.float64) for selection in (foreground_indices, indices[background])
    ]
    samples = [values[np.isfinite(values).all(axis=1)] for values in samples]
    separations = np.ones(len(plane.channels))
    if all(map(len, samples)):
        deviations = np.sqrt(samples[0].var(axis=0) + samples[1].var(axis=0))
        separations = np.abs(samples[0].mean(axis=0) - samples[1].mean(axis=0)) / (deviations + 1e-30)
    best_indices = np.argsort(-separations, kind="stable")[:_MAX_INFORMATIVE_CHANNELS].tolist()
    return [
        index for index in best_indices if separations[index] >= _MIN_SEPARATION_FRACTION * separations.max()
    ]


def _merge_signals(
    profiles: Sequence[ImageProfile], requested_keys: list[ChannelKey]
) -> tuple[SignalReference, ...]:
    """Return one reference per channel, or none if annotated objects cannot be told from noise."""
    radii = [item.signal.radius for profile in profiles for item in profile.measurements]
    if not radii:
        return ()
    radius = median(radii)
    bin_size = choose_bin_size(radius)
    references: dict[ChannelKey, list[SignalReference]] = {}
    for profile in profiles:
        measurements = [item for item in profile.measurements if item.channel in requested_keys] or [
            item for item in profile.measurements if item.is_informative
        ]
        detected = [reference for item in measurements if (reference := item.signal.get_reference(bin_size))]
        if profile.is_ground_truth and measurements and not detected:
            return ()
        for reference in detected:
            references.setdefault(reference.channel, []).append(reference)
    return tuple(SignalReference.merge_references(items, radius) for items in references.values())
