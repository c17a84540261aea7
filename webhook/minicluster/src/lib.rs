//! MiniCluster: an Indexed Job whose pods are a gang, with stable names and a launcher or a Flux instance over them.
//!
//! `spec`, `container`, `flux`, `definitions`, `validation`, `checks` and `warnings` define the resource, and `group` and
//! `operator` read it from either API group. `layout`, `objects`, `template`, `view`, `bursting` and `files` turn it into
//! Kubernetes objects, and `member`, `progress`, `growth`, `status` and `conditions` read them back. `review`,
//! `serving`, `provision` and `controller` do the I/O. The pods run `scripts/` and the shim's `minicluster` commands, so a
//! running cluster needs no webhook.

mod bursting;
mod checks;
mod conditions;
mod container;
mod context;
mod controller;
mod curve;
mod definitions;
mod files;
mod flux;
mod group;
mod growth;
mod layout;
mod member;
mod objects;
mod operator;
mod progress;
mod provision;
mod review;
mod serving;
mod spec;
mod status;
mod template;
mod validation;
mod view;
mod warnings;

pub use context::Context;
pub use controller::run;
pub use definitions::ours as crd;
pub use review::review;
