# shellcheck shell=bash
# Other set-ups of the fake GPUs, which tests/harness/gpus.rs turns on and off.

DRIVER_DIR=/proc/driver/nvidia

# gpu-runtime.sh reads the minor number from a UUID's end, and a slice's number from its start.
gpu_uuid() { if [[ $HOSTNAME == node1 ]]; then echo "GPU-a$1"; else echo "GPU-b$1"; fi; }
slice_uuid() { gpu_uuid 3 | sed "s/GPU/MIG-$1/"; }

show_uuids() {
  local file
  for file in "$DRIVER_DIR"/gpus/*/information; do
    sed -i "s/GPU-.*/$(gpu_uuid "$(awk '/^Device Minor/ { print $NF }' "$file")")/" "$file"
  done
}

hide_uuids() { sed -i 's/GPU-.*/GPU-????????-????-????-????-????????????/' $DRIVER_DIR/gpus/*/information; }

configure_shards() {
  sed -i -E 's/^GresTypes=.*/&,shard/; s|^AccountingStorageTRES=.*|&,gres/shard|; s/Gres=gpu:a100:4/&,shard:a100:16/' \
    /etc/slurm/slurm.conf
  printf 'Name=shard Type=a100 Count=4 File=/run/gpu/nvidia%s\n' 0 1 2 3 >>/etc/slurm/gres.conf
}

# What the driver and the toolkit show once GPU 3 is split in two.
make_slices() {
  local i cap
  mkdir -p /run/gpu/nvidia-caps /run/cdi
  printf '%s\n' 'cdiVersion: 0.5.0' 'kind: nvidia.com/gpu' 'devices:' >/run/cdi/nvidia-mig.draft
  for i in 1 2; do
    cap=nvidia-caps/nvidia-cap3$i
    mknod -m 666 "/run/gpu/$cap" c 120 "3$i"
    mkdir -p "$DRIVER_DIR/capabilities/gpu3/mig/gi$i"
    slice_uuid $i >"/run/gpu/$cap.uuid"
    cat >>/run/cdi/nvidia-mig.draft <<CONF
- name: $(slice_uuid $i)
  containerEdits:
    deviceNodes: [{ path: /dev/nvidia3, hostPath: /run/gpu/nvidia3 }, { path: /dev/$cap, hostPath: /run/gpu/$cap }]
CONF
  done
  mv /run/cdi/nvidia-mig.{draft,yaml}
  install "$HERE/mig/nvidia-smi.sh" /usr/local/bin/nvidia-smi
  install "$HERE/mig/task-prolog.sh" /usr/local/bin/mig-task-prolog
}

remove_slices() {
  rm -rf /run/gpu/nvidia-caps $DRIVER_DIR/capabilities /run/cdi/nvidia-mig.yaml /usr/local/bin/{nvidia-smi,mig-task-prolog}
}

# configure_slices NODE
configure_slices() {
  local node
  sed -i "/^NodeName=$1 / s/gpu:a100:4/gpu:a100:3,gpu:1g.5gb:2/" /etc/slurm/slurm.conf
  echo TaskProlog=/usr/local/bin/mig-task-prolog >>/etc/slurm/slurm.conf
  for node in "${NODES[@]}"; do
    if [[ $node == "$1" ]]; then
      echo "NodeName=$node ${FAKE_GPUS/0-3/0-2}"
      printf "NodeName=$node Name=gpu Type=1g.5gb MultipleFiles=/run/gpu/nvidia3,/run/gpu/nvidia-caps/nvidia-cap%s\n" 31 32
    else
      echo "NodeName=$node $FAKE_GPUS"
    fi
  done >/etc/slurm/gres.conf
}
