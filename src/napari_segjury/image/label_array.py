"""Class matching by color or name, and the ndarray subclass that carries class names and axes."""

from collections.abc import Callable, Mapping
from itertools import count, product
from typing import Any, Self

import numpy as np

from .._utils.types import Array
from ..options import LabelKind

Color = tuple[int, int, int]
"""8-bit red, green and blue."""

_MAX_COLOR_DIFFERENCE = 21  # per component: the error that JPEG compression leaves in a class color
_MAX_APPROXIMATE_PAIRS = 1024  # more unmatched pairs than this are the random colors of instances


def match_class_labels(
    names: Mapping[int, str],
    colors: Mapping[int, Color],
    reference_names: Mapping[int, str],
    reference_colors: Mapping[int, Color],
) -> dict[int, int]:
    """Return the reference label of each class that the reference also has, one to one.

    Equal colors match first, then nearly equal colors, then names regardless of case. Colors take precedence
    because a color's name depends on the other colors in its file.
    """
    labels_by_color = {color: label for label, color in reference_colors.items()}
    matches = {label: labels_by_color[color] for label, color in colors.items() if color in labels_by_color}
    unmatched_labels = colors.keys() - matches.keys()
    unmatched_reference_labels = reference_colors.keys() - matches.values()
    candidates: list[tuple[int, int]] = []
    if len(unmatched_labels) * len(unmatched_reference_labels) <= _MAX_APPROXIMATE_PAIRS:
        differences = {
            (label, other): max(
                abs(a - b) for a, b in zip(colors[label], reference_colors[other], strict=True)
            )
            for label, other in product(sorted(unmatched_labels), sorted(unmatched_reference_labels))
        }
        close_pairs = (
            pair for pair, difference in differences.items() if difference <= _MAX_COLOR_DIFFERENCE
        )
        candidates += sorted(close_pairs, key=differences.__getitem__)
    labels_by_name = {name.casefold(): label for label, name in reference_names.items()}
    candidates += [
        (label, labels_by_name[name.casefold()])
        for label, name in names.items()
        if name.casefold() in labels_by_name
    ]
    matched_reference_labels = set(matches.values())
    for label, reference_label in candidates:
        if label not in matches and reference_label not in matched_reference_labels:
            matches[label] = reference_label
            matched_reference_labels.add(reference_label)
    return matches


def complete_label_mapping(
    matches: Mapping[int, int], labels: set[int], reference_labels: set[int]
) -> dict[int, int]:
    """Extend ``matches`` to all ``labels``. An unmatched label is kept unless ``reference_labels`` has it."""
    unused_labels = count(max(labels | reference_labels) + 1)
    return {
        label: matches.get(label) or (next(unused_labels) if label in reference_labels else label)
        for label in sorted(labels)
    }


class LabelArray(np.ndarray):
    """Labels with the ``kind``, ``class_names``, ``class_colors`` and ``axes`` of their `LabelImage`.

    Views, copies and pickles keep these attributes, and the results of ufuncs are plain arrays. ``axes`` is
    empty once an operation has changed the number of axes or moved the time axis.
    """

    kind: LabelKind
    class_names: Mapping[int, str]
    class_colors: Mapping[int, Color]
    axes: str

    def __new__(
        cls,
        labels: Array,
        kind: LabelKind,
        class_names: Mapping[int, str],
        class_colors: Mapping[int, Color],
        axes: str,
    ) -> Self:
        array = labels.view(cls)
        array.kind, array.axes = kind, axes
        array.class_names, array.class_colors = class_names, class_colors
        return array

    def __array_finalize__(self, source: Any) -> None:
        is_label_array = isinstance(source, LabelArray)
        self.kind = source.kind if is_label_array else "instances"
        self.class_names = source.class_names if is_label_array else {}
        self.class_colors = source.class_colors if is_label_array else {}
        self.axes = source.axes if is_label_array and source.ndim == self.ndim else ""

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        if array is self:  # an in-place operation
            return self
        return array[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: Any, /) -> Any:
        return LabelArray, (np.asarray(self), self.kind, self.class_names, self.class_colors, self.axes)

    # NumPy calls __array_finalize__ before it permutes the axes, so permutations need their own check.
    def transpose(self, *axes: Any) -> Any:
        return self._permute_axes(lambda array: array.transpose(*axes))

    def swapaxes(self, axis1: Any, axis2: Any, /) -> Any:
        return self._permute_axes(lambda array: array.swapaxes(axis1, axis2))

    @property
    def T(self) -> Any:
        return self.transpose()

    def _permute_axes(self, permute: Callable[[Array], Array]) -> LabelArray:
        time_marker = np.empty([2 if axis in "PT" else 1 for axis in self.axes.rjust(self.ndim)])
        axes = self.axes if permute(time_marker).shape == time_marker.shape else ""
        return LabelArray(permute(np.asarray(self)), self.kind, self.class_names, self.class_colors, axes)
