//! Writes the leader's decisions to pods and to Slurm.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use common::Epoch;
use common::api::keys::annotation;
use common::api::{Reason, StopReason};
use common::clock::timestamp;
use common::k8s::Pod;
use common::slurm::Job;
use common::slurm::reply::Answers;
use common::slurm::script::Script;
use k8s_openapi::api::core::v1::ResourceQuota;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::Api;
use kube::api::{Patch, PatchParams};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Notify, Semaphore};

use super::notice::Warning;
use super::prolog::Prologs;
use super::status::StatusUpdate;
use super::stop::{self, Action, Stop};
use super::submit;
use crate::context::Context;
use admission::{GpuQuota, Ledger};
use runtime::k8s::{EventType, Mirror};
use runtime::slurm::SshLogin;

pub struct Reconciler {
    pub context: Arc<Context>,
    pub pods: Mirror<Pod>,
    pub others: Mirror<submit::OtherPod>,
    /// When each orphaned job was last told to end.
    pub reaped: Mutex<HashMap<u32, Epoch>>,
    /// Namespaces' own accounts. Each stays while its user has jobs, since a namespace's Secret goes with its pods.
    pub own_accounts: Mutex<Vec<SshLogin>>,
    pub checks: Mutex<submit::Checks>,
    pub(super) owners: Mutex<gangs::Readings>,
    pub(super) prologs: Mutex<Prologs>,
    /// The queue or a quota has changed by our own doing, and no pod shows that yet.
    pub(super) submitted: Notify,
    /// Limits how many grants are read at once, so that other work still gets a connection.
    pub(super) grant_turns: Semaphore,
    pub(super) grant_retry_turn: Semaphore,
}

