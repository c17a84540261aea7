//! An injected pod, cut down to what decisions about its job need.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::core::v1::{NodeSelectorTerm, ObjectReference, PodSpec, Toleration};
use kube::api::{Patch, PatchParams};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::{Origin, Progress, QuotaScopes, Size, outcome};
use crate::api::Outcome;
use crate::api::agent::GRANT_FILE;
use crate::api::keys::{GATE, annotation};
use crate::api::layout::Layout;
use crate::api::protocol::{POD_VOLUME, SHIM_CONTAINER, WAIT_CONTAINER, env};
use crate::api::request::Request;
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
    pub request: Request,
    /// Our annotations. The name is from the first release, whose users read this field.
    pub marks: Annotations,
    pub life: PodState,
    pub progress: Progress,
    /// Present once its containers have done their work, unless it was deleted.
    pub outcome: Option<Outcome>,
    /// What it takes of its node in Kubernetes.
    pub size: Size,
    pub quota_scopes: QuotaScopes,
    pub node: Option<String>,
    pub ip: Option<String>,
    /// The UID of its controller.
    pub controller: Option<String>,
    /// Its number among its controller's pods.
    pub index: Option<u32>,
    /// Present for a gang's member.
    pub origin: Option<Box<Origin>>,
    pub restarts_always: bool,
    /// The names in its `containers`.
    pub apps: Vec<String>,
    /// The names in its `initContainers` that follow ours.
    pub init_containers: Vec<String>,
    pub grace_seconds: u64,
    /// An agent on its node can read its grant. A pod that an earlier release injected or granted has none.
    pub has_signed_grant: bool,
    pub shim_runs: bool,
    /// Its `activeDeadlineSeconds` is as short as it can be.
    pub out_of_time: bool,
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

/// What limits the nodes that a pod can run on.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Constraints {
    pub other_gates: Vec<String>,
    pub selector: BTreeMap<String, String>,
    pub terms: Vec<NodeSelectorTerm>,
    pub tolerations: Vec<Toleration>,
    pub claims: Vec<String>,
}

/// Our annotations: see [`annotation`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Annotations {
    pub job: Option<u32>,
    pub user: Option<String>,
    pub state: Option<String>,
    pub reason: Option<String>,
    pub start: Option<Epoch>,
    pub end: Option<Epoch>,
    pub granted: bool,
    pub held: bool,
    pub warning: Option<String>,
    pub stopped: Option<String>,
    pub pinned_at: Option<Epoch>,
    pub gang_id: Option<String>,
    pub rank: Option<u32>,
    pub layout: Option<Box<Layout>>,
    pub master: Option<String>,
    /// The job's, once it is granted.
    pub partition: Option<String>,
}

impl Annotations {
    fn read(annotations: &BTreeMap<String, String>) -> Self {
        let text = |name: &str| annotations.get(name).cloned();
        let number = |name: &str| annotations.get(name)?.parse().ok();
        let time = |name: &str| annotations.get(name)?.parse().ok().map(jiff::Timestamp::as_second);
        Self {
            job: number(annotation::JOB_ID),
            user: text(annotation::USER),
            state: text(annotation::STATE),
            reason: text(annotation::REASON),
            start: time(annotation::START),
            end: time(annotation::END),
            granted: annotations.contains_key(annotation::GRANTED),
            held: annotations.contains_key(annotation::HELD),
            warning: text(annotation::WARNING),
            stopped: text(annotation::STOPPED),
            pinned_at: time(annotation::PINNED_AT),
            gang_id: text(annotation::GANG_ID),
            rank: number(annotation::RANK),
            layout: annotations
                .get(annotation::GANG_LAYOUT)
                .and_then(|json| serde_json::from_str(json).ok()),
            master: text(&format!("{}MASTER_ADDR", annotation::ENV)),
            partition: text(&format!("{}SLURM_JOB_PARTITION", annotation::ENV)),
        }
    }
}

