//! The webhook: admission, the shims' API, and the controllers that its leader runs.

pub mod accounting;
pub mod admission;
pub mod app;
pub mod certificates;
pub mod cluster;
pub mod context;
pub mod generate;
pub mod inspection;
pub mod jobs;
pub mod metrics;
pub mod minicluster;
pub mod node_labels;
pub mod placement;
pub mod registration;
pub mod rules;
pub mod server;
pub mod settings;
pub mod shims;
pub mod slurm;
pub mod uninstall;

/// The name of the Deployment, the Service and the lease, and the start of every other name of ours.
pub const NAME: &str = "k8s-slurm-injector";
