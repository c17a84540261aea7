# shellcheck shell=bash
# For `make test-ecosystem`: NVIDIA's own programs on node1, over NVIDIA's mock of the driver's library.

MOCK_VERSION=550.163.01
MOCK=/lab/node1/mock
TOOLKIT=/lab/ecosystem/nvidia-toolkit
DRIVER_CONTAINER=/run/nvidia/driver

# install_mock_driver host|container UUIDS MINOR...: a GPU for each minor number, in the order of their PCI addresses.
# UUIDS is true if /proc names them, as it does once something has used the GPUs.
install_mock_driver() {
  local place=$1 uuids=$2 root=$MOCK/host libraries=usr/lib/$HOSTTYPE-linux-gnu minor
  shift 2
  mkdir -p "$MOCK/host/usr/bin" "$MOCK/host/$libraries/slurm-wlm"
  ln "$TOOLKIT"/nvidia-* "$MOCK/host/usr/bin"
  [[ ! -e /lab/ecosystem/slurm-nvml ]] || ln /lab/ecosystem/slurm-nvml/gpu_nvml.so "$MOCK/host/$libraries/slurm-wlm"

  own_dev
  for minor; do mknod -m 666 "/dev/nvidia$minor" c 120 "$minor"; done
  mknod -m 666 /dev/nvidiactl c 120 255

  if [[ $place == container ]]; then
    root=$MOCK/container
    mkdir -p "$root"/{dev,usr/bin,"$libraries"}
    cp -a /dev/nvidia* "$root/dev"
    mount --bind -o X-mount.mkdir "$root" $DRIVER_CONTAINER
  fi
  ln /lab/ecosystem/nvidia-mock/nvidia-smi "$root/usr/bin"
  ln /lab/ecosystem/nvidia-mock/libnvidia-ml.so "$root/$libraries/libnvidia-ml.so.$MOCK_VERSION"
  ln -s libnvidia-ml.so.$MOCK_VERSION "$root/$libraries/libnvidia-ml.so.1"
  ln -s libnvidia-ml.so.1 "$root/$libraries/libnvidia-ml.so"
  # The mock looks for this two directories above its own.
  describe_mock "$@" | install -D -m 644 /dev/stdin "$root/usr/config/config.yaml"
  list_mock_gpus "$uuids" "$@"

  mount -t overlay overlay -o "ro,lowerdir=$MOCK/host/usr:/usr" /usr
  ldconfig -X -C $MOCK/ld.so.cache
  mount --bind $MOCK/ld.so.cache /etc/ld.so.cache
  mv /run/cdi/nvidia.yaml $MOCK/fake-gpus.yaml
  cp -P /lab/node1/runtime $MOCK/fake-runtime
}

remove_mock_driver() {
  local mount
  [[ ! -L $MOCK/fake-runtime ]] || mv $MOCK/fake-runtime /lab/node1/runtime
  [[ ! -e $MOCK/fake-gpus.yaml ]] || mv $MOCK/fake-gpus.yaml /run/cdi/nvidia.yaml
  for mount in /etc/ld.so.cache /usr /proc/driver/nvidia $DRIVER_CONTAINER; do
    ! mountpoint -q "$mount" || umount --lazy "$mount"
  done
  [[ ! -e /run/lab/own-dev ]] || rm -f /dev/nvidia*
  rm -rf $MOCK /run/nvidia /etc/nvidia-container-runtime /etc/cdi/nvidia.yaml
}

# Until now /dev is the machine's, which must get no file of ours. This lasts as long as the lab.
own_dev() {
  local dev=/run/lab/dev name
  [[ ! -e /run/lab/own-dev ]] || return 0
  mount -t tmpfs -o mode=755,X-mount.mkdir tmpfs $dev
  cp -a --one-file-system /dev/. $dev
  rm -rf $dev/nvidia*
  for name in pts shm; do mount --bind "/dev/$name" "$dev/$name"; done
  mount --rbind $dev /dev
  touch /run/lab/own-dev
}

# A UUID ends in its GPU's minor number.
mock_uuid() { echo "GPU-0000a100-0000-4000-8000-00000000000$1"; }

mock_address() { echo "0000:1$1:00.0"; }

