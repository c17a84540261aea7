//! One entry of the webhook configuration, and the kinds of request that it can take.

use admission::Settings;
use admission::rules::selector::Selector;
use admission::rules::spec::Requirement;
use serde_json::{Value, json};

/// How one entry of the webhook configuration differs from the main one.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Entry {
    pub name: String,
    /// The entry's `rules`.
    pub requests: Value,
    /// To hold as well as the main entry's `namespaceSelector`.
    pub namespaces: Vec<Requirement>,
    pub conditions: Vec<String>,
    /// The request goes on without an answer.
    pub is_optional: bool,
}

#[derive(Debug, Clone, Copy)]
pub enum Trigger {
    NewPod,
    Template,
    MiniCluster,
    PodChange,
    /// Only those changes that a tenant can make, which spares the kubelets' updates.
    PodEdit,
}

impl Trigger {
    /// An entry for when `expression` holds of `pod`, which is a pod or a template.
    pub fn entry(self, name: &str, namespaces: &Selector, expression: &str, settings: &Settings) -> Entry {
        let requests = |group: &str, resources: &[&str], operations: &[&str]| json!({ "apiGroups": [group], "apiVersions": ["v1"], "resources": resources, "operations": operations });
        let (suffix, requests, condition) = match self {
            Self::NewPod => (
                "pods",
                json!([requests("", &["pods"], &["CREATE"])]),
                include_str!("new_pod.cel"),
            ),
            Self::Template => {
                let kinds: [(_, &[_]); _] = [
                    ("", &["replicationcontrollers"]),
                    ("apps", &["deployments", "statefulsets", "replicasets", "daemonsets"]),
                    ("batch", &["jobs", "cronjobs"]),
                ];
                let all = kinds.map(|(group, resources)| requests(group, resources, &["CREATE", "UPDATE"]));
                ("templates", json!(all), include_str!("template.cel"))
            }
            Self::MiniCluster => ("miniclusters", our_requests("miniclusters"), "EXPRESSION"),
            Self::PodEdit => (
                "edits",
                json!([requests("", &["pods", "pods/ephemeralcontainers"], &["UPDATE"])]),
                "[object].exists(pod, [oldObject].exists(old, EXPRESSION))",
            ),
            Self::PodChange => {
                let parts = ["pods", "pods/status", "pods/resize", "pods/ephemeralcontainers"];
                let all = [
                    requests("", &parts, &["UPDATE"]),
                    requests("", &["bindings", "pods/binding"], &["CREATE"]),
                ];
                ("changes", json!(all), include_str!("pod_change.cel"))
            }
        };
        let controllers = json!(settings.rules.controllers().collect::<Vec<_>>()).to_string();
        let condition = condition
            .trim()
            .replace("CONTROLLERS", &controllers)
            .replace("EXPRESSION", expression);
        Entry {
            name: format!("{name}-{suffix}"),
            requests,
            namespaces: namespaces.0.clone(),
            conditions: vec![condition],
            is_optional: false,
        }
    }
}

pub fn our_requests(resource: &str) -> Value {
    json!([{
        "apiGroups": ["k8s-slurm-injector.io"], "apiVersions": ["v1alpha1"], "resources": [resource],
        "operations": ["CREATE", "UPDATE"],
    }])
}

pub fn not_exempt(settings: &Settings) -> String {
    let exempt = json!(settings.rules.guard_exempt_namespaces.sources().collect::<Vec<_>>());
    format!("!{exempt}.exists(pattern, request.namespace.matches(pattern))")
}
