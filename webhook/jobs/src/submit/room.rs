//! Finds the nodes whose room in Kubernetes is taken by pods that Slurm does not count: those that are not injected, and
//! our own that wait in its queue. It could give such a node to a gated pod that Kubernetes then cannot place.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use common::Epoch;
use common::api::{Reason, ReasonCode};
use common::k8s::{Items, Node, Pod, PodState, Size};
use k8s_openapi::api::core::v1 as core;

#[derive(Debug, thiserror::Error)]
#[error("Kubernetes has no room for it: other pods hold the nodes' CPUs or memory")]
pub struct NoRoom;

impl From<NoRoom> for Reason {
    fn from(why: NoRoom) -> Self {
        Self::new(ReasonCode::NoRoom, why.to_string())
    }
}

/// A pod that is not injected, and takes room on a node.
#[derive(Debug, PartialEq)]
pub struct OtherPod {
    pub node: String,
    pub size: Size,
}

impl OtherPod {
    pub fn read(pod: core::Pod) -> Option<Self> {
        let has_finished = matches!(
            pod.status.and_then(|it| it.phase).as_deref(),
            Some("Succeeded" | "Failed")
        );
        let spec = pod.spec?;
        let size = Some(Size::of_pod(&spec)).filter(|size| !has_finished && *size != Size::default())?;
        spec.node_name.map(|node| Self { node, size })
    }
}

fn bound(pods: &[Arc<Pod>]) -> impl Iterator<Item = (&String, &Arc<Pod>)> + Clone {
    let live = pods.iter().filter(|pod| pod.life != PodState::Finished);
    // One that is pinned is about to be bound.
    live.filter_map(|pod| Some((pod.node.as_ref().or(pod.annotations.pinned.as_ref())?, pod)))
}

fn sum<'a>(ours: impl Iterator<Item = (&'a String, &'a Arc<Pod>)>, others: &'a Items<OtherPod>) -> Taken {
    let (ours, mut sums) = (ours.map(|(node, pod)| (node, pod.size)), BTreeMap::new());
    for (node, size) in ours.chain(others.values().map(|other| (&other.node, other.size))) {
        let sum: &mut Size = sums.entry(node).or_default();
        *sum = *sum + size;
    }
    Taken(sums.into_iter().map(|(node, sum)| (node.clone(), sum)).collect())
}

/// By all pods, now.
pub fn used_on_each_node(pods: &[Arc<Pod>], others: &Items<OtherPod>) -> Taken {
    sum(bound(pods), others)
}

/// So much of each node.
#[derive(Debug, Clone, Default, Hash)]
pub struct Taken(BTreeMap<String, Size>);

impl Taken {
    /// What a job cannot count on having when it starts. Our own pods count only where one of them waits, and on the
    /// `short` nodes, where Slurm has lately started a job for which Kubernetes had no room.
    pub fn by(pods: &[Arc<Pod>], others: &Items<OtherPod>, short: &BTreeMap<String, Epoch>) -> Self {
        // One that Slurm placed has its job already.
        let waits = |pod: &Pod| !pod.annotations.granted && pod.annotations.pinned_at.is_none();
        let with_a_queue = HashSet::<_>::from_iter(bound(pods).filter(|(_, pod)| waits(pod)).map(|(node, _)| node));
        sum(
            bound(pods).filter(|(node, _)| with_a_queue.contains(node) || short.contains_key(*node)),
            others,
        )
    }

    pub fn add(&mut self, node: &Node, size: Size) {
        let sum = self.0.entry(node.name.clone()).or_default();
        *sum = *sum + size;
    }

    pub fn leaves_room(&self, node: &Node, size: Size) -> bool {
        let taken = self.0.get(&node.name).copied().unwrap_or_default();
        (taken + size).fits_in(node.allocatable)
    }
}
