//! What the MiniCluster controller hands to the shim's `minicluster` commands, which run in the cluster's pods.

use serde::{Deserialize, Serialize};

/// A Secret: the scripts, the settings and the keys.
pub const FILES_DIR: &str = "/minicluster/files";
/// An emptyDir that the pod's containers share.
pub const RUN_DIR: &str = "/minicluster/run";

/// Files in [`FILES_DIR`].
pub const CONFIG_FILE: &str = "roster.json";
pub const SSH_KEY_FILE: &str = "ssh-key";

/// Files in [`RUN_DIR`]. The first names each pod once for each of its slots, which every MPI reads.
pub const HOSTFILE: &str = "hostfile";
/// Open MPI takes a host that is named once to have a slot for each core, so it gets a file in its own form.
pub const OPEN_MPI_HOSTFILE: &str = "hostfile.openmpi";
/// Appears when the cluster is fit for use.
pub const STARTED_FILE: &str = "started";

/// The pod's completion index. The pod of the services has none.
pub const RANK_VARIABLE: &str = "MINICLUSTER_RANK";
pub const ADDRESS_VARIABLE: &str = "MINICLUSTER_POD_IP";

/// The exit code of a worker that was stopped from outside. The Job replaces such a pod.
pub const REPLACE_ME: i32 = 75;
/// The termination message of a pod that answered the roll call, whatever came of its command.
pub const JOINED: &str = "joined the cluster";

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MiniClusterConfig {
    /// The MiniCluster's UID. It tells our rank 0 from whatever else a stale name points at.
    pub id: String,
    pub name: String,
    /// The headless Service.
    pub service: String,
    /// The pods that must answer before anything starts.
    pub quorum: u32,
    /// The pods that are worth a short wait beyond that.
    pub expected: u32,
    /// Tasks for each pod.
    pub slots: u32,
    /// Whether rank 0 may run commands in the other pods.
    pub remote_shell: bool,
    /// Whether the other pods are not in DNS.
    pub only_lead_is_named: bool,
    /// Whether rank 0's command is Flux's lead broker, which says by itself when the cluster has started.
    pub flux: bool,
    /// Whether the pods stay when their command has ended.
    pub stay: bool,
    pub quiet: bool,
    pub timed: bool,
}

impl MiniClusterConfig {
    pub fn host(&self, rank: u32) -> String {
        format!("{}-{rank}", self.name)
    }
}
