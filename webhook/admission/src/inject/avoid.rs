//! Keeps a pod in `auto` mode off the nodes that Slurm would not give it, while another node would do.

use common::api::keys::node as label;
use common::api::request::{Mode, Request, SlurmOption};
use common::k8s::{Constraints, Items, Node, fit};
use common::slurm::{self, ClusterInfo};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::podspec::json::{self, text};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    /// By its features, its partitions or the pod's reservation, or by what a stale label hides.
    Never,
    /// It is drained, down or reserved.
    NotNow,
    Now,
}

/// Requirements for the pod's node affinity.
///
/// They name the nodes. A label stays as it is while a pod needs it, so a requirement that the node be available would
/// keep every drained node from being marked.
pub(crate) fn requirements(pod: &Value, request: &Request, info: &ClusterInfo, nodes: &Items<Node>) -> Vec<Value> {
    if request.mode != Mode::Auto || !text(&pod["spec"]["nodeName"]).is_empty() {
        return Vec::new();
    }
    let wanted = request.options.get(&SlurmOption::Reservation);
    let is_active = |name: &&String| info.nodes.values().any(|node| node.reservation.as_ref() == Some(name));
    let reservation = wanted.filter(is_active);
    let judge = |node: &Node, own: &slurm::Node| match reservation {
        _ if !own.could_serve(request) || !own.has_features_for(request) || !info.has_partition_for(request, own) => {
            Fit::Never
        }
        Some(_) if own.reservation.as_ref() != reservation => Fit::Never,
        // Slurm 22.05 does not tell whose the reservation is.
        None if wanted.is_some() && own.is_reserved => Fit::Now,
        None if node.should_have(label::UNAVAILABLE) && node.stale_labels.contains(label::UNAVAILABLE) => Fit::Never,
        None if node.should_have(label::UNAVAILABLE) => Fit::NotNow,
        _ => Fit::Now,
    };
    let judged = nodes.values().filter_map(|node| match node.labels.get(label::NAME) {
        Some(name) => {
            // Labels that are current keep the pod off a node that is too small.
            let own = info
                .nodes
                .get(name)
                .filter(|own| own.could_serve(request) || !node.stale_labels.is_empty())?;
            Some((judge(node, own), name.as_str(), node))
        }
        None => request.can_do_without_slurm().then_some((Fit::Now, "", node)),
    });
    let judged: Vec<_> = judged.collect();
    if judged.iter().all(|(fit, ..)| *fit == Fit::Now) {
        return Vec::new();
    }
    let constraints = constraints(&pod["spec"]);
    let allowed = judged.iter().filter(|(.., node)| fit::allows(&constraints, node));
    let best = allowed.map(|(fit, ..)| *fit).max();
    let avoid = |(worse, label)| {
        let names: Vec<_> = judged
            .iter()
            .filter(|(fit, ..)| *fit == worse)
            .map(|(_, name, _)| *name)
            .collect();
        (best > Some(worse) && !names.is_empty()).then(|| json!({ "key": label, "operator": "NotIn", "values": names }))
    };
    [(Fit::Never, label::NAME), (Fit::NotNow, label::UNAVAILABLE)]
        .into_iter()
        .filter_map(avoid)
        .collect()
}

pub(crate) fn is_ours(requirement: &Value) -> bool {
    [label::NAME, label::UNAVAILABLE].contains(&text(&requirement["key"])) && requirement["operator"] == "NotIn"
}

/// A part that cannot be read is left out, and the API server refuses the pod for it.
pub(crate) fn constraints(spec: &Value) -> Constraints {
    let required = [
        "affinity",
        "nodeAffinity",
        "requiredDuringSchedulingIgnoredDuringExecution",
        "nodeSelectorTerms",
    ];
    Constraints {
        selector: Deserialize::deserialize(&spec["nodeSelector"]).unwrap_or_default(),
        terms: Deserialize::deserialize(json::at(spec, &required)).unwrap_or_default(),
        tolerations: Deserialize::deserialize(&spec["tolerations"]).unwrap_or_default(),
        ..Constraints::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `a` has the feature and is drained, `b` has a short time limit, and `c` is in a reservation.
    fn avoided(spec: &Value, request: &Value) -> String {
        let info = ClusterInfo::parse(
            "NodeName=a CPUTot=1 RealMemory=1 State=IDLE+DRAIN Partitions=long AvailableFeatures=nvlink\n\
             NodeName=b CPUTot=1 RealMemory=1 State=IDLE Partitions=debug\n\
             NodeName=c CPUTot=1 RealMemory=1 State=IDLE+RESERVED Partitions=long ReservationName=class",
            "PartitionName=long\nPartitionName=debug MaxTime=00:30:00",
        );
        let node = |name: &str| {
            let labels = [label::NAME, "host"]
                .into_iter()
                .chain((name != "b").then_some(label::UNAVAILABLE));
            let labels = labels.map(|label| (label.to_owned(), name.to_owned())).collect();
            (
                name.into(),
                Node {
                    name: name.into(),
                    labels,
                    open: true,
                    ..Node::default()
                }
                .into(),
            )
        };
        let request = Deserialize::deserialize(request).unwrap();
        let found = requirements(
            &json!({ "spec": spec }),
            &request,
            &info,
            &["a", "b", "c"].map(node).into(),
        );
        let words = found.iter().map(|it| {
            format!(
                "{}{}",
                text(&it["key"]).trim_start_matches(label::LABEL_PREFIX),
                it["values"]
            )
        });
        words.collect::<String>().replace('"', "")
    }

    #[test]
    fn a_node_is_avoided_only_while_a_better_one_is_open_to_the_pod() {
        let none = json!({});
        for (spec, request, expected) in [
            (&none, json!({}), "unavailable[a,c]"),
            (&none, json!({ "options": { "constraint": "nvlink" } }), "name[b,c]"),
            (&none, json!({ "options": { "constraint": "unheard-of" } }), ""),
            (&none, json!({ "options": { "reservation": "class" } }), "name[a,b]"),
            (
                &none,
                json!({ "options": { "reservation": "unnamed" } }),
                "unavailable[a]",
            ),
            (&none, json!({ "minutes": 240 }), "name[b]"),
            (&json!({ "nodeSelector": { "host": "a" } }), json!({}), ""),
            (&json!({ "nodeName": "a" }), json!({}), ""),
            (&none, json!({ "mode": "slurm" }), ""),
        ] {
            assert_eq!(avoided(spec, &request), expected, "{spec} {request}");
        }
    }
}
