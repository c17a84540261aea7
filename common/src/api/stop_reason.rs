//! Why a pod is stopped.

/// A variant's name is the value of the `stopped` annotation and of the metric's label. Pods store it, so it stays.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
pub enum StopReason {
    Cancelled,
    Preempted,
    TimeLimit,
    NodeFailure,
    Suspended,
    Requeued,
    /// While a job completes, Slurm does not say how it ended.
    Ended,
    Gone,
    /// Kubernetes did not put the pod on its job's node.
    Unplaceable,
    /// Slurm cannot serve the request.
    Refused,
    /// The app did not start within `--start-timeout`.
    StartTimeout,
    /// The app kept crashing for `--idle-timeout`.
    IdleTimeout,
}

const EVENT_PREFIX: &str = "Slurm";

impl StopReason {
    /// The reason of the Event and of the pod's condition.
    pub fn event_reason(self) -> String {
        format!("{EVENT_PREFIX}{self}")
    }

    pub fn from_event_reason(reason: &str) -> Option<Self> {
        reason.strip_prefix(EVENT_PREFIX)?.parse().ok()
    }

    /// Whether Slurm ended the job, and not we.
    pub fn is_slurms(self) -> bool {
        !matches!(
            self,
            Self::Unplaceable | Self::Refused | Self::StartTimeout | Self::IdleTimeout
        )
    }

    /// A refusal or a timeout is the pod's own fault, so a Job should count it.
    pub fn is_disruption(self) -> bool {
        self.is_slurms() || self == Self::Unplaceable
    }

    pub fn describe(self, job: u32) -> String {
        let what = match self {
            Self::Cancelled => "was cancelled",
            Self::Preempted => "was preempted",
            Self::TimeLimit => "reached its time limit",
            Self::NodeFailure => "lost a node",
            Self::Suspended => "was suspended",
            Self::Requeued => "was put back in the queue",
            Self::Ended => "was cancelled or has ended",
            Self::Gone => "is no longer known to Slurm",
            Self::Unplaceable | Self::StartTimeout | Self::IdleTimeout => "was released",
            Self::Refused => "was refused",
        };
        format!("Slurm job {job} {what}")
    }
}
