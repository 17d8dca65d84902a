"""A job of submitit's is warned of its time limit, saves its state, and requeues itself."""

import os
import time

import submitit


class Training(submitit.helpers.Checkpointable):
    steps = 0

    def __call__(self):
        if self.steps:
            return self.steps, os.environ["SLURM_RESTART_COUNT"]
        while True:
            self.steps += 1
            time.sleep(0.1)


executor = submitit.AutoExecutor("logs", cluster="slurm", slurm_max_num_timeout=1)
executor.update_parameters(timeout_min=1, gpus_per_node=1, slurm_signal_delay_s=30)
job = executor.submit(Training())
steps, restarts = job.result()
assert steps > 1 and restarts == "1", (steps, restarts)
assert "this job is timed-out" in job.stderr(), job.stderr()
assert "Job completed successfully" in job.stdout(), job.stdout()
