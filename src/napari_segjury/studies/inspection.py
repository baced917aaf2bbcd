"""The first pass over a study's sources, which validates them and collects their metadata."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from .._utils.cluster import WorkerPool
from .._utils.errors import ErrorMessage, InputError
from .._utils.types import Array, Shape
from ..image.image import RGB, Image, get_spatial_axes
from ..image.label_image import LabelImage
from ..image.label_runs import find_unique_labels
from ..image.scratches import has_scratches
from ..metrics.label_mapping import MAX_CLASSES, is_binary, is_class_mask
from ..options import Channel, ObjectKind, StackAxis
from ..recipe.channels import ChannelNames, convert_channels
from ..recipe.reference import ImageProfile
from .cache import RecordCache, Records, compute_key, encode_failure, encode_ground_truth, encode_labels
from .classes import ClassInventory, ClassNumbering
from .dataset import MaskReader, Sample, SampleSource, compute_image_key
from .inputs import SourceCollection

_MIN_CONTINUATION_FRACTION = 0.5
_MIN_FOREGROUND_CORRELATION = 0.25


def count_axis_evidence(labels: LabelImage) -> tuple[float, float]:
    """Return how many pixels suggest that objects continue along the axis before Y, and how many that not.

    Instance labels continue if overlapping objects in adjacent planes have the same label. A foreground
    continues if adjacent planes overlap more than by chance. Both counts are 0 unless the axes are QYX.
    """
    if labels.axes != "QYX":
        return 0, 0
    has_instances = not (is_binary(labels.labels) or labels.kind == "classes" or is_class_mask(labels.labels))
    counts = np.zeros(2)
    for index, next_index in pairwise(range(len(labels.labels))):
        planes = labels.labels[index], labels.labels[next_index]
        if labels.region is not None:
            is_annotated = labels.region[index] & labels.region[next_index]
            planes = planes[0][is_annotated], planes[1][is_annotated]
        if area := min(map(np.count_nonzero, planes)):
            counts[int(not _do_objects_continue(*planes, has_instances=has_instances))] += area
    return counts[0], counts[1]


def select_stack_axis(evidence: list[tuple[float, float]]) -> StackAxis | None:
    """Return "Z" or "T" for the `count_axis_evidence` of all samples, or None if there is no evidence."""
    depth_count, time_count = np.sum(evidence, axis=0)
    return "Z" if depth_count > time_count else "T" if time_count else None


def _do_objects_continue(first: Array, second: Array, *, has_instances: bool) -> bool:
    overlap = np.logical_and(first, second)
    overlap_area = np.count_nonzero(overlap)
    if has_instances:
        return bool(np.count_nonzero(overlap & (first == second)) > _MIN_CONTINUATION_FRACTION * overlap_area)
    smaller_area, larger_area = sorted(map(np.count_nonzero, (first, second)))
    chance_area = smaller_area * (larger_area / first.size)
    return bool(overlap_area - chance_area >= _MIN_FOREGROUND_CORRELATION * (smaller_area - chance_area))


@dataclass(frozen=True, eq=False, kw_only=True)
class SampleMetadata:
    """What a study keeps of a sample while its pixels are not in memory.

    Attributes
    ----------
    key, pixel_key, image_key
        The hashes of `Sample`. The record of the ground truth is cached under ``key``.
    has_unknown_axis
        Whether the image is a stack whose file does not name its axis.
    has_spacing
        Whether the spacing along every spatial axis is known.
    foreground_fraction
        The fraction of the annotated pixels that is foreground.
    classes
        In a class task, the classes of the ground truth.
    merged_labels
        The kind and the number of the ground truth's labels, if the task does not keep them apart.
    axis_evidence
        In an instance task, the result of `count_axis_evidence`.
    external_mask_keys
        The record key of each external tool's mask.
    """

    source: SampleSource
    key: str
    pixel_key: str
    image_key: str
    profile: ImageProfile
    has_unknown_axis: bool
    has_spacing: bool
    foreground_fraction: float
    classes: ClassInventory
    merged_labels: tuple[ObjectKind, int] | None
    axis_evidence: tuple[float, float]
    has_scratches: bool
    external_mask_keys: dict[str, str]
    notes: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def spatial_shape(self) -> Shape:
        return self.profile.spatial_shape

    @property
    def channels(self) -> ChannelNames:
        return self.profile.channels

    def load_image(self, channels: ChannelNames) -> Image:
        """Like `load_sample`, but read only the image."""
        image = self.source.load_image()
        if isinstance(self.source.image, Path) and compute_image_key(image) != self.image_key:
            raise self._make_modified_error()
        return convert_channels(image, channels)

    def load_sample(self, channels: ChannelNames, *, verify_arrays: bool = False) -> Sample:
        """Read the sample again, convert it to ``channels``, and raise `InputError` if it has changed.

        Files are always verified. Arrays can change only after the study has returned, so they are hashed
        only if ``verify_arrays``.
        """
        sample = self.source.load_sample()
        if (verify_arrays or self.source.paths) and sample.key != self.key:
            raise self._make_modified_error()
        return replace(sample, image=convert_channels(sample.image, channels))

    def _make_modified_error(self) -> InputError:
        return InputError(f"{self.name} or its mask has changed since the study began. Run the study again.")


def inspect_sources(
    collection: SourceCollection,
    cache: RecordCache,
    pool: WorkerPool,
    report_progress: Callable[[int, int], None],
    *,
    channel: Channel,
    check_scratches: bool,
) -> tuple[list[SampleMetadata], ChannelNames]:
    """Return the usable samples and their common channels, and add the others to ``collection.unusable``."""
    results: dict[str, SampleMetadata | str] = {}

    def inspect_all(sources: Iterable[SampleSource]) -> list[SampleMetadata]:
        source_by_name = {source.name: source for source in sources}
        job = partial(_inspect_sample, channel=channel, check_scratches=check_scratches)
        with closing(pool.map_unordered(job, source_by_name.values())) as outputs:
            for name, result, records in outputs:
                cache.update(records)
                # A cluster returns a copy of the source, which would duplicate its arrays.
                results[name] = (
                    result if isinstance(result, str) else replace(result, source=source_by_name[name])
                )
                report_progress(len(results), len(collection.sources))
        ordered_results = (results[source.name] for source in collection.sources)
        return [result for result in ordered_results if isinstance(result, SampleMetadata)]

    samples = inspect_all(collection.sources)
    # These fields are known only now, and the keys and records of a sample depend on them.
    while samples and (fields := _infer_shared_fields(samples)):
        samples = inspect_all(replace(sample.source, **fields) for sample in samples)
    channels = _find_common_channels(samples)
    for sample in samples:
        try:
            convert_channels(make_placeholder_image(sample.channels), channels)
        except InputError:
            actual, expected = (", ".join(names) or "grey" for names in (sample.channels, channels))
            results[sample.name] = f"Its channels ({actual}) differ from the other images' ({expected})."
    collection.unusable |= {
        source.name: reason
        for source in collection.sources
        if isinstance(reason := results[source.name], str)
    }
    samples = [sample for sample in samples if sample.name not in collection.unusable]
    if not samples:
        name, reason = next(iter((collection.unusable or collection.unpaired).items()))
        raise InputError(ErrorMessage(reason).add_prefix(f"No pair could be used. {name}: "))
    _check_ground_truths(samples)
    return samples, channels


def _infer_shared_fields(samples: list[SampleMetadata]) -> dict[str, Any]:
    """Return the fields of `SampleSource` that depend on all ``samples`` and are not set yet."""
    source = samples[0].source
    if source.task == "instances" and source.stack_axis is None:
        stack_axis = select_stack_axis([sample.axis_evidence for sample in samples])
        return {"stack_axis": stack_axis} if stack_axis else {}
    if source.task != "classes" or source.class_numbering is not None:
        return {}
    numbering = ClassNumbering.from_inventories([sample.classes for sample in samples])
    if numbering.has_white_class and "background" not in source.label_options:
        return {"label_options": {**source.label_options, "background": 0}}
    return {"class_numbering": numbering} if numbering.legend or numbering.aliases else {}


def make_placeholder_image(channels: ChannelNames) -> Image:
    """Return a 2×2 image with ``channels``, on which channel options can be validated."""
    return Image(np.zeros((2, 2, len(channels)) if channels else (2, 2), np.uint8), channels)


def _inspect_sample(
    source: SampleSource, *, channel: Channel, check_scratches: bool
) -> tuple[str, SampleMetadata | str, Records]:
    """Return the name of ``source``, its metadata or the reason it is unusable, and its masks' records."""
    try:
        image, read_mask = source.open_image()
        sample = source.build_sample(image, read_mask)
    except InputError as error:
        return source.name, error.message, {}
    consensus, annotation = sample.ground_truth.consensus, sample.ground_truth.annotations[0]
    foreground = consensus.foreground if sample.region is None else consensus.foreground[sample.region]
    external_records = {
        tool: _encode_external_mask(source, tool, image, read_mask) for tool in source.external_masks
    }
    external_keys = {
        tool: compute_key(np.frombuffer(record, np.uint8)) for tool, record in external_records.items()
    }
    metadata = SampleMetadata(
        source=source,
        key=sample.key,
        pixel_key=sample.pixel_key,
        image_key=sample.image_key,
        profile=ImageProfile.from_image(sample.image, consensus, channel=channel, with_objects=False),
        has_unknown_axis=image.axes == "QYX",
        has_spacing=len(image.spacing or ()) == len(get_spatial_axes(sample.image.axes)),
        foreground_fraction=np.count_nonzero(foreground) / foreground.size,
        classes=ClassInventory.from_labels(consensus) if source.task == "classes" else ClassInventory(),
        merged_labels=_count_merged_labels(annotation, source),
        axis_evidence=count_axis_evidence(annotation) if source.task == "instances" else (0, 0),
        has_scratches=check_scratches and _middle_plane_has_scratches(image),
        external_mask_keys=external_keys,
        notes=sample.notes,
    )
    records = {external_keys[tool]: record for tool, record in external_records.items()}
    return source.name, metadata, records | {sample.key: encode_ground_truth(sample.ground_truth)}


