"""`compare`, the public function that scores masks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from .._utils.errors import InputError
from .._utils.parallel import map_parallel
from ..image.ground_truth import GroundTruth
from ..image.image import has_frame_axis
from ..image.label_decoding import apply_label_options, is_fallback_background
from ..image.label_image import LabelImage, get_axes, match_singleton_axes
from ..metrics.label_mapping import as_label_image
from ..metrics.scorer import NamedPrediction, name_annotations
from ..metrics.scoring_region import check_shape
from ..metrics.spec import Scores
from ..options import LabelOptions, ObjectKind, ScoringMode, ScoringOptions
from .evaluator import Evaluator


def compare(
    truth: Any,
    masks: Any,
    *,
    indices: str | Iterable[str] | None = None,
    spacing: float | Sequence[float] | None = None,
    region: Any = None,
    mode: ScoringMode = "foreground",
    background: int | None = None,
    target: int | Sequence[int] | None = None,
    band: float | None = None,
    tolerance: float | None = None,
    iou: float = 0.5,
    kind: ObjectKind | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> pd.DataFrame:
    """Score masks against a ground truth.

    Parameters
    ----------
    truth
        A 2D or 3D mask or a time series of them, or a list with one per annotator. Each metric is then the
        mean over the annotators.
    masks
        A mapping from names to masks, such as `segment_all` returns; a list of masks; or one mask.
    indices
        The metrics: keys of `INDICES`, and the groups "jury", "overlap", "partition", "boundary", "objects"
        or "all". By default every pixel and boundary metric.
    spacing
        The distance between pixels: one number, or one per spatial axis. By default the pixel size in µm of
        ``truth`` if it is an `Image` that has one, and otherwise 1.
    region
        A mask of the annotated pixels. The others count as outside the image.
    mode
        "foreground": non-zero is foreground. "regions": partition metrics treat each value as a region.
        "classes": each value is a class with its own row, followed by a row "mean". Classes are matched by
        name or color if both masks have those, and otherwise by value.
    background
        The value of the background, if it is not 0. Beside a mask that is numbered from 1, such as an ilastik
        export, it applies only to the masks without a 0. In the mode "classes" it gets no row.
    target
        The class or classes of ``truth`` that are foreground.
    band, tolerance
        The maximum distance from the boundary for BHD and for SURFACE_DICE, in the unit of ``spacing``. By
        default 5 and 2 times the smallest spacing.
    iou
        The minimum intersection over union of two matching objects.
    kind
        What several values in one mask represent: "instances", each an object, or "classes", whose connected
        components are the objects. By default they are classes if there are few and they are disconnected.
    progress
        Called with the number of scored masks and their total.

    Returns
    -------
    pandas.DataFrame
        One row per name, or per name and class, and one column per metric. Its ``attrs`` hold the "reasons"
        for each NaN or infinity, the "uninformative" masks (empty, full or no better than chance), the
        "failures" of `segment_all`, the "unit" of distances, "notes" on how masks were decoded, and for
        several annotators the "ceiling": their scores against each other.

    Examples
    --------
    >>> compare([[1, 1], [0, 0]], {"mine": [[1, 0], [0, 0]]}, indices=["JI", "HAUSD"]).loc["mine"].tolist()
    [0.5, 1.0]
    """
    optional_arguments = {
        "indices": indices,
        "spacing": spacing,
        "background": background,
        "target": target,
        "band": band,
        "tolerance": tolerance,
        "kind": kind,
    }
    # Validating the arguments that are None takes as long as scoring a small mask.
    options = ScoringOptions.from_fields(
        mode=mode, iou=iou, **{name: value for name, value in optional_arguments.items() if value is not None}
    )
    masks_by_name = _as_named_masks(masks)
    convert_mask = partial(
        as_label_image,
        exact=mode == "regions" or kind == "instances",
        is_volume=isinstance(options.spacing, tuple) and len(options.spacing) == 3,
    )
    ground_truth = _build_ground_truth(truth, region, convert_mask)
    fallback_options = None

    def name_mask(name: Any) -> NamedPrediction:
        title = f"The mask {name!r}" if masks_by_name is masks or len(masks_by_name) > 1 else "The mask"
        prediction = match_singleton_axes(convert_mask(masks_by_name[name], title), ground_truth.shape)
        return title, _apply_fallback_background(prediction, title, fallback_options)

    all_masks = chain(ground_truth.annotations, (name_mask(name)[1] for name in masks_by_name))
    if mode != "classes" and is_fallback_background(options.background, all_masks):
        fallback_options = LabelOptions(fallback_background=options.background, kind=options.kind)
        options = options.replace(background=None)
        annotations = tuple(
            _apply_fallback_background(annotation, "The ground truth", fallback_options)
            for annotation in ground_truth.annotations
        )
        ground_truth = replace(ground_truth, annotations=annotations)
    time_series = next((mask for mask in masks_by_name.values() if has_frame_axis(get_axes(mask))), None)
    evaluator = Evaluator(
        ground_truth,
        options,
        # A mask provides its time axis, but not its spacing.
        example_mask=None
        if time_series is None
        else replace(convert_mask(time_series, "The mask"), spacing=None),
    )

    def score_mask(name: Any) -> tuple[Scores, tuple[str, ...]]:
        title, prediction = name_mask(name)
        return evaluator.score_labels(prediction, name=title), prediction.notes

    scores: Sequence[Scores]
    mask_notes: Sequence[tuple[str, ...]]
    if mode == "classes":
        predictions = map_parallel(name_mask, masks_by_name)
        mask_count = len(predictions)
        scores = evaluator.score_predictions(
            predictions, progress and (lambda done, total: progress(done * mask_count // total, mask_count))
        )
        mask_notes = [prediction.notes for _, prediction in predictions]
    else:
        scores, mask_notes = zip(*map_parallel(score_mask, masks_by_name, progress=progress), strict=True)
    table = evaluator.build_score_table(dict(zip(masks_by_name, scores, strict=True)))
    table.attrs["failures"] = dict(getattr(masks, "failures", {}))
    table.attrs["notes"] += [note for notes in mask_notes for note in notes]
    return table


def _apply_fallback_background(
    label_image: LabelImage, name: str, options: LabelOptions | None
) -> LabelImage:
    if options is None or label_image.labels.dtype == np.bool_ or not label_image.labels.all():
        return label_image
    return apply_label_options(label_image, options, name)


def _build_ground_truth(
    truth: Any, region: Any, convert_mask: Callable[[Any, str], LabelImage]
) -> GroundTruth:
    sources = truth if _is_sequence_of_masks(truth) else [truth]
    if not len(sources):
        raise InputError("There is no ground truth. Pass one, or a list with one for each annotator.")
    names = name_annotations(len(sources))
    annotations = tuple(map(convert_mask, sources, names, strict=True))
    for annotation, name in zip(annotations, names, strict=True):
        check_shape(annotation.labels, annotations[0].labels.shape, name)
    return GroundTruth(annotations, None if region is None else convert_mask(region, "The region").foreground)


def _as_named_masks(masks: Any) -> Mapping[Any, Any]:
    if _is_sequence_of_masks(masks):
        masks = {f"mask {number}": mask for number, mask in enumerate(masks, start=1)}
    if not isinstance(masks, Mapping):
        return {"mask": masks}
    if not masks:
        reason = next(iter(getattr(masks, "failures", {}).values()), None)
        cause = f"Every method failed: {reason}" if reason else "Pass a mapping from names to masks."
        raise InputError(f"There is no mask to score. {cause}")
    return masks


def _is_sequence_of_masks(source: Any) -> bool:
    """Return whether ``source`` is a list of masks, as opposed to one mask written as a list of rows."""
    if not isinstance(source, list | tuple):
        return False
    return not source or isinstance(source[0], LabelImage) or len(np.shape(source[0])) >= 2
