//! Reads and edits a raw pod: its keys, its resources, and what it asks of Slurm.

pub mod gpu_amounts;
pub mod keys;
pub mod operators;
pub mod request;
pub mod resources;
pub mod variables;

pub use common::k8s::json;
