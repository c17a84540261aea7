//! Stops a pod that can no longer have a job.

use std::time::Duration;

use common::Epoch;
use common::api::keys::annotation;
use common::api::{REACTION_SECONDS, Reason, ReasonCode, StopReason};
use common::backoff::Backoff;
use common::k8s::Pod;
use common::slurm::{Job, JobState};
use common::text::one_line;
use k8s_openapi::api::core::v1 as core;
use kube::api::{DeleteParams, PartialObjectMeta, Patch, PatchParams, Preconditions};
use kube::core::PartialObjectMetaExt;
use scopeguard::ScopeGuard;
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::context::Context;
use runtime::k8s::EventType;
use runtime::metrics::METRICS;

pub(super) const URGENT_GRACE_SECONDS: u32 = 3;
/// Of [`REACTION_SECONDS`], what may go to writing a stop again.
const RETRY_TIME: Duration = Duration::from_secs(3);
const LONGEST_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stop {
    pub reason: StopReason,
    pub message: String,
    code: ReasonCode,
    /// The job's id and state, where they may not be on the pod yet.
    job: Option<(u32, JobState)>,
    urgent: bool,
    left_to_agent: bool,
    /// For a deletion, in place of the pod's own.
    grace_seconds: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// `activeDeadlineSeconds`: the kubelet stops the containers, and their logs stay.
    Deadline,
    Delete,
    /// No kubelet has the pod, so we fail it ourselves.
    Fail,
    /// It stays in Init with its reason for a while. Its controller would replace it with a pod that fares no better.
    Park,
}

impl Stop {
    pub(super) fn new(reason: StopReason, message: String) -> Self {
        Self {
            reason,
            message: one_line(&message),
            code: ReasonCode::Stopped,
            job: None,
            urgent: false,
            left_to_agent: false,
            grace_seconds: None,
        }
    }

    pub fn ended(reason: StopReason, job: u32) -> Self {
        Self::new(reason, reason.describe(job))
    }

    /// For a job that Slurm shows as over.
    pub(crate) fn after(job: &Job, ending: StopReason) -> Self {
        Self::new(ending, job.failure().unwrap_or_else(|| ending.describe(job.id))).of(job)
    }

    pub fn of(self, job: &Job) -> Self {
        Self {
            job: Some((job.id, job.state.clone())),
            ..self
        }
    }

    /// Too little of `KillWait` is left for the pod's own grace period, and only a deletion can set another.
    pub fn urgent(self) -> Self {
        Self { urgent: true, ..self }
    }

    /// The node's agent is stopping the app. A deadline would have the kubelet send a second SIGTERM, which can cut
    /// a checkpoint short, so that step is left for [`Stop::unfinished`].
    pub fn left_to_agent(self) -> Self {
        Self {
            urgent: false,
            left_to_agent: true,
            ..self
        }
    }

    pub(super) fn with_grace(self, seconds: u64) -> Self {
        Self {
            grace_seconds: seconds.try_into().ok(),
            ..self
        }
    }

    pub(crate) fn hidden(job: u32, user: &str, site_user: &str) -> Self {
        Self::refused(format!(
            "Slurm hides job {job} of {user} from {site_user}, as under PrivateData=jobs, so its grant cannot be checked. \
             Have the site make {site_user} a coordinator of the job's account, or do without runAs and the namespace's own key"
        ))
    }

    pub fn refused(why: String) -> Self {
        Self::new(StopReason::Refused, why)
    }

    pub fn refused_for(Reason { code, message }: Reason) -> Self {
        Self {
            code,
            ..Self::refused(message)
        }
    }

    pub fn refused_by_slurm(words: &str) -> Self {
        Self::refused(format!("Slurm refused the job: {words}"))
    }

    pub fn unplaceable(why: String) -> Self {
        Self::new(StopReason::Unplaceable, why)
    }

    pub fn is_for_placement(&self) -> bool {
        self.reason == StopReason::Unplaceable
    }

    pub fn because(self, detail: Option<String>) -> Self {
        let message = detail.map_or_else(
            || self.message.clone(),
            |detail| one_line(&format!("{}: {detail}", self.message)),
        );
        Self { message, ..self }
    }

