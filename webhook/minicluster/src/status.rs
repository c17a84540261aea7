//! A MiniCluster's status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Why a MiniCluster is in its phase.
#[derive(Debug, Clone, PartialEq, Eq, strum::Display)]
pub enum Reason {
    Creating,
    NameTaken,
    CreateFailed,
    Queued,
    PodsRefused,
    Starting,
    Running,
    Succeeded,
    Invalid,
    JobDeleted,
    PodLost,
    StoppedBySlurm,
    CommandFailed,
    /// Kubernetes' own word for why the Job or a pod failed, such as `Evicted`.
    #[strum(to_string = "{0}")]
    Kubernetes(String),
}

impl Reason {
    pub fn phase(&self) -> ClusterPhase {
        use Reason::*;
        match self {
            Creating | NameTaken | CreateFailed => ClusterPhase::Pending,
            Queued | PodsRefused => ClusterPhase::Queued,
            Starting => ClusterPhase::Starting,
            Running => ClusterPhase::Running,
            Succeeded => ClusterPhase::Succeeded,
            Invalid | JobDeleted | PodLost | StoppedBySlurm | CommandFailed | Kubernetes(_) => ClusterPhase::Failed,
        }
    }

    pub fn because(self, message: impl AsRef<str>) -> Progress {
        let message = common::text::one_line(message.as_ref());
        Progress { reason: self, message }
    }
}

/// Where a MiniCluster stands.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Progress {
    pub reason: Reason,
    pub message: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ClusterPhase {
    #[default]
    Pending,
    Queued,
    Starting,
    Running,
    Succeeded,
    Failed,
}

impl ClusterPhase {
    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

/// What the controller last saw.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    /// Pending until the Job exists, Queued until Slurm grants the nodes, Starting until the pods have met.
    pub phase: ClusterPhase,
    /// The phase in words: what it waits for, or how it ended.
    pub message: String,
    /// The id of the Slurm job that the first `minimumSize` pods share. Empty until it is submitted.
    pub jobid: String,
    /// The pods that are up.
    pub size: u32,
    /// The least size.
    pub minimum_size: u32,
    /// The greatest size.
    pub maximum_size: u32,
    /// The label selector of the pods.
    pub selector: String,
    /// Queued, Running and Finished, and in the Flux Operator's group its five too.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

impl Status {
    pub fn finished(&self) -> Option<&Condition> {
        self.conditions
            .iter()
            .find(|condition| condition.type_ == "Finished" && self.phase.is_final())
    }
}
