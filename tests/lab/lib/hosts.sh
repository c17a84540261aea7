# shellcheck shell=bash
# A host is a process 1 in namespaces of its own. When that process dies, the kernel ends the rest of the host.

INSIDE=/opt/repo/tests/lab/inside
# Nothing of the caller's environment, such as a proxy, a KUBECONFIG or an ignored signal, applies in the lab.
CLEAN_ENV=(/usr/bin/env -i --default-signal HOME=/root USER=root LANG=C.UTF-8 "TERM=${TERM:-dumb}" KUBECONFIG=/lab/admin.kubeconfig
  PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/opt/kubernetes/bin)

# Sets PID to the host's process 1. A stale number may be another process's by now, hence the look at its root.
find_host() {
  [[ -s $LAB/$1/pid ]] && read -r PID <"$LAB/$1/pid" && [[ /proc/$PID/root/lab -ef $LAB ]]
}

exec_on() {
  local host=$1 dir=/
  shift
  [[ $host && ${ADDRESS[$host]:-} ]] || die "no host $host: use one of ${HOSTS[*]}"
  find_host "$host" || die "the lab is down: run 'make lab'"
  cd -P . || exit
  [[ ! /proc/$PID/root$PWD -ef . ]] || dir=$PWD
  exec nsenter --target "$PID" --mount --uts --ipc --net --pid --cgroup --root --wd="/proc/$PID/root$dir" \
    "${CLEAN_ENV[@]}" "$@"
}

on() (exec_on "$@")

inside() { on "$1" "$INSIDE" "${@:2}"; }

# service start|stop NAME
service() (
  local host=head kind=$2
  case $2 in
  node1-crio | node1-gpuplugin | node1-gpudra) host=node1 kind=${2#*-} ;;
  sshd | munged | mariadb | slurmdbd | slurmctld | etcd | apiserver | controllers | scheduler | coredns | apiproxy) ;;
  login2-sshd | node[12]-kubelet | node[12]-containerd | node[12]-slurmd | node[12]-proxy | node1-dra) host=${2%-*} kind=${2#*-} ;;
  *) die "no service $2: docs/lab.md lists them" ;;
  esac
  find_host "$host" || die "the lab is down: run 'make lab'"
  [[ $1 != start ]] || join_cgroup "$host/init.scope"
  cd /
  exec_on "$host" "$INSIDE" "$1_daemon" "$kind" "$2"
)

# Runs in a mount namespace of its own, so that all hosts share one overlay and the machine sees none.
launch_hosts() {
  local host
  mkdir "$LAB"/{root,upper,work}
  mount -t overlay overlay -o "lowerdir=$ROOTFS,upperdir=$LAB/upper,workdir=$LAB/work" "$LAB/root" ||
    die "$LAB cannot hold an overlay: set LAB to a directory on a local disk"
  mount --bind -o X-mount.mkdir "$LAB" "$LAB/root/lab"
  mount --bind -o X-mount.mkdir "$REPO" "$LAB/root/opt/repo"
  mount --bind -o X-mount.mkdir,ro "$PROGRAMS" "$LAB/root/opt/kubernetes"
  chroot "$LAB/root" "${CLEAN_ENV[@]}" "$INSIDE" configure_system
  for host in "${HOSTS[@]}"; do
    mkdir "$LAB/$host"
    (
      join_cgroup "$host"
      exec unshare --mount --uts --ipc --net --pid --cgroup setsid --fork "$SELF" _host "$host"
    ) </dev/null >"$LAB/log/$host.log" 2>&1 &
  done
  wait
}

become_host() {
  local host=$1 root=$LAB/root pid
  # This /proc is still the machine's, and so is the number.
  read -r pid _ </proc/self/stat
  echo "$pid" >"$LAB/$host/pid"
  join_cgroup "$host/init.scope"
  mount -t proc proc "$root/proc"
  mount -t sysfs -o ro sysfs "$root/sys"
  mount_cgroups "$host" "$root/sys/fs/cgroup"
  mount --rbind /dev "$root/dev"
  cd "$root" || exit
  pivot_root . mnt
  exec /usr/sbin/chroot . "${CLEAN_ENV[@]}" "$INSIDE" init "$host" "$REPO"
}

# The bridge lives on the head, so the machine's own network is never touched.
connect_hosts() {
  local host
  for host in "${HOSTS[@]:1}"; do
    find_host "$host"
    on head ip link add "$host" type veth peer name eth0 netns /proc/self/fd/3 3<"/proc/$PID/ns/net"
  done
  for host in "${HOSTS[@]}"; do inside "$host" configure_network; done
}
