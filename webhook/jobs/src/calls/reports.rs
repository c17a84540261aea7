//! Handles a shim's report. On its word a shim can have its own pod stopped or put in line, and no more.

use std::sync::Arc;

use anyhow::Context as _;
use common::api::StopReason;
use common::api::protocol::{Report, WRONG_GPUS};
use common::k8s::{Pod, PodState};
use common::slurm::{Job, sbatch};
use hyper::StatusCode;
use serde_json::json;

use super::{credentials, unavailable};
use crate::context::Context;
use crate::flags::OnSuspend;
use crate::status::StatusUpdate;
use crate::{Stop, agent_stop};
use runtime::http::Rejection;
use runtime::k8s::EventType;

pub async fn handle(context: &Arc<Context>, pod: &Pod, report: Report) -> Result<(), Rejection> {
    let stop = match report {
        Report::Blind => {
            let news = "The job's keeper cannot see the pod's processes on this node, so it goes by heartbeats alone";
            context
                .events
                .publish(pod.reference(), EventType::Warning, "SlurmKeeperBlind", news);
            return Ok(());
        }
        _ if pod.life == PodState::Finished => return Ok(()),
        // Even if the app has exited since: it did so on the agent's SIGTERM.
        Report::Stopping { job } if pod.annotations.stopped.is_none() => {
            let job = pod.annotations.job.unwrap_or(job);
            return stop_and_then_ask(context, pod, job, Stop::ended(StopReason::Ended, job).left_to_agent()).await;
        }
        Report::Stopping { .. } => return Ok(()),
        Report::Ending { .. } if let Some(rest) = Stop::unfinished(pod) => Some(rest),
        Report::AgentLost { seconds, .. } if let Some(rest) = Stop::unfinished(pod) => {
            Some(resume(context, pod, rest, seconds))
        }
        _ if !pod.is_active() => return Ok(()),
        Report::AgentLost { job, seconds } => {
            let job = pod.annotations.job.unwrap_or(job);
            let stop = resume(context, pod, Stop::ended(StopReason::Ended, job), seconds);
            return stop_and_then_ask(context, pod, job, stop).await;
        }
        Report::Ending { job, reason } => {
            let job = pod.annotations.job.unwrap_or(job);
            // Any other reason could leave the pod running.
            match reason
                .and_then(|reason| reason.parse().ok())
                .filter(|reason: &StopReason| reason.is_slurms())
            {
                Some(reason) => Some(Stop::ended(reason, job)),
                None => return stop_and_then_ask(context, pod, job, Stop::ended(StopReason::Ended, job)).await,
            }
        }
        Report::WrongGpus { .. } => pod.annotations.granted.then(|| Stop::refused(WRONG_GPUS.to_owned())),
        Report::Ended { job } => ended(context, pod, job, true).await.map_err(unavailable)?,
        Report::Unseen { job } => unseen(context, pod, job).await.map_err(unavailable)?,
        Report::Refused(_) | Report::Deferred(_) if pod.annotations.job.is_some() || pod.request.user.is_some() => None,
        Report::Refused(_) => refused(context, pod).await?,
        Report::Deferred(words) => return defer(context, pod, &words).await,
    };
    let stop = stop.ok_or_else(|| Rejection(StatusCode::CONFLICT, "Slurm does not bear that out".into()))?;
    stop.apply(context, pod).await.map(drop).map_err(unavailable)
}

fn resume(context: &Context, pod: &Pod, stop: Stop, seconds: u32) -> Stop {
    agent_stop::resume(stop, pod, seconds.into(), context.slurm.kill_wait_seconds())
}

/// The next job may be about to start, and `squeue` may be slow or dead.
async fn stop_and_then_ask(context: &Arc<Context>, pod: &Pod, job: u32, stop: Stop) -> Result<(), Rejection> {
    stop.apply_unannounced(context, pod).await.map_err(unavailable)?;
    let (context, pod) = (context.clone(), pod.clone());
    tokio::spawn(async move {
        let known = ended(&context, &pod, job, false).await.ok().flatten();
        if let Some(known) = &known
            && let Err(error) = known.explain(&context, &pod).await
        {
            tracing::debug!(pod.namespace, pod.name, "Cannot write why the pod was stopped: {error}");
        }
        known.unwrap_or(stop).announce(&context, &pod);
    });
    Ok(())
}

/// The leader submits for each pod that has a reason and no job.
async fn defer(context: &Context, pod: &Pod, words: &str) -> Result<(), Rejection> {
    let update = StatusUpdate::not_submitted(words);
    pod.patch(&context.client, update.annotations().into(), json!({}))
        .await
        .map_err(unavailable)?;
    let reason = update.reason.map(|it| it.message).unwrap_or_default();
    context
        .events
        .publish(pod.reference(), EventType::Normal, "SlurmWaiting", &reason);
    Ok(())
}

fn user_of(context: &Context, pod: &Pod) -> anyhow::Result<String> {
    let own = || context.slurm.logins.of(&pod.namespace).map(|own| own.user);
    pod.slurm_user().cloned().map_or_else(own, Ok)
}

async fn jobs_of(context: &Context, pod: &Pod, is_urgent: bool) -> anyhow::Result<Vec<Job>> {
    let (slurm, user) = (&context.slurm, user_of(context, pod)?);
    let name = pod
        .job_name(&context.installation)
        .context("the pod's gang is not whole yet")?;
    let (pool, script) = (slurm.site_pool()?, slurm.script().list_jobs(&user));
    let answers = if is_urgent {
        pool.run_urgent(script).await?
    } else {
        pool.run(script).await?
    };
    let mut jobs = Job::parse_list(answers.get(&format!("jobs {user}")).map_err(anyhow::Error::msg)?);
    jobs.retain(|job| job.name == name);
    Ok(jobs)
}

async fn ended(context: &Context, pod: &Pod, reported: u32, is_urgent: bool) -> anyhow::Result<Option<Stop>> {
    let jobs = jobs_of(context, pod, is_urgent).await?;
    let stop_on_suspend = context.flags.on_suspend == OnSuspend::Stop;
    Ok(
        match jobs
            .iter()
            .find(|job| pod.annotations.job.is_none_or(|id| id == job.id))
        {
            Some(job) => job
                .ending(pod.annotations.granted, stop_on_suspend)
                .map(|ending| Stop::after(job, ending)),
            None => Some(Stop::ended(StopReason::Gone, pod.annotations.job.unwrap_or(reported))),
        },
    )
}

async fn unseen(context: &Context, pod: &Pod, job: u32) -> anyhow::Result<Option<Stop>> {
    let (user, site_user) = (user_of(context, pod)?, context.slurm.logins.site_user());
    if pod.annotations.job.is_some() || user == site_user || !jobs_of(context, pod, false).await?.is_empty() {
        return Ok(None);
    }
    Ok(Some(Stop::hidden(job, &user, site_user)))
}

async fn refused(context: &Context, pod: &Pod) -> Result<Option<Stop>, Rejection> {
    if !jobs_of(context, pod, false).await.map_err(unavailable)?.is_empty() {
        return Ok(None);
    }
    let Some((_, submission)) = credentials::locate(context, pod).await? else {
        return Ok(None);
    };
    let slurm = &context.slurm;
    let pool = slurm.pool(&slurm.logins.of(&pod.namespace).map_err(unavailable)?);
    let answers = pool
        .run(slurm.script().try_out(&submission))
        .await
        .map_err(unavailable)?;
    Ok(answers
        .find("trial")
        .and_then(sbatch::refusal)
        .map(|words| Stop::refused_by_slurm(&words)))
}
