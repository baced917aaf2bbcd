"""The operations that produce candidate results and plot data. Each runs in a background job."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._utils.errors import ErrorMessage, InputError
from .._utils.parallel import map_unordered
from .._utils.types import Array, Mask
from ..fusion.fuse import PRESETS, FusionInput, fuse_label_images
from ..image.image import Image
from ..image.label_image import LabelImage
from ..image.preprocessing import Preprocessing
from ..methods.api import build_extra_candidates, select_method_settings
from ..methods.cellpose_adapter import has_default_weights
from ..methods.registry import METHODS, TRAINED_SPECS, VOTE_KEY, select_methods
from ..methods.runner import run_step, run_steps
from ..methods.settings import MethodSettings, build_method_settings
from ..methods.spec import Number, Parameter, format_parameter_value
from ..methods.step import FeatureCache
from ..options import Channel, FusionMethod, Task
from .image_source import WorkingImage
from .jobs import ProgressCallback
from .ranking import LazyMaskMapping, Ranking, Reference
from .results import CandidateResult
from .tasks import TaskConverter

if TYPE_CHECKING:
    from ..recipe.vote import Vote


_FUSION_DESCRIPTIONS: dict[FusionMethod, tuple[str, str, str]] = {
    "majority": (VOTE_KEY, "Majority vote", "The pixels that more than half of the voters mark."),
    "staple": ("STAPLE", "STAPLE", "A vote that weights each voter by its estimated reliability."),
}
"""The name, title and summary of each fusion method's result."""
_FUSION_MODES: dict[Task | None, str] = {
    None: "auto",
    "binary": "foreground",
    "instances": "objects",
    "classes": "classes",
}
_AUTOMATIC_VOTER_COUNT = 3

_CURVE_POINT_COUNT = 11
_THRESHOLD_CURVE_POINT_COUNT = 44
_CURVE_RANGE_FACTOR = 4  # a curve spans value / 4 to 4 * value
_MAX_LINEAR_RANGE = 110


def run_methods(
    image: Image,
    methods: str | Sequence[str],
    options: Mapping[str, Any],
    progress: ProgressCallback,
    task: Task | None = None,
) -> Iterator[CandidateResult]:
    """Yield the result of each of ``methods``, given as keys or groups, as it finishes.

    "all" includes the variants of `build_extra_candidates`. For the ``task`` "classes", only methods that
    return classes run.
    """
    cache = FeatureCache()
    steps = {}
    if task != "classes" and select_methods(methods):
        steps = select_method_settings(image, methods, options, cache=cache)
    # These compete only in the task. Cellpose's large download starts only if the user selects its group.
    task_keys = [
        key
        for key in select_methods(methods, task=task)
        if METHODS[key].is_plugin
        and key not in steps
        and (methods != "all" or not METHODS[key].needs_download or has_default_weights())
    ]
    steps |= build_method_settings(task_keys, options)
    variants = build_extra_candidates(image, options, cache) if methods == "all" and task != "classes" else {}
    steps |= variants
    progress(0, len(steps))
    with closing(run_steps(image, steps, cache=cache)) as step_results:
        for completed_count, step_result in enumerate(step_results, start=1):
            settings = steps[step_result.name]
            result = replace(CandidateResult.from_step_result(step_result, settings), is_from_run=True)
            variant_options = settings.to_options().items() if result.name in variants else ()
            yield result.mark_as_variant(
                {
                    name: value
                    for name, value in variant_options
                    if name in ("channel", "foreground") and options.get(name) != value
                }
            )
            progress(completed_count, len(steps))


def run_method(source: WorkingImage, name: str, settings: MethodSettings) -> CandidateResult:
    """Run one method, reusing the preprocessed image that ``source`` has cached."""
    step_result = run_step(source.image, settings, name, source.get_feature_cache(settings.preprocessing))
    return CandidateResult.from_step_result(step_result, settings)


def format_result_name(settings: MethodSettings, variant_options: Mapping[str, Any]) -> str:
    """Return the method's key, followed by its variant and the parameters that were set."""
    variant = variant_options.get("channel") or variant_options.get("foreground")
    assignments = (f"{name}={format_parameter_value(value)}" for name, value in settings.parameters.items())
    return " ".join([f"{settings.method}_{variant}" if variant else settings.method, *assignments])


def run_preset(
    converter: TaskConverter, key: str, options: Mapping[str, Any], progress: ProgressCallback
) -> Iterator[CandidateResult]:
    """Yield the results of the methods in ``PRESETS[key]``, and then their majority vote."""
    results = {}
    for result in run_methods(converter.source.image, PRESETS[key], options, progress):
        results[result.name] = result
        yield result
    voters = [results[name] for name in PRESETS[key]]
    for voter in voters:
        if voter.failure:
            prefix = f"The {key} preset needs {voter.name}, which gave no mask. "
            raise InputError(ErrorMessage(voter.failure).add_prefix(prefix))
    vote = fuse_results(converter, voters, "majority")
    yield replace(vote, name=f"{VOTE_KEY}_{key}", title=f"{key} preset")


