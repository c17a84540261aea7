//! Evicts the replicas that a PodDisruptionBudget covers one at a time, before they reach their time limit together.

mod history;
mod inputs;
mod objects;
mod plan;
mod schedule;
mod status;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use common::Epoch;
use common::api::keys::annotation;
use common::k8s::Pod;
use common::text::one_line;
use futures::StreamExt;
use kube::Api;
use kube::api::{DeleteParams, EvictParams, Preconditions};
use kube::runtime::watcher;
use serde_json::json;
use tokio::time::{sleep, timeout};

use self::history::History;
use self::inputs::RenewalInputs;
use self::objects::{Budget, Replica};
use self::plan::Eviction;
use self::status::Status;
use crate::context::Context;
use runtime::k8s::Mirror;

const PERIOD: Duration = Duration::from_secs(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENT_EVICTIONS: usize = 8;
/// The rest wait for later rounds, so that no eviction waits long for them.
const UPDATES_PER_ROUND: usize = 20;
const UPDATE_RETRY_SECONDS: Epoch = 60;

/// Until it may list budgets it does nothing, and nothing else waits for it.
pub async fn run(context: Arc<Context>) {
    let (replicas, budgets) = (Mirror::default(), Mirror::default());
    // Every replica restarts always. This leaves the pods of Jobs, which are many, out of the watch.
    let services = watcher::Config::default()
        .labels(Pod::SELECTOR)
        .fields("spec.restartPolicy=Always");
    let keep = |pod| Replica::read(pod, context.namespace());
    let renewer = Renewer {
        context: &context,
        replicas: &replicas,
        history: History::default(),
        failed_updates: HashMap::new(),
    };
    tokio::join!(
        replicas.follow(Api::all(context.client.clone()), services, keep),
        budgets.follow(
            Api::all(context.client.clone()),
            watcher::Config::default(),
            Budget::read
        ),
        renewer.run(&budgets),
    );
}

struct Renewer<'a> {
    context: &'a Context,
    replicas: &'a Mirror<Replica>,
    history: History,
    /// By UID: when the pod's annotation could not be written.
    failed_updates: HashMap<String, Epoch>,
}

impl Renewer<'_> {
    async fn run(mut self, budgets: &Mirror<Budget>) {
        let mut changes = self.replicas.changes();
        loop {
            changes.mark_unchanged();
            let budgets: Vec<_> = budgets.filled().await.values().cloned().collect();
            let replicas: Vec<_> = self.replicas.filled().await.values().cloned().collect();
            self.round(&replicas, &budgets).await;
            if replicas.is_empty() {
                changes.changed().await.ok();
            }
            sleep(PERIOD).await;
        }
    }

    async fn round(&mut self, replicas: &[Arc<Replica>], budgets: &[Arc<Budget>]) {
        let (context, now) = (self.context, common::now());
        self.history.update(replicas, budgets);
        let (Some(snapshot), Some(nodes)) = (context.slurm.cache.last(), context.nodes.now()) else {
            return;
        };
        let plan = plan::plan(&RenewalInputs {
            now,
            replicas,
            budgets,
            history: &self.history,
            nodes: &nodes,
            info: &snapshot.info,
            config: &snapshot.config,
        });
        let results: Vec<_> = futures::stream::iter(plan.evictions)
            .map(|eviction| async move { (evict(context, &eviction).await, eviction) })
            .buffer_unordered(CONCURRENT_EVICTIONS)
            .collect()
            .await;
        for (result, eviction) in results {
            self.record(&eviction, result).await;
        }
        self.failed_updates.retain(|_, at| now < *at + UPDATE_RETRY_SECONDS);
        let mut updates = plan.updates;
        updates.retain(|(replica, _)| !self.failed_updates.contains_key(&replica.pod.uid));
        updates.truncate(UPDATES_PER_ROUND);
        for (replica, status) in updates {
            // The annotation is what keeps the Event from being repeated.
            if self.annotate(&replica.pod, status.as_ref()).await
                && let Some(status) = status
            {
                self.publish(&replica.pod, &status);
            }
        }
    }

    async fn record(&mut self, eviction: &Eviction, result: Result<bool, String>) {
        let Eviction { replica, budget, .. } = eviction;
        let pod = &replica.pod;
        match result {
            Ok(false) => {}
            Ok(true) => {
                tracing::info!(pod.namespace, pod.name, "Evicted a replica ahead of its time limit");
                self.history.record_eviction(budget, eviction.newest_created);
                let status = Status::Evicted(budget.name.clone());
                self.publish(pod, &status);
                self.annotate(pod, Some(&status)).await;
            }
            Err(why) => {
                if self.history.failure(replica).is_none_or(|(_, last)| *last != why) {
                    tracing::warn!(pod.namespace, pod.name, "Cannot evict a replica: {why}");
                }
                self.history.record_failure(replica, common::now(), why);
            }
        }
    }

    /// Whether it was written. If so, the next round sees it.
    async fn annotate(&mut self, pod: &Pod, status: Option<&Status>) -> bool {
        let annotations = json!({ annotation::RENEWAL: status.map(Status::to_string) });
        match timeout(CALL_TIMEOUT, pod.patch(&self.context.client, annotations, json!({}))).await {
            Ok(Ok(written)) => {
                self.replicas.catch_up_with(&written).await;
                true
            }
            failed => {
                tracing::debug!(pod.namespace, pod.name, "Cannot annotate a replica: {failed:?}");
                self.failed_updates.insert(pod.uid.clone(), common::now());
                false
            }
        }
    }

    fn publish(&self, pod: &Pod, status: &Status) {
        if let Some((event_type, reason)) = status.event() {
            self.context.announce(pod, event_type, reason, &status.to_string());
        }
    }
}

/// Whether the pod was still there to evict.
async fn evict(context: &Context, eviction: &Eviction) -> Result<bool, String> {
    let pod = &eviction.replica.pod;
    let options = DeleteParams {
        grace_period_seconds: eviction.grace_seconds.and_then(|seconds| seconds.try_into().ok()),
        // A StatefulSet's next pod has the same name.
        preconditions: Some(Preconditions {
            uid: Some(pod.uid.clone()),
            resource_version: None,
        }),
        ..DeleteParams::default()
    };
    let params = EvictParams {
        delete_options: Some(options),
        ..EvictParams::default()
    };
    match timeout(CALL_TIMEOUT, pod.api(&context.client).evict(&pod.name, &params)).await {
        Ok(Ok(_)) => Ok(true),
        Ok(Err(kube::Error::Api(status))) if status.is_not_found() || status.is_conflict() => Ok(false),
        Ok(Err(kube::Error::Api(status))) => Err(one_line(&status.message)),
        Ok(Err(error)) => Err(one_line(&error.to_string())),
        Err(_) => Err("the API server did not answer in time".to_owned()),
    }
}
