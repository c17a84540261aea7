//! `auto` mode: kube-scheduler picks the node of a pod that can start now, and Slurm that of one which must wait.

use serde_json::{Value, json};
use slurm_injector_tests::*;

use crate::support::*;

/// So many percent of a node's memory in Kubernetes.
fn sized(spec: PodSpec, percent: u64) -> PodSpec {
    let all = get("/api/v1/nodes/node1")["status"]["allocatable"]["memory"].clone();
    let kib: u64 = all.as_str().unwrap().trim_end_matches("Ki").parse().unwrap();
    spec.container(json!({ "resources": { "requests": { "memory": format!("{}Mi", kib * percent / 102_400) } } }))
}

fn await_queue(pod: &Pod) {
    pod.await_annotation("state", "PENDING");
    assert_eq!([pod.node(), pod.annotation("placed-by")], ["", "slurm"]);
}

#[test]
fn pods_that_must_wait_go_to_whichever_node_frees_though_the_other_is_drained_meanwhile() {
    let lab = Lab::alone();
    let batches = ["node1", "node2"].map(|node| lab.occupy(node, 4));
    let pods = ["a", "b", "c"].map(|name| lab.create(&pod(name).gpus(1)));
    pods.iter().for_each(await_queue);
    pods[0].await_annotation("reason", "");
    let news = format!("Job {} is PENDING", pods[0].job());
    until(
        "the wait is an Event",
        || lab.kubectl("describe pod a"),
        |described| described.contains(&news),
    );

    lab.afterwards(|| drop(run("scontrol update NodeName=node1 State=RESUME")));
    run(&format!(
        "scontrol update NodeName=node1 State=DRAIN Reason=test; scancel {} {}",
        batches[0], batches[1]
    ));
    for pod in &pods {
        pod.await_start();
        assert_eq!((pod.node().as_str(), jobs_that_ran(pod).len()), ("node2", 1));
    }
    assert!(pods[0].log("slurm-shim").contains("The pod waited"));
}

#[test]
fn a_burst_goes_where_it_can_start_and_only_the_rest_queues() {
    let lab = Lab::alone();
    lab.occupy("node1", 3);
    lab.apply(&pod("burst").gpus(1).job(json!({ "parallelism": 7, "completions": 7 })));
    let pods = lab.await_pods(7);
    let waits = |pod: &&Pod| pod.annotation("state") == "PENDING" && !pod.annotation("reason").is_empty();
    let seen = || {
        [
            pods.iter().filter(|pod| !pod.annotation("granted").is_empty()).count(),
            pods.iter().filter(waits).count(),
        ]
    };
    until("five run and two wait", seen, |seen| *seen == [5, 2]);
    pods.iter().filter(waits).for_each(await_queue);
    let by_shim = pods.iter().filter(|pod| pod.annotation("placed-by") == "kubernetes");
    assert_eq!(by_shim.count(), 5);
}

#[test]
fn large_pods_that_wait_block_no_small_one_and_a_gpu_that_is_kept_for_them_is_left_to_slurm() {
    let lab = Lab::alone();
    for node in ["node1", "node2"] {
        let batch = lab.submit(&format!("--nodelist {node} --gres gpu:3 --time 120"), "exec sleep 600");
        lab.await_job(batch, "RUNNING");
    }
    let large = ["large-1", "large-2"].map(|name| lab.create(&sized(pod(name).gpus(4).key("time", "60"), 90)));
    large.iter().for_each(await_queue);
    let small = |name| sized(pod(name).gpus(1), 20);
    let (endless, brief) = (
        lab.create(&small("endless")),
        lab.create(&small("brief").key("time", "5")),
    );
    brief.await_start();
    await_queue(&endless);
}

#[test]
fn an_urgent_pod_preempts_pods_that_fill_the_nodes_memory_in_kubernetes() {
    let lab = Lab::alone();
    let victims = ["a", "b"].map(|name| lab.create(&sized(pod(name).gpus(4), 80)));
    victims.iter().for_each(|pod| drop(pod.await_start()));
    for node in ["node1", "node2"] {
        lab.create(&pod(node).gpus(1).on(node))
            .await_log("slurm-shim", "Waiting");
    }
    let urgent = lab.create(&sized(pod("urgent").gpus(4).key("partition", "urgent"), 80));
    urgent.await_start();
    let victim = victims.iter().find(|pod| pod.node() == urgent.node()).unwrap();
    victim.await_annotation("stopped", "Preempted");
}

#[test]
fn a_job_that_starts_where_kubernetes_has_no_room_goes_back_to_the_queue_and_its_pod_is_kept() {
    let lab = Lab::alone();
    let [first, _] = ["node1", "node2"].map(|node| lab.occupy(node, 4));
    let pods = ["a", "b"].map(|name| lab.create(&sized(pod(name).gpus(1), 60)));
    pods.iter().for_each(await_queue);
    // The lab's Slurm counts more memory than there is, so it starts both.
    run(&format!("scancel {first}"));
    until(
        "one goes back",
        || lab.events(),
        |events| events.contains("goes back to the queue"),
    );
    let by_node = || pods.iter().partition::<Vec<_>, _>(|pod| pod.node() == "node1");
    let (running, waiting) = until("the other is bound", by_node, |(bound, _)| bound.len() == 1);
    let job = waiting[0].job();
    until(
        "it avoids that node",
        || lab.job_field(job, "ExcNodeList"),
        |nodes| nodes == "node1",
    );
    running[0].delete();
    // Slurm keeps a job that was requeued waiting for two minutes.
    run(&format!("scontrol update job {job} StartTime=now"));
    waiting[0].await_start();
    assert_eq!(waiting[0].job(), job);
}

