//! The flags.

use std::path::PathBuf;

/// Keeps the pods of this node inside their Slurm jobs. It runs as a DaemonSet: see docs/agent.md.
#[derive(Debug, Clone, clap::Parser)]
#[command(version)]
pub struct Settings {
    /// Where the kubelet's --root-dir is mounted. Only its `pods` is needed.
    #[arg(long, default_value = "/var/lib/kubelet")]
    pub kubelet_dir: PathBuf,
    /// The container runtime's NRI socket.
    #[arg(long, default_value = "/var/run/nri/nri.sock")]
    pub nri_socket: PathBuf,
    /// Where the node's /sys/fs/cgroup is mounted.
    #[arg(long, default_value = "/host/cgroup")]
    pub cgroup_root: PathBuf,
    /// The public key with which the webhook signs grants.
    #[arg(long, default_value = "/key/grant.pub")]
    pub key_file: PathBuf,
    /// Where the runtime finds CDI specifications.
    #[arg(long, value_delimiter = ',', default_value = "/etc/cdi,/var/run/cdi")]
    pub cdi_dirs: Vec<PathBuf>,
    /// The CDI kinds under which to look for a granted GPU, in this order.
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "nvidia.com/gpu,k8s.device-plugin.nvidia.com/gpu,amd.com/gpu"
    )]
    pub cdi_kinds: Vec<String>,
    /// Keeps the pods that have no job off the cores that jobs hold.
    #[arg(long, default_value_t = false, default_missing_value = "true", num_args = 0..=1, action = clap::ArgAction::Set)]
    pub reserve_job_cores: bool,
    /// Names pods, their namespaces and their jobs in the metrics and the status, which any pod can read.
    #[arg(long, env = "SLURM_INJECTOR_METRICS_NAMES")]
    pub metrics_names: bool,
}