impl Pod {
    pub const SELECTOR: &str = "k8s-slurm-injector/status=injected";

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
        let request: Request = serde_json::from_str(shim_variable(&spec, env::REQUEST)?).ok()?;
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
        let init_names = spec.init_containers.iter().flatten().map(|init| &init.name);
        let after_ours = init_names.skip_while(|name| *name != WAIT_CONTAINER);
        let grace_seconds = spec.termination_grace_period_seconds.unwrap_or_default();
        Some(Self {
            namespace: meta.namespace?,
            uid: meta.uid?,
            created: meta.creation_timestamp.map_or(0, |time| time.0.as_second()),
            progress: Progress::read(&spec, &status, &request),
            outcome: outcome.filter(|_| meta.deletion_timestamp.is_none()),
            size: Size::of_pod(&spec),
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
            marks: Annotations::read(&annotations),
            apps: spec.containers.iter().map(|app| app.name.clone()).collect(),
            init_containers: after_ours.skip(1).cloned().collect(),
            grace_seconds: grace_seconds.try_into().unwrap_or_default(),
            has_signed_grant: annotations.contains_key(annotation::SIGNED_GRANT) && projects_grant(&spec),
            life,
            shim_runs,
            out_of_time: spec.active_deadline_seconds == Some(1),
            node: spec.node_name.clone(),
            ip: status.pod_ip,
            controller: controller.map(|owner| owner.uid),
            restarts_always: spec.restart_policy.as_deref().is_none_or(|policy| policy == "Always"),
            gated: Constraints::read(&name, spec).map(Box::new),
            name,
        })
    }

    /// What ends the name of its job. A gang's member has none until the gang is whole.
    pub fn owner(&self) -> Option<&str> {
        if self.request.gang.is_some() {
            self.marks.gang_id.as_deref()
        } else {
            Some(&self.uid)
        }
    }

    /// For a pod that has an `owner`. The first release's members have no annotation, and are all alike.
    pub fn layout(&self) -> Cow<'_, Layout> {
        let alike = || Cow::Owned(Layout::of_alike(&self.request, self.request.gang_size()));
        self.marks.layout.as_deref().map_or_else(alike, Cow::Borrowed)
    }

    /// What its job asks for on each node.
    pub fn job_request(&self) -> Request {
        self.layout().job_request(&self.request)
    }

    /// Its job's owner, if it has a job or a rule has named one.
    pub fn slurm_user(&self) -> Option<&String> {
        self.marks.user.as_ref().or(self.request.user.as_ref())
    }

    /// The name that people see: the gang's or the pod's.
    pub fn title(&self) -> &str {
        self.request.gang.as_ref().map_or(&self.name, |gang| &gang.name)
    }

    pub fn job_name(&self, installation: &str) -> Option<JobName> {
        Some(JobName::new(
            self.request.name.as_deref().unwrap_or(self.title()),
            installation,
            self.owner()?,
        ))
    }

    /// The grace period that it asked for, whatever admission made of that.
    pub fn asked_grace_seconds(&self) -> u64 {
        self.request
            .grace
            .map_or(self.grace_seconds, |grace| grace.asked.into())
    }

    /// Whether it may have processes that need the job, now or later.
    pub fn needs_its_job(&self) -> bool {
        self.life != PodState::Finished && (self.marks.granted || self.is_active())
    }

    pub fn is_active(&self) -> bool {
        self.life == PodState::Live && self.marks.stopped.is_none()
    }

    /// Whether its job is yet to start, or is about to be submitted. One that has a reason and no job waits for us.
    pub fn awaits_slurm(&self) -> bool {
        let is_due = self.marks.reason.is_none() && (self.node.is_some() || self.gated.is_some());
        self.is_active() && !self.marks.granted && (self.marks.job.is_some() || is_due)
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
    let shim = spec
        .init_containers
        .iter()
        .flatten()
        .find(|container| container.name == SHIM_CONTAINER)?;
    shim.env
        .iter()
        .flatten()
        .find(|variable| variable.name == name)?
        .value
        .as_deref()
}

fn projects_grant(spec: &PodSpec) -> bool {
    let ours = spec.volumes.iter().flatten().filter(|volume| volume.name == POD_VOLUME);
    let sources = ours.filter_map(|volume| volume.projected.as_ref()?.sources.as_ref());
    let files = sources
        .flatten()
        .filter_map(|source| source.downward_api.as_ref()?.items.as_ref());
    files.flatten().any(|file| file.path == GRANT_FILE)
}

impl Constraints {
    fn read(pod_name: &str, spec: PodSpec) -> Option<Self> {
        let gates = spec.scheduling_gates?.into_iter().map(|gate| gate.name);
        let (ours, other_gates): (Vec<_>, _) = gates.partition(|gate| gate == GATE);
        let affinity = spec.affinity.and_then(|affinity| affinity.node_affinity);
        let required = affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution);
        let claim = |volume: core::Volume| match volume.ephemeral {
            Some(_) => Some(format!("{pod_name}-{}", volume.name)),
            None => volume.persistent_volume_claim.map(|source| source.claim_name),
        };
        (!ours.is_empty()).then(|| Self {
            other_gates,
            selector: spec.node_selector.unwrap_or_default(),
            terms: required
                .map(|selector| selector.node_selector_terms)
                .unwrap_or_default(),
            tolerations: spec.tolerations.unwrap_or_default(),
            claims: spec.volumes.into_iter().flatten().filter_map(claim).collect(),
        })
    }
}
