//! Replicas and PodDisruptionBudgets, cut down to what renewal needs.

use std::collections::BTreeMap;

use common::Epoch;
use common::api::keys::annotation;
use common::k8s::{Pod, PodState};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::ResourceExt;
use kube::core::Selector;

/// A pod of a Deployment or a StatefulSet that is no gang's member. No other pod is ever evicted.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Replica {
    pub pod: Pod,
    pub labels: BTreeMap<String, String>,
    pub ready_since: Option<Epoch>,
    /// When its deletion was asked for.
    pub deleted_at: Option<Epoch>,
    /// Its annotation `renewal`.
    pub status: Option<String>,
}

impl Replica {
    pub fn read(whole: core::Pod, own_namespace: &str) -> Option<Self> {
        if !is_replica(&whole) {
            return None;
        }
        let mut conditions = whole.status.iter().flat_map(|status| &status.conditions).flatten();
        let ready = conditions.find(|condition| condition.type_ == "Ready" && condition.status == "True");
        // The timestamp is the end of the grace period.
        let grace = whole.metadata.deletion_grace_period_seconds.unwrap_or(0);
        let deletion = whole.metadata.deletion_timestamp.as_ref();
        let replica = Self {
            labels: whole.labels().clone(),
            ready_since: ready.and_then(|ready| Some(ready.last_transition_time.as_ref()?.0.as_second())),
            deleted_at: deletion.map(|time| time.0.as_second().saturating_sub(grace)),
            status: whole.annotations().get(annotation::RENEWAL).cloned(),
            pod: Pod::read_own(whole, own_namespace)?,
        };
        (replica.pod.request.gang.is_none() && replica.pod.life != PodState::Finished).then_some(replica)
    }

    pub fn is_ready(&self) -> bool {
        self.ready_since.is_some() && self.pod.is_active()
    }
}

fn is_replica(pod: &core::Pod) -> bool {
    let mut owners = pod.owner_references().iter();
    let controller = owners.find(|owner| owner.controller == Some(true) && owner.api_version == "apps/v1");
    controller.is_some_and(|owner| match owner.kind.as_str() {
        "StatefulSet" => true,
        // A Deployment ends its ReplicaSets' names with this label, so we need no right to read them.
        "ReplicaSet" => {
            let hash = pod.labels().get("pod-template-hash");
            hash.is_some_and(|hash| owner.name.ends_with(&format!("-{hash}")))
        }
        _ => false,
    })
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Budget {
    pub namespace: String,
    pub name: String,
    pub selector: Selector,
    /// Whether the two fields below are for its present spec.
    pub is_current: bool,
    pub allows_eviction: bool,
    /// It would allow no eviction even if all its pods were Ready.
    pub needs_every_pod: bool,
}

impl Budget {
    /// Nothing for a budget without a selector, which covers no pod.
    pub fn read(budget: PodDisruptionBudget) -> Option<Self> {
        let (meta, status) = (budget.metadata, budget.status.unwrap_or_default());
        Some(Self {
            namespace: meta.namespace?,
            name: meta.name?,
            selector: budget.spec?.selector?.try_into().ok()?,
            is_current: status.observed_generation >= meta.generation,
            allows_eviction: status.disruptions_allowed > 0,
            needs_every_pod: status.desired_healthy >= status.expected_pods,
        })
    }
}
