//! The PodRule type, and which rules match a pod. Admission applies them.

pub mod rule;
pub mod run_as;
pub mod selector;
mod set;
pub mod spec;
pub mod who;

use std::sync::Arc;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
pub use rule::Rule;
pub use selector::Labels;
pub use set::NamespaceRules;
pub use set::RuleSet;
pub use who::{Creator, Members};

use common::k8s::Items;

pub fn crds() -> Vec<CustomResourceDefinition> {
    vec![spec::PodRule::crd()]
}

/// All that admission needs to apply the rules. The default is no rules.
#[derive(Debug, Clone, Default)]
pub struct Rules {
    pub set: Arc<RuleSet>,
    pub namespaces: Arc<Items<Labels>>,
    /// Known to the replicas alone. It seals the record of who made a workload.
    pub secret: Secret,
}

#[derive(Clone, Default)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("..")
    }
}