def _count_merged_labels(labels: LabelImage, source: SampleSource) -> tuple[ObjectKind, int] | None:
    if source.task == "classes" or is_binary(labels.labels):
        return None
    kind = source.label_options.get("kind")
    has_classes = kind != "instances" and (labels.kind == "classes" or is_class_mask(labels.labels))
    if source.task == "instances" and not has_classes:
        return None
    return "classes" if has_classes else "instances", int(np.count_nonzero(find_unique_labels(labels.labels)))


def _find_common_channels(samples: list[SampleMetadata]) -> ChannelNames:
    """Return the most frequent channel layout. Grayscale counts as RGB if any image is RGB."""
    layouts = [sample.channels for sample in samples]
    counts = Counter(RGB if not layout and RGB in layouts else layout for layout in layouts)
    return max(sorted(counts), key=counts.__getitem__, default=())


def _check_ground_truths(samples: list[SampleMetadata]) -> None:
    """Raise `InputError` if the ground truths cannot distinguish a good method from a bad one."""
    if samples[0].source.task == "classes":
        class_count = len(frozenset().union(*(sample.classes.labels for sample in samples)))
        if class_count > MAX_CLASSES:
            raise InputError(
                f"The ground truths have {class_count} different values, too many for classes. If they are "
                "objects, choose the task 'instances'.",
                parameter="task",
            )
        if class_count < 2:
            raise InputError(
                "All ground truth pixels have the same class, so there is nothing to compare methods on. "
                "Check the masks."
            )
        return
    fractions = {sample.foreground_fraction for sample in samples}
    if fractions <= {0.0, 1.0}:
        state = "empty" if fractions == {0} else "full" if fractions == {1} else "either empty or full"
        raise InputError(
            f"Every ground truth is {state}, so there is nothing to compare methods on. Objects must be "
            "non-zero and background zero. Check the masks, and set the target or background class if they "
            "have classes.",
            parameter=("target", "background"),
        )


def _encode_external_mask(source: SampleSource, tool: str, image: Image, read_mask: MaskReader) -> bytes:
    try:
        return encode_labels(source.read_external_mask(tool, image, read_mask))
    except InputError as error:
        return encode_failure(error.message)


def _middle_plane_has_scratches(image: Image) -> bool:
    plane = image.get_subimage(tuple(size // 2 for size in image.spatial_shape[:-2])).pixels
    return bool(plane.dtype.kind != "f" or np.isfinite(plane).all()) and has_scratches(plane)
