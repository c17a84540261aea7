//! Decides what a pod is told, and when it is stopped, ahead of a preemption or its time limit. No I/O and no clock.

use std::sync::Arc;

use common::Epoch;
use common::api::StopReason;
use common::budget::Budget;
use common::clock::timestamp;
use common::k8s::Pod;
use common::slurm::{Job, Partition};
use common::units::duration;

use super::inputs::PlanInputs;
use super::stop::Stop;

/// How long before the stop a pod is warned of its time limit.
const WARNING_SECONDS: Epoch = 300;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Warning {
    pub event_reason: &'static str,
    pub message: String,
}

fn long_grace(pod: &Pod, inputs: &PlanInputs<'_>) -> Option<Epoch> {
    pod.long_grace(inputs.config?.budget(), inputs.has_agent(pod))
}

/// Its time limit in seconds. A suspension puts its end off, so the span from its start serves only if Slurm shows no limit.
fn length(job: &Job) -> Option<Epoch> {
    let limit = job.limit.as_deref().and_then(duration::parse);
    let limit = limit.and_then(|limit| limit.as_secs().try_into().ok());
    limit.or_else(|| Some(job.end?.saturating_sub(job.start?)))
}

/// When Slurm ends a running job for its time, and how long the job will then have run.
fn time_limit(pod: &Pod, job: &Job, inputs: &PlanInputs<'_>) -> Option<(Epoch, Epoch)> {
    let over = inputs.over_time_seconds(pod)?;
    Some((job.end?.saturating_add(over), length(job)?.saturating_add(over)))
}

/// A job that was suspended keeps its time of preemption when it runs on.
fn is_in_grace_time(pod: &Pod, job: &Job, inputs: &PlanInputs<'_>) -> bool {
    let suspends = |it: &Partition| it.suspends && pod.annotations.partition.as_ref() == Some(&it.name);
    job.preempted && !inputs.info.partitions.iter().any(suspends)
}

/// For a pod whose job runs.
pub fn warning(pod: &Pod, job: &Job, inputs: &PlanInputs<'_>) -> Option<Warning> {
    let id = job.id;
    if is_in_grace_time(pod, job, inputs) {
        // Slurm shows no end for a job without a time limit, even now.
        let end = job.end.and_then(timestamp).map(|end| format!(", and ends at {end}"));
        return Some(Warning {
            event_reason: "SlurmPreemptionWarning",
            message: format!("Slurm job {id} is being preempted{}", end.unwrap_or_default()),
        });
    }
    let end = job.end?;
    let lead = long_grace(pod, inputs).unwrap_or(0).saturating_add(WARNING_SECONDS);
    let is_near = inputs.now >= end - lead.min(length(job)? / 4 * 3);
    is_near.then_some(Warning {
        event_reason: "SlurmTimeLimitWarning",
        message: format!("Slurm job {id} reaches its time limit at {}", timestamp(end)?),
    })
}

/// Whether an early stop could become due at any moment.
pub fn needs_watching(pod: &Pod, inputs: &PlanInputs<'_>) -> bool {
    long_grace(pod, inputs).is_some_and(|grace| {
        let is_near = |end: Epoch| inputs.now >= end.saturating_sub(grace).saturating_sub(WARNING_SECONDS);
        inputs.config.is_some_and(|config| config.can_preempt) || pod.annotations.end.is_some_and(is_near)
    })
}

/// Why the pods of a running job are to stop now. A gang stops together.
pub fn early_stop<'a>(
    mut pods: impl Iterator<Item = &'a Arc<Pod>>,
    job: &Job,
    inputs: &PlanInputs<'_>,
) -> Option<StopReason> {
    pods.find_map(|pod| {
        let grace = long_grace(pod, inputs)?;
        if is_in_grace_time(pod, job, inputs) {
            return Some(StopReason::Preempted);
        }
        let (end, length) = time_limit(pod, job, inputs)?;
        (inputs.now >= Budget::early_stop(grace, end, length)).then_some(StopReason::TimeLimit)
    })
}

pub fn why(pod: &Pod, job: &Job, reason: StopReason, inputs: &PlanInputs<'_>) -> Stop {
    let grace = long_grace(pod, inputs).unwrap_or(pod.grace_seconds);
    let what = match reason {
        StopReason::TimeLimit => format!("Slurm job {} is about to reach its time limit", job.id),
        reason => reason.describe(job.id),
    };
    Stop::new(reason, format!("{what}, and the pod has up to {grace} s to stop")).of(job)
}
