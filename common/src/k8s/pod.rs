//! An injected pod, cut down to what decisions about its job need.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{self as core, ObjectReference, PodSpec};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::{Annotations, Constraints, Footprint, Origin, Progress, QuotaScopes, outcome, probes};
use crate::api::Outcome;
use crate::api::keys::annotation;
use crate::api::layout::Layout;
use crate::api::protocol::{SHIM_CONTAINER, WAIT_CONTAINER, env};
use crate::api::request::{Mode, Request};
use crate::budget::Budget;
use crate::slurm::JobName;
use crate::{Epoch, api};

/// Labels by which controllers number their pods, the most telling first.
const INDEX_LABELS: [&str; 3] = [
    "leaderworkerset.sigs.k8s.io/worker-index",
    "batch.kubernetes.io/job-completion-index",
    "apps.kubernetes.io/pod-index",
];

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub created: Epoch,
    /// With its edits.
    pub request: Request,
    pub annotations: Annotations,
    pub life: PodState,
    pub progress: Progress,
    /// Present once its containers have done their work, unless it was deleted.
    pub outcome: Option<Outcome>,
    pub footprint: Footprint,
    /// Kept only while it is gated.
    pub labels: BTreeMap<String, String>,
    pub quota_scopes: QuotaScopes,
    pub node: Option<String>,
    pub ip: Option<String>,
    /// The UID of its controller.
    pub controller: Option<String>,
    /// Its controller is one of Kubeflow's, which makes it anew once it is deleted, and not while it is there.
    pub is_remade_if_deleted: bool,
    /// Its status has the reason [`Self::EVICTED`].
    pub is_evicted: bool,
    /// Its number among its controller's pods.
    pub index: Option<u32>,
    /// Present for a gang's member.
    pub origin: Option<Box<Origin>>,
    pub restarts_always: bool,
    /// The names in its `containers`.
    pub apps: Vec<String>,
    /// The names in its `initContainers` that follow ours.
    pub init_containers: Vec<String>,
    pub grace_seconds: Epoch,
    /// For how long its containers can be frozen before a liveness probe has one killed.
    pub longest_freeze_seconds: Option<u64>,
    pub shim_runs: bool,
    /// Its `activeDeadlineSeconds` is 1, which is how we have the kubelet stop it.
    pub has_stop_deadline: bool,
    /// Present for as long as our gate is.
    pub gated: Option<Box<Constraints>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum PodState {
    #[default]
    Live,
    /// Deleted, or its containers have done their work. It may still have processes.
    Ending,
    Finished,
}

impl Pod {
    pub const SELECTOR: &str = "k8s-slurm-injector/status=injected";
    pub const OTHERS: &str = "k8s-slurm-injector/status!=injected";
    pub const EVICTED: &str = "Evicted";

    /// Nothing, unless the installation in this namespace injected the pod. Another's pods have jobs that we do not see.
    pub fn read_own(pod: core::Pod, own_namespace: &str) -> Option<Self> {
        let webhook = shim_variable(pod.spec.as_ref()?, env::WEBHOOK)?;
        let is_own = webhook.split('.').nth(1) == Some(own_namespace);
        Self::read(pod).filter(|pod| is_own && api::is_served(&pod.namespace, own_namespace))
    }

