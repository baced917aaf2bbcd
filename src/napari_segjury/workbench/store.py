"""The masks and scores of the working image. Every dock is a view of one store."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from psygnal import Signal

from .._utils.errors import InputError
from ..image.label_image import LabelImage
from ..methods.registry import METHODS
from ..methods.settings import MethodSettings
from ..options import Channel, FusionMethod, Task
from . import operations
from .image_source import NO_IMAGE_MESSAGE, WorkingImage
from .jobs import JobManager, ProgressCallback
from .ranking import EvaluationOptions, Ranking, Reference, rank_results
from .results import CandidateResult
from .tasks import TaskConverter, check_stack_axis

ResultCallback = Callable[[CandidateResult], None]

PREVIEW_RESULT_NAME = "adjusted"
"""The name of the result that the parameter sliders update."""

REFERENCE_JOB_KEY = "reference"

_MAX_CACHED_IMAGES = 4
_RUN_JOB_KEY = "run"
_RANK_JOB_KEY = "rank"
_IMAGE_JOB_PREFIXES = (
    _RUN_JOB_KEY,
    _RANK_JOB_KEY,
    "preview",
    "preset",
    "vote",
    "train",
    REFERENCE_JOB_KEY,
    "layers",
    "show",  # the prefix of the views' jobs
)
"""The jobs that are cancelled when the working image changes."""
_RANKING_DELAY_FACTOR = 4  # times the duration of the ranking
_MIN_RANKING_DELAY_SECONDS = 0.4
_MAX_RANKING_DELAY_SECONDS = 2.0


class ResultStore:
    """Methods return immediately. The work runs in `jobs`, and the signals report each change."""

    source_changed = Signal()
    changed = Signal()
    """The results, their ranking or the ground truth changed."""
    selection_changed = Signal()

    def __init__(self, jobs: JobManager) -> None:
        self.jobs = jobs
        self.source: WorkingImage | None = None
        self.results: dict[str, CandidateResult] = {}
        self.reference: Reference | None = None
        self.ground_truth_error = ""
        self._options = EvaluationOptions()
        self._default_converter: TaskConverter | None = None
        self.ranking = Ranking()
        self._selected_name: str | None = None
        self._is_ranking_stale = False
        self._incomplete_source_keys: set[Hashable] = set()
        self._cached_results: dict[Hashable, dict[str, CandidateResult]] = {}

    @property
    def task(self) -> Task | None:
        """The task of the ground truth or of the settings. None if neither implies one."""
        return self.reference.task if self.reference else self._options.requested_task

    @property
    def converter(self) -> TaskConverter:
        """Converts the results to the labels of `task`."""
        if self.reference:
            return self.reference.converter
        source = self._require_source()
        if self._default_converter is None or self._default_converter.source is not source:
            self._default_converter = TaskConverter(source, self.task, self._options.split_instances)
        return self._default_converter

    @property
    def sorted_results(self) -> list[CandidateResult]:
        """Best first, then the results that are not ranked yet, then the failures."""
        names = dict.fromkeys(name for name in (*self.ranking.results, *self.results) if name in self.results)
        return sorted((self.results[name] for name in names), key=lambda result: result.packed_mask is None)

    @property
    def selected_result(self) -> CandidateResult | None:
        """The result that the user selected, or else the best."""
        return self.results.get(self._selected_name or "") or next(iter(self.sorted_results), None)

    @property
    def has_user_selection(self) -> bool:
        return self._selected_name in self.results

    @property
    def computed_results(self) -> dict[str, CandidateResult]:
        """The results that do not come from layers."""
        return {name: result for name, result in self.results.items() if result.origin != "layer"}

    @property
    def has_computed_results(self) -> bool:
        return self.is_running_methods or bool(self.computed_results)

    @property
    def is_running_methods(self) -> bool:
        return self.jobs.is_running(_RUN_JOB_KEY)

    @property
    def is_adding_results(self) -> bool:
        """Whether methods are running or models are training."""
        return self.is_running_methods or self.jobs.is_running("train")

    @property
    def is_task_pending(self) -> bool:
        """Whether a ground truth is being read that may change `task`."""
        is_outdated = self.reference is None or self.reference.options != self._options
        return is_outdated and self.jobs.is_running(REFERENCE_JOB_KEY)

    @property
    def was_interrupted(self) -> bool:
        """Whether the last `run_methods` on this image was cancelled before it finished."""
        is_incomplete = self.source is not None and self.source.key in self._incomplete_source_keys
        return is_incomplete and not self.is_running_methods

    def set_source(self, source: WorkingImage | None) -> None:
        """Switch the working image. The results of the last `_MAX_CACHED_IMAGES` images are kept."""
        if source and self.source and source.key == self.source.key:
            self.source = source
            return
        self.jobs.cancel_by_prefix(*_IMAGE_JOB_PREFIXES)
        if self.source and (computed_results := self.computed_results):
            self._cached_results[self.source.key] = computed_results
        self.results = self._cached_results.pop(source.key, {}) if source else {}
        self._cached_results = dict(list(self._cached_results.items())[-_MAX_CACHED_IMAGES:])
        self.source, self.reference, self.ground_truth_error = source, None, ""
        self._default_converter = None
        self.ranking, self._selected_name = Ranking(), None
        self.source_changed.emit()
        self._schedule_ranking()

    def set_options(self, options: EvaluationOptions) -> None:
        """Set the task and the splitting that apply while there is no ground truth."""
        if options != self._options:
            self._options, self._default_converter = options, None
            if self.reference is None:
                self._schedule_ranking(restart=True)

    def check_stack_axis(self) -> None:
        check_stack_axis(self.task, self._require_source().axes)

    def restart_ranking(self) -> None:
        """Rank again, such as after all jobs were cancelled."""
        self._schedule_ranking(restart=True)

    def evict_cached_results(self, should_evict: Callable[[Any], bool]) -> None:
        """Discard the cached results of each image for whose key ``should_evict`` returns True."""
        self._cached_results = {
            key: results for key, results in self._cached_results.items() if not should_evict(key)
        }

    def select_result(self, name: str | None) -> None:
        self._selected_name = name
        self.selection_changed.emit()

    def move_selection(self, offset: int) -> None:
        """Move the selection by ``offset`` groups of near-duplicates."""
        selected, groups = self.selected_result, self.get_near_duplicate_groups()
        if groups:
            index = next((index for index, group in enumerate(groups) if selected in group), len(groups))
            self.select_result(groups[min(max(index + offset, 0), len(groups) - 1)][0].name)

    def get_near_duplicate_groups(self) -> list[list[CandidateResult]]:
        """Return the results that have a mask, each followed by its lower-ranked near-duplicates."""
        successes = {result.name: result for result in self.sorted_results if result.packed_mask}
        duplicates = {
            best_name: [successes[name] for name in names if name in successes]
            for best_name, names in self.ranking.near_duplicates.items()
            if best_name in self.results
        }
        collapsed_names = {result.name for results in duplicates.values() for result in results}
        return [
            [result, *duplicates.get(name, ())]
            for name, result in successes.items()
            if name not in collapsed_names
        ]

    def run_methods(self, methods: str | Sequence[str], options: Mapping[str, Any]) -> None:
        """Run ``methods``, given as keys or groups, replacing the results of the previous call."""
        source, task = self._require_source(), self.task
        self.results = {
            name: result
            for name, result in self.results.items()
            if not (result.is_from_run or name in METHODS)
        }
        self._selected_name = None
        self._incomplete_source_keys.add(source.key)
        self.jobs.submit_generator(
            _RUN_JOB_KEY,
            lambda progress: operations.run_methods(source.image, methods, options, progress, task),
            self._add_streamed_result,
            title="Trying methods",
            on_finished=partial(self._on_run_finished, source),
        )
        self._schedule_ranking(restart=True)

    def run_method(
        self,
        settings: MethodSettings,
        *,
        variant_options: Mapping[str, Any] | None = None,
        is_preview: bool = False,
        on_result: ResultCallback | None = None,
    ) -> None:
        """Run one method and select its result. With ``is_preview``, it replaces the previous preview.

        ``variant_options`` are those of the variant from which ``settings`` were derived.
        """
        source, reference, variant_options = self._require_source(), self.reference, variant_options or {}
        name = PREVIEW_RESULT_NAME if is_preview else operations.format_result_name(settings, variant_options)

        def compute_result(_: ProgressCallback) -> CandidateResult:
            result = operations.run_method(source, name, settings).mark_as_variant(variant_options)
            return reference.fit_polarity(result) if reference else result

        self.jobs.submit_function(
            "preview" if is_preview else f"{_RUN_JOB_KEY} {name}",
            compute_result,
            partial(self._add_and_select_result, on_result=on_result),
            title=f"Running {settings.method}",
        )

    def run_preset(
        self, key: str, options: Mapping[str, Any], on_result: ResultCallback | None = None
    ) -> None:
        """Run the voters of the fusion preset ``key``, and select their vote."""
        converter = self.converter

        def add_result(result: CandidateResult) -> None:
            if result.origin == "vote":
                self._add_and_select_result(result, on_result)
            else:
                self._add_result(result)

        self.jobs.submit_generator(
            "preset",
            lambda progress: operations.run_preset(converter, key, options, progress),
            add_result,
            title=f"Running the {key} preset",
        )

    def train_models(self, keys: Sequence[str], channel: Channel = None) -> None:
        """Train the models ``keys`` on the consensus of the ground truth."""
        source, reference = self._require_source(), self.reference
        if reference is None:
            raise InputError(
                self.ground_truth_error or "Training needs a ground truth. Choose one, or paint scribbles."
            )
        if not keys:
            raise InputError("Select at least one model to train.")
        self._selected_name = None
        self.jobs.submit_generator(
            "train",
            lambda progress: operations.train_models(source.image, reference, keys, channel, progress),
            self._add_result,
            title="Training",
        )

    def fuse_results(
        self,
        read_voters: Callable[[], list[CandidateResult]] | None,
        method: FusionMethod = "majority",
        on_result: ResultCallback | None = None,
    ) -> None:
        """Fuse the results of ``read_voters``, or with None the best three that are not near-duplicates."""
        converter, ranking = self.converter, self.ranking

        def compute_vote(_: ProgressCallback) -> CandidateResult:
            voters, notes = (read_voters(), []) if read_voters else operations.select_voter_results(ranking)
            return operations.fuse_results(converter, voters, method, notes)

        self.jobs.submit_function(
            "vote", compute_vote, partial(self._add_and_select_result, on_result=on_result), title="Fusing"
        )

    def invert_selected_polarity(self) -> None:
        """Swap the foreground and the background of the selected result."""
        result = self.selected_result
        if result is None or result.class_masks is None:
            raise InputError("Only the result of a single built-in method can be flipped.")
        self._add_and_select_result(result.invert_polarity())

    def set_ground_truth(self, read_reference: Callable[[], Reference] | None) -> None:
        """Score against the result of ``read_reference``. An `InputError` becomes `ground_truth_error`."""
        current_reference = self.reference

        def load_reference(_: ProgressCallback) -> tuple[Reference | None, str]:
            if read_reference is None:
                return None, ""
            try:
                reference = read_reference()
                if reference.is_equivalent(current_reference):
                    return current_reference, ""  # keeps the cached scores
                reference.validate()
            except InputError as error:
                return None, error.message
            return reference, ""

        self.jobs.submit_function(
            REFERENCE_JOB_KEY, load_reference, lambda loaded: self._set_reference(*loaded)
        )

    def set_layers(self, readers: Mapping[str, Callable[[], LabelImage]]) -> None:
        """Rank the labels that ``readers`` return as candidates, replacing the previous layers."""
        self.jobs.submit_function(
            "layers", lambda _: operations.read_layer_results(readers), self._replace_layer_results
        )

    def _require_source(self) -> WorkingImage:
        if self.source is None:
            raise InputError(NO_IMAGE_MESSAGE)
        return self.source

    def _add_result(self, result: CandidateResult) -> None:
        self.results[result.name] = result
        self._schedule_ranking()

    def _add_and_select_result(
        self, result: CandidateResult, on_result: ResultCallback | None = None
    ) -> None:
        self._selected_name = result.name
        self._add_result(result)
        if on_result:
            on_result(result)

    def _add_streamed_result(self, result: CandidateResult) -> None:
        """Defer all but the first result to the next ranking, because each redraw delays the methods."""
        if self.jobs.is_running(_RANK_JOB_KEY) and any(other.is_from_run for other in self.results.values()):
            self.results[result.name], self._is_ranking_stale = result, True
        else:
            self._add_result(result)

    def _on_run_finished(self, source: WorkingImage) -> None:
        self._incomplete_source_keys.discard(source.key)
        if self._is_ranking_stale:
            self._schedule_ranking(restart=True)
        self.changed.emit()

    def _set_reference(self, reference: Reference | None, error_message: str) -> None:
        if reference is not self.reference or error_message != self.ground_truth_error:
            self.reference, self.ground_truth_error = reference, error_message
            self._schedule_ranking(restart=True)

    def _replace_layer_results(self, layer_results: Iterable[CandidateResult]) -> None:
        computed_results = self.computed_results
        reserved_names = {*computed_results, *METHODS}
        renamed_results = [
            replace(result, name=f"{result.name} (layer)") if result.name in reserved_names else result
            for result in layer_results
        ]
        if renamed_results or len(computed_results) < len(self.results):
            self.results = computed_results | {result.name: result for result in renamed_results}
            self._schedule_ranking()

    def _schedule_ranking(self, *, restart: bool = False) -> None:
        """Start a ranking. Without ``restart``, a running one finishes first, so that it is not starved."""
        self._is_ranking_stale = self.jobs.is_running(_RANK_JOB_KEY) and not restart
        if self.source and not self._is_ranking_stale:
            results = dict(self.results)
            compute_ranking = partial(rank_results, self.converter, results, self.reference, self.ranking)

            def rank_and_throttle(_: ProgressCallback) -> Iterator[Ranking]:
                start_time = time.monotonic()
                yield compute_ranking()
                if results:  # ranking and redrawing after every result would take as long as the methods
                    delay = max(
                        _RANKING_DELAY_FACTOR * (time.monotonic() - start_time), _MIN_RANKING_DELAY_SECONDS
                    )
                    self.jobs.sleep_while_running(_RUN_JOB_KEY, min(delay, _MAX_RANKING_DELAY_SECONDS))

            self.jobs.submit_generator(
                _RANK_JOB_KEY,
                rank_and_throttle,
                partial(self._set_ranking, results),
                on_finished=self._rerank_if_stale,
            )
        self.changed.emit()

    def _set_ranking(self, input_results: Mapping[str, CandidateResult], ranking: Ranking) -> None:
        """Adopt ``ranking``, and its fitted polarity for each result that has not been replaced since."""
        self.ranking = ranking
        for name, result in ranking.results.items():
            if self.results.get(name) is input_results[name]:
                self.results[name] = result
        self.changed.emit()

    def _rerank_if_stale(self) -> None:
        if self._is_ranking_stale:
            self._schedule_ranking()
