//! Keeps the pods that Slurm does not know of off the nodes that it shares, which carry a taint.

use std::collections::BTreeSet;

use common::api::keys::Key;
use common::k8s::{Items, Node, bypass};
use common::text::count;
use serde_json::Value;

use super::tolerations::tolerate;
use crate::podspec::json::{list, text};
use crate::podspec::resources::gpus_of;
use crate::rules::spec::Toleration;
use crate::settings::Settings;
use crate::{AdmissionInputs, Denial, other_gpus};

/// The taint's key, if the guard watches this namespace.
fn taint<'a>(namespace: &str, settings: &'a Settings) -> Option<&'a str> {
    settings
        .rules
        .guard_taint
        .as_deref()
        .filter(|_| !settings.rules.guard_exempt_namespaces.matches(namespace))
}

/// Every name by which a pod can name a guarded node.
pub fn nodes(all: &Items<Node>, settings: &Settings) -> BTreeSet<String> {
    let guarded = all.values().filter(|node| is_guarded(node, settings));
    guarded
        .flat_map(|node| node.labels.get(Node::HOSTNAME).into_iter().chain([&node.name]))
        .cloned()
        .collect()
}

fn is_guarded(node: &Node, settings: &Settings) -> bool {
    node.taints
        .iter()
        .any(|taint| Some(&taint.key) == settings.rules.guard_taint.as_ref())
}

/// Lets an injected pod onto the nodes.
pub(crate) fn add_toleration(pod: &mut Value, settings: &Settings) {
    if let Some(key) = settings.rules.guard_taint.clone() {
        tolerate(
            pod,
            &Toleration {
                key,
                operator: "Exists".into(),
                ..Toleration::default()
            },
        );
    }
}

/// For a pod that is not injected.
pub(crate) fn check_uninjected(pod: &Value, namespace: &str, inputs: &AdmissionInputs<'_>) -> Result<(), Denial> {
    let Some(taint) = taint(namespace, inputs.settings) else {
        return Ok(());
    };
    let gpus = gpus_of(pod, inputs.settings);
    let node = inputs
        .nodes
        .values()
        .find(|node| is_guarded(node, inputs.settings) && node.is_named_by(pod));
    let reasons = [
        (gpus > 0).then(|| format!("asks for {}", count(gpus, "GPU"))),
        (tolerations_of(pod, taint) > 0).then(|| format!("tolerates the taint {taint}")),
        node.map(|node| format!("names the node {}", node.name)),
    ];
    let reasons = reasons.into_iter().flatten().collect::<Vec<_>>().join(" and ");
    if reasons.is_empty() {
        return Ok(());
    }
    Err(Denial::Forbidden(format!(
        "the pod {reasons}, but only pods under Slurm may use the shared nodes and their GPUs: label it {}: enabled",
        Key::Injection.qualified()
    )))
}

/// A pod that waits to be scheduled can gain tolerations.
pub(crate) fn check_uninjected_change(
    pod: &Value,
    old: &Value,
    namespace: &str,
    settings: &Settings,
) -> Result<(), Denial> {
    match taint(namespace, settings).filter(|taint| tolerations_of(pod, taint) > tolerations_of(old, taint)) {
        Some(taint) => Err(Denial::Forbidden(format!(
            "only pods under Slurm may tolerate the taint {taint}: make a new pod with the label {}: enabled",
            Key::Injection.qualified()
        ))),
        None => Ok(()),
    }
}

/// A toleration with no key is for every taint.
fn tolerations_of(pod: &Value, taint: &str) -> usize {
    list(&pod["spec"]["tolerations"])
        .iter()
        .filter(|toleration| ["", taint].contains(&text(&toleration["key"])))
        .count()
}

/// An injected pod is on the nodes, so it must have no other way to a GPU than its grant. What `old` had already is let
/// be, so that a pod older than the guard can still change.
pub(crate) fn check_injected(pod: &Value, old: &Value, namespace: &str, settings: &Settings) -> Result<(), Denial> {
    if taint(namespace, settings).is_none() {
        return Ok(());
    }
    let [now, before] = [pod, old].map(|pod| bypass::all(pod, |name| settings.maps(name)));
    other_gpus::refuse_new(&now, &before)
}
