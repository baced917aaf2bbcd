"""Background jobs whose results are delivered on the caller's thread."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any

from psygnal import Signal

from .._utils.errors import InputError
from .._utils.parallel import Cancelled, cancellation_scope, raise_if_cancelled

ProgressCallback = Callable[[int, int], None]

_POLL_INTERVAL_SECONDS = 0.01
_IDLE_WAIT_TIMEOUT_SECONDS = 0.05

_logger = logging.getLogger(__name__)


@dataclass(eq=False)
class BackgroundJob:
    """One running job. It is shown only if it has a ``title``; ``total_count`` is 0 while unknown."""

    key: str
    title: str
    on_result: Callable[[Any], None]
    on_finished: Callable[[], None] | None
    completed_count: int = 0
    total_count: int = 0
    start_time: float = field(default_factory=time.monotonic)
    cancel_event: Event = field(default_factory=Event)

    def report_progress(self, completed_count: int, total_count: int) -> None:
        self.completed_count, self.total_count = completed_count, total_count
        raise_if_cancelled()


_EventHandler = Callable[[BackgroundJob, Any], None]


class JobManager:
    """Runs one job per key. A new job cancels its predecessor, whose pending results are discarded.

    Worker threads only fill a queue. Callbacks and signals run inside `process_events`, so the state that
    they modify needs no lock.
    """

    changed = Signal()
    """A job started, advanced or ended."""
    failed = Signal(str)
    """Carries the message, which is an `ErrorMessage` for an `InputError`."""

    def __init__(self) -> None:
        self._running_jobs: dict[str, BackgroundJob] = {}
        self._event_queue: SimpleQueue[tuple[BackgroundJob, _EventHandler, Any]] = SimpleQueue()

    @property
    def is_busy(self) -> bool:
        return bool(self._running_jobs)

    @property
    def visible_jobs(self) -> list[BackgroundJob]:
        return [job for job in self._running_jobs.values() if job.title]

    def is_running(self, job_key: str) -> bool:
        return job_key in self._running_jobs

    def submit_generator[Value](
        self,
        job_key: str,
        function: Callable[[ProgressCallback], Iterable[Value]],
        on_result: Callable[[Value], None],
        *,
        title: str = "",
        on_finished: Callable[[], None] | None = None,
    ) -> None:
        """Call ``on_result`` with each value that ``function`` yields, and ``on_finished`` on success."""
        self.cancel(job_key)
        job = self._running_jobs[job_key] = BackgroundJob(job_key, title, on_result, on_finished)
        Thread(target=self._run_job, args=(job, function), name=f"segjury {job_key}").start()
        self.changed.emit()

    def submit_function[Value](
        self,
        job_key: str,
        function: Callable[[ProgressCallback], Value],
        on_result: Callable[[Value], None],
        *,
        title: str = "",
    ) -> None:
        """Call ``on_result`` with the return value of ``function``."""
        self.submit_generator(job_key, lambda progress: [function(progress)], on_result, title=title)

    def run_incrementally(self, job_key: str, steps: Iterator[object]) -> None:
        """Advance ``steps`` on the caller's thread, once per `process_events`, so it stays responsive."""
        for _ in islice(steps, 1):
            self.submit_function(job_key, lambda _: steps, partial(self.run_incrementally, job_key))

    def cancel(self, *job_keys: str) -> None:
        for job_key in job_keys:
            if job := self._running_jobs.pop(job_key, None):
                job.cancel_event.set()
                self.changed.emit()

    def cancel_all(self) -> None:
        self.cancel(*self._running_jobs)

    def cancel_by_prefix(self, *prefixes: str) -> None:
        """Cancel the jobs whose key has one of ``prefixes`` as its first word."""
        self.cancel(*(job_key for job_key in self._running_jobs if job_key.partition(" ")[0] in prefixes))

    def sleep_while_running(self, job_key: str, timeout: float) -> None:
        """Block the calling job until the job ``job_key`` has ended, for at most ``timeout`` seconds."""
        deadline = time.monotonic() + timeout
        while self.is_running(job_key) and time.monotonic() < deadline:
            raise_if_cancelled()
            time.sleep(_POLL_INTERVAL_SECONDS)

    def process_events(self, *, timeout: float = 0.0) -> None:
        """Deliver the queued results, waiting up to ``timeout`` seconds if there is none."""
        for _ in range(max(self._event_queue.qsize(), 1)):
            try:
                job, handler, value = self._event_queue.get(timeout=timeout)
            except Empty:
                break
            if not job.cancel_event.is_set():
                try:
                    handler(job, value)
                except Exception as error:
                    self._handle_failure(job, _format_error(error))
        self.changed.emit()

    def wait_until_idle(self) -> None:
        """Block until every job has ended, including those that callbacks submit."""
        while self.is_busy:
            self.process_events(timeout=_IDLE_WAIT_TIMEOUT_SECONDS)

    def _run_job(self, job: BackgroundJob, function: Callable[[ProgressCallback], Iterable[Any]]) -> None:
        try:
            with cancellation_scope(job.cancel_event):
                for value in function(job.report_progress):
                    raise_if_cancelled()
                    self._event_queue.put((job, self._handle_result, value))
            self._event_queue.put((job, self._handle_completion, None))
        except Cancelled:
            pass
        except Exception as error:
            self._event_queue.put((job, self._handle_failure, _format_error(error)))

    def _handle_result(self, job: BackgroundJob, value: Any) -> None:
        job.on_result(value)

    def _handle_completion(self, job: BackgroundJob, _: None) -> None:
        del self._running_jobs[job.key]
        if job.on_finished:
            job.on_finished()

    def _handle_failure(self, job: BackgroundJob, message: str) -> None:
        if self._running_jobs.get(job.key) is job:
            self.cancel(job.key)
        self.failed.emit(message)


def _format_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return error.message
    if isinstance(error, MemoryError):
        return "There is not enough memory. Work on a smaller area or at a lower resolution."
    _logger.error("A background job failed.", exc_info=error)
    return f"This is a fault in segjury, not in your data: {type(error).__name__}: {error}"
