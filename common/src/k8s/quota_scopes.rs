//! Which of a ResourceQuota's scopes an injected pod is in.

use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec, ScopedResourceSelectorRequirement};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct QuotaScopes {
    priority_class: Option<String>,
    deadline_seconds: Option<i64>,
    has_cross_namespace_affinity: bool,
}

impl QuotaScopes {
    pub fn of(spec: &PodSpec) -> Self {
        let affinity = spec.affinity.as_ref();
        let near = affinity.and_then(|it| it.pod_affinity.as_ref()).map(|it| {
            (
                &it.required_during_scheduling_ignored_during_execution,
                &it.preferred_during_scheduling_ignored_during_execution,
            )
        });
        let apart = affinity.and_then(|it| it.pod_anti_affinity.as_ref()).map(|it| {
            (
                &it.required_during_scheduling_ignored_during_execution,
                &it.preferred_during_scheduling_ignored_during_execution,
            )
        });
        let mut terms = near.into_iter().chain(apart).flat_map(|(required, preferred)| {
            let preferred = preferred.iter().flatten().map(|it| &it.pod_affinity_term);
            required.iter().flatten().chain(preferred)
        });
        let crosses = |term: &PodAffinityTerm| {
            term.namespace_selector.is_some() || term.namespaces.iter().any(|it| !it.is_empty())
        };
        Self {
            priority_class: spec.priority_class_name.clone().filter(|name| !name.is_empty()),
            deadline_seconds: spec.active_deadline_seconds,
            has_cross_namespace_affinity: terms.any(crosses),
        }
    }

    pub fn meet(&self, scope: &ScopedResourceSelectorRequirement) -> bool {
        let class = self.priority_class.as_ref();
        let is_listed = || scope.values.iter().flatten().any(|value| Some(value) == class);
        match (scope.scope_name.as_str(), scope.operator.as_str()) {
            ("Terminating", _) => self.deadline_seconds.is_some(),
            // We stop a pod by a deadline of 1 s, and it has its GPUs until it has gone.
            ("NotTerminating", _) => self.deadline_seconds.is_none_or(|seconds| seconds == 1),
            // The shim has requests.
            ("NotBestEffort", _) => true,
            ("CrossNamespacePodAffinity", _) => self.has_cross_namespace_affinity,
            ("PriorityClass", "In") => is_listed(),
            ("PriorityClass", "NotIn") => !is_listed(),
            ("PriorityClass", "Exists") => class.is_some(),
            ("PriorityClass", "DoesNotExist") => class.is_none(),
            _ => false,
        }
    }
}
