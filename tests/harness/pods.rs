//! Making pods, and looking at them.

use serde_json::{Value, json};

use crate::{Lab, Reply, get, items, request, try_on, until};

/// What a test's container does. Each prints `started GPUS` first.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum App {
    /// Prints `terminated` and exits on SIGTERM.
    Polite,
    /// Prints `terminated` on SIGTERM, and runs on.
    Stubborn,
    /// Polite, and its GPUs are their device files.
    Listing,
}

#[derive(Debug, Clone)]
pub struct PodSpec {
    pub json: Value,
}

/// A labelled, polite pod that is never restarted.
pub fn pod(name: &str) -> PodSpec {
    let json = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "labels": { "k8s-slurm-injector/injection": "enabled" } },
        "spec": { "restartPolicy": "Never", "containers": [{ "name": "main", "image": "lab.local/cuda:1" }] },
    });
    PodSpec { json }.app(App::Polite)
}

impl PodSpec {
    pub fn app(self, app: App) -> Self {
        let end = if app == App::Stubborn { "" } else { "; exit" };
        let gpus = match app {
            App::Listing => "$(find /dev -name 'nvidia*[0-9]' -type c | sort)",
            _ => "$NVIDIA_VISIBLE_DEVICES",
        };
        self.script(&format!(
            "trap 'echo terminated{end}' TERM; echo started {gpus}; while :; do sleep 600 & wait; done"
        ))
    }

    /// The shell's `$0` is `app-UID`, by which the node can tell the process.
    pub fn script(self, script: &str) -> Self {
        let uid = json!({ "name": "POD_UID", "valueFrom": { "fieldRef": { "fieldPath": "metadata.uid" } } });
        self.container(json!({ "command": ["sh", "-c", script, "app-$(POD_UID)"], "env": [uid] }))
    }

    pub fn gpus(self, count: u32) -> Self {
        self.container(json!({ "resources": { "limits": { "nvidia.com/gpu": count.to_string() } } }))
    }

    /// Sets one of our keys, as an annotation.
    pub fn key(self, key: &str, value: &str) -> Self {
        self.merge(json!({ "metadata": { "annotations": { format!("k8s-slurm-injector/{key}"): value } } }))
    }

    pub fn on(self, node: &str) -> Self {
        self.spec(json!({ "nodeSelector": { "kubernetes.io/hostname": node } }))
    }

    pub fn by_slurm(self) -> Self {
        self.key("node-specification-mode", "slurm")
    }

    /// It is bound first, so its shim submits its job and tells why that waits.
    pub fn by_kubernetes(self) -> Self {
        self.key("node-specification-mode", "kubernetes")
    }

    pub fn unlabelled(self) -> Self {
        self.merge(json!({ "metadata": { "labels": null } }))
    }

    pub fn spec(self, fields: Value) -> Self {
        self.merge(json!({ "spec": fields }))
    }

    /// Merges into the first container.
    pub fn container(mut self, fields: Value) -> Self {
        merge(&mut self.json["spec"]["containers"][0], fields);
        self
    }

    pub fn merge(mut self, fields: Value) -> Self {
        merge(&mut self.json, fields);
        self
    }

    pub fn template(&self) -> Value {
        let mut metadata = self.json["metadata"].clone();
        metadata.as_object_mut().unwrap().remove("name");
        json!({ "metadata": metadata, "spec": self.json["spec"] })
    }

    /// A Job of this pod, with these fields in its spec.
    pub fn job(&self, spec: Value) -> Value {
        let mut job = json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": { "name": self.json["metadata"]["name"] },
            "spec": { "backoffLimit": 0, "template": self.template() },
        });
        merge(&mut job["spec"], spec);
        job
    }

    pub fn deployment(&self, replicas: u32) -> Value {
        let labels = json!({ "app": self.json["metadata"]["name"] });
        let pod = self
            .clone()
            .merge(json!({ "metadata": { "labels": labels }, "spec": { "restartPolicy": "Always" } }));
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": { "name": labels["app"] },
            "spec": { "replicas": replicas, "selector": { "matchLabels": labels }, "template": pod.template() },
        })
    }
}

/// As a merge patch does.
fn merge(target: &mut Value, fields: Value) {
    let Value::Object(fields) = fields else {
        return *target = fields;
    };
    if !target.is_object() {
        *target = json!({});
    }
    for (name, value) in fields {
        match value {
            Value::Null => drop(target.as_object_mut().unwrap().remove(&name)),
            value => merge(&mut target[name], value),
        }
    }
}

/// A pod that was made.
#[derive(Debug, Clone)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub path: String,
}

impl Lab {
    #[track_caller]
    pub fn create(&self, spec: &PodSpec) -> Pod {
        let reply = self.once_reviewed(|| request("POST", &self.path("api/v1", "pods"), &spec.json));
        assert!(reply.is_ok(), "{reply:?}");
        self.handle(&reply.json())
    }

