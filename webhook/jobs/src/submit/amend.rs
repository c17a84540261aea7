//! Changes a job that waits. It stays the same job, and so keeps its place.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context as _;
use common::Epoch;
use common::api::Edit;
use common::api::keys::annotation;
use common::k8s::Pod;
use common::slurm::{Job, sbatch};
use common::text::one_line;
use common::units::{duration, hostlist};
use runtime::k8s::EventType;
use serde_json::json;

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

/// The next few to change. Edits come first, since someone waits to see them.
pub fn due(checks: &Checks, mut candidates: Vec<Candidate>, now: Epoch) -> Vec<Candidate> {
    candidates.retain(|it| {
        let check = checks.by_job.get(it.job_key());
        check.is_none_or(|check| now >= check.amend_at && (it.edited().is_some() || now >= check.move_at))
    });
    candidates.sort_by_key(|it| (it.edited().is_none(), it.job.as_ref().map(|job| job.id)));
    candidates.truncate(JOBS_IN_A_ROW);
    candidates
}

pub async fn amend(reconciler: &Reconciler, candidates: Vec<Candidate>) {
    let searches = &mut Searches::default();
    for candidate in &candidates {
        let Some(job) = &candidate.job else { continue };
        let result = match candidate.edited() {
            Some((pod, edit)) => send_edit(reconciler, candidate, job, pod, &edit, searches).await,
            None => leave_partition(reconciler, candidate, job, searches).await,
        };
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

/// Sends a pod's edit to Slurm, and tells the pod what came of it.
async fn send_edit(
    reconciler: &Reconciler,
    candidate: &Candidate,
    job: &Job,
    pod: &Pod,
    edit: &Edit,
    searches: &mut Searches,
) -> anyhow::Result<()> {
    {
        // What Slurm said of the old request does not hold for the new one.
        let mut checks = reconciler.checks.lock();
        let check = checks.of(candidate);
        (check.tried, check.move_at) = Default::default();
    }
    let refusal = match settings_for(reconciler, candidate, job, edit, searches).await {
        Ok(settings) if settings.is_empty() => None,
        Ok(settings) => update(reconciler, job, &settings).await?,
        Err(why) => Some(format!("{why:#}")),
    };
    let asked = [
        edit.minutes.map(|minutes| format!("time {}", shown(minutes))),
        edit.partition.as_ref().map(|names| format!("partition {names}")),
    ];
    let asked = Vec::from_iter(asked.into_iter().flatten()).join(" and ");
    let warning = refusal.map(|words| one_line(&format!("Job {} did not take the edit to {asked}: {words}", job.id)));
    let sent = json!({ annotation::EDIT_SENT: edit.number.to_string(), annotation::WARNING: warning });
    reconciler.annotate(pod, sent).await?;
    let (kind, reason, news) = match warning {
        Some(warning) => (EventType::Warning, "SlurmEditRefused", warning),
        None => (
            EventType::Normal,
            "SlurmEdited",
            format!("Job {} now has {asked}", job.id),
        ),
    };
    reconciler.context.announce(pod, kind, reason, &news);
    Ok(())
}

/// As [`Job::limit`] has it.
fn shown(minutes: u32) -> String {
    duration::display(Duration::from_mins(minutes.into()))
}

/// What the job lacks of an edit, or why its pods could not run with that.
async fn settings_for(
    reconciler: &Reconciler,
    candidate: &Candidate,
    job: &Job,
    edit: &Edit,
    searches: &mut Searches,
) -> anyhow::Result<Vec<String>> {
    let minutes = edit.minutes.filter(|minutes| job.limit != Some(shown(*minutes)));
    let outgrows_partition = reconciler.context.slurm.cache.last().is_some_and(|snapshot| {
        let mut own = snapshot.info.partitions.iter().filter(|it| {
            job.partition
                .iter()
                .flat_map(|list| list.split(','))
                .any(|name| name == it.name)
        });
        own.any(|it| minutes.is_some_and(|minutes| u64::from(minutes) > it.most_minutes))
    });
    let partition = match &edit.partition {
        // A new pod with that time would have got another.
        None if outgrows_partition => fallback::next(reconciler, candidate, searches).await,
        named => named.clone(),
    };
    let mut settings = match partition.filter(|names| job.partition.as_ref() != Some(names)) {
        Some(names) => move_to(reconciler, candidate, &names, searches).await?,
        None => Vec::new(),
    };
    settings.extend(minutes.map(|minutes| format!("TimeLimit={minutes}")));
    Ok(settings)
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
        reconciler.checks.lock().of(candidate).move_at = common::now() + WITH_NONE_LEFT;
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
