//! Reconciles Accounts and Users with slurmdbd. A round lists every resource, reads Slurm once, and writes what
//! differs; the next round reads it back.

use std::collections::{BTreeSet, HashSet};
use std::fmt::Debug;
use std::future::ready;
use std::sync::Arc;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::api::{Api, ListParams, PartialObjectMeta};
use kube::runtime::{Predicate, WatchStreamExt, predicates, watcher};
use kube::{Client, Resource};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::attempts::Attempts;
use super::db::AccountingDb;
use super::entry::{Entry, Kind};
use super::plan::{SyncInputs, plan};
use super::policy::Policy;
use super::report;
use super::resources::{Account, User};
use super::sacctmgr::Sacctmgr;
use super::state::{Reason, SyncPlan};
use crate::context::Context;

const WRITES_PER_ROUND: usize = 250;
const PARALLEL_REPORTS: usize = 8;

pub async fn run(context: Arc<Context>) {
    let (client, settings) = (&context.client, &context.flags);
    if !settings.enabled {
        return;
    }
    let changed = Notify::new();
    let work = async {
        let mut controller = Controller {
            context: &context,
            attempts: Attempts::default(),
            home_cluster: None,
        };
        loop {
            if let Err(error) = controller.settle().await {
                tracing::warn!("Cannot list Accounts and Users (is deploy/crds.yaml applied?): {error}");
            }
            tokio::time::timeout(settings.interval, changed.notified()).await.ok();
        }
    };
    tokio::join!(
        watch::<Account>(client, &changed),
        watch::<User>(client, &changed),
        work
    );
}

/// For a replica that is stopping. If our own namespace is going, nobody will be left to remove its finalizers.
pub async fn remove_finalizers_if_uninstalled(context: &Context) {
    if !context.flags.enabled || !is_terminating(&context.client, context.namespace()).await {
        return;
    }
    let entries = list(&context.client).await.unwrap_or_default();
    let held = entries
        .iter()
        .filter(|entry| entry.namespace() == context.namespace() && entry.has_finalizer());
    let remove_finalizer = |entry| async move {
        match report::set_finalizer(context, entry, false).await {
            Ok(_) => tracing::info!("{entry}: Slurm is left as it is: the injector's namespace is being deleted"),
            Err(error) => tracing::warn!("Cannot remove the finalizer of {entry}: {error}"),
        }
    };
    stream::iter(held)
        .for_each_concurrent(PARALLEL_REPORTS, remove_finalizer)
        .await;
}

struct Controller<'a> {
    context: &'a Context,
    attempts: Attempts,
    home_cluster: Option<String>,
}

