//! Holds a pod to its job's cores and memory.

use std::time::Duration;

use common::api::agent::GrantedJob;
use procfs::ProcessCGroup;

use crate::cgroup::{Hierarchy, Limits};
use crate::container::Container;
use crate::target::Target;

/// What the shim and the sandbox may use beyond the job's memory.
const OVERHEAD_BYTES: u64 = 8 << 20;
/// A container this old when we first meet its keeper has been working without us. Without NRI we are up to a second late.
const TAKEN_OVER: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct Confinement(Limits);

impl Confinement {
    /// `keeper` is the cgroups of the job's keeper. A pod that has been working without the job's limit on memory never
    /// gets it, since that could kill the pod at once or at its next peak.
    pub fn new(job: &GrantedJob, keeper: &[ProcessCGroup], pod: &Target, cgroups: &Hierarchy) -> Self {
        let mut limits = cgroups.job_limits(keeper);
        for (_, bytes) in &mut limits.memory {
            // The kernel keeps whole pages.
            *bytes = job.memory.map_or(*bytes, |part| part.of(*bytes >> 20) << 20);
        }
        let is_old = |it: &Container| it.age(cgroups).is_none_or(|age| age >= TAKEN_OVER);
        let is_taken_over = || pod.users().filter(|it| cgroups.has_tasks(&it.cgroup)).any(is_old);
        if !limits.memory.is_empty() && !cgroups.is_within(&pod.cgroup, &limits, OVERHEAD_BYTES) && is_taken_over() {
            tracing::info!(
                "{} ran before the agent held it, so it keeps its own limit on memory",
                pod.title()
            );
            limits.memory.clear();
        }
        Self(limits)
    }

    /// Whether the pod's cores are the job's to set.
    pub fn has_cores(&self) -> bool {
        !self.0.cpuset.is_empty()
    }

    /// To the containers that are new, or `again` to all, since systemd and the kubelet can each put their own values back.
    pub fn apply(&self, pod: &mut Target, again: bool, cgroups: &Hierarchy) -> anyhow::Result<()> {
        let (limits, mut has_new) = (&self.0, false);
        for container in pod.containers.values_mut().filter(|it| it.name.is_some()) {
            let has_memory = container.is_users() && !limits.memory.is_empty();
            // Kubernetes says OOMKilled only of a container that has exited.
            if has_memory && container.has_lost_a_process_for_memory(cgroups) {
                container.kill(cgroups);
            }
            if container.is_confined && !again {
                continue;
            }
            for cgroup in container.cgroup.with_cruns() {
                for (file, list) in &limits.cpuset {
                    cgroups.set_cpuset(&cgroup, file, list)?;
                }
                // A container gets the limit too, and not only its pod, since runtimes such as the JVM size themselves by it.
                if has_memory {
                    cgroups.lower_memory(&cgroup, limits, 0)?;
                }
            }
            (container.is_confined, has_new) = (true, true);
        }
        match has_new || again {
            true => cgroups.lower_memory(&pod.cgroup, limits, OVERHEAD_BYTES),
            false => Ok(()),
        }
    }
}
