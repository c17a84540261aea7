# shellcheck shell=sh
# Listing and submitting jobs, and running steps in them.

me=
failed=

make_nonce() {
  read -r nonce 2>/dev/null </proc/sys/kernel/random/uuid || nonce=$(od -An -N8 -tx1 /dev/urandom | tr -d ' \n')
  nonce=x${nonce%%-*}${nonce##*-}
}

# list_rows FIELDS OPTION...: a nonce, then rows that carry it. In the environment, other users cannot read it.
# Without --local, squeue costs slurmctld one more call, to ask for a federation.
list_rows() {
  make_nonce
  fields=$1
  shift
  output=$(print_rows "$@" 2>&1)
  code=$? complaints=${output%%"$nonce"*}
  case $code:$complaints in
  # While the directory service is down, squeue lists no job of the user's, and succeeds.
  0:*'Invalid user'*) code=1 ;;
  0:*) output=$nonce${output#*"$nonce"} ;;
  esac
  [ "$code" = 0 ] || output=$complaints
  printf '%s\n' "$output"
  return "$code"
}

# The rows come after all warnings: one that landed inside a row would make its job look gone.
print_rows() {
  rows=$(SQUEUE_FORMAT2="JobID:$nonce|,$fields" squeue --local --noheader --all "$@") &&
    printf '%s\n%s\n' "$nonce" "$rows"
}

# list_jobs USER [OPTION...]
list_jobs() {
  user=$1
  shift
  # An old shim counts the `|`, and passes over what else is before the script's path.
  rest='PriorityLong:/,RestartCnt:;,TimeLimit:;,Partition:/,Command:/,Name:|,Reason:|'
  list_rows "State:|,UserName:|,StartTime:|,EndTime:|,PreemptTime:|,NodeList:|,$rest" \
    --states=all --user="$user" "$@"
}

# Nothing is submitted unless the queue could be read first.
read_queue() {
  queue=$(list_jobs "${me:-$(id -un)}" 2>/dev/null)
  queue_code=$?
}

repeat_queue_error() {
  printf '%s\n' "$queue"
  return "$queue_code"
}

# submit NAME PODS OPTION...: answers once for each job, with the outcome in the tag. After a failure it tries no more.
# What sbatch prints is never trusted for the id. The caller lists the jobs afterwards.
submit() {
  case $failed:$queue_code:$queue in
  yes:*) skip "untried $1" true ;;
  :[!0]*) skip "unreadable $1" repeat_queue_error ;;
  *"/$1/"* | *"/$1|"*) skip "queued $1" true ;;
  *) ask "sbatch $1" feed_sbatch "$@" || failed=yes ;;
  esac
}

skip() { ask "$@"; }

# A job can be renamed and its script's path cannot, so the file has the job's name too. Without one it goes by stdin.
feed_sbatch() {
  comment=
  for option; do
    case $option in *[!-=/@+._0-9A-Za-z]*) ;; --comment=*) comment=${STORES_COMMENTS:+${option#*=}} ;; esac
  done
  name=$1
  script=$(printf '#!/bin/sh\n# Holds this job for a Kubernetes pod.\nPODS="%s" COMMENT="%s"\n%s' "$2" "$comment" "$KEEPER")
  shift 2
  dir=${name:+$(mktemp -d 2>/dev/null)}
  [ -n "$dir" ] && printf '%s\n' "$script" >"$dir/$name" && set -- "$@" "$dir/$name"
  printf '%s\n' "$script" 2>/dev/null | sbatch "$@"
  code=$?
  [ -z "$dir" ] || rm -rf "$dir"
  return "$code"
}

# step JOB NODE NAME SCRIPT
step() {
  srun --jobid="$1" --nodelist="$2" --job-name="$3" --overlap --nodes=1 --ntasks=1 --cpus-per-task=1 --mpi=none \
    --chdir=/ /bin/sh -c "$4" "$3"
}

# probe JOB NODES COUNT SCRIPT: with less than the whole allocation, it would miss the GPUs that are bound to other cores.
probe() {
  timeout -k 1 15 srun --jobid="$1" --nodelist="$2" --job-name=slurm-probe --overlap --whole --nodes="$3" \
    --ntasks="$3" --ntasks-per-node=1 --mpi=none --input=none --chdir=/ /bin/sh -c "$4" slurm-probe
}
