//! Writes a [`Decision`] to its pod.

use common::api::keys::{annotation, node as label};
use common::api::{Reason, ReasonCode};
use common::k8s::{Items, Node, Pod};
use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PreferredSchedulingTerm};
use serde_json::{Value, json};

use super::decide::{Decision, Offer};
use crate::status::StatusUpdate;
use crate::{Reconciler, submit};

/// Whether there is anything to write. The leader's plan tells a pod that its namespace has no login.
pub fn is_news(pod: &Pod, decision: &Decision) -> bool {
    match (decision, &pod.annotations.reason) {
        (Decision::Later, _) => false,
        (Decision::Wait(why), Some(shown)) => why != shown && shown.code != ReasonCode::NoLogin,
        _ => true,
    }
}

pub async fn apply(reconciler: &Reconciler, pod: &Pod, decision: &Decision, nodes: &Items<Node>) -> anyhow::Result<()> {
    let placed_by = |whom: &str| {
        // A reason with no job would have the leader submit in the shim's place.
        let mut annotations = Reason::patch(None);
        annotations.insert(annotation::PLACED_BY.into(), whom.into());
        Value::from(annotations)
    };
    match decision {
        Decision::Later => Ok(()),
        Decision::Wait(why) => reconciler.publish(pod, &StatusUpdate::waiting(why.clone())).await,
        Decision::Queue { .. } => reconciler.annotate(pod, placed_by("slurm")).await,
        Decision::Offer(offer) => {
            reconciler
                .lift_gate(pod, placed_by("kubernetes"), lift(pod, offer, nodes))
                .await
        }
    }
}

/// A requirement on a node's name can hold only one, so it goes by the label that every kubelet sets.
fn lift(pod: &Pod, offer: &Offer, nodes: &Items<Node>) -> Value {
    let requirement = |key: &str, names: &[String], is_inverse| {
        let values = names
            .iter()
            .filter_map(|name| nodes.get(name.as_str())?.labels.get(key).cloned());
        let values = Some(Vec::from_iter(values)).filter(|values| !values.is_empty());
        let operator = match (&values, is_inverse) {
            (None, _) => "Exists",
            (Some(_), true) => "NotIn",
            (Some(_), false) => "In",
        };
        NodeSelectorRequirement {
            key: key.into(),
            operator: operator.into(),
            values,
        }
    };
    let required = requirement(Node::HOSTNAME, &offer.nodes, offer.is_inverse);
    let mut spec = submit::narrow(pod, |term| {
        term.match_expressions.get_or_insert_default().push(required.clone())
    });
    let prefer = |names: &[String], weight| PreferredSchedulingTerm {
        preference: NodeSelectorTerm {
            match_expressions: Some(vec![requirement(label::NAME, names, false)]),
            match_fields: None,
        },
        weight,
    };
    let has_others = !offer.vacant.is_empty() && (offer.is_inverse || offer.vacant != offer.nodes);
    let ours = [
        has_others.then(|| prefer(&offer.vacant, 100)),
        // Any preference of the pod's own outweighs this.
        (offer.vacant.len() > 1).then(|| prefer(offer.best.as_slice(), 1)),
    ];
    if ours.iter().any(Option::is_some) {
        let own = pod.gated.iter().flat_map(|constraints| constraints.preferences.clone());
        let all = Vec::from_iter(own.chain(ours.into_iter().flatten()));
        spec["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"] = json!(all);
    }
    spec
}
