//! Gives pods their ranks, in a new gang or in place of members that have gone.

use std::sync::Arc;

use common::api::{Reason, ReasonCode};
use common::k8s::Pod;
use common::text::count;

use crate::reasons::difference;
use crate::step::Step;

/// A pod that has no rank. If it waits for its own, that rank and its holder.
type LeftOver<'a> = (&'a Arc<Pod>, Option<(usize, &'a Pod)>);

pub(crate) fn comes_late(pod: &Pod) -> bool {
    pod.request.membership.comes_late
}

/// The members of a new gang, by rank. There are fewer than `size` if it cannot be whole yet.
pub(crate) fn order<'a>(pods: &[&'a Arc<Pod>], size: usize) -> Vec<&'a Arc<Pod>> {
    if pods.len() < size {
        return pods.to_vec();
    }
    // A LeaderWorkerSet's workers count from 1, and a StatefulSet can start anywhere.
    let first_index = pods.iter().map(|pod| pod.index).min().flatten().unwrap_or(0);
    let mut holders = vec![None; size];
    give_ranks(&mut holders, pods, first_index, |_, _| true);
    holders.into_iter().flatten().collect()
}

/// Gives the free ranks to newcomers. A rank is free once the pod that had it has no processes.
pub(crate) fn fill(first: &Pod, members: &[&Arc<Pod>], newcomers: &[&Arc<Pod>]) -> Vec<Step> {
    if newcomers.is_empty() {
        return Vec::new();
    }
    let layout = Arc::new(first.layout().into_owned());
    let needs = Vec::from_iter(layout.needs());
    let mut holders = vec![None; needs.len()];
    for member in members {
        if let Some(holder) = member.annotations.rank.and_then(|rank| holders.get_mut(rank as usize)) {
            *holder = Some(*member);
        }
    }
    let (alike, unlike): (Vec<_>, Vec<_>) = newcomers
        .iter()
        .copied()
        .partition(|pod| difference(first, pod).is_none());
    let mut steps = Vec::from_iter(unlike.iter().filter_map(|pod| match comes_late(pod) {
        true => Some(Step::alone(pod)),
        false => Some(Step::Wait((*pod).clone(), difference(first, pod)?)),
    }));
    let suits = |rank: usize, pod: &Pod| match layout.kept_rank().is_some_and(|kept| kept as usize == rank) {
        true => comes_late(pod) && needs[rank].covers(&pod.request),
        false => !comes_late(pod) && needs[rank].is_that_of(&pod.request),
    };
    let first_index = |member: &&Arc<Pod>| member.index?.checked_sub(member.annotations.rank?);
    // One that came after a resize was numbered anew.
    let as_formed = members.iter().filter(|pod| pod.request.gang_size() == layout.size());
    let first_index = as_formed.filter_map(first_index).min().unwrap_or(0);
    let left_over = give_ranks(&mut holders, &alike, first_index, suits);
    let gang = first.title();
    for (pod, predecessor) in left_over {
        let why = match predecessor {
            Some((rank, holder)) => format!("pod {} still has rank {rank} of gang {gang}", holder.name),
            // The rank of a member that is on its way out is worth waiting for.
            None if pod.request.membership.is_elastic && members.iter().all(|member| member.is_active()) => {
                steps.push(Step::alone(pod));
                continue;
            }
            None if holders.contains(&None) => format!(
                "the job of gang {gang} has no free place for {}: ask for what the pod before did, or replace all of its pods",
                pod.request
            ),
            None => format!(
                "gang {gang} has its {} already, and this is one too many",
                count(layout.size(), "pod")
            ),
        };
        steps.push(Step::Wait(pod.clone(), Reason::new(ReasonCode::GangMismatch, why)));
    }
    let joining = holders
        .into_iter()
        .zip(0..)
        .filter_map(|(pod, rank)| Some((pod?, rank)));
    let joining = joining.filter(|(pod, _)| pod.annotations.gang_id.is_none());
    steps.extend(joining.map(|(pod, rank)| Step::assign(pod, first.job_key().unwrap_or_default(), rank, &layout)));
    steps
}

/// A pod gets its own number, counted from `first_index`, if it can, and else the lowest rank that `suits` it.
fn give_ranks<'a>(
    holders: &mut [Option<&'a Arc<Pod>>],
    pods: &[&'a Arc<Pod>],
    first_index: u32,
    suits: impl Fn(usize, &Pod) -> bool,
) -> Vec<LeftOver<'a>> {
    let (mut left_over, mut unnumbered) = (Vec::new(), Vec::new());
    for &pod in pods {
        let wanted = pod
            .index
            .and_then(|index| Some(index.checked_sub(first_index)? as usize))
            .filter(|rank| *rank < holders.len());
        match wanted.map(|rank| (rank, holders[rank])) {
            Some((rank, None)) if suits(rank, pod) => holders[rank] = Some(pod),
            Some((rank, Some(holder))) if is_predecessor(holder, pod) => {
                left_over.push((pod, Some((rank, &**holder))));
            }
            _ => unnumbered.push(pod),
        }
    }
    for pod in unnumbered {
        match (0..holders.len()).find(|rank| holders[*rank].is_none() && suits(*rank, pod)) {
            Some(rank) => holders[rank] = Some(pod),
            None => left_over.push((pod, None)),
        }
    }
    left_over
}

fn is_predecessor(holder: &Pod, pod: &Pod) -> bool {
    let group = |pod: &Pod| pod.origin.as_ref().is_some_and(|origin| origin.group.is_some());
    let is_same_numbering = holder.controller == pod.controller || (group(holder) && group(pod));
    // An operator that adds a pod numbers them anew, so an MPI worker can have the number of the launcher.
    let is_added = pod.request.gang_size() != holder.request.gang_size() && holder.is_active();
    holder.index == pod.index && is_same_numbering && !is_added
}
