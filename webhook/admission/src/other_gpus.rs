//! Keeps pods from the GPUs that Slurm has not granted them. It needs no taint, and touches no pod that asks for no GPU.

use std::collections::BTreeSet;

use common::api::ReasonCode;
use common::api::keys::{Key, annotation, node as label};
use common::k8s::claims::{Claim, Known};
use common::k8s::{Node, bypass};
use serde_json::Value;

use super::inject::affinity;
use super::{AdmissionInputs, AdmissionRequest, Denial};
use crate::podspec::claims::without_served;
use crate::podspec::is_mirror;
use crate::podspec::json::{self, containers, text};
use crate::settings::Settings;

/// For a new pod or a template that is injected.
pub(crate) fn check_injected(pod: &Value, claims: &Known, settings: &Settings) -> Result<(), Denial> {
    refuse_new(&bypass::of_injected(pod, |name| settings.maps(name)), &BTreeSet::new())?;
    let Some(claim) = claims.suspects(&without_served(pod, claims)).next() else {
        return Ok(());
    };
    let way_out = match &claim {
        _ if claims.missing.contains(&claim) => {
            return Err(Denial::Forbidden(format!(
                "{claim} does not exist yet, or names a class that does not: create that first"
            )));
        }
        Claim::Shared(_) => "pods cannot share a claim, so use a ResourceClaimTemplate".to_owned(),
        Claim::Class(_) => "ask by a resource of --gpu-resources, or by a ResourceClaimTemplate".to_owned(),
        Claim::Template(_) => format!(
            "use Kubernetes 1.34 or later, and for GPUs only a class of --gpu-device-classes, which has [{}]",
            settings.gpu_device_classes.names().join(", ")
        ),
    };
    Err(Denial::Forbidden(format!(
        "{claim} could give the pod a GPU that Slurm did not grant: {way_out}"
    )))
}

/// Refuses an injected pod that has gained a way to a GPU.
pub(crate) fn refuse_new(now: &BTreeSet<String>, before: &BTreeSet<String>) -> Result<(), Denial> {
    match now.difference(before).next() {
        Some(way) => Err(Denial::Forbidden(format!(
            "{way} could give the pod a GPU that Slurm did not grant: take it out, and ask by resources or {}",
            Key::Ngpus.qualified()
        ))),
        None => Ok(()),
    }
}

/// For a new pod or a template that is not injected. Tells whether it must keep off the nodes that Slurm knows.
pub(crate) fn check_uninjected(
    pod: &Value,
    review: &AdmissionRequest,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<Option<String>, Denial> {
    let Some(way) = ways(pod, review, inputs.settings).pop_first() else {
        return Ok(None);
    };
    if let Some(node) = inputs
        .nodes
        .values()
        .find(|node| node.is_named_by(pod) && is_shared(node, inputs))
    {
        return Err(Denial::Forbidden(explain(
            &way,
            &format!("so it cannot run on {}", node.name),
        )));
    }
    let why = explain(&way, "so it runs only on a node that Slurm does not know");
    warnings.push(why.clone());
    Ok(Some(why))
}

/// For a new pod that is not injected.
pub(crate) fn admit_uninjected(
    pod: &mut Value,
    review: &AdmissionRequest,
    inputs: &AdmissionInputs<'_>,
    warnings: &mut Vec<String>,
) -> Result<(), Denial> {
    if let Some(why) = check_uninjected(pod, review, inputs, warnings)? {
        affinity::keep_off_shared_nodes(pod, &review.uid);
        // Nobody sees the warning for a controller's pod.
        *json::make(pod, &["metadata", "annotations", annotation::REASON]) = why.into();
        *json::make(pod, &["metadata", "annotations", annotation::REASON_CODE]) =
            ReasonCode::KeptOffSharedNodes.to_string().into();
    }
    let admins = containers(pod).filter(|container| bypass::has_sys_admin(container));
    let admins = Vec::from_iter(admins.map(|container| text(&container["name"]))).join(",");
    if !admins.is_empty() && inputs.settings.guards_gpus_in(&review.namespace) {
        *json::make(pod, &["metadata", "annotations", annotation::SYS_ADMIN]) = admins.into();
    }
    Ok(())
}

/// A pod can gain annotations and ephemeral containers.
pub(crate) fn check_change(review: &AdmissionRequest, inputs: &AdmissionInputs<'_>) -> Result<(), Denial> {
    let (pod, old, settings) = (&review.object, &review.old_object, inputs.settings);
    if !old["metadata"]["labels"][annotation::STATUS].is_null() {
        let [now, before] = [pod, old].map(|pod| bypass::of_injected(pod, |name| settings.maps(name)));
        return refuse_new(&now, &before);
    }
    let node = inputs.nodes.get(text(&old["spec"]["nodeName"]));
    let is_elsewhere = node.map_or(affinity::is_kept_off_shared_nodes(old), |node| !is_shared(node, inputs));
    let [now, before] = [pod, old].map(|pod| ways(pod, review, settings));
    match now.difference(&before).next() {
        Some(way) if !is_elsewhere => Err(Denial::Forbidden(explain(way, "which it cannot gain here"))),
        _ => Ok(()),
    }
}

fn ways(pod: &Value, review: &AdmissionRequest, settings: &Settings) -> BTreeSet<String> {
    if is_mirror(pod) || !settings.guards_gpus_in(&review.namespace) {
        return BTreeSet::new();
    }
    let mut ways = bypass::of_uninjected(pod, |name| settings.maps(name), &settings.device_variables());
    ways.extend(review.claims.for_gpus(pod));
    ways
}

/// The label comes a moment after the node.
fn is_shared(node: &Node, inputs: &AdmissionInputs<'_>) -> bool {
    node.labels.contains_key(label::SHARED) || inputs.cluster.is_some_and(|info| node.in_slurm(info).is_some())
}

fn explain(way: &str, consequence: &str) -> String {
    format!(
        "by {way} the pod asks for a GPU outside Slurm, {consequence}: to get one of Slurm's GPUs, make it with the label {}: enabled",
        Key::Injection.qualified()
    )
}
