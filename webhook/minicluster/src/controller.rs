//! Reconciles each MiniCluster.

use std::sync::Arc;
use std::time::Duration;

use common::api::keys::{annotation, node};
use futures::StreamExt;
use k8s_openapi::api::batch::v1::Job;
use k8s_openapi::api::core::v1::{Event, Pod};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, Preconditions};
use kube::runtime::controller::{self, Action, Controller};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher;
use kube::{Api, Resource, ResourceExt};
use runtime::k8s::{EventType, WatchBackoff, merge};
use serde_json::{Value, json};
use tracing::{debug, info, warn};

use super::conditions::next_status;
use super::group::{self, Group, Stored};
use super::layout::{CLUSTER_LABEL, Layout, Part};
use super::member::members;
use super::objects::{Installation, cluster_domain};
use super::provision::{NameTaken, is_owned_by, provision};
use super::status::{ClusterPhase, Progress, Reason, Status};
use super::template::InvalidSpec;
use super::{growth, objects, progress, serving};
use crate::context::Context;

const RETRY: Duration = Duration::from_secs(3);
const BETWEEN_WARNINGS: common::Epoch = 60;
/// Workers end by themselves when rank 0 does. One that has not by now cannot, and its pod is deleted.
const WORKERS_GRACE: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
struct Error(#[from] anyhow::Error);

struct Reconciler {
    context: Arc<Context>,
    cluster_domain: String,
}

pub async fn run(context: Arc<Context>) {
    tokio::join!(
        run_group(context.clone(), Group::Ours),
        serving::while_ours(&context, || run_group(context.clone(), Group::FluxOperator))
    );
}

async fn run_group(context: Arc<Context>, group: Group) {
    let resolv_conf = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let cluster_domain = cluster_domain(&resolv_conf).to_owned();
    let (client, ours) = (&context.client, watcher::Config::default().labels(CLUSTER_LABEL));
    let cluster_of = move |pod: Pod| {
        Some(ObjectRef::new_with(pod.labels().get(CLUSTER_LABEL)?, group.resource()).within(&pod.namespace()?))
    };
    let clusters = Api::<Stored>::all_with(client.clone(), &group.resource());
    Controller::new_with(clusters, watcher::Config::default(), group.resource())
        .owns(Api::<Job>::all(client.clone()), ours.clone())
        .watches(Api::<Pod>::all(client.clone()), ours, cluster_of)
        .trigger_backoff(WatchBackoff::default())
        .with_config(
            controller::Config::default()
                .debounce(Duration::from_millis(100))
                .concurrency(8),
        )
        .run(
            |cluster, reconciler| async move { Ok::<_, Error>(reconciler.reconcile(&cluster).await?) },
            |_, _, _| Action::requeue(RETRY),
            Arc::new(Reconciler {
                context,
                cluster_domain,
            }),
        )
        .fold(0, async |quiet_until, outcome| {
            match outcome {
                Err(controller::Error::ReconcilerFailed(Error(error), cluster)) => {
                    warn!("Cannot update {cluster}: {error}")
                }
                Err(controller::Error::QueueError(error)) if common::now() >= quiet_until => {
                    warn!("Cannot watch MiniClusters: {error}. If the API server is up, apply deploy/crds.yaml");
                    return common::now() + BETWEEN_WARNINGS;
                }
                Err(error) => debug!("{error}"),
                Ok(_) => {}
            }
            quiet_until
        })
        .await;
}

impl Reconciler {
    async fn reconcile(&self, stored: &Stored) -> anyhow::Result<Action> {
        let cluster = &match group::read(stored) {
            Ok((cluster, _)) => cluster,
            Err(error) => {
                let blank = Stored {
                    spec: json!({ "containers": [] }),
                    ..stored.clone()
                };
                let progress = Reason::Invalid.because(format!("cannot read the spec: {error}"));
                return self
                    .report(&Layout::of(&group::read(&blank)?.0), &progress, |_| {})
                    .await;
            }
        };
        let layout = Layout::of(cluster);
        let outcome = match &cluster.status {
            _ if cluster.metadata.deletion_timestamp.is_some() => Ok(Action::await_change()),
            // The bounds go on record first: from then on the API server keeps the size within them.
            None => {
                self.report(&layout, &Reason::Creating.because("creating the Job"), |_| {})
                    .await
            }
            Some(status) if status.phase == ClusterPhase::Pending => self.create(&layout).await,
            Some(status) => match status.finished() {
                None => self.follow(&layout).await,
                Some(finished) => self.clean_up(&layout, status, &finished.last_transition_time).await,
            },
        };
        match outcome {
            // We saw an old version of something, and the watch is about to bring the new one.
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 409) => {
                Ok(Action::requeue(RETRY))
            }
            other => other,
        }
    }

    async fn create(&self, layout: &Layout<'_>) -> anyhow::Result<Action> {
        let nodes = self.context.nodes.filled().await;
        let shared = nodes.values().filter(|it| it.labels.contains_key(node::NAME));
        let installation = Installation {
            nodes: shared.count().try_into()?,
            shim_image: self.context.shim_image.clone(),
            cluster_domain: self.cluster_domain.clone(),
        };
        let progress = match provision(&self.context.client, layout, &installation).await {
            Ok(()) => Reason::Queued.because("waiting for Slurm"),
            Err(error) if error.is::<InvalidSpec>() => Reason::Invalid.because(error.to_string()),
            Err(error) if error.is::<NameTaken>() => Reason::NameTaken.because(error.to_string()),
            Err(error) => Reason::CreateFailed.because(error.to_string()),
        };
        self.report(layout, &progress, |_| {}).await?;
        Ok(Action::requeue(RETRY))
    }

    async fn follow(&self, layout: &Layout<'_>) -> anyhow::Result<Action> {
        // A Job that is made again would run the command again.
        let Some(job) = self.job(layout, Part::Members).await? else {
            let progress = Reason::JobDeleted.because("its Job was deleted");
            return self.report(layout, &progress, |status| status.size = 0).await;
        };
        let pods = self.pods(layout, &job).await?;
        let (members, job_status) = (members(&pods), job.status.clone().unwrap_or_default());
        let lacks_pods = progress::lacks_pods(layout, &job_status, &members);
        let refusal = if lacks_pods {
            self.refusal(layout, &job).await?
        } else {
            None
        };
        let progress = progress::assess(layout, &job_status, &members, refusal.as_deref());
        self.report(layout, &progress, |status| {
            status.size = progress::size(&members);
            let mut gang = members.iter().filter(|member| member.rank < layout.least);
            if let Some(id) = gang.find_map(|member| member.annotation(annotation::JOB_ID)) {
                id.clone_into(&mut status.jobid);
            }
        })
        .await?;
        if progress.reason.phase().is_final() {
            return Ok(Action::await_change());
        }

        let size = layout.spec.size;
        if job.spec.as_ref().and_then(|spec| spec.parallelism) != i32::try_from(size).ok() {
            self.change(layout, &job, json!({ "parallelism": size, "completions": size }))
                .await?;
        }
        let api = self.api::<Pod>(layout);
        for (member, patch) in growth::releases(layout, &members) {
            merge(&api, &member.pod.name_any(), &patch).await?;
        }
        for member in &members {
            if let Some(labels) = objects::missing_labels(layout, *member) {
                let patch = json!({ "metadata": { "labels": labels } });
                merge(&api, &member.pod.name_any(), &patch).await?;
            }
        }
        // No watch tells of a pod that could not be created.
        Ok(if lacks_pods {
            Action::requeue(RETRY)
        } else {
            Action::await_change()
        })
    }

    /// Stops what outlives rank 0. Suspending a Job deletes its live pods, and keeps the others with their logs.
    async fn clean_up(&self, layout: &Layout<'_>, status: &Status, finished: &Time) -> anyhow::Result<Action> {
        let since = Duration::try_from(jiff::Timestamp::now().duration_since(finished.0)).unwrap_or_default();
        let mut action = Action::await_change();
        for part in layout.parts() {
            if layout.is_bare_pod(part) {
                let (pods, name) = (self.api::<Pod>(layout), layout.job_name(part));
                if pods
                    .get_metadata_opt(&name)
                    .await?
                    .is_some_and(|pod| is_owned_by(&pod, &layout.uid))
                {
                    pods.delete_opt(&name, &DeleteParams::default()).await?;
                }
                continue;
            }
            let Some(job) = self.job(layout, part).await? else {
                continue;
            };
            let pods = if part == Part::Members {
                self.pods(layout, &job).await?
            } else {
                Vec::new()
            };
            let members = members(&pods);
            let is_suspended = job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true));
            if since < WORKERS_GRACE && progress::workers_are_leaving(&members) {
                action = Action::requeue(WORKERS_GRACE.saturating_sub(since));
            } else if layout.spec.cleanup && layout.group == Group::FluxOperator {
                let only_this_one = Preconditions {
                    uid: Some(layout.uid.clone()),
                    resource_version: None,
                };
                self.clusters(layout)
                    .delete_opt(&layout.name, &DeleteParams::background().preconditions(only_this_one))
                    .await?;
                return Ok(action);
            } else if layout.spec.cleanup {
                self.api::<Job>(layout)
                    .delete(&job.name_any(), &DeleteParams::background())
                    .await?;
            } else if !is_suspended && (part == Part::Services || members.iter().any(|member| member.is_live())) {
                self.change(layout, &job, json!({ "suspend": true })).await?;
            }
        }
        if status.size > 0 {
            let mut status = status.clone();
            status.size = 0;
            self.write(layout, &status).await?;
        }
        Ok(action)
    }

    fn api<K>(&self, layout: &Layout<'_>) -> Api<K>
    where
        K: Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.context.client.clone(), layout.namespace)
    }

    fn clusters(&self, layout: &Layout<'_>) -> Api<Stored> {
        Api::namespaced_with(self.context.client.clone(), layout.namespace, &layout.group.resource())
    }

    /// From the API server and not from a cache, since its absence is final.
    async fn job(&self, layout: &Layout<'_>, part: Part) -> anyhow::Result<Option<Job>> {
        let job = self.api::<Job>(layout).get_opt(&layout.job_name(part)).await?;
        Ok(job.filter(|job| is_owned_by(job, &layout.uid)))
    }

    async fn pods(&self, layout: &Layout<'_>, job: &Job) -> anyhow::Result<Vec<Pod>> {
        let pods = self
            .api::<Pod>(layout)
            .list(&ListParams::default().labels(&layout.selector()))
            .await?;
        let uid = job.uid().unwrap_or_default();
        Ok(pods.into_iter().filter(|pod| is_owned_by(pod, &uid)).collect())
    }

    /// When admission or a quota refuses a Job's pods, only the Job's Events say so.
    async fn refusal(&self, layout: &Layout<'_>, job: &Job) -> anyhow::Result<Option<String>> {
        let fields = format!(
            "involvedObject.uid={},reason=FailedCreate",
            job.uid().unwrap_or_default()
        );
        let events = self
            .api::<Event>(layout)
            .list(&ListParams::default().fields(&fields))
            .await?;
        Ok(events
            .into_iter()
            .max_by_key(|event| event.last_timestamp.clone())
            .and_then(|event| event.message))
    }

    async fn change(&self, layout: &Layout<'_>, job: &Job, spec: Value) -> anyhow::Result<()> {
        let patch = json!({ "metadata": { "uid": job.uid() }, "spec": spec });
        merge(&self.api::<Job>(layout), &job.name_any(), &patch).await?;
        Ok(())
    }

    async fn report(
        &self,
        layout: &Layout<'_>,
        progress: &Progress,
        amend: impl FnOnce(&mut Status),
    ) -> anyhow::Result<Action> {
        let mut status = next_status(layout, progress, &Time(jiff::Timestamp::now()));
        amend(&mut status);
        let before = layout.cluster.status.as_ref();
        if before != Some(&status) {
            self.write(layout, &status).await?;
        }
        let reason_before = before
            .and_then(|before| before.conditions.first())
            .map(|condition| &condition.reason);
        let reason = progress.reason.to_string();
        if reason_before.is_some_and(|before| *before != reason) {
            let event_type = match progress.reason {
                Reason::Queued | Reason::Starting | Reason::Running | Reason::Succeeded => EventType::Normal,
                _ => EventType::Warning,
            };
            info!(
                namespace = layout.cluster.namespace(),
                minicluster = layout.name,
                "{reason}: {}",
                progress.message
            );
            self.context.events.publish(
                layout.cluster.object_ref(&layout.group.resource()),
                event_type,
                &reason,
                &progress.message,
            );
        }
        Ok(Action::await_change())
    }

    /// Only over the version that we read, so that no phase goes backwards.
    async fn write(&self, layout: &Layout<'_>, status: &Status) -> anyhow::Result<()> {
        let patch = json!({ "metadata": { "resourceVersion": layout.cluster.resource_version() }, "status": status });
        self.clusters(layout)
            .patch_status(&layout.name, &PatchParams::default(), &Patch::Merge(patch))
            .await?;
        Ok(())
    }
}
