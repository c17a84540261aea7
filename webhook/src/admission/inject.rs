//! The edits that put a pod under Slurm.

use common::keys::{GATE, mark};
use common::request::{Mode, Request};
use serde_json::{Value, json};

use super::containers::{self, annotation_path};
use super::json::{self, list, text};
use super::{Surroundings, affinity, mesh};
use crate::jobs::variables;
use crate::settings::Settings;

const DEFAULT_GRACE_SECONDS: i64 = 30;
const DEFAULT_KILL_WAIT_SECONDS: i64 = 30;
/// For hearing that the job has ended, and for the kubelet to act.
pub const REACTION_SECONDS: i64 = 10;

pub fn inject(pod: &mut Value, request: &Request, around: &Surroundings<'_>, warnings: &mut Vec<String>) {
    let ours = containers::shim_and_wait(pod, request, around);
    for container in json::containers_mut(pod) {
        set_gpu_variables(container, Some(request), around.settings, warnings);
        add_job_variables(container, request);
        for kind in ["requests", "limits"] {
            let is_gpu = |name: &str| around.settings.gpu_resources.iter().any(|gpu| gpu.resource == name);
            json::retain_names(container, &["resources", kind], |name| !is_gpu(name));
        }
    }
    json::make_list(pod, &["spec", "initContainers"]).splice(..0, ours);
    json::make_list(pod, &["spec", "volumes"]).extend(containers::volumes());
    for kind in ["labels", "annotations"] {
        *json::make(pod, &["metadata", kind, mark::STATUS]) = mark::INJECTED.into();
    }
    if request.mode == Mode::Slurm {
        json::make_list(pod, &["spec", "schedulingGates"]).push(json!({ "name": GATE }));
    }
    if let Some(class) = around.settings.runtime_class.as_deref().filter(|_| request.gpus.is_some()) {
        json::make_object(pod, &["spec"]).entry("runtimeClassName").or_insert(class.into());
    }
    affinity::add(pod, request);
    mesh::exclude_our_ports(pod, around.settings);
    if around.settings.cap_grace_period {
        cap_grace_period(pod, around.kill_wait_seconds.unwrap_or(DEFAULT_KILL_WAIT_SECONDS), warnings);
    }
}

fn from_annotation(name: &str, annotation: &str) -> Value {
    json!({ "name": name, "valueFrom": { "fieldRef": { "apiVersion": "v1", "fieldPath": annotation_path(annotation) } } })
}

/// The container's share of the GPUs, or none: a CUDA image left to itself sees them all.
pub fn set_gpu_variables(
    container: &mut Value,
    request: Option<&Request>,
    settings: &Settings,
    warnings: &mut Vec<String>,
) {
    let name = text(&container["name"]).to_owned();
    let gpus = request.and_then(|request| request.gpus.as_ref());
    let mut ours: Vec<Value> = Vec::new();
    for resource in &settings.gpu_resources {
        let variable = resource.variable.as_str();
        if ours.iter().any(|set| set["name"] == variable) {
            continue;
        }
        json::retain_items(container, &["env"], |theirs| {
            let clashes = theirs["name"] == variable;
            if clashes && theirs["value"] != resource.hidden() {
                warnings.push(format!("{variable} of container {name} is ignored: Slurm's grant sets it"));
            }
            !clashes
        });
        ours.push(match gpus.filter(|gpus| gpus.variable == variable).and_then(|gpus| gpus.shares.get(&name)) {
            Some(share) => from_annotation(variable, &share.annotation()),
            None => json!({ "name": variable, "value": resource.hidden() }),
        });
    }
    json::make_list(container, &["env"]).splice(..0, ours);
}

/// Ours come first, so that the user's can refer to them. One that the user sets is left to the user.
fn add_job_variables(container: &mut Value, request: &Request) {
    let theirs = list(&container["env"]);
    let missing = variables::names(request).filter(|name| !theirs.iter().any(|variable| variable["name"] == *name));
    let ours: Vec<_> = missing.map(|name| from_annotation(name, &format!("{}{name}", mark::ENV))).collect();
    json::make_list(container, &["env"]).splice(..0, ours);
}

/// Nothing hastens a pod that is terminating, and Slurm gives the devices away after `KillWait`.
fn cap_grace_period(pod: &mut Value, kill_wait: i64, warnings: &mut Vec<String>) {
    let longest = (kill_wait - REACTION_SECONDS).max(1);
    let asked = pod["spec"]["terminationGracePeriodSeconds"].as_i64().unwrap_or(DEFAULT_GRACE_SECONDS);
    if asked <= longest {
        return;
    }
    *json::make(pod, &["spec", "terminationGracePeriodSeconds"]) = longest.into();
    if asked > DEFAULT_GRACE_SECONDS {
        warnings.push(format!(
            "terminationGracePeriodSeconds is cut from {asked} to {longest}: \
             Slurm gives the pod's devices away {kill_wait} s after its job ends"
        ));
    }
}
