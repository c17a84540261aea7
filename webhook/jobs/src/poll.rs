//! How often the leader reads the queue.

use std::sync::Arc;
use std::time::Duration;

use common::budget::Budget;
use common::k8s::Pod;

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const PAUSE_FOR_EACH_START: Duration = Duration::from_millis(50);
pub const WAITING_PERIOD: Duration = Duration::from_secs(1);
pub const WATCHING_PERIOD: Duration = Duration::from_secs(4);
/// While no job waits, the pause grows from the first to the second.
pub const STEADY_PERIOD: Duration = Duration::from_secs(7);
const QUIET_PERIOD: Duration = Duration::from_secs(18);
/// For how long after a pod has changed the queue is read at the shortest pause.
pub const FAST_POLLING: Duration = Duration::from_secs(8);

/// How soon the queue is worth reading again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PollRate {
    #[default]
    Steady,
    /// A pod must hear early of its job's end.
    Watching,
    Waiting,
    /// A job is about to appear or to start.
    Imminent,
}

/// Shims report their jobs' ends. The pod of one that does not must still be found and stopped within `KillWait`.
pub fn steady_period(quiet_for: Duration, budget: Budget) -> Duration {
    quiet_for.min(budget.longest_poll()).clamp(STEADY_PERIOD, QUIET_PERIOD)
}

/// Poll fast for one start, and slow down to read the grants of many in batches.
pub fn shortest_pause(pods: &[Arc<Pod>]) -> Duration {
    let is_starting = |pod: &&Arc<Pod>| {
        pod.is_active() && pod.node.is_some() && !pod.annotations.granted && pod.annotations.reason.is_none()
    };
    let starting = pods
        .iter()
        .filter(is_starting)
        .filter(|pod| pod.annotations.rank.unwrap_or(0) == 0);
    PAUSE_FOR_EACH_START
        .saturating_mul(u32::try_from(starting.count()).unwrap_or(u32::MAX))
        .clamp(SHORTEST_PAUSE, WAITING_PERIOD)
}
