"""dask-jobqueue starts two workers as jobs, computes on them, and cancels them."""

import os
import subprocess
import time

from dask.distributed import Client
from dask_jobqueue import SLURMCluster

if __name__ == "__main__":
    cluster = SLURMCluster(
        queue="main",
        account="lab",
        cores=1,
        memory="1GB",
        walltime="00:10:00",
        log_directory="logs",
        job_extra_directives=["--gres=gpu:1"],
        scheduler_options={"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"],
    )
    with cluster, Client(cluster) as client:
        cluster.scale(jobs=2)
        client.wait_for_workers(2)
        assert client.submit(sum, client.map(abs, range(-10, 0))).result() == 55
        ids = set(client.run(lambda: os.environ["SLURM_JOB_ID"]).values())
        assert ids == {job.job_id for job in cluster.workers.values()}, ids
    while subprocess.check_output(["squeue", "--noheader", "--name=dask-worker"]):
        time.sleep(0.5)
