//! Submits the jobs that no shim submits, and keeps gated pods' excluded nodes current while they wait.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Context as _;
use common::Epoch;
use common::api::{Reason, ReasonCode};
use common::k8s::{Pod, submission};
use common::slurm::reply::Answers;
use common::slurm::sbatch::{self, Nodes, Submission};
use common::units::hostlist;

use super::due::{Blocked, Candidate, Line};
use super::room::NoRoom;
use super::search::Searches;
use super::{hidden, memory};
use crate::status::StatusUpdate;
use crate::{Reconciler, Stop};
use runtime::slurm::owners::OwnerError;

/// One cordon changes every waiting job, and each change takes `slurmctld`'s write lock.
const BETWEEN_UPDATES: Duration = Duration::from_secs(1);
/// A look at a pod's volumes takes calls to the API server.
const BETWEEN_VOLUME_LOOKS: Duration = Duration::from_millis(100);
const PASS_OVER_SECONDS: Epoch = 60;
/// The oldest check of a user under which a job is submitted.
const JUST_NOW: Duration = Duration::from_secs(1);

pub async fn submit(reconciler: &Reconciler, lines: Vec<(Line, Vec<Candidate>)>) -> anyhow::Result<()> {
    for (line, candidates) in lines {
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
        submit_in_order(reconciler, &line, &submissions).await?;
        if let Some(behind) = pass_over(reconciler, &line, submissions.len()).and_then(|first| submissions.get(first..))
        {
            submit_in_order(reconciler, &line, behind).await?;
        }
    }
    Ok(())
}

/// What looks like a limit on the line may concern its first job alone. So now and then, a later one is tried too.
fn pass_over(reconciler: &Reconciler, line: &Line, length: usize) -> Option<usize> {
    let (mut checks, now) = (reconciler.placement.lock(), common::now());
    let blocked = checks
        .blocked
        .get_mut(line)
        .filter(|blocked| now >= blocked.since + PASS_OVER_SECONDS)?;
    let place = 1 + blocked.passed_over.checked_rem(length.checked_sub(1)?)?;
    (blocked.since, blocked.passed_over) = (now, blocked.passed_over + 1);
    Some(place)
}

fn set_back(reconciler: &Reconciler, candidate: &Candidate) {
    let mut checks = reconciler.placement.lock();
    checks
        .by_owner
        .entry(candidate.job_key().to_owned())
        .or_default()
        .failed_at = Some(common::now());
}

async fn describe(
    reconciler: &Reconciler,
    candidate: &Candidate,
    searches: &mut Searches,
) -> anyhow::Result<Submission> {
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
            let mut submission = submission::of(
                &pods,
                Some(placement.partition.clone()),
                Nodes::AnyBut(placement.excluded.clone()),
                &context.installation,
            );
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
    line: &Line,
    submissions: &[(&Candidate, Submission)],
) -> anyhow::Result<()> {
    let (slurm, mut before) = (
        &reconciler.context.slurm,
        reconciler.placement.lock().blocked.get(line).cloned(),
    );
    let unblock = || reconciler.placement.lock().blocked.remove(line);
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
    let mut has_failed = false;
    for (candidate, submission) in submissions {
        // The script has not tried the rest.
        if has_failed {
            break;
        }
        let answer = answers
            .as_ref()
            .map(|answers| answers.find(&format!("sbatch {}", submission.name)));
        has_failed = matches!(answer, Ok(Some(answer)) if answer.code != 0);
        let failure = match answer {
            Ok(Some(answer)) if let Some(words) = sbatch::refusal(answer) => {
                for pod in &candidate.members {
                    reconciler
                        .stop(pod, Stop::refused(format!("Slurm refused the job: {words}")))
                        .await?;
                }
                continue;
            }
            Ok(Some(answer)) if answer.code == 0 => {
                before = None;
                reconciler.submitted.notify_one();
                None
            }
            Ok(answer) => answer.and_then(|answer| answer.result().err()),
            Err(why) => Some(why.clone()),
        };
        let Some(failure) = failure else {
            if other_user.is_some() {
                let mut checks = reconciler.placement.lock();
                checks
                    .by_owner
                    .entry(candidate.job_key().to_owned())
                    .or_default()
                    .was_submitted = true;
            }
            continue;
        };
        let limit = sbatch::limit(&failure).map(str::to_owned);
        if limit.is_none() {
            set_back(reconciler, candidate);
        }
        let at = common::now();
        let (since, passed_over) = before
            .as_ref()
            .map_or((at, 0), |before| (before.since, before.passed_over));
        let blocked = Blocked {
            at,
            since,
            passed_over,
            limit,
        };
        reconciler.placement.lock().blocked.insert(line.clone(), blocked);
        tell(reconciler, candidate, &StatusUpdate::not_submitted(&failure)).await?;
    }
    Ok(())
}

/// All of a line's jobs have one user.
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
    for pod in candidate.members.iter().filter(|pod| update.differs_from(pod)) {
        update.publish(reconciler, pod).await?;
    }
    Ok(())
}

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

/// It returns after a few, so that the next batch is of jobs that still wait.
pub async fn update_exclusions(reconciler: &Reconciler, candidates: Vec<Candidate>) -> anyhow::Result<()> {
    const UPDATES_IN_A_ROW: usize = 10;
    let (mut updates, mut searches) = (0, Searches::default());
    for candidate in &candidates {
        let is_inherited = !reconciler.placement.lock().by_owner.contains_key(candidate.job_key());
        let found = searches.find(reconciler, candidate).await;
        if is_inherited && let Ok((placement, _)) = &found {
            resize(reconciler, candidate, &placement.partition).await;
        }
        let (Some(job), Ok((placement, true))) = (&candidate.job, found) else {
            match candidate
                .pods()
                .iter()
                .flat_map(|pod| &pod.gated)
                .any(|gated| !gated.claims.is_empty())
            {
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
