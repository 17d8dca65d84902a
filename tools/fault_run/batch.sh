#!/bin/sh
#SBATCH --nodes=2 --gpus-per-node=1 --priority=10 --output=/dev/null
# Run as `sbatch batch.sh SECONDS`. Task N of its step exits with 3 + N.
note() { echo "$1 $SLURM_JOB_NAME $GIM_ATTEMPT_ID $(date +%s)" >> ledger; }
note started
srun --label sh -c 'exec sh task.sh $SLURM_JOB_NAME.$SLURM_PROCID $0 $((3 + SLURM_PROCID))' "$1" \
    > "$SLURM_JOB_NAME.out" 2> "$SLURM_JOB_NAME.err"
echo "srun exited with $?" >> "$SLURM_JOB_NAME.out"
note finished
