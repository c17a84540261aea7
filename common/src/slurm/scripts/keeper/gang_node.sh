# shellcheck shell=sh
# shellcheck disable=SC2154 # $found comes from processes.sh, and $released from keep.sh.
# The two steps on each node of a gang: its keeper, and the relay between that and the batch script.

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
