//! The webhook: admission, the shims' API, and the controllers that its leader runs.
//!
//! The modules are layers, and each imports only those below it. `docs/architecture.md` lists them in order.

pub mod admission;
pub mod api;
pub mod app;
pub mod cli;
pub mod config;
pub mod context;
mod controllers;
mod http;
pub mod k8s;
pub mod metrics;
pub mod podspec;
mod readiness;
pub mod rules;
pub mod slurm;
mod tls;
