//! `why`: what a pod waits for or why it ended, from what its owner may read.

mod explain;
mod network_policy;
mod reasons;

use anyhow::bail;
use common::api::keys::annotation;
use common::api::protocol::SHIM_CONTAINER;
pub use explain::{WhyInputs, explain};
use k8s_openapi::api::core::v1::{Event, Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{ListParams, LogParams};
use kube::{Api, ResourceExt};

use crate::cluster::{Cluster, check_name};
use crate::output::{self, Data};
use crate::pods;

#[derive(Debug, clap::Args)]
pub struct WhyArgs {
    /// The pod's name. A deleted pod is explained for as long as its Events last.
    pod: String,
    /// The output's format.
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Data>,
}

pub async fn run(cluster: &Cluster, args: &WhyArgs) -> anyhow::Result<()> {
    let name = match args.pod.split_once('/') {
        Some(("pod" | "pods" | "po", name)) => name,
        Some(_) => bail!("name a pod: `kubectl slurm queue` lists them"),
        None => &args.pod,
    };
    check_name("pod", name)?;
    let Some(explanation) = explain(&gather(cluster, name).await?) else {
        bail!(
            "pod {name:?} not found in {} namespace, and no Event tells of it",
            cluster.namespace()
        );
    };
    match args.output {
        Some(data) => data.print(&explanation),
        None => output::print(&explanation.to_string()),
    }
}

/// Only the pod is needed. Someone who may not read Events, logs or NetworkPolicies gets a shorter answer.
pub async fn gather(cluster: &Cluster, name: &str) -> kube::Result<WhyInputs> {
    let (pods, events) = (cluster.namespaced::<Pod>(), cluster.namespaced::<Event>());
    let about = ListParams::default().fields(&format!("involvedObject.kind=Pod,involvedObject.name={name}"));
    let (pod, events, shim_log) = tokio::join!(
        pods.get_opt(name),
        events.list(&about),
        log_tail(&pods, name, SHIM_CONTAINER)
    );
    let (pod, mut events) = (pod?, events.map(|list| list.items).unwrap_or_default());
    // Timestamps are in whole seconds, and versions give the order within one.
    events.sort_by_cached_key(|event| event.resource_version()?.parse::<u64>().ok());
    // Earlier pods may have had the same name.
    let last_uid = || events.last()?.involved_object.uid.clone();
    let uid = pod.as_ref().map_or_else(last_uid, Pod::uid);
    events.retain(|event| event.involved_object.uid == uid);
    let namespace_keys = match &pod {
        Some(pod) if pods::annotation(pod, annotation::STATUS).is_none() => namespace_keys(cluster).await,
        _ => Vec::new(),
    };
    let network_policies = network_policies(cluster, shim_log.as_deref()).await;
    Ok(WhyInputs {
        name: name.to_owned(),
        pod,
        events,
        shim_log,
        namespace_keys,
        network_policies,
        now: common::now(),
    })
}

pub async fn log_tail(pods: &Api<Pod>, name: &str, container: &str) -> Option<String> {
    let tail = LogParams {
        container: Some(container.into()),
        tail_lines: Some(50),
        ..LogParams::default()
    };
    // A node that is down keeps a request for logs waiting.
    tokio::time::timeout(std::time::Duration::from_secs(5), pods.logs(name, &tail))
        .await
        .ok()?
        .ok()
}

/// Listed only if the shim has failed to connect somewhere.
async fn network_policies(cluster: &Cluster, shim_log: Option<&str>) -> Option<Vec<NetworkPolicy>> {
    shim_log?.lines().find_map(network_policy::Destination::of)?;
    let policies = cluster.namespaced::<NetworkPolicy>();
    Some(policies.list(&ListParams::default()).await.ok()?.items)
}

/// The names of the namespace's labels and annotations.
async fn namespace_keys(cluster: &Cluster) -> Vec<String> {
    let namespace = cluster.all::<Namespace>().get_metadata(cluster.namespace()).await;
    namespace
        .iter()
        .flat_map(|found| found.labels().keys().chain(found.annotations().keys()))
        .cloned()
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::pods::samples::{container, injected};

    fn told(stored: &[(&str, &str)], status: Value, log: &str) -> String {
        let (pod, shim_log) = (Some(injected(stored, status)), Some(log.to_owned()));
        explain(&WhyInputs {
            name: "train".into(),
            pod,
            shim_log,
            ..WhyInputs::default()
        })
        .unwrap()
        .to_string()
    }

    #[test]
    fn a_queued_pod_is_told_the_cause_the_estimate_and_its_request() {
        let stored = [
            ("jobid", "7"),
            ("state", "PENDING"),
            ("reason", "Resources"),
            ("start", "1970-01-01T00:05:00Z"),
        ];
        let lines = "Pod train waits in Slurm's queue for node1, as job 7, because other jobs hold what it needs \
            (Resources).\nSlurm expects it to start in 5m, at 1970-01-01T00:05:00Z.\nIt asks for 1 CPU, 2 GPUs,";
        assert!(told(&stored, json!({}), "").starts_with(lines));
    }

    #[test]
    fn an_estimate_of_a_year_is_no_estimate() {
        let stored = [("jobid", "7"), ("state", "PENDING"), ("start", "1971-01-01T00:00:00Z")];
        assert!(told(&stored, json!({}), "").contains("has no time limit"));
    }

    #[test]
    fn a_shims_trouble_counts_only_until_it_recovers() {
        let log = "Asking Slurm for 1 CPU.\nCannot reach the login host. Trying again.\n";
        assert!(told(&[], json!({}), log).contains("Cannot reach the login host"));
        assert!(!told(&[], json!({}), &format!("{log}Slurm answers again.\n")).contains("Cannot reach"));
    }

    #[test]
    fn a_pod_that_holds_gpus_and_cannot_start_says_so() {
        let main = container(
            "main",
            json!({ "waiting": { "reason": "ImagePullBackOff", "message": "no such image" } }),
        );
        let text = told(
            &[("granted", "job 7 on node1")],
            json!({ "containerStatuses": [main] }),
            "",
        );
        assert!(
            text.contains("cannot use it") && text.contains("no such image") && text.contains("billed"),
            "{text}"
        );
    }

    #[test]
    fn a_stop_by_slurm_is_not_blamed_on_the_deadline_that_carried_it_out() {
        let status = json!({ "phase": "Failed", "reason": "DeadlineExceeded" });
        let stored = [
            ("granted", "job 7"),
            ("jobid", "7"),
            ("stopped", "Cancelled"),
            ("reason", "Slurm job 7 was cancelled"),
        ];
        let text = told(&stored, status.clone(), "");
        assert!(text.starts_with("Pod train was stopped: Slurm job 7 was cancelled.") && text.contains("`sacct -j 7`"));
        assert!(told(&stored[..2], status, "").starts_with("Kubernetes ended pod train (DeadlineExceeded)."));
    }

    #[test]
    fn an_eviction_that_the_shim_asked_for_names_the_jobs_end() {
        let log = "Slurm job 7 was preempted. Stopping the pod.\nHaving the kubelet evict the pod.";
        assert!(told(&[], json!({ "phase": "Failed", "reason": "Evicted" }), log).contains("job 7 was preempted."));
    }

    #[test]
    fn a_pod_that_is_not_injected_is_told_what_its_owner_meant() {
        let told = |pod: Value, namespace_keys: &[&str]| {
            let (pod, namespace_keys) = (
                serde_json::from_value(pod).ok(),
                namespace_keys.iter().map(|&key| key.into()),
            );
            explain(&WhyInputs {
                pod,
                namespace_keys: namespace_keys.collect(),
                ..WhyInputs::default()
            })
            .unwrap()
            .to_string()
        };
        let wrong_prefix = json!({ "metadata": { "labels": { "k8s-slurm-injector.io/injection": "enabled" } } });
        assert!(
            told(wrong_prefix, &[])
                .contains("injector.io/injection does nothing: the key is k8s-slurm-injector/injection")
        );
        assert!(told(json!({}), &["k8s-slurm-injector/injection"]).contains("does nothing on a Namespace"));
        let bridged = json!({ "spec": { "schedulerName": "slurm-bridge-scheduler", "containers": [] } });
        assert!(told(bridged, &[]).contains("belongs to slurm-bridge"));
    }

    #[test]
    fn a_pod_that_names_another_scheduler_does_not_wait_for_kube_scheduler() {
        for (scheduler, words) in [
            ("slurm-bridge-scheduler", "belongs to slurm-bridge"),
            ("volcano", "that it runs"),
        ] {
            let mut pod = injected(&[], json!({}));
            let spec = pod.spec.as_mut().unwrap();
            (spec.node_name, spec.scheduler_name) = (None, Some(scheduler.into()));
            let text = explain(&WhyInputs {
                pod: Some(pod),
                ..WhyInputs::default()
            })
            .unwrap()
            .to_string();
            assert!(
                text.contains(&format!("waits for the scheduler {scheduler}")) && text.contains(words),
                "{text}"
            );
        }
    }

    #[test]
    fn slurm_bridges_scheduler_is_named_while_the_pod_is_still_gated() {
        let mut pod = injected(&[], json!({}));
        let spec = pod.spec.as_mut().unwrap();
        (spec.node_name, spec.scheduler_name) = (None, Some("slurm-bridge-scheduler".into()));
        spec.scheduling_gates = serde_json::from_value(json!([{ "name": common::api::keys::GATE }])).unwrap();
        let inputs = WhyInputs {
            pod: Some(pod),
            ..WhyInputs::default()
        };
        let text = explain(&inputs).unwrap().to_string();
        assert!(
            text.contains("waits for the webhook") && text.contains("belongs to slurm-bridge"),
            "{text}"
        );
    }

    #[test]
    fn a_runtime_that_cannot_resolve_the_gpus_is_not_the_pods_own_failure() {
        let message = "failed to inject CDI devices: unresolvable CDI devices management.nvidia.com/gpu=GPU-a";
        let main = container(
            "main",
            json!({ "terminated": { "exitCode": 128, "reason": "StartError", "message": message } }),
        );
        for phase in ["Failed", "Running"] {
            let text = told(
                &[("granted", "job 7")],
                json!({ "phase": phase, "containerStatuses": [main] }),
                "",
            );
            assert!(
                text.contains("--gpu-device-prefix") && !text.contains("by itself"),
                "{text}"
            );
        }
    }

    #[test]
    fn running_out_of_memory_is_named() {
        let main = container(
            "main",
            json!({ "terminated": { "exitCode": 137, "reason": "OOMKilled" } }),
        );
        assert!(told(&[], json!({ "phase": "Failed", "containerStatuses": [main] }), "").contains("ran out of memory"));
    }
}
