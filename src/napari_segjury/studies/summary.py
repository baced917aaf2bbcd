"""The summary of a study as sentences. They name no option, because every front end shows them."""

from ..evaluation.candidates import format_candidate_name
from ..methods.registry import TRAINED_SPECS
from ..metrics.registry import INDICES
from ..ranking.significance import MIN_TEST_PAIRS
from .base_study import BaseStudy
from .candidates import is_runnable
from .notes import format_class_name, format_count, format_name_list

_MIN_ALTERNATIVE_GAIN = 0.02
_MAX_LISTED_CLASSES = 8


def build_summary(study: BaseStudy) -> list[str]:
    """Return the conclusions of ``study``, the most important first."""
    sentences = [_describe_ranking(study)]
    if study.chosen is None:
        return [*sentences, "There is no recipe, because no runnable method produced a mask."]
    sentences += [_describe_selection(study, study.chosen), _describe_estimate(study)]
    if bad_images := study.tables.bad_images[study.chosen]:
        sentences.append(_describe_bad_images(study, len(bad_images)))
    if study.task == "classes" and study.class_scores.size:
        sentences.append(_describe_class_scores(study))
    if merged_labels := study.merged_labels:
        sentences.append(merged_labels)
    if study.simplest:
        sentences.append(
            "The simplest method that is not significantly different from it is "
            f"{format_candidate_name(study.simplest)}."
        )
    if study.is_poor:
        return [_describe_poor_result(study), *sentences, _suggest_next_steps(study)]
    return sentences


def _describe_ranking(study: BaseStudy) -> str:
    winner, images = format_candidate_name(study.winner), format_count(len(study.images), "image")
    method_count = len(study.ranking)
    if method_count == 1:
        return f"{winner} was the only method, on {images}."
    if study.is_clear:
        return f"{winner} is the clear winner among {method_count} methods on {images}."
    if (study.ranking["rank"] == 1).all():
        return f"There is no winner: all {method_count} methods score equally on {images}."
    if study.fold_count < MIN_TEST_PAIRS:
        has_groups = study.fold_count < len(study.images)
        units = format_count(study.fold_count, "independent group") if has_groups else images
        return (
            f"{winner} ranks first, but there are too few images for a significance test: it needs at least "
            f"{MIN_TEST_PAIRS}, and this study has {units}."
        )
    competitors = study.rivals if len(study.rivals) > 2 else list(map(format_candidate_name, study.rivals))
    return (
        f"There is no clear winner on these {images}: {winner} ranks first, but is not significantly "
        f"different from {format_name_list(competitors)}."
    )


def _describe_selection(study: BaseStudy, selected_name: str) -> str:
    best_runnable = next(name for name in study.ranking.index if is_runnable(name))
    trained_keys = study.trained_keys
    prefix = f"The recipe uses {format_candidate_name(selected_name)}"
    if trained_keys and selected_name != trained_keys[-1]:
        return f"{prefix}, which scored clearly higher than the strongest trained model, {trained_keys[-1]}."
    if trained_keys and selected_name != best_runnable:
        return (
            f"{prefix}: the strongest trained model is the safer choice unless another method is clearly "
            f"better, and {best_runnable} is not."
        )
    return (
        f"{prefix}." if selected_name == study.winner else f"{prefix}, the best method that a recipe can run."
    )


def _describe_estimate(study: BaseStudy) -> str:
    metric_key, value, low, high = study.estimate
    score = f"{INDICES[metric_key].title} of about {value:.2f}"
    if study.task == "classes":
        score += ", averaged over the classes"
    if len(study.images) == 1:
        return f"On held-out parts of the image, it reached {_add_article(score)}, where 1 is perfect."
    interval = f"95% interval {low:.2f} to {high:.2f}"
    return f"On new images like these, expect a mean {score} ({interval}; 1 is perfect)."


def _describe_class_scores(study: BaseStudy) -> str:
    means = study.class_scores.mean().sort_values(kind="stable")
    items = [f"{format_class_name(label, study.class_names)} {dice:.2f}" for label, dice in means.items()]
    return f"The mean Dice of each class, from the lowest: {format_name_list(items, _MAX_LISTED_CLASSES)}."


def _describe_bad_images(study: BaseStudy, bad_count: int) -> str:
    """Warn about the recipe's ``bad_count`` bad images, which medians hide, and name a method with fewer."""
    scores, threshold = study.tables.primary_scores, study.tables.bad_threshold
    title = INDICES[study.estimate.key].title
    warning = (
        f"It failed or had {_add_article(title)} below {threshold:g} on {bad_count} of "
        f"{format_count(len(study.images), 'image')}, so check its masks."
    )
    means, bad_counts = scores[sorted(study.steps)].mean(), (scores < threshold).sum()
    alternative = means.idxmax()
    if (
        bad_counts[alternative] >= bad_count
        or means[alternative] < means[study.chosen] + _MIN_ALTERNATIVE_GAIN
    ):
        return warning
    return (
        f"{warning} {format_candidate_name(alternative)} was more robust, with a mean {title} of "
        f"{means[alternative]:.2f} against {means[study.chosen]:.2f}."
    )


def _describe_poor_result(study: BaseStudy) -> str:
    metric_key, value = study.estimate[:2]
    title = _add_article(INDICES[metric_key].title)
    prefix = f"The result is poor: the recipe reaches {title} of only {value:.2f}"
    if 0 < study.baseline_score >= value:
        return f"{prefix}, and labelling every pixel as foreground would reach {study.baseline_score:.2f}."
    return f"{prefix}, so do not rely on its masks."


def _suggest_next_steps(study: BaseStudy) -> str:
    suggestions = ["inspect the worst images, to check that the ground truth marks the intended structures"]
    if not study.trained_keys and not study.missing.keys() & TRAINED_SPECS.keys():
        suggestions += ["include the trained models", "flatten the background or select a channel or stain"]
    else:
        suggestions += [f"make {key} available" for key in study.missing]
        suggestions += [
            "annotate more images, especially ones like the worst",
            "add a specialised tool's masks",
        ]
    return f"What to try next: {'; '.join(suggestions)}."


def _add_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'AEIOU' else 'a'} {noun}"
