//! Points a pod at claims that do not exist yet. The leader makes them once it knows which GPUs Slurm granted.

use std::collections::BTreeSet;

use common::api::keys::Key;
use common::api::request::{GpuClaim, Gpus, Mode, Request};
use common::k8s::Node;
use serde_json::{Value, json};

use crate::check::usable_nodes;
use crate::podspec::json::{self, list, text};
use crate::settings::NVIDIAS_CLASS;
use crate::{AdmissionInputs, Denial};

const ENTRIES: [&str; 2] = ["spec", "resourceClaims"];
const NAMED: [&str; 2] = ["resources", "claims"];

/// Settles whether the GPUs of a pod or a template come by claims.
pub(crate) fn settle(
    pod: &Value,
    request: &mut Request,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<(), Denial> {
    let needs_claims = request.gpus.is_some() && has_only_the_driver(pod, request, inputs);
    let Some(gpus) = &mut request.gpus else {
        return Ok(());
    };
    if gpus.claims.is_empty() && needs_claims {
        match inputs.settings.gpu_device_classes.serving(gpus) {
            _ if gpus.gres.is_shard() => warnings.push(
                "a DRA driver gives a GPU to one pod at a time, so shards need the runtime's variable, or a CDI file \
                 and the agent"
                    .into(),
            ),
            Some(class) => gpus.claims = for_resources(gpus, class),
            None => {}
        }
    }
    if gpus.claims.is_empty() {
        return Ok(());
    }
    if !text(&pod["spec"]["nodeName"]).is_empty() {
        return Err(Denial::Invalid(
            "the pod's GPUs come by a claim, which only kube-scheduler allocates: use a nodeSelector in place of nodeName".into(),
        ));
    }
    if gpus.gres.is_slice() && gpus.claims.iter().any(|claim| claim.class == NVIDIAS_CLASS) {
        return Err(Denial::Invalid(format!(
            "the class {NVIDIAS_CLASS} has no MIG devices: use a class that --gpu-device-classes maps to that type"
        )));
    }
    if request.mode == Mode::Kubernetes && inputs.settings.default_mode != Mode::Kubernetes {
        let key = Key::Mode.qualified();
        warnings.push(format!(
            "{key} does nothing, since Slurm picks the node of a pod whose GPUs come by a claim"
        ));
    }
    request.mode = Mode::Slurm;
    Ok(())
}

/// After the review's `uid`, since a pod has none yet and may have no name.
pub(crate) fn name(request: &mut Request, uid: &str) {
    for (number, claim) in request.gpus.iter_mut().flat_map(|gpus| &mut gpus.claims).enumerate() {
        claim.name = format!("slurm-{uid}-{number}");
    }
}

/// Nothing shows a node's runtime, unless a flag names its class. A pod that keeps to the other nodes needs no claim.
fn has_only_the_driver(pod: &Value, request: &Request, inputs: &AdmissionInputs<'_>) -> bool {
    inputs.settings.runtime_class.is_none()
        && Node::most_have_a_dra_driver(inputs.nodes.values().map(AsRef::as_ref))
        && usable_nodes(pod, request, inputs)
            .iter()
            .any(|node| node.has_dra_driver())
}

/// One claim for each run of GPUs that the same containers have.
fn for_resources(gpus: &Gpus, class: &str) -> Vec<GpuClaim> {
    let bounds = gpus.shares.values().flat_map(|share| [share.first, share.end()]);
    let bounds = Vec::from_iter(BTreeSet::from_iter(bounds));
    let claim = |(&first, &end): (&u32, &u32)| {
        let exactly = json!({ "deviceClassName": class, "allocationMode": "ExactCount", "count": end - first });
        GpuClaim {
            entry: format!("slurm-gpus-{first}"),
            template_name: None,
            template: json!({ "spec": { "devices": { "requests": [{ "name": "gpus", "exactly": exactly }] } } }),
            class: class.to_owned(),
            requests: [("gpus".to_owned(), first..end)].into(),
            name: String::new(),
        }
    };
    bounds.iter().zip(bounds.iter().skip(1)).map(claim).collect()
}

pub(crate) fn add(pod: &mut Value, request: &Request) {
    let Some(gpus) = &request.gpus else { return };
    for claim in &gpus.claims {
        let ours = json!({ "name": claim.entry, "resourceClaimName": claim.name });
        let entries = json::make_list(pod, &ENTRIES);
        match entries.iter_mut().find(|entry| entry["name"] == claim.entry) {
            Some(entry) => *entry = ours,
            None => entries.push(ours),
        }
        for container in json::containers_mut(pod).filter(|_| claim.template_name.is_none()) {
            let share = gpus.shares.get(text(&container["name"]));
            let has = |first| share.is_some_and(|share| (share.first..share.end()).contains(first));
            if claim.requests.values().any(|range| has(&range.start)) {
                json::make_list(container, &NAMED).push(json!({ "name": claim.entry }));
            }
        }
    }
}

/// Takes out what `add` put in.
pub(crate) fn remove(pod: &mut Value, request: &Request) {
    for claim in request.claims() {
        let is_other = |item: &mut Value| item["name"] != claim.entry;
        if let Some(template) = &claim.template_name {
            for entry in json::items_mut(pod, &ENTRIES).filter(|entry| entry["resourceClaimName"] == claim.name) {
                *entry = json!({ "name": claim.entry, "resourceClaimTemplateName": template });
            }
        } else {
            json::retain_items(pod, &ENTRIES, is_other);
            json::containers_mut(pod).for_each(|container| json::retain_items(container, &NAMED, is_other));
        }
    }
}

/// For a manifest that is applied again, which names its templates in place of our claims.
pub(crate) fn restore(pod: &mut Value, old: &Value, old_without_ours: &Value) {
    let [old, theirs] = [old, old_without_ours].map(|pod| list(json::at(pod, &ENTRIES)));
    for entry in json::items_mut(pod, &ENTRIES) {
        let [old, theirs] = [old, theirs].map(|entries| entries.iter().find(|it| it["name"] == entry["name"]));
        if let (Some(old), Some(theirs)) = (old, theirs)
            && entry["resourceClaimTemplateName"].is_string()
            && entry["resourceClaimTemplateName"] == theirs["resourceClaimTemplateName"]
        {
            entry.clone_from(old);
        }
    }
}
