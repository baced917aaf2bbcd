"""Runs many steps on one image in parallel, and computes equal results only once."""

from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from .._utils.errors import ErrorMessage, MethodFailed
from .._utils.parallel import map_parallel, map_unordered
from ..image.image import Image
from ..image.label_image import LabelImage
from ..options import Polarity
from .polarity import BinarySplitResult
from .step import FeatureCache, Step


@dataclass(frozen=True, eq=False)
class StepResult:
    """The outcome of one step. Results can share their arrays, so callers must not modify them.

    Attributes
    ----------
    labels
        None if the step failed.
    split
        The two classes before polarity and cleanup. Only built-in methods have them.
    failure
        The reason why ``labels`` is None.
    """

    name: str
    step: Step
    labels: LabelImage | None = None
    split: BinarySplitResult | None = None
    failure: ErrorMessage | None = None

    @property
    def polarity(self) -> Polarity:
        """The step's polarity, with "auto" replaced by the estimate if there is one."""
        polarity = self.step.polarity
        return self.split.auto_polarity if self.split and polarity == "auto" else polarity


def run_step(image: Image, step: Step, name: str = "", cache: FeatureCache | None = None) -> StepResult:
    """Run ``step`` on ``image``, and record `MethodFailed` in the result instead of raising it."""
    try:
        return StepResult(name, step, *step.predict_with_split(image, cache))
    except MethodFailed as failure:
        return StepResult(name, step, failure=failure.message)


def run_steps(
    image: Image, steps: Mapping[str, Step], *, cache: FeatureCache | None = None, workers: int | None = None
) -> Generator[StepResult]:
    """Run ``steps`` in ``workers`` threads, fast ones first, and yield each result as it finishes."""
    cache = cache or FeatureCache()

    def run_group(names: list[str]) -> tuple[list[str], StepResult]:
        return names, run_step(image, steps[names[0]], names[0], cache)

    groups = _group_equal_steps(image, steps, cache, workers)
    with closing(map_unordered(run_group, groups, workers=workers)) as results:
        for names, result in results:
            yield from (replace(result, name=name, step=steps[name]) for name in names)


def map_steps[Value](
    image: Image,
    steps: Mapping[str, Step],
    transform: Callable[[StepResult], Value],
    *,
    cache: FeatureCache | None = None,
    workers: int | None = None,
    progress: Callable[[int, int], None] | None = None,
    slowest_first: bool = False,
) -> dict[str, Value]:
    """Return ``transform(result)`` for each of ``steps``, in their order.

    This is the blocking form of `run_steps`. ``transform`` runs in the worker thread, once for all steps with
    equal results. ``progress`` is called with the number of finished steps and the total.
    """
    cache = cache or FeatureCache()
    values: dict[str, Value] = {}

    def run_group(names: list[str]) -> None:
        values.update(dict.fromkeys(names, transform(run_step(image, steps[names[0]], names[0], cache))))

    groups = _group_equal_steps(image, steps, cache, workers)
    map_parallel(
        run_group,
        reversed(groups) if slowest_first else groups,
        workers=workers,
        progress=(lambda *_: progress(len(values), len(steps))) if progress else None,
    )
    return {name: values[name] for name in steps}


def _group_equal_steps(
    image: Image, steps: Mapping[str, Step], cache: FeatureCache, workers: int | None
) -> list[list[str]]:
    """Return the names of ``steps``, fastest first, grouped by result. Many thresholds are equal."""

    def get_group_key(name: str) -> Hashable:
        with suppress(MethodFailed):  # `run_step` raises it again and records it
            return steps[name].get_result_key(image, cache) or name
        return name

    names = sorted(steps, key=lambda name: steps[name].seconds_per_megapixel)
    groups: dict[Hashable, list[str]] = {}
    for name, key in zip(names, map_parallel(get_group_key, names, workers=workers), strict=True):
        groups.setdefault(key, []).append(name)
    return list(groups.values())
