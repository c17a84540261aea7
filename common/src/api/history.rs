//! What `kubectl slurm history` asks the webhook, and the answer. A field may be added with a default, and never renamed.

use serde::{Deserialize, Serialize};

use crate::Epoch;

/// It takes the parameter `since`, an [`Epoch`]. The namespace is that of the token's service account.
pub const PATH: &str = "/v1/history";
/// How far back it goes.
pub const LONGEST_SECONDS: Epoch = 366 * 86_400;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct History {
    pub pods: Vec<PastPod>,
    /// Older ones were left out.
    pub is_truncated: bool,
}

/// A pod or a gang whose job has ended.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PastPod {
    pub name: String,
    pub job: u32,
    pub user: String,
    pub account: String,
    pub partition: String,
    /// A host list. Absent if the job never started.
    pub nodes: Option<String>,
    pub node_count: u64,
    /// Slurm's word.
    pub state: String,
    pub exit_code: Option<u32>,
    /// What the comment adds: `OOMKilled`, `Preempted` or `TimeLimit`.
    pub cause: Option<String>,
    pub submit: String,
    pub end: String,
    pub wait_seconds: u64,
    pub run_seconds: u64,
    pub time_limit_seconds: Option<u64>,
    /// Of all nodes together, as are the CPUs.
    pub gpus: u64,
    pub gpu_hours: f64,
    /// They are no part of `gpus`, since Slurm does not record how many a GPU had.
    pub shards: u64,
    pub cpus: Option<u64>,
    pub cpu_seconds: Option<f64>,
    /// Of one node, as is the peak.
    pub memory_mib: Option<u64>,
    pub peak_memory_mib: Option<u64>,
}
