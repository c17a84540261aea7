//! Slurm's accounts and users as Kubernetes resources, kept true with `sacctmgr`.

mod attempts;
mod checkup;
mod context;
mod controller;
mod db;
mod entry;
mod flags;
mod limits;
mod plan;
mod policy;
mod report;
mod resources;
mod review;
mod sacctmgr;
mod state;
mod values;
mod writes;

pub use checkup::examine;
pub use context::Context;
pub use controller::{remove_finalizers_if_uninstalled, run};
pub use flags::AccountingFlags;
pub use resources::crds;
pub use review::review;
