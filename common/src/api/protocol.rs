//! What passes between the webhook and a shim.
//!
//! Shims outlive webhook releases. Within `/v1` a field may be added with a default, a kind of report, and a call.
//! Nothing else may change.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::Epoch;
use crate::ssh::Endpoint;

pub const PORT: u16 = 8444;
/// It answers 409 while the shim needs no session, since the webhook submits the job and it has not been granted.
pub const CREDENTIALS_PATH: &str = "/v1/credentials";
pub const REPORT_PATH: &str = "/v1/report";
/// Answers with the pod's [`Outcome`](super::Outcome), or with null.
pub const OUTCOME_PATH: &str = "/v1/outcome";
/// Answers whether the pod has been deleted or stopped. The kubelet tells a sidecar that only after the app has gone.
pub const STOPPING_PATH: &str = "/v1/stopping";
/// The audience of the pod's token. The API server itself does not accept it.
pub const AUDIENCE: &str = "k8s-slurm-injector";

pub const SHIM_CONTAINER: &str = "slurm-shim";
pub const WAIT_CONTAINER: &str = "slurm-wait";
pub const POD_VOLUME: &str = "slurm-shim-pod";
pub const STATE_VOLUME: &str = "slurm-shim-state";
/// A projected volume: the token, the signed grant, and one file for each annotation in `SHIM_ANNOTATIONS`.
pub const POD_DIR: &str = "/slurm-injector/pod";
/// An emptyDir that outlives the shim's restarts.
pub const STATE_DIR: &str = "/slurm-injector/state";
/// The emptyDir's `sizeLimit`. A shim that overruns it has the kubelet evict the pod.
pub const STATE_LIMIT_BYTES: usize = 1 << 20;

pub const SHIM_ANNOTATIONS: [&str; 10] = {
    use crate::api::keys::annotation::*;

    [
        JOB_ID, STATE, REASON, START, END, GRANTED, STOPPED, WARNING, AGENT, WAITED,
    ]
};

/// A line of the shim's log, which `kubectl slurm doctor` looks for.
pub const KEEPER_IS_BLIND: &str = "The job's keeper cannot see this pod's processes, so it goes by heartbeats alone.";
/// Starts the reason of a pod whose GPUs cannot be named, which `kubectl slurm doctor` looks for.
pub const UNIDENTIFIED_GPUS: &str = "Nothing shows which GPUs Slurm granted";
/// Why a shim reports [`Report::WrongGpus`].
pub const WRONG_GPUS: &str = "Nothing confirms that the GPUs which the job's owner names are the granted ones. \
    Give the login host the nodes' gres.conf, with each GPU's File= in it, and check that user's login scripts";

/// What `slurm-shim devices` prints: the GPUs' device files in its container.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Devices {
    /// The N of each `/dev/nvidiaN`, with its UUID if the driver tells it.
    pub nvidia: BTreeMap<u32, Option<String>>,
    /// The N of each `/dev/dri/renderDN`.
    pub render: BTreeSet<u32>,
}

/// The shim's environment.
pub mod env {
    /// The [`Request`](crate::api::request::Request), as JSON.
    pub const REQUEST: &str = "SLURM_SHIM_REQUEST";
    /// `host:port` of the webhook.
    pub const WEBHOOK: &str = "SLURM_SHIM_WEBHOOK";
    /// `ip:port` of the same, for pods that have no cluster DNS.
    pub const WEBHOOK_IP: &str = "SLURM_SHIM_WEBHOOK_IP";
    /// The PEM certificate that vouches for the webhook.
    pub const AUTHORITY: &str = "SLURM_SHIM_AUTHORITY";
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CredentialsRequest {
    pub public_key: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CredentialsResponse {
    Credentials(Credentials),
    /// The pod runs without a job, for this reason.
    NoJob(String),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    pub endpoints: Vec<Endpoint>,
    pub known_hosts: String,
    pub user: String,
    pub proof: Proof,
    pub renew_at: Epoch,
    /// Until when the session script submits. It is 0 once the pod has a job, or if the webhook submits for it.
    pub submit_until: Epoch,
    pub heartbeat_seconds: u64,
    pub stop_on_suspend: bool,
    /// For how long Slurm lets the job run past its time limit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub over_time_seconds: Epoch,
    /// A login host takes certificates only of ECDSA keys, as in FIPS mode.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs_ecdsa: bool,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Proof {
    /// A certificate for the shim's key, whose forced command is the session script.
    Certificate(String),
    /// The namespace's own key, and the session script as a plain command.
    OwnKey { key: String, command: String },
}

/// A shim's news. It concerns the shim's own pod alone, and no grant follows from it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Report {
    /// `sbatch` failed, in these words. The leader is to submit the job in its turn, and to judge a refusal.
    Deferred(String),
    /// The pod is stopped at once, which its tenant could do anyway. The reason is absent if Slurm was not asked.
    Ending { job: u32, reason: Option<String> },
    /// The job is over, and the node's agent is stopping the app. `Ending` follows once it has.
    Stopping { job: u32 },
    /// In place of that `Ending`: the agent went this many seconds after the app's SIGTERM.
    AgentLost { job: u32, seconds: u32 },
    /// Whether the node's agent holds the pod, where the pod's annotation says otherwise.
    Agent { holds: bool },
    /// The job has been in the queue for a while, and is not on the pod's record.
    Unseen { job: u32 },
    /// The keeper cannot see the pod's processes.
    Blind,
    /// The grant's GPUs are not those that the driver has at Slurm's indexes, so the pod does not start.
    WrongGpus { job: u32 },
}