    /// What admission makes of a pod.
    pub fn dry_run(&self, spec: &PodSpec) -> Reply {
        request(
            "POST",
            &format!("{}?dryRun=All", self.path("api/v1", "pods")),
            &spec.json,
        )
    }

    /// The namespace's pods, by name.
    pub fn pods(&self) -> Vec<Pod> {
        items(&self.path("api/v1", "pods"))
            .iter()
            .map(|pod| self.handle(pod))
            .collect()
    }

    #[track_caller]
    pub fn await_pods(&self, count: usize) -> Vec<Pod> {
        until(
            &format!("there are {count} pods"),
            || self.pods(),
            |pods| pods.len() == count,
        )
    }

    /// `REASON: MESSAGE` of each Event.
    pub fn events(&self) -> String {
        let line = |event: &Value| {
            format!(
                "{}: {}\n",
                event["reason"].as_str().unwrap_or(""),
                event["message"].as_str().unwrap_or("")
            )
        };
        items(&self.path("api/v1", "events")).iter().map(line).collect()
    }

    pub fn handle(&self, pod: &Value) -> Pod {
        let [name, uid] = ["name", "uid"].map(|field| pod["metadata"][field].as_str().unwrap().to_owned());
        Pod {
            path: format!("{}/{name}", self.path("api/v1", "pods")),
            name,
            uid,
        }
    }
}

impl Pod {
    pub fn get(&self) -> Value {
        get(&self.path)
    }

    /// The text at a JSON pointer, or nothing.
    pub fn field(&self, pointer: &str) -> String {
        self.get()
            .pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned()
    }

    /// One of our annotations.
    pub fn annotation(&self, name: &str) -> String {
        self.field(&format!("/metadata/annotations/k8s-slurm-injector~1{name}"))
    }

    #[track_caller]
    pub fn await_annotation(&self, name: &str, part: &str) -> String {
        let what = format!("the {name} of {} holds {part:?}", self.name);
        until(
            &what,
            || self.annotation(name),
            |mark| !mark.is_empty() && mark.contains(part),
        )
    }

    #[track_caller]
    pub fn job(&self) -> u32 {
        self.await_annotation("jobid", "").parse().unwrap()
    }

    pub fn node(&self) -> String {
        self.field("/spec/nodeName")
    }

    pub fn log(&self, container: &str) -> String {
        let reply = request("GET", &format!("{}/log?container={container}", self.path), &Value::Null);
        if reply.is_ok() { reply.text } else { String::new() }
    }

    #[track_caller]
    pub fn await_log(&self, container: &str, part: &str) -> String {
        until(
            &format!("{container} of {} logs {part:?}", self.name),
            || self.log(container),
            |log| log.contains(part),
        )
    }

    /// Waits for the app, and returns the GPUs that it sees.
    #[track_caller]
    pub fn await_start(&self) -> String {
        let log = self.await_log("main", "started");
        log.lines()
            .find_map(|line| line.strip_prefix("started"))
            .unwrap()
            .trim()
            .to_owned()
    }

    #[track_caller]
    pub fn await_phase(&self, phase: &str) {
        until(
            &format!("{} is {phase}", self.name),
            || self.field("/status/phase"),
            |seen| seen == phase,
        );
    }

    /// A shell command that succeeds on the pod's node for as long as the app has a process.
    pub fn app_check(&self) -> String {
        format!("pgrep -f '[a]pp-{}'", self.uid)
    }

    /// By the nodes' process tables, with no help from Kubernetes.
    pub fn app_runs(&self) -> bool {
        ["node1", "node2"]
            .iter()
            .any(|node| try_on(node, &self.app_check()).is_ok())
    }

    #[track_caller]
    pub fn await_app_gone(&self) {
        until(
            &format!("the app of {} has no process", self.name),
            || self.app_runs(),
            |runs| !runs,
        );
    }

    /// Sends a signal to the pod's processes of this name, and tells whether there were any.
    pub fn signal(&self, node: &str, program: &str, signal: &str) -> bool {
        // The systemd cgroup driver writes "_" for "-".
        let of_pod = format!("grep -qs 'pod{}' /proc/$pid/cgroup", self.uid.replace('-', "[-_]"));
        let script =
            format!("for pid in $(pgrep -fx {program}); do {of_pod} && kill -{signal} $pid && echo $pid; done; true");
        !crate::on(node, &script).is_empty()
    }

    pub fn delete(&self) {
        let reply = request("DELETE", &self.path, &Value::Null);
        assert!(reply.is_ok(), "{reply:?}");
    }

    #[track_caller]
    pub fn await_deleted(&self) {
        let look = || request("GET", &self.path, &Value::Null);
        until(&format!("{} is gone", self.name), look, |reply| reply.status == 404);
    }
}
