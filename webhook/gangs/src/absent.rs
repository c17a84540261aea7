//! Keeps a gang from waiting for a member that nothing will make.
//!
//! A Job replaces a pod that failed, and never one that succeeded. The MPI operator replaces neither until it is deleted.

use std::collections::HashSet;
use std::sync::Arc;

use common::k8s::{Pod, PodState};

use crate::step::Step;

fn is_remade_if_deleted(pod: &Pod) -> bool {
    pod.life == PodState::Finished && pod.is_remade_if_deleted
}

/// It has succeeded, so its Job makes no other pod of its number.
pub(crate) fn is_done_for_good(pod: &Pod) -> bool {
    let has_succeeded = pod.annotations.stopped.is_none() && pod.outcome.is_some_and(|outcome| outcome.code == 0);
    has_succeeded && pod.index.is_some() && !is_remade_if_deleted(pod)
}

/// For a gang that lacks members. Until then the workers stay with their logs, so the launcher's Job decides on a restart.
pub(crate) fn make_way(finished: &[&Arc<Pod>]) -> Vec<Step> {
    let in_the_way = finished.iter().filter(|pod| is_remade_if_deleted(pod));
    in_the_way.map(|pod| Step::Delete((*pod).clone())).collect()
}

/// `finished` are the earlier pods of the gang's name and origin.
pub(crate) fn why_never_whole(waiting: &[&Arc<Pod>], finished: &[&Arc<Pod>], owner_has_ended: bool) -> Option<String> {
    let gang = waiting.first()?.title();
    if owner_has_ended {
        return Some(format!(
            "gang {gang} will never be whole, since the object that its pods were made for has ended"
        ));
    }
    let controllers: HashSet<_> = waiting.iter().filter_map(|pod| pod.controller.as_ref()).collect();
    let is_sibling = |pod: &&&Arc<Pod>| pod.controller.as_ref().is_some_and(|it| controllers.contains(it));
    let earlier: HashSet<_> = finished
        .iter()
        .filter(is_sibling)
        .filter_map(|pod| pod.job_key())
        .collect();
    let was_member = |pod: &Pod| pod.job_key().is_some_and(|id| earlier.contains(id));
    let done = finished.iter().find(|pod| was_member(pod) && is_done_for_good(pod))?;
    Some(format!(
        "gang {gang} will never be whole again, since its pod {} has succeeded and is not made anew: create the workload again",
        done.name
    ))
}
