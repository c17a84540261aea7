//! Sends a gated pod to the node that Slurm picked.

use common::k8s::Pod;
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};
use serde_json::{Value, json};

use crate::context::Context;

/// The change to a gated pod's spec that sends it to a node. The API server lets each term
/// of its affinity gain a field, and refuses a new term unless there is none.
pub fn pin(pod: &Pod, node: &str) -> Value {
    let constraints = pod.gated.as_deref().cloned().unwrap_or_default();
    let on_node = NodeSelectorRequirement {
        key: "metadata.name".into(),
        operator: "In".into(),
        values: Some(vec![node.into()]),
    };
    let mut terms = constraints.terms;
    let is_empty = |term: &NodeSelectorTerm| {
        term.match_expressions
            .iter()
            .chain(&term.match_fields)
            .all(Vec::is_empty)
    };
    for term in terms.iter_mut().filter(|term| !is_empty(term)) {
        term.match_fields.get_or_insert_default().push(on_node.clone());
    }
    if terms.is_empty() {
        terms.push(NodeSelectorTerm {
            match_expressions: None,
            match_fields: Some(vec![on_node]),
        });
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

/// Why kube-scheduler has not placed the pod, in its own words.
pub async fn scheduler_message(context: &Context, pod: &Pod) -> Option<String> {
    let conditions = pod.api(&context.client).get(&pod.name).await.ok()?.status?.conditions?;
    conditions
        .into_iter()
        .find(|condition| condition.reason.as_deref() == Some("Unschedulable"))?
        .message
}
