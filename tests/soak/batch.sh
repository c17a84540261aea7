#!/bin/sh
# A competing batch job.

# shellcheck source=tests/soak/locks.sh
. ./locks.sh

lock_gpus "batch-$SLURM_JOB_ID" "$SLURMD_NODENAME" "$SLURM_JOB_GPUS"
echo "batch $SLURM_JOB_ID" >>records
sleep 1
