//! Decides who picks the node of a pod in `auto` or `kubernetes` mode. No I/O and no clock.
//!
//! The first line that fits decides. A node is *able* if it would run the pod were it empty.
//!
//! | The pod | Then |
//! |---|---|
//! | Has other gates, or a volume that is not ready | Waits at its gate |
//! | Has no able node | Waits at its gate, or if it needs no GPU is offered the nodes outside Slurm |
//! | Is in `kubernetes` mode, or asks what only kube-scheduler can judge | Is offered all able nodes, and prefers those where it could start |
//! | Has one able node, with room in Kubernetes | Is offered that node |
//! | Could start now on some nodes, in Slurm or outside | Is offered those, and prefers the one that Slurm would pick |
//! | Could run on a node that was just offered to a pod | Is decided once Slurm shows that pod's job, which its own would overtake |
//! | Anything else, and whenever in doubt | Is left to Slurm |

use std::cell::LazyCell;
use std::collections::HashSet;
use std::sync::Arc;

use common::Epoch;
use common::api::request::{Mode, SlurmOption};
use common::api::{Reason, ReasonCode};
use common::k8s::fit::{allows, matches_any, selects};
use common::k8s::{Items, Node, Pod};
use common::slurm::{self, ClusterInfo};
use runtime::k8s::NodeMap;

use super::vacancy::{Vacancies, takes_jobs};
use crate::submit::{Taken, Topology, gang};

#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    /// The gate is lifted, and kube-scheduler picks.
    Offer(Offer),
    /// The leader submits its job, as in `slurm` mode.
    Queue {
        /// The nodes where the job would start now and go unused, since Kubernetes has no room for the pod.
        crowded: Vec<String>,
    },
    Wait(Reason),
    Later,
}

/// By Kubernetes' names.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Offer {
    pub nodes: Vec<String>,
    /// Any node but those, even one that has yet to join.
    pub is_inverse: bool,
    /// Those of Slurm's where it could start now.
    pub vacant: Vec<String>,
    /// The fullest of those. kube-scheduler would pick the emptiest, and soon leave no node for a large job.
    pub best: Option<String>,
}

/// A gated pod, with what had to be looked up for it.
pub struct Undecided {
    pub pod: Arc<Pod>,
    pub volumes: Result<Topology, String>,
    /// A ResourceQuota limits its GPUs, and may keep it waiting whatever is free.
    pub has_quota: bool,
}

