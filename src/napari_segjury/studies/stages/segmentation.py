"""Running the untrained methods on each sample, and selecting their polarity by cross-validation."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.parallel import map_parallel
from ..._utils.types import Array, Mask
from ...image.bitmask import count_intersection, count_set_bits, pack_mask
from ...image.ground_truth import GroundTruth
from ...image.image import Image
from ...image.label_image import LabelImage
from ...learning.cross_validation import SpatialFold
from ...methods.polarity import BinarySplitResult
from ...methods.runner import StepResult, map_steps
from ...methods.segmenter import Segmenter
from ...methods.settings import MethodSettings
from ...methods.step import FeatureCache, Step
from ...metrics.overlap import ConfusionCounts, compute_matthews_correlation
from ...options import Polarity
from ...recipe.channels import ChannelNames
from ...recipe.checked_step import CheckedStep, make_empty_labels
from ...recipe.reference import ImageReference
from ...recipe.signal_detection import Signal
from ..cache import (
    Records,
    compute_key,
    decode_failure,
    decode_ground_truth,
    decode_metadata,
    encode_failure,
    encode_labels,
    encode_record,
    get_label_metadata,
)
from ..context import StudyContext
from ..dataset import make_spatial_folds, select_annotated_pixels
from ..inspection import SampleMetadata
from .predictions import CachedMaskRef, Padding, compute_failure_key, decode_labels, remove_padding

_POLARITIES: tuple[Polarity, ...] = ("bright", "dark", "auto")
# The gains in mean MCC that justify inferring the polarity per image, and adding scratch removal.
_AUTO_POLARITY_PENALTY = 0.005
_DESCRATCH_PENALTY = 0.01
_INVERTED_MCC_THRESHOLD = -0.5
_FIXED_POINT_SCALE = 1e9  # Sums of integers do not depend on the order of the samples.

type StepsByOutput = Mapping[CachedMaskRef, Step]


class MethodVariants:
    """The alternative ``settings`` of one method, the default first.

    ``keys[sample_index][variant_index]`` is the record key of a variant's output on a sample.
    """

    def __init__(self, context: StudyContext, settings: list[MethodSettings]) -> None:
        self.settings = settings
        self.keys = list(zip(*(_compute_output_keys(context, variant) for variant in settings), strict=True))


@dataclass(frozen=True, eq=False)
class SegmentationJob:
    """Runs ``settings``, given by record key, on one sample.

    A built-in method's record holds its binary split and, as "correlations", the MCC with the ground truth
    per spatial fold for the polarities bright, dark and auto. The record of a plugin holds its labels.
    """

    metadata: SampleMetadata
    ground_truth_record: bytes
    channels: ChannelNames
    is_single_image: bool
    reference: ImageReference
    settings: dict[str, MethodSettings]
    thread_count: int

    def run(self) -> Records:
        image, padding = remove_padding(self.metadata.load_image(self.channels), self.reference)
        ground_truth = _PackedGroundTruth(
            decode_ground_truth(self.ground_truth_record), padding, is_single_image=self.is_single_image
        )
        records = map_steps(
            image,
            {key: _skip_postprocessing(settings) for key, settings in self.settings.items()},
            lambda result: _encode_result(result, ground_truth, padding),
            workers=self.thread_count,
            slowest_first=True,
        )
        # A plugin can fail for a transient reason, such as missing weights. A built-in method cannot.
        return {
            compute_failure_key(key)
            if self.settings[key].spec.is_plugin and decode_failure(record)
            else key: record
            for key, record in records.items()
        }


class _SplitSettings(MethodSettings):
    """A built-in method whose labels are its bright class, without the copy that postprocessing makes."""

    def predict_with_split(
        self, image: Image, cache: FeatureCache | None = None
    ) -> tuple[LabelImage, BinarySplitResult | None]:
        split = Segmenter(image, cache).compute_split(self)
        return LabelImage.from_image(split.bright_mask, "binary", image), split


class _PackedGroundTruth:
    """The annotated pixels of the consensus foreground in each spatial fold, without padding, as bitmasks."""

    def __init__(self, ground_truth: GroundTruth, padding: Padding, *, is_single_image: bool) -> None:
        self.spatial_folds = make_spatial_folds(ground_truth, is_single_image=is_single_image)
        self._region, self._padding = ground_truth.region, padding
        if padding.field is not None:
            self._region = padding.field if self._region is None else self._region & padding.field
        foreground = ground_truth.consensus.foreground
        self._bitmasks = [pack_mask(self._select_pixels(foreground, fold)) for fold in self.spatial_folds]

    def compute_correlations(self, mask: Mask) -> list[float]:
        """Return the MCC of the unpadded ``mask`` in each fold; 0 if it or the ground truth is constant."""
        mask, correlations = self._padding.pad_array(mask), []
        for fold, true_bits in zip(self.spatial_folds, self._bitmasks, strict=True):
            pixels = self._select_pixels(mask, fold)
            predicted_bits = pack_mask(pixels)
            tp = count_intersection(predicted_bits, true_bits)
            fp, fn = count_set_bits(predicted_bits) - tp, count_set_bits(true_bits) - tp
            correlation = compute_matthews_correlation(
                ConfusionCounts(tp, fp, fn, pixels.size - tp - fp - fn)
            )
            correlations.append(0.0 if math.isnan(correlation) else correlation)
        return correlations

    def _select_pixels(self, mask: Mask, fold: SpatialFold) -> Mask:
        return select_annotated_pixels(mask[fold], None if self._region is None else self._region[fold])


def iter_segmentation_jobs(
    context: StudyContext, methods: Collection[MethodVariants]
) -> Iterator[SegmentationJob | None]:
    """Yield for each sample a job for the uncached variants of ``methods``, or None if there are none."""
    for index, sample in enumerate(context.samples):
        pending_settings = {
            key: settings
            for variants in methods
            for key, settings in zip(variants.keys[index], variants.settings, strict=True)
            if key not in context.cache
        }
        thread_count = context.get_job_thread_count(index)
        job = SegmentationJob(
            sample,
            context.cache[sample.key] if pending_settings else b"",
            context.channels,
            context.is_single_image,
            context.reference,
            pending_settings,
            thread_count,
        )
        yield job if pending_settings else None


def _strip_postprocessing(settings: MethodSettings) -> MethodSettings:
    """Reset the polarity and clean-up of a built-in method, which are applied to its cached split later."""
    return (
        settings
        if settings.spec.is_plugin
        else settings.model_copy(update={"foreground": "bright", "cleanup": "none"})
    )


def _skip_postprocessing(settings: MethodSettings) -> MethodSettings:
    if settings.spec.is_plugin:
        return settings
    return _SplitSettings.model_construct(**dict(_strip_postprocessing(settings)))


def _compute_output_keys(context: StudyContext, settings: MethodSettings) -> list[str]:
    """Return the record key of the output of ``settings`` on each sample."""
    settings = _strip_postprocessing(settings)
    key_by_shape = {
        shape: compute_key(
            settings.resolve_defaults(shape).model_dump(),
            settings.spec.cache_key,
            context.channels,
            context.reference.kept_padding,
        )
        for shape in {sample.spatial_shape for sample in context.samples}
    }
    return [
        compute_key([sample.key, key_by_shape[sample.spatial_shape], context.is_single_image])
        for sample in context.samples
    ]


def _encode_result(result: StepResult, ground_truth: _PackedGroundTruth, padding: Padding) -> bytes:
    if result.labels is None:
        assert result.failure is not None
        return encode_failure(result.failure, correlations=[[0, 0, 0]] * len(ground_truth.spatial_folds))
    if (split := result.split) is None:
        return encode_labels(padding.pad_labels(result.labels))
    bright_correlations = ground_truth.compute_correlations(split.bright_mask)
    if split.auto_selects_bright.ndim:
        auto_correlations = ground_truth.compute_correlations(split.compute_mask("auto", "none"))
    else:
        auto_correlations = [value if split.auto_selects_bright else -value for value in bright_correlations]
    correlations = [
        [bright, -bright, auto] for bright, auto in zip(bright_correlations, auto_correlations, strict=True)
    ]
    return encode_record(
        get_label_metadata(result.labels) | {"correlations": correlations},
        bright_mask=split.bright_mask,
        auto_selects_bright=split.auto_selects_bright,
        valid_mask=split.valid_mask,
        field=padding.field,
    )


@dataclass(frozen=True, eq=False)
class FittedMethod:
    """The variant and polarity selected for one method.

    Attributes
    ----------
    settings
        The selection from all samples, for the recipe.
    selections
        The variant index and polarity selected without each fold, followed by those of ``settings``.
    correlations
        The MCC of ``settings`` on each sample, before clean-up.
    """

    settings: MethodSettings
    variants: MethodVariants
    selections: list[tuple[int, Polarity]]
    correlations: Array

    def get_mask_ref(self, sample_index: int, fold: int) -> CachedMaskRef:
        """Return the output on a sample under the selection made without ``fold``."""
        variant, polarity = self.selections[fold]
        return CachedMaskRef(self.variants.keys[sample_index][variant], polarity, self.settings.cleanup)


def fit_method(context: StudyContext, variants: MethodVariants, *, fit_polarity: bool) -> FittedMethod:
    """Select among ``variants`` and, if ``fit_polarity``, among the polarities, by mean MCC."""
    defaults, folds = variants.settings[0], context.unit_folds
    correlations = np.array(
        [[decode_metadata(context.cache[key])["correlations"] for key in keys] for keys in variants.keys]
    )
    correlations = np.rint(correlations * _FIXED_POINT_SCALE).swapaxes(
        1, 2
    )  # (sample, fold, variant, polarity)
    unit_correlations = correlations.reshape(-1, *correlations.shape[2:])
    # One row per held-out fold, and a last row that holds out nothing.
    held_out_sums = np.zeros((folds.max() + 2, *unit_correlations.shape[1:]))
    np.add.at(held_out_sums, folds, unit_correlations)
    training_counts = len(folds) - np.bincount(folds, minlength=len(held_out_sums))
    training_means = (unit_correlations.sum(axis=0) - held_out_sums) / (
        _FIXED_POINT_SCALE * training_counts[:, None, None]
    )
    selections = _select_variant_and_polarity(training_means, None if fit_polarity else defaults.foreground)
    variant, polarity = selections[-1]
    return FittedMethod(
        variants.settings[variant].replace(foreground=polarity),
        variants,
        selections,
        correlations[..., variant, _POLARITIES.index(polarity)].mean(axis=1) / _FIXED_POINT_SCALE,
    )


def find_inverted_samples(methods: list[FittedMethod]) -> list[int]:
    """Return the indices of the samples that anticorrelate with the method of highest mean absolute MCC."""
    if not methods:
        return []
    best_method = max(methods, key=lambda method: np.abs(method.correlations).mean())
    return np.flatnonzero(best_method.correlations < _INVERTED_MCC_THRESHOLD).tolist()


def _select_variant_and_polarity(
    correlations: Array, fixed_polarity: Polarity | None
) -> list[tuple[int, Polarity]]:
    """Return the best variant and polarity for each row of the ``(row, variant, polarity)`` mean MCC."""
    variant_penalties = _DESCRATCH_PENALTY * np.arange(correlations.shape[1])[:, None]
    scores = correlations - [0, 0, _AUTO_POLARITY_PENALTY] - variant_penalties
    if fixed_polarity is None:
        scores[~correlations.any(axis=(1, 2)), :, _POLARITIES.index("auto")] += 1  # no evidence for either
    else:
        scores[..., np.array(_POLARITIES) != fixed_polarity] = -np.inf
    best_indices = scores.reshape(len(scores), -1).argmax(axis=1).tolist()
    return [(index // len(_POLARITIES), _POLARITIES[index % len(_POLARITIES)]) for index in best_indices]


@dataclass(frozen=True, eq=False)
class ImageCheckJob:
    """Corrects ``outputs``, given by the key of the new record, as `CheckedStep` does on one sample.

    An output that needs no correction gets an empty record.
    """

    metadata: SampleMetadata
    channels: ChannelNames
    reference: ImageReference
    outputs: dict[str, tuple[CachedMaskRef, Step]]
    records: Records
    thread_count: int

    def run(self) -> Records:
        image, padding = remove_padding(self.metadata.load_image(self.channels), self.reference)
        planes = map(image.get_subimage, np.ndindex(image.spatial_shape[:-2]))
        signals = list(map(self.reference.detect_signal, planes))
        if all(signal.peak_bins is None for signal in signals):
            return dict.fromkeys(self.outputs, b"")
        # A sparse plane is segmented again, which the final trained model must not do: it has seen the plane.
        empty_signals = [signal if signal.is_empty else Signal() for signal in signals]
        has_objects = not all(signal.is_empty for signal in signals)

        def correct_output(output: tuple[CachedMaskRef, Step]) -> bytes:
            mask_ref, step = output
            try:
                labels = padding.crop_labels(decode_labels(mask_ref, self.records[mask_ref.key]))
                corrected = CheckedStep(step=step, reference=self.reference).correct_planes(
                    image,
                    labels,
                    signals if isinstance(step, MethodSettings) else empty_signals,
                    keeps_interiors=step.as_volume and has_objects,
                )
            except MethodFailed:
                if has_objects:
                    return b""
                corrected = make_empty_labels(image, step.task)  # the recipe does not run the step
            return encode_labels(padding.pad_labels(corrected))

        records = map_parallel(correct_output, self.outputs.values(), workers=self.thread_count)
        return dict(zip(self.outputs, records, strict=True))


def check_outputs(
    context: StudyContext, reference: ImageReference, outputs_by_sample: Mapping[int, StepsByOutput]
) -> dict[CachedMaskRef, CachedMaskRef]:
    """Return the corrected output for each of ``outputs_by_sample`` that the recipe's check changes."""
    reference_key = compute_key(reference.model_dump())

    def compute_output_key(mask_ref: CachedMaskRef) -> str:
        return compute_key(reference_key, mask_ref)

    def iter_jobs() -> Iterator[ImageCheckJob | None]:
        for index, sample in enumerate(context.samples):
            pending = {
                key: (mask_ref, step)
                for mask_ref, step in outputs_by_sample.get(index, {}).items()
                if (key := compute_output_key(mask_ref)) not in context.cache
            }
            records = {mask_ref.key: context.cache[mask_ref.key] for mask_ref, _ in pending.values()}
            thread_count = context.get_job_thread_count(index)
            job = ImageCheckJob(sample, context.channels, reference, pending, records, thread_count)
            yield job if pending else None

    context.run_jobs("check", iter_jobs())
    return {
        mask_ref: CachedMaskRef(key)
        for outputs in outputs_by_sample.values()
        for mask_ref in outputs
        if context.cache[key := compute_output_key(mask_ref)]
    }
