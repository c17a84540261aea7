# shellcheck shell=bash
# Slurm's controller and node daemons. Scheduling and KillWait keep their defaults, as on most sites.

FAKE_GPUS='Name=gpu Type=a100 File=/run/gpu/nvidia[0-3]'

configure_slurm() {
  local node1_gres=gpu:a100:4
  [[ $LAB_GPUS != host ]] || node1_gres=gpu:${#GPU_FILES[@]}
  mkdir -p /lab/munge /lab/slurm /etc/slurm
  mungekey --create --keyfile /lab/munge/key
  # config_overrides lets each node claim more than this machine has.
  cat >/etc/slurm/slurm.conf <<CONF
ClusterName=lab
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/lab/slurm
SlurmdSpoolDir=/lab/%n/slurmd
SlurmdParameters=config_overrides
MailProg=/bin/true
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=64
MaxJobCount=30000
GresTypes=gpu
Licenses=solver:2
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=head
AccountingStorageTRES=gres/gpu
AccountingStoreFlags=job_comment
AccountingStorageEnforce=associations,limits,qos
NodeName=node1 CPUs=64 RealMemory=64000 Gres=$node1_gres Features=fast
NodeName=node2 CPUs=64 RealMemory=64000 Gres=gpu:a100:4 Features=fast
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=10
CONF
  if [[ $LAB_GPUS == host ]]; then
    printf 'NodeName=node1 Name=gpu File=%s\n' "${GPU_FILES[@]}"
    echo "NodeName=node2 $FAKE_GPUS"
  else
    echo "$FAKE_GPUS"
  fi >/etc/slurm/gres.conf
  if [[ $LAB_CGROUP_DRIVER == systemd ]]; then
    printf '%s\n' CgroupPlugin=cgroup/v2 ConstrainDevices=yes
  elif cgroup_v2; then
    printf '%s\n' CgroupPlugin=cgroup/v2 IgnoreSystemd=yes ConstrainDevices=yes
  else
    printf '%s\n' CgroupPlugin=cgroup/v1 ConstrainDevices=yes
  fi >/etc/slurm/cgroup.conf
}

# constrain_jobs on|off. Slurm can pin a job only to cores that the machine has.
constrain_jobs() {
  local cpus=CPUs=64
  sed -i -E '/^Constrain(Cores|RAMSpace)=/d' /etc/slurm/cgroup.conf
  if [[ $1 == on ]]; then
    cpus=$(slurmd -C | grep -o 'CPUs=.*ThreadsPerCore=[0-9]*')
    printf '%s\n' ConstrainCores=yes ConstrainRAMSpace=yes >>/etc/slurm/cgroup.conf
  fi
  sed -i "/^NodeName=/ s/CPUs=.* RealMemory/$cpus RealMemory/" /etc/slurm/slurm.conf
}

# One munged serves all hosts: /run/munge is a link to /lab/munge.
run_munged() { exec munged --foreground --force --key-file /lab/munge/key --seed-file /lab/munge/seed; }
ready_munged() { munge --no-input; }

run_slurmctld() { exec slurmctld -D; }
ready_slurmctld() { listening 6817 && scontrol ping | grep -w UP; }
stop_slurmctld() { terminate "$1"; }

run_slurmd() {
  local i
  # Slurm tracks a GPU by its device file, which needs no driver behind it. Linux gives major 120 to no driver.
  mkdir -p /run/gpu "/lab/$HOSTNAME/slurmd"
  for i in 0 1 2 3; do [[ -e /run/gpu/nvidia$i ]] || mknod -m 666 /run/gpu/nvidia$i c 120 $i; done
  # On cgroup v2, slurmd refuses a cgroup that holds a process from outside the host, as init.scope does.
  if runs_systemd "$HOSTNAME"; then
    exec systemd-run --scope --collect --property Delegate=yes env --default-signal slurmd -D
  elif cgroup_v2; then
    # A new one each time, since the last has handed its controllers down and takes no process.
    echo 0 >"$(mktemp -d --suffix .service /sys/fs/cgroup/system.slice/slurmd-XXXX)/cgroup.procs"
  fi
  # A shell starts a background job with SIGINT ignored, and Slurm 26.05 would pass that on to jobs.
  exec env --default-signal slurmd -D
}
ready_slurmd() { listening 6818 && scontrol show slurmd; }
stop_slurmd() { terminate "$1"; }
