//! What passes between a node's agent and the webhook, the shims and the plugin.
//!
//! Each may be of another release, so a field may be added with a default, and a kind of news. Nothing else may change.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use super::layout::Fraction;
use crate::gpus::Numbering;

/// The name of the DaemonSet, of its pods' label `app`, and of the ConfigMap that has the public key.
pub const NAME: &str = "k8s-slurm-injector-agent";
/// In that ConfigMap.
pub const KEY_FILE: &str = "grant.pub";
/// In that ConfigMap too: a [`Hiding`], unless `--allow-uninjected-gpus` is set.
pub const HIDING_FILE: &str = "hiding.json";
pub const PORT: u16 = 8081;
pub const STATUS_PATH: &str = "/status";
/// In the shim's projected volume.
pub const GRANT_FILE: &str = "signed-grant";
/// In the shim's emptyDir. The shim sends [`BEAT`], [`STOPPING`] or an [`Outcome`](super::Outcome), and the agent lines of [`News`].
pub const SOCKET_FILE: &str = "agent.sock";
pub const BEAT: &str = "beat";
/// In answer to [`News::Frozen`]: the app had the kubelet's SIGTERM before, and needs its grace period.
pub const STOPPING: &str = "stopping";

/// The answer to a heartbeat. The agent also sends it whenever it changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum News {
    /// Heartbeats reach no keeper.
    Waiting,
    Attached,
    /// Slurm may have suspended the job, and the agent does not freeze the pod for that.
    Signalled,
    /// In place of `Attached`: Slurm has suspended the job, and the agent has frozen the user's containers.
    Frozen,
    /// The job is still suspended, and they run: the kubelet is stopping them, or the agent is about to exit.
    Thawed,
    /// The job is still suspended, and they run because they cannot stay frozen. The shim is to have the pod stopped.
    GivenUp,
    /// The job is over or about to be, and the agent has sent the user's containers SIGTERM.
    Stopping,
    /// The same, and they have gone.
    Stopped,
    /// The job is over, and none of the user's containers ran.
    Ended,
    /// The keeper has the outcome.
    Recorded,
}

/// The webhook's word on one pod. It reaches the node in an annotation, so an agent needs no API server.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SignedGrant {
    pub pod_uid: String,
    /// For the agent's log and metrics.
    pub namespace: String,
    pub name: String,
    /// Absent if the pod runs without one, on a node that Slurm does not know.
    pub job: Option<GrantedJob>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GrantedJob {
    pub id: u32,
    /// The UID of the job's owner.
    pub user_id: u32,
    /// Its keepers are a step, and not the batch script.
    pub has_several_nodes: bool,
    /// The pod's part of the job's memory, if other pods of the job are on its node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory: Option<Fraction>,
    pub kill_wait_seconds: u64,
    /// As the pod asked for it, whatever admission made of it.
    pub grace_seconds: u64,
    /// What admission cut it to. The webhook takes over after that much, in case the agent is dead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capped_grace_seconds: Option<u64>,
    /// Such a pod is stopped by deleting it, so the kubelet sends it SIGTERM.
    pub restarts_always: bool,
    /// The names in the pod's `containers`.
    pub apps: Vec<String>,
    /// The names in its `initContainers` that follow ours.
    pub init_containers: Vec<String>,
    /// The number of the signal that the key `signal` names.
    pub warning_signal: Option<u8>,
    /// The extended resource that the GPUs stand for, such as `nvidia.com/gpu`.
    pub gpu_resource: String,
    /// Slurm's numbers for the job's GPUs on this node.
    pub gpu_indexes: Vec<u32>,
    /// By container: UUIDs, or else the runtime's indexes.
    pub gpus: BTreeMap<String, Vec<String>>,
    /// A DRA driver hands them over, so the agent does not.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_claims: bool,
    /// How many shards the pod has of each, if it shares its GPUs with other jobs.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub shards: BTreeMap<String, u32>,
    /// Present if those names came from the login of the job's owner, who can make that say anything. The shim checks them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_numbering: Option<Numbering>,
    /// Whether the pod is frozen while its job is suspended.
    pub freezes: bool,
    /// For how long, if a liveness probe would fail after that.
    pub longest_freeze_seconds: Option<u64>,
}

/// How an agent hides the GPUs from pods that are not injected.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Hiding {
    /// Regular expressions.
    pub exempt_namespaces: Vec<String>,
    /// Each variable from which a runtime reads devices, with the value that gives none.
    pub variables: BTreeMap<String, String>,
}

pub struct GrantSigner(Ed25519KeyPair);

impl GrantSigner {
    /// The same secret gives every replica the same key.
    pub fn derive(secret: &str) -> Option<Self> {
        let seed = ring::digest::digest(&ring::digest::SHA256, ["grant key\n", secret].concat().as_bytes());
        Ed25519KeyPair::from_seed_unchecked(seed.as_ref()).ok().map(Self)
    }

    pub fn public_key(&self) -> String {
        BASE64.encode(self.0.public_key())
    }

    /// `SIGNATURE JSON`.
    pub fn sign(&self, grant: &SignedGrant) -> String {
        let json = serde_json::to_string(grant).unwrap_or_default();
        format!("{} {json}", BASE64.encode(self.0.sign(json.as_bytes())))
    }
}

impl SignedGrant {
    /// For the shim, which can trust its own pod's annotations.
    pub fn read_unverified(text: &str) -> Option<Self> {
        serde_json::from_str(text.split_once(' ')?.1).ok()
    }

    /// Nothing, unless this key signed it for this pod.
    pub fn verify(text: &str, public_key: &str, pod_uid: &str) -> Option<Self> {
        let (signature, json) = text.split_once(' ')?;
        let key = UnparsedPublicKey::new(&ED25519, BASE64.decode(public_key.trim()).ok()?);
        key.verify(json.as_bytes(), &BASE64.decode(signature).ok()?).ok()?;
        serde_json::from_str(json)
            .ok()
            .filter(|grant: &Self| grant.pod_uid == pod_uid)
    }
}

/// What an agent answers at [`STATUS_PATH`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    /// The container runtime and its version, while the agent is connected to it.
    pub runtime: Option<String>,
    /// Whether the node has a CDI specification of GPUs.
    pub has_cdi: bool,
    pub problems: Vec<ProblemReport>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProblemReport {
    pub message: String,
    pub fix: String,
    /// Whether the agent can hold no pod because of it. Its node then works as one without an agent.
    pub is_fatal: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_holds_only_unchanged_for_its_own_pod_and_under_its_own_key() {
        let (signer, other) = (GrantSigner::derive("a").unwrap(), GrantSigner::derive("b").unwrap());
        let grant = SignedGrant {
            pod_uid: "uid".into(),
            job: Some(GrantedJob {
                id: 1_234_567,
                ..GrantedJob::default()
            }),
            ..SignedGrant::default()
        };
        let (text, key) = (signer.sign(&grant), signer.public_key());
        assert_eq!(SignedGrant::verify(&text, &key, "uid"), Some(grant));
        assert_eq!(SignedGrant::verify(&text, &key, "another"), None);
        assert_eq!(SignedGrant::verify(&text, &other.public_key(), "uid"), None);
        assert_eq!(SignedGrant::verify(&text.replace("1234567", "7"), &key, "uid"), None);
        assert_eq!(SignedGrant::verify("", &key, "uid"), None);
    }
}
