# shellcheck shell=sh
# The keeper's loop. Once it has SIGTERM, or no heartbeat for a lease, it exits as soon as no process of the pod
# is on the node. SIGURG, from the reaper, ends the lease for good, and so do the outcomes of a job's only node.

# keep ON_STATE IS_THE_END: runs the first command with "idle" or "busy". The second tells what a SIGTERM meant.
keep() {
  signalled='' silence=$((LEASE - FIRST_LEASE)) released='' alarm='' sleeper='' unrecorded=''
  trap 'signalled=yes; wake' TERM
  trap 'released=yes; wake' URG
  trap wake CONT
  trap '' PIPE
  make_state_dir || exit 1
  trap 'rm -rf "$state_dir"' EXIT
  for name in $SIGNALS; do
    # shellcheck disable=SC2064
    trap "record_signal $name" "$name"
  done
  until [ -n "$signalled" ] && signalled='' && "$2"; do
    make_state_dir
    [ -z "$unrecorded" ] || record "signal.$unrecorded"
    unrecorded=
    remember_pods
    measure_pods
    if [ -e "$state_dir/beat" ]; then
      rm -f "$state_dir/beat"
      silence=0
    fi
    now=busy seconds=$SLEEP
    if [ "$SLURM_JOB_NUM_NODES" = 1 ] && all_have_outcomes; then
      seconds=0.1
      surely_gone && now=idle
    elif [ -n "$released" ] || [ "$silence" -ge "$LEASE" ]; then
      seconds=1
      surely_gone && now=idle
    fi
    "$1" "$now"
    # The lease is counted in pauses, not on the clock, so it stands still while the job is suspended.
    pause "$seconds"
    silence=$((silence + ${seconds%.*}))
  done
  make_state_dir && record ending
  [ "$SLURM_JOB_NUM_NODES" != 1 ] || { measure_pods && amend_comment "$state_dir"; }
  while [ -n "$LINGER" ] && ! surely_gone; do
    sleep 0.1 2>/dev/null || sleep 1
  done
  exit 0
}

# For the node's agent to pass on.
record_signal() {
  record "signal.$1" || { unrecorded=$1 && wake; }
}

# Leaves a file of that name, as of now. A full file system has no room for a new one, so each has a spare.
record() {
  { true >"$1" || { true >"spare.$1" && mv "spare.$1" "$1"; }; } 2>/dev/null
}

# Also makes again what a cleaner of /tmp has removed. The agent finds it as our working directory.
make_state_dir() {
  if ! is_own "${state_dir:-}"; then
    made=$(mktemp -d "/tmp/k8s-slurm-injector.$SLURM_JOB_ID.XXXXXXXX") || return
    state_dir=$made
  fi
  cd "$state_dir" || return
  [ -s pid ] || echo $$ >pid
  for spared in $SIGNALS; do make_spare "signal.$spared"; done
  make_spare ending
}

# Without one the keeper can still work, for as long as there is room.
make_spare() {
  [ -e "spare.$1" ] || true 2>/dev/null >"spare.$1" || :
}

# A signal cuts it short, even one that came just before.
pause() {
  sleep "$1" &
  sleeper=$!
  [ -z "$alarm" ] || wake
  # A process that is left behind makes slurmstepd hold the job a second longer.
  until wait; do :; done 2>/dev/null
  sleeper='' alarm=''
}

wake() {
  alarm=yes
  [ -z "$sleeper" ] || kill -KILL "$sleeper" 2>/dev/null
}

# A signal to the whole job also kills a grep in mid-search, so one "no" is not enough.
surely_gone() {
  ! pods_are_here && ! pods_are_here && ! agent_sees_pods
}

# The node's agent locks our directory while a pod has processes, which we may be unable to see. A lock dies with it.
agent_sees_pods() {
  flock -n . true 2>/dev/null
  [ $? = 1 ]
}

leave_if_idle() {
  [ "$1" = busy ] || end_job "$state_dir"
}
