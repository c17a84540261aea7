//! Lets the pods of an elastic cluster into Slurm's queue.
//!
//! A pod beyond the gang has a job of its own, and Slurm does not know that it belongs with the others. So it waits at
//! a gate until the gang has its nodes, lest it hold what the gang needs, and is then kept off the nodes in use.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm};
use serde_json::{Value, json};

use super::layout::Layout;
use super::member::Member;

pub const GATE: &str = "k8s-slurm-injector.io/minicluster";

/// Each pod that may go now, with its merge patch.
pub fn releases<'a>(layout: &Layout<'_>, members: &[Member<'a>]) -> Vec<(Member<'a>, Value)> {
    let live = members.iter().copied().filter(|member| member.is_live());
    let (gated, through): (Vec<_>, Vec<_>) = live.partition(|member| gates(*member).any(|gate| gate == GATE));
    let (gang, extra): (Vec<_>, Vec<_>) = gated.into_iter().partition(|member| member.rank < layout.least);
    let mut releases: Vec<_> = gang.into_iter().map(|member| (member, release(member, &[]))).collect();
    if !through.iter().any(|member| member.rank == 0 && member.node().is_some()) {
        return releases;
    }
    if layout.spec.network.disable_affinity {
        releases.extend(extra.into_iter().map(|member| (member, release(member, &[]))));
    } else if let (Some(taken), Some(next), true) = (
        through.iter().map(|member| member.node()).collect::<Option<Vec<_>>>(),
        extra.first(),
        releases.is_empty(),
    ) {
        // One at a time: two in the queue could be given the same node.
        releases.push((*next, release(*next, &taken)));
    }
    releases
}

fn gates(member: Member<'_>) -> impl Iterator<Item = &str> {
    member
        .pod
        .spec
        .iter()
        .flat_map(|spec| spec.scheduling_gates.iter().flatten())
        .map(|gate| gate.name.as_str())
}

fn release(member: Member<'_>, avoid: &[&str]) -> Value {
    let others: Vec<_> = gates(member)
        .filter(|gate| *gate != GATE)
        .map(|name| json!({ "name": name }))
        .collect();
    let version = &member.pod.metadata.resource_version;
    let mut patch = json!({ "metadata": { "resourceVersion": version }, "spec": { "schedulingGates": others } });
    if !avoid.is_empty() {
        let required = json!({ "nodeSelectorTerms": terms_without(member, avoid) });
        patch["spec"]["affinity"] =
            json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": required } });
    }
    patch
}

/// The API server lets a gated pod's terms be narrowed, and a requirement on a field name one node only.
fn terms_without(member: Member<'_>, nodes: &[&str]) -> Vec<NodeSelectorTerm> {
    let given = || {
        let affinity = member.pod.spec.as_ref()?.affinity.as_ref()?.node_affinity.as_ref()?;
        affinity.required_during_scheduling_ignored_during_execution.clone()
    };
    let mut terms = given().map_or(vec![NodeSelectorTerm::default()], |given| given.node_selector_terms);
    for term in &mut terms {
        term.match_fields
            .get_or_insert_default()
            .extend(nodes.iter().map(|node| NodeSelectorRequirement {
                key: "metadata.name".into(),
                operator: "NotIn".into(),
                values: Some(vec![(*node).to_owned()]),
            }));
    }
    terms
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layout;
    use crate::member::{self, members};

    /// Each pod is `gated`, `queued`, or on the node named.
    fn released(places: &[&str], share_nodes: bool) -> Vec<(u32, Value)> {
        let network = json!({ "disableAffinity": share_nodes });
        let cluster = layout::example(json!({ "size": 3, "minSize": 1, "network": network, "containers": [] }));
        let pod = |(rank, place): (u32, &&str)| match *place {
            "gated" => member::example(
                rank,
                &json!({ "spec": { "schedulingGates": [{ "name": GATE }, { "name": "other" }] } }),
            ),
            "queued" => member::example(rank, &json!({})),
            node => member::example(rank, &json!({ "spec": { "nodeName": node } })),
        };
        let pods: Vec<_> = (0..).zip(places).map(pod).collect();
        releases(&Layout::of(&cluster), &members(&pods))
            .into_iter()
            .map(|(member, patch)| (member.rank, patch))
            .collect()
    }

    #[test]
    fn the_gang_goes_first_and_then_one_pod_at_a_time() {
        let ranks = |places, share_nodes| Vec::from_iter(released(places, share_nodes).iter().map(|(rank, _)| *rank));
        assert_eq!(ranks(&["gated", "gated", "gated"], false), [0]);
        assert_eq!(ranks(&["queued", "gated", "gated"], true), [0; 0]);
        assert_eq!(ranks(&["a", "gated", "gated"], false), [1]);
        assert_eq!(ranks(&["a", "queued", "gated"], false), [0; 0]);
        assert_eq!(ranks(&["a", "gated", "gated"], true), [1, 2]);
    }

    #[test]
    fn an_added_pod_avoids_the_nodes_in_use_and_keeps_its_other_gates() {
        let (_, patch) = released(&["a", "b", "gated"], false).remove(0);
        let not = |node| json!({ "key": "metadata.name", "operator": "NotIn", "values": [node] });
        let required = &patch["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        assert_eq!(
            required["nodeSelectorTerms"],
            json!([{ "matchFields": [not("a"), not("b")] }])
        );
        assert_eq!(patch["spec"]["schedulingGates"], json!([{ "name": "other" }]));
    }
}
