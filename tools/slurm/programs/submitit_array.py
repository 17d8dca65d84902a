"""submitit maps a function over an array, and reports the member that fails."""

import os
import time

import submitit


def square(number):
    if number == 3:
        raise ValueError("three")
    return number**2, submitit.JobEnvironment().job_id, os.environ["CUDA_VISIBLE_DEVICES"]


executor = submitit.AutoExecutor("logs")
assert executor.cluster == "slurm", executor.cluster
executor.update_parameters(
    timeout_min=5, gpus_per_node=1, mem_gb=1, slurm_partition="main", slurm_array_parallelism=2
)
*jobs, failing = executor.map_array(square, range(4))
for number, job in enumerate(jobs):
    result, own_id, gpu = job.result()
    assert (result, own_id, gpu.isdigit()) == (number**2, job.job_id, True), job.result()
assert "three" in str(failing.exception())
while (states := [job.get_info()["State"] for job in (*jobs, failing)]).count("RUNNING"):
    time.sleep(1)
assert states == ["COMPLETED"] * 3 + ["FAILED"], states
