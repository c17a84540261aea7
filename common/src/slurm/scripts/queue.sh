# shellcheck shell=sh
# Listing and submitting jobs, and running steps in them.

me=
seconds=

# list_rows FIELDS OPTION...: a nonce, then rows that carry it. In the environment, other users cannot read it.
# Without --local, squeue costs slurmctld one more call, to ask for a federation.
list_rows() {
  read -r nonce 2>/dev/null </proc/sys/kernel/random/uuid || nonce=$(od -An -N8 -tx1 /dev/urandom | tr -d ' \n')
  nonce=x${nonce%%-*}${nonce##*-} fields=$1
  shift
  # A warning that took the nonce's place, or landed inside a row, would make jobs look gone.
  { complaints=$(print_rows "$@" 2>&1 >&4); } 4>&1 && return
  code=$?
  printf '%s\n' "$complaints"
  return "$code"
}

print_rows() {
  rows=$(SQUEUE_FORMAT2="JobID:$nonce|,$fields" squeue --local --noheader --all "$@") &&
    printf '%s\n%s\n' "$nonce" "$rows"
}

# list_jobs USER [OPTION...]
list_jobs() {
  user=$1
  shift
  list_rows 'State:|,UserName:|,StartTime:|,EndTime:|,PreemptTime:|,NodeList:|,Name:|,Reason:|' \
    --states=all --user="$user" "$@"
}

# Nothing is submitted unless the queue could be read first.
read_queue() {
  queue=$(list_jobs "${me:-$(id -un)}" "$@" 2>/dev/null) || queue=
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
