"""A cluster of two worker processes that these tests start on the loopback address."""

import os
import socket
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import tifffile

from napari_segjury import InputError
from napari_segjury._utils import cluster
from napari_segjury.batch.apply import apply_recipe
from napari_segjury.methods.settings import MethodSettings
from napari_segjury.recipe.recipe import Recipe
from napari_segjury.recipe.tasks import InstanceSplitting
from napari_segjury.recipe.vote import Vote
from napari_segjury.samples.synthetic import make_sample
from tests.batch.slides.conftest import small_blocks  # noqa: F401
from tests.io.slides.generated import write_tiff

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def local_cluster(tmp_path_factory):
    """Yield the scheduler address and the worker processes."""
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, **loopback) as scheduler:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
        command += ["--no-nanny", "--no-dashboard", "--nthreads=1", "--host=127.0.0.1"]
        command += ["--dashboard-address=127.0.0.1:0", f"--local-directory={tmp_path_factory.mktemp('dask')}"]
        workers = [subprocess.Popen(command) for _ in range(2)]
        try:
            scheduler.wait_for_workers(2, timeout=120)
            yield scheduler.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_jobs_run_in_worker_processes_and_propagate_errors(local_cluster):
    with cluster.open_pool(scheduler=local_cluster[0]) as pool:
        assert os.getpid() not in set(pool.map_unordered(lambda _: os.getpid(), range(6)))
        assert sorted(pool.map_unordered(partial(pow, 2), range(20))) == [
            2**exponent for exponent in range(20)
        ]
        with pytest.raises(InputError, match="nowhere"):
            list(pool.map_unordered(Recipe.load, ["nowhere.json"]))


def test_worker_of_another_release_is_refused(local_cluster, monkeypatch):
    with cluster.open_pool(scheduler=local_cluster[0]) as pool:
        monkeypatch.setattr(cluster, "get_release", lambda: "99")
        with pytest.raises(cluster.ClusterError, match=r"joined the cluster has release .* has 99"):
            list(pool.map_unordered(abs, [1]))
    with (
        pytest.raises(cluster.ClusterError, match=r"worker tcp.* has 99"),
        cluster.open_pool(scheduler=local_cluster[0]),
    ):
        pass


@pytest.mark.usefixtures("small_blocks")
def test_results_match_threads_after_a_worker_is_killed(local_cluster, tmp_path):
    pixels = make_sample("nuclei", shape=(190, 280))[0].pixels
    inputs = [write_tiff(tmp_path / "slide.tif", pixels), tmp_path / "image.tif"]
    tifffile.imwrite(inputs[1], pixels)
    voters = [
        MethodSettings.from_options("IMJ_OTSU", smooth=1),
        MethodSettings(method="KM_GRAY"),
        MethodSettings(method="RG_25"),
    ]
    recipe = Recipe(step=Vote(voters=voters), instances=InstanceSplitting())
    killed_worker = local_cluster[1][0]
    kill_results = []

    def kill_once(completed_count, _):
        if completed_count > 10 and not kill_results:
            kill_results.append(killed_worker.kill())

    apply_recipe(recipe, inputs, tmp_path / "threads")
    apply_recipe(recipe, inputs, tmp_path / "cluster", scheduler=local_cluster[0], progress=kill_once)
    assert kill_results
    assert killed_worker.poll() is not None
    for name in ("measurements.csv", "objects.csv", "slide_mask.geojson"):
        assert (tmp_path / "cluster" / name).read_bytes() == (tmp_path / "threads" / name).read_bytes()
    for name in ("slide_mask.tif", "image_mask.tif"):
        np.testing.assert_array_equal(
            *(tifffile.imread(tmp_path / run / name) for run in ("cluster", "threads"))
        )


def test_unreachable_scheduler_raises_input_error(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        with pytest.raises(InputError, match="Cannot reach"), cluster.open_pool(scheduler=address):
            pass


def test_workers_must_be_positive():
    with pytest.raises(InputError, match="at least 1"), cluster.open_pool(workers=0):
        pass
