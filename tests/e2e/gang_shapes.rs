//! Gangs whose members differ, share nodes, or are made by controllers.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::operators::define;
use crate::support::*;

fn teller(name: &str) -> PodSpec {
    let traps = "trap 'echo USR2' USR2; trap exit TERM";
    pod(name).key("gang", "g").script(&format!(
        "{traps}; echo started $RANK $SLURMD_NODENAME $NVIDIA_VISIBLE_DEVICES $(cd /dev; ls nvidia[0-9]); while :; do sleep 600 & wait; done"
    ))
}

#[test]
fn a_head_with_no_gpu_and_two_whole_nodes_of_workers_start_together_and_stop_together() {
    let lab = Lab::alone();
    let ray = |name, kind: &str| {
        let labels = json!({ "ray.io/cluster": "ray", "ray.io/node-type": kind, "ray.io/group": kind });
        teller(name).merge(json!({ "metadata": { "labels": labels } }))
    };
    let (head, worker) = (ray("head", "head").key("ncpus", "2"), |name| {
        ray(name, "worker").gpus(4)
    });
    assert!(
        lab.dry_run(&head)
            .refusal()
            .contains("needs k8s-slurm-injector/gang-size")
    );
    define(&lab, "ray.io/v1", "RayCluster");
    let workers = json!({ "groupName": "worker", "replicas": 2, "template": worker("").template() });
    lab.apply(&json!({
        "apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": { "name": "ray" },
        "spec": { "headGroupSpec": { "template": head.template() }, "workerGroupSpecs": [workers] },
    }));
    let batch = lab.occupy("node2", 1);
    let pods = [worker("a"), worker("b"), head].map(|spec| lab.create(&spec));
    let job = pods[2].job();
    assert_eq!(pods.each_ref().map(Pod::node), [""; 3]);
    run(&format!("scancel {batch}"));
    let all = "0,1,2,3 nvidia0 nvidia1 nvidia2 nvidia3";
    assert_eq!(
        pods.each_ref().map(Pod::await_start),
        [
            format!("1 node1 {all}"),
            format!("2 node2 {all}"),
            "0 node1 void".to_owned()
        ]
    );
    assert_eq!(["NumNodes", "NumCPUs"].map(|key| lab.job_field(job, key)), ["2", "6"]);

    let successors = [0, 1].map(|worker| successor(&lab, &pods[worker], "--partition urgent"));
    successors.into_iter().for_each(|job| assert_no_overlap(&lab, job));
    pods.iter().for_each(|pod| pod.await_phase("Failed"));
}

#[test]
fn pods_that_share_a_node_each_have_their_own_gpus_and_signals_and_a_replacement_has_the_same() {
    let lab = Lab::both_nodes();
    let member = |name| {
        teller(name)
            .key("gang-size", "4")
            .key("gang-pods-per-node", "2")
            .gpus(2)
    };
    let pods = ["a", "b", "c", "d"].map(|name| lab.create(&member(name)));
    let places = [
        "0 node1 0,1 nvidia0 nvidia1",
        "1 node1 2,3 nvidia2 nvidia3",
        "2 node2 0,1 nvidia0 nvidia1",
        "3 node2 2,3 nvidia2 nvidia3",
    ];
    assert_eq!(pods.each_ref().map(Pod::await_start), places);
    let job = pods[0].job();
    run(&format!("scancel --full --signal USR2 {job}"));
    for pod in &pods[..2] {
        pod.await_log("main", "USR2");
    }
    for (rank, name) in [(1, "e"), (3, "f")] {
        let replacement = lab.create(&member(name));
        pods[rank].delete();
        assert_eq!(
            (replacement.await_start(), replacement.job()),
            (places[rank].to_owned(), job)
        );
        assert!(!replacement.log("main").contains("USR2"));
    }
    assert_eq!(pods[0].log("main").matches("USR2").count(), 1);
    lab.kubectl("delete pods --all --wait=false");
    lab.await_no_jobs();
}

#[test]
fn a_gang_on_one_node_lasts_for_its_last_member_and_ends_as_its_pods_did() {
    let lab = Lab::shared();
    let script = "echo started; [ $RANK = 0 ] || until [ -e /tmp/end ]; do sleep 0.2; done";
    for node in ["node1", "node2"] {
        let member = pod(node)
            .key("gang", node)
            .key("gang-pods-per-node", "2")
            .on(node)
            .script(script);
        lab.apply(&member.job(json!({ "completionMode": "Indexed", "completions": 2 })));
    }
    let pods = lab.await_pods(4);
    pods.chunks(2).for_each(|gang| gang[0].await_phase("Succeeded"));
    for gang in pods.chunks(2) {
        gang[1].await_start();
        assert_eq!(lab.job_field(gang[1].job(), "JobState"), "RUNNING");
        lab.kubectl(&format!("exec {} -c main -- touch /tmp/end", gang[1].name));
        lab.await_job(gang[1].job(), "COMPLETED");
    }
}

#[test]
fn a_rolling_update_makes_a_new_gang_and_one_that_cannot_is_told_so() {
    let lab = Lab::shared();
    let mut deployment = pod("web").key("gang", "g").key("gang-size", "2").deployment(2);
    let dry_run = request(
        "POST",
        &format!("{}?dryRun=All", lab.path("apis/apps/v1", "deployments")),
        &deployment,
    );
    assert!(
        format!("{dry_run:?}").contains("set strategy.type to Recreate"),
        "{dry_run:?}"
    );
    deployment["spec"]["strategy"] = json!({ "rollingUpdate": { "maxSurge": "100%" } });
    lab.apply(&deployment);
    lab.kubectl("rollout status deployment/web --timeout 4m");
    let old = lab.pods()[0].job();
    lab.kubectl("set env deployment/web REVISION=2");
    lab.kubectl("rollout status deployment/web --timeout 4m");
    let jobs = Vec::from_iter(lab.await_pods(2).iter().map(Pod::job));
    assert!(jobs[0] == jobs[1] && jobs[0] != old, "{jobs:?} after {old}");
    lab.await_job(old, "CANCELLED");
}

#[test]
fn a_leader_worker_set_that_waits_for_its_leader_is_told_so() {
    let lab = Lab::shared();
    define(&lab, "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet");
    let group = json!({ "size": 2, "workerTemplate": teller("").template() });
    let set: Value = json!({
        "apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet", "metadata": { "name": "set" },
        "spec": { "startupPolicy": "LeaderReady", "leaderWorkerTemplate": group },
    });
    let reply = request(
        "POST",
        &lab.path("apis/leaderworkerset.x-k8s.io/v1", "leaderworkersets"),
        &set,
    );
    assert!(
        format!("{reply:?}").contains("set startupPolicy to LeaderCreated"),
        "{reply:?}"
    );
}

#[test]
fn a_head_gets_the_memory_that_it_asks_for_beside_a_worker_that_asks_for_none() {
    let lab = Lab::one_node();
    let member = |name| pod(name).key("gang", "g").key("gang-size", "2").on(lab.node);
    let [head, worker] = [member("head").key("mem", "512Mi"), member("worker").gpus(1)].map(|spec| lab.create(&spec));
    head.await_annotation("granted", ", 512 MiB");
    worker.await_annotation("granted", ", 64 MiB");
    assert_eq!(lab.job_field(head.job(), "MinMemoryNode"), "576M");
}
