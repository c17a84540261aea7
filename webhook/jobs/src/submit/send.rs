//! Submits the jobs that are due, and acts on each one's outcome.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context as _;
use common::Epoch;
use common::api::{Reason, ReasonCode};
use common::k8s::{Pod, submission};
use common::slurm::reply::Answers;
use common::slurm::sbatch::{self, Nodes, Submission, SubmitOutcome};

use super::due::{Blocked, Candidate, SubmitQueue};
use super::room::NoRoom;
use super::search::Searches;
use super::{fallback, hidden, memory};
use crate::Reconciler;
use crate::status::StatusUpdate;
use crate::stop::Stop;
use runtime::slurm::owners::OwnerError;

/// How often a blocked queue tries a job behind its first.
const TRY_LATER_JOB_SECONDS: Epoch = 60;
/// A user is checked again before a submission, unless the last check is this recent.
const JUST_NOW: Duration = Duration::from_secs(1);

pub async fn submit(reconciler: &Reconciler, queues: Vec<(SubmitQueue, Vec<Candidate>)>) -> anyhow::Result<()> {
    for (queue, candidates) in queues {
        let (mut submissions, mut searches) = (Vec::new(), Searches::default());
        for candidate in &candidates {
            match describe(reconciler, candidate, &mut searches).await {
                Ok(submission) => submissions.push((candidate, submission)),
                Err(why) => {
                    set_back(reconciler, candidate);
                    let why = match why.is::<NoRoom>() {
                        true => NoRoom.into(),
                        false => Reason::new(ReasonCode::NoPlacement, format!("{why:#}")),
                    };
                    tell(reconciler, candidate, &StatusUpdate::waiting(why)).await?;
                }
            }
        }
        submit_in_order(reconciler, &queue, &submissions).await?;
        if let Some(behind) =
            try_later_job(reconciler, &queue, submissions.len()).and_then(|first| submissions.get(first..))
        {
            submit_in_order(reconciler, &queue, behind).await?;
        }
    }
    Ok(())
}

/// The place of a later job to try now, if any. What looks like a limit on the queue may concern its first job alone.
fn try_later_job(reconciler: &Reconciler, queue: &SubmitQueue, length: usize) -> Option<usize> {
    let (mut checks, now) = (reconciler.checks.lock(), common::now());
    let blocked = checks
        .blocked
        .get_mut(queue)
        .filter(|blocked| now >= blocked.since + TRY_LATER_JOB_SECONDS)?;
    let place = 1 + blocked.later_tries.checked_rem(length.checked_sub(1)?)?;
    (blocked.since, blocked.later_tries) = (now, blocked.later_tries + 1);
    Some(place)
}

/// Puts a job that failed for a reason of its own behind the rest of its queue.
fn set_back(reconciler: &Reconciler, candidate: &Candidate) {
    reconciler.checks.lock().of(candidate).failed_at = Some(common::now());
}

async fn describe(
    reconciler: &Reconciler,
    candidate: &Candidate,
    searches: &mut Searches,
) -> anyhow::Result<Submission> {
    let partition = fallback::for_submission(reconciler, candidate, searches).await;
    let moved = partition.map(|partition| candidate.in_partition(&partition));
    let candidate = moved.as_ref().unwrap_or(candidate);
    let (context, pods) = (&*reconciler.context, candidate.pods());
    let submission = match pods.first().and_then(|pod| Some((pod, pod.node.as_deref()?))) {
        Some((pod, node)) => {
            let snapshot = context.slurm.cache.last().context("Slurm's nodes are not known yet")?;
            let nodes = context.nodes.filled().await;
            let node = nodes.get(node).and_then(|node| node.in_slurm(&snapshot.info));
            let node = node.context("Slurm does not know the pod's node")?;
            submission::on_node(pod, node, &snapshot.info, &context.installation)
        }
        None => {
            let (placement, _) = searches.find(reconciler, candidate).await?;
            anyhow::ensure!(placement.has_room, NoRoom);
            let snapshot = context.slurm.cache.last().context("Slurm's nodes are not known yet")?;
            let (partition, nodes) = (placement.partition.clone(), Nodes::AnyBut(placement.excluded.clone()));
            let mut submission = submission::of(&pods, Some(partition), nodes, &context.installation);
            if let (Some(Submission { request, .. }), Some(first)) = (&mut submission, pods.first()) {
                request.memory_mib = memory::for_job(&first.layout(), request, &snapshot.info);
            }
            submission
        }
    };
    submission.context("the gang is not whole")
}

