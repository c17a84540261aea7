//! All that the leader's plan decides from.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use common::Epoch;
use common::api::StopReason;
use common::k8s::Pod;
use common::slurm::{ClusterInfo, Config, Job};
use runtime::k8s::NodeMap;

use crate::flags::OnSuspend;
use crate::queue::Queue;
use crate::stop::{self, Decision, Evidence, Row, Stop};
use crate::submit::Taken;

pub struct PlanInputs<'a> {
    pub now: Epoch,
    /// Read before the queue was, so that a job on a pod's record is in the queue unless it is gone.
    pub pods: &'a [Arc<Pod>],
    pub queue: &'a Queue,
    /// The Slurm user that submits for a namespace, or why there is none.
    pub users: &'a HashMap<String, Result<String, String>>,
    pub nodes: &'a NodeMap<'a>,
    pub on_suspend: OnSuspend,
    pub placement_seconds: Epoch,
    pub info: &'a ClusterInfo,
    /// Nothing until a new leader has read it. No pod is stopped on a guess at it while its job may still run.
    pub config: Option<&'a Config>,
    /// The keys of the jobs that no node has room for in Kubernetes.
    pub without_room: &'a HashSet<String>,
    /// What all pods take of each node in Kubernetes.
    pub used: &'a Taken,
    pub owners: &'a gangs::Readings,
}

impl PlanInputs<'_> {
    pub(super) fn has_agent(&self, pod: &Pod) -> bool {
        pod.has_agent(|node| self.nodes.has_agent(node))
    }

    /// Whether these pods of one job are stopped when it is suspended. A gang is frozen whole, or not at all.
    pub(super) fn stops_on_suspend(&self, members: &[&Arc<Pod>]) -> bool {
        // A member's own shim is mostly the first to have it stopped.
        let is_not_frozen = |pod: &&Arc<Pod>| match Stop::recorded(pod) {
            Some(stop) => stop.reason == StopReason::Suspended,
            None => pod.is_active() && pod.annotations.granted && pod.annotations.agent != Some(true),
        };
        match self.on_suspend {
            OnSuspend::Freeze => members.iter().any(is_not_frozen),
            OnSuspend::Stop => true,
            OnSuspend::Keep => false,
        }
    }

    /// For a pod that is to stop because of its job.
    pub(super) fn stop(&self, pod: &Pod, job: &Job, why: Stop) -> Decision {
        self.decide(pod, self.queue.row(job), Some(why))
    }

    /// For a pod that is marked as stopped.
    pub(super) fn go_on_stopping(&self, pod: &Pod) -> Decision {
        let Some((user, key)) = pod.annotations.user.as_ref().zip(pod.job_key()) else {
            return self.decide(pod, Row::MayRun, None);
        };
        let is_its = |job: &&Job| pod.annotations.job.is_none_or(|id| id == job.id);
        let row = match self.queue.jobs_of(user, key).map(|jobs| jobs.iter().find(is_its)) {
            Ok(Some(job)) => self.queue.row(job),
            Ok(None) => Row::Over { seen: self.now },
            Err(_) => Row::MayRun,
        };
        let is_stale = row == Row::MayRun && self.queue.is_stale(user);
        self.decide(pod, if is_stale { Row::Stale } else { row }, None)
    }

    fn decide(&self, pod: &Pod, row: Row, why: Option<Stop>) -> Decision {
        let (has_agent, budget) = (self.has_agent(pod), self.config.map(Config::budget).unwrap_or_default());
        stop::decide(pod, &Evidence::Queue { row, why, has_agent }, budget, self.now)
    }

    pub(super) fn over_time_seconds(&self, pod: &Pod) -> Option<Epoch> {
        Some(
            self.config?
                .over_time_seconds(self.info, pod.annotations.partition.as_deref()),
        )
    }
}
