//! The one decision to stop a pod. No I/O and no clock.
//!
//! A pod is *marked* once it has the annotation `stopped`. Its *usual* stop is [`Action::usual`]. For a pod that runs to
//! completion that is a deadline: the kubelet gives the app its grace period, the pod ends as `Failed`, and its logs
//! stay. A pod that restarts always is deleted instead, also where the table says "mark only".
//!
//! The first line that fits decides. Times count from the job's end, and are those of the default [`Budget`] for a
//! grace period that admission has capped at 20 s.
//!
//! | Evidence | And | Action |
//! |---|---|---|
//! | Any | The pod has finished, or no step of its stop is left | Nothing |
//! | Shim: `Stopping`, the agent stops the app | | Mark only, since a deadline would send a second SIGTERM |
//! | Shim: `AgentLost`, that agent has gone | The job has ended | Usual until 7 s, then delete with the time that is left |
//! | Shim: `Ending`, no agent acts or it is done | | Usual |
//! | Queue: any state | The pod is marked, and is being deleted or its app has exited | Set its deadline, if it needs one |
//! | Queue: cancelled | A single pod may have done that itself, as it finished | Wait for the kubelet: 14 s while the job completes, else 120 s |
//! | Queue: completing | The agent holds the pod | Mark only, and delete at 24 s |
//! | Queue: completing | It does not, the pod is marked, and 7 s have passed | Delete at 20 s |
//! | Queue: completing | | Usual until 7 s, then delete with the time that is left |
//! | Queue: may run, and is preempted or near its limit | The agent holds the pod | Mark only, and wait for the job's end |
//! | Queue: may run | The agent holds the pod, and it is marked with its job's end | Delete at 24 s |
//! | Queue: may run, in an old listing | The agent holds the pod | Wait |
//! | Queue: anything else | | Usual |
//!
//! So take a job that is cancelled while its node's agent is away. The shim has started the tether in the agent's place,
//! or is logging in to do so. It learns of the end by either, and reports `Ending`: the pod has its usual stop at once. If
//! the shim is silent too, the leader waits 14 s for the kubelet, and then deletes the pod with the 6 s that are left. While
//! the pod's annotation still says that the agent holds it, it does that at 24 s, with 3 s.

use common::Epoch;
use common::api::StopReason;
use common::api::protocol::Report;
use common::budget::Budget;
use common::k8s::{Pod, PodState};
use common::slurm::JobState;

use super::why::Stop;

#[derive(Debug, Clone)]
pub enum Evidence<'a> {
    /// From the pod's own shim, which can have that pod stopped and no more.
    Report(&'a Report),
    /// From the leader's queue. Without `why`, only a stop that has begun goes on.
    Queue {
        row: Row,
        why: Option<Stop>,
        has_agent: bool,
    },
}

/// What the queue shows of the pod's job. `seen` is when the leader first saw it so.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Row {
    /// It runs or is suspended, or Slurm could not be asked.
    MayRun,
    /// The same, in a listing that may be older than the pod's mark.
    Stale,
    /// Slurm waits for the pod's processes, for up to `KillWait`.
    Completing { ended: Epoch, seen: Epoch },
    /// Slurm waits for nothing.
    Over { seen: Epoch },
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Decision {
    Nothing,
    /// Look again soon.
    Wait,
    Take(Action),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Action {
    pub why: Stop,
    pub method: Method,
    /// For a deletion, in place of the pod's own.
    pub grace: Option<Epoch>,
    /// The job's end, or when we heard of it. The mark records it, so that every replica and every later leader counts from there.
    pub ended_at: Option<Epoch>,
}

/// Each marks the pod first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    MarkOnly,
    /// `activeDeadlineSeconds`: the kubelet stops the containers, and their logs stay.
    Deadline,
    /// The one way to set another grace period. The logs go.
    Delete,
    /// No kubelet has the pod, so we fail it ourselves.
    Fail,
}

impl Action {
    /// For a stop that has all the time it needs, such as a refusal or a timeout.
    pub fn usual(pod: &Pod, why: Stop) -> Self {
        let (controlled, bound) = (pod.controller.is_some(), pod.node.is_some());
        let method = match pod.restarts_always {
            // It stays in Init with its reason for a while, since its replacement would fare no better.
            true if controlled && why.reason == StopReason::Refused && !pod.annotations.granted => Method::MarkOnly,
            true if controlled || (bound && why.is_disruption()) => Method::Delete,
            _ if bound => Method::Deadline,
            _ => Method::Fail,
        };
        Self {
            why,
            method,
            grace: None,
            ended_at: None,
        }
    }

    fn delete(self, grace: Epoch) -> Self {
        Self {
            method: Method::Delete,
            grace: Some(grace),
            ..self
        }
    }
}

