"""What `squeue`, `sacct`, `sinfo`, `scancel` and `scontrol` share."""
