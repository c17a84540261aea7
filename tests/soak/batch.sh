#!/bin/bash
# A competing batch job. It takes the same locks as app.sh.

echo "batch $SLURM_JOB_ID" >>records
for gpu in ${SLURM_JOB_GPUS//,/ }; do
  exec {descriptor}<"$SLURMD_NODENAME.$gpu"
  flock --nonblock "$descriptor" || echo "overlap of batch job $SLURM_JOB_ID on $SLURMD_NODENAME GPU $gpu" >>records
done
sleep 1