def fuse_results(
    converter: TaskConverter,
    voters: Sequence[CandidateResult],
    method: FusionMethod,
    notes: Sequence[str] = (),
) -> CandidateResult:
    """Return the vote of ``voters`` on the foreground, the objects or the classes, as the task requires."""
    if len(voters) < 2:
        raise InputError("A vote needs at least two results or layers. Select more of them.")
    task = _select_vote_task(converter.task, voters, method)
    vote = _build_vote_step(converter, voters, task or "binary") if method == "majority" else None

    def fuse_voters(*, use_held_out: bool) -> LabelImage:
        if vote or task != "instances":
            inputs = [voter.get_labels(converter.source, use_held_out=use_held_out) for voter in voters]
        else:
            inputs = list(map(converter.get_scored_labels if use_held_out else converter.get_labels, voters))
        if vote:
            return vote.fuse_labels(inputs)
        return fuse_label_images(FusionInput.from_masks(inputs, _FUSION_MODES[task], method), method)

    name, title, summary = _FUSION_DESCRIPTIONS[method]
    voter_names = tuple(voter.name for voter in voters)
    result = CandidateResult(
        name=name,
        title=title,
        summary=f"{summary} Voters: {', '.join(voter_names)}.",
        origin="vote",
        step=vote,
        voters=voter_names,
        notes=tuple(notes),
    ).replace_labels(fuse_voters(use_held_out=False))
    if any(voter.held_out for voter in voters):
        return result.replace_held_out(fuse_voters(use_held_out=True))
    return result


def _select_vote_task(
    task: Task | None, voters: Sequence[CandidateResult], method: FusionMethod
) -> Task | None:
    """Return the kind of labels to vote on, or None to infer it from the values of layers."""
    kinds = {voter.kind for voter in voters}
    if task is None and not all(voter.step for voter in voters):
        return None
    if kinds == {"classes"} and task in ("classes", None):
        return "classes"
    has_objects = kinds != {"binary"} if task == "instances" else task is None and kinds == {"instances"}
    return "instances" if has_objects and method == "majority" else "binary"


def _build_vote_step(converter: TaskConverter, voters: Sequence[CandidateResult], task: Task) -> Vote | None:
    """Return the step of the vote, or None if a voter is a layer or a vote, which a recipe cannot hold."""
    from ..recipe.vote import Vote

    steps = [voter.step for voter in voters if voter.step and voter.origin != "vote"]
    if len(steps) < len(voters):
        return None
    vote = Vote.from_steps(steps, task=task)
    if vote.task != "instances":
        return vote
    return vote.replace(splittings=tuple(map(converter.get_splitting, voters)))


def select_voter_results(ranking: Ranking) -> tuple[list[CandidateResult], list[str]]:
    """Return the best three results that are not near-duplicates, and notes on that selection."""
    from ..fusion.voter_selection import VoterSelection, choose_voters

    is_class_task = ranking.reference is not None and ranking.reference.task == "classes"
    candidates = {
        name: result
        for name, result in ranking.results.items()
        if result.origin != "vote" and (result.kind == "classes" or not is_class_task)
    }
    masks = LazyMaskMapping(candidates)
    if ranking.rank_table is None or len(masks) < _AUTOMATIC_VOTER_COUNT:
        remedy = "Train more models under Annotate." if is_class_task else "Try all methods first."
        raise InputError(f"An automatic vote needs three ranked results. {remedy}")
    if is_class_task:  # results with other classes can have the same foreground
        voter_names = VoterSelection(list(masks)[:_AUTOMATIC_VOTER_COUNT])
    else:
        voter_names = choose_voters(masks, ranking.rank_table.loc[list(masks)])
    notes = (
        ["Selected with this ground truth, so the score is slightly optimistic."] if ranking.reference else []
    )
    return [candidates[name] for name in voter_names], [*notes, *filter(None, [voter_names.note])]


def list_default_models(task: Task) -> tuple[str, ...]:
    """Return the models that train in seconds and, for instances and classes, also the most accurate."""
    keys = select_methods("trained", task=task, include_trained=True)
    fast_keys = [key for key in keys if not TRAINED_SPECS[key].needs_download]
    return tuple(dict.fromkeys(fast_keys if task == "binary" else [*fast_keys, *keys[-1:]]))


