//! A pod has the grace period that it asked for, out of the time that Slurm can give.

use serde_json::json;
use slurm_injector_tests::*;

use crate::support::*;

/// Its checkpoint takes this long.
fn saver(name: &str, grace: u32, checkpoint: u32) -> PodSpec {
    let script =
        format!("trap 'echo saving; sleep {checkpoint}; echo saved; exit 0' TERM; echo started; sleep 600 & wait");
    pod(name)
        .script(&script)
        .spec(json!({ "terminationGracePeriodSeconds": grace }))
}

fn give_grace_time(lab: &Lab) {
    lab.afterwards(|| drop(run("scontrol update PartitionName=main GraceTime=0")));
    run("scontrol update PartitionName=main GraceTime=60");
}

fn add_claim(lab: &Lab) {
    let name = lab.namespace.clone();
    let size = json!({ "storage": "1Mi" });
    lab.apply(&json!({ "apiVersion": "v1", "kind": "List", "items": [
        { "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name }, "spec": {
            "accessModes": ["ReadWriteMany"], "capacity": size,
            "hostPath": { "path": format!("/lab/{name}"), "type": "DirectoryOrCreate" } } },
        { "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": "checkpoints" }, "spec": {
            "accessModes": ["ReadWriteMany"], "resources": { "requests": size }, "volumeName": name } },
    ] }));
    lab.afterwards(move || drop(run(&format!("kubectl delete pv {name} --wait=false"))));
}

#[test]
#[ignore = "make test-long: it outlasts GraceTime"]
fn a_preempted_pod_finishes_its_checkpoint_before_the_urgent_job_and_the_recipe_resumes() {
    let lab = Lab::alone();
    give_grace_time(&lab);
    add_claim(&lab);
    let told = lab.kubectl("apply -f deploy/examples/checkpoint-job.yaml 2>&1");
    assert!(told.contains("it gets 120 s before its time limit"), "{told}");
    let first = lab.await_pods(1).remove(0);
    let slow = lab.create(&saver("slow", 50, 35).gpus(1).on("node1"));
    let cancelled = lab.create(&saver("cancelled", 3000, 3000).gpus(1).on("node1"));
    let pods = [&first, &slow, &cancelled];
    pods.iter().for_each(|pod| drop(pod.await_start()));
    let gone = pods.map(|pod| format!("! {}", pod.app_check()));
    let next = lab.submit("--partition urgent --nodelist node1 --gres gpu:4", &gone.join(" && "));
    cancelled.await_log("main", "saving");
    run(&format!("scancel {}", cancelled.job()));

    assert_no_overlap(&lab, next);
    assert_eq!(
        [slow.log("main"), cancelled.log("main")],
        ["started\nsaving\nsaved\n", "started\nsaving\n"]
    );
    slow.await_phase("Failed");
    assert!(
        slow.log("slurm-shim")
            .contains("was preempted, and the pod has up to 50 s")
    );
    assert!(accounted(slow.job(), "Comment").ends_with(" Preempted"));
    assert!(!accounted(slow.job(), "State").starts_with(['C']));

    lab.kubectl("wait --for condition=Complete job/resumable --timeout 120s");
    let step = first.log("main").rsplit_once("saved step ").unwrap().1.to_owned();
    let logs: Vec<_> = lab.pods().iter().map(|pod| pod.log("main")).collect();
    assert!(
        logs.contains(&format!("started at step {step}finished\n")) && step != "0\n",
        "{logs:?}"
    );
}

#[test]
fn without_the_agent_a_pod_is_warned_of_preemption_and_stopped_early_only_if_it_is_not_capped() {
    let lab = Lab::alone();
    give_grace_time(&lab);
    let capped = lab.create(&saver("capped", 50, 1).gpus(1).on("node2"));
    lab.configure(&["SLURM_INJECTOR_CAP_GRACE_PERIOD=false"]);
    let uncapped = lab.create(&saver("uncapped", 50, 22).gpus(1).on("node2"));
    [&capped, &uncapped].iter().for_each(|pod| drop(pod.await_start()));
    successor(&lab, &capped, "--partition urgent");
    capped.await_log("slurm-shim", "is being preempted");
    uncapped.await_log("main", "saved");
    assert!(uncapped.log("slurm-shim").contains("is being preempted"));
    assert!(accounted(uncapped.job(), "Comment").ends_with(" Preempted"));
    assert!(lab.events().contains("SlurmPreemptionWarning"));
    assert_eq!(capped.log("main"), "started\n");
}

#[test]
#[ignore = "make test-long: it outlasts a time limit"]
fn sigterm_comes_ahead_of_the_time_limit_and_follows_one_that_is_raised() {
    let lab = Lab::shared();
    let [early, raised] = ["early", "raised"].map(|name| lab.create(&saver(name, 50, 28).key("time", "2").on("node1")));
    let plain = lab.create(&pod("plain").key("time", "1").on("node2"));
    lab.apply(&saver("server", 50, 28).key("time", "2").on("node1").deployment(1));
    let server = lab.await_pods(4).pop().unwrap();
    let limit = format!("scontrol update job {} TimeLimit=60", raised.job());
    run(&limit);
    early.await_log("main", "saving");
    assert_eq!(lab.job_field(early.job(), "JobState"), "RUNNING");
    assert!(early.log("slurm-shim").contains("its time limit"));
    assert_eq!(server.await_log("main", "saving"), "started\nsaving\n");
    assert_eq!(server.get()["metadata"]["deletionGracePeriodSeconds"], 50);
    plain.await_log("slurm-shim", "reaches its time limit at");
    assert!(lab.events().contains("SlurmTimeLimitWarning"));

    assert_eq!(early.await_log("main", "saved"), "started\nsaving\nsaved\n");
    early.await_phase("Failed");
    assert_eq!(
        [
            early.annotation("stopped"),
            raised.annotation("stopped"),
            raised.annotation("warning")
        ],
        ["TimeLimit", "", ""]
    );
    assert_eq!(raised.log("main"), "started\n");
    until(
        "the record says why",
        || accounted(early.job(), "Comment"),
        |it| it.ends_with(" TimeLimit"),
    );
}
