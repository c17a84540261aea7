//! What only an API server or Slurm itself can show of operators' objects. Each test does what the operator would.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::support::*;

const JOB_SET: &str = "jobset.x-k8s.io/v1alpha2";
const TIME: &str = "k8s-slurm-injector/time";

/// It stands in for the operator's, which the lab does not run.
pub fn define(lab: &Lab, api_version: &str, kind: &str) {
    let (group, version) = api_version.split_once('/').unwrap();
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    lab.apply(&json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": { "name": format!("{plural}.{group}") },
        "spec": {
            "group": group, "scope": "Namespaced", "names": { "kind": kind, "plural": plural },
            "versions": [{ "name": version, "served": true, "storage": true, "schema": schema }],
        },
    }));
    eventually("the kind is served", || lab.try_kubectl(&format!("get {plural}")));
}

/// One object of each shape, with a pointer to the metadata that takes its keys.
fn objects(lab: &Lab, name: &str, labels: &Value) -> [(Value, &'static str); 6] {
    let template = pod("").unlabelled().template();
    let role = json!({ "groupName": "gpu", "replicas": 1, "template": template });
    let ray = json!({ "headGroupSpec": { "template": template }, "workerGroupSpecs": [role] });
    let jobs = json!({ "replicatedJobs": [{ "name": "a", "template": { "spec": { "template": template } } }] });
    let group = json!({ "leaderWorkerTemplate": { "workerTemplate": template } });
    [
        (JOB_SET, "JobSet", jobs, "/spec/replicatedJobs/0/template"),
        (
            "leaderworkerset.x-k8s.io/v1",
            "LeaderWorkerSet",
            group,
            "/spec/leaderWorkerTemplate/workerTemplate",
        ),
        (
            "ray.io/v1",
            "RayCluster",
            ray.clone(),
            "/spec/workerGroupSpecs/0/template",
        ),
        (
            "ray.io/v1",
            "RayJob",
            json!({ "rayClusterSpec": ray }),
            "/spec/rayClusterSpec/headGroupSpec/template",
        ),
        (
            "kubeflow.org/v2beta1",
            "MPIJob",
            json!({ "mpiReplicaSpecs": { "Worker": role } }),
            "/spec/mpiReplicaSpecs/Worker/template",
        ),
        (
            "trainer.kubeflow.org/v1alpha1",
            "TrainJob",
            json!({}),
            "/spec/runtimePatches/0/trainingRuntimeSpec/template",
        ),
    ]
    .map(|(version, kind, spec, heir)| {
        let metadata = json!({ "name": name, "namespace": lab.namespace, "labels": labels });
        (
            json!({ "apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec }),
            heir,
        )
    })
}

fn send(lab: &Lab, method: &str, object: &Value, body: &Value) -> Reply {
    let [version, kind] = ["apiVersion", "kind"].map(|field| object[field].as_str().unwrap());
    let all = lab.path(&format!("apis/{version}"), &format!("{}s", kind.to_lowercase()));
    match method {
        "POST" => request(method, &all, body),
        _ => request(
            method,
            &format!("{all}/{}", object["metadata"]["name"].as_str().unwrap()),
            body,
        ),
    }
}

#[test]
fn an_objects_keys_are_handed_down_and_only_they_need_the_webhook() {
    let lab = Lab::alone();
    let labels = |time| json!({ "k8s-slurm-injector/injection": "enabled", TIME: time });
    let create = |object: &Value| send(&lab, "POST", object, object);
    for (object, _) in objects(&lab, "wrong", &labels("soon")) {
        define(
            &lab,
            object["apiVersion"].as_str().unwrap(),
            object["kind"].as_str().unwrap(),
        );
        assert!(create(&object).refusal().contains("time is \"soon\""));
    }
    let labelled = objects(&lab, "labelled", &labels("5m"));
    for (object, heir) in &labelled {
        let stored = create(object).json();
        assert_eq!(stored.pointer(heir).unwrap()["metadata"]["annotations"][TIME], "5m");
    }

    lab.stop_webhook();
    for (object, _) in objects(&lab, "plain", &json!({})) {
        assert!(create(&object).is_ok(), "{object}");
    }
    for (object, _) in objects(&lab, "late", &labels("5m")) {
        assert!(create(&object).refusal().contains("failed calling webhook"));
    }
    for (object, _) in &labelled {
        let suspended = send(&lab, "PATCH", object, &json!({ "spec": { "suspend": true } }));
        assert!(suspended.is_ok(), "{suspended:?}");
        let mut without_copies = suspended.json();
        without_copies["spec"] = object["spec"].clone();
        let refusal = send(&lab, "PUT", object, &without_copies).refusal();
        assert!(refusal.contains("failed calling webhook"), "{refusal}");
    }
}

#[test]
fn a_late_launcher_gets_the_node_that_was_kept_and_the_sets_success_completes_the_job() {
    let lab = Lab::both_nodes();
    define(&lab, JOB_SET, "JobSet");
    let member = |role: &str| {
        let labels = json!({ "jobset.sigs.k8s.io/jobset-name": "set", "jobset.sigs.k8s.io/replicatedjob-name": role });
        let script =
            "trap exit TERM; echo started $RANK $WORLD_SIZE $SLURMD_NODENAME; while :; do sleep 600 & wait; done";
        let spec = pod(role).key("gang", "g").gpus(4).script(script);
        spec.merge(json!({ "metadata": { "labels": labels } }))
    };
    let job_of = |role| json!({ "name": role, "template": { "spec": { "template": member(role).template() } } });
    let mut jobs = ["node", "launcher"].map(job_of);
    jobs[1]["dependsOn"] = json!([{ "name": "node", "status": "Ready" }]);
    let set = json!({ "apiVersion": JOB_SET, "kind": "JobSet", "metadata": { "name": "set" }, "spec": { "replicatedJobs": jobs } });
    lab.apply(&set);

    let worker = lab.create(&member("node"));
    assert_eq!(worker.await_start(), "0 2 node1");
    let job = worker.job();
    throughout(PAST_THE_LEASE, "the empty node stays the job's", || {
        ["JobState", "NumNodes"].map(|key| lab.job_field(job, key)) == ["RUNNING", "2"]
    });
    let launcher = lab.create(&member("launcher"));
    assert_eq!((launcher.await_start(), launcher.job()), ("1 2 node2".to_owned(), job));

    let done = json!({ "status": { "conditions": [{ "type": "Completed", "status": "True" }] } });
    assert!(send(&lab, "PATCH", &set, &done).is_ok());
    lab.kubectl("delete pods --all --wait=false");
    lab.await_job(job, "COMPLETED");
}

#[test]
fn a_notebook_with_an_account_that_slurm_refuses_is_not_made() {
    let lab = Lab::shared();
    let notebook = pod("notebook").merge(json!({ "metadata": { "labels": { "component": "singleuser-server" } } }));
    let allowed = lab.dry_run(&notebook);
    assert!(allowed.is_ok(), "{allowed:?}");
    // It is admitted if Slurm is slow to answer.
    let mistyped = notebook.key("account", "typo");
    let refusal = until(
        "Slurm answers in time",
        || lab.dry_run(&mistyped),
        |reply| !reply.is_ok(),
    )
    .refusal();
    assert!(refusal.contains("Invalid account"), "{refusal}");
}
