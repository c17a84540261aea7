//! The pods that tests create, and what tests can see of them.

use std::sync::Arc;
use std::time::Duration;

use common::api::keys::PREFIX;
use serde_json::{Value, json};

use crate::timeline::{NEVER, PodLife, Seconds};
use crate::{Cluster, DOMAIN, NAMESPACE, until};

pub(crate) const HOSTNAME: &str = "kubernetes.io/hostname";

#[derive(Clone)]
pub struct PodSpec {
    pub(crate) manifest: Value,
    pub(crate) creator: String,
    pub(crate) app: App,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct App {
    pub(crate) runs_for: Duration,
    pub(crate) exit_code: u8,
    /// After SIGTERM.
    pub(crate) stops_in: Duration,
    pub(crate) code_on_sigterm: u8,
    pub(crate) has_image: bool,
    /// The time that its image takes to pull, and its `postStart` hook to run.
    pub(crate) pull: Duration,
    pub(crate) hook: Duration,
    pub(crate) pauses_shim: bool,
    pub(crate) misuses_its_token: bool,
}

/// A labelled pod with one GPU, whose app runs until it is told to stop.
pub fn pod(name: &str) -> PodSpec {
    let manifest = json!({
        "metadata": { "namespace": NAMESPACE, "name": name, "labels": { format!("{PREFIX}injection"): "enabled" } },
        "spec": { "restartPolicy": "Never", "containers": [{ "name": "main" }] },
        "status": { "phase": "Pending" },
    });
    PodSpec {
        manifest,
        creator: "someone".to_owned(),
        app: App {
            exit_code: 0,
            code_on_sigterm: 143,
            pull: Duration::ZERO,
            hook: Duration::ZERO,
            misuses_its_token: false,
            runs_for: Duration::MAX,
            stops_in: Duration::ZERO,
            has_image: true,
            pauses_shim: false,
        },
    }
    .gpus(1)
}

impl PodSpec {
    pub fn gpus(mut self, count: u32) -> Self {
        self.manifest["spec"]["containers"][0]["resources"] =
            json!({ "limits": { "nvidia.com/gpu": count.to_string() } });
        self
    }

    pub fn key(mut self, key: &str, value: &str) -> Self {
        self.manifest["metadata"]["annotations"][format!("{PREFIX}{key}")] = value.into();
        self
    }

    pub fn template(self) -> Value {
        self.manifest
    }

    pub fn made_by(mut self, user: &str) -> Self {
        self.creator = format!("{user}{DOMAIN}");
        self
    }

    pub fn by_slurm(self) -> Self {
        self.key("node-specification-mode", "slurm")
    }

    pub fn in_gang(self, gang: &str, size: u32) -> Self {
        self.key("gang", gang).key("gang-size", &size.to_string())
    }

    pub fn on(self, node: &str) -> Self {
        self.spec(&json!({ "nodeSelector": { HOSTNAME: node } }))
    }

    pub fn spec(mut self, fields: &Value) -> Self {
        json_patch::merge(&mut self.manifest["spec"], fields);
        self
    }

    pub fn metadata(mut self, fields: &Value) -> Self {
        json_patch::merge(&mut self.manifest["metadata"], fields);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.manifest["spec"]["containers"][0]["env"] = json!([{ "name": name, "value": value }]);
        self
    }

    pub fn runs_for(mut self, seconds: u64) -> Self {
        self.app.runs_for = Duration::from_secs(seconds);
        self
    }

    pub fn cpus(mut self, count: u32) -> Self {
        self.manifest["spec"]["containers"][0]["resources"]["requests"] = json!({ "cpu": count.to_string() });
        self
    }

    /// By the network. Its second failure would have the app killed.
    pub fn probed_every(mut self, seconds: u64) -> Self {
        self.manifest["spec"]["containers"][0]["livenessProbe"] =
            json!({ "httpGet": { "port": 80 }, "periodSeconds": seconds, "failureThreshold": 2 });
        self
    }

    pub fn without_image(mut self) -> Self {
        self.app.has_image = false;
        self
    }

    pub fn pulls_for(mut self, seconds: u64) -> Self {
        self.app.pull = Duration::from_secs(seconds);
        self
    }

    pub fn misuses_its_token(mut self) -> Self {
        self.app.misuses_its_token = true;
        self
    }

    /// Once the app has started.
    pub fn pauses_its_shim(mut self) -> Self {
        self.app.pauses_shim = true;
        self
    }

    /// With 0, on SIGTERM.
    pub fn exits_cleanly(mut self) -> Self {
        self.app.code_on_sigterm = 0;
        self
    }

