//! Kubernetes' nodes, and which of Slurm's each is.

use std::collections::BTreeMap;

use common::keys;
use common::slurm::{self, Picture};
use k8s_openapi::api::core::v1::{self as core, Taint};

use super::Items;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub name: String,
    /// The administrator's word on what Slurm calls it.
    pub slurm_name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Ready, and not cordoned.
    pub open: bool,
}

impl Node {
    pub fn read(node: core::Node) -> Option<Self> {
        let spec = node.spec.unwrap_or_default();
        let conditions = node.status.and_then(|status| status.conditions).unwrap_or_default();
        let ready = conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True");
        let slurm_name = node.metadata.annotations.unwrap_or_default().remove(keys::node::SLURM_NAME);
        Some(Self {
            name: node.metadata.name?,
            slurm_name: slurm_name.map(|name| name.trim().to_owned()),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec.taints.unwrap_or_default(),
            open: ready && spec.unschedulable != Some(true),
        })
    }

    pub fn in_slurm<'a>(&self, picture: &'a Picture) -> Option<&'a slurm::Node> {
        match &self.slurm_name {
            Some(name) => picture.nodes.get(name),
            None => picture.find_node(&self.name),
        }
    }
}

/// The nodes that both systems know.
#[derive(Debug, Default)]
pub struct NodeMap<'a> {
    by_kubernetes_name: BTreeMap<&'a str, &'a slurm::Node>,
    by_slurm_name: BTreeMap<&'a str, &'a Node>,
}

impl<'a> NodeMap<'a> {
    pub fn new(nodes: &'a Items<Node>, picture: &'a Picture) -> Self {
        let mut map = Self::default();
        for node in nodes.values() {
            let Some(twin) = node.in_slurm(picture) else { continue };
            map.by_kubernetes_name.insert(&node.name, twin);
            map.by_slurm_name.entry(&twin.name).or_insert(node);
        }
        map
    }

    pub fn in_slurm(&self, kubernetes_name: &str) -> Option<&'a slurm::Node> {
        self.by_kubernetes_name.get(kubernetes_name).copied()
    }

    pub fn in_kubernetes(&self, slurm_name: &str) -> Option<&'a Node> {
        self.by_slurm_name.get(slurm_name).copied()
    }
}
