# shellcheck shell=bash
# The virtual machine's disk: Debian, the lab's cache, this checkout and its binaries go in, and the results come out.

# Sets the profiles, and TESTS to the binary of the end-to-end tests.
build_programs() {
  local build=(cargo build --locked --workspace)
  TUPLE=$(rustc --print host-tuple)
  TESTS=$("${build[@]}" --bins --test e2e --message-format json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\/e2e-[^"]*\)".*/\1/p')
  [[ -x $TESTS ]] || die "cargo named no binary for the end-to-end tests"
  PROFILE=debug SHIM_PROFILE=debug
  [[ $VM_ACCELERATOR != kvm ]] || return 0
  PROFILE=release SHIM_PROFILE=small
  make release
}

# make_disk COMMAND...
make_disk() {
  local root=$WORK/root dir program
  say "making the disk"
  mkdir "$WORK"/{root,upper,overlay}
  mount -t overlay overlay -o "lowerdir=$VM_ROOT,upperdir=$WORK/upper,workdir=$WORK/overlay" "$root"
  for dir in "$ROOTFS" "$PROGRAMS"; do
    mount --bind -o X-mount.mkdir,ro "$dir" "$root/cache/${dir##*/}"
    cp "$dir".*done "$root/cache"
  done
  # At its own path, which the tests' binary holds.
  mkdir -p "$root$REPO" "$root/results"
  tar --exclude-caches-all --exclude ./target --exclude ./.git -c . | tar -x -C "$root$REPO"
  for program in "$PROFILE"/{k8s-slurm-injector,kubectl-slurm,kubectl_complete-slurm} "$SHIM_PROFILE"/slurm-{shim,agent}; do
    install -D "${CARGO_TARGET_DIR:-target}/$TUPLE/$program" "$root/target/$TUPLE/$program"
  done
  install "$TESTS" "$root/usr/local/bin/e2e"
  write_command "$@" | install /dev/stdin "$root/usr/local/bin/vm-command"
  cp "$HERE/command.service" "$root/etc/systemd/system"
  mount --rbind "$root" "$WORK/tools/mnt/root"
  quietly in_vm_root mke2fs -q -t ext4 -O ^has_journal -d root disk 20G
}

write_command() {
  cat <<SCRIPT
#!/bin/bash
export HOME=/root LAB_CACHE=/cache CARGO_TARGET_DIR=/target CARGO_BUILD_TARGET=$TUPLE PROFILE_DIR=$PROFILE
export SLURM_VERSION=$SLURM_VERSION LAB_SLOWDOWN=${LAB_SLOWDOWN@Q} VM_ACCELERATOR=$VM_ACCELERATOR
export SHIM_PROFILE_DIR=$SHIM_PROFILE VM_DRIVERS=${VM_DRIVERS@Q} VM_TESTS=${VM_TESTS@Q}
# Switching tasks is what emulation is slowest at, and timers that fire together halve the switches.
[[ $VM_ACCELERATOR == kvm ]] || echo 10000000 >/proc/self/timerslack_ns
cd ${REPO@Q} && ${*@Q}
echo \$? >/results/status
sync
SCRIPT
}

read_results() {
  quietly in_vm_root debugfs -R 'rdump /results logs' disk
  [[ -s $LOGS/results/status ]] || die "the virtual machine stopped before its command ended: see $LOGS/console.log"
  [[ $(<"$LOGS/results/status") == 0 ]] || die "failed in the virtual machine: see $LOGS/results"
  say "passed in the virtual machine"
}

# Nothing is deleted while a mount could lead to the cache or to /dev.
remove_work() {
  local dir
  for dir in "$WORK"/{tools,root}; do
    ! mountpoint -q "$dir" || umount --lazy "$dir" || return
  done
  rm -rf --one-file-system "$WORK"
}
