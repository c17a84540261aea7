//! Sends a gated pod to the node that Slurm picked, or to any of several.

use common::Epoch;
use common::api::ReasonCode;
use common::budget::seconds;
use common::k8s::Pod;
use common::units::duration;
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};
use serde_json::{Value, json};

use crate::context::Context;

/// The change to a gated pod's spec that sends it to a node.
pub fn pin(pod: &Pod, node: &str) -> Value {
    let on_node = NodeSelectorRequirement {
        key: "metadata.name".into(),
        operator: "In".into(),
        values: Some(vec![node.into()]),
    };
    narrow(pod, |term| {
        term.match_fields.get_or_insert_default().push(on_node.clone())
    })
}

/// The change that lifts our gate, with a requirement added to each term of the pod's affinity. The API server allows
/// that, and refuses a new term unless there is none.
pub fn narrow(pod: &Pod, add: impl Fn(&mut NodeSelectorTerm)) -> Value {
    let constraints = pod.gated.as_deref().cloned().unwrap_or_default();
    let mut terms = constraints.terms;
    let is_empty = |term: &NodeSelectorTerm| {
        term.match_expressions
            .iter()
            .chain(&term.match_fields)
            .all(Vec::is_empty)
    };
    terms.iter_mut().filter(|term| !is_empty(term)).for_each(&add);
    if terms.is_empty() {
        add(terms.push_mut(NodeSelectorTerm::default()));
    }
    let gates: Vec<_> = constraints
        .other_gates
        .iter()
        .map(|name| json!({ "name": name }))
        .collect();
    json!({
        "schedulingGates": gates,
        "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } },
    })
}

/// For its shim's log, which begins only now. Nothing if Slurm never gave a reason to wait.
pub fn wait_in_words(pod: &Pod, now: Epoch) -> Option<String> {
    let reason = pod
        .annotations
        .reason
        .as_ref()
        .filter(|it| it.code == ReasonCode::Slurm)?;
    let time = duration::display(seconds(now - pod.created));
    Some(format!(
        "The pod waited {time} for a node, last because of {}",
        reason.message
    ))
}

/// Why kube-scheduler has not placed the pod, in its own words.
pub async fn scheduler_message(context: &Context, pod: &Pod) -> Option<String> {
    let conditions = pod.api(&context.client).get(&pod.name).await.ok()?.status?.conditions?;
    conditions
        .into_iter()
        .find(|condition| condition.reason.as_deref() == Some("Unschedulable"))?
        .message
}
