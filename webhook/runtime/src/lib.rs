//! What every part of a replica runs on: watches, the lease, Events, the SSH logins, TLS and the HTTP server.

pub mod flags;
pub mod http;
pub mod k8s;
pub mod metrics;
pub mod readiness;
pub mod slurm;
pub mod tls;
