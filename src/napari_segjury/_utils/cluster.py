"""Running jobs in local threads or on an existing dask.distributed cluster."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from itertools import islice
from queue import SimpleQueue
from typing import Any
from uuid import uuid4

from .errors import InputError
from .parallel import map_unordered, wait_for_item

_CONNECT_TIMEOUT_SECONDS = 10


class ClusterError(InputError):
    """A cluster failure that also affects all remaining inputs."""


@cache
def get_release() -> str:
    """Return the installed version of this package."""
    from importlib.metadata import version

    return version("napari-segjury")


def _check_worker_release(worker: str, worker_release: object, expected_release: str) -> None:
    """Raise `ClusterError` if ``worker_release`` differs, or is the error of a failed `get_release` call."""
    if worker_release != expected_release:
        installed = (
            f"release {worker_release}" if isinstance(worker_release, str) else "no compatible release"
        )
        raise ClusterError(
            f"{worker} has {installed} of napari-segjury, but this machine has {expected_release}, so "
            "results could differ. Install the same release on every worker."
        )


@dataclass(frozen=True)
class WorkerPool:
    """Runs jobs in ``workers`` threads (all cores by default), or through a dask.distributed ``client``."""

    workers: int | None = None
    client: Any = None

    @property
    def local_thread_count(self) -> int | None:
        """The number of threads for work that stays on this machine."""
        return self.workers if self.client is None else None

    def map_unordered[Item, Result](
        self, job: Callable[[Item], Result], items: Iterable[Item]
    ) -> Generator[Result]:
        """Run ``job`` on each item and yield the results as they finish, consuming ``items`` lazily.

        For a cluster, the job, items and results must pickle, and paths must be absolute and valid
        on every machine. A job may run twice if its worker is lost.
        """
        if self.client is None:
            return map_unordered(job, items, workers=self.workers)
        return self._map_on_cluster(job, iter(items))

    def _map_on_cluster[Item, Result](
        self, job: Callable[[Item], Result], pending_items: Iterator[Item]
    ) -> Generator[Result]:
        from distributed import KilledWorker

        running_futures: set[Any] = set()
        finished_futures: SimpleQueue[Any] = SimpleQueue()
        max_running_count = self.workers or 2 * max(1, sum(self.client.nthreads().values()))
        try:
            while True:
                for item in islice(pending_items, max_running_count - len(running_futures)):
                    call = _OpaqueCall(job, item, get_release())
                    future = self.client.submit(call, key=f"segjury-{uuid4()}")
                    running_futures.add(future)
                    future.add_done_callback(finished_futures.put)
                if not running_futures:
                    return
                running_futures.remove(future := wait_for_item(finished_futures))
                yield future.result()
        except KilledWorker:
            raise ClusterError(
                "One job terminated several workers in a row. Give each worker more memory."
            ) from None
        except CancelledError:
            raise ClusterError(
                "The cluster stopped responding. Check its scheduler, and run again."
            ) from None
        finally:
            if running_futures and self.client.status == "running":
                self.client.cancel(list(running_futures))


@dataclass(frozen=True)
class _OpaqueCall:
    """A call that hides ``item`` from dask, which would rebuild tuples and lists among plain arguments."""

    job: Callable[[Any], Any]
    item: Any
    release: str

    def __call__(self) -> Any:
        _check_worker_release("A worker that joined the cluster", get_release(), self.release)
        return self.job(self.item)


@contextmanager
def open_pool(*, workers: int | None = None, scheduler: str | None = None) -> Iterator[WorkerPool]:
    """Yield a pool of ``workers`` threads, or a client of the cluster at the address ``scheduler``.

    With a cluster, ``workers`` is the number of jobs submitted at a time.
    """
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}.")
    if scheduler is None:
        yield WorkerPool(workers)
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs dask.distributed. Install napari-segjury[cluster].") from None
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot reach a dask scheduler at {scheduler}: {error}. Check the address, or omit it."
        ) from None
    with client:
        # A lambda is pickled by value, so it also runs on a worker that cannot import this module.
        releases = client.run(lambda name: import_module(name).get_release(), __name__, on_error="return")
        for address, worker_release in releases.items():
            if not isinstance(worker_release, OSError):  # a lost worker gets no jobs
                _check_worker_release(f"The worker {address}", worker_release, get_release())
        yield WorkerPool(workers, client)