def train_models(
    image: Image, reference: Reference, keys: Sequence[str], channel: Channel, progress: ProgressCallback
) -> Iterator[CandidateResult]:
    """Yield the result of each model in ``keys``, with cross-validated labels for scoring.

    Models without an encoder train first, so that their results can be inspected, and survive a cancel.
    """
    from ..learning.fitting import fit_learners

    example = reference.evaluator.make_training_example(image)
    task = "binary" if reference.is_scribbles else reference.task
    fast_keys = [key for key in keys if not TRAINED_SPECS[key].needs_download]
    for batch_keys in filter(None, [fast_keys, *([key] for key in keys if key not in fast_keys)]):
        fit_results = fit_learners([example], batch_keys, task=task, channel=channel, progress=progress)
        for key, fit_result in fit_results.items():
            spec, model = TRAINED_SPECS[key], fit_result.model
            result = CandidateResult(name=key, title=spec.title, summary=spec.summary, origin="trained")
            if model is None:
                yield replace(result, failure=fit_result.failure)
                continue
            prediction = model.predict(image)
            held_out_labels = _fill_unannotated(fit_result.held_out_labels[0], prediction, reference.region)
            yield replace(
                result.replace_labels(prediction),
                summary=f"{spec.summary} {model.describe()}",
                step=model,
                notes=(fit_result.note,),
            ).replace_held_out(held_out_labels)


def _fill_unannotated(held_out: LabelImage, prediction: LabelImage, region: Mask | None) -> LabelImage:
    """Return ``held_out`` with ``prediction`` outside ``region``, where no model was trained."""
    if region is None:
        return held_out
    outside = prediction.labels
    if prediction.kind == "instances":
        outside = np.where(outside, outside.astype(np.int64) + int(held_out.labels.max()), 0)
    return replace(prediction, labels=np.where(region, held_out.labels, outside))


def create_layer_result(name: str, label_image: LabelImage) -> CandidateResult:
    """Return a layer's labels, such as another tool's mask, as a candidate."""
    result = CandidateResult(
        name=name,
        title=name,
        summary="A layer, which is scored like any method.",
        origin="layer",
        notes=label_image.notes,
    )
    return result.replace_labels(label_image)


def read_layer_results(readers: Mapping[str, Callable[[], LabelImage]]) -> list[CandidateResult]:
    """Return one result per reader. An `InputError` becomes that result's failure."""
    results = []
    for name, read_labels in readers.items():
        try:
            results.append(create_layer_result(name, read_labels()))
        except InputError as error:
            results.append(CandidateResult(name=name, title=name, origin="layer", failure=error.message))
    return results


@dataclass(frozen=True, eq=False)
class PlotHistogram:
    """The histogram of a preprocessed image. ``edges`` holds the upper gray value of each bin."""

    edges: Array
    counts: Array


def compute_plot_histogram(source: WorkingImage, preprocessing: Preprocessing) -> PlotHistogram:
    """Return the histogram from the first to the last non-empty bin."""
    histogram = source.get_segmenter(preprocessing).get_preprocessed_image(preprocessing).histogram8
    non_empty_bins = np.flatnonzero(histogram.counts)
    bins = np.arange(non_empty_bins[0], non_empty_bins[-1] + 1) if len(non_empty_bins) else np.arange(1)
    return PlotHistogram(histogram.first_edge + bins * histogram.bin_width, histogram.counts[bins])


def sample_parameter_values(
    parameter: Parameter, value: float, count: int = _CURVE_POINT_COUNT
) -> list[Number]:
    """Return ``value`` and up to ``count`` others: geometric around it, or linear over a short range."""
    low, high = float(parameter.low), float(parameter.high)
    if value > 0 and (high - low) > _CURVE_POINT_COUNT * min(value, 1):
        samples = np.geomspace(
            max(low, value / _CURVE_RANGE_FACTOR), min(high, value * _CURVE_RANGE_FACTOR), count
        )
    else:
        samples = np.linspace(low, min(high, max(low, 0) + _MAX_LINEAR_RANGE), count)
    rounded_samples = (float(f"{sample:.3g}") for sample in samples)
    return sorted({parameter.clip_value(sample) for sample in (*rounded_samples, value)})


def compute_score_curve(
    source: WorkingImage,
    reference: Reference | None,
    settings: MethodSettings,
    parameter_name: str,
    progress: ProgressCallback,
) -> Iterator[tuple[float, float]]:
    """Yield parameter values with the primary score or, without ``reference``, the foreground fraction."""
    parameter = next(parameter for parameter in settings.spec.parameters if parameter.name == parameter_name)
    if settings.method == "FIXED":
        edges = compute_plot_histogram(source, settings.preprocessing).edges
        thresholds = np.linspace(edges[0], edges[-1], _THRESHOLD_CURVE_POINT_COUNT)
        values = [parameter.clip_value(threshold) for threshold in thresholds]
    else:
        current_value = settings.resolve_defaults(source.spatial_shape).parameters[parameter_name]
        values = sample_parameter_values(parameter, float(current_value))

    def compute_point(value: Number) -> tuple[float, float]:
        parameters = settings.parameters | {parameter_name: value}
        result = run_method(source, "", settings.replace(parameters=parameters))
        if result.packed_mask is None:
            return float(value), np.nan
        if reference is None:
            return float(value), result.packed_mask.area / result.packed_mask.size
        scores = reference.score_result(reference.fit_polarity(result))
        return float(value), scores.values[reference.primary_metric]

    for completed_count, point in enumerate(map_unordered(compute_point, values), start=1):
        yield point
        progress(completed_count, len(values))
