# shellcheck shell=sh
# shellcheck disable=SC2154 # $found comes from processes.sh.
# The batch script. Once it has SIGTERM, or no heartbeat for a lease, it exits as soon as no process of the pod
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
    [ -z "$unrecorded" ] || true >"signal.$unrecorded"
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
  make_state_dir && true >"$state_dir/ending"
  [ "$SLURM_JOB_NUM_NODES" != 1 ] || { measure_pods && amend_comment "$state_dir"; }
  while [ -n "$LINGER" ] && ! surely_gone; do
    sleep 0.1 2>/dev/null || sleep 1
  done
  exit 0
}

# For the node's agent to pass on. After its SIGURG the reaper also sends SIGUSR1, for keepers of the first release.
record_signal() {
  [ -n "$released" ] || true >"signal.$1" || { unrecorded=$1 && wake; }
}

# Also makes again what a cleaner of /tmp has removed. The agent finds it as our working directory.
make_state_dir() {
  if ! is_own "${state_dir:-}"; then
    made=$(mktemp -d "/tmp/k8s-slurm-injector.$SLURM_JOB_ID.XXXXXXXX") || return
    state_dir=$made
  fi
  cd "$state_dir" || return
  [ -s pid ] || echo $$ >pid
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

# On a gang's node the keeper stays while any node is busy, for a member that is replaced.
post() {
  is_own "$state_dir" || return
  if [ "$1" = idle ]; then true >"$state_dir/idle"; elif [ -e "$state_dir/idle" ]; then rm -f "$state_dir/idle"; fi
}

# One that replaces a keeper which was killed takes over its directory, and so its pods.
keep_this_node() {
  if keeper_runs; then
    echo up
    return
  fi
  state_dir=${found:-}
  make_state_dir && echo $$ >"$state_dir/pid" || exit 1
  echo up && keep post batch_script_has_ended
}

# A step also gets SIGTERM while the job runs on, as at the start of GraceTime. The relay then still hears pulses.
batch_script_has_ended() {
  [ -n "$released" ] && surely_gone && return
  sleep 1
  make_state_dir && rm -f "$state_dir/pulse"
  sleep 1
  [ ! -e "$state_dir/pulse" ]
}

# Passes the batch script's pulses to this node's keeper, and what that has posted back. It fails once the keeper is gone.
relay() {
  trap '' TERM
  find_keeper || exit 1
  exec 3<&0
  while read -r _; do
    look_for_keeper && true >"$found/pulse"
  done <&3 &
  reader=$! told='' sent=''
  trap : TERM
  while keeper_runs && [ ! -e "$found/ending" ]; do
    if [ -e "$found/idle" ]; then now=idle; else now=busy; fi
    # The files come first, since the last "idle" ends the job.
    files=
    for file in "$found"/usage.* "$found"/outcome.*; do
      read -r content 2>/dev/null <"$file" && files="$files${file##*/} $content
"
    done
    [ "$files" = "$sent" ] || printf %s "$files"
    sent=$files
    [ "$now" = "$told" ] || echo "$now $SLURMD_NODENAME"
    told=$now
    sleep 1
  done
  kill -KILL "$reader"
  wait
  exit 1
}

# The batch script runs on the first node only, so a gang's keepers are a step.
keep_every_node() {
  trap 'look_for_keeper && amend_comment "$found/gang"; exit 0' TERM
  trap 'look_for_keeper; end_job "$found/gang"' URG
  trap 'exit 1' ABRT
  {
    retry keep_and_relay --overlap --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" \
      --ntasks-per-node=1 --cpus-per-task=1 --mpi=none --kill-on-bad-exit /bin/sh -c "$(cat "$0")"
    kill -ABRT $$
  } | end_when_all_are_idle &
  # Slurm sends a signal either to the batch script or to the steps.
  for name in $SIGNALS; do
    # shellcheck disable=SC2064
    trap "scancel --ctld --signal=$name $SLURM_JOB_ID" "$name"
  done
  until wait; do :; done
}

keep_and_relay() {
  # After an outage the keepers are most likely there, and need their pulses first.
  [ -n "$outage" ] || start_keepers --input=none "$@" || return
  # timeout takes srun out of our process group, where a signal for the app would end its step.
  while kill -0 $$ && echo; do sleep 0.5; done | timeout 0 srun --job-name=slurm-relay "$@" slurm-relay relay
  return 1
}

# The end of the job can send srun SIGTERM, on which it would kill the keepers. So it must be gone before that.
start_keepers() {
  # shellcheck disable=SC2016 # timeout gives them a process group of their own. A TaskProlog can print lines too.
  [ "$(timeout 60 sh -c '"$@" | { grep -cxm "$SLURM_JOB_NUM_NODES" up; kill -KILL 0; }' start \
    srun --job-name=slurm-keeper "$@" slurm-keeper step)" = "$SLURM_JOB_NUM_NODES" ]
}

# Gives up after five failures in a row. One that ends a long run, or comes while slurmctld is down, does not count.
retry() {
  failures=0 outage=
  while [ "$failures" -lt 5 ]; do
    began=$(date +%s)
    "$@" && return
    outage=
    if [ $(($(date +%s) - began)) -gt 120 ]; then
      failures=0
    elif slurmctld_answers; then
      failures=$((failures + 1))
    else
      outage=yes
    fi
    sleep 2
  done
  return 1
}

slurmctld_answers() {
  case $(scontrol ping) in *' UP'*) ;; *' DOWN'*) return 1 ;; esac
}

# It also gathers every node's files in the directory of the first node's keeper.
end_when_all_are_idle() {
  busy=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
  while read -r word rest; do
    case $word in
    idle) busy=$(echo "$busy" | grep -vxF -e "$rest" -e '') ;;
    busy) busy=$(printf '%s\n%s' "$busy" "$rest") ;;
    usage.* | outcome.*)
      look_for_keeper && { [ -d "$found/gang" ] || mkdir "$found/gang"; } && echo "$rest" >"$found/gang/$word"
      ;;
    esac
    [ -n "$busy" ] || kill -URG $$
  done
}

# These are meant for the app.
# shellcheck disable=SC2086
trap '' $SIGNALS

case ${1:-batch} in
step) keep_this_node ;;
relay) relay ;;
batch) if [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then keep_every_node; else keep leave_if_idle true; fi ;;
esac
