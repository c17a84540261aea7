//! Decides for how long the stop of a pod is left to its node's agent.

use common::Epoch;
use common::api::agent::KILL_MARGIN_SECONDS;
use common::api::{REACTION_SECONDS, StopReason};
use common::k8s::{Pod, PodState};
use common::slurm::{Job, Phase};

use super::Stop;
use super::plan::{KUBELET_DELAY, PlanInputs};
use super::stop::Method;

/// After the agent's time to kill, for a gang's keeper to learn of the end and for the shim to report.
const REPORT_SECONDS: Epoch = 4;

/// What to do about a pod that is marked as stopped.
#[derive(Debug, PartialEq, Eq)]
pub enum Rest {
    Nothing,
    /// The agent is at work.
    Wait,
    Take(Stop),
}

/// Whether the pod's node is labelled as having an agent, and that could read the pod's grant.
pub fn is_under_agent(pod: &Pod, inputs: &PlanInputs<'_>) -> bool {
    pod.has_signed_grant && pod.node.as_ref().is_some_and(|node| inputs.nodes.has_agent(node))
}

pub fn rest(pod: &Pod, inputs: &PlanInputs<'_>) -> Rest {
    let Some(stop) = Stop::unfinished(pod) else {
        return Rest::Nothing;
    };
    let has_agent = is_under_agent(pod, inputs);
    let is_agents = stop.method(pod) == Method::Deadline && (has_agent || is_late_for_a_deadline(pod, inputs));
    match pod.life {
        PodState::Live if is_agents && let Some(ended) = completes_since(pod, inputs) => {
            // The label does not prove that the agent acts, and the shim may be silent too.
            let report = if has_agent { REPORT_SECONDS } else { 0 };
            match inputs.now >= ended + agents_seconds(pod, inputs.kill_wait_seconds()) + report {
                true => Rest::Take(stop.urgent()),
                false => Rest::Wait,
            }
        }
        PodState::Live if is_agents && is_saving(pod, &stop, inputs) => Rest::Wait,
        PodState::Live => Rest::Take(stop),
        // An app that exits with 0 on the agent's SIGTERM has not succeeded.
        PodState::Ending if is_agents => Rest::Take(stop),
        PodState::Ending | PodState::Finished => Rest::Nothing,
    }
}

/// Where the agent has gone in the middle of a stop, the kubelet would begin the grace period anew.
fn is_late_for_a_deadline(pod: &Pod, inputs: &PlanInputs<'_>) -> bool {
    let left = |ended: Epoch| ended + inputs.kill_wait_seconds() - KUBELET_DELAY - inputs.now;
    pod.has_signed_grant && completes_since(pod, inputs).is_some_and(|ended| left(ended) < grace_seconds(pod))
}

fn grace_seconds(pod: &Pod) -> Epoch {
    Epoch::try_from(pod.grace_seconds).unwrap_or(Epoch::MAX)
}

fn jobs_of<'a>(pod: &Pod, inputs: &PlanInputs<'a>) -> Option<&'a [Job]> {
    inputs.queue.jobs_of(pod.marks.user.as_ref()?, pod.owner()?).ok()
}

fn completes_since(pod: &Pod, inputs: &PlanInputs<'_>) -> Option<Epoch> {
    let job = jobs_of(pod, inputs)?.iter().find(|job| job.is_completing())?;
    Some(inputs.queue.ended_at(job))
}

/// Whether it was stopped early, and its job is not known to have ended since. An old listing tells nothing.
fn is_saving(pod: &Pod, stop: &Stop, inputs: &PlanInputs<'_>) -> bool {
    let may_run = jobs_of(pod, inputs).is_none_or(|jobs| jobs.iter().any(|job| job.phase() == Phase::Running));
    let is_stale = pod.marks.user.as_ref().is_some_and(|user| inputs.queue.is_stale(user));
    may_run && (is_stale || matches!(stop.reason, StopReason::Preempted | StopReason::TimeLimit))
}

/// An urgent stop loses the pod's logs, so even a pod with a short grace period is left for as long as is safe.
fn agents_seconds(pod: &Pod, kill_wait: Epoch) -> Epoch {
    grace_seconds(pod)
        .min(kill_wait - Epoch::from(KILL_MARGIN_SECONDS))
        .max(kill_wait - REACTION_SECONDS)
}
