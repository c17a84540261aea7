//! Finds out why the site's login does not show a job that was submitted as another user.

use anyhow::ensure;
use common::slurm::Job;
use common::slurm::reply::Answers;
use common::slurm::sbatch::Submission;

use super::due::Candidate;
use crate::Reconciler;
use crate::stop::Stop;

/// Looks for those jobs that the user's login has already reported as submitted or queued, and tells whether there were
/// any. One that only the user can see is cancelled, and its pods are refused. If no login sees any, that is an error.
pub async fn refuse_any(
    reconciler: &Reconciler,
    user: &str,
    submissions: &[(&Candidate, Submission)],
) -> anyhow::Result<bool> {
    let was_submitted = |candidate| std::mem::take(&mut reconciler.checks.lock().of(candidate).was_submitted);
    let mut repeated: Vec<_> = submissions
        .iter()
        .filter(|(candidate, _)| was_submitted(candidate))
        .collect();
    if repeated.is_empty() {
        return Ok(false);
    }
    let slurm = &reconciler.context.slurm;
    let read = |answers: Answers| {
        let list = answers.get(&format!("jobs {user}")).map_err(anyhow::Error::msg)?;
        anyhow::Ok(Job::parse_list(list))
    };
    let seen_by_site = async || read(slurm.site_pool()?.run(slurm.script().list_jobs(user)).await?);
    let seen = seen_by_site().await?;
    repeated.retain(|(_, submission)| seen.iter().all(|job| job.name != submission.name));
    if repeated.is_empty() {
        return Ok(true);
    }
    let own = read(reconciler.ask_as(user, slurm.script().list_jobs(user)).await?)?;
    // A job can enter the queue between two looks, as after an `sbatch` that timed out. So the site's login looks last.
    let seen = seen_by_site().await?;
    repeated.retain(|(_, submission)| seen.iter().all(|job| job.name != submission.name));
    let hidden: Vec<_> = repeated
        .iter()
        .filter_map(|(candidate, submission)| Some((candidate, own.iter().find(|job| job.name == submission.name)?)))
        .collect();
    // Fail only if nothing is refused: the error goes to every pod of the queue, and would replace a refusal's reason.
    ensure!(
        repeated.is_empty() || !hidden.is_empty(),
        "the login of {user} makes no job: check its sbatch and its squeue"
    );
    for (candidate, job) in hidden {
        reconciler
            .run_as(
                user,
                slurm.script().ask("end", ["scancel", "--quiet", &job.id.to_string()]),
            )
            .await?;
        for pod in &candidate.members {
            reconciler
                .stop(pod, Stop::hidden(job.id, user, slurm.logins.site_user()))
                .await?;
        }
    }
    Ok(true)
}
