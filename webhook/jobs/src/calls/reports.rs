//! Handles a shim's report. On its word a shim can have its own pod stopped or put in line, and no more.

use std::sync::Arc;

use anyhow::Context as _;
use common::api::StopReason;
use common::api::keys::annotation;
use common::api::protocol::{Report, WRONG_GPUS};
use common::k8s::Pod;
use common::slurm::Job;
use hyper::StatusCode;
use runtime::http::Rejection;
use runtime::k8s::EventType;
use serde_json::json;

use super::unavailable;
use crate::context::Context;
use crate::flags::OnSuspend;
use crate::status::StatusUpdate;
use crate::stop::{self, Action, Decision, Evidence, Stop};

pub async fn handle(context: &Arc<Context>, pod: &Pod, report: Report) -> Result<(), Rejection> {
    let why = match report {
        Report::Blind => {
            let news = "The job's keeper cannot see the pod's processes on this node, so it goes by heartbeats alone";
            context
                .events
                .publish(pod.reference(), EventType::Warning, "SlurmKeeperBlind", news);
            return Ok(());
        }
        Report::Stopping { job } | Report::Ending { job, .. } | Report::AgentLost { job, .. } => {
            return match stop::decide(pod, &Evidence::Report(&report), context.slurm.budget(), common::now()) {
                Decision::Take(action) => stop_and_then_ask(context, pod, action, job).await,
                Decision::Nothing | Decision::Wait => Ok(()),
            };
        }
        _ if !pod.is_active() => return Ok(()),
        Report::Agent { holds } => return note_agent(context, pod, holds).await,
        Report::WrongGpus { .. } => pod.annotations.granted.then(|| Stop::refused(WRONG_GPUS)),
        Report::Unseen { job } => unseen(context, pod, job).await.map_err(unavailable)?,
        Report::Deferred(_) if pod.annotations.job.is_some() || pod.request.user.is_some() => None,
        Report::Deferred(words) => return defer(context, pod, &words).await,
    };
    let why = why.ok_or_else(|| Rejection(StatusCode::CONFLICT, "Slurm does not bear that out".into()))?;
    stop::apply(context, pod, &Action::usual(pod, why))
        .await
        .map(drop)
        .map_err(unavailable)
}

/// The next job may be about to start, and `squeue` may be slow or dead.
async fn stop_and_then_ask(context: &Arc<Context>, pod: &Pod, action: Action, job: u32) -> Result<(), Rejection> {
    stop::apply_unannounced(context, pod, &action)
        .await
        .map_err(unavailable)?;
    let (context, pod) = (context.clone(), pod.clone());
    tokio::spawn(async move {
        let is_suspension = action.why.reason == StopReason::Suspended;
        let known = if pod.annotations.stopped.is_none() && (action.why.is_unexplained() || is_suspension) {
            // By now the pod may have cancelled a job that was suspended.
            let known = ended(&context, &pod, job).await;
            known.filter(|known| !is_suspension || known.reason == StopReason::Suspended)
        } else {
            None
        };
        if let Some(known) = &known
            && let Err(error) = stop::explain(&context, &pod, known).await
        {
            tracing::debug!(pod.namespace, pod.name, "Cannot write why the pod was stopped: {error}");
        }
        stop::announce(&context, &pod, &known.unwrap_or(action.why));
    });
    Ok(())
}

/// A false word can change how the pod is stopped, and not by when: the leader takes over from an agent that is late.
async fn note_agent(context: &Context, pod: &Pod, holds: bool) -> Result<(), Rejection> {
    if pod.annotations.granted && pod.annotations.agent != Some(holds) {
        let annotations = json!({ annotation::AGENT: holds.to_string() });
        let patched = pod.patch(&context.client, annotations, json!({})).await;
        patched.map_err(unavailable)?;
    }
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

async fn jobs_of(context: &Context, pod: &Pod) -> anyhow::Result<Vec<Job>> {
    let (slurm, user) = (&context.slurm, user_of(context, pod)?);
    let name = pod
        .job_name(&context.installation)
        .context("the pod's gang is not whole yet")?;
    let answers = slurm.site_pool()?.run(slurm.script().list_jobs(&user)).await?;
    let mut jobs = Job::parse_list(answers.get(&format!("jobs {user}")).map_err(anyhow::Error::msg)?);
    jobs.retain(|job| job.name == name);
    Ok(jobs)
}

/// How Slurm says that the job ended, if it does.
async fn ended(context: &Context, pod: &Pod, reported: u32) -> Option<Stop> {
    let (jobs, recorded) = (jobs_of(context, pod).await.ok()?, pod.annotations.job);
    let Some(job) = jobs.iter().find(|job| recorded.is_none_or(|id| id == job.id)) else {
        return Some(Stop::ended(StopReason::Gone, recorded.unwrap_or(reported)));
    };
    let stop_on_suspend = context.flags.on_suspend != OnSuspend::Keep;
    let ending = stop::ending(pod, job, pod.annotations.granted, stop_on_suspend)?;
    Some(Stop::after(job, ending))
}

async fn unseen(context: &Context, pod: &Pod, job: u32) -> anyhow::Result<Option<Stop>> {
    let (user, site_user) = (user_of(context, pod)?, context.slurm.logins.site_user());
    if pod.annotations.job.is_some() || user == site_user || !jobs_of(context, pod).await?.is_empty() {
        return Ok(None);
    }
    Ok(Some(Stop::hidden(job, &user, site_user)))
}
