//! Why a pod waits or was stopped: a code for programs, and a message for people.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::keys::annotation;
use super::protocol::UNIDENTIFIED_GPUS;
use crate::text::one_line;

/// A variant's name is the value of the `reason-code` annotation. Pods store it, so it stays.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum ReasonCode {
    /// The message is Slurm's own reason for the job, such as `Priority`.
    Slurm,
    /// The namespace has no Slurm user, or its user's login is refused.
    NoLogin,
    QueueUnreadable,
    /// Another scheduling gate than ours is on the pod.
    OtherGates,
    GangIncomplete,
    /// The pod differs from its gang, or the gang has no rank for it.
    GangMismatch,
    /// No node, partition or volume suits the pod, as far as is known.
    NoPlacement,
    /// Pods that wait in Slurm's queue fill the nodes in Kubernetes.
    NoRoom,
    /// A ResourceQuota limits the pod's GPUs, so the leader submits its job.
    QuotaCheck,
    /// The job does not fit in a ResourceQuota.
    Quota,
    /// `sbatch` failed, and may work later.
    NotSubmitted,
    /// The job runs, and Slurm has not told what it holds.
    GrantUnreadable,
    /// The job is suspended, and the message says by whom.
    Suspended,
    /// The pod runs without a job, on a node that Slurm does not know.
    NoJobNeeded,
    /// The pod is not injected, and is kept off the shared nodes.
    KeptOffSharedNodes,
    /// The pod was stopped, since nothing on its node tells which GPUs Slurm granted.
    UnidentifiedGpus,
    /// The pod was stopped, and Slurm has not told how its job ended.
    Unexplained,
    /// The pod was stopped for any other cause, which its `stopped` annotation names.
    Stopped,
    /// Another release wrote the reason, with no code or one that we do not know.
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reason {
    pub code: ReasonCode,
    pub message: String,
}

impl Reason {
    pub fn new(code: ReasonCode, message: impl AsRef<str>) -> Self {
        let message = one_line(message.as_ref());
        Self { code, message }
    }

    pub fn read(annotations: &BTreeMap<String, String>) -> Option<Self> {
        let message = annotations.get(annotation::REASON)?.clone();
        let code = match annotations.get(annotation::REASON_CODE) {
            Some(code) => code.parse().unwrap_or(ReasonCode::Other),
            None => code_from_message(&message, annotations),
        };
        Some(Self { code, message })
    }

    /// A merge patch of both annotations, which sets the reason or clears it.
    pub fn patch(reason: Option<&Self>) -> Map<String, Value> {
        Map::from_iter([
            (annotation::REASON.into(), json!(reason.map(|it| &it.message))),
            (
                annotation::REASON_CODE.into(),
                json!(reason.map(|it| it.code.to_string())),
            ),
        ])
    }
}

/// For a pod whose reason is from before 0.2.0, which wrote no code. Nothing else may read a message.
fn code_from_message(message: &str, annotations: &BTreeMap<String, String>) -> ReasonCode {
    let starts = |start| message.starts_with(start);
    match () {
        _ if starts(UNIDENTIFIED_GPUS) => ReasonCode::UnidentifiedGpus,
        _ if annotations.contains_key(annotation::STOPPED) => ReasonCode::Stopped,
        _ if starts("gang ") && message.contains(" waits for ") => ReasonCode::GangIncomplete,
        _ if starts("Kubernetes has no room") => ReasonCode::NoRoom,
        _ if starts("the ResourceQuota") => ReasonCode::Quota,
        _ if starts("cannot read what job") => ReasonCode::GrantUnreadable,
        // Our other messages start in lower case.
        _ if annotations.contains_key(annotation::JOB_ID) && message.starts_with(char::is_uppercase) => {
            ReasonCode::Slurm
        }
        _ => ReasonCode::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_is_read_only_where_there_is_no_code() {
        let read = |message: &str, (name, value): (&str, &str)| {
            let annotations = [(annotation::REASON, message), (name, value)].map(|(k, v)| (k.into(), v.into()));
            Reason::read(&annotations.into()).unwrap().code
        };
        let (job, gang) = ((annotation::JOB_ID, "7"), "gang g waits for 1 more pod of 2");
        assert_eq!(read(gang, job), ReasonCode::GangIncomplete);
        assert_eq!(read("Kubernetes has no room for it: pods", job), ReasonCode::NoRoom);
        assert_eq!(read("Priority", job), ReasonCode::Slurm);
        assert_eq!(read(gang, (annotation::REASON_CODE, "Quota")), ReasonCode::Quota);
        assert_eq!(read(gang, (annotation::REASON_CODE, "Later")), ReasonCode::Other);
    }
}
