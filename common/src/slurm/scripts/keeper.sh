# shellcheck shell=sh
# The batch script. Once it has SIGTERM, or no heartbeat for a lease, it exits as soon as no process of the pod
# is on the node. SIGUSR1, from the reaper, ends the lease for good.

# keep COMMAND: runs the command with "idle" or "busy" whenever that changes.
keep() {
  ending='' released='' silence=0 told=busy
  trap 'ending=yes' TERM
  trap 'released=yes' USR1
  trap '' PIPE
  den=$(mktemp -d "/tmp/k8s-slurm-injector.$SLURM_JOB_ID.XXXXXXXX") || exit
  trap 'rm -rf "$den"' EXIT
  until [ -n "$ending" ]; do
    if [ -e "$den/beat" ]; then
      rm -f "$den/beat"
      silence=0
    fi
    now=busy
    if [ -n "$released" ] || [ "$silence" -ge "$LEASE" ]; then
      surely_gone && now=idle
    fi
    [ "$now" = "$told" ] || "$1" "$now"
    told=$now
    # The lease is counted in sleeps, not on the clock, so it stands still while the job is suspended.
    sleep 1 &
    wait $!
    silence=$((silence + 1))
  done
  while [ -n "$LINGER" ] && ! surely_gone; do
    sleep 0.1 2>/dev/null || sleep 1
  done
  exit 0
}

# A signal to the whole job also kills a grep in mid-search, so one "no" is not enough.
surely_gone() {
  ! pods_are_here && ! pods_are_here
}

leave() {
  exit 0
}

tell_first_node() {
  echo "$1 $SLURMD_NODENAME"
}

# The batch script runs on the first node only, so every node of a gang gets a step. Each stays while any node is
# busy, for a member that is replaced.
keep_every_node() {
  trap 'exit 0' TERM
  trap : USR1
  script=$(cat "$0")
  nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
  for node in $nodes; do
    keep_by_step "$node" &
  done | end_when_all_are_idle &
  until wait; do :; done
}

keep_by_step() {
  for _ in 1 2 3 4 5; do
    srun --nodelist="$1" --job-name=slurm-keeper --overlap --nodes=1 --ntasks=1 --cpus-per-task=1 --mpi=none \
      --input=none /bin/sh -c "$script" slurm-keeper step && break
    sleep 2
  done
  echo "idle $1"
}

end_when_all_are_idle() {
  busy=$nodes
  while read -r state node; do
    case $state in
    idle) busy=$(echo "$busy" | grep -vxF -e "$node" -e '') ;;
    busy) busy=$(printf '%s\n%s' "$busy" "$node") ;;
    esac
    [ -n "$busy" ] || kill -TERM $$
  done
}

if [ "${1:-}" = step ]; then
  keep tell_first_node
elif [ "$SLURM_JOB_NUM_NODES" -gt 1 ]; then
  keep_every_node
else
  keep leave
fi
