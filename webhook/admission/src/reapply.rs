//! Lets a pod's manifest be applied again. That would take back our edits, and a pod's spec cannot change.
//!
//! An edit is put back only where the manifest says what it said before. A real change is left for the API server to
//! refuse.

use std::collections::{HashMap, HashSet};

use common::api::keys::annotation;
use common::k8s::bypass::{is_our_variable, resource_names};
use common::units::quantity::Quantity;
use serde_json::Value;

use super::inject::environment::CUDA_VARIABLE;
use super::inject::{affinity, claims, environment, grace, grant_mount, memory, undo};
use super::{AdmissionInputs, AdmissionRequest, policy};
use crate::podspec::json::{self, containers, list, text};
use crate::podspec::resources;
use crate::settings::{GpuResource, Settings};

pub(crate) fn keep_our_edits(pod: &mut Value, review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) {
    let old = &review.old_object;
    if pod["spec"] == old["spec"] {
        return;
    }
    policy::restore_tolerations(pod, review, inputs);
    let mut original = old.clone();
    undo::undo(&mut original);
    affinity::restore(pod, old, &original);
    if old["metadata"]["labels"][annotation::STATUS] != annotation::INJECTED {
        return;
    }
    claims::restore(pod, old, &original);
    if !grace::is_too_long(old, inputs) {
        grace::cap(pod, inputs, &mut Vec::new());
    }
    if inputs.settings.enforce_memory {
        memory::restore(json::make(pod, &["spec"]), &old["spec"]);
    }
    let known = inputs.settings.gpu_resources_with(resource_names(&original));
    let [old, original] = [old, &original].map(|pod| {
        containers(pod)
            .map(|container| (text(&container["name"]), container))
            .collect::<HashMap<_, _>>()
    });
    for container in json::containers_mut(pod) {
        let name = text(&container["name"]);
        if let (Some(old), Some(original)) = (old.get(name), original.get(name)) {
            restore_gpus(container, old, original, &known);
            restore_variables(container, old, original, inputs.settings);
            grant_mount::restore(container, old, original);
            if inputs.settings.enforce_memory {
                memory::restore(container, old);
            }
        }
    }
}

fn restore_gpus(container: &mut Value, old: &Value, original: &Value, known: &[GpuResource]) {
    for GpuResource { resource, .. } in known {
        for kind in ["requests", "limits"] {
            let path = ["resources", kind, resource];
            let asked = |container: &Value| resources::quantity(json::at(container, &path)).map_or(0, Quantity::whole);
            match json::at(old, &path) {
                _ if asked(container) != asked(original) => {}
                Value::Null => json::retain_names(container, &["resources", kind], |name| name != resource),
                left => json::make(container, &path).clone_from(left),
            }
        }
    }
}

/// The manifest may set a variable that we replaced, and a merge may move the user's among ours.
fn restore_variables(container: &mut Value, old: &Value, original: &Value, settings: &Settings) {
    let name = |variable| -> &str { text(json::at(variable, &["name"])) };
    let set_cuda = list(&old["env"])
        .iter()
        .any(|it| it["name"] == CUDA_VARIABLE && is_our_variable(it));
    let replaced = |name: &str| {
        environment::device_variables(settings).any(|(variable, _)| variable == name)
            || (set_cuda && name == CUDA_VARIABLE)
    };
    let theirs: Vec<_> = list(&original["env"])
        .iter()
        .filter(|variable| !replaced(name(variable)))
        .collect();
    let their_names: HashSet<_> = theirs.iter().map(|variable| name(variable)).collect();
    let ours: HashSet<_> = list(&old["env"])
        .iter()
        .map(name)
        .filter(|name| !their_names.contains(name))
        .collect();
    // One of our names with another value is a real change.
    let stored: HashSet<_> = list(&old["env"]).iter().collect();
    let is_ours = |variable: &Value| {
        let name = text(&variable["name"]);
        ours.contains(name) && (replaced(name) || stored.contains(variable))
    };
    let wanted = list(&container["env"]).iter().filter(|variable| !is_ours(variable));
    if wanted.eq(theirs) {
        json::make(container, &["env"]).clone_from(&old["env"]);
    }
}
