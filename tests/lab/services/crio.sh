# shellcheck shell=bash
# For `make test-ecosystem`: CRI-O in the place of node1's containerd.

CRIO=/lab/node1/crio

configure_crio() {
  local programs=/lab/ecosystem/cri-o manager=cgroupfs image
  if runs_systemd node1; then manager=systemd; fi
  mkdir -p $CRIO/conf.d
  # The manifests' images have short names, to which buildah has added this.
  echo 'unqualified-search-registries = ["localhost"]' >$CRIO/registries.conf
  # Restoring irqbalance's settings would write to the machine's /proc/irq.
  cat >$CRIO/crio.conf <<CONF
[crio]
root = "$CRIO/storage"
runroot = "/run/crio-storage"
storage_driver = "overlay"
clean_shutdown_file = ""
[crio.runtime]
cgroup_manager = "$manager"
default_runtime = "runc"
pinns_path = "$programs/pinns"
irqbalance_config_restore_file = "disable"
[crio.runtime.runtimes.runc]
runtime_path = "$HERE/crio-runtime.sh"
runtime_root = "/run/crio-runc"
monitor_path = "$programs/conmon"
monitor_cgroup = "pod"
monitor_env = ["PATH=$PATH", "LD_LIBRARY_PATH=$programs/lib"]
[crio.image]
pause_image = "lab.local/pause:1"
[crio.network]
network_dir = "/lab/node1/cni"
plugin_dirs = ["/usr/lib/cni"]
CONF
  for image in $(buildah --root /lab/images --storage-driver vfs images --format '{{.Name}}:{{.Tag}}' | grep -v '<none>'); do
    quietly buildah --root /lab/images --storage-driver vfs push "$image" \
      "containers-storage:[overlay@$CRIO/storage+/run/crio-storage]$image"
  done
}

# point_kubelet_at crio|containerd
point_kubelet_at() {
  sed -i /^containerRuntimeEndpoint:/d /lab/node1/kubelet.yaml
  echo "containerRuntimeEndpoint: unix:///run/$1/$1.sock" >>/lab/node1/kubelet.yaml
}

run_crio() {
  LD_LIBRARY_PATH=/lab/ecosystem/cri-o/lib exec /lab/ecosystem/cri-o/crio --config $CRIO/crio.conf --config-dir $CRIO/conf.d \
    --registries-conf $CRIO/registries.conf
}
ready_crio() { /lab/ecosystem/cri-o/crio --config $CRIO/crio.conf status info; }
stop_crio() { terminate "$1"; }
