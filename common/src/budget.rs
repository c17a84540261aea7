//! Every deadline of a pod's stop. Slurm gives a job's devices away `KillWait` after its end, so each is a share of that.
//!
//! In seconds from the job's end, with the default `KillWait`:
//!
//! | At | Who | What |
//! |---|---|---|
//! | 3 | Shim | Has the kubelet evict the pod, if the webhook has not answered |
//! | 7 | Webhook | Last moment at which a deadline gives the capped grace period of 20 s |
//! | 14 | Leader | Stops a pod that might have ended its job itself |
//! | 18 | Leader | Has read the queue, however quiet that is |
//! | 20 | Agent | Kills the app, or at 25 if grace periods are not capped |
//! | 24 | Leader | Deletes a pod that its agent has not stopped |
//! | 27.5 | Agent | Kills the shim and the sandbox |

use std::time::Duration;

use crate::Epoch;

/// For hearing of the job's end, and for the kubelet to act on that.
const REACTION: Epoch = 10;
/// For the kubelet to act on a write, or to report a change.
const KUBELET_DELAY: Epoch = 3;
/// For killed processes to let go of their devices. A gang's keeper takes [`Budget::GANG_DELAY`] of it.
const KILL_MARGIN: Epoch = 5;
/// After the agent's time to kill, for a gang's keeper to learn of the end and for the shim to report.
const AGENT_REPORT: Epoch = 4;
/// For the leader's next look at the queue, and for a stop to reach the app.
const LEADER_DELAY: Epoch = 6;
/// What the API server gives a pod that names no grace period.
pub const DEFAULT_GRACE_SECONDS: Epoch = 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Budget {
    pub kill_wait: Epoch,
}

impl Default for Budget {
    /// Slurm's default, until its own is known. A guess of 0 would delete pods that have time to save.
    fn default() -> Self {
        Self { kill_wait: 30 }
    }
}

impl Budget {
    /// The grace period of a deletion for which no time is left.
    pub const SHORTEST_GRACE: Epoch = 3;
    /// How long after its job's end a gang's app gets SIGTERM.
    pub const GANG_DELAY: Epoch = 2;
    /// Without word from Slurm, a pod is stopped this long after its time limit.
    pub const OVERTIME: Epoch = 6;
    /// How late a kubelet may be in telling that a pod is done, once the keeper has seen its last process go.
    pub const LATE_STATUS: Epoch = 120;
    /// For the webhook to stop a pod. It writes again for that long, and then the shim turns to the kubelet.
    pub const WEBHOOK_TIME: Duration = Duration::from_secs(3);
    /// Once the agent has stopped the app: for the shim to report, and then for the kubelet to remove the pod.
    pub const CLEANUP_TIME: Duration = Duration::from_secs(5);

    /// The longest grace period that fits. Admission caps pods at it.
    pub fn longest_grace(self) -> Epoch {
        self.kill_wait.saturating_sub(REACTION)
    }

    /// On a deadline the kubelet begins the whole grace period, whatever the app has had of it.
    pub fn deadline_fits(self, grace: Epoch, since_the_end: Epoch) -> bool {
        grace <= self.kill_wait - KUBELET_DELAY - since_the_end
    }

    /// The grace period of a deletion, where a deadline no longer fits.
    pub fn grace_left(self, since_the_end: Epoch) -> Epoch {
        (self.longest_grace() - since_the_end).max(Self::SHORTEST_GRACE)
    }

    /// For how long a failed write may be tried again, for a pod that then needs this grace period.
    pub fn retry_time(self, grace: Epoch) -> Duration {
        seconds(self.longest_grace().saturating_sub(grace)) + Self::WEBHOOK_TIME
    }

    /// Until when the kubelet may tell that a pod ended its job itself. `seen` is when the leader saw the end.
    pub fn status_due(self, ended: Epoch, seen: Epoch) -> Epoch {
        (ended + self.longest_grace() - LEADER_DELAY).max(seen + KUBELET_DELAY)
    }

    /// The longest pause between two looks at the queue that leaves time for the shortest stop.
    pub fn longest_poll(self) -> Duration {
        seconds(self.longest_grace() - Self::GANG_DELAY)
    }

    fn kill_margin(self) -> Duration {
        seconds(KILL_MARGIN).min(seconds(self.kill_wait) / 2)
    }

    /// From the job's end until the agent kills an app that has this grace period.
    pub fn agent_kills_app(self, grace: Duration) -> Duration {
        grace.min(seconds(self.kill_wait) - self.kill_margin())
    }

    /// From the job's end until nothing of the pod may be left.
    pub fn agent_kills_pod(self) -> Duration {
        seconds(self.kill_wait) - self.kill_margin() / 2
    }

    /// From the job's end until the leader deletes a pod whose stop an agent began. That loses the pod's logs, so even
    /// one with a short grace period is left for as long as is safe.
    pub fn takeover(self, grace: Epoch, has_agent: bool) -> Epoch {
        let report = if has_agent { AGENT_REPORT } else { 0 };
        grace.min(self.kill_wait - KILL_MARGIN).max(self.longest_grace()) + report
    }

    /// Whether a pod that asks for this grace period needs more than is left after its job's end. The default is no
    /// sign that the app saves anything, and it would lose time by an early stop.
    pub fn needs_early_stop(self, grace: Epoch) -> bool {
        grace != DEFAULT_GRACE_SECONDS && grace > self.longest_grace()
    }

    /// When such a pod is stopped, if Slurm ends its job at `end`, after `length`. Half of that is left for work.
    pub fn early_stop(grace: Epoch, end: Epoch, length: Epoch) -> Epoch {
        end - grace.saturating_add(LEADER_DELAY).min(length / 2)
    }
}

/// A span that is over is empty.
pub fn seconds(seconds: Epoch) -> Duration {
    Duration::from_secs(seconds.max(0).unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_holds_for_the_default_kill_wait() {
        let (budget, millis) = (Budget::default(), |span: Duration| span.as_millis());
        assert_eq!([7, 8].map(|since| budget.deadline_fits(20, since)), [true, false]);
        assert_eq!([budget.status_due(0, 0), budget.takeover(20, true)], [14, 24]);
        let kills = [20, 600].map(|grace| budget.agent_kills_app(seconds(grace)));
        assert_eq!(kills.map(millis), [20_000, 25_000]);
        assert_eq!(
            [budget.longest_poll(), budget.agent_kills_pod()].map(millis),
            [18_000, 27_500]
        );
    }

    #[test]
    fn a_deletion_ends_the_app_within_kill_wait_for_as_long_as_one_can() {
        for kill_wait in [12, 30, 300] {
            for since in 0..=kill_wait - KUBELET_DELAY - Budget::SHORTEST_GRACE {
                assert!(since + KUBELET_DELAY + Budget { kill_wait }.grace_left(since) <= kill_wait);
            }
        }
    }
}
