//! What the leader's plan can decide to do.

use std::sync::Arc;

use common::api::layout::{Layout, Slot};
use common::k8s::Pod;
use common::slurm::Job;

use crate::notice::Warning;
use crate::status::StatusUpdate;
use crate::stop::{Action, Stop};

#[derive(Debug, PartialEq)]
pub enum Step {
    Update(Arc<Pod>, StatusUpdate),
    Grant(Grant),
    Stop(Arc<Pod>, Action),
    /// Nothing once the warning no longer holds, as when the time limit is raised.
    Warn(Arc<Pod>, Option<Warning>),
    WarnAndStop(Arc<Pod>, Warning, Action),
    /// Slurm has told why a pod was stopped.
    Explain(Arc<Pod>, Stop),
    /// For its controller to replace.
    Delete(Arc<Pod>),
    /// For its operator to fail its owner.
    MarkEvicted(Arc<Pod>),
    /// Sends a gated pod to this Kubernetes node.
    Pin(Arc<Pod>, StatusUpdate, String),
    /// Puts back in the queue the job of a gated pod, since this Kubernetes node has no room for it.
    Requeue(Arc<Pod>, Job, String),
    AssignRank {
        pod: Arc<Pod>,
        gang_id: String,
        rank: u32,
        layout: Arc<Layout>,
    },
    /// Its owner wants fewer pods than the job that waits was made for.
    LeaveGang(Arc<Pod>),
    /// Its gang or MPIJob lacks a member, and its owner tells whether one is to come.
    ReadOwner(Arc<Pod>),
    /// Rank 0 has a new address.
    SetMaster(Arc<Pod>, String),
    /// These pods are ready for their one job, which is waiting if it is given.
    Queue(Vec<Arc<Pod>>, Option<Job>),
    /// The job of these pods waits, and must be changed.
    Amend(Vec<Arc<Pod>>, Job),
    /// Keeps a job from starting, or lets it again.
    Hold(Job, bool),
    /// As a singleton, a job that was renamed would wait for every other of its new name.
    DropDependency(Job),
}

impl Step {
    /// Nothing if the pod shows that already.
    pub fn update(pod: &Arc<Pod>, update: StatusUpdate) -> Option<Self> {
        update.differs_from(pod).then(|| Self::Update(pod.clone(), update))
    }
}

/// A pod that is on the node of its running job, and waits for its grant. One that is still gated waits for its claims.
#[derive(Debug, Clone, PartialEq)]
pub struct Grant {
    pub pod: Arc<Pod>,
    pub job: Job,
    /// Slurm's name for the pod's node.
    pub node: String,
    pub kubernetes_node: String,
    pub slot: Slot,
    /// The address of rank 0, in a gang.
    pub master: String,
    /// Whether the node has an agent, which is then likely to hold the pod.
    pub expects_agent: bool,
    pub freezes: bool,
}
