# shellcheck shell=bash
# Booting the lab and taking it down.

# The lock is closed for the command, so that no daemon inherits it.
locked() {
  umask 022
  mkdir -p "$LAB"
  # `down` empties this directory, so it must be ours.
  [[ -e $LAB/.lab || -z $(ls -A "$LAB") ]] || die "$LAB is neither empty nor a lab: set LAB to another directory"
  touch "$LAB/.lab"
  exec 9<"$LAB"
  flock 9
  "$@" 9<&-
}

is_up() {
  local host
  [[ -e $LAB/booted ]] || return
  for host in "${HOSTS[@]}"; do find_host "$host" || return; done
}

require_up() { is_up || die "the lab is down: run 'make lab'"; }

status() {
  require_up
  echo "up in $LAB: $(<"$LAB/booted")"
}

up() {
  local host slurm
  local identity="Kubernetes $KUBERNETES_VERSION, Slurm $SLURM_VERSION, $LAB_CGROUP_DRIVER driver, $LAB_GPUS GPUs, for $REPO"
  if is_up && [[ $(<"$LAB/booted") == "$identity" ]]; then return; fi
  hash unshare nsenter setsid pivot_root || die "install util-linux"
  unshare --mount --net --pid --fork true || die "the lab needs to make namespaces: a container must be privileged"
  [[ $LAB_CGROUP_DRIVER != systemd ]] || cgroup_v2 || die "LAB_CGROUP_DRIVER=systemd needs cgroup v2: try 'make test-vm'"
  GPU_FILES=()
  [[ $LAB_GPUS != host ]] || find_host_gpus
  say "booting Kubernetes $KUBERNETES_VERSION and Slurm $SLURM_VERSION in private namespaces (logs: $LAB/log)"
  fill_cache
  down
  rm -rf "$LAB/log"
  mkdir "$LAB/log"
  chmod 755 "$LAB"
  declare -p LAB_CGROUP_DRIVER LAB_GPUS GPU_FILES LAB_SLOWDOWN >"$LAB/options"
  trap 'say "the boot failed: see $LAB/log"; down' EXIT

  say "hosts: ${HOSTS[*]}"
  [[ $LAB_GPUS != host ]] || copy_nvidia_files
  make_cgroups
  unshare --mount "$SELF" _hosts
  for host in "${HOSTS[@]}"; do
    await 30 test -e "$LAB/$host/ready"
    open_cgroup "$host"
  done
  for host in "${NODES[@]}"; do
    ! runs_systemd "$host" || await 30 on "$host" systemctl is-active dbus.service
  done
  [[ $LAB_GPUS != host ]] || quietly on node1 nvidia-smi -L
  connect_hosts

  boot_slurm &
  slurm=$!
  boot_kubernetes
  wait $slurm
  echo "$identity" >"$LAB/booted"
  trap - EXIT
  say "up"
}

boot_slurm() {
  local node
  inside head configure_site_key
  inside head configure_sshd
  inside login2 configure_sshd
  service start sshd
  service start login2-sshd
  say "sshd answers"
  inside head configure_slurm
  inside head configure_slurmdbd
  service start munged
  service start mariadb
  service start slurmdbd
  inside head add_slurm_accounts
  service start slurmctld
  for node in "${NODES[@]}"; do service start "$node-slurmd"; done
  await 60 on head srun --nodes 2 --immediate=$((2 * LAB_SLOWDOWN)) --chdir / true
  say "Slurm runs jobs"
}

# Slurm's state names each job's cores, so no job may run meanwhile.
constrain() {
  local name
  [[ -z $(on head squeue --all --noheader) ]] || die "the queue must be empty for that"
  for name in slurmctld node{1,2}-slurmd; do service stop "$name"; done
  inside head constrain_jobs "$1"
  for name in slurmctld node{1,2}-slurmd; do service start "$name"; done
  await 60 on head srun --nodes 2 --immediate=$((2 * LAB_SLOWDOWN)) --chdir / true
}

boot_kubernetes() {
  local node name
  inside head configure_control_plane
  inside head configure_coredns
  for name in etcd apiserver controllers scheduler coredns apiproxy; do service start "$name"; done
  say "the control plane answers"
  for node in "${NODES[@]}"; do
    inside "$node" configure_containerd
    inside "$node" configure_kubelet
    service start "$node-containerd"
  done
  build_base_images
  for name in node{1,2}-{kubelet,proxy}; do service start "$name"; done
  await 120 inside head cluster_takes_pods
  say "Kubernetes takes pods"
}

# Keeps the logs. The lab's mounts and links go with its namespaces.
down() {
  rm -f "$LAB/booted"
  [[ ! -e $LAB/cgroups ]] || await 60 remove_cgroups
  find "$LAB" -mindepth 1 -maxdepth 1 ! -name log ! -name .lab -exec rm -rf --one-file-system {} +
}
