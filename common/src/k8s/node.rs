//! A Kubernetes node, cut down to what placement needs.

use std::collections::{BTreeMap, BTreeSet};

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
    /// The names of ours that should have changed.
    pub stale_labels: BTreeSet<String>,
    pub taints: Vec<Taint>,
    /// Whether it is Ready. A cordon is one of its taints, since a pod can tolerate it.
    pub open: bool,
    pub allocatable: Size,
}

impl Node {
    pub const HOSTNAME: &str = "kubernetes.io/hostname";
    const CORDON: &str = "node.kubernetes.io/unschedulable";

    pub fn read(node: core::Node) -> Option<Self> {
        let spec = node.spec.unwrap_or_default();
        let status = node.status.unwrap_or_default();
        let conditions = status.conditions.unwrap_or_default();
        let ready = conditions
            .iter()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True");
        let mut annotations = node.metadata.annotations.unwrap_or_default();
        let slurm_name = annotations.remove(keys::node::SLURM_NAME);
        let stale_labels = annotations.remove(keys::node::STALE_LABELS).unwrap_or_default();
        let mut taints = spec.taints.unwrap_or_default();
        // The node controller adds it a moment later.
        if spec.unschedulable == Some(true) && taints.iter().all(|taint| taint.key != Self::CORDON) {
            taints.push(Taint {
                key: Self::CORDON.into(),
                effect: "NoSchedule".into(),
                ..Taint::default()
            });
        }
        Some(Self {
            name: node.metadata.name?,
            slurm_name: slurm_name.map(|name| name.trim().to_owned()),
            labels: node.metadata.labels.unwrap_or_default(),
            stale_labels: stale_labels.split_terminator(',').map(str::to_owned).collect(),
            taints,
            open: ready,
            allocatable: Size::read(status.allocatable.as_ref()),
        })
    }

    /// By the pod's `nodeName`, or by a `nodeSelector` of the host's name.
    pub fn is_named_by(&self, pod: &serde_json::Value) -> bool {
        let named = [&pod["spec"]["nodeName"], &pod["spec"]["nodeSelector"][Self::HOSTNAME]];
        let mut own = self.labels.get(Self::HOSTNAME).into_iter().chain([&self.name]);
        own.any(|own| named.iter().any(|name| *name == own))
    }

    pub fn has_agent(&self) -> bool {
        self.should_have(keys::node::AGENT)
    }

    /// In Slurm.
    pub fn has_gpus(&self) -> bool {
        self.labels.get(keys::node::GPUS).is_some_and(|count| count != "0")
    }

    /// Also while that is down.
    pub fn has_dra_driver(&self) -> bool {
        self.labels.contains_key(keys::node::DRA_DRIVER)
    }

    pub fn serves_claims(&self) -> bool {
        self.labels
            .get(keys::node::DRA_DRIVER)
            .is_some_and(|state| state == "true")
    }

    /// Of those with GPUs. It does not ask for all, since a node joins before its driver starts.
    pub fn most_have_a_dra_driver<'a>(nodes: impl Iterator<Item = &'a Self> + Clone) -> bool {
        let with_gpus = nodes.filter(|node| node.has_gpus());
        let with_driver = with_gpus.clone().filter(|node| node.has_dra_driver());
        2 * with_driver.count() > with_gpus.count()
    }

    /// For one of our labels whose value never changes.
    pub fn should_have(&self, label: &str) -> bool {
        self.labels.contains_key(label) != self.stale_labels.contains(label)
    }

    pub fn in_slurm<'a>(&self, info: &'a ClusterInfo) -> Option<&'a slurm::Node> {
        match &self.slurm_name {
            Some(name) => info.nodes.get(name),
            None => info.find_node(&self.name),
        }
    }
}
