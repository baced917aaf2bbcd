"""A heuristic ranking of masks for images without a ground truth."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import cv2
import numpy as np
import pandas as pd

from .._utils.errors import InputError
from .._utils.parallel import raise_if_cancelled
from .._utils.types import Array, Mask
from ..fusion.voter_selection import NEAR_DUPLICATE_DICE
from ..image.bitmask import PackedMask, compute_pairwise_dice
from ..image.image import as_image
from ..image.scene import Scene, SceneType
from ..metrics.label_mapping import as_label_image
from ..options import Channel, ChannelAxis, PreprocessingOptions

_RANKING_NOTE = "This order is a guess, made without a ground truth. Annotate an image to measure it."

_MEASURE_WEIGHTS: Mapping[SceneType, Mapping[str, float]] = {
    "sparse": {
        "agreement": 0.2,
        "support": 0.5,
        "detail": 1,
        "edges": 0.55,
        "thinness": -0.65,
        "border": -0.65,
    },
    "packed": {"detail": 0.5, "contrast": 0.35, "thinness": -2, "largest": -1},
    "stained": {"stain": 1, "outline": -0.5},
}
_MAX_FIELD_FRACTION = 0.999
_SUPPORT_EXPONENT = 8  # a mask with Dice 0.92 counts half
_BORDER_WIDTH = 2
_FOOTPRINT = np.ones((3, 3), np.uint8)


def rank_without_truth(
    image: Any, masks: Mapping[Any, Any], *, channel_axis: ChannelAxis = "auto", channel: Channel = None
) -> pd.DataFrame:
    """Rank masks heuristically, from the image and from their agreement with each other.

    On a smooth background, a mask ranks high if it covers the image's detail, follows its edges and avoids
    its border. On stained tissue it must follow the haematoxylin. On other images without a background it
    must consist of many compact objects. Empty and full masks rank last. The result is a guess, as no input
    specifies the structure of interest.

    Parameters
    ----------
    image
        An `Image` or any array. Of a stack, five planes are sampled.
    masks
        A mapping from names to masks, as from `segment_all`.
    channel_axis
        The axis of the channels, or None if there are none.
    channel
        The channel from which the masks were made, as for `segment`. By default all channels.

    Returns
    -------
    pandas.DataFrame
        Indexed by method, best first, like `rank`. ``rank`` counts from 1 and is shared by ties. ``score`` is
        the sum of the other columns with the weights in ``attrs["weights"]``, which depend on
        ``attrs["scene"]``: "sparse", "stained" or "packed". ``agreement`` is the mean Dice with all masks,
        among which near-duplicates share one weight. ``detail`` is the mask's correlation with the local edge
        strength. ``outline`` is the fraction of pixels on its boundary.
    """
    if not isinstance(masks, Mapping) or not masks:
        raise InputError("rank_without_truth needs a mapping from names to masks, as segment_all returns.")
    channel = PreprocessingOptions.from_fields(channel=channel).channel
    scene = Scene(as_image(image, channel_axis=channel_axis), channel)
    measurer, weights = _MaskMeasurer(scene), _MEASURE_WEIGHTS[scene.scene_type]
    packed_masks, measures_by_digest = [], {}
    for name, mask in masks.items():
        subsampled = _subsample_mask(scene, name, mask)
        packed_masks.append(packed := PackedMask.from_mask(subsampled))
        if packed.digest not in measures_by_digest:
            measures_by_digest[packed.digest] = measurer.measure_mask(subsampled)
    rows = [measures_by_digest[packed.digest] for packed in packed_masks]
    measures = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    area_fractions = measures.pop("area")
    is_informative = (area_fractions > 0) & (area_fractions < _MAX_FIELD_FRACTION)
    measures = _compute_agreement(packed_masks, is_informative) | measures
    weighted_sum = np.sum([weight * measures[key] for key, weight in weights.items()], axis=0)
    scores = np.where(is_informative, weighted_sum.round(6), np.nan)
    ranks = pd.Series(scores).rank(method="min", ascending=False, na_option="bottom").to_numpy(int)
    names = pd.Index(list(masks), name="method", tupleize_cols=False)
    table = pd.DataFrame({"rank": ranks, "score": scores, **measures}, index=names)
    ranking = table.iloc[np.lexsort((list(map(str, masks)), ranks))]
    ranking.attrs = {
        "note": _RANKING_NOTE,
        "uninformative": list(names[~is_informative]),
        "scene": scene.scene_type,
        "weights": dict(weights),
    }
    return ranking


def _subsample_mask(scene: Scene, name: Hashable, mask: Any) -> Mask:
    raise_if_cancelled()
    labels = as_label_image(mask, f"The mask {name!r}").labels
    if labels.shape != scene.spatial_shape:
        raise InputError(
            f"The mask {name!r} has shape {labels.shape}, but the image has {scene.spatial_shape}. "
            "All masks must be of this image."
        )
    return scene.subsample_labels(labels)


class _MaskMeasurer:
    """Computes the measures that `_MEASURE_WEIGHTS` combines, for masks from `Scene.subsample_labels`."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._field_area = scene, np.count_nonzero(scene.field_mask)
        self._detail = self._standardize(np.log(scene.local_gradient + 0.02)[..., None])
        self._edge_strength = np.minimum(scene.gradient, 1)
        self._total_edge_energy = max(float(np.square(self._edge_strength).sum()), 1e-3)
        border_mask = np.ones(scene.field_mask.shape, bool)
        border_mask[:, _BORDER_WIDTH:-_BORDER_WIDTH, _BORDER_WIDTH:-_BORDER_WIDTH] = False
        self._border_indices = np.flatnonzero(border_mask)
        if scene.scene_type != "sparse":
            is_stained = scene.scene_type == "stained"
            self._signal = self._standardize(scene.stain[..., None] if is_stained else scene.pixels)

    def measure_mask(self, mask: Mask) -> dict[str, float]:
        in_field = mask & self._scene.field_mask
        area, fraction = int(np.count_nonzero(mask)), np.count_nonzero(in_field) / self._field_area
        boundary = np.array(
            [cv2.morphologyEx(plane.view(np.uint8), cv2.MORPH_GRADIENT, _FOOTPRINT) for plane in mask]
        ).view(bool)
        boundary_area = np.count_nonzero(boundary)
        normalization = self._field_area * math.sqrt(fraction * (1 - fraction)) or math.inf
        measures = {
            "area": fraction,
            "detail": _sum_selected(self._detail, in_field)[0] / normalization,
            "outline": boundary_area / mask.size,
            "thinness": np.count_nonzero(boundary & mask) / max(area, 1),
        }
        if self._scene.scene_type == "sparse":
            strengths = self._edge_strength.take(np.flatnonzero(boundary))
            precision = strengths.sum() / max(boundary_area, 1)
            recall = np.square(strengths).sum() / self._total_edge_energy
            return measures | {
                "edges": math.sqrt(precision * recall),
                "border": np.count_nonzero(mask.take(self._border_indices)) / len(self._border_indices),
            }
        correlations = _sum_selected(self._signal, in_field) / normalization
        if self._scene.scene_type == "stained":
            return measures | {"stain": correlations[0]}
        largest_area = sum(map(_compute_largest_component_area, mask))
        return measures | {"contrast": math.hypot(*correlations), "largest": largest_area / max(area, 1)}

    def _standardize(self, values: Array) -> Array:
        """Return ``(..., channel)`` ``values`` with mean 0 and a total variance of 1 within the field."""
        field_mask = self._scene.field_mask
        means = _sum_selected(values, field_mask)[: values.shape[-1]] / self._field_area
        centered = values - means.astype(np.float32)
        variance = _sum_selected(centered**2, field_mask).sum() / self._field_area
        return centered / max(math.sqrt(variance), 1e-3)


def _sum_selected(values: Array, selection: Mask) -> Array:
    """Return the sum of each channel of ``(plane, y, x[, channel])`` ``values`` over ``selection``."""
    selected_rows = selection.view(np.uint8).reshape(-1, selection.shape[-1])
    means = cv2.mean(values.reshape(*selected_rows.shape, -1), selected_rows)
    return np.multiply(means, np.count_nonzero(selection))


def _compute_largest_component_area(plane: Mask) -> int:
    statistics = cv2.connectedComponentsWithStats(plane.view(np.uint8))[2]
    return int(statistics[1:, cv2.CC_STAT_AREA].max(initial=0))


def _compute_agreement(masks: list[PackedMask], is_informative: Array) -> dict[str, Array]:
    """Return each mask's similarity to the informative masks, of which near-duplicates share one weight."""
    dice = compute_pairwise_dice(masks)
    weights = is_informative / np.maximum((dice > NEAR_DUPLICATE_DICE).sum(axis=1), 1)
    weights /= max(weights.sum(), 1e-9)
    return {"agreement": dice @ weights, "support": dice**_SUPPORT_EXPONENT @ weights}
