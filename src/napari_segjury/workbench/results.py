"""One candidate's result for an image, compact enough that hundreds can be kept."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import blake2b
from typing import Any, Literal

import numpy as np

from .._utils.parallel import OnceCache
from .._utils.types import Array, Mask
from ..evaluation.candidates import format_candidate_name
from ..evaluation.overlays import Thumbnail
from ..image.bitmask import PackedMask
from ..image.label_image import LabelImage
from ..methods.polarity import BinarySplitResult
from ..methods.runner import StepResult
from ..methods.settings import MethodSettings
from ..methods.step import Step
from ..options import LabelKind, Polarity
from .image_source import WorkingImage

ResultOrigin = Literal["method", "vote", "trained", "layer"]
PolaritySource = Literal["estimated", "fitted", "chosen", "variant"]


class ClassMasks:
    """The bright and the dark class of a method, so that changing the polarity needs no second run."""

    def __init__(self, split: BinarySplitResult, settings: MethodSettings, mask: Mask) -> None:
        """``mask`` is the postprocessed foreground of ``split`` under ``settings``."""
        self.threshold = split.threshold
        self.estimated_polarity = split.auto_polarity
        self._cleanup = settings.cleanup
        self._bright_mask = PackedMask.from_mask(split.bright_mask)
        self._auto_selects_bright = split.auto_selects_bright
        self._valid_mask = None if split.valid_mask is None else PackedMask.from_mask(split.valid_mask)
        self.digest = self._bright_mask.digest, self.estimated_polarity
        self._masks_by_polarity = OnceCache()
        self._masks_by_polarity.get_or_compute(
            self._resolve_polarity(settings.foreground), lambda: PackedMask.from_mask(mask)
        )

    @property
    def binary_split(self) -> BinarySplitResult:
        valid_mask = self._valid_mask.unpack() if self._valid_mask else None
        return BinarySplitResult(
            self._bright_mask.unpack(), self._auto_selects_bright, valid_mask, self.threshold
        )

    def get_mask(self, foreground: Polarity) -> PackedMask:
        polarity = self._resolve_polarity(foreground)
        return self._masks_by_polarity.get_or_compute(
            polarity, lambda: PackedMask.from_mask(self.binary_split.compute_mask(polarity, self._cleanup))
        )

    def _resolve_polarity(self, foreground: Polarity) -> Polarity:
        """Replace "auto" by the estimated polarity, unless that differs between the planes of a stack."""
        is_uniform = self._auto_selects_bright.all() or not self._auto_selects_bright.any()
        return self.estimated_polarity if foreground == "auto" and is_uniform else foreground


@dataclass(frozen=True, eq=False, kw_only=True)
class CandidateResult:
    """A mask and its provenance, or a ``failure`` message.

    Attributes
    ----------
    packed_mask
        The foreground. None after a failure.
    step
        The step that reproduces the result on another image. None for layers and STAPLE.
    class_masks
        Both polarities. Only built-in methods have them.
    labels
        The instance, class or region labels. None for a binary result.
    held_out
        For a trained model, the result that is scored: each fold as predicted without its own ground truth.
    is_from_run
        Whether the result is one of those that `ResultStore.run_methods` computes and replaces.
    variant_options
        For a variant of a method, such as on the haematoxylin channel, the options that define it.
    notes
        Warnings about the result or its scores.
    """

    name: str
    title: str
    summary: str = ""
    origin: ResultOrigin
    packed_mask: PackedMask | None = None
    failure: str = ""
    step: Step | None = None
    class_masks: ClassMasks | None = field(default=None, repr=False)
    polarity_source: PolaritySource = "estimated"
    labels: LabelImage | None = field(default=None, repr=False)
    held_out: CandidateResult | None = field(default=None, repr=False)
    is_from_run: bool = False
    variant_options: Mapping[str, Any] = field(default_factory=dict)
    voters: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @classmethod
    def from_step_result(cls, step_result: StepResult, settings: MethodSettings) -> CandidateResult:
        """Compact the ``step_result`` of the method with ``settings``."""
        spec = settings.spec
        ran_per_plane = settings.volume and not spec.supports_3d
        result = cls(
            name=step_result.name,
            title=spec.title,
            summary=f"{spec.summary} {spec.usage_notes}".strip(),
            origin="method",
            failure=step_result.failure or "",
            step=settings,
            polarity_source="estimated" if settings.foreground == "auto" else "chosen",
            notes=("This method has no 3D form, so it ran plane by plane.",) if ran_per_plane else (),
        )
        if step_result.labels is None:
            return result
        if step_result.split is None:
            return result.replace_labels(step_result.labels)
        class_masks = ClassMasks(step_result.split, settings, step_result.labels.foreground)
        return replace(result, packed_mask=class_masks.get_mask(settings.foreground), class_masks=class_masks)

    @property
    def mask(self) -> Mask:
        assert self.packed_mask
        return self.packed_mask.unpack()

    @property
    def mask_or_labels(self) -> Array:
        return self.mask if self.labels is None else self.labels.to_array()

    @property
    def kind(self) -> LabelKind:
        return "binary" if self.labels is None else self.labels.kind

    @property
    def as_volume(self) -> bool:
        return self.step is not None and self.step.as_volume

    @property
    def needs_splitting(self) -> bool:
        """Whether the watershed splits this result in an instance task. Layers are never changed."""
        return self.step.needs_splitting if self.step else self.origin == "vote" and self.kind == "binary"

    @property
    def scored_mask(self) -> PackedMask:
        mask = (self.held_out or self).packed_mask
        assert mask
        return mask

    @cached_property
    def content_digest(self) -> str:
        """Identifies the mask or the labels. A layer that is a copy of this result stores it."""
        assert self.packed_mask
        if self.labels is None:
            return self.packed_mask.digest.hex()
        return blake2b(np.ascontiguousarray(self.labels.labels).data).hexdigest()

    @cached_property
    def digest(self) -> Hashable:
        """Equal for results that get equal scores and equal labels."""
        content = self.content_digest, self.kind, self.labels and tuple(self.labels.class_names.items())
        held_out_digest = self.held_out and self.held_out.digest
        return content, held_out_digest, self.origin == "layer", self.as_volume, self.needs_splitting

    @property
    def settings(self) -> MethodSettings | None:
        return self.step if isinstance(self.step, MethodSettings) else None

    @property
    def foreground(self) -> Polarity | None:
        """The polarity in effect, "bright" or "dark", or None if the result has no polarity."""
        if not (self.class_masks and self.settings):
            return None
        polarity = self.settings.foreground
        return self.class_masks.estimated_polarity if polarity == "auto" else polarity

    @property
    def display_name(self) -> str:
        """The title with the key, or a layer's name."""
        return format_candidate_name(self.name, self.title)

    def get_labels(self, source: WorkingImage, *, use_held_out: bool = False) -> LabelImage:
        """Return the step's labels with the axes and spacing of ``source``. They must not be modified."""
        result = self.held_out if use_held_out and self.held_out else self
        return source.attach_geometry(result.labels or LabelImage(result.mask, "binary"))

    def draw_foreground(self, thumbnail: Thumbnail) -> Array:
        """Return ``thumbnail`` with the foreground outlined, unpacking only the displayed plane."""
        assert self.packed_mask
        return thumbnail.draw_outlines(self.packed_mask.unpack_plane(thumbnail.plane_index))

    def replace_labels(self, label_image: LabelImage) -> CandidateResult:
        """Return this result with ``label_image``, of which a binary one is stored only as bits."""
        labels = None if label_image.kind == "binary" else label_image
        return replace(self, packed_mask=PackedMask.from_mask(label_image.labels), labels=labels)

    def replace_held_out(self, label_image: LabelImage) -> CandidateResult:
        return replace(self, held_out=replace(self, held_out=None).replace_labels(label_image))

    def mark_as_variant(self, variant_options: Mapping[str, Any]) -> CandidateResult:
        """Return this result with the title and polarity source of the variant ``variant_options``."""
        if not variant_options:
            return self
        suffix = variant_options.get("channel") or f"{variant_options['foreground']} objects"
        title = f"{self.title}, {suffix}"
        return replace(self, title=title, polarity_source="variant", variant_options=variant_options)

    def replace_polarity(self, foreground: Polarity, polarity_source: PolaritySource) -> CandidateResult:
        assert self.class_masks
        assert self.settings
        if (foreground, polarity_source) == (self.settings.foreground, self.polarity_source):
            return self
        return replace(
            self,
            packed_mask=self.class_masks.get_mask(foreground),
            step=self.settings.model_copy(update={"foreground": foreground}),
            polarity_source=polarity_source,
        )

    def invert_polarity(self) -> CandidateResult:
        return self.replace_polarity("dark" if self.foreground == "bright" else "bright", "chosen")
