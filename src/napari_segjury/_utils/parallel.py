"""Thread parallelism, cooperative cancellation and a thread-safe cache."""

import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Event, Lock, Thread
from typing import Any

_cancel_events: ContextVar[tuple[Event, ...]] = ContextVar("cancel_events", default=())
_POLL_INTERVAL_SECONDS = 0.05


class Cancelled(Exception):
    """Raised by `raise_if_cancelled` after a cancel event is set."""


@contextmanager
def cancellation_scope(cancel_event: Event) -> Iterator[None]:
    """Make `raise_if_cancelled` raise once ``cancel_event`` is set, in this block and the jobs it starts."""
    token = _cancel_events.set((*_cancel_events.get(), cancel_event))
    try:
        yield
    finally:
        _cancel_events.reset(token)


def raise_if_cancelled() -> None:
    """Raise `Cancelled` if a cancel event is set. Long loops call this a few times per second."""
    if any(cancel_event.is_set() for cancel_event in _cancel_events.get()):
        raise Cancelled


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1


class _ThreadBudget:
    """The limit on busy threads that a parallel call shares with the calls nested in its jobs."""

    def __init__(self, max_threads: int) -> None:
        self.max_threads = max_threads
        self._busy_count = 0
        self._lock = Lock()

    def adjust_busy_count(self, change: int) -> None:
        with self._lock:
            self._busy_count += change

    def try_acquire(self) -> bool:
        """Increment the busy count and return True, unless it has reached ``max_threads``."""
        with self._lock:
            is_available = self._busy_count < self.max_threads
            self._busy_count += is_available
            return is_available

    @contextmanager
    def worker_scope(self, cancel_event: Event) -> Iterator[None]:
        """Run the block in a cancellation scope as an already counted thread, then release the thread."""
        token = _thread_budget.set(self)
        try:
            with cancellation_scope(cancel_event):
                yield
        finally:
            _thread_budget.reset(token)
            self.adjust_busy_count(-1)


_thread_budget: ContextVar[_ThreadBudget | None] = ContextVar("thread_budget", default=None)


@contextmanager
def reserve_idle_threads() -> Iterator[int]:
    """Yield the number of threads that a library may use in the block: the caller's and the idle ones."""
    budget = _thread_budget.get()
    if budget is None:
        yield get_cpu_count()
        return
    reserved_count = sum(budget.try_acquire() for _ in range(budget.max_threads - 1))
    try:
        yield 1 + reserved_count
    finally:
        budget.adjust_busy_count(-reserved_count)


def map_unordered[Item, Result](
    job: Callable[[Item], Result], items: Iterable[Item], *, workers: int | None = None
) -> Generator[Result]:
    """Run ``job`` on each item in threads, and yield the results as they finish.

    At most two items per thread are pending, so memory does not grow with their number. Closing the
    generator, an error or Ctrl-C stops the running jobs at their next `raise_if_cancelled`.
    """
    outer_budget = _thread_budget.get()
    budget = _ThreadBudget(workers or (outer_budget.max_threads if outer_budget else get_cpu_count()))
    cancel_event = Event()
    pending_items = iter(items)
    finished_futures: SimpleQueue[Future[Result]] = SimpleQueue()
    running_count = 0

    def run_job(item: Item) -> Result:
        budget.adjust_busy_count(1)
        with budget.worker_scope(cancel_event):
            raise_if_cancelled()
            return job(item)

    pool = ThreadPoolExecutor(budget.max_threads, thread_name_prefix="segjury")
    try:
        while True:
            for item in islice(pending_items, 2 * budget.max_threads - running_count):
                pool.submit(copy_context().run, run_job, item).add_done_callback(finished_futures.put)
                running_count += 1
            if not running_count:
                return
            running_count -= 1
            yield wait_for_item(finished_futures).result()
    finally:
        cancel_event.set()
        pool.shutdown(wait=False, cancel_futures=True)


def map_parallel[Item, Result](
    job: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    workers: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> list[Result]:
    """Return ``[job(item) for item in items]``, computed on all cores.

    The calling thread also runs jobs, and no thread waits for another between jobs, so this suits
    jobs of under a millisecond. ``progress`` is called in the calling thread. An error stops the other jobs.
    Inside another call's job, it uses only the idle threads, unless ``workers`` is given.
    """
    pending_items = deque(enumerate(items))
    item_count = len(pending_items)
    results: dict[int, Result] = {}
    outer_budget = None if workers else _thread_budget.get()
    budget = outer_budget or _ThreadBudget(workers or get_cpu_count())
    cancel_event = Event()
    finished_threads: SimpleQueue[None] = SimpleQueue()
    errors: list[BaseException] = []
    thread_count = 0

    def run_worker() -> None:
        try:
            with budget.worker_scope(cancel_event):
                for index, item in _drain_queue(pending_items):
                    results[index] = job(item)
        except BaseException as error:
            errors.append(error)
            cancel_event.set()
        finally:
            finished_threads.put(None)

    context = copy_context()
    budget.adjust_busy_count(0 if outer_budget else 1)
    try:
        with budget.worker_scope(cancel_event):
            for index, item in _drain_queue(pending_items):
                while pending_items and thread_count < item_count - 1 and budget.try_acquire():
                    Thread(target=context.copy().run, args=(run_worker,), name="segjury").start()
                    thread_count += 1
                results[index] = job(item)
                if progress and len(results) < item_count:
                    progress(len(results), item_count)
        for _ in range(thread_count):
            wait_for_item(finished_threads)
            if errors:
                raise errors[0]
    except Cancelled as cancellation:
        raise errors[0] if errors else cancellation from None
    finally:
        cancel_event.set()
        budget.adjust_busy_count(1 if outer_budget else 0)
    if progress and item_count:
        progress(item_count, item_count)
    return [results[index] for index in range(item_count)]


def wait_for_item[Item](queue: SimpleQueue[Item]) -> Item:
    """Return the next item of ``queue``, checking for cancellation while it is empty."""
    while True:
        raise_if_cancelled()
        with suppress(Empty):
            return queue.get(timeout=_POLL_INTERVAL_SECONDS)


def _drain_queue[Item](queue: deque[Item]) -> Iterator[Item]:
    """Pop items until ``queue`` is empty, checking for cancellation. Threads may share one queue."""
    while True:
        raise_if_cancelled()
        try:
            yield queue.popleft()
        except IndexError:
            return


def iter_chunk_bounds(count: int, chunk_size: int) -> Iterator[tuple[int, int]]:
    """Yield ``(start, stop)`` of each chunk of ``range(count)``, checking for cancellation before each."""
    chunk_size = max(chunk_size, 1)
    for start in range(0, count, chunk_size):
        raise_if_cancelled()
        yield start, min(start + chunk_size, count)


class OnceCache:
    """A thread-safe cache that computes each value once; concurrent requests for a key wait for it."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, Lock] = {}

    def get_or_compute[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        with self._locks.setdefault(key, Lock()):
            if key not in self._values:
                self._values[key] = compute()
            return self._values[key]