/// Stops at the first job that Slurm does not take.
async fn submit_in_order(
    reconciler: &Reconciler,
    queue: &SubmitQueue,
    submissions: &[(&Candidate, Submission)],
) -> anyhow::Result<()> {
    let slurm = &reconciler.context.slurm;
    let mut before = reconciler.checks.lock().blocked.get(queue).cloned();
    let unblock = || reconciler.checks.lock().blocked.remove(queue);
    let Some(first) = submissions.first().and_then(|(candidate, _)| candidate.members.first()) else {
        unblock();
        return Ok(());
    };
    let user = match &first.request.user {
        Some(user) => Ok(user.clone()),
        None => slurm.logins.of(&first.namespace).map(|login| login.user),
    };
    let other_user = user.ok().filter(|user| user != slurm.logins.site_user());
    let answers = async {
        if let Some(user) = &other_user
            && hidden::refuse_any(reconciler, user, submissions).await?
        {
            return Ok(None);
        }
        send(reconciler, first, submissions).await.map(Some)
    };
    let answers = match answers.await {
        Ok(Some(answers)) => Ok(answers),
        Ok(None) => return Ok(()),
        Err(error @ OwnerError::Forbidden(..)) => {
            for pod in submissions.iter().flat_map(|(candidate, _)| &candidate.members) {
                reconciler.stop(pod, Stop::refused(error.to_string())).await?;
            }
            return Ok(());
        }
        Err(error) => Err(error.to_string()),
    };
    unblock();
    for (candidate, submission) in submissions {
        let outcome = match &answers {
            Ok(answers) => SubmitOutcome::read(answers, &submission.name),
            Err(why) => SubmitOutcome::Failed(why.clone()),
        };
        let partition = submission.request.partition.as_deref().unwrap_or_default();
        let failure = match outcome {
            SubmitOutcome::Submitted | SubmitOutcome::AlreadyQueued => {
                reconciler.checks.lock().of(candidate).was_submitted = other_user.is_some();
                if outcome == SubmitOutcome::Submitted {
                    fallback::taken(reconciler, candidate, partition);
                    before = None;
                    reconciler.submitted.notify_one();
                }
                continue;
            }
            SubmitOutcome::Refused(words) => {
                after_a_refusal(reconciler, candidate, partition, &words).await?;
                continue;
            }
            SubmitOutcome::NotTried => continue,
            // The leader polls the site's queue itself, and tells the pods if that fails too.
            SubmitOutcome::QueueUnreadable(_) if other_user.is_none() => continue,
            SubmitOutcome::QueueUnreadable(why) | SubmitOutcome::Failed(why) => why,
        };
        let limit = sbatch::limit(&failure).map(str::to_owned);
        if limit.is_none() {
            set_back(reconciler, candidate);
        }
        let at = common::now();
        let (since, later_tries) = before
            .as_ref()
            .map_or((at, 0), |before| (before.since, before.later_tries));
        let blocked = Blocked {
            at,
            since,
            later_tries,
            limit,
        };
        reconciler.checks.lock().blocked.insert(queue.clone(), blocked);
        tell(reconciler, candidate, &StatusUpdate::not_submitted(&failure)).await?;
    }
    Ok(())
}

/// The next partition waits for the next round, as the jobs behind do. So a queue has one refusal a round at most.
async fn after_a_refusal(
    reconciler: &Reconciler,
    candidate: &Candidate,
    partition: &str,
    words: &str,
) -> anyhow::Result<()> {
    let verdict = {
        let mut checks = reconciler.checks.lock();
        let tried = &mut checks.of(candidate).tried;
        if candidate.names_a_partition() {
            *tried = Default::default();
        }
        tried.refused(partition, words);
        tried.verdict().unwrap_or_default()
    };
    if let Some(next) = fallback::next(reconciler, candidate, &mut Searches::default()).await {
        let why = format!("partition {next} is tried next, since {partition} does not take the job: {words}");
        let update = StatusUpdate::waiting(Reason::new(ReasonCode::NotSubmitted, why));
        return tell(reconciler, candidate, &update).await;
    }
    for pod in &candidate.members {
        reconciler.stop(pod, Stop::refused(&verdict)).await?;
    }
    Ok(())
}

/// All of a queue's jobs have one user.
async fn send(
    reconciler: &Reconciler,
    first: &Pod,
    submissions: &[(&Candidate, Submission)],
) -> Result<Answers, OwnerError> {
    let slurm = &reconciler.context.slurm;
    let script = slurm.script().with_comments(slurm.stores_comments()).submit_in_order(
        &slurm.site,
        reconciler.context.flags.first_lease_seconds(slurm.site.lease_seconds),
        submissions.iter().map(|(_, submission)| submission),
    );
    let Some(user) = &first.request.user else {
        return Ok(slurm.pool(&slurm.logins.of(&first.namespace)?).run(script).await?);
    };
    let pods = submissions.iter().flat_map(|(candidate, _)| &candidate.members);
    for namespace in BTreeSet::from_iter(pods.map(|pod| &pod.namespace)) {
        slurm.verify_owner(namespace, user, JUST_NOW).await?;
    }
    slurm.owners.run(user, script, Duration::ZERO).await
}

async fn tell(reconciler: &Reconciler, candidate: &Candidate, update: &StatusUpdate) -> anyhow::Result<()> {
    for pod in &candidate.members {
        reconciler.publish_if_new(pod, update).await?;
    }
    Ok(())
}
