//! Finds out why the site's login does not show a job that was submitted as another user.

use anyhow::ensure;
use common::slurm::Job;
use common::slurm::reply::Answers;
use common::slurm::sbatch::Submission;

use super::Candidate;
use crate::controllers::jobs::{Reconciler, Stop};

/// Tells whether any had been submitted before. Each such job is then either seen, or cancelled and its pods refused.
pub async fn refuse_any(
    reconciler: &Reconciler,
    user: &str,
    submissions: &[(&Candidate, Submission)],
) -> anyhow::Result<bool> {
    let was_submitted = |candidate: &Candidate| {
        let mut checks = reconciler.placement.lock();
        checks
            .by_owner
            .get_mut(candidate.owner())
            .is_some_and(|check| std::mem::take(&mut check.was_submitted))
    };
    let mut repeated: Vec<_> = submissions
        .iter()
        .filter(|(candidate, _)| was_submitted(candidate))
        .collect();
    if repeated.is_empty() {
        return Ok(false);
    }
    let slurm = &reconciler.context.slurm;
    let read = |answers: Answers| {
        answers
            .get(&format!("jobs {user}"))
            .map(Job::parse_list)
            .map_err(anyhow::Error::msg)
    };
    let seen_by_site = async || read(slurm.site_pool()?.run(slurm.script().list_jobs(user)).await?);
    let seen = seen_by_site().await?;
    repeated.retain(|(_, submission)| seen.iter().all(|job| job.name != submission.name));
    if repeated.is_empty() {
        return Ok(true);
    }
    let own = read(reconciler.ask_as(user, slurm.script().list_jobs(user)).await?)?;
    // A job can enter the queue between two looks, as after an `sbatch` that timed out, so the site's comes last.
    let seen = seen_by_site().await?;
    repeated.retain(|(_, submission)| seen.iter().all(|job| job.name != submission.name));
    let mut is_any_missing = false;
    for (candidate, submission) in repeated {
        let Some(job) = own.iter().find(|job| job.name == submission.name) else {
            is_any_missing = true;
            continue;
        };
        reconciler
            .run_as(
                user,
                slurm.script().ask("end", ["scancel", "--quiet", &job.id.to_string()]),
            )
            .await?;
        for pod in &candidate.members {
            reconciler
                .stop(pod, &Stop::hidden(job.id, user, slurm.logins.site_user()))
                .await?;
        }
    }
    ensure!(
        !is_any_missing,
        "the login of {user} makes no job: check its sbatch and its squeue"
    );
    Ok(true)
}
