//! What a pod on a node takes from other pods, as kube-scheduler sees it.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};

use k8s_openapi::api::core::v1::{PodAffinityTerm, PodSpec};
use kube::core::{Selector, SelectorExt};

use super::Size;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Footprint {
    pub size: Size,
    /// A pod with a higher one may have it evicted.
    pub priority: i32,
    pub anti_affinity: Vec<AntiAffinity>,
}

/// A required term. It holds both ways, so it also keeps away the pods that come later.
#[derive(Debug, Clone, PartialEq)]
pub struct AntiAffinity {
    /// It covers the nodes that have the same value for this label.
    pub topology_key: String,
    pods: Selector,
    namespaces: Vec<String>,
    more_namespaces: Option<Selector>,
}

impl Footprint {
    pub fn of(namespace: &str, spec: &PodSpec) -> Self {
        let terms = spec.affinity.iter().flat_map(|it| &it.pod_anti_affinity);
        let terms = terms.flat_map(|it| it.required_during_scheduling_ignored_during_execution.iter().flatten());
        Self {
            size: Size::of_pod(spec),
            priority: spec.priority.unwrap_or(0),
            anti_affinity: Vec::from_iter(terms.filter_map(|term| AntiAffinity::read(namespace, term.clone()))),
        }
    }
}

impl AntiAffinity {
    /// A term with no selector matches no pod.
    fn read(own_namespace: &str, term: PodAffinityTerm) -> Option<Self> {
        let mut namespaces = term.namespaces.unwrap_or_default();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(own_namespace.to_owned());
        }
        Some(Self {
            topology_key: term.topology_key,
            pods: term.label_selector?.try_into().ok()?,
            namespaces,
            more_namespaces: term.namespace_selector.and_then(|it| it.try_into().ok()),
        })
    }

    /// Of a namespace's labels, only its name is known here.
    pub fn matches(&self, namespace: &str, labels: &BTreeMap<String, String>) -> bool {
        let by_name = |it: &Selector| it.matches(&[("kubernetes.io/metadata.name".into(), namespace.into())].into());
        self.pods.matches(labels)
            && (self.namespaces.iter().any(|name| name == namespace) || self.more_namespaces.iter().any(by_name))
    }
}

impl Hash for AntiAffinity {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let selectors = (
            self.pods.to_string(),
            self.more_namespaces.as_ref().map(Selector::to_string),
        );
        (&self.topology_key, &self.namespaces, selectors).hash(state);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_term_is_for_its_own_namespace_unless_it_names_others() {
        let named = json!({ "matchLabels": { "kubernetes.io/metadata.name": "other" } });
        for (key, value, expected) in [
            ("namespaces", json!([]), [true, false]),
            ("namespaces", json!(["other"]), [false, true]),
            ("namespaceSelector", json!({}), [true, true]),
            ("namespaceSelector", named, [false, true]),
        ] {
            let term = json!({ "topologyKey": "zone", "labelSelector": { "matchLabels": { "a": "b" } }, key: value });
            let term = AntiAffinity::read("own", serde_json::from_value(term).unwrap()).unwrap();
            let labels = [("a".into(), "b".into())].into();
            assert_eq!(["own", "other"].map(|it| term.matches(it, &labels)), expected);
            assert!(!term.matches("own", &BTreeMap::new()));
        }
    }
}
