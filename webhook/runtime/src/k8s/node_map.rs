//! Which of Slurm's nodes each of Kubernetes' is.

use std::collections::{BTreeMap, HashSet};

use common::api::keys::node::SLURM_NAME;
use common::k8s::{Items, Node};
use common::slurm::{self, ClusterInfo, NodeIndex};

/// The nodes that both systems know.
#[derive(Debug, Default)]
pub struct NodeMap<'a> {
    by_kubernetes_name: BTreeMap<&'a str, &'a slurm::Node>,
    by_slurm_name: BTreeMap<&'a str, &'a Node>,
    /// Those that are left out because another Node could be the same of Slurm's, and why.
    conflicts: BTreeMap<&'a str, String>,
    /// By Kubernetes' word alone, since a new leader may not have read Slurm's nodes yet.
    with_agent: HashSet<&'a str>,
}

impl<'a> NodeMap<'a> {
    pub fn new(nodes: &'a Items<Node>, info: &'a ClusterInfo) -> Self {
        let (index, mut claims) = (NodeIndex::new(info), BTreeMap::new());
        for node in nodes.values() {
            let found = match &node.slurm_name {
                Some(name) => info.nodes.get(name),
                None => index.find(&node.name),
            };
            if let Some(found) = found {
                claims
                    .entry(&found.name)
                    .or_insert((found, Vec::new()))
                    .1
                    .push(node.as_ref());
            }
        }
        let with_agent = nodes.values().filter(|node| node.has_agent());
        let mut map = Self {
            with_agent: with_agent.map(|node| node.name.as_str()).collect(),
            ..Self::default()
        };
        claims
            .into_values()
            .for_each(|(found, claimants)| map.settle(found, &claimants));
        map
    }

    /// An annotation or the very same name beats a name that is only alike. A tie goes to none.
    fn settle(&mut self, found: &'a slurm::Node, claimants: &[&'a Node]) {
        let is_sure = |node: &&&Node| claimants.len() == 1 || node.slurm_name.is_some() || node.name == found.name;
        let mut sure = claimants.iter().filter(is_sure);
        let winner = sure.next().filter(|_| sure.next().is_none());
        for node in claimants {
            if winner.is_some_and(|winner| winner.name == node.name) {
                self.by_kubernetes_name.insert(&node.name, found);
                self.by_slurm_name.insert(&found.name, node);
            } else if let Some(other) = claimants.iter().find(|other| other.name != node.name) {
                let why = format!(
                    "Nodes {} and {} both map to Slurm's node {}: give each its own name in the annotation {SLURM_NAME}",
                    node.name, other.name, found.name
                );
                self.conflicts.insert(&node.name, why);
            }
        }
    }

    pub fn in_slurm(&self, kubernetes_name: &str) -> Option<&'a slurm::Node> {
        self.by_kubernetes_name.get(kubernetes_name).copied()
    }

    pub fn in_kubernetes(&self, slurm_name: &str) -> Option<&'a Node> {
        self.by_slurm_name.get(slurm_name).copied()
    }

    pub fn has_agent(&self, kubernetes_name: &str) -> bool {
        self.with_agent.contains(kubernetes_name)
    }

    pub fn conflict(&self, kubernetes_name: &str) -> Option<&str> {
        self.conflicts.get(kubernetes_name).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of these Nodes is Slurm's `gpu1`, and how many are refused.
    fn settled(names: &[(&str, Option<&str>)]) -> (Option<String>, usize) {
        let info = ClusterInfo::parse("NodeName=gpu1 CPUTot=1 RealMemory=1 State=IDLE", "");
        let node = |(name, slurm_name): &(&str, Option<&str>)| {
            let node = Node {
                name: (*name).into(),
                slurm_name: slurm_name.map(Into::into),
                ..Node::default()
            };
            ((*name).into(), node.into())
        };
        let nodes = names.iter().map(node).collect();
        let map = NodeMap::new(&nodes, &info);
        (
            map.in_kubernetes("gpu1").map(|node| node.name.clone()),
            map.conflicts.len(),
        )
    }

    #[test]
    fn two_nodes_are_never_both_one_of_slurms() {
        assert_eq!(settled(&[("gpu1.a", None)]), (Some("gpu1.a".into()), 0));
        assert_eq!(settled(&[("gpu1.a", None), ("gpu1.b", None)]), (None, 2));
        assert_eq!(
            settled(&[("gpu1.a", None), ("gpu1.b", Some("gpu1"))]),
            (Some("gpu1.b".into()), 1)
        );
        assert_eq!(settled(&[("gpu1", None), ("other", Some("gpu1"))]), (None, 2));
    }
}
