//! Ends the jobs that no pod needs. It sees only jobs that carry this installation's mark.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use common::api::keys::annotation;
use common::k8s::Pod;
use common::slurm::keeper::RELEASE_SIGNAL;
use common::slurm::script::Script;
use common::slurm::{Job, JobPhase};
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use kube::{Api, ResourceExt};

use super::Reconciler;
use super::queue::Queue;
use runtime::metrics::METRICS;

#[derive(Debug, Clone, PartialEq)]
pub struct Orphan {
    pub job: Job,
    /// Its pod has another job.
    pub is_duplicate: bool,
    /// It may belong to a pod that the watch has yet to bring.
    pub is_in_doubt: bool,
}

pub fn orphans(pods: &[Arc<Pod>], queue: &Queue) -> Vec<Orphan> {
    let mut needed: HashMap<&str, Option<u32>> = HashMap::new();
    for pod in pods.iter().filter(|pod| pod.needs_its_job()) {
        if let Some(owner) = pod.job_key() {
            let recorded = needed.entry(owner).or_default();
            *recorded = recorded.or(pod.annotations.job);
        }
    }
    // A gang goes by the UID of its first member, and another member may yet need its job.
    let singles = pods.iter().filter(|pod| pod.request.gang.is_none());
    let singles = LazyCell::new(|| HashSet::<_>::from_iter(singles.map(|pod| &pod.uid)));
    let mut orphans = Vec::new();
    for jobs in queue.groups() {
        let Some(lowest) = jobs.first() else { continue };
        let kept = needed
            .get(lowest.name.owner.as_str())
            .map(|recorded| recorded.unwrap_or(lowest.id));
        let others = jobs.iter().filter(|job| !job.is_over() && Some(job.id) != kept);
        orphans.extend(others.map(|job| Orphan {
            job: job.clone(),
            is_duplicate: kept.is_some(),
            is_in_doubt: kept.is_none() && !singles.contains(&job.name.owner),
        }));
    }
    orphans
}

/// Reaps orphans of one user. `known` holds the UIDs of the pods that were considered.
pub async fn reap(reconciler: &Reconciler, mut orphans: Vec<Orphan>, known: HashSet<String>) -> anyhow::Result<()> {
    if orphans.iter().any(|orphan| orphan.is_in_doubt) {
        let claimed = owners_of_new_pods(reconciler, &known).await?;
        orphans.retain(|orphan| !orphan.is_in_doubt || !claimed.contains(&orphan.job.name.owner));
    }
    let Some(user) = orphans.first().map(|orphan| &orphan.job.user) else {
        return Ok(());
    };
    let script = orphans.iter().fold(reconciler.context.slurm.script(), end);
    reconciler.run_as(user, script).await?;
    for Orphan { job, .. } in &orphans {
        if reconciler.reaped.lock().insert(job.id, common::now()).is_none() {
            tracing::info!(job = job.id, name = %job.name, "Ending a job that no pod needs");
            METRICS.reaped_jobs.inc();
        }
    }
    Ok(())
}

/// A pod that the API server has forgotten can still have processes. `scancel` would give its devices away after
/// `KillWait`, so a running job is only told to end, which its keeper does once they are gone.
fn end(script: Script, Orphan { job, is_duplicate, .. }: &Orphan) -> Script {
    let id = job.id.to_string();
    if *is_duplicate || job.phase() != JobPhase::Running {
        return script.ask("end", ["scancel", &id]);
    }
    let signal = format!("--signal={RELEASE_SIGNAL}");
    let batch = (!job.nodes.contains(['[', ','])).then_some("--batch");
    // Without --ctld, a scancel that sends a signal loads the site's whole table of jobs.
    script.ask(
        "end",
        ["scancel", &signal, "--ctld"].into_iter().chain(batch).chain([&*id]),
    )
}

/// Asks the API server itself, since the watch may lag or be cut off.
async fn owners_of_new_pods(reconciler: &Reconciler, known: &HashSet<String>) -> kube::Result<HashSet<String>> {
    let api = Api::<core::Pod>::all(reconciler.context.client.clone());
    let (mut owners, mut page) = (HashSet::new(), ListParams::default().labels(Pod::SELECTOR).limit(250));
    loop {
        let list = api.list_metadata(&page).await?;
        for pod in &list.items {
            let uid = pod.uid().filter(|uid| !known.contains(uid));
            owners.extend(uid.map(|uid| pod.annotations().get(annotation::GANG_ID).cloned().unwrap_or(uid)));
        }
        match list.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => page = page.continue_token(&token),
            None => return Ok(owners),
        }
    }
}
