# shellcheck shell=sh
# A step beside the keeper. Heartbeats come in on stdin and Slurm's signals go out on stdout, at no cost to slurmctld.
# shellcheck disable=SC2154 # $found and $keeper_pid come from processes.sh, and $line from lines.sh.

check_in() {
  look_for_keeper && true >"$found/pod.$PODS" && true >"$found/beat"
}

# The line is the tenant's to write. SIGCONT wakes the keeper.
record_outcome() {
  case $1 in *[!0-9A-Za-z\ ]*) return 1 ;; esac
  [ ${#1} -le 40 ] && keeper_runs && echo "$1" >"$found/outcome.$PODS" && kill -CONT "$keeper_pid"
}

# Slurm sends a step SIGTERM for other reasons too. Only the keeper knows whether the job ends, within 2 s in a gang.
after_sigterm() {
  say signalled
  tries=0
  # In dash, a signal that comes during a trap makes any command look failed. So only a success may mean the end.
  until [ -e "$found/ending" ] || [ -n "$(keeper_runs || echo gone)" ]; do
    keeper_runs
    [ $((tries += 1)) -le 70 ] || return 0
    sleep 0.05
  done
  # If no keeper has been seen yet, its absence proves nothing, and the shim must ask Slurm.
  [ -z "$keeper_pid" ] || say ended
  # A process that is left behind makes slurmstepd hold the job a second longer.
  trap '' HUP TERM
  kill -HUP 0
  wait
  exit 0
}

trap after_sigterm TERM
trap 'say signalled' TSTP CONT
trap '' USR1 USR2

find_keeper && check_in || exit
keeper_runs

# The shim is itself a process of the pod, so a keeper that finds none is blind.
if pods_are_here; then say attached; else say 'attached blind'; fi

# A trap waits for a foreground command, so the reading happens behind `wait`.
exec 3<&0
{
  trap '' TERM
  while next_line; do
    case $line in
    '@ksi outcome '*)
      record_outcome "${line#* * }"
      say "exit $? outcome"
      ;;
    *) if check_in && [ -e "$found/ending" ]; then say ended; else say beat; fi ;;
    esac
  done
} <&3 &
until wait; do :; done
