//! A container of a MiniCluster, as users write it.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const MOST_VOLUMES: usize = 64;

/// By resource.
pub type Amounts = BTreeMap<String, IntOrString>;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    /// By default the MiniCluster's name for the main container, and `container-N` for the others.
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: Option<String>,
    /// It needs `/bin/sh` to run a command, unless `noWrapEntrypoint` is set.
    #[schemars(length(min = 1))]
    pub image: String,
    /// A Secret for the image's registry.
    pub image_pull_secret: Option<String>,
    /// Pulls the image even if the node has it.
    #[serde(default)]
    pub pull_always: bool,
    /// As in a pod. `pullAlways` beats it.
    pub image_pull_policy: Option<String>,
    /// Shell text, for bash if the image has it. With no command the image's own entrypoint runs.
    pub command: Option<String>,
    #[serde(default)]
    pub commands: Commands,
    /// Runs the command on rank 0 alone, with a hostfile and a remote shell for `mpirun`. With `runFlux`, runs it in the
    /// Flux instance, where it submits its own jobs.
    #[serde(default)]
    pub launcher: bool,
    /// Starts the image's Flux broker in every pod, and submits the command to that instance.
    #[serde(default)]
    pub run_flux: bool,
    /// Submits each line of the command as a Flux job, and waits for them all.
    #[serde(default)]
    pub batch: bool,
    /// Runs the command as a script that submits Flux jobs, and waits for them all.
    #[serde(default)]
    pub batch_raw: bool,
    /// Splits the command into words and runs it directly: no shell, no hooks and no wait for the other pods.
    #[serde(default)]
    pub no_wrap_entrypoint: bool,
    /// A directory that gets a copy of the command's output, and the output of each `batch` job.
    pub logs: Option<String>,
    /// Where the command starts.
    pub working_dir: Option<String>,
    /// Variables. They win over the defaults that we set for MPI and Flux.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub environment: BTreeMap<String, String>,
    /// Variables whose values come from Secrets, by variable.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, SecretKey>,
    /// Volumes to mount, by name. Containers that use one name share the volume.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = MOST_VOLUMES))]
    pub volumes: BTreeMap<String, Volume>,
    /// TCP ports that the container listens on.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(inner(range(min = 1, max = 65535)))]
    pub ports: Vec<i32>,
    #[serde(default)]
    pub resources: Resources,
    #[serde(default)]
    pub life_cycle: LifeCycle,
    #[serde(default)]
    pub security_context: SecurityContext,
}

impl Container {
    pub fn text(&self) -> Option<&str> {
        [&self.commands.script, &self.command]
            .into_iter()
            .flatten()
            .map(String::as_str)
            .find(|text| !text.is_empty())
    }
}

/// Hooks: shell text that runs in the shell that later starts the command.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Commands {
    /// Runs first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init: Option<String>,
    /// Runs after `init`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pre: Option<String>,
    /// Runs after `pre`, on rank 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_pre: Option<String>,
    /// Runs after `pre`, on the other ranks.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub worker_pre: Option<String>,
    /// Runs last before the command, in a service or a container beside the main one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_pre: Option<String>,
    /// Runs after the command, whatever its result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub post: Option<String>,
    /// A program, with its options, that is given the command to run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix: Option<String>,
    /// A script in place of `command`. It may start with `#!`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub script: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct SecretKey {
    /// The Secret.
    pub name: String,
    /// The key in it.
    pub key: String,
}

/// One source, or none for an empty directory.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    /// Where the container sees it. For an `emptyDir` it is `/dev/shm` by default.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub path: String,
    /// Mounts it read-only.
    #[serde(default)]
    pub read_only: bool,
    /// A PersistentVolumeClaim.
    pub claim_name: Option<String>,
    /// A ConfigMap.
    pub config_map_name: Option<String>,
    /// A Secret.
    pub secret_name: Option<String>,
    /// A path on the node.
    pub host_path: Option<String>,
    /// The keys of the ConfigMap or Secret to show, each with its file's name. By default all.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub items: BTreeMap<String, String>,
    /// An empty directory.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub empty_dir: bool,
    /// `memory` keeps that directory in memory.
    pub empty_dir_medium: Option<String>,
    /// That directory's greatest size.
    pub empty_dir_size_limit: Option<String>,
    /// The driver of an inline CSI volume.
    pub csi_driver: Option<String>,
    /// What that driver is given.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub csi_driver_attributes: BTreeMap<String, String>,
}

pub const SHARED_MEMORY: &str = "/dev/shm";

impl Volume {
    pub fn mount_path(&self) -> &str {
        if self.path.is_empty() && self.empty_dir {
            SHARED_MEMORY
        } else {
            &self.path
        }
    }
}

/// What the container asks of Kubernetes, and so of Slurm.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Resources {
    /// As in a pod.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub requests: Amounts,
    /// As in a pod.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub limits: Amounts,
    /// Refused: Slurm knows nothing of the devices that a claim gives.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<BTreeMap<String, String>>,
}

/// Shell text for the kubelet's hooks.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct LifeCycle {
    /// Runs when the container has started.
    pub post_start_exec: Option<String>,
    /// Runs before the container is stopped.
    pub pre_stop_exec: Option<String>,
}

/// As in a pod. The namespace's Pod Security level still applies.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    #[serde(flatten)]
    pub core: core::SecurityContext,
    /// Linux capabilities, such as `IPC_LOCK`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub add_capabilities: Vec<String>,
}

impl SecurityContext {
    pub fn for_pod(&self) -> core::SecurityContext {
        let mut context = self.core.clone();
        if !self.add_capabilities.is_empty() {
            let added = context.capabilities.get_or_insert_default().add.get_or_insert_default();
            added.extend_from_slice(&self.add_capabilities);
        }
        context
    }
}
