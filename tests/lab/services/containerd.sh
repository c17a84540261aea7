# shellcheck shell=bash
# A node's container runtime and pod network. Containers outlive the daemon, as on a real node.

configure_containerd() {
  local dir=/lab/$HOSTNAME link='"type": "bridge", "isGateway": true, "hairpinMode": true'
  local systemd=false runtime=$HERE/gpu-runtime.sh handler
  # Without the module br_netfilter, a Service's replies would cross a bridge untranslated.
  [[ -d /proc/sys/net/bridge ]] || link='"type": "ptp"'
  if runs_systemd "$HOSTNAME"; then systemd=true; fi
  if has_host_gpus "$HOSTNAME"; then runtime=/usr/bin/nvidia-container-runtime; fi
  mkdir "$dir/cni"
  cat >"$dir/cni/lab.conflist" <<CONF
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{$link,
  "ipam": {"type": "host-local", "subnet": "${PODS[$HOSTNAME]}", "routes": [{"dst": "0.0.0.0/0"}]}}]}
CONF
  # restrict_oom_score_adj: without CAP_SYS_RESOURCE runc cannot lower the score, and no pod starts.
  cat >"$dir/containerd.toml" <<CONF
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "lab.local/pause:1"
  restrict_oom_score_adj = true
  disable_apparmor = true
  cni = { bin_dir = "/usr/lib/cni", conf_dir = "$dir/cni" }
CONF
  [[ $HOSTNAME != node1 ]] || configure_nri
  ln -s "$HERE/gpu-runtime.sh" "$dir/gpu-operator"
  # A link, which a test can point at another runtime.
  ln -s "$runtime" "$dir/runtime"
  for handler in "runc=$dir/runtime" "gpu-operator=$dir/gpu-operator" plain=runc; do
    cat <<CONF
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.${handler%%=*}]
  runtime_type = "io.containerd.runc.v2"
  options = { BinaryName = "${handler#*=}", SystemdCgroup = $systemd }
CONF
  done >>"$dir/containerd.toml"
}

# What the agent needs: NRI, and a CDI specification of the GPUs. A made-up UUID ends in its GPU's number.
configure_nri() {
  local i name
  printf '%s\n' '[plugins."io.containerd.nri.v1.nri"]' '  disable = false' >>"/lab/$HOSTNAME/containerd.toml"
  mkdir /run/cdi
  if has_host_gpus "$HOSTNAME"; then
    quietly nvidia-ctk cdi generate --output /run/cdi/nvidia.yaml
    return
  fi
  {
    printf '%s\n' 'cdiVersion: 0.5.0' 'kind: nvidia.com/gpu' 'devices:'
    for i in 0 1 2 3; do
      for name in "$i" "GPU-a$i"; do
        echo "- { name: '$name', containerEdits: { deviceNodes: [{ path: /dev/nvidia$i, hostPath: /run/gpu/nvidia$i }] } }"
      done
    done
  } >/run/cdi/nvidia.yaml
}

# node1 has forky's containerd, or trixie's while /lab/node1/old-containerd exists.
run_containerd() {
  if [[ $HOSTNAME == node1 ]]; then
    if [[ -e /lab/node1/old-containerd ]]; then PATH=/opt/old-containerd:$PATH; else PATH=/opt/containerd:$PATH; fi
  fi
  exec containerd --config "/lab/$HOSTNAME/containerd.toml"
}

ready_containerd() { ctr --connect-timeout $((200 * LAB_SLOWDOWN))ms version; }
