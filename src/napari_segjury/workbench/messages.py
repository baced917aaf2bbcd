"""The status texts of the docks: the best result, warnings about the ranking, and the next step."""

from .._utils import errors
from ..image.image import has_frame_axis
from ..methods.registry import METHODS, get_plugin_failures
from ..metrics.registry import INDICES
from ..metrics.spec import format_score
from ..options import ScoringOptions, StudyOptions, get_option_specs
from .ranking import NO_CLASSES_MESSAGE, Ranking, Reference
from .results import CandidateResult, PolaritySource
from .store import ResultStore

_POOR_SCORE_THRESHOLD = 0.7  # of Dice or object F1
_FULL_MASK_FRACTION = 0.95
_SHORT_METRIC_TITLES = {"DC": "Dice", "AUC": "Balanced accuracy", "OBJECT_F1": "Object F1"}
_POLARITY_SOURCE_DESCRIPTIONS: dict[PolaritySource, str] = {
    "estimated": "estimated from the border",
    "fitted": "fitted to the ground truth",
    "chosen": "as you chose",
    "variant": "fixed in this variant",
}


def render_message(message: str) -> str:
    """Return ``message`` with the label of the control for each option that it refers to."""
    return errors.render_message(message, _get_control_label)


def get_short_metric_title(key: str) -> str:
    return _SHORT_METRIC_TITLES.get(key, INDICES[key].title)


def get_result_caption(result: CandidateResult) -> str:
    """Return the shortest text that identifies ``result``."""
    return (
        result.title
        if result.name in METHODS or result.is_from_run or result.origin != "method"
        else result.name
    )


def format_primary_score(ranking: Ranking, name: str) -> str:
    """Return a text such as "Dice 0.912", which is empty if the result ``name`` has no scores."""
    score = ranking.get_primary_score(name)
    if score is None or ranking.reference is None:
        return ""
    return _format_primary_metric(ranking.reference, score)


def describe_best_result(store: ResultStore) -> str:
    ranking, best = store.ranking, store.ranking.best_result
    if best is None or best.name not in store.results:
        return ""
    description = f"{best.display_name}, {format_primary_score(ranking, best.name)}"
    if len(store.results) == 1:
        return description
    progress_text = " so far" if store.is_adding_results else ""
    if ranking.basis == "unsupervised":
        return f"Best guess{progress_text}: {best.display_name}"
    return f"Best{progress_text}: {description}"


def describe_result(store: ResultStore, result: CandidateResult) -> str:
    """Return one line with the rank, primary score, polarity and notes of ``result``, or its failure."""
    if result.failure:
        return f"{result.display_name} gave no mask. {render_message(result.failure)}"
    rank, score_text = store.ranking.ranks.get(result.name), format_primary_score(store.ranking, result.name)
    sentences = [f"{rank}."] if rank else []
    sentences.append(f"{result.display_name}, {score_text}." if score_text else f"{result.display_name}.")
    summary = store.ranking.summaries.get(result.name)
    if summary and summary.object_count is not None and store.source:
        suffix = " over all frames" if has_frame_axis(store.source.axes or "") else ""
        sentences.append(
            f"{summary.object_count:,} object{'' if summary.object_count == 1 else 's'}{suffix}."
        )
    if store.task == "classes" and result.kind != "classes":
        sentences.append("It has no classes, so it is not scored.")
    if result.foreground:
        source_text = _POLARITY_SOURCE_DESCRIPTIONS[result.polarity_source]
        sentences.append(f"{result.foreground.capitalize()} objects, {source_text}.")
    if result.voters:
        sentences.append(f"Of {', '.join(result.voters)}.")
    if result.settings and result.settings.parameters and score_text:
        sentences.append("Tuned on this image, so the score is optimistic.")
    return " ".join([*sentences, *result.notes])


def get_status_hint(store: ResultStore) -> str:
    """Return the warnings about the ranking or the next step, and name each plugin that failed to load."""
    sentences = [_get_ranking_hint(store)]
    if store.computed_results:  # before a run, the plugins need not be imported
        sentences += get_plugin_failures().values()
    return " ".join(filter(None, sentences))


def _get_control_label(option_name: str) -> str | None:
    spec = get_option_specs(ScoringOptions if option_name == "mode" else StudyOptions).get(option_name)
    return f"“{spec.title}”" if spec else None


def _format_primary_metric(reference: Reference, score: float) -> str:
    title = get_short_metric_title(reference.primary_metric)
    return (
        f"{'Mean ' if reference.task == 'classes' and title == 'Dice' else ''}{title} {format_score(score)}"
    )


