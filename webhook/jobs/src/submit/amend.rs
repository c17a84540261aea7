//! Changes a job that waits. It stays the same job, and so keeps its place.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context as _;
use common::Epoch;
use common::slurm::{Job, sbatch};
use common::units::hostlist;
use runtime::k8s::EventType;

use super::due::{Candidate, Checks};
use super::fallback;
use super::search::Searches;
use crate::Reconciler;

/// Each change takes `slurmctld`'s write lock.
const BETWEEN_UPDATES: Duration = Duration::from_secs(1);
const JOBS_IN_A_ROW: usize = 5;
const AFTER_A_FAILURE: Epoch = 30;
/// The site may add a partition. The look does not ask Slurm.
const WITH_NONE_LEFT: Epoch = 120;

/// The next few to change.
pub fn due(checks: &Checks, mut candidates: Vec<Candidate>, now: Epoch) -> Vec<Candidate> {
    let is_paused = |it: &Candidate| {
        checks
            .by_job
            .get(it.job_key())
            .is_some_and(|check| now < check.amend_at)
    };
    candidates.retain(|it| !is_paused(it));
    candidates.sort_by_key(|it| it.job.as_ref().map(|job| job.id));
    candidates.truncate(JOBS_IN_A_ROW);
    candidates
}

pub async fn amend(reconciler: &Reconciler, candidates: Vec<Candidate>) {
    let searches = &mut Searches::default();
    for candidate in &candidates {
        let Some(job) = &candidate.job else { continue };
        let result = leave_partition(reconciler, candidate, job, searches).await;
        let mut checks = reconciler.checks.lock();
        let check = checks.of(candidate);
        // The searches were for other partitions than the job may be in now, so have its exclusions checked again.
        check.nodes = 0;
        if let Err(error) = result {
            tracing::warn!(job = job.id, "Cannot change a job that waits: {error:#}");
            check.amend_at = common::now() + AFTER_A_FAILURE;
        }
    }
}

/// Moves a job that will never start in the partition that we chose.
async fn leave_partition(
    reconciler: &Reconciler,
    candidate: &Candidate,
    job: &Job,
    searches: &mut Searches,
) -> anyhow::Result<()> {
    let from = job.partition.as_deref().context("squeue does not tell its partition")?;
    let reason = job.reason.as_deref().unwrap_or_default();
    reconciler.checks.lock().of(candidate).tried.stuck(from, reason);
    let next = fallback::next(reconciler, candidate, searches).await;
    let last_resort = || {
        reconciler
            .checks
            .lock()
            .of(candidate)
            .tried
            .last_resort()
            .map(str::to_owned)
    };
    let Some(to) = next.or_else(last_resort).filter(|to| to != from) else {
        reconciler.checks.lock().of(candidate).amend_at = common::now() + WITH_NONE_LEFT;
        return Ok(());
    };
    let refusal = match move_to(reconciler, candidate, &to, searches).await {
        Ok(settings) => update(reconciler, job, &settings).await?,
        Err(why) => Some(format!("{why:#}")),
    };
    if let Some(words) = refusal {
        reconciler.checks.lock().of(candidate).tried.refused(&to, &words);
        return Ok(());
    }
    let news = format!(
        "Job {} cannot start in partition {from} ({reason}), and now waits in {to}",
        job.id
    );
    for pod in &candidate.members {
        reconciler.context.announce(pod, EventType::Normal, "SlurmJob", &news);
    }
    Ok(())
}

/// The settings that move the job, or why its pods could not run there.
async fn move_to(
    reconciler: &Reconciler,
    candidate: &Candidate,
    partition: &str,
    searches: &mut Searches,
) -> anyhow::Result<Vec<String>> {
    let mut settings = vec![format!("Partition={partition}")];
    if candidate.node().is_none() {
        // Slurm can take the exclusions and then refuse the partition, so they must hold for the old one too.
        let old = searches.find(reconciler, &candidate.as_queued()).await.ok();
        let new = searches.find(reconciler, &candidate.in_partition(partition)).await?;
        let excluded = BTreeSet::from_iter(old.iter().chain([&new]).flat_map(|(placement, _)| &placement.excluded));
        settings.push(format!("ExcNodeList={}", hostlist::compress(&Vec::from_iter(excluded))));
    }
    Ok(settings)
}

/// Slurm's words, if it refuses. An error means that it could not be asked.
async fn update(reconciler: &Reconciler, job: &Job, settings: &[String]) -> anyhow::Result<Option<String>> {
    let command = ["scontrol".to_owned(), "update".to_owned(), format!("JobId={}", job.id)];
    let script = reconciler
        .context
        .slurm
        .script()
        .ask("update", command.iter().chain(settings));
    let answers = reconciler.ask_as(&job.user, script).await;
    tokio::time::sleep(BETWEEN_UPDATES).await;
    match answers?
        .find("update")
        .context("the login host gave no answer")?
        .result()
    {
        Ok(_) => Ok(None),
        Err(words) if sbatch::is_outage(&words) => Err(anyhow::Error::msg(words)),
        Err(words) => Ok(Some(words)),
    }
}
