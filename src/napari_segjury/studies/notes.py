"""Sentences about how the inputs of a study were interpreted, and the formatting of counts and names."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ..recipe.recipe import get_common_pixel_size
from .context import StudyContext

_MAX_AMBIGUOUS_LABELS = 4  # up to this many compact labels per image may also be classes


def format_count(count: int, noun: str) -> str:
    """Return ``count`` followed by ``noun``, pluralized unless ``count`` is 1."""
    return f"{count} {noun}{'s' * (count != 1)}"


def format_name_list(names: Sequence[str], max_count: int = 4) -> str:
    """Join ``names`` as "a, b and c". Beyond ``max_count`` items, the last item counts the remainder."""
    items = list(names)
    if len(items) > max_count:
        items[max_count - 1 :] = [f"{len(items) - max_count + 1} others"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def format_class_name(label: int, class_names: Mapping[int, str]) -> str:
    return class_names.get(label) or ("background" if class_names and not label else f"class {label}")


def describe_dataset(context: StudyContext) -> list[str]:
    """Return the sentences about the cross-validation, followed by those of `describe_inputs`."""
    image_count, group_count = len(context.samples), max(context.groups) + 1
    conditions = {
        "There is only one image, so parts of it were held out in turn. Other images may score lower.": (
            context.is_single_image
        ),
        "All images are from one slide or group, so they were held out one at a time, and the results "
        "apply only to that group. Annotate other groups to generalize them.": (
            group_count == 1 and not context.is_single_image
        ),
        f"The {image_count} images form {group_count} groups, each held out and resampled as a unit.": (
            1 < group_count < image_count
        ),
    }
    notes = [note for note, applies in conditions.items() if applies]
    return notes + describe_inputs(context) + _describe_rare_classes(context)


def describe_inputs(context: StudyContext) -> list[str]:
    """Return the sentences about channels, pixel sizes, stacks and the numbering of classes."""
    samples, class_names = context.samples, context.class_names
    source, pixel_sizes = samples[0].source, [sample.profile.pixel_size for sample in samples]
    aliases = source.class_numbering.aliases if source.class_numbering else {}
    class_list = ", ".join(f"{label} is {name}" for label, name in class_names.items())
    alias_list = ", ".join(f"{value} as {target}" for value, target in aliases.items())
    absent_labels = sorted(class_names.keys() - {label for item in samples for label in item.classes.labels})
    absent_list = ", ".join(class_names[label] for label in absent_labels)
    conditions = {
        "Some images are grey and some are colour. All were converted to colour.": (
            bool(context.channels) and not all(sample.channels for sample in samples)
        ),
        "The images do not share one known pixel size, so lengths in the recipe are in pixels.": (
            any(pixel_sizes) and get_common_pixel_size(pixel_sizes) is None
        ),
        "Stacks that do not name their axis were taken as volumes, so objects extend across planes.": (
            context.stack_axis == "Z"
        ),
        "Stacks that do not name their axis were taken as series of separate images, because the objects of "
        "the ground truth do not continue across planes.": context.stack_axis == "T",
        f"Classes were matched by name across files: {class_list}.": bool(class_names),
        f"Nearly equal grey values in different masks were taken as one class: {alias_list}.": bool(aliases),
        f"No annotated pixel shows these classes, so they cannot be learned: {absent_list}.": bool(
            absent_list
        ),
    }
    return [note for note, applies in conditions.items() if applies]


def describe_merged_labels(context: StudyContext) -> str | None:
    """Return a sentence about the objects or classes that the task merged, or None if it merged none."""
    merged_labels = [sample.merged_labels for sample in context.samples if sample.merged_labels]
    if not merged_labels:
        return None
    kind = Counter(sorted(kind for kind, _ in merged_labels)).most_common(1)[0][0]
    counts = [count for _, count in merged_labels]
    if context.task == "instances":
        return (
            "The ground truth has several classes, which were merged: the objects are the connected parts of "
            "each class. To keep the classes apart, choose the task “classes”."
        )
    if kind == "classes":
        return (
            "The ground truth has several classes, which were merged into one foreground. To keep them "
            "apart, choose the task “classes”."
        )
    return (
        f"The ground truth has {sum(counts):,} labelled objects, which were merged into one foreground. To "
        "count them and separate those that touch, choose the task “instances”"
        + ("; if the labels are classes, “classes”." if max(counts) <= _MAX_AMBIGUOUS_LABELS else ".")
    )


def _describe_rare_classes(context: StudyContext) -> list[str]:
    if context.is_single_image:
        return []
    folds_by_label: dict[int, set[int]] = {}
    for sample, fold in zip(context.samples, context.sample_folds, strict=True):
        for label in sample.classes.labels:
            folds_by_label.setdefault(label, set()).add(fold)
    names = [
        format_class_name(label, context.class_names)
        for label, folds in sorted(folds_by_label.items())
        if len(folds) == 1
    ]
    if not names:
        return []
    unit = "image" if context.fold_count == len(context.samples) else "group"
    return [
        f"Only one {unit} shows {format_name_list(names)}. A model that is trained without that {unit} "
        "cannot find such a class, which lowers the held-out scores; the recipe is trained with it. "
        f"Annotate another {unit} for a reliable score."
    ]
