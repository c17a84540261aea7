//! Keeps an MPIJob from waiting for a worker that we stopped, in a gang or not.
//!
//! The operator replaces a worker only once it is deleted, and fails the MPIJob only for its launcher or an evicted worker.

use std::collections::BTreeMap;
use std::sync::Arc;

use common::api::StopReason;
use common::k8s::{Pod, PodState};

use crate::Readings;
use crate::step::Step;

pub(crate) fn plan(pods: &[Arc<Pod>], owners: &Readings) -> Vec<Step> {
    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    for pod in pods {
        if let Some(owner) = pod.request.ends_with.as_ref().filter(|it| it.plural == "mpijobs") {
            by_owner.entry((&pod.namespace, &owner.name)).or_default().push(pod);
        }
    }
    let mut steps = Vec::new();
    for pods in by_owner.into_values() {
        // The operator owns the workers itself, and the launcher through a Job.
        let (workers, launchers): (Vec<_>, Vec<_>) = pods.into_iter().partition(|pod| pod.is_remade_if_deleted);
        for (worker, step) in workers.into_iter().filter_map(|it| Some((it, remedy(it, &launchers)?))) {
            steps.push(Step::ReadOwner(worker.clone()));
            // The workers of an MPIJob that has ended stay, with their logs.
            steps.extend(owners.of(worker).filter(|owner| !owner.has_ended).map(|_| step));
        }
    }
    steps
}

/// Nothing where a launcher fails with the worker, so that its `backoffLimit` decides.
fn remedy(worker: &Arc<Pod>, launchers: &[&Arc<Pod>]) -> Option<Step> {
    let reason: StopReason = worker.annotations.stopped.as_ref()?.parse().ok()?;
    let shares_its_job = launchers.iter().any(|it| it.job_key() == worker.job_key());
    if worker.life != PodState::Finished || worker.is_evicted || shares_its_job {
        None
    } else if reason.is_disruption() {
        Some(Step::Delete(worker.clone()))
    } else {
        // A new worker would be refused too.
        launchers.is_empty().then(|| Step::MarkEvicted(worker.clone()))
    }
}
