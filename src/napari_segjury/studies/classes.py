"""One numbering of the classes for all files of a class task."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ..image.label_array import Color
from ..image.label_blending import MIN_BLENDABLE_VALUE
from ..image.label_image import LabelImage, match_all_classes
from ..image.label_runs import RunLengthLabels, find_unique_labels

_MAX_ROUNDING_DIFFERENCE = 3  # between gray values that denote one class, such as 127 and 128
_MIN_CLASS_SEPARATION = 16  # from those to the other classes; closer values are codes, not gray levels


@dataclass(frozen=True, eq=False)
class ClassInventory:
    """The ``labels`` in the annotated pixels of one ground truth, and the ``legend`` of its named classes."""

    labels: frozenset[int] = frozenset()
    legend: LabelImage | None = None

    @classmethod
    def from_labels(cls, labels: LabelImage) -> Self:
        values = find_unique_labels(labels.labels if labels.region is None else labels.labels[labels.region])
        legend = _make_legend(labels.class_names, labels.class_colors) if labels.class_names else None
        return cls(frozenset(map(int, values.tolist())), legend)


@dataclass(frozen=True, eq=False)
class ClassNumbering:
    """The conversion of each mask to the class values of the study.

    Attributes
    ----------
    legend
        One pixel per named class, or None if no class has a name.
    aliases
        For each gray value that is a rounding variant of a more frequent one, that value.
    """

    legend: LabelImage | None = None
    aliases: Mapping[int, int] = field(default_factory=dict)

    @classmethod
    def from_inventories(cls, inventories: Sequence[ClassInventory]) -> Self:
        if legends := [inventory.legend for inventory in inventories if inventory.legend]:
            return cls(legend=merge_class_legends(legends))
        return cls(aliases=_find_value_aliases([inventory.labels for inventory in inventories]))

    @property
    def class_names(self) -> dict[int, str]:
        return dict(self.legend.class_names) if self.legend else {}

    @property
    def has_white_class(self) -> bool:
        """Whether white is a class in some file, so that it must not be the background of another."""
        colors = self.legend.class_colors if self.legend else {}
        return any(self.class_names[label] == "white" for label in colors)

    def convert_labels(self, labels: LabelImage) -> LabelImage:
        if self.legend:
            return labels.match_classes(self.legend)
        if not self.aliases:
            return labels
        runs = RunLengthLabels(labels.labels)
        values = np.array([self.aliases.get(value, value) for value in runs.values.tolist()])
        return replace(labels, labels=runs.map_values(values.astype(np.min_scalar_type(values.max()))))


def merge_class_legends(legends: list[LabelImage]) -> LabelImage:
    """Return a legend with one label for each class in ``legends``, independently of their order.

    The legend with the most classes keeps its labels. If all are numbered alphabetically, as polygon files
    are, so is the result, which then equals the numbering of a file that has every class.
    """
    largest_first = sorted(
        legends, key=lambda legend: (-len(legend.class_names), sorted(legend.class_names.items()))
    )
    merged = match_all_classes(largest_first)[0]
    if all(map(_is_numbered_alphabetically, legends)):
        return _make_legend(dict(enumerate(sorted(merged.class_names.values()), start=1)), {})
    return _make_legend(dict(sorted(merged.class_names.items())), merged.class_colors)


def _find_value_aliases(label_sets: Sequence[frozenset[int]]) -> dict[int, int]:
    """Map each gray value to a nearly equal, more frequent one that never occurs in the same file."""
    counts = Counter(label for labels in label_sets for label in labels)
    aliases = {}
    for value in counts:
        neighbors = {other for other in counts if abs(other - value) < _MIN_CLASS_SEPARATION}
        target = max(neighbors, key=lambda other: (counts[other], other))
        if (
            target != value
            and MIN_BLENDABLE_VALUE <= min(neighbors) <= max(neighbors) <= 255
            and max(neighbors) - min(neighbors) <= _MAX_ROUNDING_DIFFERENCE
            and all(len(labels & neighbors) <= 1 for labels in label_sets)
        ):
            aliases[value] = target
    return dict(sorted(aliases.items()))


def _make_legend(names: Mapping[int, str], colors: Mapping[int, Color]) -> LabelImage:
    return LabelImage(np.array([sorted(names)]), "classes", class_names=names, class_colors=colors)


def _is_numbered_alphabetically(legend: LabelImage) -> bool:
    return not legend.class_colors and legend.class_names == dict(
        enumerate(sorted(legend.class_names.values()), 1)
    )