/// One that is not injected.
fn plain_on_node1(name: &str, spec: Value) -> PodSpec {
    let labels = json!({ format!("{NAME}/injection"): null });
    let plain = pod(name).merge(json!({ "metadata": { "labels": labels }, "spec": spec }));
    plain.merge(json!({ "spec": { "nodeName": "node1" } }))
}

#[test]
fn a_pod_queues_for_the_busy_node_while_other_pods_keep_it_off_the_idle_one_unless_it_may_evict_them() {
    let lab = Lab::alone();
    let batch = lab.occupy("node2", 4);
    let term =
        json!({ "topologyKey": "kubernetes.io/hostname", "labelSelector": { "matchLabels": { "loud": "yes" } } });
    let affinity = json!({ "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [term] } });
    let plain = lab.create(&sized(plain_on_node1("plain", json!({ "affinity": affinity })), 70));
    plain.await_phase("Running");
    let loud = pod("loud")
        .gpus(1)
        .merge(json!({ "metadata": { "labels": { "loud": "yes" } } }));
    let pods = [loud, sized(pod("large").gpus(1), 50)].map(|spec| lab.create(&spec));
    pods.iter().for_each(await_queue);
    run(&format!("scancel {batch}"));
    for pod in &pods {
        pod.await_start();
        assert_eq!(pod.node(), "node2");
    }

    let class = lab.namespace.clone();
    run(&format!("kubectl create priorityclass {class} --value 10"));
    let important =
        json!({ "spec": { "priorityClassName": class, "nodeSelector": { "kubernetes.io/hostname": "node1" } } });
    lab.afterwards(move || _ = run(&format!("kubectl delete priorityclass {class}")));
    lab.create(&sized(pod("important").gpus(1).merge(important), 50))
        .await_start();
    plain.await_deleted();
}

#[test]
fn a_cordon_keeps_off_neither_a_pod_that_tolerates_it_nor_one_that_outlasts_it() {
    let lab = Lab::alone();
    lab.afterwards(|| drop(run("kubectl uncordon node2")));
    run("kubectl cordon node2");
    let selector = json!({ "kubernetes.io/hostname": "node2" });
    let tolerant = json!({ "spec": { "nodeSelector": selector, "tolerations": [{ "operator": "Exists" }] } });
    lab.create(&pod("tolerant").merge(tolerant)).await_start();

    let with_a_port = |name| pod(name).container(json!({ "ports": [{ "containerPort": 80, "hostPort": 18080 }] }));
    lab.create(&with_a_port("first")).await_start();
    let second = lab.create(&with_a_port("second"));
    second.await_annotation("placed-by", "kubernetes");
    run("kubectl uncordon node2");
    second.await_start();
}

#[test]
fn a_feature_counts_from_the_moment_that_a_node_has_it() {
    let lab = Lab::alone();
    let set = |features: &str| {
        run(&format!(
            "scontrol update NodeName=node2 AvailableFeatures={features} ActiveFeatures={features}"
        ));
    };
    lab.afterwards(move || set("fast"));
    lab.occupy("node2", 1);
    set("fast,nvlink");
    let linked = lab.create(&pod("linked").gpus(1).key("constraint", "nvlink"));
    linked.await_start();
    assert_eq!(linked.node(), "node2");
}

#[test]
fn kubernetes_mode_and_what_only_kube_scheduler_can_judge_bind_first() {
    let lab = Lab::both_nodes();
    let batches = ["node1", "node2"].map(|node| lab.occupy(node, 4));
    let apart =
        json!([{ "topologyKey": "kubernetes.io/hostname", "labelSelector": { "matchLabels": { "apart": "yes" } } }]);
    let apart = |name| {
        let affinity = json!({ "podAntiAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": apart } });
        pod(name)
            .gpus(1)
            .merge(json!({ "metadata": { "labels": { "apart": "yes" } }, "spec": { "affinity": affinity } }))
    };
    let by_mode = pod("by-mode").gpus(1).key("node-specification-mode", "kubernetes");
    let pods = [apart("a"), apart("b"), by_mode].map(|spec| lab.create(&spec));
    pods.iter().for_each(|pod| drop(pod.await_log("slurm-shim", "Waiting")));
    assert_ne!(pods[0].node(), pods[1].node());
    run(&format!("scancel {} {}", batches[0], batches[1]));
    pods.iter().for_each(|pod| drop(pod.await_start()));

    // A copy is placed afresh.
    let mut copy = pods[0].get();
    copy["metadata"] = json!({ "name": "copy", "annotations": copy["metadata"]["annotations"] });
    copy["spec"]["nodeName"] = Value::Null;
    let copy = lab.dry_run(&PodSpec { json: copy }).json();
    assert_eq!(copy["spec"]["affinity"]["nodeAffinity"], json!({}));
}

#[test]
fn a_pod_that_fails_at_its_gate_shows_why() {
    let lab = Lab::shared();
    let held = lab.create(&pod("held").by_slurm().key("licenses", "unheard-of"));
    held.await_phase("Failed");
    let row = lab.kubectl("get pod held --no-headers");
    assert!(row.contains("SlurmRefused"), "{row}");
}
