//! Starts a replica: it serves, leads when elected, and drains when told to stop.

use std::sync::Arc;
use std::time::Duration;

use admission::{GpuQuota, LimitRange};
use anyhow::Context as _;
use common::backoff::Backoff;
use common::k8s::Node;
use common::ssh::{Tcp, Transport};
use futures::FutureExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, ResourceExt};
use ring::digest;
use runtime::flags::Listen;
use runtime::http::Server;
use runtime::k8s::leader;
use runtime::metrics::{Leading, METRICS};
use runtime::readiness::Readiness;
use runtime::{slurm, tls};
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::{Level, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::api::health::Health;
use crate::context::Context;
use crate::controllers::{node_labels, registration, taint};
use crate::flags::Flags;
use crate::{api, rule_watch};

/// The API server keeps calling a terminating pod until it has seen the endpoint go.
const LINGER: Duration = Duration::from_secs(4);

pub fn run(flags: Flags) -> anyhow::Result<()> {
    start_logging(&flags);
    for flag in flags.idle_flags() {
        warn!("{flag} does nothing in this implementation, and can be removed");
    }
    // The usual soft limit of 1,024 is less than the ports' connections, so a flood would leave no descriptor.
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    if let Err(error) = setrlimit(Resource::Nofile, files) {
        warn!("Cannot raise the limit on open files: {error}");
    }
    // Left to itself, tokio would start a thread for each CPU of a large node.
    let workers = std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(4));
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .enable_all()
        .build()?;
    let result = runtime.block_on(live(flags));
    runtime.shutdown_background();
    result
}

fn start_logging(flags: &Flags) {
    let ours = if flags.debug { Level::DEBUG } else { Level::INFO };
    // The libraries log each failed try, which our own lines sum up.
    let levels = Targets::new()
        .with_targets([env!("CARGO_CRATE_NAME"), "slurm_injector_"].map(|target| (target, ours)))
        .with_default(flags.debug.then_some(Level::INFO));
    let (logs, lines) = (
        tracing_subscriber::registry().with(levels),
        tracing_subscriber::fmt::layer(),
    );
    if flags.logs_json() {
        logs.with(lines.json().flatten_event(true)).init();
    } else {
        logs.with(lines.with_target(false)).init();
    }
}

async fn live(flags: Flags) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = std::pin::pin!(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    METRICS.serve_names(flags.metrics_names);
    let readiness = Arc::new(Readiness::default());
    let health = Health {
        readiness: readiness.clone(),
        metrics_path: flags.metrics_path.clone(),
    };
    tokio::spawn(Server::bind(&flags.metrics_listen_address).await?.serve(None, health));
    let client = runtime::k8s::client().await?;
    let context = tokio::select! {
        context = connect(flags, client, Arc::new(Tcp), readiness) => Arc::new(context?),
        () = &mut stop => return Ok(()),
    };

    let reviews = Server::bind(&context.flags.webhook_listen_address).await?;
    let calls = Server::bind(&Listen {
        host: None,
        port: common::api::protocol::PORT,
    })
    .await?;
    let mut tasks = JoinSet::new();
    tasks.spawn(api::admission::serve(reviews.clone(), context.clone()));
    tasks.spawn(api::shims::serve(calls.clone(), context.clone()));
    tasks.spawn(watch(context.clone()).map(Ok));
    tokio::select! {
        ended = tasks.join_next() => anyhow::bail!("a task that must run for good has ended: {ended:?}"),
        result = leader::campaign(&context.client, &mut stop, || lead(context.clone())) => result?,
    }
    info!("Shutting down");
    reviews.retire();
    tokio::join!(
        tokio::time::sleep(LINGER),
        accounting::remove_finalizers_if_uninstalled(&context.accounting)
    );
    tokio::join!(reviews.drain(), calls.drain());
    Ok(())
}

/// A replica that reaches the API server by `client`, and Slurm by `transport`.
pub async fn connect(
    flags: Flags,
    client: Client,
    transport: Arc<dyn Transport>,
    readiness: Arc<Readiness>,
) -> anyhow::Result<Context> {
    let destinations = flags.slurm.webhook_ssh_destination.clone();
    let user = destinations
        .context("--webhook-ssh-destination is missing: give USER@HOST of the login host")?
        .user;
    let installation = match flags.installation_id.clone() {
        Some(id) => id,
        None => derive_installation(&client, &readiness).await,
    };
    info!(installation, version = env!("CARGO_PKG_VERSION"), "Starting");
    Context::new(flags, user, installation, client, transport, readiness)
}

/// The same after a reinstall, so that the reaper still knows the old jobs, and different in any other cluster.
async fn derive_installation(client: &Client, readiness: &Readiness) -> String {
    let mut backoff = Backoff::up_to(Duration::from_secs(5));
    loop {
        match Api::<Namespace>::all(client.clone()).get("kube-system").await {
            Ok(system) => {
                let identity = format!("{}/{}", system.uid().unwrap_or_default(), client.default_namespace());
                let hash = digest::digest(&digest::SHA256, identity.as_bytes());
                return hash.as_ref().iter().take(4).map(|byte| format!("{byte:02x}")).collect();
            }
            Err(error) => readiness.set(
                Readiness::START,
                Err(format!("cannot ask the API server: {:#}", anyhow::Error::from(error))),
            ),
        }
        backoff.wait().await;
    }
}

/// What every replica does.
pub async fn watch(context: Arc<Context>) {
    let Context {
        client,
        flags,
        settings,
        state,
        readiness,
        ..
    } = &*context;
    readiness.expect(&[tls::READINESS, slurm::READINESS, rule_watch::READINESS]);
    let read_quota = |quota| GpuQuota::read(quota, settings);
    let filled = async {
        tokio::join!(
            context.nodes.filled(),
            context.limit_ranges.filled(),
            context.quotas.filled(),
            context.slurm.logins.filled()
        );
        readiness.set(Readiness::START, Ok(()));
    };
    tokio::join!(
        state.follow(),
        context.nodes.follow_all(client, Node::read),
        context.limit_ranges.follow_all(client, LimitRange::read),
        context.quotas.follow_all(client, read_quota),
        tls::run(&context.serving, state, &flags.tls, readiness),
        context.slurm.follow(client, &flags.slurm, readiness),
        context.rules.follow(client, settings, &context.events, readiness),
        filled,
    );
}

/// What only the leader does. Each part is safe to run twice at once, since a lease cannot rule that out.
pub async fn lead(context: Arc<Context>) {
    let _leading = Leading::begin();
    let mut controllers = JoinSet::new();
    controllers.spawn(registration::run(context.clone()));
    controllers.spawn(jobs::run(context.jobs.clone()));
    controllers.spawn(accounting::run(context.accounting.clone()));
    controllers.spawn(node_labels::run(context.clone()));
    controllers.spawn(minicluster::run(context.miniclusters.clone()));
    controllers.spawn(jobs::renewal::run(context.jobs.clone()));
    controllers.spawn(taint::run(context.clone()));
    // A controller that is turned off returns, and the others go on.
    while let Some(Ok(())) = controllers.join_next().await {}
}
