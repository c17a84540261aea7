//! What `kubectl slurm` asks the webhook, and the answers.
//!
//! The plugin may be of another release, so a field may be added with a default, and never renamed.

use serde::{Deserialize, Serialize};

use super::request::GpuOption;
use crate::ssh;

/// The proxy removes `Authorization`.
pub const TOKEN_HEADER: &str = "x-slurm-injector-token";

/// Neither the API server nor the shims' API accepts it.
pub const AUDIENCE: &str = "k8s-slurm-injector/inspection";

/// Answers with the public key of the users' authority, and needs no token. It takes the parameter `user`.
pub const ENROLL_PATH: &str = "/v1/enroll";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Question {
    Nodes,
    Checkup,
}

impl Question {
    pub fn at(path: &str) -> Option<Self> {
        [Self::Nodes, Self::Checkup]
            .into_iter()
            .find(|question| question.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Nodes => "/v1/nodes",
            Self::Checkup => "/v1/checkup",
        }
    }

    /// The service account whose token must be shown, and the Role that lets a user ask.
    pub fn account(self) -> &'static str {
        match self {
            Self::Nodes => "k8s-slurm-injector-viewer",
            Self::Checkup => "k8s-slurm-injector-doctor",
        }
    }
}

/// Otherwise its node is one without an agent.
pub fn can_hold_pods(agent: &super::agent::Status) -> bool {
    !agent.problems.iter().any(|problem| problem.is_fatal)
}

