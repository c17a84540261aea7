# shellcheck shell=bash
# A node's container runtime and pod network. Containers outlive the daemon, as on a real node.

configure_containerd() {
  local dir=/lab/$HOSTNAME
  mkdir "$dir/cni"
  cat >"$dir/cni/lab.conflist" <<CONF
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "${PODS[$HOSTNAME]}"}}]}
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
}

run_containerd() { exec containerd --config "/lab/$HOSTNAME/containerd.toml"; }
ready_containerd() { ctr --connect-timeout 200ms version; }
