//! Keeps the excluded nodes of gated pods' jobs current while they wait.

use std::time::Duration;

use common::units::hostlist;

use super::due::Candidate;
use super::memory;
use super::search::Searches;
use crate::Reconciler;

/// One cordon changes every waiting job, and each change takes `slurmctld`'s write lock.
const BETWEEN_UPDATES: Duration = Duration::from_secs(1);
/// A look at a pod's volumes takes calls to the API server.
const BETWEEN_VOLUME_LOOKS: Duration = Duration::from_millis(100);

/// An earlier leader may have queued a partly sized gang with Slurm's default alone.
async fn resize(reconciler: &Reconciler, candidate: &Candidate, partition: &str) {
    let first = candidate.members.first().filter(|pod| pod.layout().is_partly_sized());
    let (Some(first), Some(job), Some(snapshot)) = (first, &candidate.job, reconciler.context.slurm.cache.last())
    else {
        return;
    };
    let mut request = first.job_request();
    request.partition = Some(partition.to_owned());
    if let Some(mib) = memory::for_job(&first.layout(), &request, &snapshot.info)
        && let Err(error) = reconciler.update_job(job, &format!("MinMemoryNode={mib}")).await
    {
        tracing::warn!(
            job = job.id,
            "Cannot give a gang's job the memory of its members: {error:#}"
        );
    }
}

/// Returns after a few updates, so that the next plan can drop the jobs that have started meanwhile.
pub async fn update_exclusions(reconciler: &Reconciler, candidates: Vec<Candidate>) -> anyhow::Result<()> {
    const UPDATES_IN_A_ROW: usize = 10;
    let (mut updates, mut searches) = (0, Searches::default());
    for candidate in &candidates {
        let is_inherited = !reconciler.checks.lock().by_job.contains_key(candidate.job_key());
        let found = searches.find(reconciler, &candidate.as_queued()).await;
        if is_inherited && let Ok((placement, _)) = &found {
            resize(reconciler, candidate, &placement.partition).await;
        }
        let (Some(job), Ok((placement, true))) = (&candidate.job, found) else {
            let mut gated = candidate.members.iter().flat_map(|pod| &pod.gated);
            match gated.any(|gated| !gated.claims.is_empty()) {
                true => tokio::time::sleep(BETWEEN_VOLUME_LOOKS).await,
                false => tokio::task::yield_now().await,
            }
            continue;
        };
        let setting = format!("ExcNodeList={}", hostlist::compress(&placement.excluded));
        if let Err(error) = reconciler.update_job(job, &setting).await {
            tracing::warn!(job = job.id, "Cannot change a job's excluded nodes: {error:#}");
        }
        tokio::time::sleep(BETWEEN_UPDATES).await;
        updates += 1;
        if updates == UPDATES_IN_A_ROW {
            break;
        }
    }
    Ok(())
}
