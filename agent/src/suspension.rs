//! Decides when a pod is frozen and thawed with its job. No I/O and no clock.

use std::time::Duration;

use common::api::agent::{GrantedJob, News};
use tokio::time::Instant;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Hold {
    /// The job is not suspended, or the site wants no pod frozen.
    #[default]
    None,
    Frozen,
    /// The kubelet is stopping the pod, which has its grace period for that.
    Thawed,
    /// A liveness probe is about to fail. The shim has the pod stopped, so that it gets its grace period and a reason.
    GivenUp,
}

impl Hold {
    /// The answer to a heartbeat.
    pub fn news(self) -> News {
        match self {
            Self::None | Self::GivenUp => News::Attached,
            Self::Frozen => News::Frozen,
            Self::Thawed => News::Thawed,
        }
    }
}

#[derive(Debug)]
pub struct Suspension {
    /// Nothing if the pod is never frozen.
    longest: Option<Duration>,
    grace: Duration,
    since: Option<Instant>,
    told_to_stop_at: Option<Instant>,
}

impl Suspension {
    pub fn new(job: &GrantedJob) -> Self {
        let longest = job.longest_freeze_seconds.map_or(Duration::MAX, Duration::from_secs);
        Self {
            longest: job.freezes.then_some(longest),
            grace: Duration::from_secs(job.capped_grace_seconds.unwrap_or(job.grace_seconds)),
            since: None,
            told_to_stop_at: None,
        }
    }

    /// `is_told_to_stop`: a container has a signal to stop, or its shim says that it had one. A pod can fake either, so that
    /// earns one grace period in each suspension.
    pub fn step(&mut self, is_suspended: bool, is_told_to_stop: bool, now: Instant) -> Hold {
        let Some(longest) = self.longest.filter(|_| is_suspended) else {
            (self.since, self.told_to_stop_at) = (None, None);
            return Hold::None;
        };
        self.told_to_stop_at = self.told_to_stop_at.or(is_told_to_stop.then_some(now));
        let since = *self.since.get_or_insert(now);
        match self.told_to_stop_at {
            Some(at) if now - at <= self.grace => Hold::Thawed,
            _ if now - since >= longest => Hold::GivenUp,
            _ => Hold::Frozen,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Hold::*;
    use super::*;

    /// For each second, whether the job is suspended and whether the pod is told to stop.
    fn holds<const N: usize>(freezes: bool, longest: Option<u64>, history: [(u64, bool, bool); N]) -> [Hold; N] {
        let job = GrantedJob {
            freezes,
            longest_freeze_seconds: longest,
            grace_seconds: 10,
            ..GrantedJob::default()
        };
        let (mut suspension, start) = (Suspension::new(&job), Instant::now());
        history.map(|(second, suspended, told)| suspension.step(suspended, told, start + Duration::from_secs(second)))
    }

    #[test]
    fn a_pod_is_frozen_for_as_long_as_its_job_is_suspended_if_the_site_wants_that() {
        let history = [(0, true, false), (999_999, true, false), (1_000_000, false, false)];
        assert_eq!(holds(true, Option::None, history), [Frozen, Frozen, None]);
        assert_eq!(holds(false, Option::None, history), [None; 3]);
    }

    #[test]
    fn a_signal_to_stop_earns_one_grace_period() {
        let history = [
            (0, true, false),
            (1, true, true),
            (11, true, false),
            (12, true, true),
            (13, true, true),
        ];
        assert_eq!(
            holds(true, Option::None, history),
            [Frozen, Thawed, Thawed, Frozen, Frozen]
        );
    }

    #[test]
    fn each_suspension_may_last_as_long_as_the_probes_allow() {
        let history = [(0, true), (17, true), (18, false), (50, true), (67, true), (68, true)];
        assert_eq!(
            holds(
                true,
                Some(18),
                history.map(|(second, suspended)| (second, suspended, false))
            ),
            [Frozen, Frozen, None, Frozen, Frozen, GivenUp]
        );
    }
}
