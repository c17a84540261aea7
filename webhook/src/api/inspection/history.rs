//! A namespace's past pods. A replica runs one `sacct` at a time, and callers from one namespace share it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use common::Epoch;
use common::api::history::{History, LONGEST_SECONDS};
use common::clock::timestamp;
use common::slurm::history::{self, Scope};
use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::throttle::{PAUSE, Throttled};
use crate::context::Context;

/// A query starts on a multiple of this, so that it serves callers who ask for nearly the same.
const GRAIN: Epoch = 600;

/// From when on it is, and what was found.
type Listing = (Epoch, Result<History, String>);

#[derive(Default)]
pub struct Histories {
    /// Each namespace has one place in the line for `next_query`, however many of its callers wait.
    asked_for: Mutex<HashMap<String, Arc<Throttled<Listing>>>>,
    next_query: Arc<tokio::sync::Mutex<Option<Instant>>>,
}

impl Histories {
    pub async fn of(&self, context: &Arc<Context>, namespace: &str, since: Epoch) -> anyhow::Result<History> {
        // An earlier namespace of this name may have been someone else's.
        let found = Api::<Namespace>::all(context.client.clone())
            .get_metadata(namespace)
            .await;
        let created = found.context("cannot read the namespace")?.metadata.creation_timestamp;
        let (created, now) = (created.map_or(0, |time| time.0.as_second()), common::now());
        let since = since.min(now).max(created).max(now - LONGEST_SECONDS);
        let shared = self.shared(namespace);
        let listing = loop {
            let (from, next) = (since - since % GRAIN, self.next_query.clone());
            let query = query(context.clone(), namespace.to_owned(), from, next);
            let listing = shared.fresh(query).await?;
            if listing.0 <= since {
                break listing;
            }
        };
        let mut history = listing.1.clone().map_err(anyhow::Error::msg)?;
        let [created, since] = [created, since].map(|time| timestamp(time).unwrap_or_default());
        history.pods.retain(|pod| pod.submit >= created && pod.end >= since);
        Ok(history)
    }

    fn shared(&self, namespace: &str) -> Arc<Throttled<Listing>> {
        let mut asked_for = self.asked_for.lock();
        asked_for.retain(|_, shared| Arc::strong_count(shared) > 1);
        let shared = asked_for.entry(namespace.to_owned());
        shared.or_insert_with(|| Throttled::new(PAUSE).into()).clone()
    }
}

async fn query(
    context: Arc<Context>,
    namespace: String,
    since: Epoch,
    next: Arc<tokio::sync::Mutex<Option<Instant>>>,
) -> Listing {
    let mut next = next.lock().await;
    sleep_until(next.unwrap_or_else(Instant::now)).await;
    let began = Instant::now();
    let found = list(&context, &namespace, since).await;
    *next = Some(Instant::now() + began.elapsed().clamp(PAUSE, Duration::from_secs(10)));
    (since, found.map_err(|why| format!("{why:#}")))
}

async fn list(context: &Context, namespace: &str, since: Epoch) -> anyhow::Result<History> {
    let slurm = &context.slurm;
    let own = slurm.logins.own(namespace).ok().flatten().map(|login| login.user);
    let others: BTreeSet<_> = own.into_iter().chain(slurm.owners.of_namespace(namespace)).collect();
    let mut users = vec![slurm.logins.site_user().to_owned()];
    users.extend(others);
    let script = slurm
        .script()
        .list_history(namespace, common::now() - since + 1, &users);
    let answers = slurm.site_pool()?.run(script).await?;
    let gpu_names: Vec<_> = context
        .settings
        .gpu_resources
        .iter()
        .filter(|gpu| !gpu.gres.is_shard())
        .map(|gpu| gpu.gres.name.as_str())
        .collect();
    let scope = Scope {
        installation: &context.jobs.installation,
        namespace,
        gpu_names: &gpu_names,
    };
    let answer = answers.get("history").map_err(anyhow::Error::msg)?;
    history::parse(answer, scope).map_err(anyhow::Error::msg)
}
