//! The sidecar that holds a pod's Slurm job, and, as `slurm-shim wait`, the init container that waits for it.

mod agent;
mod devices;
mod gate;
mod link;
mod minicluster;
mod pod;
mod poll;
mod session;
mod sidecar;
mod tracker;
mod user_log;
mod wait;
mod webhook;

use std::sync::Arc;

use anyhow::{Context, bail};
use common::api::protocol::env;
use common::api::request::Request;
use common::ssh;
use signal_hook::consts::{SIGINT, SIGTERM};
use tokio::io::AsyncReadExt;

pub use self::agent::AgentStream;
pub use self::pod::{Annotations, Record, Volumes};
pub use self::sidecar::Sidecar;
pub use self::webhook::Webhook;

const USAGE: &str =
    "usage: slurm-shim [wait | minicluster | devices | --version]\nk8s-slurm-injector puts this program into pods.";

/// Runs the command that the arguments name.
pub async fn run() -> anyhow::Result<()> {
    let words = std::env::args_os().skip(1);
    let words = Vec::from_iter(words.map(|word| word.to_string_lossy().into_owned()));
    match words.first().map(String::as_str) {
        None => run_sidecar().await?,
        Some("wait") => wait::run(termination()?).await?,
        Some("minicluster") => std::process::exit(minicluster::main(&words[1..], termination()?).await?),
        Some("devices") => println!("{}", serde_json::to_string(&devices::find("/".as_ref()))?),
        Some("--version") => println!("slurm-shim {}", env!("CARGO_PKG_VERSION")),
        Some("--help" | "-h") => println!("{USAGE}"),
        Some(_) => bail!(USAGE),
    }
    Ok(())
}

async fn run_sidecar() -> anyhow::Result<()> {
    let termination = termination()?;
    let variable = |name| std::env::var(name).with_context(|| format!("{name} is not set: the webhook sets it"));
    let request: Request = serde_json::from_str(&variable(env::REQUEST)?).context("cannot read the pod's request")?;
    let ip = variable(env::WEBHOOK_IP).ok().and_then(|ip| ip.parse().ok());
    let webhook = webhook::Https::new(variable(env::WEBHOOK)?, ip, &variable(env::AUTHORITY)?)?;
    let volumes = Box::new(pod::Mounted::default());
    let sidecar = Sidecar::new(&request, Arc::new(webhook), Arc::new(ssh::Tcp), volumes)?;
    sidecar.run(termination).await
}

/// Resolves on SIGTERM or SIGINT. As process 1 of its container, the shim would otherwise ignore both.
fn termination() -> anyhow::Result<impl Future<Output = ()>> {
    let listen = || {
        let (reader, writer) = std::os::unix::net::UnixStream::pair()?;
        signal_hook::low_level::pipe::register(SIGTERM, writer.try_clone()?)?;
        signal_hook::low_level::pipe::register(SIGINT, writer)?;
        reader.set_nonblocking(true)?;
        tokio::net::UnixStream::from_std(reader)
    };
    let mut signals = listen().context("cannot listen for signals")?;
    Ok(async move {
        signals.read_u8().await.ok();
    })
}
