//! Ends the jobs that no pod needs. It sees only jobs that carry this installation's mark.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use common::keys::mark;
use common::slurm::script::Script;
use common::slurm::{Job, Phase};
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::Warden;
use super::queue::Queue;
use crate::cluster::Pod;
use crate::metrics::METRICS;

#[derive(Debug, Clone, PartialEq)]
pub struct Stray {
    pub job: Job,
    /// Its pod has another job. Any other stray may belong to a pod that the watch has yet to bring.
    pub is_duplicate: bool,
}

pub fn strays(pods: &[Arc<Pod>], queue: &Queue) -> Vec<Stray> {
    let mut needed: HashMap<&str, Option<u32>> = HashMap::new();
    for pod in pods.iter().filter(|pod| pod.needs_its_job()) {
        if let Some(owner) = pod.owner() {
            let recorded = needed.entry(owner).or_default();
            *recorded = recorded.or(pod.marks.job);
        }
    }
    let mut strays = Vec::new();
    for jobs in queue.groups() {
        let Some(lowest) = jobs.first() else { continue };
        let kept = needed.get(lowest.name.owner.as_str()).map(|recorded| recorded.unwrap_or(lowest.id));
        let others = jobs.iter().filter(|job| !job.is_over() && Some(job.id) != kept);
        strays.extend(others.map(|job| Stray { job: job.clone(), is_duplicate: kept.is_some() }));
    }
    strays
}

/// Reaps strays of one user. `known` holds the UIDs of the pods that were considered.
pub async fn reap(warden: &Warden, mut strays: Vec<Stray>, known: HashSet<String>) -> anyhow::Result<()> {
    let claimed = owners_of_new_pods(warden, &known).await?;
    strays.retain(|stray| stray.is_duplicate || !claimed.contains(&stray.job.name.owner));
    let Some(user) = strays.first().map(|stray| &stray.job.user) else { return Ok(()) };
    warden.run_as(user, strays.iter().fold(warden.context.slurm.script(), end)).await?;
    for Stray { job, .. } in &strays {
        if warden.reaped.lock().insert(job.id, common::now()).is_none() {
            tracing::info!(job = job.id, name = %job.name, "Ending a job that no pod needs");
            METRICS.reaped_jobs.inc();
        }
    }
    Ok(())
}

/// A pod that the API server has forgotten can still have processes. `scancel` would give its devices away after
/// `KillWait`, so a running job is only told to end, which its keeper does once they are gone.
fn end(script: Script, Stray { job, is_duplicate }: &Stray) -> Script {
    let id = job.id.to_string();
    match job.phase() {
        _ if *is_duplicate => script.ask("end", ["scancel", &id]),
        Phase::Running if job.nodes.contains(['[', ',']) => script.ask("end", ["scancel", "--signal=USR1", &id]),
        Phase::Running => script.ask("end", ["scancel", "--signal=USR1", "--batch", &id]),
        _ => script.ask("end", ["scancel", &id]),
    }
}

/// Asks the API server itself, since the watch may lag or be cut off.
async fn owners_of_new_pods(warden: &Warden, known: &HashSet<String>) -> kube::Result<HashSet<String>> {
    let api = Api::<core::Pod>::all(warden.context.client.clone());
    let (mut owners, mut page) = (HashSet::new(), ListParams::default().labels(Pod::SELECTOR).limit(250));
    loop {
        let list = api.list_metadata(&page).await?;
        for pod in &list.items {
            let uid = pod.uid().filter(|uid| !known.contains(uid));
            owners.extend(uid.map(|uid| pod.annotations().get(mark::GANG_ID).cloned().unwrap_or(uid)));
        }
        match list.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => return Ok(owners),
        }
    }
}
