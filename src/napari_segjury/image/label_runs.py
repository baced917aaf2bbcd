"""Run-length encoding of label arrays, which have far fewer runs than pixels."""

from functools import cached_property

import numpy as np

from .._utils.types import Array


def find_constant_runs(*arrays: Array) -> tuple[Array, Array]:
    """Return the start indices and lengths of the runs over which all flat ``arrays`` are constant."""
    is_run_start = np.ones(len(arrays[0]) + 1, bool)
    np.not_equal(arrays[0][1:], arrays[0][:-1], out=is_run_start[1:-1])
    for array in arrays[1:]:
        is_run_start[1:-1] |= array[1:] != array[:-1]
    bounds = np.flatnonzero(is_run_start)
    return bounds[:-1], bounds[1:] - bounds[:-1]


def factorize_values(values: Array) -> tuple[Array, Array]:
    """Return ``np.unique(values, return_inverse=True)`` for a flat array, without sorting small integers."""
    if values.min() < 0 or int(values.max()) > 8 * len(values) + 256:
        return np.unique(values, return_inverse=True)
    indices = values.astype(np.intp, copy=False)
    is_present = np.bincount(indices) > 0
    return np.flatnonzero(is_present).astype(values.dtype), (np.cumsum(is_present) - 1)[indices]


def find_unique_labels(labels: Array) -> Array:
    """Return ``np.unique(labels)``, computed from the runs instead of by sorting the pixels."""
    flat_labels = labels.ravel()
    return factorize_values(flat_labels[find_constant_runs(flat_labels)[0]])[0]


class RunLengthLabels:
    """The sorted unique ``values`` of ``codes``, and each run's ``lengths`` and ``value_indices``."""

    def __init__(self, codes: Array) -> None:
        self.codes, flat_codes = codes, codes.ravel()
        starts, self.lengths = find_constant_runs(flat_codes)
        self.values, self.value_indices = factorize_values(flat_codes[starts])

    @property
    def rows(self) -> Array:
        """``codes`` as a 2D array, with its planes concatenated vertically."""
        return self.codes.reshape(-1, self.codes.shape[-1])

    @cached_property
    def counts(self) -> Array:
        """The pixel count of each of ``values``."""
        return np.bincount(self.value_indices, self.lengths)

    def map_values(self, replacements: Array) -> Array:
        """Return ``codes`` with ``values[i]`` replaced by ``replacements[i]``."""
        return np.repeat(replacements[self.value_indices], self.lengths).reshape(self.codes.shape)
