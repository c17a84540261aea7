//! The resource as users write it. The field names are the Flux Operator's, so that its manifests carry over.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PodSecurityContext, Toleration};
use kube::CustomResource;
use kube::core::Object;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::container::{Amounts, Container};
use super::flux::{Flux, LARGEST};
use super::status::Status;

/// About a year. No partition would take it as a time limit, so it stands for "not set".
pub const NO_DEADLINE: i64 = 31_500_000;
pub const MOST_CONTAINERS: usize = 16;

/// Of either group, in our own meanings.
pub type MiniCluster = Object<MiniClusterSpec, Status>;

/// Pods with stable names that act as one small HPC cluster, on nodes that Slurm grants together.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "k8s-slurm-injector.io",
    version = "v1alpha1",
    kind = "MiniCluster",
    root = "Definition",
    shortname = "smc",
    doc = "Pods with stable names that act as one small HPC cluster, on nodes that Slurm grants together.",
    namespaced,
    status = "Status",
    scale(
        spec_replicas_path = ".spec.size",
        status_replicas_path = ".status.size",
        label_selector_path = ".status.selector"
    ),
    printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#,
    printcolumn = r#"{"name": "Size", "type": "integer", "jsonPath": ".spec.size"}"#,
    printcolumn = r#"{"name": "Up", "type": "integer", "jsonPath": ".status.size"}"#,
    printcolumn = r#"{"name": "JobID", "type": "string", "jsonPath": ".status.jobid"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1}"#
)]
#[serde(rename_all = "camelCase")]
pub struct MiniClusterSpec {
    /// The number of pods. It is the only field that can change, and `kubectl scale` sets it.
    #[serde(default = "one")]
    #[schemars(range(min = 1, max = LARGEST))]
    pub size: u32,
    /// The pods that share one Slurm job, and so the least size. By default the first `size`.
    #[schemars(range(min = 1, max = LARGEST))]
    pub min_size: Option<u32>,
    /// The greatest size. By default the first `size`.
    #[schemars(range(min = 1, max = LARGEST))]
    pub max_size: Option<u32>,
    /// Tasks over the whole cluster. Each pod asks Slurm for its share of them. 0 means one for each pod.
    #[serde(default = "one")]
    #[schemars(range(max = 1_000_000))]
    pub tasks: u32,
    /// How long the pods may run, not counting the wait in the queue. It is also Slurm's time limit. The default
    /// leaves both to the partition.
    #[serde(default = "no_deadline")]
    #[schemars(range(min = 1, max = i32::MAX))]
    pub deadline_seconds: i64,
    /// How often a command that fails is run again, in the same pods and the same Slurm job.
    #[schemars(range(max = i32::MAX))]
    pub backoff_limit: Option<u32>,
    /// Keeps the pods up for `kubectl exec`, with or without a command, until the MiniCluster is deleted.
    #[serde(default)]
    pub interactive: bool,
    /// Deletes the pods, and so their logs, when the MiniCluster has finished.
    #[serde(default)]
    pub cleanup: bool,
    /// Labels for the Job.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub job_labels: BTreeMap<String, String>,
    /// Lets the containers of a pod see each other's processes.
    #[serde(default)]
    pub share_process_namespace: bool,
    /// The containers of every pod. The main one is that with `launcher` or `runFlux`, else the first. The others run
    /// beside it and end with it.
    #[schemars(length(min = 1, max = MOST_CONTAINERS))]
    pub containers: Vec<Container>,
    /// The containers of one more pod, `NAME-services`, which runs until the MiniCluster has finished.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = MOST_CONTAINERS))]
    pub services: Vec<Container>,
    #[serde(default)]
    pub network: Network,
    #[serde(default)]
    pub logging: Logging,
    #[serde(default)]
    pub archive: Archive,
    #[serde(default)]
    pub pod: PodSettings,
    #[serde(default)]
    pub flux: Flux,
}

fn one() -> u32 {
    1
}

fn no_deadline() -> i64 {
    NO_DEADLINE
}

/// How the pods find each other.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    /// The headless Service that gives the pods their names. MiniClusters of one namespace can share it.
    #[schemars(length(max = 63), pattern(r"^[a-z]([-a-z0-9]*[a-z0-9])?$"))]
    pub headless_name: String,
    /// Lets a pod beyond `minSize` share a node with another. The pods of the Slurm job never do.
    pub disable_affinity: bool,
}

impl Default for Network {
    fn default() -> Self {
        Self {
            headless_name: "flux-service".into(),
            disable_affinity: false,
        }
    }
}

/// What the pods' logs show.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Logging {
    /// Traces the entry scripts, and has Flux report on the job.
    pub debug: bool,
    /// Leaves out our own progress, the hooks' stdout and Flux's log.
    pub quiet: bool,
    /// Ends the container when a hook fails.
    pub strict: bool,
    /// Reports how long the command took.
    pub timed: bool,
    /// Logs the socket events of Flux's network.
    pub zeromq: bool,
}

/// Carries Flux's job history from one MiniCluster to the next.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Archive {
    /// A file or directory on a volume. Rank 0 loads the archive if it exists, and writes it at the end.
    pub path: Option<String>,
}

/// Settings for every pod.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSettings {
    /// Labels. The `k8s-slurm-injector/` keys can go here.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Annotations. The `k8s-slurm-injector/` keys can go here.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// Labels that the nodes must have.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// The request and limit of the main container, for each resource that it does not name itself.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub resources: Amounts,
    /// The pods' service account.
    pub service_account_name: Option<String>,
    /// The scheduler that binds the pods to the nodes that Slurm picked.
    pub scheduler_name: Option<String>,
    /// For each label, the values of which a node must have one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_affinity: BTreeMap<String, Vec<String>>,
    /// The taints that the pods tolerate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// The pods' runtime class.
    pub runtime_class_name: Option<String>,
    /// As in a pod.
    pub security_context: Option<PodSecurityContext>,
    /// `Never`, or `OnFailure` for a `backoffLimit` of 100 by default.
    pub restart_policy: Option<String>,
    /// Whether the containers get the service account's token.
    pub automount_service_account_token: Option<bool>,
    /// `ClusterFirst` or `ClusterFirstWithHostNet`.
    pub dns_policy: Option<String>,
    /// Shares the node's IPC namespace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "hostIPC")]
    pub host_ipc: bool,
    /// Shares the node's PID namespace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    #[serde(rename = "hostPID")]
    pub host_pid: bool,
}
