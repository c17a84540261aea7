//! Tells an edit of a pod template that only says where and when its pods run, as Kueue makes them.

use common::units::is_name;
use serde_json::Value;

use super::json::{self, text};

const FIELDS: [&str; 4] = ["nodeSelector", "affinity", "tolerations", "schedulingGates"];
/// Of the labels and annotations that Kueue and its check for a ProvisioningRequest add.
const PREFIXES: [&str; 2] = ["kueue.x-k8s.io/", "autoscaling.x-k8s.io/"];

/// The template without all of that. Two that are then equal run the same code and ask Slurm for the same.
pub(crate) fn without_scheduling(template: &Value) -> Value {
    let mut template = template.clone();
    json::retain_names(&mut template, &["spec"], |field| !FIELDS.contains(&field));
    // A container can read these by the downward API, so they must not be able to hold a command.
    let schedules = |name: &str, value: &Value| PREFIXES.iter().any(|it| name.starts_with(it)) && is_name(text(value));
    for kind in ["labels", "annotations"] {
        json::make_object(&mut template, &["metadata", kind]).retain(|name, value| !schedules(name, value));
    }
    template
}
