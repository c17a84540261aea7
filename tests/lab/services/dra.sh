# shellcheck shell=bash
# Stands in for NVIDIA's DRA driver on node1. tests/dra-driver is its kubelet plugin.

DRA_DRIVER=gpu.nvidia.com
DRA_SLICE=node1-$DRA_DRIVER

dra_objects() {
  local i
  cat <<CONF
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: { name: $DRA_DRIVER }
spec:
  selectors:
    - cel: { expression: "device.driver == '$DRA_DRIVER' && device.attributes['$DRA_DRIVER'].type == 'gpu'" }
---
apiVersion: resource.k8s.io/v1
kind: ResourceSlice
metadata:
  name: $DRA_SLICE
  ownerReferences:
    - { apiVersion: v1, kind: Node, name: node1, uid: $(kubectl get node node1 --output 'jsonpath={.metadata.uid}'), controller: true }
spec:
  driver: $DRA_DRIVER
  nodeName: node1
  pool: { name: node1, generation: 1, resourceSliceCount: 1 }
  devices:
CONF
  for i in 0 1 2 3; do
    cat <<CONF
    - name: gpu-$i
      attributes: { type: { string: gpu }, uuid: { string: $(gpu_uuid $i) }, productName: { string: NVIDIA A100-SXM4-40GB } }
CONF
  done
}

# The kubelet deletes the slice when it starts, and half a minute after the plugin has gone.
keep_devices_published() {
  while sleep "$LAB_SLOWDOWN"; do
    dra_objects | kubectl apply --server-side --filename - || continue
    kubectl wait "resourceslice/$DRA_SLICE" --for delete --timeout 1h || true
  done
}

run_dra() {
  [[ -x /lab/node1/dra-driver ]] || die "'lab install' brings it, with Kubernetes 1.34 or later and fake GPUs"
  rm -f /run/lab/dra-registered
  keep_devices_published &
  exec /lab/node1/dra-driver
}

ready_dra() { [[ -e /run/lab/dra-registered ]] && kubectl get "resourceslice/$DRA_SLICE"; }

# The whole process group, so that nothing publishes the devices any more.
stop_dra() {
  if running "$1"; then kill -KILL -- "-$PID"; fi
  rm -f /run/lab/dra-registered
}
