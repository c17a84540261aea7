//! A container that has started.

use std::time::Duration;

use common::api::protocol::{SHIM_CONTAINER, WAIT_CONTAINER};
use rustix::process::{Pid, Signal, kill_process};

use crate::cgroup::{CPUS, Cgroup, Cores, Hierarchy, parse_cores};
use crate::{hiding, nri, steps};

#[derive(Debug)]
pub struct Container {
    pub name: String,
    pub cgroup: Cgroup,
    /// Nothing if the runtime does not tell its process.
    pub has_sys_admin: Option<bool>,
    main_process: Option<Pid>,
    /// Those that the kubelet gave it, or empty for all.
    own_cores: Cores,
    /// Those from before we knew it.
    old_oom_kills: Option<u64>,
}

/// Admission lets no container of the user's have these names.
pub fn is_users(name: &str) -> bool {
    ![SHIM_CONTAINER, WAIT_CONTAINER].contains(&name)
}

impl Container {
    pub fn new(container: &nri::Container, cgroups: &Hierarchy) -> Option<Self> {
        let cgroup = Cgroup::parse(&container.linux.cgroups_path)?;
        let main_process = container.pid.try_into().ok().and_then(Pid::from_raw);
        Some(Self {
            has_sys_admin: main_process.and_then(hiding::has_sys_admin),
            name: container.name.clone(),
            old_oom_kills: cgroups.single_oom_kills(&cgroup),
            cgroup,
            main_process,
            own_cores: parse_cores(&container.linux.resources.cpu.cpus),
        })
    }

    /// Another process may have its number by now, so it must be in the container's cgroup.
    pub fn main_process(&self, cgroups: &Hierarchy) -> Option<Pid> {
        self.main_process
            .filter(|pid| cgroups.processes(&self.cgroup).contains(pid))
    }

    pub fn age(&self, cgroups: &Hierarchy) -> Option<Duration> {
        steps::age_of(self.main_process(cgroups)?.as_raw_pid()).ok()
    }

    pub fn signal(&self, cgroups: &Hierarchy, signal: Signal) {
        if let Some(pid) = self.main_process(cgroups) {
            // It fails only for a process that has gone.
            kill_process(pid, signal).ok();
        }
    }

    pub fn has_lost_a_process_for_memory(&self, cgroups: &Hierarchy) -> bool {
        self.old_oom_kills
            .is_some_and(|old| cgroups.single_oom_kills(&self.cgroup) > Some(old))
    }

    pub fn kill(&self, cgroups: &Hierarchy) {
        if let Err(error) = cgroups.forbid_forks(&self.cgroup) {
            tracing::warn!("{error:#}");
        }
        cgroups.kill(&self.cgroup);
    }

    pub fn keep_off(&self, cgroups: &Hierarchy, all: &Cores, held: &Cores) -> anyhow::Result<()> {
        let own = if self.own_cores.is_empty() {
            all
        } else {
            &self.own_cores
        };
        let cores: Vec<_> = cores_left(own, held).iter().map(u32::to_string).collect();
        cgroups.set_cpuset(&self.cgroup, CPUS, &cores.join(","))
    }
}

/// The kubelet takes its copy of a pod before it waits for the containers' state. So it can find the gate open, and yet
/// make the variables from annotations that have no grant. A user may empty `SLURM_JOB_ID`, and hardly all of these.
pub fn predates_grant(env: &[Vec<u8>]) -> bool {
    [
        "SLURM_JOB_NAME=",
        "SLURM_JOB_USER=",
        "SLURM_CLUSTER_NAME=",
        "SLURM_LOCALID=",
    ]
    .iter()
    .all(|empty| env.iter().any(|variable| variable == empty.as_bytes()))
}

/// A container must run somewhere, so where jobs hold all of its cores it keeps them all.
fn cores_left(own: &Cores, held: &Cores) -> Cores {
    Some(own - held)
        .filter(|free| !free.is_empty())
        .unwrap_or_else(|| own.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_container_whose_job_variables_are_all_empty_predates_its_grant() {
        let predates = |env: &str| predates_grant(&Vec::from_iter(env.split(' ').map(Vec::from)));
        assert!(predates(
            "A=b SLURM_JOB_NAME= SLURM_JOB_USER= SLURM_CLUSTER_NAME= SLURM_LOCALID="
        ));
        assert!(!predates("SLURM_JOB_NAME= SLURM_JOB_USER= SLURM_CLUSTER_NAME= SLURM_LOCALID=0") && !predates("A=b"));
    }

    #[test]
    fn a_container_without_a_job_gets_the_free_cores_if_there_are_any() {
        let left = |own, held| cores_left(&parse_cores(own), &parse_cores(held));
        assert_eq!(left("0-3", "1,3-9"), [0, 2].into());
        assert_eq!(left("0-1", "0-1"), [0, 1].into());
    }
}
