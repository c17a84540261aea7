//! Slurm's accounts and users as Kubernetes resources, kept true with `sacctmgr`.

mod admission;
mod attempts;
mod checkup;
mod controller;
mod db;
mod entry;
mod limits;
mod plan;
mod policy;
mod report;
mod resources;
mod sacctmgr;
mod values;
mod writes;

pub use admission::review;
pub(crate) use checkup::examine;
pub use controller::{remove_finalizers_if_uninstalled, run};
pub use resources::crds;