    /// The stop of a pod that is marked as stopped, if a step of it remains.
    pub fn unfinished(pod: &Pod) -> Option<Self> {
        // A later release may have written a reason that we do not know.
        let reason = pod.annotations.stopped.as_ref()?.parse().unwrap_or(StopReason::Ended);
        let stop = Self::new(
            reason,
            pod.annotations.reason.clone().map(|it| it.message).unwrap_or_default(),
        );
        match stop.method(pod) {
            Method::Delete | Method::Fail => Some(stop),
            // A pod that we failed just as it was bound comes back to life, since its kubelet writes the phase too.
            Method::Deadline => (!pod.has_stop_deadline).then_some(stop),
            Method::Park => None,
        }
    }

    /// A refusal or a timeout is the pod's own fault, so a Job should count it.
    fn is_disruption(&self) -> bool {
        self.reason.is_slurms() || self.is_for_placement()
    }

    pub fn method(&self, pod: &Pod) -> Method {
        let (controlled, bound) = (pod.controller.is_some(), pod.node.is_some());
        let is_refused = self.reason == StopReason::Refused;
        match pod.restarts_always {
            _ if self.urgent => Method::Delete,
            // One that has its grant could still start its containers.
            true if controlled && is_refused && !pod.annotations.granted => Method::Park,
            true if controlled || (bound && self.is_disruption()) => Method::Delete,
            _ if bound => Method::Deadline,
            _ => Method::Fail,
        }
    }

    /// Returns the pod as it was marked. It is safe to repeat.
    pub async fn apply(&self, context: &Context, pod: &Pod) -> kube::Result<PartialObjectMeta<core::Pod>> {
        let marked = self.apply_unannounced(context, pod).await?;
        if pod.annotations.stopped.is_none() {
            self.announce(context, pod);
        }
        Ok(marked)
    }

    /// A tenant can make the API server refuse a patch, as by filling the annotations. It cannot do that to a deletion.
    pub(crate) async fn apply_unannounced(
        &self,
        context: &Context,
        pod: &Pod,
    ) -> kube::Result<PartialObjectMeta<core::Pod>> {
        // A shim that hangs up on a slow API server drops this call. The pod may be marked by then, and no retry would
        // announce it.
        let if_dropped = scopeguard::guard((), |()| {
            if pod.annotations.stopped.is_none() {
                self.announce(context, pod);
            }
        });
        let began = Instant::now();
        let (patience, mut backoff) = (
            self.patience(pod, context.slurm.kill_wait_seconds()),
            Backoff::up_to(LONGEST_BACKOFF),
        );
        let result = loop {
            match self.take_steps(context, pod).await {
                Err(error) if may_pass(&error) && began.elapsed() < patience => backoff.wait().await,
                Err(error) if !matches!(&error, kube::Error::Api(status) if status.is_not_found()) => {
                    tracing::warn!(
                        pod.namespace,
                        pod.name,
                        "Deleting a pod that cannot be stopped otherwise: {error}"
                    );
                    let lost = began.elapsed().min(RETRY_TIME).as_secs();
                    let rest =
                        (lost > 0).then(|| pod.grace_seconds.saturating_sub(lost).max(URGENT_GRACE_SECONDS.into()));
                    let grace = self.deletion_grace().or(rest.and_then(|rest| rest.try_into().ok()));
                    break delete(context, pod, grace).await;
                }
                result => break result,
            }
        };
        ScopeGuard::into_inner(if_dropped);
        result
    }

    /// For how long a failed write is tried again, before a deletion takes its place and the pod's logs.
    fn patience(&self, pod: &Pod, kill_wait_seconds: Epoch) -> Duration {
        let seconds = |seconds: Epoch| Duration::from_secs(seconds.try_into().unwrap_or(0));
        match self.method(pod) {
            Method::Delete => Duration::ZERO,
            // Slurm waits for no process that our write would stop.
            _ if !pod.annotations.granted || self.left_to_agent => seconds(kill_wait_seconds).max(RETRY_TIME),
            _ => {
                seconds(kill_wait_seconds - REACTION_SECONDS).saturating_sub(Duration::from_secs(pod.grace_seconds))
                    + RETRY_TIME
            }
        }
    }

