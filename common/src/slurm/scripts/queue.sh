# shellcheck shell=sh
# Listing and submitting jobs, and running steps in them.

me=$(id -un)
seconds=

# list_jobs USER [OPTION...]: a nonce, then rows that carry it. In the environment, other users cannot read it.
# Without --local, squeue costs slurmctld one more call, to ask for a federation.
list_jobs() {
  nonce=x$(od -An -N8 -tx1 /dev/urandom | tr -d ' \n')
  user=$1
  shift
  rows=$(
    SQUEUE_FORMAT2="JobID:$nonce|,State:|,UserName:|,StartTime:|,EndTime:|,PreemptTime:|,NodeList:|,Name:|,Reason:|" \
      squeue --local --noheader --all --states=all --user="$user" "$@"
  ) && printf '%s\n%s\n' "$nonce" "$rows"
}

# Nothing is submitted unless the queue could be read first.
read_queue() {
  queue=$(list_jobs "$me" "$@" 2>/dev/null) || queue=
}

# submit NAME PODS OPTION...: what sbatch prints is never trusted for the id. The caller lists the jobs afterwards.
submit() {
  case $queue in
  '' | *"|$1|"*) ;;
  *) ask "sbatch $1" feed_sbatch "$@" ;;
  esac
}

feed_sbatch() {
  pods=$2
  shift 2
  printf '#!/bin/sh\n# Holds this job for a Kubernetes pod.\nPODS="%s"\n%s' "$pods" "$KEEPER" | sbatch "$@"
}

# step JOB NODE NAME SCRIPT
step() {
  ${seconds:+timeout -k 1 "$seconds"} srun --jobid="$1" --nodelist="$2" --job-name="$3" --overlap --nodes=1 \
    --ntasks=1 --cpus-per-task=1 --mpi=none --chdir=/ /bin/sh -c "$4" "$3"
}

brief_step() {
  seconds=15
  step "$@"
}
