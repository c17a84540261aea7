//! What the webhook, the shim, the agent and the plugin share. Only `ssh`, `gpus::driver`, `k8s::claims` and `k8s::Pod::patch` do I/O.

pub mod api;
pub mod backoff;
pub mod budget;
pub mod callers;
pub mod clock;
#[cfg(feature = "k8s")]
pub mod flags;
pub mod gpus;
#[cfg(feature = "k8s")]
pub mod k8s;
pub mod slurm;
pub mod ssh;
pub mod text;
pub mod units;

pub use clock::{Epoch, now};
