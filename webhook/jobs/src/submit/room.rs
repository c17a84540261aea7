//! Finds the nodes whose room in Kubernetes is taken by our own pods that wait in Slurm's queue.
//!
//! Slurm does not count those, and could give such a node to a gated pod that Kubernetes then cannot place.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::api::{Reason, ReasonCode};
use common::k8s::{Node, Pod, PodState, Size};

#[derive(Debug, thiserror::Error)]
#[error("Kubernetes has no room for it: pods that wait in Slurm's queue hold the nodes' CPUs or memory")]
pub struct NoRoom;

impl From<NoRoom> for Reason {
    fn from(why: NoRoom) -> Self {
        Self::new(ReasonCode::NoRoom, why.to_string())
    }
}

/// What our pods take of each node on which one of them waits.
#[derive(Debug, Clone, Default, Hash)]
pub struct Taken(BTreeMap<String, Size>);

impl Taken {
    pub fn by(pods: &[Arc<Pod>]) -> Self {
        let bound = pods.iter().filter(|pod| pod.life != PodState::Finished);
        let bound = bound.filter_map(|pod| Some((pod.node.as_ref()?, pod)));
        // One that Slurm placed has its job already.
        let waiting = bound
            .clone()
            .filter(|(_, pod)| !pod.annotations.granted && pod.annotations.pinned_at.is_none());
        let mut taken: BTreeMap<_, _> = waiting.map(|(node, _)| (node.clone(), Size::default())).collect();
        for (node, pod) in bound {
            if let Some(size) = taken.get_mut(node) {
                *size = *size + pod.size;
            }
        }
        Self(taken)
    }

    pub fn leaves_room(&self, node: &Node, size: Size) -> bool {
        self.0
            .get(&node.name)
            .is_none_or(|taken| (*taken + size).fits_in(node.allocatable))
    }
}
