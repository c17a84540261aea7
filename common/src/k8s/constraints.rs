//! What limits the nodes that a gated pod can run on.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::core::v1::{NodeSelectorTerm, PodSpec, Toleration};

use crate::api::keys::GATE;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Constraints {
    pub other_gates: Vec<String>,
    pub selector: BTreeMap<String, String>,
    pub terms: Vec<NodeSelectorTerm>,
    pub tolerations: Vec<Toleration>,
    pub claims: Vec<String>,
}

impl Constraints {
    /// Nothing, unless the pod has our gate.
    pub(super) fn read(pod_name: &str, spec: PodSpec) -> Option<Self> {
        let gates = spec.scheduling_gates?.into_iter().map(|gate| gate.name);
        let (ours, other_gates): (Vec<_>, _) = gates.partition(|gate| gate == GATE);
        let affinity = spec.affinity.and_then(|affinity| affinity.node_affinity);
        let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution);
        let claim = |volume: core::Volume| match volume.ephemeral {
            Some(_) => Some(format!("{pod_name}-{}", volume.name)),
            None => volume.persistent_volume_claim.map(|source| source.claim_name),
        };
        (!ours.is_empty()).then(|| Self {
            other_gates,
            selector: spec.node_selector.unwrap_or_default(),
            terms: required
                .map(|selector| selector.node_selector_terms)
                .unwrap_or_default(),
            tolerations: spec.tolerations.unwrap_or_default(),
            claims: spec.volumes.into_iter().flatten().filter_map(claim).collect(),
        })
    }
}
