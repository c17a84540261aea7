//! Kueue.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::manual::*;
use crate::members::*;
use crate::objects::*;

const API: &str = "kueue.x-k8s.io/v1beta2";

/// Makes an object outside any namespace, under the test's name and for as long as the test.
fn make_global(lab: &Lab, api: &str, kind: &str, spec: Value) {
    let name = &lab.namespace;
    submit(
        lab,
        &json!({ "apiVersion": api, "kind": kind, "metadata": { "name": name }, "spec": spec }),
    );
    let command = format!("kubectl delete {kind} {name} --wait=false");
    lab.afterwards(move || drop(run(&command)));
}

/// The recipe's LocalQueue, with a quota of so many GPUs in one flavor.
pub fn open_queue(lab: &Lab, gpus: u32, flavor: Value) {
    let name = &lab.namespace;
    make_global(lab, API, "ResourceFlavor", flavor);
    let quotas = [
        ("cpu", json!(100)),
        ("memory", json!("100Gi")),
        ("nvidia.com/gpu", json!(gpus)),
    ];
    let group = json!({
        "coveredResources": quotas.each_ref().map(|(resource, _)| resource),
        "flavors": [{
            "name": name,
            "resources": quotas.each_ref().map(|(resource, quota)| json!({ "name": resource, "nominalQuota": quota })),
        }],
    });
    make_global(
        lab,
        API,
        "ClusterQueue",
        json!({ "namespaceSelector": {}, "resourceGroups": [group] }),
    );
    let spec = json!({ "clusterQueue": name });
    submit(
        lab,
        &json!({ "apiVersion": API, "kind": "LocalQueue", "metadata": { "name": "research" }, "spec": spec }),
    );
    await_condition(lab, "localqueue/research", "Active");
}

pub fn evict_and_admit_again(lab: &Lab) {
    let stop = |policy: &str| {
        let patch = json!({ "spec": { "stopPolicy": policy } });
        lab.kubectl(&format!("patch localqueue research --type merge --patch '{patch}'"));
    };
    stop("HoldAndDrain");
    await_members(lab, 0);
    stop("None");
}

/// The recipe's Job, which works until it is told to end.
fn lasting_job(name: &str) -> Value {
    let mut job = recipe("Beside Kueue");
    job["metadata"]["name"] = name.into();
    job["spec"]["template"]["spec"]["containers"][0]["command"] = json!(["app"]);
    job
}

fn on_node2() -> Value {
    json!({ "nodeLabels": { "kubernetes.io/hostname": "node2" } })
}

#[test]
fn the_recipe_runs_on_its_flavors_node() {
    let lab = Lab::both_nodes();
    open_queue(&lab, 1, on_node2());
    submit(&lab, &recipe("Beside Kueue"));
    await_condition(&lab, "job/queued", "Complete");
    let pod = &lab.await_pods(1)[0];
    assert_eq!([pod.log("main").trim(), &pod.node()], ["GPU 0", "node2"]);
    assert_eq!(final_state(pod.job()), "COMPLETED");
}

#[test]
fn a_job_keeps_its_quota_through_scancel_and_a_deleted_pod_and_the_next_waits_outside_slurm() {
    let lab = Lab::both_nodes();
    open_queue(&lab, 1, json!({}));
    submit(&lab, &lasting_job("first"));
    let job = await_members(&lab, 1)[0].job;
    submit(&lab, &lasting_job("second"));
    await_status(&lab, "localqueue/research", "pendingWorkloads", "1");
    let await_pod_of = |name| {
        let member = await_members(&lab, 1).remove(0);
        assert!(member.pod.name.starts_with(name), "{member:?}");
        member
    };
    scancel(job);
    await_pod_of("first").pod.delete();
    await_pod_of("first").finish(&lab);
    await_condition(&lab, "job/first", "Complete");
    await_pod_of("second");
}

