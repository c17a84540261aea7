# shellcheck shell=sh
# Waiting for jobs' Prologs. A node starts no step before its Prolog is over.

# await_prolog JOB NODES: once one job has used up the time, the others are left for the next call.
await_prolog() {
  [ -z "${is_late:-}" ] || return 0
  ask "prolog $1" timeout -k 1 10 srun --jobid="$1" --job-name=slurm-prolog --overlap --nodes="$2" --ntasks="$2" \
    --ntasks-per-node=1 --cpus-per-task=1 --mpi=none --input=none --chdir=/ /bin/sh -c true
  [ $? -lt 124 ] || is_late=yes
}