describe_mock() {
  local index=0 minor addresses=''
  cat <<CONF
version: "1.0"
system: { driver_version: "$MOCK_VERSION", nvml_version: "12.$MOCK_VERSION", cuda_version: "12.4",
  cuda_version_major: 12, cuda_version_minor: 4 }
device_defaults:
  name: NVIDIA A100-SXM4-40GB
  brand: nvidia
  architecture: ampere
  compute_capability: { major: 8, minor: 0 }
  memory: { total_bytes: 42949672960 }
  pci: { device_id: 0x20B010DE, subsystem_id: 0x134710DE }
  mig: { mode_current: disabled, mode_pending: disabled }
devices:
CONF
  for minor; do
    echo "- { index: $index, minor_number: $minor, uuid: $(mock_uuid "$minor"), pci: { bus_id: '$(mock_address $index)' } }"
    addresses+="'$(mock_address $index)', "
    index=$((index + 1))
  done
  # Slurm's AutoDetect=nvml asks which cores are near each GPU.
  echo "pcie_topology: { root_complexes: [{ id: 'pci0000:00', numa_node: 0, devices: [${addresses%, }] }] }"
}

# The mock has no part in the kernel.
list_mock_gpus() {
  local uuids=$1 index=0 minor uuid='GPU-????????-????-????-????-????????????' address
  shift
  mount -t tmpfs -o mode=755 tmpfs /proc/driver/nvidia
  for minor; do
    address=$(mock_address $index)
    [[ $uuids != true ]] || uuid=$(mock_uuid "$minor")
    printf '%s: \t %s\n' Model 'NVIDIA A100-SXM4-40GB' 'GPU UUID' "$uuid" 'Bus Location' "$address" 'Device Minor' "$minor" |
      install -D -m 644 /dev/stdin "/proc/driver/nvidia/gpus/$address/information"
    index=$((index + 1))
  done
}

driver_root() { if [[ -d $DRIVER_CONTAINER ]]; then echo $DRIVER_CONTAINER; else echo /; fi; }

# use_runtime nvidia|runc. NVIDIA's is named by a path that outlasts the mock, as containers that it started may.
use_runtime() {
  local program
  program=$(command -v runc)
  if [[ $1 == nvidia ]]; then
    program=$TOOLKIT/nvidia-container-runtime
    [[ ! -d $DRIVER_CONTAINER ]] || printf '%s\n' '[nvidia-container-cli]' "root = \"$DRIVER_CONTAINER\"" |
      install -D -m 644 /dev/stdin /etc/nvidia-container-runtime/config.toml
  fi
  ln -sfn "$program" /lab/node1/runtime
}

# The device plugin and the DRA driver are processes of the node, which see the driver where the node does.
run_gpuplugin() {
  exec /lab/ecosystem/nvidia-device-plugin/nvidia-device-plugin --driver-root "$(driver_root)" --driver-root-ctr-path "$(driver_root)"
}
ready_gpuplugin() { [[ $(kubectl get node node1 --output 'jsonpath={.status.allocatable.nvidia\.com/gpu}') == [1-9]* ]]; }

# The kubelet would remember the resource, and go on reporting it as 0. It must not run meanwhile.
forget_device_plugin() {
  rm -f /var/lib/kubelet/device-plugins/{kubelet_internal_checkpoint,nvidia-gpu.sock}
  quietly kubectl patch node node1 --subresource status --type merge \
    --patch '{"status": {"capacity": {"nvidia.com/gpu": null}, "allocatable": {"nvidia.com/gpu": null}}}'
}

run_gpudra() {
  # The driver wants the major number of nvidia-caps, and takes this file as a sign of the mock.
  sed 's/^Character devices:$/&\n121 nvidia-caps/' /proc/devices >$MOCK/devices
  ALT_PROC_DEVICES_PATH=$MOCK/devices exec /lab/ecosystem/nvidia-dra-driver/gpu-kubelet-plugin --node-name node1 \
    --nvidia-driver-root "$(driver_root)" --container-driver-root "$(driver_root)" --host-root / --cdi-root /run/cdi \
    --image-name unused
}
ready_gpudra() {
  kubectl get resourceslices --field-selector spec.nodeName=node1,spec.driver=gpu.nvidia.com --output json | grep "$(mock_uuid 0)"
}
stop_gpudra() {
  terminate "$1"
  rm -rf /var/lib/kubelet/plugins/gpu.nvidia.com/{checkpoint.json,nvidia-cdi-hook}
}
