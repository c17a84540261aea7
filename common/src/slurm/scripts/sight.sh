# shellcheck shell=sh
# Whether a process of one of our pods is on this node. It needs no privilege.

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
