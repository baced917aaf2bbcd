from itertools import count
from threading import Barrier, Event, current_thread, main_thread
from time import sleep

import pytest

from napari_segjury._utils.parallel import (
    Cancelled,
    cancellation_scope,
    map_parallel,
    map_unordered,
    raise_if_cancelled,
)


def test_map_parallel_preserves_item_order():
    assert map_parallel(lambda n: n * n, range(50), workers=4) == [n * n for n in range(50)]


def test_map_unordered_consumes_items_lazily():
    items = count()
    results = map_unordered(str, items, workers=2)
    next(results)
    results.close()
    assert next(items) <= 4


def test_cancellation_reaches_nested_jobs():
    cancel_event, finished_event = Event(), Event()

    def loop_until_cancelled(_):
        cancel_event.set()
        try:
            while True:
                raise_if_cancelled()
        finally:
            finished_event.set()

    with cancellation_scope(cancel_event), pytest.raises(Cancelled):
        map_parallel(lambda _: map_parallel(loop_until_cancelled, [1]), [1])
    assert finished_event.wait(30)


def test_worker_error_is_raised_and_cancels_other_jobs():
    barrier = Barrier(2)

    def fail_in_worker_thread(_):
        barrier.wait(30)
        if current_thread() is not main_thread():
            raise KeyError("the cause")
        while True:
            raise_if_cancelled()

    with pytest.raises(KeyError, match="the cause"):
        map_parallel(fail_in_worker_thread, range(10), workers=2)


def test_progress_is_reported_from_the_calling_thread():
    calls = []
    map_parallel(str, range(200), workers=3, progress=lambda *call: calls.append((current_thread(), *call)))
    threads, completed_counts, totals = zip(*calls, strict=True)
    assert (set(threads), set(totals), completed_counts[-1]) == ({main_thread()}, {200}, 200)
    assert list(completed_counts) == sorted(set(completed_counts))


@pytest.mark.parametrize("map_function", [map_parallel, map_unordered])
def test_nested_calls_respect_a_single_worker_limit(map_function):
    def collect_other_threads(_):
        return set(map_parallel(lambda _: sleep(0.001) or current_thread(), range(8))) - {current_thread()}

    assert list(map_function(collect_other_threads, range(3), workers=1)) == [set()] * 3


@pytest.mark.parametrize("map_function", [map_parallel, map_unordered])
def test_nested_call_uses_idle_workers(map_function):
    barrier = Barrier(3)
    arrival_indices = map_function(
        lambda _: map_parallel(lambda _: barrier.wait(30), range(3)), [1], workers=3
    )
    assert sorted(*arrival_indices) == [0, 1, 2]
