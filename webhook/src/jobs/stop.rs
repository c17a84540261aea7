//! Stopping a pod that can no longer have a job.

use common::keys::mark;
use common::slurm::{Ending, Job};
use common::text::one_line;
use k8s_openapi::api::core::v1 as core;
use kube::api::{DeleteParams, PartialObjectMeta, Patch, PatchParams, Preconditions};
use serde_json::json;

use crate::cluster::{Pod, Tone};
use crate::context::Context;
use crate::metrics::METRICS;

const REFUSED: &str = "Refused";
const HASTY_GRACE_SECONDS: u32 = 3;
const UNPLACEABLE: &str = "Unplaceable";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stop {
    /// For the `stopped` annotation, the Event's reason and the metric.
    pub word: String,
    pub message: String,
    /// The job's id and state, where they may not be on the pod yet.
    job: Option<(u32, String)>,
    hasty: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    /// `activeDeadlineSeconds`: the kubelet stops the containers, and their logs stay.
    Deadline,
    Delete,
    /// No kubelet has the pod, so we fail it ourselves.
    Fail,
    /// It stays in Init with its reason. Its controller would replace it with a pod that fares no better.
    Park,
}

impl Stop {
    fn new(word: &str, message: String) -> Self {
        Self { word: word.to_owned(), message: one_line(&message), job: None, hasty: false }
    }

    pub fn ended(ending: Ending, job: u32) -> Self {
        Self::new(&ending.word(), ending.describe(job))
    }

    pub fn of(self, job: &Job) -> Self {
        Self { job: Some((job.id, job.state.clone())), ..self }
    }

    /// Too little of `KillWait` is left for the pod's own grace period, and only a deletion can set another.
    pub fn in_haste(self) -> Self {
        Self { hasty: true, ..self }
    }

    pub fn refused(why: String) -> Self {
        Self::new(REFUSED, why)
    }

    pub fn refused_by_slurm(words: &str) -> Self {
        Self::refused(format!("Slurm refused the job: {words}"))
    }

    pub fn unplaceable(why: String) -> Self {
        Self::new(UNPLACEABLE, why)
    }

    pub fn is_for_placement(&self) -> bool {
        self.word == UNPLACEABLE
    }

    pub fn because(self, detail: Option<String>) -> Self {
        let message =
            detail.map_or_else(|| self.message.clone(), |detail| one_line(&format!("{}: {detail}", self.message)));
        Self { message, ..self }
    }

    /// The stop of a pod that is marked as stopped, if a step of it remains.
    pub fn unfinished(pod: &Pod) -> Option<Self> {
        let stop = Self::new(pod.marks.stopped.as_ref()?, pod.marks.reason.clone().unwrap_or_default());
        match stop.method(pod) {
            Method::Delete | Method::Fail => Some(stop),
            // A pod that we failed just as it was bound comes back to life, since its kubelet writes the phase too.
            Method::Deadline => (!pod.out_of_time).then_some(stop),
            Method::Park => None,
        }
    }

    /// A refusal is the pod's own fault, so a Job should count it.
    fn is_disruption(&self) -> bool {
        self.word != REFUSED
    }

    pub fn method(&self, pod: &Pod) -> Method {
        let (controlled, bound) = (pod.controller.is_some(), pod.node.is_some());
        match (pod.restarts_always, self.is_disruption()) {
            _ if self.hasty => Method::Delete,
            (true, false) if controlled => Method::Park,
            (true, true) if controlled || bound => Method::Delete,
            _ if bound => Method::Deadline,
            _ => Method::Fail,
        }
    }

    /// Returns the pod as it was marked. Each step is safe to repeat.
    pub async fn carry_out(&self, context: &Context, pod: &Pod) -> kube::Result<PartialObjectMeta<core::Pod>> {
        let (api, method) = (pod.api(&context.client), self.method(pod));
        let reason = format!("Slurm{}", self.word);
        let set_status = async |status: serde_json::Value| {
            let patch = Patch::Strategic(json!({ "metadata": { "uid": pod.uid }, "status": status }));
            api.patch_status(&pod.name, &PatchParams::default(), &patch).await.map(drop)
        };
        // First, so that a Job's podFailurePolicy finds it on the failed pod.
        if self.is_disruption() && pod.marks.stopped.is_none() {
            let condition = json!({
                "type": "DisruptionTarget", "status": "True", "reason": reason, "message": self.message,
                "lastTransitionTime": crate::cluster::timestamp(common::now()),
            });
            set_status(json!({ "conditions": [condition] })).await?;
        }
        let delete = async || {
            let preconditions = Some(Preconditions { uid: Some(pod.uid.clone()), resource_version: None });
            let grace_period_seconds = self.hasty.then_some(HASTY_GRACE_SECONDS);
            api.delete_opt(&pod.name, &DeleteParams { preconditions, grace_period_seconds, ..DeleteParams::default() })
                .await
                .map(drop)
        };
        // The marks do not record the haste, so a retry that went by them would not delete.
        if self.hasty {
            delete().await?;
        }
        let mut marks = json!({ mark::STOPPED: self.word });
        if pod.marks.stopped.is_none() {
            marks[mark::REASON] = self.message.as_str().into();
        }
        if let Some((id, state)) = &self.job {
            (marks[mark::JOB_ID], marks[mark::STATE]) = (id.to_string().into(), state.as_str().into());
        }
        let spec = if method == Method::Deadline { json!({ "activeDeadlineSeconds": 1 }) } else { json!({}) };
        let marked = pod.patch(&context.client, marks, spec).await?;
        if pod.marks.stopped.is_none() {
            tracing::info!(pod.namespace, pod.name, "Stopping a pod: {}", self.message);
            context.events.publish(pod.reference(), Tone::Warning, &reason, &self.message);
            METRICS.revocations.of(&self.word).inc();
        }
        match method {
            Method::Delete if !self.hasty => delete().await?,
            Method::Fail => set_status(json!({ "phase": "Failed", "reason": reason, "message": self.message })).await?,
            Method::Delete | Method::Deadline | Method::Park => {}
        }
        Ok(marked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refused_pod_is_never_replaced_in_a_loop() {
        let replica = Pod { restarts_always: true, controller: Some("set".into()), ..Pod::default() };
        assert_eq!(Stop::refused("no".into()).method(&replica), Method::Park);
        assert_eq!(Stop::ended(Ending::Preempted, 1).method(&replica), Method::Delete);
    }

    #[test]
    fn a_pod_that_runs_to_completion_keeps_its_logs() {
        let stop = Stop::ended(Ending::Cancelled, 1);
        assert_eq!(stop.method(&Pod { node: Some("node1".into()), ..Pod::default() }), Method::Deadline);
        assert_eq!(stop.method(&Pod::default()), Method::Fail);
    }
}
