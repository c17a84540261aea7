# shellcheck shell=sh
# shellcheck disable=SC2154 # $found comes from processes.sh.
# A gang's batch script. It runs its own text as steps on every node, and ends the job when all of them are idle.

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
