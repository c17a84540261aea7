//! A container, as its cgroup and its processes show it. That needs no word from the runtime.

use std::time::Duration;

use common::api::protocol::{SHIM_CONTAINER, WAIT_CONTAINER};
use rustix::process::{Pid, Signal, kill_process};
use tokio::time::Instant;

use crate::cgroup::{CPUS, Cgroup, Cores, Hierarchy};
use crate::process::{self, Status};

/// Those by which a runtime stops a container, unless its image names an unusual one.
const STOP_SIGNALS: [Signal; 4] = [Signal::TERM, Signal::INT, Signal::QUIT, Signal::KILL];
/// It bounds what a container with many processes can cost. The kernel lists the oldest first, but for reused numbers.
const MOST_SEARCHED: usize = 16;

#[derive(Debug)]
pub struct Container {
    pub cgroup: Cgroup,
    /// A sandbox has none, and a container gets it as the runtime sets it up.
    pub name: Option<String>,
    /// Those that the kubelet gave it, if the runtime has told. Empty for all.
    pub own_cores: Cores,
    pub is_confined: bool,
    /// With its start, since the boot.
    main_process: Option<(Pid, Duration)>,
    /// Those from before we knew it.
    old_oom_kills: Option<u64>,
    found_at: Instant,
    next_try: Instant,
}

/// Admission lets no container of the user's have these names.
pub fn is_users(name: &str) -> bool {
    ![SHIM_CONTAINER, WAIT_CONTAINER].contains(&name)
}

/// The kubelet mounts a file of `pods/UID/containers/NAME` in each container, for its termination message. A pod
/// can give a `subPath` the same look, so it must gain nothing by one of our names.
fn name_in(mountinfo: &str, pod_uid: &str) -> Option<String> {
    let directory = format!("/{pod_uid}/containers/");
    let sources = mountinfo.lines().filter_map(|line| line.split(' ').nth(3));
    let names = sources.filter_map(|source| Some(source.split_once(&directory)?.1.split_once('/')?.0));
    names.min_by_key(|name| !is_users(name)).map(str::to_owned)
}

impl Container {
    pub fn new(cgroup: Cgroup, cgroups: &Hierarchy, now: Instant) -> Self {
        Self {
            old_oom_kills: cgroups.single_oom_kills(&cgroup),
            cgroup,
            name: None,
            own_cores: Cores::new(),
            is_confined: false,
            main_process: None,
            found_at: now,
            next_try: now,
        }
    }

    pub fn is_users(&self) -> bool {
        self.name.as_deref().is_some_and(is_users)
    }

    pub fn is_among(&self, names: &[String]) -> bool {
        self.name.as_ref().is_some_and(|name| names.contains(name))
    }

    /// Looks for its name and its process. It tries ever more seldom, since a sandbox never gets a name.
    pub fn identify(&mut self, pod_uid: &str, cgroups: &Hierarchy, now: Instant) {
        if self.name.is_none() && now >= self.next_try {
            self.next_try = now + (now - self.found_at) / 2;
            let mut processes = cgroups.processes(&self.cgroup).into_iter().take(MOST_SEARCHED);
            let mounts = |pid: Pid| process::read_text(pid.as_raw_pid(), "mountinfo").ok();
            self.name = processes.find_map(|pid| name_in(&mounts(pid)?, pod_uid));
        }
        if self.is_users() && self.main_process.is_none() {
            self.main_process = self.oldest_root(cgroups);
        }
    }

    /// Those that the runtime has started.
    fn roots(&self, cgroups: &Hierarchy) -> Vec<Pid> {
        let all = cgroups.processes(&self.cgroup);
        let is_inside = |parent| all.iter().any(|pid| pid.as_raw_pid() == parent);
        let is_root = |pid: &Pid| Status::of(pid.as_raw_pid()).is_ok_and(|status| !is_inside(status.parent()));
        all.iter().copied().filter(is_root).take(MOST_SEARCHED).collect()
    }

