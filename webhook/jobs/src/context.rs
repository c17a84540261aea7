//! What this crate takes of a replica.

use std::sync::Arc;

use admission::{GpuQuota, Settings};
use common::k8s::{Node, Pod};
use kube::Client;
use runtime::k8s::{EventType, Events, Mirror, State};
use runtime::slurm::Slurm;

use crate::flags::JobFlags;

pub struct Context {
    pub client: Client,
    pub flags: JobFlags,
    /// For how a container is told its GPUs.
    pub settings: Settings,
    /// The mark in the names of this installation's jobs.
    pub installation: String,
    pub state: Arc<State>,
    pub slurm: Arc<Slurm>,
    pub nodes: Arc<Mirror<Node>>,
    pub quotas: Arc<Mirror<GpuQuota>>,
    pub events: Events,
}

impl Context {
    pub(crate) fn announce(&self, pod: &Pod, kind: EventType, reason: &str, message: &str) {
        self.events.publish(pod.reference(), kind, reason, message);
    }

    /// The namespace that we run in.
    pub(crate) fn namespace(&self) -> &str {
        self.client.default_namespace()
    }
}
