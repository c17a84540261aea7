//! The installed webhook.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::{NAME, get, items, pod, run, until};

pub fn pods() -> Vec<Value> {
    items(&format!("/api/v1/namespaces/{NAME}/pods?labelSelector=app={NAME}"))
}

/// Runs a kubectl command in the injector's namespace, and waits for the rollout that it causes.
pub fn change(arguments: &str) {
    run(&format!("kubectl -n {NAME} {arguments}"));
    settle();
}

pub fn scale(replicas: u32) {
    change(&format!("scale deployment/{NAME} --replicas {replicas}"));
}

/// Rolls the replicas. After an outage in Kubernetes, its parts catch up one by one and can take a healthy replica out
/// of the Service meanwhile; new replicas admit pods only once all of them have.
pub fn replace() {
    change(&format!("rollout restart deployment/{NAME}"));
}

/// Waits until only current replicas are left, and they admit pods.
pub fn settle() {
    let deployment = || get(&format!("/apis/apps/v1/namespaces/{NAME}/deployments/{NAME}"));
    let count = |value: &Value| value.as_u64().unwrap_or(0);
    let wanted = count(&deployment()["spec"]["replicas"]);
    let rolled_out = |found: &Value| {
        found["status"]["observedGeneration"] == found["metadata"]["generation"]
            && ["replicas", "updatedReplicas", "readyReplicas"]
                .iter()
                .all(|field| count(&found["status"][field]) == wanted)
    };
    until("the webhook is rolled out", deployment, rolled_out);
    until(
        "old replicas are gone",
        || pods().len() as u64,
        |found| *found == wanted,
    );
    if wanted > 0 {
        await_endpoints();
        let probe = || crate::request("POST", "/api/v1/namespaces/default/pods?dryRun=All", &pod("probe").json);
        until("the webhook admits pods", probe, crate::Reply::is_ok);
    }
}

/// After an outage of the API server, the controllers of a Service's endpoints can be the last to catch up. The plugin
/// reaches the webhook through them.
fn await_endpoints() {
    let name = |object: &Value| object["name"].as_str().unwrap_or_default().to_owned();
    let entries = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let look = || {
        let endpoints = get(&format!("/api/v1/namespaces/{NAME}/endpoints/{NAME}"));
        let addresses = entries(&endpoints["subsets"][0]["addresses"]);
        let slices = items(&format!(
            "/apis/discovery.k8s.io/v1/namespaces/{NAME}/endpointslices?labelSelector=kubernetes.io/service-name={NAME}"
        ));
        let in_slices = slices.iter().flat_map(|slice| entries(&slice["endpoints"]));
        let ready = in_slices.filter(|it| it["conditions"]["ready"] == true);
        [
            BTreeSet::from_iter(pods().iter().map(|pod| name(&pod["metadata"]))),
            addresses.iter().map(|it| name(&it["targetRef"])).collect(),
            ready.map(|it| name(&it["targetRef"])).collect(),
        ]
    };
    until("the Service has the replicas", look, |[pods, old, new]| {
        pods == old && pods == new
    });
}

/// The name of the pod that leads.
pub fn leader() -> String {
    let holder = || {
        let lease = get(&format!("/apis/coordination.k8s.io/v1/namespaces/{NAME}/leases/{NAME}"));
        let name = lease["spec"]["holderIdentity"].as_str()?.rsplit_once('-')?.0.to_owned();
        pods()
            .iter()
            .any(|pod| pod["metadata"]["name"] == *name)
            .then_some(name)
    };
    until("a replica leads", holder, Option::is_some).unwrap()
}

pub fn logs() -> String {
    run(&format!(
        "kubectl -n {NAME} logs --selector app={NAME} --tail -1 --ignore-errors"
    ))
}

/// A replica's metrics.
pub fn metrics(pod: &str) -> String {
    crate::request(
        "GET",
        &format!("/api/v1/namespaces/{NAME}/pods/{pod}:8081/proxy/metrics"),
        &Value::Null,
    )
    .text
}

/// A line of `/proc/PID/status` for each replica.
pub fn memory_kib(field: &str) -> Vec<u64> {
    crate::memory_kib("^/k8s-slurm-injector", field)
}
