//! Writes a stop to the API server. Each step is safe to repeat.

use std::time::Duration;

use common::Epoch;
use common::api::Reason;
use common::api::keys::annotation;
use common::backoff::Backoff;
use common::budget::{Budget, seconds};
use common::clock::timestamp;
use common::k8s::Pod;
use k8s_openapi::api::core::v1 as core;
use kube::api::{DeleteParams, PartialObjectMeta, Patch, PatchParams, Preconditions};
use kube::core::PartialObjectMetaExt;
use runtime::k8s::EventType;
use runtime::metrics::METRICS;
use scopeguard::ScopeGuard;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::decide::{Action, Method};
use super::why::Stop;
use crate::context::Context;

const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

/// The pod as it was left, which is empty if it has gone.
type Written = kube::Result<PartialObjectMeta<core::Pod>>;

pub async fn apply(context: &Context, pod: &Pod, action: &Action) -> Written {
    let marked = apply_unannounced(context, pod, action).await?;
    announce(context, pod, &action.why);
    Ok(marked)
}

/// A tenant can make the API server refuse a patch, as by filling the annotations. It cannot do that to a deletion.
pub async fn apply_unannounced(context: &Context, pod: &Pod, action: &Action) -> Written {
    // A shim that hangs up on a slow API server drops this call. The pod may be marked by then, and no retry would
    // announce it.
    let if_dropped = scopeguard::guard((), |()| announce(context, pod, &action.why));
    let (began, mut backoff) = (Instant::now(), Backoff::up_to(LONGEST_BACKOFF));
    let patience = patience(pod, action.method, context.slurm.budget());
    let result = loop {
        match take_steps(context, pod, action).await {
            Err(error) if may_pass(&error) && began.elapsed() < patience => backoff.wait().await,
            Err(error) if !matches!(&error, kube::Error::Api(status) if status.is_not_found()) => {
                tracing::warn!(
                    pod.namespace,
                    pod.name,
                    "Deleting a pod that cannot be stopped otherwise: {error}"
                );
                let lost = began.elapsed().min(Budget::WEBHOOK_TIME).as_secs().cast_signed();
                let rest = (lost > 0).then(|| (pod.grace_seconds - lost).max(Budget::SHORTEST_GRACE));
                break delete(context, pod, action.grace.or(rest)).await;
            }
            result => break result,
        }
    };
    ScopeGuard::into_inner(if_dropped);
    result
}

/// For how long a failed write is tried again, before a deletion takes its place and the pod's logs.
fn patience(pod: &Pod, method: Method, budget: Budget) -> Duration {
    match method {
        Method::Delete => Duration::ZERO,
        Method::Deadline if pod.annotations.granted => budget.retry_time(pod.grace_seconds),
        // Slurm waits for no process that our write would stop.
        Method::Deadline | Method::MarkOnly | Method::Fail => seconds(budget.kill_wait).max(Budget::WEBHOOK_TIME),
    }
}

/// As opposed to a refusal, which the next try would get too.
fn may_pass(error: &kube::Error) -> bool {
    !matches!(error, kube::Error::Api(status) if status.code < 500 && ![408, 429].contains(&status.code))
}

async fn take_steps(context: &Context, pod: &Pod, action: &Action) -> Written {
    let (why, mut annotations) = (&action.why, json!({}));
    if pod.annotations.stopped.is_none() {
        // First, so that a Job's podFailurePolicy finds it on the failed pod.
        set_condition(context, pod, why).await?;
        annotations = mark(why);
        if let Some(ended_at) = action.ended_at {
            annotations[annotation::ENDED_AT] = json!(timestamp(ended_at));
        }
    }
    let spec = match action.method {
        Method::Deadline => json!({ "activeDeadlineSeconds": 1 }),
        _ => json!({}),
    };
    let marked = pod.patch(&context.client, annotations, spec).await?;
    match action.method {
        Method::Delete => _ = delete(context, pod, action.grace).await?,
        Method::Fail => {
            let (reason, message) = (why.reason.event_reason(), &why.detail.message);
            // `kubectl get` would go on showing this condition's reason, `SchedulingGated`.
            let unscheduled =
                json!({ "type": "PodScheduled", "status": "False", "reason": reason, "message": message });
            let status =
                json!({ "phase": "Failed", "reason": reason, "message": message, "conditions": [unscheduled] });
            set_status(context, pod, status).await?;
        }
        Method::Deadline | Method::MarkOnly => {}
    }
    Ok(marked)
}

/// Replaces the reason of a pod that was stopped before Slurm had told it.
pub async fn explain(context: &Context, pod: &Pod, why: &Stop) -> Written {
    set_condition(context, pod, why).await?;
    pod.patch(&context.client, mark(why), json!({})).await
}

/// To the log, as an Event and in the metric, unless the pod had its mark before.
pub fn announce(context: &Context, pod: &Pod, why: &Stop) {
    if pod.annotations.stopped.is_none() {
        let (reason, message) = (why.reason.event_reason(), &why.detail.message);
        tracing::info!(pod.namespace, pod.name, "Stopping a pod: {message}");
        context
            .events
            .publish(pod.reference(), EventType::Warning, &reason, message);
        METRICS.revocations.of(&why.reason.to_string()).inc();
    }
}

fn mark(why: &Stop) -> Value {
    let mut annotations = Value::from(Reason::patch(Some(&why.detail)));
    annotations[annotation::STOPPED] = why.reason.to_string().into();
    if let Some((id, state)) = &why.job {
        annotations[annotation::JOB_ID] = id.to_string().into();
        annotations[annotation::STATE] = state.as_ref().into();
    }
    annotations
}

async fn set_condition(context: &Context, pod: &Pod, why: &Stop) -> kube::Result<()> {
    if !why.reason.is_disruption() {
        return Ok(());
    }
    let condition = json!({
        "type": "DisruptionTarget", "status": "True", "reason": why.reason.event_reason(), "message": why.detail.message,
        "lastTransitionTime": timestamp(common::now()),
    });
    set_status(context, pod, json!({ "conditions": [condition] }))
        .await
        .map(drop)
}

pub async fn set_status(context: &Context, pod: &Pod, status: Value) -> kube::Result<impl kube::Resource> {
    let patch = Patch::Strategic(json!({ "metadata": { "uid": pod.uid }, "status": status }));
    let api = pod.api(&context.client);
    api.patch_status(&pod.name, &PatchParams::default(), &patch).await
}

pub async fn delete(context: &Context, pod: &Pod, grace: Option<Epoch>) -> Written {
    let options = DeleteParams {
        preconditions: Some(Preconditions {
            uid: Some(pod.uid.clone()),
            resource_version: None,
        }),
        grace_period_seconds: grace.and_then(|grace| grace.try_into().ok()),
        ..DeleteParams::default()
    };
    let left = pod.api(&context.client).delete_opt(&pod.name, &options).await?;
    let metadata = left.and_then(|left| left.left()).map(|pod| pod.metadata);
    Ok(metadata.unwrap_or_default().into_response_partial())
}
