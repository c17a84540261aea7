//! What each kind of node has for giving GPUs to pods, and whether that suits the way in which pods get them.

use std::collections::BTreeMap;

use common::api::inspection::Checkup;
use common::api::keys::node as label;
use common::k8s::Node;
use common::units::Gres;
use k8s_openapi::api::core::v1 as core;
use kube::api::ListParams;

use super::agent::{self, Answers};
use super::finding::{Finding, some_of};
use crate::cluster::{Cluster, describe};

const NO_CLAIMS: &str = "set --gpu-device-classes to nothing, if all nodes have NVIDIA's runtime";

pub async fn check(cluster: &Cluster, checkup: &Checkup, agents: &Answers) -> Finding {
    match cluster.all::<core::Node>().list(&ListParams::default()).await {
        Ok(nodes) => judge(
            &Vec::from_iter(nodes.into_iter().filter_map(Node::read)),
            checkup.runtime_class.is_some(),
            |node| agent::has_cdi(agents, node),
        ),
        Err(error) => Finding::skip(describe(error)),
    }
}

fn judge(nodes: &[Node], has_runtime_class: bool, has_cdi: impl Fn(&str) -> bool) -> Finding {
    let by_claims = !has_runtime_class && Node::most_have_a_dra_driver(nodes.iter());
    let with_gpus = || nodes.iter().filter(|node| node.has_gpus());
    let mut kinds = BTreeMap::<_, Vec<_>>::new();
    for node in with_gpus() {
        kinds
            .entry(what_it_has(node, has_cdi(&node.name)))
            .or_default()
            .push(&node.name);
    }
    if kinds.is_empty() {
        return Finding::skip("Slurm has no GPU on a shared node");
    }
    let kinds = Vec::from_iter(kinds.iter().map(|(has, nodes)| format!("{}: {has}", some_of(nodes))));
    let way = if by_claims {
        "a claim"
    } else {
        "the CDI file, or else the runtime's variable"
    };
    let summary = format!(
        "{}. A GPU that is asked for as a resource goes by {way}",
        kinds.join("; ")
    );
    let those = |holds: &dyn Fn(&Node) -> bool| {
        let names = Vec::from_iter(with_gpus().filter(|node| holds(node)).map(|node| &node.name));
        (!names.is_empty()).then(|| some_of(names))
    };
    let is_down = |node: &Node| !node.serves_claims() && (by_claims || node.has_dra_driver());
    let fix = if let Some(nodes) = those(&is_down) {
        format!("No pod with a claim can go to {nodes}: run the DRA driver there, or {NO_CLAIMS}.")
    } else if let Some(nodes) = those(&|node| by_claims && has_shards(node) && !has_cdi(&node.name)) {
        format!(
            "No claim can share a GPU: for shards, {nodes} must have NVIDIA's runtime, or a CDI file and the agent."
        )
    } else if let Some(nodes) = those(&|node| !by_claims && node.serves_claims() && !has_cdi(&node.name)) {
        format!(
            "Unless {nodes} also has NVIDIA's runtime, such a pod has no GPU there: give it a CDI file and the agent, \
             or run the DRA driver on most nodes and unset --runtime-class."
        )
    } else {
        return Finding::pass(summary);
    };
    Finding::warn(summary, fix)
}

fn has_shards(node: &Node) -> bool {
    node.labels.contains_key(label::FREE_SHARDS)
}

fn what_it_has(node: &Node, has_cdi: bool) -> String {
    let types = node
        .labels
        .keys()
        .filter_map(|name| name.strip_prefix(label::GPUS_OF_TYPE));
    let mut gres = types.filter_map(|kind| Gres::parse(&format!("{}:{kind}:1", Gres::GPU)));
    let parts = [
        (node.serves_claims(), "a DRA driver"),
        (has_cdi, "a CDI file and the agent"),
        (!node.serves_claims() && !has_cdi, "only its runtime"),
        (has_shards(node), "shards"),
        (gres.any(|gres| gres.is_slice()), "MIG devices"),
    ];
    Vec::from_iter(parts.into_iter().filter(|(has, _)| *has).map(|(_, what)| what)).join(", ")
}

#[cfg(test)]
mod tests {
    use super::super::finding::Verdict::*;
    use super::*;

    const DRIVER: (&str, &str) = (label::DRA_DRIVER, "true");
    const SHARDS: (&str, &str) = (label::FREE_SHARDS, "0");

    fn judged(nodes: &[&[(&str, &str)]]) -> Finding {
        let node = |(labels, number): (&&[(&str, &str)], u8)| Node {
            name: format!("n{number}"),
            labels: labels
                .iter()
                .chain(&[(label::GPUS, "4")])
                .map(|&(name, value)| (name.into(), value.into()))
                .collect(),
            ..Node::default()
        };
        judge(&Vec::from_iter(nodes.iter().zip(1..).map(node)), false, |node| {
            node == "n1"
        })
    }

    #[test]
    fn nodes_are_told_by_their_kinds() {
        let found = judged(&[
            &[DRIVER, SHARDS],
            &[],
            &[],
            &[("k8s-slurm-injector/slurm-gpus.a100_1g.5gb", "7")],
        ]);
        let words = "n1: a DRA driver, a CDI file and the agent, shards; n2, n3: only its runtime; n4: only its runtime, \
                     MIG devices. A GPU that is asked for as a resource goes by the CDI file, or else the runtime's variable";
        assert_eq!((found.outcome, found.message.as_str()), (Pass, words));
    }

    #[test]
    fn a_node_that_cannot_serve_what_pods_are_given_draws_a_warning() {
        assert_eq!(judged(&[&[DRIVER, SHARDS], &[DRIVER]]).outcome, Pass);
        for nodes in [
            &[&[DRIVER][..], &[DRIVER], &[]][..],
            &[&[DRIVER], &[DRIVER, SHARDS]],
            &[&[], &[DRIVER]],
            &[&[(label::DRA_DRIVER, "down")], &[]],
        ] {
            assert_eq!(judged(nodes).outcome, Warn, "{nodes:?}");
        }
    }
}