/// The cluster, as far as the decisions so far have changed it.
pub struct Cluster<'a> {
    info: &'a ClusterInfo,
    nodes: &'a Items<Node>,
    map: NodeMap<'a>,
    /// What is free in Slurm, and what is taken in Kubernetes.
    as_read: (Vacancies<'a>, Taken),
    /// The same after the pods that are on their way. One that has no node yet counts on all that it was offered.
    expected: (Vacancies<'a>, Taken),
    /// By Slurm's names, the nodes where a pod should start at once that has yet to submit its job.
    awaited: HashSet<&'a str>,
    /// Our pods that wait because of a limit of their user, account or QOS.
    at_a_limit: Vec<&'a Pod>,
    /// Our pods whose jobs Slurm has started, and where.
    started: Vec<(&'a Pod, &'a slurm::Node)>,
}

/// For how long a pod that ran shows that the site's rules let the next one run.
const PRECEDENT_SECONDS: Epoch = 3600;

type Pair<'a> = (&'a Node, &'a slurm::Node);

impl<'a> Cluster<'a> {
    pub fn new(info: &'a ClusterInfo, nodes: &'a Items<Node>, rivals: Option<&str>, used: Taken) -> Self {
        let now = (Vacancies::new(info, rivals), used);
        Self {
            info,
            nodes,
            map: NodeMap::new(nodes, info),
            as_read: now.clone(),
            expected: now,
            awaited: HashSet::new(),
            at_a_limit: Vec::new(),
            started: Vec::new(),
        }
    }

    /// For a pod that has just been sent to this node, and whose job Slurm may not show yet.
    pub fn count_on(&mut self, pod: &Pod, offer: &Offer, name: &str) {
        if let Some(node) = self.map.in_slurm(name) {
            self.expected.0.promise(node, &pod.request);
            if pod.annotations.job.is_none() && offer.vacant.iter().any(|it| it == name) {
                self.awaited.insert(&node.name);
            }
        }
    }

    /// For any pod that has had its grant.
    pub fn count_started(&mut self, pod: &'a Pod) {
        let node = pod.node.as_deref().and_then(|node| self.map.in_slurm(node));
        self.started.extend(node.map(|node| (pod, node)));
    }

    /// For any pod that has been decided, and has no grant yet.
    pub fn count_waiting(&mut self, pod: &'a Pod) {
        let is_limit = |why: &Reason| {
            ["Assoc", "QOS", "Max"]
                .iter()
                .any(|start| why.message.starts_with(start))
        };
        match &pod.annotations.reason {
            Some(why) if why.code == ReasonCode::NotSubmitted || is_limit(why) => self.at_a_limit.push(pod),
            // Slurm's own list of waiting jobs has the others.
            None if pod.is_placed_by_slurm() && pod.gated.is_some() => self.contest(pod, true),
            _ => {}
        }
    }

    /// For a pod that has been offered these nodes, and has none yet.
    pub fn count_offer(&mut self, pod: &Pod, offer: &Offer) {
        let is_sure = !offer.is_inverse && offer.nodes.len() == 1;
        for name in if is_sure { &offer.nodes } else { &offer.vacant } {
            self.count_on(pod, offer, name);
            if let Some(node) = self.nodes.get(name.as_str()) {
                self.expected.1.add(node, &pod.footprint);
            }
        }
    }

    /// No later pod is offered the nodes that this one waits for.
    fn contest(&mut self, pod: &Pod, is_queued: bool) {
        let is_allowed = |node: &Node| pod.gated.as_ref().is_some_and(|constraints| allows(constraints, node));
        let may_use = |node: &slurm::Node| self.map.in_kubernetes(&node.name).is_some_and(is_allowed);
        self.expected.0.contest(&pod.request, may_use);
        if is_queued {
            self.as_read.0.contest(&pod.request, may_use);
        }
    }

    /// Call this for the oldest pod first.
    pub fn decide(&mut self, undecided: &Undecided) -> Decision {
        let decision = self.choose(undecided);
        match &decision {
            Decision::Offer(offer) => self.count_offer(&undecided.pod, offer),
            Decision::Queue { .. } => self.contest(&undecided.pod, true),
            Decision::Later => self.contest(&undecided.pod, false),
            Decision::Wait(_) => {}
        }
        decision
    }

    fn choose(
        &self,
        Undecided {
            pod,
            volumes,
            has_quota,
        }: &Undecided,
    ) -> Decision {
        let no_placement = |why: &str| Decision::Wait(Reason::new(ReasonCode::NoPlacement, why));
        let (constraints, volumes) = match (gang::other_gates(pod), &pod.gated, volumes) {
            (Some(why), ..) => return Decision::Wait(why),
            (_, _, Err(why)) => return no_placement(why),
            (_, None, _) => return Decision::Later,
            (None, Some(constraints), Ok(volumes)) => (constraints, volumes),
        };
        let reaches_volumes = |node: &&Node| volumes.limits.iter().all(|it| matches_any(it, node));
        let selected = self
            .nodes
            .values()
            .map(Arc::as_ref)
            .filter(|node| selects(constraints, node));
        let (inside, mut outside): (Vec<_>, Vec<_>) =
            selected.filter(reaches_volumes).partition(|node| self.is_slurms(node));
        outside.retain(|node| pod.request.can_do_without_slurm() && allows(constraints, node));
        // A cordon or a taint may go, and kube-scheduler sees to those itself.
        let able_in_time = self.able(pod, inside);
        let able = Vec::from_iter(
            able_in_time
                .iter()
                .copied()
                .filter(|(node, _)| allows(constraints, node)),
        );

        let is_in_doubt =
            *has_quota || self.shares_a_limit(pod) || pod.request.options.contains_key(&SlurmOption::Licenses);
        let by_slurm = |vacancies: &Vacancies<'_>, own| !is_in_doubt && vacancies.could_start(own, &pod.request);
        let need = self.expected.1.need_of(pod);
        let has_room = |node: &Node| self.expected.1.leaves_room(node, &need);
        let starts = |(vacancies, used): &(Vacancies<'_>, Taken), (node, own): &Pair<'a>| {
            by_slurm(vacancies, own) && used.leaves_room(node, &need)
        };
        let vacant_of =
            |nodes: &[Pair<'a>]| Vec::from_iter(nodes.iter().copied().filter(|it| starts(&self.expected, it)));
        let offer = |nodes: &[Pair<'_>], with_outside, vacant: &[Pair<'_>]| {
            Decision::Offer(self.offer(nodes, with_outside, vacant))
        };
        let needs_scheduler = constraints.needs_scheduler || volumes.needs_scheduler;
        let has_room_outside = outside.iter().copied().any(has_room);
        match able[..] {
            [] if !outside.is_empty() => return offer(&[], true, &[]),
            [] => {
                return no_placement(&format!(
                    "no node can give {} and is one that Kubernetes would allow (selector, affinity, taints, cordons, \
                     readiness, volumes)",
                    pod.request
                ));
            }
            _ if pod.request.mode == Mode::Kubernetes || needs_scheduler => {
                let is_open = |(_, own): &Pair<'_>| takes_jobs(own, &pod.request);
                // Only its scheduler knows whether an open one will do.
                let needs_all = needs_scheduler || !able.iter().any(is_open);
                let nodes = Vec::from_iter(able_in_time.iter().copied().filter(|it| needs_all || is_open(it)));
                return offer(&nodes, !outside.is_empty(), &vacant_of(&able));
            }
            [(only, _)] if !has_room_outside && has_room(only) => return offer(&able, false, &vacant_of(&able)),
            _ => {}
        }
        let safe = self.safe_to_bind(pod, &able);
        let vacant = vacant_of(&safe);
        if !vacant.is_empty() || has_room_outside {
            return offer(&vacant, has_room_outside, &vacant);
        }
        let would_overtake = able.iter().any(|(_, own)| self.awaited.contains(own.name.as_str()));
        if would_overtake || safe.iter().any(|pair| starts(&self.as_read, pair)) {
            return Decision::Later;
        }
        let is_crowded = |pair: &&Pair<'a>| by_slurm(&self.as_read.0, pair.1) && !starts(&self.as_read, pair);
        let crowded = able.iter().filter(is_crowded).map(|(node, _)| node.name.clone());
        Decision::Queue {
            crowded: crowded.collect(),
        }
    }

    /// Slurm may bar the job from a partition, and a pod that is bound can try only those of its node. So that node must be
    /// in all that the job could use, or in the same as a node on which a like pod has lately started.
    fn safe_to_bind(&self, pod: &Pod, able: &[Pair<'a>]) -> Vec<Pair<'a>> {
        let nodes = Vec::from_iter(able.iter().map(|(_, own)| *own));
        let mut partitions = self.info.fallback_partitions(&pod.request, &nodes);
        partitions.retain(|_| pod.request.partition.is_none());
        let is_like = |other: &Pod| {
            other.created + PRECEDENT_SECONDS > pod.created
                && (&other.namespace, &other.request) == (&pod.namespace, &pod.request)
        };
        let proven = LazyCell::new(|| {
            let like = self.started.iter().filter(|(other, _)| is_like(other));
            HashSet::<_>::from_iter(like.map(|(_, node)| &node.partitions))
        });
        let is_safe =
            |(_, own): &Pair<'_>| partitions.iter().all(|it| own.is_in(&it.name)) || proven.contains(&own.partitions);
        able.iter().copied().filter(is_safe).collect()
    }

    /// One that two of Kubernetes' nodes claim is Slurm's too, and takes no pod.
    fn is_slurms(&self, node: &Node) -> bool {
        self.map.in_slurm(&node.name).is_some() || self.map.conflict(&node.name).is_some()
    }

    /// Where no node has the features or the partition, Slurm's own refusal says it best.
    fn able(&self, pod: &Pod, allowed: Vec<&'a Node>) -> Vec<Pair<'a>> {
        let pairs = allowed
            .into_iter()
            .filter_map(|node| Some((node, self.map.in_slurm(&node.name)?)));
        let mut able: Vec<_> = pairs.filter(|(_, own)| own.could_serve(&pod.request)).collect();
        let is_fit =
            |(_, own): &Pair<'_>| own.has_features_for(&pod.request) && self.info.has_partition_for(&pod.request, own);
        if able.iter().any(is_fit) {
            able.retain(is_fit);
        }
        able
    }

    fn shares_a_limit(&self, pod: &Pod) -> bool {
        let limits = |pod: &'_ Pod| {
            let option = |option| pod.request.options.get(&option).cloned();
            (
                pod.request.user.clone(),
                option(SlurmOption::Account),
                option(SlurmOption::Qos),
            )
        };
        self.at_a_limit.iter().any(|other| limits(other) == limits(pod))
    }

    fn offer(&self, of_slurm: &[Pair<'_>], with_outside: bool, vacant: &[Pair<'_>]) -> Offer {
        let names = |pairs: &[Pair<'_>]| Vec::from_iter(pairs.iter().map(|(node, _)| node.name.clone()));
        let offered = names(of_slurm);
        let others = self
            .nodes
            .values()
            .filter(|node| self.is_slurms(node) && !offered.contains(&node.name));
        let best = vacant.iter().min_by_key(|(_, own)| self.expected.0.rank(own));
        Offer {
            nodes: match with_outside {
                true => others.map(|node| node.name.clone()).collect(),
                false => offered,
            },
            is_inverse: with_outside,
            vacant: names(vacant),
            best: best.map(|(node, _)| node.name.clone()),
        }
    }
}
