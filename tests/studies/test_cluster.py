import pandas as pd
import psutil
import pytest

import napari_segjury as sj
from tests.studies.datasets import FAST_METHODS, write_disc_dataset

distributed = pytest.importorskip("distributed")


def test_cluster_result_equals_local_result_after_worker_failure(tmp_path):
    directories = write_disc_dataset(tmp_path, 6)
    with distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        local_directory=tmp_path,
    ) as cluster:
        workers_to_kill = [psutil.Process(cluster.workers[0].pid)]

        def kill_worker_once(completed, total):
            if workers_to_kill:
                workers_to_kill.pop().kill()

        distributed_study = sj.study(
            *directories, methods=FAST_METHODS, scheduler=cluster.scheduler_address, progress=kill_worker_once
        )
    local_study = sj.study(*directories, methods=FAST_METHODS)
    assert not workers_to_kill
    pd.testing.assert_frame_equal(distributed_study.scores, local_study.scores)
    assert distributed_study.recipe == local_study.recipe
