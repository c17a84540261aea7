//! How a pod ended. The webhook tells the shim, and the shim tells the keeper, which ends the job accordingly.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::StopReason;
use crate::Epoch;

/// Starts the line that the tether and the agent take.
const WORD: &str = "outcome";
/// What a shell gives a process that SIGTERM has ended.
const TERMINATED: u8 = 143;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    /// It tells a gang's first failure from the rest.
    pub at: Epoch,
    pub code: u8,
    pub cause: Cause,
}

/// `scripts/accounting.sh` knows these by name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString)]
pub enum Cause {
    Exited,
    #[strum(serialize = "OOMKilled")]
    OutOfMemory,
    Preempted,
    TimeLimit,
}

impl Outcome {
    /// For a pod that is stopped while its job still runs, so that it has time to save. Nothing for any other reason.
    pub fn of_early_stop(reason: &str, at: Epoch) -> Option<Self> {
        let cause = match reason.parse().ok()? {
            StopReason::Preempted => Cause::Preempted,
            StopReason::TimeLimit => Cause::TimeLimit,
            _ => return None,
        };
        Some(Self {
            at,
            code: TERMINATED,
            cause,
        })
    }

    pub fn is_early_stop(self) -> bool {
        matches!(self.cause, Cause::Preempted | Cause::TimeLimit)
    }

    pub fn to_line(self) -> String {
        format!("{WORD} {self}")
    }

    pub fn from_line(line: &str) -> Option<Self> {
        let [WORD, at, code, cause] = Vec::from_iter(line.split(' '))[..] else {
            return None;
        };
        Some(Self {
            at: at.parse().ok()?,
            code: code.parse().ok()?,
            cause: cause.parse().ok()?,
        })
    }
}

/// As the keeper's file holds it.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.at, self.code, self.cause)
    }
}
