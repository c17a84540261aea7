# shellcheck shell=sh
# All that a pod's certificate can run. It obeys six commands on stdin, each for this pod's job alone.
# shellcheck disable=SC2154 # $answer and $line come from the files before it.

# A release that is already in the pipe must run even if the shim is gone.
trap '' PIPE

me=$(id -un) || exit
job=

# The nonce, and the rows that have our name as the job's or as its script's.
list_own_jobs() {
  listed=$(list_jobs "$me") || {
    printf '%s\n' "$listed"
    return 1
  }
  printf '%s\n' "$listed" | {
    read -r nonce && echo "$nonce"
    grep -aF -e "/$NAME/" -e "/$NAME|" || [ $? = 1 ]
  }
}

query() {
  ask jobs list_own_jobs && each_line keep_lowest "$answer"
}

# keep_lowest NONCE ROW...: sets $job to the lowest id, and cancels any higher one.
keep_lowest() {
  nonce=$1 job=
  for row; do
    id=${row%%"$nonce|"*}
    case $id in "$row" | '' | *[!0-9]*) continue ;; esac
    if [ -z "$job" ]; then
      job=$id
    elif [ "$id" -lt "$job" ]; then
      cancel_duplicate "$job"
      job=$id
    else
      cancel_duplicate "$id"
    fi
  done
}

cancel_duplicate() {
  [ -z "$MAY_CANCEL" ] || scancel --state=PENDING "$1" >/dev/null 2>&1
}

# A shim takes any answer that it does not know for sbatch's. It learns the other outcomes from the query instead.
skip() { :; }

submit_once() {
  if [ "$(date +%s)" -lt "$SUBMIT_UNTIL" ]; then
    read_queue
    eval "$SUBMIT"
  fi
  SUBMIT=
  query
}

# By id, since for any other choice scancel loads the site's whole table of jobs.
cancel() {
  [ -n "$MAY_CANCEL" ] || return 0
  if [ -z "$job" ]; then
    rows=$(list_own_jobs) || {
      printf '%s\n' "$rows"
      return 1
    }
    each_line keep_lowest "$rows"
  fi
  [ -z "$job" ] || scancel --quiet "$job"
}

# Before the tether, a heartbeat is answered here. After it, stdout is the tether's stdin.
serve() {
  while next_line; do
    case $line in
    beat | 'outcome '*) say "$line" ;;
    submit) submit_once >&3 ;;
    query) query >&3 ;;
    attach) [ -z "$job" ] || return 0 ;;
    release) ask release cancel >&3 && return 1 ;;
    esac
  done
  return 1
}

# Whether the account may have so many more tasks, whichever limit it is under. Each `timeout` is one. Subshells would
# not do: bash retries a fork for 15 s, and they would hold every free task meanwhile.
can_fork() {
  tasks=$1
  set -- true
  while [ $((tasks -= 1)) -gt 0 ]; do set -- timeout 0 "$@"; done
  "$@"
}

exec 3>&1
serve || exit 0
can_fork "$FREE_TASKS" 2>/dev/null || {
  echo "Cannot fork a tether: $me is near its limit of tasks. Ask the site to raise TasksMax or nproc" >&2
  exit 1
}
{
  serve
  # The tether leaves at the end of its input. An srun that cannot reach Slurm does not, and must not stay behind.
  exec >&- 3>&-
  sleep 2
  kill -KILL 0
} | {
  step "$job" "$NODE" slurm-tether "$TETHER"
  say detached
}