impl Controller<'_> {
    /// Runs rounds until one writes nothing. Old writes are retried in the first, and then once an interval.
    async fn settle(&mut self) -> kube::Result<()> {
        let (mut retry, mut retried) = (true, Instant::now());
        while self.round(retry).await? {
            if retry {
                retried = Instant::now();
            }
            retry = retried.elapsed() >= self.context.flags.interval;
        }
        Ok(())
    }

    /// Returns whether another round should follow.
    async fn round(&mut self, retry: bool) -> kube::Result<bool> {
        let context = self.context;
        // Not from a cache: one that lagged behind a stored claim would make our own record look like a stranger's.
        let entries = list(&context.client).await?;
        if entries.is_empty() {
            self.attempts = Attempts::default();
            return Ok(false);
        }
        let sacctmgr = Sacctmgr::new(context).await;
        let plans = self.plan(&entries, sacctmgr.as_ref().map_err(String::as_str)).await;
        self.attempts.keep_only(plans.iter().flat_map(|plan| &plan.writes));
        let chosen = self.attempts.choose(&plans, retry, WRITES_PER_ROUND);

        let writers: HashSet<_> = chosen.iter().map(|(index, _)| *index).collect();
        let mut reports = Vec::new();
        for (index, (entry, plan)) in entries.iter().zip(&plans).enumerate() {
            let will_write = writers.contains(&index);
            if will_write || plan.state.reason != Reason::Syncing {
                reports.push(async move { (index, report::record(context, entry, plan, will_write).await) });
            }
        }
        let (mut recorded, mut was_outdated) = (HashSet::new(), false);
        let mut reports = stream::iter(reports).buffer_unordered(PARALLEL_REPORTS);
        while let Some((index, outcome)) = reports.next().await {
            match outcome {
                Ok(()) => _ = recorded.insert(index),
                Err(error) if runtime::k8s::is_outdated(&error) => was_outdated = true,
                Err(error) => tracing::warn!("Cannot update {}: {error}", entries[index]),
            }
        }

        let writes: Vec<_> = chosen
            .iter()
            .filter(|(index, _)| recorded.contains(index))
            .map(|(_, write)| *write)
            .collect();
        if let Ok(sacctmgr) = sacctmgr {
            sacctmgr.write(&writes, &mut self.attempts).await;
        }
        Ok(was_outdated || !writes.is_empty())
    }

    async fn plan(&mut self, entries: &[Entry], sacctmgr: Result<&Sacctmgr<'_>, &str>) -> Vec<SyncPlan> {
        let reading = async {
            let sacctmgr = sacctmgr?;
            let db = sacctmgr.read().await?;
            let home_cluster = self.home_cluster(sacctmgr, &db).await;
            Ok::<_, String>((db, home_cluster))
        };
        let reading = reading.await;
        let reading = reading.as_ref().map_err(String::as_str);
        plan(&SyncInputs {
            policy: &Policy::of(self.context),
            entries,
            db: reading.map(|(db, _)| db),
            home_cluster: reading.and_then(|(_, cluster)| cluster.as_deref().map_err(String::as_str)),
            terminating: &terminating_namespaces(&self.context.client, entries).await,
            attempts: &self.attempts,
        })
    }

    async fn home_cluster(&mut self, sacctmgr: &Sacctmgr<'_>, db: &AccountingDb) -> Result<String, String> {
        let only = db.clusters.first().filter(|_| db.clusters.len() == 1);
        match only.or(self.home_cluster.as_ref()) {
            Some(cluster) => Ok(cluster.clone()),
            None => Ok(self.home_cluster.insert(sacctmgr.home_cluster().await?).clone()),
        }
    }
}

/// Every resource, but for those that are deleted and wait only for somebody else's finalizer.
pub(super) async fn list(client: &Client) -> kube::Result<Vec<Entry>> {
    // In this order, a User that was made after its Account is never seen without it.
    let users = Api::<User>::all(client.clone()).list(&ListParams::default()).await?;
    let accounts = Api::<Account>::all(client.clone()).list(&ListParams::default()).await?;
    let entries = accounts
        .into_iter()
        .map(Entry::from)
        .chain(users.into_iter().map(Entry::from));
    Ok(entries
        .filter(|entry| !entry.is_deleted() || entry.has_finalizer())
        .collect())
}

/// Of the namespaces with a deleted Account, those that are being deleted.
async fn terminating_namespaces(client: &Client, entries: &[Entry]) -> HashSet<String> {
    let deleted = entries
        .iter()
        .filter(|entry| entry.is_deleted() && entry.kind() == Kind::Account);
    let names: BTreeSet<_> = deleted.map(Entry::namespace).collect();
    let mut terminating = HashSet::new();
    for name in names {
        if is_terminating(client, name).await {
            terminating.insert(name.to_owned());
        }
    }
    terminating
}

async fn is_terminating(client: &Client, namespace: &str) -> bool {
    let found = Api::<Namespace>::all(client.clone()).get_metadata(namespace).await;
    let found = found.inspect_err(|error| tracing::warn!("Cannot read namespace {namespace}: {error}"));
    found.is_ok_and(|found| found.metadata.deletion_timestamp.is_some())
}

/// Signals what users change, deletion included, and not what we write ourselves.
async fn watch<K>(client: &Client, changed: &Notify)
where
    K: Resource<DynamicType = ()> + Clone + Debug + Send + 'static,
{
    let api = Api::<PartialObjectMeta<K>>::all(client.clone());
    let objects = watcher(api, watcher::Config::default())
        .default_backoff()
        .applied_objects();
    let changes = objects.predicate_filter(
        predicates::generation.combine(predicates::annotations),
        Default::default(),
    );
    // A failed watch only delays the next round, whose list reports the cause.
    changes
        .filter(|change| ready(change.is_ok()))
        .for_each(|_| async { changed.notify_one() })
        .await;
}
