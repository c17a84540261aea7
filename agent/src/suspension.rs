//! Decides when a pod is frozen and thawed with its job. No I/O and no clock.

use std::time::Duration;

use common::api::agent::{GrantedJob, News};
use tokio::time::Instant;

/// For how long a suspended pod may have processes that we cannot freeze. A container has no name for a moment as it starts.
const LONGEST_OPAQUE: Duration = Duration::from_secs(5);

/// What the node shows of a pod whose job is suspended.
#[derive(Debug, Clone, Copy, Default)]
pub struct Suspended {
    /// A container has a signal to stop, or its shim says that it had one. A pod can fake either, so that earns one grace
    /// period in each suspension.
    pub is_told_to_stop: bool,
    /// The app may run where we cannot freeze it.
    pub is_opaque: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Hold {
    /// The job is not suspended, or the site wants no pod frozen.
    #[default]
    None,
    Frozen,
    /// The kubelet is stopping the pod, which has its grace period for that.
    Thawed,
    /// A liveness probe is about to fail, or the app cannot be frozen. The shim has the pod stopped, so that it gets its
    /// grace period and a reason.
    GivenUp,
}

impl Hold {
    pub fn is_suspended(self) -> bool {
        self != Self::None
    }

    /// The answer to a heartbeat.
    pub fn news(self) -> News {
        match self {
            Self::None => News::Attached,
            Self::Frozen => News::Frozen,
            Self::Thawed => News::Thawed,
            Self::GivenUp => News::GivenUp,
        }
    }
}

#[derive(Debug)]
pub struct Suspension {
    /// Nothing if the pod is never frozen.
    longest: Option<Duration>,
    grace: Duration,
    present: Present,
}

/// What counts for one suspension only.
#[derive(Debug, Default)]
struct Present {
    since: Option<Instant>,
    told_to_stop_at: Option<Instant>,
    opaque_since: Option<Instant>,
    is_given_up: bool,
}

impl Suspension {
    pub fn new(job: &GrantedJob) -> Self {
        let longest = job.longest_freeze_seconds.map_or(Duration::MAX, Duration::from_secs);
        Self {
            longest: job.freezes.then_some(longest),
            grace: Duration::from_secs(job.capped_grace_seconds.unwrap_or(job.grace_seconds)),
            present: Present::default(),
        }
    }

    /// If the next step finds the job suspended, it has been so for this long, and the pod's probes have been failing.
    pub fn backdate(&mut self, age: Duration, now: Instant) {
        self.present.since = now.checked_sub(age);
    }

    pub fn step(&mut self, pod: Option<Suspended>, now: Instant) -> Hold {
        let Some((longest, pod)) = self.longest.zip(pod) else {
            self.present = Present::default();
            return Hold::None;
        };
        let present = &mut self.present;
        present.told_to_stop_at = present.told_to_stop_at.or(pod.is_told_to_stop.then_some(now));
        present.opaque_since = pod.is_opaque.then_some(present.opaque_since.unwrap_or(now));
        present.is_given_up |= now - *present.since.get_or_insert(now) >= longest
            || present.opaque_since.is_some_and(|since| now - since >= LONGEST_OPAQUE);
        match present.told_to_stop_at {
            Some(at) if now - at <= self.grace => Hold::Thawed,
            _ if present.is_given_up => Hold::GivenUp,
            _ => Hold::Frozen,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Hold::{Frozen, GivenUp, Thawed};
    use super::*;

    const fn suspended(is_told_to_stop: bool, is_opaque: bool) -> Option<Suspended> {
        Some(Suspended {
            is_told_to_stop,
            is_opaque,
        })
    }

    const RUNS: Option<Suspended> = None;
    const RESTS: Option<Suspended> = suspended(false, false);
    const TOLD: Option<Suspended> = suspended(true, false);
    const OPAQUE: Option<Suspended> = suspended(false, true);

    fn suspension(freezes: bool, longest_freeze_seconds: Option<u64>) -> Suspension {
        Suspension::new(&GrantedJob {
            freezes,
            longest_freeze_seconds,
            grace_seconds: 10,
            ..GrantedJob::default()
        })
    }

    /// After what the node shows at each second.
    fn holds<const N: usize>(mut suspension: Suspension, history: [(u64, Option<Suspended>); N]) -> [Hold; N] {
        let start = Instant::now();
        history.map(|(second, pod)| suspension.step(pod, start + Duration::from_secs(second)))
    }

    #[test]
    fn a_pod_is_frozen_for_as_long_as_its_job_is_suspended_if_the_site_wants_that() {
        let history = [(0, RESTS), (999_999, RESTS), (1_000_000, RUNS)];
        assert_eq!(holds(suspension(true, None), history), [Frozen, Frozen, Hold::None]);
        assert_eq!(holds(suspension(false, None), history), [Hold::None; 3]);
    }

    #[test]
    fn a_signal_to_stop_earns_one_grace_period() {
        let history = [(0, RESTS), (1, TOLD), (11, RESTS), (12, TOLD), (13, TOLD)];
        assert_eq!(
            holds(suspension(true, None), history),
            [Frozen, Thawed, Thawed, Frozen, Frozen]
        );
    }

    #[test]
    fn each_suspension_may_last_as_long_as_the_probes_allow() {
        let history = [
            (0, RESTS),
            (17, RESTS),
            (18, RUNS),
            (50, RESTS),
            (67, RESTS),
            (68, RESTS),
        ];
        assert_eq!(
            holds(suspension(true, Some(18)), history),
            [Frozen, Frozen, Hold::None, Frozen, Frozen, GivenUp]
        );
    }

    #[test]
    fn a_new_agent_counts_the_time_of_a_suspension_that_it_finds_and_of_no_earlier_one() {
        let after = |first| {
            let mut suspension = suspension(true, Some(18));
            suspension.backdate(Duration::from_secs(15), Instant::now());
            holds(suspension, [(0, first), (1, RESTS), (3, RESTS)])
        };
        assert_eq!(after(RESTS), [Frozen, Frozen, GivenUp]);
        assert_eq!(after(RUNS), [Hold::None, Frozen, Frozen]);
    }

    #[test]
    fn a_pod_that_stays_opaque_is_given_up_for_the_rest_of_that_suspension() {
        let passing = [(0, OPAQUE), (4, RESTS), (5, OPAQUE), (9, OPAQUE)];
        assert_eq!(holds(suspension(true, None), passing), [Frozen; 4]);
        let lasting = [(0, OPAQUE), (5, OPAQUE), (6, RESTS), (7, RUNS), (8, RESTS)];
        assert_eq!(
            holds(suspension(true, None), lasting),
            [Frozen, GivenUp, GivenUp, Hold::None, Frozen]
        );
    }
}
