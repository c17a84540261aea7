# shellcheck shell=bash
# What an operating system does for a host: users, names, mounts and the network.

configure_system() {
  local host user
  {
    echo "127.0.0.1 localhost"
    for host in "${HOSTS[@]}"; do echo "${ADDRESS[$host]} $host ${ALIAS[$host]:-}"; done
  } >/etc/hosts
  rm -f /etc/resolv.conf
  echo "nameserver ${ADDRESS[head]}" >/etc/resolv.conf
  # sshd refuses a locked account, and '*' is no password without being a lock.
  for user in "${USERS[@]}"; do useradd --create-home --password '*' --shell /bin/bash "$user"; done
}

# Gives this host its own empty copy of each directory.
private_dirs() {
  local dir
  for dir; do
    mkdir -p "$dir" "/lab/$HOSTNAME$dir"
    mount --bind "/lab/$HOSTNAME$dir" "$dir"
  done
}

init() {
  local repo=$2
  HOSTNAME=$1
  hostname "$HOSTNAME"
  umount --lazy /mnt
  mount -t tmpfs -o mode=755 tmpfs /run
  mount -t tmpfs tmpfs /dev/shm
  private_dirs /tmp /var/tmp /var/log /etc/ssh /var/lib/{kubelet,containerd,cni,mysql}
  chmod 1777 /tmp /var/tmp
  if has_host_gpus "$HOSTNAME"; then install_nvidia_files; elif [[ $HOSTNAME == node* ]]; then fake_driver; fi
  mount --bind -o X-mount.mkdir /opt/repo "$repo"
  # The kubelet's volume mounts must reach containers.
  mount --make-rshared /
  mkdir /run/lab
  ln -s /lab/munge /run/munge
  ln -s /lab/known_hosts /etc/ssh/ssh_known_hosts
  touch "/lab/$HOSTNAME/ready"
  if runs_systemd "$HOSTNAME"; then become_systemd; fi
  exec catatonit -P
}

configure_network() {
  local link=eth0 host
  ip link set lo up
  if [[ $HOSTNAME == head ]]; then
    link=br0
    ip link add br0 type bridge
    for host in "${HOSTS[@]:1}"; do ip link set "$host" master br0 up; done
  fi
  ip address add "${ADDRESS[$HOSTNAME]}/24" dev $link
  ip link set $link up
  for host in "${NODES[@]}"; do
    [[ $host == "$HOSTNAME" ]] || ip route add "${PODS[$host]}" via "${ADDRESS[$host]}"
  done
  if [[ $HOSTNAME == node* ]]; then
    sysctl -qw net.ipv4.ip_forward=1
    ip route add default via "${ADDRESS[head]}"
  else
    # Login hosts run no kube-proxy and borrow a node's.
    sysctl -qw net.ipv4.ip_forward=0
    ip route add "$SERVICE_RANGE" via "${ADDRESS[node1]}"
  fi
}

lay_out_base_images() {
  install -D /usr/bin/busybox "$1/busybox/bin/busybox"
  chroot "$1/busybox" /bin/busybox --install -s /bin
  install -d -m 1777 "$1/busybox/tmp"
  install /usr/bin/catatonit "$1/catatonit"
}