pub fn decide(pod: &Pod, evidence: &Evidence<'_>, budget: Budget, now: Epoch) -> Decision {
    use {Decision::*, Evidence::Queue, Report::*, Row::*};

    let Some(usual) = next_usual(pod, evidence, now) else {
        return Nothing;
    };
    let (is_marked, grace) = (pod.annotations.stopped.is_some(), pod.grace_seconds);
    let is_deadline = usual.method == Method::Deadline;
    let is_early = matches!(usual.why.reason, StopReason::Preempted | StopReason::TimeLimit);
    let since = usual.ended_at.map_or(0, |ended| now - ended);
    let may_be_done = !is_marked && may_have_ended_its_job(pod, &usual.why);
    // A site that does not cap grace periods has chosen them over `KillWait`, where no agent holds pods to that.
    let is_late = match is_marked || may_be_done || matches!(evidence, Evidence::Report(_)) {
        true => !budget.deadline_fits(grace, since),
        false => !budget.deadline_fits(grace.min(budget.longest_grace()), since),
    };
    let in_time = |usual: Action| match is_late && pod.annotations.granted {
        true => Take(usual.delete(budget.grace_left(since))),
        false => Take(usual),
    };
    let leave_to_agent = |usual: Action| match usual.method {
        Method::Deadline if is_marked => Wait,
        Method::Deadline => Take(Action {
            method: Method::MarkOnly,
            ..usual
        }),
        _ => Take(usual),
    };
    let take_over = |usual: Action, has_agent| match since < budget.takeover(grace, has_agent) {
        true => Wait,
        false => Take(usual.delete(Budget::SHORTEST_GRACE)),
    };
    match *evidence {
        Evidence::Report(Stopping { .. }) if is_marked => Nothing,
        Evidence::Report(Stopping { .. }) => leave_to_agent(usual),
        Evidence::Report(AgentLost { .. }) if is_early && pod.annotations.state == Some(JobState::Running) => {
            Take(usual)
        }
        Evidence::Report(AgentLost { .. }) => in_time(usual),
        Evidence::Report(_) => Take(usual),
        // The kubelet then fails the pod itself, and does not keep reporting a success that admission must correct.
        Queue { .. } if pod.life == PodState::Ending && is_deadline => Take(usual),
        Queue { .. } if pod.life == PodState::Ending => Nothing,
        Queue {
            row: Completing { ended, seen },
            ..
        } if may_be_done && now < budget.status_due(ended, seen) => Wait,
        Queue { row: Over { seen }, .. } if may_be_done && now < seen + Budget::LATE_STATUS => Nothing,
        Queue {
            row: Completing { .. },
            has_agent: true,
            ..
        } if !is_marked => leave_to_agent(usual),
        // The app has had the agent's SIGTERM. The agent may have died since, and the shim may be silent.
        Queue {
            row: Completing { .. },
            has_agent,
            ..
        } if is_marked && is_deadline && pod.annotations.granted && (has_agent || is_late) => {
            take_over(usual, has_agent)
        }
        Queue {
            row: Completing { .. }, ..
        } => in_time(usual),
        Queue {
            row: MayRun,
            has_agent: true,
            ..
        } if is_early => {
            let grace = pod.long_grace(budget, true);
            leave_to_agent(Action { grace, ..usual })
        }
        // One failed look at the queue must not cost an app that the agent stops a second SIGTERM.
        Queue {
            row: MayRun,
            has_agent: true,
            ..
        } if is_marked && is_deadline && pod.annotations.ended_at.is_some() => take_over(usual, true),
        Queue {
            row: Stale,
            has_agent: true,
            ..
        } => leave_to_agent(usual),
        Queue { .. } => Take(usual),
    }
}

/// The usual stop of a pod that is to be stopped, or whose stop has a step left.
fn next_usual(pod: &Pod, evidence: &Evidence<'_>, now: Epoch) -> Option<Action> {
    let reported = |reason, job: &u32| Some(Stop::ended(reason, pod.annotations.job.unwrap_or(*job)));
    let told_app = now - pod.request.gang.as_ref().map_or(0, |_| Budget::GANG_DELAY);
    let (why, ended_at) = match evidence {
        // Even if the app has exited since: it did so on the agent's SIGTERM.
        Evidence::Report(Report::Stopping { job }) => (reported(StopReason::Ended, job), Some(told_app)),
        Evidence::Report(Report::AgentLost { job, seconds }) => {
            let why = reported(StopReason::Ended, job).filter(|_| pod.is_active());
            // The count is in whole seconds, and the report took its time.
            (why, Some(now - Epoch::from(*seconds) - Budget::GANG_DELAY))
        }
        Evidence::Report(Report::Ending { job, reason }) => {
            // Any other reason could leave the pod running.
            let reason = reason
                .as_ref()
                .and_then(|it| it.parse().ok())
                .filter(|it: &StopReason| it.is_slurms());
            (
                reported(reason.unwrap_or(StopReason::Ended), job).filter(|_| pod.is_active()),
                Some(told_app),
            )
        }
        Evidence::Report(_) => return None,
        Evidence::Queue {
            row: Row::Completing { ended, .. },
            why,
            ..
        } => (why.clone(), Some(*ended)),
        Evidence::Queue { why, .. } => (why.clone(), None),
    };
    let usual = Action::usual(pod, Stop::recorded(pod).or(why)?);
    let is_done = match usual.method {
        Method::MarkOnly => true,
        // A pod that we failed just as it was bound comes back to life, since its kubelet writes the phase too.
        Method::Deadline => pod.has_stop_deadline,
        Method::Delete | Method::Fail => false,
    };
    let has_work = pod.life != PodState::Finished && !(is_done && pod.annotations.stopped.is_some());
    let ended_at = ended_at.into_iter().chain(pod.annotations.ended_at).min();
    has_work.then_some(Action { ended_at, ..usual })
}

/// A pod that has done its work ends its job before the API server hears that it is done, and a stop would turn its
/// success into a failure. Any other cancellation its shim reports, unless it is cut off.
fn may_have_ended_its_job(pod: &Pod, why: &Stop) -> bool {
    matches!(
        why.reason,
        StopReason::Cancelled | StopReason::Ended | StopReason::Refused
    ) && pod.annotations.granted
        && pod.shim_runs
        && !pod.restarts_always
        && pod.request.gang.is_none()
}
