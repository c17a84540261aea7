//! The edits that put a pod under Slurm, and those that take an earlier injection out.

pub(super) mod affinity;
pub(super) mod claims;
pub(super) mod containers;
mod earlier_affinity;
pub(super) mod environment;
pub(super) mod grace;
pub(super) mod grant_mount;
pub(super) mod memory;
mod mesh;
mod shim_resources;
pub(super) mod undo;

use common::api::keys::{GATE, annotation};
use common::api::request::{Mode, Request};
use common::k8s::bypass;
use serde_json::Value;

use self::environment::Environment;
use crate::podspec::{json, resources};
use crate::settings::GpuResource;
use crate::{AdmissionInputs, LimitRange};

pub(crate) fn inject(
    pod: &mut Value,
    request: &Request,
    sets_ntasks: bool,
    earlier: &containers::Earlier,
    range: &LimitRange,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) {
    let named = bypass::resource_names(pod).chain(range.0.keys().map(String::as_str));
    let known = inputs.settings.gpu_resources_with(named);
    claims::add(pod, request);
    let mut environment = Environment {
        request: Some(request),
        sets_ntasks,
        settings: inputs.settings,
        warnings,
    };
    for kind in ["initContainers", "containers"] {
        for container in json::items_mut(pod, &["spec", kind]) {
            environment.give_to(container);
            grant_mount::add(container, request);
            take_gpus_out(container, range, &known);
        }
    }
    let ours = containers::shim_and_wait(pod, request, earlier, range, inputs);
    let is_guaranteed = pod["spec"]["resources"].is_null() && json::containers(pod).all(resources::is_guaranteed);
    if is_guaranteed && !ours.iter().all(resources::is_guaranteed) {
        warnings.push(format!(
            "the pod's QoS class is Burstable, not Guaranteed: leave {} of the LimitRange's maximum for the shim",
            shim_resources::usual_limits()
        ));
    }
    json::make_list(pod, &["spec", "initContainers"]).splice(..0, ours);
    json::make_list(pod, &["spec", "volumes"]).splice(..0, containers::volumes());
    for kind in ["labels", "annotations"] {
        *json::make(pod, &["metadata", kind, annotation::STATUS]) = annotation::INJECTED.into();
    }
    // Only the leader can count what is free, so it decides who picks the node.
    if request.mode != Mode::Manual && json::text(&pod["spec"]["nodeName"]).is_empty() {
        json::make_list(pod, &["spec", "schedulingGates"]).push(json::object([("name", GATE.into())]));
    }
    if let Some(class) = inputs
        .settings
        .runtime_class
        .as_deref()
        .filter(|_| request.gpus.is_some() && request.claims().is_empty())
    {
        json::make_object(pod, &["spec"])
            .entry("runtimeClassName")
            .or_insert(class.into());
    }
    affinity::add(pod, request);
    mesh::exclude_our_ports(pod, &inputs.settings.logins.ports);
    grace::cap(pod, inputs, warnings);
}

/// Slurm hands them out, not the kubelet. A LimitRange that names them wants a value, or would give its default.
fn take_gpus_out(container: &mut Value, range: &LimitRange, known: &[GpuResource]) {
    for GpuResource { resource, .. } in known {
        for amounts in ["requests", "limits"] {
            if range.0.contains_key(resource) {
                *json::make(container, &["resources", amounts, resource]) = "0".into();
            } else {
                json::retain_names(container, &["resources", amounts], |name| name != resource);
            }
        }
    }
}