def _get_ranking_hint(store: ResultStore) -> str:
    ranking, reference = store.ranking, store.ranking.reference
    if store.ground_truth_error:
        return render_message(store.ground_truth_error)
    if store.source is None:
        return "Open an image, or try File ▸ Open Sample ▸ segjury."
    if not any(result.packed_mask for result in store.results.values()):
        return _get_empty_state_hint(store)
    if store.was_interrupted:
        return "The run was stopped, so not every method is here. Press “Try all methods” to see them all."
    if ranking.basis == "unsupervised":
        return f"Without a ground truth this order is only a guess. {_get_unsupervised_hint(ranking)}"
    if reference and reference.task == "classes" and ranking.best_result is None:
        return "" if store.jobs.visible_jobs else NO_CLASSES_MESSAGE
    if reference is None or ranking.best_result is None:
        return "" if store.reference else "Choose a ground truth to get scores."
    return " ".join(_list_ranking_warnings(ranking, reference, is_final=not store.is_adding_results))


def _get_empty_state_hint(store: ResultStore) -> str:
    if store.jobs.visible_jobs:
        return ""
    if failures := [result.failure for result in store.results.values()]:
        return f"No method gave a mask. {render_message(max(failures, key=failures.count))}"
    if store.source and store.source.read_image is None:
        return "Add a Labels layer to score against this ground truth, or open an image to segment."
    if store.task == "classes":
        return "Press “Try all methods” to train the models on these classes, or choose a target class."
    return "Press “Try all methods”." + ("" if store.reference else " A ground truth can be added later.")


def _get_unsupervised_hint(ranking: Ranking) -> str:
    mask = ranking.best_result and ranking.best_result.packed_mask
    if mask and mask.area > _FULL_MASK_FRACTION * mask.size:
        return "The first covers nearly the whole image. For objects within it, add scribbles under Annotate."
    return "Inspect it, or annotate a ground truth."


def _list_ranking_warnings(ranking: Ranking, reference: Reference, *, is_final: bool) -> list[str]:
    assert ranking.best_result
    warnings = []
    if reference.is_scribbles:
        warnings.append("Scribbles have no boundary, so only the fraction of correct pixels counts.")
        if (tie_count := sum(rank == 1 for rank in ranking.ranks.values())) > 1:
            warnings.append(f"{tie_count} results tie: paint where they differ.")
    elif (
        is_final
        and reference.primary_metric in ("DC", "OBJECT_F1")
        and (ranking.get_primary_score(ranking.best_result.name) or 0) < _POOR_SCORE_THRESHOLD
    ):
        warnings.append(f"That is a poor match. {_suggest_improvement(ranking, reference)}")
    if reference.options.scoring_mode != "foreground":
        warnings.append(f"Compared as {reference.options.mode}.")
    elif reference.task == "binary" != reference.inferred_task:
        merged_name = "objects" if reference.inferred_task == "instances" else "classes"
        warnings.append(f"The {merged_name} of the ground truth are merged into one foreground.")
    if (
        reference.converter.fit_splitting
        and reference.task == "instances"
        and reference.options.split_instances
    ):
        warnings.append("Watersheds are fitted to this image, so the methods' scores are optimistic.")
    if reference.corrected_from:
        warnings.append(
            f"This ground truth was corrected from {reference.corrected_from}, which it therefore favours."
        )
    if agreement := reference.evaluator.inter_annotator_agreement:
        annotator_count = len(reference.ground_truth.annotations)
        agreement_text = _format_primary_metric(reference, agreement[reference.primary_metric])
        warnings.append(f"The {annotator_count} annotators agree at {agreement_text}.")
    elif reference.region is not None and not reference.is_scribbles:
        warnings.append(f"Scored on the annotated {reference.region.mean():.0%} of the image.")
    if not warnings and is_final and len(ranking.ranks) > 1:
        metric_count = len(reference.ranking_metrics)
        metrics_text = f"{metric_count} metrics" if metric_count > 1 else "that metric"
        warnings.append(
            f"By {metrics_text}, on this image alone. A study over several images gives confidence intervals."
        )
    return warnings


def _suggest_improvement(ranking: Ranking, reference: Reference) -> str:
    method_settings = [
        result.settings for name, result in ranking.results.items() if name in METHODS and result.settings
    ]
    suggestions = []
    if reference.task == "instances" and not reference.options.split_instances:
        suggestions.append("“Split touching objects” under Settings")
    elif reference.task != "classes" and not any(
        settings.preprocessing.flatten for settings in method_settings
    ):
        suggestions.append(f"{_get_control_label('flatten')} under Settings")
    if not any(result.origin == "trained" for result in ranking.results.values()):
        suggestions.append("“Train”")
    if suggestions:
        return f"Try {', or '.join(suggestions)}."
    return "Inspect the errors, and check that the ground truth is aligned with the image."
