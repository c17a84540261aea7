# shellcheck shell=bash
# NVIDIA's driver on a node: its list of the fake GPUs, or with LAB_GPUS=host what gpus.sh has copied.

# As the driver lists GPUs that nothing has used yet, and so without UUIDs.
fake_driver() {
  local i
  mount -t tmpfs -o mode=755 tmpfs /proc/driver
  for i in 0 1 2 3; do
    mkdir -p "/proc/driver/nvidia/gpus/0000:0$i:00.0"
    printf '%s: \t %s\n' 'GPU UUID' 'GPU-????????-????-????-????-????????????' 'Device Minor' $i \
      >"/proc/driver/nvidia/gpus/0000:0$i:00.0/information"
  done
}

# Only node1 gets nvidia-smi. Elsewhere it would name real GPUs for a grant of fake ones.
install_nvidia_files() {
  mount -t overlay overlay -o ro,lowerdir=/lab/nvidia:/usr /usr
  ldconfig -X -C /run/ld.so.cache
  mount --bind /run/ld.so.cache /etc/ld.so.cache
}

# The runtime brings nvidia-smi and the driver's libraries into a container, but not the C library that they load.
lay_out_glibc() {
  mkdir -p "$1/etc"
  cp --parents --dereference --target-directory "$1" /etc/ld.so.conf /etc/ld.so.conf.d/* /lib*/ld-linux-*.so.* \
    /lib/*-linux-gnu/lib{c,m,dl,rt,pthread}.so.[0-9]
}
