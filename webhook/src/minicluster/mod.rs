//! MiniCluster: an Indexed Job whose pods are a gang, with stable names and a launcher or a Flux instance over them.
//!
//! `spec`, `container`, `flux` and `rules` define the resource. `plan`, `objects`, `template` and `files` turn it into
//! Kubernetes objects, and `member`, `progress`, `growth` and `status` read them back. `provision` and
//! `controller` do the I/O. What
//! runs in the pods is `scripts/` and the shim's `minicluster` commands, so a running cluster needs no webhook.

mod container;
mod controller;
mod curve;
mod files;
mod flux;
mod growth;
mod member;
mod objects;
mod plan;
mod progress;
mod provision;
mod rules;
mod spec;
mod status;
mod template;

pub use controller::run;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

pub fn crds() -> Vec<CustomResourceDefinition> {
    let mut crd = spec::MiniCluster::crd();
    let schemas =
        crd.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut()?.open_api_v3_schema.as_mut());
    schemas.for_each(rules::add_to);
    vec![crd]
}
