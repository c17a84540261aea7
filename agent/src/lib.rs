//! The node agent, which keeps each injected pod inside its Slurm job. Where the container runtime has NRI, it is a plugin too.
//!
//! It is root on every GPU node, so it has no key, no right in the API server, and no state that it cannot read back.

mod agent;
mod cdi;
mod cgroup;
mod confinement;
mod container;
mod hiding;
mod hooks;
mod http;
mod job;
mod keeper;
mod lifecycle;
mod nri;
mod pod;
mod problem;
mod process;
mod records;
mod settings;
mod signals;
mod socket;
mod steps;
mod suspension;
mod target;
mod volumes;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use common::api::agent::PORT;
use rustix::process::{Resource, getrlimit, setrlimit, umask};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use self::agent::{Agent, Shared};
pub use self::lifecycle::{Action, Facts, JobState, Lifecycle};
use self::settings::Settings;
pub use self::suspension::{Hold, Suspended, Suspension};

/// For the shims to hear that their pods are thawed.
const FAREWELL: Duration = Duration::from_millis(100);

/// Until SIGTERM.
pub async fn run() -> anyhow::Result<()> {
    let settings = Settings::parse();
    tracing_subscriber::fmt().with_target(false).init();
    // A shim may run as any user, and must be able to connect to its socket.
    umask(rustix::fs::Mode::empty());
    // A pod takes four descriptors, and the usual soft limit is 1,024.
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).context("cannot raise the limit on open files")?;

    let addresses = [
        SocketAddr::from((Ipv6Addr::UNSPECIFIED, PORT)),
        (Ipv4Addr::UNSPECIFIED, PORT).into(),
    ];
    let listener = TcpListener::bind(&addresses[..])
        .await
        .with_context(|| format!("cannot listen on port {PORT}"))?;
    let mut terminate = signal(SignalKind::terminate())?;
    let agent = Shared::new(Agent::new(settings.clone()).into());
    // So that the first status tells what the agent can do here.
    agent.lock().tick(tokio::time::Instant::now());
    tokio::select! {
        () = nri::dispatcher::run(&settings.nri_socket, &agent) => {}
        () = agent::run(&agent) => {}
        () = http::serve(listener, &agent, settings.metrics_names, http::TIMEOUT) => {}
        _ = terminate.recv() => {}
    }
    agent.lock().leave();
    tokio::time::sleep(FAREWELL).await;
    Ok(())
}
