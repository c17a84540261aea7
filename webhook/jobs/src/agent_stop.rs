//! Decides for how long the stop of a pod is left to its node's agent.

use common::Epoch;
use common::api::agent::KILL_MARGIN_SECONDS;
use common::api::{REACTION_SECONDS, StopReason};
use common::k8s::{Pod, PodState};
use common::slurm::{Job, JobPhase, JobState};

use super::Stop;
use super::inputs::PlanInputs;
use super::plan::KUBELET_DELAY;
use super::stop::{Method, URGENT_GRACE_SECONDS};

/// After the agent's time to kill, for a gang's keeper to learn of the end and for the shim to report.
const REPORT_SECONDS: Epoch = 4;
/// How long after its job's end a gang's app gets SIGTERM.
const GANG_DELAY: Epoch = 2;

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
        // The kubelet then fails the pod itself, and does not keep reporting a success that admission must correct.
        PodState::Ending if is_agents => Rest::Take(stop),
        PodState::Ending | PodState::Finished => Rest::Nothing,
    }
}

/// For a stop that an agent began so many seconds ago, and left. Where a deadline is too late, the pod is deleted with
/// the rest of its grace period.
pub fn resume(stop: Stop, pod: &Pod, seconds: Epoch, kill_wait: Epoch) -> Stop {
    let is_early = can_be_early(&stop) && pod.annotations.state == Some(JobState::Running);
    if is_early || deadline_fits(pod, seconds + GANG_DELAY, kill_wait) {
        return stop;
    }
    let rest = grace_seconds(pod).min(kill_wait - REACTION_SECONDS) - seconds;
    stop.urgent()
        .with_grace(rest.max(URGENT_GRACE_SECONDS.into()).unsigned_abs())
}

fn is_late_for_a_deadline(pod: &Pod, inputs: &PlanInputs<'_>) -> bool {
    let is_late = |ended: Epoch| !deadline_fits(pod, inputs.now - ended, inputs.kill_wait_seconds());
    pod.has_signed_grant && completes_since(pod, inputs).is_some_and(is_late)
}

/// On a deadline the kubelet begins the grace period anew, whatever the agent has given of it.
fn deadline_fits(pod: &Pod, since_the_end: Epoch, kill_wait: Epoch) -> bool {
    grace_seconds(pod) <= kill_wait - KUBELET_DELAY - since_the_end
}

fn can_be_early(stop: &Stop) -> bool {
    matches!(stop.reason, StopReason::Preempted | StopReason::TimeLimit)
}

fn grace_seconds(pod: &Pod) -> Epoch {
    Epoch::try_from(pod.grace_seconds).unwrap_or(Epoch::MAX)
}

fn jobs_of<'a>(pod: &Pod, inputs: &PlanInputs<'a>) -> Option<&'a [Job]> {
    inputs
        .queue
        .jobs_of(pod.annotations.user.as_ref()?, pod.job_key()?)
        .ok()
}

fn completes_since(pod: &Pod, inputs: &PlanInputs<'_>) -> Option<Epoch> {
    let job = jobs_of(pod, inputs)?.iter().find(|job| job.is_completing())?;
    Some(inputs.queue.ended_at(job))
}

/// Whether it was stopped early, and its job is not known to have ended since. An old listing tells nothing.
fn is_saving(pod: &Pod, stop: &Stop, inputs: &PlanInputs<'_>) -> bool {
    let may_run = jobs_of(pod, inputs).is_none_or(|jobs| jobs.iter().any(|job| job.phase() == JobPhase::Running));
    let is_stale = pod
        .annotations
        .user
        .as_ref()
        .is_some_and(|user| inputs.queue.is_stale(user));
    may_run && (is_stale || can_be_early(stop))
}

/// An urgent stop loses the pod's logs, so even a pod with a short grace period is left for as long as is safe.
fn agents_seconds(pod: &Pod, kill_wait: Epoch) -> Epoch {
    grace_seconds(pod)
        .min(kill_wait - Epoch::from(KILL_MARGIN_SECONDS))
        .max(kill_wait - REACTION_SECONDS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_that_an_agent_left_ends_within_kill_wait_unless_the_job_still_runs() {
        let mut pod = Pod {
            node: Some("node1".into()),
            grace_seconds: 20,
            ..Pod::default()
        };
        let resumed = |pod: &Pod, seconds| {
            let stop = resume(Stop::ended(StopReason::Preempted, 1), pod, seconds, 30);
            (stop.method(pod), stop.deletion_grace())
        };
        assert_eq!(resumed(&pod, 5), (Method::Deadline, None));
        assert_eq!(resumed(&pod, 6), (Method::Delete, Some(14)));
        assert_eq!(resumed(&pod, 19), (Method::Delete, Some(3)));
        pod.annotations.state = Some("RUNNING".into());
        assert_eq!(resumed(&pod, 100), (Method::Deadline, None));
    }
}