    /// Nothing, unless the pod was injected.
    pub fn read(pod: core::Pod) -> Option<Self> {
        let (meta, spec, status) = (pod.metadata, pod.spec?, pod.status.unwrap_or_default());
        let labels = meta.labels.filter(|labels| {
            labels
                .get(annotation::STATUS)
                .is_some_and(|v| v == annotation::INJECTED)
        })?;
        let mut request: Request = serde_json::from_str(shim_variable(&spec, env::REQUEST)?).ok()?;
        let name = meta.name?;
        let outcome = outcome::read(&spec, &status, &request);
        let life = match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => PodState::Finished,
            _ if meta.deletion_timestamp.is_some() || outcome.is_some() => PodState::Ending,
            _ => PodState::Live,
        };
        let mut inits = status.init_container_statuses.iter().flatten();
        let shim_runs =
            inits.any(|init| init.name == SHIM_CONTAINER && init.state.iter().any(|state| state.running.is_some()));
        let controller = meta
            .owner_references
            .into_iter()
            .flatten()
            .find(|owner| owner.controller == Some(true));
        let annotations = meta.annotations.unwrap_or_default();
        let ours = Annotations::read(&annotations, &request);
        ours.edit.iter().for_each(|edit| edit.apply_to(&mut request));
        let init_names = spec.init_containers.iter().flatten().map(|init| &init.name);
        let after_ours = init_names.skip_while(|name| *name != WAIT_CONTAINER);
        let namespace = meta.namespace?;
        let mut read = Self {
            uid: meta.uid?,
            created: meta.creation_timestamp.map_or(0, |time| time.0.as_second()),
            progress: Progress::read(&spec, &status, &request),
            outcome: outcome.filter(|_| meta.deletion_timestamp.is_none()),
            footprint: Footprint::of(&namespace, &spec),
            quota_scopes: QuotaScopes::of(&spec),
            origin: request
                .gang
                .as_ref()
                .map(|_| Box::new(Origin::read(&labels, &annotations, controller.as_ref(), &request))),
            index: request
                .membership
                .rank
                .or_else(|| INDEX_LABELS.iter().find_map(|label| labels.get(*label)?.parse().ok())),
            request,
            annotations: ours,
            apps: spec.containers.iter().map(|app| app.name.clone()).collect(),
            init_containers: after_ours.skip(1).cloned().collect(),
            grace_seconds: spec.termination_grace_period_seconds.unwrap_or_default().max(0),
            longest_freeze_seconds: probes::longest_freeze_seconds(&spec),
            life,
            shim_runs,
            has_stop_deadline: spec.active_deadline_seconds == Some(1),
            node: spec.node_name.clone(),
            ip: status.pod_ip,
            is_evicted: status.reason.as_deref() == Some(Self::EVICTED),
            is_remade_if_deleted: controller
                .iter()
                .any(|owner| owner.api_version.starts_with("kubeflow.org/")),
            controller: controller.map(|owner| owner.uid),
            restarts_always: spec.restart_policy.as_deref().is_none_or(|policy| policy == "Always"),
            gated: Constraints::of_gated(&name, spec).map(Box::new),
            name,
            namespace,
            labels,
        };
        if read.gated.is_none() {
            read.labels.clear();
        }
        Some(read)
    }

    /// The end of its job's name: its UID, or its gang's id. A gang's member has none until the gang is whole.
    pub fn job_key(&self) -> Option<&str> {
        if self.request.gang.is_some() {
            self.annotations.gang_id.as_deref()
        } else {
            Some(&self.uid)
        }
    }

    /// Where none is recorded, as for a single pod or a gang that is not whole, all members are taken to be like this one.
    pub fn layout(&self) -> Cow<'_, Layout> {
        let alike = || Cow::Owned(Layout::of_alike(&self.request, self.request.gang_size()));
        self.annotations.layout.as_deref().map_or_else(alike, Cow::Borrowed)
    }

    /// What its job asks for on each node.
    pub fn job_request(&self) -> Request {
        self.layout().job_request(&self.request)
    }

    /// Its job's owner, if it has a job or a rule has named one.
    pub fn slurm_user(&self) -> Option<&String> {
        self.annotations.user.as_ref().or(self.request.user.as_ref())
    }

    /// The name that people see: the gang's or the pod's.
    pub fn title(&self) -> &str {
        self.request.gang.as_ref().map_or(&self.name, |gang| &gang.name)
    }

    pub fn job_name(&self, installation: &str) -> Option<JobName> {
        Some(JobName::new(
            self.request.name.as_deref().unwrap_or(self.title()),
            installation,
            self.job_key()?,
        ))
    }

    /// The grace period that it asked for, whatever admission made of that.
    pub fn asked_grace_seconds(&self) -> Epoch {
        self.request
            .grace
            .map_or(self.grace_seconds, |grace| grace.asked.into())
    }

    /// Whether the node's agent holds it. Where its annotations do not say, its node's label is all there is to go by.
    pub fn has_agent(&self, node_has_agent: impl FnOnce(&str) -> bool) -> bool {
        let by_label = || self.node.as_deref().is_some_and(node_has_agent);
        self.annotations.granted && self.annotations.agent.unwrap_or_else(by_label)
    }

    /// The grace period of a pod that is stopped ahead of its job's end, so that it has all of it. Only an agent can
    /// give more than admission left.
    pub fn long_grace(&self, budget: Budget, has_agent: bool) -> Option<Epoch> {
        let can_have = self.annotations.granted && (self.request.grace.is_none() || has_agent);
        Some(self.asked_grace_seconds()).filter(|asked| can_have && budget.needs_early_stop(*asked))
    }

    /// Whether its job is submitted before it has a node.
    pub fn is_placed_by_slurm(&self) -> bool {
        self.request.mode == Mode::Slurm || self.annotations.placed_by == Some(Mode::Slurm)
    }

    /// Whether it may have processes that need the job, now or later.
    pub fn needs_its_job(&self) -> bool {
        self.life != PodState::Finished && (self.annotations.granted || self.is_active())
    }

    pub fn is_active(&self) -> bool {
        self.life == PodState::Live && self.annotations.stopped.is_none()
    }

    /// Whether its job is yet to start, or is about to be submitted. Not so with a reason and no job: then we keep it back.
    pub fn awaits_slurm(&self) -> bool {
        let is_due = self.annotations.reason.is_none() && (self.node.is_some() || self.gated.is_some());
        self.is_active() && !self.annotations.granted && (self.annotations.job.is_some() || is_due)
    }

    pub fn reference(&self) -> ObjectReference {
        ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(self.namespace.clone()),
            name: Some(self.name.clone()),
            uid: Some(self.uid.clone()),
            ..ObjectReference::default()
        }
    }

    pub fn api(&self, client: &Client) -> Api<core::Pod> {
        Api::namespaced(client.clone(), &self.namespace)
    }

    /// A merge patch. The UID in it keeps it from a later pod of the same name.
    pub async fn patch(
        &self,
        client: &Client,
        annotations: Value,
        spec: Value,
    ) -> kube::Result<kube::api::PartialObjectMeta<core::Pod>> {
        let patch = json!({ "metadata": { "uid": self.uid, "annotations": annotations }, "spec": spec });
        self.api(client)
            .patch_metadata(&self.name, &PatchParams::default(), &Patch::Merge(patch))
            .await
    }
}

fn shim_variable<'a>(spec: &'a PodSpec, name: &str) -> Option<&'a str> {
    let mut inits = spec.init_containers.iter().flatten();
    let variables = inits.find(|init| init.name == SHIM_CONTAINER)?.env.as_ref()?;
    variables.iter().find(|it| it.name == name)?.value.as_deref()
}
