//! All that the leader's plan decides from.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use common::Epoch;
use common::k8s::Pod;
use common::slurm::{ClusterInfo, Config};
use runtime::k8s::NodeMap;

use crate::queue::Queue;

pub struct PlanInputs<'a> {
    pub now: Epoch,
    /// Read before the queue was, so that a job on a pod's record is in the queue unless it is gone.
    pub pods: &'a [Arc<Pod>],
    pub queue: &'a Queue,
    /// The Slurm user that submits for a namespace, or why there is none.
    pub users: &'a HashMap<String, Result<String, String>>,
    pub nodes: &'a NodeMap<'a>,
    pub stop_on_suspend: bool,
    pub placement_seconds: Epoch,
    pub info: &'a ClusterInfo,
    /// Nothing until a new leader has read it. No pod is stopped on a guess at it while its job may still run.
    pub config: Option<&'a Config>,
    /// The keys of the jobs that no node has room for in Kubernetes.
    pub without_room: &'a HashSet<String>,
}

impl PlanInputs<'_> {
    /// For a job that has ended. Taking an unknown one for 0 would delete pods that have time to save.
    pub(super) fn kill_wait_seconds(&self) -> Epoch {
        self.config
            .map_or(Config::DEFAULT_KILL_WAIT_SECONDS, |config| config.kill_wait_seconds)
    }

    pub(super) fn over_time_seconds(&self, pod: &Pod) -> Option<Epoch> {
        Some(
            self.config?
                .over_time_seconds(self.info, pod.annotations.partition.as_deref()),
        )
    }
}
