//! What limits the nodes that a gated pod can run on.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelectorTerm, PodSpec, PreferredSchedulingTerm, Toleration, Volume};

use crate::api::keys::GATE;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Constraints {
    pub other_gates: Vec<String>,
    pub selector: BTreeMap<String, String>,
    pub terms: Vec<NodeSelectorTerm>,
    /// Kept so that one can be added.
    pub preferences: Vec<PreferredSchedulingTerm>,
    pub tolerations: Vec<Toleration>,
    pub claims: Vec<String>,
    /// Whether it asks for something that only its scheduler can judge, since that depends on the other pods.
    pub needs_scheduler: bool,
    /// Whether its scheduler may evict pods of a lower priority for it.
    pub may_preempt: bool,
}

impl Constraints {
    /// Nothing, unless the pod has our gate.
    pub(super) fn of_gated(pod_name: &str, spec: PodSpec) -> Option<Self> {
        let is_gated = spec.scheduling_gates.iter().flatten().any(|gate| gate.name == GATE);
        is_gated.then(|| Self::read(pod_name, spec))
    }

    pub fn read(pod_name: &str, spec: PodSpec) -> Self {
        let needs_scheduler = needs_scheduler(&spec);
        let gates = spec.scheduling_gates.into_iter().flatten().map(|gate| gate.name);
        let affinity = spec
            .affinity
            .and_then(|affinity| affinity.node_affinity)
            .unwrap_or_default();
        let required = affinity.required_during_scheduling_ignored_during_execution;
        let claim = |volume: Volume| match volume.ephemeral {
            Some(_) => Some(format!("{pod_name}-{}", volume.name)),
            None => volume.persistent_volume_claim.map(|source| source.claim_name),
        };
        Self {
            other_gates: gates.filter(|gate| gate != GATE).collect(),
            selector: spec.node_selector.unwrap_or_default(),
            terms: required.unwrap_or_default().node_selector_terms,
            preferences: affinity
                .preferred_during_scheduling_ignored_during_execution
                .unwrap_or_default(),
            tolerations: spec.tolerations.unwrap_or_default(),
            claims: spec.volumes.into_iter().flatten().filter_map(claim).collect(),
            needs_scheduler,
            may_preempt: spec.preemption_policy.as_deref() != Some("Never"),
        }
    }
}

fn needs_scheduler(spec: &PodSpec) -> bool {
    let affinity = spec.affinity.clone().unwrap_or_default();
    let required = [
        affinity
            .pod_affinity
            .and_then(|it| it.required_during_scheduling_ignored_during_execution),
        affinity
            .pod_anti_affinity
            .and_then(|it| it.required_during_scheduling_ignored_during_execution),
    ];
    let mut spreads = spec.topology_spread_constraints.iter().flatten();
    let containers = spec.init_containers.iter().flatten().chain(&spec.containers);
    let mut ports = containers
        .clone()
        .flat_map(|container| container.ports.iter().flatten());
    let mut requests = containers
        .filter_map(|it| it.resources.as_ref()?.requests.as_ref())
        .flatten();
    required.iter().flatten().any(|terms| !terms.is_empty())
        || spreads.any(|spread| spread.when_unsatisfiable == "DoNotSchedule")
        || ports.any(|port| port.host_port.is_some_and(|port| port != 0))
        // The GPUs that Slurm hands out have been taken out, or set to 0.
        || requests.any(|(name, amount)| (name.contains('/') || name.starts_with("hugepages-")) && amount.0 != "0")
        || spec.resource_claims.iter().flatten().next().is_some()
        || spec.scheduler_name.as_ref().is_some_and(|name| name != "default-scheduler")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_is_required_and_depends_on_other_pods_needs_the_scheduler() {
        let needs = |spec| needs_scheduler(&serde_json::from_value(spec).unwrap());
        let requests =
            |name: &str, amount| json!({ "containers": [{ "resources": { "requests": { name: amount } } }] });
        let spread = |when| json!({ "topologySpreadConstraints": [{ "whenUnsatisfiable": when }] });
        let apart = json!({ "requiredDuringSchedulingIgnoredDuringExecution": [{ "topologyKey": "a" }] });
        for spec in [
            json!({ "affinity": { "podAntiAffinity": apart } }),
            json!({ "initContainers": [{ "ports": [{ "hostPort": 80 }] }] }),
            json!({ "schedulerName": "volcano" }),
            spread("DoNotSchedule"),
            requests("rdma/hca", "1"),
        ] {
            assert!(needs(spec.clone()), "{spec}");
        }
        for spec in [
            spread("ScheduleAnyway"),
            requests("memory", "1Gi"),
            requests("nvidia.com/gpu", "0"),
        ] {
            assert!(!needs(spec.clone()), "{spec}");
        }
    }
}
