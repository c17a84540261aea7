//! The flags that say for how long a pod may hold a job without using it.

use std::time::Duration;

use clap::{Args, ValueEnum};
use runtime::flags::{duration, limit};

#[derive(Debug, Clone, Args)]
pub struct JobFlags {
    /// How long Kubernetes has to place a pod on the node that Slurm granted.
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    pub placement_timeout: Duration,
    /// How long a pod may hold a running job before its app starts, not counting image pulls. 0 is no limit.
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = limit)]
    pub start_timeout: Duration,
    /// How long a pod may hold a running job while its app keeps crashing. 0 is no limit.
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = limit)]
    pub idle_timeout: Duration,
    /// What becomes of a pod whose job is suspended: `freeze` it where the node agent can and else stop it, always `stop` it, or `keep` it running and say so.
    #[arg(long, value_name = "POLICY", default_value = "freeze")]
    pub on_suspend: OnSuspend,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OnSuspend {
    Freeze,
    Stop,
    Keep,
}

impl JobFlags {
    /// How long a gated pod's job waits for its first heartbeat. The pod is yet to be placed, and then to get its sandbox.
    pub(crate) fn first_lease_seconds(&self, lease_seconds: u64) -> u64 {
        const SANDBOX_TIMEOUT: Duration = Duration::from_secs(60);
        lease_seconds.max(self.placement_timeout.saturating_add(SANDBOX_TIMEOUT).as_secs())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_lease_does_not_cut_a_placement_short() {
        let first = |lease| {
            common::flags::parse::<JobFlags>(&[])
                .unwrap()
                .first_lease_seconds(lease)
        };
        assert_eq!([300, 10].map(first), [300, 180]);
    }
}
