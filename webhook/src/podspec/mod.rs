//! Reads and edits a raw pod: its keys, its resources, and what it asks of Slurm.

pub(crate) mod gpu_amounts;
pub(crate) mod keys;
pub(crate) mod operators;
pub(crate) mod request;
pub(crate) mod resources;
pub mod variables;

pub use common::k8s::json;
