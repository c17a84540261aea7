//! Tells where other pods leave no room for a pod in Kubernetes. Slurm counts only our pods that have their grant, so it
//! could give a gated pod a node on which Kubernetes then cannot place it.

use std::collections::{BTreeMap, HashSet};
use std::ops::Add;
use std::sync::Arc;

use common::Epoch;
use common::api::{Reason, ReasonCode};
use common::k8s::{AntiAffinity, Footprint, Items, Node, Pod, PodState, Size};
use k8s_openapi::api::core::v1 as core;

#[derive(Debug, thiserror::Error)]
#[error("Kubernetes has no room for it: other pods hold the nodes' resources, or keep it off by their anti-affinity")]
pub struct NoRoom;

impl From<NoRoom> for Reason {
    fn from(why: NoRoom) -> Self {
        Self::new(ReasonCode::NoRoom, why.to_string())
    }
}

/// A pod that is not injected, and is on a node.
#[derive(Debug, PartialEq)]
pub struct OtherPod {
    node: String,
    footprint: Footprint,
}

impl OtherPod {
    pub fn read(pod: core::Pod) -> Option<Self> {
        let has_finished = matches!(
            pod.status.and_then(|it| it.phase).as_deref(),
            Some("Succeeded" | "Failed")
        );
        let spec = pod.spec.filter(|_| !has_finished)?;
        Some(Self {
            footprint: Footprint::of(&pod.metadata.namespace?, &spec),
            node: spec.node_name?,
        })
    }
}

/// The pods of the cluster, and the nodes that they are on.
pub struct Occupants<'a> {
    pub ours: &'a [Arc<Pod>],
    pub others: Arc<Items<OtherPod>>,
    pub nodes: Arc<Items<Node>>,
}

/// What a job that waits cannot count on having when it starts.
#[derive(Debug, Default, Hash)]
pub struct TakenForGood {
    from_pods: Taken,
    from_gangs: Taken,
}

impl TakenForGood {
    pub fn from(&self, pod: &Pod) -> &Taken {
        match pod.request.gang {
            Some(_) => &self.from_gangs,
            None => &self.from_pods,
        }
    }
}

impl Occupants<'_> {
    pub fn taken_now(&self) -> Taken {
        self.taken(|_, _| true)
    }

    /// A pod that has its job goes with it, as when an urgent job preempts it. So it counts only on the `short` nodes,
    /// where Slurm has lately had room that Kubernetes had not. A gang's job cannot go back to the queue if it finds none,
    /// and so also counts such pods wherever one waits beside them.
    pub fn taken_for_good(&self, short: &BTreeMap<String, Epoch>) -> TakenForGood {
        // One that Slurm placed has its job already.
        let waits = |pod: &Pod| !pod.annotations.granted && pod.annotations.pinned_at.is_none();
        let with_a_queue = HashSet::<_>::from_iter(self.bound().filter(|(_, pod)| waits(pod)).map(|(node, _)| node));
        TakenForGood {
            from_pods: self.taken(|node, pod| waits(pod) || short.contains_key(node)),
            from_gangs: self.taken(|node, _| with_a_queue.contains(node) || short.contains_key(node)),
        }
    }

    fn bound(&self) -> impl Iterator<Item = (&str, &Arc<Pod>)> {
        let live = self.ours.iter().filter(|pod| pod.life != PodState::Finished);
        // One that is pinned is about to be bound.
        live.filter_map(|pod| Some((pod.node.as_deref().or(pod.annotations.pinned.as_deref())?, pod)))
    }

    /// Slurm knows nothing of anti-affinity, so that always counts.
    fn taken(&self, size_counts: impl Fn(&str, &Pod) -> bool) -> Taken {
        let ours = self
            .bound()
            .map(|(node, pod)| (node, &pod.footprint, size_counts(node, pod)));
        let others = self.others.values().map(|it| (it.node.as_str(), &it.footprint, true));
        let mut taken = Taken::default();
        for (name, footprint, size_counts) in ours.chain(others) {
            match self.nodes.get(name) {
                Some(node) if size_counts => taken.add(node, footprint),
                Some(node) => taken.bar(node, footprint),
                None => {}
            }
        }
        taken
    }
}

#[derive(Debug, Clone, Default, Hash)]
pub struct Taken {
    /// By node, and by the pods' priority.
    sizes: BTreeMap<String, BTreeMap<i32, Size>>,
    bars: Vec<Bar>,
}

/// A pod's anti-affinity, with its priority, and its node's value for the topology key.
#[derive(Debug, Clone, Hash)]
struct Bar {
    term: AntiAffinity,
    priority: i32,
    domain: String,
}

/// What some gated pods need of a node.
#[derive(Debug, PartialEq)]
pub struct Need {
    size: Size,
    /// kube-scheduler evicts the pods with a lower priority to make room.
    priority: i32,
    /// The labels of the nodes that other pods keep them off.
    barred: HashSet<(String, String)>,
}

impl Taken {
    pub fn add(&mut self, node: &Node, footprint: &Footprint) {
        let by_priority = self.sizes.entry(node.name.clone()).or_default();
        let sum = by_priority.entry(footprint.priority).or_default();
        *sum = *sum + footprint.size;
        self.bar(node, footprint);
    }

    fn bar(&mut self, node: &Node, footprint: &Footprint) {
        self.bars.extend(footprint.anti_affinity.iter().filter_map(|term| {
            Some(Bar {
                domain: node.labels.get(&term.topology_key)?.clone(),
                term: term.clone(),
                priority: footprint.priority,
            })
        }));
    }

    /// `size` is what they take of one node.
    pub fn need(&self, pods: &[&Pod], size: Size) -> Need {
        let evicts_below = |pod: &&Pod| match pod.gated.as_ref().is_some_and(|it| it.may_preempt) {
            true => pod.footprint.priority,
            false => i32::MIN,
        };
        let priority = pods.iter().map(evicts_below).min().unwrap_or(i32::MIN);
        let applies = |bar: &&Bar| {
            bar.priority >= priority && pods.iter().any(|pod| bar.term.matches(&pod.namespace, &pod.labels))
        };
        let barred = self.bars.iter().filter(applies);
        Need {
            size,
            priority,
            barred: HashSet::from_iter(barred.map(|bar| (bar.term.topology_key.clone(), bar.domain.clone()))),
        }
    }

    pub fn need_of(&self, pod: &Pod) -> Need {
        self.need(&[pod], pod.footprint.size)
    }

    pub fn leaves_room(&self, node: &Node, need: &Need) -> bool {
        let staying = self
            .sizes
            .get(&node.name)
            .into_iter()
            .flat_map(|it| it.range(need.priority..));
        let taken = staying.map(|(_, size)| *size).fold(Size::default(), Add::add);
        need.size.fits_beside(taken, node.allocatable)
            && !need
                .barred
                .iter()
                .any(|(key, value)| node.labels.get(key) == Some(value))
    }
}
