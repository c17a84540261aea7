//! What can be decided for a gang's pod.

use std::sync::Arc;

use common::api::Reason;
use common::api::layout::Layout;
use common::k8s::Pod;

#[derive(Debug, PartialEq)]
pub enum Step {
    Wait(Arc<Pod>, Reason),
    AssignRank {
        pod: Arc<Pod>,
        gang_id: String,
        rank: u32,
        layout: Arc<Layout>,
    },
    /// Its owner wants fewer pods than the job that waits was made for.
    Leave(Arc<Pod>),
    /// Its gang or MPIJob lacks a member, and its owner tells whether one is to come.
    ReadOwner(Arc<Pod>),
    /// For its controller to replace.
    Delete(Arc<Pod>),
    /// For its operator to fail its owner.
    MarkEvicted(Arc<Pod>),
    Refuse(Arc<Pod>, String),
}

impl Step {
    pub(crate) fn assign(pod: &Arc<Pod>, gang_id: &str, rank: u32, layout: &Arc<Layout>) -> Self {
        Self::AssignRank {
            pod: pod.clone(),
            gang_id: gang_id.to_owned(),
            rank,
            layout: layout.clone(),
        }
    }

    /// Gives the pod a job of its own.
    pub(crate) fn alone(pod: &Arc<Pod>) -> Self {
        Self::assign(pod, &new_id(pod), 0, &Arc::new(Layout::new([&pod.request])))
    }
}

/// A job is found by its gang's id, so a pod that has left a gang must not give the same id to the next.
pub(crate) fn new_id(first: &Pod) -> String {
    match first.annotations.gangs_left {
        0 => first.uid.clone(),
        left => format!("{}-{left}", first.uid),
    }
}
