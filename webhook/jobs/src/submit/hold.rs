//! Decides when to hold a waiting job and when to release it. Its owner and Slurm's administrator can hold it too.
//!
//! Slurm does not record who held a job. So we mark its pods before we hold it, and release only a job with that mark.

use std::sync::Arc;

use common::api::{Reason, ReasonCode};
use common::k8s::Pod;
use common::slurm::Job;

/// Slurm's reason for a job that was held as its user.
const HELD_BY_USER: &str = "JobHeldUser";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hold {
    None,
    /// The pods have our mark, and the job is not held: not yet, or no longer.
    Marked,
    Ours,
    Others,
}

impl Hold {
    pub fn on(job: &Job, members: &[&Arc<Pod>]) -> Self {
        let is_marked = members.iter().any(|pod| has_our_mark(pod, job));
        match job.reason.as_deref().unwrap_or_default() {
            HELD_BY_USER if is_marked => Self::Ours,
            // Slurm has several more: `JobHeldAdmin`, `launch failed requeued held`.
            reason if reason.to_ascii_lowercase().contains("held") => Self::Others,
            _ if is_marked => Self::Marked,
            _ => Self::None,
        }
    }

    /// Whether to hold the job or to release it now, if either.
    pub fn change(self, is_wanted: bool) -> Option<bool> {
        matches!((self, is_wanted), (Self::Marked, true) | (Self::Ours, false)).then_some(is_wanted)
    }

    /// The mark comes before the hold and goes after it, so a new leader never finds our hold without one.
    pub fn needs_mark(self, is_wanted: bool) -> bool {
        self == Self::Ours || (is_wanted && self != Self::Others)
    }
}

/// A job that an earlier release held has only its pods' reason to show for it. We give those reasons to no other job.
fn has_our_mark(pod: &Pod, job: &Job) -> bool {
    let is_our_reason = |why: &Reason| matches!(why.code, ReasonCode::NoRoom | ReasonCode::GangIncomplete);
    pod.annotations.job == Some(job.id)
        && (pod.annotations.held || pod.annotations.reason.as_ref().is_some_and(is_our_reason))
}