    async fn take_steps(&self, context: &Context, pod: &Pod) -> kube::Result<PartialObjectMeta<core::Pod>> {
        let (method, is_new) = (self.method(pod), pod.annotations.stopped.is_none());
        // First, so that a Job's podFailurePolicy finds it on the failed pod.
        if is_new {
            self.set_condition(context, pod).await?;
        }
        // The annotations do not record the urgency, so a retry that went by them would not delete.
        if self.urgent {
            delete(context, pod, self.deletion_grace()).await?;
        }
        let spec = match method {
            Method::Deadline if !self.left_to_agent => json!({ "activeDeadlineSeconds": 1 }),
            _ => json!({}),
        };
        let annotations = if is_new { self.annotations() } else { json!({}) };
        let marked = pod.patch(&context.client, annotations, spec).await?;
        match method {
            Method::Delete if !self.urgent => _ = delete(context, pod, self.deletion_grace()).await?,
            Method::Fail => {
                let status =
                    json!({ "phase": "Failed", "reason": self.reason.event_reason(), "message": self.message });
                set_status(context, pod, status).await?;
            }
            Method::Delete | Method::Deadline | Method::Park => {}
        }
        Ok(marked)
    }

    /// Replaces the reason of a pod that was stopped before Slurm had told it.
    pub(crate) async fn explain(&self, context: &Context, pod: &Pod) -> kube::Result<PartialObjectMeta<core::Pod>> {
        self.set_condition(context, pod).await?;
        pod.patch(&context.client, self.annotations(), json!({})).await
    }

    /// To the log, as an Event and in the metric.
    pub(crate) fn announce(&self, context: &Context, pod: &Pod) {
        tracing::info!(pod.namespace, pod.name, "Stopping a pod: {}", self.message);
        context.events.publish(
            pod.reference(),
            EventType::Warning,
            &self.reason.event_reason(),
            &self.message,
        );
        METRICS.revocations.of(&self.reason.to_string()).inc();
    }

    pub(super) fn deletion_grace(&self) -> Option<u32> {
        self.grace_seconds.or(self.urgent.then_some(URGENT_GRACE_SECONDS))
    }

    fn annotations(&self) -> Value {
        let mut annotations = Value::from(Reason::patch(Some(&Reason::new(self.code, &self.message))));
        annotations[annotation::STOPPED] = self.reason.to_string().into();
        if let Some((id, state)) = &self.job {
            annotations[annotation::JOB_ID] = id.to_string().into();
            annotations[annotation::STATE] = state.as_ref().into();
        }
        annotations
    }

    async fn set_condition(&self, context: &Context, pod: &Pod) -> kube::Result<()> {
        if !self.is_disruption() {
            return Ok(());
        }
        let condition = json!({
            "type": "DisruptionTarget", "status": "True", "reason": self.reason.event_reason(), "message": self.message,
            "lastTransitionTime": common::clock::timestamp(common::now()),
        });
        set_status(context, pod, json!({ "conditions": [condition] })).await
    }
}

/// As opposed to a refusal, which the next try would get too.
fn may_pass(error: &kube::Error) -> bool {
    !matches!(error, kube::Error::Api(status) if status.code < 500 && ![408, 429].contains(&status.code))
}

async fn set_status(context: &Context, pod: &Pod, status: Value) -> kube::Result<()> {
    let patch = Patch::Strategic(json!({ "metadata": { "uid": pod.uid }, "status": status }));
    let api = pod.api(&context.client);
    api.patch_status(&pod.name, &PatchParams::default(), &patch)
        .await
        .map(drop)
}

/// Returns the pod as it was left, which is empty if it has gone.
pub(super) async fn delete(
    context: &Context,
    pod: &Pod,
    grace_period_seconds: Option<u32>,
) -> kube::Result<PartialObjectMeta<core::Pod>> {
    let options = DeleteParams {
        preconditions: Some(Preconditions {
            uid: Some(pod.uid.clone()),
            resource_version: None,
        }),
        grace_period_seconds,
        ..DeleteParams::default()
    };
    let left = pod.api(&context.client).delete_opt(&pod.name, &options).await?;
    let metadata = left.and_then(|left| left.left()).map(|pod| pod.metadata);
    Ok(metadata.unwrap_or_default().into_response_partial())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_pod_is_never_replaced_in_a_loop() {
        let replica = Pod {
            restarts_always: true,
            controller: Some("set".into()),
            ..Pod::default()
        };
        assert_eq!(Stop::refused("no".into()).method(&replica), Method::Park);
        assert_eq!(Stop::ended(StopReason::Preempted, 1).method(&replica), Method::Delete);
    }

    #[test]
    fn a_pod_that_runs_to_completion_keeps_its_logs() {
        let stop = Stop::ended(StopReason::Cancelled, 1);
        assert_eq!(
            stop.method(&Pod {
                node: Some("node1".into()),
                ..Pod::default()
            }),
            Method::Deadline
        );
        assert_eq!(stop.method(&Pod::default()), Method::Fail);
    }
}
