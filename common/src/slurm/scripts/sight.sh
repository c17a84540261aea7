# shellcheck shell=sh
# Whether a process of one of our pods is on this node. It needs no privilege.

# The keeper's directory holds one empty file for each pod whose tether has come by.
pods_are_here() {
  for pod in $PODS "${den:-}"/pod.*; do
    case $pod in *'*') continue ;; esac
    # The systemd cgroup driver writes "_" for "-".
    pattern=pod$(echo "${pod##*/pod.}" | sed 's/-/[-_]/g')
    grep -qs "kubepods.*$pattern" /proc/[0-9]*/cgroup && return
    # Under hidepid or in a PID namespace, the cgroup tree may still tell.
    for root in /sys/fs/cgroup "/sys/fs/cgroup/*" "/sys/fs/cgroup/pids/*"; do
      # shellcheck disable=SC2086
      grep -qsvx 0 $root/kubepods*/*$pattern*/pids.current $root/kubepods*/*/*$pattern*/pids.current && return
    done
  done
  return 1
}
