//! What limits the nodes that a gated pod can run on.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelectorTerm, PodSpec, Toleration, Volume};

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
    pub(super) fn of_gated(pod_name: &str, spec: PodSpec) -> Option<Self> {
        let is_gated = spec.scheduling_gates.iter().flatten().any(|gate| gate.name == GATE);
        is_gated.then(|| Self::read(pod_name, spec))
    }

    pub fn read(pod_name: &str, spec: PodSpec) -> Self {
        let gates = spec.scheduling_gates.into_iter().flatten().map(|gate| gate.name);
        let affinity = spec.affinity.and_then(|affinity| affinity.node_affinity);
        let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution);
        let claim = |volume: Volume| match volume.ephemeral {
            Some(_) => Some(format!("{pod_name}-{}", volume.name)),
            None => volume.persistent_volume_claim.map(|source| source.claim_name),
        };
        Self {
            other_gates: gates.filter(|gate| gate != GATE).collect(),
            selector: spec.node_selector.unwrap_or_default(),
            terms: required.unwrap_or_default().node_selector_terms,
            tolerations: spec.tolerations.unwrap_or_default(),
            claims: spec.volumes.into_iter().flatten().filter_map(claim).collect(),
        }
    }
}
