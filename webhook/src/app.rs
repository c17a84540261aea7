//! Starts a replica: it serves, leads when elected, and drains when told to stop.

use crate::api::health;
use crate::controllers::minicluster;
use crate::metrics::{Leading, METRICS};
use common::ssh::{Tcp, Transport};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use common::backoff::Backoff;
use common::k8s::Node;
use futures::FutureExt;
use k8s_openapi::api::core::v1::Namespace;
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use ring::digest;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tracing::{Level, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::api::{admission, shims};
use crate::config::{Listen, Settings};
use crate::context::Context;
use crate::controllers::{accounting, jobs, node_labels, registration, renewal, taint};
use crate::http::Server;
use crate::k8s::{Events, GpuQuota, LimitRange, Mirror, State, leader};
use crate::readiness::Readiness;
use crate::rules;
use crate::slurm::{self, Slurm};
use crate::tls::{self, Serving};

/// The API server keeps calling a terminating pod until it has seen the endpoint go.
const LINGER: Duration = Duration::from_secs(4);

pub fn run(settings: Settings) -> anyhow::Result<()> {
    start_logging(&settings);
    for flag in settings.idle_flags() {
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
    let result = runtime.block_on(live(settings));
    runtime.shutdown_background();
    result
}

fn start_logging(settings: &Settings) {
    let ours = if settings.debug { Level::DEBUG } else { Level::INFO };
    // The libraries log each failed try, which our own lines sum up.
    let levels = Targets::new()
        .with_target(env!("CARGO_CRATE_NAME"), ours)
        .with_default(settings.debug.then_some(Level::INFO));
    let (logs, lines) = (
        tracing_subscriber::registry().with(levels),
        tracing_subscriber::fmt::layer(),
    );
    if settings.logs_json() {
        logs.with(lines.json().flatten_event(true)).init();
    } else {
        logs.with(lines.with_target(false)).init();
    }
}

async fn live(settings: Settings) -> anyhow::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = std::pin::pin!(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    });
    METRICS.serve_names(settings.metrics_names);
    let readiness = Arc::new(Readiness::default());
    let health = Server::bind(&settings.metrics_listen_address).await?;
    tokio::spawn(health::serve(health, readiness.clone(), settings.metrics_path.clone()));
    let client = Client::try_default()
        .await
        .context("cannot find a Kubernetes cluster to run in")?;
    let context = tokio::select! {
        context = connect(settings, client, Arc::new(Tcp), readiness) => Arc::new(context?),
        () = &mut stop => return Ok(()),
    };

    let reviews = Server::bind(&context.settings.webhook_listen_address).await?;
    let calls = Server::bind(&Listen {
        host: None,
        port: common::api::protocol::PORT,
    })
    .await?;
    let mut tasks = JoinSet::new();
    tasks.spawn(admission::serve(reviews.clone(), context.clone()));
    tasks.spawn(shims::serve(calls.clone(), context.clone()));
    tasks.spawn(watch(context.clone()).map(Ok));
    tokio::select! {
        ended = tasks.join_next() => anyhow::bail!("a task that must run for good has ended: {ended:?}"),
        result = leader::campaign(&context.client, &mut stop, || lead(context.clone())) => result?,
    }
    info!("Shutting down");
    reviews.retire();
    tokio::join!(
        tokio::time::sleep(LINGER),
        accounting::remove_finalizers_if_uninstalled(&context)
    );
    tokio::join!(reviews.drain(), calls.drain());
    Ok(())
}

/// A replica that reaches the API server by `client`, and Slurm by `transport`.
pub async fn connect(
    settings: Settings,
    client: Client,
    transport: Arc<dyn Transport>,
    readiness: Arc<Readiness>,
) -> anyhow::Result<Context> {
    let destinations = settings.webhook_ssh_destination.clone();
    let user = destinations
        .context("--webhook-ssh-destination is missing: give USER@HOST of the login host")?
        .user;
    let installation = match settings.installation_id.clone() {
        Some(id) => id,
        None => derive_installation(&client, &readiness).await,
    };
    info!(installation, version = env!("CARGO_PKG_VERSION"), "Starting");
    let state = Arc::new(State::new(client.clone()));
    Ok(Context {
        slurm: Slurm::over(transport, &settings, user, state.clone()),
        events: Events::new(client.clone()),
        nodes: Mirror::default(),
        limit_ranges: Mirror::default(),
        quotas: Mirror::default(),
        rules: rules::Watch::new(&settings)?,
        serving: Serving::default(),
        owns_flux_crd: tokio::sync::watch::Sender::new(None),
        client,
        settings,
        installation,
        state,
        readiness,
    })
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
    let context = &*context;
    context
        .readiness
        .expect(&[tls::READINESS, slurm::READINESS, rules::READINESS]);
    let gpu_kinds = context.settings.gpu_kinds();
    let filled = async {
        tokio::join!(
            context.nodes.filled(),
            context.limit_ranges.filled(),
            context.quotas.filled(),
            context.slurm.logins.filled()
        );
        context.readiness.set(Readiness::START, Ok(()));
    };
    tokio::join!(
        context.state.follow(),
        context
            .nodes
            .follow(Api::all(context.client.clone()), watcher::Config::default(), Node::read),
        context.limit_ranges.follow(
            Api::all(context.client.clone()),
            watcher::Config::default(),
            LimitRange::read
        ),
        context
            .quotas
            .follow(Api::all(context.client.clone()), watcher::Config::default(), |quota| {
                GpuQuota::read(quota, &gpu_kinds)
            }),
        tls::run(&context.serving, &context.state, &context.settings, &context.readiness),
        context
            .slurm
            .follow(&context.client, &context.settings, &context.readiness),
        context
            .rules
            .follow(&context.client, &context.settings, &context.events, &context.readiness),
        filled,
    );
}

/// What only the leader does. Each part is safe to run twice at once, since a lease cannot rule that out.
pub async fn lead(context: Arc<Context>) {
    let _leading = Leading::begin();
    let mut controllers = JoinSet::new();
    controllers.spawn(registration::run(context.clone()));
    controllers.spawn(jobs::run(context.clone()));
    controllers.spawn(accounting::run(context.clone()));
    controllers.spawn(node_labels::run(context.clone()));
    controllers.spawn(minicluster::run(context.clone()));
    controllers.spawn(renewal::run(context.clone()));
    controllers.spawn(taint::run(context.clone()));
    // A controller that is turned off returns, and the others go on.
    while let Some(Ok(())) = controllers.join_next().await {}
}
