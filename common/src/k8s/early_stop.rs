//! Which pods are stopped ahead of their time limit so that they have their grace period, and when.

use super::Pod;
use crate::Epoch;
use crate::api::{DEFAULT_GRACE_SECONDS, REACTION_SECONDS};

/// For the leader's next look at the queue, and for the stop to reach the app.
const STOP_DELAY: Epoch = 6;

/// The grace period of a pod that asked for more than is left after its job's end, and that can have it.
pub fn long_grace(pod: &Pod, kill_wait_seconds: Epoch, is_under_agent: bool) -> Option<Epoch> {
    let asked = Epoch::try_from(pod.asked_grace_seconds()).ok()?;
    // The default is no sign that the app saves anything, and it would lose time by an early stop.
    let is_long = asked != DEFAULT_GRACE_SECONDS && asked > kill_wait_seconds - REACTION_SECONDS;
    let can_have = pod.request.grace.is_none() || is_under_agent;
    (pod.annotations.granted && is_long && can_have).then_some(asked)
}

/// For a job that Slurm ends at `end`, after `length`. Half of that is left for work, whatever the pod asked for.
pub fn time(grace: Epoch, end: Epoch, length: Epoch) -> Epoch {
    end - grace.saturating_add(STOP_DELAY).min(length / 2)
}