pub const SLURM_PROGRAMS: [&str; 5] = ["sbatch", "scancel", "scontrol", "squeue", "srun"];

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Checkup {
    pub version: String,
    pub shim_image: String,
    pub ssh_secret: String,
    pub user: String,
    /// Why the site's key cannot be used. No host is tried then.
    pub key_trouble: Option<String>,
    pub public_key: String,
    pub known_hosts_given: bool,
    pub certificates_on: bool,
    pub grace_capped: bool,
    pub guard_taint: Option<String>,
    pub guard_exempt_namespaces: Vec<String>,
    /// Whether pods that are not injected are kept from the shared nodes' GPUs.
    pub guards_gpus: bool,
    /// Those from which a container runtime reads devices.
    pub device_variables: Vec<String>,
    /// The extended resources that `--gpu-resources` maps.
    pub gpu_resources: Vec<String>,
    /// The variable of the GPUs that the `ngpus` key gives.
    pub gpu_variable: String,
    pub gpu_device_prefix: String,
    pub runtime_class: Option<String>,
    /// Why the API server refuses the agent's pod.
    pub agent_refusal: Option<String>,
    pub hosts: Vec<Host>,
    /// Absent if no host could run Slurm's commands.
    pub slurm: Option<Result<SlurmFacts, String>>,
    /// Absent if no host let the site's user in.
    pub accounting: Option<AccountingFacts>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Host {
    pub name: String,
    /// The first step that failed. Here and in `twins`, the name is from the first release, whose plugin reads it.
    pub trouble: Option<LoginFailure>,
    /// The programs that are not on its PATH, if it could be asked.
    pub missing: Option<Vec<String>>,
    /// Why a certificate could be a shell there, and the way out.
    pub danger: Option<(String, String)>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LoginFailure {
    Unreachable(String),
    /// With its line for `known_hosts`.
    UnknownHost(String),
    /// With the fingerprint that it showed.
    HostKeyChanged(String),
    KeyRefused,
    /// The login worked, and a command did not.
    NoShell(String),
    CertificateRefused,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SlurmFacts {
    pub cluster: String,
    pub version: String,
    pub kill_wait_seconds: i64,
    pub nodes: Vec<String>,
    /// One for each of Kubernetes' nodes.
    pub twins: Vec<NodeMapping>,
    /// Those of Kubernetes' nodes on which Slurm has GPUs of the kind that the `ngpus` key gives.
    pub gpu_nodes: Vec<String>,
    /// Those of Kubernetes' nodes whose agent can hold pods.
    pub agent_nodes: Vec<String>,
    /// The option that `--gpu-option` names, and the others if Slurm did not take that. None if it has no GPU.
    pub gpu_options: Vec<GpuOptionTrial>,
}

/// What `sbatch --test-only` said to a job of one GPU.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GpuOptionTrial {
    pub option: GpuOption,
    pub failure: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeMapping {
    pub kubernetes: String,
    pub annotation: Option<String>,
    pub slurm: Option<String>,
    pub control_plane: bool,
}

/// What Accounts and Users depend on. Of the key, the login and the database, none is tried after one has failed.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AccountingFacts {
    pub enabled: bool,
    pub admin_levels: bool,
    /// The user that runs `sacctmgr`.
    pub user: String,
    /// Why the webhook cannot list Accounts and Users, or write to them.
    pub kubernetes_failure: Option<String>,
    pub resources: u64,
    pub unready: Vec<UnreadyResources>,
    pub key_failure: Option<String>,
    pub public_key: String,
    pub login_failure: Option<LoginFailure>,
    pub lacks_sacctmgr: bool,
    pub database: Option<Result<DatabaseFacts, String>>,
}

/// The Accounts and Users that are not Ready for one reason.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct UnreadyResources {
    pub reason: String,
    pub count: u64,
    /// The first of them, and its message.
    pub example: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DatabaseFacts {
    /// Of the user that runs `sacctmgr`. Absent if slurmdbd does not know that user.
    pub admin_level: Option<String>,
    /// The accounts of which it is a coordinator.
    pub coordinates: Vec<String>,
    /// Why it cannot read every record.
    pub read_failure: Option<String>,
    /// The records did not come in time for this answer. The controller waits longer.
    pub is_slow: bool,
    pub clusters: Vec<String>,
    /// This and the rest are absent if slurmctld does not answer.
    pub home_cluster: Option<String>,
    pub slurm_user: Option<String>,
    pub enforces_limits: Option<bool>,
}

impl Checkup {
    /// Nothing if Slurm could not be asked.
    pub fn facts(&self) -> Option<&SlurmFacts> {
        self.slurm.as_ref()?.as_ref().ok()
    }

    /// The nodes that both systems know, by Kubernetes' names.
    pub fn shared_nodes(&self) -> Vec<&str> {
        let twins = self.facts().into_iter().flat_map(|facts| &facts.twins);
        let shared = twins.filter(|node| node.slurm.is_some());
        shared.map(|node| node.kubernetes.as_str()).collect()
    }

    pub fn has_agent_on(&self, node: &str) -> bool {
        self.facts()
            .is_some_and(|it| it.agent_nodes.iter().any(|name| name == node))
    }
}

impl From<ssh::Error> for LoginFailure {
    fn from(error: ssh::Error) -> Self {
        match error {
            ssh::Error::Unreachable { cause, .. } => Self::Unreachable(cause),
            ssh::Error::UnknownHost { line, .. } => Self::UnknownHost(line),
            ssh::Error::HostKeyChanged { fingerprint, .. } => Self::HostKeyChanged(fingerprint),
            ssh::Error::KeyRefused { .. } | ssh::Error::EncryptedKey | ssh::Error::BadKey(_) => Self::KeyRefused,
            ssh::Error::CertificateRefused { .. } => Self::CertificateRefused,
            ssh::Error::Lost(cause) => Self::NoShell(cause),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeView {
    /// Slurm's.
    pub name: String,
    pub kubernetes_name: Option<String>,
    /// Whether it has an agent that can hold pods.
    pub agent: bool,
    pub state: String,
    pub reason: Option<String>,
    /// Whether it takes new jobs.
    pub available: bool,
    pub partitions: Vec<String>,
    pub cpus: u64,
    pub used_cpus: u64,
    pub memory_mib: u64,
    pub used_memory_mib: u64,
    pub gpus: Vec<GpuView>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GpuView {
    pub index: u32,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub in_use: bool,
    /// Absent from a GPU in use where Slurm hides the job from our account.
    pub holder: Option<HolderView>,
    /// Present while jobs hold shards of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shards: Option<ShardsView>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ShardsView {
    pub all: u64,
    pub used: u64,
    /// Those that Slurm shows to our account.
    pub holders: Vec<SharerView>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SharerView {
    pub shards: u64,
    #[serde(flatten)]
    pub holder: HolderView,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HolderView {
    pub job: u32,
    pub user: String,
    pub name: String,
    pub end: Option<String>,
    /// `NAMESPACE/NAME`.
    pub pod: Option<String>,
}
