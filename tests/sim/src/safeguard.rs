//! The mechanisms on which the promises rest. One is switched off by a flag of the product's, or else by a fake that
//! ignores it, so that the product needs no switch that a site could find.

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumIter, strum::EnumString)]
pub enum Safeguard {
    /// The init container holds the app back until the grant.
    Gate,
    /// The variable names the granted GPUs.
    DeviceVariable,
    /// The agent refuses a container whose job does not run.
    CreationCheck,
    /// A script submits only if it finds no job of the name.
    SearchByName,
    /// A second job of the name waits for the first.
    Singleton,
    /// A shim ends its job when its pod ends.
    Release,
    Reaper,
    Lease,
    /// A pod that cannot start gives its job back.
    StartTimeout,
    /// After SIGTERM a keeper stays until the pod has gone.
    Linger,
    /// The tether tells the shim of the job's end.
    Tether,
    /// The leader finds a job's end in the queue.
    QueueWatch,
    /// A shim that is cut off from the webhook has the kubelet evict its pod.
    Eviction,
    GraceCap,
    /// The time limit is enforced by the clock while Slurm cannot be asked.
    Clock,
    /// The agent kills an app that outstays its grace period.
    AgentKill,
    /// The agent looks for another job on a pod's GPUs.
    SuccessorCheck,
    /// A pod that no agent freezes is stopped.
    StopOnSuspend,
    /// The agent freezes a pod with its job.
    Freeze,
    /// It thaws one that has the kubelet's SIGTERM.
    ThawOnSigterm,
    /// It tells the shim that it stops the app, so that the kubelet does not too.
    StoppingNews,
    /// A keeper needs no free inode to show its job's end.
    SpareFile,
    /// Admission fails a pod that Slurm stopped, if its kubelet reports a success.
    SuccessCheck,
    /// A failed `squeue` is told from an empty one.
    ExitStatus,
    /// A keeper outlasts its lease while the pod has processes.
    ProcessCheck,
    /// A new agent thaws what the last one left frozen.
    ThawOnStart,
    ThawOnExit,
    /// The shim hears that its pod is frozen, and so has it stopped if no agent comes back.
    FrozenNews,
    /// No pod is frozen until its liveness probe fails.
    ProbeLimit,
    /// The shim tells the webhook whether an agent holds its pod.
    AgentReport,
    /// A pod's certificate runs only the session script.
    ForcedCommand,
    /// A gang's member cannot cancel the job.
    CancelRight,
}

impl Safeguard {
    pub fn promise(self) -> u8 {
        use Safeguard::*;
        match self {
            Gate | DeviceVariable | CreationCheck => 1,
            SearchByName | Singleton => 2,
            Release | Reaper | Lease | StartTimeout => 3,
            Linger | Tether | QueueWatch | Eviction | GraceCap | Clock | AgentKill | SuccessorCheck | StopOnSuspend
            | Freeze | ThawOnSigterm | StoppingNews | SpareFile | SuccessCheck => 4,
            ExitStatus | ProcessCheck | ThawOnStart | ThawOnExit | FrozenNews | ProbeLimit | AgentReport => 5,
            ForcedCommand | CancelRight => 6,
        }
    }

    pub(crate) fn flag(self) -> Option<&'static str> {
        match self {
            Self::Linger => Some("--no-linger"),
            Self::GraceCap => Some("--cap-grace-period=false"),
            Self::StopOnSuspend => Some("--on-suspend=keep"),
            Self::StartTimeout => Some("--start-timeout=1000h"),
            _ => None,
        }
    }
}
