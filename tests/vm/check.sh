#!/usr/bin/env bash
# What `make test-vm` does in the virtual machine, for each cgroup driver: the demo, the tests and `lab down`.

# shellcheck source-path=SCRIPTDIR
set -euo pipefail
cd "$(dirname "$0")/../.."
. tests/lab/lib/common.sh

export LAB=/var/tmp/lab
declare -A POD_CGROUP=([cgroupfs]=kubepods [systemd]=kubepods.slice)
# Emulated, the machine is too slow for several tests' pods at once, or for many tests. The demo shows a pod's life.
if [[ $VM_ACCELERATOR == kvm ]]; then
  threads=128 tests='main_job:: last_word:: agent::'
else
  threads=1 tests='last_word::one_pod agent::confinement agent::last_word::a_node agent::gpus::each agent::suspension::scancel'
fi
read -ra filters <<<"${VM_TESTS:-$tests sites::a_keeper_that_sees_no_other_process}"

keep_logs() { [[ ! -d $LAB/log ]] || cp -r "$LAB/log" "/results/$LAB_CGROUP_DRIVER"; }

lab_cgroups() { compgen -G "/sys/fs/cgroup/injector-lab-*${1:-}"; }

cgroup_v2 || die "the virtual machine has no cgroup v2"
for filter in "${filters[@]}"; do
  [[ $(e2e --list "$filter") == *': test'* ]] || die "no test is named like $filter"
done

trap keep_logs EXIT
for LAB_CGROUP_DRIVER in $VM_DRIVERS; do
  export LAB_CGROUP_DRIVER
  say "Linux $(uname -r), cgroup v2, the $LAB_CGROUP_DRIVER driver"
  tests/lab/lab up
  tests/lab/lab install
  [[ $(lab_cgroups "/node1/${POD_CGROUP[$LAB_CGROUP_DRIVER]}") ]] || die "the kubelet has another cgroup driver"
  # The host's systemd does this at every upgrade, and must not take the lab's controllers away.
  systemctl daemon-reload
  tests/lab/demo.sh
  e2e --include-ignored --test-threads $threads "${filters[@]}"
  tests/lab/lab down
  ! lab_cgroups || die "'lab down' left its cgroups"
  ! pgrep --list-name 'slurm|kube|containerd' || die "'lab down' left processes"
  keep_logs
  say "passed with the $LAB_CGROUP_DRIVER driver"
done
trap - EXIT
