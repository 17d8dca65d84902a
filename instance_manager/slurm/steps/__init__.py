"""The parts of `srun`. A step is one call of it: a set of tasks on some of a job's nodes."""
