"""Runs a recipe's step with the checks of its `ImageReference`, on whole images and on a slide's tiles."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Self

import cv2
import numpy as np
from pydantic import InstanceOf

from .._utils.errors import InputError, MethodFailed
from .._utils.parallel import map_parallel
from .._utils.types import Array, Mask, Shape
from ..image.image import Image
from ..image.label_image import LabelImage
from ..image.tiling import PixelWindow
from ..methods.postprocessing import fill_holes
from ..methods.runner import run_step
from ..methods.step import FeatureCache, Step, TileSampler, TilingPlan
from ..options import Channel, Polarity, Task
from .intensity import IntensityProfile
from .reference import ImageReference, crop_to_field, resolve_channel_keys
from .signal_detection import Signal

_EMPTY_LABEL_DTYPES = {"binary": np.bool_, "instances": np.int32, "classes": np.uint8}
_SLIDE_WINDOW_SIZE = 384
_SLIDE_WINDOW_COUNT = 12
_UNCALIBRATED_HALO = 64
_MIN_INTERIOR_COVERAGE = 0.95  # of a plane that lies inside an object
_MIN_NOISE_COVERAGE = 0.02  # of a window without signal, from which the step is segmenting noise


class CheckedStep(Step):
    """``step``, protected from padding, other units, swapped channels and planes with little but noise.

    Attributes
    ----------
    overview
        The whole slide at a low resolution, if the step is to plan its tiles.
    """

    step: InstanceOf[Step]
    reference: ImageReference
    overview: InstanceOf[Image] | None = None

    @property
    def task(self) -> Task:
        return self.step.task

    @property
    def display_name(self) -> str:
        return self.step.display_name

    @property
    def channel(self) -> Channel:
        return self.step.channel

    @property
    def polarity(self) -> Polarity:
        return self.step.polarity

    @property
    def as_volume(self) -> bool:
        return self.step.as_volume

    @property
    def needs_splitting(self) -> bool:
        return self.step.needs_splitting

    @property
    def max_pixel_count(self) -> int | None:
        return self.step.max_pixel_count

    def describe(self) -> str:
        return self.step.describe()

    def rescale(self, factor: float) -> Self:
        return self.replace(step=self.step.rescale(factor), reference=self.reference.rescale(factor))

    def get_voters(self) -> tuple[Step, ...]:
        return tuple(self.replace(step=voter) for voter in self.step.get_voters())

    def fuse_labels(self, voter_labels: Sequence[LabelImage]) -> LabelImage:
        return self.step.fuse_labels(voter_labels)

    def predict(self, image: Image, cache: FeatureCache | None = None) -> LabelImage:
        field = self.reference.detect_field(image)
        if field is None:
            return self._predict_unpadded(image, image.dtype.name)
        unpadded, window = crop_to_field(image, field)
        cropped = self._predict_unpadded(unpadded, image.dtype.name)
        labels = np.zeros(image.spatial_shape, cropped.labels.dtype)
        labels[window] = cropped.labels * field[window]
        return replace(cropped, labels=labels)

    def plan_tiling(self, samples: TileSampler) -> TilingPlan | None:
        """Return the step's plan, with a check of each tile if the step segments noise on this slide."""
        windows = samples.read_windows(_SLIDE_WINDOW_SIZE, _SLIDE_WINDOW_COUNT)
        is_empty = [self.reference.detect_signal(window).is_empty for window in windows]
        filled_windows = [window for window, empty in zip(windows, is_empty, strict=True) if not empty]
        if filled_windows:
            mosaic = replace(windows[0], pixels=np.concatenate([window.pixels for window in filled_windows]))
            profile = self._check_channels(mosaic, mosaic.dtype.name)
            if profile and self.step.intensity_dependence != "none":
                self._require_same_units(mosaic, profile)
        elif self.overview:
            self._check_channels(self.overview, self.overview.dtype.name)
        try:
            plan = samples.get_plan(self.step)
        except MethodFailed:
            if filled_windows:
                raise
            plan = TilingPlan(self.step, samples.tile_size, _UNCALIBRATED_HALO)  # the samples are flat
        empty_windows = list(compress(windows, is_empty))
        if plan is None or not empty_windows:
            return plan
        coverages = np.array([_compute_coverage(plan.step, window) for window in empty_windows])
        # The inside of an object that is larger than a window has no signal either.
        has_signal = bool(filled_windows) or not (
            self.overview is None or self.reference.detect_signal(self.overview).is_empty
        )
        if has_signal:
            coverages[coverages >= _MIN_INTERIOR_COVERAGE] = 0
            if not coverages.any():
                return plan
        is_calibrated = has_signal and bool(np.median(coverages) < _MIN_NOISE_COVERAGE)
        calibrated_step = plan.step if is_calibrated else None
        return replace(
            plan, step=_TileStep(step=self.step, reference=self.reference, calibrated_step=calibrated_step)
        )

    def _predict_unpadded(self, image: Image, stored_dtype: str) -> LabelImage:
        profile = self._check_channels(image, stored_dtype)
        indices = list(np.ndindex(image.spatial_shape[:-2]))
        signals = map_parallel(lambda index: self.reference.detect_signal(image.get_subimage(index)), indices)
        if all(signal.is_empty for signal in signals):
            return make_empty_labels(image, self.task)
        if profile and self.reference.intensity:
            if self.step.intensity_dependence == "absolute":
                self._require_same_units(image, profile)
            elif self.step.intensity_dependence == "relative":
                image = self.reference.intensity.convert_units(image, profile)
        labels = self.step.predict(image)
        return self.correct_planes(image, labels, signals, keeps_interiors=self.as_volume)

    def _check_channels(self, image: Image, stored_dtype: str) -> IntensityProfile | None:
        """Raise `InputError` if a channel of the step looks like another. Return the profile, if needed."""
        reference, is_unit_free = self.reference.intensity, self.step.intensity_dependence == "none"
        keys = resolve_channel_keys(self.channel, image.channels)
        # A threshold of the luminance finds the same objects in any order of colors.
        uses_order = bool(image.channels) and bool(keys or not is_unit_free or not image.is_rgb)
        if not reference or (is_unit_free and not uses_order):
            return None
        if not (profile := IntensityProfile.from_image(image, stored_dtype)):
            return None
        order = reference.find_channel_order(profile, is_rgb=image.is_rgb)
        if order is None:
            return profile
        moved = np.flatnonzero(order != np.arange(len(order))).tolist()
        if keys and all(isinstance(key, int) and key not in moved for key in keys):
            return profile
        pairs = ", ".join(f"{image.channels[index]} like {image.channels[order[index]]}" for index in moved)
        raise InputError(
            f"The channels of {image.name or 'the image'} look swapped compared with the recipe's images: "
            f"{pairs}. Save it with the recipe's channel order, or make a recipe from images like this one."
        )

    def _require_same_units(self, image: Image, profile: IntensityProfile) -> None:
        reference = self.reference.intensity
        if reference and reference.has_other_units(profile):
            raise InputError(
                f"{reference.describe_unit_mismatch(image, profile)} The recipe depends on those units. "
                "Make or freeze a recipe on images like this one."
            )

    def correct_planes(
        self, image: Image, labels: LabelImage, signals: Sequence[Signal], *, keeps_interiors: bool
    ) -> LabelImage:
        """Clear the planes without signal, and segment again those in which the step divided the noise."""
        if all(signal.peak_bins is None for signal in signals):
            return labels
        corrected = labels.labels.astype(np.int32) if self.task == "instances" else labels.labels.copy()
        for index, signal in zip(np.ndindex(corrected.shape[:-2]), signals, strict=True):
            plane_labels = corrected[index]
            if signal.is_empty:
                coverage = np.count_nonzero(plane_labels) / plane_labels.size
                if not keeps_interiors or coverage < _MIN_INTERIOR_COVERAGE:
                    plane_labels[...] = 0
            elif signal.is_noise_segmented(plane_labels):
                plane_labels[...] = 0
                first_label = int(corrected.max()) if self.task == "instances" else 0
                self._segment_signal(image.get_subimage(index), signal, plane_labels, first_label)
        return replace(labels, labels=corrected)

    def _segment_signal(self, plane: Image, signal: Signal, out: Array, label_offset: int) -> None:
        """Segment a window around each patch of signal, in which objects are no longer a tiny minority."""
        step = self.step.resolve_shared_defaults([plane.spatial_shape])
        for window, patch in _iter_signal_patches(signal, plane.spatial_shape):
            pixels = np.ascontiguousarray(plane.pixels[window.slices])
            window_labels = step.predict(replace(plane, pixels=pixels)).labels
            is_object = patch & (window_labels != 0)
            if self.task == "instances":
                window_labels = window_labels.astype(np.int32) + label_offset
                label_offset = int(window_labels.max())
            out[window.slices][is_object] = window_labels[is_object]


