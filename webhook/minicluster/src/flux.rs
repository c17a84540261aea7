//! The options of the Flux instance, as users write them.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::SecurityContext;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::container::Resources;

/// The most pods of a MiniCluster, and so the most brokers.
pub const LARGEST: u32 = 10_000;
pub const CONNECT_TIMEOUT: &str = "5s";
pub const LOG_LEVEL: u8 = 6;
pub const BROKER_PORT: u16 = 8050;

/// Options for `runFlux`.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Flux {
    /// Further options for each submission, such as `-ompi=openmpi@5`.
    pub option_flags: Option<String>,
    /// What submits the command and waits for it, in place of `flux run`.
    pub submit_command: Option<String>,
    /// A program to run each broker under, with commas between its words.
    pub wrap: Option<String>,
    /// How long a broker waits on one attempt to connect to rank 0.
    #[schemars(pattern(r"^[0-9]+(\.[0-9]+)?(ms|s|m|h|d)?$"))]
    pub connect_timeout: String,
    /// The brokers log messages up to this syslog level.
    #[schemars(range(max = 7))]
    pub log_level: u8,
    /// Lets a worker end for good, where by default its broker is restarted and its pod replaced.
    pub complete_workers: bool,
    /// Starts the commands of the other containers without waiting for the broker's socket.
    pub no_wait_socket: bool,
    /// TOML in place of the generated configuration. The certificate is at `/minicluster/run/flux/curve.cert`.
    pub broker_config: Option<String>,
    /// A certificate from `flux keygen`, in place of a generated one.
    pub curve_cert: Option<String>,
    /// A Secret whose `munge.key` is mounted in `/etc/munge`.
    pub munge_secret: Option<String>,
    pub scheduler: Scheduler,
    pub container: Option<View>,
    /// Puts only rank 0 in DNS.
    pub minimal_service: bool,
    /// `arm` or `amd64`. It picks the nodes, and among the published view images.
    pub arch: Option<String>,
    pub bursting: Option<Bursting>,
    /// The shape of the brokers' tree, such as `kary:2`. By default each connects to rank 0.
    pub topology: Option<String>,
    /// Leaves it to Flux to make the broker's socket in its run directory. The path is the same.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub disable_socket: bool,
    /// Variables that the view's `flux-view.sh` exports.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub environment: BTreeMap<String, String>,
}

impl Default for Flux {
    fn default() -> Self {
        Self {
            option_flags: None,
            submit_command: None,
            wrap: None,
            connect_timeout: CONNECT_TIMEOUT.into(),
            log_level: LOG_LEVEL,
            complete_workers: false,
            no_wait_socket: false,
            broker_config: None,
            curve_cert: None,
            munge_secret: None,
            scheduler: Scheduler::default(),
            container: None,
            minimal_service: false,
            arch: None,
            bursting: None,
            topology: None,
            disable_socket: false,
            environment: BTreeMap::new(),
        }
    }
}

/// Options for Fluxion, which the image must have.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Scheduler {
    /// `fcfs`, `easy`, `hybrid` or `conservative`.
    #[schemars(pattern(r"^(fcfs|easy|hybrid|conservative)$"))]
    pub queue_policy: Option<String>,
    /// Uses Flux's own scheduler even where the image has Fluxion.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub simple: bool,
}

/// The view: an init container that brings Flux, so that the other images need none.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct View {
    /// Takes Flux from the main container's own image.
    pub disable: bool,
    /// An image with a Spack view in `/opt/view` and its software in `/opt/software`. By default a published one.
    pub image: Option<String>,
    /// A Secret for the image's registry.
    pub image_pull_secret: Option<String>,
    /// Where the containers see the view. By default `/mnt/flux`.
    pub mount_path: Option<String>,
    /// The init container's name. By default `flux-view`.
    pub name: Option<String>,
    /// Pulls the image even if the node has it.
    pub pull_always: Option<bool>,
    /// What is added to `PYTHONPATH`, in place of the view's packages.
    pub python_path: Option<String>,
    /// By default the main container's CPU and memory.
    pub resources: Option<Resources>,
    /// By default the main container's, without its privileges.
    pub security_context: Option<SecurityContext>,
    /// The init container's working directory.
    pub working_dir: Option<String>,
}

/// One Flux instance over several MiniClusters, each with a Slurm job of its own. All must list the same hosts.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Bursting {
    pub lead_broker: Option<LeadBroker>,
    /// The followers, in the order of their ranks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 1000))]
    pub clusters: Vec<Follower>,
    /// All the instance's hosts, the lead's first, in place of `clusters`.
    pub hostlist: Option<String>,
}

/// Makes this MiniCluster a follower of that one.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LeadBroker {
    /// The name or address at which the lead's rank 0 is reached.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub address: String,
    /// The lead's name.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The lead's greatest size.
    #[schemars(range(max = LARGEST))]
    pub size: Option<u32>,
    /// By default 8050.
    pub port: Option<u16>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Follower {
    /// By default `burst-N`.
    pub name: Option<String>,
    /// By default this MiniCluster's `size`.
    #[schemars(range(max = LARGEST))]
    pub size: Option<u32>,
}
