"""The majority vote of several steps."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from .._utils.errors import InputError, MethodFailed
from .._utils.types import Shape
from ..fusion.fuse import fuse
from ..fusion.majority import fuse_binary_majority
from ..image.image import Image
from ..image.label_image import LabelImage, match_all_classes
from ..learning.models import TrainedModel
from ..methods.runner import map_steps
from ..methods.settings import MethodSettings
from ..methods.step import FeatureCache, IntensityDependence, Step, TileSampler, TilingPlan
from ..options import Channel, Task
from .tasks import InstanceSplitting, convert_to_task, get_default_splitting
from .tissue import TissuePreset

Voter = Annotated[MethodSettings | TrainedModel | TissuePreset, Field(discriminator="kind")]


class Vote(Step):
    """Gives each pixel the label of more than half of the voters, or else the background."""

    kind: Literal["vote"] = "vote"
    vote_on: Task = Field(default="binary", exclude_if=lambda task: task == "binary")
    """The kind to which each voter's labels are converted before they are fused."""
    voters: tuple[Voter, ...] = Field(min_length=2, max_length=255)
    splittings: tuple[InstanceSplitting | None, ...] = Field(default=(), exclude_if=lambda items: not items)
    """In a vote on instances, the splitting of each voter's labels. Empty for the defaults."""

    @model_validator(mode="after")
    def _validate_voter_tasks(self) -> Self:
        if self.vote_on == "classes" and any(voter.task != "classes" for voter in self.voters):
            raise InputError("Every voter in a vote on classes must return class labels.")
        if self.splittings and (self.vote_on != "instances" or len(self.splittings) != len(self.voters)):
            raise InputError("Only a vote on instances has splittings, and it needs one for each voter.")
        return self

    @classmethod
    def from_steps(cls, steps: Iterable[Step], task: Task = "binary") -> Self:
        """Return the vote of ``steps`` for ``task``. Steps that are all binary vote on the foreground."""
        voters = tuple(steps)
        is_binary = task != "classes" and all(voter.task == "binary" for voter in voters)
        return cls.from_fields(voters=voters, vote_on="binary" if is_binary else task)

    @property
    def task(self) -> Task:
        return self.vote_on

    @property
    def as_volume(self) -> bool:
        return any(voter.as_volume for voter in self.voters)

    @property
    def needs_splitting(self) -> bool:
        return self.task == "binary" and any(voter.needs_splitting for voter in self.voters)

    @property
    def format_version(self) -> int:
        return max(1 if self.task == "binary" else 2, *(voter.format_version for voter in self.voters))

    @property
    def can_calibrate(self) -> bool:
        return all(voter.can_calibrate for voter in self.voters)

    @property
    def channel(self) -> Channel:
        channels = {voter.channel for voter in self.voters}
        return channels.pop() if len(channels) == 1 else None

    @property
    def intensity_dependence(self) -> IntensityDependence:
        dependences = {voter.intensity_dependence for voter in self.voters}
        return (
            "absolute" if "absolute" in dependences else "relative" if "relative" in dependences else "none"
        )

    def get_voters(self) -> tuple[Step, ...]:
        return self.voters

    def get_splittings(self) -> tuple[InstanceSplitting | None, ...]:
        """Return the splitting that is applied to each voter's labels before they are fused."""
        return self.splittings or tuple(get_default_splitting(voter, self.task) for voter in self.voters)

    def predict(self, image: Image, cache: FeatureCache | None = None) -> LabelImage:
        steps = {str(index): voter for index, voter in enumerate(self.voters)}
        cache = cache or FeatureCache(cache_planes=False)
        outcomes = map_steps(image, steps, lambda result: (result.labels, result.failure), cache=cache)
        voter_labels = []
        for labels, failure in outcomes.values():
            if labels is None:
                raise MethodFailed(failure or "")
            voter_labels.append(labels)
        return self.fuse_labels(voter_labels)

    def fuse_labels(self, voter_labels: Sequence[LabelImage]) -> LabelImage:
        converted = [
            convert_to_task(labels, self.task, splitting=splitting, as_volume=voter.as_volume)
            for voter, splitting, labels in zip(self.voters, self.get_splittings(), voter_labels, strict=True)
        ]
        return fuse_for_task(converted, self.task)

    def plan_tiling(self, samples: TileSampler) -> TilingPlan | None:
        """Return one plan for all voters if they can share tiles, so that each tile is decoded only once."""
        plans = [plan for voter in self.voters if (plan := samples.get_plan(voter))]
        if self.task == "instances" or len(plans) < len(self.voters):
            return None
        if any(plan.alignment > 1 or plan.needs_specimen_cleanup for plan in plans):
            return None
        step = self.replace(voters=[plan.step for plan in plans])
        return replace(plans[0], step=step, halo=max(plan.halo for plan in plans))

    def rescale(self, factor: float) -> Self:
        splittings = tuple(splitting and splitting.rescale(factor) for splitting in self.splittings)
        return self._map_voters(lambda voter: voter.rescale(factor)).replace(splittings=splittings)

    def rescale_cleanup(self, factor: float) -> Self:
        return self._map_voters(lambda voter: voter.rescale_cleanup(factor))

    def calibrate(self, images: Sequence[Image]) -> Self:
        return self._map_voters(lambda voter: voter.calibrate(images))

    def adapt_to_channels(self, image: Image) -> Self:
        return self._map_voters(lambda voter: voter.adapt_to_channels(image))

    def resolve_shared_defaults(self, shapes: Collection[Shape]) -> Self:
        return self._map_voters(lambda voter: voter.resolve_shared_defaults(shapes))

    def describe(self) -> str:
        return "Majority vote of: " + "; ".join(voter.describe().rstrip(".") for voter in self.voters)

    def _map_voters(self, transform: Callable[[Step], Step]) -> Self:
        return self.replace(voters=tuple(map(transform, self.voters)))


def fuse_for_task(voter_labels: Sequence[LabelImage], task: Task) -> LabelImage:
    """Return the majority vote of ``voter_labels``. A single label image is returned unchanged.

    In a binary task, or if all of them are binary, they vote on the foreground. Otherwise they vote on
    objects or classes, and must already be converted to ``task``.
    """
    first = voter_labels[0]
    if len(voter_labels) == 1:
        return first
    if task == "binary" or all(labels.kind == "binary" for labels in voter_labels):
        mask = fuse_binary_majority([labels.labels for labels in voter_labels])
        return LabelImage.from_image(mask, "binary", first)
    if task == "instances":
        return LabelImage.from_image(np.asarray(fuse(voter_labels, mode="objects")), task, first)
    matched = match_all_classes(list(voter_labels))
    return replace(matched[0], labels=np.asarray(fuse(matched, mode="classes")))
