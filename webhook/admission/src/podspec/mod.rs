//! Reads and edits a raw pod: its keys, its resources, and what it asks of Slurm.

pub(crate) mod claims;
mod devices;
pub mod gpu_amounts;
pub mod keys;
pub mod operators;
pub mod request;
pub mod resources;
pub(crate) mod roles;
pub(crate) mod scheduling;
pub mod variables;

pub use common::k8s::json;
use serde_json::Value;

/// Whether the pod only shows a kubelet's static pod.
pub(crate) fn is_mirror(pod: &Value) -> bool {
    !pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_null()
}

/// The item of a list, such as a container or a variable, that has this name.
pub(crate) fn named<'a>(items: &'a Value, name: &str) -> Option<&'a Value> {
    json::list(items).iter().find(|item| item["name"] == name)
}
