# shellcheck shell=sh
# shellcheck disable=SC2154 # $state_dir comes from keeper/keep.sh, and $pattern from processes.sh.
# Gives the job its pods' exit code, and a comment with what they used. $COMMENT is empty where the site stores none.

# read_counter CONTROLLER FILE: sets $value from that file of the pod's cgroup.
read_counter() {
  root=/sys/fs/cgroup/$1
  # shellcheck disable=SC2231 # The pattern is a glob.
  for file in "$root"/*kubepods*/*$pattern*/"$2" "$root"/*kubepods*/*/*$pattern*/"$2" \
    "$root"/*/*kubepods*/*$pattern*/"$2" "$root"/*/*kubepods*/*/*$pattern*/"$2"; do
    read -r value 2>/dev/null <"$file" && value=${value##* } && return
  done
  return 1
}

# Writes "MICROSECONDS BYTES" for each pod. The file outlasts the pod's cgroup.
measure_pods() {
  for pod in "$state_dir"/pod.*; do
    [ -n "${COMMENT:-}" ] && [ -e "$pod" ] || return 0
    pod=${pod##*/pod.}
    make_pattern "$pod"
    if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
      # Before Linux 5.19 there is no peak, so the largest sample stands in.
      read_counter . cpu.stat && cpu=$value && { read_counter . memory.peak || read_counter . memory.current; }
    else
      read_counter cpuacct cpuacct.usage && cpu=$((value / 1000)) && read_counter memory memory.max_usage_in_bytes
    fi || continue
    read -r _ peak 2>/dev/null <"$state_dir/usage.$pod" && [ "$peak" -gt "$value" ] && value=$peak
    echo "$cpu $value" >"$state_dir/usage.$pod"
  done
}

all_have_outcomes() {
  for pod in "$state_dir"/pod.*; do
    [ -s "$state_dir/outcome.${pod##*/pod.}" ] || return
  done
}

# Sets $code and $cause from the first failure in a directory. With none, $code is 0 only if every node had a success.
read_outcomes() {
  code='' cause='' first='' successes=0
  for file in "$1"/outcome.*; do
    read -r at exit_code word 2>/dev/null <"$file" || continue
    if [ "$exit_code" = 0 ]; then
      successes=$((successes + 1))
    elif [ "$exit_code" -gt 0 ] && { [ -z "$first" ] || [ "$at" -lt "$first" ]; }; then
      first=$at code=$exit_code cause=$word
    fi
  done
  [ -n "$code" ] || [ "$successes" -lt "$SLURM_JOB_NUM_NODES" ] || code=0
}

# Sets $comment, and fails if it would say nothing new.
make_comment() {
  comment=${COMMENT:-} cpu=0 peak=0
  for file in "$1"/usage.*; do
    read -r used bytes 2>/dev/null <"$file" || continue
    cpu=$((cpu + used))
    [ "$bytes" -le "$peak" ] || peak=$bytes
  done
  [ "$peak" = 0 ] || comment="$comment cpu=$((cpu / 1000000)).$((cpu / 100000 % 10))s mem=$(((peak + 1048575) >> 20))M"
  # sacct drops the highest bit of an exit code.
  [ "${code:-0}" -lt 128 ] || case $cause in Exited | OOMKilled) comment="$comment exit=$code" ;; esac
  case $cause in
  OOMKilled) comment="$comment OOMKilled (out of memory)" ;;
  Preempted | TimeLimit) comment="$comment $cause" ;;
  esac
  [ -n "${COMMENT:-}" ] && [ "$comment" != "$COMMENT" ]
}

# Ends a job whose pods have gone. Exiting with 0 would claim a success, so a job with no known outcome is cancelled.
end_job() {
  trap '' TERM URG
  read_outcomes "$1"
  make_comment "$1" && timeout -s KILL 0.5 scontrol update "JobId=$SLURM_JOB_ID" "Comment=$comment"
  [ -z "$code" ] || [ "$cause" = TimeLimit ] || exit "$code"
  timeout -s KILL 5 scancel "$SLURM_JOB_ID" && exit 0
  exit 143
}

# slurmctld has already stored the comment of a job that it ended, and only slurmdbd can change that.
amend_comment() {
  read_outcomes "$1"
  make_comment "$1" && timeout -s KILL 0.5 sacctmgr -i modify job where "jobid=$SLURM_JOB_ID" set "Comment=$comment"
}
