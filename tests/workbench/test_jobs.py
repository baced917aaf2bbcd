import threading

import pytest

from napari_segjury._utils.errors import InputError
from napari_segjury.workbench.jobs import JobManager
from napari_segjury.workbench.messages import render_message


def test_results_are_delivered_in_order_on_the_calling_thread():
    jobs, events = JobManager(), []
    jobs.submit_generator(
        "a",
        lambda _: range(3),
        lambda value: events.append((value, threading.current_thread())),
        on_finished=lambda: events.append("finished"),
    )
    jobs.wait_until_idle()
    assert events == [*((value, threading.current_thread()) for value in range(3)), "finished"]


def test_queued_results_of_a_replaced_job_are_discarded():
    jobs, results, queued_event = JobManager(), [], threading.Event()

    def yield_old_result(_):
        yield "old"
        queued_event.set()

    jobs.submit_generator("a", yield_old_result, results.append)
    assert queued_event.wait(10)
    jobs.submit_function("a", lambda _: "new", results.append)
    jobs.wait_until_idle()
    assert results == ["new"]


@pytest.mark.parametrize(
    ("error", "expected_text"),
    [
        (InputError("Too dark."), "Too dark."),
        (InputError("Specify it.", "background"), "Specify it (“Background value”)."),
        (MemoryError(), "memory"),
        (RuntimeError("x"), "fault in segjury"),
    ],
)
def test_exception_ends_the_job_with_one_message(error, expected_text):
    def yield_then_raise(_):
        yield 1
        raise error

    jobs, events, messages = JobManager(), [], []
    jobs.failed.connect(messages.append)
    jobs.submit_generator("a", yield_then_raise, events.append, on_finished=lambda: events.append("finished"))
    jobs.wait_until_idle()
    assert events == [1]
    assert [expected_text in render_message(message) for message in messages] == [True]


def test_incremental_job_advances_once_per_event_until_cancelled():
    jobs, completed_steps = JobManager(), []
    jobs.run_incrementally("a", map(completed_steps.append, range(5)))
    assert completed_steps == [0]
    while len(completed_steps) < 3:
        jobs.process_events(timeout=0.05)
    jobs.cancel("a")
    jobs.process_events(timeout=0.05)
    assert completed_steps == [0, 1, 2]
