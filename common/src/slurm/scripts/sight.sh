# shellcheck shell=sh
# What is on this node: a process of one of our pods, and the job's keeper. It needs no privilege.

witness=

# The keeper's directory holds one empty file for each pod whose tether has come by.
pods_are_here() {
  witness_is_here && return
  for pod in $PODS "${den:-}"/pod.*; do
    case $pod in *'*') continue ;; esac
    # The systemd cgroup driver writes "_" for "-".
    pattern=pod$(echo "${pod##*/pod.}" | sed 's/-/[-_]/g')
    witness=$(grep -ls "kubepods.*$pattern" /proc/[0-9]*/cgroup | head -n 1)
    [ -z "$witness" ] || return 0
    # Under hidepid or in a PID namespace, the cgroup tree may still tell.
    for root in /sys/fs/cgroup "/sys/fs/cgroup/*" "/sys/fs/cgroup/pids/*"; do
      # shellcheck disable=SC2086
      grep -qsvx 0 $root/kubepods*/*$pattern*/pids.current $root/kubepods*/*/*$pattern*/pids.current && return
    done
  done
  return 1
}

# Searching every process ten times a second would load the node, so the one last found is asked first.
witness_is_here() {
  [ -n "$witness" ] || return
  while read -r cgroup; do
    # shellcheck disable=SC2254
    case $cgroup in *$pattern*) return 0 ;; esac
  done 2>/dev/null <"$witness"
  witness=
  return 1
}

# Sets $found to the keeper's directory. Anyone can make one of that name in /tmp, so only our own counts.
find_keeper() {
  for _ in $(seq 100); do
    for found in "/tmp/k8s-slurm-injector.$SLURM_JOB_ID."*; do
      # shellcheck disable=SC3067
      [ -O "$found" ] && [ ! -L "$found" ] && return
    done
    sleep 0.1 2>/dev/null || sleep 1
  done
  echo "the job has no keeper on this node" >&2
  return 1
}
