//! What others know of `scripts/keeper/`: the signals that it takes, and the files in its directory.

use crate::units::signal::{self, WarningSignal};

/// The keeper's working directory has this name, followed by `JOB.` and a random part.
pub const DIRECTORY: &str = "k8s-slurm-injector.";
/// The keeper removes it, and starts its lease anew.
pub const BEAT_FILE: &str = "beat";
/// Followed by the UID of a pod that the keeper is to wait for.
pub const POD_FILE: &str = "pod.";
/// It appears when the job has ended.
pub const ENDING_FILE: &str = "ending";
/// Followed by a pod's UID. It holds an [`Outcome`](crate::api::Outcome), and SIGCONT has the keeper read it.
pub const OUTCOME_FILE: &str = "outcome.";
/// Followed by the name of a signal that the keeper has had.
pub const SIGNAL_FILE: &str = "signal.";

/// These reach the app as they are.
pub const PASSED_SIGNALS: [&str; 7] = ["HUP", "INT", "QUIT", "USR1", "USR2", "ALRM", "XCPU"];
/// Stands for any other signal that the key `signal` names. The keeper would take SIGTERM for the job's end.
pub const SUBSTITUTE_SIGNAL: &str = "WINCH";
/// Slurm sends it before it suspends a job.
pub const SUSPEND_SIGNAL: &str = "TSTP";
/// Ends the lease.
pub const RELEASE_SIGNAL: &str = "URG";

/// Those that the keeper records for the node's agent.
pub fn recorded_signals() -> impl Iterator<Item = &'static str> {
    PASSED_SIGNALS.into_iter().chain([SUBSTITUTE_SIGNAL, SUSPEND_SIGNAL])
}

/// The value of `sbatch --signal` that reaches the keepers: the batch script, or on several nodes a step.
pub fn signal_option(warning: WarningSignal, nodes: u32) -> String {
    let flags = match (warning.overlaps_reservations, nodes > 1) {
        (true, true) => "R:",
        (true, false) => "RB:",
        (false, true) => "",
        (false, false) => "B:",
    };
    // Slurm does not know the substitute by its name.
    let name = match signal::name(warning.number).filter(|name| PASSED_SIGNALS.contains(name)) {
        Some(name) => name.to_owned(),
        None => signal::number(SUBSTITUTE_SIGNAL).unwrap_or_default().to_string(),
    };
    format!("{flags}{name}@{}", warning.seconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_signal_goes_to_the_keeper_and_is_never_one_that_means_something_else_to_it() {
        let option = |text, nodes| signal_option(WarningSignal::parse(text).unwrap(), nodes);
        assert_eq!(option("10", 1), "B:USR1@60");
        assert_eq!(option("B:USR1@90", 2), "USR1@90");
        assert_eq!(option("R:TERM@5", 1), "RB:28@5");
        assert_eq!(option("URG", 1), "B:28@60");
    }
}
