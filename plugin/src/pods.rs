//! What a pod's status says, beyond the annotations that the webhook reads.

use common::Epoch;
use common::api::protocol::{SHIM_CONTAINER, WAIT_CONTAINER};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition};

pub fn phase(pod: &Pod) -> &str {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    phase.unwrap_or("Pending")
}

pub fn has_finished(pod: &Pod) -> bool {
    ["Succeeded", "Failed"].contains(&phase(pod))
}

pub fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn runs(pod: &Pod) -> bool {
    containers(pod).any(|container| container.state.iter().any(|state| state.running.is_some()))
}

pub fn annotation<'a>(pod: &'a Pod, name: &str) -> Option<&'a str> {
    pod.metadata.annotations.as_ref()?.get(name).map(String::as_str)
}

pub fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == kind)
}

/// Init containers first.
pub fn containers(pod: &Pod) -> impl Iterator<Item = &ContainerStatus> {
    pod.status.iter().flat_map(|status| {
        status
            .init_container_statuses
            .iter()
            .chain(&status.container_statuses)
            .flatten()
    })
}

pub fn is_ours(container: &ContainerStatus) -> bool {
    [SHIM_CONTAINER, WAIT_CONTAINER].contains(&container.name.as_str())
}

/// Why kube-scheduler has not placed the pod, in its own words.
pub fn unschedulable(pod: &Pod) -> Option<&str> {
    let scheduled = condition(pod, "PodScheduled").filter(|found| found.reason.as_deref() == Some("Unschedulable"));
    // What follows is about a preemption that would not help.
    scheduled?.message.as_deref()?.split(" preemption:").next()
}

/// The kubelet's word and message for a container that does not start, unless it just waits for its turn.
pub fn stuck(container: &ContainerStatus) -> Option<(&str, &str)> {
    let waiting = container.state.as_ref()?.waiting.as_ref()?;
    let word = waiting
        .reason
        .as_deref()
        .filter(|word| !["PodInitializing", "ContainerCreating"].contains(word))?;
    Some((word, waiting.message.as_deref().unwrap_or_default()))
}

/// The runtime's words, if it could not start the container at its last try.
pub fn start_error(container: &ContainerStatus) -> Option<&str> {
    let now = container.state.as_ref()?;
    let before = container
        .last_state
        .as_ref()
        .filter(|_| now.waiting.is_some())
        .and_then(|last| last.terminated.as_ref());
    let ended = now
        .terminated
        .as_ref()
        .or(before)
        .filter(|end| end.reason.as_deref() == Some("StartError"));
    // CRI-O runs the runtime when it creates the container, and containerd when it starts it.
    let uncreated = stuck(container)
        .filter(|(word, _)| *word == "CreateContainerError")
        .map(|(_, message)| message);
    ended.and_then(|end| end.message.as_deref()).or(uncreated)
}

/// NVIDIA's runtime says this of a device name that it does not know.
pub const UNRESOLVABLE: &str = "unresolvable CDI devices";

/// When its last container ended.
pub fn finished_at(pod: &Pod) -> Option<Epoch> {
    let ends =
        containers(pod).filter_map(|container| container.state.as_ref()?.terminated.as_ref()?.finished_at.as_ref());
    ends.map(|time| time.0.as_second()).max()
}

#[cfg(test)]
pub mod samples {
    use serde_json::{Value, json};

    use super::*;

    /// An injected pod on node1 that asks for two GPUs, with these of our annotations.
    pub fn injected(stored: &[(&str, &str)], status: Value) -> Pod {
        let gpus = json!({ "gres": { "name": "gpu", "count": 2 }, "resource": "", "variable": "", "shares": {} });
        let request = json!({ "tasks": 1, "cpusPerTask": 1, "gpus": gpus }).to_string();
        let stored: serde_json::Map<_, _> = stored
            .iter()
            .map(|(name, value)| (format!("k8s-slurm-injector/{name}"), json!(value)))
            .collect();
        let shim = json!({ "name": SHIM_CONTAINER, "env": [{ "name": "SLURM_SHIM_REQUEST", "value": request }] });
        let labels = json!({ "k8s-slurm-injector/status": "injected" });
        serde_json::from_value(json!({
            "metadata": { "name": "train", "namespace": "ml", "uid": "u", "labels": labels, "annotations": stored },
            "spec": { "nodeName": "node1", "restartPolicy": "Never", "initContainers": [shim], "containers": [] },
            "status": status,
        }))
        .unwrap()
    }

    pub fn container(name: &str, state: Value) -> Value {
        json!({ "name": name, "state": state, "image": "", "imageID": "", "ready": false, "restartCount": 0 })
    }
}
