//! Takes our taint and our labels off the nodes.

use std::collections::BTreeSet;

use common::api::keys::node::LABEL_PREFIX;
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use runtime::k8s::{is_outdated, list, merge};
use serde_json::Value;

use crate::controllers::taint::NodeTaints;

/// How many writes may be under way.
pub const AT_ONCE: usize = 8;

/// No replica may be left, or it would put them back.
pub async fn clean(client: &Client) -> kube::Result<()> {
    let api = Api::<core::Node>::all(client.clone());
    let name_if_marked = |node: core::Node| patch(&node, &BTreeSet::new()).map(|_| node.name_any());
    stream::iter(list(&api, ListParams::default(), name_if_marked).await?)
        .map(Ok)
        .try_for_each_concurrent(AT_ONCE, async |name| {
            loop {
                match clean_one(client, &api, &name).await {
                    Err(error) if is_outdated(&error) => {}
                    result => return result,
                }
            }
        })
        .await
}

async fn clean_one(client: &Client, api: &Api<core::Node>, name: &str) -> kube::Result<()> {
    let live = ListParams::default().fields(&format!(
        "spec.nodeName={name},status.phase!=Succeeded,status.phase!=Failed"
    ));
    // The agent needs a label too, and is about to be deleted.
    let of_others = |pod: core::Pod| {
        let is_ours = pod.metadata.namespace.as_deref() == Some(client.default_namespace())
            && pod
                .labels()
                .get("app")
                .is_some_and(|app| app == common::api::agent::NAME);
        pod.spec.filter(|_| !is_ours).map(needed_labels)
    };
    let needed = list(&Api::all(client.clone()), live, of_others).await?;
    let needed: BTreeSet<_> = needed.into_iter().flatten().collect();
    if let Some(patch) = api.get_opt(name).await?.and_then(|node| patch(&node, &needed)) {
        merge(api, name, &patch).await?;
    }
    if !needed.is_empty() {
        let labels = Vec::from_iter(needed).join(", ");
        println!("Node {name} keeps the labels that its pods select it by: {labels}");
    }
    Ok(())
}

/// Those of ours without which a kubelet that restarts would fail the pod.
fn needed_labels(pod: core::PodSpec) -> Vec<String> {
    let required = pod
        .affinity
        .and_then(|it| it.node_affinity?.required_during_scheduling_ignored_during_execution);
    let terms = required.into_iter().flat_map(|selector| selector.node_selector_terms);
    let by_affinity = terms
        .flat_map(|term| term.match_expressions.unwrap_or_default())
        .filter(|wanted| !["NotIn", "DoesNotExist"].contains(&wanted.operator.as_str()))
        .map(|wanted| wanted.key);
    let all = pod.node_selector.unwrap_or_default().into_keys().chain(by_affinity);
    all.filter(|label| label.starts_with(LABEL_PREFIX)).collect()
}

/// Nothing if the node has nothing to lose.
fn patch(node: &core::Node, needed: &BTreeSet<String>) -> Option<Value> {
    let labels = node.labels().keys();
    let spare = Vec::from_iter(labels.filter(|label| label.starts_with(LABEL_PREFIX) && !needed.contains(*label)));
    let before = NodeTaints::read(node.clone())?;
    let after = before.uninstalled();
    (after != before || !spare.is_empty()).then(|| {
        let mut patch = after.patch();
        patch["metadata"]["labels"] = spare.into_iter().map(|label| (label, Value::Null)).collect();
        patch
    })
}

#[cfg(test)]
mod tests {
    use common::api::keys::node::{AGENT, CPUS, FREE_GPUS, GPUS, UNAVAILABLE};
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_label_stays_if_a_pod_on_the_node_needs_it() {
        let wanted = json!([{ "key": GPUS, "operator": "Gt" }, { "key": UNAVAILABLE, "operator": "NotIn" }]);
        let required = json!({ "nodeSelectorTerms": [{ "matchExpressions": wanted }] });
        let pod = json!({
            "containers": [],
            "nodeSelector": { AGENT: "true" },
            "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": required } },
        });
        let needed = needed_labels(from_value(pod).unwrap()).into_iter().collect();
        let patch_of = |labels: &[&str]| {
            let labels: Value = labels.iter().map(|label| (*label, "1")).collect();
            let node = from_value(json!({ "metadata": { "name": "a", "labels": labels } })).unwrap();
            patch(&node, &needed).map(|patch| patch["metadata"]["labels"].clone())
        };
        assert_eq!(
            patch_of(&[AGENT, GPUS, CPUS, FREE_GPUS, UNAVAILABLE, "zone"]),
            Some(json!({ CPUS: null, FREE_GPUS: null, UNAVAILABLE: null }))
        );
        assert_eq!(patch_of(&[AGENT, "zone"]), None);
    }
}
