"""Tao's threshold: the gray level that minimizes the normalized cut of the pixel graph."""

import math
from itertools import product

import numpy as np

from ..._utils.errors import MethodFailed
from ..._utils.parallel import raise_if_cancelled
from ..._utils.types import Array
from ...image.exposure import count_levels
from ...image.preprocessed_image import PreprocessedImage
from ..spec import MethodSpec, Parameter


def threshold_normalized_cut(
    image: PreprocessedImage, radius: float, grey_scale: float, distance_scale: float
) -> float:
    """Return the threshold in the units of ``image``.

    Pixels closer than ``radius`` are connected with weight exp(−(Δgray / grey_scale)² − (distance /
    distance_scale)²).
    """
    gray_levels = np.arange(256)
    similarity = np.exp(-(((gray_levels[:, None] - gray_levels) / grey_scale) ** 2))
    affinity = similarity * _compute_weighted_cooccurrence(image, radius, distance_scale)
    # Summing the off-diagonal blocks directly avoids cancellation when the cut weight is small.
    cut_weights = np.diagonal(affinity.cumsum(axis=0)[:, ::-1].cumsum(axis=1)[:, ::-1], offset=1)
    degrees = affinity.sum(axis=1)
    lower_volumes, upper_volumes = degrees.cumsum()[:-1], degrees[::-1].cumsum()[-2::-1]
    candidates = np.flatnonzero((lower_volumes > 0) & (upper_volumes > 0) & (degrees[:-1] > 0))
    if candidates.size == 0:
        raise MethodFailed("The image has only one grey level.")
    normalized_cuts = (
        cut_weights[candidates] / lower_volumes[candidates]
        + cut_weights[candidates] / upper_volumes[candidates]
    )
    return image.histogram8.get_upper_edge(int(candidates[normalized_cuts.argmin()]))


def _compute_weighted_cooccurrence(image: PreprocessedImage, radius: float, distance_scale: float) -> Array:
    """Return the ``(256, 256)`` sums of spatial weights over ordered pixel pairs closer than ``radius``."""
    gray, valid_mask = image.gray8, image.valid_mask
    high_bytes = gray.astype(np.uint16) << 8
    relative_spacing = np.divide(image.spacing, min(image.spacing))
    max_offsets = [min(math.ceil(radius) - 1, size - 1) for size in gray.shape]
    forward_weights = np.zeros(256 * 256)
    for offset in product(*(range(-max_offset, max_offset + 1) for max_offset in max_offsets)):
        distance = math.hypot(*(offset * relative_spacing))
        if offset <= (0,) * gray.ndim or distance >= radius:
            continue
        raise_if_cancelled()
        source_slices = tuple(slice(max(-step, 0), -step if step > 0 else None) for step in offset)
        target_slices = tuple(slice(max(step, 0), step if step < 0 else None) for step in offset)
        pairs = high_bytes[source_slices] | gray[target_slices]
        pairs = (
            pairs.ravel()
            if valid_mask is None
            else pairs[valid_mask[source_slices] & valid_mask[target_slices]]
        )
        forward_weights += count_levels(pairs, 256 * 256) * math.exp(-((distance / distance_scale) ** 2))
    matrix = forward_weights.reshape(256, 256)
    return matrix + matrix.T + np.diag(image.histogram8.counts)


NORMALIZED_CUT_THRESHOLD_SPEC = MethodSpec(
    key="TNC",
    title="Normalised-cut threshold",
    summary="Chooses the threshold that separates the fewest similar neighbours, relative to the class "
    "sizes.",
    citation="Tao et al. 2008",
    family="graph",
    threshold_function=threshold_normalized_cut,
    parameters=(
        Parameter("radius", "Pixels closer than this distance are connected.", 2.0, 1.5, 6.0),
        Parameter(
            "grey_scale", "The grey-level difference at which the edge weight falls to 1/e.", 25.0, 1.0, 255.0
        ),
        Parameter(
            "distance_scale", "The distance in pixels at which the edge weight falls to 1/e.", 2.0, 0.5, 20.0
        ),
    ),
    supports_3d=True,
    seconds_per_megapixel=0.01,
)
