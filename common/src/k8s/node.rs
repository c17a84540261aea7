//! A Kubernetes node, cut down to what placement needs.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{self as core, Taint};

use super::Size;
use crate::api::keys;
use crate::slurm::{self, ClusterInfo};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Node {
    pub name: String,
    /// The administrator's word on what Slurm calls it.
    pub slurm_name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    /// Ready, and not cordoned.
    pub open: bool,
    pub allocatable: Size,
}

impl Node {
    pub fn read(node: core::Node) -> Option<Self> {
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let conditions = status.conditions.unwrap_or_default();
        let ready = conditions
            .iter()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True");
        let slurm_name = node
            .metadata
            .annotations
            .unwrap_or_default()
            .remove(keys::node::SLURM_NAME);
        Some(Self {
            name: node.metadata.name?,
            slurm_name: slurm_name.map(|name| name.trim().to_owned()),
            labels: node.metadata.labels.unwrap_or_default(),
            taints: spec.taints.unwrap_or_default(),
            open: ready && spec.unschedulable != Some(true),
            allocatable: Size::read(status.allocatable.as_ref()),
        })
    }

    pub fn has_agent(&self) -> bool {
        self.labels.contains_key(keys::node::AGENT)
    }

    pub fn in_slurm<'a>(&self, info: &'a ClusterInfo) -> Option<&'a slurm::Node> {
        match &self.slurm_name {
            Some(name) => info.nodes.get(name),
            None => info.find_node(&self.name),
        }
    }
}