impl Reconciler {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            pods: Mirror::default(),
            others: Mirror::default(),
            reaped: Mutex::default(),
            own_accounts: Mutex::default(),
            checks: Mutex::default(),
            owners: Mutex::default(),
            prologs: Mutex::default(),
            submitted: Notify::new(),
            grant_turns: Semaphore::new(2),
            grant_retry_turn: Semaphore::new(1),
        }
    }

    /// Patches a pod, and waits until the next plan will see that.
    pub async fn annotate(&self, pod: &Pod, annotations: Value) -> anyhow::Result<()> {
        let written = pod.patch(&self.context.client, annotations, json!({})).await;
        self.settle(pod, written).await
    }

    pub async fn publish_if_new(&self, pod: &Pod, update: &StatusUpdate) -> anyhow::Result<()> {
        match update.differs_from(pod) {
            true => self.publish(pod, update).await,
            false => Ok(()),
        }
    }

    pub async fn publish(&self, pod: &Pod, update: &StatusUpdate) -> anyhow::Result<()> {
        self.annotate(pod, update.patch_for(pod).into()).await?;
        if let Some((reason, news)) = update.event_for(pod) {
            self.context.announce(pod, EventType::Normal, reason, &news);
        }
        Ok(())
    }

    pub async fn stop(&self, pod: &Pod, why: Stop) -> anyhow::Result<()> {
        self.take(pod, Action::usual(pod, why)).await
    }

    pub async fn take(&self, pod: &Pod, mut action: Action) -> anyhow::Result<()> {
        if action.why.reason == StopReason::Unplaceable
            && let Some(more) = submit::scheduler_message(&self.context, pod).await
        {
            let Reason { code, message } = &action.why.detail;
            action.why.detail = Reason::new(*code, format!("{message}: {more}"));
        }
        self.context.slurm.cache.refresh_nodes();
        self.settle(pod, stop::apply(&self.context, pod, &action).await).await
    }

    pub(super) async fn explain(&self, pod: &Pod, why: &Stop) -> anyhow::Result<()> {
        self.settle(pod, stop::explain(&self.context, pod, why).await).await?;
        // The Event of the stop itself did not know the cause.
        let (reason, message) = (why.reason.event_reason(), &why.detail.message);
        self.context.announce(pod, EventType::Warning, &reason, message);
        Ok(())
    }

    pub(super) async fn warn(&self, pod: &Pod, warning: Option<Warning>) -> anyhow::Result<()> {
        let message = warning.as_ref().map(|warning| &warning.message);
        self.annotate(pod, json!({ annotation::WARNING: message })).await?;
        if let Some(Warning { event_reason, message }) = warning {
            self.context.announce(pod, EventType::Warning, event_reason, &message);
        }
        Ok(())
    }

    pub(super) async fn delete(&self, pod: &Pod) -> anyhow::Result<()> {
        tracing::info!(
            pod.namespace,
            pod.name,
            "Deleting a stopped pod, so that its controller tries again"
        );
        self.settle(pod, stop::delete(&self.context, pod, None).await).await
    }

    pub(super) async fn mark_evicted(&self, pod: &Pod) -> anyhow::Result<()> {
        let written = stop::set_status(&self.context, pod, json!({ "reason": Pod::EVICTED })).await;
        self.settle(pod, written).await
    }

    async fn settle(&self, pod: &Pod, written: kube::Result<impl kube::Resource>) -> anyhow::Result<()> {
        match written {
            Err(kube::Error::Api(status)) if status.is_not_found() => {}
            written => {
                let written = written.with_context(|| format!("cannot write to pod {}/{}", pod.namespace, pod.name))?;
                self.pods.catch_up_with(&written).await;
            }
        }
        Ok(())
    }

    pub async fn pin(&self, pod: &Pod, update: &StatusUpdate, node: &str) -> anyhow::Result<()> {
        let mut annotations = update.annotations();
        annotations.extend([
            (
                annotation::WAITED.into(),
                json!(submit::wait_in_words(pod, common::now())),
            ),
            (annotation::PINNED.into(), json!(node)),
            (annotation::PINNED_AT.into(), json!(timestamp(common::now()))),
        ]);
        self.lift_gate(pod, annotations.into(), submit::pin(pod, node)).await?;
        let news = format!("Slurm picked node {node}");
        self.context.announce(pod, EventType::Normal, "SlurmPlaced", &news);
        Ok(())
    }

    /// The API server then takes us for the manager of the pod's node affinity, and a server-side apply of the manifest
    /// that made it would conflict with us. So we give that up.
    pub(super) async fn lift_gate(&self, pod: &Pod, annotations: Value, spec: Value) -> anyhow::Result<()> {
        let written = pod.patch(&self.context.client, annotations, spec).await;
        let managers = written.as_ref().ok().and_then(|it| it.metadata.managed_fields.clone());
        let mut others = managers.unwrap_or_default();
        let is_apply = |it: &ManagedFieldsEntry| it.operation.as_deref() == Some("Apply");
        if others.iter().any(is_apply) {
            others.retain(|it| is_apply(it) || json!(it.fields_v1)["f:spec"].get("f:affinity").is_none());
            let patch = Patch::Merge(json!({ "metadata": { "uid": pod.uid, "managedFields": others } }));
            let api = pod.api(&self.context.client);
            if let Err(error) = api.patch_metadata(&pod.name, &PatchParams::default(), &patch).await {
                tracing::debug!(pod.namespace, pod.name, "Cannot give up the pod's affinity: {error}");
            }
        }
        self.settle(pod, written).await
    }

    pub(super) fn occupants<'a>(&self, ours: &'a [Arc<Pod>]) -> submit::Occupants<'a> {
        submit::Occupants {
            ours,
            others: self.others.now().unwrap_or_default(),
            nodes: self.context.nodes.now().unwrap_or_default(),
        }
    }

    pub(super) async fn requeue(&self, pod: &Pod, job: &Job, node: String) -> anyhow::Result<()> {
        let news = format!(
            "Kubernetes has no room for the pod on {node}, so job {} goes back to the queue",
            job.id
        );
        self.checks.lock().short_nodes.insert(node, common::now());
        // Its keeper has forbidden that.
        self.update_job(job, "Requeue=1").await?;
        let command = ["scontrol", "requeue", &job.id.to_string()];
        self.run_as(&job.user, self.context.slurm.script().ask("requeue", command))
            .await?;
        self.context.announce(pod, EventType::Warning, "SlurmNoRoom", &news);
        // Until the queue shows it.
        tokio::time::sleep(Duration::from_secs(5)).await;
        Ok(())
    }

    /// Writes to quotas, and waits until the next plan will see that.
    pub(super) async fn record(&self, ledgers: Vec<(Arc<GpuQuota>, Ledger)>) -> anyhow::Result<()> {
        for (quota, ledger) in ledgers {
            let GpuQuota { namespace, name, .. } = &*quota;
            let api = Api::<ResourceQuota>::namespaced(self.context.client.clone(), namespace);
            let patch = Patch::Merge(quota.patch(&ledger));
            match api.patch_metadata(name, &PatchParams::default(), &patch).await {
                Ok(written) => self.context.quotas.catch_up_with(&written).await,
                // It has changed or gone, and the next plan counts again.
                Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => return Ok(()),
                Err(error) => return Err(error).context(format!("cannot write to ResourceQuota {namespace}/{name}")),
            }
        }
        self.submitted.notify_one();
        Ok(())
    }

    pub async fn hold(&self, job: &Job, held: bool) -> anyhow::Result<()> {
        let command = ["scontrol", if held { "uhold" } else { "release" }, &job.id.to_string()];
        self.run_as(&job.user, self.context.slurm.script().ask("hold", command))
            .await
    }

    /// `setting` is `NAME=VALUE`.
    pub(super) async fn update_job(&self, job: &Job, setting: &str) -> anyhow::Result<()> {
        let command = ["scontrol", "update", &format!("JobId={}", job.id), setting];
        self.run_as(&job.user, self.context.slurm.script().ask("update", command))
            .await
    }

    /// Runs commands that only a job's owner may, and fails if any of them does.
    pub async fn run_as(&self, user: &str, script: Script) -> anyhow::Result<()> {
        let answers = self.ask_as(user, script).await?;
        let results = answers.0.iter().try_for_each(|answer| answer.result().map(drop));
        results.map_err(anyhow::Error::msg)
    }

    /// With whichever key or certificate lets us in as that user.
    pub(super) async fn ask_as(&self, user: &str, script: Script) -> anyhow::Result<Answers> {
        let slurm = &self.context.slurm;
        let mut logins = Vec::from_iter(slurm.logins.site());
        logins.extend_from_slice(&self.own_accounts.lock());
        let mut failure = anyhow::anyhow!("no Secret has a key of user {user} any more");
        for login in logins.iter().filter(|login| login.user == user) {
            match slurm.pool(login).run_urgent(script.clone()).await {
                Ok(answers) => return Ok(answers),
                Err(error) => failure = error.into(),
            }
        }
        match slurm.owners.is_known(user) {
            true => Ok(slurm.owners.run(user, script, Duration::MAX).await?),
            false => Err(failure),
        }
    }
}