#[test]
fn a_job_that_kueue_evicts_leaves_slurm_and_comes_back() {
    let lab = Lab::both_nodes();
    open_queue(&lab, 1, on_node2());
    submit(&lab, &lasting_job("evicted"));
    let first = await_members(&lab, 1)[0].job;
    evict_and_admit_again(&lab);
    assert_ne!(await_members(&lab, 1)[0].job, first);
}

#[test]
fn under_run_as_a_job_that_kueue_resumes_stays_its_users() {
    let lab = Lab::both_nodes();
    open_queue(&lab, 1, on_node2());
    let login = lab.namespace.replace('-', "");
    let user = format!("{login}@example.edu");
    add_user(&login);
    lab.kubectl(&format!("create rolebinding user --clusterrole edit --user {user}"));
    let rule =
        json!({ "match": { "namespaces": [lab.namespace] }, "slurm": { "runAs": { "stripSuffix": "@example.edu" } } });
    make_global(&lab, "k8s-slurm-injector.io/v1alpha1", "PodRule", rule);
    // A request goes to either replica.
    let is_refused = |_| lab.dry_run(&pod("probe")).text.contains("slurm.runAs");
    until("the rule holds", || (0..12).all(is_refused), |holds| *holds);
    run(&format!(
        "kubectl slurm enroll {login} --as {user} | install -o {login} /dev/stdin /home/{login}/.ssh/authorized_keys"
    ));

    let made = request_as(
        &[&user],
        "POST",
        &lab.path("apis/batch/v1", "jobs"),
        &lasting_job("mine"),
    );
    assert!(made.is_ok(), "{made:?}");
    assert_eq!(await_members(&lab, 1)[0].pod.node(), "node2");
    assert_eq!(lab.jobs()[0].user, login);
}

#[test]
fn on_a_flavor_with_a_topology_a_pod_runs_and_a_gang_is_told_the_way_out() {
    let lab = Lab::both_nodes();
    let levels = json!({ "levels": [{ "nodeLabel": "kubernetes.io/hostname" }] });
    make_global(&lab, API, "Topology", levels);
    let flavor = json!({ "nodeLabels": { "kubernetes.io/os": "linux" }, "topologyName": lab.namespace });
    open_queue(&lab, 8, flavor);
    // Kueue would look for GPUs among the nodes' own resources, and the lab has no device plugin.
    let without_gpus = |mut job: Value| {
        job["spec"]["template"]["spec"]["containers"][0]["resources"] = json!({ "requests": { "cpu": 1 } });
        job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "research".into();
        job
    };
    submit(&lab, &without_gpus(recipe("Beside Kueue")));
    await_condition(&lab, "job/queued", "Complete");

    let mut gang = without_gpus(recipe("PyTorch on several nodes"));
    gang["spec"]["template"]["spec"]["volumes"][0] = json!({ "name": "code", "emptyDir": {} });
    submit(&lab, &gang);
    until(
        "the way out is told",
        || lab.events(),
        |events| events.contains("topologyName"),
    );
    await_condition(&lab, "job/train", "Failed");
    lab.await_no_jobs();
}

#[test]
fn bare_pods_exceed_the_quota_on_gpus_and_apply_and_doctor_say_so() {
    let lab = Lab::both_nodes();
    open_queue(&lab, 1, json!({}));
    let job = lasting_job("bare");
    let labels = &job["metadata"]["labels"];
    for name in ["a", "b"] {
        let metadata = json!({ "name": name, "labels": labels });
        let pod =
            json!({ "apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": job["spec"]["template"]["spec"] });
        let told = told_at_apply(&lab, &pod).unwrap();
        assert!(told.contains("ResourceQuota"), "{told}");
    }
    await_members(&lab, 2);
    let report = try_run("kubectl slurm doctor --no-trial").unwrap_or_else(|report| report);
    let check = report.lines().find(|line| line.contains(" kueue "));
    assert!(check.is_some_and(|line| !line.starts_with("ok")), "{report}");
}
