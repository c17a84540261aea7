//! Whether a pod could run on a node, by those of kube-scheduler's rules that do not change with load.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, Taint, Toleration};

use super::{Constraints, Node};

/// A node must match one of the terms.
pub type Terms = Vec<NodeSelectorTerm>;

pub fn allows(pod: &Constraints, node: &Node) -> bool {
    let tolerated = |taint: &Taint| pod.tolerations.iter().any(|toleration| tolerates(toleration, taint));
    node.open
        && selects(pod, node)
        && node
            .taints
            .iter()
            .all(|taint| taint.effect == "PreferNoSchedule" || tolerated(taint))
}

/// By its selector and its affinity alone, which a kubelet checks again whenever it starts.
pub fn selects(pod: &Constraints, node: &Node) -> bool {
    pod.selector
        .iter()
        .all(|(key, value)| node.labels.get(key) == Some(value))
        && (pod.terms.is_empty() || matches_any(&pod.terms, node))
}

pub fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let is_blank_or =
        |field: &Option<String>, wanted: &str| field.as_deref().is_none_or(|f| f.is_empty() || f == wanted);
    let same_value = toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
    is_blank_or(&toleration.key, &taint.key)
        && is_blank_or(&toleration.effect, &taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || same_value)
}

pub fn matches_any(terms: &[NodeSelectorTerm], node: &Node) -> bool {
    terms.iter().any(|term| {
        let [labels, fields] = [&term.match_expressions, &term.match_fields].map(|it| it.iter().flatten());
        let by_label = labels.map(|wanted| meets(wanted, node.labels.get(&wanted.key)));
        let mut results = by_label.chain(fields.map(|wanted| meets(wanted, Some(&node.name))));
        // An empty term matches nothing.
        results.next() == Some(true) && results.all(|met| met)
    })
}

fn meets(requirement: &NodeSelectorRequirement, value: Option<&String>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let listed = value.is_some_and(|value| values.contains(value));
    let order = || Some(value?.parse::<i64>().ok()?.cmp(&values.first()?.parse().ok()?));
    match requirement.operator.as_str() {
        "In" => listed,
        "NotIn" => !listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => order().is_some_and(|order| order.is_gt()),
        "Lt" => order().is_some_and(|order| order.is_lt()),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn node() -> Node {
        let labels = [("zone".into(), "a".into()), ("size".into(), "4".into())].into();
        Node {
            name: "node1".into(),
            labels,
            open: true,
            ..Node::default()
        }
    }

    #[test]
    fn terms_are_alternatives_and_their_parts_must_all_hold() {
        let part = |key, operator, value| json!({ "key": key, "operator": operator, "values": [value] });
        let fits = |terms: Value| matches_any(&from_value::<Terms>(terms).unwrap(), &node());
        assert!(fits(
            json!([{ "matchExpressions": [part("zone", "In", "a"), part("size", "Gt", "3")] }])
        ));
        assert!(!fits(
            json!([{ "matchExpressions": [part("zone", "In", "a"), part("size", "Lt", "4")] }])
        ));
        assert!(fits(json!([{}, { "matchExpressions": [part("rack", "NotIn", "x")] }])));
        assert!(!fits(
            json!([{}, { "matchFields": [part("metadata.name", "In", "node2")] }])
        ));
    }

    #[test]
    fn a_taint_or_a_cordon_closes_a_node() {
        let tainted = |effect| Node {
            taints: from_value(json!([{ "key": "k", "value": "v", "effect": effect }])).unwrap(),
            ..node()
        };
        let pod = |toleration: Value| Constraints {
            tolerations: vec![from_value(toleration).unwrap()],
            ..Constraints::default()
        };
        assert!(!allows(&Constraints::default(), &tainted("NoSchedule")));
        assert!(allows(&Constraints::default(), &tainted("PreferNoSchedule")));
        assert!(allows(&pod(json!({ "operator": "Exists" })), &tainted("NoExecute")));
        assert!(allows(
            &pod(json!({ "key": "k", "value": "v" })),
            &tainted("NoSchedule")
        ));
        assert!(!allows(
            &pod(json!({ "key": "k", "value": "other" })),
            &tainted("NoSchedule")
        ));
        assert!(!allows(&Constraints::default(), &Node { open: false, ..node() }));
    }
}