    /// Whatever else the runtime starts there, as for a probe, it starts later.
    fn oldest_root(&self, cgroups: &Hierarchy) -> Option<(Pid, Duration)> {
        let with_start = |pid: Pid| Some((pid, process::started(pid.as_raw_pid())?));
        let roots: Vec<_> = self.roots(cgroups).into_iter().map(with_start).collect::<Option<_>>()?;
        roots.into_iter().min_by_key(|(_, started)| *started)
    }

    /// Another process may have its number by now, so it must be in the container's cgroup.
    fn main(&self, cgroups: &Hierarchy) -> Option<(Pid, Duration)> {
        let known = self
            .main_process
            .filter(|(pid, _)| cgroups.processes(&self.cgroup).contains(pid));
        known.or_else(|| self.oldest_root(cgroups))
    }

    /// If a process hangs so that its start cannot be read, the kernel's order must do.
    pub fn main_process(&self, cgroups: &Hierarchy) -> Option<Pid> {
        let oldest = self.main(cgroups).map(|(pid, _)| pid);
        oldest.or_else(|| self.roots(cgroups).first().copied())
    }

    pub fn status(&self, cgroups: &Hierarchy) -> Option<Status> {
        Status::of(self.main_process(cgroups)?.as_raw_pid()).ok()
    }

    pub fn age(&self, cgroups: &Hierarchy) -> Option<Duration> {
        self.main(cgroups)
            .map(|(_, started)| process::uptime().saturating_sub(started))
    }

    /// A frozen process keeps its signals until it is thawed.
    pub fn is_told_to_stop(&self, cgroups: &Hierarchy) -> bool {
        let is_told = |status: Status| STOP_SIGNALS.into_iter().any(|signal| status.has_pending(signal));
        self.status(cgroups).is_some_and(is_told)
    }

    /// Whether it had a process to take the signal.
    pub fn signal(&self, cgroups: &Hierarchy, signal: Signal) -> bool {
        self.main_process(cgroups)
            .is_some_and(|pid| kill_process(pid, signal).is_ok())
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

/// A container must run somewhere, so where jobs hold all of its cores it keeps them all.
fn cores_left(own: &Cores, held: &Cores) -> Cores {
    Some(own - held)
        .filter(|free| !free.is_empty())
        .unwrap_or_else(|| own.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cgroup::parse_cores;

    #[test]
    fn a_containers_name_is_that_of_its_termination_message_wherever_the_kubelet_keeps_that() {
        let mounts = |source: &str| {
            let hosts = "8 7 8:1 /var/lib/kubelet/pods/u/etc-hosts /u/containers/forged/a rw - ext4 /dev/sda1 rw";
            format!("{hosts}\n9 7 8:1 {source} /dev/termination-log rw - ext4 /dev/sda1 rw\n")
        };
        let sources = [
            "/var/lib/kubelet/pods/u/containers/app/1f",
            "/u/containers/app/1f",
            "/v/containers/app/1f",
        ];
        let names = sources.map(|source| name_in(&mounts(source), "u"));
        assert_eq!(names, [Some("app".into()), Some("app".into()), None]);
    }

    #[test]
    fn a_mount_that_looks_like_the_shims_does_not_rename_a_users_container() {
        let forged = "8 7 8:1 /pods/u/volumes/v/u/containers/slurm-shim/x /x rw\n";
        let own = "9 7 8:1 /pods/u/containers/app/1f /dev/termination-log rw\n";
        for mounts in [[forged, own], [own, forged]] {
            assert_eq!(name_in(&mounts.concat(), "u").unwrap(), "app");
        }
    }

    #[test]
    fn a_container_without_a_job_gets_the_free_cores_if_there_are_any() {
        let left = |own, held| cores_left(&parse_cores(own), &parse_cores(held));
        assert_eq!(left("0-3", "1,3-9"), [0, 2].into());
        assert_eq!(left("0-1", "0-1"), [0, 1].into());
    }
}
