//! The names and messages that users and our other programs rely on.

pub mod agent;
mod edit;
pub mod history;
pub mod inspection;
pub mod keys;
pub mod layout;
pub mod minicluster;
mod outcome;
mod owner;
pub mod protocol;
mod reason;
pub mod request;
pub mod stop_note;
mod stop_reason;

pub use edit::Edit;
pub use outcome::{Cause, Outcome};
pub use owner::Owner;
pub use reason::{Reason, ReasonCode};
pub use stop_reason::StopReason;

/// The name of the Deployment, the Service and the lease, and the start of every other name of ours.
pub const NAME: &str = "k8s-slurm-injector";
/// The name of the MutatingWebhookConfiguration.
pub const CONFIGURATION: &str = "k8s-slurm-injector-webhook";
/// The starts of the vendors' resources, which are GPUs whether or not `--gpu-resources` names them.
pub const VENDORS_GPUS: [&str; 6] = [
    "nvidia.com/gpu",
    "nvidia.com/mig-",
    "amd.com/gpu",
    "gpu.intel.com/",
    "deviceclass.resource.kubernetes.io/gpu.",
    "deviceclass.resource.kubernetes.io/mig.",
];
/// The reason of the Event that tells of a replica's eviction ahead of its time limit.
pub const RENEWAL_EVENT: &str = "SlurmRenewal";
/// The variables from which the vendors' container runtimes read devices.
pub const NVIDIA_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";
pub const AMD_VARIABLE: &str = "AMD_VISIBLE_DEVICES";

/// Admission leaves two namespaces alone, so our annotations on their pods prove nothing.
pub fn is_served(namespace: &str, own_namespace: &str) -> bool {
    ![own_namespace, "kube-system"].contains(&namespace)
}
