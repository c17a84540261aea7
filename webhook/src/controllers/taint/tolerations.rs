//! Lets the injected pods that have no node yet past the taint, if they were admitted without the guard: before it was
//! turned on, or by an old replica during that rollout.

use std::time::Duration;

use common::k8s::{Pod, fit};
use k8s_openapi::api::core::v1 as core;
use kube::runtime::watcher;
use kube::{Api, Client};
use runtime::k8s::{Mirror, is_outdated, merge};
use serde_json::{Value, json};

const RETRY: Duration = Duration::from_secs(2);

/// Never returns.
pub async fn run(client: &Client, key: Option<&str>) {
    let Some(key) = key else {
        return std::future::pending().await;
    };
    let unbound = watcher::Config::default()
        .labels(Pod::SELECTOR)
        .fields("spec.nodeName=");
    let lacking = |pod: core::Pod| {
        let patch = patch_to_tolerate(&pod, key)?;
        Some((Pod::read_own(pod, client.default_namespace())?, patch))
    };
    let pods = Mirror::default();
    tokio::join!(
        pods.follow(Api::all(client.clone()), unbound, lacking),
        patch_pods(client, &pods)
    );
}

async fn patch_pods(client: &Client, pods: &Mirror<(Pod, Value)>) {
    let mut changes = pods.changes();
    loop {
        let lacking = pods.filled().await;
        for (pod, patch) in lacking.values().map(AsRef::as_ref) {
            match merge(&pod.api(client), &pod.name, patch).await {
                Err(error) if !is_outdated(&error) => tracing::warn!(
                    "Cannot let pod {}/{} tolerate the guard's taint: {error}. Make the pod anew",
                    pod.namespace,
                    pod.name
                ),
                _ => {}
            }
        }
        if lacking.is_empty() {
            changes.changed().await.ok();
        } else {
            tokio::time::sleep(RETRY).await;
        }
    }
}

/// Nothing if the pod tolerates the taint. The patch replaces the whole list, so it fails if the pod has changed since.
fn patch_to_tolerate(pod: &core::Pod, key: &str) -> Option<Value> {
    let taint = super::plan::ours(key);
    let own = pod.spec.as_ref()?.tolerations.as_deref().unwrap_or_default();
    if own.iter().any(|toleration| fit::tolerates(toleration, &taint)) {
        return None;
    }
    let ours = json!({ "key": key, "operator": "Exists" });
    Some(json!({
        "metadata": { "resourceVersion": pod.metadata.resource_version },
        "spec": { "tolerations": Vec::from_iter(own.iter().map(|it| json!(it)).chain([ours])) },
    }))
}