class _TileStep(CheckedStep):
    """Segments a tile of a slide on which the step finds objects in the noise.

    Attributes
    ----------
    calibrated_step
        The step of the slide's plan. None if that divides the noise, because the slide has too few objects
        to calibrate on. ``step`` then adapts to each tile that has any.
    """

    calibrated_step: InstanceOf[Step] | None

    def predict(self, image: Image, cache: FeatureCache | None = None) -> LabelImage:
        if self.calibrated_step is None:
            if (signal := self.reference.detect_signal(image)).is_empty:
                return make_empty_labels(image, self.task)
            return self.correct_planes(image, self.step.predict(image), [signal], keeps_interiors=False)
        labels = self.calibrated_step.predict(image, cache)
        if not labels.labels.any():
            return labels
        return self.correct_planes(image, labels, [self.reference.detect_signal(image)], keeps_interiors=True)


def _compute_coverage(step: Step, image: Image) -> float:
    labels = run_step(image, step).labels
    return 0.0 if labels is None else float(labels.foreground.mean())


def make_empty_labels(image: Image, task: Task) -> LabelImage:
    return LabelImage.from_image(np.zeros(image.spatial_shape, _EMPTY_LABEL_DTYPES[task]), task, image)


def _iter_signal_patches(signal: Signal, shape: Shape) -> Iterator[tuple[PixelWindow, Mask]]:
    """Yield the bounding box of each connected patch of signal, and the patch's pixels within it."""
    count, components, boxes, _ = cv2.connectedComponentsWithStats(
        fill_holes(signal.object_bins).view(np.uint8)
    )
    pixel_components = signal.upsample_bins(components, shape)
    for label in range(1, count):
        left, top, width, height = (boxes[label, :4] * signal.bin_size).tolist()
        window = PixelWindow(top, left, top + height, left + width).expand(signal.bin_size, shape)
        yield window, pixel_components[window.slices] == label