    pub fn ignores_sigterm(mut self) -> Self {
        self.app.stops_in = Duration::MAX;
        self
    }
}

#[derive(Clone)]
pub struct Pod {
    pub(crate) cluster: Cluster,
    pub name: String,
    pub uid: String,
}

pub(crate) fn has_finished(pod: &Value) -> bool {
    pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed"
}

impl Pod {
    pub(crate) fn new(cluster: Cluster, spec: &PodSpec, created: &Value) -> Self {
        let [name, uid] = ["name", "uid"].map(|field| created["metadata"][field].as_str().unwrap().to_owned());
        let gang = created["metadata"]["annotations"][format!("{PREFIX}gang")].as_str();
        {
            let timeline = &mut cluster.slurm().timeline;
            let life = PodLife {
                name: name.clone(),
                title: gang.unwrap_or(&name).to_owned(),
                user: spec.creator.strip_suffix(DOMAIN).unwrap_or("k8s").to_owned(),
                grace: spec.manifest["spec"]["terminationGracePeriodSeconds"]
                    .as_f64()
                    .unwrap_or(30.0),
                gpus: spec.manifest["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
                    .as_str()
                    .map_or(0, |count| count.parse().unwrap()),
                lacks_image: !spec.app.has_image,
                restarts_always: spec.manifest["spec"]["restartPolicy"] == "Always",
                probe_fails_in: spec.manifest["spec"]["containers"][0]["livenessProbe"]["periodSeconds"]
                    .as_f64()
                    .unwrap_or(NEVER),
                created: timeline.now(),
                ..PodLife::default()
            };
            timeline.pods.insert(uid.clone(), life);
        }
        Self { cluster, name, uid }
    }

    pub(crate) fn record(&self, edit: impl FnOnce(&mut PodLife, Seconds)) {
        self.cluster.slurm().timeline.edit_pod(&self.uid, edit);
    }

    /// From now on the pod has only its user to blame if it does not do its work.
    pub fn give_up(&self) {
        self.record(|life, now| _ = life.given_up.get_or_insert(now));
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.cluster.slurm().timeline.pods[&self.uid].ended.is_some()
    }

    pub(crate) fn get(&self) -> Option<Arc<Value>> {
        self.cluster.api.pod(&self.name)
    }

    /// Empty where the pod has no such text.
    pub fn field(&self, pointer: &str) -> String {
        self.get()
            .and_then(|pod| Some(pod.pointer(pointer)?.as_str()?.to_owned()))
            .unwrap_or_default()
    }

    /// One of ours, without the prefix.
    pub fn annotation(&self, name: &str) -> String {
        self.field(&format!("/metadata/annotations/{}{name}", PREFIX.replace('/', "~1")))
    }

    pub fn node(&self) -> String {
        self.field("/spec/nodeName")
    }

    pub fn phase(&self) -> String {
        self.field("/status/phase")
    }

    pub fn has_started(&self) -> bool {
        self.cluster.started.lock().contains_key(&self.uid)
    }

    /// From its creation until its job started, and until its app did.
    pub fn waits(&self) -> Option<[Seconds; 2]> {
        let timeline = &self.cluster.slurm().timeline;
        let life = &timeline.pods[&self.uid];
        let run = life.runs.first()?;
        let job = &timeline.jobs[&run.grant.as_ref()?.0];
        Some([job.held.start, run.span.start].map(|at| at - life.created))
    }

    pub fn app_runs(&self) -> bool {
        let slurm = self.cluster.slurm();
        slurm.timeline.pods[&self.uid]
            .runs
            .iter()
            .any(|run| run.span.end == NEVER)
    }

    pub fn is_frozen(&self) -> bool {
        let slurm = self.cluster.slurm();
        let runs = &slurm.timeline.pods[&self.uid].runs;
        runs.iter().flat_map(|run| &run.frozen).any(|span| span.end == NEVER)
    }

    /// As the app saw it when it started.
    pub fn env(&self, name: &str) -> String {
        self.cluster.started.lock()[&self.uid][name].clone()
    }

    pub fn delete(&self) {
        tracing::info!("The user deletes {}", self.name);
        self.give_up();
        self.cluster.api.delete_pod(&self.name);
    }

    /// The API server forgets it at once, while its processes still run.
    pub fn force_delete(&self) {
        tracing::info!("The user deletes {} by force", self.name);
        self.give_up();
        self.record(|life, _| life.was_force_deleted = true);
        self.cluster.api.force_delete_pod(&self.name);
    }

    pub async fn job(&self) -> u32 {
        until(60, &format!("{} has a job", self.name), || {
            !self.annotation("jobid").is_empty()
        })
        .await;
        self.annotation("jobid").parse().unwrap()
    }

    pub async fn await_start(&self) {
        until(60, &format!("{} starts", self.name), || self.has_started()).await;
    }

    pub async fn await_phase(&self, phase: &str) {
        until(60, &format!("{} is {phase}", self.name), || self.phase() == phase).await;
    }

    pub async fn await_reason(&self, part: &str) {
        until(60, &format!("{} says {part:?}", self.name), || {
            self.annotation("reason").contains(part)
        })
        .await;
    }
}
