//! `slurm` mode: Slurm picks the node.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::support::*;

#[test]
fn a_pod_goes_to_whichever_node_frees_first_in_slurms_priority_order() {
    let lab = Lab::both_nodes();
    let stays = lab.submit("--nodelist node1 --gres gpu:4 --time 10", "exec sleep 600");
    let frees_first = lab.submit("--nodelist node2 --gres gpu:4 --time 20", "exec sleep 600");
    lab.await_job(stays, "RUNNING");
    lab.await_job(frees_first, "RUNNING");
    let brief = |name| pod(name).by_slurm().gpus(4).script("echo started");
    let last = lab.create(&brief("last"));
    last.job();
    let first = lab.create(&brief("first"));
    first.await_annotation("state", "PENDING");
    first.await_annotation("reason", "");
    let between = lab.submit("--gres gpu:4", "true");
    assert_eq!(lab.job_field(first.job(), "ReqNodeList"), "(null)");
    assert!(first.node().is_empty());

    for (job, priority) in [(first.job(), 300), (between, 200), (last.job(), 100)] {
        run(&format!("scontrol update job {job} Priority={priority}"));
    }
    run(&format!("scancel {frees_first}"));
    last.await_phase("Succeeded");
    assert_eq!([first.node(), last.node()], ["node2"; 2]);
    let starts = [first.job(), between, last.job()].map(|job| lab.job_field(job, "StartTime"));
    assert!(starts.is_sorted(), "{starts:?}");
}

#[test]
fn a_pod_that_kubernetes_cannot_place_gives_its_job_back() {
    let lab = Lab::shared();
    let pod = lab.create(
        &pod("odd")
            .by_slurm()
            .container(json!({ "resources": { "limits": { "example.com/dongle": "1" } } })),
    );
    pod.await_phase("Failed");
    let why = pod.annotation("reason");
    assert!(
        why.contains("did not place the pod") && why.contains("Insufficient example.com/dongle"),
        "{why}"
    );
    lab.await_no_jobs();
}

#[test]
fn another_gate_and_a_volume_come_before_the_queue() {
    let lab = Lab::shared();
    let name = lab.namespace.clone();
    let on_node2 =
        json!([{ "matchExpressions": [{ "key": "kubernetes.io/hostname", "operator": "In", "values": ["node2"] }] }]);
    let anywhere = json!([{ "matchExpressions": [{ "key": "kubernetes.io/os", "operator": "Exists" }] }, {}]);
    let pod = lab.create(&pod("patient").by_slurm().spec(json!({
        "schedulingGates": [{ "name": "example.com/quota" }],
        "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": anywhere } } },
        "volumes": [{ "name": "data", "persistentVolumeClaim": { "claimName": "data" } }],
    })));
    pod.await_annotation("reason", "example.com/quota");
    lab.kubectl(r#"patch pod patient --type json --patch '[{"op": "remove", "path": "/spec/schedulingGates/0"}]'"#);
    pod.await_annotation("reason", "volume claim data");
    assert!(lab.jobs().is_empty());

    let size = json!({ "storage": "1Mi" });
    lab.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": [
        { "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name }, "spec": {
            "capacity": size, "accessModes": ["ReadOnlyMany"], "local": { "path": "/tmp" },
            "nodeAffinity": { "required": { "nodeSelectorTerms": on_node2 } } } },
        { "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": "data" }, "spec": {
            "volumeName": name, "accessModes": ["ReadWriteOnce"], "resources": { "requests": size } } },
    ] }));
    let volume = format!("/api/v1/persistentvolumes/{name}");
    lab.afterwards(move || {
        drop(request(
            "DELETE",
            &format!("/api/v1/persistentvolumes/{name}"),
            &Value::Null,
        ))
    });
    // The claim names its volume, which does not suit it yet.
    pod.await_annotation("reason", "not bound yet");
    assert!(lab.jobs().is_empty());
    assert!(
        request(
            "PATCH",
            &volume,
            &json!({ "spec": { "accessModes": ["ReadWriteOnce"] } })
        )
        .is_ok()
    );
    pod.await_start();
    assert_eq!(
        [pod.node(), lab.job_field(pod.job(), "ExcNodeList")],
        ["node2", "node1"]
    );
}

#[test]
fn a_queued_job_follows_cordons_and_survives_a_change_of_leader() {
    let lab = Lab::alone();
    let batches = ["node1", "node2"]
        .map(|node| lab.submit(&format!("--nodelist {node} --gres gpu:4 --time 30"), "exec sleep 600"));
    batches.iter().for_each(|job| lab.await_job(*job, "RUNNING"));
    let [stays, leaves] = ["stays", "leaves"].map(|name| lab.create(&pod(name).by_slurm().gpus(1).key("time", "5")));
    let job = (leaves.job(), stays.job()).1;
    let cordon = |on: Value| json!({ "spec": { "unschedulable": on } });
    lab.afterwards(webhook::settle);
    patch_node(&lab, "node1", cordon(true.into()), cordon(Value::Null));
    until(
        "the cordoned node is excluded",
        || lab.job_field(job, "ExcNodeList"),
        |nodes| nodes == "node1",
    );

    let leader = webhook::leader();
    run(&format!(
        "kubectl -n {NAME} delete pod {leader} --force --grace-period 0"
    ));
    leaves.delete();
    until(
        "only the other pod's job is left",
        || lab.jobs(),
        |jobs| jobs.len() == 1,
    );
    stays.await_annotation("start", "T");
    run(&format!("scancel {} {}", batches[0], batches[1]));
    stays.await_start();
    assert_eq!((stays.node().as_str(), jobs_that_ran(&stays)), ("node2", vec![job]));
    assert_ne!(webhook::leader(), leader);
}
